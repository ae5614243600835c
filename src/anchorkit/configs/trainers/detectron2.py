"""Detectron2's YAML configs of RetinaNet and of the R-CNN models."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from anchorkit.configs import generator_values as values
from anchorkit.configs.config import Config
from anchorkit.configs.description import Assumptions, Description, ReadOptions, Scaling
from anchorkit.configs.syntax.inheritance import InheritedConfig, changed, deepest_dict, merged
from anchorkit.configs.syntax.python import evaluate_string
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import MAX_NUMBER, UNKNOWN, Keys, Node, plain_lists
from anchorkit.configs.syntax.yaml_tree import LANGUAGE, Expression, parse_yaml
from anchorkit.configs.trainer import Command, Trainer
from anchorkit.configs.trainers import SCALE_AND_RATIO
from anchorkit.detector import Detector, Limit, Padding, Preprocessing
from anchorkit.detector.assigners.grid_iou import Border
from anchorkit.detector.assigners.iou import Fallback, MaxIou
from anchorkit.detector.augmentation import Augmentation, training_scale
from anchorkit.detector.generators import Detectron2Anchors, Numbers
from anchorkit.errors import ConfigError, Problem

# From detectron2/config/defaults.py.
_DEFAULTS = """
MODEL:
  META_ARCHITECTURE: GeneralizedRCNN
  BACKBONE: {NAME: build_resnet_backbone}
  RESNETS: {RES5_DILATION: 1}
  FPN: {IN_FEATURES: []}
  PROPOSAL_GENERATOR: {NAME: RPN}
  ANCHOR_GENERATOR:
    NAME: DefaultAnchorGenerator
    SIZES: [[32, 64, 128, 256, 512]]
    ASPECT_RATIOS: [[0.5, 1.0, 2.0]]
    OFFSET: 0.0
  RPN:
    IN_FEATURES: [res4]
    IOU_THRESHOLDS: [0.3, 0.7]
    IOU_LABELS: [0, -1, 1]
    BOUNDARY_THRESH: -1
  RETINANET:
    IN_FEATURES: [p3, p4, p5, p6, p7]
    IOU_THRESHOLDS: [0.4, 0.5]
    IOU_LABELS: [0, -1, 1]
    NUM_CLASSES: 80
  ROI_HEADS: {NUM_CLASSES: 80}
INPUT:
  MIN_SIZE_TRAIN: [800]
  MIN_SIZE_TRAIN_SAMPLING: choice
  MAX_SIZE_TRAIN: 1333
  MIN_SIZE_TEST: 800
  MAX_SIZE_TEST: 1333
  CROP: {ENABLED: false, TYPE: relative_range, SIZE: [0.9, 0.9]}
"""
_GENERATOR: Keys = ("MODEL", "ANCHOR_GENERATOR")
_ARCHITECTURE: Keys = ("MODEL", "META_ARCHITECTURE")
_SIZE_AXES = {"MIN_SIZE_TRAIN": 1, "MIN_SIZE_TEST": 1, "MAX_SIZE_TRAIN": 0, "MAX_SIZE_TEST": 0}

_ARCHITECTURES = ("GeneralizedRCNN", "RetinaNet", "ProposalNetwork", "PanopticFPN")
# Other projects have a MODEL section too. Those that Detectron2 grew from share many of its keys.
_OWN_KEYS = "META_ARCHITECTURE ANCHOR_GENERATOR MASK_ON RESNETS RETINANET ROI_HEADS RPN WEIGHTS"
_OLDER_KEYS = "CONV_BODY BACKBONE.CONV_BODY PRIORS RPN.ANCHOR_SIZES RPN.ANCHOR_STRIDE WEIGHT"
_FEATURE = re.compile(r"([A-Za-z_]+)([0-9])")
_VALUE_STARTS = (*"([0123456789.-", "True", "False")
_ADVICE = (
    "Use this config for inference too, and remove any line of your scripts that sets "
    "cfg.MODEL.ANCHOR_GENERATOR."
)


def read(source: ConfigText, options: ReadOptions) -> Description:
    inherited = InheritedConfig(source, _LANGUAGE)
    tree = _with_defaults(inherited.tree)
    assumed: Assumptions = list(_check_model(inherited.tree, tree))
    generator = _generator(tree, assumed)
    sizes, class_keys = tree.need(*_GENERATOR, "SIZES"), _class_keys(tree)
    weights = tree.at("MODEL", "WEIGHTS")
    is_pretrained = weights and "ImageNetPretrained" not in str(weights)
    command = Command(
        "python tools/train_net.py --config-file {config}",
        fine_tuning="" if is_pretrained else "MODEL.WEIGHTS {weights}",
        other_weights="WEIGHTS.pkl",
    )
    return Description(
        path=source.path,
        trainer=Trainer("Detectron2", equal_counts=True, command=command, advice=(_ADVICE,)),
        detector=Detector(
            generator, _matcher(tree), _preprocessing(tree, assumed), max_detections=_limit(tree)
        ),
        classes=tree.need(*class_keys).whole() if class_keys else None,
        problems=tuple(_size_problems(sizes, generator.sizes)),
        assumptions=assumed,
        anchors_at=sizes,
        origin=inherited.origin,
    )


def write(source: ConfigText, config: Config) -> ConfigText:
    """The head's channels follow the sizes and ratios by themselves."""
    tree, own = _with_defaults(InheritedConfig(source, _LANGUAGE).tree), config.stated
    old, new = own.detector.anchors.parameters, config.detector.anchors.parameters
    changes: dict[Keys, Any] = {}
    for name in ("SIZES", "ASPECT_RATIOS"):
        if new[name] != old[name]:
            changes[(*_GENERATOR, name)] = _in_form_of(tree.need(*_GENERATOR, name), new[name])
    if (class_keys := _class_keys(tree)) and config.classes not in (None, own.classes):
        changes[class_keys] = config.classes
    scaling = Scaling(own.detector.input_size, config.input_size)
    for name, axis in _SIZE_AXES.items() if config.input_size != scaling.own_wh else ():
        sides = _sides(tree, name)
        if (scaled := [side and scaling.side(side, axis) for side in sides]) != sides:
            changes["INPUT", name] = scaled if tree.get("INPUT", name, 0) else scaled[0]
    return changed(source, _LANGUAGE, list(changes.items()))


def _check_model(stated: Node, tree: Node) -> Iterator[str]:
    """Refuses other frameworks and kinds of model, and yields what is assumed of this one."""
    if any(stated.get("MODEL", *keys.split(".")) for keys in _OLDER_KEYS.split()):
        raise ConfigError(f"{tree.source.path}: {SCALE_AND_RATIO}")
    if not any(stated.get("MODEL", key) for key in _OWN_KEYS.split()):
        raise ConfigError(
            f"{tree.source.path}: no model of Detectron2 here or in a base file; name the config "
            "that you train with"
        )
    parts = {_ARCHITECTURE: _ARCHITECTURES, (*_GENERATOR, "NAME"): (Detectron2Anchors.name,)}
    if not _is_retinanet(tree):
        parts["MODEL", "PROPOSAL_GENERATOR", "NAME"] = ("RPN",)
    for keys, known in parts.items():
        if (node := tree.need(*keys)).value in known:
            continue
        # Projects name a subclass after its parent. RRPN, though, has rotated boxes.
        parent = next((name for name in known if name in str(node.value)), None)
        if parent is None or "RRPN" in node.value:
            raise node.unexpected(f"{' or '.join(known)}; other kinds of model are not read")
        yield f"The class named at {node.place} uses anchors as {parent} does."
    signs = (("_BASE_",), _ARCHITECTURE, ("MODEL", "RPN", "IN_FEATURES"))
    if not any(stated.get(*keys) for keys in signs):
        yield (
            "The model is Detectron2's default, C4, as this file has no _BASE_ and no IN_FEATURES. "
            "If a script merges it over another config, name that one as its _BASE_."
        )


def _is_retinanet(tree: Node) -> bool:
    return "RetinaNet" in str(tree.at(*_ARCHITECTURE))


def _head(tree: Node) -> Node:
    """The settings of the head that has the anchors."""
    return tree.need("MODEL", "RETINANET" if _is_retinanet(tree) else "RPN")


def _class_keys(tree: Node) -> Keys | None:
    if tree.at(*_ARCHITECTURE) == "ProposalNetwork":
        return None
    return "MODEL", "RETINANET" if _is_retinanet(tree) else "ROI_HEADS", "NUM_CLASSES"


def _generator(tree: Node, assumed: Assumptions) -> Detectron2Anchors:
    node, features = tree.need(*_GENERATOR), _head(tree).need("IN_FEATURES")
    strides = values.rising([_stride(tree, name, assumed) for name in features.items()], features)
    sizes = _per_level(node, "SIZES", features, values.sizes)
    ratios = _per_level(node, "ASPECT_RATIOS", features, values.ratios)
    counts = [len(a) * len(b) for a, b in zip(sizes, ratios, strict=True)]
    place = node.need("SIZES" if len(set(map(len, ratios))) == 1 else "ASPECT_RATIOS")
    values.check_count(max(counts), place)
    if len(set(counts)) > 1:
        raise place.error(
            f"the levels have {counts} anchors in each cell; Detectron2 needs the same number on "
            "each, as they share one head"
        )
    offset = values.between(node.need("OFFSET"), 0, 0.999, "an offset")
    return Detectron2Anchors(
        feature_strides=strides, sizes=sizes, aspect_ratios=ratios, offset=offset
    )


def _stride(tree: Node, feature: Node, assumed: Assumptions) -> int:
    found = _FEATURE.fullmatch(str(feature.value))
    if not found:
        raise feature.unexpected("a name that tells the stride, such as p3 or res4")
    if found[1] not in ("p", "res"):
        assumed.append(f"The feature {found[0]} has the stride {1 << int(found[2])}.")
    is_dilated = found[0] == "res5" and tree.at("MODEL", "RESNETS", "RES5_DILATION") == 2
    return 16 if is_dilated else 1 << int(found[2])


def _per_level(
    generator: Node, name: str, features: Node, read_row: Callable[[Node], Numbers]
) -> tuple[Numbers, ...]:
    """One list, flat or nested, stands for every level."""
    listed, n_levels = generator.need(name), len(features.value)
    rows = listed.items() if isinstance(listed.items()[0].value, list) else [listed]
    if len(rows) not in (1, n_levels):
        raise listed.error(
            f"{name} has {len(rows)} lists, but IN_FEATURES is {features.plain()}; give one list "
            "for each level, or one for all" + ("" if features.text else "; or is _BASE_ missing?")
        )
    return tuple(map(read_row, rows)) * (n_levels // len(rows))


def _in_form_of(old: Node, rows: tuple[Numbers, ...]) -> Any:
    """One list for all levels stays so, flat or nested, as long as the levels are alike."""
    if len(set(rows)) > 1:
        return plain_lists(rows)
    return plain_lists(rows[: len(old.value)] if old.get(0, 0) else rows[0])


def _size_problems(place: Node, rows: tuple[Numbers, ...]) -> Iterator[Problem]:
    if len(rows) > 1 and len(set(rows)) == 1 and len(rows[0]) >= len(rows):
        yield place.problem(
            "sizes_on_every_level",
            f"SIZES puts all of its {len(rows[0])} sizes on each of the {len(rows)} levels; for "
            "one size a level, give each its own list, as in [[32], [64], ...]",
        )


def _matcher(tree: Node) -> MaxIou:
    head = _head(tree)
    listed, labels = head.need("IOU_THRESHOLDS"), head.need("IOU_LABELS")
    ious = [values.between(item, 0.001, 1, "an IoU") for item in listed.items()]
    if ious != sorted(ious) or labels.plain() != {1: [0, 1], 2: [0, -1, 1]}.get(len(ious)):
        raise (listed if listed.text else labels).error(
            f"IOU_THRESHOLDS is {ious} and IOU_LABELS is {labels.plain()}; expected [negative, "
            "positive] with [0, -1, 1], or one threshold with [0, 1]"
        )
    margin_px = -1 if _is_retinanet(tree) else head.need("BOUNDARY_THRESH").number()
    return MaxIou(
        positive=ious[-1],
        negative=ious[0],
        fallback=Fallback("all", "own_best"),
        border=Border("ignore", margin_px) if margin_px >= 0 else Border(),
    )


def _limit(tree: Node) -> Limit | None:
    """An R-CNN finds no more boxes than its RPN proposes. A negative count means no limit."""
    defaults = {} if _is_retinanet(tree) else {"MODEL.RPN.POST_NMS_TOPK_TEST": 1000}
    defaults |= {"TEST.DETECTIONS_PER_IMAGE": 100} if _class_keys(tree) else {}
    limits = (
        Limit(stated.whole(-MAX_NUMBER) if (stated := tree.get(*name.split("."))) else count, name)
        for name, count in defaults.items()
    )
    return min((limit for limit in limits if limit.at_most > 0), default=None)


def _preprocessing(tree: Node, assumed: Assumptions) -> Preprocessing:
    padding, crop, steps = _padding(tree, assumed), tree.need("INPUT", "CROP"), []
    if crop.flag("ENABLED", False):
        fractions = crop.need("SIZE").two_items().value
        steps = values.crop(crop.at("TYPE"), fractions, crop.need("ENABLED"), assumed)
    _check_sampling(tree)
    if not (drawn := _sizes(tree, "TRAIN")):
        return Preprocessing((1333, 800), "none", padding=padding)
    input_wh = max(_sizes(tree, "TEST") or drawn)
    augmentation = Augmentation((*steps, *training_scale(drawn, input_wh, "short_side")))
    return Preprocessing(input_wh, "short_side", augmentation, padding=padding)


def _padding(tree: Node, assumed: Assumptions) -> Padding:
    """An FPN pads to the stride of its coarsest input. Other backbones do not pad."""
    is_fpn = "fpn" in str(tree.at("MODEL", "BACKBONE", "NAME")).lower()
    if not (is_fpn or any(name.startswith("p") for name in _head(tree).at("IN_FEATURES"))):
        return Padding()
    inputs = tree.need("MODEL", "FPN", "IN_FEATURES")
    names = [node for _, node in inputs.entries() if _FEATURE.fullmatch(str(node.value))]
    return Padding(_stride(tree, names[-1], assumed) if names else 32)


def _sizes(tree: Node, stage: str) -> list[tuple[int, int]]:
    """The limits of the long and the short side. Empty if the images are not resized."""
    long_px = max(_sides(tree, f"MAX_SIZE_{stage}"))
    return [(long_px, min(side, long_px)) for side in _sides(tree, f"MIN_SIZE_{stage}") if side]


def _sides(tree: Node, name: str) -> list[int]:
    """A short side of 0 turns resizing off, and a huge long side means no limit."""
    node = tree.need("INPUT", name)
    if name.startswith("MAX"):
        is_huge = type(node.value) is int and node.value > values.MAX_INPUT_PX
        return [values.MAX_INPUT_PX if is_huge else values.side_px(node)]
    # A config that was dumped from a script may have one number in place of a tuple.
    items = node.items() if name == "MIN_SIZE_TRAIN" and isinstance(node.value, list) else [node]
    return [0 if item.value == 0 else values.side_px(item) for item in items]


def _check_sampling(tree: Node) -> None:
    sampling, sides = tree.need("INPUT", "MIN_SIZE_TRAIN_SAMPLING"), _sides(tree, "MIN_SIZE_TRAIN")
    if sampling.value not in ("choice", "range"):
        raise sampling.unexpected("choice or range")
    is_range = sampling.value == "range" and tree.get("INPUT", "MIN_SIZE_TRAIN", 0)
    if is_range and (len(sides) != 2 or sides[0] > sides[1]):
        raise sampling.error(f"range needs a low and a high MIN_SIZE_TRAIN, but that is {sides}")


def _with_defaults(tree: Node) -> Node:
    """A default stands at the top of the named file, so that a message can point there."""

    def moved(node: Node) -> Node:
        return Node(node.mapped(moved), tree.source, 0, 0, "computed")

    return merged(moved(parse_yaml(replace(tree.source, text=_DEFAULTS))), tree)


def _parse(source: ConfigText, inherit: Callable[[Node | None], Node]) -> tuple[Node, Node]:
    """In Detectron2's YAML a string may hold a Python value, such as a tuple."""

    # Cached, because aliases may name one node very many times.
    @cache
    def decoded(node: Node) -> Node:
        if isinstance(node.value, Expression):
            return evaluate_string(node, node.value.code) or replace(node, value=UNKNOWN)
        if isinstance(node.value, str) and node.value.startswith(_VALUE_STARTS):
            found = evaluate_string(node, node.value)
            return found if found and found.value is not UNKNOWN else node
        return replace(node, value=node.mapped(decoded))

    own = parse_yaml(source)
    sections = {
        name: decoded(node) for name in ("MODEL", "INPUT", "TEST") if (node := own.get(name))
    }
    return replace(own, value=own.value | sections), inherit(own.get("_BASE_"))


def _override(own: Node, keys: Keys, value: Any) -> Splice:
    splice = LANGUAGE.override(own, keys, value)
    # Between braces, YAML would split a tuple at its commas. A list is accepted too.
    is_tuple = keys[-1] == "MIN_SIZE_TRAIN" and isinstance(value, list)
    if is_tuple and deepest_dict(own, keys)[0].style == "block":
        return splice._replace(text=splice.text.replace(str(value), str(tuple(value))))
    return splice


_LANGUAGE = replace(LANGUAGE, parse=_parse, override=_override)
