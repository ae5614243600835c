"""Arrays that are filled while a file is read, so that their length is not known at first."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def with_room(array: NDArray[Any], n: int, axis: int = 0) -> NDArray[Any]:
    """`array` if its `axis` is at least `n` long, and else a longer copy that goes on with zeros.

    The system gives no memory to the spare part until it is written.
    """
    if n <= array.shape[axis]:
        return array
    shape = [*array.shape]
    shape[axis] = max(n, 2 * shape[axis])
    longer = np.zeros(shape, array.dtype)
    longer[tuple(map(slice, array.shape))] = array
    return longer
