"""The scores that anchors are fitted for, and which way each one rises."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from anchorkit.geometry.arrays import Floats, Ints
from anchorkit.geometry.boxes import shape_iou, shape_ratio

# Box-anchor pairs per NumPy call: enough to hide the call's overhead, few enough to stay in cache.
BLOCK_PAIRS = 1 << 16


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


# YOLOv5's stock anchor_t is 4: a box further than that from every anchor is not trained.
RATIO_CUTOFF = 0.25
_CUTOFF_BLUR = 0.02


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
