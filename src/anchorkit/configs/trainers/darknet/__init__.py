"""Darknet's .cfg, as AlexeyAB's fork reads it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anchorkit.configs.config import Config
from anchorkit.configs.description import Assumptions, Description, ReadOptions, Unless
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import literal, rewrite
from anchorkit.configs.trainer import Command, Trainer, mask_problems
from anchorkit.configs.trainers.darknet.layers import (
    DEFAULT_CLASSES,
    CfgLayers,
    HeadSection,
    Section,
)
from anchorkit.detector import AnchorList, Detector, Preprocessing
from anchorkit.detector.anchors import consecutive_masks
from anchorkit.detector.assigners import BestShape
from anchorkit.detector.augmentation import Augmentation, JitterCrop, RandomMultiScale, Step
from anchorkit.errors import Problem
from anchorkit.geometry.placement import Resize

DARKNET = Trainer(
    "Darknet",
    max_boxes_setting="max= in each [yolo] or [region] section",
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
_V2_SCALES = ("object_scale", "noobject_scale", "coord_scale", "class_scale")
_V2_LOSS = {"thresh": 0.5, **dict.fromkeys(_V2_SCALES, 1)}
_V3_LOSS = {"ignore_thresh": 0.5, "truth_thresh": 1}
_V4_LOSS = _V3_LOSS | {"iou_thresh": 1, "iou_normalizer": 0.75, "label_smooth_eps": 0}
_V4_KEYS = {"scale_x_y", "new_coords", "iou_loss", "obj_normalizer", *_V4_LOSS} - set(_V3_LOSS)


def read(source: ConfigText, options: ReadOptions) -> Description:
    assumed: Assumptions = []
    cfg = CfgLayers(source)
    net, in_file = cfg.net, list(cfg.heads.values())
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
        problems=tuple(_head_problems(in_file)),
        assumptions=assumed,
        head_options=_head_options(flavour, heads),
        layers=cfg,
        # After a missing comma the sizes mean nothing.
        anchors_at=None if any(head.glued for head in heads) else in_file[0].listed,
        anchor_unit="cells" if flavour == "v2" else "pixels",
    )


def write(source: ConfigText, config: Config) -> ConfigText:
    """With the num, mask, classes and filters that go with the anchors."""
    cfg = CfgLayers(source)
    heads = list(cfg.heads.values())
    if config.classes and config.classes != heads[-1].classes:
        heads = [_with_classes(head, config.classes) for head in heads]
    heads.sort(key=lambda head: head.stride)
    width, height = config.input_size
    splices = [*_set(cfg.net, "width", [width]), *_set(cfg.net, "height", [height])]
    for head, mask in zip(heads, config.detector.anchors.masks, strict=True):
        splices += _head_splices(head, mask, config)
    return source.spliced(splices)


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


def _head_problems(heads: list[HeadSection]) -> Iterator[Problem]:
    for head in heads:
        yield from _own_problems(head)
    first = heads[0]
    if first.section.kind != "region":
        n_anchors = min(first.num, len(first.sides) // 2)
        place = first.section.get("mask") or first.section.title
        yield from mask_problems(n_anchors, [head.mask for head in heads], place.problem)
        if other := next((head for head in heads if head.sides != first.sides), None):
            line = first.listed.source.line(first.listed.start)
            message = f"anchors= differs from the list on line {line}"
            yield other.listed.problem("lists_differ", message)
    if other := next((head for head in heads if head.classes != first.classes), None):
        yield (other.section.get("classes") or other.section.title).problem(
            "classes_differ",
            f"classes={other.classes}, but {first.classes} in the first head; set them all alike",
        )


def _own_problems(head: HeadSection) -> Iterator[Problem]:
    section = head.section
    if head.glued:
        item = head.glued[0]
        yield item.problem(
            "missing_comma",
            f"no comma in {item.text!r}: Darknet reads {item.value:g} and shifts every later pair",
        )
    n_meant = sum(len(item.text.split()) for item in head.listed.value)
    if n_meant != 2 * head.num:
        num = section.get("num")
        yield (num or section.title).problem(
            "num_mismatch",
            f"num is {head.num if num else 'missing'}, but {n_meant / 2:g} anchors are listed",
        )
    outside = [index for index in head.mask if not 0 <= index < head.num]
    if outside and (mask := section.get("mask")):
        message = f"mask indices {outside} are not from 0 to num - 1 = {head.num - 1}"
        yield mask.problem("mask_out_of_range", message)
    needed, convolution = head.filters_for(len(head.mask)), head.convolution
    if convolution and (filters := convolution.whole("filters", 1)) != needed:
        yield (convolution.get("filters") or convolution.title).problem(
            "filters_mismatch",
            f"filters={filters}, but {len(head.mask)} anchors and {head.classes} classes need "
            f"{needed}; Darknet stops on this",
        )


def _with_classes(head: HeadSection, classes: int) -> HeadSection:
    """Raises ConfigError if more than `classes` and `filters` would have to change."""
    for key in ("tree", "counters_per_class"):
        if option := head.section.get(key):
            raise option.error(f"{key}= depends on the classes; set it and classes={classes} first")
    if head.convolution is None:
        raise head.section.title.error(
            f"no convolution comes straight before this head; set classes={classes} and the "
            "filters that feed it by hand"
        )
    return replace(head, classes=classes)


def _head_splices(head: HeadSection, mask: tuple[int, ...], config: Config) -> Iterator[Splice]:
    section = head.section
    anchors = config.detector.anchors.wh_px
    anchors = anchors[list(mask)] if section.kind == "region" else anchors
    sides = (anchors / head.unit_px).ravel().tolist()
    if head.glued:
        pairs = (f"{literal(w)},{literal(h)}" for w, h in zip(sides[::2], sides[1::2], strict=True))
        yield Splice(head.listed.start, head.listed.end, ",  ".join(pairs))
    else:
        yield from rewrite(head.listed, sides)
    if len(anchors) != head.num:
        yield from _set(section, "num", [len(anchors)])
    if section.kind != "region" and (section.get("mask") or mask != tuple(range(len(anchors)))):
        yield from _set(section, "mask", mask)
    if head.classes != section.whole("classes", DEFAULT_CLASSES):
        yield from _set(section, "classes", [head.classes])
    if head.convolution:
        yield from _set(head.convolution, "filters", [head.filters_for(len(mask))])


def _set(section: Section, key: str, values: Sequence[int]) -> Iterator[Splice]:
    if option := section.get(key):
        yield from rewrite(option, list(values))
    else:
        line = f"{key}={','.join(map(str, values))}"
        yield section.title.source.lines_after(section.title.start, [line])
