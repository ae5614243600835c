"""One interface to a head's outputs, whichever runtime produced them, and checks of their values.

The checks find what cannot be right: a missing or doubled sigmoid, NaN and infinity.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, get_args

import numpy as np

from anchorkit.errors import AnchorkitError, argument, require_choice
from anchorkit.geometry.arrays import (
    Array,
    Bools,
    Floats,
    astype,
    is_tensor,
    namespace,
    numbers,
    permute,
    to_numpy,
)
from anchorkit.geometry.placement import Size, size_wh
from anchorkit.head.coding import Activated
from anchorkit.head.layouts import OutputLayout, arrange
from anchorkit.head.spec import HeadSpec

Quantization: TypeAlias = Sequence[Any]
"""A `(scale, zero_point)` for each output, or one pair for all."""

OBJECTNESS = 4
_FLOAT16_MINUS_INF = 0xFC00
_LAYOUTS = (None, *get_args(OutputLayout))
_SAMPLE_CELLS = 32
_SLACK = 0.05  # probabilities that were once quantised can miss 0 and 1
_TWICE_LOW, _TWICE_HIGH = 0.495, 0.736  # the sigmoids of 0 and 1, give or take an 8-bit step
MAX_FRACTION = 2.0  # a decoded centre may lie a little outside the input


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
    def n_images(self) -> int:
        return len(self.levels[0].stored)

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


def check_activation(head: HeadSpec, outputs: Outputs) -> None:
    """Raises if the first image's values contradict `activated` or the layout.

    A few slots are nearly always enough. All slots are checked only if these look wrong.
    """
    first = outputs.levels[0]
    if not len(first.stored):
        return
    step = max(first.stored.shape[-1] // _SAMPLE_CELLS, 1)
    sample = to_numpy(first.stored[0, :, 0, ::step])
    if outputs.activated or outputs.decoded:
        fields = first.real(sample)
        # Quantised background is one flat value, which alone would prove nothing.
        suspect = _looks_activated_twice(fields[OBJECTNESS:]) or _probability_problem(
            head, outputs, fields
        )
        if suspect:
            fields = _all_slots(outputs)
            check_finite(fields, image=0)
            if problem := _probability_problem(head, outputs, fields):
                raise AnchorkitError(problem)
    elif min(first.real(sample[OBJECTNESS]).tolist()) >= -_SLACK:
        _check_logits(_all_slots(outputs))


def check_finite(fields: Floats, image: int) -> None:
    """Raises on NaN or infinity in `fields` (5 + classes, slots). A score may be -inf: a mask."""
    if math.isfinite(np.vdot(fields.T, fields.T)):  # the fastest test of all values
        return
    if not (fields.max() < np.inf and fields[:OBJECTNESS].min() > -np.inf):
        raise AnchorkitError(
            f"the outputs for image {image} hold NaN or infinity, so boxes cannot be decoded. "
            "Usual causes: an overflow in float16, NaN in the input, or training that diverged"
        )


def _all_slots(outputs: Outputs) -> Floats:
    levels = [level.real(to_numpy(level.stored[0])) for level in outputs.levels]
    return np.concatenate([fields.reshape(len(fields), -1) for fields in levels], axis=1)


def _check_logits(fields: Floats) -> None:
    """Raises on a trained model's probabilities: centres near 0.5, and mostly background.

    Synthetic logits, such as zeros or uniform noise, do not show both signs.
    """
    in_range = _within_unit(fields[:2]) and _within_unit(fields[OBJECTNESS:])
    if in_range and fields[:2].mean() > 0.25 and fields[OBJECTNESS].mean() < 0.4:
        fix = _pass_activated(True if _within_unit(fields[2:4]) else "except_wh")
        raise AnchorkitError(
            "every score in the outputs lies between 0 and 1, so the model has applied the "
            f"sigmoid already; {fix}"
        )


def _probability_problem(head: HeadSpec, outputs: Outputs, fields: Floats) -> str | None:
    """What is wrong with `fields` (5 + classes, slots) as activated or decoded values."""
    objectness = fields[OBJECTNESS].tolist()
    low, high = min(objectness), max(objectness)
    if low < -_SLACK or high > 1 + _SLACK:
        fix = "pass each level's raw output instead" if outputs.decoded else _pass_activated(False)
        return f"objectness runs from {low:.3g} to {high:.3g}, so no sigmoid was applied; {fix}"
    if _TWICE_LOW <= low < high and _looks_activated_twice(fields[OBJECTNESS:]):
        return (
            "every score in the outputs lies between 0.5 and 0.73, so a sigmoid was applied "
            "twice; remove one from the model or from the code that runs it"
        )
    return _box_problem(head, outputs, fields)


def _box_problem(head: HeadSpec, outputs: Outputs, fields: Floats) -> str | None:
    if outputs.decoded:
        largest_x = max(fields[0].tolist())
        if outputs.layout == "decoded" and 0 < largest_x <= MAX_FRACTION:
            return f"the boxes are input fractions; pass {argument('layout', 'decoded_fractions')}"
        if outputs.layout == "decoded_fractions" and largest_x > MAX_FRACTION:
            return f"the boxes are in pixels; pass {argument('layout', 'decoded')}"
        return None
    sizes_activated = _within_unit(fields[2:4])
    if outputs.activated != "except_wh" and not sizes_activated:
        return f"w and h lie outside 0 to 1, so they had no sigmoid; {_pass_activated('except_wh')}"
    if outputs.activated == "except_wh" and sizes_activated and fields[2:4].std() > _SLACK:
        return f"w and h lie between 0 and 1, so they had the sigmoid too; {_pass_activated(True)}"
    if head.softmax and abs(fields[5:].sum(axis=0).mean() - 1) > 0.25:
        return "the class scores do not add up to 1, so the head's softmax was not applied"
    return None


def _pass_activated(value: Activated) -> str:
    # The command's option takes a value, which `argument` would leave out for True.
    return f"pass {argument('activated')}={value!r}"


def _looks_activated_twice(scores: Floats) -> bool:
    return bool(scores.min() >= _TWICE_LOW and scores.max() <= _TWICE_HIGH)


def _within_unit(values: Floats) -> bool:
    return bool(abs(values - 0.5).max() <= 0.5 + _SLACK)
