"""Many small files of one record a line, split into fields all at once.

The files are joined, since a call for each would take several times as long.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing import BoxConvention, number, numbers, quoted, utf8
from anchorkit.datasets.rows import FOREIGN, UNREADABLE, Classes, ParseProblem, Rows
from anchorkit.errors import DatasetError
from anchorkit.geometry.arrays import Bools, Floats, Ints

_UNTIDY = (b"\0", b"\r", b",", b";", b"#")
_DECIMAL_COMMAS = rb"(?m)^[ \t]*(?:[^\s;.]+(?<!,)[ \t;]+){4}[^.\n]+$"
"""A line with no decimal point, and five fields or more without its commas."""
_HEADER = r"(?i)\W?(?:class|label|cls|id)\w*\W? \W?\w*x\w*\W? \W?\w*y\w*\W?(?: \W?[a-z]\w*\W?)+"
_MOST_WORDS = 8
_ONE_LINE = bytes.maketrans(bytes(range(32)), b" " * 32)
_TO_SPACES = bytes.maketrans(b",;", b"  ")


class Fields:
    """The non-blank lines of some files. `first`, `count`, `file` and `line` have one entry each.

    A field is addressed by its index among all fields: `first + 2` is the third of every line.
    """

    def __init__(self, contents: Sequence[bytes]) -> None:
        self._problems: list[ParseProblem] = []
        self._edited: list[int] = []
        text = _joined(contents)
        if not text.isascii() or any(mark in text for mark in _UNTIDY):
            contents = [self._tidy(i, content) for i, content in enumerate(contents)]
            text = _joined(contents)
        self._text, characters = text, np.frombuffer(text, np.uint8)
        self._spaced = np.frombuffer(text.translate(_ONE_LINE), np.uint8)

        in_field = characters > ord(" ")
        edges = np.flatnonzero(in_field[1:] != in_field[:-1]) + 1
        self._starts, self._ends = edges[0::2], edges[1::2]
        self._strides = np.diff(self._starts, append=len(text))
        breaks = np.flatnonzero(characters == ord("\n"))
        fields_before = np.searchsorted(self._starts, breaks)
        counts = np.diff(fields_before)
        filled = np.flatnonzero(counts)
        self.first: Ints = fields_before[filled]
        self.count: Ints = counts[filled]

        sizes = np.fromiter(map(len, contents), np.intp, len(contents)) + 1
        first_lines = np.searchsorted(breaks, np.cumsum(sizes) - sizes)
        lines_per_file = np.diff(first_lines, append=len(counts))
        self.file: Ints = np.repeat(np.arange(len(contents)), lines_per_file)[filled]
        self.line: Ints = filled - first_lines[self.file] + 1

    def numbers(self, at: Ints) -> Floats:
        """The fields `at` as floats, in its shape; NaN where one is not a number."""
        is_wanted, values = np.zeros(len(self._starts), bool), np.empty(len(self._starts))
        is_wanted[at] = True
        if at.size:
            # As one row of text: that takes a third of the time of a string for each field.
            row = self._spaced[self._starts[0] :][is_wanted.repeat(self._strides)].tobytes()
            try:
                values[is_wanted] = np.loadtxt([row], comments=None, encoding="ascii")
            except ValueError:
                values[is_wanted] = numbers([word.decode() for word in row.split()])
        return values[at]

    def columns(self, lines: Bools, start: int, stop: int) -> Floats:
        """(stop - start, n) floats from the chosen lines, each of which must be long enough."""
        return self.numbers(self.first[lines] + np.arange(start, stop)[:, None])

    def words(self, at: Ints, n_words: Ints | int = 1) -> list[str]:
        """The text of the fields `at`, each with the rest of its `n_words` on the same line."""
        spans = zip(self._starts[at].tolist(), self._ends[at + n_words - 1].tolist(), strict=True)
        return [self._text[start:end].decode() for start, end in spans]

    def names(self, lines: Bools, start: int, n_words: Ints) -> tuple[Bools, Classes]:
        """Those of `lines` that have a class name from field `start` on, and their classes.

        A name of several words may hold one whole number, as "speed limit 50" does. With more
        numbers, columns are out of place.
        """
        lines = lines & (n_words >= 1) & (n_words <= _MOST_WORDS)
        texts = self.words(self.first[lines] + start, n_words[lines])
        name_of = {text: " ".join(text.split()) for text in {*texts} if _is_name(text.split())}
        if n_words.max(initial=0) > 1:
            lines[lines] = [text in name_of for text in texts]
            texts = [name_of[text] for text in texts if text in name_of]
        return lines, Classes.named(texts)

    def rows(
        self,
        lines: Bools,
        corners: Floats,
        classes: Classes,
        images: Images,
        convention: BoxConvention | None = None,
    ) -> Rows:
        """Rows from the chosen lines, where each file labels one image."""
        file, line = self.file[lines], self.line[lines]
        return Rows(corners, classes, file, line, images, convention=convention)

    def problems(self, understood: Bools, expected: str) -> list[ParseProblem]:
        """One for each other line, or for its whole file if that holds nothing like a record."""
        if understood.all():
            return self._problems
        of_this_format = set(self.file[understood].tolist())
        bad = []
        for i in np.flatnonzero(~understood).tolist():
            at, file = self.first[i] + np.arange(min(self.count[i], 16)), int(self.file[i])
            words = self.words(at)
            if re.fullmatch(_HEADER, " ".join(words)):
                continue
            if 2 * sum(not word.strip("+-.0123456789e") for word in words) > len(words):
                of_this_format.add(file)
            reason = f"expected {expected}, found {quoted(' '.join(words))}"
            bad.append(ParseProblem("bad_row", reason, file, int(self.line[i])))
        foreign = {f.file: f for f in reversed(bad) if f.file not in of_this_format}
        return [
            *self._problems,
            *(problem for problem in bad if problem.file not in foreign),
            *(problem._replace(code=FOREIGN) for problem in foreign.values()),
        ]

    def untidy_files(self) -> list[int]:
        """Files with more than fields, spaces and line ends, or with a gap between two lines."""
        after_gap = np.flatnonzero(self.line[1:] > self.line[:-1] + 1) + 1
        files = self.file[after_gap]
        return self._edited + files[files == self.file[after_gap - 1]].tolist()

    def _tidy(self, file: int, content: bytes) -> bytes:
        """UTF-8 with line feeds, spaces between fields, decimal points and no comments."""
        try:
            text = utf8(content).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        except DatasetError as error:
            self._problems.append(ParseProblem(UNREADABLE, str(error), file))
            return b""
        if b"#" in text:
            text = re.sub(rb"(?<!\S)#.*", b"", text)
        if b"," in text and (b" " in text or b"\t" in text or b";" in text):
            text = re.sub(_DECIMAL_COMMAS, lambda line: line[0].replace(b",", b"."), text)
        # Files that were joined end to end keep their byte-order marks.
        text = text.replace("\u00a0".encode(), b" ").replace("\ufeff".encode(), b"")
        text = text.translate(_TO_SPACES)
        if text != content.replace(b"\r\n", b"\n") or b"\0" in text:
            self._edited.append(file)
        return text


def _is_name(words: list[str]) -> bool:
    numeric = [word for word in words if not math.isnan(number(word))]
    return len(words) == 1 or not numeric or (len(numeric) == 1 and numeric[0].isdigit())


def _joined(contents: Sequence[bytes]) -> bytes:
    """A line feed before and after each file."""
    return b"\n".join([b"", *contents, b""])
