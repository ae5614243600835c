"""Values that remember where they were written, whatever the language of the file."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import cycle, pairwise
from typing import Any, Literal, TypeAlias

import numpy as np

from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.errors import ConfigError, Problem
from anchorkit.files import MAX_DEPTH, MAX_VALUES
from anchorkit.geometry.arrays import Floats

MAX_NUMBER = 1e9
MAX_ANCHORS = 1000

UNKNOWN = ...
"""The value of an expression that only running the config could give."""

Keys: TypeAlias = tuple[str | int, ...]
"""The way down to a value: mapping keys and list positions."""

Style: TypeAlias = Literal["flow", "block", "computed"]

_DECIMAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_COMMENT = re.compile(r"[ \t]*#[^\r\n]*\s*")
_LONGEST_QUOTE = 60


@dataclass(eq=False)
class Node:
    """A scalar, or a list or dict of nodes, and its span in `source`.

    `style` says how a list or dict is written: between brackets or commas (flow), an item to a
    line (block), or by an expression whose parts cannot be edited one by one (computed).
    """

    value: Any
    source: ConfigText = field(repr=False)
    start: int
    end: int
    style: Style = "flow"
    weight: int = field(init=False)
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        # Counted as if aliases and variables were written out, which bounds every later walk.
        children = [child for _, child in self.entries()]
        weight = 1 + sum(child.weight for child in children)
        self.measure(weight, 1 + max((child.depth for child in children), default=0))

    def measure(self, weight: int, depth: int) -> None:
        """Records how many values it holds, and how deep. Raises ConfigError past the limits."""
        self.weight, self.depth = weight, depth
        if self.weight > MAX_VALUES or self.depth > MAX_DEPTH:
            raise self.error(
                f"too large for a config: over {MAX_VALUES:,} values or {MAX_DEPTH} levels deep"
            )

    @property
    def text(self) -> str:
        return self.source.printable[self.start : self.end]

    @property
    def place(self) -> str:
        return f"{self.source.path}:{self.source.line(self.start)}"

    def entries(self) -> list[tuple[Any, Node]]:
        """(key or position, child) for each child. A scalar has none."""
        if isinstance(self.value, dict):
            return list(self.value.items())
        return list(enumerate(self.value)) if isinstance(self.value, list) else []

    def child(self, key: str | int) -> Node | None:
        if isinstance(self.value, dict):
            return self.value.get(key)
        is_item = isinstance(self.value, list) and isinstance(key, int)
        return self.value[key] if is_item and 0 <= int(key) < len(self.value) else None

    def walk(self, keys: Keys = ()) -> Iterator[tuple[Keys, Node]]:
        """This node and all below it, parents first."""
        yield keys, self
        for key, child in self.entries():
            yield from child.walk((*keys, key))

    def get(self, *keys: str | int) -> Node | None:
        """The node at `keys`, or None if it is absent or null."""
        if not keys:
            return None if self.value is None else self
        child = self.child(keys[0])
        return child and child.get(*keys[1:])

    def need(self, *keys: str | int) -> Node:
        if found := self.get(*keys):
            return found
        raise self.error(f"{'.'.join(map(str, keys))} is missing")

    def at(self, *keys: str | int) -> Any:
        """The plain value at `keys`, or None."""
        found = self.get(*keys)
        return found and found.plain()

    def mapped(self, change: Callable[[Node], Any]) -> Any:
        """Its value, with `change` made to each child."""
        if isinstance(self.value, dict):
            return {key: change(child) for key, child in self.value.items()}
        return list(map(change, self.value)) if isinstance(self.value, list) else self.value

    def plain(self) -> Any:
        return self.mapped(Node.plain)

    def items(self, what: str = "a list") -> list[Node]:
        if not (isinstance(self.value, list) and self.value):
            raise self.unexpected(what)
        return self.value

    def number(self, minimum: float = -MAX_NUMBER) -> float:
        # The second test is for NaN.
        if type(self.value) not in (int, float) or self.value != self.value:
            raise self.unexpected("a number")
        if self.value < minimum:
            raise self.unexpected(f"{minimum:,.15g} or more")
        if self.value > MAX_NUMBER:
            raise self.unexpected(f"at most {MAX_NUMBER:,.0f}")
        return float(self.value)

    def whole(self, minimum: float = 1) -> int:
        if not self.number(minimum).is_integer():
            raise self.unexpected("a whole number")
        return int(self.value)

    def positive(self) -> float:
        if self.number() <= 0:
            raise self.unexpected("a number above 0")
        return float(self.value)

    def number_at(self, key: str, default: float, minimum: float = 0) -> float:
        found = self.get(key)
        return found.number(minimum) if found else default

    def flag(self, key: str, default: bool) -> bool:
        found = self.get(key)
        if found and found.value not in (True, False):
            raise found.unexpected("True or False")
        return bool(found.value) if found else default

    def sides(self) -> list[float]:
        """The numbers in a flat list of anchors: w, h, w, h, ... They may be 0."""
        items = self.items("a list of anchors")
        if len(items) > 2 * MAX_ANCHORS:
            raise self.error(f"over {MAX_ANCHORS:,} anchors")
        return [item.number(0) for item in items]

    def flat_pairs(self, unit_wh: tuple[int, int] = (1, 1)) -> list[list[float]]:
        """Anchors written w, h, w, h, ... in units of `unit_wh` pixels, as pairs in pixels."""
        sides = self.sides()
        if len(sides) % 2:
            raise self.error(f"{len(sides)} numbers; expected a width and a height for each anchor")
        return [list(map(side_px, sides[i : i + 2], unit_wh)) for i in range(0, len(sides), 2)]

    def pairs(self, unit_wh: tuple[int, int] = (1, 1)) -> list[list[float]]:
        """As `flat_pairs`, for anchors written (w, h), (w, h), ..."""
        items = self.items("a list of (w, h) pairs")
        return [item.two_items().flat_pairs(unit_wh)[0] for item in items]

    def pair(self) -> list[float]:
        """Two numbers above 0."""
        return [item.positive() for item in self.two_items().value]

    def factor_range(self) -> tuple[float, float]:
        """The ends of a random factor, written as a pair, or as its greatest distance from 1."""
        if isinstance(self.value, list):
            return min(self.pair()), max(self.pair())
        return 1 - self.number(0), 1 + self.number(0)

    def two_items(self) -> Node:
        if len(self.items("a pair of numbers")) != 2:
            raise self.unexpected("a pair of numbers")
        return self

    def problem(self, code: str, message: str) -> Problem:
        return Problem(code, message, str(self.source.path), self.source.line(self.start))

    def error(self, message: str) -> ConfigError:
        return ConfigError(str(self.problem("", message)))

    def unexpected(self, what: str) -> ConfigError:
        found = repr(self.text[:_LONGEST_QUOTE])
        if self.value is UNKNOWN:
            return self.error(
                f"{found} is known only by running the config, which is never done; "
                f"write it out as {what}"
            )
        is_wide = "\N{FULLWIDTH COMMA}" in self.text
        hint = " (it has a full-width comma: type a plain one)" if is_wide else ""
        return self.error(f"found {found}{hint}; expected {what}")


def side_px(side: float, unit_px: int) -> float:
    """An anchor's side in pixels. A side of 0, which is reported as a problem, is taken as 1 px."""
    # A fraction of the input comes back with an error in its last digits.
    return (side if unit_px == 1 else float(f"{side * unit_px:.13g}")) or 1.0


def comma_list(source: ConfigText, start: int, end: int) -> Node:
    """The comma-separated items in a span. Those that are numbers, blanks aside, become floats."""
    items, offset = [], start
    for piece in source.text[start:end].split(","):
        first = offset + len(piece) - len(piece.lstrip(" \t"))
        word = piece.replace(" ", "").replace("\t", "")
        value = float(word) if len(word) < _LONGEST_QUOTE and _DECIMAL.fullmatch(word) else word
        items.append(Node(value, source, first, first + len(piece.strip(" \t"))))
        offset += len(piece) + 1
    return Node(items, source, items[0].start, items[-1].end)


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
    is_pair = len(value) == 2 and not isinstance(value[0], list)
    return f"({items})" if tuples and is_pair else f"[{items}]"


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


def rewritten(mapping: Node, values: dict[str, Any]) -> ConfigText:
    """The file in which each of these keys of `mapping` holds its new value."""
    splices = (each for key in values for each in rewrite(mapping.need(key), values[key]))
    return mapping.source.spliced(splices)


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
