"""Puts anchors into an MMDetection or MMYOLO config."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from anchorkit.configs.config import Config
from anchorkit.configs.options import ReadOptions
from anchorkit.configs.syntax.inheritance import InheritedConfig, changed, class_count_changes
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import Keys, Node, plain_numbers
from anchorkit.configs.trainers.openmmlab import places
from anchorkit.configs.trainers.openmmlab.generator import generator_changes
from anchorkit.configs.trainers.openmmlab.language import LANGUAGE, WITH_LISTS
from anchorkit.configs.trainers.openmmlab.resizing import read_resizing, size_changes
from anchorkit.detector.anchors import in_order_of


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
            own = read_resizing(tree, None, ReadOptions())
            changes += size_changes(inherited, own, config.input_size)
    return changed(source, LANGUAGE, [*_class_changes(inherited, config.classes), *changes])


def _class_changes(inherited: InheritedConfig, classes: int | None) -> Iterator[tuple[Keys, Any]]:
    tree, old = inherited.tree, places.class_count(inherited.tree)
    if inherited.written_here("num_classes"):
        yield from class_count_changes(tree, ("num_classes",), old, classes)
    for keys, count in class_count_changes(tree, ("model",), old, classes):
        # An RPN has one class, whatever the dataset has.
        if keys[:2] != places.RPN:
            yield keys, count


def _anchor_changes(inherited: InheritedConfig, config: Config) -> list[tuple[Keys, Any]]:
    tree = inherited.tree
    levels = in_order_of(config.levels, places.level_strides(tree))
    rows = [plain_numbers(level.anchors) for level in levels]
    changes: list[tuple[Keys, Any]] = []
    if (variable := inherited.written_here("anchors")) and isinstance(variable.value, list):
        changes.append((("anchors",), rows))
    changes.append(((*places.generator(tree), "base_sizes"), rows))
    declared = tree.at(*places.PRIOR_COUNT) or places.DEFAULT_PRIOR_COUNT
    if tree.get(*places.PRIOR_COUNT[:-1]) and declared != len(rows[0]):
        changes.append((places.PRIOR_COUNT, len(rows[0])))
    return changes


def _size_changes(tree: Node, input_wh: tuple[int, int]) -> Iterator[tuple[Keys, Any]]:
    """Every size in every pipeline, after the variable that most of them are made from."""
    own_wh = places.own_size(tree)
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
    if sizes := [places.resized(tree, size, input_wh) for size in places.sizes_of(transform)]:
        key = next(key for key in places.SIZE_KEYS if transform.get(key))
        yield key, sizes if transform.get(key, 0, 0) else sizes[0]
    elif places.kind(transform).endswith("MixUp") and transform.at("img_scale") == list(own_wh):
        yield "img_scale", list(input_wh)
    if sides := places.batch_sides(tree, transform, input_wh):
        yield "random_size_range", sides
    # The border crops a mosaic, which is twice the input size, back to the input size.
    if transform.at("border") == [-side // 2 for side in own_wh]:
        yield "border", [-side // 2 for side in input_wh]
    if places.kind(transform) == "BatchShapePolicy" and transform.at("img_size") == own_wh[0]:
        yield "img_size", input_wh[0]
