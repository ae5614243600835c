"""What can be wrong with an input: errors stop the work, problems are reported beside a result."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import MappingProxyType, UnionType

FLAGS: ContextVar[Mapping[str, str]] = ContextVar("flags", default=MappingProxyType({}))
"""The running command's flag for each Python argument. Empty outside the command."""


class AnchorkitError(Exception):
    """Bad input. The message names the cause and, where there is one, the fix."""


class DatasetError(AnchorkitError):
    """Annotations that cannot be read, or that hold no usable box."""


class ConfigError(AnchorkitError):
    """A trainer's config that cannot be read or written."""


class ModelError(AnchorkitError):
    """A trained model that cannot be read or run."""


@dataclass(frozen=True, slots=True)
class Problem:
    """Something that was repaired, dropped or found wrong without stopping the work.

    `code` is a stable snake_case name for the kind. `line` counts from 1.
    """

    code: str
    message: str
    path: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        if self.path is None:
            return self.message
        place = self.path if self.line is None else f"{self.path}:{self.line}"
        return f"{place}: {self.message}"


def argument(name: str, value: object = None) -> str:
    """An argument as its user writes it: `resize="none"` in Python, `--resize none` in the command.

    Every message that names an argument gets the name from here.
    """
    flag = FLAGS.get().get(name)
    if value is None:
        return flag or name
    if flag:
        return flag if value is True else f"{flag} {_as_typed(value)}"
    return f'{name}="{value}"' if isinstance(value, str) else f"{name}={value}"


def _as_typed(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def listed(items: Iterable[str], at_most: int | None = None) -> str:
    """The items in a sentence: "a, b and c", or with a limit "a, b and 7 more"."""
    words = list(items)
    if at_most and len(words) > at_most:
        words[at_most:] = [f"{len(words) - at_most:,} more"]
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def require_type(name: str, value: object, kind: type | UnionType, expected: str) -> None:
    if not isinstance(value, kind):
        raise AnchorkitError(f"{argument(name)} is a {type(value).__name__}; expected {expected}")


def require_choice(
    name: str,
    value: object,
    choices: Collection[object],
    error: type[AnchorkitError] = AnchorkitError,
) -> None:
    # An array is not hashable, and would be compared item by item.
    if not isinstance(value, Hashable) or value not in tuple(choices):
        raise error(f"{argument(name)} is {value!r}; expected {', '.join(map(repr, choices))}")
