"""Puts anchors into a model YAML. The channels follow by themselves."""

from __future__ import annotations

from anchorkit.configs.config import Config
from anchorkit.configs.syntax.rewrite import literal, rewrite
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import Node
from anchorkit.configs.syntax.yaml_tree import parse_yaml
from anchorkit.configs.trainers.yolov5.graph import find_levels
from anchorkit.configs.trainers.yolov5.input_size import (
    record_size,
    recorded_resize,
    recorded_size,
    usual_side,
)
from anchorkit.configs.trainers.yolov5.layers import parse_layers
from anchorkit.detector.anchors import in_order_of


def write(source: ConfigText, config: Config) -> ConfigText:
    graph = parse_layers(parse_yaml(source))
    node = graph.anchors()
    detect = find_levels(graph, config.options.model_strides and config.strides)
    rows = [level.anchors.ravel().tolist() for level in in_order_of(config.levels, detect.strides)]
    stride, input_wh = max(detect.strides), config.input_size
    if isinstance(node.value, list) or node is not graph.model.get("anchors"):
        splices = list(rewrite(node, rows))
    else:
        splices = _in_place_of_count(node, [f"- {literal(row)}" for row in rows])
    if config.classes:
        splices += rewrite(graph.detect_argument(0), config.classes)
    assumed_wh = recorded_size(source, stride) or (usual_side(detect.strides, node),) * 2
    is_as_read = config.origin is not None and source.text == config.origin.source.text
    if (
        is_as_read
        and not splices
        and (input_wh, config.resize) == (assumed_wh, recorded_resize(source))
    ):
        return source
    written = source.spliced(splices)
    node = parse_layers(parse_yaml(written)).anchors()
    return written.spliced(record_size(node, input_wh, config.resize))


def _in_place_of_count(count: Node, lines: list[str]) -> list[Splice]:
    source = count.source
    start = len(source.text[: count.start].rstrip(" \t"))
    return [
        Splice(start, count.end, ""),
        source.lines_after(count.end, (f"  {line}" for line in lines)),
    ]
