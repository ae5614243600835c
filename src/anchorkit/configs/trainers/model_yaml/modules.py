"""The stock modules of YOLOv5, YOLOv7, YOLOv9 and Ultralytics: their grids and their costs.

Forks' modules do not belong here: `strides.py` works them out from the graph.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from math import gcd
from typing import NamedTuple, TypeAlias

from anchorkit.configs.network import Flops, Outputs
from anchorkit.configs.trainers.model_yaml.layers import (
    IMAGE,
    PLAIN_HEADS,
    STOCK_HEADS,
    Layer,
    LayerGraph,
)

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
    *("PSA", "C2fCIB", "A2C2f", "ELAN1"),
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


def is_like_plain_conv(layer: Layer) -> bool:
    """Whether its arguments are channels, a kernel and a stride of 1."""
    return layer.argument(1) in (1, 3, 5, 7) and layer.argument(2) == 1 and is_plain(layer)


def is_block_variant(layer: Layer) -> bool:
    """Variants of the stock blocks are named after them, and keep the grid as they do."""
    return bool(layer.index and _BLOCK_NAME.search(layer.module) and is_plain(layer))


def _positive(value: object) -> float | None:
    return value if isinstance(value, int | float) and 1e-3 < value < 1e3 else None


# Costs are multiply-adds for one cell of a module's output. Like the trainers' own count of a fused
# model, they cover the convolutions and attention.

_Cost: TypeAlias = Callable[[int, int, int, Layer], float]
"""From input channels, output channels and repeats."""


class Dialect(NamedTuple):
    """What one trainer makes of a model YAML.

    Attributes:
        heads: Its detection layers that work with any number of levels.
        box_heads: Those that do not depend on which level is the finest.
        light_heads: Those with too few weights to be worth keeping when levels are dropped.
        head_costs: The cost of a cell of each level, from their channels. None if it is not known.
        own_costs: For the modules that differ from YOLOv5's of the same name.
        size_comment: How the comment that records the input size starts.
    """

    heads: Collection[str]
    box_heads: Collection[str]
    light_heads: Collection[str]
    head_costs: Callable[[LayerGraph, list[int], Outputs], list[float] | None]
    own_costs: Mapping[str, _Cost]
    size_comment: str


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


def _psa(channels: float) -> float:
    """The convolutions of one block of attention."""
    return (7 * channels + 9) * channels


def _c3k2(c1: int, c2: int, n: int, layer: Layer) -> float:
    hidden = c2 * layer.argument(2, 0.5)
    plain = 9 * hidden**2
    if layer.argument(3):
        return _c2f(c1, c2, n, hidden, plain + _psa(hidden))
    return _c2f(c1, c2, n, hidden, _csp(hidden, hidden, plain) if layer.argument(1) else plain)


def _a2c2f(c1: int, c2: int, n: int, layer: Layer) -> float:
    hidden = c2 / 2
    attending = 2 * hidden * ((4 + 2 * layer.argument(4, 2)) * hidden + 49)
    block = attending if layer.argument(1, True) else _csp(hidden, hidden, 9 * hidden**2)
    return float(hidden * (c1 + (1 + n) * c2) + n * block)


def _attention(c2: int, n: int, layer: Layer) -> float:
    """The cost for each pair of cells, which grows with the square of the input's area."""
    if layer.module == "A2C2f" and layer.argument(1, True):
        return float(2 * n * c2 / layer.argument(2, 1))
    if layer.module == "C3k2" and layer.argument(3):
        return float(1.5 * n * c2 * layer.argument(2, 0.5))
    return 0.75 * n * c2 if layer.module in ("PSA", "C2PSA") else 0


def _wide_bottleneck(c1: int, c2: int, _: int, layer: Layer) -> float:
    """Ultralytics' Bottleneck starts with a 3x3 convolution, where YOLOv5's has a 1x1."""
    return 9 * (c1 + c2) * c2 / 2


def _wide_bottleneck_csp(c1: int, c2: int, n: int, layer: Layer) -> float:
    return _csp(c1, c2, (4.5 * n + 0.25) * c2**2)


def _down_c(c1: int, c2: int, _: int, layer: Layer) -> float:
    return float(c1 * c1 * layer.argument(2, 2) ** 2 + 5 * c1 * c2)


_BLOCKS: dict[str, _Cost] = {
    "BottleneckCSP": lambda c1, c2, n, x: _c3(c1, c2, n, x) + c2**2 / 4,
    "C3": _c3,
    "C3Ghost": lambda c1, c2, n, _: _csp(
        c1, c2, n * (_ghost(c2 / 2, c2 / 4) + _ghost(c2 / 4, c2 / 2))
    ),
    "C2": lambda c1, c2, n, _: _csp(c1, c2, n * 4.5 * c2**2),
    "C2f": lambda c1, c2, n, _: _c2f(c1, c2, n, c2 / 2, 4.5 * c2**2),
    "C3k2": _c3k2,
    "C2PSA": lambda c1, c2, n, _: _csp(c1, c2, n * _psa(c2 / 2)),
    "C2fCIB": lambda c1, c2, n, x: _c2f(
        c1, c2, n, c2 / 2, c2 * (c2 + (58 if x.argument(2) else 18))
    ),
    "A2C2f": _a2c2f,
    "SPPCSPC": lambda c1, c2, n, _: _csp(c1, c2, 23 * c2**2, 1),
    "DownC": _down_c,
}
# These are repeated by running one after another.
_SINGLE: dict[str, _Cost] = {
    "Conv": _conv,
    "nn.Conv2d": lambda c1, c2, _, x: c1 * c2 * x.argument(1, 1) ** 2,
    "DWConv": lambda c1, c2, _, x: c1 * c2 * x.argument(1, 1) ** 2 / gcd(c1, c2),
    "Focus": lambda c1, c2, n, x: _conv(4 * c1, c2, n, x),
    "GhostConv": lambda c1, c2, _, x: _ghost(c1, c2, x.argument(1, 1)),
    "RepConv": lambda c1, c2, _, x: 9 * c1 * c2 / x.argument(4, 1),
    "Bottleneck": lambda c1, c2, _, x: (c1 + 9 * c2) * c2 / 2,
    "SPP": lambda c1, c2, _, x: c1 / 2 * (c1 + (len(x.argument(1, (5, 9, 13))) + 1) * c2),
    "SPPF": lambda c1, c2, _, x: c1 / 2 * (c1 + (x.argument(2, 3) + 1) * c2),
    "PSA": lambda c1, c2, _, x: _csp(c1, c2, _psa(c2 / 2)),
    "SCDown": lambda c1, c2, _, x: c2 * (c1 * x.argument(2) ** 2 + x.argument(1) ** 2),
}
_FREE = {
    *("nn.Upsample", "nn.MaxPool2d", "nn.AvgPool2d", "nn.ZeroPad2d", "nn.BatchNorm2d"),
    *("nn.Identity", "MP", "SP", "Shortcut"),
}
_INTO_CHANNELS = {"ReOrg", "Contract", "Expand"}


def takes_channels(layer: Layer) -> bool:
    """Whether it is a stock module whose first argument is its number of output channels."""
    return layer.module in _BLOCKS or layer.module in _SINGLE


def count_flops(
    graph: LayerGraph, strides: Sequence[float], dialect: Dialect, outputs: Outputs
) -> Flops | None:
    """`strides` are those of the layers. None if a module's cost is not known."""
    channels = {IMAGE: 3}
    per_pixel = per_pair = 0.0
    try:
        for layer, stride in zip(graph.layers, strides, strict=False):
            inputs = [channels[source] for source in layer.sources]
            found = _layer_cost(graph, dialect, layer, inputs)
            if found is None or found[0] <= 0 or min(found) < 0:
                return None
            channels[layer.index] = found[0]
            per_pixel += found[1] / stride**2
            per_pair += found[2] / stride**4
        heads = dialect.head_costs(graph, [channels[i] for i in graph.detect.sources], outputs)
    except (TypeError, ValueError, ArithmeticError):
        # Arguments that are not numbers: a fork's own module under a stock name.
        return None
    if heads is None or graph.detect is not graph.layers[-1]:
        return None
    levels = zip(heads, graph.detect.sources, strict=True)
    per_pixel += sum(cost / strides[source] ** 2 for cost, source in levels)
    return Flops(2 * per_pixel, 2 * per_pair)


def _layer_cost(
    graph: LayerGraph, dialect: Dialect, layer: Layer, inputs: list[int]
) -> tuple[int, float, float] | None:
    """Its output channels, its cost for each cell, and for each pair of cells."""
    module, c1, step = layer.module, inputs[0], stock_step(layer)
    if step is None:
        return None
    if module == "Concat":
        return sum(inputs), 0, 0
    if module in _FREE or module in _INTO_CHANNELS:
        return (c1 if module in _FREE else round(c1 * step**2)), 0, 0
    if not takes_channels(layer):
        return None
    c2, n = graph.channels(layer.argument(0)), graph.repeats(layer)
    # Ultralytics' parser changes these arguments for the larger scales.
    if module == "C3k2" and graph.scale.letter in ("m", "l", "x"):
        layer = replace(layer, arguments=[c2, True, *layer.arguments[2:]])
    if module == "A2C2f" and graph.scale.letter in ("l", "x"):
        layer = replace(layer, arguments=[*layer.arguments, True, 1.2])
    cost = dialect.own_costs.get(module) or _BLOCKS.get(module) or _SINGLE[module]
    if module in _BLOCKS:
        return c2, cost(c1, c2, n, layer), _attention(c2, n, layer)
    return c2, cost(c1, c2, 1, layer) + (n - 1) * cost(c2, c2, 1, layer), _attention(c2, n, layer)


def _anchor_head(graph: LayerGraph, inputs: list[int], outputs: Outputs) -> list[float] | None:
    """One 1x1 convolution for each level."""
    if graph.detect.module not in PLAIN_HEADS:
        return None
    return [c1 * outputs.anchors * (outputs.classes + 5) for c1 in inputs]


def _branched_head(graph: LayerGraph, inputs: list[int], outputs: Outputs) -> list[float] | None:
    """A branch for boxes, one for classes, and one for masks, keypoints or angles.

    A head that needs no NMS trains two copies of each branch, and runs one.
    """
    head, bins, classes = graph.detect, 4 * outputs.reg_max, outputs.classes
    if head.module not in ULTRALYTICS_DIALECT.heads:
        return None

    def branch(c1: int, width: int, values: int) -> float:
        return width * (9 * (c1 + width) + values)

    box, cls = max(16, inputs[0] // 4, bins), max(inputs[0], min(classes, 100))
    # Any of the newer modules makes the parser choose depthwise convolutions for the classes.
    is_depthwise = any(x.module in ("C3k2", "A2C2f", "C2fCIB", "v10Detect") for x in graph.layers)
    values = width = 0
    if head.module.startswith("Pose"):
        points, each = graph.model.at("kpt_shape") or head.argument(1)
        values, width = points * each, points * (each + 2 * (head.module == "Pose26"))
    elif not head.module.endswith("Detect"):
        values = width = head.argument(1)
    costs = [
        branch(c1, box, bins)
        + ((c1 + cls) * (9 + cls) + cls * classes if is_depthwise else branch(c1, cls, classes))
        + (values and branch(c1, max(inputs[0] // 4, width), values))
        for c1 in inputs
    ]
    if head.module.startswith("Segment"):
        # The prototype masks are made from the finest level, and end on a grid twice as fine.
        c1, masks = inputs[0], graph.channels(head.argument(2))
        costs[0] += masks * (9 * c1 + 40 * masks + 4 * values)
        if head.module == "Segment26":
            costs = [
                costs[0] + 9 * masks**2,
                *(a + c1 * b for a, b in zip(costs[1:], inputs[1:], strict=True)),
            ]
    return costs


YOLOV5_DIALECT = Dialect(
    heads=STOCK_HEADS,
    box_heads=PLAIN_HEADS,
    light_heads=PLAIN_HEADS,
    head_costs=_anchor_head,
    own_costs={},
    size_comment="# anchors for --img ",
)
_BOX_HEADS = ("Detect", "v10Detect", "Pose", "Pose26", "OBB", "OBB26")
ULTRALYTICS_DIALECT = Dialect(
    heads=(*_BOX_HEADS, "Segment", "Segment26"),
    box_heads=_BOX_HEADS,
    light_heads=(),
    head_costs=_branched_head,
    own_costs={"Bottleneck": _wide_bottleneck, "BottleneckCSP": _wide_bottleneck_csp},
    size_comment="# made for imgsz=",
)
