"""A detector's geometry, without files or weights: anchors, assigner and preprocessing."""

from anchorkit.detector.anchors import AnchorList, Anchors, Level, Points
from anchorkit.detector.assigners import Assigner, BestShape, Ratio, SimOTA, TaskAligned
from anchorkit.detector.augmentation import Augmentation
from anchorkit.detector.detector import Detector, Limit, Padding, Preprocessing
from anchorkit.detector.generators import Generator

__all__ = [
    "AnchorList",
    "Anchors",
    "Assigner",
    "Augmentation",
    "BestShape",
    "Detector",
    "Generator",
    "Level",
    "Limit",
    "Padding",
    "Points",
    "Preprocessing",
    "Ratio",
    "SimOTA",
    "TaskAligned",
]
