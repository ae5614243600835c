"""Maximise the score itself: many sets of anchors are optimised on finer and finer summaries.

A climb finds only the nearest peak. So the search starts many sets, retries the best ones with one
anchor moved to poorly covered boxes, and passes the best on to a finer summary.
"""

from __future__ import annotations

import numpy as np

from anchorkit.fitting.binning import coarsened
from anchorkit.fitting.climb import climb
from anchorkit.fitting.objectives import Objective
from anchorkit.fitting.polish import polish
from anchorkit.fitting.search_budget import SearchBudget
from anchorkit.fitting.sizes import Sizes
from anchorkit.geometry.arrays import Floats

_USUAL_K = 9
# More anchors get more sizes and rounds, up to this factor, and beyond it fewer sets.
_MAX_GROWTH = 4
_PLACES_TRIED = 5
# Sets are on one peak if no anchor differs by more than this share of the boxes' mean shortfall.
_SAME_PEAK = 0.3


class AnchorSearch:
    """Holds the summaries of `sizes`, which come from `binned`, for searches up to `max_k`."""

    def __init__(
        self, sizes: Sizes, max_k: int, objective: Objective, budget: SearchBudget
    ) -> None:
        counts = [max(int(stage.sizes * _growth(max_k)), 4 * max_k) for stage in budget.stages]
        self._stages = list(zip(budget.stages, coarsened(sizes, counts), strict=True))
        self._sizes, self._objective, self._polish = sizes, objective, budget.polish

    def best(self, k: int, rng: np.random.Generator, start_wh: Floats | None = None) -> Floats:
        """The best (k, 2) anchors found. Half the sets build on `start_wh`, of fewer than k."""
        objective = self._objective
        sets_wh: Floats = np.empty(0)
        scores: Floats = np.empty(0)
        for stage, sizes in self._stages:
            # Few boxes make a rougher score, and leave time for more sets.
            spare_time = min(max(stage.sizes / len(sizes), 1), 2)
            n_sets = max(1, int(stage.sets * spare_time * min(_USUAL_K * _MAX_GROWTH / k, 1) ** 2))
            if len(sets_wh):
                sets_wh = _best_distinct(sets_wh, scores, n_sets, objective)
            else:
                starts = [np.empty((0, 2))] + ([] if start_wh is None else [start_wh])
                each = max(1, n_sets // len(starts))
                sets_wh = np.vstack([_seeded(sizes, s, each, k, objective, rng) for s in starts])
            sets_wh, scores = climb(sizes, sets_wh, objective, stage.steps, stage.reach)
            for _ in range(round(stage.rounds * _growth(k))):
                parents_wh = _best_distinct(sets_wh, scores, 1 + n_sets // 4, objective)
                tries_wh = _relocated(sizes, np.resize(parents_wh, (n_sets, k, 2)), objective, rng)
                tries_wh, try_scores = climb(sizes, tries_wh, objective, stage.steps, stage.reach)
                sets_wh, scores = np.vstack([sets_wh, tries_wh]), np.hstack([scores, try_scores])
        best_wh = sets_wh[scores.argmax()]
        return polish(self._sizes, best_wh, objective) if self._polish else best_wh


def _growth(k: int) -> float:
    return min(max(k / _USUAL_K, 1), _MAX_GROWTH)


def _seeded(
    sizes: Sizes,
    start_wh: Floats,
    n_sets: int,
    k: int,
    objective: Objective,
    rng: np.random.Generator,
) -> Floats:
    """Sets grown from `start_wh` one anchor at a time, in the manner of greedy k-means++."""
    sets_wh = np.empty((n_sets, k, 2), np.float32)
    sets_wh[:, : len(start_wh)] = start_wh
    scores = objective.score(objective.similarity(sizes.wh, sets_wh[0, : len(start_wh), None]))
    covered = np.tile(scores.max(axis=0, initial=0), (n_sets, 1))
    for i in range(len(start_wh), k):
        sets_wh[:, i], covered = _new_anchor(sizes, covered, covered, objective, rng)
    return sets_wh


def _relocated(
    sizes: Sizes, sets_wh: Floats, objective: Objective, rng: np.random.Generator
) -> Floats:
    """Each set with one random anchor moved to a poorly covered box."""
    n_sets, k, _ = sets_wh.shape
    moved = np.arange(n_sets), rng.integers(k, size=n_sets)
    scores = objective.score(objective.similarity(sizes.wh, sets_wh[:, :, None]))
    covered_by_all = scores.max(axis=1)
    scores[moved] = 0
    tries_wh = sets_wh.copy()
    tries_wh[moved], _ = _new_anchor(sizes, covered_by_all, scores.max(axis=1), objective, rng)
    return tries_wh


def _new_anchor(
    sizes: Sizes, drawn_by: Floats, covered: Floats, objective: Objective, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """For each set, the box that adds most to `covered` among a few, and the scores with it added.

    `covered` and `drawn_by` are (sets, n) scores of the boxes. The few are drawn in proportion to
    their shortfall in `drawn_by`.
    """
    n_sets = len(covered)
    odds = np.cumsum(np.maximum(1 - drawn_by, 0) * sizes.shares, axis=1)
    draws = rng.random((n_sets, _PLACES_TRIED), np.float32) * odds[:, -1:]
    places_wh = sizes.wh[(odds[:, None] >= draws[..., None]).argmax(axis=2)]
    scores = objective.score(objective.similarity(sizes.wh, places_wh[:, :, None]))
    scores = np.maximum(scores, covered[:, None])
    best = np.arange(n_sets), (scores * sizes.shares).sum(axis=2).argmax(axis=1)
    return places_wh[best], scores[best]


def _best_distinct(sets_wh: Floats, scores: Floats, count: int, objective: Objective) -> Floats:
    """The best sets, one from each peak, so that copies of the best do not displace the others."""
    alike = 1 - _SAME_PEAK * (1 - scores.max())
    waiting_wh = sets_wh[np.argsort(-scores, kind="stable")]
    leaders_wh: list[Floats] = []
    while len(waiting_wh) and len(leaders_wh) < count:
        leader_wh, waiting_wh = waiting_wh[0], waiting_wh[1:]
        leaders_wh.append(leader_wh)
        likeness = objective.similarity(leader_wh[:, None, None], waiting_wh).max(axis=2)
        waiting_wh = waiting_wh[likeness.min(axis=0) < alike]
    return np.stack(leaders_wh)
