"""LabelMe: one JSON file per image, of shapes whose points are in pixels."""

from __future__ import annotations

import base64
import io
from typing import Any

import msgspec
import numpy as np

from anchorkit.datasets.files.headers import header_wh
from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing import outlines
from anchorkit.datasets.parsing.json_files import Record, attributes_of, decode, labels, tuples
from anchorkit.datasets.parsing.numbers import flags, ids
from anchorkit.datasets.rows import (
    FOREIGN,
    UNREADABLE,
    Classes,
    LabelBatch,
    ParseProblem,
    Rows,
    owners,
)
from anchorkit.errors import DatasetError
from anchorkit.geometry.arrays import Bools

_WITHOUT_AREA = {"point", "points", "line", "linestrip"}


class _Shape(Record):
    label: Any = None
    points: Any = None
    shape_type: Any = None
    difficult: Any = False
    group_id: Any = None


class _File(Record, rename="camel"):
    shapes: list[_Shape] | None = None
    image_path: Any = ""
    image_width: Any = None
    image_height: Any = None
    image_data: msgspec.Raw = msgspec.Raw(b"null")


_DECODER = msgspec.json.Decoder(_File)


def parse(batch: LabelBatch) -> Rows:
    files, problems = [], []
    for i, content in enumerate(batch.contents):
        try:
            files.append(decode(content, _DECODER, "LabelMe"))
            if files[i].shapes is None:
                problems.append(ParseProblem(FOREIGN, 'it has no "shapes"', i))
        except DatasetError as error:
            files.append(_File())
            problems.append(ParseProblem(UNREADABLE, str(error), i))
    names = [str(file.image_path or stem) for file, stem in zip(files, batch.stems(), strict=True)]
    wh = attributes_of(files, "image_width", "image_height")
    images = Images.of(names, wh.T)
    for i in np.flatnonzero(~images.has_size()).tolist():
        images.wh[i] = _embedded_wh(files[i].image_data)

    shapes = [shape for file in files for shape in file.shapes or ()]
    runs = [shape.points if isinstance(shape.points, list) else [] for shape in shapes]
    kinds = labels([shape.shape_type for shape in shapes])
    # A rectangle may be dragged from any corner, so it too is the hull of its points.
    corners = outlines.from_points(tuples([p for run in runs for p in run], 2), [*map(len, runs)])
    for i in (i for i, kind in enumerate(kinds) if kind == "circle" and len(runs[i]) == 2):
        centre, on_rim = tuples(runs[i], 2).T
        with np.errstate(all="ignore"):
            radius = np.hypot(*(on_rim - centre))
            corners[:, i] = [*(centre - radius), *(centre + radius)]

    classes = Classes.named(labels([shape.label for shape in shapes]))
    image_index, place = owners([len(file.shapes or ()) for file in files])
    difficult = flags([shape.difficult for shape in shapes])
    rows = Rows(corners, classes, image_index, place, images, difficult, problems)
    without_area = np.array([kind in _WITHOUT_AREA for kind in kinds], bool)
    if grouped := [i for i, shape in enumerate(shapes) if shape.group_id is not None]:
        whole = _merge_groups(rows, {i: shapes[i].group_id for i in grouped if not without_area[i]})
        rows, without_area = rows.only(whole), without_area[whole]
    rows = rows.without(without_area, "Points and lines")
    return rows.with_crowd_class("__ignore__", "Shapes labelled __ignore__", batch)


def _merge_groups(rows: Rows, group_of: dict[int, object]) -> Bools:
    """Grows the first shape of each object over its other parts, and returns the rows to keep.

    As in LabelMe's own converters, an object is one label and one `group_id` in one image.
    """
    keep, corners = np.ones(len(rows), bool), rows.corners
    first_of: dict[tuple[int, int, str], int] = {}
    for i, group in zip(group_of, ids([*group_of.values()]), strict=True):
        if group and np.isfinite(corners[:, i]).all():
            first = first_of.setdefault((rows.image_index[i], rows.classes.ids[i], group), i)
            corners[:2, first] = np.minimum(corners[:2, first], corners[:2, i])
            corners[2:, first] = np.maximum(corners[2:, first], corners[2:, i])
            keep[i] = first == i
    return keep


def _embedded_wh(image_data: msgspec.Raw) -> tuple[float, float]:
    """Older releases of LabelMe saved the image, but not its size."""
    try:
        return header_wh(io.BytesIO(base64.b64decode(msgspec.json.decode(image_data, type=str))))
    except (ValueError, msgspec.DecodeError, DatasetError):
        return np.nan, np.nan
