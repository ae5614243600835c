"""Maximises the score itself: many sets of anchors climb on finer and finer summaries.

A climb finds only the nearest peak. So the search starts many sets, retries the best ones with the
most promising moves of one anchor to poorly covered boxes, and passes the best on to a finer
summary.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from anchorkit.fitting.scoring import BLOCK_PAIRS, Objective, snapped
from anchorkit.fitting.sizes import Sizes, coarsened
from anchorkit.geometry.arrays import Floats


class Stage(NamedTuple):
    """`sets` sets of anchors climb on a summary of `sizes` sizes; each round adds as many tries.

    Sets and sizes grow by up to `max_effort` times where many boxes share a bin.
    """

    sizes: int
    sets: int
    rounds: int
    steps: int
    reach: float
    halved_after: tuple[int, ...] = ()
    max_effort: float = 1


# The stages are for nine anchors. They come from measuring score against time on real data.
_ON_ALL_BINS = Stage(sizes=1 << 20, sets=1, rounds=0, steps=8, reach=0.02)
THOROUGH = (
    Stage(sizes=300, sets=14, rounds=1, steps=8, reach=0.35, halved_after=(4,), max_effort=2.5),
    Stage(sizes=800, sets=7, rounds=2, steps=10, reach=0.2, halved_after=(4, 7), max_effort=2.5),
    Stage(sizes=2200, sets=3, rounds=0, steps=12, reach=0.05, halved_after=(4, 8), max_effort=2.5),
    _ON_ALL_BINS,
)
# Enough when the best set of k - 1 anchors is the start.
ONWARD = (
    Stage(sizes=350, sets=14, rounds=1, steps=8, reach=0.35),
    Stage(sizes=1600, sets=3, rounds=0, steps=12, reach=0.15),
    _ON_ALL_BINS,
)
# Enough for estimates, and for a few anchors on a smooth cloud of boxes.
ROUGH = (Stage(sizes=400, sets=4, rounds=0, steps=12, reach=0.3),)

_USUAL_BOXES_PER_BIN = 1.5
_USUAL_K = 9
# More anchors get more sizes and rounds, up to this factor, and beyond it fewer sets.
_MAX_GROWTH = 4
# The places that a new anchor is chosen from: in a new set, and in a set that has climbed.
_SEEDS_TRIED, _PLACES_TRIED = 5, 48
_MAX_PARENTS = 7
# Sets are on one peak if no anchor differs by more than this share of the boxes' mean shortfall.
_SAME_PEAK = 0.2
_ROUNDING = 1e-6
# By the product of a slope's sign and its last: 0, 1 or -1.
_STEP_FACTORS = np.array([1, 1.25, 0.55], np.float32)


def climb(
    points: Floats,
    survey: Callable[[Floats], tuple[Floats, Floats]],
    move: Callable[[Floats, Floats], Floats],
    reach: float,
    n_steps: int,
    halved_after: Container[int] = (),
) -> tuple[Floats, Floats]:
    """The best place that each of the (S, ...) `points` passes through, and its score.

    `survey` gives the points' scores and slopes, and `move` takes them by some steps. After each of
    the steps in `halved_after`, only the better half climbs on. The first step is `reach` times the
    best score's shortfall from 1, which is the scale of the clusters.

    Scores of anchors are made of ridges, so the size of a slope says little and only its sign is
    used (Rprop; Riedmiller and Braun, 1993): each coordinate has its own step, which grows while
    the sign holds and shrinks when it flips. That also moves anchors that few boxes use.
    """
    best, (best_scores, slopes) = points.copy(), survey(points)
    step = np.full_like(points, reach * max(1 - best_scores.max(), 1e-5))
    last_sign = np.zeros_like(points)
    for done in range(n_steps):
        if done in halved_after:
            ahead = np.argsort(-best_scores, kind="stable")[: (len(points) + 1) // 2]
            points, best, best_scores, slopes, step, last_sign = (
                each[ahead] for each in (points, best, best_scores, slopes, step, last_sign)
            )
        sign = np.sign(slopes)
        turn = sign * last_sign
        step *= _STEP_FACTORS.take(turn.astype(np.intp))
        last_sign = sign * (turn >= 0)
        points = move(points, sign * step)
        scores, slopes = survey(points)
        np.copyto(best.T, points.T, where=scores > best_scores)
        best_scores = np.maximum(best_scores, scores)
    return best, best_scores


class AnchorSearch:
    """Holds the summaries of `sizes`, which come from `binned`, for searches up to `max_k`."""

    def __init__(
        self, sizes: Sizes, max_k: int, objective: Objective, stages: Sequence[Stage]
    ) -> None:
        # Full bins mean whole-pixel labels, which make the score bumpy, or very many boxes, which
        # take longer to read than to search.
        crowding = max(float(sizes.weights.mean()) / _USUAL_BOXES_PER_BIN, 1)
        efforts = [min(crowding**0.4, stage.max_effort) for stage in stages]
        counts = [
            max(int(stage.sizes * effort * _growth(max_k)), 4 * max_k)
            for stage, effort in zip(stages, efforts, strict=True)
        ]
        self._stages = list(zip(stages, efforts, coarsened(sizes, counts), strict=True))
        self._objective = objective

    def best(self, k: int, rng: np.random.Generator, start_wh: Floats | None = None) -> Floats:
        """The best (k, 2) anchors found. Half the sets build on `start_wh`, of fewer than k."""
        objective = self._objective
        sets_wh: Floats = np.empty(0)
        scores: Floats = np.empty(0)
        for stage, effort, sizes in self._stages:
            # Few boxes make a rougher score, and leave time for more sets.
            spare_time = min(max(stage.sizes / len(sizes), 1), 2, stage.sets)
            scale = effort * spare_time * min(_USUAL_K * _MAX_GROWTH / k, 1) ** 2
            n_sets = max(1, int(stage.sets * scale))
            if len(sets_wh):
                sets_wh = _best_distinct(sets_wh, scores, n_sets)
            else:
                starts = [np.empty((0, 2))] + ([] if start_wh is None else [start_wh])
                each = max(1, n_sets // len(starts))
                sets_wh = np.vstack([_seeded(sizes, s, each, k, objective, rng) for s in starts])
            sets_wh, scores = _climbed(sizes, sets_wh, objective, stage)
            for _ in range(round(stage.rounds * _growth(k))):
                parents_wh = _best_distinct(sets_wh, scores, min(1 + n_sets // 2, _MAX_PARENTS))
                tries_wh = _relocated(sizes, parents_wh, n_sets, objective, rng)
                tries_wh, try_scores = _climbed(sizes, tries_wh, objective, stage)
                sets_wh, scores = np.vstack([sets_wh, tries_wh]), np.hstack([scores, try_scores])
        best_wh = sets_wh[scores.argmax()]
        return snapped(sizes, best_wh, objective) if stage is _ON_ALL_BINS else best_wh


def _growth(k: int) -> float:
    return min(max(k / _USUAL_K, 1), _MAX_GROWTH)


def _climbed(
    sizes: Sizes, sets_wh: Floats, objective: Objective, stage: Stage
) -> tuple[Floats, Floats]:
    def move(wh: Floats, steps: Floats) -> Floats:
        return wh * np.exp(steps @ objective.axes)

    survey = partial(_survey, sizes, objective)
    return climb(sets_wh, survey, move, stage.reach, stage.steps, stage.halved_after)


def _survey(sizes: Sizes, objective: Objective, sets_wh: Floats) -> tuple[Floats, Floats]:
    """Each set's score, and its slope for each anchor along each of the objective's axes."""
    n_sets, k, _ = sets_wh.shape
    if n_sets > 1 and n_sets * k * len(sizes) > BLOCK_PAIRS:
        halves = [_survey(sizes, objective, half) for half in np.array_split(sets_wh, 2)]
        scores, slopes = map(np.concatenate, zip(*halves, strict=True))
        return scores, slopes
    similarity, anchor = objective.nearest(sizes.wh, sets_wh)
    anchor = anchor + np.arange(0, n_sets * k, k)[:, None]
    own_wh = sets_wh.reshape(-1, 2).T.take(anchor, axis=1).transpose(1, 2, 0)
    slopes = np.empty((n_sets * k, 2), np.float32)
    for axis, slope in enumerate(objective.slopes(sizes.wh, own_wh, similarity)):
        slopes[:, axis] = np.bincount(anchor.ravel(), (slope * sizes.shares).ravel(), n_sets * k)
    return (objective.score(similarity) * sizes.shares).sum(axis=1), slopes.reshape(sets_wh.shape)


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
