"""Finds out how to read a runtime's outputs, from their shapes and then from their values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anchorkit.errors import AnchorkitError, argument
from anchorkit.geometry.arrays import Array, numbers
from anchorkit.geometry.placement import Resize
from anchorkit.head import Detections, Head
from anchorkit.head.activation import MAX_FRACTION, check_activation
from anchorkit.head.grid import slot_counts
from anchorkit.head.layouts import OutputLayout
from anchorkit.head.outputs import OBJECTNESS, Activated, Outputs, Quantization, read_outputs
from anchorkit.inference.inference_setup import InferenceSetup
from anchorkit.models.model import head_outputs

# A centre may lie outside its cell, but the mean of all moves much less than a stock stride.
_SPAN_SLACK_PX = 24


@dataclass(frozen=True, kw_only=True)
class DecodeOptions:
    """The caller's options. None means that the value is found from the files or the outputs."""

    size: tuple[int, int] | None
    resize: Resize
    layout: OutputLayout | None
    activated: Activated | None
    quantization: Quantization | None
    conf_thresh: float | None
    nms_thresh: float


@dataclass(frozen=True)
class Decoder:
    """`kept` are the indices of the head's outputs among all that the runtime gives."""

    head: Head
    kept: list[int]
    options: DecodeOptions
    input_wh: tuple[int, int]
    layout: OutputLayout
    activated: Activated
    n_images: int

    @classmethod
    def from_outputs(
        cls, setup: InferenceSetup, arrays: Sequence[Array], options: DecodeOptions
    ) -> Decoder:
        """From the outputs of one batch."""
        kept = head_outputs([array.ndim for array in arrays])
        if options.quantization is not None:
            pairs = numbers("quantization", options.quantization)
            if pairs.shape == (len(arrays), 2):
                options = replace(options, quantization=pairs[kept].tolist())
        arrays = [arrays[index] for index in kept]
        head = setup.head_for(arrays, options.layout)
        # The shape of decoded rows would also fit a head of one level.
        layout = options.layout or ("decoded" if setup.expects_rows else None)
        outputs = read_outputs(head, arrays, layout, False, options.quantization, options.size)
        input_wh = outputs.known_input_wh or setup.input_size(None)
        outputs = _with_value_range(outputs, options)
        check_activation(head, outputs)
        if outputs.decoded and setup.head:
            _check_rows(head, arrays[0].shape[-2], input_wh)
        elif outputs.decoded:
            _check_centres(outputs, input_wh)
        n_images = len(outputs.levels[0].stored)
        return cls(head, kept, options, input_wh, outputs.layout, outputs.activated, n_images)

    def detect(self, arrays: Sequence[Array], image_wh: Any) -> list[Detections]:
        return self.head.detect(
            [arrays[index] for index in self.kept],
            conf_thresh=self.options.conf_thresh,
            nms_thresh=self.options.nms_thresh,
            image_wh=image_wh,
            letterbox=self.options.resize == "letterbox",
            layout=self.layout,
            activated=self.activated,
            quantization=self.options.quantization,
            input_size=self.input_wh,
        )


def _check_rows(head: Head, n_rows: int, input_wh: tuple[int, int]) -> None:
    """With a wrong input size, decoded rows would give wrong boxes and no error."""
    if n_rows != (expected := sum(slot_counts(head, input_wh))):
        raise AnchorkitError(
            f"the output has {n_rows:,} rows, but an input of {input_wh[0]}x{input_wh[1]} gives "
            f"{expected:,}; pass the {argument('size')} that the model ran at, and outputs from "
            "before NMS"
        )


def _check_centres(outputs: Outputs, input_wh: tuple[int, int]) -> None:
    """Without a head the number of rows is unknown, but their centres must cover the input."""
    (rows,) = outputs.levels
    span = 2 * rows.real(rows.stored[0, :2, 0]).mean(axis=1)
    w, h = span * input_wh if outputs.layout == "decoded_fractions" else span
    if not np.allclose((w, h), input_wh, rtol=0, atol=_SPAN_SLACK_PX):
        raise AnchorkitError(
            f"the output's rows spread over about {w:.0f}x{h:.0f} pixels, not an input of "
            f"{input_wh[0]}x{input_wh[1]}; expected YOLOv5's decoded rows, and the "
            f"{argument('size')} that the model ran at"
        )


def _with_value_range(outputs: Outputs, options: DecodeOptions) -> Outputs:
    """`outputs` with the unit or the activation that its values show, unless the caller gave it."""
    if not outputs.decoded:
        activated = _activation(outputs) if options.activated is None else options.activated
        return outputs._replace(activated=activated)
    (rows,) = outputs.levels
    is_fractions = 0 < rows.real(rows.stored[0, 0]).max() <= MAX_FRACTION
    layout: OutputLayout = "decoded_fractions" if is_fractions else "decoded"
    return outputs._replace(layout=options.layout or layout)


def _activation(outputs: Outputs) -> Activated:
    """Logits are negative for background and for boxes smaller than their anchor. No sigmoid is."""

    def is_ever_negative(fields: int | slice) -> bool:
        # A quantised probability can miss 0 by a step.
        return any(
            level.real(level.stored[:, fields]).min() < -(level.quantization or (0,))[0]
            for level in outputs.levels
        )

    if is_ever_negative(OBJECTNESS):
        return False
    return "except_wh" if is_ever_negative(slice(2, 4)) else True
