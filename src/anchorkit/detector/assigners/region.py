"""What anchor-free assigners share: a box's candidates are the cells in a region around its centre.

The trainer then picks the positives among the candidates by the model's predictions. That step
needs weights, so here every candidate counts as a positive.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anchorkit.detector.anchors import Level, Points, centres_inside
from anchorkit.detector.assigners.assigner import Assigner, Assignment, Coverage, GroundTruth
from anchorkit.geometry.arrays import Floats


class RegionAssigner(Assigner[Points]):
    """A subclass defines `region_px`, and `reach_cells` if its head has a limit."""

    metrics = ("no_candidate", "no_centre", "out_of_reach")

    @abstractmethod
    def region_px(self, wh_px: Floats, stride: int, strides: Sequence[int]) -> Floats:
        """(n, 2) the size of each box's region on the level `stride`, one of `strides`."""

    @property
    def reach_cells(self) -> float:
        """The longest distance that a cell can predict, from its centre to a box's edge."""
        return math.inf

    def assign(self, boxes: GroundTruth, anchors: Points, input_wh: tuple[int, int]) -> Assignment:
        counts, in_reach = [], np.zeros(len(boxes), bool)
        for stride in anchors.strides:
            region_px = self.region_px(boxes.wh_px, stride, anchors.strides)
            counts.append(centres_inside(boxes.centre_xy, region_px, stride, input_wh))
            # A cell outside this smaller region is too far from the box's opposite edge.
            near_px = np.minimum(region_px, 2 * self.reach_cells * stride - boxes.wh_px)
            in_reach |= centres_inside(boxes.centre_xy, near_px, stride, input_wh) > 0
        positives = tuple(count[:, None] > 0 for count in counts)
        has_candidate = np.sum(counts, axis=0) > 0
        return Assignment(
            positives, has_candidate, np.sum(counts, axis=1), has_candidate & ~in_reach
        )

    def coverage(self, boxes: GroundTruth, anchors: Points, input_wh: tuple[int, int]) -> Coverage:
        """The matches of a box are its candidate cells, on all levels."""
        counts = np.zeros(len(boxes))
        for stride in anchors.strides:
            region_px = self.region_px(boxes.wh_px, stride, anchors.strides)
            counts += centres_inside(boxes.centre_xy, region_px, stride, input_wh)
        return Coverage.of_matches(counts.astype(np.int64))

    def detectable_px(self, levels: Sequence[Level], max_growth: float) -> Floats:
        """From the side that has a candidate wherever it lies, to twice the coarsest reach."""
        strides = [level.stride for level in levels]
        smallest_region_px = self.region_px(np.zeros((1, 2)), strides[0], strides).min()
        low = 0 if smallest_region_px >= strides[0] else strides[0]
        return np.array([[low] * 2, [2 * self.reach_cells * strides[-1]] * 2], float)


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
