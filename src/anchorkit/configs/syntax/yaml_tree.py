"""YAML and JSON as a tree of nodes, and edits to it. Only plain scalars' tags are constructed."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from anchorkit.configs.syntax.inheritance import Language, deepest_dict, nested
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import UNKNOWN, Keys, Node
from anchorkit.errors import ConfigError
from anchorkit.files import MAX_DEPTH

_STANDARD = "tag:yaml.org,2002:"
_CONSTRUCTED = {_STANDARD + kind for kind in ("null", "bool", "int", "float")}
_EVAL = _STANDARD + "python/object/apply:eval"
_LONGEST_NUMBER = 100
_BEFORE = re.compile(r" *(- +)?")
_AFTER = re.compile(r"(?P<comma>[ \t]*,)?[ \t]*(#[^\r\n]*)?(?P<end>\r\n|\r|\n|\Z)")
_COMMA = re.compile(r"[ \t]*,?[ \t]*")


class Expression(NamedTuple):
    """The value of a node whose tag would make PyYAML call `eval` on `code`."""

    code: str


def parse_yaml(source: ConfigText, text: str | None = None) -> Node:
    """The file's top mapping. `text` stands in for the source's, at the same offsets."""
    try:
        root = yaml.compose(source.printable if text is None else text, yaml.SafeLoader)
        tree = Node({}, source, 0, 0, "block") if root is None else _Converter(source).convert(root)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = source.line(mark.index if mark else getattr(error, "position", 0))
        cause = getattr(error, "problem", None) or "a character that is not allowed"
        if opened := getattr(error, "context_mark", None):
            cause += f", in what starts on line {source.line(opened.index)}"
        raise ConfigError(f"{source.path}:{line}: not valid YAML: {cause}") from None
    except RecursionError:
        raise ConfigError(f"{source.path}: nested over {MAX_DEPTH} levels deep") from None
    if not isinstance(tree.value, dict):
        raise tree.unexpected("lines of the form key: value")
    return tree


def parse_json(source: ConfigText) -> Node:
    try:
        json.loads(source.printable)
    except json.JSONDecodeError as error:
        line = source.line(error.pos)
        raise ConfigError(f"{source.path}:{line}: not valid JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise ConfigError(f"{source.path}: nested too deep, or a number is too long") from None
    # JSON is YAML, but for its tabs, and the YAML parser says where each value stands.
    return parse_yaml(source, source.printable.replace("\t", " "))


class _Converter:
    def __init__(self, source: ConfigText) -> None:
        self.source = source
        self.constructor = yaml.constructor.SafeConstructor()
        # An alias gives the very node that it names, so that it is never expanded.
        self.convert = cache(self._convert)

    def _convert(self, node: yaml.Node) -> Node:
        start, end = node.start_mark.index, node.end_mark.index
        if isinstance(node, yaml.ScalarNode):
            # The span leaves out an &anchor, which must outlive a change of value.
            start = start if node.style else max(start, end - len(node.value))
            return Node(self._scalar(node), self.source, start, end)
        is_mapping = isinstance(node, yaml.MappingNode)
        value = self._mapping(node) if is_mapping else [self.convert(item) for item in node.value]
        if node.tag == _EVAL and isinstance(value, list) and len(value) == 1:
            end = end if getattr(node, "flow_style", False) else value[0].end
            return Node(Expression(str(value[0].value)), self.source, start, end, "computed")
        if getattr(node, "flow_style", False):
            return Node(value, self.source, start, end)
        # A block's own end mark lies past the comments that follow it.
        last = self.convert(node.value[-1][1] if is_mapping else node.value[-1])
        end = last.end if last.start >= start else end
        start = node.value[0][0].start_mark.index if is_mapping else start
        return Node(value, self.source, start, end, "block")

    def _mapping(self, node: yaml.Node) -> dict[str, Node]:
        own = {k.value: self.convert(v) for k, v in node.value if isinstance(k, yaml.ScalarNode)}
        if merged := own.pop("<<", None):
            for other in merged.value if isinstance(merged.value, list) else [merged]:
                own = dict(other.entries()) | own
        return own

    def _scalar(self, node: yaml.ScalarNode) -> Any:
        if node.tag not in _CONSTRUCTED or len(node.value) > _LONGEST_NUMBER:
            return UNKNOWN if "python/" in node.tag else node.value
        try:
            return self.constructor.construct_object(node)
        except (ValueError, LookupError):
            return node.value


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


def _parse(source: ConfigText, inherit: Callable[[Node | None], Node]) -> tuple[Node, Node]:
    own = parse_yaml(source)
    return own, inherit(own.get("_BASE_"))


def _locate(reference: Node) -> Path:
    path = reference.source.path.parent / os.path.expanduser(reference.value)
    if not os.path.isfile(path):
        raise reference.error(f"the base file {str(path)!r} does not exist")
    return path


def _override(own: Node, keys: Keys, value: Any) -> Splice:
    mapping, rest = deepest_dict(own, keys)
    source = own.source
    try:
        if mapping.style == "flow":
            start = source.text.index("{", mapping.start) + 1
            return Splice(start, start, flow_text(nested(rest, value))[1:-1] + ", ")
        lines = _block_lines(rest, value, " " * source.column(mapping.start))
        return source.lines_after(mapping.end, ["", *lines] if mapping is own else lines)
    except yaml.YAMLError:
        raise mapping.error(f"{keys[-1]} holds a Python tag; copy it into this file") from None


def _block_lines(keys: Keys, value: Any, indent: str) -> Iterator[str]:
    if len(keys) > 1:
        yield f"{indent}{keys[0]}:"
        yield from _block_lines(keys[1:], value, indent + "  ")
    elif isinstance(value, list) and isinstance(value[0], dict):
        yield f"{indent}{keys[0]}:"
        for item in value:
            yield f"{indent}  - {flow_text(item)[1:-1] if len(item) == 1 else flow_text(item)}"
    else:
        yield f"{indent}{keys[0]}: {flow_text(value)}"


def flow_text(value: Any) -> str:
    """A value as YAML on one line."""
    # Inside a list, because a scalar alone is followed by a line that ends the document.
    listed = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=math.inf)
    return listed.strip()[1:-1]


LANGUAGE = Language(_parse, _locate, _override)
"""YAML files that name their bases in `_BASE_`."""
