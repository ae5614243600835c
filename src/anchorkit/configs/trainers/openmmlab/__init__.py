"""The Python configs of MMDetection and MMYOLO."""

from anchorkit.configs.trainers.openmmlab.reader import read
from anchorkit.configs.trainers.openmmlab.writer import write

__all__ = ["read", "write"]
