"""PaddleDetection's YOLOv3 and PP-YOLO configs, which hold the anchors in two places."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from anchorkit.configs.config import Config
from anchorkit.configs.description import (
    Assumptions,
    Description,
    ReadOptions,
    Scaling,
    assumed_size,
)
from anchorkit.configs.syntax.inheritance import InheritedConfig, changed, class_count_changes
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import Keys, Node, plain_lists, plain_numbers
from anchorkit.configs.syntax.yaml_tree import LANGUAGE
from anchorkit.configs.trainer import Command, Trainer, mask_problems
from anchorkit.configs.trainers import ANCHOR_FREE, SCALE_AND_RATIO
from anchorkit.detector import AnchorList, BestShape, Detector, Limit, Preprocessing
from anchorkit.detector.anchors import finest_first, in_order_of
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
    "PaddleDetection",
    whole_pixels=True,
    max_boxes_setting="num_max_boxes of PadBox",
    command=Command("python tools/train.py -c {config}"),
)

_HEAD: Keys = ("YOLOv3Head",)
_LOSS: Keys = ("YOLOv3Loss",)
_USUAL_WH = (608, 608)
_OTHER_HEADS = {
    SCALE_AND_RATIO: "RPNHead RetinaHead SSDHead YOLOFHead",
    ANCHOR_FREE: "PPYOLOEHead YOLOXHead YOLOv8Head FCOSHead PicoHead PicoHeadV2 GFLHead "
    "CenterNetHead TTFHead DETRHead DINOHead TOODHead",
}


def read(source: ConfigText, options: ReadOptions) -> Description:
    inherited = InheritedConfig(source, LANGUAGE)
    tree = inherited.tree
    if not tree.get(*_HEAD):
        reasons = (why for why, heads in _OTHER_HEADS.items() if tree.value.keys() & heads.split())
        absent = "no YOLOv3Head here or in a base file; name the config that you train with"
        raise ConfigError(f"{source.path}: {next(reasons, absent)}")
    listed, rows = tree.need(*_HEAD, "anchors"), tree.need(*_HEAD, "anchor_masks")
    wh_px, strides = np.array(listed.pairs()), _strides(tree)
    masks = [_mask(row, len(wh_px)) for row in rows.items()]
    finest = tuple(masks[i] for i in finest_first(strides))
    assumed: Assumptions = []
    if not (targets := _transforms(tree, "Gt2YoloTarget")):
        assumed.append("The reader's Gt2YoloTarget, which is not here, holds the same anchors.")
    rule, classes = BestShape(_setting(tree, targets, "iou_thresh", 1)), _class_count(tree)
    anchors = AnchorList(wh_px, finest, tuple(sorted(strides)))
    return Description(
        path=source.path,
        trainer=PADDLE,
        detector=Detector(
            anchors, rule, _preprocessing(tree, assumed), max_detections=_limit(tree)
        ),
        classes=classes.whole() if classes else None,
        loss_settings={"ignore_thresh": _setting(tree, [_LOSS], "ignore_thresh", 0.7)}
        | ({"iou_thresh": rule.iou_thresh} if rule.iou_thresh < 1 else {}),
        problems=(*mask_problems(len(wh_px), masks, rows.problem), *_copy_problems(tree, targets)),
        assumptions=assumed,
        head_options=_head_options(tree, rule),
        origin=inherited.origin,
        anchors_at=listed,
        follow=partial(_with_training_sizes, tree),
    )


def write(source: ConfigText, config: Config) -> ConfigText:
    """The channels follow the masks by themselves."""
    tree, anchors = InheritedConfig(source, LANGUAGE).tree, config.detector.anchors
    masks = plain_lists(in_order_of(anchors.masks, _strides(tree)))
    changes: list[tuple[Keys, Any]] = []
    for keys in _HEAD, *_transforms(tree, "Gt2YoloTarget"):
        changes.append(((*keys, "anchors"), plain_numbers(anchors.wh_px)))
        changes.append(((*keys, "anchor_masks"), masks))
    changes += class_count_changes(tree, (), _class_count(tree), config.classes)
    if _own_size(tree) not in (None, config.input_size):
        changes += _size_changes(tree, config.input_size)
    return changed(source, LANGUAGE, changes)


def _transforms(tree: Node, name: str, reader: str = "TrainReader") -> list[Keys]:
    """The keys of the settings of each transform called `name`."""
    return [
        (reader, group, position, name)
        for group in ("sample_transforms", "batch_transforms")
        if (listed := tree.get(reader, group))
        for position, transform in listed.entries()
        if transform.child(name)
    ]


def _first(tree: Node, owners: Iterable[Keys], name: str) -> Node | None:
    """The value called `name` in the first of `owners` that has one."""
    return next(filter(None, (tree.get(*keys, name) for keys in owners)), None)


def _setting(tree: Node, owners: Iterable[Keys], name: str, default: float) -> float:
    return found.number(0) if (found := _first(tree, owners, name)) else default


def _class_count(tree: Node) -> Node | None:
    return _first(tree, [_HEAD, ()], "num_classes")


def _strides(tree: Node) -> list[int]:
    """In the order of the masks."""
    n_levels = len(tree.need(*_HEAD, "anchor_masks").items())
    listed = _first(tree, _transforms(tree, "Gt2YoloTarget"), "downsample_ratios")
    listed = listed or tree.get(*_LOSS, "downsample")
    strides = [item.whole() for item in listed.items()] if listed else [32, 16, 8][:n_levels]
    if len(strides) != n_levels:
        raise (listed or tree).error(f"{len(strides)} strides for {n_levels} anchor_masks")
    return strides


def _mask(row: Node, n_anchors: int) -> tuple[int, ...]:
    mask = tuple(item.whole(0) for item in row.items("a list of anchor indices"))
    if max(mask) >= n_anchors:
        raise row.unexpected(f"indices below {n_anchors}, the number of anchors")
    return mask


def _copy_problems(tree: Node, targets: list[Keys]) -> Iterator[Problem]:
    for keys in targets:
        for name in ("anchors", "anchor_masks"):
            copy, original = tree.need(*keys, name), tree.need(*_HEAD, name)
            if copy.plain() != original.plain():
                yield copy.problem(
                    "copies_differ",
                    f"Gt2YoloTarget's {name} differ from YOLOv3Head's ({original.place}), so boxes "
                    "are trained for one set and decoded with another",
                )


def _head_options(tree: Node, rule: BestShape) -> dict[str, Any] | None:
    if tree.at(*_HEAD, "iou_aware"):
        return None
    scale_x_y = _setting(tree, [_LOSS], "scale_x_y", 1)
    is_v3 = scale_x_y == 1 and rule.iou_thresh >= 1
    return {"flavour": "v3"} if is_v3 else {"flavour": "v4", "scale_x_y": scale_x_y}


def _limit(tree: Node) -> Limit | None:
    """100 is MultiClassNMS's default, and -1 keeps all. Before 2.0 the NMS was in the head."""
    stated = _first(tree, [("BBoxPostProcess", "nms"), (*_HEAD, "nms")], "keep_top_k")
    count = stated.whole(-1) if stated else 100
    return Limit(count, "keep_top_k of the NMS") if count > 0 else None


def _preprocessing(tree: Node, assumed: Assumptions) -> Preprocessing:
    if not (input_wh := _own_size(tree)):
        assumed.append(assumed_size(input_wh := _USUAL_WH))
    steps: list[Step] = []
    for keys in _transforms(tree, "RandomExpand"):
        ratio, chance = _setting(tree, [keys], "ratio", 4), _setting(tree, [keys], "prob", 0.5)
        steps.append(Window(1, max(ratio, 1), chance))
    for keys in _transforms(tree, "RandomCrop"):
        low, high = scaling.pair() if (scaling := tree.get(*keys, "scaling")) else (0.3, 1)
        steps.append(Window(low, high, CROP_CHANCE))
        assumed.append(CROP_ASSUMPTION)
    keeps_ratio = any(tree.at(*keys, "keep_ratio") for keys in _resizes(tree, "TrainReader"))
    max_boxes = _setting(tree, _transforms(tree, "PadBox"), "num_max_boxes", 0)
    return Preprocessing(
        input_wh,
        "letterbox" if keeps_ratio else "stretch",
        Augmentation(tuple(steps)),
        max_boxes_per_image=int(max_boxes) or None,
    )


def _with_training_sizes(tree: Node, found: Description) -> Description:
    input_wh, steps = found.detector.input_size, found.detector.preprocessing.augmentation.steps
    for keys in _resizes(tree, "TrainReader")[-1:]:
        if (sizes := _scaled_sizes(tree, keys, input_wh)) != [input_wh]:
            steps += (InputSizes(tuple(sizes), input_wh),)
    return found.with_preprocessing(augmentation=Augmentation(steps))


def _resizes(tree: Node, *readers: str) -> list[Keys]:
    """The transforms that state a size."""
    names = ("Resize", "BatchRandomResize", "RandomResize")
    found = (keys for each in readers for name in names for keys in _transforms(tree, name, each))
    return [keys for keys in found if tree.get(*keys, "target_size")]


def _sizes(tree: Node, keys: Keys) -> list[tuple[int, int]]:
    """(w, h) of each size of one of `_resizes`. Paddle writes a size as one side or as [h, w]."""
    node = tree.need(*keys, "target_size")
    is_choice = keys[-1] != "Resize" and isinstance(node.value, list)
    sizes = [
        [int(side) or 1 for side in item.pair()] if isinstance(item.value, list) else [item.whole()]
        for item in (node.items() if is_choice else [node])
    ]
    return [(size[-1], size[0]) for size in sizes]


def _own_size(tree: Node) -> tuple[int, int] | None:
    """The size at which the model is evaluated, or else the largest at which it is trained."""
    found = _resizes(tree, "EvalReader", "TestReader", "TrainReader")
    return max(_sizes(tree, found[0])) if found else None


def _scaled_sizes(tree: Node, keys: Keys, input_wh: tuple[int, int]) -> list[tuple[int, int]]:
    scaling = Scaling(_own_size(tree) or input_wh, input_wh, max(_strides(tree)))
    return list(map(scaling.size, _sizes(tree, keys)))


def _size_changes(tree: Node, input_wh: tuple[int, int]) -> Iterator[tuple[Keys, Any]]:
    for keys in _resizes(tree, "TrainReader", "EvalReader", "TestReader"):
        sizes = _scaled_sizes(tree, keys, input_wh)
        choices = [w if w == h else [h, w] for w, h in sizes]
        yield (*keys, "target_size"), list(sizes[0][::-1]) if keys[-1] == "Resize" else choices
    shape = ("TestReader", "inputs_def", "image_shape")
    if found := tree.get(*shape):
        yield shape, [*(item.plain() for item in found.items()[:-2]), *input_wh[::-1]]
