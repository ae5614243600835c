"""COCO JSON: `bbox` is the top-left corner and the size, in pixels, unless `bbox_mode` differs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import msgspec
import numpy as np

from anchorkit.datasets import parsing
from anchorkit.datasets.formats.json_files import Record, attributes_of, decode
from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing import flags, ids, numbers, quoted
from anchorkit.datasets.rows import Classes, LabelBatch, ParseProblem, Rows, tidy_name
from anchorkit.errors import DatasetError
from anchorkit.geometry.arrays import Floats, Ints

_BBOX_MODES = ("XYXY_ABS", "XYWH_ABS", "XYXY_REL", "XYWH_REL", "XYWHA_ABS")
"""Detectron2's `BoxMode`, in the order of its numbers."""
_BBOX_MODE_ALIASES = {
    alias: mode
    for i, mode in enumerate(_BBOX_MODES)
    for alias in (str(i), mode.removesuffix("_ABS"))
}


class _Image(Record):
    id: Any = None
    file_name: Any = None
    coco_url: Any = None
    width: Any = None
    height: Any = None


class _Box(Record, array_like=True):
    """Smaller than a list."""

    x: Any = None
    y: Any = None
    width: Any = None
    height: Any = None
    angle: Any = 0
    """Tools disagree on what a rotated box means, so only its polygon is used."""


class _Annotation(Record):
    id: Any = None
    image_id: Any = None
    category_id: Any = None
    bbox: _Box | str | float | None = None
    bbox_mode: Any = None
    iscrowd: Any = 0
    ignore: Any = 0
    attributes: Any = None
    segmentation: msgspec.Raw = msgspec.Raw(b"null")  # most of the file, and seldom needed


class _Category(Record):
    id: Any = None
    name: Any = None


class _Document(Record):
    images: list[_Image] | None = None
    annotations: list[_Annotation] | None = None
    categories: list[_Category] | None = None


_NO_BOX = _Box()
_DECODER: msgspec.json.Decoder[_Document | list[_Annotation]] = msgspec.json.Decoder(
    _Document | list[_Annotation]
)


def parse(batch: LabelBatch) -> Rows:
    entries, found, categories = _parts(batch.contents[0])
    names = [str(image.file_name or image.coco_url or image.id) for image in entries]
    wh = attributes_of(entries, "width", "height")
    image_ids = [image.id for image in entries]
    _refuse_shared_ids(image_ids, names)

    boxes = [a.bbox if type(a.bbox) is _Box and not a.bbox.angle else _NO_BOX for a in found]
    corners = parsing.from_corner_and_size(attributes_of(boxes, "x", "y", "width", "height"))
    image_index = _positions([a.image_id for a in found], image_ids)
    convention: parsing.BoxConvention | None = "xywh"
    if with_mode := [i for i, a in enumerate(found) if a.bbox_mode is not None]:
        modes = _modes([found[i].bbox_mode for i in with_mode])
        image_wh = np.hstack([wh, [[np.nan], [np.nan]]])[:, image_index[with_mode]]
        corners[:, with_mode] = _by_mode([found[i].bbox for i in with_mode], modes, image_wh)
        # A script may state one mode and write another.
        if not (modes == "XYWH_ABS").all():
            convention = "xyxy" if np.count_nonzero(modes == "XYXY_ABS") == len(found) else None
    for i in np.flatnonzero(np.isnan(corners[0])).tolist():
        if boxes[i] == _NO_BOX:
            corners[:, i] = _polygon_hull(found[i].segmentation)
    if found and isinstance(found[0].attributes, dict):
        corners = parsing.turned(corners, np.radians(_cvat_degrees(found)))
    own_ids = [a.id for a in found]
    if None in own_ids:
        own_ids = [f"#{i}" if own is None else own for i, own in enumerate(own_ids, 1)]
    place = np.fromiter(own_ids, object, len(found))
    classes = _classes([a.category_id for a in found], categories)
    rows = Rows(corners, classes, image_index, place, Images.of(names, wh.T), convention=convention)
    rows.images.ids[:] = np.fromiter(image_ids, object, len(image_ids))

    crowd = flags([a.iscrowd for a in found]) | flags([a.ignore for a in found])
    for i in np.flatnonzero((image_index < 0) & ~crowd).tolist():
        reason = f"its image_id, {quoted(found[i].image_id)}, is not among the images; dropped"
        rows.problems.append(ParseProblem("unknown_image", reason, place=place[i]))
    rows = rows.with_crowds(crowd, "Crowd and ignored regions", batch)
    return rows.only(rows.image_index >= 0)


def _parts(data: bytes) -> tuple[list[_Image], list[_Annotation], list[_Category]]:
    document = decode(data, _DECODER, "COCO")
    if isinstance(document, list):  # a detector's results
        document = _Document(annotations=document)
    entries, found = document.images, document.annotations or []
    if not any(a.bbox is not None or len(a.segmentation) > len(b"null") for a in found):
        found = []  # captions, for example
    if entries is None:
        if not found or found[0].image_id is None:
            raise DatasetError("not laid out as COCO: expected images and annotations with a bbox")
        entries = [_Image(key) for key in dict.fromkeys(ids([a.image_id for a in found]))]
    return entries, found, document.categories or []


def _modes(written: list[Any]) -> np.ndarray:
    """The name of each `bbox_mode`, from 0, "xyxy", "BoxMode.XYXY_ABS" and the like."""
    texts, index = np.unique(ids(written), return_inverse=True)
    names = []
    for text in texts.tolist():
        name = re.sub(r"^<?BOXMODE\.|: \d>$", "", text.upper())
        mode = _BBOX_MODE_ALIASES.get(name, name)
        if mode not in _BBOX_MODES:
            expected = f"0 to 4, or one of {', '.join(_BBOX_MODES)}"
            raise DatasetError(f"a bbox_mode is {quoted(text)}; expected {expected}")
        names.append(mode)
    return np.array(names)[index]


def _by_mode(bboxes: list[Any], modes: np.ndarray, image_wh: Floats) -> Floats:
    """The corners in pixels of boxes that have Detectron2's `bbox_mode`."""
    boxes = [box if type(box) is _Box else _NO_BOX for box in bboxes]
    values = attributes_of(boxes, "x", "y", "width", "height", "angle")
    corners = np.empty((4, len(boxes)))
    for mode in np.unique(modes).tolist():
        at = modes == mode
        box = values[:4, at] * (np.tile(image_wh[:, at], (2, 1)) if mode.endswith("REL") else 1)
        if mode == "XYWHA_ABS":
            corners[:, at] = parsing.turned(parsing.from_centres(box), np.radians(values[4, at]))
        else:
            corners[:, at] = box if mode.startswith("XYXY") else parsing.from_corner_and_size(box)
    return corners


def _cvat_degrees(found: list[_Annotation]) -> Floats:
    """CVAT saves a rotated box upright, with its angle among the attributes."""
    written = [a.attributes.get("rotation") if type(a.attributes) is dict else 0 for a in found]
    return np.nan_to_num(numbers([angle or 0 for angle in written]))


def _refuse_shared_ids(image_ids: list[Any], names: list[str]) -> None:
    """Files merged by hand have this problem, and nothing then says whose a box is."""
    if {*map(type, image_ids)} <= {int} and len({*image_ids}) == len(image_ids):
        return
    keys = ids(image_ids)
    name_of = dict(zip(keys, names, strict=True))
    for key, name in zip(keys, names, strict=True) if len(name_of) < len(keys) else ():
        if name_of[key] != name:
            both = f"{quoted(name)} and {quoted(name_of[key])}"
            raise DatasetError(f"the images {both} share the id {key}; give each its own")


def _positions(references: Sequence[Any], known: Sequence[Any]) -> Ints:
    """Where each of `references` stands in `known`, or -1."""
    if not {*map(type, references), *map(type, known)} <= {int}:
        references, known = ids(references), ids(known)
    position = dict(zip(known, range(len(known)), strict=True))
    return np.fromiter(map(position.get, references, repeat(-1)), np.intp, len(references))


def _classes(references: list[Any], categories: list[_Category]) -> Classes:
    """In the order of their ids, as trainers number them. An unlisted id is its own name."""
    if all(type(category.id) is int for category in categories):
        categories = sorted(categories, key=lambda category: category.id)
    known = [category.id for category in categories]
    names = [tidy_name(c.id if c.name is None else c.name) for c in categories]
    positions = _positions(references, known)
    if (positions < 0).any():
        unlisted = {*ids([references[i] for i in np.flatnonzero(positions < 0).tolist()])}
        names += sorted(unlisted, key=lambda key: (len(key), key))
        known += names[len(known) :]
        positions = _positions(references, known)
    return Classes(positions, names, {key: i for i, key in enumerate(ids(known))})


def _polygon_hull(segmentation: msgspec.Raw) -> Floats:
    try:
        parts = msgspec.json.decode(segmentation, type=list[list[float]])
    except (ValueError, RecursionError, msgspec.DecodeError):
        parts = []
    xy = numbers([value for part in parts if len(part) % 2 == 0 for value in part]).reshape(-1, 2)
    return parsing.from_points(xy.T, [len(xy)])[:, 0]
