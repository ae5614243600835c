"""A dataset with all that scoring a model on it, or copying it, needs beyond its boxes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from anchorkit.datasets.boxes import Boxes
from anchorkit.datasets.naming import is_training
from anchorkit.datasets.parsing import ids
from anchorkit.datasets.rows import EVERY_CLASS, owners
from anchorkit.datasets.trees import in_reading_order
from anchorkit.errors import DatasetError, Problem
from anchorkit.files import DOCUMENT_BYTES
from anchorkit.geometry.arrays import Bools


@dataclass(frozen=True, eq=False, repr=False)
class GroundTruth(Boxes):
    """`Boxes` that include the crowds, so not for anchors. Make one with `read_ground_truth`."""

    splits: tuple[str, ...] = ()
    """Every split that the dataset names, whether or not it was read."""

    @classmethod
    def of(cls, boxes: Boxes, splits: Iterable[str]) -> GroundTruth:
        """A region without a class, such as KITTI's DontCare, becomes a crowd of each class."""
        rows, (ids, names, _) = boxes._rows, boxes._rows.classes
        if rows.flags(rows.crowd).all():
            raise DatasetError("the labels hold only crowds and ignored regions, and no object")
        at, nth = owners(np.where(ids == EVERY_CLASS, len(names), 1))
        classes = rows.classes._replace(ids=np.where(ids[at] == EVERY_CLASS, nth - 1, ids[at]))
        rows = replace(rows.take(at), classes=classes)
        parts = boxes.format, boxes.assumptions, rows, boxes._problems, boxes._default_wh
        return cls(*parts, splits=tuple(sorted(splits)))

    @property
    def crowd(self) -> Bools:
        """(n,) regions that any number of detections may match, as neither right nor wrong."""
        return self._rows.flags(self._rows.crowd)

    @property
    def difficult(self) -> Bools:
        """(n,) single objects that a model is neither expected to find, nor blamed for finding."""
        return self._rows.flags(self._rows.difficult)

    @cached_property
    def image_splits(self) -> list[str | None]:
        """The split that each image is in, if the dataset says."""
        both = zip(self._rows.images.sources, self._rows.images.splits, strict=True)
        return [(own or "").strip().lower() or (each and each.named_split) for each, own in both]

    @property
    def label_paths(self) -> set[str]:
        """The files or the folders that the labels were read from."""
        return {source.shown for source in set(self._rows.images.sources) if source}

    @cached_property
    def held_out(self) -> bool | None:
        """False if the dataset trains on some of these images; None if it does not say."""
        splits, sources = set(self.image_splits), set(self._rows.images.sources)
        if any(map(is_training, splits)) or any(each and each.is_trained_on for each in sources):
            return False
        return None if None in splits else True

    @cached_property
    def image_ids(self) -> tuple[str | None, ...]:
        """COCO's `id` of each image, as text. None in other formats."""
        written = self._rows.images.ids
        return tuple(None if w is None else i for w, i in zip(written, ids(written), strict=True))

    @property
    def category_ids(self) -> dict[str, int]:
        """The index in `class_names` for each of the labels' own ids, as text.

        Empty where classes have only names, or are counted from 0 as in YOLO's format.
        """
        return dict(self._rows.classes.numbers or {})

    def read_images(
        self, which: Iterable[int] | None = None
    ) -> Iterator[tuple[int, bytes | Problem]]:
        """The index and the file's bytes of each image, or why there are none.

        They come in the order that is fastest to read, which in an archive is its own.
        """
        images = self._rows.images
        wanted = np.fromiter(range(len(images)) if which is None else which, np.intp)
        files = images.image_files(wanted)
        for i in sorted({*wanted.tolist()} - {i for i, _, _ in files}):
            yield i, images.problem(i, "missing_file", "its image was not found")
        for i, tree, path in in_reading_order(files):
            try:
                yield i, tree.read(path, DOCUMENT_BYTES)
            except DatasetError as error:
                yield i, Problem("unreadable_file", str(error), tree.shown(path))
