"""Finds the layout of a head's outputs from their shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

from anchorkit.detector.anchors import in_order_of
from anchorkit.errors import AnchorkitError, argument
from anchorkit.head.spec import (
    HeadSpec,
    check_channels,
    check_input_size,
    input_size_of,
    slot_counts,
)

OutputLayout: TypeAlias = Literal[
    "nchw", "nhwc", "nahwc", "nhwac", "nasc", "decoded", "decoded_fractions"
]
Shape: TypeAlias = tuple[int, ...]

# What each axis after the batch's runs over: anchors, the 5 + classes fields, rows, columns.
_AXES: dict[OutputLayout, tuple[str, ...]] = {
    "nchw": ("af", "h", "w"),
    "nhwc": ("h", "w", "af"),
    "nahwc": ("a", "h", "w", "f"),
    "nhwac": ("h", "w", "a", "f"),
    "nasc": ("a", "hw", "f"),
}

_WRONG_AXES, _RIGHT_AXES = 0, 1  # the lowest values of a mismatch's closeness


class View(NamedTuple):
    """How to see one of the outputs as (images, fields, anchors, cells) without copying it."""

    output: int
    shape: Shape
    axes: Shape


class Arrangement(NamedTuple):
    layout: OutputLayout
    views: tuple[View, ...]  # one a level, in the head's order; one in all for decoded rows
    input_wh: tuple[int, int] | None  # None where neither the shapes nor the caller say


class _Mismatch(Exception):
    """The shapes do not fit a layout. Holds a message, and a score of how close they are.

    Valid outputs raise it too, under torch.compile, which cannot trace `argument`.
    """


@lru_cache(maxsize=64)
def arrange(
    head: HeadSpec,
    shapes: tuple[Shape, ...],
    layout: OutputLayout | None,
    input_wh: tuple[int, int] | None,
) -> Arrangement:
    """The one arrangement that fits `shapes`. Raises if there is none, or more than one."""
    if input_wh:
        check_input_size(head, input_wh)
    fits, mismatches = [], []
    for each in [layout] if layout else _usual_layouts(shapes):
        try:
            read = _as_levels if each in _AXES else _as_decoded
            fits.append(read(head, shapes, each, input_wh))
        except _Mismatch as mismatch:
            mismatches.append(mismatch.args)
    if not fits:
        message, _ = max(mismatches, key=lambda mismatch: mismatch[1])
        raise AnchorkitError(message)
    if len(fits) > 1:
        options = " or ".join(argument("layout", fit.layout) for fit in fits)
        raise AnchorkitError(f"outputs of shapes {list(shapes)} are ambiguous; pass {options}")
    return fits[0]


def _usual_layouts(shapes: Sequence[Shape]) -> list[OutputLayout]:
    """Four axes include the batch axis: no runtime drops it from a five-axis layout."""
    if shapes and len(shapes[0]) == 5:
        return ["nahwc", "nhwac"]
    return ["nchw", "nhwc", "nasc", "decoded"]


def _as_levels(
    head: HeadSpec, shapes: Sequence[Shape], layout: OutputLayout, input_wh: tuple[int, int] | None
) -> Arrangement:
    axes = _AXES[layout]
    n_images = _batch_size(shapes, len(head.strides), len(axes), layout)
    sizes = [dict(zip(axes, shape[-len(axes) :], strict=True)) for shape in shapes]
    order = _level_order(head, [_product(size, "hw") for size in sizes])
    sizes = [sizes[output] for output in order]
    input_wh = _checked_input_size(head, sizes, input_wh)

    # Cells are always whole rows one after another, so a reshape can merge h and w.
    letters = "n" + "".join(axes).replace("hw", "s")
    views = []
    for output, size, mask in zip(order, sizes, head.masks, strict=True):
        length = {"n": n_images, "a": len(mask), "f": 5 + head.classes, "s": _product(size, "hw")}
        shape = tuple(length[letter] for letter in letters)
        views.append(View(output, shape, tuple(letters.index(letter) for letter in "nfas")))
    return Arrangement(layout, tuple(views), input_wh)


def _as_decoded(
    head: HeadSpec, shapes: Sequence[Shape], layout: OutputLayout, input_wh: tuple[int, int] | None
) -> Arrangement:
    n_images = _batch_size(shapes, 1, 2, layout)
    n_rows, n_fields = shapes[0][-2:]
    if n_fields != 5 + head.classes:
        fix = f"classes={n_fields - 5} would fit" if 5 < n_fields < n_rows else "is it anchor-free?"
        raise _Mismatch(
            f"decoded rows of shape {shapes[0]} have {n_fields} values, but {head.classes} classes "
            f"need 5 + {head.classes}; {fix}",
            _RIGHT_AXES,
        )
    return Arrangement(layout, (View(0, (n_images, 1, n_rows, n_fields), (0, 3, 1, 2)),), input_wh)


def _batch_size(shapes: Sequence[Shape], n_outputs: int, n_axes: int, layout: OutputLayout) -> int:
    """The length of the batch axis, which is optional for a single image."""
    batches = {shape[:-n_axes] for shape in shapes}
    ranks_fit = all(len(shape) - n_axes in (0, 1) and all(shape[-n_axes:]) for shape in shapes)
    if len(shapes) != n_outputs or len(batches) != 1 or not ranks_fit:
        raise _Mismatch(
            f"outputs have shapes {list(shapes)}; expected {n_outputs} of {n_axes + 1} axes and "
            f"one batch size for the layout {layout!r}",
            _WRONG_AXES,
        )
    return math.prod(batches.pop())


def _level_order(head: HeadSpec, n_cells: Sequence[int]) -> list[int]:
    """The output of each level: more cells, finer stride. Equal strides keep the given order."""
    finest_first = sorted(range(len(n_cells)), key=lambda output: -n_cells[output])
    return in_order_of(finest_first, head.strides)


def _checked_input_size(
    head: HeadSpec, sizes: Sequence[dict[str, int]], input_wh: tuple[int, int] | None
) -> tuple[int, int] | None:
    """Checks the channels and the grids against the head, and returns the input size."""
    counts = [len(mask) for mask in head.masks]
    channels = [_product(size, "af") for size in sizes]
    fields = [total / count for total, count in zip(channels, counts, strict=True)]
    some_classes_fit = all(each.is_integer() and each > 5 for each in fields)
    problems = []
    try:
        check_channels(head, channels)
    except AnchorkitError as error:
        problems.append(str(error))
    try:
        input_wh = _input_size(head, sizes, input_wh)
    except AnchorkitError as error:
        problems.append(str(error))
    found = [size.get("a", count) for size, count in zip(sizes, counts, strict=True)]
    if found != counts:
        raise _Mismatch(
            f"the outputs have {found} anchors a level, but the head has {counts}", _RIGHT_AXES
        )
    if problems:
        raise _Mismatch(problems[0], _RIGHT_AXES + some_classes_fit + 2 * (len(problems) == 1))
    return input_wh


def _input_size(
    head: HeadSpec, sizes: Sequence[dict[str, int]], given_wh: tuple[int, int] | None
) -> tuple[int, int] | None:
    if "h" in sizes[0]:
        w, h = input_size_of(head, [(size["h"], size["w"]) for size in sizes])
        if given_wh in (None, (w, h)):
            return w, h
        raise AnchorkitError(f"the given input size is {given_wh}, but the grids make {w}x{h}")

    cells = [size["hw"] for size in sizes]
    areas = {count * stride**2 for count, stride in zip(cells, head.strides, strict=True)}
    slots = [size["a"] * size["hw"] for size in sizes]
    if len(areas) > 1 or (given_wh and slots != slot_counts(head, given_wh)):
        size = f"the input size {given_wh}" if given_wh else "any one input size"
        raise AnchorkitError(f"{cells} cells at strides {list(head.strides)} do not fit {size}")
    return given_wh


def _product(size: dict[str, int], letters: str) -> int:
    return math.prod([length for axis, length in size.items() if axis[0] in letters])
