"""Anchors for each level, fitted to the boxes that belong on its grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np

from anchorkit.detector import AnchorList, Detector, Level
from anchorkit.detector.anchors import split_by_level
from anchorkit.detector.assigners import ShapeAssigner
from anchorkit.fitting.fitter import Fitter
from anchorkit.fitting.search_budget import ROUGH
from anchorkit.fitting.sizes import Sizes
from anchorkit.geometry.arrays import Floats
from anchorkit.geometry.boxes import by_area
from anchorkit.trial.sampling import (
    MIN_CELLS,
    drawn_rows,
    level_for,
    needed_levels,
    size_px,
    too_coarse,
)
from anchorkit.tuning.proposers.options import ProposalOptions

# Widths and heights are blurred by this, in logarithms, before fitting. Anchors that are almost
# equal split similar boxes at random, and train worse.
BLUR = 0.35
# Every level also sees all the shapes, scaled to its own size, with this total weight. So a level
# with few boxes or none still gets sensible anchors.
_PRIOR_WEIGHT = 0.005
_FIT_ROWS, _PRIOR_ROWS = 6000, 2000


class LevelFitter:
    """Fits anchors to the (n, 2) sizes `wh_px`. `weights` has one value for each of them."""

    def __init__(
        self, detector: Detector[AnchorList], wh_px: Floats, options: ProposalOptions
    ) -> None:
        self.assigner = cast(ShapeAssigner, detector.assigner)
        self._strides, self._input_wh = detector.strides, detector.input_size
        self._total, self._wh_px, self._options = sum(detector.anchors.counts), wh_px, options

    def active_strides(self, weights: Floats) -> list[list[int]]:
        """The sets of levels to try: those that the boxes need, then more and more of the rest."""
        strides = sorted(set(self._strides))
        # If the loss is a sum, an idle level costs nothing, and may still catch a rare object.
        if not self.assigner.averages_per_level:
            return [strides]
        needed = np.flatnonzero(needed_levels(self._wh_px, weights, strides))
        first, end = needed[0], needed[-1] + 1
        n_sets = 1 + max(first, len(strides) - end)
        return [strides[max(first - more, 0) : end + more] for more in range(n_sets)]

    def levels(self, weights: Floats, counts: Sequence[int], active: list[int]) -> list[Level]:
        """`counts[i]` anchors for level i, if its stride is among `active`."""
        rng = np.random.default_rng(self._options.seed)
        weights = weights / weights.sum()
        level = level_for(self._wh_px, active)
        shapes_wh = self._wh_px[drawn_rows(weights, _PRIOR_ROWS, rng)]

        levels = []
        for i, stride in enumerate(active):
            # Levels of one stride share their boxes.
            shares = [count for count, s in zip(counts, self._strides, strict=True) if s == stride]
            parts = [(self._at_size_of(shapes_wh, stride), _PRIOR_WEIGHT)]
            if (own := weights * (level == i)).any():
                parts.append((self._wh_px[drawn_rows(own, _FIT_ROWS, rng)], own.sum()))
            anchor_wh = self.finished(self._fit(parts, sum(shares), rng), stride).anchors
            levels += [Level(stride, part) for part in split_by_level(anchor_wh, shares)]
        return levels

    def free_counts(self, weights: Floats) -> list[int]:
        """The number of anchors that each level needs: at least one, and the same total."""
        rng = np.random.default_rng(self._options.seed)
        strides = sorted(set(self._strides))
        anchor_wh = self._fit(
            [(self._wh_px[drawn_rows(weights, _FIT_ROWS, rng)], 1)], self._total, rng
        )
        wanted = np.bincount(level_for(anchor_wh, strides), minlength=len(strides))
        wanted = np.array(
            [wanted[strides.index(s)] / self._strides.count(s) for s in self._strides]
        )
        counts = np.ones(len(wanted), int)
        while counts.sum() < self._total:
            counts[np.argmax(wanted - counts)] += 1
        return counts.tolist()

    def finished(self, anchor_wh: Floats, stride: int) -> Level:
        """Anchors rounded, by rising area, and no smaller than the cell of a coarse level."""
        anchor_wh = self._options.rounded(anchor_wh)
        small = too_coarse(anchor_wh, stride, self._strides[0])
        grown_wh = np.ceil(anchor_wh[small] * stride / size_px(anchor_wh[small])[:, None])
        # If the long side stops at its limit, the short side makes up for it.
        grown_wh = np.maximum(grown_wh, np.ceil(stride**2 / int(self._options.max_side_px)))
        anchor_wh[small] = self._options.rounded(grown_wh)
        return Level(stride, by_area(anchor_wh))

    def _at_size_of(self, wh_px: Floats, stride: int) -> Floats:
        """The same shapes at the usual size of a level's boxes, but no longer than the input."""
        usual_px = np.sqrt(2) * MIN_CELLS * stride
        width_px = wh_px[:, 0] * usual_px / size_px(wh_px)
        width_px = np.clip(width_px, usual_px**2 / self._input_wh[1], self._input_wh[0])
        return np.column_stack([width_px, usual_px**2 / width_px])

    def _fit(self, parts: list[tuple[Floats, float]], k: int, rng: np.random.Generator) -> Floats:
        """k anchors for the blurred sizes of all `parts`, each of which has a total weight."""
        wh_px = np.vstack([wh for wh, _ in parts])
        wh_px = wh_px * np.exp(rng.normal(0, BLUR, wh_px.shape))
        # Mirrored at the input's size, which no box exceeds. Clipping would pile boxes up there.
        wh_px = np.minimum(wh_px, np.square(self._input_wh) / wh_px)
        sizes = Sizes(
            wh_px, np.hstack([np.full(len(wh), weight / len(wh)) for wh, weight in parts])
        )
        return Fitter(sizes, k, "search", "iou", ROUGH).anchors(k, int(rng.integers(1 << 32)))
