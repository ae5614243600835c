"""New anchors that the trainer will use as written, and that train every box the old ones did."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from anchorkit.configs import Trainer
from anchorkit.detector import AnchorList, Detector, Level
from anchorkit.geometry.arrays import Floats
from anchorkit.geometry.shapes import by_area
from anchorkit.tuning.proposers.level_fit import LevelFitter
from anchorkit.tuning.proposers.recall_repair import repair_recall

# The trainer measures recall after scaling each image at random, so stay well above its limit.
RECALL_MARGIN = 0.005
# In a large dataset, a few labelling mistakes are not worth giving up the best anchors for.
_OUTLIERS = 1e-4


def propose(
    detector: Detector[AnchorList],
    trainer: Trainer,
    box_sets: list[Floats],
    *,
    free_counts: bool,
    seed: int,
) -> AnchorList | None:
    """Prefers anchors that lose no box. Else it accepts anchors that win as many as they lose."""
    fitter = LevelFitter(detector, trainer)
    assigner, old, wh_px = fitter.assigner, detector.anchors, box_sets[0]
    counts = fitter.free_counts(wh_px, seed) if free_counts else old.counts
    was_unmatched = [assigner.unmatched_sizes(wh, old) for wh in box_sets]
    second_best = None
    for levels in _candidates(fitter, wh_px, old, counts, seed):
        if math.isfinite(assigner.reach):
            for wh, before in zip(box_sets, was_unmatched, strict=True):
                levels = repair_recall(levels, wh, ~before, _allowed_misses(wh, trainer), fitter)
        new = trainer.anchor_list(levels)
        if trainer.would_reverse(new.levels):
            continue
        is_unmatched = (assigner.unmatched_sizes(wh, new) for wh in box_sets)
        pairs = list(zip(was_unmatched, is_unmatched, strict=True))
        if all(after.sum() <= before.sum() for before, after in pairs):
            if all((after & ~before).mean() <= _OUTLIERS for before, after in pairs):
                return new
            second_best = second_best or new
    return second_best


def _candidates(
    fitter: LevelFitter, wh_px: Floats, old: AnchorList, counts: Sequence[int], seed: int
) -> Iterator[tuple[Level, ...]]:
    """The fitted anchors; then with no level disabled; then closer and closer to the old ones."""
    yield fitter.levels(wh_px, counts, seed)
    levels = fitter.levels(wh_px, counts, seed, may_disable=False)
    yield levels
    if old.are_placeholders or list(counts) != old.counts:
        return
    for part in (0.5, 0.8):
        yield tuple(
            fitter.finished(a.anchors ** (1 - part) * by_area(b.anchors) ** part, a.stride)
            for a, b in zip(levels, old.levels, strict=True)
        )


def _allowed_misses(wh_px: Floats, trainer: Trainer) -> int:
    """How many boxes may stay unmatched before the trainer's AutoAnchor replaces the anchors."""
    recall = trainer.refit_recall
    return len(wh_px) if recall is None else int(len(wh_px) * (1 - recall - RECALL_MARGIN))
