"""What a generator's anchors are fitted to.

The score is the mean of the boxes' best IoU on the grid, less a charge for each size of box that
the old anchors covered and the new ones do not.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from anchorkit.detector import Generator
from anchorkit.detector.anchors import consecutive_masks
from anchorkit.detector.assigners.grid_iou import Border, BoxesOnGrid, PlacedBoxes
from anchorkit.fitting.scoring import best_anchor
from anchorkit.geometry.arrays import Floats, Ints
from anchorkit.trial.sampling import drawn_rows, size_px

# Each side is multiplied by a log-normal factor with this sigma, so that the anchors spread out.
BLUR = 0.25
# This share of the boxes gets other sizes, from the median to the whole image. They keep the
# coarser levels ready for objects that the labels lack.
_RESERVE = 0.03
# A box counts on the levels where it spans this many cells. Without a limit the finest grid would
# win every box. The last levels of SSD have so few cells that they count from a part of the input.
_MIN_CELLS, _MAX_CELLS, _LARGE_PART = 2, 12, 0.4
# Each octave of sizes, however rare, should keep its coverage, or at least have enough.
_COVERED_IOU, _ENOUGH = 0.55, 0.538
_BOXES_PER_WATCHED, _FEW_BOXES = 40, 2
_STEP = 0.001
# Factors on w and on h: no change, a wider anchor, and a taller one.
_NUDGES = np.exp(_STEP * np.eye(2, 3, 1, np.float32))[..., None, None]


class Targets(NamedTuple):
    """n boxes, smallest first. Some are fitted, and the others stand for G octaves of sizes.

    Attributes:
        weight: (n,) each box's part of the mean IoU.
        octaves: (n, G) its part of each octave's coverage: a mean of IoUs up to `_COVERED_IOU`.
        floor: (G,) the coverage below which an octave is charged.
        price: (G,) the charge for each unit of that.
    """

    boxes: PlacedBoxes
    weight: Floats
    octaves: Floats
    floor: Floats
    price: Floats

    def score(self, iou: Floats) -> Floats:
        return iou @ self.weight - self._shortfall(iou) @ self.price

    def slope(self, iou: Floats) -> Floats:
        """The derivative of `score` by each box's IoU."""
        charged = (self.price * (self._shortfall(iou) > 0)) @ self.octaves.T
        return self.weight + charged * (iou < _COVERED_IOU)

    def _shortfall(self, iou: Floats) -> Floats:
        return np.maximum(self.floor - np.minimum(iou, _COVERED_IOU) @ self.octaves, 0)


def draw_targets(placed: PlacedBoxes, weights: Floats, old_iou: Floats, n: int) -> Targets:
    """n blurred boxes, in proportion to `weights`, and some boxes of each size as they are."""
    sizes_px = size_px(placed.wh.T)
    by_size = sizes_px.argsort()
    drawn = by_size[drawn_rows(weights[by_size], n, np.random.default_rng(0))]
    _, first, count = np.unique(octave(sizes_px[by_size]), return_index=True, return_counts=True)
    each = n // _BOXES_PER_WATCHED
    watched = by_size[
        (first[:, None] + count[:, None] * (np.arange(each) + 0.5) / each).astype(int)
    ]
    floor = old_iou[watched].clip(max=_COVERED_IOU).mean(axis=1).clip(max=_ENOUGH)
    # The labels of a size that is very rare may be mistakes.
    price = count / (count + _FEW_BOXES)

    parts = zip(_blurred(placed.take(drawn)), placed.take(watched.ravel()), strict=True)
    boxes = PlacedBoxes(*map(np.hstack, parts))
    order = size_px(boxes.wh.T).argsort()
    octaves = ((order - n) // each)[:, None] == np.arange(len(count))
    arrays = (order < n) / n, octaves / each, floor, price
    return Targets(boxes.take(order).astype(np.float32), *(x.astype(np.float32) for x in arrays))


def octave(sizes_px: Floats) -> Ints:
    return np.log2(sizes_px.clip(1)).astype(int)


def _blurred(boxes: PlacedBoxes) -> PlacedBoxes:
    """`boxes` come smallest first. Some become the reserve, and all are blurred and moved."""
    centre_xy, wh, image_wh, padded_wh = boxes
    n = wh.shape[1]
    median_px = size_px(wh[:, n // 2])
    reserve = np.arange(0.5 / _RESERVE, n, 1 / _RESERVE).astype(int)
    growth = (image_wh[:, reserve].min(axis=0) / median_px).clip(1)
    sizes_px = median_px * growth ** ((np.arange(len(reserve)) + 0.5) / len(reserve))
    wh[:, reserve] *= sizes_px / size_px(wh[:, reserve].T)
    uniform = _even_points(n, 4)
    radius = BLUR * np.sqrt(-2 * np.log(uniform[0]))
    angle = 2 * np.pi * uniform[1]
    wh = np.minimum(wh * np.exp(radius * [np.cos(angle), np.sin(angle)]), image_wh)
    # A small dataset would otherwise be fitted to where its few boxes happen to lie in their cells.
    centre_xy = np.clip(centre_xy + (uniform[2:] - 0.5) * image_wh / 8, wh / 2, image_wh - wh / 2)
    return PlacedBoxes(centre_xy, wh, image_wh, padded_wh)


class GridObjective:
    """Scores (K, 2) anchor sizes on the grids of `generator`."""

    def __init__(self, targets: Targets, generator: Generator, border: Border) -> None:
        self._targets, boxes = targets, targets.boxes
        sizes_px, strides = size_px(boxes.wh.T), generator.strides
        large_px = _LARGE_PART * boxes.padded_wh.min(axis=0).mean()
        self._n_boxes, self._levels = len(sizes_px), []
        for i, mask in enumerate(consecutive_masks(generator.counts)):
            low = 0 if strides[i] == strides[0] else min(_MIN_CELLS * strides[i], large_px)
            high = np.inf if strides[i] == strides[-1] else _MAX_CELLS * strides[i]
            rows = slice(*np.searchsorted(sizes_px, [low, high]))
            on_grid = BoxesOnGrid.of_level(boxes.take(rows), generator, i, border)
            self._levels.append((on_grid, slice(mask[0], mask[-1] + 1), rows))

    def score(self, anchor_wh: Floats) -> float:
        best, wh = np.zeros(self._n_boxes, np.float32), anchor_wh.T.astype(np.float32)
        for on_grid, shapes, rows in self._levels:
            best[rows] = np.maximum(best[rows], on_grid.best_ious(wh[:, shapes, None]).max(axis=0))
        return float(self._targets.score(best))

    def slopes(self, anchor_wh: Floats) -> tuple[Floats, Floats]:
        """The scores of (S, K, 2) sets of anchors, and their derivatives by each log side.

        Any border rule can be in force, so the derivatives are differences and not formulas.
        """
        (n_sets, k, _), wh = anchor_wh.shape, anchor_wh.T.astype(np.float32)
        # For each set and box: its IoU with its best anchor, as it is and nudged, and that anchor.
        best = np.zeros((3, n_sets, self._n_boxes), np.float32)
        owner = np.zeros(best.shape[1:], np.intp)
        for on_grid, shapes, rows in self._levels:
            ious = on_grid.best_ious(wh[:, shapes].reshape(2, -1, 1), smooth=True)
            _, shape = best_anchor(ious.reshape(shapes.stop - shapes.start, n_sets, -1))
            own = (shapes.start + shape) * n_sets + np.arange(n_sets)[:, None]
            nudged_wh = wh.reshape(2, -1).take(own, axis=1)[:, None] * _NUDGES
            ious = on_grid.best_ious(np.hstack(nudged_wh.swapaxes(0, 1)), smooth=True)
            ious = ious.reshape(3, *own.shape)
            wins = ious[0] > best[0, :, rows]
            np.copyto(best[..., rows], ious, where=wins)
            np.copyto(owner[:, rows], own, where=wins)
        gains = (best[1:] - best[0]) * self._targets.slope(best[0]) / _STEP
        slopes = [np.bincount(owner.ravel(), each.ravel(), k * n_sets) for each in gains]
        return self._targets.score(best[0]), np.array(slopes, float).reshape(wh.shape).T


def _even_points(n: int, dimensions: int) -> Floats:
    """(dimensions, n) points that fill the unit cube more evenly than random ones."""
    root = 2.0
    for _ in range(20):
        root = (1 + root) ** (1 / (dimensions + 1))
    return (0.5 + np.outer(root ** -np.arange(1.0, dimensions + 1), np.arange(1, n + 1))) % 1
