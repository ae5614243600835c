"""The search for the numbers of a generator that score best on some weighted boxes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from anchorkit.detector import Detector, Generator
from anchorkit.detector.assigners import GroundTruth
from anchorkit.detector.assigners.grid_iou import Border, PlacedBoxes
from anchorkit.detector.assigners.iou import IouAssigner, place
from anchorkit.geometry.arrays import Floats
from anchorkit.tuning.proposers.generator_space import GeneratorSpace
from anchorkit.tuning.proposers.grid_objective import GridObjective, draw_targets

# Of the score, for each unit of the logarithm by which a side is out of bounds.
_PENALTY = 0.05
# The same for each number's distance from the old one. It keeps idle levels as they are.
_INERTIA = 0.001
_ROUNDING, _HOP = 0.02, 0.5
# A shorter number, or the old one, is worth this much of the score.
_FOR_A_SHORTER_NUMBER = 6e-5


class Budget(NamedTuple):
    """Each start climbs on `few_boxes`. For each jump, the best jumps and climbs on `boxes`."""

    few_boxes: int
    first_steps: int
    boxes: int
    last_steps: int
    jumps: tuple[float, ...]


THOROUGH, QUICK = Budget(800, 20, 2500, 14, (0.9, 0.3, 0.1)), Budget(400, 12, 400, 0, ())


class ServedBoxes(NamedTuple):
    """Boxes, with the best IoU that the old anchors give each under the trainer's border rule."""

    placed: PlacedBoxes
    border: Border
    iou: Floats

    @classmethod
    def of(cls, detector: Detector[Generator], boxes: GroundTruth) -> ServedBoxes:
        assigner, input_wh = detector.assigner, detector.input_size
        iou = assigner.coverage(boxes, detector.anchors, input_wh).best_iou
        assert isinstance(assigner, IouAssigner) and iou is not None
        return cls(place(boxes, input_wh), assigner.border, iou)


class GeneratorFit:
    """Searches `space` for anchors for `boxes`, whose rows count by `weights`."""

    def __init__(
        self, space: GeneratorSpace, boxes: ServedBoxes, weights: Floats, budget: Budget = THOROUGH
    ) -> None:
        self.space, self._budget = space, budget
        counts = dict.fromkeys([budget.few_boxes, budget.boxes])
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
        starts = np.array(list(self._starts()))
        return max(
            self._climbed(self._rough, starts, self._budget.first_steps, 0.12), key=self.score
        )

    def refined(self, vector: Floats) -> Floats:
        if self._budget.jumps:
            # Another peak often has the same ratios or sizes, all shifted by one place.
            hops = _HOP * np.vstack([self.space.groups, -1 * self.space.groups, 0 * vector])
            starts = self.space.allowed(vector + hops)
            vector = max(
                vector,
                *self._climbed(self._rough, starts, self._budget.last_steps, 0.1),
                key=self.score,
            )
        for jump in self._budget.jumps:
            vector = self._jumped(vector, jump)
            climbed = self._climbed(
                self._fine, vector[None], self._budget.last_steps, min(jump / 6, 0.06)
            )
            vector = max(vector, *climbed, key=self.score)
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

    def _jumped(self, vector: Floats, jump: float) -> Floats:
        """Moves each list and each number both ways. Slopes miss unused anchors, and steps."""
        score = self.score(vector)
        for move in jump * np.vstack([self.space.groups, np.eye(len(vector))]):
            for tried in map(self.space.allowed, (vector + move, vector - move)):
                if (tried_score := self.score(tried)) > score + _FOR_A_SHORTER_NUMBER:
                    vector, score = tried, tried_score
                    break
        return vector

    def _climbed(
        self, objective: GridObjective, vectors: Floats, n_steps: int, first_step: float
    ) -> Floats:
        """Rprop from (S, P) starts. By following only signs, it also moves little-used anchors."""
        space, best, top = self.space, vectors.copy(), np.full(len(vectors), -np.inf)
        step, last = np.full_like(vectors, first_step), np.zeros_like(vectors)
        for _ in range(n_steps):
            anchor_wh = space.exact_wh(vectors)
            scores, slopes = objective.slopes(anchor_wh)
            penalty, penalty_slope = self._penalty(vectors, anchor_wh)
            scores = scores - penalty
            best[scores > top], top = vectors[scores > top], np.maximum(scores, top)
            slope = np.tensordot(slopes, space.matrix) - penalty_slope
            sign = np.sign(slope) * (np.abs(slope) > 1e-6)
            step = np.minimum(step * np.choose((sign * last + 1).astype(int), [0.5, 1, 1.2]), 0.3)
            vectors, last = space.allowed(vectors + sign * step), sign
        return best


def _size_and_shape(wh: Floats) -> tuple[Floats, Floats]:
    """Logarithms, whose sum is that of the width, and whose difference is that of the height."""
    log_w, log_h = np.log(wh)
    return (log_w + log_h) / 2, (log_w - log_h) / 2


def _roundings(value: float) -> list[float]:
    """The nearer and the farther neighbour with two digits, and the nearer one with three."""
    unit = 10 ** (np.floor(np.log10(value)) - 1)
    near = sorted(unit * (value // unit + np.arange(2)), key=lambda x: abs(x - value))
    return [float(f"{x:.3g}") for x in (*near, value)]
