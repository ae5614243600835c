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

from anchorkit.detector.anchors import Level, Points
from anchorkit.detector.assigners.assigner import Assigner, Assignment, Coverage, GroundTruth
from anchorkit.geometry.arrays import Bools, Floats

REG_MAX = 16
# Labels in whole pixels often have an edge exactly on a centre. Rounding must not move it inside.
_EDGE_PX = 1e-3


class RegionAssigner(Assigner[Points]):
    """A subclass defines `region_px`."""

    metrics = ("no_candidate", "no_centre", "out_of_reach")

    @abstractmethod
    def region_px(self, wh_px: Floats, stride: int, strides: Sequence[int]) -> Floats:
        """(n, 2) the size of each box's region on the level `stride`, one of `strides`."""

    def assign(self, boxes: GroundTruth, anchors: Points, input_wh: tuple[int, int]) -> Assignment:
        counts, out_of_reach = self._candidates(boxes, anchors, input_wh)
        positives = tuple(count[:, None] > 0 for count in counts)
        return Assignment(positives, counts.sum(axis=0) > 0, counts.sum(axis=1), out_of_reach)

    def coverage(self, boxes: GroundTruth, anchors: Points, input_wh: tuple[int, int]) -> Coverage:
        """The matches of a box are its candidate cells, on all levels."""
        counts, out_of_reach = self._candidates(boxes, anchors, input_wh)
        n_matches = counts.sum(axis=0).astype(np.int64)
        return Coverage.of_matches(n_matches)._replace(out_of_reach=out_of_reach)

    def _candidates(
        self, boxes: GroundTruth, anchors: Points, input_wh: tuple[int, int]
    ) -> tuple[Floats, Bools]:
        """(levels, n) counts of cells, and whether all of a box's are too far from an edge."""
        counts, in_reach = [], np.zeros(len(boxes), bool)
        for stride in anchors.strides:
            region_px = self.region_px(boxes.wh_px, stride, anchors.strides)
            counts.append(centres_inside(boxes.centre_xy, region_px, stride, input_wh))
            # A cell outside this smaller region is too far from the box's opposite edge.
            near_px = np.minimum(region_px, 2 * anchors.reach_cells * stride - boxes.wh_px)
            in_reach |= centres_inside(boxes.centre_xy, near_px, stride, input_wh) > 0
        return np.array(counts), np.any(counts, axis=0) & ~in_reach

    def detectable_px(self, levels: Sequence[Level], max_growth: float) -> Floats:
        """From the side that has a candidate wherever it lies. The upper limit is the head's."""
        strides = [level.stride for level in levels]
        smallest_region_px = self.region_px(np.zeros((1, 2)), strides[0], strides).min()
        low = 0 if smallest_region_px >= strides[0] else strides[0]
        return np.array([[low] * 2, [math.inf] * 2], float)


@dataclass(frozen=True)
class TaskAligned(RegionAssigner):
    """The cells whose centre is inside the box.

    Attributes:
        widens: A side under the second stride counts as that stride, as in Ultralytics 8.4.190.
    """

    widens: bool = False

    @property
    def description(self) -> str:
        widened = ", after a side under the second level's stride is widened to it" * self.widens
        return f"the cells whose centre is inside it{widened}"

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


def centres_inside(
    centre_xy: Floats, wh_px: Floats, stride: int, input_wh: tuple[int, int]
) -> Floats:
    """(n,) how many cell centres of a grid lie in each box. A centre on the edge is outside.

    The boxes' own centres are in fractions of the input.
    """
    counts = np.ones(len(centre_xy))
    for axis, side_px in enumerate(input_wh):
        # In these units the centre of cell i is at i.
        middle = centre_xy[:, axis] * (side_px / stride) - 0.5
        half = (wh_px[:, axis] / 2 - _EDGE_PX) / stride
        first = np.maximum(np.floor(middle - half) + 1, 0)
        end = np.minimum(np.ceil(middle + half), -(-side_px // stride))
        counts *= np.maximum(end - first, 0)
    return counts
