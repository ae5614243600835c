"""The highest surplus of any anchor (see `bound.py`), by branch and bound on rectangles of sizes.

Over a rectangle of log(w), log(h), take each box on one axis at a time:

- If the box's side lies within the rectangle, its IoU is highest with an anchor of that side.
- Otherwise its IoU is smooth along that axis: 1 / (e^t + c) or c * e^-t with t, c >= 0. The second
  derivative of either is at least -1/27, so the IoU exceeds its chord by at most length^2 / 216.

With those changes every box's surplus is convex along each axis, and so is their sum, whose
maximum therefore lies at a corner. The slack shrinks with the square of the rectangle's side.
"""

from __future__ import annotations

import numpy as np

from anchorkit.fitting.sizes import Sizes
from anchorkit.geometry.arrays import Floats
from anchorkit.geometry.boxes import shape_iou

MAX_CURVATURE = 1 / 27
# More than float32 can lose in a box's sides, its IoU and a pairwise sum of surpluses.
_ROUNDING = 5e-6
# Halving must stop while float32 still has numbers between the ends.
_SHORTEST = 1e-5


def highest_surplus(sizes: Sizes, prices: Floats, guess_wh: Floats, slack: float) -> float:
    """At least the surplus of every anchor, and at most `slack` more than that of the best.

    `sizes.weights` sum to 1. A good `guess_wh` saves time.
    """
    # One array, so that a rectangle hands its boxes on in one copy: w, h, price, weight.
    everything = np.vstack([sizes.wh.T, prices, sizes.weights], dtype=np.float32)
    reached = _surplus(everything, guess_wh)
    # An anchor outside the boxes' range gains on every box by moving into it.
    waiting = [(everything[:2].min(axis=1), everything[:2].max(axis=1), everything)]
    ceiling = reached
    while waiting:
        low_wh, high_wh, boxes = waiting.pop()
        lengths = np.log(high_wh / low_wh)
        box_wh = boxes[:2].T
        nearest_wh = np.minimum(np.maximum(box_wh, low_wh), high_wh)
        gains = shape_iou(box_wh, nearest_wh) > boxes[2]
        boxes = boxes.compress(gains, axis=1)
        bound = _best_corner(boxes, low_wh, high_wh)
        bound += MAX_CURVATURE / 8 * float(lengths @ lengths) * float(boxes[3].sum())
        middle_wh = np.sqrt(low_wh * high_wh)
        if bound > reached + slack:
            reached = max(reached, _surplus(boxes, middle_wh))
        if bound <= reached + slack or lengths.max() < _SHORTEST:
            ceiling = max(ceiling, bound)
            continue
        cut = np.arange(2) == lengths.argmax()
        waiting.append((low_wh, np.where(cut, middle_wh, high_wh), boxes))
        waiting.append((np.where(cut, middle_wh, low_wh), high_wh, boxes))
    return ceiling + _ROUNDING


def _surplus(boxes: Floats, anchor_wh: Floats) -> float:
    """The highest surplus of anchors that broadcast against (n, 2) boxes."""
    gain = np.maximum(shape_iou(boxes[:2].T, anchor_wh) - boxes[2], 0)
    return float((gain * boxes[3]).sum(axis=-1).max())


def _best_corner(boxes: Floats, low_wh: Floats, high_wh: Floats) -> float:
    sides, ends = boxes[:2], np.array([low_wh, high_wh])[..., None]
    corners = np.empty((2, 2, *sides.shape), np.float32)
    corners[:, :, 0], corners[:, :, 1] = ends[:, None, 0], ends[:, 1]
    np.copyto(corners, sides, where=(sides >= ends[0]) & (sides <= ends[1]))
    return _surplus(boxes, corners.swapaxes(2, 3))
