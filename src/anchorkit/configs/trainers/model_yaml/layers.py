"""The rows of a model YAML as layers, and the detection layer among them."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

from anchorkit.configs.syntax.tree import MAX_NUMBER, Node

IMAGE = -1
"""The source of the first layer."""

_SECOND_IMAGE = -4

MAX_LAYERS = 2000
# The backbone's row, SPPF, and two blocks of the user's own.
_MAX_ROWS_WITH_WHOLE_BACKBONE = 4

PLAIN_HEADS = ("Detect", "IDetect", "IAuxDetect")
STOCK_HEADS = (*PLAIN_HEADS, "Segment", "ISegment", "IBin", "IKeypoint")

# Forks pass `anchors` to these heads only because their parser expects it.
_ANCHOR_FREE_NAME = re.compile(r"yolox|detectx(?![a-z])|v[689]|anchor_?free", re.IGNORECASE)
_LEVELS_IN_COMMENT = re.compile(r"#.*?\((P\d(?:, ?P\d)*)\)")
_SCALE_IN_NAME = re.compile(r"yolo(?:e-)?v?\d+([nsmlx])")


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


class ModelScale(NamedTuple):
    """`depth` and `width` multiply each layer's repeats and channels. `letter` is as in yolo11n."""

    depth: float
    width: float
    max_channels: float = MAX_NUMBER
    letter: str | None = None
    is_guessed: bool = False


@dataclass(frozen=True, eq=False)
class LayerGraph:
    """A parsed model YAML."""

    model: Node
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
        source, end = self.model.source, self.detect.row.end
        return _LEVELS_IN_COMMENT.search(source.text, end, source.line_end(end))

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
    def anchor_rows(self) -> Node | None:
        return self.anchors if self.anchors and isinstance(self.anchors.value, list) else None

    def _detect_argument(self, position: int) -> Node:
        """It may name a key of the file."""
        argument = self.detect.row.need(3, position)
        return self.model.need(argument.value) if isinstance(argument.value, str) else argument


def layer_lists(model: Node) -> list[Node]:
    """Some forks have a `neck:` between the usual two."""
    neck = model.get("neck")
    return [model.need("backbone"), *([neck] if neck and neck.value else []), model.need("head")]


def parse_layers(model: Node) -> LayerGraph:
    backbone = model.need("backbone").items()
    rows = [row for part in layer_lists(model) for row in part.items()]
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
    return LayerGraph(model, layers, detect, _scale(model))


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
        if is_named and module not in STOCK_HEADS:
            return value != 1 and "anchor" in given
        return is_named or module in PLAIN_HEADS
    is_rows = isinstance(value, list) and any(isinstance(item, list) for item in value)
    return is_rows or given == "anchors"
