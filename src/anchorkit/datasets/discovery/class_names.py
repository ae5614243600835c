"""What the numbers in label files mean, from the data.yaml or list of names near them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from anchorkit.datasets import limits
from anchorkit.datasets.discovery import conventions
from anchorkit.datasets.discovery.splits import split_in
from anchorkit.datasets.files.tree import Tree, join
from anchorkit.datasets.parsing import data_yaml
from anchorkit.errors import DatasetError

_T = TypeVar("_T")

DESCRIPTION_SUFFIXES = (".yaml", ".yml", ".data")
_NAMES_FILE = r".*\.names|(?:.*_)?classes\.txt|labels\.txt|_darknet\.labels"


class ClassList(NamedTuple):
    names: list[str]
    keypoint_values: int | None = None
    """How many numbers follow the box on a line of pose labels."""


def find_class_list(tree: Tree, folder: str, root: str, description: str | None) -> ClassList:
    """For the labels in `folder`. A nearby file that cannot be read may be unrelated: skip it."""
    if description is not None and any(found := _class_list_in(tree, description)):
        return found
    for path in _candidates(tree, folder, root):
        with suppress(DatasetError):
            if any(found := _class_list_in(tree, path)):
                return found
    return ClassList([])


def read_description(tree: Tree, path: str) -> dict[str, Any]:
    is_darknet = path.lower().endswith(".data")
    return _read(tree, path, data_yaml.parse_darknet_data if is_darknet else data_yaml.parse_yaml)


def description_files(tree: Tree, folder: str) -> list[str]:
    """The files in `folder` that may describe a dataset, the usual names first."""
    by_suffix = tree.listing(folder).by_suffix
    names = [name for suffix in DESCRIPTION_SUFFIXES for name in by_suffix.get(suffix, ())]
    names.sort(key=lambda name: not name.lower().startswith(("data.", "dataset.", "obj.")))
    return [join(folder, name) for name in names]


def _read(tree: Tree, path: str, parse: Callable[[bytes], _T]) -> _T:
    try:
        return parse(tree.read(path, limits.DESCRIPTION_BYTES))
    except DatasetError as error:
        raise DatasetError(f"{tree.shown(path)}: {error}") from None


def _class_list_in(tree: Tree, path: str) -> ClassList:
    if not path.lower().endswith(DESCRIPTION_SUFFIXES):
        return ClassList(_read(tree, path, data_yaml.parse_names))
    values = read_description(tree, path)
    names = values.get("names")
    if isinstance(names, str):
        found = conventions.locate(tree, names, conventions.upwards(posixpath.dirname(path), 2))
        file = next(filter(tree.is_file, found), None)
        names = _read(tree, file, data_yaml.parse_names) if file else []
    shape = re.fullmatch(r"\['(\d{1,4})', '([23])'\]", str(values.get("kpt_shape")))
    return ClassList(data_yaml.class_names(names), int(shape[1]) * int(shape[2]) if shape else None)


def _candidates(tree: Tree, labels: str, root: str) -> Iterator[str]:
    """From the labels upwards, for as long as the folders still seem part of the dataset."""
    for folder in conventions.upwards(labels, 3):
        yield from description_files(tree, folder)
        # One search of all the names at once: the folder may hold 100,000 label files.
        names = "\n".join(tree.listing(folder).files)
        if any(word in names for word in ("names", "lasses", "abels")):
            found = re.findall(f"^(?:{_NAMES_FILE})$", names, re.IGNORECASE | re.MULTILINE)
            yield from (join(folder, name) for name in found)
        name = posixpath.basename(folder)
        is_inner = (
            conventions.holds_labels(name) or conventions.holds_images(name) or split_in(name)
        )
        if not (is_inner or name.startswith(("obj", "data")) or folder.startswith(f"{root}/")):
            return
