"""Gets and sets the fields of a text protobuf, by the rules of `text_format.Merge`."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.text_proto import Field, is_message, parse_text_proto
from anchorkit.configs.syntax.tree import Node, literal, rewrite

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
