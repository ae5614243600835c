"""The scores that anchors are fitted for: their slopes and exact values, and rounding by them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from anchorkit.fitting.sizes import Sizes, checked_sizes
from anchorkit.geometry.arrays import Floats, Ints
from anchorkit.geometry.boxes import shape_iou, shape_ratio

# Box-anchor pairs per NumPy call: enough to hide the call's overhead, few enough to stay in cache.
BLOCK_PAIRS = 1 << 16
# YOLOv5's stock anchor_t is 4: a box further than that from every anchor is not trained.
RATIO_CUTOFF = 0.25
_CUTOFF_BLUR = 0.02
# Rounding may cost the last digit of a score that is shown to four places.
_FREE_LOSS, _MAX_DECIMALS = 1e-4, 12
_MAX_SNAP_PLACES = 4
_DOWN_OR_UP = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])[:, None]


@dataclass(frozen=True)
class Objective:
    """A box scores its `similarity` to the nearest anchor, or 0 if that is at most `cutoff`.

    Each similarity has a ridge along two directions of (log w, log h), the rows of `axes`; a climb
    along any other pair would stall on them. `slopes(box_wh, anchor_wh, similarity)` gives the
    score's derivative with respect to the anchor along each.
    """

    similarity: Callable[[Floats, Floats], Floats]
    cutoff: float
    axes: Floats
    slopes: Callable[[Floats, Floats, Floats], tuple[Floats, Floats]]

    def score(self, similarity: Floats) -> Floats:
        return similarity * (similarity > self.cutoff) if self.cutoff else similarity

    def nearest(self, box_wh: Floats, anchor_wh: Floats) -> tuple[Floats, Ints]:
        """Each box's best similarity, and to which anchor. The lowest index wins a tie.

        Takes (n, 2) boxes and (k, 2) or (sets, k, 2) anchors; both results are (n,) or (sets, n).
        """
        return best_anchor(self.similarity(box_wh, anchor_wh.swapaxes(0, -2)[..., None, :]))


def best_anchor(similarity: Floats) -> tuple[Floats, Ints]:
    """Max and argmax over the first axis of a positive (k, ...) array, which is overwritten."""
    k = len(similarity)
    # argmax over a short axis is many times slower than max. Positive floats order as their bits
    # do, so the index can be stored in the last few bits.
    bits = similarity.view(f"i{similarity.itemsize}")
    index_mask = (1 << (k - 1).bit_length()) - 1
    bits |= index_mask
    bits -= np.arange(k, dtype=bits.dtype).reshape(k, *[1] * (bits.ndim - 1))
    best = bits.max(axis=0)
    return (best & ~index_mask).view(similarity.dtype), ~best & index_mask


def _iou_slopes(box_wh: Floats, anchor_wh: Floats, iou: Floats) -> tuple[Floats, Floats]:
    # A longer side always adds to the union, and adds to the overlap while the box's is longer.
    w, h, anchor_w, anchor_h = box_wh[..., 0], box_wh[..., 1], anchor_wh[..., 0], anchor_wh[..., 1]
    anchor_area = anchor_w * anchor_h
    union_term = anchor_area / (anchor_area + w * h)
    scale = iou * (1 + iou)
    return scale * ((anchor_w < w) - union_term), scale * ((anchor_h < h) - union_term)


def _ratio_slopes(box_wh: Floats, anchor_wh: Floats, ratio: Floats) -> tuple[Floats, Floats]:
    # The ratio is exp(-max(|dx|, |dy|)) = exp(-(|dx + dy| + |dx - dy|) / 2) in log sizes. The jump
    # at the cutoff has no slope, so it is spread over a narrow band around it.
    w_ratio, h_ratio = box_wh[..., 0] / anchor_wh[..., 0], box_wh[..., 1] / anchor_wh[..., 1]
    in_band = np.abs(ratio - RATIO_CUTOFF) < _CUTOFF_BLUR
    scale = ratio * ((ratio > RATIO_CUTOFF) + in_band * np.float32(RATIO_CUTOFF / _CUTOFF_BLUR / 2))
    return np.copysign(scale, w_ratio - 1 / h_ratio), np.copysign(scale, w_ratio - h_ratio)


_DIAGONALS = np.array([[0.7, 0.7], [0.7, -0.7]], np.float32)
IOU = Objective(shape_iou, 0.0, np.eye(2, dtype=np.float32), _iou_slopes)
RATIO = Objective(shape_ratio, RATIO_CUTOFF, _DIAGONALS, _ratio_slopes)
OBJECTIVES = {"iou": IOU, "ratio": RATIO}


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

    Examples:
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

    Examples:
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


def shortened(sizes: Sizes, anchor_wh: Floats, objective: Objective) -> Floats:
    """The anchors to the fewest decimals that keep their score and keep them apart."""
    needed = coverage(sizes, anchor_wh, objective).score - _FREE_LOSS
    for steps in 10.0 ** np.arange(_MAX_DECIMALS):
        options_wh = np.maximum(np.floor(anchor_wh * steps) + _DOWN_OR_UP, 1) / steps
        rounded_wh = _best_options(sizes, anchor_wh, options_wh, objective)
        are_apart = len(set(map(tuple, rounded_wh.tolist()))) == len(anchor_wh)
        if are_apart and coverage(sizes, rounded_wh, objective).score >= needed:
            return rounded_wh
    return anchor_wh


def snapped(sizes: Sizes, anchor_wh: Floats, objective: Objective) -> Floats:
    """The anchors, each moved to a nearby width and height of a box if that scores as well.

    The peaks of IoU lie there. A climb only comes near them, and with few boxes they are far apart.
    """
    each_way = int(np.clip(np.sqrt(BLOCK_PAIRS / len(sizes)) / 2, 1, _MAX_SNAP_PLACES))
    places = np.arange(-each_way, each_way)[:, None]
    widths, heights = (
        sides.take(sides.searchsorted(own) + places, mode="clip")
        for sides, own in zip(map(np.unique, sizes.wh.T), anchor_wh.T, strict=True)
    )
    options_wh = np.stack(np.broadcast_arrays(widths[:, None], heights), axis=3)
    options_wh = np.vstack([*options_wh, anchor_wh[None]])
    return _best_options(sizes, anchor_wh, options_wh, objective)


def _best_options(
    sizes: Sizes, anchor_wh: Floats, options_wh: Floats, objective: Objective
) -> Floats:
    """For each anchor, the first of its (options, k, 2) that suits its own boxes best."""
    k = len(anchor_wh)
    _, anchor = objective.nearest(sizes.wh, anchor_wh)
    scores = objective.score(objective.similarity(sizes.wh, options_wh.take(anchor, axis=1)))
    best = np.argmax([np.bincount(anchor, option * sizes.weights, k) for option in scores], axis=0)
    return options_wh[best, np.arange(k)]
