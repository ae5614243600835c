"""A config for a trained model. Its file does not say how it was trained, so defaults are used."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from anchorkit.configs.config import Config
from anchorkit.configs.options import USUAL_SIZE, ReadOptions
from anchorkit.configs.trainers.darknet.reader import DARKNET, MAX_BOXES, MIN_SIDE_PX, RANDOM_LIMIT
from anchorkit.configs.trainers.yolov5 import YOLOV5, default_side, training_config
from anchorkit.detector import AnchorList, Augmentation, Detector, Preprocessing
from anchorkit.detector.anchors import finest_first
from anchorkit.detector.augmentation import JitterCrop, RandomMultiScale
from anchorkit.head import Head


def read(head: Head, path: Path, options: ReadOptions) -> Config:
    order = finest_first(head.strides)
    masks = tuple(head.masks[i] for i in order)
    anchors = AnchorList(head.anchors, masks, tuple(sorted(head.strides)))
    decoding: dict[str, Any] = {"flavour": head.flavour, "softmax": head.softmax}
    if head.flavour == "v4":
        decoding |= {"scale_x_y": [head.scale_x_y[i] for i in order], "new_coords": head.new_coords}
    if head.flavour == "v5":
        config = training_config(path, YOLOV5, anchors, default_side(max(head.strides)), options)
    else:
        detector = Detector(anchors, head.stock_rule, _darknet_preprocessing(head, options))
        config = Config(path=path, trainer=DARKNET, detector=detector, classes=None)
    trainer = replace(config.trainer, command=None, advice=())
    return replace(config, trainer=trainer, classes=head.classes, head_options=decoding)


def _darknet_preprocessing(head: Head, options: ReadOptions) -> Preprocessing:
    options.assume(f"Assignment and augmentation are those of the stock YOLO{head.flavour} cfg.")
    side = 608 if head.flavour == "v4" else 416
    return Preprocessing(
        options.input_size((side, side), max(head.strides), because=USUAL_SIZE),
        options.resize_mode("stretch", because="Images are stretched, which is usual."),
        Augmentation((JitterCrop(0.3), RandomMultiScale(RANDOM_LIMIT))),
        MIN_SIDE_PX,
        MAX_BOXES,
    )
