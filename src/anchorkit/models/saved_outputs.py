"""Outputs that were saved on a board, and the head that they show if it needs no anchors."""

from __future__ import annotations

import math
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np

from anchorkit.detector.assigners.region import REG_MAX
from anchorkit.errors import AnchorkitError, ModelError
from anchorkit.geometry.arrays import Array, Floats
from anchorkit.head import Head
from anchorkit.head.layouts import FINAL_FIELDS, Shape, arrange
from anchorkit.head.outputs import Part, are_probabilities, is_final
from anchorkit.head.spec import OutputLayout, slot_counts
from anchorkit.models.model import (
    MAX_CLASSES,
    Model,
    errors_about,
    head_outputs,
    model_of,
    split_head,
)

NO_LEVELS = (1, 1)
"""The strides of a head for rows that do not show theirs. Rows could pass for a single level."""

MAX_BYTES = 1 << 30
MAX_TENSORS = 64

_UNREADABLE = (
    *(ValueError, EOFError, MemoryError, OverflowError, RuntimeError, SyntaxError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)
_STOCK_STRIDES = (8, 16, 32), (4, 8, 16, 32), (8, 16, 32, 64)
_MAX_FINAL_ROWS = 2000


def read_saved(path: Path) -> Model:
    arrays = _load(path)
    arrays = [arrays[index] for index in head_outputs([array.ndim for array in arrays])]
    head = guess_head(arrays, None, None)
    if head is None or head.strides == NO_LEVELS:
        raise ModelError("these outputs do not show their head; pass the checkpoint or the export")
    fit = arrange(head, tuple(array.shape for array in arrays), None, None)[-1]
    input_wh = fit.input_wh or square_with(head, max(arrays[0].shape))
    assumed = f"The outputs are from {head.traits.words}, at strides {list(head.strides)}."
    if fit.box_fields < head.coding.box_widths[0]:
        assumed += f" They do not show reg_max, which is usually {REG_MAX}."
    return model_of(head, path, "outputs", input_size=input_wh, assumptions=(assumed,))


def is_dump(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


def read_dumps(paths: Sequence[Path]) -> list[Array]:
    """Every array, in the order of the files and of each one's members. Nothing is unpickled."""
    arrays: list[Array] = []
    for path in paths:
        with errors_about(path):
            arrays += _load(path)
    return arrays


def _load(path: Path) -> list[Array]:
    _check_size(path.stat().st_size, 1)
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return [_checked(content)]
            members = content.zip.infolist()
            _check_size(sum(member.file_size for member in members), len(members))
            return list(map(_checked, content.values()))
    except _UNREADABLE:
        raise ModelError(
            "cut short, or not arrays of numbers; save the outputs with "
            "`numpy.savez(path, *outputs)`. A pickled list is never loaded"
        ) from None


def _check_size(n_bytes: int, n_tensors: int) -> None:
    if n_bytes > MAX_BYTES or not 0 < n_tensors <= MAX_TENSORS:
        raise ModelError(f"expected 1 to {MAX_TENSORS} tensors, of {MAX_BYTES >> 30} GiB at most")


def _checked(array: object) -> Array:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiu":
        raise ModelError("it holds something other than arrays of numbers")
    if array.ndim < 2 or not array.size:
        raise ModelError(
            f"it holds an array of shape {array.shape}; reshape each output to the shape that the "
            "runtime reports before you save it"
        )
    if not np.isfinite(array).all():
        raise ModelError("it holds NaN or infinity, so the conversion or the input is wrong")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def guess_head(
    arrays: Sequence[Array], pair: tuple[float, float] | None, input_wh: tuple[int, int] | None
) -> Head | None:
    """`pair` is the scale and the zero point of the first array."""
    if len(arrays) == 1 and arrays[0].ndim <= 3:
        return _of_rows(arrays[0].reshape(-1, *arrays[0].shape[-2:]), pair, input_wh)
    shapes = tuple(array.shape for array in arrays)
    heads = [_of_boxes_and_scores(shapes, input_wh)]
    if not heads[0] and all(len(shape) in (3, 4) for shape in shapes):
        heads = [_of_levels(arrays, channel_axis, pair, input_wh) for channel_axis in (-3, -1)]
    # Along the wrong axis, equal channels look like the columns of a single level.
    fitting = [head for head in heads if head and fits(head, shapes)]
    return max(fitting, key=lambda head: len(head.strides), default=None)


def rows_head(classes: int = 1) -> Head:
    """For rows that are decoded already, which need YOLOv5's conventions but no anchors."""
    return Head("v5", anchors=[[1, 1]] * 2, strides=NO_LEVELS, classes=classes)


def fits(head: Head, shapes: tuple[Shape, ...], layout: OutputLayout | None = None) -> bool:
    try:
        arrange(head, shapes, layout, None)
    except AnchorkitError:
        return False
    return True


def square_with(head: Head, n_rows: int) -> tuple[int, int] | None:
    """The square input for which the head has this many slots."""
    stride = max(head.strides)
    cells, left_over = divmod(n_rows, sum(slot_counts(head, (stride, stride))))
    side = math.isqrt(cells)
    return (side * stride,) * 2 if side and side**2 == cells and not left_over else None


def _of_rows(
    batch: Array, pair: tuple[float, float] | None, input_wh: tuple[int, int] | None
) -> Head | None:
    # Only Ultralytics puts the fields first.
    is_transposed = batch.shape[1] < batch.shape[2] != FINAL_FIELDS
    rows = Part((batch if is_transposed else batch.swapaxes(1, 2))[:, :, None], pair)
    fields = rows.field(slice(None))[:, 0]
    n_fields, n_rows = fields.shape
    strides = _strides_for(n_rows, input_wh)
    if n_fields > 5 and not is_transposed:
        if n_rows <= _MAX_FINAL_ROWS and is_final(rows):
            classes = min(round(rows.real(rows.stored[:, 5]).max()) + 1, MAX_CLASSES)
            return Head("v8", strides=NO_LEVELS, classes=classes)
        if not strides:  # several slots for each cell
            return rows_head(n_fields - 5)
        if _are_yolox(fields):
            return Head("yolox", strides=strides, classes=n_fields - 5)
    # Masks and keypoints can follow the scores.
    strides = strides or _STOCK_STRIDES[0]
    classes = len(list(takewhile(are_probabilities, fields[4:])))
    return Head("v8", strides=strides, classes=classes) if classes else _of_joined(fields, strides)


def _of_boxes_and_scores(shapes: Sequence[Shape], input_wh: tuple[int, int] | None) -> Head | None:
    """Rows in two outputs, which lets each have an integer scale of its own."""
    if len(shapes) != 2 or max(map(len, shapes)) > 3 or shapes[0][:-2] != shapes[1][:-2]:
        return None
    (first, n_rows), (second, other_rows) = (sorted(shape[-2:]) for shape in shapes)
    if n_rows != other_rows or 4 not in (first, second):
        return None
    strides = _strides_for(n_rows, input_wh) or _STOCK_STRIDES[0]
    return Head("v8", strides=strides, classes=first + second - 4)


def _strides_for(n_cells: int, input_wh: tuple[int, int] | None) -> tuple[int, ...] | None:
    for strides in _STOCK_STRIDES:
        head = Head("v8", strides=strides, classes=1)
        size = input_wh or square_with(head, n_cells)
        if size and sum(slot_counts(head, size)) == n_cells:
            return strides
    return None


def _are_yolox(fields: Floats) -> bool:
    """Its rows are often not decoded, and in background only its objectness is near 0."""
    tenths = np.array_split(fields[1], 10)
    # The finest level comes first and has most of the rows, so decoded centres move down in it.
    is_decoded = tenths[5].sum() > 2 * abs(tenths[0].sum()) and (fields[:4] < 0).mean() < 0.01
    return are_probabilities(fields[4:]) and (not is_decoded or fields[5:].sum(0).mean() > 0.1)


def _of_levels(
    arrays: Sequence[Array],
    channel_axis: int,
    pair: tuple[float, float] | None,
    input_wh: tuple[int, int] | None,
) -> Head | None:
    """Without `input_wh`, the coarsest stride is taken to be 32."""
    levels = [np.moveaxis(array, channel_axis, 0) for array in arrays]
    h, w = levels[0].shape[-2:]
    # RKNN's keypoints come in an output that is no grid.
    levels = [level for level in levels if level.shape[-2] * w == level.shape[-1] * h]
    width = input_wh[0] if input_wh else 32 * min(level.shape[-1] for level in levels)
    channels: dict[int, list[int]] = {}
    for level in levels:
        channels.setdefault(max(width // level.shape[-1], 1), []).append(len(level))
    first = Part(levels[0], pair).real(levels[0])
    if len(channels) == len(levels):
        return _of_joined(first, sorted(channels))
    # RKNN's sum of scores comes last, after bins or distances. YOLOX's objectness has its shape.
    is_unscaled = pair is None and arrays[0].dtype.kind != "f"
    has_distances = is_unscaled or len(first) == 4 * REG_MAX or first.min() > -0.5
    # Four channels that are this low on average are scores, although they come first.
    classes = 4 if len(first) == 4 and not is_unscaled and first.mean() < 0.25 else None
    return split_head(channels, classes, is_v8=has_distances and len(levels[-1]) == 1)


def _of_joined(fields: Array, strides: Sequence[int]) -> Head | None:
    """The head whose scores follow the bins of a DFL, or four distances, in these fields.

    In background the scores lie below the bins. YOLOv5's lowest field is its fifth, objectness.
    Distances exceed a cell on average, which no offset, score or logit of other heads does.
    """
    means = fields.reshape(len(fields), -1).mean(axis=1, dtype=float)
    if len(means) > 4 and means[:4].min() > 1 > means[4:].max():
        return Head("v8", strides=strides, classes=len(means) - 4, reg_max=1)
    bins, scores = np.split(means, [4 * REG_MAX])
    if len(scores) and min(bins[4], np.median(bins)) > scores.max():
        return Head("v8", strides=strides, classes=len(scores))
    return None
