"""Move many sets of anchors uphill at once."""

from __future__ import annotations

import numpy as np

from anchorkit.fitting.objectives import BLOCK_PAIRS, Objective
from anchorkit.fitting.search_budget import Stage
from anchorkit.fitting.sizes import Sizes
from anchorkit.geometry.arrays import Floats

# By the product of a slope's sign and its last: 0, 1 or -1.
_STEP_FACTORS = np.array([1, 1.25, 0.55], np.float32)


def climb(
    sizes: Sizes, sets_wh: Floats, objective: Objective, stage: Stage
) -> tuple[Floats, Floats]:
    """The best place that each of the (sets, k, 2) anchor sets passed through, and its score.

    The scores are made of ridges, so the size of a slope says little and only its sign is used
    (Rprop; Riedmiller and Braun, 1993): each coordinate has its own step, which grows while the
    sign holds and shrinks when it flips. The first step is `stage.reach` times the mean shortfall
    of a box's similarity, which is the scale of the clusters.
    """
    best_wh = sets_wh.copy()
    best_scores, slopes = _survey(sizes, sets_wh, objective)
    step = np.full_like(sets_wh, stage.reach * max(1 - best_scores.max(), 1e-5))
    last_sign = np.zeros_like(sets_wh)
    for done in range(stage.steps):
        if done in stage.halved_after:
            ahead = np.argsort(-best_scores, kind="stable")[: (len(sets_wh) + 1) // 2]
            sets_wh, best_wh, best_scores, slopes, step, last_sign = (
                each[ahead] for each in (sets_wh, best_wh, best_scores, slopes, step, last_sign)
            )
        sign = np.sign(slopes)
        turn = sign * last_sign
        step *= _STEP_FACTORS.take(turn.astype(np.intp))
        last_sign = sign * (turn >= 0)
        sets_wh = sets_wh * np.exp((sign * step) @ objective.axes)
        scores, slopes = _survey(sizes, sets_wh, objective)
        np.copyto(best_wh, sets_wh, where=(scores > best_scores)[:, None, None])
        best_scores = np.maximum(best_scores, scores)
    return best_wh, best_scores


def _survey(sizes: Sizes, sets_wh: Floats, objective: Objective) -> tuple[Floats, Floats]:
    """Each set's score, and its slope for each anchor along each of the objective's axes."""
    n_sets, k, _ = sets_wh.shape
    if n_sets > 1 and n_sets * k * len(sizes) > BLOCK_PAIRS:
        halves = [_survey(sizes, half, objective) for half in np.array_split(sets_wh, 2)]
        scores, slopes = map(np.concatenate, zip(*halves, strict=True))
        return scores, slopes
    similarity, anchor = objective.nearest(sizes.wh, sets_wh)
    anchor = anchor + np.arange(0, n_sets * k, k)[:, None]
    own_wh = sets_wh.reshape(-1, 2).T.take(anchor, axis=1).transpose(1, 2, 0)
    slopes = np.empty((n_sets * k, 2), np.float32)
    for axis, slope in enumerate(objective.slopes(sizes.wh, own_wh, similarity)):
        slopes[:, axis] = np.bincount(anchor.ravel(), (slope * sizes.shares).ravel(), n_sets * k)
    return (objective.score(similarity) * sizes.shares).sum(axis=1), slopes.reshape(sets_wh.shape)
