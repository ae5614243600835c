"""Finds images that were read twice: as a copy of the same labels, or with other labels."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from anchorkit.datasets.formats import TABLE
from anchorkit.datasets.images import Images
from anchorkit.datasets.rows import Rows
from anchorkit.datasets.sources import LabelSource
from anchorkit.datasets.trees import folded, in_reading_order
from anchorkit.files import IMAGE_SUFFIXES
from anchorkit.geometry.arrays import Floats

_NEIGHBOURS = 8
"""A source is compared with this many others for each folder name in its path, not with all."""
_IMAGES_COMPARED = 20
_BOXES_COMPARED = 1_000
_IMAGE_BYTES_COMPARED = 262_144
_CONVERSION_PX = 1.5
"""Converters round, and some count pixels from 1."""
_CONVERSION_FRACTION = 0.003


class _Part:
    def __init__(self, source: LabelSource, rows: Rows) -> None:
        self.source, self.rows = source, rows

    @cached_property
    def by_name(self) -> dict[str, int]:
        """Image indices by file name, without folder or suffix."""
        return {name: i for i, name in enumerate(_stems(self.rows.images, self.source))}

    @cached_property
    def checksums(self) -> Floats:
        """For each image, a number that is the same for the same boxes."""
        values = np.nan_to_num(self.rows.corners, posinf=0, neginf=0).clip(-1e9, 1e9)
        weighted = (values * np.sqrt([[2], [3], [5], [7]])).sum(axis=0)
        return np.bincount(self.rows.image_index, weighted, len(self.rows.images)).astype(float)

    def image_hashes(self, images: list[int]) -> list[int | None]:
        """Of the start of each image's file; None where there is no file."""
        files = in_reading_order(self.rows.images.image_files(np.array(images, np.intp)))
        hashes = {i: hash(tree.head(path, _IMAGE_BYTES_COMPARED)) for i, tree, path in files}
        return [*map(hashes.get, images)]

    def boxes_in(self, images: list[int]) -> list[Floats]:
        """The (n, 4) corners in each of a few images, in its own unit."""
        at = np.flatnonzero(np.isin(self.rows.image_index, images))
        owner, corners = self.rows.image_index[at], self.rows.corners[:, at].T
        return [corners[owner == image][:_BOXES_COMPARED] for image in images]


def _stems(images: Images, source: LabelSource, at: slice = slice(None)) -> list[str]:
    """The names of the images `at`, all of one `source`, without folder or suffix."""
    if source.format.per_image:
        return [folded(file.rpartition(".")[0]) for file in images.files[at]]
    names = (folded(name.replace("\\", "/").rpartition("/")[2]) for name in images.names[at])
    return [name.rpartition(".")[0] if name.endswith(IMAGE_SUFFIXES) else name for name in names]


def merge_shared_images(rows: Rows) -> Rows:
    """Makes one image of those that are the same file, as when each class was labelled apart."""
    images = rows.images
    edges = [0, *(np.flatnonzero(images.sources[1:] != images.sources[:-1]) + 1), len(images)]
    stems = [s for a, b in pairwise(edges) for s in _stems(images, images.sources[a], slice(a, b))]
    count = Counter(stems)
    if len(count) == len(stems):
        return rows
    first_of: dict[object, int] = {}
    target = np.arange(len(images))
    for i, stem in enumerate(stems):
        if count[stem] > 1 and (path := images.path(i)):
            # Boxes can share an image only if they are measured alike.
            key = (path, images.in_fractions[i], images.wh[i].tobytes())
            target[i] = first_of.setdefault(key, i)
    merged = replace(rows, image_index=target[rows.image_index])
    return merged.only_images(target == np.arange(len(images)))


def deduplicate(parts: Sequence[tuple[LabelSource, Rows]]) -> tuple[list[Rows], list[str]]:
    """The rows of each source without the images that another has, in order, and notes on that."""
    kept, notes = {}, []
    neighbours: defaultdict[str, list[_Part]] = defaultdict(list)
    for source, rows in sorted(parts, key=lambda p: (TABLE.index(p[0].format), -len(p[1]))):
        this, keep = _Part(source, rows), np.ones(len(rows.images), bool)
        folders = dict.fromkeys(source.folder.split("/"))
        for other in dict.fromkeys(o for name in folders for o in neighbours[name][-_NEIGHBOURS:]):
            again = _copied(this, other)
            if keep[again].any():
                keep[again] = False
                notes.append(
                    f"Skipped the {source.format.name} labels of {len(again):,} images in "
                    f"{source.shown}: a second copy of the "
                    f"{other.source.format.name} labels in {other.source.shown}."
                )
        if keep.any() or not len(keep):
            kept[source] = rows.only_images(keep)
            for name in folders:
                neighbours[name].append(this)
    return [kept[source] for source, _ in parts if source in kept], notes


def _copied(this: _Part, other: _Part) -> list[int]:
    """The images of `this` that `other` labels too. Sharing a name alone proves nothing."""
    names = sorted(this.by_name.keys() & other.by_name.keys())
    mine, theirs = [this.by_name[n] for n in names], [other.by_name[n] for n in names]
    a, b = this.source, other.source
    if names and a.format.per_image and b.format.per_image:
        if a.tree.identity(a.folder) == b.tree.identity(b.folder):
            return mine
        here, there = this.rows.images.path(mine[0]), other.rows.images.path(theirs[0])
        if (
            a.format == b.format
            and here
            and there
            and a.tree.identity(here) != b.tree.identity(there)
        ):
            return _copied_with_image(this, mine, other, theirs)
    has_boxes = this.rows.boxes_per_image()[mine] > 0
    if not has_boxes.any():
        return [] if a.format.per_image else mine  # such as COCO's captions
    sample = np.flatnonzero(has_boxes)[:: max(1, np.count_nonzero(has_boxes) // _IMAGES_COMPARED)]
    agree = _mostly_agree(this, [mine[k] for k in sample], other, [theirs[k] for k in sample])
    return mine if agree else []


def _copied_with_image(this: _Part, mine: list[int], other: _Part, theirs: list[int]) -> list[int]:
    """Each part has image files of its own. A copy then has the same boxes and the same file."""
    checksums = this.checksums[mine]
    same = np.flatnonzero(checksums == other.checksums[theirs]).tolist()

    def with_same_file(which: list[int]) -> list[int]:
        ours = this.image_hashes([mine[k] for k in which])
        others = other.image_hashes([theirs[k] for k in which])
        return [mine[k] for k, a, b in zip(which, ours, others, strict=True) if a and a == b]

    # A few are tried first: colour and infrared images may share all their names and boxes.
    sample = [k for k in same if checksums[k]][:_IMAGES_COMPARED]
    return with_same_file(same) if sample and with_same_file(sample) else []


def _mostly_agree(this: _Part, mine: list[int], other: _Part, theirs: list[int]) -> bool:
    """One file may repeat just a part of another, as COCO's keypoints repeat its people."""
    a, b = this.rows.images, other.rows.images
    n_matched = n_boxes = 0
    for i, j, ours, others in zip(
        mine, theirs, this.boxes_in(mine), other.boxes_in(theirs), strict=True
    ):
        n_boxes += max(len(ours), len(others) * this.source.format.per_image)
        wh = np.tile(np.fmax(a.wh[i], b.wh[j]), 2)
        if a.in_fractions[i] != b.in_fractions[j] and np.isnan(wh[0]):
            n_matched += len(ours) * (len(ours) == len(others))  # no size to convert by
            continue
        with np.errstate(all="ignore"):
            if a.in_fractions[i] != b.in_fractions[j]:
                ours, others = (ours * wh, others) if a.in_fractions[i] else (ours, others * wh)
            apart = np.abs(ours[:, None] - others).max(axis=2)
        slack = _CONVERSION_FRACTION if a.in_fractions[i] and b.in_fractions[j] else _CONVERSION_PX
        n_matched += int(np.count_nonzero((apart <= slack).any(axis=1)))
    return 2 * n_matched > n_boxes
