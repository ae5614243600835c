"""Puts anchors into a model YAML. The channels follow by themselves."""

from __future__ import annotations

from anchorkit.configs.config import Config
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import Node, literal, rewrite
from anchorkit.configs.syntax.yaml_tree import parse_yaml
from anchorkit.configs.trainers.yolov5.graph import find_levels
from anchorkit.configs.trainers.yolov5.input_size import record_size, recorded_input, usual_side
from anchorkit.configs.trainers.yolov5.layers import parse_layers
from anchorkit.detector.anchors import in_order_of


def write(source: ConfigText, config: Config) -> ConfigText:
    graph = parse_layers(parse_yaml(source))
    node = graph.anchors()
    detect = find_levels(graph, config.options.model_strides and config.strides)
    rows = [level.anchors.ravel().tolist() for level in in_order_of(config.levels, detect.strides)]
    if isinstance(node.value, list) or node is not graph.model.get("anchors"):
        splices = list(rewrite(node, rows))
    else:
        splices = _in_place_of_count(node, [f"- {literal(row)}" for row in rows])
    if config.classes:
        splices += rewrite(graph.classes(), config.classes)
    recorded = recorded_input(source, max(detect.strides))
    assumed = recorded.size or (usual_side(detect.strides, node),) * 2, recorded.resize
    is_as_read = config.origin is not None and source.text == config.origin.source.text
    if is_as_read and not splices and (config.input_size, config.resize) == assumed:
        return source
    written = source.spliced(splices)
    node = parse_layers(parse_yaml(written)).anchors()
    return written.spliced(record_size(node, config.input_size, config.resize))


def _in_place_of_count(count: Node, lines: list[str]) -> list[Splice]:
    source = count.source
    start = len(source.text[: count.start].rstrip(" \t"))
    return [
        Splice(start, count.end, ""),
        source.lines_after(count.end, (f"  {line}" for line in lines)),
    ]
