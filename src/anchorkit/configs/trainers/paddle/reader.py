"""A PaddleDetection config as a `Config`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from anchorkit.configs.description import (
    Assumptions,
    Description,
    ReadOptions,
    assumed_size,
)
from anchorkit.configs.problems import mask_problems
from anchorkit.configs.syntax.inheritance import LANGUAGE, InheritedConfig
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import Keys, Node
from anchorkit.configs.trainer import Command, Trainer
from anchorkit.configs.trainers import ANCHOR_FREE, SCALE_AND_RATIO
from anchorkit.configs.trainers.paddle import places
from anchorkit.detector import AnchorList, Detector, Preprocessing
from anchorkit.detector.anchors import finest_first
from anchorkit.detector.assigners import BestShape
from anchorkit.detector.augmentation import (
    CROP_ASSUMPTION,
    CROP_CHANCE,
    Augmentation,
    InputSizes,
    Step,
    Window,
)
from anchorkit.errors import ConfigError, Problem

# Its yolo_box operator takes a list of integers.
PADDLE = Trainer(
    "PaddleDetection", whole_pixels=True, command=Command("python tools/train.py -c {config}")
)

_ANCHOR_FREE_PARTS = {
    "PPYOLOEHead",
    "YOLOXHead",
    "YOLOv8Head",
    "FCOSHead",
    "PicoHead",
    "PicoHeadV2",
    "GFLHead",
    "CenterNetHead",
    "TTFHead",
    "DETRHead",
    "DINOHead",
    "TOODHead",
}
_SCALE_AND_RATIO_PARTS = {"RPNHead", "RetinaHead", "SSDHead", "YOLOFHead"}


def read(source: ConfigText, options: ReadOptions) -> Description:
    assumed: Assumptions = []
    inherited = InheritedConfig(source, LANGUAGE)
    tree = inherited.tree
    _check_kind(tree)
    listed = tree.need(*places.HEAD, "anchors")
    anchors = np.array(listed.pairs())
    masks_node = tree.need(*places.HEAD, "anchor_masks")
    masks = [_mask(row, len(anchors)) for row in masks_node.items()]
    strides = places.level_strides(tree)
    _, *targets = places.copies(tree)
    if not targets:
        assumed.append("The reader's Gt2YoloTarget, which is not here, holds the same anchors.")
    if not (input_wh := places.own_size(tree)):
        assumed.append(assumed_size(input_wh := places.DEFAULT_WH))
    keeps_ratio = any(
        tree.at(*keys[:-1], "keep_ratio") for keys in places.size_places(tree, "TrainReader")
    )
    classes = places.class_count(tree)
    max_boxes = _setting(tree, places.transforms(tree, "TrainReader", "PadBox"), "num_max_boxes", 0)
    rule = BestShape(_setting(tree, targets, "iou_thresh", 1))
    loss = [("YOLOv3Loss",)]
    preprocessing = Preprocessing(
        input_wh,
        "letterbox" if keeps_ratio else "stretch",
        Augmentation(tuple(_steps(tree, assumed))),
        max_boxes_per_image=int(max_boxes) or None,
    )
    sorted_masks = tuple(masks[i] for i in finest_first(strides))
    anchor_list = AnchorList(anchors, sorted_masks, tuple(sorted(strides)))
    return Description(
        path=source.path,
        trainer=PADDLE,
        detector=Detector(anchor_list, rule, preprocessing),
        classes=classes.whole() if classes else None,
        loss_settings={"ignore_thresh": _setting(tree, loss, "ignore_thresh", 0.7)}
        | ({"iou_thresh": rule.iou_thresh} if rule.iou_thresh < 1 else {}),
        problems=(
            *mask_problems(len(anchors), masks, masks_node.problem),
            *_copy_problems(tree, targets),
        ),
        head_options=_head_options(tree, _setting(tree, loss, "scale_x_y", 1), rule),
        origin=inherited.origin,
        assumptions=assumed,
        anchors_at=listed,
        follow=partial(_with_training_sizes, tree),
    )


def _check_kind(tree: Node) -> None:
    if tree.get(*places.HEAD):
        return
    reason = "no YOLOv3Head here or in a base file; name the config that you train with"
    if _ANCHOR_FREE_PARTS & tree.value.keys():
        reason = ANCHOR_FREE
    if _SCALE_AND_RATIO_PARTS & tree.value.keys():
        reason = SCALE_AND_RATIO
    raise ConfigError(f"{tree.source.path}: {reason}")


def _mask(row: Node, n_anchors: int) -> tuple[int, ...]:
    mask = tuple(item.whole(0) for item in row.items("a list of anchor indices"))
    if max(mask) >= n_anchors:
        raise row.unexpected(f"indices below {n_anchors}, the number of anchors")
    return mask


def _setting(tree: Node, owners: Iterable[Keys], name: str, default: float) -> float:
    """The number called `name` in the first of `owners` that has one."""
    found = next(filter(None, (tree.get(*keys, name) for keys in owners)), None)
    return found.number(0) if found else default


def _copy_problems(tree: Node, targets: list[Keys]) -> Iterator[Problem]:
    for keys in targets:
        for name in ("anchors", "anchor_masks"):
            copy, original = tree.need(*keys, name), tree.need(*places.HEAD, name)
            if copy.plain() != original.plain():
                yield copy.problem(
                    "copies_differ",
                    f"Gt2YoloTarget's {name} differ from YOLOv3Head's ({original.place}), so boxes "
                    "are trained for one set and decoded with another",
                )


def _head_options(tree: Node, scale_x_y: float, rule: BestShape) -> dict[str, Any] | None:
    if tree.at(*places.HEAD, "iou_aware"):
        return None
    is_v3 = scale_x_y == 1 and rule.iou_thresh >= 1
    return {"flavour": "v3"} if is_v3 else {"flavour": "v4", "scale_x_y": scale_x_y}


def _steps(tree: Node, assumed: Assumptions) -> Iterator[Step]:
    for keys in places.transforms(tree, "TrainReader", "RandomExpand"):
        yield Window(
            1, max(_setting(tree, [keys], "ratio", 4), 1), _setting(tree, [keys], "prob", 0.5)
        )
    for keys in places.transforms(tree, "TrainReader", "RandomCrop"):
        scaling = tree.get(*keys, "scaling")
        low, high = scaling.pair() if scaling else (0.3, 1)
        assumed.append(CROP_ASSUMPTION)
        yield Window(low, high, CROP_CHANCE)


def _with_training_sizes(tree: Node, found: Description) -> Description:
    input_wh, steps = found.detector.input_size, found.detector.preprocessing.augmentation.steps
    for keys in list(places.size_places(tree, "TrainReader"))[-1:]:
        if (sizes := places.resized(tree, keys, input_wh)) != [input_wh]:
            steps += (InputSizes(tuple(sizes), input_wh),)
    return found.with_preprocessing(augmentation=Augmentation(steps))
