"""Many pieces of one text, read as numbers or strings without a step in Python for each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from anchorkit.datasets.parsing.numbers import numbers
from anchorkit.geometry.arrays import Bools, Floats, Ints

PADDING = b"\1" * 256
"""What must follow the last cell: all cells are read as if they were as long as the longest."""

_LONGEST_PLAIN = 24
_POWERS_OF_TEN = np.array([float(10**n) for n in range(_LONGEST_PLAIN + 1)])
_PLACES = np.arange(1, _LONGEST_PLAIN + 1, dtype=np.uint8)[:, None]
_NOT_IN_UTF8 = 0xFF


@dataclass(eq=False, repr=False)
class Cells:
    """Spans of UTF-8 bytes. `starts` and `lengths` have the same shape, which may be any."""

    text: np.ndarray
    starts: Ints
    lengths: Ints
    # Not a cached_property, which before Python 3.12 has one lock for all instances.
    _read: tuple[Floats, Bools, np.ndarray] | None = None

    def __getitem__(self, at: Any) -> Cells:
        return Cells(self.text, self.starts[at], self.lengths[at])

    def texts(self) -> list[str]:
        """Flat, whatever the shape."""
        if not self.starts.size:
            return []
        lengths = self.lengths.ravel() + 1
        stops = lengths.cumsum()
        at = (self.starts.ravel() - stops + lengths).repeat(lengths)
        at += np.arange(len(at))
        joined = self.text.take(at)
        joined[stops - 1] = _NOT_IN_UTF8
        return joined[:-1].tobytes().decode(errors="surrogateescape").split("\udcff")

    def windows(self, width: int) -> np.ndarray:
        """(n, width) bytes from the start of each cell on, whether it is shorter or longer."""
        shape = len(self.text) - width + 1
        windows = np.ndarray(shape, f"V{width}", self.text, strides=(1,))
        return windows[self.starts.ravel()].view(np.uint8).reshape(-1, width)

    def numbers(self) -> Floats:
        """NaN where a cell is not a number."""
        values, is_plain, _ = self._decimals()
        if not is_plain.all():
            values[~is_plain] = numbers(self[~is_plain].texts())
        return values

    def may_hold(self, mark: str) -> Bools:
        """False for the cells that are plain numbers without this decimal `mark`."""
        _, is_plain, n_decimals = self._decimals()
        if not n_decimals.any():
            return ~is_plain
        at_mark = self.text.take(self.starts + self.lengths - 1 - n_decimals)
        return ~is_plain | (at_mark == ord(mark))

    def _decimals(self) -> tuple[Floats, Bools, np.ndarray]:
        if self._read is None:
            longest = min(int(self.lengths.max(initial=1)), _LONGEST_PLAIN)
            characters = self.windows(4 * ((longest + 3) // 4)).T.copy()
            lengths = np.minimum(self.lengths.ravel(), _LONGEST_PLAIN + 1).astype(np.uint8)
            values, is_plain, n_decimals = _plain_decimals(characters, lengths)
            shape = self.starts.shape
            self._read = values.reshape(shape), is_plain.reshape(shape), n_decimals.reshape(shape)
        return self._read


def _plain_decimals(
    characters: np.ndarray, lengths: np.ndarray
) -> tuple[Floats, Bools, np.ndarray]:
    """The values of cells such as `-12.5` or `3,5`, which cells are such, and their decimals.

    Row i holds character i of every cell. Up to 15 digits the result is the one that `float` gives,
    and beyond them within 1e-15 of it.
    """
    place = _PLACES[: len(characters)]
    characters *= (place <= lengths).view(np.uint8)

    is_mark = ((characters == ord(".")) | (characters == ord(","))).view(np.uint8)
    is_negative = characters[0] == ord("-")
    digits = np.subtract(characters, np.uint8(ord("0")), out=characters)
    is_digit = (digits < 10).view(np.uint8)
    n_digits, n_marks = is_digit.sum(0, np.uint8), is_mark.sum(0, np.uint8)
    is_plain = (n_digits + n_marks + is_negative == lengths) & (n_marks <= 1) & (n_digits > 0)
    values = _as_whole_numbers(digits, is_digit)
    n_decimals = n_marks
    if n_marks.any():
        n_decimals = (lengths - (is_mark * place).sum(0, np.uint8)) * (n_marks == 1)
        values /= _POWERS_OF_TEN.take(n_decimals)
    if is_negative.any():
        np.negative(values, out=values, where=is_negative)
    return values, is_plain, n_decimals


def _as_whole_numbers(digits: np.ndarray, is_digit: np.ndarray) -> Floats:
    """What the digits of each column spell. Two fit in a byte and four in two, which is faster."""
    parts, scales = digits * is_digit, is_digit * np.uint8(9) + np.uint8(1)
    for kind in (np.uint8, np.uint16):
        parts, scales = parts.astype(kind, copy=False), scales.astype(kind, copy=False)
        parts, scales = parts[::2] * scales[1::2] + parts[1::2], scales[::2] * scales[1::2]
    values = parts[0].astype(float)
    for part, scale in zip(parts[1:], scales[1:], strict=True):
        values *= scale
        values += part
    return values
