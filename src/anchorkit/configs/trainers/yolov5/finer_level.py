"""The layers of a new finest level, such as P2, copied from those of the present one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from anchorkit.configs.network import feeding
from anchorkit.configs.trainers.yolov5.costs import takes_channels
from anchorkit.configs.trainers.yolov5.layers import Layer, LayerGraph
from anchorkit.configs.trainers.yolov5.modules import is_block_variant, stock_step


class CannotAddError(Exception):
    """The reason, to end a sentence with."""


def finer_level(graph: LayerGraph, strides: Sequence[float], first_index: int) -> list[Layer]:
    """Upsampling, a join with the backbone, and the finest level's block at half the width.

    Args:
        graph: Its detection layer reads the finest level first.
        strides: Of its layers.
        first_index: The number of the first new layer.
    """
    output = graph.detect.sources[0]
    join, *block = _block(graph, output)
    upsample = replace(
        join,
        index=first_index,
        sources=(output,),
        module="nn.Upsample",
        arguments=["None", 2, "nearest"],
    )
    sources = first_index, _backbone_output(graph, strides, strides[output] / 2)
    numbers = {layer.index: first_index + 1 + i for i, layer in enumerate([join, *block])}
    copies = [
        replace(
            layer,
            index=numbers[layer.index],
            sources=tuple(numbers[source] for source in layer.sources),
            arguments=layer.arguments if layer.module == "Concat" else _narrower(layer),
        )
        for layer in block
    ]
    return [upsample, replace(join, index=first_index + 1, sources=sources), *copies]


def _block(graph: LayerGraph, output: int) -> list[Layer]:
    """The layers from the last join of the top-down path to `output`."""
    sources = [layer.sources for layer in graph.layers]
    ends = [
        layer.index
        for layer in graph.layers
        if layer.module == "Concat"
        and any(graph.layers[source].module == "nn.Upsample" for source in layer.sources)
    ]
    join = max(feeding(sources, [output]).intersection(ends), default=None)
    if join is None:
        raise CannotAddError("the finest level has no nn.Upsample and Concat to copy")
    sources[join] = ()
    block = sorted(feeding(sources, [output]))
    if block[0] != join:
        raise CannotAddError("the finest level's block also reads other layers")
    return [graph.layers[index] for index in block]


def _narrower(layer: Layer) -> list[object]:
    channels, rest = layer.argument(0), layer.arguments[1:]
    is_simple = is_block_variant(layer) and all(isinstance(value, bool) for value in rest)
    if not (type(channels) is int and (takes_channels(layer) or is_simple)):
        raise CannotAddError(f"the arguments of {layer.module}, in the finest level, are not known")
    return [channels // 2, *rest]


def _backbone_output(graph: LayerGraph, strides: Sequence[float], stride: float) -> int:
    """The last layer of that stride which all of the later backbone goes through."""
    backbone = [layer for layer in graph.layers if layer.in_backbone]
    found = None
    for layer in backbone:
        if stock_step(layer) is None and not is_block_variant(layer):
            raise CannotAddError(
                f"the code of {layer.module} is not known, nor which layer has stride {stride:g}"
            )
        if strides[layer.index] > stride:
            break
        later = backbone[layer.index + 1 :]
        if strides[layer.index] == stride and all(min(x.sources) >= layer.index for x in later):
            found = layer.index
    if found is None:
        raise CannotAddError(f"the backbone has no layer of stride {stride:g}")
    return found
