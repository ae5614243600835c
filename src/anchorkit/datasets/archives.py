"""Zip and tar files as trees, read in place. An archive's own path is its top folder."""

from __future__ import annotations

import io
import os
import posixpath
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import IO, Any, NamedTuple

from anchorkit.datasets.formats import SUFFIXES
from anchorkit.datasets.trees import Listing, Tree, check_size, is_junk, join
from anchorkit.errors import DatasetError
from anchorkit.files import (
    ARCHIVE_FREE_BYTES,
    ARCHIVE_MEMBERS,
    ARCHIVE_RATIO,
    DOCUMENT_BYTES,
    MAX_DEPTH,
    MIB,
)

_DECOMPRESSORS = {b"\x1f\x8b": "gzip", b"BZ": "bz2", b"\xfd7": "lzma"}
_KEPT_IN_MEMORY = (*SUFFIXES, ".yaml", ".yml", ".data", ".names")
"""A compressed tar can only be read from its start, so one pass keeps all the label files."""


class _Member(NamedTuple):
    size: int
    offset: int
    zip_entry: zipfile.ZipInfo | None = None


class Archive(Tree):
    on_disk = False

    def __init__(self, path: str) -> None:
        super().__init__()
        self._top, self._is_zip = path, path.lower().endswith(".zip")
        self._file: Any = None
        self._kept: dict[str, bytes] = {}
        self._members: dict[str, _Member] = {}
        self._children: dict[str, tuple[set[str], set[str]]] = {path: (set(), set())}
        self._budget = max(ARCHIVE_FREE_BYTES, ARCHIVE_RATIO * os.path.getsize(path))
        try:
            with self.blamed(path), _as_dataset_error():
                self._index_zip() if self._is_zip else self._index_tar()
        except DatasetError:
            self.close()
            raise

    def is_folder(self, path: str) -> bool:
        return path in self._children

    def is_file(self, path: str) -> bool:
        return path in self._members

    def identity(self, path: str) -> str:
        return path

    def can_list(self, folder: str) -> bool:
        return True

    def position(self, path: str) -> int:
        return self._members[path].offset

    @contextmanager
    def open(self, path: str, limit: int) -> Iterator[IO[bytes]]:
        check_size(self._members[path].size, limit)
        # Whole, because a step back in a compressed stream unpacks it again from its start.
        yield io.BytesIO(self._unpack(path, self._members[path].size))

    def head(self, path: str, size: int) -> bytes:
        with suppress(DatasetError):
            return self._unpack(path, min(size, self._members[path].size))
        return b""

    def close(self) -> None:
        self._kept.clear()
        if self._file is not None:
            self._file.close()
            self._file = None

    def _list(self, folder: str) -> Listing:
        files, folders = self._children.get(folder, ((), ()))
        return Listing([*files], [*folders])

    def _opened(self) -> Any:
        """The zip file, or the tar file's unpacked stream."""
        if self._file is None:
            module = import_module(_DECOMPRESSORS.get(super().head(self._top, 2), "io"))
            self._file = (
                zipfile.ZipFile(self._top) if self._is_zip else module.open(self._top, "rb")
            )
        return self._file

    def _unpack(self, path: str, size: int) -> bytes:
        if path in self._kept:
            return self._kept[path][:size]
        member = self._members[path]
        with _as_dataset_error():
            if member.zip_entry:
                with self._opened().open(member.zip_entry) as file:
                    return file.read(size)
            self._opened().seek(member.offset)
            if len(data := self._file.read(size)) < size:
                raise EOFError("it ends inside a file")
        return data

    def _index_zip(self) -> None:
        entries = self._opened().infolist()
        self._check(sum(entry.file_size for entry in entries), len(entries))
        for entry in entries:
            # Python unpacks the other methods with no bound on the size of the result.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise DatasetError("its compression is not deflate; unpack it and pass the folder")
            if not entry.filename.endswith(("/", "\\")):
                self._add(entry.filename, _Member(entry.file_size, entry.header_offset, entry))

    def _index_tar(self) -> None:
        stream: Any = _LimitedStream(self._opened(), self._check)
        with tarfile.open(fileobj=stream, mode="r:") as tar:
            for count, entry in enumerate(tar, 1):
                self._check(entry.offset_data + entry.size, count)
                if entry.isfile() and not entry.issparse():
                    path = self._add(entry.name, _Member(entry.size, entry.offset_data))
                    if path is not None and path.lower().endswith(_KEPT_IN_MEMORY):
                        self._kept.pop(path, None)
                        self._kept[path] = self.read(path, DOCUMENT_BYTES)
        # tarfile takes a damaged header for the end; reading on checks the stream's checksum.
        while stream.read(MIB):
            pass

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
                f"it unpacks past the limit of {ARCHIVE_RATIO} times its size; "
                "if you trust it, unpack it and pass the folder"
            )
        if n_members > ARCHIVE_MEMBERS:
            raise DatasetError(f"it has more files than the limit of {ARCHIVE_MEMBERS:,}")


class _LimitedStream:
    """A stream that will not be read past the archive's limit, whatever a header claims."""

    def __init__(self, stream: IO[bytes], check: Callable[[int], None]) -> None:
        self._stream, self._check = stream, check
        self.tell, self.seek = stream.tell, stream.seek

    def read(self, size: int) -> bytes:
        self._check(self.tell() + size)
        return self._stream.read(size)


@contextmanager
def _as_dataset_error() -> Iterator[None]:
    try:
        yield
    except (DatasetError, MemoryError):
        raise
    except Exception as error:  # each decompressor has errors of its own, with no common base
        raise DatasetError(f"the archive is damaged, cut short or locked ({error})") from None
