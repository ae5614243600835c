"""Folders and files behind one interface. Paths are absolute strings with forward slashes."""

from __future__ import annotations

import os
import unicodedata
from collections import deque
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import IO, TypeVar

from anchorkit.errors import DatasetError
from anchorkit.files import MAX_DEPTH, MIB

_Key = TypeVar("_Key")

_READ_BYTES = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_JUNK = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "node_modules", "site-packages"}
_JUNK |= {"lost+found", "System Volume Information"}


def is_junk(name: str) -> bool:
    """Whether a file or folder was left by a program rather than saved by a person."""
    return name[0] == "." or name[:2] == "~$" or name in _JUNK


def folded(name: str) -> str:
    """A name as Windows and macOS compare it, since datasets made there rely on that."""
    return (name if name.isascii() else unicodedata.normalize("NFC", name)).lower()


def _all_folded(names: list[str]) -> list[str]:
    return folded("/".join(names)).split("/") if names else []


def join(folder: str, name: str) -> str:
    return folder + name if folder.endswith("/") else f"{folder}/{name}"


def absolute(path: str) -> str:
    return os.path.abspath(path).replace(os.sep, "/")


class Listing:
    """The sorted names in one folder, without junk."""

    def __init__(self, files: list[str], folders: list[str]) -> None:
        self.files, self.folders = sorted(files), sorted(folders)
        self._by_stem: dict[tuple[str, ...], dict[str, str]] = {}
        self._by_name: dict[tuple[str, ...], dict[str, str]] = {}

    @cached_property
    def by_suffix(self) -> dict[str, list[str]]:
        """File names by their lower-case suffix, dot included."""
        suffix = self.files[0][self.files[0].rfind(".") :] if self.files else ""
        if suffix[:1] == "." and "/".join([*self.files, ""]).count(f"{suffix}/") == len(self.files):
            return {suffix.lower(): self.files}  # the usual large folder, without a loop
        groups: dict[str, list[str]] = {}
        for name in self.files:
            groups.setdefault(name[name.rfind(".") :].lower(), []).append(name)
        return groups

    def by_stem(self, suffixes: tuple[str, ...]) -> dict[str, str]:
        """File names by their folded stem. Of two with one stem, the earlier suffix wins."""
        if suffixes not in self._by_stem:
            names = [
                name for suffix in reversed(suffixes) for name in self.by_suffix.get(suffix, ())
            ]
            stems = _all_folded([name.rpartition(".")[0] for name in names])
            self._by_stem[suffixes] = dict(zip(stems, names, strict=True))
        return self._by_stem[suffixes]

    def by_name(self, suffixes: tuple[str, ...]) -> dict[str, str]:
        """The same files by their folded name too."""
        if suffixes not in self._by_name:
            names = [name for suffix in suffixes for name in self.by_suffix.get(suffix, ())]
            by_name = dict(zip(_all_folded(names), names, strict=True))
            self._by_name[suffixes] = self.by_stem(suffixes) | by_name
        return self._by_name[suffixes]


class Tree:
    """The disk. A read that fails raises `DatasetError` with the reason alone, not the path."""

    on_disk = True

    def __init__(self) -> None:
        self._listings: dict[str, Listing] = {}
        self._here = join(absolute("."), "")

    def listing(self, folder: str) -> Listing:
        """Empty where there is no such folder."""
        if folder not in self._listings:
            self._listings[folder] = self._list(folder)
        return self._listings[folder]

    def shown(self, path: str) -> str:
        """`path` for a message."""
        return os.path.normpath(path.removeprefix(self._here) or ".")

    @contextmanager
    def blamed(self, path: str) -> Iterator[None]:
        """Adds `path` to an error."""
        try:
            yield
        except DatasetError as error:
            raise DatasetError(f"{self.shown(path)}: {error}") from None

    def position(self, path: str) -> int:
        """Files are read fastest in the order of this key."""
        return 0

    def close(self) -> None:
        """Closes open files. A later read opens them again."""

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def is_file(self, path: str) -> bool:
        return os.path.isfile(path)

    def identity(self, path: str) -> str:
        """Equal for two paths to the same thing."""
        return absolute(os.path.realpath(path))

    def can_list(self, folder: str) -> bool:
        return os.access(folder, os.R_OK)

    @contextmanager
    def open(self, path: str, limit: int) -> Iterator[IO[bytes]]:
        try:
            with open(path, "rb") as file:
                check_size(os.fstat(file.fileno()).st_size, limit)
                yield file
        except OSError as error:
            raise DatasetError(f"cannot be read: {error.strerror}") from None

    def read(self, path: str, limit: int) -> bytes:
        with self.open(path, limit) as file:
            return file.read()

    def head(self, path: str, size: int) -> bytes:
        """The first `size` bytes, or none if the file cannot be read."""
        return _head(path, size)

    def heads(self, folder: str, names: Sequence[str], size: int) -> list[bytes]:
        """`head` for many files of one folder, whose path is then resolved only once."""
        if not (self.on_disk and os.open in os.supports_dir_fd and self.can_list(folder)):
            return [self.head(join(folder, name), size) for name in names]
        folder_fd = os.open(folder, os.O_RDONLY)
        try:
            return [_head(name, size, folder_fd) for name in names]
        finally:
            os.close(folder_fd)

    def _list(self, folder: str) -> Listing:
        files, folders = [], []
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.is_file(follow_symlinks=False):
                        files.append(entry.name)
                    elif os.path.isdir(entry.path):
                        folders.append(entry.name)
                    # Pipes and devices would block. A dead link stays, to be reported when read.
                    elif os.path.isfile(entry.path) or not os.path.exists(entry.path):
                        files.append(entry.name)
        except OSError:
            pass
        return Listing(
            [name for name in files if name[0] not in ".~" or not is_junk(name)],
            [name for name in folders if not is_junk(name)],
        )


def _head(path: str, size: int, folder_fd: int | None = None) -> bytes:
    try:
        fd = os.open(path, _READ_BYTES, dir_fd=folder_fd)
        try:
            return os.read(fd, size)
        finally:
            os.close(fd)
    except OSError:
        return b""


def in_reading_order(files: Sequence[tuple[_Key, Tree, str]]) -> Iterator[tuple[_Key, Tree, str]]:
    """So that a compressed archive is unpacked only once. It is closed again at the end."""
    try:
        yield from sorted(files, key=lambda file: file[1].position(file[2]))
    finally:
        for tree in {tree for _, tree, _ in files}:
            tree.close()


class WalkError(DatasetError):
    """A problem with the folders themselves, so no other way of reading them is tried."""


def walk(tree: Tree, top: str, closed: Container[str] = ()) -> Iterator[str]:
    """Every folder below `top`, each once, shallow ones first. Links are followed.

    The walk does not enter a folder in `closed`, which may grow while the walk goes on.
    """
    seen = {tree.identity(top)}
    waiting: deque[tuple[str, tuple[str, ...]]] = deque([(top, (*seen,))])
    while waiting:
        folder, above = waiting.popleft()
        if len(above) > MAX_DEPTH:
            shown = tree.shown(top)
            raise WalkError(f"{shown}: its folders nest past the limit of {MAX_DEPTH} levels")
        if not tree.can_list(folder):
            raise WalkError(f"{tree.shown(folder)}: no permission to look into this folder")
        yield folder
        for name in () if folder in closed else tree.listing(folder).folders:
            path = join(folder, name)
            real = tree.identity(path)
            if any(join(outer, "").startswith(join(real, "")) for outer in above):
                raise WalkError(
                    f"{tree.shown(path)}: this symbolic link leads back to a folder that holds it, "
                    "which makes a loop; remove it, or pass the labels folder itself"
                )
            if real not in seen:
                seen.add(real)
                waiting.append((path, (*above, real)))


def check_size(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise DatasetError(
            f"its size, {size_bytes:,} bytes, is past the limit of {limit_bytes // MIB:,} MiB"
        )
