"""What the loss may do only when it runs eagerly on the CPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGES_FROM_BYTES = 2**22  # NumPy's threshold
_THREADS_FROM_ELEMENTS = 2**15  # torch's


def is_eager_cpu(tensor: Tensor) -> bool:
    """If so, a shape may depend on values, so that work that a mask would zero can be skipped.

    A GPU would have to stop for the host, and a graph cannot hold such a shape.
    """
    return not torch.compiler.is_compiling() and tensor.is_cpu


def large_buffer(
    like: Tensor, shape: Sequence[int], dtype: torch.dtype = torch.float32
) -> Tensor | None:
    """For an `out` argument: an empty tensor in huge pages, or None where they would not help.

    NumPy asks Linux for them and torch does not. Without them, the page faults of a new tensor take
    longer than most operations that fill it.
    """
    n_bytes = math.prod(shape) * dtype.itemsize if is_eager_cpu(like) else 0
    if n_bytes < _HUGE_PAGES_FROM_BYTES:
        return None
    return torch.from_numpy(np.empty(n_bytes, dtype=np.uint8)).view(dtype).view(shape)


def new_empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    buffer = large_buffer(like, shape, dtype)
    return like.new_empty(shape, dtype=dtype) if buffer is None else buffer


def run_in_numpy(formula: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a formula that takes tensors or arrays alike, in NumPy if the first argument is small.

    The time then goes into the calls themselves, and NumPy's cost less than half of torch's.
    No argument may need a gradient. Arrays in tuples are converted too, and nothing is copied.
    """
    if not is_eager_cpu(arguments[0]) or arguments[0].numel() >= _THREADS_FROM_ELEMENTS:
        return formula(*arguments)
    with np.errstate(all="ignore"):  # as in torch
        results = formula(*_converted(arguments, Tensor, Tensor.numpy))
    return _converted(results, np.ndarray, torch.from_numpy)


def _converted(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [_converted(item, kind, convert) for item in value])
    return convert(value) if isinstance(value, kind) else value
