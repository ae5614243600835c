"""What is in a dataset, a config or a trained model, as blocks."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from anchorkit.detector.anchors import level_name, level_names, pairs
from anchorkit.report.blocks import Block, Code, Table, Text, counted, input_words, name, percent

if TYPE_CHECKING:
    from anchorkit.configs import Config
    from anchorkit.datasets import Boxes, Summary
    from anchorkit.geometry.arrays import Floats
    from anchorkit.models import Model

_MAX_CLASSES = 20
_MAX_IMAGE_SIZES = 3
_UNITS = {
    "pixels": ("px", ".1f"),
    "input_pixels": ("input px", ".1f"),
    "fractions": ("of the image", ".4f"),
}


def dataset_words(boxes: Boxes) -> str:
    return " ".join([f"{_contents(boxes)}.", *boxes.assumptions])


def summary_blocks(boxes: Boxes, summary: Summary) -> Iterator[Block]:
    yield Text(_contents(boxes), "lead")
    facts = [*boxes.assumptions, _image_words(summary)]
    if summary.images_without_boxes:
        facts.append(f"Without boxes: {counted(summary.images_without_boxes, 'image')}.")
    yield Text(" ".join(facts))

    unit, digits = _UNITS[summary.unit]
    spreads = [
        [f"width ({unit})", *(f"{value:{digits}}" for value in summary.width)],
        [f"height ({unit})", *(f"{value:{digits}}" for value in summary.height)],
        ["boxes per image", *(f"{value:,.0f}" for value in summary.boxes_per_image)],
    ]
    named = {0: "min", 0.5: "median", 1: "max"}
    yield Table("Boxes", ["", *(named.get(q, f"{q:.0%}") for q in summary.quantiles)], spreads)

    classes = sorted(summary.boxes_per_class.items(), key=lambda item: -item[1])
    rows = [[name(c), f"{n:,}", percent(n / summary.boxes)] for c, n in classes[:_MAX_CLASSES]]
    more = len(classes) - len(rows)
    note = f"And {more:,} more; --json lists them all." if more else ""
    yield Table("Classes", ["class", "boxes", "share"], rows, note=note)


def _contents(boxes: Boxes) -> str:
    return (
        f"{counted(len(boxes), 'box', 'boxes')} of "
        f"{counted(len(boxes.class_names), 'class', 'classes')} in "
        f"{counted(boxes.n_images, 'image')} ({boxes.format})"
    )


def _image_words(summary: Summary) -> str:
    parts = [f"{w}x{h} ({count:,})" for w, h, count in summary.image_sizes[:_MAX_IMAGE_SIZES]]
    if others := len(summary.image_sizes) - len(parts):
        parts.append(counted(others, "other size"))
    if summary.images_without_size:
        parts.append(f"unknown ({summary.images_without_size:,})")
    return f"Image sizes: {', '.join(parts)}."


def config_blocks(config: Config) -> Iterator[Block]:
    classes = "" if config.classes is None else f", {counted(config.classes, 'class', 'classes')}"
    flavour = f", {config.head.flavour} head" if config.head else ""
    yield Text(f"{config.trainer.name} config{flavour}{classes}", "lead")
    anchors = config.detector.anchors
    for title, parameters in _short(anchors.settings).items():
        yield Table(title.capitalize(), ["parameter", "value"], _rows(title, parameters), 2)
    yield _level_table(((level.stride, level.anchors) for level in config.levels), anchors.decimals)
    yield Text(trainer_words(config))
    if config.assumptions:
        yield Text(" ".join(config.assumptions), "aside")


def model_blocks(model: Model) -> Iterator[Block]:
    facts = [f"Model ({model.format})"]
    if model.classes is not None:
        facts.append(counted(model.classes, "class", "classes"))
    if model.input_size:
        facts.append(f"input {pairs([model.input_size], 'x')}")
    yield Text(", ".join(facts), "lead")
    if (head := model.head) and len(head.anchors):
        yield _level_table(zip(head.strides, head.level_anchors, strict=True))
    elif head:
        bins = f", reg_max {head.reg_max}" if head.reg_max else ""
        yield Text(f"Anchor-free {head.flavour} head{bins}, on {level_names(model.strides)}.")
        if math.isfinite(longest_px := head.coding.max_growth * model.strides[-1]):
            yield Text(f"It predicts boxes with sides of up to {longest_px:.0f} input pixels.")
    else:
        yield Text(f"Its levels are {level_names(model.strides)}, with unknown anchors.")
    if model.final_rows:
        yield Text(f"It gives up to {model.final_rows} final detections, and needs no NMS.")
    if model.nodes_to_exclude:
        line = f"nodes_to_exclude={list(model.nodes_to_exclude)}"
        yield Code("To keep the scores, pass this to onnxruntime's quantize_static", line)
    if model.assumptions:
        yield Text(" ".join(model.assumptions), "aside")


def trainer_words(config: Config) -> str:
    detector = config.detector
    return (
        f"{config.trainer.name} trains on {input_words(config.input_size, config.resize)}, with "
        f"augmentation: {detector.preprocessing.augmentation}. A box matches "
        f"{detector.assigner.description}."
    )


def _rows(name: str, value: Any) -> list[list[str]]:
    items = value.items() if isinstance(value, dict) else [(name, value)]
    return [[key, str(each)] for key, each in items]


def _short(parameters: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(parameters), parse_float=lambda x: float(f"{float(x):.4g}"))


def _level_table(levels: Iterable[tuple[int, Floats]], decimals: int = 3) -> Table:
    rows = [
        [level_name(stride), pairs(anchors.astype(float).round(decimals), between="  ")]
        for stride, anchors in sorted(levels, key=lambda level: level[0])
    ]
    return Table("Levels", ["level", "anchors in input pixels"], rows, 2)
