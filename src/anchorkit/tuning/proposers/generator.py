"""New sizes and ratios for a generator, which harm no class and no size of box."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from anchorkit.detector import Detector, Generator
from anchorkit.detector.assigners.iou import GOOD_IOU, IouAssigner, place
from anchorkit.geometry.arrays import Bools, Floats
from anchorkit.tuning.grids import size_px
from anchorkit.tuning.proposers.generator_fit import QUICK, THOROUGH, GeneratorFit
from anchorkit.tuning.proposers.generator_space import GeneratorSpace, generator_space
from anchorkit.tuning.proposers.options import ProposalOptions, allowed_iou_drop
from anchorkit.tuning.sampling import Sample

# Anchors that score no more than this above the old ones are the same fit, found again.
_SAME_SCORE = 0.004
# One more size or ratio must gain this much, and one fewer must lose less than a third of it.
_WORTH_A_COUNT = 0.015
_REFITS, _RETREATS = 5, 3
_WELL_COVERED = GOOD_IOU + 0.03
# An old anchor may fit a few boxes by chance, in place as well as in size.
_BY_CHANCE = 0.25


def propose(
    detector: Detector[Generator], sample: Sample, labelled_wh_px: Floats, options: ProposalOptions
) -> Generator | None:
    """The search has no random part, so the seed changes nothing."""
    assigner, old = detector.assigner, detector.anchors
    assert isinstance(assigner, IouAssigner)
    placed = place(sample, detector.input_size)
    budget = THOROUGH if options.guards_classes else QUICK

    def fit_of(space: GeneratorSpace, weights: Floats = sample.balanced) -> GeneratorFit:
        return GeneratorFit(space, placed, weights, assigner.border, budget)

    fit = fit_of(generator_space(old, max(detector.input_size)))
    vector, old_score = fit.rough(), fit.score(fit.space.start)
    if not options.free_counts and fit.score(vector) - old_score < _SAME_SCORE / 2:
        return old
    vector = fit.refined(vector)
    if options.free_counts:
        fit, vector = _with_best_counts(fit, vector, fit_of)
    space = fit.space
    if not options.guards_classes:
        return space.generator_of(np.exp(vector))

    guard, weights, refit = _Guard(detector, sample), sample.balanced, fit
    for attempt in range(_REFITS + _RETREATS):
        if space.generator == old and fit.score(vector) - old_score < _SAME_SCORE:
            return None if attempt else old
        new = space.generator_of(refit.short_numbers(vector))
        if not (is_harmed := guard.harmed_rows(new)).any():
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
    """A class keeps nearly its mean IoU. So does each octave of sizes, unless it stays covered."""

    def __init__(self, detector: Detector[Generator], sample: Sample) -> None:
        self._detector, self._sample = detector, sample
        octave = np.log2(size_px(sample.wh_px).clip(1)).astype(int)
        self._groups = sample.class_id, octave
        self._sizes = [np.bincount(group, sample.weight).astype(float) for group in self._groups]
        by_class, by_size = (
            means - allowed_iou_drop(sizes)
            for means, sizes in zip(self._means(detector.anchors), self._sizes, strict=True)
        )
        if_covered = by_class - _BY_CHANCE / np.sqrt(self._sizes[0].clip(1))
        self._floors = (
            np.minimum(by_class, if_covered.clip(_WELL_COVERED)),
            np.minimum(by_size, _WELL_COVERED),
        )

    def harmed_rows(self, new: Generator) -> Bools:
        rows = zip(self._means(new), self._floors, self._groups, strict=True)
        return np.logical_or.reduce([(means < floor)[group] for means, floor, group in rows])

    def _means(self, anchors: Generator) -> list[Floats]:
        sample, detector = self._sample, self._detector
        iou = detector.assigner.coverage(sample, anchors, detector.input_size).best_iou
        assert iou is not None
        pairs = zip(self._groups, self._sizes, strict=True)
        return [np.bincount(group, sample.weight * iou) / n.clip(1e-30) for group, n in pairs]
