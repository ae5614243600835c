"""Writes changed layers into the text of a model YAML."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import literal
from anchorkit.configs.syntax.yaml_tree import insert_before, parse_yaml, remove_items, replace_item
from anchorkit.configs.trainers.yolov5.layers import Layer, LayerGraph, layer_lists, parse_layers
from anchorkit.detector.anchors import level_name
from anchorkit.errors import ConfigError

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
