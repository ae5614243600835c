"""Anchors for each level, fitted to the boxes that belong on its grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np

from anchorkit.configs import Trainer
from anchorkit.detector import AnchorList, Detector, Level
from anchorkit.detector.anchors import split_by_level
from anchorkit.detector.assigners import ShapeAssigner
from anchorkit.fitting.fitter import Fitter
from anchorkit.fitting.search_budget import ROUGH
from anchorkit.fitting.sizes import Sizes
from anchorkit.geometry.arrays import Bools, Floats
from anchorkit.geometry.shapes import by_area
from anchorkit.tuning.grids import MIN_CELLS, level_for, size_px, too_coarse

# Widths and heights are blurred by this, in logarithms, before fitting. Anchors that are almost
# equal split similar boxes at random, and train worse.
BLUR = 0.35
# If the loss is a mean per level, a level is disabled when fewer boxes than this belong on it,
DISABLE_BELOW = 0.05
# unless this many are more than twice too large or too small for every level that is left.
STRANDED = 0.002
# Every level also sees all the shapes, scaled to its own size, with this total weight. So a level
# with few boxes or none still gets sensible anchors.
_PRIOR_WEIGHT = 0.005
_FIT_ROWS = 8000


class LevelFitter:
    def __init__(self, detector: Detector[AnchorList], trainer: Trainer) -> None:
        self.assigner = cast(ShapeAssigner, detector.assigner)
        self.strides, self._input_wh = detector.strides, detector.input_size
        self._total, self._whole_pixels = sum(detector.anchors.counts), trainer.whole_pixels

    def levels(
        self, wh_px: Floats, counts: Sequence[int], seed: int, *, may_disable: bool = True
    ) -> tuple[Level, ...]:
        """`counts[i]` anchors for level i, from the (n, 2) boxes that the trainer will see."""
        rng = np.random.default_rng(seed)
        active = strides = sorted(set(self.strides))
        # If the loss is a sum, an idle level costs nothing, and may still catch a rare object.
        if may_disable and self.assigner.averages_per_level:
            active = np.array(strides)[_active_levels(wh_px, strides)].tolist()
        level = level_for(wh_px, active)

        levels = []
        for stride in strides:
            # Levels of one stride share their boxes.
            shares = [count for count, s in zip(counts, self.strides, strict=True) if s == stride]
            if stride in active:
                own_wh = wh_px[level == active.index(stride)]
                anchor_wh = self._fit_level(own_wh, wh_px, stride, sum(shares), rng)
            else:
                anchor_wh = np.full((sum(shares), 2), self._disabled_side_px(stride < active[0]))
            levels += [Level(stride, part) for part in split_by_level(anchor_wh, shares)]
        return tuple(levels)

    def free_counts(self, wh_px: Floats, seed: int) -> list[int]:
        """The number of anchors that each level needs: at least one, and the same total."""
        rng = np.random.default_rng(seed)
        strides = sorted(set(self.strides))
        anchor_wh = _fit(self._blurred(wh_px, rng), np.ones(_FIT_ROWS), self._total, rng)
        wanted = np.bincount(level_for(anchor_wh, strides), minlength=len(strides))
        wanted = np.array([wanted[strides.index(s)] / self.strides.count(s) for s in self.strides])
        counts = np.ones(len(wanted), int)
        while counts.sum() < self._total:
            counts[np.argmax(wanted - counts)] += 1
        return counts.tolist()

    def finished(self, anchor_wh: Floats, stride: int) -> Level:
        """Anchors rounded, by rising area, and no smaller than the cell of a coarse level."""
        anchor_wh = self.rounded(anchor_wh)
        small = too_coarse(anchor_wh, stride, self.strides[0])
        anchor_wh[small] = np.ceil(anchor_wh[small] * stride / size_px(anchor_wh[small])[:, None])
        return Level(stride, by_area(anchor_wh))

    def rounded(self, wh: Floats) -> Floats:
        """Whole pixels, or tenths for sides under 10 where the trainer takes them."""
        whole = self._whole_pixels | (wh >= 10)
        return np.where(whole, np.maximum(wh.round(), 1), np.maximum(wh.round(1), 0.1))

    def _disabled_side_px(self, is_fine: bool) -> float:
        """Tiny on a fine level and huge on a coarse one, or the trainer reverses the levels."""
        if is_fine:
            return float(self.rounded(np.array(0.1)))
        return float(np.ceil(2 * self.assigner.reach * max(self._input_wh)))

    def _fit_level(
        self, own_wh: Floats, all_wh: Floats, stride: int, k: int, rng: np.random.Generator
    ) -> Floats:
        usual_px = np.sqrt(2) * MIN_CELLS * stride
        # A shape that would be longer than the input at this size gets wider instead.
        width_px = all_wh[:, 0] * usual_px / size_px(all_wh)
        width_px = np.clip(width_px, usual_px**2 / self._input_wh[1], self._input_wh[0])
        parts = [(np.column_stack([width_px, usual_px**2 / width_px]), _PRIOR_WEIGHT)]
        if len(own_wh):
            parts.append((own_wh, len(own_wh) / len(all_wh)))
        blurred_wh = np.vstack([self._blurred(wh, rng) for wh, _ in parts])
        anchor_wh = _fit(blurred_wh, np.repeat([weight for _, weight in parts], _FIT_ROWS), k, rng)
        return self.finished(anchor_wh, stride).anchors

    def _blurred(self, wh_px: Floats, rng: np.random.Generator) -> Floats:
        drawn_wh = wh_px[rng.integers(len(wh_px), size=_FIT_ROWS)]
        blurred_wh = drawn_wh * np.exp(rng.normal(0, BLUR, drawn_wh.shape))
        # Mirrored at the input's size, which no box exceeds. Clipping would pile boxes up there.
        return np.minimum(blurred_wh, np.square(self._input_wh) / blurred_wh)


def _active_levels(wh_px: Floats, strides: list[int]) -> Bools:
    level = level_for(wh_px, strides)
    share = np.bincount(level, minlength=len(strides)) / len(level)
    active = share >= min(DISABLE_BELOW, share.max())
    within_reach = active[level_for(wh_px * 2, strides)] | active[level_for(wh_px / 2, strides)]
    active |= np.bincount(level[~within_reach], minlength=len(strides)) / len(level) >= STRANDED
    # A level between two others has many positives from both sides.
    return np.logical_or.accumulate(active) & np.logical_or.accumulate(active[::-1])[::-1]


def _fit(wh_px: Floats, weights: Floats, k: int, rng: np.random.Generator) -> Floats:
    fitter = Fitter(Sizes(wh_px, weights), k, "search", "iou", ROUGH)
    return fitter.anchors(k, int(rng.integers(1 << 32)))
