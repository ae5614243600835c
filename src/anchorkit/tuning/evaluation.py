"""How well one detector serves a dataset."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from anchorkit.datasets import Boxes
from anchorkit.detector import Level
from anchorkit.detector.anchors import level_name
from anchorkit.detector.assigners import GroundTruth
from anchorkit.fitting.scoring import best_iou
from anchorkit.geometry.arrays import Bools, Floats, Ints
from anchorkit.trial.limits import crowds_of, held_back
from anchorkit.trial.sampling import size_px, too_coarse, too_long
from anchorkit.tuning.metrics import Trial

# An anchor or a level with positives for a smaller share of the boxes learns almost nothing.
IDLE_BELOW = 0.001

_WORST_BOXES = 15
_EDGES_PX = (8, 16, 32, 64, 128, 256)
_SIZE_NAMES = (
    f"under {_EDGES_PX[0]} px",
    *(f"{low}-{high} px" for low, high in pairwise(_EDGES_PX)),
    f"{_EDGES_PX[-1]}+ px",
)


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
        limits: The shares of the boxes that are `out_of_reach`, `dropped`, get `no_positive`, or
            are `detections_capped`. Over 2% in one of them makes the verdict change.
        levels: How much each level is trained, on the boxes after augmentation.
        breakdown: These figures by class and by size.
    """

    untrained: int
    bpr: float
    anchors_per_target: float
    detectable_px: Floats | None
    mean_iou: float | None
    troubles: dict[str, float]
    limits: dict[str, float]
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
        anchor_wh = detector.anchors.all_wh_px
        iou = best_iou(labelled.wh_px, anchor_wh) if len(anchor_wh) else np.empty(0)
    measures: dict[str, Measure] = {
        "mean_iou": (slice(len(iou)), iou, None),
        "untrained": (slice(None), is_untrained, None),
        # A group's part of the loss can exceed its part of the boxes, so count boxes instead.
        **{name: (sample.box, values > 0, sample.weight) for name, values in trial.values.items()},
    }
    behind = held_back(labelled, crowds_of(boxes, detector), detector, coverage)
    limits = {name: float(values.mean()) for name, values in behind.items()}
    # A box that the fallback would train alone can still lose its anchor to a neighbour.
    limits["no_positive"] = max(limits["no_positive"], trial.means.get("no_positive", 0))
    uses = tuple(map(partial(_use, trial), detector.levels, trial.assignment.positives))
    active = [level for level, use in zip(detector.levels, uses, strict=True) if not use.is_idle]
    return Evaluation(
        untrained=int(is_untrained.sum()),
        bpr=float(np.mean(n_matches > 0)),
        anchors_per_target=float(n_matches.mean()),
        detectable_px=detector.detectable_px(active or detector.levels),
        mean_iou=float(iou.mean()) if len(iou) else None,
        troubles=trial.means,
        limits=limits,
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


Measure: TypeAlias = tuple[Ints | slice, NDArray[Any], Floats | None]
"""Which boxes were measured, a value for each, and their weights unless they are all 1."""


@dataclass(frozen=True)
class Group:
    """`means` has the mean of each measure; None where none of the group's boxes was measured."""

    name: str
    boxes: int
    means: dict[str, float | None]


@dataclass(frozen=True)
class Breakdown:
    """Groups that have boxes: classes by falling count, sizes from small to large.

    Under an assigner by IoU, `by_level` groups the boxes by the level of their best anchor.
    """

    by_class: tuple[Group, ...]
    by_size: tuple[Group, ...]
    by_level: tuple[Group, ...] | None = None


@dataclass(frozen=True)
class ServedBox:
    row: int
    image: str
    class_name: str
    wh_px: Floats
    iou: float


def worst_boxes(boxes: Boxes, wh_px: Floats, iou: Floats) -> list[ServedBox]:
    """The boxes with the lowest `iou`, worst first."""
    return [
        ServedBox(
            int(row),
            boxes.image_names[boxes.image_index[row]],
            boxes.class_names[boxes.class_id[row]],
            wh_px[row],
            float(iou[row]),
        )
        for row in np.argsort(iou, kind="stable")[:_WORST_BOXES]
    ]


def break_down(
    boxes: Boxes,
    wh_px: Floats,
    measures: Mapping[str, Measure],
    level: Ints | None = None,
    strides: Sequence[int] = (),
) -> Breakdown:
    by_class = _groups(boxes.class_id, boxes.class_names, measures)
    by_size = _groups(np.digitize(size_px(wh_px), _EDGES_PX), _SIZE_NAMES, measures)
    return Breakdown(
        tuple(sorted(by_class, key=lambda group: -group.boxes)),
        tuple(by_size),
        None if level is None else tuple(_groups(level, list(map(level_name, strides)), measures)),
    )


def _groups(group: Ints, names: Sequence[str], measures: Mapping[str, Measure]) -> list[Group]:
    sums = {}
    for key, (rows, values, weights) in measures.items():
        terms = (values, None) if weights is None else (values * weights, weights)
        sums[key] = [np.bincount(group[rows], term, len(names)).tolist() for term in terms]
    return [
        Group(names[i], count, {k: s[i] / n[i] if n[i] else None for k, (s, n) in sums.items()})
        for i, count in enumerate(np.bincount(group).tolist())
        if count
    ]
