"""Where the header of a CSV file is, and which of its columns are the box."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from typing import NamedTuple

from anchorkit.datasets.parsing.outlines import BoxConvention
from anchorkit.datasets.parsing.text import quoted
from anchorkit.errors import DatasetError

LINES_SEARCHED = 100

_XMIN, _YMIN = "xmin x1 xtl left minx topleftx", "ymin y1 ytl top miny toplefty"
_W, _H = "boxwidth boxw w width", "boxheight boxh h height"
_XMAX, _YMAX = "xmax x2 xbr right maxx bottomrightx", "ymax y2 ybr bottom maxy bottomrighty"
_CX, _CY = "cx xc xcenter xcentre centerx centrex", "cy yc ycenter ycentre centery centrey"
_CONVENTIONS: tuple[tuple[BoxConvention | None, tuple[str, ...]], ...] = (
    ("xyxy", (_XMIN, _YMIN, _XMAX, _YMAX)),
    ("xyxy", ("x0", "y0", "x1", "y1")),
    ("xywh", (f"{_XMIN} x0 boxx", f"{_YMIN} y0 boxy", _W, _H)),
    ("cxcywh", (_CX, _CY, _W, _H)),
    (None, ("x", "y", _W, _H)),
)
_IMAGE = "filename imagename imagepath filepath imagefile image path file imageid imgname img frame"
_IMAGE_WH = ("imagewidth imgwidth imgw width w", "imageheight imgheight imgh height h")
_LABEL = "class classname labelname label category categoryname classid categoryid name"
_DECORATION = r"[(\[].*|[\W_]|^(?:roi|bndbox|b?box)[\W_]*(?=[xy]_?(?:\d|min|max))"
_MAY_BE_HEADER = r"(?i)x[ _-]?(?:min|[01]|tl|c)|cx|left|cent|min[ _]?x|box[ _]?x|\bx\b"
_RETINANET_START = r'(?i)\.(?:jpe?g|png|bmp|tiff?|webp)"? ?[,;\t|]'


class CsvLayout(NamedTuple):
    """Columns count from 0."""

    delimiter: str
    first_line: int
    """The number of lines above the first record."""
    width: int
    last_named: int
    """The number of columns up to the last one with a name."""
    image: int
    convention: BoxConvention | None
    """None for columns x, y, w and h, which may be a corner or a centre."""
    box: tuple[int, ...]
    label: int | None
    size: tuple[int, ...] = ()
    difficult: int | None = None
    group: int | None = None
    split: int | None = None
    has_header: bool = True
    is_open_images: bool = False


def find_layout(head: Sequence[str]) -> CsvLayout:
    """From the first lines of a file. Titles and empty rows may stand above the table."""
    for i, line in enumerate(head):
        try:
            if image_end := re.search(_RETINANET_START, line):
                if layout := _headerless(head, i, image_end[0][-1]):
                    return layout
            elif re.search(_MAY_BE_HEADER, line) and (layout := _from_header(line, i)):
                return layout
        except csv.Error:
            continue
    start = next((line.strip() for line in head if line.strip(" ,;\t\r\n")), None)
    if start is None:
        raise DatasetError("the file is empty")
    if re.search("region_shape_attributes|original_width", "".join(head)):
        raise DatasetError("its boxes are JSON inside cells; export JSON from VIA or Label Studio")
    raise DatasetError(
        f"nothing says which columns are the box, or whether they are corners or sizes; it starts "
        f"{quoted(start)}. Name them xmin, ymin, xmax, ymax, or xmin, ymin, w, h, or cx, cy, w, h"
    )


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _from_header(line: str, index: int) -> CsvLayout | None:
    delimiter = next((mark for mark in ",\t;|" if mark in line[:4_096]), None)
    if delimiter is None:
        return None
    names = [
        re.sub(_DECORATION, "", cell.lower()).replace("bbox", "box")
        for cell in _cells(line, delimiter)
    ]

    def find(aliases: str, taken: Sequence[int | None] = ()) -> int | None:
        found = (i for a in aliases.split() for i, name in enumerate(names) if name == a)
        return next((i for i in found if i not in taken), None)

    def find_all(columns: Sequence[str], taken: Sequence[int] = ()) -> tuple[int, ...]:
        found = tuple(i for aliases in columns if (i := find(aliases, taken)) is not None)
        return found if len(found) == len(columns) else ()

    readings = ((convention, find_all(columns)) for convention, columns in _CONVENTIONS)
    convention, box = next((reading for reading in readings if reading[1]), (None, ()))
    if not box:
        return None
    if repeated := [names[i] for i in box if names.count(names[i]) > 1]:
        raise DatasetError(f"line {index + 1}: two columns are called {repeated[0]}; rename one")
    if find("x3") is not None:
        raise DatasetError(f"line {index + 1}: x1 to x4 are an outline; expected a box's columns")
    image = find(f"{_IMAGE} name id")
    if image is None:
        raise DatasetError(f"line {index + 1}: no column names the image; call it filename")
    classlike = " ".join(name for name in names if name.endswith(("class", "type", "label")))
    return CsvLayout(
        delimiter,
        first_line=index + 1,
        width=len(names),
        last_named=max(i for i, name in enumerate(names) if name) + 1,
        image=image,
        convention=convention,
        box=box,
        label=find(f"{_LABEL} {classlike}", [image]),
        size=find_all(_IMAGE_WH, box),
        difficult=find("difficult"),
        group=find("isgroupof iscrowd"),
        split=find("split subset"),
        is_open_images="isgroupof" in names,
    )


def _headerless(head: Sequence[str], index: int, delimiter: str) -> CsvLayout | None:
    """keras-retinanet's `path,x1,y1,x2,y2,class`, unless a header of other names stands above."""
    cells = _cells(head[index], delimiter)
    above = [_cells(line, delimiter) for line in head[:index]]
    if (
        len(cells) < 6
        or any(map(str.strip, cells[6:]))
        or not re.search(_RETINANET_START, f"{cells[0]},")
    ):
        return None
    if any(sum(map(bool, row)) >= 6 for row in above):
        return None
    if sum(re.fullmatch(r"[-+\d.,eE ]*", cell) is not None for cell in cells[1:5]) < 3:
        return None
    return CsvLayout(delimiter, index, 6, 6, 0, "xyxy", (1, 2, 3, 4), 5, has_header=False)
