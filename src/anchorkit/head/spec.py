"""The description of a YOLO head: checked values, without the operations on outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from anchorkit.detector.anchors import Masks, consecutive_masks, in_order_of
from anchorkit.detector.assigners import BestShape, Ratio, ShapeAssigner
from anchorkit.detector.assigners.shape import V4_IOU_THRESH
from anchorkit.errors import AnchorkitError, require_choice
from anchorkit.geometry.arrays import Floats, numbers, per_level, whole_number
from anchorkit.geometry.placement import Placement, Size, size_wh

Flavour: TypeAlias = Literal["v2", "v3", "v4", "v5"]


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

    def __init__(
        self,
        flavour: Flavour,
        *,
        anchors: Any,
        strides: Sequence[int],
        classes: int,
        masks: Sequence[Sequence[int]] | None = None,
        scale_x_y: float | Sequence[float] | None = None,
        new_coords: bool = False,
        softmax: bool | None = None,
    ) -> None:
        require_choice("flavour", flavour, get_args(Flavour))
        anchors, strides = _checked_anchors(anchors), _checked_strides(strides, flavour)
        if new_coords and flavour != "v4":
            raise AnchorkitError(f"new_coords belongs to v4, not to {flavour}")
        if softmax and flavour != "v2":
            raise AnchorkitError(f"softmax belongs to v2, not to {flavour}")
        vars(self).update(
            flavour=flavour,
            anchors=anchors,
            anchor_pairs=tuple(map(tuple, anchors.tolist())),
            strides=strides,
            classes=whole_number("classes", classes),
            masks=_checked_masks(masks, len(anchors), strides),
            scale_x_y=_checked_scales(scale_x_y, len(strides), flavour),
            new_coords=bool(new_coords),
            softmax=flavour == "v2" if softmax is None else bool(softmax),
        )

    @property
    def level_anchors(self) -> tuple[Floats, ...]:
        """An (A, 2) array in input pixels for each level, in the order of `strides`."""
        return tuple(self.anchors[list(mask)] for mask in self.masks)

    @property
    def squared_sizes(self) -> bool:
        """Whether a side is the anchor's side times (2 * sigmoid(t)) ** 2, instead of exp(t)."""
        return self.flavour == "v5" or self.new_coords

    @property
    def stock_rule(self) -> ShapeAssigner:
        """The assignment rule of the flavour's stock config."""
        if self.flavour == "v5":
            return Ratio()
        return BestShape(V4_IOU_THRESH if self.flavour == "v4" else 1.0)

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

        Example:
            >>> head = ak.Head("v3", anchors=[[20, 30]], strides=[32], classes=1)
            >>> placement = head.placement((1280, 720), 640)
            >>> placement.resized_wh, placement.offset_xy
            ((640, 360), (0, 140))
        """
        return Placement(
            "v5" if self.flavour == "v5" else "darknet",
            size_wh(image_wh, "image_wh"),
            size_wh(input_size, "input_size"),
            self.flavour != "v4" if letterbox is None else bool(letterbox),
        )


def _checked_anchors(anchors: Any) -> Floats:
    wh = numbers("anchors", anchors)
    if wh.ndim != 2 or wh.shape[1] != 2 or not len(wh):
        raise AnchorkitError(f"anchors has shape {wh.shape}; expected (K, 2): widths and heights")
    for index in np.flatnonzero(~(np.isfinite(wh) & (wh > 0)).all(axis=1)):
        raise AnchorkitError(f"anchor {index} is {wh[index].tolist()}; expected positive pixels")
    wh.flags.writeable = False
    return wh


def _checked_strides(strides: Any, flavour: Flavour) -> tuple[int, ...]:
    values = numbers("strides", strides).ravel().tolist()
    if not values or (flavour == "v2" and len(values) > 1):
        expected = "one level" if flavour == "v2" else "at least one level"
        raise AnchorkitError(f"strides is {strides!r}; {flavour} has {expected}")
    return tuple(whole_number("a stride", value) for value in values)


def _checked_masks(masks: Any, n_anchors: int, strides: Sequence[int]) -> Masks:
    if masks is None:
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
    stock = (2.0 if flavour == "v5" else 1.0,) * n_levels
    scales = stock if scale_x_y is None else per_level("scale_x_y", scale_x_y, n_levels, low=0.01)
    if flavour != "v4" and scales != stock:
        raise AnchorkitError(
            f"scale_x_y is {scale_x_y!r}, but {flavour} fixes it at {stock[0]:g}; v4 takes others"
        )
    return scales
