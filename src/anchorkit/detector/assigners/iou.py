"""What assigners by IoU share: they match boxes with a generator's anchors, where those lie."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from anchorkit.detector.anchors import split_by_level
from anchorkit.detector.assigners.assigner import Assigner, Assignment, Coverage, GroundTruth
from anchorkit.detector.assigners.grid_iou import (
    TIE,
    AnchorGrid,
    Border,
    Pairs,
    PlacedBoxes,
    TooManyPairs,
    offset_iou,
)
from anchorkit.detector.generators import Generator
from anchorkit.geometry.arrays import Floats, Ints

NEGATIVE, IGNORED = -1, -2
GOOD_IOU = 0.5
"""A box is well covered from this IoU on. An RPN asks for 0.7, which most boxes never reach."""

_CHUNK_BOXES, _CROWD_BOXES, _WORST_SHARE = 1024, 4096, 0.1
# Small boxes tie with every large anchor around them. A pair takes about 100 bytes.
_CHUNK_PAIRS, _MAX_PAIRS = 1_500_000, 20_000_000

_ANY_OVERLAP = 1e-30
_INSIDE_PX = 0.01


class Matched(NamedTuple):
    """The anchors that are not negative. `pairs.box` is what each is trained on, or `IGNORED`."""

    pairs: Pairs
    best_iou: Floats


@dataclass(frozen=True, eq=False)
class AnchorLabels:
    """What a trainer's matcher makes of one image, before any sampling. `Config.assign` gives it.

    Attributes:
        box_index: (N,) for each anchor, the box that it is a positive of; -1 for a negative, and -2
            for an anchor that is ignored.
        best_iou: (M,) each box's highest IoU with an anchor that takes part in matching.
    """

    box_index: Ints
    best_iou: Floats
    _grid: AnchorGrid = field(repr=False)

    @cached_property
    def anchors_xyxy(self) -> Floats:
        """(N, 4) in input pixels, by level, row, column and place in the cell."""
        grid, levels = self._grid, []
        for i, level in enumerate(grid.levels):
            cells, step, origin = (array[:, 0, 0] for array in level.grid)
            wh = grid.level_wh(i)[..., 0].T
            xy = np.stack(np.meshgrid(*map(np.arange, cells)), -1)[:, :, None] * step + origin
            levels.append(np.concatenate([xy - wh / 2, xy + wh / 2], -1).reshape(-1, 4))
        xyxy = np.vstack(levels)
        is_clipped = grid.border.rule == "clip"
        return xyxy.clip(0, np.tile(grid.boxes.padded_wh[:, 0], 2)) if is_clipped else xyxy


@dataclass(frozen=True, kw_only=True)
class IouAssigner(Assigner[Generator]):
    """A subclass defines `match`, and `min_trained_iou` if a poor match gets no positive."""

    border: Border = field(default_factory=Border)

    @abstractmethod
    def match(self, grid: AnchorGrid, view: Ints, *, is_complete: bool) -> Matched:
        """`view` rises. Unless `is_complete`, only the positives that a box touches are needed."""

    @property
    def min_trained_iou(self) -> float:
        return 0.0

    def label(
        self,
        boxes_xyxy: Floats,
        anchors: Generator,
        padded_wh: tuple[int, int],
        image_wh: tuple[int, int],
    ) -> AnchorLabels:
        """The label of every anchor of one input."""
        # The grids are laid out for each box, so an image without boxes needs a stand-in.
        low, high = np.vsplit((boxes_xyxy if len(boxes_xyxy) else np.array([[0, 0, 1, 1.0]])).T, 2)
        sizes = np.array([image_wh, padded_wh], float)[:, :, None].repeat(low.shape[1], axis=2)
        grid = AnchorGrid(
            PlacedBoxes((low + high) / 2, high - low, *sizes), anchors, self.border, _MAX_PAIRS
        )
        box_index = _unmatched(grid, at_last=False)
        best_iou: Floats = np.empty(0)
        if len(boxes_xyxy):
            pairs, best_iou = self.match(grid, np.zeros(len(boxes_xyxy), int), is_complete=True)
            box_index[pairs.anchor] = pairs.box
        if self.border.rule == "ignore":
            box_index[_unmatched(grid, at_last=True) == IGNORED] = IGNORED
        return AnchorLabels(box_index, best_iou, grid)

    def assign(
        self, boxes: GroundTruth, anchors: Generator, input_wh: tuple[int, int]
    ) -> Assignment:
        placed = place(boxes, input_wh)
        positives = np.zeros((len(boxes), sum(anchors.counts)), bool)
        best_iou = np.empty(len(boxes))
        parts = list(_whole_views(boxes.view))
        while parts:
            rows = parts.pop()
            limit = _CHUNK_PAIRS if len(rows) > 1 else math.inf
            grid = AnchorGrid(placed.take(rows), anchors, self.border, limit)
            view = np.cumsum(np.diff(boxes.view[rows], prepend=boxes.view[rows[0]]) != 0)
            try:
                pairs, best_iou[rows] = self.match(grid, view, is_complete=False)
            except TooManyPairs:
                parts += _halves(rows, view, grid.boxes.centre_xy)
                continue
            if self.border.rule == "ignore":
                pairs = pairs.take(grid.is_inside(pairs))
            positives[rows[pairs.box], pairs.shape] = True
        by_level = tuple(part.T for part in split_by_level(positives.T, anchors.counts))
        weights = np.array([np.count_nonzero(level) for level in by_level], float)
        return Assignment(
            by_level, positives @ np.ones(positives.shape[1], bool), weights, best_iou=best_iou
        )

    def coverage(
        self, boxes: GroundTruth, anchors: Generator, input_wh: tuple[int, int]
    ) -> Coverage:
        """A match is an anchor shape that reaches `GOOD_IOU` in some cell."""
        placed, best_iou = place(boxes, input_wh), np.zeros(len(boxes))
        n_matches, best_level = np.zeros((2, len(boxes)), np.int16)
        for start in range(0, len(boxes), 3 * _CHUNK_BOXES):
            rows = slice(start, start + 3 * _CHUNK_BOXES)
            grid = AnchorGrid(placed.take(rows).astype(np.float32), anchors, self.border)
            for i, level in enumerate(grid.levels):
                ious = level.best_ious(grid.level_wh(i))
                n_matches[rows] += (ious >= GOOD_IOU).sum(axis=0, dtype=np.int16)
                top = ious.max(axis=0)
                best_level[rows][top > best_iou[rows]] = i
                np.maximum(best_iou[rows], top, out=best_iou[rows])
        is_trained = (best_iou > 0) & (best_iou >= self.min_trained_iou)
        return Coverage(n_matches, is_trained, best_iou, best_level)


def place(boxes: GroundTruth, input_wh: tuple[int, int]) -> PlacedBoxes:
    whole = np.broadcast_to(np.array(input_wh, float), boxes.wh_px.shape)
    image_wh, padded_wh = (whole if x is None else x for x in (boxes.image_wh, boxes.padded_wh))
    return PlacedBoxes((boxes.centre_xy * image_wh).T, boxes.wh_px.T, image_wh.T, padded_wh.T)


def distinct_anchors(pairs: Pairs, view: Ints) -> tuple[Ints, Ints]:
    """One pair for each anchor of each input, and for each pair the number of its anchor."""
    key = view[pairs.box] * (pairs.anchor.max(initial=0) + 1) + pairs.anchor
    order = key.argsort()
    is_first = np.diff(key[order], prepend=-1) != 0
    number = np.empty_like(order)
    number[order] = is_first.cumsum() - 1
    return order[is_first], number


def best_boxes(pairs: Pairs, number: Ints, n_anchors: int) -> tuple[Ints, Floats]:
    """For each anchor, the box with the highest IoU, or the first of several; and that IoU."""
    top_iou = np.zeros(n_anchors)
    np.maximum.at(top_iou, number, pairs.iou)
    is_top = pairs.iou >= top_iou[number] * (1 - 1e-12)
    box = np.full(n_anchors, np.iinfo(np.intp).max)
    np.minimum.at(box, number[is_top], pairs.box[is_top])
    return box, top_iou


def _unmatched(grid: AnchorGrid, *, at_last: bool) -> Ints:
    """The labels of the first box's input, if no anchor matched."""
    shapes = [
        (*level.grid.cells[::-1, 0, 0].astype(int), count)
        for level, count in zip(grid.levels, grid.counts, strict=True)
    ]
    ends = np.cumsum([rows * columns * count for rows, columns, count in shapes])
    labels = np.full(ends[-1], NEGATIVE, np.int32)
    if grid.border in (Border(), Border("clip")):
        return labels
    for i, part in enumerate(np.split(labels, ends[:-1])):
        first, last = (
            x[..., 0] for x in grid.levels[i].cell_range(grid.level_wh(i), at_last=at_last)
        )
        row, column, _ = np.ogrid[tuple(map(slice, shapes[i]))]
        is_out = ((column < first[0]) | (column > last[0])) | ((row < first[1]) | (row > last[1]))
        if is_out.any():
            np.copyto(part.reshape(shapes[i]), IGNORED, where=is_out)
    return labels


def _whole_views(view: Ints) -> Iterator[Ints]:
    """The rows, a few inputs at a time, so that the pairs fit into the cache."""
    order = view.argsort(kind="stable")
    starts = np.unique(np.searchsorted(view[order], view[order[::_CHUNK_BOXES]]))
    return (order[start:end] for start, end in pairwise([*starts, len(view)]))


def _halves(rows: Ints, view: Ints, centre_xy: Floats) -> list[Ints]:
    """Whole inputs if there are several. Else two sides of one, which then do not compete."""
    if view[-1]:
        is_first = view <= view[-1] // 2
    else:
        is_first = np.zeros(len(rows), bool)
        is_first[centre_xy[np.ptp(centre_xy, axis=1).argmax()].argsort()[: len(rows) // 2]] = True
    return [rows[is_first], rows[~is_first]]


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
        min_iou = np.broadcast_to(floor, ious.shape)[shape, box]
        pairs = grid.pairs_above(shape, box, min_iou, None if is_complete else view)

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
            if len(view) > _CROWD_BOXES and not is_complete:
                # Most of a crowd's pairs would be rivals for the anchors of its few worst boxes.
                floor = np.minimum(claims, np.maximum(floor, np.quantile(best_iou, _WORST_SHARE)))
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


@dataclass(frozen=True, kw_only=True)
class Atss(IouAssigner):
    """A box's candidates are the `topk` nearest anchors of each level. Those whose IoU stands out
    from the others, and whose centre is inside the box, are its positives."""

    metrics = ("no_positive",)
    adapts_to_boxes = True

    topk: int = 9

    @property
    def description(self) -> str:
        return f"those of the {self.topk} nearest anchors of each level whose IoU stands out (ATSS)"

    def match(self, grid: AnchorGrid, view: Ints, *, is_complete: bool) -> Matched:
        levels = [self._nearest(grid, level) for level in range(len(grid.counts))]
        shape, cell_xy, offset_px = (np.concatenate(x, -1) for x in zip(*levels, strict=True))
        box_wh = grid.boxes.wh[:, :, None]
        exists = np.isfinite(offset_px).all(axis=0)
        iou = offset_iou(box_wh, grid.anchor_wh[:, shape], offset_px)
        count = exists.sum(axis=1, keepdims=True)
        mean = iou.sum(axis=1, keepdims=True) / count.clip(1)
        variance = ((iou - mean) ** 2 * exists).sum(axis=1, keepdims=True) / (count - 1).clip(1)
        is_inside = (box_wh / 2 - offset_px > _INSIDE_PX).all(axis=0)
        box, _ = at = np.nonzero((iou >= mean + np.sqrt(variance)) & is_inside & (count > 1))
        anchor = grid.anchor_index(shape[at], box, cell_xy[0][at], cell_xy[1][at])
        pairs = Pairs(box, shape[at], anchor, iou[at])
        one, number = distinct_anchors(pairs, view)
        owner, _ = best_boxes(pairs, number, len(one))
        best_iou = grid.best_ious().max(axis=0)
        return Matched(pairs.take(one)._replace(box=owner), best_iou)

    def _nearest(self, grid: AnchorGrid, level: int) -> tuple[Ints, Ints, Floats]:
        """Each box's candidates on a level: shapes (n, k), and cells and offsets (2, n, k).

        A candidate that the level lacks is infinitely far away.
        """
        k, shapes = self.topk, np.flatnonzero(grid.level == level)
        on, anchor_wh = grid.levels[level], grid.level_wh(level)
        arrays = np.broadcast_arrays(
            *on.cell_range(anchor_wh), on.position, on.grid.step, anchor_wh
        )
        first, last, position, step, _ = (array.swapaxes(1, 2)[..., None] for array in arrays)
        start = np.maximum(np.minimum(np.ceil(position - k / 2), last - k + 1), first)
        lines: Floats = start + np.arange(k)
        distance_px = np.abs(lines - position) * step
        distance_px[lines > last] = np.inf
        order = distance_px.argsort(axis=-1, kind="stable")
        # The i-th nearest column and the j-th nearest row have i * j - 1 cells nearer than theirs.
        ranks = np.argwhere(np.multiply.outer(*[np.arange(1, k + 1)] * 2) <= k).T
        picks = np.stack([order[axis][..., ranks[axis]] for axis in range(2)])
        cell_xy, offset_px = (
            np.take_along_axis(x, picks, -1).reshape(2, len(picks[0]), -1)
            for x in (lines, distance_px)
        )
        nearest = (offset_px**2).sum(axis=0).argsort(axis=-1, kind="stable")[None, :, :k]
        return (
            shapes[nearest[0] // ranks.shape[1]],
            np.take_along_axis(cell_xy, nearest, -1).astype(np.intp),
            np.take_along_axis(offset_px, nearest, -1),
        )
