"""The anchors of an anchor-free detector: the centres of its cells."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anchorkit.detector.anchors import Level
from anchorkit.geometry.arrays import Floats

# Labels in whole pixels often have an edge exactly on a centre. Rounding must not move it inside.
_EDGE_PX = 1e-3


@dataclass(frozen=True)
class Points:
    """Each cell predicts one box from its centre. The levels have no anchor sizes."""

    strides: tuple[int, ...]
    are_placeholders = False

    @property
    def levels(self) -> tuple[Level, ...]:
        return tuple(map(Level.without_anchors, self.strides))

    def with_input_size(self, input_wh: tuple[int, int]) -> Points:
        return self

    def with_strides(self, strides: Sequence[int]) -> Points:
        return Points(tuple(strides))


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
