"""The rows of a model YAML as layers, and what the stock modules do to the grid.

Those are the modules of YOLOv5, YOLOv7, YOLOv9 and Ultralytics. Forks' modules do not belong here:
`strides.py` works them out from the graph.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import MAX_NUMBER, Node
from anchorkit.configs.syntax.yaml_tree import parse_yaml

IMAGE = -1
"""The source of the first layer."""

_SECOND_IMAGE = -4
MAX_LAYERS = 2000
# The backbone's row, SPPF, and two blocks of the user's own.
_MAX_ROWS_WITH_WHOLE_BACKBONE = 4

_PLAIN_HEADS = ("Detect", "IDetect", "IAuxDetect")
_STOCK_HEADS = (*_PLAIN_HEADS, "Segment", "ISegment", "IBin", "IKeypoint")
_ULTRALYTICS_HEADS = (
    "Detect",
    "v10Detect",
    "Segment",
    "Segment26",
    "Pose",
    "Pose26",
    "OBB",
    "OBB26",
)

# Forks pass `anchors` to these heads only because their parser expects it.
_ANCHOR_FREE_NAME = re.compile(r"yolox|detectx(?![a-z])|v[689]|anchor_?free", re.IGNORECASE)
_LEVELS_IN_COMMENT = re.compile(r"#.*?\((P\d(?:, ?P\d)*)\)")
_SCALE_IN_NAME = re.compile(r"yolo(?:e-)?v?\d+([nsmlx])")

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


@dataclass(frozen=True, eq=False)
class Layer:
    """One row: [from, number, module, arguments].

    Attributes:
        sources: The numbers of the layers that it reads, counted from the start.
        repeats: The row's number, before the depth multiple.
    """

    index: int
    row: Node
    sources: tuple[int, ...]
    repeats: int
    module: str
    arguments: list[Any]
    in_backbone: bool

    def argument(self, position: int, default: Any = None) -> Any:
        """The trainer evaluates strings, so the word None is no value."""
        found = self.arguments[position] if position < len(self.arguments) else None
        return default if found in (None, "None") else found

    def position_of(self, key: str, usual: int) -> int:
        """Of the argument that names `key` of the file, or else the `usual` position."""
        return self.arguments.index(key) if key in self.arguments else usual

    def comment(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        source, end = self.row.source, self.row.end
        return pattern.search(source.text, end, source.line_end(end))

    @cached_property
    def step(self) -> float | None:
        """Output stride over input stride, for one repeat. None if the module is not a stock one.

        A stock name with arguments that the stock module would not take is a fork's own module.
        """
        module = self.module
        if module == "Bottleneck" and self.argument(1) == 2:
            # ResNet's, with a stride where the stock one has a switch.
            return None
        if module in _SAME_GRID or module.lower() in _JOINS:
            return 1
        if module in _HALVING:
            return 2
        if module in _POOLS:
            return _positive(self.argument(1, self.argument(0)))
        if module in _SHRINKING:
            return _positive(self.argument(*_SHRINKING[module]))
        if module in _GROWING:
            step = _positive(self.argument(*_GROWING[module]))
            return step and 1 / step
        step = _positive(self.argument(2, 1))
        if module not in _CONVOLUTIONS | _TRANSPOSED or not step or self._has_other_arguments():
            return None
        return 1 / step if module in _TRANSPOSED else step * (2 if module == "Focus" else 1)

    def grid_sources(self) -> tuple[int, ...]:
        """The inputs of a stock module that its step starts from."""
        if self.module == "CBFuse":
            return self.sources[-1:]
        return self.sources if self.module.lower() in _JOINS else self.sources[:1]

    def is_plain(self) -> bool:
        """Whether none of its arguments looks like a stride."""
        return not any(type(value) is int and value in (2, 4) for value in self.arguments)

    def is_like_strided_conv(self) -> bool:
        return self.arguments[1:] in ([3, 2], [5, 2], [7, 2])

    def is_like_plain_conv(self) -> bool:
        return self.argument(1) in (1, 3, 5, 7) and self.argument(2) == 1 and self.is_plain()

    def is_block_variant(self) -> bool:
        """Variants of the stock blocks are named after them, and keep the grid as they do."""
        return bool(self.index and _BLOCK_NAME.search(self.module) and self.is_plain())

    def _has_other_arguments(self) -> bool:
        """Whether a convolution's arguments are not channels, kernel and stride, in that order."""
        is_too_wide = (_positive(self.argument(1)) or 1) > _MAX_KERNEL
        if self.module in ("Conv", "nn.Conv2d", *_TRANSPOSED):
            return is_too_wide
        is_swapped = self.argument(2) in (3, 5, 7) or self.arguments[1:] == [2]
        has_hidden_width = self.module == "GhostBottleneck" and len(self.arguments) > 3
        return is_too_wide or is_swapped or has_hidden_width


class ModelScale(NamedTuple):
    """`depth` and `width` multiply each layer's repeats and channels. `letter` is as in yolo11n."""

    depth: float
    width: float
    max_channels: float = MAX_NUMBER
    letter: str | None = None
    is_guessed: bool = False


@dataclass(frozen=True, eq=False)
class LayerGraph:
    """A parsed model YAML. `parts` are its lists of rows."""

    model: Node
    parts: list[Node]
    layers: list[Layer]
    detect: Layer
    scale: ModelScale

    def repeats(self, layer: Layer) -> int:
        return max(round(layer.repeats * self.scale.depth), 1) if layer.repeats > 1 else 1

    def channels(self, listed: float) -> int:
        """What the scale makes of a row's number of channels."""
        return ceil(min(listed, self.scale.max_channels) * self.scale.width / 8) * 8

    def levels_in_comment(self) -> re.Match[str] | None:
        """Group 1 is the `P3, P4, P5` in a comment after the detection layer."""
        return self.detect.comment(_LEVELS_IN_COMMENT)

    def classes(self) -> Node:
        return self._detect_argument(self.detect.position_of("nc", 0))

    @cached_property
    def anchors(self) -> Node | None:
        """The rows of anchors that the head is given, or their count. None if it takes neither."""
        if not _takes_anchors(self.model, self.detect):
            return None
        if "anchors" in self.detect.arguments and not self.model.get("anchors"):
            raise self.detect.row.error("this layer takes anchors, but the file has no anchors:")
        return self._detect_argument(self.detect.position_of("anchors", 1))

    @property
    def has_stock_head(self) -> bool:
        return self.detect.module in (_STOCK_HEADS if self.anchors else _ULTRALYTICS_HEADS)

    @property
    def has_plain_head(self) -> bool:
        """Whether it is YOLOv5's, with one 1x1 convolution for each level."""
        return bool(self.anchors) and self.detect.module in _PLAIN_HEADS

    @property
    def anchor_rows(self) -> Node | None:
        return self.anchors if self.anchors and isinstance(self.anchors.value, list) else None

    def _detect_argument(self, position: int) -> Node:
        """It may name a key of the file."""
        argument = self.detect.row.need(3, position)
        return self.model.need(argument.value) if isinstance(argument.value, str) else argument


def parse_layers(source: ConfigText) -> LayerGraph:
    model = parse_yaml(source)
    # Some forks have a `neck:` between the usual two.
    keys = ("backbone", "neck", "head") if model.at("neck") else ("backbone", "head")
    parts = [model.need(key) for key in keys]
    backbone, rows = parts[0].items(), [row for part in parts for row in part.items()]
    if len(rows) > MAX_LAYERS:
        raise rows[-1].error(f"over {MAX_LAYERS:,} layers")
    for row in rows:
        if not (len(row.items("a layer")) == 4 and isinstance(row.value[3].value, list)):
            raise row.unexpected("a layer: [from, number, module, [arguments]]")
    extra = _extra_outputs(rows, len(backbone))
    layers = [_layer(0, rows[0], True, rows[0])]
    layers += [replace(layers[0], index=i + 1, sources=(i,)) for i in range(extra)]
    layers += [
        _layer(i + extra, row, i < len(backbone), rows[0]) for i, row in enumerate(rows) if i
    ]
    # In a multi-task model other heads can follow the one that detects.
    detect = next((x for x in reversed(layers) if "anchors" in x.arguments), layers[-1])
    return LayerGraph(model, parts, layers, detect, _scale(model))


def scale_in_name(path: Path) -> str | None:
    """The letter in a name such as yolo11s-seg.yaml."""
    found = _SCALE_IN_NAME.search(path.stem)
    return found[1] if found else None


def _scale(model: Node) -> ModelScale:
    """Ultralytics overwrites a file's `scale:` with its name's letter, or else takes the first."""
    scales, letter = model.get("scales"), scale_in_name(model.source.path)
    if not (scales and isinstance(scales.value, dict) and scales.value):
        depth, width = (model.number_at(f"{key}_multiple", 1) for key in ("depth", "width"))
        return ModelScale(depth, width, letter=letter)
    chosen = letter if letter and letter in scales.value else next(iter(scales.value))
    depth, width, max_channels = (scales.need(chosen, i).positive() for i in range(3))
    is_guessed = chosen != letter and len(scales.value) > 1
    return ModelScale(depth, width, max_channels, chosen, is_guessed)


def _positive(value: object) -> float | None:
    return value if isinstance(value, int | float) and 1e-3 < value < 1e3 else None


def _source_nodes(row: Node) -> list[Node]:
    sources: Node = row.value[0]
    return sources.items() if isinstance(sources.value, list) else [sources]


def _extra_outputs(rows: list[Node], n_backbone: int) -> int:
    """A whole backbone in one row, as from timm, takes a layer number for each of P1 to P5.

    It shows in a head that reads a number which no earlier row has.
    """
    last = max(item.whole(-MAX_NUMBER) for item in _source_nodes(rows[-1]))
    return 4 if n_backbone <= _MAX_ROWS_WITH_WHOLE_BACKBONE and last >= len(rows) - 1 else 0


def _layer(index: int, row: Node, in_backbone: bool, first_row: Node) -> Layer:
    sources = []
    _, number, module, arguments = row.value
    # In RGB and thermal models, a copy of the first layer reads the second image as `from: -4`.
    reads_image = not index or (
        in_backbone and row.plain() == [_SECOND_IMAGE, *first_row.plain()[1:]]
    )
    for item in _source_nodes(row):
        source = item.whole(-MAX_NUMBER)
        if not (reads_image or -index <= source < index):
            hint = ", or a copy of the first layer if this one reads a second image"
            raise item.unexpected(
                f"one of the {index} layers before this one{hint * (source == _SECOND_IMAGE)}"
            )
        sources.append(IMAGE if reads_image else source % index)
    repeats, name = number.whole(0), str(module.plain())
    return Layer(index, row, tuple(sources), repeats, name, arguments.plain(), in_backbone)


def _takes_anchors(model: Node, detect: Layer) -> bool:
    """Decided by what the head is given: files keep an `anchors:` key that nothing uses."""
    module, given = detect.module, detect.argument(detect.position_of("anchors", 1))
    if _ANCHOR_FREE_NAME.search(module):
        return False
    is_named = isinstance(given, str)
    value = model.at(given) if is_named else given
    if type(value) is int:
        if is_named and module not in _STOCK_HEADS:
            return value != 1 and "anchor" in given
        return is_named or module in _PLAIN_HEADS
    is_rows = isinstance(value, list) and any(isinstance(item, list) for item in value)
    return is_rows or given == "anchors"
