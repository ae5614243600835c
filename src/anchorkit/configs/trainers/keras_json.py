"""The JSON configs of experiencor's keras-yolo2 and keras-yolo3, and of K210 trainers after them.

keras-yolo3 has nine anchors in pixels. In the others a flat list is YOLOv2's, in cells.
aXeleRate's later YOLOv3 has a list of pairs for each level, coarsest first, in fractions of the
input.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from anchorkit.configs.config import Config
from anchorkit.configs.description import WIDE_ASSUMPTION, Description, ReadOptions, Scaling, Unless
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import Node, in_units, rewritten
from anchorkit.configs.syntax.yaml_tree import parse_json
from anchorkit.configs.trainer import THREE_BY_THREE, Command, Trainer
from anchorkit.detector import AnchorList, Augmentation, BestShape, Detector, Level, Preprocessing
from anchorkit.detector.augmentation import InputSizes, Scale, one_of
from anchorkit.geometry.placement import MAX_SIDE_PX

KERAS_YOLO2 = Trainer(
    "keras-yolo2",
    takes_classes_from_data=True,
    square_input=True,
    command=Command("python train.py -c {config}"),
)
KERAS_YOLO3 = replace(
    KERAS_YOLO2, name="keras-yolo3 (experiencor)", equal_counts=True, fixed_masks=THREE_BY_THREE
)
AXELERATE = Trainer(
    "aXeleRate",
    equal_counts=True,
    takes_classes_from_data=True,
    command=Command("python axelerate/train.py -c {config}"),
    advice=("The program on the board has its own copy of the anchors: give it the same ones.",),
)

_CELL_PX = 32
_AXELERATE_STRIDES = (32, 16)
_RANGE_KEYS = ("min_input_size", "max_input_size")
# Their layers have no padding, so a cell is not a whole number of pixels.
_UNEVEN_BACKBONES = ("SqueezeNet", "Inception3")


def read(source: ConfigText, options: ReadOptions) -> Description:
    tree = parse_json(source)
    model = tree.need("model")
    found = _read_yolo3(tree, model) if _is_yolo3(model) else _read_yolo2(tree, model)
    labels = model.get("labels")
    # With no labels the trainer takes all that it finds in the data.
    n_labels = 1 if tree.at("train", "is_only_detect") else labels and len(labels.entries())
    return replace(
        found, classes=n_labels or None, anchors_at=model.need("anchors"), has_comments=False
    )


def write(source: ConfigText, config: Config) -> ConfigText:
    model, (w, h) = parse_json(source).need("model"), config.input_size
    if _is_yolo3(model):
        sides = config.detector.anchors.wh_px.ravel().tolist()
        return rewritten(model, {"anchors": sides, **_size_range(model, w)})
    listed = model.need("anchors")
    values: dict[str, Any] = {}
    if _has_levels(listed):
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
    return rewritten(model, values)


def _is_yolo3(model: Node) -> bool:
    has_one_size = model.child("input_size") or model.child("input_size_w")
    return bool(model.child("max_input_size") or not has_one_size)


def _read_yolo3(tree: Node, model: Node) -> Description:
    listed, train = model.need("anchors"), tree.get("train")
    if len(wh_px := np.array(listed.flat_pairs())) != 9:
        raise listed.error(f"{len(wh_px)} anchors; keras-yolo3 takes exactly 9 (18 numbers)")
    anchors = AnchorList(wh_px, THREE_BY_THREE, (8, 16, 32))
    side = model.need("max_input_size").whole(_CELL_PX)
    return Description(
        path=tree.source.path,
        trainer=KERAS_YOLO3,
        detector=Detector(anchors, BestShape(), Preprocessing((side, side), "letterbox")),
        loss_settings={"ignore_thresh": train.number_at("ignore_thresh", 0.5) if train else 0.5},
        head_options={"flavour": "v3"},
        assumptions=[WIDE_ASSUMPTION],
        follow=partial(_with_training_sizes, model),
    )


def _with_training_sizes(model: Node, found: Description) -> Description:
    side = max(found.detector.input_size)
    low, high = (end // _CELL_PX for end in _size_range(model, side).values())
    sizes = tuple((n * _CELL_PX, n * _CELL_PX) for n in range(low, high + 1))
    augmentation = Augmentation((Scale(0.25, 2, width_only=True), InputSizes(sizes, (side, side))))
    return found.with_preprocessing(input_size=(side, side), augmentation=augmentation)


def _size_range(model: Node, largest: int) -> dict[str, int]:
    """The smallest and largest training size, in proportion once the latter is `largest`."""
    low, high = (model.need(key).whole(_CELL_PX) for key in _RANGE_KEYS)
    if not low <= high <= MAX_SIDE_PX:
        raise model.need("max_input_size").unexpected(f"from min_input_size to {MAX_SIDE_PX:,}")
    scaling = Scaling((high, high), (largest, largest), _CELL_PX)
    return dict(zip(_RANGE_KEYS, scaling.size((low, high)), strict=True))


def _read_yolo2(tree: Node, model: Node) -> Description:
    backbone = model.get("backend") or model.get("architecture")
    if backbone and backbone.value in _UNEVEN_BACKBONES:
        raise backbone.error(f"{backbone.value} has no whole stride, so its grid cannot be checked")
    listed, input_wh = model.need("anchors"), _own_size(model)
    trainer = AXELERATE if model.get("type") else KERAS_YOLO2
    preprocessing = Preprocessing(input_wh, "stretch", _augmentation(tree, trainer))
    uneven = f"A cell is {_CELL_PX} px, though the input is not a multiple of that."
    return Description(
        path=tree.source.path,
        trainer=trainer,
        detector=Detector(_anchors(listed, input_wh), BestShape(), preprocessing),
        head_options={"flavour": "v3" if _has_levels(listed) else "v2"},
        assumptions=[Unless("size", uneven)] if any(side % _CELL_PX for side in input_wh) else [],
        anchor_unit="fractions" if _has_levels(listed) else "cells",
        follow=partial(_with_anchors, listed),
    )


def _has_levels(listed: Node) -> bool:
    return listed.get(0, 0) is not None


def _own_size(model: Node) -> tuple[int, int]:
    if model.get("input_size_w") and not model.get("input_size"):
        sides = [model.need("input_size_h"), model.need("input_size_w")]
    else:
        size = model.need("input_size")
        sides = size.items()[:2] if isinstance(size.value, list) else [size]
    return sides[-1].whole(_CELL_PX), sides[0].whole(_CELL_PX)


def _anchors(listed: Node, input_wh: tuple[int, int]) -> AnchorList:
    if not _has_levels(listed):
        return AnchorList.from_levels([Level(_CELL_PX, listed.flat_pairs((_CELL_PX, _CELL_PX)))])
    rows = [row.pairs(input_wh) for row in listed.items()]
    if len(rows) > len(_AXELERATE_STRIDES) or len(rows[0]) != len(rows[-1]):
        raise listed.unexpected("one or two levels, with the same number of anchors")
    return AnchorList.from_levels(list(map(Level, _AXELERATE_STRIDES, rows))[::-1])


def _with_anchors(listed: Node, found: Description) -> Description:
    """Fractions of another input are other anchors."""
    anchors = _anchors(listed, found.detector.input_size)
    return replace(found, detector=found.detector.with_anchors(anchors))


def _augmentation(tree: Node, trainer: Trainer) -> Augmentation:
    # The switch has had three names. keras-yolo2 itself has none, and always augments.
    switches = ("augmentation", "augumentation", "jitter")
    if any(tree.at("train", name) is False for name in switches):
        return Augmentation()
    if trainer is KERAS_YOLO2:
        return Augmentation((Scale(1, 1.1),))
    # One of a scale, a rotation and a shear.
    return Augmentation(one_of([Augmentation((Scale(0.8, 1.2),)), Augmentation()], [1, 2]))
