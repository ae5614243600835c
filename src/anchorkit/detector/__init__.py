"""A detector's geometry, without files or weights: anchors, assigner and preprocessing."""

from anchorkit.detector.anchors import AnchorList, Anchors, Level
from anchorkit.detector.assigners import Assigner, BestShape, Ratio
from anchorkit.detector.augmentation import Augmentation
from anchorkit.detector.detector import Detector, Preprocessing

__all__ = [
    "AnchorList",
    "Anchors",
    "Assigner",
    "Augmentation",
    "BestShape",
    "Detector",
    "Level",
    "Preprocessing",
    "Ratio",
]
