"""YAML that inherits through `_BASE_`, as that of PaddleDetection and Detectron2 does."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from anchorkit.configs.syntax.inheritance import Language, deepest_dict, nested
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import Keys, Node
from anchorkit.configs.syntax.yaml_tree import parse_yaml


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
            return Splice(start, start, _flow(nested(rest, value))[1:-1] + ", ")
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
        yield from (
            f"{indent}  - {_flow(item)[1:-1] if len(item) == 1 else _flow(item)}" for item in value
        )
    else:
        yield f"{indent}{keys[0]}: {_flow(value)}"


def _flow(value: Any) -> str:
    # Inside a list, because a scalar alone is followed by a line that ends the document.
    listed = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=math.inf)
    return listed.strip()[1:-1]


LANGUAGE = Language(_parse, _locate, _override)
