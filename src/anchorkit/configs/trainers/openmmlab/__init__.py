"""An MMDetection or MMYOLO config as a `Config`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from anchorkit.configs.config import Config
from anchorkit.configs.description import OTA_ASSUMPTION, Assumptions, Description, ReadOptions
from anchorkit.configs.syntax.inheritance import InheritedConfig, changed, class_count_changes
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import UNKNOWN, Keys, Node, plain_numbers
from anchorkit.configs.trainer import Command, Trainer
from anchorkit.configs.trainers import ANCHOR_FREE
from anchorkit.configs.trainers.openmmlab import language
from anchorkit.configs.trainers.openmmlab.generator import (
    generator_changes,
    pipeline_problems,
    read_assigner,
    read_generator,
    stride_problems,
)
from anchorkit.configs.trainers.openmmlab.language import LANGUAGE, WITH_LISTS
from anchorkit.configs.trainers.openmmlab.pipelines import (
    read_preprocessing,
    read_resizing,
    size_changes,
    with_training_sizes,
)
from anchorkit.detector import AnchorList, Assigner, Detector, Points, TaskAligned
from anchorkit.detector.anchors import Level, in_order_of
from anchorkit.detector.assigners import BestShape, Ratio, ShapeAssigner
from anchorkit.detector.assigners.region import FIRST_SIM_OTA, REG_MAX
from anchorkit.detector.generators import MMDetectionDefaultBoxes
from anchorkit.errors import ConfigError, Problem

_COMMAND = Command(
    "python tools/train.py {config}",
    fine_tuning="--cfg-options load_from={weights}",
    other_weights="WEIGHTS.pth",
)
MMDETECTION = Trainer("MMDetection", equal_counts=True, command=_COMMAND)
MMYOLO = Trainer(
    "MMYOLO",
    equal_counts=True,
    aspect_setting="max_aspect_ratio of YOLOv5RandomAffine in the config's training pipeline",
    command=_COMMAND,
)


def read(source: ConfigText, options: ReadOptions) -> Description:
    assumed: Assumptions = []
    inherited = InheritedConfig(source, LANGUAGE)
    _check_kind(inherited)
    try:
        return _read(inherited, assumed)
    except ConfigError as error:
        absent = [*inherited.missing, *inherited.outlined]
        if not absent:
            raise
        raise ConfigError(f"{error} (the base file {absent[0].value!r} was not found)") from None


def _read(inherited: InheritedConfig, assumed: Assumptions) -> Description:
    tree = inherited.tree
    for reference in inherited.missing:
        assumed.append(f"The base {reference.value!r}, which was not found, changes nothing here.")
    for reference in inherited.outlined:
        assumed.append(f"The base {reference.value!r}, which was not found, is the stock file.")
    if language.has_generator(tree):
        return _read_with_generator(inherited, assumed)
    head = tree.need(*language.HEAD)
    if language.kind(head) in language.POINT_HEADS:
        return _read_anchor_free(inherited, head, assumed)
    is_mmyolo = bool(head.get("prior_generator"))
    listed = tree.need(*language.generator(tree), "base_sizes")
    levels = _levels(listed, language.level_strides(tree))
    usual_wh = (640, 640) if is_mmyolo else (608, 608)
    rule = _ratio_rule(head, assumed) if is_mmyolo else _grid_rule(tree, assumed)
    is_covered = language.kind(head) in ("YOLOV3Head", "YOLOv5Head", "YOLOv7Head")
    preprocessing = read_preprocessing(tree, usual_wh, assumed)
    return Description(
        path=inherited.origin.source.path,
        trainer=_for_this_run(MMYOLO if is_mmyolo else MMDETECTION, tree),
        detector=Detector(AnchorList.from_levels(levels), rule, preprocessing),
        classes=_classes(tree),
        loss_settings={"anchor_t": rule.reach} if is_mmyolo else {},
        problems=tuple(_problems(inherited, listed, len(levels[0].anchors))),
        head_options={"flavour": "v5" if is_mmyolo else "v3"} if is_covered else None,
        assumptions=assumed,
        origin=inherited.origin,
        anchors_at=listed,
        follow=partial(with_training_sizes, tree),
    )


def _read_with_generator(inherited: InheritedConfig, assumed: Assumptions) -> Description:
    tree, path = inherited.tree, inherited.origin.source.path
    generator, fault = read_generator(inherited)
    is_ssd = isinstance(generator, MMDetectionDefaultBoxes)
    preprocessing = read_resizing(tree, generator.strides[-1] if is_ssd else None, assumed)
    assert preprocessing.padding
    assigner = read_assigner(tree, preprocessing.padding, assumed)
    place = tree.need(*language.anchor_head(tree), "anchor_generator")
    trainer = replace(MMDETECTION, equal_counts=not is_ssd, fixed_input=is_ssd)
    return Description(
        path=path,
        trainer=_for_this_run(trainer, tree),
        detector=Detector(generator, assigner, preprocessing),
        classes=_classes(tree),
        problems=(
            *([fault] if fault else []),
            *stride_problems(tree, generator.strides),
            *pipeline_problems(inherited),
        ),
        anchors_at=place,
        assumptions=assumed,
        origin=inherited.origin,
    )


def _read_anchor_free(inherited: InheritedConfig, head: Node, assumed: Assumptions) -> Description:
    tree, module = inherited.tree, head.get("head_module")
    strides = tuple(sorted(language.level_strides(tree)))
    rule: Assigner[Points] = FIRST_SIM_OTA
    reg_max = 1
    if language.kind(head) == "YOLOv8Head":
        stated = head.get("head_module", "reg_max")
        rule, reg_max = TaskAligned(), stated.whole() if stated else REG_MAX
    elif radius := tree.get("model", "train_cfg", "assigner", "center_radius"):
        rule = replace(FIRST_SIM_OTA, radius_cells=radius.positive())
    return Description(
        path=inherited.origin.source.path,
        trainer=_for_this_run(MMYOLO if module else MMDETECTION, tree),
        detector=Detector(
            Points(strides, reg_max), rule, read_preprocessing(tree, (640, 640), assumed)
        ),
        classes=_classes(tree),
        follow=partial(with_training_sizes, tree),
        assumptions=assumed,
        origin=inherited.origin,
    )


def _classes(tree: Node) -> int | None:
    count = language.class_count(tree)
    return count.whole() if count and count.value is not UNKNOWN else None


def _for_this_run(trainer: Trainer, tree: Node) -> Trainer:
    if tree.get("load_from"):
        command = replace(_COMMAND, fine_tuning="", from_scratch="--cfg-options load_from=None")
        trainer = replace(trainer, command=command)
    hooks = tree.get("custom_hooks")
    if hooks and any(language.kind(hook) == "YOLOAutoAnchorHook" for _, hook in hooks.entries()):
        advice = "Remove YOLOAutoAnchorHook from custom_hooks, or it will replace these anchors."
        trainer = replace(trainer, advice=(advice,))
    return trainer


def _check_kind(inherited: InheritedConfig) -> None:
    tree = inherited.tree
    found = tree.get(*language.generator(tree))
    if language.kind(found) in ("YOLOAnchorGenerator", "YOLOAutoAnchorGenerator"):
        return
    if language.kind(tree.get(*language.HEAD)) in language.POINT_HEADS or language.has_generator(
        tree
    ):
        return
    model = tree.get("model")
    parts = list(model.walk()) if model else []
    for _, node in parts:
        if "AnchorGenerator" in language.kind(node):
            raise node.error(
                "this model makes its anchors from scales and ratios in a way that is not "
                f"modelled; expected {' or '.join(language.GENERATORS)} as the anchor_generator of "
                "model.rpn_head or model.bbox_head"
            )
    way = (
        (*language.RPN, "anchor_generator") if tree.get(*language.RPN) else language.generator(tree)
    )
    for keys, node in parts:
        if node.value is UNKNOWN and ("model", *keys) == (*way, "type")[: len(keys) + 1]:
            raise node.unexpected("a literal")
    head = tree.get(*language.anchor_head(tree))
    if head and language.kind(head) in language.ANCHOR_HEADS and not inherited.missing:
        raise head.error("this head has no anchor_generator with a type; write it out")
    if language.kind(tree.get(*language.HEAD)) not in ("", *language.ANCHOR_HEADS) and not (
        found and found.get("base_sizes")
    ):
        raise ConfigError(f"{tree.source.path}: {ANCHOR_FREE}")
    if inherited.missing:
        # Bases for datasets and schedules are kept in a folder called _base_.
        reference = min(inherited.missing, key=lambda each: "_base_" in each.value)
        raise reference.error(
            f"the base file {reference.value!r} was not found, and the model's head is in no other"
        )
    raise ConfigError(f"{tree.source.path}: no model.bbox_head or model.rpn_head has anchors")


def _levels(listed: Node, strides: list[int]) -> list[Level]:
    rows = [row.pairs() for row in listed.items("a list of (w, h) pairs for each level")]
    if len(rows) != len(strides) or len({len(row) for row in rows}) > 1:
        raise listed.error(
            f"the levels have {[len(row) for row in rows]} anchors; expected the same number for "
            f"each of the strides {strides}"
        )
    return sorted(map(Level, strides, rows), key=lambda level: level.stride)


def _ratio_rule(head: Node, assumed: Assumptions) -> ShapeAssigner:
    if language.kind(head) == "YOLOv7Head":
        assumed.append(OTA_ASSUMPTION)
    return Ratio(head.number_at("prior_match_thr", 4, minimum=1))


def _grid_rule(tree: Node, assumed: Assumptions) -> ShapeAssigner:
    assumed.append(
        "GridAssigner compares anchors by their IoU with the box from the middle of its cell; "
        "the best-shape rule is used."
    )
    assigner = tree.get("model", "train_cfg", "assigner") or tree.get("train_cfg", "assigner")
    return BestShape(assigner.number_at("pos_iou_thr", 0.5) if assigner else 0.5)


def _problems(inherited: InheritedConfig, listed: Node, count: int) -> Iterator[Problem]:
    variable = inherited.written_here("anchors")
    if variable and isinstance(variable.value, list) and variable.plain() != listed.plain():
        yield variable.problem(
            "copies_differ", "anchors is not passed to the model's base_sizes, so it has no effect"
        )
    if module := inherited.tree.get(*language.PRIOR_COUNT[:-1]):
        declared = module.number_at("num_base_priors", language.DEFAULT_PRIOR_COUNT)
        if declared != count:
            yield (module.get("num_base_priors") or module).problem(
                "num_mismatch",
                f"num_base_priors is {declared:g}, but each level has {count} anchors",
            )


def write(source: ConfigText, config: Config) -> ConfigText:
    inherited = InheritedConfig(source, LANGUAGE)
    tree = inherited.tree
    if config.generator is None:
        source = changed(source, LANGUAGE, _anchor_changes(inherited, config))
        changes = list(_size_changes(tree, config.input_size))
    else:
        source = changed(source, WITH_LISTS, list(generator_changes(inherited, config.generator)))
        changes = []
        if not config.trainer.fixed_input:
            own = read_resizing(tree, None, [])
            changes += size_changes(inherited, own, config.input_size)
    return changed(source, LANGUAGE, [*_class_changes(inherited, config.classes), *changes])


def _class_changes(inherited: InheritedConfig, classes: int | None) -> Iterator[tuple[Keys, Any]]:
    tree, old = inherited.tree, language.class_count(inherited.tree)
    if inherited.written_here("num_classes"):
        yield from class_count_changes(tree, ("num_classes",), old, classes)
    for keys, count in class_count_changes(tree, ("model",), old, classes):
        # An RPN has one class, whatever the dataset has.
        if keys[:2] != language.RPN:
            yield keys, count


def _anchor_changes(inherited: InheritedConfig, config: Config) -> list[tuple[Keys, Any]]:
    tree = inherited.tree
    levels = in_order_of(config.levels, language.level_strides(tree))
    rows = [plain_numbers(level.anchors) for level in levels]
    changes: list[tuple[Keys, Any]] = []
    if (variable := inherited.written_here("anchors")) and isinstance(variable.value, list):
        changes.append((("anchors",), rows))
    changes.append(((*language.generator(tree), "base_sizes"), rows))
    declared = tree.at(*language.PRIOR_COUNT) or language.DEFAULT_PRIOR_COUNT
    if tree.get(*language.PRIOR_COUNT[:-1]) and declared != len(rows[0]):
        changes.append((language.PRIOR_COUNT, len(rows[0])))
    return changes


def _size_changes(tree: Node, input_wh: tuple[int, int]) -> Iterator[tuple[Keys, Any]]:
    """Every size in every pipeline, after the variable that most of them are made from."""
    own_wh = language.own_size(tree)
    if own_wh is None or own_wh == input_wh:
        return
    for name in ("img_scale", "input_size"):
        if tree.at(name) == list(own_wh):
            yield (name,), list(input_wh)
    for keys, node in tree.walk():
        for key, value in _transform_changes(tree, node, own_wh, input_wh):
            yield (*keys, key), value


def _transform_changes(
    tree: Node, transform: Node, own_wh: tuple[int, int], input_wh: tuple[int, int]
) -> Iterator[tuple[str, Any]]:
    if sizes := [language.resized(tree, size, input_wh) for size in language.sizes_of(transform)]:
        key = next(key for key in language.SIZE_KEYS if transform.get(key))
        yield key, sizes if transform.get(key, 0, 0) else sizes[0]
    elif language.kind(transform).endswith("MixUp") and transform.at("img_scale") == list(own_wh):
        yield "img_scale", list(input_wh)
    if sides := language.batch_sides(tree, transform, input_wh):
        yield "random_size_range", sides
    # The border crops a mosaic, which is twice the input size, back to the input size.
    if transform.at("border") == [-side // 2 for side in own_wh]:
        yield "border", [-side // 2 for side in input_wh]
    if language.kind(transform) == "BatchShapePolicy" and transform.at("img_size") == own_wh[0]:
        yield "img_size", input_wh[0]
