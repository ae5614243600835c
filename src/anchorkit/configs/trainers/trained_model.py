"""What is left of a model after training: its head, or the anchors file for a Rockchip board.

Neither says how the model was trained, so the trainer's defaults are used.
"""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from anchorkit.configs.config import Config
from anchorkit.configs.description import Description, ReadOptions, Unless, assumed_size
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import Node, comma_list
from anchorkit.configs.trainers import ultralytics, yolox
from anchorkit.configs.trainers.darknet import DARKNET, MAX_BOXES, MIN_SIDE_PX, RANDOM_LIMIT
from anchorkit.configs.trainers.yolov5 import YOLOV5, YOLOV7, saved_layers, training_config
from anchorkit.detector import AnchorList, Augmentation, Detector, Limit, Preprocessing
from anchorkit.detector.anchors import consecutive_masks, finest_first
from anchorkit.detector.augmentation import JitterCrop, RandomMultiScale
from anchorkit.head import Head
from anchorkit.models import Model

# Rockchip's examples split the list equally in three, whatever its length.
_STRIDES = (8, 16, 32)
_ADVICE = (
    "This file only decodes. Put the same anchors into the model's YAML and train again, or its "
    "boxes get the wrong size."
)


def read_model(model: Model, options: ReadOptions) -> Description:
    head = model.require_head()
    read = {"v8": ultralytics.read_trained, "yolox": yolox.read_trained}.get(head.flavour)
    found = (read or _with_anchors)(model, options)
    if model.final_rows:
        found = found.detecting(Limit(model.final_rows, "max_det, and export the model again"))
    return replace(
        found,
        classes=head.classes,
        problems=[*found.problems, *(x for x in model.problems if x.code == "coarse_scores")],
        assumptions=[*model.assumptions, *found.assumptions],
    )


def _with_anchors(model: Model, options: ReadOptions) -> Description:
    head, path = model.require_head(), model.path
    order = finest_first(head.strides)
    masks = tuple(head.masks[i] for i in order)
    anchors = AnchorList(head.anchors, masks, tuple(sorted(head.strides)))
    decoding: dict[str, Any] = {"flavour": head.flavour, "softmax": head.softmax}
    if head.flavour == "v4":
        decoding |= {"scale_x_y": [head.scale_x_y[i] for i in order], "new_coords": head.new_coords}
    if head.flavour == "v5":
        multi_scale = bool(model.train_args.get("multi_scale"))
        found = training_config(path, YOLOV5, anchors, options, model.layer, None, multi_scale)
        found = replace(found, layers=saved_layers(model))
    else:
        found = _as_in_darknet(head, path, anchors)
    # A head by itself names no file to train from.
    trainer = replace(
        found.trainer, advice=(), command=found.trainer.command if path.suffix else None
    )
    return replace(found, trainer=trainer, head_options=decoding, follow=None)


def _as_in_darknet(head: Head, path: Path, anchors: AnchorList) -> Description:
    input_wh = (608, 608) if head.flavour == "v4" else (416, 416)
    augmentation = Augmentation((JitterCrop(0.3), RandomMultiScale(RANDOM_LIMIT)))
    preprocessing = Preprocessing(input_wh, "stretch", augmentation, MIN_SIDE_PX, MAX_BOXES)
    return Description(
        path=path,
        trainer=DARKNET,
        detector=Detector(anchors, head.stock_rule, preprocessing),
        assumptions=[
            f"Assignment and augmentation are those of the stock YOLO{head.flavour} cfg.",
            assumed_size(input_wh),
            Unless("resize", "Images are stretched, which is usual."),
        ],
    )


def read(source: ConfigText, options: ReadOptions) -> Description:
    """The file of Rockchip's YOLOv5 and YOLOv7 examples, with one number on each line."""
    listed = _listed(source)
    wh_px = np.array(listed.flat_pairs())
    if len(wh_px) % len(_STRIDES):
        raise listed.error(f"{len(wh_px)} anchors; Rockchip's examples split them into 3 levels")
    masks = consecutive_masks([len(wh_px) // len(_STRIDES)] * len(_STRIDES))
    trainer = YOLOV7 if "yolov7" in source.path.name.lower() else YOLOV5
    found = training_config(source.path, trainer, AnchorList(wh_px, masks, _STRIDES), options)
    assumption = f"The file is for Rockchip's example of {trainer.name}, which has 3 levels."
    return replace(
        found,
        trainer=replace(found.trainer, fixed_masks=masks, command=None, advice=(_ADVICE,)),
        assumptions=(assumption, *found.assumptions),
        head_options={"flavour": "v5"},
        anchors_at=listed,
        has_comments=False,
        follow=None,
    )


def write(source: ConfigText, config: Config) -> ConfigText:
    sides = config.detector.anchors.wh_px.ravel().tolist()
    return source.spliced(
        Splice(item.start, item.end, np.format_float_positional(side, trim="0"))
        for item, side in zip(_listed(source).value, sides, strict=True)
        if item.value != side
    )


def _listed(source: ConfigText) -> Node:
    items = [comma_list(source, *word.span()).value[0] for word in re.finditer(r"\S+", source.text)]
    return Node(items, source, items[0].start, items[-1].end, "block")
