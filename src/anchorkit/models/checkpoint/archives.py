"""The two containers that `torch.save` writes, and the small tensors in them."""

from __future__ import annotations

import io
import math
import mmap
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias, cast

import numpy as np

from anchorkit.errors import ModelError
from anchorkit.geometry.arrays import Floats
from anchorkit.models.checkpoint.pickles import MAX_BYTES, Call, read_pickle

MAX_TENSOR_VALUES = 4096

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_COUNT_BYTES = 8
_STORAGE_TYPES = {
    "DoubleStorage": "f8",
    "FloatStorage": "f4",
    "HalfStorage": "f2",
    "BFloat16Storage": "u2",
    "LongStorage": "i8",
    "IntStorage": "i4",
    "ShortStorage": "i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "u1",
}


class Tensor(NamedTuple):
    """Where a tensor's values lie. `offset` and `steps` count values, not bytes."""

    key: str
    storage_type: str
    offset: int
    shape: tuple[int, ...]
    steps: tuple[int, ...]


def as_tensor(value: object) -> Tensor | None:
    """The tensor or parameter that `value` would have rebuilt, if any."""
    match value:
        case Call("_rebuild_parameter", (inner, *_)):
            value = inner
    match value:
        case Call(
            "_rebuild_tensor_v2",
            (("storage", Call(kind), str(key), *_), offset, tuple(shape), tuple(steps), *_),
        ) if kind in _STORAGE_TYPES and len(shape) == len(steps) <= 8:
            if all(isinstance(n, int) and 0 <= n < 2**40 for n in (offset, *shape, *steps)):
                return Tensor(key, kind, offset, shape, steps)
    return None


class ZipArchive:
    """The format since torch 1.6, and TorchScript's: a pickle, and a file for each storage."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "data.pkl" not in self._members:
            raise ModelError("a zip archive, but not one that torch wrote; unpack it")
        self.byte_order = ">" if self.member("byteorder") == b"big" else "<"

    def member(self, name: str) -> bytes:
        """Empty if there is none."""
        if (info := self._members.get(name)) is None:
            return b""
        if info.file_size > MAX_BYTES:
            raise ModelError(f"its part {name[:40]!r} is over {MAX_BYTES >> 20} MiB")
        # zipfile bounds what it unpacks at once only for these two.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ModelError("the archive is compressed in a way that torch cannot read")
        if info.flag_bits & 1:
            raise ModelError("the archive is encrypted")
        with _zip_errors(), self._archive.open(info) as file:
            return file.read(info.file_size)

    def load(self, name: str = "data") -> Any:
        return read_pickle(io.BytesIO(self.member(f"{name}.pkl"))).value

    def storage(self, key: str, name: str = "data") -> bytes:
        return self.member(f"{name}/{key}")


class LegacyArchive:
    """The older format: five pickles, then each storage after a count of its values."""

    byte_order = "<"

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        size = file.seek(0, io.SEEK_END)
        with mmap.mmap(file.fileno(), min(size, MAX_BYTES), access=mmap.ACCESS_READ) as start:
            stream = cast(IO[bytes], start)
            if read_pickle(stream).value != _LEGACY_MAGIC:
                raise ModelError("a pickle, but not one that torch wrote")
            _version, _system, self._content, keys = (read_pickle(stream) for _ in range(4))
            self._spans = _legacy_spans(self._content.references, keys.value, stream.tell(), size)

    def member(self, name: str) -> bytes:
        return b""

    def load(self, name: str = "data") -> Any:
        return self._content.value

    def storage(self, key: str, name: str = "data") -> bytes:
        start, n_bytes = self._spans.get(key, (0, 0))
        self._file.seek(start)
        return self._file.read(min(n_bytes, MAX_BYTES))


Archive: TypeAlias = ZipArchive | LegacyArchive


@contextmanager
def open_archive(path: Path, zipped: bool) -> Iterator[Archive]:
    if not zipped:
        with path.open("rb") as file:
            yield LegacyArchive(file)
        return
    with _zip_errors():
        archive = zipfile.ZipFile(path)
    with archive:
        yield ZipArchive(archive)


def read_values(archive: Archive, tensor: Tensor, name: str = "data") -> Floats:
    """A small tensor of the pickle `name` as float64. No other storage is read."""
    if not 0 < math.prod(tensor.shape) <= MAX_TENSOR_VALUES:
        raise ModelError(f"its detection layer has a table of shape {tensor.shape}")
    dtype = np.dtype(archive.byte_order + _STORAGE_TYPES[tensor.storage_type])
    data = archive.storage(tensor.key, name)
    stored = np.frombuffer(data, dtype, count=len(data) // dtype.itemsize)
    index = tensor.offset + np.moveaxis(np.indices(tensor.shape), 0, -1) @ np.array(tensor.steps)
    if index.max() >= len(stored):
        raise _damaged()
    values = stored[index]
    if tensor.storage_type == "BFloat16Storage":  # the upper half of a float32
        values = (values.astype(np.uint32) << 16).view(np.float32)
    if not np.isfinite(values).all():
        raise ModelError("its anchors or strides are not finite; the training diverged")
    return values.astype(np.float64)


def _legacy_spans(
    references: list[Any], keys: object, position: int, file_size: int
) -> dict[str, tuple[int, int]]:
    """The start and length in bytes of each storage. They follow `position` in order of `keys`."""
    n_bytes = {}
    for reference in references:
        match reference:
            case ("storage", Call(kind), str(key), _, int(count), *_) if (
                kind in _STORAGE_TYPES and len(key) < 100 and 0 <= count <= file_size
            ):
                n_bytes[key] = count * np.dtype(_STORAGE_TYPES[kind]).itemsize
    if not isinstance(keys, list) or not all(isinstance(k, str) and k in n_bytes for k in keys):
        raise _damaged()
    spans = {}
    for key in keys:
        spans[key] = position + _LEGACY_COUNT_BYTES, n_bytes[key]
        position = sum(spans[key])
    if position > file_size:
        raise _damaged()
    return spans


@contextmanager
def _zip_errors() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError):
        raise _damaged() from None


def _damaged() -> ModelError:
    return ModelError("the checkpoint is cut short or damaged; copy or download it again")
