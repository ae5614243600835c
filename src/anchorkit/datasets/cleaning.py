"""The one policy for what is repaired, dropped and refused, whatever the format."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from anchorkit.datasets import images
from anchorkit.datasets.naming import may_be_unrelated
from anchorkit.datasets.parsing import BoxConvention, from_convention
from anchorkit.datasets.rows import Rows
from anchorkit.datasets.trees import Tree, in_reading_order
from anchorkit.errors import DatasetError, Problem, argument
from anchorkit.files import Progress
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

_BOXES_SAMPLED = 1_000
_FAR = 0.1
"""A box is far outside its image if it crosses an edge by this share of its own side."""
_NEAR = 0.01
"""A box fits its image if it crosses no edge by more than this share of the image."""
_MIN_SHARE = 0.05
"""Of all boxes, this share must be far outside before another reading is tried."""
_MISFITS_FORGIVEN = 0.05
"""The other reading may have this many misfits for each box that it brings inside."""
_MIN_BOXES = 3
# How many boxes must be far outside. Boxes seldom fit one column further on, or as corners, by
# chance. The other readings only move each box, and a few that do cross an edge may move inside.
_ENOUGH_SHIFTED, _ENOUGH_CORNERS, _ENOUGH_MOVED = 1, 2, 10
# A tiny dataset is compared whole. In a larger one, many headers would slow the read.
_TINY_IMAGES = 64
_MIN_SAMPLED, _IMAGES_PER_SAMPLE = 4, 500
_MAX_CHANCE = 0.01
_SLACK_PX = 1.5
"""Some tools count pixels from 1."""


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


_MEANING: dict[BoxConvention, str] = {
    "xyxy": "two corners (xmin, ymin, xmax, ymax)",
    "xywh": "the top-left corner and a size (xmin, ymin, w, h)",
    "cxcywh": "a centre and a size (cx, cy, w, h)",
}


class _Reading(NamedTuple):
    meaning: str
    corners: Floats
    enough_boxes: int


def refuse_other_convention(
    corners: Floats,
    extent: Floats,
    convention: BoxConvention,
    where: str,
    next_column: Floats | None = None,
) -> None:
    """Stops if many boxes lie far outside their images, and another reading fits nearly all.

    `corners` (4, n) were read by `convention`. `extent` (2, n) is the size of each box's image, or
    NaN. `next_column` holds the number that follows each box, if the rows have one.
    """
    with np.errstate(all="ignore"):
        wh = corners[2:] - corners[:2]
        overhang = np.maximum(-corners[:2], corners[2:] - extent)
        far = (overhang > np.maximum(_FAR * wh, _NEAR * extent)) | (wh < 0)
        if not far.any():
            return
        known = np.isfinite(overhang).all(axis=0)
        n_far, n_known = np.count_nonzero(far.any(axis=0) & known), np.count_nonzero(known)
        if n_known < _MIN_BOXES or n_far < _MIN_SHARE * n_known:
            return
        fitting = [
            reading.meaning
            for reading in _other_readings(corners, convention, next_column)
            if n_far >= reading.enough_boxes
            and _n_misfits(reading.corners[:, known], extent[:, known]) <= _MISFITS_FORGIVEN * n_far
        ]
    if fitting:
        raise DatasetError(
            f"{where}: read as {_MEANING[convention]}, {n_far / n_known:.0%} of the boxes reach "
            f"far outside their image or have a negative size. They fit as {fitting[0]}. Convert "
            "the labels; or, if the boxes really reach that far, clip them to their images"
        )


def sample_of(start: int, stop: int) -> slice:
    """Enough of the rows from `start` to `stop` for `refuse_other_convention`."""
    return slice(start, stop, 1 + (stop - start) // _BOXES_SAMPLED)


def _other_readings(
    corners: Floats, convention: BoxConvention, next_column: Floats | None
) -> Iterator[_Reading]:
    """The likeliest first."""
    low, high = corners[:2], corners[2:]
    start = (low + high) / 2 if convention == "cxcywh" else low
    written = corners if convention == "xyxy" else np.vstack([start, high - low])
    if next_column is not None:
        shifted = np.vstack([written[1:], next_column])
        for other in dict.fromkeys(("xyxy", convention, *_MEANING)):
            meaning = f"a confidence or another number first, then {_MEANING[other]}"
            # Large boxes with a confidence after them may fit one column on by chance, and any
            # may as a corner and a size.
            is_likely = other != "xywh" and written[0].min() > next_column.min()
            enough = _ENOUGH_SHIFTED if is_likely else _MIN_BOXES
            yield _Reading(meaning, from_convention(shifted, other), enough)
    for other in (other for other in _MEANING if other != convention):
        enough = _ENOUGH_CORNERS if other == "xyxy" else _ENOUGH_MOVED
        yield _Reading(_MEANING[other], from_convention(written, other), enough)
    meaning = "boxes with y before x, or in images whose width and height are swapped"
    yield _Reading(meaning, corners[[1, 0, 3, 2]], _ENOUGH_MOVED)
    meaning = "corners in another order (xmin, xmax, ymin, ymax)"
    yield _Reading(meaning, written[[0, 2, 1, 3]], _ENOUGH_MOVED)


def _n_misfits(corners: Floats, extent: Floats) -> int:
    low, high, slack = corners[:2], corners[2:], _NEAR * extent
    fits = (low >= -slack) & (low < high) & (high <= extent + slack)
    return int(np.count_nonzero(~fits.all(axis=0)))


def correct_sizes(parts: Sequence[Rows], progress: Progress | None) -> list[Problem]:
    """Opens a few headers for each source, and all if one differs. Changes `parts` in place."""
    n_images = sum(len(rows.images) for rows in parts)
    n = max(n_images // (_IMAGES_PER_SAMPLE * len(parts)), _MIN_SAMPLED)
    n = _TINY_IMAGES if n_images <= _TINY_IMAGES else min(n, _TINY_IMAGES)
    samples = [sample for rows in parts for sample in _samples(rows, n)]
    differing = set()
    for (rows, i), tree, path in in_reading_order(samples):
        wh = images.file_wh(tree, path)
        if not isinstance(wh, str) and [*wh] != rows.images.wh[i].tolist():
            differing.add(rows)
    return [problem for rows in parts if rows in differing for problem in _correct(rows, progress)]


def _samples(rows: Rows, n: int) -> Iterator[tuple[tuple[Rows, int], Tree, str]]:
    """`n` images from all over one source, and the narrowest and widest: wrong sizes stand out."""
    images, stated = rows.images, np.flatnonzero(rows.images.has_size())
    if not len(stated):
        return
    widths = images.wh[stated, 0]
    spread = {k * (len(stated) - 1) // (n - 1) for k in range(n)}
    for i in stated[sorted({*spread, widths.argmin(), widths.argmax()})].tolist():
        source, name = images.sources[i], images.names[i]
        if path := source.find_image_quickly(images.files[i], name):
            folder = path.rpartition("/")[0]
            is_inside = folder.startswith(f"{source.root}/")
            if is_inside or not may_be_unrelated(source.folder, folder, name):
                yield (rows, i), source.tree, path


def _correct(rows: Rows, progress: Progress | None) -> list[Problem]:
    """A trainer loads the image, so the image's size is the one that counts."""
    images, is_stated = rows.images, rows.images.has_size()
    stated_wh, real = images.wh.copy(), images.only(is_stated)
    real.wh[:] = np.nan
    real.measure(np.ones(len(real), bool), None, progress)
    real_wh = stated_wh.copy()
    real_wh[is_stated] = real.wh
    differs = (np.abs(real_wh - stated_wh) > _SLACK_PX).any(axis=1)
    is_turned = (real_wh == stated_wh[:, ::-1]).all(axis=1)

    outcome = np.full(len(images), "the image's size is used", object)
    images.wh[differs] = real_wh[differs]
    turned, resized = (differs & ~images.in_fractions & group for group in (is_turned, ~is_turned))
    # The labelling tool ignored the EXIF orientation, and the boxes keep their shapes only so.
    if _n_outside(rows, turned, stated_wh) < _n_outside(rows, turned, real_wh):
        images.wh[turned] = stated_wh[turned]
        outcome[turned] = "the boxes fit only the stated size, which is used"
    if _were_drawn_at(stated_wh, real_wh, rows, resized):
        scale = np.where(resized[:, None], real_wh / stated_wh, 1.0)
        rows.corners = rows.corners * np.tile(scale[rows.image_index].T, (2, 1))
        outcome[resized] = "the boxes fit the stated size better, and were scaled to the image"
    message = "the labels state a size of {:g}x{:g}, but the image is {:g}x{:g}; {}"
    return [
        images.problem(i, "size_mismatch", message.format(*stated_wh[i], *real_wh[i], outcome[i]))
        for i in np.flatnonzero(differs).tolist()
    ]


def _were_drawn_at(stated_wh: Floats, real_wh: Floats, rows: Rows, which: Bools) -> bool:
    """Whether the images were resized after labelling, rather than the stated sizes being wrong.

    Boxes spread over the image that they were drawn on. So if they fit both sizes, that is the
    smaller one, unless they are so few that they may lie in that part by chance.
    """
    n_stated, n_real = (_n_outside(rows, which, wh) for wh in (stated_wh, real_wh))
    index = rows.image_index[which[rows.image_index]]
    chance = np.minimum(stated_wh[index] / real_wh[index], 1).prod()
    return n_stated < n_real or (n_stated == n_real and bool(chance < _MAX_CHANCE))


def _n_outside(rows: Rows, which: Bools, image_wh: Floats) -> int:
    """How many boxes of the images `which` cross the right or bottom edge."""
    outside = (rows.corners[2:] > image_wh[rows.image_index].T + _SLACK_PX).any(axis=0)
    return int(np.count_nonzero(outside & which[rows.image_index]))
