"""What the stock modules and heads of a model YAML cost to run.

Costs are multiply-adds for one cell of a module's output. Like the trainers' own count of a fused
model, they cover the convolutions and attention.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import gcd, inf
from typing import TypeAlias

from anchorkit.configs.network import Flops, Outputs
from anchorkit.configs.trainers.model_yaml.layers import IMAGE, Layer, LayerGraph

_Cost: TypeAlias = Callable[[int, int, int, Layer], float]
"""From input channels, output channels and repeats."""


def _conv(c1: int, c2: int, _: int, layer: Layer) -> float:
    return float(c1 * c2 * layer.argument(1, 1) ** 2 / layer.argument(4, 1))


def _ghost(c1: float, c2: float, kernel: int = 1) -> float:
    return (c1 * kernel**2 + 25) * c2 / 2


def _csp(c1: float, c2: float, inner: float, expansion: float = 0.5) -> float:
    """Two 1x1 convolutions in and one out, around blocks that cost `inner`."""
    return 2 * c2 * expansion * (c1 + c2) + inner


def _c3(c1: int, c2: int, n: int, layer: Layer) -> float:
    expansion = layer.argument(3, 0.5)
    return _csp(c1, c2, n * (1 + 9 / layer.argument(2, 1)) * (c2 * expansion) ** 2, expansion)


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
    "DownC": lambda c1, c2, _, x: c1 * c1 * x.argument(2, 2) ** 2 + 5 * c1 * c2,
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
# Ultralytics' Bottleneck starts with a 3x3 convolution, where YOLOv5's has a 1x1.
_IN_ULTRALYTICS: dict[str, _Cost] = {
    "Bottleneck": lambda c1, c2, n, _: 4.5 * (c1 + c2) * c2,
    "BottleneckCSP": lambda c1, c2, n, _: _csp(c1, c2, (4.5 * n + 0.25) * c2**2),
}
# Later arguments, such as groups and expansion, change these modules in ways that are not counted.
_MAX_ARGUMENTS = {
    **dict.fromkeys(("C2PSA", "PSA"), 1),
    **dict.fromkeys(("Bottleneck", "BottleneckCSP", "C2", "C2f", "C3Ghost"), 2),
    **dict.fromkeys(("GhostConv", "C2fCIB"), 3),
    "C3k2": 4,
    "A2C2f": 5,
}
_FREE = {
    *("nn.Upsample", "nn.MaxPool2d", "nn.AvgPool2d", "nn.ZeroPad2d", "nn.BatchNorm2d"),
    *("nn.Identity", "MP", "SP", "Shortcut"),
}
_INTO_CHANNELS = {"ReOrg", "Contract", "Expand"}


def takes_channels(layer: Layer) -> bool:
    """Whether it is a stock module whose first argument is its number of output channels."""
    return layer.module in _BLOCKS or layer.module in _SINGLE


def count_flops(graph: LayerGraph, strides: Sequence[float], outputs: Outputs) -> Flops | None:
    """`strides` are those of the layers. None if a module's cost is not known."""
    is_known = graph.has_plain_head if graph.anchors else graph.has_stock_head
    if not is_known or graph.detect is not graph.layers[-1]:
        return None
    channels, per_pixel, per_pair = {IMAGE: 3}, 0.0, 0.0
    try:
        for layer, stride in zip(graph.layers, strides, strict=False):
            found = _layer_cost(graph, layer, [channels[source] for source in layer.sources])
            if found is None or found[0] <= 0 or min(found) < 0:
                return None
            channels[layer.index], per_cell, per_pair_of_cells = found
            per_pixel += per_cell / stride**2
            per_pair += per_pair_of_cells / stride**4
        heads = _head_costs(graph, [channels[i] for i in graph.detect.sources], outputs)
    except (TypeError, ValueError, ArithmeticError):
        # Arguments that are not numbers: a fork's own module under a stock name.
        return None
    levels = zip(heads, graph.detect.sources, strict=True)
    per_pixel += sum(cost / strides[source] ** 2 for cost, source in levels)
    return Flops(2 * per_pixel, 2 * per_pair)


def _layer_cost(
    graph: LayerGraph, layer: Layer, inputs: list[int]
) -> tuple[int, float, float] | None:
    """Its output channels, its cost for each cell, and for each pair of cells."""
    module, c1 = layer.module, inputs[0]
    if module == "Concat":
        return sum(inputs), 0, 0
    if layer.step and module in _FREE | _INTO_CHANNELS:
        return (c1 if module in _FREE else round(c1 * layer.step**2)), 0, 0
    is_counted = len(layer.arguments) <= _MAX_ARGUMENTS.get(module, inf)
    if not (layer.step and takes_channels(layer) and is_counted):
        return None
    c2, n = graph.channels(layer.argument(0)), graph.repeats(layer)
    # Ultralytics' parser changes these arguments for the larger scales.
    if module == "C3k2" and graph.scale.letter in ("m", "l", "x"):
        layer = replace(layer, arguments=[c2, True, *layer.arguments[2:]])
    if module == "A2C2f" and graph.scale.letter in ("l", "x"):
        layer = replace(layer, arguments=[*layer.arguments, True, 1.2])
    cost = (_BLOCKS | _SINGLE | ({} if graph.anchors else _IN_ULTRALYTICS))[module]
    if module in _BLOCKS:
        return c2, cost(c1, c2, n, layer), _attention(c2, n, layer)
    return c2, cost(c1, c2, 1, layer) + (n - 1) * cost(c2, c2, 1, layer), _attention(c2, n, layer)


def _head_costs(graph: LayerGraph, inputs: list[int], outputs: Outputs) -> list[float]:
    """For a cell of each level, whose channels are `inputs`.

    Ultralytics' heads have a branch for boxes, one for classes, and one for masks, keypoints or
    angles. A head that needs no NMS trains two copies of each branch, and runs one.
    """
    head, bins, classes = graph.detect, 4 * outputs.reg_max, outputs.classes
    if graph.has_plain_head:
        return [c1 * outputs.anchors * (classes + 5) for c1 in inputs]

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
            # It first brings the other levels to the channels of the finest, and adds them.
            added = [9 * masks**2, *(c1 * channels for channels in inputs[1:])]
            costs = [a + b for a, b in zip(costs, added, strict=True)]
    return costs
