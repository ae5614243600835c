"""Matching and mAP by COCO's rule, which hotcoco computes, on whole datasets held as columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import hotcoco
import numpy as np

from anchorkit.datasets import GroundTruth
from anchorkit.geometry.arrays import Bools, Floats, Ints
from anchorkit.head import Detections

MATCH_IOU = 0.5
NEAR_IOU = 0.1
"""Below this a detection has nothing to do with a box, as in TIDE."""
SIZE_EDGES_PX: tuple[float, ...] = (0, 8, 16, 32, 64, 128, 1e9)
SIZE_NAMES = ("0-8", "8-16", "16-32", "32-64", "64-128", "128+")
OTHER_CLASS = -1
"""The class of a detection that is not scored, because the dataset has no such class."""

_HALVINGS = 20
_STUDENT_T = 2.09  # for 95%, with _HALVINGS degrees of freedom


class Found(NamedTuple):
    """The detections of many images, in image pixels. Scoring needs them by rising `image`."""

    image: Ints
    class_id: Ints
    xywh: Floats
    """The upper left corner and the size."""
    confidence: Floats

    @classmethod
    def joined(cls, images: Sequence[Detections]) -> Found:
        xywh = np.concatenate([each.xyxy for each in images], dtype=float)
        xywh[:, 2] -= xywh[:, 0]
        xywh[:, 3] -= xywh[:, 1]
        return cls(
            np.repeat(np.arange(len(images)), [len(each) for each in images]),
            np.concatenate([each.class_id for each in images]),
            xywh,
            np.concatenate([each.confidence for each in images], dtype=float),
        )

    def only(self, rows: Bools | Ints | slice) -> Found:
        return Found._make(column[rows] for column in self)

    def best(self, limit: int) -> Found:
        """The most confident `limit` of each image."""
        return self.only(_rank(self.image, self.confidence) < limit)

    def of_images(self, images: Sequence[int], n_images: int) -> Found:
        """Those of some images, which are numbered anew in the given order."""
        rows, image = _rows_of(images, self.image, n_images)
        return self.only(rows)._replace(image=image)


@dataclass(frozen=True, eq=False)
class Labels:
    """The boxes of the scored images, by rising `image`, in image pixels."""

    row: Ints
    """Each box's place in the dataset."""
    image: Ints
    class_id: Ints
    xywh: Floats
    is_crowd: Bools
    counts: Bools
    """False for crowds and difficult boxes: finding one is neither right nor wrong."""
    class_names: tuple[str, ...]
    scale_xy: Floats
    """(n_images, 2) input pixels to one image pixel."""
    image_wh: Ints

    @classmethod
    def of(cls, truth: GroundTruth, images: Sequence[int]) -> Labels:
        row, image = _rows_of(images, truth.image_index, truth.n_images)
        centre_xy, wh = np.hsplit(truth.cxcywh[row], 2)
        xywh = np.hstack([centre_xy - wh / 2, wh])
        flags = truth.crowd[row], ~(truth.crowd | truth.difficult)[row]
        sizes = np.ones((len(images), 2)), truth.image_wh[list(images)]
        return cls(row, image, truth.class_id[row], xywh, *flags, truth.class_names, *sizes)

    @property
    def n_images(self) -> int:
        return len(self.scale_xy)

    @cached_property
    def wh_px(self) -> Floats:
        """In input pixels."""
        return self.xywh[:, 2:] * self.scale_xy[self.image]

    @cached_property
    def side_px(self) -> Floats:
        """The side of a square of the same area, which is how COCO tells small from large."""
        # Rounded, so that a box of exactly 16 px does not fall below that edge by float error.
        return np.sqrt(self.wh_px.prod(axis=1)).round(6)


class Pairs(NamedTuple):
    """Each detection with each box that it overlaps by `NEAR_IOU`, whatever their classes."""

    detection: Ints
    box: Ints
    iou: Floats
    is_same_class: Bools


def overlaps(labels: Labels, found: Found) -> Pairs:
    images = np.arange(labels.n_images + 1)
    spans = (pairwise(np.searchsorted(each.image, images).tolist()) for each in (found, labels))
    parts = [(images[:0], images[:0], np.zeros(0))]
    for (first, last), (first_box, last_box) in zip(*spans, strict=True):
        boxes = slice(first_box, last_box)
        if first < last and first_box < last_box:
            iou = hotcoco.primitives.bbox_iou(
                found.xywh[first:last], labels.xywh[boxes], labels.is_crowd[boxes]
            )
            row, column = (iou >= NEAR_IOU).nonzero()
            parts.append((row + first, column + first_box, iou[row, column]))
    detection, box, iou = map(np.concatenate, zip(*parts, strict=True))
    return Pairs(detection, box, iou, found.class_id[detection] == labels.class_id[box])


class Rates(NamedTuple):
    precision: float
    recall: float

    @property
    def f1(self) -> float:
        return 2 * self.precision * self.recall / (self.precision + self.recall or 1)


class Matching:
    """Which detection finds which box, at `MATCH_IOU`.

    COCO matches the most confident first, so one matching holds for every confidence.

    Attributes:
        is_right, is_false: For each detection. One on a crowd or a difficult box is neither.
        box_confidence: For each box, that of the detection which finds it, or -inf.
    """

    def __init__(self, labels: Labels, found: Found) -> None:
        self.labels, self.found = labels, found
        self.pairs = pairs = overlaps(labels, found)
        # hotcoco answers with a Python object for each detection, so it gets only those in doubt.
        # Where an image has k boxes of a class, each is taken by its k-th detection at the latest.
        fits = pairs.is_same_class & (pairs.iou >= MATCH_IOU)
        detection, box = pairs.detection[fits], pairs.box[fits]
        group = labels.image * len(labels.class_names) + labels.class_id
        _, group, k = np.unique(group, return_inverse=True, return_counts=True)
        is_early = _rank(box, found.confidence[detection]) < k[group[box]]
        in_doubt = np.zeros(len(found.image), bool)
        in_doubt[detection[is_early | ~labels.counts[box]]] = True
        rows = np.flatnonzero(in_doubt)
        evaluator = _evaluator(labels, found.only(rows), iou=MATCH_IOU)
        answer = evaluator.image_diagnostics(MATCH_IOU, score_thr=np.inf)
        right = rows[np.fromiter(answer["dt_match"], np.intp) - 1]
        self.box_confidence = np.full(len(labels.image), -np.inf)
        boxes = np.fromiter(answer["dt_match"].values(), np.intp) - 1
        self.box_confidence[boxes] = found.confidence[right]
        self.is_right = np.zeros_like(in_doubt)
        self.is_right[right] = True
        self.is_false = ~in_doubt & (found.class_id != OTHER_CLASS)
        self.is_false[rows[np.fromiter(answer["dt_status"], np.intp) - 1]] = True
        self.is_false[right] = False

    def rates(self, conf_thresh: float) -> Rates:
        n_right, n_false = (
            len(scores) - int(np.searchsorted(scores, conf_thresh)) for scores in self._scores
        )
        return Rates(n_right / (n_right + n_false or 1), n_right / int(self.labels.counts.sum()))

    @cached_property
    def _scores(self) -> list[Floats]:
        return [np.sort(self.found.confidence[rows]) for rows in (self.is_right, self.is_false)]


def average_precisions(labels: Labels, found: Found) -> Floats:
    """(10 IoU thresholds, classes, all sizes and then each). NaN where there is no box."""
    evaluator = _evaluator(labels, found, by_size=True)
    evaluator.accumulate()
    assert evaluator.eval
    # Rounded, since COCO's guard against 0 / 0 leaves a perfect score just short of 1.
    ap = evaluator.eval["precision"][..., 0].mean(axis=1).round(12)
    return np.where(ap < 0, np.nan, ap)


def sampling_errors(labels: Labels, found: Found) -> Floats:
    """Draws of the error that the choice of images puts into mAP.

    Half the gap between two random halves of the images varies as much as the mAP of all of them
    does. The halves depend only on the number of images, so two models' draws are paired. hotcoco's
    own bootstrap is not used: on independent images its intervals are a quarter too narrow.
    """
    rng, halves = np.random.default_rng(0), []
    for _ in range(_HALVINGS):
        halves += np.array_split(rng.permutation(labels.n_images), 2)
    slices = {str(i): half.tolist() for i, half in enumerate(halves)}
    results = _evaluator(labels, found).slice_by(slices)
    # A half without boxes has no mAP, which hotcoco writes as -1.
    maps = np.array([results[name]["AP"] for name in slices]).clip(0)
    return (maps[::2] - maps[1::2]) / 2


def margin(errors: Floats) -> float:
    """Half the width of the 95% interval, from one model's `errors` or the difference of two."""
    return _STUDENT_T * float(np.sqrt(np.mean(errors**2)))


def _evaluator(
    labels: Labels, found: Found, *, by_size: bool = False, iou: float | None = None
) -> hotcoco.COCOeval:
    """Boxes stay in image pixels, where an IoU of exactly 0.5 is not lost to rounding."""
    truth = hotcoco.COCO.from_arrays(
        [{"id": image} for image in range(labels.n_images)],
        [{"id": i, "name": str(i)} for i in range(len(labels.class_names))],
        labels.image,
        labels.class_id,
        labels.xywh,
        # COCO ignores a box outside the range of areas, which is VOC's rule for a difficult one.
        area=np.where(labels.counts, labels.side_px**2, -1),
        iscrowd=labels.is_crowd,
    )
    rows = np.column_stack([found.image, found.xywh, found.confidence, found.class_id])
    is_scored = found.class_id != OTHER_CLASS
    rows = rows if is_scored.all() else rows[is_scored]
    results = truth.load_res(rows)
    ranges = [(0.0, SIZE_EDGES_PX[-1])]
    if by_size:
        ranges += pairwise(SIZE_EDGES_PX)
        area = found.xywh[:, 2] * found.xywh[:, 3] * labels.scale_xy.prod(axis=1)[found.image]
        results.update_anns(ids=np.arange(1, len(rows) + 1), area=area[is_scored])
    evaluator = hotcoco.COCOeval(truth, results, "bbox")
    params = evaluator.params
    params.max_dets = [max(len(rows), 1)]  # not COCO's 100, which would cut dense images
    # COCO's ranges include both ends, and a box of exactly 16 px must be in only one.
    params.area_rng = [[low**2, np.nextafter(high**2, 0)] for low, high in ranges]
    params.area_rng_lbl = ["all", *map(str, ranges[1:])]
    if iou:
        params.iou_thrs = [iou]
    evaluator.evaluate()
    return evaluator


def _rows_of(images: Sequence[int], image: Ints, n_images: int) -> tuple[Ints, Ints]:
    """The rows that lie in `images`, in that order, and each one's position among `images`."""
    position = np.full(n_images, -1)
    position[images] = np.arange(len(images))
    image = position[image]
    rows = np.argsort(image, kind="stable")[np.count_nonzero(image < 0) :]
    return rows, image[rows]


def _rank(group: Ints, confidence: Floats) -> Ints:
    """Each item's place in its group, from 0 for the most confident."""
    order = np.lexsort((-confidence, group))
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order)) - np.searchsorted(group[order], group[order])
    return rank
