"""What YOLO's assigners share: the shape chooses the anchors, and the centre chooses the cells.

`matches`, `cells` and `positive_cells` take NumPy arrays or torch tensors, so that `Head.encode`,
the loss and `check` all use them.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from anchorkit.detector.anchors import AnchorList, Level
from anchorkit.detector.assigners.assigner import Assigner, Assignment, Coverage, GroundTruth
from anchorkit.geometry.arrays import (
    Array,
    Bools,
    Floats,
    Ints,
    arange,
    astype,
    clip,
    namespace,
    number,
)
from anchorkit.geometry.boxes import shape_iou, shape_ratio

_BATCH_IMAGES = 16
_CHUNK_ROWS = 1 << 13

V4_IOU_THRESH = 0.213
"""The `iou_thresh` of the stock yolov4.cfg."""
V5_HYP = {
    "anchor_t": 4.0,
    "box": 0.05,
    "obj": 1.0,
    "cls": 0.5,
    "obj_pw": 1.0,
    "cls_pw": 1.0,
    "fl_gamma": 0.0,
    "label_smoothing": 0.0,
}
"""The settings for assignment and loss in YOLOv5's default hyp file."""


class ShapeAssigner(Assigner[AnchorList]):
    """A subclass defines `matches`, and overrides the other defaults where its trainer differs."""

    metrics = ("unmatched", "crowded", "coarse", "far")

    @abstractmethod
    def matches(self, box_wh_px: Array, anchor_wh_px: Array) -> Array:
        """Booleans (..., K) for boxes (..., 2) and anchors (K, 2)."""

    @property
    def reach(self) -> float:
        """A box matches each anchor whose sides differ from its own by less than this factor.

        Infinite for a rule that gives every box an anchor, however far it is.
        """
        return math.inf

    def cells(self, centre_xy: Array, grid_wh: Array) -> tuple[Array, Array]:
        """The candidate cells (C, ..., 2) for each centre, and whether each is used (C, ...).

        Centres are in fractions of the input, and `grid_wh` (..., 2) broadcasts. By default there
        is one candidate: the cell that holds the centre.
        """
        cell_xy = cell_at(*in_cells(centre_xy, grid_wh))[None]
        return cell_xy, cell_xy[..., 0] >= 0

    def positive_cells(self, centre_xy: Array, grid_wh: Array) -> tuple[Array, Array]:
        """As `cells`, with each cell as its index (C, ...) in the grid, row by row."""
        cell_xy, used = self.cells(centre_xy, grid_wh)
        return cell_xy[..., 1] * grid_wh[..., 0] + cell_xy[..., 0], used

    def assign(
        self, boxes: GroundTruth, anchors: AnchorList, input_wh: tuple[int, int]
    ) -> Assignment:
        matched = self.matches(boxes.wh_px, anchors.wh_px)
        positives = tuple(matched[:, mask] for mask in anchors.masks)
        has_slot = np.zeros(len(boxes), bool)
        for stride, level in zip(anchors.strides, positives, strict=True):
            grid_wh = np.maximum(np.array(input_wh) // stride, 1)
            has_slot[self._slot_holders(boxes, level, grid_wh)] = True
        return Assignment(positives, has_slot, self._level_weights(positives, boxes.view))

    def coverage(
        self, boxes: GroundTruth, anchors: AnchorList, input_wh: tuple[int, int]
    ) -> Coverage:
        return Coverage.of_matches(self.count_size_matches(boxes.wh_px, anchors))

    def count_size_matches(self, wh_px: Floats, anchors: AnchorList) -> Ints:
        """For each of the (n, 2) sizes, the number of anchors of all levels that it matches."""
        uses = np.bincount(np.concatenate(anchors.masks), minlength=len(anchors.wh_px))
        chunks = np.array_split(wh_px, 1 + len(wh_px) // _CHUNK_ROWS)
        # In floats, for which NumPy has a fast product.
        counts = [self.matches(wh, anchors.wh_px) @ uses.astype(np.float32) for wh in chunks]
        return np.hstack(counts).astype(np.int32)

    def detectable_px(self, levels: Sequence[Level], max_growth: float) -> Floats | None:
        anchor_wh, growth = np.vstack([x.anchors for x in levels]), min(self.reach, max_growth)
        limits = np.array([anchor_wh.min(axis=0) / self.reach, anchor_wh.max(axis=0) * growth])
        return limits if math.isfinite(growth) else None

    def _level_weights(self, positives: tuple[Bools, ...], view: Ints) -> Floats:
        if not self.averages_per_level:
            return np.array([np.count_nonzero(level) for level in positives], float)
        # One positive weighs as much as a thousand, in every batch in which the level has any.
        views = [view, *(view[level.any(axis=1)] for level in positives)]
        n_all, *n_views = (np.count_nonzero(np.bincount(each)) for each in views)
        return 1 - (1 - np.divide(n_views, n_all)) ** _BATCH_IMAGES

    def _slot_holders(self, boxes: GroundTruth, positives: Bools, grid_wh: Ints) -> Ints:
        """The boxes that come last on some slot of one level: the trainers let the last one win."""
        n_boxes, n_anchors = positives.shape
        rows = np.flatnonzero(positives @ np.ones(n_anchors, bool))
        cell, used = self.positive_cells(boxes.centre_xy[rows], grid_wh)
        place = (boxes.view[rows] * grid_wh.prod() + cell) * n_anchors
        # With the row in the low digits, a plain sort puts each slot's last box at its end.
        keys = [((place + a) * n_boxes + rows)[used & positives[rows, a]] for a in range(n_anchors)]
        slot, row = np.divmod(np.sort(np.concatenate(keys)), n_boxes)
        return row[np.diff(slot, append=-1) != 0]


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


@dataclass(frozen=True)
class BestShape(ShapeAssigner):
    """Darknet's rule: the anchor with the highest shape IoU, and any other above `iou_thresh`.

    The lowest index wins a tie. A shape IoU equal to `iou_thresh` does not match.
    """

    iou_thresh: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "iou_thresh", number("iou_thresh", self.iou_thresh))

    @property
    def description(self) -> str:
        others = f", and any other above {self.iou_thresh:g}" if self.iou_thresh < 1 else ""
        return f"the anchor with the highest shape IoU{others}"

    def matches(self, box_wh_px: Array, anchor_wh_px: Array) -> Array:
        iou = shape_iou(box_wh_px[..., None, :], anchor_wh_px)
        is_best = iou.argmax(-1)[..., None] == arange(iou.shape[-1], like=iou)
        return is_best | (iou > self.iou_thresh) if self.iou_thresh < 1 else is_best


@dataclass(frozen=True)
class Ratio(ShapeAssigner):
    """YOLOv5's rule: every anchor whose sides are both within `anchor_t` times the box's.

    A side exactly `anchor_t` times the other does not match. A box may match no anchor.
    """

    averages_per_level = True

    anchor_t: float = V5_HYP["anchor_t"]
    _min_ratio: float = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "anchor_t", number("anchor_t", self.anchor_t, low=1))
        # Rounded once, like the ratio it is compared with: 1 / 2.9 in floats is not 10 / 29.
        object.__setattr__(self, "_min_ratio", float(1 / Fraction(str(self.anchor_t))))

    @property
    def description(self) -> str:
        return f"every anchor whose sides are within {self.anchor_t:g} times its own"

    @property
    def reach(self) -> float:
        return self.anchor_t

    def matches(self, box_wh_px: Array, anchor_wh_px: Array) -> Array:
        return shape_ratio(box_wh_px[..., None, :], anchor_wh_px) > self._min_ratio

    def cells(self, centre_xy: Array, grid_wh: Array) -> tuple[Array, Array]:
        """Five candidates: the centre's own cell, then those half a cell left, up, right and down.

        Usually three are used. A centre on a grid line uses the lower neighbour, and its own cell
        a second time.
        """
        xp = namespace(centre_xy)
        position, grid_wh = in_cells(centre_xy, grid_wh)
        own, lower, upper = cell_at(xp.stack([position, position - 0.5, position + 0.5]), grid_wh)
        is_x = arange(2, like=own) == 0
        is_y = ~is_x
        moved = [xp.where(axis, side, own) for side in (lower, upper) for axis in (is_x, is_y)]

        from_edge = xp.stack([position, grid_wh - position])
        near = (from_edge % 1 < 0.5) & (from_edge > 1)
        used = [near[side, ..., axis] for side in (0, 1) for axis in (0, 1)]
        return xp.stack([own, *moved]), xp.stack([xp.ones_like(used[0]), *used])
