"""What the stock modules of YOLOv5, YOLOv7, YOLOv9 and Ultralytics do to the grid.

Forks' modules do not belong here: `strides.py` works them out from the graph.
"""

from __future__ import annotations

import re

from anchorkit.configs.trainers.yolov5.layers import Layer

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
