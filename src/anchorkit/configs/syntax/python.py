"""Python as a syntax tree. Nothing is ever compiled to code, or run."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from anchorkit.configs.syntax.text import ConfigText
from anchorkit.errors import ConfigError


def parse_python(source: ConfigText) -> ast.Module:
    try:
        with warnings.catch_warnings(), depth_checked(source):
            # Windows paths in strings are full of unknown escapes.
            warnings.simplefilter("ignore")
            return ast.parse(source.printable)
    except SyntaxError as error:
        line = error.lineno or 1
        raise ConfigError(f"{source.path}:{line}: not valid Python: {error.msg}") from None


@contextmanager
def depth_checked(source: ConfigText) -> Iterator[None]:
    try:
        yield
    except (RecursionError, MemoryError):
        raise ConfigError(f"{source.path}: nested too deep for a config") from None


def span(source: ConfigText, part: ast.expr | ast.stmt) -> tuple[int, int]:
    """Where `part` starts and ends in the text."""
    start = _offset(source, part.lineno, part.col_offset)
    return start, _offset(source, part.end_lineno or part.lineno, part.end_col_offset or 0)


def _offset(source: ConfigText, line: int, n_bytes: int) -> int:
    """`ast` counts columns in UTF-8 bytes."""
    start = source.line_starts[line - 1]
    if source.printable.isascii():
        return start + n_bytes
    return start + len(source.printable[start : start + n_bytes].encode()[:n_bytes].decode())
