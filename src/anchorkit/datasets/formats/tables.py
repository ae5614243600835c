"""CSV with a row for each box: TensorFlow, Roboflow, keras-retinanet, Open Images and the like."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, compress, islice
from typing import Any, NamedTuple

import numpy as np

from anchorkit.datasets import parsing
from anchorkit.datasets.cleaning import look_like_fractions, refuse_sizes_as_corners
from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing import BoxConvention, columns, flags, quoted, text_stream
from anchorkit.datasets.rows import Classes, LabelBatch, ParseProblem, Rows, tidy_name
from anchorkit.datasets.trees import join
from anchorkit.errors import DatasetError
from anchorkit.files import CSV_CELL_CHARACTERS, DOCUMENT_BYTES, IMAGE_SUFFIXES
from anchorkit.geometry.arrays import Floats, Ints

_ROWS_AT_ONCE = 1_000
"""Only so many rows are held as text, so memory grows with the boxes and not with the file."""
_NOT_IMAGES = {"", "total", "totals", "grand total", "sum", "average", "filename", "imageid"}
"""In a row of totals, or in the header of a second table pasted below the first."""
_MISREAD_SIDE_PX = 31
"""A side up to this may be thousands of pixels, with their separator taken for a decimal mark."""

_LINES_SEARCHED = 100
_XMIN, _YMIN = "xmin x1 xtl left minx topleftx", "ymin y1 ytl top miny toplefty"
_W, _H = "boxwidth boxw w width", "boxheight boxh h height"
_XMAX, _YMAX = "xmax x2 xbr right maxx bottomrightx", "ymax y2 ybr bottom maxy bottomrighty"
_CX, _CY = "cx xc xcenter xcentre centerx centrex", "cy yc ycenter ycentre centery centrey"
_IMAGE = "filename imagename imagepath filepath imagefile image path file imageid imgname img frame"
_IMAGE_WH = ("imagewidth imgwidth imgw width w", "imageheight imgheight imgh height h")
_LABEL = "class classname labelname label category categoryname classid categoryid name"
_DECORATION = r"[(\[].*|[\W_]|^(?:roi|bndbox|b?box)[\W_]*(?=[xy]_?(?:\d|min|max))"
_MAY_BE_HEADER = r"(?i)x[ _-]?(?:min|[01]|tl|c)|cx|left|cent|min[ _]?x|box[ _]?x|\bx\b"
_RETINANET_START = r'(?i)\.(?:jpe?g|png|bmp|tiff?|webp)"? ?[,;\t|]'


def parse(batch: LabelBatch) -> Rows:
    path = join(batch.source.folder, batch.files[0])
    with batch.source.tree.open(path, DOCUMENT_BYTES) as file, _long_cells_allowed():
        size_bytes = file.seek(0, io.SEEK_END)
        file.seek(0)
        text = text_stream(file)
        head = [*islice(text, _LINES_SEARCHED)]
        layout = _find_layout(head)
        table = _Table(layout)
        records = table.records(chain(head[layout.first_line :], text))
        for n_blocks, block in enumerate(iter(lambda: [*islice(records, _ROWS_AT_ONCE)], [])):
            table.add(block)
            if batch.progress and n_blocks:
                batch.progress(file.tell(), size_bytes)
    return table.rows(batch)


@contextmanager
def _long_cells_allowed() -> Iterator[None]:
    """A cell may hold a mask. The `csv` module has one limit for the whole process."""
    before = csv.field_size_limit(CSV_CELL_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(before)


class _Table:
    """Gathers the records of one file into columns."""

    def __init__(self, layout: _Layout) -> None:
        self._layout = layout
        self._problems: list[ParseProblem] = []
        self._images: dict[str, int] = {}
        self._labels: dict[str, int] = {}
        self._splits: dict[int, str] = {}
        self._boxes: list[tuple[np.ndarray, ...]] = []
        self._sizes: list[tuple[Ints, Floats]] = []
        self._sizes_match_boxes = layout.convention == "xyxy"
        self._marks = _Marks()

    def records(self, lines: Iterable[str]) -> Iterator[list[Any]]:
        """The cells of each row of the table, and after them its image's index and its line."""
        layout, index_of = self._layout, dict[str, int]()
        width, image, first_line = layout.width, layout.image, layout.first_line
        reader: Any = csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=True)
        last = first_line
        try:
            for record in reader:
                line, last = last + 1, first_line + reader.line_num
                if last > line:
                    self._refuse_open_quote(record, line)
                if len(record) != width:
                    if not self._is_row(record, line):
                        continue
                    record = [*record, *[""] * width][:width]
                if (index := index_of.get(name := record[image])) is None:
                    if "." not in name and not self._is_row(record, line):
                        continue
                    # Spellings that differ in spaces, or in how accents were saved, are one image.
                    index = self._images.setdefault(tidy_name(name), len(self._images))
                    index_of[name] = index
                record += index, line
                yield record
        except csv.Error as error:
            raise DatasetError(f"line {last + 1}: {error}; is a quote left open?") from None

    def _refuse_open_quote(self, record: list[str], line: int) -> None:
        """A cell may hold line breaks, but not whole rows."""
        inner = (text for cell in record for text in cell.split("\n")[1:])
        if any(text.count(self._layout.delimiter) == self._layout.width - 1 for text in inner):
            raise DatasetError(f"line {line}: a quote is left open")

    def _is_row(self, record: list[str], line: int) -> bool:
        """False if a record is blank or a remark, or has cells out of place, which is a problem."""
        layout, filled = self._layout, [i for i, cell in enumerate(record) if cell.strip()]
        is_remark = len(record) == 1 and not record[0].strip().lower().endswith(IMAGE_SUFFIXES)
        if not filled or (is_remark and not any(map(str.isdigit, record[0]))):
            return False
        if layout.image in filled and record[layout.image].lower().strip(" \t:") in _NOT_IMAGES:
            return False
        complete = len(record) >= layout.last_named or (filled == [layout.image] and not is_remark)
        if complete and filled[-1] < layout.width and layout.image in filled:
            return True
        shown = quoted(layout.delimiter.join(record))
        reason = (
            f"expected {layout.last_named} cells, with an image's name among them; found {shown}"
        )
        self._problems.append(ParseProblem("bad_row", reason, place=line))
        return False

    def add(self, records: list[list[Any]]) -> None:
        layout, (*cells, images, lines) = self._layout, zip(*records, strict=True)
        index = np.array(images, np.int32)
        box = self._marks.numbers([cells[i] for i in layout.box], lines)
        if layout.size:  # read from the first of each run of rows of one image
            firsts = np.diff(index, prepend=-1) != 0
            is_first = firsts.tolist()
            sides = [[*compress(cells[i], is_first)] for i in layout.size]
            wh = self._marks.numbers(sides, [*compress(lines, is_first)])
            known = (wh >= 1).all(axis=0)
            self._sizes.append((index[firsts][known], wh.T[known]))
            with np.errstate(invalid="ignore"):
                apart = np.abs(np.abs(box[2:, firsts] - box[:2, firsts]) - wh)
            self._sizes_match_boxes &= not (apart > 1).any()
        if layout.split is not None:
            self._splits.update(zip(images, cells[layout.split], strict=True))

        labels, difficult, crowd = (
            [""] * len(lines) if i is None else cells[i]
            for i in (layout.label, layout.difficult, layout.group)
        )
        for label in {*labels}:
            self._labels.setdefault(label, len(self._labels))
        label_ids = np.fromiter(map(self._labels.__getitem__, labels), np.int32, len(lines))
        has_box = ~np.isnan(box[0])
        for k in np.flatnonzero(~has_box).tolist():  # no box at all marks a background
            has_box[k] = any(cells[i][k].strip() for i in layout.box)
        found = box, label_ids, index, np.array(lines, np.uint32), flags(difficult), flags(crowd)
        self._boxes.append(tuple(column.compress(has_box, axis=-1) for column in found))

    def rows(self, batch: LabelBatch) -> Rows:
        layout, problems = self._layout, self._problems
        if not self._boxes:
            cause = f" (line {problems[0].place}: {problems[0].reason})" if problems else ""
            raise DatasetError(f"it has no rows of boxes{cause}")
        box, labels, index, lines, difficult, crowd = map(np.hstack, zip(*self._boxes, strict=True))
        self._boxes.clear()
        images = self._stated_images(box)
        rows = Rows(box, Classes(labels, []), index, lines, images, difficult, problems)
        rows = rows.with_crowds(crowd, "Groups and crowds", batch)
        rows.classes = _classes(rows.classes.ids, [*self._labels])
        rows.convention = layout.convention or _corner_or_centre(rows)
        rows.corners = parsing.from_convention(rows.corners, rows.convention)
        if not layout.has_header:
            refuse_sizes_as_corners(rows.corners)
        return rows

    def _stated_images(self, box: Floats) -> Images:
        wh = np.zeros((len(self._images), 2))
        # Width and height are the box's own if they match it, unless each box is its whole image.
        if not (self._sizes_match_boxes and (box[:2] > 1).any()):
            for index, stated_wh in self._sizes:
                wh[index] = stated_wh
        in_fractions = self._layout.is_open_images or look_like_fractions(box)
        images = Images.of([*self._images], wh, in_fractions=in_fractions)
        images.splits[[*self._splits]] = [*self._splits.values()]
        if not ((images.wh > _MISREAD_SIDE_PX) & (images.wh < 1_000)).all():
            self._marks.refuse_ambiguous()
        return images


class _Marks:
    """A number like 1,280 is ambiguous until another one shows that its mark is a decimal one."""

    def __init__(self) -> None:
        self._undecided = {".", ","}
        self._ambiguous: dict[str, tuple[int, str]] = {}

    def numbers(self, cells: Sequence[Sequence[str]], lines: Sequence[int]) -> Floats:
        """The values in some columns, whose marks it notes."""
        for column in cells:
            text = "".join(column)
            for mark in [mark for mark in self._undecided if mark in text]:
                self._watch(mark, zip(lines, map(str.strip, column), strict=True))
        return columns(*cells)

    def _watch(self, mark: str, cells: Iterable[tuple[int, str]]) -> None:
        for line, cell in (pair for pair in cells if mark in pair[1]):
            # With three digits before the mark it would be more pixels than images have.
            if re.fullmatch(rf"[1-9]\d?[{mark}]\d{{3}}", cell):
                self._ambiguous.setdefault(mark, (line, cell))
            elif re.fullmatch(rf"-?\d*[{mark}]\d+(?:[eE][-+]?\d+)?", cell):
                self._undecided.remove(mark)
                self._ambiguous.pop(mark, None)
                return

    def refuse_ambiguous(self) -> None:
        if self._ambiguous:
            line, cell = min(self._ambiguous.values())
            raise DatasetError(
                f"line {line}: the mark in {cell!r} may separate thousands or decimals; save the "
                "numbers without thousands separators, or with other than three decimals"
            )


def _classes(labels: Ints, texts: Sequence[str]) -> Classes:
    """Without the labels that only backgrounds and groups have."""
    is_used = np.bincount(labels, minlength=len(texts)) > 0
    named = Classes.named([*compress(texts, is_used)])
    return named._replace(ids=named.ids[np.cumsum(is_used)[labels] - 1])


def _corner_or_centre(rows: Rows) -> parsing.BoxConvention:
    """For columns x, y, w and h. The wrong reading pushes more boxes over an edge."""
    extent, overhangs = rows.images.extent(rows.image_index), []
    for reading in (parsing.from_corner_and_size, parsing.from_centres):
        corners = reading(rows.corners)
        overhangs.append(np.count_nonzero([corners[:2] < -1e-3, corners[2:] > extent + 1e-3]))
    is_centre = overhangs[1] < overhangs[0]
    rows.notes.append(
        f"Took the columns x and y for each box's {'centre' if is_centre else 'top-left corner'}."
    )
    return "cxcywh" if is_centre else "xywh"


_CONVENTIONS: tuple[tuple[BoxConvention | None, tuple[str, ...]], ...] = (
    ("xyxy", (_XMIN, _YMIN, _XMAX, _YMAX)),
    ("xyxy", ("x0", "y0", "x1", "y1")),
    ("xywh", (f"{_XMIN} x0 boxx", f"{_YMIN} y0 boxy", _W, _H)),
    ("cxcywh", (_CX, _CY, _W, _H)),
    (None, ("x", "y", _W, _H)),
)


class _Layout(NamedTuple):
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


def _find_layout(head: Sequence[str]) -> _Layout:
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


def _from_header(line: str, index: int) -> _Layout | None:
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
    return _Layout(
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


def _headerless(head: Sequence[str], index: int, delimiter: str) -> _Layout | None:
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
    return _Layout(delimiter, index, 6, 6, 0, "xyxy", (1, 2, 3, 4), 5, has_header=False)
