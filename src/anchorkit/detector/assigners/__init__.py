"""Label assignment: which anchors, in which cells, are positives for a ground-truth box."""

from anchorkit.detector.assigners.assigner import Assigner, Assignment, GroundTruth
from anchorkit.detector.assigners.region import SimOTA, TaskAligned
from anchorkit.detector.assigners.shape import BestShape, Ratio, ShapeAssigner

__all__ = [
    "Assigner",
    "Assignment",
    "BestShape",
    "GroundTruth",
    "Ratio",
    "ShapeAssigner",
    "SimOTA",
    "TaskAligned",
]
