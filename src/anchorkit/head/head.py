"""`Head`: what a YOLO model's outputs mean."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from anchorkit.detector.assigners import BestShape, Ratio, ShapeAssigner
from anchorkit.detector.assigners.best_shape import V4_IOU_THRESH
from anchorkit.errors import AnchorkitError, require_choice
from anchorkit.geometry.arrays import Array, Floats
from anchorkit.geometry.checks import number, numbers, per_level, whole_number
from anchorkit.geometry.placement import Placement
from anchorkit.geometry.resize import Size, size_wh
from anchorkit.head.decode import decode
from anchorkit.head.detect import Detections, DetectSettings, NmsKind, detect
from anchorkit.head.encode import Matches, encode
from anchorkit.head.grid import check_input_size
from anchorkit.head.layouts import Layout
from anchorkit.head.nms import Overlap
from anchorkit.head.outputs import Activated, Quantization, pixel_size, read_outputs

Flavour: TypeAlias = Literal["v2", "v3", "v4", "v5"]

_GREEDYNMS_BETA = 0.6
_V5_MAX_DET = 300


@dataclass(frozen=True, init=False)
class Head:
    """The output layer of a YOLO detector. Immutable; equal heads compare and hash equal.

    Args:
        flavour: `"v2"` or `"v3"` (pjreddie's Darknet), `"v4"` (AlexeyAB's), or `"v5"` (YOLOv5 and
            YOLOv7).
        anchors: (K, 2) widths and heights in input pixels, for v2 too.
        strides: Input pixels per cell, for each level. Levels keep this order.
        classes: How many there are.
        masks: For each level, the rows of `anchors` that it predicts. By default they are dealt
            equally, the first to the finest stride.
        scale_x_y: v4's range of a centre, in cells: one number, or one a level. By default 1.
        new_coords: v4 only: sizes in v5's squared form.
        softmax: v2 only, and its default: a softmax over the classes in place of sigmoids.
    """

    flavour: Flavour
    anchors: Floats = field(compare=False, repr=False)
    anchor_pairs: tuple[tuple[float, float], ...] = field(init=False)
    strides: tuple[int, ...]
    classes: int
    masks: tuple[tuple[int, ...], ...]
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
        """An (A, 2) array for each level."""
        return tuple(self.anchors[list(mask)] for mask in self.masks)

    @property
    def squared_sizes(self) -> bool:
        """Whether a side is its anchor's times (2 * sigmoid(t)) ** 2, as opposed to exp(t)."""
        return self.flavour == "v5" or self.new_coords

    @property
    def stock_rule(self) -> ShapeAssigner:
        """The matching rule of the flavour's stock config."""
        if self.flavour == "v5":
            return Ratio()
        return BestShape(V4_IOU_THRESH if self.flavour == "v4" else 1.0)

    def placement(
        self, image_wh: Size, input_size: Size, letterbox: bool | None = None
    ) -> Placement:
        """Where the flavour's trainer puts an image in the input. Only v4 stretches by default."""
        return Placement(
            "v5" if self.flavour == "v5" else "darknet",
            pixel_size(image_wh, "image_wh"),
            pixel_size(input_size, "input_size"),
            self.flavour != "v4" if letterbox is None else bool(letterbox),
        )

    def encode(
        self, targets: Array, input_size: Size, rule: ShapeAssigner | None = None
    ) -> Matches:
        """Which slots learn each target, and the values that decode back to it.

        `targets` is (T, 6): image, class, cx, cy, w, h as fractions of the input. Rows whose image
        is -1, and boxes without area, match nothing. `rule` defaults to `stock_rule`.
        """
        input_wh = size_wh(input_size, "input_size")
        check_input_size(self, input_wh)
        return encode(self, targets, input_wh, rule or self.stock_rule)

    def decode(
        self,
        outputs: Array | Sequence[Array],
        *,
        layout: Layout | None = None,
        activated: Activated = False,
        quantization: Quantization | None = None,
        input_size: Size | None = None,
    ) -> Array:
        """(N, slots, 5 + classes): cx, cy, w, h in input pixels, objectness, class probabilities.

        Rows go by level, anchor, row and column. NumPy gives NumPy and torch gives torch, in at
        least float32, and gradients flow.

        Args:
            outputs: One array for each level, in any order, or one array of decoded rows.
            layout: The order of their axes. Needed only where the shapes leave it open.
            activated: `True` if the model applied the sigmoid to every channel, `"except_wh"` if
                to all but w and h.
            quantization: A `(scale, zero_point)` for each output, in the order of `outputs`.
            input_size: The network's input, for layouts whose shapes do not give it.
        """
        return decode(
            self, read_outputs(self, outputs, layout, activated, quantization, input_size)
        )

    def detect(
        self,
        outputs: Array | Sequence[Array],
        *,
        conf_thresh: float | None = None,
        nms_thresh: float = 0.45,
        nms_kind: NmsKind | None = None,
        beta_nms: float = 0.6,
        multi_label: bool | None = None,
        agnostic: bool = False,
        max_det: int | Literal["stock"] | None = "stock",
        image_wh: Any = None,
        letterbox: bool | None = None,
        layout: Layout | None = None,
        activated: Activated = False,
        quantization: Quantization | None = None,
        input_size: Size | None = None,
    ) -> list[Detections]:
        """Each image's detections, as NumPy arrays. `outputs` is described as for `decode`.

        Args:
            conf_thresh: A score must exceed this. 0.5 for v2 and v3, else 0.25.
            nms_thresh: A box is dropped if its overlap with a better, kept one exceeds this.
            nms_kind: The overlap: IoU for `"default"`, less a penalty for distance for `"diounms"`
                (to the power `beta_nms`) and for `"greedynms"` (0.6), which is v4's default.
            multi_label: Whether a slot may give several classes. Off for v5 alone.
            agnostic: Whether boxes of different classes suppress each other.
            max_det: The most detections of an image, or `None` for all. 300 for v5, else all.
            image_wh: Each original image's (width, height), or one for all. Without it, boxes
                stay in input pixels and are not clipped.
            letterbox: Whether the image was padded into the input, as opposed to stretched.
        """
        is_v5 = self.flavour == "v5"
        if conf_thresh is None:
            conf_thresh = 0.5 if self.flavour in ("v2", "v3") else 0.25
        if nms_kind is None:
            nms_kind = "greedynms" if self.flavour == "v4" else "default"
        if max_det == "stock":
            max_det = _V5_MAX_DET if is_v5 else None
        betas = {
            "default": None,
            "greedynms": _GREEDYNMS_BETA,
            "diounms": number("beta_nms", beta_nms),
        }
        require_choice("nms_kind", nms_kind, betas)
        settings = DetectSettings(
            conf_thresh=number("conf_thresh", conf_thresh, high=1),
            overlap=Overlap(number("nms_thresh", nms_thresh, high=1), betas[nms_kind]),
            letterbox=letterbox,
            multi_label=not is_v5 if multi_label is None else multi_label,
            agnostic=agnostic,
            max_det=None if max_det is None else whole_number("max_det", max_det),
        )
        found = read_outputs(self, outputs, layout, activated, quantization, input_size)
        return detect(self, found, image_wh, settings)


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


def _checked_masks(
    masks: Any, n_anchors: int, strides: Sequence[int]
) -> tuple[tuple[int, ...], ...]:
    if masks is None:
        count, left_over = divmod(n_anchors, len(strides))
        if left_over:
            raise AnchorkitError(
                f"{n_anchors} anchors cannot be dealt equally to {len(strides)} levels; pass masks"
            )
        ranks = np.argsort(strides, kind="stable").argsort().tolist()
        return tuple(tuple(range(rank * count, (rank + 1) * count)) for rank in ranks)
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
