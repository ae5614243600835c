"""How each kind of anchors is repaired and proposed. A new kind is a new subclass of `Kind`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anchorkit.configs import Config, Trainer
from anchorkit.detector import AnchorList, Anchors, Detector, Generator, Level, Points
from anchorkit.detector.anchors import level_names, split_by_level
from anchorkit.errors import Problem, argument
from anchorkit.geometry.arrays import Floats
from anchorkit.trial.limits import Recommendation
from anchorkit.trial.sampling import Sample
from anchorkit.tuning.evaluation import Evaluation
from anchorkit.tuning.metrics import Trial
from anchorkit.tuning.proposers import anchor_list, generator
from anchorkit.tuning.proposers.options import ProposalOptions

# With these problems the listed sizes are not the ones that were meant.
_GARBLED = {"missing_comma", "zero_anchor"}
_CLOSER_IOU = 0.03
# The box branch has four channels for each bin, and boards work in blocks of 16 channels.
_BIN_STEP = 4
_FEW_TOO_FAR = 0.005


@dataclass(frozen=True)
class Repair:
    """The smallest change that mends a config.

    Attributes:
        problems: Those for which the config must change, even if its anchors are good.
        config: With these problems fixed. None if that takes new anchors.
    """

    problems: Sequence[Problem]
    config: Config | None


class Kind:
    """What `check` and `tune` do with anchors that have no more rules than these."""

    def why_not_fitted(self, detector: Detector[Any]) -> str | None:
        """Why no other anchors are searched for, or None if they are."""
        return None

    def propose(
        self, detector: Detector[Any], sample: Sample, wh_px: Floats, options: ProposalOptions
    ) -> Anchors | None:
        """Anchors for `sample`, or None if all that were found would do harm.

        `wh_px` are the labelled sizes of all the boxes, also those that are not in the sample.
        """
        return None

    def refit(self, old: Trial, wh_px: Floats, options: ProposalOptions) -> Trial | None:
        """`propose`, tried on the same boxes."""
        new = self.propose(old.detector, old.boxes, wh_px, options)
        return Trial(old.boxes, old.detector.with_anchors(new)) if new else None

    def repair(
        self, config: Config, present: Trial, wh_px: Floats, options: ProposalOptions
    ) -> Repair:
        return _written_again(config, config.harmful_problems)

    def is_same_fit(self, old: Trial, new: Trial) -> bool:
        """Whether `old` came from the very fit that gave `new`."""
        return old.levels == new.levels

    def allows_free_counts(self, trainer: Trainer) -> bool:
        return True

    def idle_strides(self, evaluation: Evaluation) -> list[int]:
        """The levels that the anchors leave without boxes, and that can be removed for it."""
        return []

    def advice(self, best: Trial, options: ProposalOptions) -> Iterator[Recommendation]:
        """`best` has the best anchors that were found."""
        yield from ()


class ListKind(Kind):
    """YOLOv2 to v7."""

    propose = staticmethod(anchor_list.propose)  # type: ignore[assignment]

    def repair(
        self, config: Config, present: Trial, wh_px: Floats, options: ProposalOptions
    ) -> Repair:
        anchors: AnchorList = config.detector.anchors
        if anchors.are_placeholders:
            return Repair([Problem("placeholders", "the anchors have no sizes")], None)
        # Pretrained weights depend on the masks, so an anchor that no box picks can stay unused.
        unused_is_harmless = present.unmatched_share == 0
        problems = [
            problem
            for problem in config.harmful_problems
            if not (problem.code == "unused_anchor" and unused_is_harmless)
        ]
        codes = {problem.code for problem in problems}
        if codes & _GARBLED:
            return Repair(problems, None)
        if "unused_anchor" in codes:
            repair = Repair(problems, _with_plain_masks(config))
        else:
            repair = _written_again(config, problems)
        return self._within_bounds(repair, present.boxes, wh_px, options)

    def _within_bounds(
        self, repair: Repair, sample: Sample, wh_px: Floats, options: ProposalOptions
    ) -> Repair:
        """New anchors for just the levels that are disabled by huge or tiny ones."""
        config = repair.config
        if config is None or not (strides := _out_of_bounds(config)):
            return repair
        problem = Problem(
            "anchor_bounds",
            f"the anchors of {level_names(strides)} are far outside the sizes of any box, which "
            "can ruin an int8 export or stop a program that reads whole pixels",
        )
        new = self.propose(config.detector, sample, wh_px, replace(options, seed=0))
        both = zip(config.levels, new.levels if new else (), strict=False)
        levels = [b if b.stride in strides else a for a, b in both]
        is_usable = levels and not config.trainer.would_reverse(levels)
        return Repair(
            [*repair.problems, problem], config.with_levels(levels) if is_usable else None
        )

    def is_same_fit(self, old: Trial, new: Trial) -> bool:
        """Two such fits differ only in how rare sizes were kept."""
        old_wh, new_wh = (each.detector.anchors.all_wh_px for each in (old, new))
        n_same = (new_wh[:, None] == old_wh).all(axis=2).any(axis=1).sum()
        has_same_counts = old.detector.anchors.counts == new.detector.anchors.counts
        return has_same_counts and 3 * n_same >= len(new_wh)

    def allows_free_counts(self, trainer: Trainer) -> bool:
        return not (trainer.equal_counts or trainer.fixed_counts)

    def idle_strides(self, evaluation: Evaluation) -> list[int]:
        return [level.stride for level in evaluation.levels if level.is_idle]

    def advice(self, best: Trial, options: ProposalOptions) -> Iterator[Recommendation]:
        """Free counts, for small objects, which all belong on one level."""
        may_differ = self.allows_free_counts(options.trainer) and not options.free_counts
        if not (may_differ and best.has_small_objects):
            return
        free = self.refit(best, best.boxes.labelled_wh_px, replace(options, free_counts=True))
        if free and free.mean_iou - best.mean_iou >= _CLOSER_IOU:
            counts = ", ".join(map(str, free.detector.anchors.counts))
            yield Recommendation(
                "free_counts",
                f"With {argument('free_counts', True)} the levels would get {counts} anchors, for "
                f"a mean IoU of {free.mean_iou:.2f} against {best.mean_iou:.2f}. From scratch that "
                "gained up to 2 more mAP points on small objects, but many boards expect equal "
                "counts.",
                free.detector,
            )


class GeneratorKind(Kind):
    """RetinaNet, Faster R-CNN and SSD."""

    propose = staticmethod(generator.propose)  # type: ignore[assignment]

    def why_not_fitted(self, detector: Detector[Any]) -> str | None:
        if detector.assigner.adapts_to_boxes:
            return "ATSS sets a threshold for each box, so the sizes of its anchors matter little"
        return None


class PointsKind(Kind):
    """YOLOv8, its successors and YOLOX."""

    def why_not_fitted(self, detector: Detector[Any]) -> str:
        return "This model is anchor-free"

    def propose(
        self, detector: Detector[Any], sample: Sample, wh_px: Floats, options: ProposalOptions
    ) -> Points | None:
        """The fewest bins that reach nearly all the boxes, also after augmentation."""
        if not options.trainer.reach_setting:
            return None
        points: Points = detector.anchors
        # This ends, because the input limits the boxes.
        while True:
            points = replace(points, reg_max=(points.reg_max // _BIN_STEP + 1) * _BIN_STEP)
            if Trial(sample, detector.with_anchors(points)).means["out_of_reach"] <= _FEW_TOO_FAR:
                return points


_KINDS = {AnchorList: ListKind(), Generator: GeneratorKind(), Points: PointsKind()}


def kind_of(detector: Detector[Any]) -> Kind:
    return next(_KINDS[base] for base in type(detector.anchors).__mro__ if base in _KINDS)


def _written_again(config: Config, problems: Sequence[Problem]) -> Repair:
    """Most problems are fixed by writing the same anchors correctly."""
    if not problems:
        return Repair(problems, config)
    if all(problem.code == "too_few_classes" for problem in problems):
        others = tuple(problem for problem in config.problems if problem not in problems)
        return Repair(problems, replace(config, problems=others))
    return Repair(problems, config.with_anchors(config.detector.anchors))


def _with_plain_masks(config: Config) -> Config | None:
    """As in yolov4-tiny, where a mask of 1,2,3 should be 0,1,2."""
    anchors: AnchorList = config.detector.anchors
    if config.trainer.fixed_counts or len(anchors.wh_px) != sum(anchors.counts):
        return None
    parts = split_by_level(anchors.wh_px, anchors.counts)
    return config.with_levels(list(map(Level, anchors.strides, parts)))


def _out_of_bounds(config: Config) -> list[int]:
    """The strides of levels that are disabled by equal anchors, either huge or under a pixel."""
    return [
        level.stride
        for level in config.levels
        if level.is_disabled(config.input_size) and np.ptp(level.anchors) == 0
        if not 1 <= level.anchors[0, 0] <= max(config.input_size)
    ]
