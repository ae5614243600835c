"""The ways formats describe a region, each as (4, n) corners: xmin, ymin, xmax, ymax.

NaN and overflow pass through without a warning, for the cleaning step to report.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from anchorkit.geometry.arrays import Floats, Ints

BoxConvention: TypeAlias = Literal["xyxy", "xywh", "cxcywh"]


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
