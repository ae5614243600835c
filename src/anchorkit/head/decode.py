"""From a head's outputs to boxes and probabilities."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from anchorkit.geometry.arrays import (
    Array,
    Floats,
    clip,
    constant,
    is_tensor,
    namespace,
    permute,
    sigmoid,
    softmax,
)
from anchorkit.head.activation import check_activation
from anchorkit.head.coding import Slots, activated_size_factor, decode_box, size_factor
from anchorkit.head.grid import make_grid
from anchorkit.head.outputs import OBJECTNESS, Outputs
from anchorkit.head.spec import HeadSpec


def decode(head: HeadSpec, outputs: Outputs) -> Array:
    like = outputs.levels[0].stored
    xp = namespace(like)
    if not is_tensor(like):  # looking at a tensor's values would stall its device, or an export
        check_activation(head, outputs)
    levels = [permute(level.real(level.stored), (1, 0, 2, 3)) for level in outputs.levels]
    flat = [level.reshape(*level.shape[:2], level.shape[2] * level.shape[3]) for level in levels]
    fields = xp.concatenate(flat, 2)  # (5 + classes, images, slots)

    probabilities = activate(head, outputs, fields)
    table = None
    if not outputs.decoded:
        size = outputs.input_wh
        table = (
            make_grid(head, size, like).slot_table if is_tensor(like) else slot_table(head, size)
        )[:, None]
    box = boxes_px(head, outputs, fields, probabilities, table)
    return permute(xp.concatenate([*box, probabilities[OBJECTNESS:]]), (1, 2, 0))


def activate(head: HeadSpec, outputs: Outputs, fields: Array) -> Array:
    """`fields` (5 + classes, ...) after the sigmoid, or for the classes the softmax."""
    if outputs.activated or outputs.decoded:
        return clip(fields, 0.0, 1.0)
    if head.softmax:
        return namespace(fields).concatenate([sigmoid(fields[:5]), softmax(fields[5:])])
    return sigmoid(fields)


def boxes_px(
    head: HeadSpec, outputs: Outputs, fields: Array, probabilities: Array, table: Array | None
) -> tuple[Array, Array]:
    """Centres and sizes (2, ...) in input pixels. Decoded rows need no `table` of slots."""
    if table is None:
        if outputs.layout == "decoded":
            return fields[:2], fields[2:4]
        input_px = constant(outputs.input_wh, "float32", fields)
        input_px = input_px.reshape(2, *[1] * (fields.ndim - 1))
        return fields[:2] * input_px, fields[2:4] * input_px
    if outputs.activated and outputs.activated != "except_wh":
        factor = activated_size_factor(probabilities[2:4], head.squared_sizes)
    else:
        factor = size_factor(fields[2:4], head.squared_sizes)
    return decode_box(probabilities[:2], factor, Slots.from_table(table))


@lru_cache(maxsize=16)
def slot_table(head: HeadSpec, input_wh: tuple[int, int]) -> Floats:
    return make_grid(head, input_wh, like=np.empty(0)).slot_table
