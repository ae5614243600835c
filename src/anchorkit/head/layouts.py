"""Finds the layout of a head's outputs from their shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import permutations
from typing import NamedTuple, TypeAlias

from anchorkit.detector.anchors import in_order_of
from anchorkit.errors import AnchorkitError, argument
from anchorkit.head import spec
from anchorkit.head.spec import HeadSpec, OutputLayout

Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = tuple[str, ...]
Sizes: TypeAlias = dict[str, int]

FINAL_FIELDS = 6  # two corners, the confidence and the class

# What each axis after the batch's runs over: anchors, a slot's fields, rows, columns.
_LEVEL_AXES: dict[OutputLayout, Axes] = {
    "nchw": ("af", "h", "w"),
    "nhwc": ("h", "w", "af"),
    "nahwc": ("a", "h", "w", "f"),
    "nhwac": ("h", "w", "a", "f"),
    "nasc": ("a", "hw", "f"),
}
# Ultralytics' own order is first, because a square of rows fits both.
_ROW_AXES = ("af", "hw"), ("hw", "af")

_WRONG_AXES, _RIGHT_AXES = 0, 1  # the lowest values of a mismatch's closeness


class View(NamedTuple):
    """How to see one of the outputs as (images, fields, anchors, cells) without copying it."""

    output: int
    shape: Shape
    axes: Shape


class Arrangement(NamedTuple):
    layout: OutputLayout
    views: tuple[tuple[View, ...], ...]  # each level's parts, in the head's order; rows are one
    input_wh: tuple[int, int] | None  # None where neither the shapes nor the caller say
    box_fields: int
    extra_fields: int = 0  # after the scores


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
) -> list[Arrangement]:
    """The arrangement that fits `shapes`, or the kinds of rows that only values can tell apart."""
    if input_wh:
        spec.check_input_size(head, input_wh)
    fits, mismatches = [], []
    for each in [layout] if layout else _usual_layouts(head, shapes):
        try:
            read = _as_levels if each in _LEVEL_AXES else _as_rows
            fits.append(read(head, shapes, each, input_wh))
        except _Mismatch as mismatch:
            mismatches.append(mismatch.args)
    if not fits:
        message, _ = max(mismatches, key=lambda mismatch: mismatch[1])
        raise AnchorkitError(message)
    if len(fits) > 1 and fits[0].layout in _LEVEL_AXES:
        options = " or ".join(argument("layout", fit.layout) for fit in fits)
        raise AnchorkitError(f"outputs of shapes {list(shapes)} are ambiguous; pass {options}")
    return fits


def _usual_layouts(head: HeadSpec, shapes: Sequence[Shape]) -> list[OutputLayout]:
    """Four axes include the batch axis: no runtime drops it from a five-axis layout."""
    if shapes and len(shapes[0]) == 5:
        return ["nahwc", "nhwac"]
    return ["nchw", "nhwc", "nasc", *head.traits.row_layouts]


def _as_levels(
    head: HeadSpec, shapes: Sequence[Shape], layout: OutputLayout, input_wh: tuple[int, int] | None
) -> Arrangement:
    axes, n_levels = _LEVEL_AXES[layout], len(head.strides)
    is_split = head.traits.splits_levels and len(shapes) > n_levels and "af" in axes
    n_images = _batch_size(shapes, len(shapes) if is_split else n_levels, len(axes), layout)
    sizes = [_sizes(shape, axes) for shape in shapes]
    levels = _split_levels(head, sizes) if is_split else [(output,) for output in range(n_levels)]
    # More cells, finer stride. Equal strides keep the given order.
    levels = in_order_of(
        sorted(levels, key=lambda own: -_product(sizes[own[0]], "hw")), head.strides
    )
    channels = [sum([_product(sizes[output], "af") for output in own]) for own in levels]
    firsts, counts = [sizes[own[0]] for own in levels], [len(each) for each in head.slot_sizes]
    found = [size.get("a", count) for size, count in zip(firsts, counts, strict=True)]
    if found != counts:
        message = f"the outputs have {found} anchors a level, but the head has {counts}"
        raise _Mismatch(message, _RIGHT_AXES)

    # The message comes from the layout that is wrong in the fewest ways.
    fields = {total / count for total, count in zip(channels, counts, strict=True)}
    problems = []
    try:
        spec.check_channels(head, channels)
    except AnchorkitError as error:
        problems.append(str(error))
    try:
        input_wh = _input_size(head, firsts, input_wh)
    except AnchorkitError as error:
        problems.append(str(error))
    if problems:
        some_classes_fit = all(each.is_integer() and each > 5 for each in fields)
        raise _Mismatch(problems[0], _RIGHT_AXES + some_classes_fit + 2 * (len(problems) == 1))
    if len(fields) > 1:
        raise _Mismatch(f"the levels have {channels} channels; expected one number", _RIGHT_AXES)
    views = [
        tuple([_view(output, sizes[output], n_images, count) for output in own])
        for own, count in zip(levels, counts, strict=True)
    ]
    box_fields = int(fields.pop()) - sum(head.coding.score_widths(head.classes))
    return Arrangement(layout, tuple(views), input_wh, box_fields)


def _split_levels(head: HeadSpec, sizes: Sequence[Sizes]) -> list[tuple[int, ...]]:
    """The outputs of each level. Others, such as RKNN's sum of scores or a mask's, are left out."""
    by_grid: dict[tuple[int, int], dict[int, int]] = {}
    for output, size in enumerate(sizes):
        by_grid.setdefault((size["h"], size["w"]), {})[output] = size["af"]
    widths = head.coding.box_widths
    levels = [parts for own in by_grid.values() if (parts := _parts(head, own, widths))]
    if len(levels) != len(head.strides):
        wanted = [widths[0], *head.coding.score_widths(head.classes)]
        raise _Mismatch(
            f"an image's outputs have shapes {[tuple(size.values()) for size in sizes]}; expected "
            f"{wanted} channels, apart or joined, for each of the strides {list(head.strides)}",
            _RIGHT_AXES,
        )
    return levels


def _parts(head: HeadSpec, channels: dict[int, int], box_widths: Sequence[int]) -> tuple[int, ...]:
    """The outputs that hold the box, objectness and classes. Of equal ones the box's is first."""
    for box in box_widths:
        apart = [box, *head.coding.score_widths(head.classes)]
        for widths in apart, [sum(apart)]:
            for outputs in permutations(channels, len(widths)):
                if [channels[output] for output in outputs] == widths:
                    return outputs
    return ()


def _as_rows(
    head: HeadSpec, shapes: Sequence[Shape], layout: OutputLayout, input_wh: tuple[int, int] | None
) -> Arrangement:
    """All levels in one output, or in one for the boxes and one for the scores."""
    is_free, is_final = head.traits.has_free_rows, layout.startswith("final")
    # A segmentation model also gives the prototypes of its masks.
    own = {i: shape for i, shape in enumerate(shapes) if len(shape) <= 3 or not is_free}
    n_outputs = 2 if len(own) == 2 and is_free and not is_final else 1
    n_images = _batch_size(list(own.values()), n_outputs, 2, layout)
    box = head.coding.box_widths[0] if layout == "rows" else 4
    n_scores = sum(head.coding.score_widths(head.classes))
    wanted = FINAL_FIELDS if is_final else box + n_scores
    fits = []
    for axes in _ROW_AXES if is_free and not is_final else _ROW_AXES[1:]:
        sizes = {output: _sizes(shape, axes) for output, shape in own.items()}
        parts = tuple(own)
        if n_outputs > 1:
            parts = _parts(head, {output: size["af"] for output, size in sizes.items()}, [box])
        rows = {sizes[output]["hw"] for output in parts}
        extra = sum([sizes[output]["af"] for output in parts]) - wanted
        if len(rows) == 1 and (not extra or (is_free and 0 < extra < min(rows) - wanted)):
            views = tuple([_view(output, sizes[output], n_images, 1) for output in parts])
            fits.append(Arrangement(layout, (views,), input_wh, box, extra))
    if fits:
        return min(fits, key=lambda fit: fit.extra_fields)
    n_rows, n_fields = sorted(own[min(own)][-2:])[::-1] if is_free else own[0][-2:]
    classes = head.classes + n_fields - box - n_scores
    fix = "is it anchor-free?" if head.coding.has_objectness else "is it another kind of model?"
    raise _Mismatch(
        f"rows of shape {', '.join(map(str, own.values()))} have {n_fields} values, but "
        f"{head.classes} classes need {wanted} in the layout {layout!r}; "
        + (
            f"classes={classes} would fit"
            if classes > 0 and n_fields < n_rows and not is_final
            else fix
        ),
        _RIGHT_AXES + 0.5 * (layout == "decoded"),
    )


def _sizes(shape: Shape, axes: Axes) -> Sizes:
    return dict(zip(axes, shape[-len(axes) :], strict=True))


def _view(output: int, size: Sizes, n_images: int, n_anchors: int) -> View:
    # Cells are always whole rows one after another, so a reshape can merge h and w.
    letters = "n" + "".join(size).replace("hw", "s")
    n_fields = _product(size, "af") // n_anchors
    length = {"n": n_images, "a": n_anchors, "f": n_fields, "s": _product(size, "hw")}
    shape = tuple(length[letter] for letter in letters)
    return View(output, shape, tuple(letters.index(letter) for letter in "nfas"))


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


def _input_size(
    head: HeadSpec, sizes: Sequence[Sizes], given_wh: tuple[int, int] | None
) -> tuple[int, int] | None:
    if "h" in sizes[0]:
        w, h = spec.input_size_of(head, [(size["h"], size["w"]) for size in sizes])
        if given_wh in (None, (w, h)):
            return w, h
        raise AnchorkitError(f"the given input size is {given_wh}, but the grids make {w}x{h}")

    cells = [size["hw"] for size in sizes]
    areas = {count * stride**2 for count, stride in zip(cells, head.strides, strict=True)}
    slots = [size["a"] * size["hw"] for size in sizes]
    if len(areas) > 1 or (given_wh and slots != spec.slot_counts(head, given_wh)):
        size = f"the input size {given_wh}" if given_wh else "any one input size"
        raise AnchorkitError(f"{cells} cells at strides {list(head.strides)} do not fit {size}")
    return given_wh


def _product(size: Sizes, letters: str) -> int:
    return math.prod([length for axis, length in size.items() if axis[0] in letters])
