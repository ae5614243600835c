"""Label assignment: which anchors, in which cells, are positives for a ground-truth box."""

from anchorkit.detector.assigners.assigner import Assigner, Assignment, GroundTruth
from anchorkit.detector.assigners.best_shape import BestShape
from anchorkit.detector.assigners.ratio import Ratio
from anchorkit.detector.assigners.shape import ShapeAssigner

__all__ = ["Assigner", "Assignment", "BestShape", "GroundTruth", "Ratio", "ShapeAssigner"]
