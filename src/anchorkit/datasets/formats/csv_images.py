"""The images that the rows of a CSV file name, with the sizes and splits that they state."""

from __future__ import annotations

import unicodedata

import numpy as np

from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing.cells import Cells
from anchorkit.datasets.parsing.growing import with_room
from anchorkit.datasets.parsing.vocabulary import Vocabulary
from anchorkit.datasets.rows import tidy_name
from anchorkit.geometry.arrays import Bools, Floats, Ints

_NOT_IMAGES = {"", "total", "totals", "grand total", "sum", "average", "filename", "imageid"}


def names_image(cell: str) -> bool:
    """Not so in a row of totals, or in the header of a second table pasted below the first."""
    return cell.strip().lower().strip(" :") not in _NOT_IMAGES


class CsvImages:
    """Until `images` is called, each spelling in the column of images has an index of its own."""

    def __init__(self) -> None:
        self._spellings, self._splits = Vocabulary(), Vocabulary()
        self._names = self._spellings.texts
        self._tidied: dict[int, str] = {}
        self._is_image, self._split = np.empty(0, bool), np.empty(0, np.int32)
        self._wh = np.empty((0, 2))

    def index(self, cells: Cells) -> Ints:
        start = len(self._names)
        index = self._spellings.ids(cells)
        stop, new = len(self._names), self._names[start:]
        self._is_image, self._split, self._wh = (
            with_room(column, stop) for column in (self._is_image, self._split, self._wh)
        )
        self._is_image[start:stop] = ["." in name or names_image(name) for name in new]
        joined = "/".join(new)
        if "\0" in joined or [*map(str.strip, new)] != new or not _is_composed(joined):
            tidy = enumerate(map(tidy_name, new), start)
            self._tidied.update((i, name) for i, name in tidy if name != self._names[i])
        return index

    def is_image(self, index: Ints) -> Bools:
        return self._is_image.take(index)

    def state_sizes(self, index: Ints, wh: Floats) -> None:
        """`wh` is (2, n). The last size of an image counts."""
        known = ((wh[0] >= 1) & (wh[1] >= 1)).nonzero()[0]
        at = index.take(known).astype(np.intp)
        for side, stated in zip(self._wh.T, wh, strict=True):
            side[at] = stated.take(known)

    def state_splits(self, index: Ints, cells: Cells) -> None:
        self._split[index] = self._splits.ids(cells)

    def images(self, *, in_fractions: bool, with_sizes: bool) -> tuple[Images, Ints]:
        """The images, and which of them each spelling names.

        Spellings that differ only in spaces or in how accents were saved name one image.
        """
        del self._spellings  # its table is large, and what follows needs room
        names, first = self._names, np.arange(len(self._names))
        known = slice(len(names))
        is_image, split, wh = self._is_image[known], self._split[known], self._wh[known]
        if self._tidied:
            for i, name in self._tidied.items():
                names[i] = name
            may_repeat, first_of = {*self._tidied.values()}, dict[str, int]()
            at = [i for i, name in enumerate(names) if name in may_repeat and is_image[i]]
            first[at] = [first_of.setdefault(names[i], i) for i in at]
        is_first = first == np.arange(len(names))
        again = (~is_first).nonzero()[0]
        sized = again[wh[again, 0] > 0]
        wh[first[sized]] = wh[sized]
        split[first[again]] = split[again]

        keep = is_first & is_image
        images = Images.of(names, wh if with_sizes else None, in_fractions=in_fractions)
        if self._splits.texts:
            images.splits[:] = np.array(self._splits.texts, object)[split]
        return images if keep.all() else images.only(keep), keep.cumsum(dtype=np.int32)[first] - 1


def _is_composed(text: str) -> bool:
    return unicodedata.is_normalized("NFC", text)
