"""Improves one set of anchors by local search, where gradients do not help.

Whole-pixel labels make the score bumpy, and boxes as wide as their image make cliffs in the ratio
score.
"""

from __future__ import annotations

import numpy as np

from anchorkit.fitting.objectives import BLOCK_PAIRS, Objective
from anchorkit.fitting.scoring import coverage
from anchorkit.fitting.sizes import Sizes
from anchorkit.geometry.arrays import Floats

_COMPASS = np.array([[1, 0], [1, 1], [0, 1], [-1, 1], [-1, 0], [-1, -1], [0, -1], [1, -1]])
# In log sizes. No move comes first, so that it wins a tie.
_MOVES = np.vstack([[0, 0], _COMPASS, _COMPASS * 0.45, _COMPASS * 0.2]).astype(np.float32)
_REACHES = (0.1, 0.01)
_MAX_ROUNDS = 6
_WORTH_ANOTHER_ROUND = 2e-5
_FEW_SIZES = 256
_SIDES_TRIED = 12


def polish(sizes: Sizes, anchor_wh: Floats, objective: Objective) -> Floats:
    """(k, 2) anchors that score at least as well as those given."""
    for reach in _REACHES:
        for _ in range(_MAX_ROUNDS):
            anchor_wh, gain = _try_moves(sizes, anchor_wh, objective, reach)
            if gain < _WORTH_ANOTHER_ROUND:
                break
    # The peaks of IoU lie where an anchor's sides equal those of some boxes.
    if len(sizes) <= _FEW_SIZES:
        return _try_peaks(sizes, anchor_wh, objective)
    nearest_side = np.abs(sizes.wh.T - anchor_wh[..., None]).argmin(axis=2)
    snapped_wh = np.take_along_axis(sizes.wh, nearest_side, axis=0)
    return max(snapped_wh, anchor_wh, key=lambda wh: coverage(sizes, wh, objective).score)


def _try_peaks(sizes: Sizes, anchor_wh: Floats, objective: Objective) -> Floats:
    """Each anchor in turn tries every pairing of the boxes' widths and heights nearest its own.

    With few boxes these peaks stand far apart, and most are no box's own size.
    """
    anchor_wh, sides = anchor_wh.copy(), [np.unique(side) for side in sizes.wh.T]
    scores = objective.score(objective.similarity(sizes.wh, anchor_wh[:, None]))
    for i, wh in enumerate(anchor_wh):
        near = [
            side[np.argsort(np.abs(np.log(side / own)))[:_SIDES_TRIED]]
            for side, own in zip(sides, wh, strict=True)
        ]
        tries_wh = np.vstack([np.stack(np.meshgrid(*near), axis=2).reshape(-1, 2), wh])
        tried = objective.score(objective.similarity(sizes.wh, tries_wh[:, None]))
        scores[i] = 0
        best = (np.maximum(tried, scores.max(axis=0)) * sizes.shares).sum(axis=1).argmax()
        anchor_wh[i], scores[i] = tries_wh[best], tried[best]
    return anchor_wh


def _try_moves(
    sizes: Sizes, anchor_wh: Floats, objective: Objective, reach: float
) -> tuple[Floats, float]:
    """Every anchor takes the move that is best for its own boxes. Returns them and the gain."""
    similarity, anchor = objective.nearest(sizes.wh, anchor_wh)
    factors = np.exp(_MOVES * (reach * (1 - float((similarity * sizes.shares).sum()))))
    by_anchor = np.argsort(anchor.astype(np.uint16), kind="stable")
    anchor, shares = anchor[by_anchor], sizes.shares[by_anchor]
    starts = np.flatnonzero(np.diff(anchor, prepend=-1))
    # In units of its own anchor's sides, every box faces the same moves.
    relative_wh = (sizes.wh.T.take(by_anchor, axis=1) / anchor_wh.T.take(anchor, axis=1)).T

    def totals(block: Floats) -> Floats:
        scores = objective.score(objective.similarity(relative_wh, block[:, None]))
        return np.add.reduceat(scores * shares, starts, axis=1)

    n_blocks = min(len(factors), 1 + len(factors) * len(sizes) // BLOCK_PAIRS)
    scores = np.concatenate([totals(block) for block in np.array_split(factors, n_blocks)])
    moved_wh = anchor_wh.copy()
    moved_wh[anchor[starts]] *= factors[scores.argmax(axis=0)]
    return moved_wh, float((scores.max(axis=0) - scores[0]).sum())
