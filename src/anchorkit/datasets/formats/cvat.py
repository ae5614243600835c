"""CVAT XML, for images or for video, in pixels. Each frame of a video is an image."""

from __future__ import annotations

from xml.etree.ElementTree import Element, ParseError, XMLParser, fromstring

import numpy as np

from anchorkit.datasets import parsing
from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing import check_entities, flags, number, numbers, utf8
from anchorkit.datasets.rows import Classes, LabelBatch, Rows, not_boxes, owners
from anchorkit.errors import DatasetError
from anchorkit.geometry.arrays import Floats, Ints

_MOST_EMPTY_FRAMES = 1_000_000


def parse(batch: LabelBatch) -> Rows:
    root = _root(batch.contents[0])
    tracks, entries = root.findall("track"), root.findall("image")
    shapes = [shape for group in tracks or entries for shape in group[:]]
    group_index, place = owners([*map(len, tracks or entries)])
    if tracks:
        track_of = [tracks[i] for i in group_index.tolist()]
        images, image_index = _frames(root, track_of, shapes)
        labels = [track.get("label", "") for track in track_of]
    else:
        names = [entry.get("name", "") for entry in entries]
        images = Images.of(names, _values(entries, "width", "height").T)
        images.splits[:] = [entry.get("subset") for entry in entries]
        images.splits[images.splits == "default"] = None
        image_index, labels = group_index, [shape.attrib.get("label", "") for shape in shapes]

    kinds = [shape.tag for shape in shapes]
    corners = parsing.by_kind(shapes, kinds, _HULLS)
    is_box = np.fromiter(map(_HULLS.__contains__, kinds), bool, len(kinds))
    if tracks:  # `outside` marks where a track ends
        is_box &= ~flags([shape.get("outside") for shape in shapes])
    declared = [name.text or "" for name in root.iterfind("meta/*/labels/label/name")]
    rows = Rows(corners, Classes.named(labels, declared), image_index, place, images)
    if {*kinds} & {"polyline", "points", "cuboid", "skeleton"}:
        rows.notes.append(not_boxes("Points, lines, cuboids and skeletons"))
    return rows.only(is_box)


def _root(data: bytes) -> Element:
    """By ElementTree, which takes a third of lxml's time where the values are attributes."""
    text = utf8(data).lstrip()
    check_entities(text)
    try:
        root = fromstring(text, XMLParser(encoding="utf-8"))
    except ParseError as error:
        raise DatasetError(f"not valid XML, or cut short: {error}") from None
    if root.tag != "annotations":
        raise DatasetError(
            f"expected <annotation> (VOC) or <annotations> (CVAT), found <{root.tag}>"
        )
    return root


def _values(elements: list[Element], *names: str) -> Floats:
    # A dict answers in half the time that an element takes.
    attributes = [element.attrib for element in elements]
    return np.array([numbers([each.get(name) for each in attributes]) for name in names])


def _radians(shapes: list[Element]) -> Floats:
    return np.radians(numbers([shape.attrib.get("rotation") or 0.0 for shape in shapes]))


def _boxes(shapes: list[Element]) -> Floats:
    return parsing.turned(_values(shapes, "xtl", "ytl", "xbr", "ybr"), _radians(shapes))


def _polygons(shapes: list[Element]) -> Floats:
    runs = [shape.get("points", "").strip("; ").replace(";", ",").split(",") for shape in shapes]
    runs = [run if len(run) % 2 == 0 else [] for run in runs]
    xy = numbers([value for run in runs for value in run]).reshape(-1, 2).T
    return parsing.from_points(xy, [len(run) // 2 for run in runs])


def _ellipses(shapes: list[Element]) -> Floats:
    return parsing.from_ellipses(_values(shapes, "cx", "cy", "rx", "ry"), _radians(shapes))


def _masks(shapes: list[Element]) -> Floats:
    return parsing.from_corner_and_size(_values(shapes, "left", "top", "width", "height"))


_HULLS = {"box": _boxes, "polygon": _polygons, "ellipse": _ellipses, "mask": _masks}


def _frames(root: Element, tracks: list[Element], shapes: list[Element]) -> tuple[Images, Ints]:
    """Every frame as an image, and the image of each shape. A project has a video for each task."""
    tasks = [track.get("task_id", "") for track in tracks]
    frames = np.nan_to_num(_values(shapes, "frame")[0], posinf=0, neginf=0)
    wanted = [*zip(tasks, frames.tolist(), strict=True)]
    keys = {*wanted} if any(tasks) else {*wanted, *(("", frame) for frame in _all_frames(root))}
    size_of = {
        owner.findtext("id", ""): [
            owner.findtext(f"original_size/{s}") for s in ("width", "height")
        ]
        for owner in root.iterfind("meta//original_size/..")
    }
    only_size = next(iter(size_of.values())) if len(size_of) == 1 else [None, None]
    index_of = {key: i for i, key in enumerate(sorted(keys))}
    names = [f"{task}{'/' * bool(task)}frame_{frame:06.0f}" for task, frame in index_of]
    wh = numbers([side for task, _ in index_of for side in size_of.get(task, only_size)])
    return Images.of(names, wh.reshape(-1, 2)), np.array([index_of[key] for key in wanted], np.intp)


def _all_frames(root: Element) -> list[float]:
    """None where frames were skipped on import: those without shapes then cannot be numbered."""
    first, last, count = (
        number(root.findtext(f"meta/*/{tag}")) for tag in ("start_frame", "stop_frame", "size")
    )
    if 0 < count <= _MOST_EMPTY_FRAMES and (last - first + 1 == count or np.isnan(first)):
        return (np.nan_to_num(first) + np.arange(count)).tolist()
    return []
