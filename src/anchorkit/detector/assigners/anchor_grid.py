"""Boxes and the anchors near them, without a matrix of all boxes by all anchors."""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from anchorkit.detector.assigners.grid_iou import (
    EDGE_CELLS,
    Border,
    BoxesOnGrid,
    PlacedBoxes,
    clipped_overlap,
    overlap,
)
from anchorkit.detector.generators import Generator, Grid
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.arrays import Bools, Floats, Ints

TIE = 1e-9
"""IoUs that differ by less than this part are equal."""


class TooManyPairs(AnchorkitError):
    """The boxes meet more anchors than was allowed."""


class Pairs(NamedTuple):
    """Boxes with anchors. `anchor` counts within an input, by level, row, column and shape."""

    box: Ints
    shape: Ints
    anchor: Ints
    iou: Floats

    def take(self, rows: Ints | Bools) -> Pairs:
        return Pairs(self.box[rows], self.shape[rows], self.anchor[rows], self.iou[rows])


class AnchorGrid:
    """(2, n) boxes on all the levels of a generator, whose K anchor shapes form one list.

    Attributes:
        level: (K,) the level of each shape.
        anchor_wh: (2, K).
    """

    def __init__(
        self, boxes: PlacedBoxes, generator: Generator, border: Border, max_pairs: float = math.inf
    ) -> None:
        self._max_pairs = max_pairs
        self.boxes, self.border, self.counts = boxes, border, np.array(generator.counts)
        self.level = np.repeat(np.arange(len(self.counts)), self.counts)
        self.anchor_wh = np.hstack([x.anchors.T for x in generator.levels]).astype(boxes.wh.dtype)
        self.levels = [
            BoxesOnGrid.of_level(boxes, generator, i, border) for i in range(len(self.counts))
        ]

    def level_wh(self, level: int) -> Floats:
        """(2, A, 1) the shapes of one level."""
        return self.anchor_wh[:, self.level == level, None]

    def best_ious(self) -> Floats:
        """(K, n) each box's IoU with each shape in its best cell."""
        return np.vstack([x.best_ious(self.level_wh(i)) for i, x in enumerate(self.levels)])

    def pairs_above(self, shape: Ints, box: Ints, min_iou: Floats) -> Pairs:
        """For each (shape, box), the cells with an IoU of at least its `min_iou`. 0 gives all."""
        on, anchor_wh = self._at(shape, box), self.anchor_wh[:, shape]
        box_wh, min_iou = on.boxes.wh, min_iou * (1 - TIE)
        box_area, is_clipped = box_wh[0] * box_wh[1], self.border.rule == "clip"
        areas = box_area + anchor_wh[0] * anchor_wh[1]
        # The cells lie in a window: along the other axis, the overlap is at most the shorter side.
        min_area = min_iou * (box_area if is_clipped else areas / (1 + min_iou))
        reach_px = (box_wh + anchor_wh) / 2 - min_area / np.minimum(box_wh, anchor_wh)[::-1]
        reach = np.where(min_iou > 0, reach_px / on.grid.step + EDGE_CELLS, np.inf)
        low, high = on.cell_range(anchor_wh)
        first = np.maximum(np.ceil(on.position - reach), low)
        last = np.minimum(np.floor(on.position + reach), high)
        lengths = np.maximum(last - first + 1, 0).astype(np.intp)
        if (n_pairs := lengths[0] @ lengths[1]) > self._max_pairs:
            raise TooManyPairs(
                f"these boxes compete for anchors in {n_pairs:,} pairs, and the limit is "
                f"{self._max_pairs:,}; assign fewer boxes at a time"
            )

        # The columns of all windows, and then their rows, as one list.
        window, cell = _expanded(lengths.ravel(), first.astype(np.intp).ravel())
        shift_px = (cell - on.position.take(window)) * on.grid.step.take(window)
        anchor_px = anchor_wh.take(window)
        if is_clipped:
            lines = PlacedBoxes(*(array.take(window) for array in on.boxes))
            overlap_px, anchor_px = clipped_overlap(lines, shift_px, anchor_px)
        else:
            overlap_px = overlap(box_wh.take(window), anchor_px, np.abs(shift_px))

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
        n_columns = self._grids.cells[0, level, box].astype(np.intp)
        return start[of] + (row * n_columns[of] + column) * self.counts[level][of]

    def is_inside(self, pairs: Pairs) -> Bools:
        """Whether the border rule lets each anchor be trained."""
        on, level = self._at(pairs.shape, pairs.box), self.level[pairs.shape]
        cell = (pairs.anchor - self._level_starts[level, pairs.box]) // self.counts[level]
        cell_xy = np.divmod(cell, on.grid.cells[0])[::-1]
        first, last = on.cell_range(self.anchor_wh[:, pairs.shape], at_last=True)
        return np.logical_and.reduce((first <= cell_xy) & (cell_xy <= last))

    def _at(self, shape: Ints, box: Ints) -> BoxesOnGrid:
        place = self.level[shape] * self.boxes.wh.shape[1] + box
        grid = Grid(*(array.reshape(2, -1).take(place, axis=1) for array in self._grids))
        boxes = PlacedBoxes(*(array.take(box, axis=1) for array in self.boxes))
        return BoxesOnGrid(boxes, grid, self.border)

    @cached_property
    def _grids(self) -> Grid:
        """(2, levels, n)."""
        return Grid(*map(np.hstack, zip(*(level.grid for level in self.levels), strict=True)))

    @cached_property
    def _level_starts(self) -> Ints:
        sizes = (self._grids.cells[0] * self._grids.cells[1]).astype(np.intp) * self.counts[:, None]
        return sizes.cumsum(axis=0) - sizes


def _expanded(lengths: Ints, starts: Ints) -> tuple[Ints, Ints]:
    """Ranges of whole numbers, one after another: the index of each one's range, and itself."""
    index = np.repeat(np.arange(len(lengths)), lengths)
    return index, np.arange(len(index)) + (starts - lengths.cumsum() + lengths)[index]
