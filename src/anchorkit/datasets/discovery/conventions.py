"""What people call the folders of a dataset, and how a path written elsewhere is found here."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence

from anchorkit.datasets.discovery.splits import split_in
from anchorkit.datasets.files.tree import Tree, folded, join

_LABELS = r"label|annot|(?<![a-z])(?:anns?|xmls?|txts?|jsons?|gt)(?![a-z])|_not$|_split$"
_IMAGES = r"image(?!sets)|img|picture|photo|frames|(?<![a-z])(?:jpe?gs?|pngs?|pics?)(?![a-z])"
_SIDE_FILES = (
    r"(?:.*(?:classes|names|anchors)|labels|label_?(?:map|list)|notes?|log|results?"
    r"|readme.*|licen[cs]e.*|requirements"
    r"|(?:20\d\d_)?(?:train|val|valid|trainval|test)(?:20\d\d)?)\.\w+"
)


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
