"""How well one detector serves a dataset."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from anchorkit.datasets import Boxes
from anchorkit.detector import Level
from anchorkit.detector.assigners import GroundTruth
from anchorkit.fitting.scoring import best_iou
from anchorkit.geometry.arrays import Bools, Floats
from anchorkit.trial.sampling import too_coarse, too_long
from anchorkit.tuning.box_stats import Breakdown, Measure, break_down
from anchorkit.tuning.metrics import Trial

# An anchor or a level with positives for a smaller share of the boxes learns almost nothing.
IDLE_BELOW = 0.001


@dataclass(frozen=True)
class LevelUse:
    """How much one level is trained. A box can have positives on several levels.

    Attributes:
        share: The share of the boxes that have a positive on this level.
        anchor_shares: The same for each anchor.
        coarse_share: The share that have one here, though they are smaller than a cell.
        is_idle: It has almost no positives of any class, so the model does not need it.
    """

    stride: int
    anchors: Floats
    share: float
    anchor_shares: tuple[float, ...]
    coarse_share: float
    is_idle: bool

    @property
    def idle_anchors(self) -> tuple[bool, ...]:
        return tuple(share < IDLE_BELOW for share in self.anchor_shares)


@dataclass(frozen=True)
class Evaluation:
    """How well one set of anchors serves a dataset.

    For an anchor-free model, a box's candidate cells take the place of the anchors that it matches.
    For a model with a generator, IoUs are those on the grid, and a box matches the anchor shapes
    that reach 0.5 in some cell. A box without a match can still be trained, by the fallback.

    Attributes:
        untrained: The number of boxes that are never trained at their labelled size. They match no
            anchor, or the trainer discards them for their aspect ratio.
        bpr: The best possible recall: the share of the boxes that match an anchor, as labelled.
        anchors_per_target: The mean number of anchors that a box matches, as labelled.
        detectable_px: The lowest and the highest (w, h) that the levels which are not idle can
            learn, within the input. None if the trainer sets no limit.
        mean_iou: The mean of each box's best shape IoU, at its labelled size. None without anchors.
        troubles: The value of each metric, on the boxes after augmentation.
        levels: How much each level is trained, on the boxes after augmentation.
        breakdown: These figures by class and by size.
    """

    untrained: int
    bpr: float
    anchors_per_target: float
    detectable_px: Floats | None
    mean_iou: float | None
    troubles: dict[str, float]
    levels: tuple[LevelUse, ...] = field(repr=False)
    breakdown: Breakdown = field(repr=False)
    iou: Floats = field(repr=False)
    """Each box's best shape IoU. Empty without anchors."""


def evaluate(trial: Trial, boxes: Boxes, labelled: GroundTruth) -> Evaluation:
    detector, sample = trial.detector, trial.boxes
    coverage = detector.assigner.coverage(labelled, detector.anchors, detector.input_size)
    n_matches, is_trained, iou, best_level, _ = coverage
    is_untrained = ~is_trained | too_long(labelled.wh_px, detector.preprocessing)
    if iou is None:
        anchor_wh = np.vstack([level.anchors for level in detector.levels])
        iou = best_iou(labelled.wh_px, anchor_wh) if len(anchor_wh) else np.empty(0)
    measures: dict[str, Measure] = {
        "mean_iou": (slice(len(iou)), iou, None),
        "untrained": (slice(None), is_untrained, None),
        # A group's part of the loss can exceed its part of the boxes, so count boxes instead.
        **{name: (sample.box, values > 0, sample.weight) for name, values in trial.values.items()},
    }
    uses = tuple(map(partial(_use, trial), detector.levels, trial.assignment.positives))
    active = [level for level, use in zip(detector.levels, uses, strict=True) if not use.is_idle]
    return Evaluation(
        untrained=int(is_untrained.sum()),
        bpr=float(np.mean(n_matches > 0)),
        anchors_per_target=float(n_matches.mean()),
        detectable_px=detector.detectable_px(active or detector.levels),
        mean_iou=float(iou.mean()) if len(iou) else None,
        troubles=trial.means,
        levels=uses,
        breakdown=break_down(boxes, labelled.wh_px, measures, best_level, detector.strides),
        iou=iou,
    )


def _use(trial: Trial, level: Level, positives: Bools) -> LevelUse:
    sample, trained = trial.boxes, positives.any(axis=1)
    coarse = trained & too_coarse(sample.wh_px, level.stride, trial.detector.strides[0])
    return LevelUse(
        stride=level.stride,
        anchors=level.anchors,
        share=float(trained @ sample.shares),
        anchor_shares=tuple((sample.shares @ positives).tolist()),
        coarse_share=float(coarse @ sample.shares),
        is_idle=bool(max(trained @ sample.shares, trained @ sample.balanced) < IDLE_BELOW),
    )
