"""The model YAML of YOLOv5 and YOLOv7."""

from anchorkit.configs.trainers.yolov5.reader import read
from anchorkit.configs.trainers.yolov5.writer import write

__all__ = ["read", "write"]
