"""VGG Image Annotator 1 and 2: an export or a project in JSON, with regions in pixels."""

from __future__ import annotations

from typing import Any

import msgspec
import numpy as np

from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing import outlines
from anchorkit.datasets.parsing.json_files import Record, attributes_of, decode, labels
from anchorkit.datasets.parsing.numbers import columns
from anchorkit.datasets.rows import Classes, LabelBatch, Rows, owners
from anchorkit.geometry.arrays import Floats

_CLASS_KEYS = ("class", "label", "category", "name", "type", "object")


class _Shape(Record):
    name: Any = None
    x: Any = None
    y: Any = None
    width: Any = None
    height: Any = None
    cx: Any = None
    cy: Any = None
    r: Any = None
    rx: Any = None
    ry: Any = None
    theta: Any = 0
    all_points_x: Any = None
    all_points_y: Any = None


class _Region(Record):
    shape_attributes: _Shape | None = None
    region_attributes: msgspec.Raw = msgspec.Raw(b"{}")  # few differ, so each is decoded once


class _File(Record):
    filename: Any
    regions: list[_Region] | dict[str, _Region] | None = None


class _Project(Record):
    files: dict[str, _File] = msgspec.field(name="_via_img_metadata")


_EXPORT = msgspec.json.Decoder(dict[str, _File] | list[_File])
_PROJECT = msgspec.json.Decoder(_Project)
_ANYTHING: msgspec.json.Decoder[Any] = msgspec.json.Decoder()


def parse(batch: LabelBatch) -> Rows:
    data = batch.contents[0]
    if b"_via_img_metadata" in data.replace(b"\0", b""):  # in UTF-16 too
        files = _values(decode(data, _PROJECT, "a VIA 2 project").files)
    else:
        files = _values(decode(data, _EXPORT, "VIA 1 or 2"))
    groups = [_values(file.regions or []) for file in files]
    regions = [region for group in groups for region in group]
    shapes = [region.shape_attributes or _Shape() for region in regions]
    kinds = labels([shape.name for shape in shapes])
    corners = outlines.by_kind(shapes, kinds, _HULLS)
    without_area = np.array([kind in ("point", "polyline") for kind in kinds], bool)
    attributes = [bytes(region.region_attributes) for region in regions]
    label_of = {text: _label(decode(text, _ANYTHING, "VIA")) for text in {*attributes}}
    classes = Classes.named([label_of[text] for text in attributes])
    images = Images.of([str(file.filename) for file in files])
    rows = Rows(corners, classes, *owners([*map(len, groups)]), images)
    return rows.without(without_area, "Points and lines")


def _values(items: list[Any] | dict[str, Any]) -> list[Any]:
    return [*items.values()] if isinstance(items, dict) else items


def _rects(shapes: list[_Shape]) -> Floats:
    return outlines.from_corner_and_size(attributes_of(shapes, "x", "y", "width", "height"))


def _circles(shapes: list[_Shape]) -> Floats:
    return outlines.from_ellipses(attributes_of(shapes, "cx", "cy", "r", "r"), np.zeros(1))


def _ellipses(shapes: list[_Shape]) -> Floats:
    values = attributes_of(shapes, "cx", "cy", "rx", "ry", "theta")
    return outlines.from_ellipses(values[:4], values[4])


def _polygons(shapes: list[_Shape]) -> Floats:
    pairs = [(shape.all_points_x, shape.all_points_y) for shape in shapes]
    runs = [
        (xs, ys)
        if isinstance(xs, list) and isinstance(ys, list) and len(xs) == len(ys)
        else ([], [])
        for xs, ys in pairs
    ]
    xy = columns([x for xs, _ in runs for x in xs], [y for _, ys in runs for y in ys])
    return outlines.from_points(xy, [len(xs) for xs, _ in runs])


_HULLS = {"rect": _rects, "circle": _circles, "ellipse": _ellipses, "polygon": _polygons}


def _label(attributes: object) -> str:
    """VIA has no field for the class: the user names an attribute. A checkbox holds its options."""
    if not isinstance(attributes, dict) or not attributes:
        return ""
    by_key = {key.lower(): value for key, value in attributes.items()}
    value = next((by_key[key] for key in _CLASS_KEYS if key in by_key), by_key[min(by_key)])
    if isinstance(value, dict):
        return next((option for option, ticked in sorted(value.items()) if ticked), "")
    return str(value)
