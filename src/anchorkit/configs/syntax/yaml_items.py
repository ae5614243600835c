"""Removes items from a YAML list and inserts new ones, in the style of their neighbours."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from anchorkit.configs.syntax.text import Splice
from anchorkit.configs.syntax.tree import Node

_BEFORE = re.compile(r" *(- +)?")
_AFTER = re.compile(r"(?P<comma>[ \t]*,)?[ \t]*(#[^\r\n]*)?(?P<end>\r\n|\r|\n|\Z)")
_COMMA = re.compile(r"[ \t]*,?[ \t]*")


def remove_items(listed: Node, positions: Collection[int]) -> list[Splice]:
    """An item that has its lines to itself goes with them, and so with its comment."""
    text, items = listed.source.text, listed.value
    last_kept = max((i for i in range(len(items)) if i not in positions), default=-1)
    splices: list[Splice] = []
    for position in sorted(positions):
        item = items[position]
        before, after = _line_before(item), _AFTER.match(text, item.end)
        if before is not None and after:
            start, end = item.start - len(before), after.end()
        else:
            comma = _COMMA.match(text, item.end)
            start, end = item.start, comma.end() if comma else item.end
            if position > last_kept >= 0 and _COMMA.fullmatch(text, items[position - 1].end, start):
                start = items[position - 1].end
        if splices and start < splices[-1].end:
            start = min(start, splices.pop().start)
        splices.append(Splice(start, end, ""))
    return splices


def insert_before(listed: Node, item: Node, new: Sequence[tuple[str, str]]) -> Splice:
    """`new` holds the text and the comment of each item. Within a line, comments are left out."""
    before = _line_before(item)
    if before is None:
        return Splice(item.start, item.start, "".join(f"{text}, " for text, _ in new))
    comma = "," if listed.style == "flow" else ""
    lines = (f"{before}{text}{comma}" + (note and f"  # {note}") for text, note in new)
    start = item.start - len(before)
    return Splice(start, start, "".join(line + item.source.newline for line in lines))


def replace_item(item: Node, text: str, note: str) -> Splice:
    """The comment at the end of the item's line, if it ends the line, becomes `note`."""
    if after := _AFTER.match(item.source.text, item.end):
        return Splice(item.start, after.start("end"), f"{text}{after['comma'] or ''}  # {note}")
    return Splice(item.start, item.end, text)


def _line_before(item: Node) -> str | None:
    """The indent and dash before an item that starts its line. None if it does not."""
    before = item.source.text[item.start - item.source.column(item.start) : item.start]
    return before if _BEFORE.fullmatch(before) else None
