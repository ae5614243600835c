"""A file with one line of anchors, as keras-yolo3 and the many ports after it have."""

from anchorkit.configs.trainers.anchors_file.reader import read, write

__all__ = ["read", "write"]
