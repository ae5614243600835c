"""Lets one formula take NumPy arrays and torch tensors.

Most functions that the formulas need have the same name in both libraries. The rest are here.
"""

from __future__ import annotations

import math
import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from anchorkit.errors import AnchorkitError, argument

Array: TypeAlias = Any
"""A NumPy array or a torch tensor. A function returns the kind that it was given."""

Floats: TypeAlias = NDArray[np.floating[Any]]
Ints: TypeAlias = NDArray[np.integer[Any]]
Bools: TypeAlias = NDArray[np.bool_]

_MAX_EXPONENT = 80.0  # float32 overflows past exp(88.7)


def is_tensor(array: object) -> bool:
    """Whether `array` is a torch tensor. Does not import torch."""
    if isinstance(array, np.ndarray) or "torch" not in sys.modules:
        return False
    import torch

    return isinstance(array, torch.Tensor)


def namespace(array: Array) -> Any:
    """The module whose functions work on `array`."""
    if isinstance(array, np.ndarray) or not is_tensor(array):
        return np
    import torch

    return torch


def to_numpy(array: Array) -> NDArray[Any]:
    """`array` in host memory. NumPy has no bfloat16, so that becomes float32."""
    if not is_tensor(array):
        return np.asarray(array)
    is_bfloat16 = array.dtype == namespace(array).bfloat16
    return (array.float() if is_bfloat16 else array).numpy(force=True)


def astype(array: Array, dtype: Any) -> Array:
    return array.to(dtype) if is_tensor(array) else array.astype(dtype, copy=False)


def constant(values: Any, dtype: str, like: Array) -> Array:
    """Python numbers as an array of the kind of `like`, on its device."""
    if not is_tensor(like):
        return np.array(values, dtype=dtype)
    torch = namespace(like)
    return torch.tensor(values, dtype=getattr(torch, dtype), device=like.device)


def arange(count: int, like: Array) -> Array:
    """0 to `count` - 1, as an array of the kind of `like`, on its device."""
    if not is_tensor(like):
        return np.arange(count)
    return namespace(like).arange(count, device=like.device)


def permute(array: Array, axes: tuple[int, ...]) -> Array:
    return array.permute(axes) if is_tensor(array) else array.transpose(axes)


def detach(array: Array) -> Array:
    """`array` as a constant to the gradient."""
    return array.detach() if is_tensor(array) else array


def clip(array: Array, low: float | None = None, high: float | None = None) -> Array:
    if is_tensor(array):
        return array.clamp(low, high)
    # On a small array np.clip takes several times as long as these.
    array = array if low is None else np.maximum(array, low)
    return array if high is None else np.minimum(array, high)


def sigmoid(logits: Array) -> Array:
    if is_tensor(logits):
        return logits.sigmoid()
    return 1 / (1 + np.exp(np.minimum(-logits, _MAX_EXPONENT)))


def softmax(logits: Array) -> Array:
    """Over the first axis."""
    if is_tensor(logits):
        return logits.softmax(0)
    powers = np.exp(logits - logits.max(axis=0))
    return powers / powers.sum(axis=0)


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
