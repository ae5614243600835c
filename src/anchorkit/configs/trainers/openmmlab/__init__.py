"""MMDetection's YOLOv3 configs and MMYOLO's YOLOv5 and YOLOv7 ones."""

from anchorkit.configs.trainers.openmmlab.reader import read
from anchorkit.configs.trainers.openmmlab.writer import write

__all__ = ["read", "write"]
