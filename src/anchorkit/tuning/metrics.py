"""The one table of metrics. The terminal, the JSON, the page and the decision all read it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anchorkit.detector import Detector, Level
from anchorkit.detector.assigners.iou import GOOD_IOU
from anchorkit.detector.assigners.region import centres_inside
from anchorkit.fitting.scoring import best_iou
from anchorkit.geometry.arrays import Bools, Floats
from anchorkit.geometry.boxes import shape_ratio
from anchorkit.trial.sampling import Sample, level_for, too_coarse

# In logarithms, this is half of the factor of 4 that YOLOv5's decoding cannot pass.
_NEAR_FACTOR = 2
_MOST = 0.75
_POOR_IOU = 0.3
# In training, new anchors lost where the old ones missed 10% of the boxes, even if those were most
# of one class in three. They gained at 15%.
_FEW_MISSED = (0.125, 0.4)


class Trial:
    """A detector's assignment of some boxes."""

    def __init__(self, boxes: Sample, detector: Detector[Any]) -> None:
        self.boxes, self.detector = boxes, detector
        self.assignment = detector.assigner.assign(boxes, detector.anchors, detector.input_size)

    @property
    def levels(self) -> tuple[Level, ...]:
        return self.detector.levels

    @cached_property
    def has_small_objects(self) -> bool:
        """Whether most boxes belong on the finest of several levels."""
        strides = sorted(set(self.detector.strides))
        on_finest = level_for(self.boxes.wh_px, strides) == 0
        return len(strides) > 1 and bool(on_finest @ self.boxes.balanced >= _MOST)

    @cached_property
    def is_matched(self) -> Bools:
        return np.logical_or.reduce(np.vstack([level.T for level in self.assignment.positives]))

    @property
    def unmatched_share(self) -> float:
        return float(~self.is_matched @ self.boxes.shares)

    @cached_property
    def values(self) -> dict[str, NDArray[Any]]:
        """For each metric that the assigner has, a value for each box. Lower is better."""
        return {name: METRICS[name].measure(self) for name in self.detector.assigner.metrics}

    @cached_property
    def means(self) -> dict[str, float]:
        return {name: float(values @ self.boxes.shares) for name, values in self.values.items()}

    @cached_property
    def worth(self) -> dict[str, float]:
        """What a fall in each metric is worth, from these anchors. 1 is just worth a change."""
        worth = {}
        for name, values in self.values.items():
            of_boxes, of_classes = METRICS[name].harmless_below
            matters = self.means[name] >= of_boxes or values @ self.boxes.balanced >= of_classes
            worth[name] = matters / METRICS[name].threshold
        return worth

    @cached_property
    def iou(self) -> Floats:
        """Each box's best IoU on the grid, or else its best shape IoU at its labelled size."""
        if self.assignment.best_iou is not None:
            return self.assignment.best_iou
        return best_iou(self.boxes.labelled_wh_px, self.detector.anchors.all_wh_px)

    @property
    def mean_iou(self) -> float:
        return float(self.iou @ self.boxes.shares)

    def class_shares(self, name: str) -> Floats:
        """For each class, the share of its boxes that a metric counts."""
        return self.boxes.class_means(self.values[name] > 0)


@dataclass(frozen=True)
class Metric:
    """One way in which anchors can serve boxes badly.

    Attributes:
        label: Its name in a row of a table.
        wording: The words after a percentage in a sentence.
        measure: A value for each box.
        column: Its name above a column, or empty to leave it out of the tables by class and size.
        threshold: New anchors are worth a change if they lower its mean by this much.
        harmless_below: New anchors gain nothing by lowering it if the old ones' mean is under both
            of these: with every box equal, and with every class equal.
    """

    label: str
    wording: str
    measure: Callable[[Trial], Any]
    column: str = ""
    threshold: float = 0.02
    harmless_below: tuple[float, float] = (0, 0)


def _coarse_loss(trial: Trial) -> Floats:
    """Each box's part of the loss on grids that are too coarse. An average box has 1 in total."""
    assignment, strides, wh_px = trial.assignment, trial.detector.strides, trial.boxes.wh_px
    loss, coarse = np.zeros((2, len(wh_px)))
    levels = zip(strides, assignment.positives, assignment.level_weights, strict=True)
    for stride, positives, weight in levels:
        n_positives = positives.view(np.uint8) @ np.ones(positives.shape[1])
        part = n_positives * (weight / max(n_positives.sum(), 1))
        loss += part
        coarse += part * too_coarse(wh_px, stride, strides[0])
    return coarse / (loss @ trial.boxes.shares or 1)


def _is_far(trial: Trial) -> Bools:
    has_near = np.zeros(len(trial.boxes), bool)
    for level, positives in zip(trial.levels, trial.assignment.positives, strict=True):
        is_near = shape_ratio(trial.boxes.wh_px, level.anchors[:, None]) >= 1 / _NEAR_FACTOR
        has_near |= (is_near & positives.T).any(axis=0)
    return trial.is_matched & ~has_near


def _holds_no_centre(trial: Trial) -> Bools:
    boxes, detector = trial.boxes, trial.detector
    counts = [
        centres_inside(boxes.centre_xy, boxes.wh_px, stride, detector.input_size)
        for stride in detector.strides
    ]
    return np.sum(counts, axis=0) == 0


def _lives_on_fallback(trial: Trial) -> Bools:
    return trial.is_matched & (trial.iou < (trial.detector.assigner.positive_iou or 0))


# A box that is not trained is the worst case, with the default threshold: 2% is also where YOLOv5's
# AutoAnchor starts. A far anchor is the mildest, because training learns most of the distance.
METRICS = {
    "unmatched": Metric(
        label="boxes without a match",
        wording="of the boxes match no anchor and are not trained",
        measure=lambda trial: ~trial.is_matched,
    ),
    "crowded": Metric(
        label="boxes that lose their slot",
        column="lose slot",
        wording="of the boxes lose their slot to another box",
        measure=lambda trial: trial.is_matched & ~trial.assignment.has_slot,
    ),
    "coarse": Metric(
        label="loss on too coarse a grid",
        column="coarse grid",
        wording="of the loss goes to boxes on a grid too coarse for them",
        threshold=0.10,
        measure=_coarse_loss,
    ),
    "far": Metric(
        label="boxes far from their anchors",
        column="far",
        wording="of the boxes have no anchor within a factor of two of their sides",
        threshold=0.25,
        measure=_is_far,
    ),
    "low_iou": Metric(
        label=f"boxes under an IoU of {GOOD_IOU:g}",
        column=f"under {GOOD_IOU:g}",
        wording=f"of the boxes reach no anchor with an IoU of {GOOD_IOU:g}",
        threshold=0.10,
        measure=lambda trial: trial.iou < GOOD_IOU,
        harmless_below=_FEW_MISSED,
    ),
    # Boxes that are much smaller than a cell cannot reach 0.5, but they can come nearer to it.
    "very_low_iou": Metric(
        label=f"boxes under an IoU of {_POOR_IOU:g}",
        wording=f"of the boxes reach no anchor with an IoU of {_POOR_IOU:g}",
        threshold=0.15,
        measure=lambda trial: trial.iou < _POOR_IOU,
        harmless_below=_FEW_MISSED,
    ),
    # It is only shown: under an RPN's threshold of 0.7, most boxes of any dataset are among them.
    "fallback": Metric(
        label="boxes that live on the fallback",
        column="fallback",
        wording="of the boxes are trained only by the fallback",
        threshold=math.inf,
        measure=_lives_on_fallback,
    ),
    "no_positive": Metric(
        label="boxes without a positive",
        column="no positive",
        wording="of the boxes get no positive and are not trained",
        threshold=0.04,
        measure=lambda trial: ~trial.is_matched,
    ),
    "no_candidate": Metric(
        label="boxes without a candidate cell",
        column="no candidate",
        wording="of the boxes have no candidate cell",
        measure=lambda trial: ~trial.is_matched,
    ),
    "no_centre": Metric(
        label="boxes that hold no cell centre",
        column="no centre",
        wording="of the boxes hold no cell centre",
        measure=_holds_no_centre,
    ),
    "out_of_reach": Metric(
        label="boxes beyond the head's reach",
        column="beyond reach",
        wording="of the boxes are beyond the head's reach",
        measure=lambda trial: trial.assignment.out_of_reach,
    ),
}
