"""The shell command that trains a config."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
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
        One line, quoted for the shell. None if there is no trainer to run, as for a trained model.
    """
    command = config.trainer.command
    if command is None or config.origin.file is None:
        return None
    values = {
        "config": _operand(path),
        "data": _data(command, data),
        "size": max(config.input_size),
        "weights": _weights(command, config.path, path),
    }
    ending = command.from_scratch if from_scratch else command.fine_tuning
    words = [word.format(**values) for word in shlex.split(f"{command.words} {ending}")]
    words += ["--hyp", _operand(command.hyp)] if command.hyp else []
    words += ["--noautoanchor"] * (keep_anchors and config.trainer.refit_recall is not None)
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _operand(path: Path) -> str:
    """`path`, written so that no program takes it for a flag."""
    return os.path.join(os.curdir, path) if str(path).startswith("-") else str(path)


def _data(command: Command, data: Path | None) -> str:
    if data and data.suffix.lower() in command.data_suffixes and data.is_file():
        return _operand(data)
    return "DATA" + "".join(command.data_suffixes[:1])


def _weights(command: Command, *paths: Path) -> str:
    for path in paths:
        for pattern, weights in command.stock_weights:
            if found := re.search(f"(?:{pattern})(?![a-z0-9])", path.stem.lower()):
                return found.expand(weights)
    return command.other_weights
