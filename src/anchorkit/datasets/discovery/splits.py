"""Recognising the splits of a dataset by name, and choosing among them."""

from __future__ import annotations

import re
from collections.abc import Collection

from anchorkit.errors import DatasetError, argument

ALL = "all"
_KINDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval", "minival"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "trainval": "trainval",
}


def split_in(name: str) -> str | None:
    """The split that a file or folder is named after: `train2017` in `instances_train2017.json`."""
    words = re.findall(r"([a-z]+)(\d*)", name.lower())
    named = [word + digits for word, digits in words if word in _KINDS]
    return "trainval" if named[:2] == ["train", "val"] else named[-1] if named else None


def kind(split: str) -> str:
    """`val` for `valid` or `val2017`. Any other name stays as it is."""
    return _KINDS.get(split.rstrip("0123456789"), split)


def choose(
    splits: Collection[str | None], wanted: str | None, where: str
) -> tuple[set[str | None], list[str]]:
    """Which of a dataset's `splits` to read, and what to tell the user.

    None among them stands for labels that belong to no split.
    """
    named = sorted(split for split in splits if split is not None)
    if wanted == ALL or (wanted is None and not named):
        return set(splits), [f"Read all splits of {where}: {', '.join(named)}."] if named else []
    chosen: set[str | None] = {*_asked_for(named, wanted, where)} if wanted else _default(splits)
    read = [split or "the labels outside any split" for split in (*named, None) if split in chosen]
    others = [
        split or "labels outside any split"
        for split in (*named, None)
        if split in {*splits} - chosen
    ]
    note = f"Read {' and '.join(read)} of {where}"
    if chosen <= {*named}:
        note = f"Read the {' and '.join(read)} split{'s' * (len(read) > 1)} of {where}"
    if wanted is None and not any(kind(split).startswith("train") for split in named):
        note += ", which names no training split"
    if others:
        how = f"{argument('split')} chooses, {argument('split', ALL)} reads all"
        note += f"; left out: {', '.join(others)} ({how})"
    return chosen, [f"{note}."]


def _default(splits: Collection[str | None]) -> set[str | None]:
    for training in ("train", "trainval"):
        if chosen := {split for split in splits if split and kind(split) == training}:
            # A lone `train` among other folders may be the class of that name.
            return set(splits) if {*splits} - chosen == {None} else {*chosen}
    return {None} if None in splits else set(splits)


def _asked_for(named: list[str], wanted: str, where: str) -> list[str]:
    chosen = []
    for name in (name.strip() for name in wanted.split(",")):
        matches = [split for split in named if split == name]
        if name in _KINDS:
            matches = matches or [split for split in named if kind(split) == kind(name)]
        if not matches:
            there = f"it has {', '.join(named)}" if named else "it names no splits"
            raise DatasetError(f"{argument('split', name)}: {where} has no such split; {there}")
        chosen += matches
    return chosen
