"""CSV with a row for each box: TensorFlow, Roboflow, keras-retinanet, Open Images and the like."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress, islice
from typing import IO, cast

import numpy as np

from anchorkit.datasets import limits
from anchorkit.datasets.cleaning import look_like_fractions, refuse_sizes_as_corners
from anchorkit.datasets.files.tree import join
from anchorkit.datasets.formats.csv_columns import LINES_SEARCHED, CsvLayout, find_layout
from anchorkit.datasets.formats.csv_images import CsvImages
from anchorkit.datasets.formats.csv_records import CsvBlock
from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing import outlines
from anchorkit.datasets.parsing.cells import Cells
from anchorkit.datasets.parsing.growing import with_room
from anchorkit.datasets.parsing.numbers import flags
from anchorkit.datasets.parsing.records import read_records
from anchorkit.datasets.parsing.text import text_stream
from anchorkit.datasets.parsing.vocabulary import Vocabulary
from anchorkit.datasets.rows import Classes, LabelBatch, ParseProblem, Rows, not_boxes, row_blocks
from anchorkit.datasets.threads import map_in_thread
from anchorkit.errors import DatasetError
from anchorkit.geometry.arrays import Bools, Floats, Ints

_BLOCK_CHARACTERS = 2**21
_LONG_FILE_BYTES = 2**23
"""A longer file is worth threads, and reports of progress."""
_SPARE_ROOM = 2
"""The rest of a file may have this many times as many rows to the byte as its start."""
_MISREAD_SIDE_PX = 31
"""A side up to this may be thousands of pixels, with their separator taken for a decimal mark."""


def parse(batch: LabelBatch) -> Rows:
    path = join(batch.source.folder, batch.files[0])
    with batch.source.tree.reading(path, limits.DOCUMENT_BYTES) as file:
        size_bytes = file.seek(0, io.SEEK_END)
        file.seek(0)
        text = text_stream(file)
        head = [*islice(iter(text.readline, ""), LINES_SEARCHED)]
        layout = find_layout(head)
        table, is_long = (
            _Table(layout, size_bytes, batch.keeps_crowds),
            size_bytes > _LONG_FILE_BYTES,
        )
        blocks = _blocks("".join(head[layout.first_line :]), text)
        records = read_records(blocks, layout.delimiter, layout.first_line + 1)
        if is_long:
            # Once glibc has freed so large an array, it keeps the memory of one block's arrays for
            # the next, rather than asking the system again. That saves 10 to 20%.
            np.empty(30 * limits.MIB, np.uint8)
        # Splitting, reading numbers and looking up names are mostly done without Python's lock.
        stage = map_in_thread if is_long else map
        for _ in stage(table.add, stage(partial(CsvBlock, layout), records)):
            if batch.progress and is_long:
                batch.progress(file.tell(), size_bytes)
    return table.rows()


def _blocks(start: str, text: IO[str]) -> Iterator[bytes]:
    while block := start + text.read(_BLOCK_CHARACTERS):
        yield block.encode("utf-8", "replace")
        start = ""


class _Marks:
    """A number like 1,280 is ambiguous until another one shows that its mark is a decimal one."""

    def __init__(self) -> None:
        self._undecided = {".", ","}
        self._ambiguous: dict[str, tuple[int, str]] = {}

    def watch(self, cells: Cells, lines: Ints) -> None:
        """`cells` has a row for each column of the table, and in it one cell for each line."""
        for mark in [*self._undecided]:
            for line, cell in _with_mark(cells, lines, mark):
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


def _with_mark(cells: Cells, lines: Ints, mark: str) -> Iterator[tuple[int, str]]:
    """The first cell mostly settles it, so the others are not decoded until it has been seen."""
    if (may_hold := cells.may_hold(mark)).any():
        columns, at = may_hold.nonzero()
        for part in (slice(1), slice(1, None)):
            texts = cells[columns[part], at[part]].texts()
            found = zip(lines[at[part]].tolist(), texts, strict=True)
            yield from ((line, text.strip()) for line, text in found if mark in text)


class _Table:
    """Gathers records into columns."""

    def __init__(self, layout: CsvLayout, size_bytes: int, keeps_crowds: bool) -> None:
        self._keeps_crowds = keeps_crowds
        self._layout, self._size_bytes = layout, size_bytes
        self._images = CsvImages()
        self._labels, self._flags = Vocabulary(), Vocabulary()
        self._is_true: Bools = np.empty(0, bool)
        kinds = (np.int32, np.int32, np.uint32, bool, bool)
        self._columns = [np.empty((4, 0)), *(np.empty(0, kind) for kind in kinds)]
        """The box, its label, image and line, and whether it is difficult, or a crowd."""
        self._n_rows = self._n_bytes = 0
        self._has_rows = self._has_groups = False
        self._problems: list[ParseProblem] = []
        self._sizes_match_boxes = layout.convention == "xyxy"
        self._marks = _Marks()

    def add(self, block: CsvBlock) -> None:
        self._n_bytes += block.n_bytes
        image_index = self._images.index(block.cells(self._layout.image))
        if not (has_image := self._images.is_image(image_index)).all():
            block.keep_only(has_image)
            image_index = image_index[has_image]
        self._problems += block.problems
        if len(block):
            self._has_rows = True
            self._append(self._read(block, image_index))

    def _read(self, block: CsvBlock, image_index: Ints) -> list[np.ndarray]:
        layout, box, lines = self._layout, block.box, block.lines
        self._marks.watch(block.box_cells, lines)
        if layout.size:  # read from the first of each run of rows of one image
            firsts = np.concatenate([[True], image_index[1:] != image_index[:-1]]).nonzero()[0]
            size_cells = block.cells(layout.size, firsts)
            wh = size_cells.numbers()
            self._marks.watch(size_cells, lines[firsts])
            self._images.state_sizes(image_index[firsts], wh)
            if self._sizes_match_boxes:
                with np.errstate(invalid="ignore"):
                    apart = np.abs(np.abs(box[2:, firsts] - box[:2, firsts]) - wh)
                self._sizes_match_boxes = not (apart > 1).any()
        if layout.split is not None:
            self._images.state_splits(image_index, block.cells(layout.split))

        crowd = self._flags_in(block, layout.group)
        keep = ~crowd | self._keeps_crowds
        self._has_groups |= not keep.all()
        if len(odd := np.isnan(box[0]).nonzero()[0]):  # no box at all marks a background
            filled = [bool(text.strip()) for text in block.box_cells[:, odd].texts()]
            keep[odd] &= np.reshape(filled, (4, -1)).any(axis=0)
        labels: Ints = np.zeros(len(block), np.int32)
        if layout.label is not None:
            labels = self._labels.ids(block.cells(layout.label))
        difficult = self._flags_in(block, layout.difficult)
        columns = [box, labels, image_index, lines, difficult, crowd]
        return columns if keep.all() else [column.compress(keep, -1) for column in columns]

    def _append(self, columns: Sequence[np.ndarray]) -> None:
        start, self._n_rows = self._n_rows, self._n_rows + len(columns[-1])
        if self._n_rows > len(self._columns[-1]):
            # Room for the whole file at once, because each copy needs the memory twice.
            to_come = max(self._size_bytes / self._n_bytes - 1, 0)
            room = int(self._n_rows * (1 + to_come * _SPARE_ROOM))
            self._columns = [with_room(column, room, axis=-1) for column in self._columns]
        for gathered, column in zip(self._columns, columns, strict=True):
            gathered[..., start : self._n_rows] = column

    def _flags_in(self, block: CsvBlock, column: int | None) -> Bools:
        if column is None:
            return np.zeros(len(block), bool)
        ids = self._flags.ids(block.cells(column))
        if new := self._flags.texts[len(self._is_true) :]:
            self._is_true = np.concatenate([self._is_true, flags(new)])
        return self._is_true.take(ids)

    def rows(self) -> Rows:
        layout, problems = self._layout, sorted(self._problems, key=lambda p: cast(int, p.place))
        if not self._has_rows:
            cause = f" (line {problems[0].place}: {problems[0].reason})" if problems else ""
            raise DatasetError(f"it has no rows of boxes{cause}")
        box, labels, image_index, lines, difficult, crowd = (
            c[..., : self._n_rows] for c in self._columns
        )
        # Width and height are then the box's own, unless each box is its whole image.
        sizes_are_boxes = self._sizes_match_boxes and bool((box[:2] > 1).any())
        images, new_index = self._images.images(
            in_fractions=layout.is_open_images or look_like_fractions(box),
            with_sizes=not sizes_are_boxes,
        )
        if not ((images.wh > _MISREAD_SIDE_PX) & (images.wh < 1_000)).all():
            self._marks.refuse_ambiguous()
        _renumber(image_index, new_index)
        notes = [not_boxes("Groups and crowds")] * self._has_groups
        convention = layout.convention or _corner_or_centre(box, images, image_index, notes)
        for part in row_blocks(len(lines)) if convention != "xyxy" else ():
            box[:, part] = outlines.from_convention(box[:, part], convention)
        if not layout.has_header:
            refuse_sizes_as_corners(box)
        classes = _classes(labels, self._labels.texts or [""])
        return Rows(
            box, classes, image_index, lines, images, difficult, problems, notes, convention, crowd
        )


def _classes(labels: Ints, texts: Sequence[str]) -> Classes:
    """Without the labels that only backgrounds and groups have."""
    is_used = np.zeros(len(texts), bool)
    is_used[labels] = True
    named = Classes.named([*compress(texts, is_used)])
    ids = np.zeros(len(texts), np.int32)
    ids[is_used] = named.ids
    _renumber(labels, ids)
    return named._replace(ids=labels)


def _renumber(ids: Ints, new_ids: Ints) -> None:
    if (new_ids != np.arange(len(new_ids))).any():
        for part in row_blocks(len(ids)):
            ids[part] = new_ids.take(ids[part])


def _corner_or_centre(
    box: Floats, images: Images, index: Ints, notes: list[str]
) -> outlines.BoxConvention:
    # The sizes are the same either way, unless the wrong reading pushes boxes over an edge.
    overhangs = [0, 0]
    for part in row_blocks(len(index)):
        extent = images.extent(index[part])
        for i, reading in enumerate((outlines.from_corner_and_size, outlines.from_centres)):
            corners = reading(box[:, part])
            outside = [corners[:2] < -1e-3, corners[2:] > extent + 1e-3]
            overhangs[i] += int(np.count_nonzero(outside))
    is_centre = overhangs[1] < overhangs[0]
    notes.append(
        f"Took the columns x and y for each box's {'centre' if is_centre else 'top-left corner'}."
    )
    return "cxcywh" if is_centre else "xywh"
