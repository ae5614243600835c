"""What YOLOv5's and YOLOv7's own loaders do with YOLO label files that we can read."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing import utf8
from anchorkit.datasets.trees import in_reading_order, join
from anchorkit.errors import DatasetError
from anchorkit.files import LABEL_BYTES

QuirkKind: TypeAlias = Literal[
    "extra_column",
    "above_one",
    "negative",
    "class_name",
    "separator",
    "encoding",
    "bad_row",
    "boxes_with_polygons",
    "not_a_polygon",
    "seven_columns",
    "duplicate",
    "empty_line",
]
Effect: TypeAlias = Literal["skips", "misreads", "reads"]

_MISREAD = ("boxes_with_polygons", "not_a_polygon")
_ONLY_YOLOV7_SKIPS = ("seven_columns", "duplicate", "empty_line")


@dataclass(frozen=True, slots=True)
class LabelQuirk:
    """Something in a YOLO label file that YOLOv5 or YOLOv7 does not read as anchorkit does.

    A trainer that *skips* leaves out the whole image, with all its boxes, and prints a warning. One
    that *misreads* trains on a wrong box, and prints nothing. If a file has several quirks, a skip
    wins over a misread.

    | `kind` | The row | YOLOv5 | YOLOv7 |
    | --- | --- | --- | --- |
    | `extra_column` | Has 6, 8, 10, ... columns, as with a confidence | skips | skips |
    | `above_one` | Has a centre or size above 1 (a polygon: its hull has) | skips | skips |
    | `negative` | Has a negative class, centre or size | skips | skips |
    | `class_name` | Starts with a name, not a number | skips | skips |
    | `separator` | Has commas or semicolons | skips | skips |
    | `encoding` | Has a byte-order mark, or is not UTF-8 | skips | skips |
    | `bad_row` | Is a comment, a header, too short, NaN or only spaces | skips | skips |
    | `boxes_with_polygons` | Is a box among polygons: read as 2 points | misreads | misreads |
    | `not_a_polygon` | Has keypoints, a track number or a second box | misreads | misreads |
    | `seven_columns` | Has 7 columns (a triangle), and no row has more | reads | skips |
    | `duplicate` | Repeats an earlier row | reads | skips |
    | `empty_line` | Is empty, and lies between two others | reads | skips |

    Examples:
        >>> from anchorkit.datasets import LabelQuirk
        >>> quirk = LabelQuirk("duplicate", "labels/0042.txt", 3)
        >>> quirk.yolov5, quirk.yolov7
        ('reads', 'skips')
    """

    kind: QuirkKind
    path: str
    line: int
    """The first line of this kind in the file, counted from 1."""

    @property
    def yolov5(self) -> Effect:
        """What YOLOv5's `verify_image_label` does with the image."""
        return "reads" if self.kind in _ONLY_YOLOV7_SKIPS else self.yolov7

    @property
    def yolov7(self) -> Effect:
        """What YOLOv7's `cache_labels` does with the image."""
        return "misreads" if self.kind in _MISREAD else "skips"


def find_quirks(images: Images) -> list[LabelQuirk]:
    """Reads again the few YOLO files that parsing or cleaning marked as irregular."""
    files = [
        (i, source.tree, join(source.folder, images.files[i]))
        for i in np.flatnonzero(images.irregular).tolist()
        if (source := images.sources[i]) and source.format.is_yolo
    ]
    quirks = []
    for i, tree, path in in_reading_order(files):
        first: dict[QuirkKind, int] = {}
        with suppress(DatasetError):  # the file was removed after it was parsed
            data = tree.read(path, LABEL_BYTES)
            for kind, line in _in_file(data, int(images.false_polygon_line[i])):
                first.setdefault(kind, line)
        quirks += [LabelQuirk(kind, tree.shown(path), line) for kind, line in first.items()]
    return sorted(quirks, key=lambda quirk: (quirk.path, quirk.line, quirk.kind))


def _in_file(data: bytes, false_polygon_line: int) -> Iterator[tuple[QuirkKind, int]]:
    text = data.decode("utf-8", "replace")
    if any(mark in text for mark in "\ufeff\ufffd\0"):
        yield "encoding", len(text[: text.find("\ufeff") + 1].splitlines()) or 1
        text = utf8(data).decode().replace("\ufeff", "")
    lines = [*enumerate(text.splitlines(), 1)]
    filled = [number for number, line in lines if line.strip()]
    rows = {}
    for number, line in lines[filled[0] - 1 : filled[-1]] if filled else ():
        if isinstance(row := _numbers_or_quirk(line), list):
            rows[number] = row
        else:
            yield row, number

    # One long row makes a trainer read every row of the file as a polygon.
    longest = max(map(len, rows.values()), default=0)
    are_polygons = longest > 6
    if false_polygon_line in rows:
        yield "not_a_polygon", false_polygon_line
    seen = set()
    for number, row in rows.items():
        if len(row) == longest == 7:
            yield "seven_columns", number
        if are_polygons and len(row) == 5:
            yield "boxes_with_polygons", number
        box = _hull_cxcywh(row[1:]) if are_polygons else row[1:]
        if max(box) > 1:
            yield "above_one", number
        if min(row[0], *box) < 0:
            yield "negative", number
        if (row[0], *box) in seen:
            yield "duplicate", number
        seen.add((row[0], *box))


def _numbers_or_quirk(line: str) -> list[float] | QuirkKind:
    """In single precision, as the trainers compare them: there, 1.00000001 is not above 1."""
    words = line.split()
    if not line:
        return "empty_line"
    if "#" not in line and ("," in line or ";" in line):
        return "separator"
    if len(words) < 5:
        return "bad_row"
    try:
        row = array("f", map(float, words)).tolist()
    except ValueError:
        is_named = any(map(str.isalpha, words[0])) and words[-1][-1].isdigit()
        return "class_name" if is_named else "bad_row"
    if not math.isfinite(sum(row)):
        return "bad_row"
    return row if len(row) % 2 else "extra_column"


def _hull_cxcywh(points: list[float]) -> list[float]:
    x0, x1, y0, y1 = min(points[::2]), max(points[::2]), min(points[1::2]), max(points[1::2])
    return array("f", [(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0]).tolist()
