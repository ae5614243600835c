"""Gives a node a new value by changing as few characters as possible."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import cycle, pairwise
from typing import Any

import numpy as np

from anchorkit.configs.syntax.text import Splice
from anchorkit.configs.syntax.tree import Node, side_px
from anchorkit.geometry.arrays import Floats

_COMMENT = re.compile(r"[ \t]*#[^\r\n]*\s*")


def plain_numbers(anchors: Floats) -> list[list[float]]:
    """(A, 2) as lists, with whole numbers as ints."""
    return [[int(side) if side.is_integer() else side for side in wh] for wh in anchors.tolist()]


def plain_lists(values: Any) -> Any:
    """Nested tuples as nested lists, which is how a `Node` holds them."""
    return [plain_lists(item) for item in values] if isinstance(values, tuple | list) else values


def in_units(anchors_px: Floats, unit_wh: tuple[int, int], old: Node) -> list[float]:
    """w, h, w, h, ... in units of `unit_wh` pixels. A side that `old` holds keeps its digits."""
    numbers = [node.value for _, node in old.walk() if type(node.value) in (int, float)]
    kept = {(unit, side_px(n, unit)): n for n in numbers if n for unit in unit_wh}
    return [
        kept.get((unit, side), side if unit == 1 else float(f"{side / unit:.15g}"))
        for side, unit in zip(anchors_px.ravel().tolist(), cycle(unit_wh))
    ]


def literal(value: Any, *, tuples: bool = False) -> str:
    """Numbers in nested lists, as YAML, JSON and Python read them. `tuples`: pairs as (a, b)."""
    if value is None:
        return "None"
    if not isinstance(value, list):
        return np.format_float_positional(float(value), trim="-")
    items = ", ".join(literal(item, tuples=tuples) for item in value)
    return (
        f"({items})"
        if tuples and len(value) == 2 and not isinstance(value[0], list)
        else f"[{items}]"
    )


def rewrite(node: Node, value: Any, *, tuples: bool = False) -> Iterator[Splice]:
    """Splices that make `node` hold `value`, a number or nested lists of them. Comments stay."""
    if node.plain() == value:
        return
    is_list = isinstance(value, list) and isinstance(node.value, list) and node.value
    if not is_list or node.style == "computed":
        yield Splice(node.start, node.end, literal(value, tuples=tuples))
        return
    items: list[Node] = node.value
    for item, item_value in zip(items, value, strict=False):
        yield from rewrite(item, item_value, tuples=tuples)
    if extra := [literal(item, tuples=tuples) for item in value[len(items) :]]:
        yield _added_lines(node, extra) if node.style == "block" else _added_items(node, extra)
    elif len(value) < len(items):
        start, end = items[len(value) - 1].end, items[-1].end
        # A Python tuple of one item needs its comma.
        comma = "," if len(value) == 1 and node.text.startswith("(") else ""
        comma = "" if node.source.text[end : node.end].lstrip().startswith(",") else comma
        yield Splice(start, end, comma + "".join(_COMMENT.findall(node.source.text[start:end])))


def _added_lines(node: Node, extra: list[str]) -> Splice:
    source, last = node.source, node.value[-1]
    indent = " " * source.column(source.text.rfind("-", 0, last.start))
    return source.lines_after(last.end, (f"{indent}- {item}" for item in extra))


def _added_items(node: Node, extra: list[str]) -> Splice:
    # The last two gaps, since flat lists are often spaced in pairs: 10,13,  16,30
    gaps = [node.source.text[a.end : b.start] for a, b in pairwise(node.value[-3:])]
    spacing = cycle([gap if re.fullmatch(r" *, *", gap) else ", " for gap in gaps] or [", "])
    end = node.value[-1].end
    return Splice(end, end, "".join(next(spacing) + item for item in extra))
