"""Puts sizes and ratios into a Detectron2 config. The head's channels follow them."""

from __future__ import annotations

from typing import Any

from anchorkit.configs.config import Config
from anchorkit.configs.syntax.inheritance import InheritedConfig, changed
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import Keys, Node, plain_lists
from anchorkit.configs.trainers.detectron2 import places
from anchorkit.configs.trainers.detectron2.language import LANGUAGE, with_defaults
from anchorkit.configs.trainers.detectron2.reader import read_generator
from anchorkit.configs.trainers.detectron2.resizing import size_changes


def write(source: ConfigText, config: Config) -> ConfigText:
    tree = with_defaults(InheritedConfig(source, LANGUAGE).tree)
    old, new = read_generator(tree, []).parameters, config.detector.anchors.parameters
    changes: list[tuple[Keys, Any]] = []
    for name in ("SIZES", "ASPECT_RATIOS"):
        if new[name] != old[name]:
            keys = (*places.GENERATOR, name)
            changes.append((keys, _in_form_of(tree.need(*keys), plain_lists(new[name]))))
    if (class_keys := places.class_count(tree)) and config.classes not in (
        None,
        tree.at(*class_keys),
    ):
        changes.append((class_keys, config.classes))
    return changed(source, LANGUAGE, [*changes, *size_changes(tree, config.input_size)])


def _in_form_of(old: Node, rows: list[list[float]]) -> list[Any]:
    """One list for all levels stays so, flat or nested, as long as the levels are alike."""
    if any(row != rows[0] for row in rows):
        return rows
    return rows[: len(old.value)] if old.get(0, 0) else rows[0]
