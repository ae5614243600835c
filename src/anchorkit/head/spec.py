"""What a YOLO head is: its flavour, its checked values, and its slots at an input size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from anchorkit.detector.anchors import Masks, consecutive_masks, in_order_of
from anchorkit.detector.assigners import BestShape, Ratio, ShapeAssigner
from anchorkit.detector.assigners.region import REG_MAX
from anchorkit.detector.assigners.shape import V4_IOU_THRESH
from anchorkit.errors import AnchorkitError, listed, require_choice
from anchorkit.geometry import arrays
from anchorkit.geometry.arrays import Array, Floats, astype, constant, numbers, whole_number
from anchorkit.geometry.placement import Convention, Placement, Size, size_wh
from anchorkit.head.coding import AnchorCoding, CellCoding, Coding, DistanceCoding

Flavour: TypeAlias = Literal["v2", "v3", "v4", "v5", "v8", "yolox"]
NmsKind: TypeAlias = Literal["default", "greedynms", "diounms"]
OutputLayout: TypeAlias = Literal[
    "nchw",
    "nhwc",
    "nahwc",
    "nhwac",
    "nasc",
    "decoded",
    "decoded_fractions",
    "rows",
    "final",
    "final_fractions",
]


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a flavour fixes, and the defaults of its trainer's own `detect`.

    Attributes:
        words: What it is, and what input its networks take, for a user.
        export_command: What makes an ONNX file of the checkpoint `{}`.
        coding: Gives a head's formulas.
        stock_rule: None if it assigns boxes by its predictions, which is not implemented.
        options: Those of `Head`'s optional arguments that belong to it.
        row_layouts: The layouts in which its exporters join all levels. Of those that fit the
            shapes, the first that fits the values is taken.
        has_free_rows: Those may be transposed, and hold masks or keypoints after the classes.
        splits_levels: A level's box, objectness and classes may each be an output of its own.
        is_often_stretched: Its most used trainer stretches images, whatever `letterbox` says.
        pads_little: Its trainer pads an image only to whole cells, if the input is dynamic.
        nms_in_fractions: NMS measures distances in fractions of the image, not in pixels.
        max_candidates: NMS sees only this many of an image's best.
    """

    words: str = ""
    export_command: str = "torch.onnx.export"
    coding: Callable[[HeadSpec], Coding]
    stock_rule: ShapeAssigner | None = None
    options: tuple[str, ...] = ("anchors", "masks")
    row_layouts: tuple[OutputLayout, ...] = ("decoded",)
    has_free_rows: bool = False
    splits_levels: bool = False
    has_one_level: bool = False
    scale_x_y: float = 1.0
    convention: Convention = "darknet"
    letterbox: bool = True
    is_often_stretched: bool = False
    pads_little: bool = False
    conf_thresh: float = 0.25
    nms_thresh: float = 0.45
    nms_kind: NmsKind = "default"
    nms_in_fractions: bool = False
    multi_label: bool = False
    max_candidates: int | None = None
    max_det: int | None = None


_V3 = Traits(
    coding=lambda head: AnchorCoding(squared=head.new_coords),
    stock_rule=BestShape(1.0),
    is_often_stretched=True,
    conf_thresh=0.5,
    nms_in_fractions=True,
    multi_label=True,
)
FLAVOURS: dict[Flavour, Traits] = {
    "v2": replace(_V3, options=(*_V3.options, "softmax"), has_one_level=True),
    "v3": _V3,
    "v4": replace(
        _V3,
        stock_rule=BestShape(V4_IOU_THRESH),
        options=(*_V3.options, "scale_x_y", "new_coords"),
        letterbox=False,
        conf_thresh=0.25,
        nms_kind="greedynms",
    ),
    "v5": Traits(
        words="YOLOv5 or YOLOv7, which decoded them",
        export_command="python export.py --weights {} --include onnx",
        coding=lambda head: AnchorCoding(squared=True),
        stock_rule=Ratio(),
        scale_x_y=2.0,
        convention="v5",
        max_candidates=30_000,
        max_det=300,
    ),
    "v8": Traits(
        words="YOLOv8 or a successor, which takes RGB from 0 to 1",
        export_command="yolo export model={} format=onnx",
        coding=lambda head: DistanceCoding(head.reg_max or REG_MAX),
        options=("reg_max",),
        row_layouts=("final_fractions", "final", "decoded_fractions", "rows", "decoded"),
        has_free_rows=True,
        splits_levels=True,
        convention="v8",
        pads_little=True,
        nms_thresh=0.7,
        max_candidates=30_000,
        max_det=300,
    ),
    "yolox": Traits(
        words="YOLOX, which takes BGR from 0 to 255, padded at the right and the bottom",
        coding=lambda head: CellCoding(),
        options=(),
        row_layouts=("rows", "decoded"),
        splits_levels=True,
        convention="yolox",
    ),
}


@dataclass(frozen=True, init=False)
class HeadSpec:
    """All that decoding, encoding and the loss need to know. `Head` documents the arguments."""

    flavour: Flavour
    anchors: Floats = field(compare=False, repr=False)
    anchor_pairs: tuple[tuple[float, float], ...] = field(init=False)
    strides: tuple[int, ...]
    classes: int
    masks: Masks
    scale_x_y: tuple[float, ...]
    new_coords: bool
    softmax: bool
    reg_max: int | None
    coding: Coding = field(init=False, compare=False, repr=False)

    def __init__(
        self,
        flavour: Flavour,
        *,
        anchors: Any = None,
        strides: Sequence[int],
        classes: int,
        masks: Sequence[Sequence[int]] | None = None,
        scale_x_y: float | Sequence[float] | None = None,
        new_coords: bool = False,
        softmax: bool | None = None,
        reg_max: int | None = None,
    ) -> None:
        require_choice("flavour", flavour, FLAVOURS)
        options = FLAVOURS[flavour].options
        anchors = _checked_anchors(anchors, is_needed="anchors" in options)
        strides = _checked_strides(strides, flavour)
        given = {
            "anchors": len(anchors),
            "masks": np.iterable(masks) and any(np.size(mask) for mask in masks),
            "new_coords": new_coords,
            "softmax": softmax,
            "reg_max": reg_max not in (None, 1),
        }
        reg_max = whole_number("reg_max", REG_MAX if reg_max is None else reg_max, 1, 1024)
        for name, is_given in given.items():
            if is_given and name not in options:
                owners = listed(key for key, each in FLAVOURS.items() if name in each.options)
                raise AnchorkitError(f"{name} belongs to {owners}, not to {flavour}")
        vars(self).update(
            flavour=flavour,
            anchors=anchors,
            anchor_pairs=tuple(map(tuple, anchors.tolist())),
            strides=strides,
            classes=whole_number("classes", classes),
            masks=_checked_masks(masks, len(anchors), strides),
            scale_x_y=_checked_scales(scale_x_y, len(strides), flavour),
            new_coords=bool(new_coords),
            softmax="softmax" in options if softmax is None else bool(softmax),
            reg_max=reg_max if "reg_max" in options else None,
        )
        vars(self).update(coding=self.traits.coding(self))

    @property
    def traits(self) -> Traits:
        return FLAVOURS[self.flavour]

    @property
    def level_anchors(self) -> tuple[Floats, ...]:
        """An (A, 2) array in input pixels for each level, in the order of `strides`. A may be 0."""
        return tuple(self.anchors[list(mask)] for mask in self.masks)

    @property
    def slot_sizes(self) -> list[list[tuple[float, float]]]:
        """For each level, the size that each slot of a cell starts from: an anchor or the cell."""
        levels = zip(self.masks, self.strides, strict=True)
        return [[self.anchor_pairs[i] for i in mask] or [(side, side)] for mask, side in levels]

    @property
    def squared_sizes(self) -> bool:
        """Whether a side is the anchor's side times (2 * sigmoid(t)) ** 2, instead of exp(t)."""
        return self.coding.squared

    @property
    def stock_rule(self) -> ShapeAssigner:
        """The assignment rule of the flavour's stock config. Raises for v8 and YOLOX."""
        if self.traits.stock_rule is None:
            raise AnchorkitError(
                f"a {self.flavour} head is only decoded here. It assigns boxes by its own "
                "predictions, so `encode` and `YoloLoss` do not take it; train it with its trainer"
            )
        return self.traits.stock_rule

    def placement(
        self, image_wh: Size, input_size: Size, letterbox: bool | None = None
    ) -> Placement:
        """Where the flavour's trainer puts an image in the network's input.

        Args:
            image_wh: The image's (width, height).
            input_size: The network's input: one side, or (width, height).
            letterbox: Whether to pad the image, instead of stretching it. By default off only
                for v4.

        Returns:
            The resized size, the offset and the padding value.

        Raises:
            AnchorkitError: If a size is not positive whole pixels.

        Examples:
            >>> head = ak.Head("v3", anchors=[[20, 30]], strides=[32], classes=1)
            >>> placement = head.placement((1280, 720), 640)
            >>> placement.resized_wh, placement.offset_xy
            ((640, 360), (0, 140))
        """
        return Placement(
            self.traits.convention,
            size_wh(image_wh, "image_wh"),
            size_wh(input_size, "input_size"),
            self.traits.letterbox if letterbox is None else bool(letterbox),
        )


def _checked_anchors(anchors: Any, is_needed: bool) -> Floats:
    wh = numbers("anchors", () if anchors is None else anchors)
    wh = wh if wh.size else wh.reshape(0, 2)
    if wh.ndim != 2 or wh.shape[1] != 2 or (is_needed and not len(wh)):
        raise AnchorkitError(f"anchors has shape {wh.shape}; expected (K, 2): widths and heights")
    for index in np.flatnonzero(~(np.isfinite(wh) & (wh > 0)).all(axis=1)):
        raise AnchorkitError(f"anchor {index} is {wh[index].tolist()}; expected positive pixels")
    wh.flags.writeable = False
    return wh


def _checked_strides(strides: Any, flavour: Flavour) -> tuple[int, ...]:
    values = numbers("strides", strides).ravel().tolist()
    has_one_level = FLAVOURS[flavour].has_one_level
    if not values or (has_one_level and len(values) > 1):
        expected = "one level" if has_one_level else "at least one level"
        raise AnchorkitError(f"strides is {strides!r}; {flavour} has {expected}")
    return tuple(whole_number("a stride", value) for value in values)


def _checked_masks(masks: Any, n_anchors: int, strides: Sequence[int]) -> Masks:
    if masks is None or not n_anchors:
        count, left_over = divmod(n_anchors, len(strides))
        if left_over:
            raise AnchorkitError(
                f"{n_anchors} anchors do not split equally among {len(strides)} levels; pass masks"
            )
        return tuple(in_order_of(consecutive_masks([count] * len(strides)), strides))
    rows = [numbers("masks", mask) for mask in masks] if np.iterable(masks) else []
    if len(rows) != len(strides) or not all(row.ndim == 1 and row.size for row in rows):
        raise AnchorkitError(
            f"masks is {masks!r}; expected a list of anchor indices, not empty, for each of the "
            f"{len(strides)} levels"
        )
    return tuple(
        tuple(whole_number("an index in masks", index, 0, n_anchors - 1) for index in row.tolist())
        for row in rows
    )


def _checked_scales(scale_x_y: Any, n_levels: int, flavour: Flavour) -> tuple[float, ...]:
    stock = (FLAVOURS[flavour].scale_x_y,) * n_levels
    scales = (
        stock if scale_x_y is None else arrays.per_level("scale_x_y", scale_x_y, n_levels, low=0.01)
    )
    if "scale_x_y" not in FLAVOURS[flavour].options and scales != stock:
        raise AnchorkitError(
            f"scale_x_y is {scale_x_y!r}, but {flavour} fixes it at {stock[0]:g}; v4 takes others"
        )
    return scales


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
    """Tables for all levels at once, of the kind of `like` and on its device."""
    xp = arrays.namespace(like)
    sizes = head.slot_sizes
    level = constant([level for level, own in enumerate(sizes) for _ in own], "int64", like)
    anchor = constant([index for mask in head.masks for index in mask], "int64", like)
    anchors = constant(head.anchor_pairs, "float32", like)
    stride = constant(head.strides, "int64", like)[level]
    scale_x_y = constant(head.scale_x_y, "float32", like)[level]
    plane_wh = xp.stack([xp.full_like(stride, side) // stride for side in input_wh], 1)
    plane_size = plane_wh[:, 0] * plane_wh[:, 1]
    plane_end = plane_size.cumsum(0)
    plane_start = plane_end - plane_size

    slot = arrays.arange(sum(slot_counts(head, input_wh)), like)
    plane = (slot >= plane_end[:, None]).sum(0)
    cell, width = slot - plane_start[plane], plane_wh[plane, 0]
    anchor_wh = constant([wh for own in sizes for wh in own], "float32", like)[plane]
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
        len(sizes) * (input_wh[0] // stride) * (input_wh[1] // stride)
        for sizes, stride in zip(head.slot_sizes, head.strides, strict=True)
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
    """Raises unless each level has the channels of a box and its scores for each slot of a cell."""
    own, *others = (width + head.coding.has_objectness for width in head.coding.box_widths)
    for count, sizes, stride in zip(channels, head.slot_sizes, head.strides, strict=True):
        fields, left_over = divmod(count, len(sizes))
        if left_over or fields - head.classes not in (own, *others):
            fits = not left_over and fields > own
            fix = f"classes={fields - own} would fit" if fits else "no class count fits that head"
            raise AnchorkitError(
                f"the output for stride {stride} has {count} channels, but {len(sizes)} slots a "
                f"cell and {head.classes} classes need {len(sizes)} * ({own} + {head.classes}) = "
                f"{len(sizes) * (own + head.classes)}; {fix}"
            )
