"""The YOLO layer on NumPy: decoding, assignment, encoding and NMS."""

from anchorkit.detector.assigners import BestShape, Ratio, ShapeAssigner
from anchorkit.geometry.placement import Placement
from anchorkit.head.decode import Detections
from anchorkit.head.encode import Matches
from anchorkit.head.head import Head
from anchorkit.head.spec import Flavour

__all__ = [
    "BestShape",
    "Detections",
    "Flavour",
    "Head",
    "Matches",
    "Placement",
    "Ratio",
    "ShapeAssigner",
]
