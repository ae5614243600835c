"""Reads what `torch.save` writes as plain data: its two containers, pickles and small tensors.

Imports and calls are recorded, never executed. `pickle.Unpickler` with a custom `find_class` is not
safe enough: a few bytes can make it reserve gigabytes for its memo, or overflow the C stack hashing
a nested key.
"""

from __future__ import annotations

import io
import math
import mmap
import pickletools
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any, NamedTuple, TypeAlias, cast

import numpy as np

from anchorkit.errors import ModelError
from anchorkit.geometry.arrays import Floats

# The largest stock model, YOLOv7-E6E with its average and optimiser, takes 1 MB and 360,000 steps.
MAX_BYTES = 16 << 20
MAX_STEPS = 2_000_000
MAX_NESTING = 500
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
_MAX_KEY_LENGTH = 1000
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_VALUES = frozenset(
    op.name
    for op in pickletools.opcodes
    if any(kind in op.name for kind in ("INT", "FLOAT", "STRING", "UNICODE", "BYTE"))
) | {"LONG", "LONG1", "LONG4"}


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """A class or function by its last name, what it was to be called with, and the state to set."""

    name: str
    args: Any = ()
    state: Any = None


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


class ZipArchive:
    """The format since torch 1.6, and TorchScript's: a pickle, and a file for each storage."""

    def __init__(self, file: IO[bytes]) -> None:
        with _zip_errors():
            self._archive = archive = zipfile.ZipFile(file)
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
        return read_pickle(io.BytesIO(self.member(f"{name}.pkl")))

    def storage(self, key: str, name: str = "data") -> bytes:
        return self.member(f"{name}/{key}")


class LegacyArchive:
    """The older format: five pickles, then each storage after a count of its values."""

    byte_order = "<"

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        size = file.seek(0, io.SEEK_END)
        with mmap.mmap(file.fileno(), min(size, MAX_BYTES), access=mmap.ACCESS_READ) as start:
            stream, references = cast(IO[bytes], start), list[Any]()
            if read_pickle(stream) != _LEGACY_MAGIC:
                raise ModelError("a pickle, but not one that torch wrote")
            _, _, self._content, keys = (read_pickle(stream, references) for _ in range(4))
            self._spans = _legacy_spans(references, keys, stream.tell(), size)

    def member(self, name: str) -> bytes:
        return b""

    def load(self, name: str = "data") -> Any:
        return self._content

    def storage(self, key: str, name: str = "data") -> bytes:
        start, n_bytes = self._spans.get(key, (0, 0))
        self._file.seek(start)
        return self._file.read(min(n_bytes, MAX_BYTES))


Archive: TypeAlias = ZipArchive | LegacyArchive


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


def read_pickle(stream: IO[bytes], references: list[Any] | None = None) -> Any:
    """The pickle that starts at the position of `stream`, which is left just after it.

    Objects become `Call`s, ordered dicts dicts and sets lists. An entry is left out unless its key
    is short text or a small integer. The result may hold cycles, and the same part many times.
    The persistent ids, which appear unchanged in it, are also added to `references`.
    """
    try:
        return _Machine([] if references is None else references).run(stream)
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        reason = str(error)[:100]
        raise ModelError(f"the checkpoint is cut short or damaged ({reason})") from None


class _Machine:
    def __init__(self, references: list[Any]) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.references = references

    def run(self, stream: IO[bytes]) -> Any:
        stack = self.stack
        memo: dict[int, Any] = {}
        argument: Any
        for opcode, argument, _ in islice(pickletools.genops(stream), MAX_STEPS):
            name = opcode.name
            if name in ("LONG_BINPUT", "BINPUT", "MEMOIZE"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name in ("BINGET", "LONG_BINGET"):
                stack.append(memo[argument])
            elif name in _VALUES:
                stack.append(argument)
            elif name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            elif name == "STOP":
                return stack.pop()
            else:
                self.step(name, argument)
        raise ModelError(f"its pickle has over {MAX_STEPS:,} steps, far more than a detector's")

    def step(self, name: str, argument: Any) -> None:
        stack = self.stack
        match name:
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                callee, args, *_ = self.pop(3 if name == "NEWOBJ_EX" else 2)
                called = callee.name if isinstance(callee, Call) else ""
                stack.append({} if called == "OrderedDict" else Call(called, args))
            case "MARK":
                self.marks.append(len(stack))
                if len(self.marks) > MAX_NESTING:
                    raise ModelError(f"its pickle is nested over {MAX_NESTING} deep")
            case "TUPLE" | "FROZENSET":
                stack.append(tuple(self.pop_marked()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self.pop(int(name[-1]))))
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "SETITEM" | "SETITEMS":
                self.set_items(self.pop(2) if name == "SETITEM" else self.pop_marked())
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self.pop(1) if name == "APPEND" else self.pop_marked()
                if isinstance(stack[-1], list):
                    stack[-1].extend(items)
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Call):
                    stack[-1].state = state
            case "BINPERSID":
                self.references.append(stack[-1])
            case "GLOBAL":
                stack.append(Call(argument.rpartition(" ")[2]))
            case "STACK_GLOBAL":
                last_name = self.pop(2)[1]
                stack.append(Call(last_name if isinstance(last_name, str) else ""))
            case "POP":
                stack.pop()
            case "POP_MARK":
                self.pop_marked()
            case "PROTO" | "FRAME":
                pass
            case _:
                raise ModelError(f"its pickle uses {name}, which torch does not write")

    def pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def pop_marked(self) -> list[Any]:
        start = self.marks.pop()
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def set_items(self, items: list[Any]) -> None:
        if isinstance(target := self.stack[-1], dict):
            pairs = zip(items[::2], items[1::2], strict=True)
            target.update([pair for pair in pairs if _is_key(pair[0])])


def _is_key(key: object) -> bool:
    """Whether it hashes and compares in bounded time, and cannot be made to collide."""
    if isinstance(key, str):
        return len(key) <= _MAX_KEY_LENGTH
    return isinstance(key, int) and 0 <= key < 2**32
