"""Lets results show themselves in a notebook, though the code that draws them is a layer above."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar


class Displayable:
    to_html: ClassVar[Callable[[Any], str]]
    """Set by `anchorkit/__init__.py`, which may import every layer."""

    def _repr_html_(self) -> str:
        return Displayable.to_html(self)
