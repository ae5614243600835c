"""Maximise the score itself: many sets of anchors are optimised on finer and finer summaries.

A climb finds only the nearest peak. So the search starts many sets, retries the best ones with the
most promising moves of one anchor to poorly covered boxes, and passes the best on to a finer
summary.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anchorkit.fitting.scoring import BLOCK_PAIRS, Objective
from anchorkit.fitting.sizes import Sizes, coarsened
from anchorkit.geometry.arrays import Floats, Ints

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


_ALL_BINS = 1 << 20


@dataclass(frozen=True)
class Stage:
    """`sets` sets of anchors climb on a summary of `sizes` sizes; each round adds as many tries.

    After each of the steps in `halved_after`, only the better half of the sets climbs on.
    """

    sizes: int
    sets: int
    rounds: int
    steps: int
    reach: float
    halved_after: tuple[int, ...] = ()


@dataclass(frozen=True)
class SearchBudget:
    """Stages on finer and finer summaries, scaled for nine anchors.

    Sets and sizes grow by up to `max_effort` times where many boxes share a bin.
    """

    stages: tuple[Stage, ...]
    polish: bool = False
    max_effort: float = 1


THOROUGH = SearchBudget(
    (
        Stage(sizes=300, sets=14, rounds=1, steps=8, reach=0.35, halved_after=(4,)),
        Stage(sizes=800, sets=7, rounds=2, steps=10, reach=0.2, halved_after=(4, 7)),
        Stage(sizes=2200, sets=3, rounds=0, steps=12, reach=0.05, halved_after=(4, 8)),
    ),
    polish=True,
    max_effort=2.5,
)
# Enough when the best set of k - 1 anchors is the start.
ONWARD = SearchBudget(
    (
        Stage(sizes=350, sets=14, rounds=1, steps=8, reach=0.35),
        Stage(sizes=1600, sets=3, rounds=0, steps=12, reach=0.15),
        Stage(sizes=_ALL_BINS, sets=1, rounds=0, steps=8, reach=0.02),
    )
)
# Enough for estimates, and for a few anchors on a smooth cloud of boxes.
ROUGH = SearchBudget((Stage(sizes=400, sets=4, rounds=0, steps=12, reach=0.3),))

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


# Improves one set of anchors by local search, where gradients do not help.
#
# Whole-pixel labels make the score bumpy, and boxes as wide as their image make cliffs in the ratio
# score. With few boxes the peaks stand far apart, and most are no box's own size.

# The shortest move of a side in each pass, in units of the boxes' mean shortfall, and whether the
# moves end on the sides of boxes. The peaks of IoU lie there, but not all those of the ratio score.
_PASSES = ((0.04, True), (0.008, False))
_MAX_ROUNDS = 4
_MARGIN = 1e-3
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
    margins = objective.similarity(anchor_wh[:, None], tries_wh).min(axis=1) ** 0.5 - _MARGIN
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
