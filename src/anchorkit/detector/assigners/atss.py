"""Adaptive training sample selection (ATSS), as MMDetection has it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anchorkit.detector.assigners.anchor_grid import AnchorGrid, Pairs
from anchorkit.detector.assigners.grid_iou import offset_iou
from anchorkit.detector.assigners.iou import IouAssigner, Matched, best_boxes, distinct_anchors
from anchorkit.geometry.arrays import Floats, Ints

_INSIDE_PX = 0.01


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
