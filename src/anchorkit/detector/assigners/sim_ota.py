"""The candidates of SimOTA, YOLOX's assigner."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anchorkit.detector.assigners.region import RegionAssigner
from anchorkit.geometry.arrays import Floats


@dataclass(frozen=True)
class SimOTA(RegionAssigner):
    """The cells whose centre is near the box's. The defaults are those of YOLOX since 2023.

    Attributes:
        radius_cells: The greatest distance between the two centres, along each axis.
        inside_box: The cell's centre must also be inside the box, as in YOLOX 0.3.0.
    """

    radius_cells: float = 1.5
    inside_box: bool = False

    @property
    def description(self) -> str:
        inside = "inside it and " * self.inside_box
        return f"the cells whose centre is {inside}within {self.radius_cells:g} cells of its own"

    def region_px(self, wh_px: Floats, stride: int, strides: Sequence[int]) -> Floats:
        side_px = 2 * self.radius_cells * stride
        return np.minimum(wh_px, side_px) if self.inside_box else np.full_like(wh_px, side_px)


FIRST_SIM_OTA = SimOTA(2.5, inside_box=True)
"""The rule of YOLOX 0.3.0, which MMDetection and the forks of YOLOv5 took over."""
