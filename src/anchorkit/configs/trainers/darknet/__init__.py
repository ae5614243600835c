"""Darknet's .cfg, as AlexeyAB's fork reads it."""

from anchorkit.configs.trainers.darknet.reader import read
from anchorkit.configs.trainers.darknet.writer import write

__all__ = ["read", "write"]
