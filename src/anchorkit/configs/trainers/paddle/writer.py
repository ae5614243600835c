"""Puts anchors into every copy in a PaddleDetection config. The channels follow the masks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from anchorkit.configs.config import Config
from anchorkit.configs.syntax.inheritance import (
    LANGUAGE,
    InheritedConfig,
    changed,
    class_count_changes,
)
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import Keys, Node, plain_numbers
from anchorkit.configs.trainers.paddle import places
from anchorkit.detector.anchors import in_order_of


def write(source: ConfigText, config: Config) -> ConfigText:
    tree = InheritedConfig(source, LANGUAGE).tree
    anchors = config.detector.anchors
    masks = [list(mask) for mask in in_order_of(anchors.masks, places.level_strides(tree))]
    values = {"anchors": plain_numbers(anchors.wh_px), "anchor_masks": masks}
    changes = [
        ((*keys, name), value) for keys in places.copies(tree) for name, value in values.items()
    ]
    changes += class_count_changes(tree, (), places.class_count(tree), config.classes)
    return changed(source, LANGUAGE, [*changes, *_size_changes(tree, config.input_size)])


def _size_changes(tree: Node, input_wh: tuple[int, int]) -> Iterator[tuple[Keys, Any]]:
    if places.own_size(tree) in (None, input_wh):
        return
    for keys in places.size_places(tree, "TrainReader", "EvalReader", "TestReader"):
        sizes = places.resized(tree, keys, input_wh)
        if keys[-2] == "Resize":
            yield keys, [sizes[0][1], sizes[0][0]]
        else:
            yield keys, [w if w == h else [h, w] for w, h in sizes]
    shape = ("TestReader", "inputs_def", "image_shape")
    if found := tree.get(*shape):
        yield shape, [*(item.plain() for item in found.items()[:-2]), *input_wh[::-1]]
