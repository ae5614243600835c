"""Which records of a CSV file are rows of its table, and what is wrong with the others."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anchorkit.datasets.formats.csv_columns import CsvLayout
from anchorkit.datasets.formats.csv_images import names_image
from anchorkit.datasets.parsing.cells import Cells
from anchorkit.datasets.parsing.records import Records
from anchorkit.datasets.parsing.text import quoted
from anchorkit.datasets.rows import ParseProblem
from anchorkit.errors import DatasetError
from anchorkit.files import IMAGE_SUFFIXES
from anchorkit.geometry.arrays import Bools, Ints


class CsvBlock:
    """The rows among some records, and their boxes. It needs nothing from the blocks before it."""

    def __init__(self, layout: CsvLayout, records: Records) -> None:
        self._layout, self._records = layout, records
        self.n_bytes = records.n_bytes
        self.problems: list[ParseProblem] = []
        if records.is_multiline:
            self._refuse_open_quotes()
        fits = records.count == layout.width
        if len(odd := (~fits).nonzero()[0]):
            # Empty cells may end a row, however many.
            is_complete = records.count[odd] >= layout.last_named
            fits[odd] = is_complete & records.is_empty(odd, layout.width)
            odd = odd[~fits[odd]]
            fits[odd] = self._judge(odd)
        self._at = fits.nonzero()[0]
        self.box_cells = self.cells(layout.box)
        self.box = self.box_cells.numbers()

    def __len__(self) -> int:
        return len(self._at)

    @property
    def lines(self) -> Ints:
        return self._records.line.take(self._at)

    def cells(self, columns: int | Sequence[int], rows: Ints | slice = slice(None)) -> Cells:
        return self._records.cells(self._at[rows], columns)

    def keep_only(self, has_image: Bools) -> None:
        """Leaves out the rows that name no image. Unless they are blank or totals, that is bad."""
        self._judge(self._at[~has_image])
        self._at = self._at[has_image]
        self.box_cells, self.box = self.box_cells[:, has_image], self.box[:, has_image]

    def _refuse_open_quotes(self) -> None:
        """A cell may hold line breaks, but not whole rows."""
        layout, records = self._layout, self._records
        at = (np.diff(records.line, append=records.next_line) > 1).nonzero()[0]
        for line, record in records.each(at):
            inner = (text for cell in record for text in cell.split("\n")[1:])
            if any(text.count(layout.delimiter) == layout.width - 1 for text in inner):
                raise DatasetError(f"line {line}: a quote is left open")

    def _judge(self, at: Ints) -> Bools:
        fits = ~self._records.is_empty(at, 0)
        fits[fits] = [self._fits(record, line) for line, record in self._records.each(at[fits])]
        return fits

    def _fits(self, record: list[str], line: int) -> bool:
        """False if a record is blank or a remark, or has cells out of place, which is a problem."""
        layout, filled = self._layout, [i for i, cell in enumerate(record) if cell.strip()]
        is_remark = len(record) == 1 and not record[0].strip().lower().endswith(IMAGE_SUFFIXES)
        if not filled or (is_remark and not any(map(str.isdigit, record[0]))):
            return False
        if layout.image in filled and not names_image(record[layout.image]):
            return False
        complete = len(record) >= layout.last_named or (filled == [layout.image] and not is_remark)
        if complete and filled[-1] < layout.width and layout.image in filled:
            return True
        shown = quoted(layout.delimiter.join(record))
        reason = (
            f"expected {layout.last_named} cells, with an image's name among them; found {shown}"
        )
        self.problems.append(ParseProblem("bad_row", reason, place=line))
        return False
