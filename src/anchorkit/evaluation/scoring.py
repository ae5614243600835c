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
from anchorkit.geometry.boxes import corners
from anchorkit.head import Detections

MATCH_IOU = 0.5
NEAR_IOU = 0.1
"""Below this a detection has nothing to do with a box, as in TIDE."""
SIZE_EDGES_PX = (0, 8, 16, 32, 64, 128, 1e9)
OTHER_CLASS = -1
"""The class of a detection that is not scored, because the dataset has no such class."""

_HALVINGS = 20
_STUDENT_T = 2.09  # for 95%, with _HALVINGS degrees of freedom


class Found(NamedTuple):
    """The detections of many images, in image pixels. Scoring needs them by rising `image`."""

    image: Ints
    class_id: Ints
    xyxy: Floats
    confidence: Floats

    @classmethod
    def joined(cls, images: Sequence[Detections]) -> Found:
        return cls(
            np.repeat(np.arange(len(images)), [len(each) for each in images]),
            np.concatenate([each.class_id for each in images]).astype(np.intp, copy=False),
            np.concatenate([each.xyxy for each in images], dtype=float),
            np.concatenate([each.confidence for each in images], dtype=float),
        )

    def only(self, rows: Bools | Ints) -> Found:
        return Found(*(column[rows] for column in self))

    def best(self, limit: int) -> Found:
        """The most confident `limit` of each image."""
        order = np.lexsort((-self.confidence, self.image))
        image = self.image[order]
        return self.only(order[np.arange(len(image)) - np.searchsorted(image, image) < limit])

    def of_images(self, images: Sequence[int], n_images: int) -> Found:
        """Those of some images, which are numbered anew in the given order."""
        rows, image = _rows_of(images, self.image, n_images)
        return self.only(rows)._replace(image=image)


@dataclass(frozen=True, eq=False)
class Labels:
    """The boxes of the scored images, by rising `image`. Corners are in image pixels."""

    row: Ints
    """Each box's place in the dataset."""
    image: Ints
    class_id: Ints
    xyxy: Floats
    is_crowd: Bools
    counts: Bools
    """False for crowds and difficult boxes: finding one is neither right nor wrong."""
    class_names: tuple[str, ...]
    scale_xy: Floats
    """(n_images, 2) input pixels to one image pixel."""

    @classmethod
    def of(cls, truth: GroundTruth, images: Sequence[int]) -> Labels:
        row, image = _rows_of(images, truth.image_index, truth.n_images)
        xyxy = np.hstack(corners(*np.hsplit(truth.cxcywh[row], 2)))
        flags = truth.crowd[row], ~(truth.crowd | truth.difficult)[row]
        scale_xy = np.ones((len(images), 2))
        return cls(row, image, truth.class_id[row], xyxy, *flags, truth.class_names, scale_xy)

    @cached_property
    def wh_px(self) -> Floats:
        """In input pixels."""
        return _xywh(self.xyxy)[:, 2:] * self.scale_xy[self.image]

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
    images = np.arange(len(labels.scale_xy) + 1)
    spans = (pairwise(np.searchsorted(each.image, images).tolist()) for each in (found, labels))
    found_xywh, box_xywh = _xywh(found.xyxy), _xywh(labels.xyxy)
    parts = [(images[:0], images[:0], np.zeros(0))]
    for (first, last), (first_box, last_box) in zip(*spans, strict=True):
        boxes = slice(first_box, last_box)
        if first < last and first_box < last_box:
            iou = hotcoco.primitives.bbox_iou(
                found_xywh[first:last], box_xywh[boxes], labels.is_crowd[boxes]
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
        in_doubt = np.zeros(len(found.image), bool)
        in_doubt[pairs.detection[pairs.is_same_class & (pairs.iou >= MATCH_IOU)]] = True
        rows = np.flatnonzero(in_doubt)
        evaluator = _evaluator(labels, found.only(rows), sizes=False, iou=MATCH_IOU)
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


class Precision:
    """Average precision, over COCO's ten IoU thresholds. A class without boxes is left out.

    Attributes:
        ap: (thresholds, classes, 1 + sizes), for all boxes and then between `SIZE_EDGES_PX`. NaN
            where there are no boxes.
        recall50: The mean share of a class's boxes that is found at any confidence.
    """

    def __init__(self, labels: Labels, found: Found) -> None:
        self._n_images = len(labels.scale_xy)
        self._evaluator = _evaluator(labels, found, sizes=True)
        self._evaluator.accumulate()
        result = self._evaluator.eval
        assert result is not None
        ap = result["precision"][..., 0].mean(axis=1)
        self.ap = np.where(ap < 0, np.nan, ap)
        self.map = float(np.nanmean(self.ap[..., 0]))
        self.map50 = float(np.nanmean(self.ap[0, :, 0]))
        recall = result["recall"][0, :, 0, 0]
        self.recall50 = float(recall[recall >= 0].mean())

    @cached_property
    def errors(self) -> Floats:
        """Draws of the error that the choice of images puts into `map`, for `margin`.

        Half the gap between two random halves of the images varies as much as the mAP of all of
        them does. The halves depend only on the number of images, so two models' draws are paired
        and can be subtracted. hotcoco's own bootstrap counts an image that it draws twice only
        once, which makes its intervals a quarter too narrow.
        """
        rng, halves = np.random.default_rng(0), []
        for _ in range(_HALVINGS):
            halves += np.array_split(rng.permutation(self._n_images), 2)
        slices = {str(i): half.tolist() for i, half in enumerate(halves)}
        results = self._evaluator.slice_by(slices)
        # A half without boxes has no mAP, which hotcoco writes as -1.
        maps = np.array([results[name]["AP"] for name in slices]).clip(0)
        return (maps[::2] - maps[1::2]) / 2


def margin(errors: Floats) -> float:
    """Half the width of the 95% interval, from one model's `errors` or the difference of two."""
    return _STUDENT_T * float(np.sqrt(np.mean(errors**2)))


def _evaluator(
    labels: Labels, found: Found, *, sizes: bool, iou: float | None = None
) -> hotcoco.COCOeval:
    """Boxes stay in image pixels, where an IoU of exactly 0.5 is not lost to rounding."""
    truth = hotcoco.COCO.from_arrays(
        [{"id": image} for image in range(len(labels.scale_xy))],
        [{"id": i, "name": str(i)} for i in range(len(labels.class_names))],
        labels.image,
        labels.class_id,
        _xywh(labels.xyxy),
        # COCO ignores a box outside the range of areas, which is VOC's rule for a difficult one.
        area=np.where(labels.counts, labels.side_px**2, -1),
        iscrowd=labels.is_crowd,
    )
    if (found.class_id == OTHER_CLASS).any():
        found = found.only(found.class_id != OTHER_CLASS)
    rows = np.column_stack([found.image, _xywh(found.xyxy), found.confidence, found.class_id])
    results = truth.load_res(rows)
    ranges = [(0, SIZE_EDGES_PX[-1])]
    if sizes:
        ranges += pairwise(SIZE_EDGES_PX)
        area = rows[:, 3] * rows[:, 4] * labels.scale_xy.prod(axis=1)[found.image]
        results.update_anns(ids=np.arange(1, len(rows) + 1), area=area)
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


def _xywh(xyxy: Floats) -> Floats:
    xywh = xyxy.copy()
    xywh[:, 2:] -= xyxy[:, :2]
    return xywh
