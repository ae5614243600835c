"""A config for a trained model, which says nothing of how it was trained."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from anchorkit.configs.config import Config
from anchorkit.configs.darknet.reader import DARKNET, MAX_BOXES, MIN_SIDE_PX, RANDOM_LIMIT
from anchorkit.configs.level import finest_first
from anchorkit.configs.request import Request
from anchorkit.configs.yolov5.training import YOLOV5, customary_side, training_settings
from anchorkit.detector.augmentation import Augmentation, JitterCrop, RandomMultiScale
from anchorkit.head import Head


def config_of(head: Head, path: Path, request: Request) -> Config:
    order = finest_first(head.strides)
    options: dict[str, Any] = {"flavour": head.flavour, "softmax": head.softmax}
    if head.flavour == "v4":
        options |= {"scale_x_y": [head.scale_x_y[i] for i in order], "new_coords": head.new_coords}
    stride = max(head.strides)
    if head.flavour == "v5":
        settings = training_settings(YOLOV5, customary_side(stride), stride, request)
    else:
        settings = _darknet_settings(head, request)
    settings["trainer"] = replace(settings["trainer"], advice=())
    return Config(
        path=path,
        anchors=head.anchors,
        masks=tuple(head.masks[i] for i in order),
        strides=tuple(sorted(head.strides)),
        classes=head.classes,
        head_options=options,
        **settings,
    )


def _darknet_settings(head: Head, request: Request) -> dict[str, Any]:
    request.assume(f"Matching and augmentation are those of the stock YOLO{head.flavour} cfg.")
    side = 608 if head.flavour == "v4" else 416
    return {
        "trainer": DARKNET,
        "input_size": request.input_size((side, side), max(head.strides), because="as is usual"),
        "resize": request.resize_mode("stretch", because="Images are stretched, as is usual."),
        "rule": head.stock_rule,
        "augmentation": Augmentation((JitterCrop(0.3), RandomMultiScale(RANDOM_LIMIT))),
        "min_side_px": MIN_SIDE_PX,
        "max_boxes_per_image": MAX_BOXES,
    }
