"""Finds attributes in a pickled torch module: eager, TorchScript or a state dict."""

from __future__ import annotations

from collections import deque
from typing import Any, TypeAlias

from anchorkit.models.checkpoint.archives import as_tensor
from anchorkit.models.checkpoint.pickles import Call
from anchorkit.models.model import is_number

Attributes: TypeAlias = dict[Any, Any]

_REGISTRIES = ("_buffers", "_parameters", "_modules")
_MAX_ROW = 256


def attributes(value: object) -> Attributes:
    """An object's state, or a dict itself. Empty for anything else."""
    state = value.state if isinstance(value, Call) else value
    return state if isinstance(state, dict) else {}


def member(owner: object, name: str) -> Any:
    """What `owner.name` would give, or None. `name` may have dots."""
    own = attributes(owner)
    for table in (own, *(attributes(own.get(registry)) for registry in _REGISTRIES)):
        if name in table:
            return table[name]
    first, dot, rest = name.partition(".")
    return member(member(own, first), rest) if dot else None


def descendants(root: object) -> list[Attributes]:
    """The attributes of `root` and of all that it holds by name, outermost first, each once."""
    found: dict[int, Attributes] = {}
    queue = deque([root])
    while queue:
        own = attributes(queue.popleft())
        if own and id(own) not in found:
            found[id(own)] = own
            queue.extend(own.values())
    return list(found.values())


def detection_layer(parts: list[Attributes]) -> Attributes | None:
    """The outermost part with a tensor `anchors` of shape (levels, A, 2)."""
    for part in parts:
        if _are_anchors(member(part, "anchors")):
            return part
        for key, value in part.items():
            if isinstance(key, str) and key.endswith(".anchors") and _are_anchors(value):
                prefix = key.removesuffix("anchors")
                names = [name for name in part if str(name).startswith(prefix)]
                return {name.removeprefix(prefix): part[name] for name in names}
    return None


def number_row(value: object) -> list[float] | None:
    """`value` if it is a short list of numbers."""
    if isinstance(value, (list, tuple)) and len(value) <= _MAX_ROW and all(map(is_number, value)):
        return list(value)
    return None


def number_rows(value: object) -> list[list[float]] | None:
    """`value` if it is a short list of short lists of numbers."""
    if not isinstance(value, (list, tuple)) or len(value) > _MAX_ROW:
        return None
    rows = [row for row in map(number_row, value) if row]
    return rows if len(rows) == len(value) else None


def _are_anchors(value: object) -> bool:
    tensor = as_tensor(value)
    return tensor is not None and len(tensor.shape) == 3 and tensor.shape[2] == 2
