"""PaddleDetection's YOLOv3 and PP-YOLO configs."""

from anchorkit.configs.trainers.paddle.reader import read
from anchorkit.configs.trainers.paddle.writer import write

__all__ = ["read", "write"]
