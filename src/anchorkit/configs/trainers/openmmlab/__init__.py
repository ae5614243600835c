"""The Python configs of MMDetection and MMYOLO: which head they have, and the YOLO heads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from anchorkit.configs.config import Config
from anchorkit.configs.description import (
    OTA_ASSUMPTION,
    Assumptions,
    Description,
    ReadOptions,
    Scaling,
)
from anchorkit.configs.syntax.inheritance import InheritedConfig, changed, class_count_changes
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import UNKNOWN, Keys, Node, plain_numbers
from anchorkit.configs.trainer import Command, Trainer
from anchorkit.configs.trainers import ANCHOR_FREE
from anchorkit.configs.trainers.openmmlab import generator, pipelines
from anchorkit.configs.trainers.openmmlab.generator import ANCHOR_HEADS, HEAD, RPN, has_generator
from anchorkit.configs.trainers.openmmlab.language import LANGUAGE, WITH_LISTS, kind
from anchorkit.detector import AnchorList, Assigner, Detector, Limit, Points, TaskAligned
from anchorkit.detector.anchors import Level, in_order_of
from anchorkit.detector.assigners import BestShape, Ratio, ShapeAssigner
from anchorkit.detector.assigners.region import FIRST_SIM_OTA, REG_MAX
from anchorkit.errors import ConfigError, Problem, argument

_MODULE: Keys = (*HEAD, "head_module")
_DEFAULT_PRIOR_COUNT = 3
_POINT_HEADS = ("YOLOv8Head", "YOLOXHead")
_USED_BY_RUNNER = ("train_dataloader", "val_dataloader", "test_dataloader", "data", "model")


def read(source: ConfigText, options: ReadOptions) -> Description:
    inherited = InheritedConfig(source, LANGUAGE)
    tree = inherited.tree
    assumed: Assumptions = [
        f"The base {reference.value!r}, which was not found, {effect}."
        for references, effect in (
            (inherited.missing, "changes nothing here"),
            (inherited.outlined, "is the stock file"),
        )
        for reference in references
    ]
    if kind(tree.get(*_priors(tree))) in ("YOLOAnchorGenerator", "YOLOAutoAnchorGenerator"):
        describe = _with_anchor_list
    elif has_generator(tree):
        describe = generator.describe
    elif kind(tree.get(*HEAD)) in _POINT_HEADS:
        describe = _with_points
    else:
        raise _refusal(inherited)
    try:
        found, count = describe(inherited, _trainer(tree), assumed), _class_count(tree)
        classes = count.whole() if count and count.value is not UNKNOWN else None
    except ConfigError as error:
        if absent := [*inherited.missing, *inherited.outlined]:
            cause = f"the base file {absent[0].value!r} was not found"
            raise ConfigError(f"{error} ({cause})") from None
        raise
    detector = replace(found.detector, max_detections=_max_detections(tree))
    return replace(
        found, detector=detector, classes=classes, assumptions=assumed, origin=inherited.origin
    )


def write(source: ConfigText, config: Config) -> ConfigText:
    inherited = InheritedConfig(source, LANGUAGE)
    if has_generator(inherited.tree):
        changes = generator.changes(inherited, config.detector.anchors)
        source = changed(source, WITH_LISTS, list(changes))
    else:
        source = changed(source, LANGUAGE, list(_anchor_changes(inherited, config.levels)))
    scaling = Scaling(config.stated.detector.input_size, config.input_size)
    sizes = () if scaling.new_wh == scaling.own_wh else _size_changes(inherited, config, scaling)
    return changed(source, LANGUAGE, [*_class_changes(inherited, config.classes), *sizes])


def _trainer(tree: Node) -> Trainer:
    command = Command(
        "python tools/train.py {config}",
        fine_tuning="" if tree.get("load_from") else "--cfg-options load_from={weights}",
        from_scratch="--cfg-options load_from=None" if tree.get("load_from") else "",
        other_weights="WEIGHTS.pth",
    )
    hooks = tree.get("custom_hooks")
    refits = hooks and any(kind(hook) == "YOLOAutoAnchorHook" for _, hook in hooks.entries())
    advice = "Remove YOLOAutoAnchorHook from custom_hooks, or it will replace these anchors."
    aspect = "max_aspect_ratio of YOLOv5RandomAffine in the config's training pipeline"
    is_mmyolo = tree.get(*_MODULE) or tree.get(*HEAD, "prior_generator")
    return Trainer(
        "MMYOLO" if is_mmyolo else "MMDetection",
        equal_counts=True,
        aspect_setting=aspect if is_mmyolo else None,
        command=command,
        advice=(advice,) if refits else (),
    )


def _with_anchor_list(
    inherited: InheritedConfig, trainer: Trainer, assumed: Assumptions
) -> Description:
    tree = inherited.tree
    head, listed = tree.need(*HEAD), tree.need(*_priors(tree), "base_sizes")
    rows = [row.pairs() for row in listed.items("a list of (w, h) pairs for each level")]
    strides = _strides(tree.need(*_priors(tree), "strides"))
    if len(rows) != len(strides) or len({len(row) for row in rows}) > 1:
        raise listed.error(
            f"the levels have {[len(row) for row in rows]} anchors; expected the same number for "
            f"each of the strides {strides}"
        )
    anchors = AnchorList.from_levels(sorted(map(Level, strides, rows), key=lambda x: x.stride))
    rule: ShapeAssigner
    if is_mmyolo := bool(head.get("prior_generator")):
        assumed += [OTA_ASSUMPTION] * (kind(head) == "YOLOv7Head")
        rule = Ratio(head.number_at("prior_match_thr", 4, minimum=1))
    else:
        assumed.append(
            "GridAssigner compares anchors by their IoU with the box from the middle of its cell; "
            "the best-shape rule is used."
        )
        assigner = tree.get(*generator.settings_keys(tree, "train_cfg"), "assigner")
        rule = BestShape(assigner.number_at("pos_iou_thr", 0.5) if assigner else 0.5)
    usual_wh = (640, 640) if is_mmyolo else (608, 608)
    is_covered = kind(head) in ("YOLOV3Head", "YOLOv5Head", "YOLOv7Head")
    return Description(
        path=inherited.origin.source.path,
        trainer=trainer,
        detector=Detector(anchors, rule, pipelines.yolo_preprocessing(tree, usual_wh, assumed)),
        loss_settings={"anchor_t": rule.reach} if is_mmyolo else {},
        problems=tuple(_list_problems(inherited, listed, len(rows[0]))),
        head_options={"flavour": "v5" if is_mmyolo else "v3"} if is_covered else None,
        anchors_at=listed,
        follow=partial(pipelines.with_training_sizes, tree),
    )


def _with_points(inherited: InheritedConfig, trainer: Trainer, assumed: Assumptions) -> Description:
    tree = inherited.tree
    listed = tree.get(*_MODULE, "featmap_strides") or tree.get(*HEAD, "strides")
    strides = tuple(sorted(_strides(listed))) if listed else (8, 16, 32)
    rule: Assigner[Points] = FIRST_SIM_OTA
    reg_max = 1
    if kind(tree.get(*HEAD)) == "YOLOv8Head":
        stated = tree.get(*_MODULE, "reg_max")
        rule, reg_max = TaskAligned(), stated.whole() if stated else REG_MAX
    elif radius := tree.get("model", "train_cfg", "assigner", "center_radius"):
        rule = replace(FIRST_SIM_OTA, radius_cells=radius.positive())
    preprocessing = pipelines.yolo_preprocessing(tree, (640, 640), assumed)
    return Description(
        path=inherited.origin.source.path,
        trainer=replace(trainer, is_tunable=False),
        detector=Detector(Points(strides, reg_max), rule, preprocessing),
        follow=partial(pipelines.with_training_sizes, tree),
    )


def _refusal(inherited: InheritedConfig) -> ConfigError:
    """Why none of the kinds of head that are read was found."""
    tree, model = inherited.tree, inherited.tree.get("model")
    if model and (queries := model.get("query_head")):
        return queries.error(
            "this model finds objects by queries, as Co-DETR does. Any anchors in it only feed "
            "auxiliary heads, so it is not read"
        )
    parts = list(model.walk(("model",))) if model else []
    for _, node in parts:
        if "AnchorGenerator" in kind(node):
            return node.error(
                "this model makes its anchors from scales and ratios in a way that is not "
                f"modelled; expected {' or '.join(generator.KINDS)} as the anchor_generator of "
                "model.rpn_head or model.bbox_head"
            )
    way = (*RPN, "anchor_generator") if tree.get(*RPN) else _priors(tree)
    for keys, node in parts:
        if node.value is UNKNOWN and keys == (*way, "type")[: len(keys)]:
            return node.unexpected("a literal")
    head = tree.get(*way[:-1])
    if head and kind(head) in ANCHOR_HEADS and not inherited.missing:
        return head.error("this head has no anchor_generator with a type; write it out")
    has_sizes = tree.get(*_priors(tree), "base_sizes")
    if kind(tree.get(*HEAD)) not in ("", *ANCHOR_HEADS) and not has_sizes:
        return ConfigError(f"{tree.source.path}: {ANCHOR_FREE}")
    if inherited.missing:
        # Bases for datasets and schedules are kept in a folder called _base_.
        reference = min(inherited.missing, key=lambda each: "_base_" in each.value)
        return reference.error(
            f"the base file {reference.value!r} was not found, and the model's head is in no other"
        )
    return ConfigError(
        f"{tree.source.path}: this is not a detector with a model.bbox_head or model.rpn_head that "
        "has anchors; name the config that you train with"
    )


def _priors(tree: Node) -> Keys:
    """Where a YOLO head lists its anchors."""
    return *HEAD, "prior_generator" if tree.get(*HEAD, "prior_generator") else "anchor_generator"


def _strides(listed: Node) -> list[int]:
    return [(item.get(0) or item).whole() for item in listed.items()]


def _class_count(tree: Node) -> Node | None:
    if tree.get(*RPN):
        # A cascade has a list of heads.
        heads = tree.get("model", "roi_head", "bbox_head")
        return heads and (heads.get("num_classes") or heads.get(0, "num_classes"))
    return tree.get(*_MODULE, "num_classes") or tree.get(*HEAD, "num_classes")


def _max_detections(tree: Node) -> Limit | None:
    """The lowest `max_per_img`. An R-CNN finds no more objects than its RPN proposes."""
    is_plain_yolox = kind(tree.get(*HEAD)) == "YOLOXHead" and not tree.get(*_MODULE)
    if is_plain_yolox or tree.at("model", "test_cfg", "yolox_style"):
        return None  # These keep every detection, whatever is set.
    root = generator.settings_keys(tree, "test_cfg")
    places = [(*root, *stage, "max_per_img") for stage in ((), ("rcnn",), ("rpn",))]
    counts = {".".join(map(str, keys)): tree.at(*keys) for keys in places}
    return min(
        (Limit(n, name) for name, n in counts.items() if type(n) is int and n > 0), default=None
    )


def _list_problems(inherited: InheritedConfig, listed: Node, count: int) -> Iterator[Problem]:
    variable = inherited.written_here("anchors")
    if variable and isinstance(variable.value, list) and variable.plain() != listed.plain():
        yield variable.problem(
            "copies_differ", "anchors is not passed to the model's base_sizes, so it has no effect"
        )
    module = inherited.tree.get(*_MODULE)
    if module and (declared := module.number_at("num_base_priors", _DEFAULT_PRIOR_COUNT)) != count:
        yield (module.get("num_base_priors") or module).problem(
            "num_mismatch", f"num_base_priors is {declared:g}, but each level has {count} anchors"
        )


def _anchor_changes(
    inherited: InheritedConfig, levels: tuple[Level, ...]
) -> Iterator[tuple[Keys, Any]]:
    tree = inherited.tree
    strides = _strides(tree.need(*_priors(tree), "strides"))
    rows = [plain_numbers(level.anchors) for level in in_order_of(levels, strides)]
    if (variable := inherited.written_here("anchors")) and isinstance(variable.value, list):
        yield ("anchors",), rows
    yield (*_priors(tree), "base_sizes"), rows
    module = tree.get(*_MODULE)
    if module and module.number_at("num_base_priors", _DEFAULT_PRIOR_COUNT) != len(rows[0]):
        yield (*_MODULE, "num_base_priors"), len(rows[0])


def _class_changes(inherited: InheritedConfig, classes: int | None) -> Iterator[tuple[Keys, Any]]:
    tree, old = inherited.tree, _class_count(inherited.tree)
    if inherited.written_here("num_classes"):
        yield from class_count_changes(tree, ("num_classes",), old, classes)
    for keys, count in class_count_changes(tree, ("model",), old, classes):
        # An RPN has one class, whatever the dataset has.
        if keys[:2] != RPN:
            yield keys, count


def _size_changes(
    inherited: InheritedConfig, config: Config, scaling: Scaling
) -> Iterator[tuple[Keys, Any]]:
    tree = inherited.tree
    if has_generator(tree):
        variables = filter(inherited.written_here, ("train_pipeline", "test_pipeline"))
        roots = [*variables, *filter(tree.get, _USED_BY_RUNNER)]
        if not (changes := list(pipelines.size_changes(tree, roots, config.resize, scaling))):
            raise tree.error(f"no pipeline resizes, so {argument('size')} cannot be written")
        yield from changes
    elif pipelines.stated_size(tree):
        # First the variable that most of a YOLO's sizes are made from.
        for name in ("img_scale", "input_size"):
            if tree.at(name) == list(scaling.own_wh):
                yield (name,), list(scaling.new_wh)
        in_cells = scaling._replace(multiple=max(config.strides))
        yield from pipelines.size_changes(tree, tree.value, config.resize, in_cells)
