"""An estimate of how well a box is detected, from its size in the input.

The constants are fitted to fine-tuning runs. docs/benchmarks.md has the runs and the error.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from anchorkit.geometry.arrays import Bools, Floats, Ints
from anchorkit.geometry.tiles import Tiling
from anchorkit.trial.sampling import balanced_weights, drawn_rows, level_for, size_px

HALF_SCORE_PX = 19.0
STEEPNESS = 2.75
MEAN_ERROR = 0.09
"""Of the share of mAP that is kept, on datasets that were left out of the fit."""

# Enlarging an image k times is worth as much as k ** this more pixels of its own.
_ENLARGING = 0.9
_MEASURED_STRIDE = 8
# The stock YOLOs meet boxes of up to 20 cells. Larger ones are not measured, and count half.
_MAX_CELLS = 24
_FEW_BOXES = 0.02

MAX_ENLARGING = 2.0
"""No training run enlarged its images more than this, so more counts as no gain."""
ANY_LEVELS = (_MEASURED_STRIDE, 1 << 30)
"""Strides with which only a box's own size counts."""


def box_scores(
    wh_px: Floats,
    scale_xy: Floats,
    strides: Sequence[int],
    curve: tuple[float, float] = (HALF_SCORE_PX, STEEPNESS),
) -> Floats:
    """From 0 to 1, for (n, 2) sizes in image pixels, which are then resized by `scale_xy`."""
    w, h = (wh_px * np.minimum(scale_xy, np.minimum(scale_xy, MAX_ENLARGING) ** _ENLARGING)).T
    # The harmonic mean of the sides, because a thin box is as hard as its short side makes it.
    effective_px = 2 * w * h / (w + h)
    # A coarser grid is taken to act like somewhat smaller boxes. A finer one did not help.
    effective_px *= min(_MEASURED_STRIDE / strides[0], 1) ** 0.5
    half_score_px, steepness = curve
    scores = 1 / (1 + (half_score_px / effective_px) ** steepness)
    return np.where(too_large(wh_px * scale_xy, strides), scores / 2, scores)


def best_scores(wh_px: Floats, strides: Sequence[int]) -> Floats:
    """`box_scores` if cost did not matter: every image enlarged, and no box too large."""
    return box_scores(wh_px, np.full(2, MAX_ENLARGING), (strides[0], ANY_LEVELS[-1]))


def can_spare(own: Sequence[int], kept: Sequence[int], wh_px: Floats, weights: Floats) -> bool:
    """Whether the `kept` levels serve the boxes as well as all of the model's `own` do."""
    is_moved = ~np.isin(np.array(own)[level_for(wh_px, own)], kept)
    becomes_too_large = too_large(wh_px, kept) & ~too_large(wh_px, own)
    return bool(is_moved @ weights < _FEW_BOXES and not becomes_too_large.any())


def too_small(input_wh_px: Floats, strides: Sequence[int]) -> Bools:
    return size_px(input_wh_px) < strides[0]


def too_large(input_wh_px: Floats, strides: Sequence[int]) -> Bools:
    return size_px(input_wh_px) > _MAX_CELLS * strides[-1]


_ROWS = 3000


@dataclass(frozen=True)
class Scene:
    """n boxes, each with the size of its image. Both kinds of weight add up to 1."""

    centre_xy: Floats
    wh_px: Floats
    image_wh: Floats
    shares: Floats
    """Every box of the dataset counts the same."""
    balanced: Floats
    """Every class counts the same."""

    @cached_property
    def usual_image_wh(self) -> tuple[int, int]:
        """The median long side, at the median aspect ratio."""
        long_px = self.quantile(np.maximum(*self.image_wh.T), 0.5)
        aspect = self.quantile(np.divide(*self.image_wh.T), 0.5)
        return round(long_px * min(aspect, 1)) or 1, round(long_px / max(aspect, 1)) or 1

    def is_cut(self, tiling: Tiling) -> Bools:
        xyxy = np.hstack([self.centre_xy - self.wh_px / 2, self.centre_xy + self.wh_px / 2])
        return ~tiling.holds(xyxy, self.image_wh)

    def quantile(self, values: Floats, q: float) -> float:
        order = values.argsort()
        rank = int(np.searchsorted(self.shares[order].cumsum(), q))
        return float(values[order[min(rank, len(order) - 1)]])


def some_rows(class_id: Ints) -> tuple[Ints, Floats, Floats]:
    """Few enough boxes to try hundreds of variants on, with their `shares` and `balanced` weights.

    Half of them are drawn with every class equal, so that rare classes are among them.
    """
    balanced = balanced_weights(class_id, np.ones(len(class_id)))
    is_small = len(class_id) <= _ROWS
    chance = np.ones(len(class_id)) if is_small else balanced + 1 / len(class_id)
    rows = drawn_rows(chance, min(len(class_id), _ROWS), np.random.default_rng(0))
    shares, balanced = 1 / chance[rows], balanced[rows] / chance[rows]
    return rows, shares / shares.sum(), balanced / balanced.sum()
