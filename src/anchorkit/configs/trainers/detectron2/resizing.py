"""The `INPUT` section of a Detectron2 config: how it resizes, and the changes that set a size."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from anchorkit.configs import generator_values as values
from anchorkit.configs.description import (
    Assumptions,
)
from anchorkit.configs.syntax.tree import Keys, Node
from anchorkit.detector import Padding, Preprocessing
from anchorkit.detector.augmentation import Augmentation, training_scale


def read_resizing(tree: Node, padding: Padding, assumed: Assumptions) -> Preprocessing:
    """At the config's own size."""
    section = tree.need("INPUT")
    crop, steps = section.need("CROP"), []
    if crop.flag("ENABLED", False):
        fractions = crop.need("SIZE").two_items().value
        steps = values.crop(crop.at("TYPE"), fractions, crop.need("ENABLED"), assumed)
    long_px = _long_limit(section.need("MAX_SIZE_TRAIN"))
    drawn = tuple((long_px, min(side, long_px)) for side in _training_sides(section) if side)
    if not drawn:
        return Preprocessing((1333, 800), "none", padding=padding)
    input_wh = max(drawn)
    if short_px := _short_side(section.need("MIN_SIZE_TEST")):
        long_px = _long_limit(section.need("MAX_SIZE_TEST"))
        input_wh = long_px, min(short_px, long_px)
    augmentation = Augmentation((*steps, *training_scale(drawn, input_wh, "short_side")))
    return Preprocessing(input_wh, "short_side", augmentation, padding=padding)


def size_changes(tree: Node, input_wh: tuple[int, int]) -> Iterator[tuple[Keys, Any]]:
    section, own = tree.need("INPUT"), read_resizing(tree, Padding(), [])
    if input_wh == own.input_size:
        return
    for axis, bound, read in (1, "MIN", _short_side), (0, "MAX", _long_limit):
        for name in f"{bound}_SIZE_TRAIN", f"{bound}_SIZE_TEST":
            node = section.need(name)
            old = list(map(read, _listed(node)))
            new = [x and max(round(x * input_wh[axis] / own.input_size[axis]), 1) for x in old]
            if new != old:
                yield ("INPUT", name), new if isinstance(node.value, list) else new[0]


def _listed(node: Node) -> list[Node]:
    """A config that was dumped from a script may have one number in place of a tuple."""
    return node.items() if isinstance(node.value, list) else [node]


def _short_side(node: Node) -> int:
    """0 turns resizing off."""
    return 0 if node.value == 0 else values.side_px(node)


def _long_limit(node: Node) -> int:
    """Some configs give a huge number, which means no limit."""
    is_huge = type(node.value) is int and node.value > values.MAX_INPUT_PX
    return values.MAX_INPUT_PX if is_huge else values.side_px(node)


def _training_sides(section: Node) -> list[int]:
    node, sampling = section.need("MIN_SIZE_TRAIN"), section.need("MIN_SIZE_TRAIN_SAMPLING")
    sides = list(map(_short_side, _listed(node)))
    if sampling.value not in ("choice", "range"):
        raise sampling.unexpected("choice or range")
    if sampling.value == "choice" or not isinstance(node.value, list):
        return sides
    if len(sides) != 2 or sides[0] > sides[1]:
        raise sampling.error(f"range needs a low and a high MIN_SIZE_TRAIN, but that is {sides}")
    return list(range(sides[0], sides[1] + 1))
