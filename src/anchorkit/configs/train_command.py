"""The shell command that trains a config."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections.abc import Iterable
from pathlib import Path

from anchorkit.configs import Config
from anchorkit.configs.trainer import Command


def train_command(
    config: Config, *, path: Path, data: Path | None, from_scratch: bool, keep_anchors: bool = False
) -> str | None:
    """The command that trains a config. It is run in the trainer's folder.

    A value that is not known is written in capitals, as in `DATA.yaml` and `WEIGHTS.pt`.

    Args:
        config: The config, as it was read or as it will be written.
        path: Where the config is, or will be.
        data: The dataset as the user named it. It is used if the trainer takes such a file.
        from_scratch: Start from random weights, not from pretrained ones.
        keep_anchors: Turn off AutoAnchor, if the trainer has it.

    Returns:
        One line, quoted for the shell. None if there is no trainer to run, or if `path` names
        weights or a stock model that lack the config's anchors.
    """
    command, file = config.trainer.command, config.origin.file
    # These differ for a run's args.yaml.
    own_path = file.source.path if file else config.path
    path = own_path if path == config.path else path
    is_fixed = path == own_path and not (file and file.is_saved)
    is_changed = not config.detector.anchors.is_like(config.stated.detector.anchors)
    if command is None or (is_fixed and is_changed):
        return None
    template = f"{command.words} {command.from_scratch if from_scratch else command.fine_tuning}"
    if is_fixed and path.suffix.lower() not in (".yaml", ".yml"):
        template = "" if from_scratch else command.without_config
    if not template:
        return None
    values = {
        "config": _operand(path),
        "data": _data(command, data),
        "size": max(config.input_size),
        "weights": _weights(command, own_path, path),
    }
    words = [*(word.format(**values) for word in shlex.split(template)), *command.flags]
    words += ["--hyp", _operand(command.hyp)] if command.hyp else []
    words += ["--noautoanchor"] * (keep_anchors and config.trainer.refit_recall is not None)
    return shell_line(words)


def shell_line(given: Iterable[object]) -> str:
    """The words, quoted for this system's shell. No path among them can be taken for a flag."""
    words = [_operand(word) if isinstance(word, Path) else str(word) for word in given]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _operand(path: Path) -> str:
    """`path`, written so that no program takes it for a flag."""
    return os.path.join(os.curdir, path) if str(path).startswith("-") else str(path)


def _data(command: Command, data: Path | None) -> str:
    if data and data.suffix.lower() in command.data_suffixes and not data.is_dir():
        return _operand(data)
    return "DATA" + "".join(command.data_suffixes[:1])


def _weights(command: Command, own_path: Path, path: Path) -> str:
    if own_path.suffix.lower() == ".pt":
        return _operand(own_path)
    for pattern, weights in command.stock_weights:
        for named in (own_path, path):
            if found := re.search(f"(?:{pattern})(?![a-z0-9])", named.stem.lower()):
                return found.expand(weights)
    return command.other_weights
