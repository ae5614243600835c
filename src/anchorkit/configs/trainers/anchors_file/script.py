"""The settings in the train.py beside an anchors file. The script is parsed, and never run."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator
from pathlib import Path

from anchorkit.configs.description import (
    Assumptions,
)
from anchorkit.configs.syntax.python import evaluate_settings, parse_python
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import UNKNOWN, Node
from anchorkit.errors import ConfigError

_MAX_SCRIPTS = 8
_SETTINGS = re.compile("anchors?_(path|mask)", re.IGNORECASE)


class Script:
    """A project's train.py. A setting is a variable, attribute, dict key or flag with its name.

    Forks often move the settings to a config.py, so that file is read first.
    """

    def __init__(self, source: ConfigText, assumed: Assumptions) -> None:
        self.source, self._assumed = source, assumed
        imports_config = re.search(r"^from +config +import", source.text, re.M)
        self._settings: dict[str, list[Node]] = {}
        for file in (*self._files("config.py" if imports_config else ""), source):
            in_order = sorted(_settings(parse_python(file)), key=lambda found: found[1].lineno)
            for name, node in evaluate_settings(file, in_order):
                self._settings.setdefault(_usual_name(name), []).append(node)

    def values(self, name: str) -> list[Node]:
        """The values of `name`, in order. Those known only by running are left out."""
        nodes = self._settings.get(name, [])
        return [node for node in nodes if all(n.value is not UNKNOWN for _, n in node.walk())]

    def get(self, name: str) -> Node | None:
        return self.last_of(name, self.values(name))

    def last_of(self, name: str, values: list[Node]) -> Node | None:
        if any(node.plain() != values[-1].plain() for node in values):
            self._assumed.append(
                f"{name} is set more than once; the value at {values[-1].place} is used."
            )
        return values[-1] if values else None

    def number(self, name: str, default: float) -> float:
        """The setting if it is a number or a truth value, and else `default`."""
        node = self.get(name)
        return float(node.value) if node and isinstance(node.value, int | float) else default

    def code_of(self, name: str) -> str:
        """The text of another file of the project. Empty if there is none."""
        return "".join(file.text for file in self._files(name))

    def _files(self, name: str) -> list[ConfigText]:
        path = self.source.path.parent / name
        return [ConfigText.read(path)] if os.path.isfile(path) else []


def find_script(folder: Path, assumed: Assumptions) -> Script | None:
    """The train*.py in `folder` or one above it, if it is one that loads an anchors file."""
    above = Path(os.path.normpath(folder / os.pardir))
    paths = [path for place in (folder, above) for path in sorted(place.glob("train*.py"))]
    paths.sort(key=lambda path: path.name != "train.py")
    for path in filter(os.path.isfile, paths[:_MAX_SCRIPTS]):
        source = ConfigText.read(path)
        if not _SETTINGS.search(source.text):
            continue
        try:
            return Script(source, assumed)
        except ConfigError as error:
            # Without masks there is little to lose, and old scripts are in Python 2.
            if "anchors_mask" in source.text:
                raise
            assumed.append(f"The script's settings are the usual ones ({error}).")
    return None


def _usual_name(name: str) -> str:
    """Forks write ANCHORS_MASK, anchor_masks and so on."""
    return re.sub(r"^anchors?_(mask|path)s?$", r"anchors_\1", name.lower())


def _assigned(target: ast.expr | None, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    match target, value:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Constant(str(name)), _:
            yield name, value
        case ast.Tuple(targets), ast.Tuple(values):
            for pair in zip(targets, values, strict=False):
                yield from _assigned(*pair)


def _settings(module: ast.Module) -> Iterator[tuple[str, ast.expr]]:
    for part in ast.walk(module):
        match part:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                yield from _assigned(target, value)
            case ast.Dict(keys, values):
                for pair in zip(keys, values, strict=True):
                    yield from _assigned(*pair)
            case ast.Call(
                ast.Attribute(_, "add_argument"), [*_, ast.Constant(str(flag))], keywords
            ):
                name = flag.lstrip("-").replace("-", "_")
                yield from ((name, word.value) for word in keywords if word.arg == "default")
