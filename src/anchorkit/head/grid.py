"""Tables of a head's slots for one input size, so that all levels are handled in one pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.arrays import Array, arange, astype, constant, namespace
from anchorkit.head.spec import HeadSpec


class Grid(NamedTuple):
    """A *plane* is one anchor on one level: a slot in each of that level's cells.

    The S slots of an image are numbered by plane, row and column, as in `Head.decode`.
    """

    input_wh: Array  # (2,) float32
    anchors: Array  # (K, 2) float32
    plane_anchor: Array  # (P,) rows of `anchors`
    plane_wh: Array  # (P, 2) columns and rows
    plane_start: Array  # (P,) the number of each plane's first slot
    slot_level: Array  # (S,)
    slot_table: Array  # (6, S) float32, for `Slots.from_table`


def make_grid(head: HeadSpec, input_wh: tuple[int, int], like: Array) -> Grid:
    """The tables, of the kind of `like` and on its device."""
    xp = namespace(like)
    level = constant([level for level, mask in enumerate(head.masks) for _ in mask], "int64", like)
    anchor = constant([index for mask in head.masks for index in mask], "int64", like)
    anchors = constant(head.anchor_pairs, "float32", like)
    stride = constant(head.strides, "int64", like)[level]
    scale_x_y = constant(head.scale_x_y, "float32", like)[level]
    plane_wh = xp.stack([xp.full_like(stride, side) // stride for side in input_wh], 1)
    plane_size = plane_wh[:, 0] * plane_wh[:, 1]
    plane_end = plane_size.cumsum(0)
    plane_start = plane_end - plane_size

    slot = arange(sum(slot_counts(head, input_wh)), like)
    plane = (slot >= plane_end[:, None]).sum(0)
    cell, width = slot - plane_start[plane], plane_wh[plane, 0]
    anchor_wh = anchors[anchor[plane]]
    rows = [cell % width, cell // width, *anchor_wh.T, stride[plane], scale_x_y[plane]]
    return Grid(
        input_wh=astype(plane_wh[0] * stride[0], xp.float32),
        anchors=anchors,
        plane_anchor=anchor,
        plane_wh=plane_wh,
        plane_start=plane_start,
        slot_level=level[plane],
        slot_table=xp.stack([astype(row, xp.float32) for row in rows]),
    )


def slot_counts(head: HeadSpec, input_wh: tuple[int, int]) -> list[int]:
    """The slots of one image on each level."""
    return [
        len(mask) * (input_wh[0] // stride) * (input_wh[1] // stride)
        for mask, stride in zip(head.masks, head.strides, strict=True)
    ]


def check_input_size(head: HeadSpec, input_wh: tuple[int, int]) -> None:
    if any(side % stride for side in input_wh for stride in head.strides):
        raise AnchorkitError(
            f"input_size is {input_wh[0]}x{input_wh[1]}; expected sides that are multiples of "
            f"the strides {list(head.strides)}"
        )


def input_size_of(head: HeadSpec, grids_hw: Sequence[Sequence[int]]) -> tuple[int, int]:
    """The input's width and height, from each level's rows and columns."""
    sizes = [
        (w * stride, h * stride) for (h, w), stride in zip(grids_hw, head.strides, strict=True)
    ]
    if any(size != sizes[0] for size in sizes):
        implied = ", ".join(
            f"{w // stride}x{h // stride} cells at stride {stride} make {w}x{h}"
            for (w, h), stride in zip(sizes, head.strides, strict=True)
        )
        raise AnchorkitError(
            f"the outputs' grids fit no one input size: {implied}; check the head's strides "
            "and their order"
        )
    return sizes[0]


def check_channels(head: HeadSpec, channels: Sequence[int]) -> None:
    """Raises unless each level has 5 + classes channels for each of its anchors."""
    for count, mask, stride in zip(channels, head.masks, head.strides, strict=True):
        expected = len(mask) * (5 + head.classes)
        if count != expected:
            fields, left_over = divmod(count, len(mask))
            fits = not left_over and fields > 5
            fix = f"classes={fields - 5} would fit" if fits else "no class count fits those anchors"
            raise AnchorkitError(
                f"the output for stride {stride} has {count} channels, but {len(mask)} anchors "
                f"and {head.classes} classes need {len(mask)} * (5 + {head.classes}) = "
                f"{expected}; {fix}"
            )
