"""Checks of a caller's numeric arguments. `name` is the argument's name in Python."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anchorkit.errors import AnchorkitError, argument
from anchorkit.geometry.arrays import to_numpy


def number(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float:
    """`value` as a finite float from `low` to `high`, both included."""
    try:
        if low <= value <= high and math.isfinite(value):
            return float(value)
    except (TypeError, ValueError):
        pass
    span = f"from {low:g} to {high:g}" if high < math.inf else f"of at least {low:g}"
    raise AnchorkitError(f"{argument(name)} is {value!r}; expected a number {span}")


def whole_number(name: str, value: Any, low: int = 1, high: float = math.inf) -> int:
    if not number(name, value, low, high).is_integer():
        raise AnchorkitError(f"{argument(name)} is {value!r}; expected a whole number")
    return int(value)


def numbers(name: str, values: Any) -> np.ndarray[Any, np.dtype[np.float64]]:
    """A float64 copy of any array, tensor or nest of lists."""
    try:
        return np.array(to_numpy(values), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise AnchorkitError(f"{argument(name)} is not an array of numbers: {error}") from error


def per_level(name: str, value: Any, n_levels: int, low: float = 0.0) -> tuple[float, ...]:
    """One number for each level, from one for all or a list of them."""
    values = numbers(name, value)
    if values.shape not in ((), (n_levels,)):
        raise AnchorkitError(
            f"{argument(name)} is {value!r}; expected one number, or {n_levels}: one a level"
        )
    return tuple(number(name, each, low) for each in np.broadcast_to(values, n_levels).tolist())
