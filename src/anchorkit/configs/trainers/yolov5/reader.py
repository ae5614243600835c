"""A model YAML as a `Config`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from anchorkit.configs.config import Config, with_anchors_checked
from anchorkit.configs.options import ReadOptions
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import MAX_ANCHORS, Node
from anchorkit.configs.syntax.yaml_tree import parse_yaml
from anchorkit.configs.trainers import ultralytics
from anchorkit.configs.trainers.yolov5.graph import find_levels
from anchorkit.configs.trainers.yolov5.input_size import recorded_input, usual_side
from anchorkit.configs.trainers.yolov5.layers import PLAIN_HEADS, Layer, parse_layers
from anchorkit.configs.trainers.yolov5.modules import YOLOV7_MODULES
from anchorkit.configs.trainers.yolov5.network import YamlLayers
from anchorkit.configs.trainers.yolov5.training import YOLOV5, YOLOV7, training_config
from anchorkit.detector.anchors import AnchorList, Level
from anchorkit.errors import Problem

# The first placeholder is 0 wide, which no ratio or logarithm can take.
_NEARLY_ZERO_PX = 1e-3


def read(source: ConfigText, options: ReadOptions) -> Config:
    graph = parse_layers(parse_yaml(source))
    if graph.is_anchor_free:
        return ultralytics.read_graph(graph, options)
    rows = graph.anchors()
    detect = find_levels(graph, options.model_strides)
    for sentence in detect.assumptions:
        options.assume(sentence)
    is_yolov7 = any(layer.module in YOLOV7_MODULES for layer in graph.layers)
    is_count = type(rows.value) is int
    listed = (
        _placeholders(rows, detect.strides, options) if is_count else _levels(rows, detect.strides)
    )
    config = training_config(
        source.path,
        YOLOV7 if is_yolov7 else YOLOV5,
        _finest_first(listed),
        usual_side(detect.strides, rows),
        options,
        module=graph.detect.module,
        recorded=recorded_input(source, max(detect.strides)),
    )
    # The hyp file can show that the trainer is YOLOv7, whose check of the order differs.
    trainer = config.trainer
    anchors = replace(_finest_first(trainer.as_trained(listed)), are_placeholders=is_count)
    config = replace(
        config,
        detector=config.detector.with_anchors(anchors),
        classes=graph.classes().whole(),
        head_options={"flavour": "v5"} if graph.detect.module in PLAIN_HEADS else None,
        problems=(*config.problems, *_repeated_strides(graph.detect, detect.strides)),
        layers=YamlLayers(graph, detect) if detect.layer_strides else None,
    )
    config = with_anchors_checked(config, rows)
    if is_count or not trainer.would_reverse(listed):
        return config
    others = (problem for problem in config.problems if problem.code != "anchor_order")
    message = f"the rows are out of order for their strides, so {trainer.name} reverses them"
    return replace(config, problems=(*others, rows.problem("anchor_order", message)))


def _repeated_strides(detect: Layer, strides: list[int]) -> tuple[Problem, ...]:
    if len(set(strides)) == len(strides):
        return ()
    message = (
        f"{detect.module} reads layers {list(detect.sources[: len(strides)])}, whose strides are "
        f"{strides}; if you added or removed a layer, correct these numbers"
    )
    return (detect.row.problem("repeated_stride", message),)


def _finest_first(levels: Sequence[Level]) -> AnchorList:
    return AnchorList.from_levels(sorted(levels, key=lambda level: level.stride))


def _levels(rows: Node, strides: list[int]) -> list[Level]:
    items = rows.items("a row of anchors for each level, or a whole number")
    if not isinstance(items[0].value, list) or len(items) != len(strides):
        raise rows.error(
            f"the detection layer has {len(strides)} levels, so anchors needs {len(strides)} rows "
            "like [10, 13, 16, 30, 33, 23]"
        )
    levels = [Level(stride, row.flat_pairs()) for stride, row in zip(strides, items, strict=True)]
    for row, level in zip(items, levels, strict=True):
        if len(level.anchors) != len(levels[0].anchors):
            raise row.error(
                f"{len(level.anchors)} anchors, but {len(levels[0].anchors)} in the first row; "
                "every row needs the same number"
            )
    return levels


def _placeholders(count: Node, strides: list[int], options: ReadOptions) -> list[Level]:
    if count.whole() > MAX_ANCHORS:
        raise count.error(f"over {MAX_ANCHORS:,} anchors")
    options.assume(
        f"anchors: {count.value} gives only a count; these are the trainer's placeholders, which "
        "AutoAnchor is meant to replace."
    )
    pairs = [[2 * i or _NEARLY_ZERO_PX, 2 * i + 1] for i in range(count.value)]
    return [Level(stride, pairs) for stride in strides]
