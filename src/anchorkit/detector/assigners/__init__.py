"""Label assignment: which anchors, in which cells, are positives for a ground-truth box."""

from anchorkit.detector.assigners.assigner import Assigner, Assignment, GroundTruth
from anchorkit.detector.assigners.best_shape import BestShape
from anchorkit.detector.assigners.ratio import Ratio
from anchorkit.detector.assigners.shape import ShapeAssigner
from anchorkit.detector.assigners.sim_ota import SimOTA
from anchorkit.detector.assigners.task_aligned import TaskAligned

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
