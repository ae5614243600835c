"""Checks of a caller's numeric arguments. `name` is the argument's name in Python."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anchorkit.errors import AnchorkitError, argument
from anchorkit.geometry.arrays import to_numpy

# torch raises RuntimeError where NumPy raises ValueError.
_NOT_A_NUMBER = (TypeError, ValueError, OverflowError, RuntimeError)


def number(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float:
    """`value` as a finite float from `low` to `high`, both included."""
    try:
        if low <= value <= high and math.isfinite(value):
            return float(value)
    except _NOT_A_NUMBER:
        pass
    span = f"from {low:g} to {high:g}" if high < math.inf else f"of at least {low:g}"
    raise AnchorkitError(f"{argument(name)} is {value!r}; expected a number {span}")


def whole_number(name: str, value: Any, low: int = 1, high: float = math.inf) -> int:
    """`value` as an int from `low` to `high`, both included."""
    try:
        if low <= value <= high and value == int(value) and not isinstance(value, bool):
            return int(value)
    except _NOT_A_NUMBER:
        pass
    span = f"from {low:,} to {high:,}" if high < math.inf else f"of at least {low:,}"
    raise AnchorkitError(f"{argument(name)} is {value!r}; expected a whole number {span}")


def real_array(name: str, values: Any, masked: float = math.nan) -> NDArray[Any]:
    """Any array, tensor or nested list of numbers. An array keeps its type and is not copied.

    The masked items of a masked array become `masked`.
    """
    try:
        array = to_numpy(values)
        # SQL drivers and data frames give Decimals and nullable columns as objects.
        array = array.astype(np.float64) if array.dtype.kind in "OSU" else array
    except _NOT_A_NUMBER as error:
        raise AnchorkitError(f"{argument(name)} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "fiub":
        raise AnchorkitError(f"{argument(name)} has the type {array.dtype}; expected real numbers")
    return np.where(values.mask, masked, array) if has_mask(values) else array


def has_mask(values: object) -> bool:
    """Whether `values` is a masked array. Does not import `numpy.ma`, which is slow to load."""
    return isinstance(values, np.ndarray) and hasattr(values, "mask")


def numbers(name: str, values: Any) -> NDArray[np.float64]:
    """A float64 copy of `real_array`."""
    return real_array(name, values).astype(np.float64)


def per_level(name: str, value: Any, n_levels: int, low: float = 0.0) -> tuple[float, ...]:
    """One number for each level, from one for all or a list of them."""
    values = numbers(name, value)
    if values.shape not in ((), (n_levels,)):
        raise AnchorkitError(
            f"{argument(name)} is {value!r}; expected one number, or {n_levels}: one per level"
        )
    return tuple(number(name, each, low) for each in np.broadcast_to(values, n_levels).tolist())
