"""Writes an edit, so that a failure at any point leaves every file as it was."""

from __future__ import annotations

import os
import shutil
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from uuid import uuid4

from anchorkit.configs.edit import Edit
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.errors import ConfigError, require_type


@dataclass(frozen=True)
class Written:
    """The files that `apply_edit` wrote, and the backups of the files that it replaced."""

    paths: tuple[Path, ...] = ()
    backups: tuple[Path, ...] = ()


def apply_edit(edit: Edit) -> Written:
    """Writes an edit to a temporary file, reads it back, and renames it into place.

    A file that is replaced is kept as NAME.bak, or NAME.bak.1 and so on. The new file gets its
    permissions. A symbolic link is followed.

    Args:
        edit: The result of `plan_edit`.

    Raises:
        ConfigError: If the file cannot be written, or if the config or one of its base files has
            changed since it was read. No file is changed then.

    Example:
        >>> config = ak.read_config("demo/model.yaml")
        >>> ak.apply_edit(ak.plan_edit(config, config.levels, output="copy.yaml")).paths[0].name
        'copy.yaml'
    """
    require_type("edit", edit, Edit, "the result of plan_edit")
    for source in (edit.origin.source, *edit.origin.bases):
        if ConfigText.read(source.path) != source:
            raise ConfigError(f"{source.path}: changed since it was read, so nothing was written")
    if edit.in_place and not edit.changed:
        return Written()
    path = edit.after.path
    try:
        backups = _replace(edit, Path(os.path.realpath(path)))
    except OSError as error:
        raise ConfigError(f"{path}: cannot be written: {error.strerror or error}") from None
    return Written((path,), backups)


def _replace(edit: Edit, target: Path) -> tuple[Path, ...]:
    exists = target.exists()
    if exists and not (target.is_file() and os.access(target, os.W_OK)):
        raise OSError("it is read-only or not a plain file")
    with ExitStack() as undo:
        draft = target.with_name(f".anchorkit-{uuid4().hex}.tmp")
        _create(draft, edit.after.to_bytes(), target if exists else None, undo)
        saved = ConfigText.from_bytes(edit.after.path, draft.read_bytes())
        edit.verify(replace(saved, home=edit.after.home))
        backups = (_back_up(target, undo),) if exists else ()
        os.replace(draft, target)
        undo.pop_all()
    return backups


def _back_up(path: Path, undo: ExitStack) -> Path:
    names = (path.with_name(f"{path.name}.bak{f'.{n}' if n else ''}") for n in count())
    backup = next(name for name in names if not os.path.lexists(name))
    _create(backup, path.read_bytes(), path, undo)
    return backup


def _create(path: Path, data: bytes, like: Path | None, undo: ExitStack) -> None:
    """A new file, with the owner and permissions of `like` before any of `data` is in it."""
    with path.open("xb") as file:
        undo.callback(path.unlink)
        if like:
            # Windows has no chown, and elsewhere only root may give a file away.
            with suppress(AttributeError, OSError):
                os.chown(path, like.stat().st_uid, like.stat().st_gid)
            shutil.copymode(like, path)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
