"""New anchors for a YOLO that the trainer will use as written, and that harm no box or class."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from anchorkit.detector import AnchorList, Detector, Level
from anchorkit.detector.anchors import split_by_level
from anchorkit.fitting.scoring import best_iou
from anchorkit.geometry.arrays import Bools, Floats
from anchorkit.geometry.boxes import by_area
from anchorkit.trial.sampling import Sample
from anchorkit.tuning.proposers.level_fit import LevelFitter
from anchorkit.tuning.proposers.options import ProposalOptions, allowed_iou_drop
from anchorkit.tuning.proposers.recall_repair import RecallRepair

# In a large dataset, a few labelling mistakes are not worth giving up the best anchors for.
_OUTLIERS = 1e-4
# If keeping rare sizes in reach costs more mean IoU than this, one more level must help.
_MAX_REPAIR_COST = 0.04
# So it must if an idle level cannot get out of the way.
_MAX_STRAY_BATCHES = 0.25
_MANY_MISSED = 0.1
_REFITS = 3
_BOOST = 4.0


def propose(
    detector: Detector[AnchorList], sample: Sample, labelled_wh_px: Floats, options: ProposalOptions
) -> AnchorList | None:
    """Prefers anchors that lose no box, unless others match many more of the boxes."""
    proposer = _Proposer(detector, sample, labelled_wh_px, options, keeps_old=True)
    old = options.baseline or detector.anchors
    new = _without_loss(proposer, old, (sample.wh_px, labelled_wh_px))
    # With a short reach, it takes every anchor to keep what the old ones matched.
    if (missed := proposer.missed_share(new or old)) > _MANY_MISSED:
        free = _Proposer(detector, sample, labelled_wh_px, options, keeps_old=False)
        other = next(free.candidates(), None)
        if other and free.missed_share(other) < missed - _MANY_MISSED / 2:
            return other
    return new


def _without_loss(
    proposer: _Proposer, old: AnchorList, box_sets: Sequence[Floats]
) -> AnchorList | None:
    """Anchors that lose no box, or else that win as many as they lose."""
    assigner, was_unmatched = proposer.fitter.assigner, None
    second_best = None
    for new in proposer.candidates():
        if proposer.keeps_every_box(new):
            return new
        was_unmatched = was_unmatched or [
            assigner.count_size_matches(wh, old) == 0 for wh in box_sets
        ]
        is_unmatched = (assigner.count_size_matches(wh, new) == 0 for wh in box_sets)
        pairs = list(zip(was_unmatched, is_unmatched, strict=True))
        if all(after.sum() <= before.sum() for before, after in pairs):
            if all((after & ~before).mean() <= _OUTLIERS for before, after in pairs):
                return new
            second_best = second_best or new
    return second_best


class _Proposer:
    def __init__(
        self,
        detector: Detector[AnchorList],
        sample: Sample,
        labelled_wh_px: Floats,
        options: ProposalOptions,
        *,
        keeps_old: bool,
    ) -> None:
        self._old, self._sample, self._trainer = detector.anchors, sample, options.trainer
        self.fitter = LevelFitter(detector, sample.wh_px, options)
        self._counts = self._old.counts
        if options.free_counts:
            self._counts = self.fitter.free_counts(sample.balanced)
        reach = min(self.fitter.assigner.reach, detector.max_growth)
        self._repair = None
        if math.isfinite(reach):
            self._repair = RecallRepair(
                detector, reach, sample, labelled_wh_px, options, keeps_old=keeps_old
            )
        drop = allowed_iou_drop(sample.class_sizes)
        old = options.baseline or self._old
        self._min_class_iou = self._class_iou(old) - drop if options.guards_classes else None

    def candidates(self) -> Iterator[AnchorList]:
        """Anchors that the trainer will not reverse and that harm no class, best first.

        They are fitted with idle levels, then with fewer, and then they move towards the old ones.
        """
        stride_sets = self.fitter.active_strides(self._sample.balanced)
        weights = self._sample.balanced
        for active in stride_sets:
            for _ in range(_REFITS):
                fitted = self.fitter.levels(weights, self._counts, active)
                new = self._completed(fitted)
                if active is not stride_sets[-1] and self._needs_more_levels(fitted, new):
                    break
                if not (harmed := self._harmed_classes(new)).any():
                    if not self._trainer.would_reverse(new.levels):
                        yield new
                    break
                weights = weights * np.where(harmed, _BOOST, 1)[self._sample.class_id]
        if self._old.are_placeholders or self._counts != self._old.counts:
            return
        for part in (0.3, 0.6, 0.85):
            if self._is_allowed(new := self._blended(fitted, np.full(sum(self._counts), part))):
                yield new
        # Among very many small classes, some object to every such step. Then single anchors move.
        parts, moved = np.ones(sum(self._counts)), None
        for i in range(len(parts)):
            tried = np.where(np.arange(len(parts)) == i, 0.4, parts)
            if self._is_allowed(new := self._blended(fitted, tried)):
                parts, moved = tried, new
        if moved:
            yield moved

    def missed_share(self, anchors: AnchorList) -> float:
        is_limited = math.isfinite(self.fitter.assigner.reach)
        return self._repair.missed_share(anchors) if self._repair and is_limited else 0

    def keeps_every_box(self, new: AnchorList) -> bool:
        """True if that is certain without a pass over the boxes."""
        if math.isinf(self.fitter.assigner.reach):
            return len(new.used) == len(new.wh_px)
        return self._repair is not None and self._repair.covers_known_boxes(new)

    def _completed(self, fitted: Sequence[Level]) -> AnchorList:
        """With anchors for the idle levels, which `fitted` lacks, and with rare sizes in reach."""
        if self._repair is None:
            return self._trainer.anchor_list(fitted)
        levels = list(fitted)
        wanted = list(zip(self._old.strides, self._counts, strict=True))
        finer = [each for each in wanted if each[0] < fitted[0].stride]
        coarser = [each for each in wanted if each[0] > fitted[-1].stride]
        for stride, count in coarser:
            levels.append(self._repair.idle_level(stride, count, levels))
        for stride, count in reversed(finer):
            levels.insert(0, self._repair.idle_level(stride, count, levels))
        idle = [stride for stride, _ in finer + coarser]
        return self._trainer.anchor_list(self._repair.repaired(levels, idle))

    def _blended(self, fitted: Sequence[Level], old_parts: Floats) -> AnchorList:
        """Each anchor of `fitted`, moved by its part of the way to the old one."""
        parts = split_by_level(old_parts[:, None], self._counts)
        return self._completed(
            [
                self.fitter.finished(a.anchors ** (1 - p) * by_area(b.anchors) ** p, a.stride)
                for a, b, p in zip(fitted, self._old.levels, parts, strict=True)
            ]
        )

    def _is_allowed(self, new: AnchorList) -> bool:
        return not (self._harmed_classes(new).any() or self._trainer.would_reverse(new.levels))

    def _needs_more_levels(self, fitted: Sequence[Level], new: AnchorList) -> bool:
        if self._repair is None:
            return False
        idle = (level for level in new.levels if level.stride not in [x.stride for x in fitted])
        if any(self._repair.stray_batches(level) > _MAX_STRAY_BATCHES for level in idle):
            return True
        return self._repair.mean_iou(fitted) - self._repair.mean_iou(new.levels) > _MAX_REPAIR_COST

    def _harmed_classes(self, new: AnchorList) -> Bools:
        if self._min_class_iou is None:
            return np.zeros(len(self._sample.class_sizes), bool)
        return self._class_iou(new) < self._min_class_iou

    def _class_iou(self, anchors: AnchorList) -> Floats:
        iou = best_iou(self._sample.labelled_wh_px, anchors.wh_px[anchors.used])
        return self._sample.class_means(iou)
