"""New anchors for a YOLO that the trainer will use as written, and that harm no box or class."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from anchorkit.detector import AnchorList, Detector, Level
from anchorkit.detector.anchors import split_by_level
from anchorkit.detector.assigners import ShapeAssigner
from anchorkit.fitting.fitter import Fitter
from anchorkit.fitting.scoring import best_iou
from anchorkit.fitting.search import ROUGH
from anchorkit.fitting.sizes import Sizes
from anchorkit.geometry.arrays import Bools, Floats
from anchorkit.geometry.boxes import by_area
from anchorkit.trial.sampling import (
    MIN_CELLS,
    Sample,
    drawn_rows,
    level_for,
    needed_levels,
    size_px,
    too_coarse,
)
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

# Widths and heights are blurred by this, in logarithms, before fitting. Anchors that are almost
# equal split similar boxes at random, and train worse.
BLUR = 0.35
# Every level also sees all the shapes, scaled to its own size, with this total weight. So a level
# with few boxes or none still gets sensible anchors.
_PRIOR_WEIGHT = 0.005
_FIT_ROWS, _PRIOR_ROWS = 6000, 2000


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


class LevelFitter:
    """Fits anchors to the (n, 2) sizes `wh_px`. `weights` has one value for each of them."""

    def __init__(
        self, detector: Detector[AnchorList], wh_px: Floats, options: ProposalOptions
    ) -> None:
        self.assigner = cast(ShapeAssigner, detector.assigner)
        self._strides, self._input_wh = detector.strides, detector.input_size
        self._total, self._wh_px, self._options = sum(detector.anchors.counts), wh_px, options

    def active_strides(self, weights: Floats) -> list[list[int]]:
        """The sets of levels to try: those that the boxes need, then more and more of the rest."""
        strides = sorted(set(self._strides))
        # If the loss is a sum, an idle level costs nothing, and may still catch a rare object.
        if not self.assigner.averages_per_level:
            return [strides]
        needed = np.flatnonzero(needed_levels(self._wh_px, weights, strides))
        first, end = needed[0], needed[-1] + 1
        n_sets = 1 + max(first, len(strides) - end)
        return [strides[max(first - more, 0) : end + more] for more in range(n_sets)]

    def levels(self, weights: Floats, counts: Sequence[int], active: list[int]) -> list[Level]:
        """`counts[i]` anchors for level i, if its stride is among `active`."""
        rng = np.random.default_rng(self._options.seed)
        weights = weights / weights.sum()
        level = level_for(self._wh_px, active)
        shapes_wh = self._wh_px[drawn_rows(weights, _PRIOR_ROWS, rng)]

        levels = []
        for i, stride in enumerate(active):
            # Levels of one stride share their boxes.
            shares = [count for count, s in zip(counts, self._strides, strict=True) if s == stride]
            parts = [(self._at_size_of(shapes_wh, stride), _PRIOR_WEIGHT)]
            if (own := weights * (level == i)).any():
                parts.append((self._wh_px[drawn_rows(own, _FIT_ROWS, rng)], own.sum()))
            anchor_wh = self.finished(self._fit(parts, sum(shares), rng), stride).anchors
            levels += [Level(stride, part) for part in split_by_level(anchor_wh, shares)]
        return levels

    def free_counts(self, weights: Floats) -> list[int]:
        """The number of anchors that each level needs: at least one, and the same total."""
        rng = np.random.default_rng(self._options.seed)
        strides = sorted(set(self._strides))
        anchor_wh = self._fit(
            [(self._wh_px[drawn_rows(weights, _FIT_ROWS, rng)], 1)], self._total, rng
        )
        wanted = np.bincount(level_for(anchor_wh, strides), minlength=len(strides))
        wanted = np.array(
            [wanted[strides.index(s)] / self._strides.count(s) for s in self._strides]
        )
        counts = np.ones(len(wanted), int)
        while counts.sum() < self._total:
            counts[np.argmax(wanted - counts)] += 1
        return counts.tolist()

    def finished(self, anchor_wh: Floats, stride: int) -> Level:
        """Anchors rounded, by rising area, and no smaller than the cell of a coarse level."""
        anchor_wh = self._options.rounded(anchor_wh)
        small = too_coarse(anchor_wh, stride, self._strides[0])
        grown_wh = np.ceil(anchor_wh[small] * stride / size_px(anchor_wh[small])[:, None])
        # If the long side stops at its limit, the short side makes up for it.
        grown_wh = np.maximum(grown_wh, np.ceil(stride**2 / int(self._options.max_side_px)))
        anchor_wh[small] = self._options.rounded(grown_wh)
        return Level(stride, by_area(anchor_wh))

    def _at_size_of(self, wh_px: Floats, stride: int) -> Floats:
        """The same shapes at the usual size of a level's boxes, but no longer than the input."""
        usual_px = np.sqrt(2) * MIN_CELLS * stride
        width_px = wh_px[:, 0] * usual_px / size_px(wh_px)
        width_px = np.clip(width_px, usual_px**2 / self._input_wh[1], self._input_wh[0])
        return np.column_stack([width_px, usual_px**2 / width_px])

    def _fit(self, parts: list[tuple[Floats, float]], k: int, rng: np.random.Generator) -> Floats:
        """k anchors for the blurred sizes of all `parts`, each of which has a total weight."""
        wh_px = np.vstack([wh for wh, _ in parts])
        wh_px = wh_px * np.exp(rng.normal(0, BLUR, wh_px.shape))
        # Mirrored at the input's size, which no box exceeds. Clipping would pile boxes up there.
        wh_px = np.minimum(wh_px, np.square(self._input_wh) / wh_px)
        sizes = Sizes(
            wh_px, np.hstack([np.full(len(wh), weight / len(wh)) for wh, weight in parts])
        )
        return Fitter(sizes, k, "search", "iou", ROUGH).anchors(k, int(rng.integers(1 << 32)))
