"""The stock modules of YOLOv5, YOLOv7, YOLOv9 and Ultralytics: their grids and their costs.

Forks' modules do not belong here: `strides.py` works them out from the graph.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from math import ceil, gcd
from typing import NamedTuple

from anchorkit.configs.network import Outputs
from anchorkit.configs.trainers.model_yaml.layers import IMAGE, PLAIN_HEADS, Layer, LayerGraph
from anchorkit.detector.assigners.region import REG_MAX

YOLOV7_MODULES = frozenset(
    {"IDetect", "IAuxDetect", "IBin", "IKeypoint", "MP", "SPPCSPC", "ReOrg", "DownC"}
)
_JOINS = frozenset({"concat", "chuncat", "shortcut", "add", "sum"})
"""Modules, in lower case, whose inputs and output all have one grid."""

# Their arguments start with channels, kernel and stride.
_CONVOLUTIONS = {
    *("Conv", "DWConv", "GhostConv", "RepConv", "RepConv_OREPA", "RobustConv", "CrossConv"),
    *("MixConv2d", "GhostBottleneck", "Ghost", "Focus", "nn.Conv2d", "SCDown"),
}
_TRANSPOSED = {"nn.ConvTranspose2d", "DWConvTranspose2d"}
# Module: where its step stands among its arguments, and the default.
_SHRINKING = {"Contract": (0, 2), "MP": (0, 2), "SP": (1, 1), "DownC": (2, 2)}
_GROWING = {"nn.Upsample": (1, None), "Expand": (0, 2)}
_HALVING = {"ReOrg", "ADown", "AConv"}
_POOLS = {"nn.MaxPool2d", "nn.AvgPool2d"}
_SAME_GRID = {
    *("Bottleneck", "BottleneckCSP", "C3", "C3x", "C3TR", "C3SPP", "C3Ghost", "SPP", "SPPF"),
    *("SPPCSPC", "Foldcut", "ImplicitA", "ImplicitM", "C2", "C2f", "C3k2", "C2PSA"),
    *("nn.ZeroPad2d", "nn.BatchNorm2d", "nn.Identity"),
    *("Silence", "CBLinear", "CBFuse", "RepNCSPELAN4", "SPPELAN"),
}
_MAX_KERNEL = 15
_BLOCK_NAME = re.compile(r"^C[23]|CSP|SPP")


def stock_step(layer: Layer) -> float | None:
    """Output stride over input stride, for one repeat. None if the module is not a stock one.

    A stock name with arguments that the stock module would not take is a fork's own module.
    """
    module = layer.module
    if module == "Bottleneck" and layer.argument(1) == 2:
        # ResNet's, with a stride where the stock one has a switch.
        return None
    if module in _SAME_GRID or module.lower() in _JOINS:
        return 1
    if module in _HALVING:
        return 2
    if module in _POOLS:
        return _positive(layer.argument(1, layer.argument(0)))
    if module in _SHRINKING:
        return _positive(layer.argument(*_SHRINKING[module]))
    if module in _GROWING:
        step = _positive(layer.argument(*_GROWING[module]))
        return step and 1 / step
    if module not in _CONVOLUTIONS and module not in _TRANSPOSED:
        return None
    step = _positive(layer.argument(2, 1))
    if step is None or _has_other_arguments(layer):
        return None
    return 1 / step if module in _TRANSPOSED else step * (2 if module == "Focus" else 1)


def grid_sources(layer: Layer) -> tuple[int, ...]:
    """The inputs of a stock module that its step starts from."""
    if layer.module == "CBFuse":
        return layer.sources[-1:]
    return layer.sources if layer.module.lower() in _JOINS else layer.sources[:1]


def _has_other_arguments(layer: Layer) -> bool:
    """Whether a convolution's arguments are not channels, kernel and stride, in that order."""
    kernel = _positive(layer.argument(1)) or 1
    if layer.module in ("Conv", "nn.Conv2d", *_TRANSPOSED):
        return kernel > _MAX_KERNEL
    is_kernel_for_stride = layer.argument(2) in (3, 5, 7)
    is_stride_for_kernel = layer.arguments[1:] == [2]
    has_hidden_width = layer.module == "GhostBottleneck" and len(layer.arguments) > 3
    return kernel > _MAX_KERNEL or is_kernel_for_stride or is_stride_for_kernel or has_hidden_width


def is_plain(layer: Layer) -> bool:
    """Whether none of its arguments looks like a stride."""
    return not any(type(value) is int and value in (2, 4) for value in layer.arguments)


def is_like_strided_conv(layer: Layer) -> bool:
    """Whether its arguments are channels, a kernel and a stride of 2."""
    return layer.arguments[1:] in ([3, 2], [5, 2], [7, 2])


def is_block_variant(layer: Layer) -> bool:
    """Variants of the stock blocks are named after them, and keep the grid as they do."""
    return bool(layer.index and _BLOCK_NAME.search(layer.module) and is_plain(layer))


def _positive(value: object) -> float | None:
    return value if isinstance(value, int | float) and 1e-3 < value < 1e3 else None


# Costs are multiply-adds for one cell of a module's output. Like the trainers' own count of a fused
# model, they cover the convolutions only.


class Dialect(NamedTuple):
    """What one trainer makes of a model YAML.

    Attributes:
        heads: Its detection layers that work with any number of levels.
        head_costs: The cost of a cell of each level, from their channels. None if it is not known.
    """

    heads: Collection[str]
    head_costs: Callable[[LayerGraph, list[int], Outputs], list[int] | None]


def _conv(c1: int, c2: int, _: int, layer: Layer) -> float:
    return float(c1 * c2 * layer.argument(1, 1) ** 2 / layer.argument(4, 1))


def _ghost(c1: float, c2: float, kernel: int = 1) -> float:
    return (c1 * kernel**2 + 25) * c2 / 2


def _csp(c1: float, c2: float, inner: float, expansion: float = 0.5) -> float:
    """Two 1x1 convolutions in and one out, around blocks that cost `inner`."""
    return 2 * c2 * expansion * (c1 + c2) + inner


def _c3(c1: int, c2: int, n: int, layer: Layer) -> float:
    expansion = layer.argument(3, 0.5)
    return _csp(c1, c2, n * 10 * (c2 * expansion) ** 2, expansion)


def _c2f(c1: int, c2: int, n: int, hidden: float, block: float) -> float:
    return 2 * c1 * hidden + (2 + n) * hidden * c2 + n * block


def _c3k2(c1: int, c2: int, n: int, layer: Layer) -> float:
    hidden = c2 * layer.argument(2, 0.5)
    plain = 9 * hidden**2
    return _c2f(c1, c2, n, hidden, _csp(hidden, hidden, plain) if layer.argument(1) else plain)


def _down_c(c1: int, c2: int, _: int, layer: Layer) -> float:
    return float(c1 * c1 * layer.argument(2, 2) ** 2 + 5 * c1 * c2)


# From input channels, output channels and repeats.
_BLOCKS: dict[str, Callable[[int, int, int, Layer], float]] = {
    "BottleneckCSP": lambda c1, c2, n, x: _c3(c1, c2, n, x) + c2**2 / 4,
    "C3": _c3,
    "C3Ghost": lambda c1, c2, n, _: _csp(
        c1, c2, n * (_ghost(c2 / 2, c2 / 4) + _ghost(c2 / 4, c2 / 2))
    ),
    "C2": lambda c1, c2, n, _: _csp(c1, c2, n * 4.5 * c2**2),
    "C2f": lambda c1, c2, n, _: _c2f(c1, c2, n, c2 / 2, 4.5 * c2**2),
    "C3k2": _c3k2,
    "C2PSA": lambda c1, c2, n, _: _csp(c1, c2, n * (7 * c2 / 2 + 9) * c2 / 2),
    "SPPCSPC": lambda c1, c2, n, _: _csp(c1, c2, 23 * c2**2, 1),
    "DownC": _down_c,
}
# These are repeated by running one after another.
_SINGLE: dict[str, Callable[[int, int, int, Layer], float]] = {
    "Conv": _conv,
    "nn.Conv2d": lambda c1, c2, _, x: c1 * c2 * x.argument(1, 1) ** 2,
    "DWConv": lambda c1, c2, _, x: c1 * c2 * x.argument(1, 1) ** 2 / gcd(c1, c2),
    "Focus": lambda c1, c2, n, x: _conv(4 * c1, c2, n, x),
    "GhostConv": lambda c1, c2, _, x: _ghost(c1, c2, x.argument(1, 1)),
    "RepConv": lambda c1, c2, _, x: 9 * c1 * c2 / x.argument(4, 1),
    "Bottleneck": lambda c1, c2, _, x: (c1 + 9 * c2) * c2 / 2,
    "SPP": lambda c1, c2, _, x: c1 / 2 * (c1 + (len(x.argument(1, (5, 9, 13))) + 1) * c2),
    "SPPF": lambda c1, c2, _, x: c1 / 2 * (c1 + 4 * c2),
}
_FREE = {
    *("nn.Upsample", "nn.MaxPool2d", "nn.AvgPool2d", "nn.ZeroPad2d", "nn.BatchNorm2d"),
    *("nn.Identity", "MP", "SP", "Shortcut"),
}
_INTO_CHANNELS = {"ReOrg", "Contract", "Expand"}


def takes_channels(layer: Layer) -> bool:
    """Whether it is a stock module whose first argument is its number of output channels."""
    return layer.module in _BLOCKS or layer.module in _SINGLE


def flops_per_pixel(
    graph: LayerGraph, strides: Sequence[float], dialect: Dialect, outputs: Outputs
) -> float | None:
    """`strides` are those of the layers. None if a module's cost is not known."""
    channels = {IMAGE: 3}
    total = 0.0
    for layer, stride in zip(graph.layers, strides, strict=False):
        try:
            cost = _layer_cost(graph, layer, [channels[source] for source in layer.sources])
        except (TypeError, ValueError, ArithmeticError):
            # Arguments that are not numbers: a fork's own module under a stock name.
            return None
        if cost is None or not (cost[0] > 0 and cost[1] >= 0):
            return None
        channels[layer.index] = cost[0]
        total += cost[1] / stride**2
    heads = dialect.head_costs(graph, [channels[i] for i in graph.detect.sources], outputs)
    if heads is None or graph.detect is not graph.layers[-1]:
        return None
    levels = zip(heads, graph.detect.sources, strict=True)
    return 2 * (total + sum(cost / strides[source] ** 2 for cost, source in levels))


def _layer_cost(graph: LayerGraph, layer: Layer, inputs: list[int]) -> tuple[int, float] | None:
    """Its output channels, and its cost."""
    module, c1, step = layer.module, inputs[0], stock_step(layer)
    if step is None:
        return None
    if module == "Concat":
        return sum(inputs), 0
    if module in _FREE or module in _INTO_CHANNELS:
        return (c1 if module in _FREE else round(c1 * step**2)), 0
    if not takes_channels(layer):
        return None
    c2 = ceil(min(layer.argument(0), graph.scale.max_channels) * graph.scale.width / 8) * 8
    n = graph.repeats(layer)
    if module == "C3k2" and graph.scale.letter in ("m", "l", "x"):
        layer = replace(layer, arguments=[c2, True, *layer.arguments[2:]])
    if module in _BLOCKS:
        return c2, _BLOCKS[module](c1, c2, n, layer)
    return c2, _SINGLE[module](c1, c2, 1, layer) + (n - 1) * _SINGLE[module](c2, c2, 1, layer)


def anchor_head(graph: LayerGraph, inputs: list[int], outputs: Outputs) -> list[int] | None:
    """One 1x1 convolution for each level."""
    costs = [c1 * outputs.anchors * (outputs.classes + 5) for c1 in inputs]
    return costs if graph.detect.module in PLAIN_HEADS else None


def decoupled_head(graph: LayerGraph, inputs: list[int], outputs: Outputs) -> list[int] | None:
    """A branch for boxes and one for classes. YOLO11 made the second one depthwise."""
    if graph.detect.module != "Detect":
        return None
    box = max(inputs[0] // 4, 4 * REG_MAX)
    cls = max(inputs[0], min(outputs.classes, 100))
    is_depthwise = any(layer.module == "C3k2" for layer in graph.layers)
    return [
        box * (9 * (c1 + box) + 4 * REG_MAX)
        + (c1 + cls) * (9 + cls if is_depthwise else 9 * cls)
        + cls * outputs.classes
        for c1 in inputs
    ]
