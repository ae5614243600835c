"""The projects that keep their anchors in a file of one line, and how each of them trains."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from anchorkit.configs.description import (
    OTA_ASSUMPTION,
    WIDE_ASSUMPTION,
    Assumptions,
    assumed_size,
)
from anchorkit.configs.syntax.tree import Node
from anchorkit.configs.trainer import THREE_BY_THREE
from anchorkit.configs.trainers.anchors_file.script import Script
from anchorkit.detector import Augmentation, BestShape, Preprocessing, Ratio
from anchorkit.detector.anchors import Masks
from anchorkit.detector.assigners import ShapeAssigner
from anchorkit.detector.augmentation import Aspect, Scale, one_of

_USUAL_WH = (416, 416)
_JITTER = 0.3
_SCALE, _MOSAIC_SCALE = Scale(0.25, 2), Scale(0.4, 1)
_STRIDES = (4, 8, 16, 32)
# By the number of anchors. Anchor 0 of the tiny model is in no mask.
_KERAS_MASKS: dict[int, Masks] = {9: THREE_BY_THREE, 6: ((1, 2, 3), (3, 4, 5))}
_V2_COUNT, _V2_MAX_CELLS = 5, 26
_LOSS_FILE = "nets/yolo_training.py"


@dataclass(frozen=True)
class Project:
    """What a project's code says about training.

    Attributes:
        masks: Finest level first. The coarsest level has stride 32.
        skips_unused: A box whose best anchor is in no mask gets the next best.
        advice: What to change in the code, other than the input size.
    """

    name: str
    masks: Masks
    preprocessing: Preprocessing
    flavour: str = "v3"
    assigner: ShapeAssigner = field(default_factory=BestShape)
    skips_unused: bool = False
    advice: tuple[str, ...] = ()
    letterboxes_to_detect: bool = False

    @property
    def strides(self) -> tuple[int, ...]:
        return _STRIDES[-len(self.masks) :]


def recognise(listed: Node, script: Script | None, assumed: Assumptions) -> Project:
    n_anchors = len(listed.flat_pairs())
    if script and (masks := _script_masks(script, listed, n_anchors)):
        return _port(script, masks, assumed)
    if n_anchors == _V2_COUNT:
        return _yolov2(listed, assumed)
    if n_anchors not in _KERAS_MASKS:
        raise listed.error(
            f"{n_anchors} anchors; keras-yolo3 takes 9, or 6 for the tiny model. For another "
            "number, keep the file beside the train.py that sets anchors_mask"
        )
    if script and ("anchors_mask" in script.source.text or script.code_of(_LOSS_FILE)):
        usual = [list(mask) for mask in reversed(_KERAS_MASKS[n_anchors])]
        assumed.append(f"The masks are {usual}, as {script.source.path} does not write them out.")
        return _port(script, _KERAS_MASKS[n_anchors], assumed)
    assumed.append("The trainer is qqwweee's keras-yolo3, with its code unchanged.")
    input_wh = _input_size(script, assumed)
    preprocessing = Preprocessing(
        input_wh,
        "stretch",
        Augmentation((Aspect(_JITTER), _SCALE)),
        min_side_px=1.0,
        max_boxes_per_image=20,
    )
    return Project(
        "keras-yolo3 (qqwweee)", _KERAS_MASKS[n_anchors], preprocessing, letterboxes_to_detect=True
    )


def v2_unit_px(listed: Node) -> int:
    """YAD2K keeps YOLOv2's anchors in cells, and some later projects keep them in pixels."""
    is_in_cells = len(listed.sides()) == 2 * _V2_COUNT and max(listed.sides()) <= _V2_MAX_CELLS
    return 32 if is_in_cells else 1


def _yolov2(listed: Node, assumed: Assumptions) -> Project:
    unit = "pixels" if v2_unit_px(listed) == 1 else "cells of 32 px"
    assumed.append(f"Five anchors are YOLOv2's, in {unit}, and are trained as in YAD2K.")
    assumed.append(assumed_size(_USUAL_WH))
    return Project(
        "YOLOv2 in Keras",
        (tuple(range(_V2_COUNT)),),
        Preprocessing(_USUAL_WH, "stretch"),
        flavour="v2",
        advice=("YAD2K's retrain_yolo.py ignores this file: copy it to YOLO_ANCHORS there.",),
    )


def _port(script: Script, masks: Masks, assumed: Assumptions) -> Project:
    """bubbliiiing's YOLOv3, v4, v5 and v7 in PyTorch and Keras, and their forks."""
    if len(masks) == len(_STRIDES):
        assumed.append("The fourth level is the finer one that people usually add, at stride 4.")
    loader, loss = script.code_of("utils/dataloader.py"), script.code_of(_LOSS_FILE)
    assigner = _assigner(script, loader, loss, assumed)
    input_wh = _input_size(script, assumed)
    # Until 2022 the loaders gave every image the aspect of the input, as keras-yolo3's does.
    stretches = bool(re.search(r"new_ar *= *w */ *h", loader)) and "iw/ih" not in loader
    if not stretches:
        assumed.append(WIDE_ASSUMPTION)
    mosaic = script.number("mosaic", 0) * script.number("mosaic_prob", 0.5)
    mosaic = min(mosaic * script.number("special_aug_ratio", 1), 1)
    scales = one_of([Augmentation((_SCALE,)), Augmentation((_MOSAIC_SCALE,))], [1 - mosaic, mosaic])
    preprocessing = Preprocessing(
        input_wh,
        "stretch" if stretches else "letterbox",
        Augmentation((Aspect(_JITTER, height_only=not stretches), *scales)),
        min_side_px=1.0,
    )
    return Project(
        "YOLO port (bubbliiiing)",
        masks,
        preprocessing,
        flavour="v5" if isinstance(assigner, Ratio) else "v3",
        assigner=assigner,
        skips_unused="check_in_anchors_mask" in loss,
    )


def _assigner(script: Script, loader: str, loss: str, assumed: Assumptions) -> ShapeAssigner:
    """train.py is the same for every version of YOLO, so the rule is taken from the other files."""
    if not loss:
        weights = script.get("model_path")
        is_ratio = bool(weights and re.search(r"yolo_?v?[57]", weights.text.lower()))
        assumed.append(
            f"Boxes are assigned as in YOLOv{5 if is_ratio else 3}, as {_LOSS_FILE} was not found."
        )
        return Ratio() if is_ratio else BestShape()
    threshold = re.search(r"self\.threshold *= *([1-9]\d?(?:\.\d+)?)\s", f"{loader}\n{loss}\n")
    if not threshold:
        return BestShape()
    assumed.append(
        OTA_ASSUMPTION
        if "dynamic_k" in loss
        else "A box that matches no anchor counts as not trained. The trainer gives it the closest "
        "anchor, but cannot predict a box over 4 times that anchor."
    )
    return Ratio(float(threshold[1]))


def _script_masks(script: Script, listed: Node, n_anchors: int) -> Masks | None:
    """A script for several models sets masks for each. Those for `n_anchors` are chosen."""
    values = script.values("anchors_mask")
    fitting = [node for node in values if max(map(max, _masks(node))) == n_anchors - 1]
    node = script.last_of("anchors_mask", fitting or values)
    if node and (highest := max(map(max, _masks(node)))) >= n_anchors:
        raise listed.error(
            f"{n_anchors} anchors, but anchors_mask ({node.place}) needs {highest + 1}"
        )
    return _masks(node) if node else None


def _masks(node: Node) -> Masks:
    rows = node.items("a list of anchor indices for each level")
    if len(rows) > len(_STRIDES):
        raise node.unexpected(f"at most {len(_STRIDES)} levels")
    masks = [tuple(item.whole(0) for item in row.items("a list of indices")) for row in rows]
    return tuple(reversed(masks))


def _input_size(script: Script | None, assumed: Assumptions) -> tuple[int, int]:
    shape = script and script.get("input_shape")
    own_wh, because = _USUAL_WH, "as in the stock train.py"
    sides = ([item for _, item in shape.entries()][:2] or [shape, shape]) if shape else []
    if shape and [type(side.value) for side in sides] == [int, int]:
        own_wh = sides[1].whole(32), sides[0].whole(32)
        because = f"as in {shape.source.path}"
    assumed.append(assumed_size(own_wh, because))
    return own_wh
