"""The one policy for what is repaired, dropped and refused, whatever the format."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anchorkit.datasets.rows import Rows
from anchorkit.errors import DatasetError, Problem, argument
from anchorkit.geometry.arrays import Bools, Floats, Ints
from anchorkit.geometry.placement import MAX_SIDE_PX

# Labels are saved rounded, so a box that touches an edge may cross it by this much. It is clipped
# without a report.
ROUNDING_PX = 0.02
ROUNDING_FRACTION = 1e-4

DECIMALS = 10
"""Beyond these, a difference of two corners holds only floating-point noise."""
MAX_FRACTION = 2.0
"""A box more than twice as wide as its image was not measured in fractions of it."""

_MESSAGES = {
    "not_a_number": "has a value that is missing or not a finite number; dropped",
    "not_fractions": "is far larger than its image: expected fractions from 0 to 1; dropped",
    "zero_area": "has no area; dropped",
    "outside_image": "lies outside its image; dropped",
    "duplicate": "repeats an earlier box of its image and class; counted once",
    "swapped_corners": "has a negative width or height; its corners were swapped back",
    "clipped": "reaches outside its image; clipped to it",
}
_CODES = tuple(_MESSAGES)
_BIT = {code: np.uint8(1 << i) for i, code in enumerate(_CODES)}
_UNUSABLE = _BIT["duplicate"] - np.uint8(1)


def clean(
    rows: Rows, chosen: Bools, lost: Sequence[Problem], what: str
) -> tuple[Rows, list[tuple[Problem, int]]]:
    """The usable ones of the `chosen` rows, and each repair and drop among them with its class.

    `lost` are the records that gave no row at all. `what` names the input in an error.
    `rows` is repaired in place.
    """
    flags, faulty, repaired = _inspect(rows)
    flags[_repeats(rows, (flags & _UNUSABLE) == 0)] = _BIT["duplicate"]

    unusable = (flags & _UNUSABLE) != 0
    n_unusable = int(np.count_nonzero(unusable)) + len(lost)
    if 2 * n_unusable > len(rows) + len(lost):
        first = lost[0] if 2 * len(lost) > n_unusable else _report(rows, flags, unusable, 1)[0][0]
        refuse_mostly_bad(what, n_unusable, len(rows) + len(lost), "boxes are unusable", first)

    kept = chosen & ~unusable & (flags != _BIT["duplicate"])
    flagged = flags != 0
    rows.images.irregular[rows.image_index[flagged]] = True
    problems = _report(rows, flags, chosen & flagged)
    rows.corners[:, faulty] = repaired
    return rows.only(kept), problems


def refuse_mostly_bad(what: str, n_bad: int, n_all: int, state: str, first: Problem) -> None:
    """Stops if most of the input is bad: anchors fitted to the rest would mislead."""
    if n_bad == n_all == 1:
        raise DatasetError(str(first))
    if 2 * n_bad > n_all:
        raise DatasetError(f"{what}: {n_bad:,} of {n_all:,} {state}. The first: {first}")


def refuse_problems(problems: Sequence[Problem]) -> None:
    """Stops at any problem, as `strict` asks."""
    if problems:
        count = "1 problem" if len(problems) == 1 else f"{len(problems):,} problems"
        first = problems[0]
        rule = f"{argument('strict', True)} allows none"
        raise DatasetError(f"{count}, and {rule}. The first ({first.code}): {first}")


def refuse_sizes_as_corners(corners: Floats) -> None:
    """For columns without names: mostly swapped corners are more likely a corner and a size."""
    swapped = np.count_nonzero((corners[2:] < corners[:2]).any(axis=0))
    if swapped > 1 and 2 * swapped > corners.shape[1]:
        raise DatasetError(
            f"in {swapped:,} of {corners.shape[1]:,} boxes xmax or ymax is below xmin or ymin, so "
            "these may be widths and heights; expected xmin, ymin, xmax, ymax"
        )


def look_like_fractions(corners: Floats) -> bool:
    """Whether no box reaches past the first pixel or so, which pixel labels never do."""
    if ((corners > MAX_FRACTION) & (corners < np.inf)).any():
        return False
    return bool(((corners != corners.round()) & ~np.isnan(corners)).any())


def _inspect(rows: Rows) -> tuple[np.ndarray, Ints, Floats]:
    """A bit for each problem of each row, the rows that need other corners, and those corners."""
    images, index, corners = rows.images, rows.image_index, rows.corners
    # Where the size is unknown only the top and left edges are.
    extent = np.fmin(images.extent(index), MAX_SIDE_PX)
    flags, low, high = np.zeros(len(rows), np.uint8), corners[:2], corners[2:]
    with np.errstate(invalid="ignore", over="ignore"):
        is_sound = (low >= 0) & (high - low >= 10.0**-DECIMALS) & (high <= extent)
        at = np.flatnonzero(~is_sound.all(axis=0))
        repaired = _ordered(corners[:, at])
        flags[at] = _clip(corners[:, at], repaired, extent[:, at], images.in_fractions[index[at]])
    return flags, at, repaired


def _ordered(corners: Floats) -> Floats:
    return np.vstack([np.minimum(corners[:2], corners[2:]), np.maximum(corners[:2], corners[2:])])


def _clip(raw: Floats, ordered: Floats, extent: Floats, in_fractions: Bools) -> np.ndarray:
    """Clips `ordered` in place, and returns each row's problems as bits."""
    low, high = ordered[:2], ordered[2:]
    wh = high - low
    overhang = np.maximum(-low, high - extent)
    np.maximum(low, 0, out=low)
    np.minimum(high, extent, out=high)
    rounding = np.where(in_fractions, ROUNDING_FRACTION, ROUNDING_PX)
    found = {
        "not_a_number": ~np.isfinite(wh),
        "not_fractions": (wh > MAX_FRACTION) & in_fractions,
        "zero_area": wh < 10.0**-DECIMALS,
        "outside_image": high - low < 10.0**-DECIMALS,
        "swapped_corners": raw[2:] < raw[:2],
        "clipped": overhang > rounding,
    }
    flags = np.zeros(raw.shape[1], np.uint8)
    for code, on_axes in found.items():
        if np.count_nonzero(on_axes):
            flags |= (on_axes[0] | on_axes[1]) * _BIT[code]
    return flags


def _repeats(rows: Rows, usable: Bools) -> Ints:
    """Indices of usable rows that equal an earlier one, with their corners swapped or not."""
    # Sorting all rows by six columns is slow. Few share a sum with irrational weights.
    (x0, y0, x1, y1), owner = rows.corners, (rows.image_index, rows.classes.ids)
    with np.errstate(invalid="ignore", over="ignore"):
        sums = (x0 + x1) * 2**0.5 + (y0 + y1) * 3**0.5 + owner[0] * 5**0.5 + owner[1] * 7**0.5
    in_order = np.sort(sums)
    shared = np.append(in_order[1:][in_order[1:] == in_order[:-1]], np.nan)
    candidates = np.flatnonzero((shared[np.searchsorted(shared, sums)] == sums) & usable)
    table = np.vstack([_ordered(rows.corners[:, candidates]), *(o[candidates] for o in owner)])
    order = np.lexsort(table)
    return candidates[order[1:][(table[:, order[1:]] == table[:, order[:-1]]).all(axis=0)]]


def _report(
    rows: Rows, flags: np.ndarray, which: Bools, most: int | None = None
) -> list[tuple[Problem, int]]:
    """A problem for the first reason to drop a row, or else for each repair, with its class."""
    at = np.flatnonzero(which)[:most]
    columns = (
        flags[at],
        rows.image_index[at],
        rows.place[at],
        rows.classes.ids[at],
        rows.corners[:, at].T,
    )
    problems = []
    for bits, image, place, class_id, corners in zip(*(c.tolist() for c in columns), strict=True):
        codes = [code for i, code in enumerate(_CODES) if bits >> i & 1]
        box = "the box from ({:g}, {:g}) to ({:g}, {:g})".format(*corners)
        for code in codes[:1] if bits & int(_UNUSABLE) else codes:
            problem = rows.images.problem(image, code, f"{box} {_MESSAGES[code]}", place)
            problems.append((problem, class_id))
    return problems
