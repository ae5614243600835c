"""The formulas between a slot's raw outputs and a box, in both directions.

Arrays have the field first: x and y, or w and h, are (2, ...).
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from anchorkit.geometry.arrays import Array, clip, namespace, sigmoid

Activated: TypeAlias = bool | Literal["except_wh"]

MAX_SIZE_LOGIT = 20.0
"""exp(20) is 5e8 times the anchor: larger than any real box, and float32 can still square it."""

_EDGE = 2.0**-24  # the gap between 1 and the float32 below it


class Slots(NamedTuple):
    """What decoding needs to know of each slot."""

    cell_xy: Array
    anchor_wh_px: Array
    stride: Array
    scale_x_y: Array

    @staticmethod
    def from_table(table: Array) -> Slots:
        """From columns (6, ...) of `Grid.slot_table`."""
        return Slots(table[:2], table[2:4], table[4], table[5])


@dataclass(frozen=True)
class AnchorCoding:
    """A centre in the slot's cell, and sides that are multiples of its anchor's."""

    squared: bool

    @property
    def max_growth(self) -> float:
        """No side can be more than this times the anchor's."""
        return 4.0 if self.squared else math.inf

    def boxes(self, fields: Array, slots: Slots, activated: Activated) -> tuple[Array, Array]:
        """Centres and sizes in input pixels, from the box's fields."""
        xy, wh = fields[:2], fields[2:]
        if activated and activated != "except_wh":
            wh = clip(wh, 0.0, 1.0)
            factor = _squared_factor(wh) if self.squared else _odds(wh)
        else:
            factor = size_factor(wh, self.squared)
        return decode_box(clip(xy, 0.0, 1.0) if activated else sigmoid(xy), factor, slots)


def size_factor(size_logits: Array, squared: bool) -> Array:
    """A box's sides as multiples of its anchor's."""
    bounded = clip(size_logits, -MAX_SIZE_LOGIT, MAX_SIZE_LOGIT)
    return _squared_factor(sigmoid(bounded)) if squared else namespace(bounded).exp(bounded)


def decode_box(centre_sigmoids: Array, factor: Array, slots: Slots) -> tuple[Array, Array]:
    """Centre and size in input pixels."""
    offset = (centre_sigmoids - 0.5) * slots.scale_x_y + 0.5
    return (slots.cell_xy + offset) * slots.stride, factor * slots.anchor_wh_px


def encode_box(centre_px: Array, wh_px: Array, slots: Slots, squared: bool) -> tuple[Array, Array]:
    """The labels of a box: for the centre's sigmoids, and for the size's logits.

    In the `squared` form the size's labels too are for sigmoids.
    """
    xp = namespace(wh_px)
    offset = centre_px / slots.stride - slots.cell_xy
    factor = wh_px / slots.anchor_wh_px
    size = xp.sqrt(factor) / 2 if squared else xp.log(factor)
    return (offset - 0.5) / slots.scale_x_y + 0.5, size


def small_box_weight(wh_fraction: Array) -> Array:
    """Darknet's 2 - w * h: a tiny box counts twice as much as one that fills the input."""
    return 2 - wh_fraction[0] * wh_fraction[1]


def logit(probability: Array) -> Array:
    """The sigmoid's inverse, kept finite at 0 and 1."""
    return namespace(probability).log(_odds(probability))


def _odds(probability: Array) -> Array:
    bounded = clip(probability, _EDGE, 1 - _EDGE)
    return bounded / (1 - bounded)


def _squared_factor(size_sigmoids: Array) -> Array:
    return (2 * size_sigmoids) ** 2
