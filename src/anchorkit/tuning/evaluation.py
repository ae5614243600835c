"""How well one detector serves a dataset."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anchorkit.datasets import Boxes
from anchorkit.detector import Detector, Level
from anchorkit.detector.assigners import GroundTruth
from anchorkit.fitting.scoring import best_iou
from anchorkit.geometry.arrays import Bools, Floats
from anchorkit.tuning.box_stats import Breakdown, Measure, break_down
from anchorkit.tuning.grids import too_coarse
from anchorkit.tuning.metrics import Trial
from anchorkit.tuning.sampling import Sample

# An anchor or a level with positives for a smaller share of the boxes learns almost nothing.
IDLE_BELOW = 0.001


@dataclass(frozen=True)
class LevelUse:
    """How much one level is trained. A box can have positives on several levels.

    Attributes:
        share: The share of the boxes that have a positive on this level.
        anchor_shares: The same for each anchor.
        coarse_share: The share that have one here, though they are smaller than a cell.
        disabled: Its anchors are meant to match nothing.
    """

    stride: int
    anchors: Floats
    share: float
    anchor_shares: tuple[float, ...]
    coarse_share: float
    disabled: bool

    @property
    def idle(self) -> tuple[bool, ...]:
        return tuple(share < IDLE_BELOW for share in self.anchor_shares)


@dataclass(frozen=True)
class Evaluation:
    """How well one set of anchors serves a dataset.

    Attributes:
        untrained: The number of boxes that match no anchor at their labelled size.
        mean_iou: The mean of each box's best shape IoU, at its labelled size.
        troubles: The value of each metric, on the boxes after augmentation.
        levels: How much each level is trained, on the boxes after augmentation.
        breakdown: These figures by class and by size.
    """

    untrained: int
    mean_iou: float
    troubles: dict[str, float]
    levels: tuple[LevelUse, ...] = field(repr=False)
    breakdown: Breakdown = field(repr=False)
    iou: Floats = field(repr=False)
    """Each box's best shape IoU."""


def evaluate(
    boxes: Boxes, labelled: GroundTruth, sample: Sample, detector: Detector[Any]
) -> Evaluation:
    trial = Trial(sample, detector)
    is_untrained = detector.assigner.unmatched(labelled, detector.anchors, detector.input_size)
    iou = best_iou(labelled.wh_px, np.vstack([level.anchors for level in detector.levels]))
    measures: dict[str, Measure] = {
        "mean_iou": (slice(None), iou),
        "untrained": (slice(None), is_untrained),
        # A group's part of the loss can exceed its part of the boxes, so count boxes instead.
        **{name: (sample.box, values > 0) for name, values in trial.values.items()},
    }
    levels = zip(detector.levels, trial.assignment.positives, strict=True)
    return Evaluation(
        untrained=int(is_untrained.sum()),
        mean_iou=float(iou.mean()),
        troubles={name: float(values.mean()) for name, values in trial.values.items()},
        levels=tuple(_use(level, positives, trial) for level, positives in levels),
        breakdown=break_down(boxes, labelled.wh_px, measures),
        iou=iou,
    )


def _use(level: Level, positives: Bools, trial: Trial) -> LevelUse:
    trained = positives.any(axis=1)
    coarse = trained & too_coarse(trial.boxes.wh_px, level.stride, trial.detector.strides[0])
    return LevelUse(
        stride=level.stride,
        anchors=level.anchors,
        share=float(trained.mean()),
        anchor_shares=tuple(positives.mean(axis=0).tolist()),
        coarse_share=float(coarse.mean()),
        disabled=level.is_disabled(trial.detector.input_size) and not trained.any(),
    )
