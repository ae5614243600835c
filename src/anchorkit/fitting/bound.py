"""An upper bound on the mean IoU of any k anchors.

Give each box a price v >= 0, and call mean(max(0, IoU(box, a) - v)) the surplus of an anchor a.
A box's IoU is at most its price plus its surplus under its best anchor. So, whatever the prices,

    mean IoU of k anchors <= mean(v) + k * (the highest surplus of any anchor).

This module looks for prices that make that small; they need not be the best. The proof is in
`branch_and_bound.py`, which bounds the surplus of every possible anchor, and in `spreading.py`,
which first replaces very many boxes by fewer.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from anchorkit.fitting.binning import cell_means, partitions
from anchorkit.fitting.branch_and_bound import highest_surplus
from anchorkit.fitting.fitter import fit
from anchorkit.fitting.objectives import BLOCK_PAIRS, IOU
from anchorkit.fitting.sizes import Sizes, checked_count, checked_sizes
from anchorkit.fitting.spreading import spread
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


def upper_bound(wh: ArrayLike, k: int = 9, *, weights: ArrayLike | None = None) -> float:
    """A proven upper bound on the mean IoU that any k anchors can reach on the boxes.

    Args:
        wh: As for `fit`, and so are `k` and `weights`.

    Returns:
        A number of at most 1. It has some slack, so anchors that reach it need not exist.

    Raises:
        AnchorkitError: If a size is not positive and finite, or k is out of range.

    Example:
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
