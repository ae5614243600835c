"""A model YAML with levels dropped, or a finer one added.

Pretrained weights load by layer number, so only the detection layer ever gets another number.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anchorkit.configs.network import Layers, Outputs, Strides, Variant, feeding, feeding_only
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import literal
from anchorkit.configs.syntax.yaml_tree import insert_before, parse_yaml, remove_items, replace_item
from anchorkit.configs.trainers.model_yaml.layers import (
    IMAGE,
    PLAIN_HEADS,
    STOCK_HEADS,
    Layer,
    LayerGraph,
    layer_lists,
    parse_layers,
)
from anchorkit.configs.trainers.model_yaml.modules import (
    flops_per_pixel,
    is_block_variant,
    stock_step,
    takes_channels,
)
from anchorkit.configs.trainers.model_yaml.strides import DetectLevels, solve_strides
from anchorkit.detector.anchors import level_name
from anchorkit.errors import ConfigError

_FINEST_STRIDE = 4
# train.py and val.py pad images to a multiple of this, or of the coarsest level if that is more.
_PADDED_TO = 32


@dataclass
class _Variant(Variant):
    graph: LayerGraph
    layer_strides: list[float]
    change: LevelChange | None = None

    def __post_init__(self) -> None:
        self.size_multiple = round(max(self.layer_strides))

    def flops_per_pixel(self, outputs: Outputs) -> float | None:
        return flops_per_pixel(self.graph, self.layer_strides, outputs)

    def text(self) -> ConfigText:
        return write_layers(self.change, self.graph) if self.change else self.graph.model.source


class YamlLayers(Layers):
    def __init__(self, graph: LayerGraph, levels: DetectLevels) -> None:
        """`levels` must hold the strides of the layers."""
        super().__init__(graph.model.source, tuple(sorted(levels.strides)))
        self._graph, self._in_file_order = graph, levels.strides
        self._layer_strides = levels.layer_strides or []

    def _variant(self, strides: Strides) -> Variant:
        if strides == self.strides:
            return _Variant(self._graph, self._layer_strides)
        if reason := self._obstacle(strides):
            raise self.refusal(strides, reason)
        try:
            change, graph = self._changed(strides)
        except CannotAddError as error:
            raise self.refusal(strides, str(error)) from None
        try:
            solved = solve_strides(graph, graph.detect.sources[: len(strides)])
        except ConfigError:
            solved = None
        if not solved or tuple(sorted(solved.of_levels)) != strides:
            raise self.refusal(strides, "the layers would no longer show the strides")
        variant = _Variant(graph, solved.of_layers, change)
        if variant.size_multiple > max(_PADDED_TO, strides[-1]):
            raise self.refusal(
                strides,
                f"the backbone would still reach stride {variant.size_multiple}, but the trainer "
                "would no longer pad images to a multiple of that; start from a P5 model",
            )
        variant.advice = (_weights_advice(change, graph),)
        return variant

    def _obstacle(self, strides: Strides) -> str | None:
        graph, module = self._graph, self._graph.detect.module
        if module not in (("Detect",) if graph.is_anchor_free else STOCK_HEADS):
            return f"the code of {module} is not known, and it may need these levels"
        if len(graph.detect.sources) > len(self.strides):
            return "trainers with auxiliary outputs have the number of levels in their code"
        if graph.detect is not graph.layers[-1]:
            return f"other layers follow {module}"
        if graph.layers[0].row is graph.layers[1].row:
            return "the backbone is a single module"
        if any(IMAGE in layer.sources for layer in graph.layers[1:]):
            return "the model reads two images"
        if module not in PLAIN_HEADS and strides[0] != self.strides[0]:
            return f"{module} depends on the finest level"
        if strides[0] >= self.strides[0]:
            return None
        if strides[0] < _FINEST_STRIDE:
            return f"no level is added below stride {_FINEST_STRIDE}"
        if self._in_file_order != list(self.strides):
            return f"{module} does not read the finest level first"
        return None

    def _changed(self, strides: Strides) -> tuple[LevelChange, LayerGraph]:
        old = self._graph
        dropped = {i for i, stride in enumerate(self._in_file_order) if stride not in strides}
        kept = [s for i, s in enumerate(old.detect.sources) if i not in dropped]
        body = old.layers[:-1]
        spare = [layer.index for layer in body if layer.module == PLACEHOLDER]
        unused = feeding_only([x.sources for x in body], [*old.detect.sources, *spare], kept)
        if old.detect.module in PLAIN_HEADS:
            # Other heads have weights worth keeping, such as Segment's prototype masks.
            body = body[: max(layer.index for layer in body if layer.index not in unused) + 1]
        layers = [_placeholder(layer) if layer.index in unused else layer for layer in body]
        added = []
        if strides[0] < self.strides[0]:
            added = finer_level(old, self._layer_strides, len(layers))
            kept.insert(0, added[-1].index)
        detect = replace(old.detect, index=len(layers) + len(added), sources=tuple(kept))
        change = LevelChange(old, strides, dropped, added)
        return change, replace(old, layers=[*layers, *added, detect], detect=detect)


def _placeholder(layer: Layer) -> Layer:
    return replace(layer, sources=(layer.index - 1,), repeats=1, module=PLACEHOLDER, arguments=[])


def _weights_advice(change: LevelChange, graph: LayerGraph) -> str:
    old, new = change.old.detect, graph.detect
    fresh = []
    if change.added:
        fresh.append(f"the new {level_name(change.strides[0])} layers")
    if new.index != old.index or new.sources[0] != old.sources[0]:
        fresh.append(f"{new.module}, as with any new number of classes")
    if not fresh:
        return "Pretrained weights still load into every layer."
    return f"Pretrained weights still load into every layer except {' and '.join(fresh)}."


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


PLACEHOLDER = "nn.Identity"
"""Stands where a layer was dropped, so that the layers after it keep their numbers."""

_LEVELS_IN_COMMENT = re.compile(r"#.*?\((P\d(?:, ?P\d)*)\)")


@dataclass(frozen=True)
class LevelChange:
    """`dropped` are positions among the old levels. `added` make a new finest level."""

    old: LayerGraph
    strides: tuple[int, ...]
    dropped: set[int]
    added: list[Layer]


def write_layers(change: LevelChange, new: LayerGraph) -> ConfigText:
    """Raises ConfigError unless the text reads back as `new`."""
    source = change.old.model.source
    splices = [*_rows(change, new), *_detect_inputs(change, new), *_anchor_rows(change)]
    try:
        written = source.spliced(splices)
        found = parse_layers(parse_yaml(written)).layers
    except ConfigError:
        found = []
    if list(map(_meaning, found)) != list(map(_meaning, new.layers)):
        raise ConfigError(
            f"{source.path}: the layers cannot be edited as they are written; put each on a line "
            "of its own, with no YAML aliases"
        )
    return written


def _rows(change: LevelChange, new: LayerGraph) -> Iterator[Splice]:
    old = change.old
    n_kept = new.detect.index - len(change.added)
    for before, after in zip(old.layers[:n_kept], new.layers, strict=False):
        if _meaning(before) != _meaning(after):
            yield replace_item(before.row, _row_text(after), "dropped; keeps the layer numbers")
    removed = [layer.row for layer in old.layers[n_kept:-1]]
    for part in layer_lists(old.model):
        yield from remove_items(part, {i for i, row in enumerate(part.value) if row in removed})
    if change.added:
        notes = {
            new.detect.sources[0]: f"{new.detect.sources[0]} ({level_name(change.strides[0])})"
        }
        rows = [(_row_text(layer), notes.get(layer.index, "")) for layer in change.added]
        yield insert_before(old.model.need("head"), old.detect.row, rows)


def _detect_inputs(change: LevelChange, new: LayerGraph) -> Iterator[Splice]:
    row, sources = change.old.detect.row, new.detect.sources
    listed = row.value[0]
    if change.added or listed.plain() != list(change.old.detect.sources):
        yield Splice(listed.start, listed.end, literal(list(sources)))
    else:
        yield from remove_items(listed, change.dropped)
    if comment := _LEVELS_IN_COMMENT.search(row.source.text, row.end, row.source.line_end(row.end)):
        names = (level_name(stride).split("/")[0] for stride in change.strides)
        yield Splice(*comment.span(1), ", ".join(names))


def _anchor_rows(change: LevelChange) -> Iterator[Splice]:
    """A new row is a copy of the first, which gives it the same spacing."""
    rows = None if change.old.is_anchor_free else change.old.anchors()
    if rows and isinstance(rows.value, list):
        yield from remove_items(rows, change.dropped)
        if change.added:
            first = rows.value[0]
            is_one_line = first.style == "flow" and len(first.text.splitlines()) == 1
            text = first.text if is_one_line else literal(first.plain())
            yield insert_before(rows, first, [(text, level_name(change.strides[0]))])


def _row_text(layer: Layer) -> str:
    sources = [-1 if source == layer.index - 1 else source for source in layer.sources]
    listed = sources if len(sources) > 1 else sources[0]
    return f"[{listed}, {layer.repeats}, {layer.module}, {_value_text(layer.arguments)}]"


def _value_text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_value_text, value))}]"
    if isinstance(value, str):
        return value if value == "None" else repr(value)
    return "null" if value is None else str(value)


def _meaning(layer: Layer) -> tuple[object, ...]:
    # The detection layer's arguments may hold the rows of anchors.
    arguments = [value for value in layer.arguments if not isinstance(value, list)]
    return layer.sources, layer.repeats, layer.module, repr(arguments)
