"""A config for a trained model. Its file does not say how it was trained, so defaults are used."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from anchorkit.configs.description import Description, ReadOptions, Unless, assumed_size
from anchorkit.configs.trainers.darknet import DARKNET, MAX_BOXES, MIN_SIDE_PX, RANDOM_LIMIT
from anchorkit.configs.trainers.yolov5 import YOLOV5, training_config
from anchorkit.detector import AnchorList, Augmentation, Detector, Preprocessing
from anchorkit.detector.anchors import finest_first
from anchorkit.detector.augmentation import JitterCrop, RandomMultiScale
from anchorkit.head import Head


def read(head: Head, path: Path, options: ReadOptions) -> Description:
    order = finest_first(head.strides)
    masks = tuple(head.masks[i] for i in order)
    anchors = AnchorList(head.anchors, masks, tuple(sorted(head.strides)))
    decoding: dict[str, Any] = {"flavour": head.flavour, "softmax": head.softmax}
    if head.flavour == "v4":
        decoding |= {"scale_x_y": [head.scale_x_y[i] for i in order], "new_coords": head.new_coords}
    if head.flavour == "v5":
        found = training_config(path, YOLOV5, anchors, options)
    else:
        found = _as_in_darknet(head, path, anchors)
    trainer = replace(found.trainer, command=None, advice=())
    return replace(found, trainer=trainer, classes=head.classes, head_options=decoding, follow=None)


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
