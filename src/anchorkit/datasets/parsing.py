"""What all formats are made of: text, numbers and outlines, as people and programs write them.

An outline becomes (4, n) corners: xmin, ymin, xmax, ymax. NaN and overflow pass through without a
warning, for the cleaning step to report.
"""

from __future__ import annotations

import io
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import repeat
from typing import IO, Any, Literal, TypeAlias

import numpy as np

from anchorkit.errors import DatasetError
from anchorkit.files import encoding_of
from anchorkit.geometry.arrays import Bools, Floats, Ints

BoxConvention: TypeAlias = Literal["xyxy", "xywh", "cxcywh"]

_BLOCK_BYTES = 2**18
_BLOCKS_SAMPLED = 32

_GROUPED = r"-?[1-9]\d{0,2}(?:([,. \u00a0\u202f'])\d{3})(?:\1\d{3})*(?!\1)(?:[.,]\d+)?"
_TRUE = {"1", "1.0", "true", "yes"}


def utf8(data: bytes) -> bytes:
    """Text in any encoding as UTF-8, without a byte-order mark."""
    if _is_ascii(data):
        return data
    return data.decode(_encoding(data), "replace").encode("utf-8", "replace")


def text_stream(file: IO[bytes]) -> IO[str]:
    """The same for a file too long to hold in memory. Every line end becomes a line feed."""
    sample: list[bytes] = []
    while len(sample) < _BLOCKS_SAMPLED and (block := file.read(_BLOCK_BYTES)):
        if not _is_ascii(block):
            sample.append(block + file.readline(_BLOCK_BYTES))
    file.seek(0)
    return io.TextIOWrapper(file, _encoding(b"".join(sample)) if sample else "utf-8", "replace")


def _is_ascii(data: bytes) -> bool:
    """ASCII is UTF-8 already, and most datasets then never pay for importing the detector."""
    return data.isascii() and b"\0" not in data


def _encoding(data: bytes) -> str:
    encoding = encoding_of(data)
    if encoding is None:
        raise DatasetError("it is not text")
    return encoding


def lines(data: bytes) -> list[str]:
    """Stripped lines, whichever system's line ends they had. Blank ones stay, for counting."""
    return [line.decode().strip() for line in utf8(data).splitlines()]


def quoted(text: object) -> str:
    """A user's text for a message: short, and with control characters escaped."""
    shown = repr(text)
    return shown if len(shown) <= 60 else f"{shown[:56]}...{shown[-1]}"


def check_entities(xml: bytes) -> None:
    """No labelling tool declares any."""
    if b"<!ENTITY" in xml.replace(b"\0", b""):  # in UTF-16 too
        raise DatasetError("it declares XML entities, which are refused: they can expand endlessly")


def numbers(values: Sequence[Any]) -> Floats:
    """One float for each text or number; NaN for what is neither."""
    # Each reading is slower than the one before, and understands more.
    for texts in (values, map(str.replace, values, repeat(","), repeat("."))):
        with suppress(TypeError, ValueError, OverflowError):
            return np.fromiter(map(float, texts), np.float64, len(values))
    return np.fromiter(map(number, values), np.float64, len(values))


def columns(*values: Sequence[Any]) -> Floats:
    """(len(values), n) floats."""
    return np.array([numbers(column) for column in values])


def number(value: Any) -> float:
    """A lone comma is a decimal mark. Marks between thousands are understood if unambiguous."""
    if isinstance(value, str) and ("," in value or not value.isascii() or " " in value):
        value = value.strip().replace("\u2212", "-")
        if not value.replace(",", "", 1).lstrip("-").isdigit():
            grouped = re.fullmatch(_GROUPED, value)
            value = value.replace(grouped[1], "") if grouped else value
        value = value.replace(",", ".")
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def flags(values: Sequence[Any]) -> Bools:
    """True for 1, "1", "true" and the like; False for anything else, or nothing."""
    try:
        truth = {value: str(value).strip().lower() in _TRUE for value in set(values)}
    except TypeError:  # a JSON list or object, where a flag belongs
        return flags([str(value) for value in values])
    if not any(truth.values()):
        return np.zeros(len(values), bool)
    return np.fromiter(map(truth.__getitem__, values), bool, len(values))


def ids(values: Iterable[Any]) -> list[str]:
    """Identifiers as text, so that 7, 7.0 and "7" are the same."""
    return [str(int(v)) if type(v) is float and v.is_integer() else str(v) for v in values]


def from_corner_and_size(xywh: Floats) -> Floats:
    with np.errstate(all="ignore"):
        return np.concatenate([xywh[:2], xywh[:2] + xywh[2:]])


def from_centres(cxcywh: Floats) -> Floats:
    with np.errstate(all="ignore"):
        half = cxcywh[2:] / 2
        return np.concatenate([cxcywh[:2] - half, cxcywh[:2] + half])


def from_convention(values: Floats, convention: BoxConvention) -> Floats:
    if convention == "xywh":
        return from_corner_and_size(values)
    return from_centres(values) if convention == "cxcywh" else values


def from_points(xy: Floats, counts: Sequence[int] | Ints) -> Floats:
    """The hull of each run of `counts` points in the (2, total) `xy`; NaN for an empty run."""
    sizes = np.asarray(counts, np.intp)
    corners = np.full((4, len(sizes)), np.nan)
    filled = sizes > 0
    starts = (np.cumsum(sizes) - sizes)[filled]
    with np.errstate(all="ignore"):
        corners[:2, filled] = np.minimum.reduceat(xy, starts, axis=1)
        corners[2:, filled] = np.maximum.reduceat(xy, starts, axis=1)
    return corners


def turned(corners: Floats, radians: Floats, *, ellipse: bool = False) -> Floats:
    """The hull of each rectangle, or of the ellipse inside it, turned about its centre."""
    if not radians.any():
        return corners
    with np.errstate(all="ignore"):
        centre, (w, h) = (corners[:2] + corners[2:]) / 2, np.abs(corners[2:] - corners[:2])
        cos, sin = np.abs(np.cos(radians)), np.abs(np.sin(radians))
        combine = np.hypot if ellipse else np.add
        hull_wh = [combine(w * cos, h * sin), combine(w * sin, h * cos)]
    return np.where(radians == 0, corners, from_centres(np.vstack([centre, *hull_wh])))


def from_ellipses(centres_and_radii: Floats, radians: Floats) -> Floats:
    with np.errstate(all="ignore"):
        cxcywh = centres_and_radii * [[1], [1], [2], [2]]
    return turned(from_centres(cxcywh), radians, ellipse=True)


def by_kind(
    shapes: Sequence[Any], kinds: Sequence[str], hulls: Mapping[str, Callable[[list[Any]], Floats]]
) -> Floats:
    """The hull of each shape, by the function for its kind; NaN for a kind that has none."""
    corners, kind_of = np.full((4, len(shapes)), np.nan), np.array(kinds, object)
    for kind in hulls.keys() & kinds:
        at = np.flatnonzero(kind_of == kind)
        corners[:, at] = hulls[kind]([shapes[i] for i in at.tolist()])
    return corners
