"""Replaces many boxes by the nodes of a grid, at a proven cost to the bound of `bound.py`.

A box's weight is spread over the corners of its cell, as in bilinear interpolation on log(w),
log(h). Take one axis, and a box at the fraction t of a strip of length d between two grid lines.
Its IoU with an anchor exceeds the interpolated IoU by at most the sum of

- `MAX_CURVATURE` * d^2 * t * (1 - t) / 2, where the IoU is smooth, and
- 2 * d * t * (1 - t), if the anchor's side lies in that strip: the slope of the IoU falls by
  IoU * (1 + IoU) <= 2 where the two sides are equal.

Each anchor lies in one strip, so the second term counts for at most k strips on each axis.
"""

from __future__ import annotations

from bisect import bisect_right

import numpy as np

from anchorkit.fitting.branch_and_bound import MAX_CURVATURE
from anchorkit.fitting.sizes import Sizes
from anchorkit.geometry.arrays import Floats


def spread(sizes: Sizes, k: int, allowance: float) -> tuple[Sizes, float]:
    """The nodes, and the most that any k anchors score higher on `sizes` than on them.

    That excess is about `allowance` at most. Gives `sizes` itself if such a grid has more nodes.
    `sizes.weights` sum to 1.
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
        excess += MAX_CURVATURE / 2 * float(lengths @ sags) + 2 * float(np.sort(sags)[-k:].sum())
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
