"""What people call the splits and folders of a dataset, and where a written path leads."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from anchorkit.datasets.trees import Tree, folded, join
from anchorkit.errors import DatasetError, argument

ALL = "all"
_KINDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval", "minival"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "trainval": "trainval",
}

_LABELS = r"label|annot|(?<![a-z])(?:anns?|xmls?|txts?|jsons?|gt)(?![a-z])|_not$|_split$"
_IMAGES = r"image(?!sets)|img|picture|photo|frames|(?<![a-z])(?:jpe?gs?|pngs?|pics?)(?![a-z])"
_SIDE_FILES = (
    r"(?:.*(?:classes|names|anchors)|labels|label_?(?:map|list)|notes?|log|results?"
    r"|readme.*|licen[cs]e.*|requirements"
    r"|(?:20\d\d_)?(?:train|val|valid|trainval|test)(?:20\d\d)?)\.\w+"
)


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
            how = f"choose with {argument('split')}, or read all with {argument('split', ALL)}"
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


def holds_labels(name: str) -> bool:
    return re.search(_LABELS, name.lower()) is not None


def holds_images(name: str) -> bool:
    return re.search(_IMAGES, name.lower()) is not None


def is_side_file(name: str) -> bool:
    """Whether a file has one of the names that lie among label files without being one."""
    return re.fullmatch(_SIDE_FILES, name.lower()) is not None


def as_labels(written: str) -> str:
    """Where a YOLO trainer looks for the labels of images in the folder `written`."""
    return re.sub(r"(?i)^(.*)\b(?:jpeg)?images\b", r"\1labels", written)


def upwards(folder: str, levels: int) -> list[str]:
    """`folder` and up to `levels` folders above it, nearest first."""
    found = [folder]
    while len(found) <= levels and posixpath.dirname(found[-1]) != found[-1]:
        found.append(posixpath.dirname(found[-1]))
    return found


def _child(tree: Tree, folder: str, name: str) -> str | None:
    """The file or folder `name` in `folder`, in any letter case."""
    path = posixpath.dirname(folder) if name == ".." else join(folder, name)
    if tree.is_folder(path) or tree.is_file(path):
        return path
    listing, wanted = tree.listing(folder), folded(name)
    # A name without a suffix is a folder's, and need not be compared with 100,000 files.
    for other in (*listing.folders, *(listing.files if "." in name else ())):
        if folded(other) == wanted:
            return join(folder, other)
    return None


def locate(tree: Tree, written: str, bases: Sequence[str], keep: int = 1) -> Iterator[str]:
    """Where a path from a file may be now, the likeliest first.

    It may be from another computer or another working folder, so more and more of its start is
    cut off, down to its last `keep` parts. The part that names a split is never cut before a
    folder such as `images`, which every split has.
    """
    slashed = written.replace("\\", "/")
    parts = [part for part in slashed.split("/") if part not in ("", ".")]
    # A path that starts with two slashes would make Windows call another computer.
    if tree.on_disk and re.match(r"/(?!/)|[A-Za-z]:/", slashed):
        path = posixpath.normpath(slashed)
        if tree.is_folder(path) or tree.is_file(path):
            yield path
    if keep and len(parts) > 1 and split_in(parts[-2]) and not split_in(parts[-1]):
        keep = 2
    if parts[:1] == [".."]:  # Roboflow writes ../train for the folder beside its data.yaml
        yield from _followed(tree, bases[:1], parts[1:]) if len(parts) > 2 else ()
    for start in range(max(0, len(parts) - 16), max(len(parts) - keep, 0) + 1):
        yield from _followed(tree, bases, parts[start:])


def _followed(tree: Tree, bases: Sequence[str], parts: Sequence[str]) -> Iterator[str]:
    for base in bases:
        found: str | None = base
        for part in parts:
            found = found and _child(tree, found, part)
        if found:
            yield found


def mirror_folders(tree: Tree, folder: str, *, of_images: bool) -> Iterator[str]:
    """Folders that mirror `folder`: `labels/train` for `images/train`, or the other way round."""
    is_own, is_other = (holds_images, holds_labels) if of_images else (holds_labels, holds_images)
    for level in upwards(folder, 3):
        above, name = posixpath.split(level)
        if not is_own(name):
            continue
        others = [
            other
            for other in tree.listing(above).folders
            if other != name
            and (is_other(other) or name == f"{other}_not")
            and split_in(other) in (None, split_in(name))
        ]
        # `labels_2` goes with `images_2` before it goes with `images`.
        others.sort(key=lambda other: (other[-2:] != name[-2:], len(other)))
        for other in others:
            mirror = join(above, other) + folder[len(level) :]
            if tree.is_folder(mirror):
                yield mirror


def may_be_unrelated(labels: str, images: str, written: str) -> bool:
    """True for the folders `my_labels` and `holiday_images`; not for `label_2` and `image_2`.

    `written` is the path that the labels give for an image.
    """
    for own, other in zip(labels.split("/"), images.split("/"), strict=False):
        if own != other:
            known, words = (re.findall(r"[^\W_]+", s.lower()) for s in (f"{own}/{written}", other))
            return not all(word in known or holds_images(word) or split_in(word) for word in words)
    return False
