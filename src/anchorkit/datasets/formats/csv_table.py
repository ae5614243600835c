"""CSV with a row for each box: TensorFlow, Roboflow, keras-retinanet, Open Images and the like."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from anchorkit.datasets.cleaning import look_like_fractions, refuse_sizes_as_corners
from anchorkit.datasets.formats.csv_columns import LINES_SEARCHED, CsvLayout, find_layout
from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing import outlines
from anchorkit.datasets.parsing.numbers import columns, flags
from anchorkit.datasets.parsing.text import quoted, utf8
from anchorkit.datasets.rows import Classes, LabelBatch, ParseProblem, Rows, not_boxes, tidy_name
from anchorkit.errors import DatasetError
from anchorkit.files import IMAGE_SUFFIXES
from anchorkit.geometry.arrays import Floats, Ints

_ROWS_AT_ONCE = 512
"""So few that their cells stay in the processor's cache."""
_ROWS_PER_REPORT = 200 * _ROWS_AT_ONCE
_MISREAD_SIDE_PX = 31
"""A side up to this may be thousands of pixels, with their separator taken for a decimal mark."""
_NOT_IMAGES = {"", "total", "totals", "grand total", "sum", "average", "filename", "imageid"}


def parse(batch: LabelBatch) -> Rows:
    data = utf8(batch.contents[0])
    stream = io.BytesIO(data)
    text = io.TextIOWrapper(stream, "utf-8", newline="")
    head = [*islice(text, LINES_SEARCHED)]
    layout = find_layout(head)
    reader = csv.reader(
        chain(head[layout.first_line :], text), delimiter=layout.delimiter, skipinitialspace=True
    )
    table = _Table(layout)
    try:
        for step, (records, lines) in enumerate(_chunks(reader, layout), 1):
            table.add(records, lines)
            if batch.progress and step * _ROWS_AT_ONCE % _ROWS_PER_REPORT == 0:
                batch.progress(stream.tell(), len(data))
    except csv.Error as error:
        line = layout.first_line + reader.line_num
        raise DatasetError(f"line {line}: {error}; is a quote left open above it?") from None
    if batch.progress and reader.line_num >= _ROWS_PER_REPORT:
        batch.progress(len(data), len(data))
    return table.rows()


def _chunks(reader: Any, layout: CsvLayout) -> Iterator[tuple[list[list[str]], Ints]]:
    """Records, and the line on which each starts."""
    first = layout.first_line + 1
    while records := [*islice(reader, _ROWS_AT_ONCE)]:
        after = layout.first_line + reader.line_num + 1
        lines = np.arange(first, first + len(records))
        if after - first > len(records):  # a quoted cell holds a line break
            for i, record in enumerate(records):
                inner = [line for cell in record for line in re.split("\r\n?|\n", cell)[1:]]
                if any(line.count(layout.delimiter) == layout.width - 1 for line in inner):
                    raise DatasetError(f"line {lines[i]}: a quote is left open")
                lines[i + 1 :] += len(inner)
        yield records, lines
        first = after


class _Marks:
    """A number like 1,280 is ambiguous until another one shows that its mark is a decimal one."""

    def __init__(self) -> None:
        self._undecided = {".", ","}
        self._ambiguous: dict[str, tuple[int, str]] = {}

    def watch(self, cells: Sequence[str], lines: Ints) -> None:
        joined = "".join(cells)
        for mark in [mark for mark in self._undecided if mark in joined]:
            for line, cell in zip(lines.tolist(), map(str.strip, cells), strict=True):
                # With three digits before the mark it would be more pixels than images have.
                if re.fullmatch(rf"[1-9]\d?[{mark}]\d{{3}}", cell):
                    self._ambiguous.setdefault(mark, (line, cell))
                elif re.fullmatch(rf"-?\d*[{mark}]\d+(?:[eE][-+]?\d+)?", cell):
                    self._undecided.remove(mark)
                    self._ambiguous.pop(mark, None)
                    break

    def refuse_ambiguous(self) -> None:
        if self._ambiguous:
            line, cell = min(self._ambiguous.values())
            raise DatasetError(
                f"line {line}: the mark in {cell!r} may separate thousands or decimals; save the "
                "numbers without thousands separators, or with other than three decimals"
            )


class _Table:
    """Gathers records into columns."""

    def __init__(self, layout: CsvLayout) -> None:
        self._layout = layout
        self._image_ids: dict[str, int] = {}
        self._label_ids: dict[str, int] = {}
        self._chunks: list[tuple[np.ndarray, ...]] = []
        self._sizes: list[tuple[Ints, Floats]] = []
        self._split_of: dict[int, str] = {}
        self._problems: list[ParseProblem] = []
        self._sizes_match_boxes = layout.convention == "xyxy"
        self._has_groups = False
        self._marks = _Marks()

    def add(self, records: list[list[str]], lines: Ints) -> None:
        layout = self._layout
        cells = [*zip(*records, strict=False)]
        is_regular = set(map(len, records)) == {layout.width}
        if not (is_regular and all(map(_names_image, {*cells[layout.image]}))):
            keep = [i for i, record in enumerate(records) if self._fit(record, int(lines[i]))]
            if not keep:
                return
            cells, lines = [*zip(*(records[i] for i in keep), strict=True)], lines[keep]

        def cells_of(index: int | None) -> Sequence[str]:
            return [""] * len(lines) if index is None else cells[index]

        for column in (*layout.box, *layout.size):
            self._marks.watch(cells[column], lines)
        image_index = _ids(self._image_ids, cells[layout.image])
        box = columns(*(cells[i] for i in layout.box))
        if layout.size:  # read from the first of each run of rows of one image
            firsts = np.flatnonzero(np.diff(image_index, prepend=-1)).tolist()
            wh = columns(*([cells[side][i] for i in firsts] for side in layout.size))
            self._sizes.append((image_index[firsts], wh))
            if self._sizes_match_boxes:
                with np.errstate(invalid="ignore"):
                    apart = np.abs(np.abs(box[2:, firsts] - box[:2, firsts]) - wh)
                self._sizes_match_boxes = not (apart > 1).any()
        if layout.split is not None:
            self._split_of.update(zip(image_index.tolist(), cells[layout.split], strict=True))
        keep_row = ~flags(cells_of(layout.group))
        self._has_groups |= not keep_row.all()
        for i in np.flatnonzero(np.isnan(box[0])).tolist():  # no box at all marks a background
            keep_row[i] &= any(cells[column][i].strip() for column in layout.box)
        labels = _ids(self._label_ids, cells_of(layout.label))
        chunk = (box, labels, image_index, lines, flags(cells_of(layout.difficult)))
        self._chunks.append(chunk if keep_row.all() else tuple(c[..., keep_row] for c in chunk))

    def _fit(self, record: list[str], line: int) -> bool:
        """Brings a record to the table's width. False if it is blank or has cells out of place."""
        layout, filled = self._layout, [i for i, cell in enumerate(record) if cell.strip()]
        is_remark = len(record) == 1 and not record[0].strip().lower().endswith(IMAGE_SUFFIXES)
        if not filled or (is_remark and not any(map(str.isdigit, record[0]))):
            return False
        if layout.image in filled and not _names_image(record[layout.image]):
            return False
        complete = len(record) >= layout.last_named or (filled == [layout.image] and not is_remark)
        if complete and filled[-1] < layout.width and layout.image in filled:
            record[:] = (record + [""] * layout.width)[: layout.width]
            return True
        shown = quoted(layout.delimiter.join(record))
        reason = (
            f"expected {layout.last_named} cells, with an image's name among them; found {shown}"
        )
        self._problems.append(ParseProblem("bad_row", reason, place=line))
        return False

    def rows(self) -> Rows:
        if not self._chunks:
            cause = f" (line {f[0].place}: {f[0].reason})" if (f := self._problems) else ""
            raise DatasetError(f"it has no rows of boxes{cause}")
        box, labels, image_index, lines, difficult = (
            np.concatenate(column, axis=-1) for column in zip(*self._chunks, strict=True)
        )
        self._chunks.clear()
        # Width and height are then the box's own, unless each box is its whole image.
        if self._sizes_match_boxes and (box[:2] > 1).any():
            self._sizes.clear()
        images, new_index = self._images(look_like_fractions(box) or self._layout.is_open_images)
        if not ((images.wh > _MISREAD_SIDE_PX) & (images.wh < 1_000)).all():
            self._marks.refuse_ambiguous()
        image_index = new_index[image_index]
        notes = [not_boxes("Groups and crowds")] * self._has_groups
        convention = self._layout.convention or _corner_or_centre(box, images, image_index, notes)
        corners = outlines.from_convention(box, convention)
        if not self._layout.has_header:
            refuse_sizes_as_corners(corners)
        used = np.bincount(labels, minlength=len(self._label_ids)) > 0
        named = Classes.named([label for label, i in self._label_ids.items() if used[i]])
        classes = named._replace(ids=named.ids[np.cumsum(used)[labels] - 1])
        rows = Rows(corners, classes, image_index, lines, images, difficult, self._problems, notes)
        rows.convention = convention
        return rows

    def _images(self, in_fractions: bool) -> tuple[Images, Ints]:
        """Spellings that differ only in spaces or in how accents were saved name one image."""
        merged: dict[str, int] = {}
        new_index = _ids(merged, [*map(tidy_name, self._image_ids)])
        wh = np.full((len(merged), 2), np.nan)
        for index, sizes in self._sizes:
            known = (sizes >= 1).all(axis=0)
            wh[new_index[index[known]]] = sizes.T[known]
        images = Images.of([*merged], wh, in_fractions=in_fractions)
        images.splits[new_index[[*self._split_of]]] = [*self._split_of.values()]
        return images, new_index


def _names_image(cell: str) -> bool:
    """Not so in a row of totals, or in the header of a second table pasted below the first."""
    return cell.lower().strip(" :") not in _NOT_IMAGES


def _ids(id_of: dict[str, int], keys: Sequence[str]) -> Ints:
    """The number of each key. New ones are numbered as they come."""
    for key in dict.fromkeys(keys):
        id_of.setdefault(key, len(id_of))
    return np.fromiter(map(id_of.__getitem__, keys), np.intp, len(keys))


def _corner_or_centre(
    box: Floats, images: Images, index: Ints, notes: list[str]
) -> outlines.BoxConvention:
    as_corner, as_centre = outlines.from_corner_and_size(box), outlines.from_centres(box)
    # The sizes are the same either way, unless the wrong reading pushes boxes over an edge.
    extent = images.extent(index)
    overhangs = [
        np.count_nonzero(corners[:2] < -1e-3) + np.count_nonzero(corners[2:] > extent + 1e-3)
        for corners in (as_corner, as_centre)
    ]
    is_centre = overhangs[1] < overhangs[0]
    notes.append(
        f"Took the columns x and y for each box's {'centre' if is_centre else 'top-left corner'}."
    )
    return "cxcywh" if is_centre else "xywh"
