"""A cfg as a `Config`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from anchorkit.configs.description import (
    Assumptions,
    Description,
    ReadOptions,
    Unless,
)
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.trainer import Command, Trainer
from anchorkit.configs.trainers.darknet.heads import HeadSection, find_heads, head_problems
from anchorkit.configs.trainers.darknet.network import CfgLayers
from anchorkit.configs.trainers.darknet.sections import Section, parse_sections
from anchorkit.detector import AnchorList, Detector, Preprocessing
from anchorkit.detector.anchors import consecutive_masks
from anchorkit.detector.assigners import BestShape
from anchorkit.detector.augmentation import Augmentation, JitterCrop, RandomMultiScale, Step
from anchorkit.geometry.placement import Resize

DARKNET = Trainer(
    "Darknet",
    command=Command(
        "./darknet detector train {data} {config}",
        fine_tuning="{weights}",
        data_suffixes=(".data",),
        stock_weights=(
            ("yolov3[-_]tiny", "yolov3-tiny.conv.11"),
            ("yolov4[-_]tiny", "yolov4-tiny.conv.29"),
            ("yolov7[-_]tiny", "yolov7-tiny.conv.87"),
            ("yolov4[-_]p5", "yolov4-p5.conv.232"),
            ("yolov4[-_]p6", "yolov4-p6.conv.289"),
            ("yolov7x", "yolov7x.conv.147"),
            # Any other variant may have another backbone, and Darknet loads weights unchecked.
            ("^yolov3([-_](spp|voc|5l|obj|custom))*$", "darknet53.conv.74"),
            ("^yolov4([-_](obj|custom))*$", "yolov4.conv.137"),
            ("^yolov7([-_](obj|custom))*$", "yolov7.conv.132"),
        ),
        other_weights="WEIGHTS.conv",
    ),
)
MIN_SIDE_PX = 1.0
MAX_BOXES = 200
RANDOM_LIMIT = 1.4

_V2_FLAGS = ("rescore", "bias_match")
_V2_LOSS = {
    "thresh": 0.5,
    "object_scale": 1,
    "noobject_scale": 1,
    "coord_scale": 1,
    "class_scale": 1,
}
_V3_LOSS = {"ignore_thresh": 0.5, "truth_thresh": 1}
_V4_LOSS = _V3_LOSS | {"iou_thresh": 1, "iou_normalizer": 0.75, "label_smooth_eps": 0}
_V4_KEYS = {"scale_x_y", "new_coords", "iou_loss", "obj_normalizer", *_V4_LOSS} - set(_V3_LOSS)


def read(source: ConfigText, options: ReadOptions) -> Description:
    assumed: Assumptions = []
    sections = parse_sections(source)
    net, in_file = sections[0], find_heads(sections)
    heads = sorted(in_file, key=lambda head: head.stride)
    # The data loader takes its settings from the last head alone.
    last = in_file[-1].section
    flavour = _flavour(heads)
    own_wh = net.need("width").value[0].whole(), net.need("height").value[0].whole()
    if any(side % (stride := heads[-1].stride) for side in own_wh):
        sentence = f"The input is taken as written, though Darknet needs multiples of {stride}."
        assumed.append(Unless("size", sentence))
    if flavour == "v2" and not last.is_on("bias_match"):
        assumed.append(
            "Without bias_match=1 matching depends on predictions; the best-shape rule is used."
        )
    loss_settings = _loss_settings(flavour, [head.section for head in heads], last, assumed)
    resize: Resize = "letterbox" if net.is_on("letter_box") else "stretch"
    if resize == "stretch":
        sentence = "Images are stretched, as in AlexeyAB's Darknet; pjreddie's letterboxes them."
        assumed.append(Unless("resize", sentence))
    anchors, trainer = _one_list(heads), DARKNET
    if any(head.convolution is None for head in heads):
        assumed.append("Each head gets the right channels, though not straight from a convolution.")
        trainer = replace(DARKNET, fixed_masks=consecutive_masks(anchors.counts))
    preprocessing = Preprocessing(
        own_wh, resize, _augmentation(last), MIN_SIDE_PX, last.whole("max", MAX_BOXES)
    )
    return Description(
        path=source.path,
        trainer=trainer,
        detector=Detector(anchors, BestShape(loss_settings.get("iou_thresh", 1.0)), preprocessing),
        classes=in_file[-1].classes,
        loss_settings=loss_settings,
        problems=tuple(head_problems(in_file)),
        assumptions=assumed,
        head_options=_head_options(flavour, heads),
        layers=CfgLayers(source, anchors.strides),
        # After a missing comma the sizes mean nothing.
        anchors_at=None if any(head.glued for head in heads) else in_file[0].listed,
        anchor_unit="cells" if flavour == "v2" else "pixels",
    )


def _one_list(heads: list[HeadSection]) -> AnchorList:
    """The heads' copies of the list as one, each anchor taken from the head that predicts it."""
    chosen = [
        [(i, head.stride if head.unit_px > 1 else 0, head.anchor_px(i)) for i in head.mask]
        for head in heads
    ]
    entries = {entry for row in chosen for entry in row}
    first = heads[0]
    unused = set(range(min(first.num, len(first.sides) // 2))) - {index for index, *_ in entries}
    entries |= {(index, 0, first.anchor_px(index)) for index in unused}
    place = {entry: position for position, entry in enumerate(sorted(entries))}
    masks = tuple(tuple(place[entry] for entry in row) for row in chosen)
    return AnchorList(np.array([wh for *_, wh in place]), masks, tuple(h.stride for h in heads))


def _flavour(heads: list[HeadSection]) -> str:
    if heads[0].section.kind == "region":
        return "v2"
    return "v4" if any(_V4_KEYS & head.section.spans.keys() for head in heads) else "v3"


def _head_options(flavour: str, heads: list[HeadSection]) -> dict[str, Any] | None:
    sections = [head.section for head in heads]
    first = sections[0]
    kinds = {(head.section.kind, head.classes, head.section.is_on("new_coords")) for head in heads}
    if len(kinds) > 1 or first.kind == "Gaussian_yolo":
        return None
    if flavour == "v2":
        is_plain = len(heads) == 1 and first.whole("coords", 4) == 4 and not first.get("tree")
        return {"flavour": "v2", "softmax": first.is_on("softmax")} if is_plain else None
    if flavour == "v3":
        return {"flavour": "v3"}
    scales = [section.number("scale_x_y", 1) for section in sections]
    return {"flavour": "v4", "scale_x_y": scales, "new_coords": first.is_on("new_coords")}


def _loss_settings(
    flavour: str, sections: list[Section], last: Section, assumed: Assumptions
) -> dict[str, Any]:
    defaults = {"v2": _V2_LOSS, "v3": _V3_LOSS, "v4": _V4_LOSS}[flavour]
    settings: dict[str, Any] = {key: last.number(key, value) for key, value in defaults.items()}
    for key, default in defaults.items():
        if any(section.number(key, default) != settings[key] for section in sections):
            assumed.append(f"The heads differ in {key}; the last one's {settings[key]:g} is used.")
    if flavour == "v2":
        settings |= {key: last.is_on(key) for key in _V2_FLAGS}
    if flavour == "v4":
        named = last.first("iou_loss")
        iou_loss = named.value if named else "mse"
        settings["iou_loss"] = iou_loss if iou_loss in ("mse", "giou", "diou", "ciou") else "iou"
        settings["obj_normalizer"] = [section.number("obj_normalizer", 1) for section in sections]
    return settings


def _augmentation(head: Section) -> Augmentation:
    steps: list[Step] = []
    edges = JitterCrop(head.number("jitter", 0.2), head.number("resize", 1) or 1)
    if edges != JitterCrop(0):
        steps.append(edges)
    if limit := head.number("random", 0):
        steps.append(RandomMultiScale(RANDOM_LIMIT if limit == 1 else limit))
    return Augmentation(tuple(steps))
