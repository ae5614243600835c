"""The anchors file of qqwweee's keras-yolo3: one line of numbers. All else is set in code."""

from __future__ import annotations

import numpy as np

from anchorkit.configs.config import Config, with_order_checked
from anchorkit.configs.options import ReadOptions
from anchorkit.configs.problems import mask_problems
from anchorkit.configs.syntax.inheritance import Origin
from anchorkit.configs.syntax.rewrite import rewrite
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import Node, comma_list
from anchorkit.configs.trainer import THREE_BY_THREE, UNUSED_ANCHOR_PX, Command, Trainer
from anchorkit.detector import AnchorList, Detector, Preprocessing
from anchorkit.detector.assigners import BestShape
from anchorkit.detector.augmentation import Aspect, Augmentation, Scale

# By the number of anchors: strides and masks.
_MODELS = {9: ((8, 16, 32), THREE_BY_THREE), 6: ((16, 32), ((1, 2, 3), (3, 4, 5)))}


def read(source: ConfigText, options: ReadOptions) -> Config:
    listed = _listed(source)
    anchors = np.array(listed.flat_pairs())
    if len(anchors) not in _MODELS:
        raise listed.error(f"{len(anchors)} anchors; keras-yolo3 takes 9, or 6 for the tiny model")
    strides, masks = _MODELS[len(anchors)]
    input_wh = options.input_size((416, 416), max(strides), because="as in train.py")
    size = "" if input_wh == (416, 416) else f", and input_shape to {input_wh[::-1]}"
    advice = f"In train.py, set anchors_path to this file{size}."
    options.assume("The trainer is qqwweee's keras-yolo3, with its code unchanged.")
    n_disabled = int(anchors[0].max() <= UNUSED_ANCHOR_PX)
    preprocessing = Preprocessing(
        input_wh,
        options.resize_mode("stretch"),
        Augmentation((Aspect(0.3), Scale(0.25, 2))),
        min_side_px=1.0,
        max_boxes_per_image=20,
    )
    config = Config(
        path=source.path,
        trainer=Trainer(
            "keras-yolo3 (qqwweee)",
            equal_counts=True,
            fixed_masks=masks,
            command=Command("python train.py"),
            advice=(advice,),
        ),
        detector=Detector(AnchorList(anchors, masks, strides), BestShape(), preprocessing),
        classes=None,
        loss_settings={"ignore_thresh": 0.5},
        problems=tuple(mask_problems(len(anchors), masks, listed.problem, first=n_disabled)),
        origin=Origin(source),
    )
    return with_order_checked(config, listed)


def write(source: ConfigText, config: Config) -> ConfigText:
    return source.spliced(rewrite(_listed(source), config.detector.anchors.wh_px.ravel().tolist()))


def _listed(source: ConfigText) -> Node:
    start = len(source.text) - len(source.text.lstrip())
    listed = comma_list(source, start, source.line_end(start))
    for item in listed.value:
        if len(item.text.split()) > 1:
            raise item.unexpected("one number between commas")
    return listed
