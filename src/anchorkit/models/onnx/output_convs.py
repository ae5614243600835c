"""The shapes of a graph's last convolutions, which give the strides."""

from __future__ import annotations

import math
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import helper, shape_inference

from anchorkit.models.onnx.graph import ImageInput, image_inputs, onnx_errors, shape_of
from anchorkit.models.onnx.run_subgraph import Feed, nodes_before, run_nodes, standalone

_SMALL_TENSOR = 64  # shapes, axes and scales, whose values shape inference reads


class OutputConv(NamedTuple):
    """The output of one of the last convolutions."""

    name: str
    element_type: int
    channels: int
    stride: int  # 0 unless it is a grid over the input


def find_output_convs(
    model: onnx.ModelProto, folder: Path, names: list[str], image: ImageInput, wh: tuple[int, int]
) -> list[OutputConv]:
    """The tensors `names`, finest first, for an input of `wh`."""
    first = image_inputs(model.graph)[0]
    image_feed = Feed(first.name, first.type.tensor_type.elem_type, image.shape(wh))
    nodes = nodes_before(model.graph, names)
    found = _inferred(model, folder, nodes, image_feed)
    if not found.keys() >= set(names):
        # Inference stops at a size that the graph computes, as for the padding in YOLOv3-tiny.
        found = {
            name: Feed(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in run_nodes(model, folder, nodes, [image_feed], names).items()
        }
    return sorted((_output_conv(found[name], wh) for name in names), key=lambda each: each.stride)


def _inferred(
    model: onnx.ModelProto, folder: Path, nodes: list[onnx.NodeProto], image_feed: Feed
) -> dict[str, Feed]:
    """The tensors whose shapes follow from the input's. No weights are copied."""
    constants = model.graph.initializer
    small = [tensor for tensor in constants if math.prod(tensor.dims) <= _SMALL_TENSOR]
    large = [tensor for tensor in constants if math.prod(tensor.dims) > _SMALL_TENSOR]
    with onnx_errors():
        weights = [Feed(each.name, each.data_type, tuple(each.dims)).info for each in large]
        graph = helper.make_graph(nodes, "shapes", [image_feed.info, *weights], [], small)
        inferred = shape_inference.infer_shapes(standalone(graph, model, folder))
    return {
        value.name: Feed(value.name, value.type.tensor_type.elem_type, shape)
        for value in inferred.graph.value_info
        if (shape := shape_of(value)) and all(shape)
    }


def _output_conv(tensor: Feed, input_wh: tuple[int, int]) -> OutputConv:
    if len(tensor.shape) != 4 or not all(tensor.shape):
        return OutputConv(tensor.name, tensor.element_type, channels=0, stride=0)
    _, channels, rows, columns = tensor.shape
    stride = input_wh[0] // columns
    is_grid = (columns * stride, rows * stride) == input_wh
    return OutputConv(tensor.name, tensor.element_type, channels, stride if is_grid else 0)
