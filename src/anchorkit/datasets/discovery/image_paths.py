"""Finds the image that a label belongs to."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from anchorkit.datasets.discovery import conventions
from anchorkit.datasets.discovery.splits import kind, split_in
from anchorkit.datasets.files.tree import Tree, folded, join
from anchorkit.datasets.formats import LabelFormat
from anchorkit.files import IMAGE_SUFFIXES


@dataclass(eq=False, repr=False)
class ImagePaths:
    """Finds the images of the label `files` in `folder`. It lists folders, and opens no image."""

    format: LabelFormat
    tree: Tree
    folder: str
    files: list[str]
    root: str
    split: str | None
    image_folder: str | None
    _folders_for: dict[str, list[tuple[str, dict[str, str]]]] = field(default_factory=dict)
    _last_found: list[str] = field(default_factory=list)

    def find(self, label_file: str, name: str) -> tuple[str, str] | None:
        """Folder and file name of the image of `label_file`, or the one the labels call `name`."""
        written_folder, _, base = name.replace("\\", "/").rpartition("/")
        key = folded(base)
        keys: tuple[str, ...] = (key, key.rpartition(".")[0])
        if self.format.per_image:
            # The file's own name comes first: a name inside it is stale once both are renamed.
            stem = folded(label_file.rpartition(".")[0])
            keys = keys if stem in keys else (stem, *keys)
        folders = self._folders_for.get(written_folder) or self._folders(written_folder)
        for key in keys:
            for folder, index in folders:
                if key in index:
                    return folder, index[key]
        return None

    def find_quickly(self, label_file: str, name: str) -> tuple[str, str] | None:
        """`find` for a few images. It tries the exact name before it lists a folder of images."""
        exact = name.replace("\\", "/").rpartition("/")[2]
        if self.format.per_image:
            exact = label_file.rpartition(".")[0] + exact[exact.rfind(".") :]
        if self._folders_for or not exact.lower().endswith(IMAGE_SUFFIXES):
            return self.find(label_file, name)
        for folder in self._last_found or self._nearby_folders():
            if self.tree.is_file(join(folder, exact)):
                self._last_found = [folder]
                return folder, exact
        return self.find(label_file, name)

    def may_exist(self, names: Iterable[str] | None = None) -> bool:
        """False if looking for each image in turn cannot find any, or any of these `names`."""
        if self.format.per_image:
            return bool(self._folders(""))
        if names is None:
            return True
        written = {name.replace("\\", "/").rpartition("/")[0] for name in names}
        return any(map(self._folders, written))

    def without_labels(self) -> list[str]:
        """The images, in the folder that this source labels, that have no label file."""
        return self._unpaired[0]

    def without_images(self) -> list[str]:
        """The label files that have no image, if a folder of images goes with this source."""
        return [file for file in self._unpaired[1] if not self.find(file, file.rpartition(".")[0])]

    @cached_property
    def _unpaired(self) -> tuple[list[str], list[str]]:
        indexes = (self.tree.listing(f).by_stem(IMAGE_SUFFIXES) for f in self._paired)
        if not (images := next(filter(None, indexes), None)):
            return [], []
        labels = {folded(file.rpartition(".")[0]): file for file in self.files}
        backgrounds = sorted(images[stem] for stem in images.keys() - labels.keys())
        all_paired = len(images) - len(backgrounds) == len(labels)
        return backgrounds, [] if all_paired else [labels[s] for s in labels.keys() - images.keys()]

    def _folders(self, written: str) -> list[tuple[str, dict[str, str]]]:
        """The folders that a name in the folder `written` may mean, each with its images."""
        if written not in self._folders_for:
            above = conventions.upwards(self.folder, 2)[1:]
            found = [
                *(conventions.locate(self.tree, written, [*self._near, *above]) if written else ()),
                *self._near,
            ]
            indexes = (
                (f, self.tree.listing(f).by_name(IMAGE_SUFFIXES)) for f in dict.fromkeys(found)
            )
            self._folders_for[written] = [(folder, index) for folder, index in indexes if index]
        return self._folders_for[written]

    @cached_property
    def _paired(self) -> list[str]:
        if self.image_folder is not None:
            return [self.image_folder]
        return [self.folder, *conventions.mirror_folders(self.tree, self.folder, of_images=False)]

    @cached_property
    def _near(self) -> list[str]:
        return [*dict.fromkeys(self._nearby_folders())]

    def _nearby_folders(self) -> Iterator[str]:
        """The likeliest first."""
        yield from self._paired
        above, name = posixpath.split(self.folder)
        own_name = None if self.format.per_image else split_in(self.files[0])
        split = self.split or own_name or split_in(name)
        bases = [self.folder, *([above] if conventions.holds_labels(name) else [])]
        for base in bases:
            inner = [*self._inside(base, split)]
            yield from (base, *inner)
            yield from (deeper for folder in inner for deeper in self._inside(folder, split))
        if self.format.per_image and self._paired == [self.folder] and not split_in(name):
            # The labels may have a folder for each class, while the images share one.
            yield from conventions.mirror_folders(self.tree, above, of_images=False)
            # Not in YOLO's format: a trainer's predictions must not find the dataset's images.
            for level in () if self.format.is_yolo else conventions.upwards(above, 1):
                if join(level, "").startswith(join(self.root, "")):
                    yield from (*self._inside(level, split), level)

    def _inside(self, folder: str, split: str | None) -> Iterator[str]:
        """Folders of images or of `split`. Another split may reuse the names, so it is avoided."""
        for name in self.tree.listing(folder).folders:
            own = split_in(name)
            if (split and kind(own) == kind(split)) if own else conventions.holds_images(name):
                yield join(folder, name)
