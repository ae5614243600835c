"""Detectron2's YAML configs of RetinaNet and of the R-CNN models."""

from anchorkit.configs.trainers.detectron2.reader import read
from anchorkit.configs.trainers.detectron2.writer import write

__all__ = ["read", "write"]
