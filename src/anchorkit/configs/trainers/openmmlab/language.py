"""mmengine's Python configs, which inherit through `_base_` or `read_base()`."""

from __future__ import annotations

import keyword
import os
import re
from collections.abc import Iterator
from functools import partial
from importlib.machinery import PathFinder
from itertools import chain
from pathlib import Path
from typing import Any

from anchorkit.configs.syntax.inheritance import Language, Outline, deepest_dict, nested
from anchorkit.configs.syntax.python import evaluate
from anchorkit.configs.syntax.text import Splice
from anchorkit.configs.syntax.tree import UNKNOWN, Keys, Node
from anchorkit.configs.trainers.openmmlab.stock import outline_of

_OPENING = re.compile(r"(?:dict\s*\(|\{)(?:\r?\n[ \t]*)?")


def _locate(reference: Node) -> Path | Outline | None:
    """A config copied out of its repository often lacks a base that has no bearing on anchors."""
    package, _, name = reference.value.rpartition("::")
    here = reference.source.path.parent
    folders = _package_folders(package, here) if package else [here]
    paths = (folder / (name + suffix) for folder in folders for suffix in ("", ".txt"))
    return next(filter(os.path.isfile, paths), None) or outline_of(reference.value)


def _package_folders(package: str, here: Path) -> Iterator[Path]:
    """Where a package keeps its configs: as it is installed, or in a checkout around `here`."""
    if not package.isidentifier():
        return
    # The finder looks at file names only: it imports nothing.
    spec = PathFinder.find_spec(package)
    installed = map(Path, (spec and spec.submodule_search_locations) or [])
    around = (folder / package for folder in (here.absolute(), *here.absolute().parents))
    for root in filter(os.path.isdir, chain(installed, around)):
        yield from (root / ".mim" / "configs", root, root.parent / "configs")


def _override(own: Node, keys: Keys, value: Any, *, tuples: bool) -> Splice:
    holder, rest = deepest_dict(own, keys)
    source = own.source
    if _holds_unknown(value):
        raise own.error(
            f"{keys[-1]} cannot be repeated here unless it is run; copy it into this file"
        )
    text = _python(nested(rest[1:], value), tuples)
    opening = _OPENING.match(source.text, holder.start)
    is_literal = holder is not own and holder.source is source and holder.style == "flow"
    if is_literal and opening and rest[0] not in holder.value:
        name = f"{rest[0]!r}: " if opening[0].startswith("{") else f"{rest[0]}="
        gap = opening[0][len(opening[0].rstrip()) :] or " "
        return Splice(opening.end(), opening.end(), f"{name}{text},{gap}")
    root, *way = keys[: len(keys) - len(rest) + 1]
    target = f"{root}" + "".join(f"[{key!r}]" for key in way)
    return source.lines_after(len(source.text.rstrip()), ["", f"{target} = {text}"])


def _holds_unknown(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return value is UNKNOWN or any(map(_holds_unknown, parts))


def _python(value: Any, tuples: bool) -> str:
    if isinstance(value, dict):
        texts = {key: _python(item, tuples) for key, item in value.items()}
        if all(key.isidentifier() and not keyword.iskeyword(key) for key in value):
            return f"dict({', '.join(f'{key}={text}' for key, text in texts.items())})"
        return f"{{{', '.join(f'{key!r}: {text}' for key, text in texts.items())}}}"
    if not isinstance(value, list):
        return ascii(value)
    items = ", ".join(_python(item, tuples) for item in value)
    # The transforms insist on tuples for sizes and ranges.
    is_pair = len(value) == 2 and all(isinstance(item, int | float) for item in value)
    return f"({items})" if tuples and is_pair else f"[{items}]"


LANGUAGE = Language(evaluate, _locate, partial(_override, tuples=True), tuples=True)
WITH_LISTS = Language(evaluate, _locate, partial(_override, tuples=False))
"""For scales and ratios, where two numbers are a list like any other."""
