"""The text format of protocol buffers, read without a schema, as a tree of nodes."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np

from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import Node, literal, rewrite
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


_FLAGS = dict.fromkeys(("true", "True", "t", "1"), True)
_FLAGS |= dict.fromkeys(("false", "False", "f", "0"), False)


@dataclass(frozen=True)
class Message:
    """All the `parts` in which one message is written. With none, it is absent and false."""

    name: str
    parts: tuple[Node, ...]
    parent: Message | None = None

    @classmethod
    def parse(cls, source: ConfigText) -> Message:
        return cls("the file", (parse_text_proto(source),))

    def __bool__(self) -> bool:
        return bool(self.parts)

    @property
    def node(self) -> Node:
        """Where to report a fault in it."""
        return self.parent.node if self.parent is not None and not self else self.parts[-1]

    def fields(self, *names: str) -> list[Field]:
        """Those with one of the names, or else all."""
        return [f for part in self.parts for f in part.value if f.name in names or not names]

    def repeated(self, name: str) -> list[Node]:
        return [item for field in self.fields(name) for item in _items(field)]

    def messages(self, name: str) -> list[Message]:
        return [Message(name, (part,), self) for part in self.message(name).parts]

    def message(self, name: str) -> Message:
        for part in (parts := self.repeated(name)):
            if not is_message(part):
                raise part.unexpected(f"the fields of {name}, between braces")
        return Message(name, tuple(parts), self)

    def choice(self) -> Message:
        """What a message with just a `oneof` holds. The last one counts."""
        if not self.fields():
            raise self.node.error(f"{self.name} is {'empty' if self else 'missing'}")
        return self.message(self.fields()[-1].name)

    def get(self, name: str, default: Any) -> Node:
        """A field's last value, or else `default` in the place of the message."""
        fields, node = self.fields(name), self.node
        return fields[-1] if fields else Node(default, node.source, node.start, node.start)

    def flag(self, name: str, default: bool = False) -> bool:
        node = self.get(name, default)
        if str(node.value) not in _FLAGS:
            raise node.unexpected("true or false")
        return _FLAGS[str(node.value)]

    def require_known(self, names: Collection[str]) -> None:
        """A field with a slip in its name would else pass for one left at its default."""
        for field in self.fields():
            if field.name not in names:
                close = get_close_matches(field.name[:60], names, 1)
                hint = f"; did you mean {close[0]}?" if close else ""
                raise field.error(f"{self.name} has no field {field.name[:60]}{hint}")

    def update(self, values: Mapping[str, Any]) -> Iterator[Splice]:
        """Splices that set fields. A tuple is for a repeated field; an empty one takes it away."""
        added = []
        for name, value in values.items():
            if not (fields := self.fields(name)):
                added += [f"{name}: {_text(value)}"] if value != () else []
            elif isinstance(value, tuple):
                yield from _repeated(fields, list(value))
            elif fields[-1].value != value:
                yield Splice(fields[-1].start, fields[-1].end, _text(value))
        if added:
            yield self._with_fields(added)

    def _with_fields(self, lines: list[str]) -> Splice:
        if self.parent is not None and not self:
            return self.parent._with_fields([f"{self.name} {{ {' '.join(lines)} }}"])
        node, source = self.node, self.node.source
        closer = node.end - 1
        start = closer - source.column(closer)
        if (indent := source.text[start:closer]).strip():
            gap = "" if indent[-1].isspace() else " "
            return Splice(closer, closer, f"{gap}{' '.join(lines)} ")
        indent = _indent(node.value[-1]) if node.value else indent + "  "
        return Splice(start, start, "".join(indent + line + source.newline for line in lines))


def _items(field: Field) -> list[Node]:
    return field.value if isinstance(field.value, list) and not is_message(field) else [field]


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return f'"{value}"'
    return literal(list(value) if isinstance(value, tuple) else value)


def _repeated(fields: list[Field], values: list[float]) -> Iterator[Splice]:
    """Each place keeps its number of values and its style. The last takes what is left over."""
    for field in fields:
        count = len(values) if field is fields[-1] else len(_items(field))
        own, values = values[:count], values[count:]
        if not own and _items(field):
            yield _removed(field)
        elif isinstance(field.value, list):
            yield from rewrite(field, own)
        else:
            yield from rewrite(field, own[0])
            lines, end = [f"{field.name}: {_text(value)}" for value in own[1:]], field.span[1]
            if _is_alone(field):
                yield field.source.lines_after(end, (_indent(field) + line for line in lines))
            else:
                yield Splice(end, end, "".join(f" {line}" for line in lines))


def _removed(field: Field) -> Splice:
    """Takes its line too, if nothing else is on it. A comment beside it stays."""
    source, (start, end) = field.source, field.span
    before, after = _beside(field)
    if (before + after).strip():
        return Splice(start, end + len(after) - len(after.lstrip()), "")
    return Splice(start - len(before), source.line_starts[source.line(end)], "")


def _beside(field: Field) -> tuple[str, str]:
    source, (start, end) = field.source, field.span
    before = source.text[start - source.column(start) : start]
    return before, source.text[end : source.line_end(end)]


def _is_alone(field: Field) -> bool:
    before, after = _beside(field)
    return not (before + after.partition("#")[0]).strip()


def _indent(field: Field) -> str:
    return re.split(r"\S", _beside(field)[0], maxsplit=1)[0]
