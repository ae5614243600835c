"""Anchors that a trainer makes from sizes and ratios, as RetinaNet, Faster R-CNN and SSD do."""

from anchorkit.detector.generators.generator import Generator, Grid, Tunable

__all__ = ["Generator", "Grid", "Tunable"]
