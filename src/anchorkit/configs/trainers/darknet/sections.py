"""Splits a cfg into sections and options. Darknet drops all blanks, and a key's first copy wins."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import Node, comma_list

# Darknet has no trailing comments, but its number parsers stop at one, to the same effect.
_LINE = re.compile(
    r"(?<![^\r\n])[ \t]*(?:(?P<title>\[[^\r\n]*)|(?P<key>[^\s#;=][^\r\n=]*)=(?P<value>[^\r\n#;]*))"
)


@dataclass(eq=False)
class Section:
    kind: str
    title: Node
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)

    def get(self, key: str) -> Node | None:
        """The option as a list of comma-separated items."""
        span = self.spans.get(key)
        return comma_list(self.title.source, *span) if span else None

    def need(self, key: str) -> Node:
        if found := self.get(key):
            return found
        raise self.title.error(f"[{self.kind}] has no {key}=")

    def first(self, key: str) -> Node | None:
        found = self.get(key)
        return found and found.value[0]

    def number(self, key: str, default: float) -> float:
        found = self.first(key)
        return found.number(0) if found else default

    def whole(self, key: str, default: int, minimum: float = 1) -> int:
        found = self.first(key)
        return found.whole(minimum) if found else default

    def is_on(self, key: str) -> bool:
        return self.number(key, 0) >= 1


def parse_sections(source: ConfigText) -> list[Section]:
    """[net], then the layers."""
    sections: list[Section] = []
    for line in _LINE.finditer(source.text):
        if line["title"]:
            title = Node("".join(line["title"].split()), source, *line.span("title"))
            if not re.fullmatch(r"\[[\w-]+\]", title.value):
                raise title.unexpected("a [section] alone on its line, as Darknet needs it")
            sections.append(Section(title.value[1:-1], title))
        elif sections and line["value"].strip():
            sections[-1].spans.setdefault("".join(line["key"].split()), line.span("value"))
    if sections[0].kind not in ("net", "network"):
        raise sections[0].title.unexpected("[net] as the first section")
    return sections
