"""Exact scores of given anchors, on every box."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from anchorkit.fitting.objectives import BLOCK_PAIRS, IOU, RATIO, Objective
from anchorkit.fitting.sizes import Sizes, checked_sizes
from anchorkit.geometry.arrays import Floats, Ints


@dataclass(frozen=True)
class Coverage:
    """The mean score and, for each anchor, its share of the boxes and their mean score."""

    score: float
    shares: Floats
    anchor_scores: Floats


def coverage(sizes: Sizes, anchor_wh: Floats, objective: Objective) -> Coverage:
    k = len(anchor_wh)
    weight, total = np.zeros((2, k))
    for similarity, anchor, weights in _nearest(sizes, anchor_wh, objective):
        weight += np.bincount(anchor, weights, k)
        total += np.bincount(anchor, weights * objective.score(similarity), k)
    anchor_scores = np.divide(total, weight, out=np.zeros(k), where=weight > 0)
    return Coverage(float(total.sum() / weight.sum()), weight / weight.sum(), anchor_scores)


def mean_iou(wh: ArrayLike, anchors: ArrayLike, *, weights: ArrayLike | None = None) -> float:
    """The mean, over the boxes, of the highest IoU with any anchor that has the same centre.

    Args:
        wh: (n, 2) widths and heights in any one unit: an array, a tensor or nested lists. The
            masked rows of a masked array are left out.
        anchors: (k, 2) widths and heights in the same unit.
        weights: (n,) how many boxes each row represents. Rows with a masked weight are left out.

    Returns:
        A number from 0 to 1.

    Raises:
        AnchorkitError: If a size is not positive and finite.

    Example:
        >>> round(ak.mean_iou([[10, 10], [10, 20]], anchors=[[10, 10]]), 6)
        0.75
    """
    anchor_wh = checked_sizes(anchors, name="anchors").wh
    return coverage(checked_sizes(wh, weights), anchor_wh, IOU).score


def ratio_score(wh: ArrayLike, anchors: ArrayLike, *, weights: ArrayLike | None = None) -> float:
    """YOLOv5's anchor fitness: the mean of each box's best min(w/aw, aw/w, h/ah, ah/h).

    Args:
        wh: As for `mean_iou`, and so are `anchors` and `weights`.

    Returns:
        A number from 0 to 1. A box counts as 0 if its best ratio is 1/4 or less.

    Raises:
        AnchorkitError: If a size is not positive and finite.

    Example:
        >>> round(ak.ratio_score([[10, 10], [10, 20]], anchors=[[10, 10]]), 6)
        0.75
    """
    anchor_wh = checked_sizes(anchors, name="anchors").wh
    return coverage(checked_sizes(wh, weights), anchor_wh, RATIO).score


def best_iou(wh: Floats, anchor_wh: Floats) -> Floats:
    """Each of the (n, 2) boxes' highest IoU with any anchor."""
    sizes = Sizes(wh, np.ones(len(wh)))
    return np.hstack([np.empty(0), *(iou for iou, _, _ in _nearest(sizes, anchor_wh, IOU))])


def _nearest(
    sizes: Sizes, anchor_wh: Floats, objective: Objective
) -> Iterator[tuple[Floats, Ints, Floats]]:
    """The boxes' best similarity, best anchor and weight, in chunks that fit the cache."""
    anchor_wh = anchor_wh.astype(np.float64)
    for wh, weights in sizes.chunks(max(BLOCK_PAIRS // len(anchor_wh), 256), np.float64):
        yield *objective.nearest(wh, anchor_wh), weights
