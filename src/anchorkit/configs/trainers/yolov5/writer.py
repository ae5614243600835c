"""Puts anchors into a model YAML. The channels follow by themselves."""

from __future__ import annotations

from anchorkit.configs.config import Config
from anchorkit.configs.syntax.rewrite import literal, rewrite
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import Node
from anchorkit.configs.syntax.yaml_tree import parse_yaml
from anchorkit.configs.trainers.yolov5.graph import argument_value, find_detect_layer
from anchorkit.configs.trainers.yolov5.reader import SIZE_NOTE
from anchorkit.detector.anchors import in_order_of


def write(source: ConfigText, config: Config) -> ConfigText:
    model = parse_yaml(source)
    detect = find_detect_layer(model)
    node = argument_value(model, detect, 1)
    rows = [level.anchors.ravel().tolist() for level in in_order_of(config.levels, detect.strides)]
    note = f"# anchors for --img {max(config.input_size)}"
    splices = [Splice(*match.span(), note) for match in SIZE_NOTE.finditer(source.text)]
    if config.classes:
        splices += rewrite(argument_value(model, detect, 0), config.classes)
    if isinstance(node.value, list) or node is not model.get("anchors"):
        return source.spliced([*splices, *rewrite(node, rows)])
    return source.spliced(
        [*splices, *_in_place_of_count(node, [note, *(f"- {literal(row)}" for row in rows)])]
    )


def _in_place_of_count(count: Node, lines: list[str]) -> list[Splice]:
    source = count.source
    start = len(source.text[: count.start].rstrip(" \t"))
    return [
        Splice(start, count.end, ""),
        source.lines_after(count.end, (f"  {line}" for line in lines)),
    ]
