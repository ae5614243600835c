"""Recognising the splits of a dataset by name, and choosing among them."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field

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


def is_training(split: str | None) -> bool:
    return split is not None and kind(split).startswith("train")


@dataclass
class SplitChoice:
    """Which splits one read takes, wherever it meets some."""

    wanted: str | None
    """Names in lower case and joined by commas, or `ALL`. Without any, the purpose decides."""
    for_scoring: bool = False
    met: set[str] = field(default_factory=set)
    """Every split that there was to choose from."""

    def suits(self, split: str | None) -> bool:
        """Whether a split may be read when none is named."""
        return is_training(split) or (self.for_scoring and split is not None)

    def among(
        self, splits: Collection[str | None], where: str
    ) -> tuple[set[str | None], list[str]]:
        """Which of `splits` to read, and what to tell the user. None stands for no split."""
        wanted, named = self.wanted, sorted(split for split in splits if split is not None)
        self.met.update(named)
        if wanted == ALL or (wanted is None and not named):
            return {*splits}, [f"Read all splits of {where}: {', '.join(named)}."] if named else []
        chosen: set[str | None] = (
            {*_asked_for(named, wanted, where)} if wanted else self._default({*splits})
        )
        in_order = [split for split in (*named, None) if split in splits]
        read = [split or "the labels outside any split" for split in in_order if split in chosen]
        others = [split or "labels outside any split" for split in in_order if split not in chosen]
        note = f"Read {' and '.join(read)} of {where}"
        if None not in chosen:
            note = f"Read the {' and '.join(read)} split{'s' * (len(read) > 1)} of {where}"
        if wanted is None and not any(map(self.suits, named)):
            note += ", which names no training split"
        if others:
            how = f"{argument('split')} chooses, {argument('split', ALL)} reads all"
            note += f"; left out: {', '.join(others)} ({how})"
        return chosen, [f"{note}."]

    def _default(self, splits: set[str | None]) -> set[str | None]:
        for best in ("val", "test") * self.for_scoring + ("train", "trainval"):
            if chosen := {split for split in splits if split and kind(split) == best}:
                # A lone `train` among other folders may be the class of that name.
                return splits if is_training(best) and splits - chosen == {None} else {*chosen}
        return {None} if None in splits else splits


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
