"""What a format's parser takes and gives: the bytes of some files in, raw rows out."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing import BoxConvention
from anchorkit.datasets.sources import LabelSource
from anchorkit.errors import DatasetError, argument, require_type
from anchorkit.files import Progress
from anchorkit.geometry.arrays import Bools, Floats, Ints

UNREADABLE = "unreadable_file"
FOREIGN = "foreign_file"
"""A valid file of some other kind. It is a problem only if an image expects its labels there."""
UNNAMED_CLASS = "object"
EVERY_CLASS = -1
_CLASSES_LISTED = 100


class LabelBatch(NamedTuple):
    """Files of one source: many where each labels one image, else exactly one."""

    source: LabelSource
    files: list[str]
    contents: list[bytes]
    """Empty if the format `is_streamed`."""
    progress: Progress | None = None
    keeps_crowds: bool = False

    def parse(self) -> Rows:
        """Imports the parser that the table of formats names, and calls it."""
        module, function = self.source.format.parser.split(".")
        return getattr(import_module(f"anchorkit.datasets.formats.{module}"), function)(self)

    def stems(self) -> list[str]:
        return [file.rpartition(".")[0] or file for file in self.files]


class ParseProblem(NamedTuple):
    """A record that gave no row or, with the code `UNREADABLE` or `FOREIGN`, a whole file."""

    code: str
    reason: str
    file: int = 0
    """An index into `LabelBatch.files`."""
    place: object = None


class Classes(NamedTuple):
    """The class of each row."""

    ids: Ints
    """Positions in `names`. A crowd may have `EVERY_CLASS`."""
    names: list[str]
    numbers: dict[str, int] | None = None
    """The position in `names` for each of the dataset's own ids, where it has such ids."""

    @classmethod
    def named(cls, labels: Sequence[str], declared: Sequence[str] = ()) -> Classes:
        """Classes in alphabetical order, from a name per row."""
        name_of = {label: tidy_name(label) for label in {*labels, *declared}}
        position = {name: i for i, name in enumerate(sorted(set(name_of.values())))}
        id_of = {label: position[name] for label, name in name_of.items()}
        return cls(np.fromiter(map(id_of.__getitem__, labels), np.intp, len(labels)), [*position])

    @classmethod
    def numbered(cls, ids: Ints, names: Sequence[str]) -> Classes:
        """Classes that keep their numbers. One that has no name is called by its number."""
        unnamed = range(len(names), int(ids.max(initial=-1)) + 1)
        return cls(ids, [*map(tidy_name, names), *map(str, unnamed)])

    @classmethod
    def from_one(cls, numbers: Ints, names: Sequence[str]) -> Classes:
        """The fixed classes of a dataset that counts them from 1."""
        ids = np.where(numbers > len(names), EVERY_CLASS, numbers - 1)
        return cls(ids, [*names], {str(i + 1): i for i in range(len(names))})

    @classmethod
    def join(cls, parts: Sequence[Classes]) -> Classes:
        """Ids stay as they are if the lists of names agree; else classes are matched by name."""
        names = max((part.names for part in parts), key=len)
        moves = [np.arange(len(part.names)) for part in parts]
        if any(part.names != names[: len(part.names)] for part in parts):
            names = sorted({name for part in parts for name in part.names})
            position = {name: i for i, name in enumerate(names)}
            moves = [np.array([position[name] for name in part.names], np.intp) for part in parts]
        pairs = [*zip(parts, moves, strict=True)]
        ids = np.concatenate([np.append(move, EVERY_CLASS)[part.ids] for part, move in pairs])
        numbers = {n: int(move[i]) for p, move in pairs[::-1] for n, i in (p.numbers or {}).items()}
        return cls(ids, names, numbers or None)

    def own_ids(self) -> dict[str, int]:
        return self.numbers or {str(i): i for i in range(len(self.names))}

    def find(self, wanted: str | int | Iterable[str | int]) -> list[int]:
        """The ids of classes. A name is tried as written, then as a number, then in any case."""
        require_type("classes", wanted, Integral | Iterable, "names or numbers of classes")
        numbers = {n: self.names[i] for n, i in self.own_ids().items()}
        ids = []
        for item in [wanted] if isinstance(wanted, str | int | Integral) else wanted:
            text = tidy_name(item)
            name = text if isinstance(item, str) and text in self.names else None
            if name is None and text.isdecimal() and len(text) < 20:
                name = numbers.get(str(int(text)))
            matches = [
                i
                for i, other in enumerate(self.names)
                if other == name or (name is None and other.casefold() == text.casefold())
            ]
            if not matches:
                number_of = {name: number for number, name in numbers.items()}
                there = [
                    n if number_of.get(n, n) == n else f"{number_of[n]} {n}" for n in self.names
                ]
                shown = ", ".join(there[:_CLASSES_LISTED]) + ", ..." * (
                    len(there) > _CLASSES_LISTED
                )
                reason = f"there is no class {text!r}; there are {shown}"
                raise DatasetError(f"{argument('classes')}: {reason}")
            ids += matches
        return ids


def tidy_name(label: object) -> str:
    """One spelling of a name, whether or not its accents were saved as separate characters."""
    return (
        unicodedata.normalize("NFC", "" if label is None else str(label)).strip("\0").strip()
        or UNNAMED_CLASS
    )


@dataclass(eq=False, repr=False)
class Rows:
    """Boxes as the files give them, one entry per row in each array."""

    corners: Floats
    """(4, n): xmin, ymin, xmax, ymax in the unit of the row's image; NaN where unreadable."""
    classes: Classes
    image_index: Ints
    place: NDArray[Any]
    """The line, position or id by which a user finds the row in its file."""
    images: Images
    difficult: Bools | None = None
    problems: list[ParseProblem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    convention: BoxConvention | None = None
    """What the four numbers of a box were taken to mean, where a script may have meant another."""
    crowd: Bools | None = None
    """Regions in which a detection counts as neither right nor wrong. Kept only for scoring."""

    def __len__(self) -> int:
        return len(self.image_index)

    def flags(self, column: Bools | None) -> Bools:
        return np.zeros(len(self), bool) if column is None else column

    def boxes_per_image(self) -> Ints:
        return np.bincount(self.image_index, minlength=len(self.images))

    def only(self, keep: Bools) -> Rows:
        return self if keep.all() else self.take(np.flatnonzero(keep))

    def take(self, at: Ints) -> Rows:
        return replace(
            self,
            corners=self.corners.take(at, axis=1),
            classes=self.classes._replace(ids=self.classes.ids[at]),
            image_index=self.image_index[at],
            place=self.place[at],
            difficult=self.flags(self.difficult)[at],
            crowd=self.flags(self.crowd)[at],
        )

    def without(self, regions: Bools, what: str) -> Rows:
        """Leaves out regions that the format marks as not being objects, and says so."""
        if not regions.any():
            return self
        return replace(self.only(~regions), notes=[*self.notes, not_boxes(what)])

    def with_crowds(self, regions: Bools, what: str, batch: LabelBatch) -> Rows:
        """Flags the regions that scoring must ignore. Any other read leaves them out."""
        return replace(self, crowd=regions) if batch.keeps_crowds else self.without(regions, what)

    def with_crowd_class(self, name: str, what: str, batch: LabelBatch) -> Rows:
        """The same, where the mark is a class of that lower-case `name`."""
        ids, names = self.classes.ids, self.classes.names
        marks = np.array([other.lower() == name for other in names], bool)
        new_ids = np.where(marks, EVERY_CLASS, np.cumsum(~marks) - 1)
        classes = Classes(new_ids[ids], [other for other in names if other.lower() != name])
        return replace(self, classes=classes).with_crowds(marks[ids], what, batch)

    def only_images(self, keep: Bools) -> Rows:
        if keep.all():
            return self
        rows = self.only(keep[self.image_index])
        new_index = np.cumsum(keep, dtype=self.image_index.dtype) - 1
        return replace(rows, image_index=new_index[rows.image_index], images=self.images.only(keep))

    @classmethod
    def join(cls, parts: Sequence[Rows]) -> Rows:
        if len(parts) == 1:
            return parts[0]
        firsts = np.cumsum([0, *(len(part.images) for part in parts[:-1])])
        return cls(
            np.concatenate([part.corners for part in parts], axis=1),
            Classes.join([part.classes for part in parts]),
            np.concatenate([p.image_index + first for p, first in zip(parts, firsts, strict=True)]),
            np.concatenate([part.place for part in parts]),
            Images.join([part.images for part in parts]),
            np.concatenate([part.flags(part.difficult) for part in parts]),
            notes=[*dict.fromkeys(note for part in parts for note in part.notes)],
            convention=parts[0].convention,
            crowd=np.concatenate([part.flags(part.crowd) for part in parts]),
        )


def not_boxes(what: str) -> str:
    return f"{what} are not boxes and were left out."


def owners(counts: Sequence[int] | Ints) -> tuple[Ints, Ints]:
    """For rows that come in groups of `counts`: each one's group, and its place there from 1."""
    sizes = np.asarray(counts, np.intp)
    group = np.repeat(np.arange(len(sizes)), sizes)
    return group, np.arange(1, len(group) + 1) - (np.cumsum(sizes) - sizes)[group]
