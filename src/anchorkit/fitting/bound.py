"""An upper bound on the mean IoU of any k anchors.

Give each box a price v >= 0, and call mean(max(0, IoU(box, a) - v)) the surplus of an anchor a.
A box's IoU is at most its price plus its surplus under its best anchor. So, whatever the prices,

    mean IoU of k anchors <= mean(v) + k * (the highest surplus of any anchor).

This module looks for prices that make that small. Poor ones make the bound higher, never wrong.
The proof is `highest_surplus`, which bounds the surplus of every possible anchor, and `spread`,
which first replaces very many boxes by fewer.
"""

from __future__ import annotations

from bisect import bisect_right

import numpy as np
from numpy.typing import ArrayLike

from anchorkit.fitting.fitter import fit
from anchorkit.fitting.scoring import BLOCK_PAIRS, IOU
from anchorkit.fitting.sizes import Sizes, cell_means, checked_count, checked_sizes, partitions
from anchorkit.geometry.arrays import Floats
from anchorkit.geometry.boxes import shape_iou

_PRICE_CELLS = 1500
_CANDIDATES = 2000
_STEPS = 200
# Both in units of the boxes' mean shortfall from an IoU of 1.
_SOFTNESS, _RATE = 0.02, 0.01
_MOMENTUM = 0.9
# What the search for the highest surplus may add to the bound. Its time is proportional to the
# number of boxes divided by the slack, so very many boxes get more. Spreading may add half as much.
_SLACK, _SLACK_PER_BOX, _MAX_SLACK = 3e-4, 4e-9, 2e-3
_MAX_CURVATURE = 1 / 27
# More than float32 can lose in a box's sides, its IoU and a pairwise sum of surpluses.
_ROUNDING = 5e-6
# Halving must stop while float32 still has numbers between the ends.
_SHORTEST = 1e-5


def upper_bound(wh: ArrayLike, k: int = 9, *, weights: ArrayLike | None = None) -> float:
    """A proven upper bound on the mean IoU that any k anchors can reach on the boxes.

    Args:
        wh: As for `fit`, and so are `k` and `weights`.

    Returns:
        A number of at most 1. It has some slack, so anchors that reach it need not exist.

    Raises:
        AnchorkitError: If a size is not positive and finite, or k is out of range.

    Examples:
        >>> wh = [[10, 10], [10, 20], [80, 40]]
        >>> ak.fit(wh, k=2).mean_iou <= ak.upper_bound(wh, k=2) < 1
        True
    """
    k, sizes = checked_count(k), checked_sizes(wh, weights).distinct()
    sizes = Sizes(sizes.wh, sizes.weights / sizes.weights.sum())
    sizes, excess = spread(sizes, k, _slack(sizes) / 2)
    if len(sizes) <= k:
        return 1.0
    (cell,) = partitions(sizes, [_PRICE_CELLS])
    summary = cell_means(sizes, cell)
    anchor_wh = fit(sizes.wh, k, weights=sizes.weights).anchors.astype(np.float32)
    prices, reached = _prices(summary, anchor_wh)
    box_prices = prices[cell]
    surplus = highest_surplus(sizes, box_prices, reached, _slack(sizes) / k)
    return min(float((box_prices * sizes.weights).sum() + k * surplus) + excess, 1.0)


def _slack(sizes: Sizes) -> float:
    return min(_SLACK + _SLACK_PER_BOX * len(sizes), _MAX_SLACK)


def _prices(sizes: Sizes, anchor_wh: Floats) -> tuple[Floats, Floats]:
    """Prices that keep the bound low over many candidate anchors, and the best candidate.

    Gradient descent with momentum, on a soft maximum of the surpluses that gets sharper.
    """
    k = len(anchor_wh)
    candidate_wh = np.vstack([anchor_wh, _candidates(sizes.wh)])
    iou = shape_iou(sizes.wh, candidate_wh[:, None])
    covered, _ = IOU.nearest(sizes.wh, anchor_wh)
    shortfall = max(1 - float((covered * sizes.shares).sum()), 1e-4)
    prices = np.maximum(covered - shortfall / 2, 0)
    best = (np.inf, prices, anchor_wh[0])
    velocity, blocks = np.zeros_like(prices), np.array_split(iou, 1 + iou.size // BLOCK_PAIRS)
    for heat in np.geomspace(1, 0.02, _STEPS).tolist():
        # Prices plus surplus, for each candidate.
        totals = np.hstack([np.maximum(block, prices) @ sizes.shares for block in blocks])
        bound = k * totals.max() - (k - 1) * (prices @ sizes.shares)
        if bound < best[0]:
            best = (bound, prices, candidate_wh[totals.argmax()])
        odds = np.exp((totals - totals.max()) * (k / (_SOFTNESS * heat * shortfall)))
        top = np.flatnonzero(odds > 1e-4)
        demand = k * (odds[top] @ (iou[top] > prices)) / odds[top].sum()
        velocity = _MOMENTUM * velocity + (_RATE * heat * shortfall) * (demand - 1)
        prices = np.clip(prices + velocity, 0, 1)
    return best[1:]


def _candidates(wh: Floats) -> Floats:
    """The sizes, and each one's width with its neighbours' heights: where IoU has its peaks."""
    neighbours = np.argsort(-shape_iou(wh[:, None], wh), axis=1)[:, : -(-_CANDIDATES // len(wh))]
    return np.stack(np.broadcast_arrays(wh[:, :1], wh[neighbours, 1]), axis=2).reshape(-1, 2)


def highest_surplus(sizes: Sizes, prices: Floats, guess_wh: Floats, slack: float) -> float:
    """At least the surplus of every anchor, and at most `slack` more than that of the best.

    `sizes.weights` sum to 1. A good `guess_wh` saves time.

    It is branch and bound on rectangles of log(w), log(h). Take each box on one axis at a time:

    - If the box's side lies within the rectangle, its IoU is highest with an anchor of that side.
    - Otherwise its IoU is smooth along that axis: 1 / (e^t + c) or c * e^-t with t, c >= 0. The
      second derivative of either is at least -1/27, so the IoU exceeds its chord by at most
      length^2 / 216.

    With those changes every box's surplus is convex along each axis, and so is their sum, whose
    maximum therefore lies at a corner. The slack shrinks with the square of the rectangle's side.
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
        bound += _MAX_CURVATURE / 8 * float(lengths @ lengths) * float(boxes[3].sum())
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


def spread(sizes: Sizes, k: int, allowance: float) -> tuple[Sizes, float]:
    """The nodes of a grid, and the most that any k anchors gain on `sizes` over them.

    That excess is about `allowance` at most. Gives `sizes` itself if such a grid has more nodes.
    `sizes.weights` sum to 1.

    A box's weight is spread over the corners of its cell, as in bilinear interpolation on log(w),
    log(h). Take one axis, and a box at the fraction t of a strip of length d between two lines.
    Its IoU with an anchor exceeds the interpolated IoU by at most the sum of

    - `_MAX_CURVATURE` * d^2 * t * (1 - t) / 2, where the IoU is smooth, and
    - 2 * d * t * (1 - t), if the anchor's side lies in that strip: the slope of the IoU falls by
      IoU * (1 + IoU) <= 2 where the two sides are equal.

    Each anchor lies in one strip, so the second term counts for at most k strips on each axis.
    """
    log_wh = np.log(sizes.wh.T)
    lines = [_lines(sides, sizes.weights, allowance / k) for sides in log_wh]
    n_columns, n_rows = map(len, lines)
    if n_columns * n_rows >= len(sizes):
        return sizes, 0.0

    excess, neighbours = 0.0, []
    for sides, at in zip(log_wh, lines, strict=True):
        strip = at.searchsorted(sides, "right") - 1
        lengths = np.diff(at)
        t = (sides - at[strip]) / lengths[strip]
        sags = lengths * np.bincount(strip, sizes.weights * t * (1 - t), len(lengths))
        excess += _MAX_CURVATURE / 2 * float(lengths @ sags) + 2 * float(np.sort(sags)[-k:].sum())
        neighbours.append([(strip, 1 - t), (strip + 1, t)])
    weights = np.zeros(n_columns * n_rows)
    for column, w_part in neighbours[0]:
        for row, h_part in neighbours[1]:
            node = column * n_rows + row
            weights += np.bincount(node, sizes.weights * w_part * h_part, len(weights))
    node_wh = np.exp(np.meshgrid(*lines, indexing="ij")).reshape(2, -1).T
    return Sizes(node_wh, weights)[weights > 0], excess


def _lines(sides: Floats, weights: Floats, limit: float) -> Floats:
    """Few lines, such that no strip's length times the weight inside it exceeds `limit`."""
    values, value_of = np.unique(sides, return_inverse=True)
    passed = np.cumsum(np.bincount(value_of, weights))
    chosen = [0]

    def load(end: int) -> float:
        return float((values[end] - values[chosen[-1]]) * (passed[end - 1] - passed[chosen[-1]]))

    while chosen[-1] < len(values) - 1:
        chosen.append(bisect_right(range(len(values)), limit, chosen[-1] + 1, key=load) - 1)
    # One more line, so that the longest side also has a strip that it starts.
    return np.append(values[chosen], values[-1] + 1)
