"""An estimate of how well a box is detected, from its size in the input.

The constants are fitted to fine-tuning runs. docs/benchmarks.md has the runs and the error.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anchorkit.geometry.arrays import Bools, Floats
from anchorkit.trial.sampling import level_for, size_px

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
