"""New sizes and ratios for a generator, which harm no class and no size of box."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from anchorkit.detector import Detector, Generator
from anchorkit.detector.assigners.iou import GOOD_IOU
from anchorkit.geometry.arrays import Bools, Floats
from anchorkit.trial.sampling import Sample, size_px
from anchorkit.tuning.proposers.generator_fit import QUICK, THOROUGH, GeneratorFit, ServedBoxes
from anchorkit.tuning.proposers.generator_space import GeneratorSpace, generator_space
from anchorkit.tuning.proposers.grid_objective import octave
from anchorkit.tuning.proposers.options import ProposalOptions, allowed_iou_drop

# Anchors that score no more than this above the old ones are the same fit, found again.
_SAME_SCORE = 0.004
# One more size or ratio must gain this much, and one fewer must lose less than a third of it.
_WORTH_A_COUNT = 0.015
_REFITS, _RETREATS = 5, 3
_WELL_COVERED, _TRAINABLE = GOOD_IOU + 0.03, 0.4
# An old anchor may fit a few boxes by chance, in place as well as in size.
_BY_CHANCE = 0.25


def propose(
    detector: Detector[Generator], sample: Sample, labelled_wh_px: Floats, options: ProposalOptions
) -> Generator | None:
    """The search has no random part, so the seed changes nothing."""
    old, boxes = detector.anchors, ServedBoxes.of(detector, sample)
    budget = THOROUGH if options.guards_classes else QUICK

    def fit_of(space: GeneratorSpace, weights: Floats = sample.balanced) -> GeneratorFit:
        return GeneratorFit(space, boxes, weights, budget)

    fit = fit_of(generator_space(old, max(detector.input_size)))
    vector, old_score = fit.refined(fit.rough()), fit.score(fit.space.start)
    if options.free_counts:
        fit, vector = _with_best_counts(fit, vector, fit_of)
    space = fit.space
    if not options.guards_classes:
        return space.generator_of(np.exp(vector))

    guard, weights, refit = _Guard(sample, boxes.iou), sample.balanced, fit
    for attempt in range(_REFITS + _RETREATS):
        if space.generator == old and fit.score(vector) - old_score < _SAME_SCORE:
            return None if attempt else old
        new = space.generator_of(refit.short_numbers(vector))
        is_harmed = guard.harmed_rows(ServedBoxes.of(detector.with_anchors(new), sample).iou)
        if not is_harmed.any():
            return new
        if attempt < _REFITS:
            # However rare they are, the harmed boxes get enough weight to move an anchor.
            weights = weights * np.where(is_harmed, max(2, 0.04 / weights[is_harmed].sum()), 1)
            weights /= weights.sum()
            refit = fit_of(space, weights)
            vector = refit.refined(vector)
        else:
            vector = (vector + space.start) / 2
    return None


def _with_best_counts(
    fit: GeneratorFit, vector: Floats, fit_of: Callable[[GeneratorSpace], GeneratorFit]
) -> tuple[GeneratorFit, Floats]:
    """Adds sizes or ratios one by one while that pays, and then drops those that do little."""
    for change, min_gain in ((1, _WORTH_A_COUNT), (-1, -_WORTH_A_COUNT / 3)):
        while fits := list(map(fit_of, fit.space.other_counts(change))):
            found = [(other, other.refined(other.rough())) for other in fits]
            other, other_vector = max(found, key=lambda pair: pair[0].score(pair[1]))
            if other.score(other_vector) - fit.score(vector) < min_gain:
                break
            fit, vector = other, other_vector
    return fit, vector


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
