"""One interface to a head's outputs, whichever runtime produced them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from anchorkit.errors import AnchorkitError, argument, require_choice
from anchorkit.geometry.arrays import (
    Array,
    Bools,
    astype,
    is_tensor,
    namespace,
    numbers,
    permute,
    to_numpy,
)
from anchorkit.geometry.placement import Size, size_wh
from anchorkit.head.layouts import OutputLayout, arrange
from anchorkit.head.spec import HeadSpec

Activated: TypeAlias = bool | Literal["except_wh"]
Quantization: TypeAlias = Sequence[Any]
"""A `(scale, zero_point)` for each output, or one pair for all."""

OBJECTNESS = 4
_FLOAT16_MINUS_INF = 0xFC00
_LAYOUTS = (None, *get_args(OutputLayout))


class LevelOutput(NamedTuple):
    """One output, in the runtime's own memory and data type."""

    stored: Array  # (images, fields, anchors, cells)
    quantization: tuple[float, float] | None

    def real(self, stored: Array) -> Array:
        """Some of `stored` as real (dequantised) values, in at least float32."""
        if stored.dtype.itemsize < 4 or self.quantization:
            stored = astype(stored, namespace(stored).float32)
        if not self.quantization:
            return stored
        scale, zero_point = self.quantization
        return (stored - zero_point) * scale

    def slots_above(self, image: int, floor: float) -> Bools:
        """(anchors, cells): true where objectness is NaN, above `floor`, or at most a step below.

        It converts the threshold to the stored type, which is faster than converting every value.
        """
        objectness = np.ascontiguousarray(to_numpy(self.stored[image, OBJECTNESS]))
        if self.quantization:
            scale, zero_point = self.quantization
            floor = floor / scale + zero_point
        if objectness.dtype.kind != "f":
            return objectness >= math.floor(floor)
        if objectness.dtype.itemsize > 2:
            return ~(objectness < floor)
        # NumPy compares float16 in software. Read as integers, the bits of positive numbers rise
        # with their value, and those of negative ones lie above them and rise with their size.
        bits, stored = int(np.float16(floor).view(np.uint16)), objectness.view(np.uint16)
        above = stored.view(np.int16) >= bits if floor > 0 else stored <= bits | 0x8000
        return above | (stored > _FLOAT16_MINUS_INF)  # NaN may have either sign


class Outputs(NamedTuple):
    levels: list[LevelOutput]  # in the head's order; decoded rows count as one level of one anchor
    layout: OutputLayout
    activated: Activated
    known_input_wh: tuple[int, int] | None

    @property
    def decoded(self) -> bool:
        return self.layout.startswith("decoded")

    @property
    def input_wh(self) -> tuple[int, int]:
        if self.known_input_wh is None:
            raise AnchorkitError(
                f"outputs in layout {self.layout!r} do not show the width and height of the "
                "network's input; pass input_size=(width, height)"
            )
        return self.known_input_wh


def read_outputs(
    head: HeadSpec,
    outputs: Array | Sequence[Array],
    layout: OutputLayout | None,
    activated: Activated,
    quantization: Quantization | None,
    input_size: Size | None,
) -> Outputs:
    """Checks the shapes and the options. Reads no values and copies none."""
    require_choice("layout", layout, _LAYOUTS)
    require_choice("activated", activated, (False, True, "except_wh"))
    arrays: Sequence[Array] = outputs if isinstance(outputs, (list, tuple)) else [outputs]
    if not all(isinstance(array, np.ndarray) or is_tensor(array) for array in arrays):
        kinds = ", ".join(type(array).__name__ for array in arrays)
        raise AnchorkitError(f"outputs holds {kinds}; expected NumPy arrays or torch tensors")
    input_wh = None if input_size is None else size_wh(input_size, "input_size")
    shapes = tuple([tuple(map(int, array.shape)) for array in arrays])
    found = arrange(head, shapes, layout, input_wh)
    pairs = _quantization_pairs(arrays, quantization)
    levels = [
        LevelOutput(permute(arrays[output].reshape(shape), axes), pairs[output])
        for output, shape, axes in found.views
    ]
    return Outputs(levels, found.layout, activated, found.input_wh)


def _quantization_pairs(
    arrays: Sequence[Array], quantization: Quantization | None
) -> Sequence[tuple[float, float] | None]:
    if quantization is None:
        for array in arrays:
            if not (array.is_floating_point() if is_tensor(array) else array.dtype.kind == "f"):
                raise AnchorkitError(
                    f"an output holds {array.dtype}; pass {argument('quantization')} with the "
                    "scale and zero point of each output, in their order"
                )
        return [None] * len(arrays)
    table = numbers("quantization", quantization)
    if table.shape in ((2,), (len(arrays), 2)):
        pairs = [table.tolist()] * len(arrays) if table.ndim == 1 else table.tolist()
        if all(0 < scale < math.inf and zero.is_integer() for scale, zero in pairs):
            return [(scale, zero) for scale, zero in pairs]
    raise AnchorkitError(
        f"{argument('quantization')} is {quantization!r}; expected a scale and a zero point for "
        f"each of the {len(arrays)} outputs: a positive scale, then a whole number"
    )
