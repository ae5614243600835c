"""The text format of protocol buffers, read without a schema, as a tree of nodes."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import Node
from anchorkit.errors import ConfigError
from anchorkit.files import MAX_DEPTH

_BLANK = re.compile(r"(?:\s+|#[^\r\n]*)*")
_NAME = re.compile(r"[A-Za-z_]\w*|\[[\w./ ]+\]", re.ASCII)
_WORD = re.compile(r"[\w.+-]+", re.ASCII)
_STRING = re.compile(r"""(["'])((?:(?!\1)[^\\\r\n]|\\.)*)\1""")
_INTEGERS = {16: r"[-+]?0x[\da-f]+", 8: r"[-+]?0[0-7]+", 10: r"[-+]?\d+"}
_FLOAT = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)f?", re.IGNORECASE)
_CLOSERS = {"{": "}", "<": ">"}
_LONGEST_NUMBER = 100


@dataclass(eq=False, kw_only=True)
class Field(Node):
    """The value of a field. `span` also covers its name, and the comma or semicolon after it."""

    name: str
    span: tuple[int, int]


def parse_text_proto(source: ConfigText) -> Node:
    """A message is a list of `Field`s in the style "block". A list in brackets is "flow"."""
    return Node(_Parser(source).fields(None, 0), source, 0, len(source.text), "block")


def is_message(node: Node) -> bool:
    return node.style == "block"


class _Parser:
    def __init__(self, source: ConfigText) -> None:
        self.source, self.text = source, source.printable
        self.offset = self.token_end = 0
        self._pass(0)

    def fields(self, opened: int | None, depth: int) -> list[Field]:
        """Up to the bracket that closes the one at `opened`, or else to the end of the text."""
        fields = []
        while not (opened is not None and self._take(_CLOSERS[self.text[opened]])):
            if self.offset < len(self.text):
                fields.append(self._field(depth))
            elif opened is None:
                break
            else:
                raise self._error(opened, "this bracket is never closed")
        return fields

    def _field(self, depth: int) -> Field:
        start = self.offset
        name = self._need(_NAME, "the name of a field")[0]
        if not self._take(":") and not self.text.startswith(("{", "<", "["), self.offset):
            raise self._error(start, f"expected a colon or a brace after {name[:60]}")
        node = self._list(depth) if self.text.startswith("[", self.offset) else self._value(depth)
        self._take(",;")
        span = (start, self.token_end)
        return Field(
            node.value, self.source, node.start, node.end, node.style, name=name, span=span
        )

    def _list(self, depth: int) -> Node:
        start = self.offset
        items: list[Node] = []
        self._take("[")
        while not self._take("]"):
            if items and not self._take(","):
                raise self._unexpected("a comma or ]")
            items.append(self._value(depth))
        return Node(items, self.source, start, self.token_end)

    def _value(self, depth: int) -> Node:
        start = self.offset
        if self._take("{<"):
            if depth >= MAX_DEPTH:
                raise self._error(start, f"nested over {MAX_DEPTH} levels deep")
            return Node(self.fields(start, depth + 1), self.source, start, self.token_end, "block")
        pieces = []
        while self.text.startswith(("'", '"'), self.offset):
            pieces.append(self._need(_STRING, "a closing quote on the same line")[2])
        value = "".join(pieces) if pieces else _scalar(self._need(_WORD, "a value")[0])
        return Node(value, self.source, start, self.token_end)

    def _take(self, marks: str) -> bool:
        if is_next := self.text.startswith(tuple(marks), self.offset):
            self._pass(self.offset + 1)
        return is_next

    def _need(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        if not (match := pattern.match(self.text, self.offset)):
            raise self._unexpected(what)
        self._pass(match.end())
        return match

    def _pass(self, token_end: int) -> None:
        blank = _BLANK.match(self.text, token_end)
        assert blank
        self.token_end, self.offset = token_end, blank.end()

    def _unexpected(self, what: str) -> ConfigError:
        rest = self.text[self.offset : self.source.line_end(self.offset)][:30]
        found = repr(rest) if rest else "the end of the file"
        return self._error(self.offset, f"found {found}; expected {what}")

    def _error(self, offset: int, cause: str) -> ConfigError:
        place = f"{self.source.path}:{self.source.line(offset)}"
        return ConfigError(f"{place}: not a valid text protobuf: {cause}")


def _scalar(word: str) -> Any:
    """A number, or else the word itself: only a schema says if that is a flag or an enum."""
    if len(word) > _LONGEST_NUMBER:
        return word
    for base, pattern in _INTEGERS.items():
        if re.fullmatch(pattern, word, re.IGNORECASE):
            return int(word, base)
    match = _FLOAT.fullmatch(word)
    return _as_typed(float(match[1])) if match else word


def _as_typed(value: float) -> float:
    """A program that saves a message again writes 0.2 with a float32's digits: 0.20000000298."""
    short = float(f"{value:.7g}")
    with np.errstate(over="ignore"):
        stored = float(np.float32(short))
    return short if value in (stored, float(f"{stored:.12g}"), float(f"{stored:.9g}")) else value
