"""Puts anchors into a model YAML. The channels follow by themselves."""

from __future__ import annotations

from anchorkit.configs.config import Config
from anchorkit.configs.syntax.rewrite import literal, rewrite
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import Node
from anchorkit.configs.syntax.yaml_tree import parse_yaml
from anchorkit.configs.trainers.yolov5.graph import argument_value, find_detect_layer
from anchorkit.configs.trainers.yolov5.input_size import record_size, recorded_size, usual_side
from anchorkit.detector.anchors import in_order_of


def write(source: ConfigText, config: Config) -> ConfigText:
    model = parse_yaml(source)
    detect = find_detect_layer(model)
    node = argument_value(model, detect, 1)
    rows = [level.anchors.ravel().tolist() for level in in_order_of(config.levels, detect.strides)]
    stride, input_wh = max(detect.strides), config.input_size
    if isinstance(node.value, list) or node is not model.get("anchors"):
        splices = list(rewrite(node, rows))
    else:
        splices = _in_place_of_count(node, [f"- {literal(row)}" for row in rows])
    if config.classes:
        splices += rewrite(argument_value(model, detect, 0), config.classes)
    assumed_wh = recorded_size(source, stride) or (usual_side(detect.strides, node),) * 2
    if not splices and input_wh == assumed_wh:
        return source
    written = source.spliced(splices)
    model = parse_yaml(written)
    node = argument_value(model, find_detect_layer(model), 1)
    return written.spliced(record_size(node, input_wh))


def _in_place_of_count(count: Node, lines: list[str]) -> list[Splice]:
    source = count.source
    start = len(source.text[: count.start].rstrip(" \t"))
    return [
        Splice(start, count.end, ""),
        source.lines_after(count.end, (f"  {line}" for line in lines)),
    ]
