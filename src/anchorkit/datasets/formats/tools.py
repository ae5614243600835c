"""The JSON that labelling tools export: LabelMe, Label Studio, VIA and Create ML."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import msgspec
import numpy as np

from anchorkit.datasets import parsing
from anchorkit.datasets.formats.json_files import Record, attributes_of, decode, labels, tuples
from anchorkit.datasets.images import Images, header_wh
from anchorkit.datasets.parsing import columns, flags, ids, number
from anchorkit.datasets.rows import (
    FOREIGN,
    UNREADABLE,
    Classes,
    LabelBatch,
    ParseProblem,
    Rows,
    not_boxes,
    owners,
)
from anchorkit.errors import DatasetError
from anchorkit.geometry.arrays import Bools, Floats

_WITHOUT_AREA = {"point", "points", "line", "linestrip"}

_SIZE = ("original_width", "original_height")
_CLASS_KEYS = ("class", "label", "category", "name", "type", "object")


class _LabelMeShape(Record):
    label: Any = None
    points: Any = None
    shape_type: Any = None
    difficult: Any = False
    group_id: Any = None


class _LabelMeFile(Record, rename="camel"):
    shapes: list[_LabelMeShape] | None = None
    image_path: Any = ""
    image_width: Any = None
    image_height: Any = None
    image_data: msgspec.Raw = msgspec.Raw(b"null")


_LABELME = msgspec.json.Decoder(_LabelMeFile)


def parse_labelme(batch: LabelBatch) -> Rows:
    """LabelMe: one JSON file per image, of shapes whose points are in pixels."""
    files, problems = [], []
    for i, content in enumerate(batch.contents):
        try:
            files.append(decode(content, _LABELME, "LabelMe"))
            if files[i].shapes is None:
                problems.append(ParseProblem(FOREIGN, 'it has no "shapes"', i))
        except DatasetError as error:
            files.append(_LabelMeFile())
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
    corners = parsing.from_points(tuples([p for run in runs for p in run], 2), [*map(len, runs)])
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


_Object = dict[str, Any]
_LABELSTUDIO: msgspec.json.Decoder[list[_Object] | _Object] = msgspec.json.Decoder(
    list[_Object] | _Object
)


def parse_labelstudio(batch: LabelBatch) -> Rows:
    """Label Studio JSON and JSON-MIN: a list of tasks, with regions in percent of the image."""
    document = decode(batch.contents[0], _LABELSTUDIO, "Label Studio")
    tasks = document if isinstance(document, list) else [document]
    index_of: dict[str, int] = {}
    regions, image_of_task, counts, notes = [], [], [], set()
    for position, task in enumerate(tasks, 1):
        name = _image_name(task) or f"task {position}"
        versions = [version for version in _versions(task) if version]
        marks = [mark for version in versions for mark in version]
        with_area = [m for m in marks if "height" in m or "radiusX" in m or "points" in m]
        if len(versions) > 1:
            notes.add("Some tasks were labelled more than once; the boxes of every version count.")
        if sum("x" in mark or "rle" in mark or "points" in mark for mark in marks) > len(with_area):
            notes.add(not_boxes("Keypoints and brush strokes"))
        regions += with_area
        image_of_task.append(index_of.setdefault(name, len(index_of)))
        counts.append(len(with_area))

    image_index = np.repeat(np.array(image_of_task, np.intp), counts)
    task_ids = np.fromiter((task.get("id", i) for i, task in enumerate(tasks, 1)), object)
    sizes = columns(*([region.get(key) for region in regions] for key in _SIZE))
    image_wh, known = np.full((len(index_of), 2), np.nan), (sizes > 0).all(axis=0)
    image_wh[image_index[known]] = sizes.T[known]
    images = Images.of([*index_of], image_wh, in_fractions=True)
    corners = _studio_hulls(regions, images.wh[image_index].T) / 100
    classes = Classes.named([*map(_studio_class, regions)])
    return Rows(corners, classes, image_index, task_ids.repeat(counts), images, notes=sorted(notes))


def _image_name(task: _Object) -> str | None:
    data = task["data"] if isinstance(task.get("data"), dict) else task
    keys = ("image", "img", "image_url", "url", "ocr", *(data if data is not task else ()))
    name = next((data[key] for key in keys if isinstance(data.get(key), str)), None)
    return name and unquote(name.rpartition("?d=")[2].partition("?")[0])


def _versions(task: _Object) -> Iterator[list[_Object]]:
    """The regions of each finished annotation. Drafts and predictions are not labels."""
    if not {"annotations", "completions", "result", "data"} & task.keys():  # JSON-MIN
        yield [r for value in task.values() for r in _objects(value) if _SIZE[0] in r]
    for annotation in _objects(task.get("annotations") or task.get("completions") or [task]):
        if annotation.get("was_cancelled") or annotation.get("skipped"):
            continue
        # A region's outline, its labels and its text may be separate results with one id.
        merged: dict[tuple[str, float], _Object] = {}
        for i, result in enumerate(_objects(annotation.get("result"))):
            if isinstance(value := result.get("value"), dict):
                key = (repr(result.get("id", i)), number(value.get("x") or 0))
                merged[key] = merged.get(key, result) | value
        yield [*merged.values()]


def _objects(values: object) -> list[_Object]:
    return [v for v in values if isinstance(v, dict)] if isinstance(values, list) else []


def _studio_class(region: _Object) -> str:
    for key in ("rectanglelabels", "polygonlabels", "ellipselabels", "labels"):
        if isinstance(names := region.get(key), list) and names:
            return str(names[0])
    return ""


def _studio_hulls(regions: list[_Object], image_wh: Floats) -> Floats:
    """In percent. A rectangle turns about its first corner, an ellipse about its centre."""
    keys = ("x", "y", "width", "height", "radiusX", "radiusY")
    xy, wh, radii = columns(*([r.get(key, np.nan) for r in regions] for key in keys)).reshape(
        3, 2, -1
    )
    radians = np.radians([number(region.get("rotation") or 0) for region in regions])
    is_ellipse = np.array(["radiusX" in region for region in regions], bool)
    with np.errstate(all="ignore"):
        ellipses = parsing.from_centres(np.vstack([xy, 2 * radii]))
        corners = np.where(is_ellipse, ellipses, parsing.from_corner_and_size(np.vstack([xy, wh])))
        if radians.any():  # a turn keeps its shape only in pixels
            scale, cos, sin = np.tile(image_wh, (2, 1)), np.cos(radians), np.sin(radians)
            x, y = wh * image_wh / 2
            shift = np.tile([x * cos - y * sin - x, x * sin + y * cos - y], (2, 1))
            rectangles = parsing.turned(corners * scale + shift, radians)
            ellipses = parsing.turned(corners * scale, radians, ellipse=True)
            corners = np.where(
                radians == 0, corners, np.where(is_ellipse, ellipses, rectangles) / scale
            )
    polygons = [i for i, region in enumerate(regions) if isinstance(region.get("points"), list)]
    runs = [regions[i]["points"] for i in polygons]
    xy = tuples([point for run in runs for point in run], 2)
    corners[:, polygons] = parsing.from_points(xy, [*map(len, runs)])
    return corners


class _ViaShape(Record):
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


class _ViaRegion(Record):
    shape_attributes: _ViaShape | None = None
    region_attributes: msgspec.Raw = msgspec.Raw(b"{}")  # few differ, so each is decoded once


class _ViaFile(Record):
    filename: Any
    regions: list[_ViaRegion] | dict[str, _ViaRegion] | None = None


class _ViaProject(Record):
    files: dict[str, _ViaFile] = msgspec.field(name="_via_img_metadata")


_VIA_EXPORT = msgspec.json.Decoder(dict[str, _ViaFile] | list[_ViaFile])
_VIA_PROJECT = msgspec.json.Decoder(_ViaProject)
_ANYTHING: msgspec.json.Decoder[Any] = msgspec.json.Decoder()


def parse_via(batch: LabelBatch) -> Rows:
    """VGG Image Annotator 1 and 2: an export or a project in JSON, with regions in pixels."""
    data = batch.contents[0]
    if b"_via_img_metadata" in data.replace(b"\0", b""):  # in UTF-16 too
        files = _values(decode(data, _VIA_PROJECT, "a VIA 2 project").files)
    else:
        files = _values(decode(data, _VIA_EXPORT, "VIA 1 or 2"))
    groups = [_values(file.regions or []) for file in files]
    regions = [region for group in groups for region in group]
    shapes = [region.shape_attributes or _ViaShape() for region in regions]
    kinds = labels([shape.name for shape in shapes])
    corners = parsing.by_kind(shapes, kinds, _VIA_HULLS)
    without_area = np.array([kind in ("point", "polyline") for kind in kinds], bool)
    attributes = [bytes(region.region_attributes) for region in regions]
    label_of = {text: _via_class(decode(text, _ANYTHING, "VIA")) for text in {*attributes}}
    classes = Classes.named([label_of[text] for text in attributes])
    images = Images.of([str(file.filename) for file in files])
    rows = Rows(corners, classes, *owners([*map(len, groups)]), images)
    return rows.without(without_area, "Points and lines")


def _values(items: list[Any] | dict[str, Any]) -> list[Any]:
    return [*items.values()] if isinstance(items, dict) else items


def _rects(shapes: list[_ViaShape]) -> Floats:
    return parsing.from_corner_and_size(attributes_of(shapes, "x", "y", "width", "height"))


def _circles(shapes: list[_ViaShape]) -> Floats:
    return parsing.from_ellipses(attributes_of(shapes, "cx", "cy", "r", "r"), np.zeros(1))


def _ellipses(shapes: list[_ViaShape]) -> Floats:
    values = attributes_of(shapes, "cx", "cy", "rx", "ry", "theta")
    return parsing.from_ellipses(values[:4], values[4])


def _polygons(shapes: list[_ViaShape]) -> Floats:
    pairs = [(shape.all_points_x, shape.all_points_y) for shape in shapes]
    runs = [
        (xs, ys)
        if isinstance(xs, list) and isinstance(ys, list) and len(xs) == len(ys)
        else ([], [])
        for xs, ys in pairs
    ]
    xy = columns([x for xs, _ in runs for x in xs], [y for _, ys in runs for y in ys])
    return parsing.from_points(xy, [len(xs) for xs, _ in runs])


_VIA_HULLS = {"rect": _rects, "circle": _circles, "ellipse": _ellipses, "polygon": _polygons}


def _via_class(attributes: object) -> str:
    """VIA has no field for the class: the user names an attribute. A checkbox holds its options."""
    if not isinstance(attributes, dict) or not attributes:
        return ""
    by_key = {key.lower(): value for key, value in attributes.items()}
    value = next((by_key[key] for key in _CLASS_KEYS if key in by_key), by_key[min(by_key)])
    if isinstance(value, dict):
        return next((option for option, ticked in sorted(value.items()) if ticked), "")
    return str(value)


class _CreateMlBox(Record):
    x: Any = None
    y: Any = None
    width: Any = None
    height: Any = None


class _CreateMlAnnotation(Record):
    label: Any = None
    coordinates: _CreateMlBox | None = None


class _CreateMlImage(Record):
    # Apple's own tools and examples spell these keys in more than one way.
    image: Any = None
    imagefilename: Any = None
    imageURL: Any = None
    annotations: list[_CreateMlAnnotation] | None = None
    annotation: list[_CreateMlAnnotation] | None = None


_CREATEML = msgspec.json.Decoder(list[_CreateMlImage])


def parse_createml(batch: LabelBatch) -> Rows:
    """Create ML JSON: a list of images, each box given by its centre and size in pixels."""
    entries = decode(batch.contents[0], _CREATEML, "Create ML")
    groups = [image.annotations or image.annotation or [] for image in entries]
    found = [annotation for group in groups for annotation in group]
    boxes = [annotation.coordinates or _CreateMlBox() for annotation in found]
    cxcywh = attributes_of(boxes, "x", "y", "width", "height")
    images = Images.of([str(i.image or i.imagefilename or i.imageURL) for i in entries])
    classes = Classes.named(labels([annotation.label for annotation in found]))
    corners, counts = parsing.from_centres(cxcywh), [*map(len, groups)]
    return Rows(corners, classes, *owners(counts), images, convention="cxcywh")
