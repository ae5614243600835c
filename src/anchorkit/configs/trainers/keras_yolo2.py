"""The JSON config of keras-yolo2, and of the K210 trainers that grew from it, such as aXeleRate.

A flat list of anchors is YOLOv2's, in cells. aXeleRate's later YOLOv3 has a list of pairs for
each level, coarsest first, in fractions of the input.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from anchorkit.configs.config import Config
from anchorkit.configs.description import (
    Assumptions,
    Description,
    ReadOptions,
    Unless,
)
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import Node, in_units, rewrite
from anchorkit.configs.syntax.yaml_tree import parse_json
from anchorkit.configs.trainer import Command, Trainer
from anchorkit.detector import AnchorList, Augmentation, BestShape, Detector, Level, Preprocessing
from anchorkit.detector.augmentation import Scale, one_of

KERAS_YOLO2 = Trainer(
    "keras-yolo2",
    takes_classes_from_data=True,
    square_input=True,
    command=Command("python train.py -c {config}"),
)
AXELERATE = Trainer(
    "aXeleRate",
    equal_counts=True,
    takes_classes_from_data=True,
    command=Command("python axelerate/train.py -c {config}"),
    advice=("The program on the board has its own copy of the anchors: give it the same ones.",),
)

_CELL_PX = 32
_V3_STRIDES = (32, 16)
# Their layers have no padding, so a cell is not a whole number of pixels.
_UNEVEN_BACKBONES = ("SqueezeNet", "Inception3")


def read(source: ConfigText, options: ReadOptions) -> Description:
    assumed: Assumptions = []
    tree = parse_json(source)
    model = tree.need("model")
    backbone = model.get("backend") or model.get("architecture")
    if backbone and backbone.value in _UNEVEN_BACKBONES:
        raise backbone.error(f"{backbone.value} has no whole stride, so its grid cannot be checked")
    listed, input_wh = model.need("anchors"), _own_size(model)
    if any(side % _CELL_PX for side in input_wh):
        sentence = f"A cell is {_CELL_PX} px, though the input is not a multiple of that."
        assumed.append(Unless("size", sentence))
    trainer = AXELERATE if model.get("type") else KERAS_YOLO2
    labels, is_v3 = model.get("labels"), _is_v3(listed)
    n_labels = 1 if tree.at("train", "is_only_detect") else labels and len(labels.entries())
    return Description(
        path=source.path,
        trainer=trainer,
        detector=Detector(
            AnchorList.from_levels(_levels(listed, input_wh)),
            BestShape(),
            Preprocessing(input_wh, "stretch", _augmentation(tree, trainer)),
        ),
        # With no labels the trainer takes all that it finds in the data.
        classes=n_labels or None,
        head_options={"flavour": "v3" if is_v3 else "v2"},
        assumptions=assumed,
        anchors_at=listed,
        anchor_unit="fractions" if is_v3 else "cells",
        follow=partial(_with_anchors, listed),
    )


def _with_anchors(listed: Node, found: Description) -> Description:
    anchors = AnchorList.from_levels(_levels(listed, found.detector.input_size))
    return replace(found, detector=found.detector.with_anchors(anchors))


def write(source: ConfigText, config: Config) -> ConfigText:
    model = parse_json(source).need("model")
    listed, (w, h) = model.need("anchors"), config.input_size
    values: dict[str, Any] = {}
    if _is_v3(listed):
        rows = [in_units(level.anchors, (w, h), listed) for level in config.levels[::-1]]
        values["anchors"] = [[row[i : i + 2] for i in range(0, len(row), 2)] for row in rows]
    else:
        values["anchors"] = in_units(config.levels[0].anchors, (_CELL_PX, _CELL_PX), listed)
    if not model.get("input_size"):
        values |= {"input_size_w": w, "input_size_h": h}
    elif model.get("input_size", 0) or (w != h and model.get("type")):
        values["input_size"] = [h, w]
    elif w == h:
        values["input_size"] = w
    else:
        raise model.need("input_size").error(f"keras-yolo2 takes a square input, not {w}x{h}")
    return source.spliced(s for key in values for s in rewrite(model.need(key), values[key]))


def _is_v3(listed: Node) -> bool:
    return listed.get(0, 0) is not None


def _own_size(model: Node) -> tuple[int, int]:
    if model.get("input_size_w") and not model.get("input_size"):
        sides = [model.need("input_size_h"), model.need("input_size_w")]
    else:
        size = model.need("input_size")
        sides = size.items()[:2] if isinstance(size.value, list) else [size]
    return sides[-1].whole(_CELL_PX), sides[0].whole(_CELL_PX)


def _levels(listed: Node, input_wh: tuple[int, int]) -> list[Level]:
    if not _is_v3(listed):
        return [Level(_CELL_PX, listed.flat_pairs((_CELL_PX, _CELL_PX)))]
    rows = [row.pairs(input_wh) for row in listed.items()]
    if len(rows) > len(_V3_STRIDES) or len(rows[0]) != len(rows[-1]):
        raise listed.unexpected("one or two levels, with the same number of anchors")
    return list(map(Level, _V3_STRIDES, rows))[::-1]


def _augmentation(tree: Node, trainer: Trainer) -> Augmentation:
    # The switch has had three names. keras-yolo2 itself has none, and always augments.
    switches = ("augmentation", "augumentation", "jitter")
    if any(tree.at("train", name) is False for name in switches):
        return Augmentation()
    if trainer is KERAS_YOLO2:
        return Augmentation((Scale(1, 1.1),))
    # One of a scale, a rotation and a shear.
    return Augmentation(one_of([Augmentation((Scale(0.8, 1.2),)), Augmentation()], [1, 2]))
