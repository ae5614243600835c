"""Assigns ground-truth boxes to slots, and computes the labels of those slots."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anchorkit.detector.assigners import ShapeAssigner
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.arrays import Array, Floats, Ints, numbers
from anchorkit.head.coding import Slots, encode_box, logit, small_box_weight
from anchorkit.head.spec import Grid, HeadSpec, make_grid

PADDING = -1
"""The image index that marks a row of targets as padding."""

# Augmentation leaves boxes a little outside the input. Above sqrt(2), 2 - w * h turns negative.
_CENTRE_SLACK = 0.01
_MAX_SIZE = 1.4


@dataclass(frozen=True, eq=False)
class Matches:
    """The M positives that `Head.encode` found, ordered by level and anchor.

    If several targets match one slot, the trainers use the last one.

    Attributes:
        target: (M,) the row of `targets`.
        image: (M,) that row's image.
        level: (M,) an index into the head's strides.
        anchor: (M,) a position in that level's mask.
        row: (M,) the cell's row.
        column: (M,) the cell's column.
        slot: (M,) the same place as a row of `Head.decode`.
        labels: (M, 4) what the loss compares with x, y, w and h.
        raw: (M, 4) the tx, ty, tw, th that decode to the target.
        weight: (M,) Darknet's box weight, 2 - w * h.
    """

    target: Ints
    image: Ints
    level: Ints
    anchor: Ints
    row: Ints
    column: Ints
    slot: Ints
    labels: Floats
    raw: Floats
    weight: Floats


def encode(
    head: HeadSpec, targets: Array, input_wh: tuple[int, int], rule: ShapeAssigner
) -> Matches:
    targets = numbers("targets", targets).astype(np.float32)
    targets = targets if targets.size else targets.reshape(0, 6)
    check_targets(targets, head.classes)
    real = np.flatnonzero(is_real(targets))
    grid = make_grid(head, input_wh, like=targets)
    slot, matched = match_table(rule, targets[real], grid)
    plane, _, target = np.nonzero(matched)
    slot, target = slot[matched], real[target]

    slots = Slots.from_table(grid.slot_table[:, slot])
    boxes = targets[target, 2:].T.astype(np.float64)
    input_px = grid.input_wh[:, None]
    centre, size = encode_box(boxes[:2] * input_px, boxes[2:] * input_px, slots, head.squared_sizes)
    column, row = slots.cell_xy.astype(np.int64)
    return Matches(
        target=target,
        image=targets[target, 0].astype(np.int64),
        level=grid.slot_level[slot],
        anchor=np.concatenate([np.arange(len(mask)) for mask in head.masks])[plane],
        row=row,
        column=column,
        slot=slot,
        labels=np.concatenate([centre, size]).T,
        raw=np.concatenate([logit(centre), logit(size) if head.squared_sizes else size]).T,
        weight=small_box_weight(boxes[2:]),
    )


def match_table(rule: ShapeAssigner, targets: Array, grid: Grid) -> tuple[Array, Array]:
    """Each slot that a target could match, and whether it does. Both are (planes, cells, targets).

    The shape does not depend on the targets' values, and the matches of one slot come in the
    trainers' order when the table is flattened.
    """
    passes = rule.matches(targets[:, 4:] * grid.input_wh, grid.anchors).T[grid.plane_anchor, None]
    cell, used = rule.positive_cells(targets[:, 2:4], grid.plane_wh[:, None])
    return grid.plane_start[:, None, None] + cell.swapaxes(0, 1), passes & used.swapaxes(0, 1)


def is_real(targets: Array) -> Array:
    """Which rows are neither padding nor without area."""
    return (targets[:, 0] != PADDING) & (targets[:, 4] > 0) & (targets[:, 5] > 0)


def valid_fields(targets: Array, classes: int, n_images: float) -> tuple[Array, Array, Array]:
    """Whether each row's image, class and box are in range."""
    ids, centre, size = targets[:, :2], targets[:, 2:4], targets[:, 4:]
    is_index = (ids % 1 == 0) & (ids >= 0)
    inside = (abs(centre - 0.5) <= 0.5 + _CENTRE_SLACK) & (size >= 0) & (size <= _MAX_SIZE)
    return (
        is_index[:, 0] & (ids[:, 0] < n_images),
        is_index[:, 1] & (ids[:, 1] < classes),
        inside.all(1),
    )


def check_target_shape(targets: Array) -> None:
    if targets.ndim != 2 or targets.shape[1] != 6:
        raise AnchorkitError(
            f"targets has shape {tuple(targets.shape)}; expected (T, 6): image, class, cx, cy, w, h"
        )


def check_targets(targets: Floats, classes: int, n_images: float = np.inf) -> None:
    """Raises on the first row that is out of range and is not padding."""
    check_target_shape(targets)
    with np.errstate(invalid="ignore"):
        valid = np.stack(valid_fields(targets, classes, n_images), 1)
    invalid = np.argwhere(~valid & (targets[:, :1] != PADDING))
    if len(invalid):
        row, field = invalid[0]
        image, class_id, *box = (f"{value:g}" for value in targets[row])
        last_image = f"to {n_images - 1} " if n_images < np.inf else ""
        messages = (
            f"image is {image}; expected its place in the batch, from 0 {last_image}(-1: padding)",
            f"class is {class_id}; expected a whole number from 0 to {classes - 1}",
            f"cx, cy, w, h are {', '.join(box)}; expected fractions of the input, from 0 to 1. "
            "Divide pixels by the input's width and height, and clip boxes to it",
        )
        raise AnchorkitError(f"targets[{row}]: {messages[field]}")
