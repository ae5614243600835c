"""Zip and tar files as trees, read in place. An archive's own path is its top folder."""

from __future__ import annotations

import io
import os
import posixpath
import tarfile
import zipfile
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import IO, Any, NamedTuple

from anchorkit.datasets import limits
from anchorkit.datasets.files.tree import Listing, Tree, is_junk, join
from anchorkit.datasets.formats import SUFFIXES
from anchorkit.errors import DatasetError
from anchorkit.files import MAX_DEPTH

_DECOMPRESSORS = {b"\x1f\x8b": "gzip", b"BZ": "bz2", b"\xfd7": "lzma"}
_KEPT_IN_MEMORY = (*SUFFIXES, ".yaml", ".yml", ".data", ".names")


class _Member(NamedTuple):
    size: int
    offset: int


def open_archive(path: str) -> Tree:
    tree = _Zip(path) if path.lower().endswith(".zip") else _Tar(path)
    try:
        with _as_dataset_error():
            tree.index()
    except DatasetError as error:
        tree.close()
        raise DatasetError(f"{tree.shown(path)}: {error}") from None
    return tree


@contextmanager
def _as_dataset_error() -> Iterator[None]:
    try:
        yield
    except (DatasetError, MemoryError):
        raise
    except Exception as error:  # each decompressor has errors of its own, with no common base
        raise DatasetError(f"the archive is damaged, cut short or locked ({error})") from None


class _Archive(Tree):
    on_disk = False

    def __init__(self, path: str) -> None:
        super().__init__()
        self._top = path
        self._members: dict[str, _Member] = {}
        self._children: dict[str, tuple[set[str], set[str]]] = {path: (set(), set())}
        self._budget = max(limits.ARCHIVE_FREE_BYTES, limits.ARCHIVE_RATIO * os.path.getsize(path))

    def is_folder(self, path: str) -> bool:
        return path in self._children

    def is_file(self, path: str) -> bool:
        return path in self._members

    def position(self, path: str) -> int:
        return self._members[path].offset

    def read(self, path: str, limit: int) -> bytes:
        limits.check_size(self._members[path].size, limit)
        with _as_dataset_error():
            return self._unpack(path, self._members[path].size)

    def head(self, path: str, size: int) -> bytes:
        try:
            with _as_dataset_error():
                return self._unpack(path, min(size, self._members[path].size))
        except DatasetError:
            return b""

    def open(self, path: str) -> IO[bytes]:
        # Whole, because a step back in a compressed stream unpacks it again from its start.
        return io.BytesIO(self.read(path, limits.DOCUMENT_BYTES))

    def _list(self, folder: str) -> Listing:
        files, folders = self._children.get(folder, ((), ()))
        return Listing([*files], [*folders])

    def _add(self, name: str, member: _Member) -> str | None:
        """Records a file, and returns its path unless it is junk."""
        parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
        if len(parts) > MAX_DEPTH:
            raise DatasetError(f"its folders nest past the limit of {MAX_DEPTH} levels")
        if not parts or any(map(is_junk, parts)):
            return None
        path = join(self._top, "/".join(parts))
        self._members[path] = member
        child, is_folder = path, False
        while True:
            folder, base = posixpath.split(child)
            known = folder in self._children
            self._children.setdefault(folder, (set(), set()))[is_folder].add(base)
            if known:
                return path
            child, is_folder = folder, True

    def _check(self, unpacked_bytes: int, n_members: int = 0) -> None:
        if unpacked_bytes > self._budget:
            raise DatasetError(
                f"it unpacks past the limit of {limits.ARCHIVE_RATIO} times its size; "
                "if you trust it, unpack it and pass the folder"
            )
        if n_members > limits.ARCHIVE_MEMBERS:
            raise DatasetError(f"it has more files than the limit of {limits.ARCHIVE_MEMBERS:,}")

    @abstractmethod
    def index(self) -> None: ...

    @abstractmethod
    def _unpack(self, path: str, size: int) -> bytes: ...


class _Zip(_Archive):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._zip: zipfile.ZipFile | None = None
        self._entries: dict[str, zipfile.ZipInfo] = {}

    def index(self) -> None:
        self._zip = zipfile.ZipFile(self._top)
        entries = self._zip.infolist()
        self._check(sum(entry.file_size for entry in entries), len(entries))
        for entry in entries:
            # Python unpacks the other methods with no bound on the size of the result.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise DatasetError("its compression is not deflate; unpack it and pass the folder")
            if not entry.filename.endswith(("/", "\\")):
                path = self._add(entry.filename, _Member(entry.file_size, entry.header_offset))
                if path is not None:
                    self._entries[path] = entry

    def _unpack(self, path: str, size: int) -> bytes:
        self._zip = self._zip or zipfile.ZipFile(self._top)
        with self._zip.open(self._entries[path]) as file:
            return file.read(size)

    def close(self) -> None:
        if self._zip is not None:
            self._zip.close()
            self._zip = None


class _Tar(_Archive):
    """A compressed tar can only be read from its start, so one pass keeps all the label files."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._stream: Any = None
        self._kept: dict[str, bytes] = {}

    def index(self) -> None:
        stream: Any = _LimitedStream(self._opened(), self)
        with tarfile.open(fileobj=stream, mode="r:") as tar:
            for count, entry in enumerate(tar, 1):
                self._check(entry.offset_data + entry.size, count)
                if not entry.isfile() or entry.issparse():
                    continue
                path = self._add(entry.name, _Member(entry.size, entry.offset_data))
                if path is not None and path.lower().endswith(_KEPT_IN_MEMORY):
                    self._kept.pop(path, None)
                    self._kept[path] = self.read(path, limits.DOCUMENT_BYTES)
        # tarfile takes a damaged header for the end; reading on checks the stream's checksum.
        while stream.read(limits.MIB):
            pass

    def _opened(self) -> Any:
        if self._stream is None:
            with open(self._top, "rb") as file:
                module = _DECOMPRESSORS.get(file.read(2), "io")
            self._stream = import_module(module).open(self._top, "rb")
        return self._stream

    def _unpack(self, path: str, size: int) -> bytes:
        if path in self._kept:
            return self._kept[path][:size]
        self._opened().seek(self._members[path].offset)
        data: bytes = self._stream.read(size)
        if len(data) < size:
            raise EOFError("it ends inside a file")
        return data

    def close(self) -> None:
        self._kept.clear()
        if self._stream is not None:
            self._stream.close()
            self._stream = None


class _LimitedStream:
    """A stream that will not be read past the archive's limit, whatever a header claims."""

    def __init__(self, stream: IO[bytes], archive: _Archive) -> None:
        self._stream, self._check = stream, archive._check
        self.tell, self.seek = stream.tell, stream.seek

    def read(self, size: int) -> bytes:
        self._check(self.tell() + size)
        return self._stream.read(size)
