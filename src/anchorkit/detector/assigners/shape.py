"""What YOLO's assigners share: the shape chooses the anchors, and the centre chooses the cells.

`matches`, `cells` and `positive_cells` take NumPy arrays or torch tensors, so that `Head.encode`,
the loss and `check` all use them.
"""

from __future__ import annotations

import math
from abc import abstractmethod

import numpy as np

from anchorkit.detector.anchors import AnchorList
from anchorkit.detector.assigners.assigner import Assigner, Assignment, GroundTruth
from anchorkit.geometry.arrays import Array, Bools, Floats, Ints, astype, clip, namespace

_BATCH_IMAGES = 16
_CHUNK_ROWS = 1 << 13


class ShapeAssigner(Assigner[AnchorList]):
    """A subclass defines `matches`, and overrides the other defaults where its trainer differs."""

    metrics = ("unmatched", "crowded", "coarse", "far")

    @abstractmethod
    def matches(self, box_wh_px: Array, anchor_wh_px: Array) -> Array:
        """Booleans (..., K) for boxes (..., 2) and anchors (K, 2)."""

    @property
    def reach(self) -> float:
        """A box can match an anchor only if their sides differ by less than this factor."""
        return math.inf

    def cells(self, centre_xy: Array, grid_wh: Array) -> tuple[Array, Array]:
        """The candidate cells (C, ..., 2) for each centre, and whether each is used (C, ...).

        Centres are in fractions of the input, and `grid_wh` (..., 2) broadcasts. By default there
        is one candidate: the cell that holds the centre.
        """
        cell_xy = cell_at(*in_cells(centre_xy, grid_wh))[None]
        return cell_xy, cell_xy[..., 0] >= 0

    @property
    def averages_per_level(self) -> bool:
        """Whether the loss is a mean per level, as opposed to a sum over all positives."""
        return False

    def positive_cells(self, centre_xy: Array, grid_wh: Array) -> tuple[Array, Array]:
        """As `cells`, with each cell as its index (C, ...) in the grid, row by row."""
        cell_xy, used = self.cells(centre_xy, grid_wh)
        return cell_xy[..., 1] * grid_wh[..., 0] + cell_xy[..., 0], used

    def assign(
        self, boxes: GroundTruth, anchors: AnchorList, input_wh: tuple[int, int]
    ) -> Assignment:
        matched = self.matches(boxes.wh_px, anchors.wh_px) & ~boxes.dropped[:, None]
        positives = tuple(matched[:, mask] for mask in anchors.masks)
        has_slot = np.zeros(len(boxes), bool)
        for stride, level in zip(anchors.strides, positives, strict=True):
            grid_wh = np.maximum(np.array(input_wh) // stride, 1)
            has_slot[self._slot_holders(boxes, level, grid_wh)] = True
        return Assignment(positives, has_slot, self._level_weights(positives, boxes.view))

    def unmatched(
        self, boxes: GroundTruth, anchors: AnchorList, input_wh: tuple[int, int]
    ) -> Bools:
        return self.unmatched_sizes(boxes.wh_px, anchors)

    def unmatched_sizes(self, wh_px: Floats, anchors: AnchorList) -> Bools:
        """Whether each of the (n, 2) sizes matches no anchor that a level predicts with."""
        is_used = np.isin(np.arange(len(anchors.wh_px)), anchors.used)
        chunks = np.array_split(wh_px, 1 + len(wh_px) // _CHUNK_ROWS)
        return ~np.hstack([self.matches(wh, anchors.wh_px) @ is_used for wh in chunks])

    def _level_weights(self, positives: tuple[Bools, ...], view: Ints) -> Floats:
        if not self.averages_per_level:
            return np.array([np.count_nonzero(level) for level in positives], float)
        # One positive weighs as much as a thousand, in every batch in which the level has any.
        n_views = np.array([len(np.unique(view[level.any(axis=1)])) for level in positives])
        return 1 - (1 - n_views / len(np.unique(view))) ** _BATCH_IMAGES

    def _slot_holders(self, boxes: GroundTruth, positives: Bools, grid_wh: Ints) -> Ints:
        """The boxes that come last on some slot of one level: the trainers let the last one win."""
        cell, used = self.positive_cells(boxes.centre_xy, grid_wh)
        place = boxes.view * grid_wh.prod() + cell
        row, candidate, anchor = np.nonzero(used.T[:, :, None] & positives[:, None])
        slot = place[candidate, row] * positives.shape[1] + anchor
        _, last = np.unique(slot[::-1], return_index=True)
        return row[::-1][last]


def in_cells(centre_xy: Array, grid_wh: Array) -> tuple[Array, Array]:
    """Centres in cells of the grid, and the grid's size, both as float32."""
    # The trainers round this product to float32, which puts 0.7 of 10 cells in column 7. The
    # minimum also keeps a compiler from fusing that rounding away into a later subtraction.
    xp = namespace(centre_xy)
    grid_wh = astype(grid_wh, xp.float32)
    return xp.minimum(astype(centre_xy, xp.float32) * grid_wh, grid_wh), grid_wh


def cell_at(position: Array, grid_wh: Array) -> Array:
    """The column and row that hold a position. The far edge belongs to the last cell."""
    xp = namespace(position)
    return astype(xp.minimum(clip(position, 0.0), grid_wh - 1), xp.int64)
