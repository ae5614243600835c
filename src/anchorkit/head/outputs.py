"""A head's outputs as any runtime gives them, behind one interface."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from anchorkit.errors import AnchorkitError, require_choice
from anchorkit.geometry.arrays import Array, Bools, astype, is_tensor, namespace, permute, to_numpy
from anchorkit.geometry.checks import numbers
from anchorkit.geometry.resize import Size, size_wh
from anchorkit.head.layouts import Layout, arrange

if TYPE_CHECKING:
    from anchorkit.head.head import Head

Activated: TypeAlias = bool | Literal["except_wh"]
Quantization: TypeAlias = Sequence[Any]
"""A `(scale, zero_point)` for each output, or one pair for all."""

OBJECTNESS = 4
_LAYOUTS = (None, *get_args(Layout))


class Level(NamedTuple):
    """One output, still in the runtime's memory and number type."""

    stored: Array  # (images, fields, anchors, cells)
    quantization: tuple[float, float] | None

    def real(self, stored: Array) -> Array:
        """Some of `stored` as the numbers that they stand for, in at least float32."""
        if stored.dtype.itemsize < 4 or self.quantization:
            stored = astype(stored, namespace(stored).float32)
        if not self.quantization:
            return stored
        scale, zero_point = self.quantization
        return (stored - zero_point) * scale

    def slots_above(self, image: int, floor: float) -> Bools:
        """(anchors, cells): true wherever objectness exceeds `floor`, and at most a step below.

        The floor is converted instead of the values, which are many.
        """
        objectness = np.ascontiguousarray(to_numpy(self.stored[image, OBJECTNESS]))
        if self.quantization:
            scale, zero_point = self.quantization
            floor = floor / scale + zero_point
        if objectness.dtype.kind != "f":
            return objectness >= math.floor(floor)
        if objectness.dtype.itemsize > 2:
            return objectness >= floor
        # NumPy compares float16 in software. Read as integers, the bits of positive numbers rise
        # with their value, and those of negative ones lie above them and rise with their size.
        bits = int(np.float16(floor).view(np.uint16))
        if floor > 0:
            return objectness.view(np.int16) >= bits
        return objectness.view(np.uint16) <= bits | 0x8000


class Outputs(NamedTuple):
    levels: list[Level]  # in the head's order; decoded rows count as one level of one anchor
    layout: Layout
    activated: Activated
    known_input_wh: tuple[int, int] | None

    @property
    def decoded(self) -> bool:
        return self.layout.startswith("decoded")

    @property
    def input_wh(self) -> tuple[int, int]:
        if self.known_input_wh is None:
            raise AnchorkitError(
                f"outputs in layout {self.layout!r} do not tell the network input's width from "
                "its height; pass input_size=(width, height)"
            )
        return self.known_input_wh


def read_outputs(
    head: Head,
    outputs: Array | Sequence[Array],
    layout: Layout | None,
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
    input_wh = None if input_size is None else pixel_size(input_size, "input_size")
    shapes = tuple([tuple(map(int, array.shape)) for array in arrays])
    found = arrange(head, shapes, layout, input_wh)
    pairs = _quantization_pairs(arrays, quantization)
    levels = [
        Level(permute(arrays[output].reshape(shape), axes), pairs[output])
        for output, shape, axes in found.views
    ]
    return Outputs(levels, found.layout, activated, found.input_wh)


def pixel_size(size: Any, name: str) -> tuple[int, int]:
    """`size_wh`, remembered: parsing sizes anew is a fair share of a small image's `detect`."""
    if type(size) is int or (type(size) is tuple and all(type(side) is int for side in size)):
        return _remembered_size(size, name)
    return size_wh(size, name)


_remembered_size = lru_cache(maxsize=64)(size_wh)


def _quantization_pairs(
    arrays: Sequence[Array], quantization: Quantization | None
) -> Sequence[tuple[float, float] | None]:
    if quantization is None:
        for array in arrays:
            if not (array.is_floating_point() if is_tensor(array) else array.dtype.kind == "f"):
                raise AnchorkitError(
                    f"an output holds {array.dtype}; pass quantization=[(scale, zero_point), ...] "
                    "with each output's own pair"
                )
        return [None] * len(arrays)
    table = numbers("quantization", quantization)
    if table.shape in ((2,), (len(arrays), 2)):
        pairs = [table.tolist()] * len(arrays) if table.ndim == 1 else table.tolist()
        if all(0 < scale < math.inf and zero.is_integer() for scale, zero in pairs):
            return [(scale, zero) for scale, zero in pairs]
    raise AnchorkitError(
        f"quantization is {quantization!r}; expected a (scale, zero_point) for each of the "
        f"{len(arrays)} outputs: a positive scale, then a whole number"
    )
