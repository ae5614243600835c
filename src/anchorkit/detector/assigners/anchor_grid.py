"""The IoU of boxes with anchors on a grid, without a matrix of all boxes by all anchors.

An overlap is a product of one along x and one along y, and each falls with the distance between
the centres. So the best cell of an anchor shape is the nearest one, and the cells above any IoU lie
in a small window. Arrays have the axes (x and y, anchor shape, box).
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from anchorkit.detector.generators import Generator, Grid
from anchorkit.geometry.arrays import Bools, Floats, Ints

TIE = 1e-9
"""Values that differ by less than this part are equal."""
_EDGE_CELLS = 2e-5


@dataclass(frozen=True)
class Border:
    """What a trainer does with anchors that cross the edge.

    Attributes:
        rule: `drop` leaves out those that are not inside the image, and `ignore` does so after
            matching. `prune` leaves out those that cross the padded input, and `clip` cuts them.
        margin_px: How far an anchor may cross under `drop` and `ignore`.
        pad_multiple: Cells beyond the image, padded to this multiple, take no part.
    """

    rule: Literal["none", "drop", "ignore", "prune", "clip"] = "none"
    margin_px: float = 0
    pad_multiple: int | None = None


class PlacedBoxes(NamedTuple):
    """(2, n) arrays in pixels. Each image lies in the top left corner of its padded input."""

    centre_xy: Floats
    wh: Floats
    image_wh: Floats
    padded_wh: Floats

    def take(self, rows: Ints | slice) -> PlacedBoxes:
        return PlacedBoxes(*(array[:, rows] for array in self))

    def astype(self, dtype: Any) -> PlacedBoxes:
        return PlacedBoxes(*(np.ascontiguousarray(array, dtype) for array in self))


class Pairs(NamedTuple):
    """Boxes with anchors. `anchor` counts within an input, by level, row, column and shape."""

    box: Ints
    shape: Ints
    anchor: Ints
    iou: Floats

    def take(self, rows: Ints | Bools) -> Pairs:
        return Pairs(self.box[rows], self.shape[rows], self.anchor[rows], self.iou[rows])


class AnchorGrid:
    """Some boxes on the grids of a generator. The K anchor shapes of all levels form one list."""

    def __init__(self, boxes: PlacedBoxes, generator: Generator, border: Border) -> None:
        self.boxes, self.border = boxes, border
        self.counts = np.array(generator.counts)
        self.level = np.repeat(np.arange(len(self.counts)), self.counts)
        own_wh = np.vstack([level.anchors for level in generator.levels])
        self.anchor_wh = own_wh.T[:, :, None].astype(boxes.wh.dtype)
        grids = (generator.grid(i, boxes.padded_wh) for i in range(len(self.counts)))
        self.grids = Grid(*(np.stack(arrays, 1) for arrays in zip(*grids, strict=True)))
        """By level, not by shape."""
        self.last_cell = self.grids.cells - 1
        if multiple := border.pad_multiple:
            own_padded_wh = np.ceil(boxes.image_wh / multiple) * multiple
            n_valid = np.ceil(own_padded_wh[:, None] / self.grids.step)
            self.last_cell = np.minimum(self.last_cell, n_valid - 1)
        self.position = (boxes.centre_xy[:, None] - self.grids.origin) / self.grids.step
        """Of each box's centre, in cells: anchors are at whole numbers."""

    def best_ious(self, anchor_wh: Floats | None = None, *, smooth: bool = False) -> Floats:
        """(K, n) each box's IoU with each shape in its best cell. `anchor_wh` is (2, K, 1).

        With `smooth`, a growing anchor leaves the border bit by bit and not cell by cell.
        """
        anchor_wh = self.anchor_wh if anchor_wh is None else anchor_wh
        box_wh = self.boxes.wh[:, None]
        if self.border.rule == "clip":
            return self._best_clipped_ious(anchor_wh)
        if self.border.rule in ("none", "ignore"):
            return offset_iou(box_wh, anchor_wh, self.offset_px)
        first, last = self._inner_range(anchor_wh) if smooth else self.cell_range(anchor_wh)
        position = self.position[:, self.level]
        distance = np.abs(np.clip(np.rint(position), first, last) - position)
        offset_px = np.where(first <= last, distance * self._by_shape.step, np.inf)
        return offset_iou(box_wh, anchor_wh, offset_px)

    @cached_property
    def offset_px(self) -> Floats:
        """(2, K, n) from each box's centre to the nearest centre of each shape's level."""
        nearest = np.minimum(np.maximum(np.rint(self.position), 0), self.last_cell)
        return (np.abs(nearest - self.position) * self.grids.step).take(self.level, axis=1)

    def cell_range(
        self, anchor_wh: Floats, *, after_matching: bool = False
    ) -> tuple[Floats, Floats]:
        """(2, K, n) the first and the last cell in which each shape takes part."""
        rule, last = self.border.rule, self.last_cell[:, self.level]
        if rule not in ("drop", "prune") and not (after_matching and rule == "ignore"):
            return np.zeros_like(last), last
        low, high = self._inner_range(anchor_wh)
        # Only TensorFlow lets an anchor touch the far edge.
        high = np.floor(high + (_EDGE_CELLS if rule == "prune" else -_EDGE_CELLS))
        return np.maximum(np.ceil(low - _EDGE_CELLS), 0), np.minimum(high, last)

    def _inner_range(self, anchor_wh: Floats) -> tuple[Floats, Floats]:
        """The positions, in cells, at which each shape touches the near and the far border."""
        _, step, origin = self._by_shape
        margin_px, is_pruned = self.border.margin_px, self.border.rule == "prune"
        far_px = self.boxes.padded_wh if is_pruned else self.boxes.image_wh + margin_px
        low_px, high_px = anchor_wh / 2 - margin_px, far_px[:, None] - anchor_wh / 2
        return (low_px - origin) / step, (high_px - origin) / step

    def pairs_above(self, shape: Ints, box: Ints, min_iou: Floats) -> Pairs:
        """For each (shape, box), the cells with an IoU of at least its `min_iou`. 0 gives all."""
        level = self.level[shape]
        box_wh, anchor_wh = self.boxes.wh[:, box], self.anchor_wh[:, shape, 0]
        step, position = self.grids.step[:, level, box], self.position[:, level, box]
        box_area, min_iou = box_wh[0] * box_wh[1], min_iou * (1 - TIE)
        is_clipped = self.border.rule == "clip"
        areas = box_area + anchor_wh[0] * anchor_wh[1]
        min_area = min_iou * (box_area if is_clipped else areas / (1 + min_iou))
        reach_px = (box_wh + anchor_wh) / 2 - min_area / np.minimum(box_wh, anchor_wh)[::-1]
        reach = np.where(min_iou > 0, reach_px / step + _EDGE_CELLS, np.inf)
        high = self.last_cell[:, level, box]
        low = np.zeros_like(high)
        if self.border.rule in ("drop", "prune"):
            low, high = (ends[:, shape, box] for ends in self.cell_range(self.anchor_wh))
        first = np.maximum(np.ceil(position - reach), low)
        lengths = np.maximum(np.minimum(np.floor(position + reach), high) - first + 1, 0)
        lengths = lengths.astype(np.intp)

        # The columns of all windows, and then their rows, as one list.
        window, cell = _expanded(lengths.ravel(), first.ravel().astype(np.intp))
        shift_px: Floats = (cell - position.ravel()[window]) * step.ravel()[window]
        box_px, anchor_px = box_wh.ravel()[window], anchor_wh.ravel()[window]
        if is_clipped:
            centre_px = self.boxes.centre_xy[:, box].ravel()[window]
            limit_px = self.boxes.padded_wh[:, box].ravel()[window]
            shift_px, anchor_px = _clipped(centre_px, shift_px, anchor_px, limit_px)
        overlap_px = _overlap(box_px, anchor_px, np.abs(shift_px))

        n_columns = lengths[0].sum()
        of_row = window[n_columns:] - len(box)
        row, column = _expanded(lengths[0][of_row], (lengths[0].cumsum() - lengths[0])[of_row])
        pair, row = of_row[row], row + n_columns
        shared = overlap_px[column] * overlap_px[row]
        total = box_area[pair] + anchor_px[column] * anchor_px[row] if is_clipped else areas[pair]
        iou = shared / (total - shared)
        kept = np.flatnonzero(iou >= min_iou[pair])
        pair = pair[kept]
        anchor = self.anchor_index(shape, box, cell[column[kept]], cell[row[kept]], pair)
        return Pairs(box[pair], shape[pair], anchor, iou[kept])

    def anchor_index(
        self, shape: Ints, box: Ints, column: Ints, row: Ints, of: Ints | slice = slice(None)
    ) -> Ints:
        """The index of an anchor in its input. `of` gives each cell's item of `shape` and `box`."""
        level = self.level[shape]
        start = self._level_starts[level, box] + shape - (self.counts.cumsum() - self.counts)[level]
        n_columns = self.grids.cells[0, level, box].astype(np.intp)
        return start[of] + (row * n_columns[of] + column) * self.counts[level][of]

    def is_inside(self, pairs: Pairs) -> Bools:
        """Whether the border rule lets each anchor be trained."""
        level = self.level[pairs.shape]
        cell = (pairs.anchor - self._level_starts[level, pairs.box]) // self.counts[level]
        cell_xy = np.divmod(cell, self.grids.cells[0, level, pairs.box])[::-1]
        ends = self.cell_range(self.anchor_wh, after_matching=True)
        first, last = (end[:, pairs.shape, pairs.box] for end in ends)
        return np.logical_and.reduce((first <= cell_xy) & (cell_xy <= last))

    @cached_property
    def _level_starts(self) -> Ints:
        sizes = (self.grids.cells[0] * self.grids.cells[1]).astype(np.intp) * self.counts[:, None]
        return sizes.cumsum(axis=0) - sizes

    @cached_property
    def _by_shape(self) -> Grid:
        return Grid(*(array[:, self.level] for array in self.grids))

    def _best_clipped_ious(self, anchor_wh: Floats) -> Floats:
        """Clipping shrinks an anchor, so its best cell has one of its edges next to the box's."""
        box_wh, step = self.boxes.wh[:, None], self._by_shape.step
        position, slack = self.position[:, self.level], (anchor_wh - box_wh) / (2 * step)
        before = np.floor([position - slack, position + slack])
        cell = np.clip(np.concatenate([before, before + 1]), 0, self.last_cell[:, self.level])
        centre_px, limit_px = self.boxes.centre_xy[:, None], self.boxes.padded_wh[:, None]
        shift_px, side_px = _clipped(centre_px, (cell - position) * step, anchor_wh, limit_px)
        overlap_px = _overlap(box_wh, side_px, np.abs(shift_px))
        best = np.zeros_like(position[0])
        for overlap_x, width in zip(overlap_px[:, 0], side_px[:, 0], strict=True):
            shared = overlap_x * overlap_px[:, 1]
            union = box_wh[0] * box_wh[1] + width * side_px[:, 1] - shared
            np.maximum(best, (shared / union).max(axis=0), out=best)
        return best


def offset_iou(box_wh: Floats, anchor_wh: Floats, offset_px: Floats) -> Floats:
    """The IoU of a box and an anchor whose centres are `offset_px` apart. x and y come first."""
    shared, overlap_y = _overlap(box_wh, anchor_wh, offset_px)
    shared *= overlap_y
    union = np.add(box_wh[0] * box_wh[1], anchor_wh[0] * anchor_wh[1], out=overlap_y)
    union -= shared
    return np.divide(shared, union, out=shared)


def _overlap(box_px: Floats, anchor_px: Floats, offset_px: Floats) -> Floats:
    overlap = box_px / 2 - offset_px
    overlap += anchor_px / 2
    np.minimum(overlap, box_px, out=overlap)
    np.minimum(overlap, anchor_px, out=overlap)
    return np.maximum(overlap, 0, out=overlap)


def _clipped(
    centre_px: Floats, shift_px: Floats, side_px: Floats, limit_px: Floats
) -> tuple[Floats, Floats]:
    """An anchor's shift from the box's centre and its side, once it is cut to the input."""
    low = np.clip(centre_px + shift_px - side_px / 2, 0, limit_px)
    high = np.clip(centre_px + shift_px + side_px / 2, 0, limit_px)
    return (low + high) / 2 - centre_px, high - low


def _expanded(lengths: Ints, starts: Ints) -> tuple[Ints, Ints]:
    """Ranges of whole numbers, one after another: the index of each one's range, and itself."""
    index = np.repeat(np.arange(len(lengths)), lengths)
    return index, np.arange(len(index)) + (starts - lengths.cumsum() + lengths)[index]
