"""The candidates of the task-aligned assigner (TAL), which YOLOv8 and its successors use."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anchorkit.detector.assigners.region import RegionAssigner
from anchorkit.geometry.arrays import Floats

REG_MAX = 16


@dataclass(frozen=True)
class TaskAligned(RegionAssigner):
    """The cells whose centre is inside the box.

    Attributes:
        reg_max: The bins of the distribution focal loss (DFL). With 1 there is no DFL and no limit.
        widens: A side under the second stride counts as that stride, as in Ultralytics 8.4.190.
    """

    reg_max: int = REG_MAX
    widens: bool = False

    @property
    def description(self) -> str:
        widened = ", after a side under the second level's stride is widened to it" * self.widens
        return f"the cells whose centre is inside it{widened}"

    @property
    def reach_cells(self) -> float:
        # The loss clamps its target to just under the last bin.
        return self.reg_max - 1.01 if self.reg_max > 1 else math.inf

    def region_px(self, wh_px: Floats, stride: int, strides: Sequence[int]) -> Floats:
        return np.maximum(wh_px, strides[:2][-1]) if self.widens else wh_px
