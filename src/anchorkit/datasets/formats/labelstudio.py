"""Label Studio JSON and JSON-MIN: a list of tasks, with regions in percent of the image."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import msgspec
import numpy as np

from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing import outlines
from anchorkit.datasets.parsing.json_files import decode, tuples
from anchorkit.datasets.parsing.numbers import columns, number
from anchorkit.datasets.rows import Classes, LabelBatch, Rows, not_boxes
from anchorkit.geometry.arrays import Floats

_Object = dict[str, Any]
_DECODER: msgspec.json.Decoder[list[_Object] | _Object] = msgspec.json.Decoder(
    list[_Object] | _Object
)
_SIZE = ("original_width", "original_height")


def parse(batch: LabelBatch) -> Rows:
    document = decode(batch.contents[0], _DECODER, "Label Studio")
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
    corners = _hulls(regions, images.wh[image_index].T) / 100
    classes = Classes.named([*map(_label, regions)])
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


def _label(region: _Object) -> str:
    for key in ("rectanglelabels", "polygonlabels", "ellipselabels", "labels"):
        if isinstance(names := region.get(key), list) and names:
            return str(names[0])
    return ""


def _hulls(regions: list[_Object], image_wh: Floats) -> Floats:
    """In percent. A rectangle turns about its first corner, an ellipse about its centre."""
    keys = ("x", "y", "width", "height", "radiusX", "radiusY")
    xy, wh, radii = columns(*([r.get(key, np.nan) for r in regions] for key in keys)).reshape(
        3, 2, -1
    )
    radians = np.radians([number(region.get("rotation") or 0) for region in regions])
    is_ellipse = np.array(["radiusX" in region for region in regions], bool)
    with np.errstate(all="ignore"):
        ellipses = outlines.from_centres(np.vstack([xy, 2 * radii]))
        corners = np.where(is_ellipse, ellipses, outlines.from_corner_and_size(np.vstack([xy, wh])))
        if radians.any():  # a turn keeps its shape only in pixels
            scale, cos, sin = np.tile(image_wh, (2, 1)), np.cos(radians), np.sin(radians)
            x, y = wh * image_wh / 2
            shift = np.tile([x * cos - y * sin - x, x * sin + y * cos - y], (2, 1))
            rectangles = outlines.turned(corners * scale + shift, radians)
            ellipses = outlines.turned(corners * scale, radians, ellipse=True)
            corners = np.where(
                radians == 0, corners, np.where(is_ellipse, ellipses, rectangles) / scale
            )
    polygons = [i for i, region in enumerate(regions) if isinstance(region.get("points"), list)]
    runs = [regions[i]["points"] for i in polygons]
    xy = tuples([point for run in runs for point in run], 2)
    corners[:, polygons] = outlines.from_points(xy, [*map(len, runs)])
    return corners
