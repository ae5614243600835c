"""Label files of one format in one folder, and what the files near them say about them."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from anchorkit.datasets.discovery.class_names import ClassList, find_class_list
from anchorkit.datasets.discovery.image_paths import ImagePaths
from anchorkit.datasets.discovery.splits import split_in
from anchorkit.datasets.files.tree import Tree, join
from anchorkit.datasets.formats import LabelFormat
from anchorkit.errors import Problem


@dataclass(eq=False, repr=False)
class LabelSource:
    """Many files that label an image each, or one file that labels many."""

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
    has_all_images: bool = False
    """Whether it is already known, from a list, that no image is missing."""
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

    @property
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
    def image_paths(self) -> ImagePaths:
        return ImagePaths(
            self.format,
            self.tree,
            self.folder,
            self.files,
            self.root,
            self.split,
            self.image_folder,
        )

    @cached_property
    def class_list(self) -> ClassList:
        return find_class_list(self.tree, self.folder, self.root, self.description)

    def problem(self, code: str, message: str, file: str, place: object = None) -> Problem:
        path = self.tree.shown(join(self.folder, file))
        if self.format.place == "line" and isinstance(place, int):
            return Problem(code, message, path, place)
        where = "" if place is None else f"{self.format.place} {place}: "
        return Problem(code, where + message, path)
