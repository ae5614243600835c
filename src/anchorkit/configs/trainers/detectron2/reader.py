"""A Detectron2 config as a `Config`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from anchorkit.configs import generator_values as values
from anchorkit.configs.description import (
    Assumptions,
    Description,
    ReadOptions,
)
from anchorkit.configs.syntax.inheritance import InheritedConfig
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import Node
from anchorkit.configs.trainer import Command, Trainer
from anchorkit.configs.trainers import SCALE_AND_RATIO
from anchorkit.configs.trainers.detectron2 import places
from anchorkit.configs.trainers.detectron2.language import LANGUAGE, with_defaults
from anchorkit.configs.trainers.detectron2.resizing import read_resizing
from anchorkit.detector import Detector, Padding
from anchorkit.detector.assigners.grid_iou import Border
from anchorkit.detector.assigners.iou import Fallback, MaxIou
from anchorkit.detector.generators import Detectron2Anchors, Numbers
from anchorkit.errors import ConfigError, Problem

_COMMAND = Command(
    "python tools/train_net.py --config-file {config}",
    fine_tuning="MODEL.WEIGHTS {weights}",
    other_weights="WEIGHTS.pkl",
)
DETECTRON2 = Trainer(
    "Detectron2",
    equal_counts=True,
    command=_COMMAND,
    advice=(
        "Use this config for inference too, and remove any line of your scripts that sets "
        "cfg.MODEL.ANCHOR_GENERATOR.",
    ),
)

_ARCHITECTURES = ("GeneralizedRCNN", "RetinaNet", "ProposalNetwork", "PanopticFPN")
# Other projects have a MODEL section too. Those that Detectron2 grew from share many of its keys.
_OWN_KEYS = (
    "META_ARCHITECTURE",
    "ANCHOR_GENERATOR",
    "MASK_ON",
    "RESNETS",
    "RETINANET",
    "ROI_HEADS",
    "RPN",
    "WEIGHTS",
)
_OLDER_KEYS = (
    ("CONV_BODY",),
    ("BACKBONE", "CONV_BODY"),
    ("PRIORS",),
    ("RPN", "ANCHOR_SIZES"),
    ("RPN", "ANCHOR_STRIDE"),
    ("WEIGHT",),
)
_FEATURE = re.compile(r"([A-Za-z_]+)([0-9])")


def read(source: ConfigText, options: ReadOptions) -> Description:
    assumed: Assumptions = []
    inherited = InheritedConfig(source, LANGUAGE)
    _check_framework(inherited.tree)
    tree = with_defaults(inherited.tree)
    _check_model(tree, assumed)
    stated = (("_BASE_",), places.ARCHITECTURE, (*places.RPN, "IN_FEATURES"))
    if not any(inherited.tree.get(*keys) for keys in stated):
        assumed.append(
            "The model is Detectron2's default, C4, as this file has no _BASE_ and no IN_FEATURES. "
            "If a script merges it over another config, name that one as its _BASE_."
        )
    generator = read_generator(tree, assumed)
    preprocessing = read_resizing(tree, _padding(tree, assumed), assumed)
    class_keys, weights = places.class_count(tree), tree.at("MODEL", "WEIGHTS")
    is_pretrained = weights and "ImageNetPretrained" not in str(weights)
    command = replace(_COMMAND, fine_tuning="") if is_pretrained else _COMMAND
    return Description(
        path=source.path,
        trainer=replace(DETECTRON2, command=command),
        detector=Detector(generator, _matcher(tree), preprocessing),
        classes=tree.need(*class_keys).whole() if class_keys else None,
        problems=tuple(_problems(tree, generator)),
        assumptions=assumed,
        anchors_at=tree.need(*places.GENERATOR, "SIZES"),
        origin=inherited.origin,
    )


def read_generator(tree: Node, assumed: Assumptions) -> Detectron2Anchors:
    node, features = tree.need(*places.GENERATOR), tree.need(*places.head(tree), "IN_FEATURES")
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


def _check_framework(tree: Node) -> None:
    if any(tree.get("MODEL", *keys) for keys in _OLDER_KEYS):
        raise ConfigError(f"{tree.source.path}: {SCALE_AND_RATIO}")
    if not any(tree.get("MODEL", key) for key in _OWN_KEYS):
        raise ConfigError(
            f"{tree.source.path}: no model of Detectron2 here or in a base file; name the config "
            "that you train with"
        )


def _check_model(tree: Node, assumed: Assumptions) -> None:
    parts = [
        (tree.need(*places.ARCHITECTURE), _ARCHITECTURES),
        (tree.need(*places.GENERATOR, "NAME"), (Detectron2Anchors.name,)),
    ]
    if places.head(tree) == places.RPN:
        parts.append((tree.need("MODEL", "PROPOSAL_GENERATOR", "NAME"), ("RPN",)))
    for node, known in parts:
        if node.value in known:
            continue
        # Projects name a subclass after its parent. RRPN, though, has rotated boxes.
        parent = next((name for name in known if name in str(node.value)), None)
        if parent is None or "RRPN" in node.value:
            raise node.unexpected(f"{' or '.join(known)}; other kinds of model are not read")
        assumed.append(f"The class named at {node.place} uses anchors as {parent} does.")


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


def _padding(tree: Node, assumed: Assumptions) -> Padding:
    """An FPN pads to the stride of its coarsest input. Other backbones do not pad."""
    features = tree.need(*places.head(tree), "IN_FEATURES").plain()
    is_fpn = "fpn" in str(tree.at("MODEL", "BACKBONE", "NAME")).lower()
    if not (is_fpn or any(name.startswith("p") for name in features)):
        return Padding()
    inputs = tree.need("MODEL", "FPN", "IN_FEATURES")
    names = [node for _, node in inputs.entries() if _FEATURE.fullmatch(str(node.value))]
    return Padding(_stride(tree, names[-1], assumed) if names else 32)


def _matcher(tree: Node) -> MaxIou:
    head = tree.need(*places.head(tree))
    listed, labels = head.need("IOU_THRESHOLDS"), head.need("IOU_LABELS")
    ious = [values.between(item, 0.001, 1, "an IoU") for item in listed.items()]
    if ious != sorted(ious) or labels.plain() != {1: [0, 1], 2: [0, -1, 1]}.get(len(ious)):
        raise (listed if listed.text else labels).error(
            f"IOU_THRESHOLDS is {ious} and IOU_LABELS is {labels.plain()}; expected [negative, "
            "positive] with [0, -1, 1], or one threshold with [0, 1]"
        )
    margin_px = head.need("BOUNDARY_THRESH").number() if places.head(tree) == places.RPN else -1
    return MaxIou(
        positive=ious[-1],
        negative=ious[0],
        fallback=Fallback("all", "own_best"),
        border=Border("ignore", margin_px) if margin_px >= 0 else Border(),
    )


def _problems(tree: Node, generator: Detectron2Anchors) -> Iterator[Problem]:
    place, rows = tree.need(*places.GENERATOR, "SIZES"), generator.sizes
    if len(rows) > 1 and len(set(rows)) == 1 and len(rows[0]) >= len(rows):
        yield place.problem(
            "sizes_on_every_level",
            f"SIZES puts all of its {len(rows[0])} sizes on each of the {len(rows)} levels; for "
            "one size a level, give each its own list, as in [[32], [64], ...]",
        )
