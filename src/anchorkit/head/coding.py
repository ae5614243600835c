"""The formulas between a slot's raw outputs and a box, in both directions.

Arrays have the field first: x and y, or w and h, are (2, ...).
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Literal, NamedTuple, TypeAlias

from anchorkit.geometry.arrays import Array, arange, astype, clip, namespace, sigmoid, softmax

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


class Coding(ABC):
    """What a slot's channels mean: first the box's, then objectness if any, then the classes.

    Attributes:
        box_widths: The channels that a box may have. The first is the network's own number.
        activates_box: Whether `activated` concerns the box's channels too.
        max_growth: No side can be more than this times the anchor's, or the cell's if none.
    """

    box_widths: tuple[int, ...] = (4,)
    has_objectness = True
    activates_box = False
    max_growth = math.inf
    squared = False

    @abstractmethod
    def boxes(self, fields: Array, slots: Slots, activated: Activated) -> tuple[Array, Array]:
        """Centres and sizes in input pixels, from the box's channels."""

    def score_widths(self, classes: int) -> tuple[int, ...]:
        return (1, classes) if self.has_objectness else (classes,)


class AnchorCoding(Coding):
    """A centre in the slot's cell, and sides that are multiples of its anchor's."""

    activates_box = True

    def __init__(self, squared: bool) -> None:
        self.squared, self.max_growth = squared, 4.0 if squared else math.inf

    def boxes(self, fields: Array, slots: Slots, activated: Activated) -> tuple[Array, Array]:
        xy, wh = fields[:2], fields[2:]
        if activated and activated != "except_wh":
            wh = clip(wh, 0.0, 1.0)
            factor = _squared_factor(wh) if self.squared else _odds(wh)
        else:
            factor = size_factor(wh, self.squared)
        return decode_box(clip(xy, 0.0, 1.0) if activated else sigmoid(xy), factor, slots)


class CellCoding(Coding):
    """YOLOX's: the centre's offset from the cell's corner, and the sides' logarithms, in cells."""

    def boxes(self, fields: Array, slots: Slots, activated: Activated) -> tuple[Array, Array]:
        centre = (slots.cell_xy + fields[:2]) * slots.stride
        return centre, size_factor(fields[2:], squared=False) * slots.stride


class DistanceCoding(Coding):
    """The distances from the cell's centre to the left, top, right and bottom edge, in cells.

    With the distribution focal loss (DFL), each is the mean of a softmax over `reg_max` bins. A
    graph may have taken those means already.
    """

    has_objectness = False

    def __init__(self, reg_max: int) -> None:
        if reg_max > 1:
            self.box_widths, self.max_growth = (4 * reg_max, 4), 2.0 * (reg_max - 1)

    def boxes(self, fields: Array, slots: Slots, activated: Activated) -> tuple[Array, Array]:
        if (n_bins := len(fields) // 4) > 1:
            n = math.prod(fields.shape[1:])
            # This copy puts each bin's values together, which makes the softmax much faster.
            logits = fields.reshape(4, n_bins, n).swapaxes(0, 1).reshape(n_bins, 4 * n)
            bins = astype(arange(n_bins, fields), fields.dtype)
            fields = (bins[:, None] * softmax(logits)).sum(0).reshape(4, *fields.shape[1:])
        before, after = fields[:2], fields[2:]
        centre = (slots.cell_xy + 0.5 + (after - before) * 0.5) * slots.stride
        return centre, (before + after) * slots.stride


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
