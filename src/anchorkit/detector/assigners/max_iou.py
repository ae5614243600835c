"""The assigner of RetinaNet, Faster R-CNN and SSD."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from anchorkit.detector.assigners.anchor_grid import TIE, AnchorGrid, Pairs
from anchorkit.detector.assigners.iou import (
    IGNORED,
    IouAssigner,
    Matched,
    best_boxes,
    distinct_anchors,
)
from anchorkit.geometry.arrays import Floats, Ints

_ANY_OVERLAP = 1e-30


@dataclass(frozen=True)
class Fallback:
    """Makes each box's best anchors positive, however low their IoU is.

    Attributes:
        anchors: Of several that tie, `all` or only the `first`.
        owner: What such an anchor is trained on: the box that it overlaps most, which may be
            another one, or the last or the first box that claims it.
        min_iou: A box whose best IoU is lower gets nothing.
    """

    anchors: Literal["all", "first"]
    owner: Literal["own_best", "last_box", "first_box"]
    min_iou: float = 0.0


@dataclass(frozen=True, kw_only=True)
class MaxIou(IouAssigner):
    """Each anchor takes its best box. It is a positive from an IoU of `positive`, a negative below
    `negative`, and ignored between them."""

    metrics = ("low_iou", "very_low_iou", "fallback", "no_positive")

    positive: float
    negative: float
    fallback: Fallback | None

    @property
    def description(self) -> str:
        words = f"every anchor with an IoU of at least {self.positive:g}"
        if self.fallback is None:
            return words
        limit = f", from {self.fallback.min_iou:g}" * bool(self.fallback.min_iou)
        return f"{words}, and as a fallback its best anchor{limit}"

    @property
    def positive_iou(self) -> float:
        return self.positive

    @property
    def min_trained_iou(self) -> float:
        return min(self.fallback.min_iou, self.positive) if self.fallback else self.positive

    def match(self, grid: AnchorGrid, view: Ints, *, is_complete: bool) -> Matched:
        ious = grid.best_ious()
        best_iou = ious.max(axis=0)
        lowest = min(self.negative, self.positive) if is_complete else self.positive
        floor = self._floors(ious, best_iou, view, max(lowest, _ANY_OVERLAP), is_complete)
        shape, box = np.nonzero(ious >= floor * (1 - TIE))
        pairs = grid.pairs_above(shape, box, np.broadcast_to(floor, ious.shape)[shape, box])

        one, number = distinct_anchors(pairs, view)
        best_box, top_iou = best_boxes(pairs, number, len(one))
        label = np.where(top_iou >= self.positive * (1 - TIE), best_box, IGNORED)
        if self.fallback:
            self._force(label, best_box, pairs, number, best_iou)
        kept = np.flatnonzero((label >= 0) | (top_iou >= lowest))
        return Matched(pairs.take(one[kept])._replace(box=label[kept]), best_iou)

    def _floors(
        self, ious: Floats, best_iou: Floats, view: Ints, lowest: float, is_complete: bool
    ) -> Floats:
        """For each shape and box, the IoU below which a pair cannot change any label."""
        if self.fallback is None:
            return np.full_like(best_iou, lowest)
        is_forced = best_iou >= max(self.fallback.min_iou, 0 if is_complete else _ANY_OVERLAP)
        floor = np.where(is_forced, np.minimum(best_iou, lowest), lowest)
        untouched = np.flatnonzero(floor == 0)
        if self.fallback.owner == "own_best":
            # Another box takes a forced anchor if it overlaps that anchor more.
            claims = np.where(ious >= best_iou * (1 - TIE), floor, lowest)
            starts = np.flatnonzero(np.diff(view, prepend=-1))
            floor = np.minimum.reduceat(claims, starts, axis=1).take(view, axis=1)
        floor = np.maximum(floor, _ANY_OVERLAP)
        if len(untouched):
            # A box that touches no anchor ties with all of them. Only these can win such a tie.
            floor[..., [0, untouched[0], untouched[-1]]] = 0
        return floor

    def _force(
        self, label: Ints, best_box: Ints, pairs: Pairs, number: Ints, best_iou: Floats
    ) -> None:
        assert self.fallback is not None
        needed = np.where(best_iou >= self.fallback.min_iou, best_iou * (1 - TIE), np.inf)
        claims = np.flatnonzero(pairs.iou >= needed[pairs.box])
        if self.fallback.anchors == "first":
            first = np.full(len(best_iou), np.iinfo(np.intp).max)
            np.minimum.at(first, pairs.box[claims], pairs.anchor[claims])
            claims = claims[pairs.anchor[claims] == first[pairs.box[claims]]]
        claimed, box = number[claims], pairs.box[claims]
        if self.fallback.owner == "own_best":
            label[claimed] = best_box[claimed]
        else:
            label[claimed] = box
            (np.maximum if self.fallback.owner == "last_box" else np.minimum).at(
                label, claimed, box
            )
