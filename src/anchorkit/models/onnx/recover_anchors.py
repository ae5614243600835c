"""Recovers a head from the rows that a graph outputs for known logits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anchorkit.geometry.arrays import Floats, sigmoid
from anchorkit.head import Flavour, Head
from anchorkit.head.coding import size_factor
from anchorkit.models.model import head_from_levels, same_anchors
from anchorkit.models.onnx.output_convs import OutputConv


def recover_head(
    at_zero: Floats, at_one: Floats, convs: Sequence[OutputConv], input_wh: tuple[int, int]
) -> Head | None:
    """From one image's rows (slots, fields) for logits of 0, and for logits of 1.

    None unless every row is a YOLO slot: centred in its cell, with one of its level's anchors.
    """
    classes = int(np.isclose(at_zero[0, 5:], 0.5).sum())
    if not (classes and np.isfinite([at_zero, at_one]).all() and np.allclose(at_zero[:, 4], 0.5)):
        return None
    unit = np.tile(input_wh, 2) if at_zero[:, :2].max() < 1 else np.ones(4)
    boxes_px, at_one_px = at_zero[:, :4] * unit, at_one[:, :4] * unit
    channels = {conv.stride: conv.channels for conv in convs}
    anchors, first_rows, start = {}, {}, 0
    while start < len(boxes_px):
        stride = round(2 * boxes_px[start, 0])
        n_anchors = channels.pop(stride, 0) // at_zero.shape[1]
        level = _level_anchors(boxes_px[start:], n_anchors, stride, input_wh) if n_anchors else None
        if level is None:
            return None
        anchors[stride], first_rows[stride] = level, start
        start += n_anchors * (input_wh[0] // stride) * (input_wh[1] // stride)
    strides = sorted(anchors)
    firsts = [first_rows[stride] for stride in strides]
    levels = [anchors[stride] for stride in strides]
    return _matching_head(levels, strides, classes, boxes_px[firsts], at_one_px[firsts])


def _level_anchors(
    boxes_px: Floats, n_anchors: int, stride: int, input_wh: tuple[int, int]
) -> Floats | None:
    """(A, 2) from the level that `boxes_px` starts with."""
    rows, columns = input_wh[1] // stride, input_wh[0] // stride
    level = boxes_px[: n_anchors * rows * columns]
    if len(level) < n_anchors * rows * columns:
        return None
    centres_px = (np.indices((rows, columns))[::-1].reshape(2, -1).T + 0.5) * stride
    # torch's exports go anchor by anchor, TensorFlow's cell by cell.
    for planes in level.reshape(n_anchors, -1, 4), level.reshape(-1, n_anchors, 4).swapaxes(0, 1):
        anchors = planes[:, :1, 2:]
        expected = np.concatenate(np.broadcast_arrays(centres_px, anchors), axis=2)
        if same_anchors(planes, expected):
            return anchors[:, 0].astype(np.float32).astype(np.float64)
    return None


def _matching_head(
    anchors: list[Floats], strides: list[int], classes: int, at_zero: Floats, at_one: Floats
) -> Head | None:
    """The head whose formulas move each level's box from `at_zero` to `at_one`, (levels, 4)."""
    logit = np.ones(1)
    scale_x_y = ((at_one[:, 0] - at_zero[:, 0]) / strides / (sigmoid(logit) - 0.5)).round(2)
    for squared in (True, False):
        if np.allclose(at_one[:, 2:], at_zero[:, 2:] * size_factor(logit, squared), rtol=0.01):
            flavour: Flavour = "v5" if squared else "v3"
            if not (scale_x_y == (2 if squared else 1)).all():
                flavour = "v4"
            options = {"scale_x_y": scale_x_y, "new_coords": squared and flavour == "v4"}
            return head_from_levels(flavour, anchors, strides, classes=classes, **options)
    return None
