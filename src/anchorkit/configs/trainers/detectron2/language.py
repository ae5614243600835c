"""Detectron2's YAML, in which a string may hold a Python value, such as a tuple."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from anchorkit.configs.syntax import inheritance
from anchorkit.configs.syntax.inheritance import deepest_dict, merged
from anchorkit.configs.syntax.python import evaluate_string
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import UNKNOWN, Keys, Node
from anchorkit.configs.syntax.yaml_tree import Expression, parse_yaml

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
_SECTIONS = ("MODEL", "INPUT")
_VALUE_STARTS = (*"([0123456789.-", "True", "False")


def with_defaults(tree: Node) -> Node:
    """A default stands at the top of the named file, so that a message can point there."""

    def moved(node: Node) -> Node:
        return Node(_mapped(node, moved), tree.source, 0, 0, "computed")

    return merged(moved(parse_yaml(replace(tree.source, text=_DEFAULTS))), tree)


def _parse(source: ConfigText, inherit: Callable[[Node | None], Node]) -> tuple[Node, Node]:
    # Cached, because aliases may name one node very many times.
    @cache
    def decoded(node: Node) -> Node:
        if isinstance(node.value, Expression):
            return evaluate_string(node, node.value.code) or replace(node, value=UNKNOWN)
        if isinstance(node.value, str) and node.value.startswith(_VALUE_STARTS):
            found = evaluate_string(node, node.value)
            return found if found and found.value is not UNKNOWN else node
        return replace(node, value=_mapped(node, decoded))

    own = parse_yaml(source)
    sections = {name: decoded(node) for name in _SECTIONS if (node := own.get(name))}
    return replace(own, value=own.value | sections), inherit(own.get("_BASE_"))


def _mapped(node: Node, change: Callable[[Node], Node]) -> Any:
    """The node's value, with `change` made to each child."""
    if isinstance(node.value, dict):
        return {key: change(child) for key, child in node.entries()}
    return list(map(change, node.value)) if isinstance(node.value, list) else node.value


def _override(own: Node, keys: Keys, value: Any) -> Splice:
    splice = inheritance.LANGUAGE.override(own, keys, value)
    # Between braces, YAML would split a tuple at its commas. A list is accepted too.
    is_tuple = keys[-1] == "MIN_SIZE_TRAIN" and isinstance(value, list)
    if is_tuple and deepest_dict(own, keys)[0].style == "block":
        return splice._replace(text=splice.text.replace(str(value), str(tuple(value))))
    return splice


LANGUAGE = replace(inheritance.LANGUAGE, parse=_parse, override=_override)
