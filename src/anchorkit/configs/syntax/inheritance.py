"""Configs that inherit from base files: reading them, and changing them in the named file alone."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

from anchorkit.configs.description import ConfigFile
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import Keys, Node, rewrite
from anchorkit.errors import ConfigError

MAX_BASES = 100


@dataclass(frozen=True)
class Outline(ConfigText):
    """Stands for a well-known base file that is not here, with only its values that matter."""


class ModuleReference(Node):
    """A base that a Python import names. Its value is the path, after `package::` if any."""

    @classmethod
    def at_span(cls, source: ConfigText, start: int, end: int) -> ModuleReference:
        module = source.text[start:end]
        names = module.lstrip(".").split(".")
        n_dots = len(module) - len(module.lstrip("."))
        folder = "../" * (n_dots - 1) if n_dots else f"{names.pop(0)}::"
        return cls(f"{folder}{'/'.join(names)}.py", source, start, end)


def reference_text(reference: Node, path: str) -> str:
    """What to write in place of `reference`, so that it leads to the relative `path`."""
    if not isinstance(reference, ModuleReference):
        return repr(path)
    parts = path.removesuffix(".py").split("/")
    names = [part for part in parts if part != ".."]
    if not all(name.isidentifier() for name in names):
        raise reference.error(f"Python cannot import {path}, so write the copy beside this file")
    return "." * (1 + len(parts) - len(names)) + ".".join(names)


@dataclass(frozen=True)
class Language:
    """How one family of configs is written.

    parse: a file's own values and those it inherits, given a function that loads its bases.
    locate: the base file that a reference names, its outline, or None to go on without it.
    override: the splice that sets the value at some keys, given a file's own values.
    """

    parse: Callable[[ConfigText, Callable[[Node | None], Node]], tuple[Node, Node]]
    locate: Callable[[Node], Path | Outline | None]
    override: Callable[[Node, Keys, Any], Splice]
    tuples: bool = False


class InheritedConfig:
    """A config and its bases. `own` holds the file's values, `tree` those that take effect."""

    def __init__(self, source: ConfigText, language: Language) -> None:
        self._language = language
        self._bases: list[ConfigText] = []
        self._references: list[Node] = []
        self.missing: list[Node] = []
        self.outlined: list[Node] = []
        self.own, self.tree = self._load(source, ())
        self.origin = ConfigFile(source, tuple(self._bases), tuple(self._references))

    def written_here(self, name: str) -> Node | None:
        """The top value called `name`, if the named file itself holds it."""
        node = self.own.get(name)
        return node if node and node.source is self.origin.source else None

    def distance(self, node: Node) -> int:
        """0 for a value of the named file. A base is further away than the files that name it."""
        sources = [self.origin.source, *self.origin.bases]
        return next((i for i, source in enumerate(sources) if source is node.source), len(sources))

    def _load(self, source: ConfigText, children: tuple[str, ...]) -> tuple[Node, Node]:
        line = (*children, os.path.realpath(source.path))

        def inherit(names: Node | None) -> Node:
            references = [names] if names else []
            if names and isinstance(names.value, list):
                references = names.value
            self._references += [] if children else references
            trees = filter(None, (self._load_base(reference, line) for reference in references))
            return reduce(merged, trees, Node({}, source, 0, 0, "computed"))

        own, base = self._language.parse(source, inherit)
        return own, merged(base, own)

    def _load_base(self, reference: Node, children: tuple[str, ...]) -> Node | None:
        if not isinstance(reference.value, str) or "\0" in reference.value:
            raise reference.unexpected("the path of a base config")
        if len(self._bases) + len(self.outlined) + len(self.missing) >= MAX_BASES:
            raise reference.error(f"over {MAX_BASES} base files")
        path = self._language.locate(reference)
        if path is None:
            self.missing.append(reference)
            return None
        if isinstance(path, Outline):
            self.outlined.append(reference)
            return self._load(path, children)[1]
        if os.path.realpath(path) in children:
            raise reference.error(f"{reference.value} inherits from itself through this line")
        self._bases.append(ConfigText.read(path))
        return self._load(self._bases[-1], children)[1]


def merged(base: Node | None, child: Node) -> Node:
    """Dicts merge key by key, unless the child's holds `_delete_`. Anything else is replaced."""
    if not (base and isinstance(base.value, dict) and isinstance(child.value, dict)):
        return child
    if child.at("_delete_"):
        return child
    values = {key: merged(base.value.get(key), node) for key, node in child.value.items()}
    return replace(child, value=base.value | values)


def changed(
    source: ConfigText, language: Language, changes: Sequence[tuple[Keys, Any]]
) -> ConfigText:
    """`source` with each value set: in place if it stands in this file, else by an override."""
    inherited = InheritedConfig(source, language)
    for keys, value in changes:
        if inherited.tree.at(*keys) != value:
            # Read again each time: one variable or alias may stand for several of the values.
            source = source.spliced(_splices(inherited, language, keys, value))
            inherited = InheritedConfig(source, language)
    for keys, value in changes:
        if inherited.tree.at(*keys) != value:
            raise ConfigError(
                f"{source.path}: {'.'.join(map(str, keys))} is tied to another value, so it cannot "
                "be changed; write it out in this file"
            )
    return source


def class_count_changes(
    tree: Node, under: Keys, old: Node | None, classes: int | None
) -> list[tuple[Keys, Any]]:
    """Changes that put `classes` in each `num_classes` below `under` that holds the `old` one."""
    if old is None or classes in (None, old.value):
        return []
    return [
        (keys, classes)
        for keys, node in tree.need(*under).walk(under)
        if keys[-1:] == ("num_classes",) and node.value == old.value
    ]


def _splices(
    inherited: InheritedConfig, language: Language, keys: Keys, value: Any
) -> Iterable[Splice]:
    holder = inherited.tree.get(*keys[:-1])
    node = holder and holder.child(keys[-1])
    if node and node.text and node.source is inherited.origin.source:
        return rewrite(node, value, tuples=language.tuples)
    # Lists do not merge, so one that holds the value must be repeated whole.
    cut = next((i for i, key in enumerate(keys) if isinstance(key, int)), len(keys))
    if cut < len(keys):
        for _, part in inherited.tree.need(*keys[:cut]).walk():
            if isinstance(part.source, Outline):
                raise ConfigError(
                    f"{inherited.origin.source.path}: the change needs a copy of {keys[cut - 1]} "
                    f"from {part.source.path}, which was not found; put that file in place, or "
                    "install its package"
                )
        whole = inherited.tree.at(*keys[:cut])
        reduce(lambda part, key: part[key], keys[cut:-1], whole)[keys[-1]] = value
        value = whole
    return [language.override(inherited.own, keys[:cut], value)]


def deepest_dict(own: Node, keys: Keys) -> tuple[Node, Keys]:
    """The last dict of the file's own on the way to `keys`, and the keys that are left."""
    child = own.get(keys[0])
    if len(keys) > 1 and child and isinstance(child.value, dict):
        return deepest_dict(child, keys[1:])
    return own, keys


def nested(keys: Keys, value: Any) -> Any:
    return reduce(lambda inner, key: {key: inner}, reversed(keys), value)
