"""Maximise the score itself: many sets of anchors are optimised on finer and finer summaries.

A climb finds only the nearest peak. So the search starts many sets, retries the best ones with the
most promising moves of one anchor to poorly covered boxes, and passes the best on to a finer
summary.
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
# A search's effort rises where a bin holds more boxes than this.
_USUAL_BOXES_PER_BIN = 1.5
# The places that a new anchor is chosen from: in a new set, and in a set that has climbed.
_SEEDS_TRIED, _PLACES_TRIED = 5, 48
_MAX_PARENTS = 7
# Sets are on one peak if no anchor differs by more than this share of the boxes' mean shortfall.
_SAME_PEAK = 0.2
_ROUNDING = 1e-6


class AnchorSearch:
    """Holds the summaries of `sizes`, which come from `binned`, for searches up to `max_k`."""

    def __init__(
        self, sizes: Sizes, max_k: int, objective: Objective, budget: SearchBudget
    ) -> None:
        # Full bins mean whole-pixel labels, which make the score bumpy, or very many boxes, which
        # take longer to read than to search.
        crowding = max(float(sizes.weights.mean()) / _USUAL_BOXES_PER_BIN, 1)
        self._effort = min(crowding**0.4, budget.max_effort)
        scale = self._effort * _growth(max_k)
        counts = [max(int(stage.sizes * scale), 4 * max_k) for stage in budget.stages]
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
            scale = self._effort * spare_time * min(_USUAL_K * _MAX_GROWTH / k, 1) ** 2
            n_sets = max(1, int(stage.sets * scale))
            if len(sets_wh):
                sets_wh = _best_distinct(sets_wh, scores, n_sets)
            else:
                starts = [np.empty((0, 2))] + ([] if start_wh is None else [start_wh])
                each = max(1, n_sets // len(starts))
                sets_wh = np.vstack([_seeded(sizes, s, each, k, objective, rng) for s in starts])
            sets_wh, scores = climb(sizes, sets_wh, objective, stage)
            for _ in range(round(stage.rounds * _growth(k))):
                parents_wh = _best_distinct(sets_wh, scores, min(1 + n_sets // 2, _MAX_PARENTS))
                tries_wh = _relocated(sizes, parents_wh, n_sets, objective, rng)
                tries_wh, try_scores = climb(sizes, tries_wh, objective, stage)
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
        places_wh = _poorly_covered(sizes, covered, _SEEDS_TRIED, rng)
        scores = objective.score(objective.similarity(sizes.wh, places_wh[:, :, None]))
        scores = np.maximum(scores, covered[:, None])
        best = np.arange(n_sets), (scores * sizes.shares).sum(axis=2).argmax(axis=1)
        sets_wh[:, i], covered = places_wh[best], scores[best]
    return sets_wh


def _relocated(
    sizes: Sizes, sets_wh: Floats, count: int, objective: Objective, rng: np.random.Generator
) -> Floats:
    """The `count` sets that lose least by moving one anchor to a poorly covered box.

    As in k-medoids, each box's best and second-best scores give the worth of all moves at once.
    """
    k = sets_wh.shape[1]
    anchors = np.arange(k)[:, None]
    scores = objective.score(objective.similarity(sizes.wh, sets_wh[:, :, None]))
    covered = scores.max(axis=1, keepdims=True)
    owns = scores == covered
    second = (scores * ~owns).max(axis=1, keepdims=True)
    (places_wh,) = _poorly_covered(sizes, covered.mean(axis=0), _PLACES_TRIED, rng)
    added = objective.score(objective.similarity(sizes.wh, places_wh[:, None]))
    won = np.maximum(added, covered)
    lost = np.maximum(added, second)
    lost -= won
    won -= covered
    # By set, anchor and place.
    gains = (won @ sizes.shares)[:, None] + (owns * sizes.shares) @ lost.swapaxes(1, 2)
    # An anchor that stays in its own cluster would mostly climb back.
    _, host = objective.nearest(places_wh, sets_wh)
    gains[(host[:, None] == anchors) & (gains <= _ROUNDING)] = -1
    ranking = np.argsort(-gains, axis=None)[: count * _PLACES_TRIED // 4]
    parent, anchor, place = np.unravel_index(ranking, gains.shape)
    # Moves of one anchor into one cluster would climb to one peak.
    _, first = np.unique((parent * k + anchor) * k + host[parent, place], return_index=True)
    chosen = np.sort(first)[:count]
    tries_wh = sets_wh[parent[chosen]]
    tries_wh[np.arange(len(chosen)), anchor[chosen]] = places_wh[place[chosen]]
    return tries_wh


def _poorly_covered(sizes: Sizes, covered: Floats, count: int, rng: np.random.Generator) -> Floats:
    """(sets, count, 2) boxes, drawn in proportion to their shortfall in the (sets, n) `covered`."""
    odds = np.cumsum(np.maximum(1 - covered, 0) * sizes.shares, axis=1)
    draws = rng.random((len(covered), count), np.float32) * odds[:, -1:]
    return sizes.wh[(odds[:, None] >= draws[..., None]).argmax(axis=2)]


def _best_distinct(sets_wh: Floats, scores: Floats, count: int) -> Floats:
    """The best sets, one from each peak, so that copies of the best do not displace the others."""
    sets_wh = sets_wh[np.argsort(-scores, kind="stable")]
    # Sorted widths and sorted heights compare two sets without pairing their anchors.
    sides = np.log(np.sort(sets_wh, axis=1)).reshape(len(sets_wh), -1).T.copy()
    apart = np.abs(sides[:, None] - sides[..., None]).max(axis=0)
    alike = apart <= _SAME_PEAK * max(1 - scores.max(), 0)
    return sets_wh[alike.argmax(axis=0) == np.arange(len(sets_wh))][:count]
