"""The highest IoU that an anchor shape reaches with a box, in any cell of a grid.

An overlap is a product of one along x and one along y, and each falls with the distance between
the centres. So the best cell is the nearest one, and no other needs to be tried. The first axis of
every array is x and y, and the other axes broadcast.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from anchorkit.detector.generators import Generator, Grid, rounded_up
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.arrays import Bools, Floats, Ints

EDGE_CELLS = 2e-5
"""A position this near to a whole number of cells is on it."""
# Beyond this mean number of pairs, only some cells are tried, but this many along a side of ties.
_PAIRS_PER_BOX, _MIN_TIED_CELLS = 600, 5

TIE = 1e-9
"""IoUs that differ by less than this part are equal."""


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
    """In pixels. Each image lies in the top left corner of its padded input."""

    centre_xy: Floats
    wh: Floats
    image_wh: Floats
    padded_wh: Floats

    def take(self, rows: Any) -> PlacedBoxes:
        return PlacedBoxes(*(array[:, rows] for array in self))

    def astype(self, dtype: Any) -> PlacedBoxes:
        return PlacedBoxes(*(np.ascontiguousarray(array, dtype) for array in self))


@dataclass(frozen=True)
class BoxesOnGrid:
    boxes: PlacedBoxes
    grid: Grid
    border: Border

    @classmethod
    def of_level(
        cls, boxes: PlacedBoxes, generator: Generator, level: int, border: Border
    ) -> BoxesOnGrid:
        """(2, n) boxes as (2, 1, n), for anchors (2, A, 1)."""
        grid = Grid(*(array[:, None] for array in generator.grid(level, boxes.padded_wh)))
        return cls(boxes.take(None), grid, border)

    @cached_property
    def position(self) -> Floats:
        """Of each box's centre, in cells: anchors are at whole numbers."""
        return (self.boxes.centre_xy - self.grid.origin) / self.grid.step

    @cached_property
    def last_cell(self) -> Floats:
        if (multiple := self.border.pad_multiple) is None:
            return self.grid.cells - 1
        own_padded_wh = rounded_up(self.boxes.image_wh, multiple)
        return np.minimum(self.grid.cells, np.ceil(own_padded_wh / self.grid.step)) - 1

    def best_ious(self, anchor_wh: Floats, *, smooth: bool = False) -> Floats:
        """With `smooth` it is an estimate for slopes: a growing anchor leaves the border bit by
        bit and not cell by cell, and a clipped one is tried in fewer cells."""
        if self.border.rule == "clip":
            return self._best_clipped_ious(anchor_wh, smooth)
        if self.border.rule in ("none", "ignore"):
            return offset_iou(self.boxes.wh, anchor_wh, self._nearest_px)
        first, last = self._inner_range(anchor_wh) if smooth else self.cell_range(anchor_wh)
        offset_px = np.where(first <= last, self._distance_px(first, last), np.inf)
        return offset_iou(self.boxes.wh, anchor_wh, offset_px)

    def cell_range(self, anchor_wh: Floats, *, at_last: bool = False) -> tuple[Floats, Floats]:
        """The first and the last cell that take part in matching, or `at_last` in training."""
        rule = self.border.rule
        if rule not in ("drop", "prune") and not (at_last and rule == "ignore"):
            return np.zeros_like(self.last_cell), self.last_cell
        low, high = self._inner_range(anchor_wh)
        # Only TensorFlow lets an anchor touch the far edge.
        high = np.floor(high + (EDGE_CELLS if rule == "prune" else -EDGE_CELLS))
        return np.maximum(np.ceil(low - EDGE_CELLS), 0), np.minimum(high, self.last_cell)

    def tied_range(self, anchor_wh: Floats) -> tuple[Floats, Floats]:
        """The first and the last cell where the anchor's side holds the box's, or lies in it."""
        slack = np.abs(anchor_wh - self.boxes.wh) / (2 * self.grid.step)
        return np.ceil(self.position - slack), np.floor(self.position + slack)

    @cached_property
    def _nearest_px(self) -> Floats:
        return self._distance_px(0, self.last_cell)

    def _distance_px(self, first: Floats | int, last: Floats) -> Floats:
        nearest = np.minimum(np.maximum(np.rint(self.position), first), last)
        return np.abs(nearest - self.position) * self.grid.step

    def _inner_range(self, anchor_wh: Floats) -> tuple[Floats, Floats]:
        """The positions at which an anchor touches the near and the far border."""
        _, step, origin = self.grid
        margin_px, is_pruned = self.border.margin_px, self.border.rule == "prune"
        far_px = self.boxes.padded_wh if is_pruned else self.boxes.image_wh + margin_px
        return (anchor_wh / 2 - margin_px - origin) / step, (far_px - origin - anchor_wh / 2) / step

    def _best_clipped_ious(self, anchor_wh: Floats, is_estimate: bool) -> Floats:
        """Clipping shrinks an anchor, so its best cell has one of its edges next to the box's."""
        first, last = self.tied_range(anchor_wh)
        cells = (first, last) if is_estimate else (first - 1, first, last, last + 1)
        shifts = (np.minimum(x.clip(0, np.inf), self.last_cell) - self.position for x in cells)
        tried = [clipped_overlap(self.boxes, x * self.grid.step, anchor_wh) for x in shifts]
        # The IoU rises with this part of the two areas, which takes fewer steps to find.
        best, box_area = np.zeros_like(tried[0][0][0]), self.boxes.wh[0] * self.boxes.wh[1]
        for (overlap_x, _), (width, _) in tried:
            for (_, overlap_y), (_, height) in tried:
                np.maximum(best, overlap_x * overlap_y / (width * height + box_area), out=best)
        return best / (1 - best)


def offset_iou(box_wh: Floats, anchor_wh: Floats, offset_px: Floats) -> Floats:
    """The IoU of a box and an anchor whose centres are `offset_px` apart."""
    shared, overlap_y = overlap(box_wh, anchor_wh, offset_px)
    shared *= overlap_y
    union = np.add(box_wh[0] * box_wh[1], anchor_wh[0] * anchor_wh[1], out=overlap_y)
    union -= shared
    return np.divide(shared, union, out=shared)


def overlap(box_px: Floats, anchor_px: Floats, offset_px: Floats) -> Floats:
    shared_px = box_px / 2 - offset_px + anchor_px / 2
    np.minimum(shared_px, box_px, out=shared_px)
    np.minimum(shared_px, anchor_px, out=shared_px)
    return shared_px.clip(0, np.inf, out=shared_px)


def clipped_overlap(
    boxes: PlacedBoxes, shift_px: Floats, anchor_px: Floats
) -> tuple[Floats, Floats]:
    """The overlap and the anchor's side, once it is cut to the input. It lies `shift_px` away."""
    low, high = shift_px - anchor_px / 2, shift_px + anchor_px / 2
    np.maximum(low, -boxes.centre_xy, out=low)
    np.minimum(high, boxes.padded_wh - boxes.centre_xy, out=high)
    side_px = high - low
    np.minimum(high, boxes.wh / 2, out=high)
    high -= np.maximum(low, boxes.wh / -2, out=low)
    return high.clip(0, np.inf, out=high), side_px.clip(0, np.inf, out=side_px)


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

    def pairs_above(self, shape: Ints, box: Ints, min_iou: Floats, view: Ints | None) -> Pairs:
        """For each (shape, box), the cells with an IoU of at least its `min_iou`. 0 gives all.

        Given each box's `view`, it may skip cells that hardly change which boxes get a positive.
        """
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
        lengths, starts = np.maximum(last - first + 1, 0).astype(np.intp), first.astype(np.intp)
        cells: Ints = np.arange(int(on.grid.cells.max(initial=0)))
        budget = _PAIRS_PER_BOX * self.boxes.wh.shape[1]
        # Boxes that would be too many even so are refused below, and come back in halves.
        if view is not None and budget < min(lengths[0] @ lengths[1], self._max_pairs):
            layer = view[box] * len(self.level) + shape
            lengths, starts, cells = _fewer_cells(on, anchor_wh, layer, first, last, budget)
        if (n_pairs := lengths[0] @ lengths[1]) > self._max_pairs:
            raise TooManyPairs(
                f"these boxes compete for anchors in {n_pairs:,} pairs, and the limit is "
                f"{self._max_pairs:,}; assign fewer boxes at a time"
            )

        # The columns of all windows, and then their rows, as one list.
        window, place = _expanded(lengths.ravel(), starts.ravel())
        cell = cells.take(place)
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


def _fewer_cells(
    on: BoxesOnGrid, anchor_wh: Floats, layer: Ints, first: Floats, last: Floats, budget: int
) -> tuple[Any, Any, Ints]:
    """The windows from `first` to `last`, as lengths and starts in a short list of cells.

    A box ties with every far larger anchor around it, which can be thousands. Who wins an anchor
    changes only near the end of some box's ties, so the boxes of a `layer` (one shape in one
    input) compete for just those cells. In a crowd, the ends also move in to a coarser grid.
    """
    span = int(on.grid.cells.max()) + 1
    offset = (2 * layer + [[0], [1]]) * span
    low, high = on.tied_range(anchor_wh)
    low, high = np.maximum(low, first), np.minimum(high, last)
    coarsest = 2 ** np.floor(np.log2(((high - low) / _MIN_TIED_CELLS).clip(1)))
    for every in 2 ** np.arange(int(coarsest.max()).bit_length()):
        step = np.minimum(every, coarsest)
        inner = np.ceil(low / step) * step, np.floor(high / step) * step
        trained = np.clip(inner, *on.cell_range(anchor_wh, at_last=True))
        ends = np.clip([*trained, inner[0] - (step == 1), inner[1] + (step == 1)], first, last)
        keys = np.unique((offset + ends)[:, first <= last]).astype(np.intp)
        starts = keys.searchsorted(offset + first)
        lengths = (keys.searchsorted(offset + last, "right") - starts).clip(0)
        if lengths[0] @ lengths[1] <= budget:
            break
    return lengths, starts, keys % span


def _expanded(lengths: Ints, starts: Ints) -> tuple[Ints, Ints]:
    """Ranges of whole numbers, one after another: the index of each one's range, and itself."""
    index = np.repeat(np.arange(len(lengths)), lengths)
    return index, np.arange(len(index)) + (starts - lengths.cumsum() + lengths)[index]
