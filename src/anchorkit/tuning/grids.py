"""Which grid suits a box. A box's size is sqrt(w * h), in input pixels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anchorkit.geometry.arrays import Bools, Floats, Ints

# A box belongs to the coarsest level on which it spans this many cells: from 44 px at stride 16,
# and from 88 px at stride 32. Limits of 0.7 or 1.5 times these trained a little worse.
MIN_CELLS = 2.75
# A level is needed if this share of the boxes belongs on it,
_NEEDED = 0.05
# or if this share is more than twice too large or too small for every other level that is.
_STRANDED = 0.002


def size_px(wh_px: Floats) -> Floats:
    return np.sqrt(wh_px[..., 0] * wh_px[..., 1])


def level_for(wh_px: Floats, strides: Sequence[int]) -> Ints:
    """For each box, an index into the rising, distinct `strides`."""
    return np.searchsorted(MIN_CELLS * np.array(strides[1:]), size_px(wh_px), side="right")


def needed_levels(wh_px: Floats, weights: Floats, strides: Sequence[int]) -> Bools:
    """For each of the rising `strides`, whether the boxes need it. `weights` add up to 1."""
    level = level_for(wh_px, strides)
    share = np.bincount(level, weights, len(strides))
    needed = share >= min(_NEEDED, share.max())
    is_near = needed[level_for(wh_px * 2, strides)] | needed[level_for(wh_px / 2, strides)]
    return needed | (np.bincount(level, weights * ~is_near, len(strides)) >= _STRANDED)


def too_coarse(wh_px: Floats, stride: int, finest_stride: int, cells: float = 1) -> Bools:
    """Whether each box spans fewer than `cells` cells of a grid, though a finer grid exists."""
    return (size_px(wh_px) < cells * stride) & (stride > finest_stride)
