"""`Head`: what a YOLO model's outputs mean."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from anchorkit.detector.assigners import ShapeAssigner
from anchorkit.errors import require_type
from anchorkit.geometry.arrays import Array
from anchorkit.geometry.placement import Size, size_wh
from anchorkit.head.coding import Activated
from anchorkit.head.decode import Detections, DetectSettings, decode, detect
from anchorkit.head.encode import Matches, encode
from anchorkit.head.outputs import Quantization, read_outputs
from anchorkit.head.spec import HeadSpec, NmsKind, OutputLayout, check_input_size


@dataclass(frozen=True, init=False)
class Head(HeadSpec):
    """The output layer of a YOLO detector. Immutable; equal heads compare and hash equal.

    Each argument is also an attribute. A slot is one anchor in one cell of one level, or
    the cell itself if there are no anchors.

    Args:
        flavour: `"v2"` or `"v3"` (pjreddie's Darknet), `"v4"` (AlexeyAB's), `"v5"` (YOLOv5 and
            YOLOv7), or the anchor-free `"v8"` (YOLOv8 to YOLO26) and `"yolox"`.
        anchors: (K, 2) widths and heights in input pixels, also for v2. None for v8 and YOLOX.
        strides: Input pixels per cell, for each level. The levels keep this order.
        classes: The number of classes.
        masks: For each level, the rows of `anchors` that it uses. By default the anchors are
            split equally, and the first ones go to the finest stride.
        scale_x_y: v4's range of a centre, in cells: one number, or one per level. By default 1.
        new_coords: v4 only: sizes in v5's squared form.
        softmax: v2 only, and its default: a softmax over the classes instead of sigmoids.
        reg_max: v8 only: the bins of each distance to an edge. By default 16; YOLO26 has 1.

    Raises:
        AnchorkitError: If a value is out of range, or does not belong to the flavour.

    Examples:
        >>> head = ak.Head("v5", anchors=[[10, 13], [62, 45]], strides=[16, 8], classes=2)
        >>> head.masks
        ((1,), (0,))
    """

    def encode(
        self, targets: Array, input_size: Size, rule: ShapeAssigner | None = None
    ) -> Matches:
        """Assigns ground-truth boxes to slots, and gives the values that decode to each box.

        Args:
            targets: (T, 6): image, class, cx, cy, w, h as fractions of the input. Rows whose image
                is -1, and boxes without area, match nothing.
            input_size: The network's input: one side, or (width, height).
            rule: `BestShape` or `Ratio` from `anchorkit.head`. By default `stock_rule`.

        Returns:
            One entry for each positive: a pair of a slot and a target.

        Raises:
            AnchorkitError: If a target is out of range, or a stride does not divide the input size;
                and for v8 and YOLOX.

        Examples:
            >>> head = ak.Head("v3", anchors=[[20, 30]], strides=[32], classes=1)
            >>> matches = head.encode([[0, 0, 0.75, 0.25, 0.3, 0.5]], input_size=64)
            >>> matches.row.tolist(), matches.column.tolist()
            ([0], [1])
        """
        input_wh = size_wh(input_size, "input_size")
        check_input_size(self, input_wh)
        stock_rule = self.stock_rule
        rule = stock_rule if rule is None else rule
        require_type("rule", rule, ShapeAssigner, "BestShape or Ratio from anchorkit.head")
        return encode(self, targets, input_wh, rule)

    def decode(
        self,
        outputs: Array | Sequence[Array],
        *,
        layout: OutputLayout | None = None,
        activated: Activated = False,
        quantization: Quantization | None = None,
        input_size: Size | None = None,
    ) -> Array:
        """Turns a model's outputs into a box and scores for every slot.

        NumPy arrays give a NumPy array. Tensors give a tensor, and gradients flow through it.

        Args:
            outputs: The arrays of each level, in any order, or one array of rows.
            layout: The order of their axes. Needed only if the shapes are ambiguous.
            activated: `True` if the model applied the sigmoid to every channel, `"except_wh"` if
                to all but w and h.
            quantization: A `(scale, zero_point)` for each output, in the order of `outputs`.
            input_size: The network's input, for layouts whose shapes do not give it.

        Returns:
            (N, slots, 5 + classes), in at least float32: cx, cy, w, h in input pixels, objectness,
            and class probabilities. Rows are ordered by level, anchor, row and column. v8 has
            no objectness, so its rows have 4 + classes values.

        Raises:
            AnchorkitError: If the shapes do not fit the head, or the values contradict the options.

        Examples:
            >>> head = ak.Head("v3", anchors=[[20, 30]], strides=[32], classes=1)
            >>> head.decode([np.zeros((1, 6, 1, 1))]).tolist()
            [[[16.0, 16.0, 20.0, 30.0, 0.5, 0.5]]]
        """
        arranged = read_outputs(self, outputs, layout, activated, quantization, input_size)
        return decode(self, arranged)

    def detect(
        self,
        outputs: Array | Sequence[Array],
        *,
        conf_thresh: float | None = None,
        nms_thresh: float | None = None,
        nms_kind: NmsKind | None = None,
        beta_nms: float = 0.6,
        multi_label: bool | None = None,
        agnostic: bool = False,
        max_det: int | Literal["stock"] | None = "stock",
        image_wh: Any = None,
        letterbox: bool | None = None,
        layout: OutputLayout | None = None,
        activated: Activated = False,
        quantization: Quantization | None = None,
        input_size: Size | None = None,
    ) -> list[Detections]:
        """Decodes a model's outputs, applies the confidence threshold, and runs NMS.

        Args:
            outputs: As for `decode`, and so are `layout`, `activated`, `quantization` and
                `input_size`.
            conf_thresh: A confidence must exceed this. By default 0.5 for v2 and v3, else 0.25.
            nms_thresh: A box is dropped if its overlap with a better, kept box exceeds this.
                By default 0.7 for v8, else 0.45.
            nms_kind: The overlap: IoU for `"default"`; IoU minus a penalty for distance for
                `"diounms"` and for `"greedynms"`, which is v4's default.
            beta_nms: The power of that penalty for `"diounms"`. It is 0.6 for `"greedynms"`.
            multi_label: Whether a slot may give several classes. By default on only for v2 to v4.
            agnostic: Whether boxes of different classes suppress each other.
            max_det: The most detections per image, or `None` for all. By default 300 for v5 and v8,
                else all.
            image_wh: Each original image's (width, height), or one size for all. Without it, boxes
                stay in input pixels and are not clipped.
            letterbox: Whether the image was padded into the input, instead of stretched. By
                default off only for v4.

        Returns:
            The detections of each image, as NumPy arrays.

        Raises:
            AnchorkitError: As for `decode`; if a setting is out of range; and if NaN or infinity
                could change the detections.

        Examples:
            >>> head = ak.Head("v3", anchors=[[20, 30]], strides=[32], classes=1)
            >>> logits = np.array([0.0, 0, 0, 0, 9, 9]).reshape(1, 6, 1, 1)
            >>> head.detect([logits], image_wh=(64, 64))[0].xyxy.tolist()
            [[12.0, 2.0, 52.0, 62.0]]
        """
        settings = DetectSettings.checked(
            self, conf_thresh, nms_thresh, multi_label, max_det, nms_kind, beta_nms, agnostic
        )
        arranged = read_outputs(self, outputs, layout, activated, quantization, input_size)
        return detect(self, arranged, image_wh, letterbox, settings)
