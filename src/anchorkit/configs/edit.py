"""Plans the change that puts new anchors into a config, and writes it so that nothing is lost."""

from __future__ import annotations

import difflib
import os
import re
import shutil
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from uuid import uuid4

from anchorkit.configs.config import Config
from anchorkit.configs.description import ConfigFile, ReadOptions
from anchorkit.configs.read import read_text
from anchorkit.configs.syntax.inheritance import reference_text
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.trainers import module_for
from anchorkit.detector.anchors import Level, pairs
from anchorkit.errors import ConfigError, argument, require_type

_IDLE_NOTE = (
    "# anchorkit: stride {stride} is idle, as almost no box needs it. Its anchors, {anchors}, are "
    "not a mistake."
)
_IDLE_LINE = re.compile(
    r"(?<![^\r\n])[ \t]*# anchorkit: stride (\d{1,9}) is idle[^\r\n]*(\r\n?|\n|\Z)"
)


@dataclass(frozen=True)
class Edit:
    """A planned change to a config file, as `plan_edit` returns it. `apply_edit` writes it.

    Attributes:
        config: What the file will hold.
    """

    origin: ConfigFile = field(repr=False)
    after: ConfigText = field(repr=False)
    config: Config

    @property
    def files(self) -> dict[Path, bytes]:
        """The new bytes of each file."""
        return {self.after.path: self.after.to_bytes()}

    @property
    def changed(self) -> bool:
        return self.after.text != self.origin.source.text

    @property
    def in_place(self) -> bool:
        return self.after.path == self.origin.source.path

    @property
    def diff(self) -> str:
        """A unified diff to show, with plain line ends. Empty if nothing changes."""
        paths = str(self.origin.source.path), str(self.after.path)
        old, new = (each.printable.splitlines() for each in (self.origin.source, self.after))
        lines = difflib.unified_diff(old, new, *paths, n=1, lineterm="")
        return "".join(f"{line}\n" for line in lines)

    def verify(self, source: ConfigText) -> None:
        """Raises ConfigError unless `source` reads as planned."""
        planned, found = self.config, _read_back(source, self.config)
        if len(found.harmful_problems) > len(planned.harmful_problems):
            raise _misread(source, found.harmful_problems[0])
        if not found.detector.anchors.is_like(planned.detector.anchors):
            raise _misread(source, "write the anchors out in this file, then try again")


def _read_back(source: ConfigText, planned: Config) -> Config:
    options = ReadOptions(model_strides=planned.options.model_strides and planned.strides)
    try:
        return read_text(source, options)
    except ConfigError as error:
        raise _misread(source, error) from None


def _misread(source: ConfigText, cause: object) -> ConfigError:
    return ConfigError(
        f"{source.path}: nothing was written, as the result would not read back as planned: {cause}"
    )


def plan_edit(
    config: Config, levels: Sequence[Level] | None, *, output: str | Path | None = None
) -> Edit:
    """Plans the edit that puts `levels` into the config's file. Writes nothing.

    The edit changes only what depends on the anchors, and the input size if you overrode it. It
    also fixes every harmful problem. With other strides than the model's, it drops or adds layers.

    Args:
        config: The result of `read_config`.
        levels: A `Level` for each of the model's strides, or for each stride in one of
            `config.network.variants()`. Anchors are rounded if the trainer needs whole pixels.
            With None the text stays as it is, with its problems.
        output: Where to write a copy. By default the file itself is changed.

    Raises:
        ConfigError: If the trainer would not use the levels as given, or `output` is not a config.

    Examples:
        >>> config = ak.read_config("demo/model.yaml")
        >>> halved = [ak.Level(level.stride, level.anchors / 2) for level in config.levels]
        >>> ak.plan_edit(config, halved).changed
        True
    """
    require_type("config", config, Config, "the result of read_config")
    require_type("levels", levels, Sequence | None, "a Level for each stride, as in tune's levels")
    for level in levels or ():
        require_type("an item of levels", level, Level, "a Level")
    if levels is None or (config.placeholders and tuple(levels) == config.levels):
        return edit_to(config, None, output)
    planned = config.with_levels(levels)
    if config.trainer.would_reverse(levels):
        raise ConfigError(
            f"{config.path}: {config.trainer.name} would reverse these levels; their anchors must "
            "rise in area with the stride"
        )
    return edit_to(config, planned, output)


def edit_to(
    config: Config,
    planned: Config | None,
    output: str | Path | None,
    idle: Collection[int] | None = None,
) -> Edit:
    """The edit that makes the file of `config` hold `planned`. With None it is only copied.

    `idle` are the strides at which `planned` trains almost no box, if that was measured.
    """
    config.require_tunable()
    origin = config.require_file()
    source = _moved(origin, _destination(origin, output))
    renamed = (source.path != origin.source.path and origin.renamed) or (lambda copy: copy)
    if planned is None or planned.placeholders:
        return Edit(origin, renamed(source), config)
    if planned.layers and planned.strides != planned.layers.strides:
        source = replace(planned.layers.variant(planned.strides).text(), path=source.path)
    source = replace(source, text=_IDLE_LINE.sub("", source.text))
    after = renamed(module_for(source).write(source, planned))
    after = _with_idle_notes(after, planned, _to_explain(config, planned, idle))
    edit = Edit(origin, after, planned)
    if edit.in_place and edit.changed and source.path.absolute().parent.name == "_base_":
        raise ConfigError(
            f"{source.path}: other configs inherit this file; name the config that you train with"
        )
    edit.verify(after)
    return edit


def _to_explain(config: Config, planned: Config, idle: Collection[int] | None) -> list[Level]:
    """The idle levels whose anchors `tune` has chosen, now or when it left its note before."""
    noted = {int(line[1]) for line in _IDLE_LINE.finditer(config.require_file().source.text)}
    kept = {level.stride for level in planned.levels if level in config.levels}
    strides = noted & kept if idle is None else set(idle) - (kept - noted)
    return [level for level in planned.levels if level.stride in strides]


def _with_idle_notes(source: ConfigText, planned: Config, idle: list[Level]) -> ConfigText:
    """An idle level's anchors look like damage, so a comment above the anchors explains them."""
    place = idle and planned.stated.has_comments and _read_back(source, planned).stated.anchors_at
    if not place or place.source != source:
        return source
    start = place.start - source.column(place.start)
    # Python allows no comment after a line that ends in a backslash.
    while (before := source.text[:start].rstrip("\r\n")).endswith("\\"):
        start = len(before) - source.column(len(before))
    indent = " " * (len(rest := source.text[start:]) - len(rest.lstrip(" ")))
    notes = (_IDLE_NOTE.format(stride=each.stride, anchors=pairs(each.anchors)) for each in idle)
    lines = "".join(indent + note + source.newline for note in notes)
    return source.spliced([Splice(start, start, lines)])


def _destination(origin: ConfigFile, output: str | Path | None) -> Path:
    if output is None or os.path.realpath(output) == os.path.realpath(origin.source.path):
        return origin.source.path
    if os.path.realpath(output) in (os.path.realpath(base.path) for base in origin.bases):
        raise ConfigError(f"{output}: {origin.source.path} inherits this file; choose another")
    if not os.path.isdir(Path(output).parent):
        raise ConfigError(f"{output}: its folder does not exist")
    if os.path.isfile(output) and os.path.getsize(output):
        try:
            module_for(ConfigText.read(Path(output)))
        except ConfigError:
            raise ConfigError(f"{output}: this is not a config, so it is not replaced") from None
    return Path(output)


def _moved(origin: ConfigFile, path: Path) -> ConfigText:
    """The source at `path`, with its references to base files leading where they led before."""
    old_folder, new_folder = origin.source.path.parent.resolve(), path.parent.resolve()
    splices = []
    for node in origin.references:
        is_relative = not (os.path.isabs(node.value) or node.value[:1] == "~" or "::" in node.value)
        if is_relative and old_folder != new_folder:
            base = old_folder / node.value
            new = Path(os.path.relpath(base.parent.resolve() / base.name, new_folder)).as_posix()
            splices.append(Splice(node.start, node.end, reference_text(node, new)))
    return replace(origin.source.spliced(splices), path=path)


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

    Examples:
        >>> config = ak.read_config("demo/model.yaml")
        >>> ak.apply_edit(ak.plan_edit(config, config.levels, output="copy.yaml")).paths[0].name
        'copy.yaml'
    """
    require_type("edit", edit, Edit, "the result of plan_edit")
    if edit.in_place and not edit.origin.is_saved:
        raise ConfigError(
            f"{edit.after.path}: this is no YAML file of your own, so it cannot be changed; write "
            f"a copy under a new name with {argument('output')}"
        )
    for source in (edit.origin.source, *edit.origin.bases) if edit.origin.is_saved else ():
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
