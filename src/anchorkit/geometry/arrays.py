"""Lets one formula take NumPy arrays and torch tensors.

Most functions that the formulas need have the same name in both libraries. The rest are here.
"""

from __future__ import annotations

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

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
