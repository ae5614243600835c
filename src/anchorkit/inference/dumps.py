"""Output tensors that were saved on a board."""

from __future__ import annotations

import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from anchorkit.errors import ModelError
from anchorkit.geometry.arrays import Array
from anchorkit.models.loader import errors_about

MAX_BYTES = 1 << 30
MAX_TENSORS = 64

_UNREADABLE = (
    *(ValueError, EOFError, MemoryError, OverflowError, RuntimeError, SyntaxError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def is_dump(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


def read_dumps(paths: Sequence[Path]) -> list[Array]:
    """Every array, in the order of the files and of each one's members. Nothing is unpickled."""
    arrays: list[Array] = []
    for path in paths:
        with errors_about(path):
            arrays += map(_checked, _load(path))
    return arrays


def _load(path: Path) -> list[object]:
    _check_size(path.stat().st_size, 1)
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return [content]
            members = content.zip.infolist()
            _check_size(sum(member.file_size for member in members), len(members))
            return list(content.values())
    except _UNREADABLE:
        raise ModelError(
            "cut short, or not arrays of numbers; save the outputs with "
            "`numpy.savez(path, *outputs)`. A pickled list is never loaded"
        ) from None


def _check_size(n_bytes: int, n_tensors: int) -> None:
    if n_bytes > MAX_BYTES or not 0 < n_tensors <= MAX_TENSORS:
        raise ModelError(f"expected 1 to {MAX_TENSORS} tensors, of {MAX_BYTES >> 30} GiB at most")


def _checked(array: object) -> Array:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiu":
        raise ModelError("it holds something other than arrays of numbers")
    if array.ndim < 2 or not array.size:
        raise ModelError(
            f"it holds an array of shape {array.shape}; reshape each output to the shape that the "
            "runtime reports before you save it"
        )
    if not np.isfinite(array).all():
        raise ModelError("it holds NaN or infinity, so the conversion or the input is wrong")
    return array.astype(array.dtype.newbyteorder("="), copy=False)
