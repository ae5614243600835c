"""Reads the head of an ONNX export. A graph cut at the convolutions gives only a part of it."""

from __future__ import annotations

import ast
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from anchorkit.errors import ModelError, Problem
from anchorkit.models.model import (
    ANCHOR_FREE,
    Model,
    check_has_anchors,
    extra_outputs,
    head_outputs,
    listed_names,
)
from anchorkit.models.onnx.decode_subgraph import DecodeSubgraph
from anchorkit.models.onnx.graph import ImageInput, image_inputs, load_graph, shape_of
from anchorkit.models.onnx.output_convs import OutputConv, find_output_convs
from anchorkit.models.onnx.recover_anchors import recover_head

_DEFAULT_WH = (640, 640)  # for a graph that takes any size: a multiple of every stock stride
_MIN_CHANNELS = 6  # a box, objectness and one class
_MAX_NAMES_LENGTH = 1 << 20
_FIX = "take them from the checkpoint that it was exported from"
_CUT = f"the graph is cut at the convolutions, so it holds no anchors; {_FIX}"
_UNREADABLE = (
    "the graph decodes its boxes, but not in a way that shows its anchors. Either the model is "
    f"anchor-free, or quantisation hides the anchors; then {_FIX}"
)


def read_export(path: Path) -> Model:
    proto = load_graph(path)
    image = ImageInput.from_shapes([shape_of(value) for value in image_inputs(proto.graph)])
    outputs = proto.graph.output
    kept = [outputs[index].name for index in head_outputs([len(shape_of(v)) for v in outputs])]
    subgraph = DecodeSubgraph(proto, path.parent, kept)
    run_wh = image.size_wh or _DEFAULT_WH
    convs = find_output_convs(proto, path.parent, subgraph.convolutions, image, run_wh)
    _check_anchor_based(convs)
    input_wh = image.size_wh or _traced_size(subgraph, convs[0].stride)
    partial_model = Model(
        path=path,
        format="onnx",
        head=None,
        strides=tuple(conv.stride for conv in convs),
        classes=None,
        input_size=input_wh,
    )
    names = _class_names(proto)
    model = _with_head(partial_model, subgraph, convs, image.batch or 1)
    classes = model.classes or len(names) or None
    return replace(model, classes=classes, class_names=names if len(names) == classes else ())


def _check_anchor_based(convs: list[OutputConv]) -> None:
    """An anchor-based head ends in one convolution a level, which predicts all of a slot."""
    strides = [conv.stride for conv in convs]
    is_split = len(set(strides)) < len(strides)
    if not convs or is_split or any(c.channels < _MIN_CHANNELS or not c.stride for c in convs):
        raise ModelError(
            f"the graph does not end in one convolution for each level, as YOLOv2 to v5 and v7 "
            f"do. {ANCHOR_FREE}"
        )


def _traced_size(subgraph: DecodeSubgraph, finest_stride: int) -> tuple[int, int] | None:
    """YOLOv7's `--dynamic` takes any input size, but keeps the grids of the size it traced."""
    grids = [
        s[2:4] for s in subgraph.constant_shapes() if len(s) == 5 and s[4] == 2 and s[2] * s[3] > 1
    ]
    if not grids:
        return None
    rows, columns = max(grids)
    return columns * finest_stride, rows * finest_stride


def _with_head(
    model: Model, subgraph: DecodeSubgraph, convs: list[OutputConv], batch: int
) -> Model:
    w, h = model.input_size or _DEFAULT_WH
    at_zero = subgraph.run(convs, (batch, h, w), logit=0)
    if not subgraph.decodes:
        shapes = [at_zero[name].shape for name in subgraph.outputs if name in at_zero]
        classes = [s[-1] - 5 for s in shapes if len(s) == 5 and s[-1] >= _MIN_CHANNELS]
        return _without_head(replace(model, classes=classes[0] if classes else None), _CUT)
    at_one = subgraph.run(convs, (batch, h, w), logit=1)
    for name, rows in at_zero.items():
        if rows.ndim == 3 and rows.size and rows.shape[2] >= _MIN_CHANNELS:
            zeros, ones = np.array([rows[0], at_one[name][0]], dtype=np.float64)
            if head := recover_head(zeros, ones, convs, (w, h)):
                check_has_anchors(head)
                problems = extra_outputs(model.path, rows.shape[2], head.classes)
                return replace(
                    model, head=head, strides=head.strides, classes=head.classes, problems=problems
                )
    return _without_head(model, _UNREADABLE)


def _without_head(model: Model, message: str) -> Model:
    return replace(model, problems=(Problem("no_anchors", message, str(model.path)),))


def _class_names(proto: onnx.ModelProto) -> tuple[str, ...]:
    """YOLOv5 records them as the text of a Python dict or list."""
    text = next((entry.value for entry in proto.metadata_props if entry.key == "names"), "")
    try:
        return listed_names(ast.literal_eval(text[:_MAX_NAMES_LENGTH]))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return ()
