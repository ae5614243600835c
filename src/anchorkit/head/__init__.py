"""The YOLO layer on NumPy: decoding, the matching rules, encoding and NMS."""

from anchorkit.detector.assigners import BestShape, Ratio, ShapeAssigner
from anchorkit.head.detect import Detections
from anchorkit.head.encode import Matches
from anchorkit.head.head import Flavour, Head

__all__ = ["BestShape", "Detections", "Flavour", "Head", "Matches", "Ratio", "ShapeAssigner"]
