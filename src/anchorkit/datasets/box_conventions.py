"""Notices when the four numbers of the boxes mean something other than their format says."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from anchorkit.datasets.parsing.outlines import BoxConvention, from_convention
from anchorkit.errors import DatasetError
from anchorkit.geometry.arrays import Floats

_MEANING: dict[BoxConvention, str] = {
    "xyxy": "two corners (xmin, ymin, xmax, ymax)",
    "xywh": "the top-left corner and a size (xmin, ymin, w, h)",
    "cxcywh": "a centre and a size (cx, cy, w, h)",
}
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
