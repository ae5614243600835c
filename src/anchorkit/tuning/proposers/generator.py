"""New sizes and ratios for a generator, which harm no class and no size of box."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple, cast

import numpy as np

from anchorkit.detector import Detector, Generator
from anchorkit.detector.assigners import GroundTruth
from anchorkit.detector.assigners.grid_iou import Border, PlacedBoxes
from anchorkit.detector.assigners.iou import GOOD_IOU, IouAssigner, place
from anchorkit.fitting.search import climb
from anchorkit.geometry.arrays import Bools, Floats
from anchorkit.trial.sampling import Sample, size_px
from anchorkit.tuning.proposers.generator_space import GeneratorSpace
from anchorkit.tuning.proposers.grid_objective import GridObjective, draw_targets, octave
from anchorkit.tuning.proposers.options import ProposalOptions, allowed_iou_drop

# Anchors that score no more than this above the old ones are the same fit, found again.
_SAME_SCORE = 0.004
# One more size or ratio must gain this much, and one fewer must lose less than a third of it.
_WORTH_A_COUNT = 0.015
_REFITS, _RETREATS = 5, 3
_WELL_COVERED, _TRAINABLE = GOOD_IOU + 0.03, 0.4
# An old anchor may fit a few boxes by chance, in place as well as in size.
_BY_CHANCE = 0.25
# Of the score, for each unit of the logarithm by which a side is out of bounds.
_PENALTY = 0.05
# The same for each number's distance from the old one. It keeps idle levels as they are.
_INERTIA = 0.001
_ROUNDING, _MAX_STEP, _MAX_STARTS = 0.02, 0.3, 3
# A shorter number, or the old one, is worth this much of the score.
_FOR_A_SHORTER_NUMBER = 6e-5
# Many starts climb on a few boxes, and the best goes on with more.
_FEW_BOXES, _MANY_BOXES, _STEPS = 800, 2500, 20
# Anchors that are never written can be rougher.
_QUICK_BOXES, _QUICK_STEPS = 400, 12


def propose(
    detector: Detector[Generator], sample: Sample, labelled_wh_px: Floats, options: ProposalOptions
) -> Generator | None:
    """The search has no random part, so the seed changes nothing."""
    old, boxes = detector.anchors, ServedBoxes.of(detector, sample)
    space, weights = GeneratorSpace(old, max(detector.input_size)), sample.balanced
    if options.free_counts:
        space = _with_best_counts(space, boxes, weights)
    fit = refit = GeneratorFit(space, boxes, weights, is_quick=not options.guards_classes)
    if not options.guards_classes:
        return space.generator_of(np.exp(fit.rough()))

    guard, vector = _Guard(sample, boxes.iou), fit.refined(fit.rough())
    for attempt in range(_REFITS + _RETREATS):
        if space.generator == old and fit.score(vector) - fit.score(space.start) < _SAME_SCORE:
            return None if attempt else old
        new = space.generator_of(refit.short_numbers(vector))
        is_harmed = guard.harmed_rows(ServedBoxes.of(detector.with_anchors(new), sample).iou)
        if not is_harmed.any():
            return new
        if attempt < _REFITS:
            # However rare they are, the harmed boxes get enough weight to move an anchor.
            weights = weights * np.where(is_harmed, max(2, 0.04 / weights[is_harmed].sum()), 1)
            weights /= weights.sum()
            refit = GeneratorFit(space, boxes, weights)
            vector = refit.refined(vector)
        else:
            vector = (vector + space.start) / 2
    return None


def _with_best_counts(space: GeneratorSpace, boxes: ServedBoxes, weights: Floats) -> GeneratorSpace:
    """Adds sizes or ratios one by one while that pays, and then drops those that do little."""

    @cache
    def score(other: GeneratorSpace) -> float:
        fit = GeneratorFit(other, boxes, weights, is_quick=True)
        return fit.score(fit.rough())

    for change, min_gain in (1, _WORTH_A_COUNT), (-1, -_WORTH_A_COUNT / 3):
        while other := max(space.other_counts(change), key=score, default=None):
            if score(other) - score(space) < min_gain:
                break
            space = other
    return space


class ServedBoxes(NamedTuple):
    """Boxes, with the best IoU that the old anchors give each under the trainer's border rule."""

    placed: PlacedBoxes
    border: Border
    iou: Floats

    @classmethod
    def of(cls, detector: Detector[Generator], boxes: GroundTruth) -> ServedBoxes:
        assigner, input_wh = cast(IouAssigner, detector.assigner), detector.input_size
        iou = assigner.coverage(boxes, detector.anchors, input_wh).best_iou
        return cls(place(boxes, input_wh), assigner.border, cast(Floats, iou))


class _Guard:
    """A class keeps nearly its mean IoU. So does an octave of sizes, unless it stays trainable."""

    def __init__(self, sample: Sample, old_iou: Floats) -> None:
        self._weight, self._groups = sample.weight, (sample.class_id, octave(size_px(sample.wh_px)))
        self._sizes = [np.bincount(group, sample.weight).astype(float) for group in self._groups]
        pairs = zip(self._means(old_iou), self._sizes, strict=True)
        by_class, by_size = (means - allowed_iou_drop(sizes) for means, sizes in pairs)
        if_covered = (by_class - _BY_CHANCE / np.sqrt(self._sizes[0].clip(1))).clip(_WELL_COVERED)
        self._floors = np.minimum(by_class, if_covered), np.minimum(by_size, _TRAINABLE)

    def harmed_rows(self, new_iou: Floats) -> Bools:
        rows = zip(self._means(new_iou), self._floors, self._groups, strict=True)
        return np.logical_or.reduce([(means < floor)[group] for means, floor, group in rows])

    def _means(self, iou: Floats) -> list[Floats]:
        pairs = zip(self._groups, self._sizes, strict=True)
        return [np.bincount(group, self._weight * iou) / n.clip(1e-30) for group, n in pairs]


class GeneratorFit:
    """Searches `space` for anchors for `boxes`, whose rows count by `weights`."""

    def __init__(
        self, space: GeneratorSpace, boxes: ServedBoxes, weights: Floats, *, is_quick: bool = False
    ) -> None:
        self.space, self._steps = space, _QUICK_STEPS if is_quick else _STEPS
        counts = [_QUICK_BOXES] if is_quick else [_FEW_BOXES, _MANY_BOXES]
        targets = [draw_targets(boxes.placed, weights, boxes.iou, n) for n in counts]
        objectives = [GridObjective(each, space.generator, boxes.border) for each in targets]
        self._wh = targets[0].boxes.wh[:, targets[0].weight > 0]
        self._rough, self._fine = objectives[0], objectives[-1]

    def score(self, vector: Floats) -> float:
        """The objective, for the anchors as the framework rounds them."""
        exact_wh = self.space.exact_wh(vector)
        penalty, _ = self._penalty(vector, exact_wh)
        return self._fine.score(self.space.generator.finished(exact_wh)) - float(penalty)

    def rough(self) -> Floats:
        return max(self._climbed(self._rough, np.array(list(self._starts())), 0.3), key=self.score)

    def refined(self, vector: Floats) -> Floats:
        """Climbs again after hops of a whole list or one number: slopes miss unused anchors."""
        lists, singles = self.space.groups, np.eye(len(vector))
        for hop, moves in (0.5, lists), (0.9, singles), (0.25, singles), (0.08, singles):
            hops = self.space.allowed(vector + hop * np.vstack([moves, -1 * moves, 0 * vector]))
            starts = np.array(sorted(hops, key=self.score)[-_MAX_STARTS:])
            objective = self._rough if hop >= 0.5 else self._fine
            climbed = self._climbed(objective, starts, min(hop, 0.2))
            vector = max(starts[-1], *climbed, key=self.score)
        return vector

    def short_numbers(self, vector: Floats) -> Floats:
        """The values of `vector`. Each is the old one, or has as few digits as the score allows."""
        values, score = np.exp(vector), self.score(vector)
        for i, old in enumerate(self.space.values):
            tried: list[tuple[float, float]] = []
            for value in dict.fromkeys([float(f"{old:.3g}"), *_roundings(values[i])]):
                changed = np.log(np.where(np.arange(len(values)) == i, value, values))
                if np.abs(self.space.allowed(changed) - changed).max() < _ROUNDING:
                    tried.append((self.score(changed), value))
                    if tried[-1][0] >= score - _FOR_A_SHORTER_NUMBER:
                        del tried[:-1]
                        break
            score, values[i] = max(tried, default=(score, float(f"{values[i]:.3g}")))
        return values

    def _penalty(self, vectors: Floats, anchor_wh: Floats) -> tuple[Floats, Floats]:
        """For sizes out of bounds, overlapping levels and moved numbers; and its derivatives."""
        excess, moved = self.space.excess(anchor_wh), (vectors - self.space.start).round(9)
        overlaps = self.space.overlaps(vectors)
        # A box that two levels serve equally well was learnt worse. The square leaves no ridge.
        value = _PENALTY * np.abs(excess).sum(axis=(-2, -1)) + (overlaps**2).sum(axis=-1)
        slope = _PENALTY * np.tensordot(np.sign(excess), self.space.matrix)
        slope += 2 * overlaps @ self.space.overlap_matrix
        return value + _INERTIA * np.abs(moved).sum(axis=-1), slope + _INERTIA * np.sign(moved)

    def _starts(self) -> Iterator[Floats]:
        """The old anchors, with the first number alone or all of them moved to the small boxes.

        That move fades from the smallest anchor to the largest: quickly, slowly or not at all.
        """
        size, shape = _size_and_shape(self.space.exact_wh(self.space.start).T)
        box_size, box_shape = _size_and_shape(self._wh)
        shape = box_shape.mean() + (shape - shape.mean()) * box_shape.std() / max(shape.std(), 0.1)
        small = np.quantile(box_size, 0.15)
        first_alone = self.space.start.copy()
        first_alone[0] += min(small - size[self.space.matrix[:, 0, 0] > 0].min(), 0)
        yield self.space.allowed(first_alone)
        move = small - size.min()
        height = (size - size.min()) / max(np.ptp(size), 1e-9)
        for fade in (1 - height) ** 3, 1 - height, 1:
            moved = size + move * fade
            yield self.space.nearest(np.exp(np.transpose([moved + shape, moved - shape])))

    def _climbed(self, objective: GridObjective, starts: Floats, reach: float) -> Floats:
        def survey(vectors: Floats) -> tuple[Floats, Floats]:
            anchor_wh = self.space.exact_wh(vectors)
            scores, side_slopes = objective.slopes(anchor_wh)
            penalty, penalty_slopes = self._penalty(vectors, anchor_wh)
            slopes = np.tensordot(side_slopes, self.space.matrix) - penalty_slopes
            return scores - penalty, slopes.round(6)

        def move(vectors: Floats, steps: Floats) -> Floats:
            return self.space.allowed(vectors + steps.clip(-_MAX_STEP, _MAX_STEP))

        return climb(starts, survey, move, reach, self._steps)[0]


def _size_and_shape(wh: Floats) -> tuple[Floats, Floats]:
    """Logarithms, whose sum is that of the width, and whose difference is that of the height."""
    log_w, log_h = np.log(wh)
    return (log_w + log_h) / 2, (log_w - log_h) / 2


def _roundings(value: float) -> list[float]:
    """The nearer and the farther neighbour with two digits, and the nearer one with three."""
    unit = 10 ** (np.floor(np.log10(value)) - 1)
    near = sorted(unit * (value // unit + np.arange(2)), key=lambda x: abs(x - value))
    return [float(f"{x:.3g}") for x in (*near, value)]
