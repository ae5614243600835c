"""The anchors file of Rockchip's YOLOv5 and YOLOv7 examples: one number on each line."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from anchorkit.configs.config import Config
from anchorkit.configs.description import Description, ReadOptions
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import Node, comma_list
from anchorkit.configs.trainers.yolov5 import YOLOV5, YOLOV7, training_config
from anchorkit.detector.anchors import AnchorList, consecutive_masks

# The examples split the list equally in three, whatever its length.
_STRIDES = (8, 16, 32)
_ADVICE = (
    "This file only decodes. Put the same anchors into the model's YAML and train again, or its "
    "boxes get the wrong size."
)


def read(source: ConfigText, options: ReadOptions) -> Description:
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
