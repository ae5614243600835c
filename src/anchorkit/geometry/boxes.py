"""How much two boxes overlap: IoU and its variants.

Boxes are a pair of corners, low then high, each a (2, ...) array of x and y: a tuple, or one
(2, 2, ...) array. The other axes broadcast. The coordinate comes first so that every operation
runs along a long, contiguous axis.
"""

from __future__ import annotations

import math
from typing import Literal, TypeAlias

import numpy as np

from anchorkit.geometry.arrays import Array, Floats, clip, detach, namespace

IouKind: TypeAlias = Literal["iou", "giou", "diou", "ciou"]
Corners: TypeAlias = tuple[Array, Array] | Array

TINY = 1e-30
"""An `eps` that turns 0 / 0 into 0 and changes nothing else."""

_ASPECT_SCALE = 4 / math.pi**2


def corners(centre_xy: Array, wh: Array) -> tuple[Array, Array]:
    half_wh = wh * 0.5
    return centre_xy - half_wh, centre_xy + half_wh


class BoxPairs:
    """The measures of boxes `a` against boxes `b`. `eps` is added to every denominator."""

    def __init__(self, a: Corners, b: Corners, eps: float = TINY) -> None:
        (self._a_low, a_high), (self._b_low, b_high), self._eps = a, b, eps
        self._a_high, self._b_high = a_high, b_high
        xp = namespace(a_high)
        self._a_wh, self._b_wh = a_high - self._a_low, b_high - self._b_low
        # Negative where the boxes lie apart.
        self._shared_wh = xp.minimum(a_high, b_high) - xp.maximum(self._a_low, self._b_low)
        overlap = _area(clip(self._shared_wh, 0.0))
        self._union = _area(self._a_wh) + _area(self._b_wh) - overlap + eps
        self.iou = overlap / self._union

    def centre_distance(self) -> Array:
        """DIoU's penalty: the centres' squared distance over the squared enclosing diagonal."""
        return _squared_length(self._shift_xy()) / (_squared_length(self._hull_wh()) + self._eps)

    def measure(self, kind: IouKind) -> Array:
        if kind == "iou":
            return self.iou
        if kind == "giou":
            hull_area = _area(self._hull_wh()) + self._eps
            return self.iou - (hull_area - self._union) / hull_area
        diou = self.iou - self.centre_distance()
        return diou if kind == "diou" else diou - self._aspect_penalty()[0]

    def ciou_with_gradient(self) -> tuple[Array, Array, Array]:
        """CIoU, and its derivatives by the centre and the size of `a`, as autograd finds them."""
        xp = namespace(self.iou)
        distance, (penalty, by_angle) = self.centre_distance(), self._aspect_penalty()
        hull_wh = self._hull_wh()
        per_hull = 2 / (_squared_length(hull_wh) + self._eps)
        by_hull = hull_wh * (distance * per_hull)
        by_overlap = _swapped(clip(self._shared_wh, 0.0)) * ((1 + self.iou) / self._union)
        by_shared = by_overlap * (self._shared_wh >= 0) - by_hull
        # 1 where an edge of `a` bounds the overlap, -1 where that of `b` does, 0 where they meet.
        low, high = xp.sign(self._a_low - self._b_low), xp.sign(self._b_high - self._a_high)
        by_centre = by_shared * (high - low) * 0.5 - self._shift_xy() * per_hull
        by_size = by_shared * (high + low + 2) * 0.25 + by_hull
        by_size = by_size - _swapped(self._a_wh) * (self.iou / self._union)
        wh = self._a_wh + self._eps
        turn = xp.concatenate([wh[1:], -wh[:1]]) * (by_angle / _squared_length(wh))
        return self.iou - distance - penalty, by_centre, by_size - turn

    def _aspect_penalty(self) -> tuple[Array, Array]:
        """CIoU's penalty, and its derivative by the angle of `a`. Its weight is a constant."""
        angle_gap = self._angle(self._a_wh) - self._angle(self._b_wh)
        aspect_gap = angle_gap**2 * _ASPECT_SCALE
        gap = detach(aspect_gap)
        weight = gap / (1 - detach(self.iou) + gap + self._eps)
        return aspect_gap * weight, detach(angle_gap) * weight * (2 * _ASPECT_SCALE)

    def _shift_xy(self) -> Array:
        return self._a_low - self._b_low + (self._a_wh - self._b_wh) * 0.5

    def _hull_wh(self) -> Array:
        return self._a_wh + self._b_wh - self._shared_wh

    def _angle(self, wh: Array) -> Array:
        # A box whose corners round to one point has no angle, and no finite gradient.
        w, h = wh + self._eps
        return namespace(wh).arctan2(w, h)


def _area(wh: Array) -> Array:
    w, h = wh
    return w * h


def _swapped(wh: Array) -> Array:
    return namespace(wh).concatenate([wh[1:], wh[:1]])


def _squared_length(xy: Array) -> Array:
    x_squared, y_squared = xy**2
    return x_squared + y_squared


def shape_iou(a_wh: Array, b_wh: Array) -> Array:
    """IoU of boxes that share a centre. Sizes are positive (..., 2) arrays, which broadcast."""
    xp = namespace(a_wh)
    a_w, a_h, b_w, b_h = a_wh[..., 0], a_wh[..., 1], b_wh[..., 0], b_wh[..., 1]
    overlap = xp.minimum(a_w, b_w) * xp.minimum(a_h, b_h)
    union = a_w * a_h + b_w * b_h
    union -= overlap
    return overlap / union


def shape_ratio(a_wh: Array, b_wh: Array) -> Array:
    """The smaller side over the larger, on the axis where they differ most: YOLOv5's measure."""
    xp = namespace(a_wh)
    a_w, a_h, b_w, b_h = a_wh[..., 0], a_wh[..., 1], b_wh[..., 0], b_wh[..., 1]
    return xp.minimum(
        xp.minimum(a_w, b_w) / xp.maximum(a_w, b_w), xp.minimum(a_h, b_h) / xp.maximum(a_h, b_h)
    )


def by_area(wh: Floats) -> Floats:
    """The (k, 2) sizes by rising area, the narrower first among equals."""
    return wh[np.lexsort((wh[:, 0], wh[:, 0] * wh[:, 1]))]
