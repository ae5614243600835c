"""Blocks as text for a terminal or a pipe."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

import rich.table
import rich.text
from rich.console import Console

from anchorkit.report.blocks import Block, Code, Points, Table, Text, as_text

_STYLES = {
    "lead": "bold",
    "keep": "bold green",
    "change": "bold yellow",
    "warning": "yellow",
    "aside": "dim",
}
_DIFF_STYLES = {"+": "green", "-": "red"}
_MIN_WIDTH, _MAX_WIDTH = 20, 100
_MIN_NAME_WIDTH = 12


def show(blocks: Iterable[Block], *, stderr: bool = False) -> None:
    console = _Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    # Into a pipe, a sentence stays on one line, where grep finds it whole.
    console.width = min(max(console.width, _MIN_WIDTH), _MAX_WIDTH) if console.is_terminal else 1000
    shown = (block for block in blocks if not isinstance(block, Points) or block.points)
    for i, block in enumerate(shown):
        if i:
            console.print()
        if isinstance(block, Table) and _least_width(block) > console.width:
            block = _as_points(block)
        if isinstance(block, Text):
            console.print(as_text(block.text), style=_STYLES.get(block.tone))
        elif isinstance(block, Points):
            console.print(block.title, style="bold")
            for point in map(as_text, block.points):
                lines = textwrap.wrap(point, console.width - 4, break_on_hyphens=False)
                console.print("  - " + "\n    ".join(lines))
        elif isinstance(block, Table):
            _show_table(console, block)
        elif isinstance(block, Code):
            console.print(as_text(block.title), style="bold")
            for line in as_text(block.text.replace("\r\n", "\n")).splitlines():
                style = _DIFF_STYLES.get(line[:1]) if block.is_diff else None
                console.print(line, style=style, soft_wrap=True)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # rich would exit with status 1, which is the verdict "change".
        self.quiet = True
        raise BrokenPipeError


def _least_width(block: Table) -> int:
    """Words may be folded, but a number that is folded reads as another."""
    numbers = list(zip(block.header, *block.rows, strict=True))[block.names :]
    return sum(2 + max(map(len, column)) for column in numbers) + _MIN_NAME_WIDTH * block.names


def _as_points(block: Table) -> Points:
    labelled = (zip(block.header, row, strict=True) for row in block.rows)
    rows = [", ".join(f"{key} {cell}".strip() for key, cell in row if cell) for row in labelled]
    return Points(block.title, [*rows, block.note] if block.note else rows)


def _show_table(console: Console, block: Table) -> None:
    table = rich.table.Table(box=None, padding=(0, 0, 0, 2), header_style="dim")
    for column, heading in enumerate(block.header):
        if column < block.names:
            table.add_column(heading, overflow="fold")
        else:
            table.add_column(heading, justify="right", no_wrap=True)
    for row in block.rows:
        table.add_row(*map(as_text, row))
    if block.title:
        console.print(block.title, style="bold")
    # rich pads the last column, which would fill a log with spaces.
    for line in console.render_lines(table, pad=False):
        text = rich.text.Text.assemble(*((part.text, part.style or "") for part in line))
        text.rstrip()
        console.print(text)
    if block.note:
        console.print(as_text(block.note), style="dim")
