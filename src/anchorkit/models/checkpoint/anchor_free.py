"""What a checkpoint of Ultralytics says about its anchor-free model."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path

from anchorkit.errors import ModelError
from anchorkit.models.checkpoint.archives import Archive, as_tensor, read_values
from anchorkit.models.checkpoint.modules import attributes, descendants, member, number_row
from anchorkit.models.checkpoint.pickles import Call
from anchorkit.models.model import MAX_CLASSES, AnchorFreeCheckpoint, is_number

_TRAIN_ARGS = ("imgsz", "scale", "multi_scale")
_MAX_YAML_CHARS = 1 << 18
_MAX_LEVELS = 8
_MAX_STRIDE = 1024


def find_anchor_free(path: Path, archive: Archive, content: object) -> AnchorFreeCheckpoint | None:
    """From the outermost module that has strides, classes and the `reg_max` of such a head."""
    for owner in descendants(member(content, "ema") or content):
        for layer in (value for value in owner.values() if isinstance(value, Call)):
            stride = as_tensor(member(layer, "stride"))
            reg_max, classes = member(layer, "reg_max"), member(layer, "nc")
            if not (stride and isinstance(reg_max, int) and isinstance(classes, int)):
                continue
            strides = sorted(read_values(archive, stride).ravel().tolist())
            are_strides = all(1 <= each <= _MAX_STRIDE for each in strides)
            is_sound = 0 < reg_max <= _MAX_STRIDE and 0 < classes <= MAX_CLASSES
            if not (are_strides and is_sound and 0 < len(strides) <= _MAX_LEVELS):
                raise ModelError("its detection layer has no valid strides, classes or reg_max")
            network = member(content, "ema") or member(content, "model") or content
            return AnchorFreeCheckpoint(
                path=path,
                head=layer.name[:100],
                strides=tuple(map(int, strides)),
                classes=classes,
                reg_max=reg_max,
                yaml=_as_json(member(network, "yaml")),
                train_args=_train_args(content),
            )
    return None


def _train_args(content: object) -> dict[str, float | list[float]]:
    saved = attributes(member(content, "train_args"))
    found = {key: saved.get(key) for key in _TRAIN_ARGS}
    return {key: value for key, value in found.items() if value is not None and _is_numeric(value)}


def _is_numeric(value: object) -> bool:
    return is_number(value) or bool(number_row(value))


def _as_json(value: object) -> str:
    """Empty unless `value` is plain data of a config's size. A pickle can hold cycles."""
    text = ""
    with suppress(TypeError, ValueError, RecursionError):
        for piece in json.JSONEncoder().iterencode(value):
            text += piece
            if len(text) > _MAX_YAML_CHARS:
                return ""
        return text
    return ""
