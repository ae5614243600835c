"""The anchors file of qqwweee's keras-yolo3: one line of numbers. All else is set in code."""

from __future__ import annotations

import numpy as np

from anchorkit.configs.config import Config, Origin
from anchorkit.configs.faults import mask_faults
from anchorkit.configs.request import Request
from anchorkit.configs.rewrite import rewrite
from anchorkit.configs.source import Source
from anchorkit.configs.trainer import OUT_OF_PLAY_PX, THREE_BY_THREE, Trainer
from anchorkit.configs.tree import Node, comma_list
from anchorkit.detector.assigners import BestShape
from anchorkit.detector.augmentation import Aspect, Augmentation, Scale

# By the number of anchors: strides and masks.
_MODELS = {9: ((8, 16, 32), THREE_BY_THREE), 6: ((16, 32), ((1, 2, 3), (3, 4, 5)))}


def read(source: Source, request: Request) -> Config:
    listed = _listed(source)
    anchors = np.array(listed.flat_pairs())
    if len(anchors) not in _MODELS:
        raise listed.error(f"{len(anchors)} anchors; keras-yolo3 takes 9, or 6 for the tiny model")
    strides, masks = _MODELS[len(anchors)]
    input_wh = request.input_size((416, 416), max(strides), because="as in train.py")
    advice = f"The size is not in the file: set input_shape = {input_wh[::-1]} in train.py."
    request.assume("The trainer is qqwweee's keras-yolo3, with its code unchanged.")
    is_parked = anchors[0].max() <= OUT_OF_PLAY_PX
    return Config(
        path=source.path,
        trainer=Trainer(
            "keras-yolo3 (qqwweee)", equal_counts=True, fixed_masks=masks, advice=(advice,)
        ),
        anchors=anchors,
        masks=masks,
        strides=strides,
        classes=None,
        input_size=input_wh,
        resize=request.resize_mode("stretch"),
        rule=BestShape(),
        augmentation=Augmentation((Aspect(0.3), Scale(0.25, 2))),
        min_side_px=1.0,
        max_boxes_per_image=20,
        loss_settings={"ignore_thresh": 0.5},
        problems=tuple(mask_faults(len(anchors), masks, listed.problem, first=int(is_parked))),
        origin=Origin(source),
    ).with_order_checked(listed)


def write(source: Source, config: Config) -> Source:
    return source.spliced(rewrite(_listed(source), config.anchors.ravel().tolist()))


def _listed(source: Source) -> Node:
    start = len(source.text) - len(source.text.lstrip())
    listed = comma_list(source, start, source.line_end(start))
    for item in listed.value:
        if len(item.text.split()) > 1:
            raise item.unexpected("one number between commas")
    return listed
