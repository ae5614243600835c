"""Tells YOLO box rows that lost their line ends from polygons, which have as many numbers."""

from __future__ import annotations

import cmath
import math
from itertools import pairwise

import numpy as np

from anchorkit.datasets.parsing.fields import Fields
from anchorkit.datasets.parsing.numbers import number
from anchorkit.geometry.arrays import Bools

_MAX_OVERHANG = 0.05
_ZIGZAG_RADIANS = math.radians(95)
"""The mean turn at a corner. It is 90 degrees or less for any convex or right-angled outline."""
_PRINTF_DIGITS = 6
"""The significant digits of %g, by which YOLO tools save labels."""
_NEARLY_ALL = 0.8
_ROWS_FORGIVEN = 3


def joined_rows(fields: Fields) -> Bools:
    """The lines that hold several boxes. A few such lines among many polygons are polygons too."""
    joined = np.zeros(len(fields.count), bool)
    long = np.flatnonzero(fields.count >= 9)
    if not len(long):
        return joined
    among_boxes = 2 * len(long) <= len(joined)
    lengths = (5, 6) if (fields.count == 6).any() else (5,)  # 6 with a confidence
    n_others = 0
    for n_seen, i in enumerate(long):
        words = fields.words(fields.first[i] + np.arange(fields.count[i]))
        joined[i] = any(_are_joined(words, length, among_boxes) for length in lengths)
        n_others += not joined[i]
        if n_others > _ROWS_FORGIVEN + (1 - _NEARLY_ALL) * n_seen:
            return np.zeros_like(joined)
    if n_others <= (1 - _NEARLY_ALL) * len(long):
        for length in lengths:
            joined[long] |= fields.count[long] % (length - 1) == 1
    return joined


def _are_joined(line: list[str], row_length: int, among_boxes: bool) -> bool:
    """A line end became a space, or nothing: then the next class is glued to the last number."""
    step, words = row_length - 1, line[:1]
    for word in line[1:]:
        follows_box = len(words) > 1 and len(words) % step == 1
        if not (follows_box and _is_class(word, line[0])):
            words.append(word)
    values = [*map(number, words)]
    if len(words) <= row_length or len(words) % step != 1 or not _are_boxes(values, step):
        return False
    if len(words) < len(line) or _has_glued_digits(words, step):
        return True
    points = [complex(x, y) for x, y in zip(values[1::2], values[2::2], strict=False)]
    return _zigzags(points) and (among_boxes or not _are_keypoints(points))


def _is_class(word: str, first_class: str) -> bool:
    """Whether `word` is a whole number that is written like the first class: 7, or 7.0."""
    whole, _, decimals = word.partition(".")
    return whole.isdigit() and decimals == first_class.partition(".")[2]


def _are_boxes(values: list[float], step: int) -> bool:
    """Whether the four values after the class, and after every `step` more, are a box."""
    return all(
        size > 0 and abs(centre - 0.5) + size / 2 <= 0.5 + _MAX_OVERHANG
        for axis in (1, 2)
        for centre, size in zip(values[axis::step], values[axis + 2 :: step], strict=True)
    )


def _are_keypoints(points: list[complex]) -> bool:
    """Whether the first two points are the centre and size of a box that holds the others."""
    centre, size, *others = points
    offsets = (point - centre for point in others)
    return all(abs(o.real) <= 0.6 * size.real and abs(o.imag) <= 0.6 * size.imag for o in offsets)


def _has_glued_digits(words: list[str], step: int) -> bool:
    """Whether the numbers where two rows meet have more digits than the others were saved with."""
    at_joins, others = words[step:-1:step], [w for i, w in enumerate(words) if i % step]
    others.append(words[-1])
    if len({*map(len, others)}) == 1:  # a fixed number of decimals
        return all(len(word) > len(words[-1]) for word in at_joins)
    if all(map(_is_shortest, others)) and not all(map(_is_shortest, at_joins)):
        return True
    most = max(len(word.lstrip("0.")) for word in others)
    return most == _PRINTF_DIGITS and all(0 < len(w.lstrip("0.")) - most <= 2 for w in at_joins)


def _is_shortest(word: str) -> bool:
    """Python and %g write no digit that the value does not need, such as a glued 0."""
    return word.isdigit() or repr(number(word)) == word


def _zigzags(points: list[complex]) -> bool:
    """As points, centres and sizes lead back and forth, and not around an object."""
    edges = [end - start for start, end in pairwise([*points, *points[:2]])]
    turns = [
        abs(cmath.phase(after / before)) for before, after in pairwise(edges) if before and after
    ]
    return sum(turns) > _ZIGZAG_RADIANS * len(points)
