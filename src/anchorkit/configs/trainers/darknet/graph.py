"""Follows strides and channel counts through a cfg's layers."""

from __future__ import annotations

import re
from typing import NamedTuple

from anchorkit.configs.syntax.tree import MAX_NUMBER, Node
from anchorkit.configs.trainers.darknet.sections import Section

HEADS = {"yolo", "Gaussian_yolo", "region"}
CONVOLUTIONS = {"convolutional", "conv"}
_STRIDED = CONVOLUTIONS | {
    "crnn",
    "conv_lstm",
    "local",
    "maxpool",
    "max",
    "local_avgpool",
    "local_avg",
}
_POOLED_WHOLE = {"avgpool", "avg", "connected", "conn", "implicit", "implicit_add", "implicit_mul"}
_SAME_CHANNELS = {
    "activation",
    "batchnorm",
    "control_channels",
    "dropout",
    "shift_channels",
    "shortcut",
}
_SAME_GRID = (
    _SAME_CHANNELS
    | HEADS
    | {
        *(
            "contrastive",
            "cost",
            "crop",
            "detection",
            "empty",
            "gru",
            "history",
            "l2norm",
            "logistic",
        ),
        *("lrn", "lstm", "normalization", "rnn", "silence", "soft", "softmax"),
    }
)
_MOVING = _STRIDED | _POOLED_WHOLE | {"route", "scale_channels", "sam", "reorg", "reorg3d"}
_GROWING = re.compile("upsample|deconv|transpose")
# Nearly every backbone gets this coarse. One that seems not to has a step that went unseen.
_USUAL_BACKBONE_STRIDE = 32


class Output(NamedTuple):
    """A layer's output. `stride` is 0 where it has no grid; `convolution` sets its channels."""

    stride: float
    convolution: Section | None = None


def layer_outputs(layers: list[Section]) -> list[Output]:
    outputs: list[Output] = []
    for layer in layers:
        output = _output(layer, outputs)
        if output.stride > MAX_NUMBER:
            raise layer.title.error("the strides so far leave no cell of any input")
        outputs.append(output)
    unseen = [layer for layer in layers if is_unknown(layer) and not layer.get("stride")]
    is_too_fine = max((output.stride for output in outputs), default=0) < _USUAL_BACKBONE_STRIDE
    if unseen and (is_too_fine or unseen[0] is layers[0]):
        raise unseen[0].title.error(
            f"[{unseen[0].kind}] is not one of Darknet's sections, and it may shrink the grid; add "
            "stride=2 to it if it halves the grid, or stride=1 if it keeps it"
        )
    return outputs


def references(layer: Section, index: int) -> list[tuple[Node, int]]:
    """Each item that names an earlier layer, and that layer's number."""
    option = layer.get("layers" if layer.kind == "route" else "from")
    return [(item, _number(item, index)) for item in (option.value if option else ())]


def layer_sources(layer: Section, index: int) -> list[int]:
    """The numbers of the layers that it reads. The image is -1."""
    has_input = layer.kind != "route" and not layer.kind.startswith("implicit")
    return [index - 1] * has_input + [number for _, number in references(layer, index)]


def is_unknown(layer: Section) -> bool:
    return not (layer.kind in _SAME_GRID or layer.kind in _MOVING or _GROWING.search(layer.kind))


def _output(layer: Section, earlier: list[Output]) -> Output:
    previous = earlier[-1] if earlier else Output(1)
    kind = layer.kind
    # A fork's own section, such as [depthwise], states its stride as a convolution does.
    if kind in _STRIDED or is_unknown(layer):
        convolution = layer if kind in CONVOLUTIONS else None
        return Output(previous.stride * _step(layer), convolution)
    if kind == "route":
        return _route(layer, earlier)
    if kind in ("scale_channels", "sam"):
        return Output(_named(layer.need("from").value[0], earlier).stride)
    if _GROWING.search(kind):
        step = layer.whole("stride", 2 if "upsample" in kind else 1, -MAX_NUMBER) or 1
        return Output(previous.stride / step if step > 0 else previous.stride * -step)
    if kind in ("reorg", "reorg3d"):
        # With Darknet's default of 1 the layer would do nothing. YOLOR's bare [reorg] halves.
        step = layer.whole("stride", 2)
        return Output(previous.stride / step if layer.is_on("reverse") else previous.stride * step)
    if kind in _POOLED_WHOLE:
        return Output(0)
    return previous if kind in _SAME_CHANNELS or kind in HEADS else Output(previous.stride)


def _step(layer: Section) -> int:
    if layer.is_on("maxpool_depth"):
        return 1
    stride = layer.whole("stride", 1)
    step = layer.whole("stride_x", stride)
    if step != layer.whole("stride_y", stride):
        raise layer.title.error("stride_x and stride_y differ; only square cells are supported")
    return step


def _route(layer: Section, earlier: list[Output]) -> Output:
    option = layer.need("layers")
    joined = [_named(item, earlier) for item in option.value]
    if len({output.stride for output in joined}) > 1:
        strides = " and ".join(f"{output.stride:g}" for output in joined)
        raise option.error(f"this route joins layers of strides {strides}; expected one stride")
    is_whole_layer = len(joined) == 1 and layer.whole("groups", 1) == 1
    return joined[0] if is_whole_layer else Output(joined[0].stride)


def _named(item: Node, earlier: list[Output]) -> Output:
    return earlier[_number(item, len(earlier))]


def _number(item: Node, n_earlier: int) -> int:
    index = item.whole(-MAX_NUMBER)
    if not -n_earlier <= index < n_earlier:
        raise item.unexpected(f"one of the {n_earlier} layers before this one")
    return index % n_earlier
