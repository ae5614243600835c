"""Label files of one format in one folder, with the images and class names that go with them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from anchorkit.datasets import naming
from anchorkit.datasets.formats import LabelFormat
from anchorkit.datasets.naming import kind, split_in
from anchorkit.datasets.parsing import lines, utf8
from anchorkit.datasets.trees import Tree, folded, join
from anchorkit.errors import DatasetError, Problem
from anchorkit.files import DESCRIPTION_BYTES, IMAGE_SUFFIXES, MAX_DEPTH, MAX_VALUES

DESCRIPTION_SUFFIXES = (".yaml", ".yml", ".data")
_NAMES_FILE = r".*\.names|(?:.*_)?classes\.txt|labels\.txt|_darknet\.labels"


@dataclass(eq=False, repr=False)
class LabelSource:
    """Many files that label an image each, or one file that labels many. No image is opened."""

    format: LabelFormat
    tree: Tree
    folder: str
    files: list[str]
    root: str
    """The folder that the user pointed at, or that holds the file pointed at."""
    split: str | None = None
    listed: bool = False
    """Whether a list or a data.yaml named these files, rather than a search finding them."""
    image_folder: str | None = None
    description: str | None = None
    """The data.yaml or .data file that led here."""
    unlabelled: list[str] = field(default_factory=list)
    """Images that have no label file and count as backgrounds."""
    missing: list[Problem] = field(default_factory=list)
    """Entries of a list for which nothing was found."""
    split_in_contents: bool = False
    """Whether the split that was asked for can only be named inside the file."""
    is_trained_on: bool = False
    """Whether the description names these files for training, whatever else it names them for."""
    _folders_for: dict[str, list[tuple[str, dict[str, str]]]] = field(
        init=False, default_factory=dict
    )
    _last_found: list[str] = field(init=False, default_factory=list)

    @cached_property
    def named_split(self) -> str | None:
        """Its split, also where the user pointed right at it and so nothing was to choose."""
        names = [*self.files[: not self.format.per_image], *self.folder.split("/")[:-3:-1]]
        return self.split or next(filter(None, map(split_in, names)), None)

    @property
    def shown(self) -> str:
        """Its one file, or else its folder, for a message."""
        is_single = len(self.files) == 1
        return self.tree.shown(join(self.folder, self.files[0]) if is_single else self.folder)

    @cached_property
    def class_list(self) -> ClassList:
        return _find_class_list(self)

    def problem(self, code: str, message: str, file: str, place: object = None) -> Problem:
        path = self.tree.shown(join(self.folder, file))
        if self.format.place == "line" and isinstance(place, int):
            return Problem(code, message, path, place)
        where = "" if place is None else f"{self.format.place} {place}: "
        return Problem(code, where + message, path)

    def find_image(self, label_file: str, name: str) -> str | None:
        """The path of the image of `label_file`, or of the image called `name`."""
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
                    return join(folder, index[key])
        return None

    def find_image_quickly(self, label_file: str, name: str) -> str | None:
        """`find_image` for a few. It tries the exact name before it lists a folder of images."""
        exact = name.replace("\\", "/").rpartition("/")[2]
        if self.format.per_image:
            exact = label_file.rpartition(".")[0] + exact[exact.rfind(".") :]
        if self._folders_for or not exact.lower().endswith(IMAGE_SUFFIXES):
            return self.find_image(label_file, name)
        for folder in self._last_found or self._nearby_folders():
            if self.tree.is_file(join(folder, exact)):
                self._last_found = [folder]
                return join(folder, exact)
        return self.find_image(label_file, name)

    def may_have_images(self, names: Iterable[str] | None = None) -> bool:
        """False if looking for each image in turn cannot find any, or any of these `names`."""
        if self.format.per_image:
            return bool(self._folders(""))
        if names is None:
            return True
        written = {name.replace("\\", "/").rpartition("/")[0] for name in names}
        return any(map(self._folders, written))

    def images_without_labels(self) -> list[str]:
        """The images, in the folder that this source labels, that have no label file."""
        return self._unpaired[0]

    def files_without_images(self) -> list[str]:
        """The label files that have no image, if a folder of images goes with this source."""
        return [
            file for file in self._unpaired[1] if not self.find_image(file, file.rpartition(".")[0])
        ]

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
            above = naming.upwards(self.folder, 2)[1:]
            found = [
                *(naming.locate(self.tree, written, [*self._near, *above]) if written else ()),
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
        return [self.folder, *naming.mirror_folders(self.tree, self.folder, of_images=False)]

    @cached_property
    def _near(self) -> list[str]:
        return [*dict.fromkeys(self._nearby_folders())]

    def _nearby_folders(self) -> Iterator[str]:
        """The likeliest first."""
        yield from self._paired
        above, name = posixpath.split(self.folder)
        own_name = None if self.format.per_image else split_in(self.files[0])
        split = self.split or own_name or split_in(name)
        # TensorFlow's tutorials keep their tables in data/, beside images/.
        is_apart = naming.holds_labels(name) or (name == "data" and not self.format.per_image)
        bases = [self.folder, *([above] if is_apart else [])]
        for base in bases:
            inner = [*self._inside(base, split)]
            yield from (base, *inner)
            yield from (deeper for folder in inner for deeper in self._inside(folder, split))
        if self.format.per_image and self._paired == [self.folder] and not split_in(name):
            # The labels may have a folder for each class, while the images share one.
            yield from naming.mirror_folders(self.tree, above, of_images=False)
            # Not in YOLO's format: a trainer's predictions must not find the dataset's images.
            for level in () if self.format.is_yolo else naming.upwards(above, 1):
                if join(level, "").startswith(join(self.root, "")):
                    yield from (*self._inside(level, split), level)

    def _inside(self, folder: str, split: str | None) -> Iterator[str]:
        """Folders of images or of `split`. Another split may reuse the names, so it is avoided."""
        for name in self.tree.listing(folder).folders:
            own = split_in(name)
            if (split and kind(own) == kind(split)) if own else naming.holds_images(name):
                yield join(folder, name)


class ClassList(NamedTuple):
    names: list[str]
    keypoint_values: int | None = None
    """How many numbers follow the box on a line of pose labels."""


def _find_class_list(source: LabelSource) -> ClassList:
    """A nearby file that cannot be read may be unrelated, and is skipped."""
    if source.description and any(found := _class_list_in(source.tree, source.description)):
        return found
    for path in _class_files(source.tree, source.folder, source.root):
        with suppress(DatasetError):
            if any(found := _class_list_in(source.tree, path)):
                return found
    return ClassList([])


def read_description(tree: Tree, path: str) -> dict[str, Any]:
    parse = _parse_darknet_data if path.lower().endswith(".data") else _parse_yaml
    with tree.blamed(path):
        return parse(tree.read(path, DESCRIPTION_BYTES))


def description_files(tree: Tree, folder: str) -> list[str]:
    """The files in `folder` that may describe a dataset, the usual names first."""
    by_suffix = tree.listing(folder).by_suffix
    names = [name for suffix in DESCRIPTION_SUFFIXES for name in by_suffix.get(suffix, ())]
    names.sort(key=lambda name: not name.lower().startswith(("data.", "dataset.", "obj.")))
    return [join(folder, name) for name in names]


def _read_names(tree: Tree, path: str) -> list[str]:
    with tree.blamed(path):
        return [line for line in lines(tree.read(path, DESCRIPTION_BYTES)) if line]


def _class_list_in(tree: Tree, path: str) -> ClassList:
    if not path.lower().endswith(DESCRIPTION_SUFFIXES):
        return ClassList(_read_names(tree, path))
    values = read_description(tree, path)
    names = values.get("names")
    if isinstance(names, str):
        found = naming.locate(tree, names, naming.upwards(posixpath.dirname(path), 2))
        file = next(filter(tree.is_file, found), None)
        names = _read_names(tree, file) if file else []
    shape = re.fullmatch(r"\['(\d{1,4})', '([23])'\]", str(values.get("kpt_shape")))
    return ClassList(_class_names(names), int(shape[1]) * int(shape[2]) if shape else None)


def _class_files(tree: Tree, labels: str, root: str) -> Iterator[str]:
    """From the labels upwards, for as long as the folders still seem part of the dataset."""
    for folder in naming.upwards(labels, 3):
        yield from description_files(tree, folder)
        # One search of all the names at once: the folder may hold 100,000 label files.
        names = "\n".join(tree.listing(folder).files)
        if any(word in names for word in ("names", "lasses", "abels")):
            found = re.findall(f"^(?:{_NAMES_FILE})$", names, re.IGNORECASE | re.MULTILINE)
            yield from (join(folder, name) for name in found)
        name = posixpath.basename(folder)
        is_inner = naming.holds_labels(name) or naming.holds_images(name) or split_in(name)
        if not (is_inner or name.startswith(("obj", "data")) or folder.startswith(f"{root}/")):
            return


def _parse_yaml(data: bytes) -> dict[str, Any]:
    """Top-level keys in lower case. Every scalar stays text, so a class `no` keeps its name."""
    import yaml

    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    text = utf8(data)
    try:
        _check_limits(yaml.parse(text, loader))
        values = yaml.load(text, loader)  # the base loader builds no Python objects from tags
    except yaml.YAMLError as error:
        reason = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise DatasetError(f"not valid YAML: {reason}") from None
    if values is None:
        raise DatasetError("the file is empty")
    if not isinstance(values, dict):
        raise DatasetError("expected YAML with keys such as train and names")
    return {key.strip().lower(): value for key, value in values.items()}


def _parse_darknet_data(data: bytes) -> dict[str, Any]:
    pairs = (line.partition("=") for line in lines(data) if not line.startswith(("#", ";")))
    return {
        key.strip().lower(): re.split(r"\s#", value)[0].strip().strip("\"'")
        for key, equals, value in pairs
        if equals
    }


def _class_names(names: object) -> list[str]:
    """The `names` of a data.yaml: a list, or a mapping from class numbers."""
    if isinstance(names, list):
        return [str(name) for name in names]
    if not isinstance(names, dict):
        return []
    by_id = {int(key): str(name) for key, name in names.items() if re.fullmatch(r"\d{1,5}", key)}
    return [by_id.get(i, str(i)) for i in range(max(by_id, default=-1) + 1)]


def _check_limits(events: Any) -> None:
    """Refuses deep nesting and alias bombs from the parser's events, before anything is built."""
    import yaml

    total, size_of = 0, dict[str, int]()
    still_open: list[tuple[str, int]] = []
    for event in events:
        total += size_of.get(str(event.anchor), 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            still_open.append((event.anchor or "", total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, total_before = still_open.pop()
            size_of[anchor] = total - total_before
        elif isinstance(event, yaml.ScalarEvent) and event.anchor:
            size_of[event.anchor] = 1 + len(event.value) // 64
        if len(still_open) > MAX_DEPTH:
            raise DatasetError(f"its YAML nests past the limit of {MAX_DEPTH} levels")
        if total > MAX_VALUES:
            raise DatasetError(
                f"with its aliases it expands past the limit of {MAX_VALUES:,} YAML values"
            )
