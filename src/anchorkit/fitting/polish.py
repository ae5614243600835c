"""Improves one set of anchors by local search, where gradients do not help.

Whole-pixel labels make the score bumpy, and boxes as wide as their image make cliffs in the ratio
score. With few boxes the peaks stand far apart, and most are no box's own size.
"""

from __future__ import annotations

import numpy as np

from anchorkit.fitting.objectives import Objective
from anchorkit.fitting.sizes import Sizes
from anchorkit.geometry.arrays import Floats, Ints

# The shortest move of a side in each pass, in units of the boxes' mean shortfall, and whether the
# moves end on the sides of boxes. The peaks of IoU lie there, but not all those of the ratio score.
_PASSES = ((0.04, True), (0.008, False))
_MAX_ROUNDS = 4
_ROUNDING = 1e-3
_WORTH_ANOTHER_ROUND = 4e-5
# Each side tries as many moves up and down as fit in this many pairs of a box and a try.
_PAIRS, _MAX_MOVES = 200_000, 5


def polish(sizes: Sizes, anchor_wh: Floats, objective: Objective) -> Floats:
    """(k, 2) anchors that score at least as well as those given."""
    anchor_wh, sides = anchor_wh.copy(), [np.unique(side) for side in sizes.wh.T]
    covered, _ = objective.nearest(sizes.wh, anchor_wh)
    shortfall = max(1 - float((covered * sizes.shares).sum()), 0)
    n_moves = int(np.clip((np.sqrt(_PAIRS / len(sizes)) - 1) / 2, 1, _MAX_MOVES))
    ranks = np.arange(-n_moves, n_moves + 1)
    for shortest, snaps in _PASSES:
        factors = np.exp(shortest * shortfall * ranks * np.abs(ranks), dtype=np.float32)
        for _ in range(_MAX_ROUNDS):
            widths, heights = anchor_wh.T[..., None] * factors
            if snaps:
                widths = _snapped(widths, sides[0], ranks)
                heights = _snapped(heights, sides[1], ranks)
            pairs = np.broadcast_arrays(widths[:, :, None], heights[:, None])
            tries_wh = np.stack(pairs, axis=3).reshape(len(anchor_wh), -1, 2)
            if _take_best(sizes, anchor_wh, tries_wh, covered, objective) < _WORTH_ANOTHER_ROUND:
                break
    return anchor_wh


def _snapped(tries: Floats, sides: Floats, ranks: Ints) -> Floats:
    """The nearest of the sorted `sides`, but at least `ranks` places from each row's middle try."""
    place = ((sides[1:] + sides[:-1]) / 2).searchsorted(tries)
    middle = place[:, ranks == 0]
    places_away = np.maximum(np.abs(place - middle), np.abs(ranks))
    return sides.take(middle + np.sign(ranks) * places_away, mode="clip")


def _take_best(
    sizes: Sizes, anchor_wh: Floats, tries_wh: Floats, covered: Floats, objective: Objective
) -> float:
    """Each anchor in turn takes the best of its (k, tries, 2) tries, or stays. Returns the gain.

    Updates `anchor_wh`, and `covered`, which is each box's best similarity.
    """
    k, gain = len(anchor_wh), 0.0
    # An anchor is judged on its own boxes and on those that it nearly has. The rest cannot lose.
    margins = objective.similarity(anchor_wh[:, None], tries_wh).min(axis=1) ** 0.5 - _ROUNDING
    for i, margin in enumerate(margins):
        rows = np.flatnonzero(objective.similarity(sizes.wh, anchor_wh[i]) >= covered * margin)
        # The other anchors, then this one, which so wins a tie, and then its tries.
        parts = (anchor_wh[:i], anchor_wh[i + 1 :], anchor_wh[i : i + 1], tries_wh[i])
        all_wh = np.concatenate(parts)
        similarity = objective.similarity(sizes.wh.T.take(rows, axis=1).T, all_wh[:, None])
        tried = np.maximum(similarity[k - 1 :], similarity[: k - 1].max(axis=0, initial=0))
        scores = (objective.score(tried) * sizes.shares[rows]).sum(axis=1)
        best = scores.argmax()
        anchor_wh[i], covered[rows] = all_wh[k - 1 + best], tried[best]
        gain += scores[best] - scores[0]
    return gain
