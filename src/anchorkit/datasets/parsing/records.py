"""Delimited text, split into records and cells by NumPy, a block at a time.

Quotes mean what they mean to Python's `csv` module with `skipinitialspace`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from anchorkit.datasets import limits
from anchorkit.datasets.parsing.cells import PADDING, Cells
from anchorkit.datasets.rows import owners
from anchorkit.errors import DatasetError
from anchorkit.geometry.arrays import Bools, Ints

_QUOTE, _SPACE, _NEWLINE = b'" \n'
_EDGE = 0xFD
"""UTF-8 has no use for this byte and those above it."""


class Records:
    """The whole records in some UTF-8 text. `count` and `line` have one entry for each.

    The text starts on `first_line`, and its lines end in line feeds.
    """

    def __init__(self, data: bytes, delimiter: str, first_line: int) -> None:
        # A line feed stands before the first record, as before every other.
        text = np.frombuffer(b"".join([b"\n", data, PADDING]), np.uint8)
        is_break = text == _NEWLINE
        is_edge = is_break | (text == ord(delimiter))
        syntax = _leading_spaces(text, is_edge) if b" " in data else None
        if b'"' in data:
            is_quoted, syntax = _quoting(text, is_edge, syntax)
            is_edge &= ~is_quoted
        if syntax is None:
            self._text, self._edges, break_byte = text, is_edge.nonzero()[0], _NEWLINE
        else:
            self._text, break_byte = _without_syntax(text, syntax, is_edge, is_break), _EDGE + 1
            self._edges = (self._text >= _EDGE).nonzero()[0]
        breaks = (self._text.take(self._edges) == break_byte).nonzero()[0]
        self._edges = self._edges[: breaks[-1] + 1]
        self._first: Ints = breaks[:-1]
        self.count: Ints = breaks[1:] - breaks[:-1]
        """The number of cells. An empty line has one."""
        self._is_grid = len(self.count) > 0 and self.count.min() == self.count.max()

        self.is_multiline = len(breaks) < np.count_nonzero(is_break)
        """Whether a quoted cell holds a line break."""
        lines, end = np.arange(len(breaks)), data.rfind(b"\n") + 1
        if self.is_multiline:
            at = is_break.nonzero()[0]
            lines = is_edge[at].nonzero()[0]
            end = at[lines[-1]]
        self.line: Ints = first_line + lines[:-1]
        self.n_bytes = int(end)
        self.rest, self.next_line = data[end:], first_line + int(lines[-1])
        """The text after the last whole record, and the line on which it starts."""

    def cells(self, at: Ints, columns: int | Sequence[int]) -> Cells:
        """One or several columns of the records `at`. A record too short for one has it empty."""
        column = np.array(columns)[..., None]
        if self._is_grid and len(at) == len(self.count) and column.max() < self.count[0]:
            before, after = (e.reshape(len(at), -1).T for e in (self._edges[:-1], self._edges[1:]))
            starts = before[columns,] + 1
            return Cells(self._text, starts, after[columns,] - starts)
        first = self._first.take(at) + column
        starts = self._edges.take(first, mode="clip") + 1
        lengths = self._edges[1:].take(first, mode="clip") - starts
        if not self._is_grid or column.max() >= self.count[0]:
            lengths *= column < self.count.take(at)
        return Cells(self._text, starts, lengths)

    def is_empty(self, at: Ints, start: int) -> Bools:
        """Whether the records `at` have nothing in the columns from `start` on."""
        first, count = self._first.take(at), self.count.take(at)
        low, high = first + np.minimum(count, start), first + count
        return self._edges.take(high) - self._edges.take(low) == high - low

    def each(self, at: Ints) -> Iterator[tuple[int, list[str]]]:
        """The line and the cells of each of the records `at`."""
        counts = self.count[at]
        record, place = owners(counts)
        after = self._first[at][record] + place
        starts = self._edges[after - 1] + 1
        texts = iter(Cells(self._text, starts, self._edges[after] - starts).texts())
        for line, count in zip(self.line[at].tolist(), counts.tolist(), strict=True):
            yield line, [*islice(texts, count)]


def read_records(blocks: Iterable[bytes], delimiter: str, first_line: int) -> Iterator[Records]:
    """The `blocks` may be cut anywhere. The end of the last one ends a line, and a quote too."""
    rest = b""
    for block in blocks:
        records = Records(rest + block, delimiter, first_line)
        yield records
        rest, first_line = records.rest, records.next_line
        if len(rest) > limits.CSV_RECORD_BYTES:
            reason = f"the row is past the limit of {limits.CSV_RECORD_BYTES // limits.MIB} MiB"
            raise DatasetError(f"line {first_line}: {reason}; is a quote left open?")
    if rest:
        records = Records(rest + b"\n", delimiter, first_line)
        yield Records(rest + b'"\n', delimiter, first_line) if records.rest else records


def _leading_spaces(text: np.ndarray, is_edge: Bools) -> Bools | None:
    """The spaces that follow a delimiter or a line break, if there are any."""
    is_space = text == _SPACE
    leading = is_space & _moved_on(is_edge)
    if not leading.any():
        return None
    if not (is_space & _moved_on(leading)).any():
        return leading
    runs = _runs(is_space)
    bounds = np.zeros(len(text), bool)
    bounds[runs.compress(leading[runs[:, 0]], axis=0)] = True
    return _odd_so_far(bounds)


def _quoting(text: np.ndarray, is_edge: Bools, spaces: Bools | None) -> tuple[Bools, Bools]:
    """Which bytes lie between quotes, and which are no part of a cell's value."""
    is_quote = text == _QUOTE
    may_open = _moved_on(is_edge if spaces is None else is_edge | spaces)
    is_quoted, is_doubled = _odd_so_far(is_quote), is_quote & _moved_on(is_quote)
    if (is_quote & is_quoted & ~(may_open | is_doubled)).any():
        is_quote &= ~_stray_quotes(is_quote, may_open)
        is_quoted = _odd_so_far(is_quote)
    # Of two quotes that stand for one, the first seems to close the cell and the second to open it.
    syntax = is_quote & ~(is_doubled & is_quoted)
    return is_quoted, syntax if spaces is None else syntax | (spaces & ~is_quoted)


def _stray_quotes(is_quote: Bools, may_open: Bools) -> Bools:
    """Covers the quotes inside an unquoted cell, as in `5" nail`. They are plain characters."""
    runs = _runs(is_quote)
    at_start, is_odd = may_open[runs[:, 0]], (runs[:, 1] - runs[:, 0]) % 2 == 1
    # An odd run at the start of a cell opens or closes a quote. After any other odd run no quote is
    # open: it either closed one or was stray. An even run changes nothing.
    n_turns = np.cumsum(is_odd & at_start)
    is_open = (n_turns - np.maximum.accumulate(n_turns * (is_odd & ~at_start))) % 2 == 1
    bounds = np.zeros(len(is_quote), bool)
    bounds[runs[~at_start & ~_moved_on(is_open)]] = True
    return _odd_so_far(bounds)


def _without_syntax(text: np.ndarray, syntax: Bools, is_edge: Bools, is_break: Bools) -> np.ndarray:
    """With nothing left to quote them, delimiters become `_EDGE` and line feeds `_EDGE + 1`."""
    stamps = is_edge.view(np.uint8) * (is_break.view(np.uint8) + np.uint8(_EDGE))
    stamps |= syntax.view(np.uint8) * np.uint8(0xFF)
    return np.frombuffer(np.maximum(text, stamps).tobytes().translate(None, b"\xff"), np.uint8)


def _moved_on(mask: Bools) -> Bools:
    """True one place after each True."""
    return np.concatenate([[False], mask[:-1]])


def _runs(mask: Bools) -> Ints:
    """(n, 2) start and stop of each run of True. The last value must be False."""
    return (mask != _moved_on(mask)).nonzero()[0].reshape(-1, 2)


def _odd_so_far(mask: Bools) -> Bools:
    """`np.logical_xor.accumulate`, for 64 values at a step."""
    bits = np.zeros(len(mask) // 64 + 1, "<u8")
    bits.view(np.uint8)[: (len(mask) + 7) // 8] = np.packbits(mask, bitorder="little")
    for shift in (1, 2, 4, 8, 16, 32):
        bits ^= bits << np.uint64(shift)
    bits[1:] ^= -np.bitwise_xor.accumulate(bits[:-1] >> np.uint64(63))
    return np.unpackbits(bits.view(np.uint8), count=len(mask), bitorder="little").view(bool)
