"""The text format of protocol buffers, read without a schema, by the rules of `text_format.Merge`.

A message is a `Node` in the style "block" that lists its fields. A field is a `Node` that maps its
name to its value, and whose span also covers the comma or semicolon after it.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any

import numpy as np
from lark import Lark, Token, Tree, UnexpectedInput

from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import Node, literal, rewrite
from anchorkit.errors import ConfigError
from anchorkit.files import MAX_DEPTH, MAX_VALUES

_GRAMMAR = r"""
start: field*
field: NAME (":" value | ":"? list | message) ("," | ";")?
list: "[" (value ("," value)*)? "]"
?value: message | text | word
message: "{" field* "}" | "<" field* ">"
text: STRING+
word: WORD
NAME: /[A-Za-z_][A-Za-z0-9_]*|\[[\w.\/ ]+\]/
WORD: /[A-Za-z0-9_.+-]+/
STRING: /"([^"\\\r\n]|\\.)*"|'([^'\\\r\n]|\\.)*'/
%ignore /\s+|#[^\r\n]*/
"""
# For an error: the first of these that the parser would have taken.
_EXPECTED = {
    "COLON": "a colon or a brace after {last}",
    "WORD": "a value",
    "NAME": "the name of a field",
    "RSQB": "a comma or ]",
}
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
        fields = [_node(field, source) for field in _syntax_tree(source).children]
        return cls("the file", (Node(fields, source, 0, len(source.text), "block"),))

    def __bool__(self) -> bool:
        return bool(self.parts)

    @property
    def node(self) -> Node:
        """Where to report a fault in it."""
        return self.parent.node if self.parent is not None and not self else self.parts[-1]

    @property
    def names(self) -> list[str]:
        """The name of each field, in the order of the text."""
        return [name for part in self.parts for field in part.value for name in field.value]

    def get(self, name: str, default: Any) -> Node:
        """A field's last value, or else `default` in the place of the message."""
        fields, source, start = self._fields(name), self.node.source, self.node.start
        return fields[-1].value[name] if fields else Node(default, source, start, start)

    def flag(self, name: str, default: bool = False) -> bool:
        node = self.get(name, default)
        if str(node.value) not in _FLAGS:
            raise node.unexpected("true or false")
        return _FLAGS[str(node.value)]

    def repeated(self, name: str) -> list[Node]:
        return [item for field in self._fields(name) for item in _items(field.value[name])]

    def message(self, name: str) -> Message:
        for part in (parts := self.repeated(name)):
            if part.style != "block":
                raise part.unexpected(f"the fields of {name}, between braces")
        return Message(name, tuple(parts), self)

    def messages(self, name: str) -> list[Message]:
        return [Message(name, (part,), self) for part in self.message(name).parts]

    def choice(self) -> Message:
        """What a message with just a `oneof` holds. The last one counts."""
        if not self.names:
            holder = f"{self.parent.name} has no " if self.parent and not self else ""
            raise self.node.error(holder + self.name + " is empty" * bool(self))
        return self.message(self.names[-1])

    def require_known(self, known: Collection[str]) -> None:
        """A field with a slip in its name would else pass for one left at its default."""
        for name in self.names:
            if name not in known:
                close = get_close_matches(name[:60], known, 1)
                hint = f"; did you mean {close[0]}?" if close else ""
                raise self._fields(name)[0].error(f"{self.name} has no field {name[:60]}{hint}")

    def update(self, values: Mapping[str, Any]) -> Iterator[Splice]:
        """Splices that set fields. A tuple is for a repeated field; an empty one takes it away."""
        added = []
        for name, value in values.items():
            if not (fields := self._fields(name)):
                added += [f"{name}: {_text(value)}"] if value != () else []
            elif isinstance(value, tuple):
                yield from _repeated(name, fields, list(value))
            elif (old := self.get(name, None)).value != value:
                yield Splice(old.start, old.end, _text(value))
        if added:
            yield self._with_fields(added)

    def _fields(self, name: str) -> list[Node]:
        return [field for part in self.parts for field in part.value if name in field.value]

    def _with_fields(self, lines: list[str]) -> Splice:
        if self.parent is not None and not self:
            return self.parent._with_fields([f"{self.name} {{ {' '.join(lines)} }}"])
        node, source = self.node, self.node.source
        closer = node.end - 1
        start = closer - source.column(closer)
        if (indent := source.text[start:closer]).strip():
            gap = "" if indent[-1].isspace() else " "
            return Splice(closer, closer, f"{gap}{' '.join(lines)} ")
        indent = re.split(r"\S", _beside(node.value[-1])[0])[0] if node.value else indent + "  "
        return Splice(start, start, "".join(indent + line + source.newline for line in lines))


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", propagate_positions=True, keep_all_tokens=True)


def _syntax_tree(source: ConfigText) -> Tree[Token]:
    """Token by token, to refuse a huge text early, and to name a bracket that stays open."""

    def error(offset: int, cause: str) -> ConfigError:
        place = f"{source.path}:{source.line(offset)}"
        return ConfigError(f"{place}: not a valid text protobuf: {cause}")

    parser: Any = _parser().parse_interactive(source.printable)
    opened: list[Any] = []
    last: Any = ""
    try:
        for count, last in enumerate(parser.iter_parse()):
            opened = [*opened, last.start_pos] if last in ("{", "<") else opened
            opened = opened[:-1] if last in ("}", ">") else opened
            if count > MAX_VALUES or len(opened) > MAX_DEPTH:
                raise error(
                    last.start_pos, f"over {MAX_VALUES:,} tokens or {MAX_DEPTH} levels deep"
                )
        if opened and "NAME" in parser.accepts():
            raise error(opened[-1], "this bracket is never closed")
        return parser.feed_eof(Token("$END", "", len(source.text)))
    except UnexpectedInput as fault:
        offset = fault.pos_in_stream or 0
    rest = source.printable[offset : source.line_end(offset)][:30]
    expected = next(words for name, words in _EXPECTED.items() if name in parser.accepts())
    if expected == "a value" and rest.startswith(("'", '"')):
        expected = "a closing quote on the same line"
    found = repr(rest) if rest else "the end of the file"
    raise error(offset, f"found {found}; expected {expected.format(last=last[:60])}")


def _node(tree: Any, source: ConfigText) -> Node:
    value: Any = [_node(child, source) for child in tree.children if isinstance(child, Tree)]
    if tree.data == "field":
        value = {str(tree.children[0]): value[0]}
    elif tree.data == "text":
        value = "".join(piece[1:-1] for piece in tree.children)
    elif tree.data == "word":
        value = _scalar(str(tree.children[0]))
    span = tree.meta.start_pos, tree.meta.end_pos
    return Node(value, source, *span, "block" if tree.data == "message" else "flow")


def _scalar(word: str) -> Any:
    """A number, or else the word itself: only a schema says if that is a flag or an enum."""
    with suppress(ValueError):
        return int(word, 8 if re.fullmatch(r"[-+]?0\d+", word) else 0)
    try:
        value = float(word.lower().removesuffix("f"))
    except ValueError:
        return word
    # A program that saves a message again writes 0.2 with a float32's digits: 0.20000000298.
    short = float(f"{value:.7g}")
    with np.errstate(over="ignore"):
        stored = float(np.float32(short))
    return short if value in (stored, float(f"{stored:.12g}"), float(f"{stored:.9g}")) else value


def _items(node: Node) -> list[Node]:
    return node.value if isinstance(node.value, list) and node.style != "block" else [node]


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return f'"{value}"'
    return literal(list(value) if isinstance(value, tuple) else value)


def _repeated(name: str, fields: list[Node], values: list[float]) -> Iterator[Splice]:
    """Each place keeps its number of values and its style. The last takes what is left over."""
    for field in fields:
        old, source, (before, after) = field.value[name], field.source, _beside(field)
        count = len(values) if field is fields[-1] else len(_items(old))
        own, values = values[:count], values[count:]
        added = [f"{name}: {_text(value)}" for value in own[1:]]
        is_removed = not own and _items(old)
        if is_removed and (before + after).strip():
            # What stands beside it stays, also a comment.
            yield Splice(field.start, field.end + len(after) - len(after.lstrip()), "")
        elif is_removed:
            yield Splice(field.start - len(before), source.line_starts[source.line(field.end)], "")
        elif isinstance(old.value, list):
            yield from rewrite(old, own)
        else:
            yield from rewrite(old, own[0])
            if (before + after.partition("#")[0]).strip():
                yield Splice(field.end, field.end, "".join(f" {line}" for line in added))
            else:
                yield source.lines_after(field.end, (before + line for line in added))


def _beside(field: Node) -> tuple[str, str]:
    """The text before and after it on its line."""
    source, start, end = field.source, field.start, field.end
    before = source.text[start - source.column(start) : start]
    return before, source.text[end : source.line_end(end)]
