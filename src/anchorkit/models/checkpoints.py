"""Finds the detection layer in a pickled torch module: eager, TorchScript or a state dict."""

from __future__ import annotations

import json
import math
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from anchorkit.errors import ModelError, Problem
from anchorkit.geometry.arrays import Floats
from anchorkit.geometry.placement import size_wh
from anchorkit.head import Head
from anchorkit.models.model import (
    ANCHOR_FREE,
    CLASSIFIER,
    MAX_CLASSES,
    Model,
    ModelFormat,
    anchors_text,
    check_has_anchors,
    extra_outputs,
    head_from_levels,
    is_number,
    listed_names,
    model_of,
    rotated_boxes,
    same_anchors,
)
from anchorkit.models.torch_files import (
    Archive,
    Call,
    LegacyArchive,
    ZipArchive,
    as_tensor,
    read_values,
)

Attributes: TypeAlias = dict[Any, Any]

# Only heads that predict the distances to a box's sides have these (distribution focal loss).
_DFL_MEMBERS = ("reg_max", "dfl.conv.weight")
_ANCHOR_FREE_CLASS = re.compile(r"detect_?x$|yolox|anchor_?free", re.IGNORECASE)
_TRAIN_ARGS = ("imgsz", "scale", "multi_scale", "max_det")
_MAX_YAML_CHARS = 1 << 18
_MAX_LEVELS = 8
_MAX_STRIDE = 1024
_REGISTRIES = ("_buffers", "_parameters", "_modules")
_MAX_ROW = 256


def read_checkpoint(path: Path, zipped: bool) -> Model:
    with path.open("rb") as file:
        archive = ZipArchive(file) if zipped else LegacyArchive(file)
        content = archive.load()
        if isinstance(_member(content, "flavour"), str):
            return _from_saved_head(path, _attributes(content))
        # The trainers run and export the moving average where there is one.
        for network in (_member(content, "ema"), content):
            parts = _descendants(network)
            if layer := _detection_layer(parts):
                return _from_layer(path, archive, layer, [*parts, _attributes(content)])
        modules = [
            value
            for part in _descendants(_member(content, "ema") or content)
            for value in part.values()
            if isinstance(value, Call)
        ]
        for module in modules:
            if head := _anchor_free_head(archive, module):
                return _from_anchor_free(path, head, module.name[:100], content)
    if any(module.name == "Classify" for module in modules):
        raise ModelError(CLASSIFIER)
    raise ModelError(f"it has no YOLOv5 or YOLOv7 detection layer with anchors. {ANCHOR_FREE}")


def _from_layer(path: Path, archive: Archive, layer: Attributes, parts: list[Attributes]) -> Model:
    anchors_cells = _table(archive, layer, "anchors")
    assert anchors_cells is not None
    if _ignores_anchors(layer, n_anchors=anchors_cells.shape[1]):
        raise ModelError(
            f"its detection layer stores anchors, but does not use them. {ANCHOR_FREE}"
        )
    # A buffer in pixels in YOLOv7 and early YOLOv5, which decode with it.
    grid_px = _table(archive, layer, "anchor_grid", like=anchors_cells)
    if not (anchors_cells > 0).all():
        raise ModelError(
            f"its finest anchors are {anchors_text(anchors_cells[0])} in cells, and not all its "
            "anchors are positive. A YAML with `anchors: 3` leaves such placeholders unless "
            "AutoAnchor replaces them; train again with real anchors"
        )
    strides = _strides(archive, layer, anchors_cells, grid_px)
    trained_px = anchors_cells * strides[:, None, None]
    anchors_px = trained_px if grid_px is None else grid_px
    n_fields, classes = _field_counts(layer, n_anchors=anchors_px.shape[1])

    order = np.argsort(strides, kind="stable")
    head = head_from_levels("v5", list(anchors_px[order]), strides[order].tolist(), classes=classes)
    check_has_anchors(head)
    settings, yaml = _export_settings(archive), _outermost(parts, "yaml")
    names = listed_names(_outermost([*parts, settings], "names"))
    if len(shape := _number_row(settings.get("shape")) or []) == 4:
        size: tuple[int, int] | None = size_wh([int(shape[3]), int(shape[2])], "its input size")
    else:
        size = _training_size(_outermost(parts, "opt"), head)
    eager: ModelFormat = "checkpoint" if "nc" in layer else "state_dict"
    return model_of(
        head,
        path,
        "torchscript" if archive.member("constants.pkl") else eager,
        class_names=names if len(names) == classes else (),
        input_size=size,
        train_args={"multi_scale": _member(_outermost(parts, "opt"), "multi_scale") is True},
        problems=(
            *_anchor_problems(path, anchors_px, trained_px, yaml),
            *extra_outputs(path, n_fields, classes),
        ),
        yaml=_as_json(yaml),
    )


def _ignores_anchors(layer: Attributes, n_anchors: int) -> bool:
    """Anchor-free heads that were added to YOLOv5 often keep its `anchors` buffer."""
    if any(_member(layer, name) is not None for name in _DFL_MEMBERS):
        return True
    classes, n_fields, class_name = map(layer.get, ("nc", "no", "type"))
    if isinstance(classes, int) and isinstance(n_fields, int) and n_fields < 5 + classes:
        return True  # it has no objectness
    if n_anchors > 1:
        return any(isinstance(n, int) and n == 1 for n in map(layer.get, ("na", "n_anchors")))
    # Anchor-based decoupled heads are named after YOLOX too, but they have several anchors.
    return isinstance(class_name, str) and bool(_ANCHOR_FREE_CLASS.search(class_name[:200]))


def _from_saved_head(path: Path, saved: Attributes) -> Model:
    """From a dict that holds the arguments of `Head` as plain values, beside the weights."""
    rows: dict[str, Any] = {
        **{name: _number_rows(saved.get(name)) for name in ("anchors", "masks")},
        **{name: _number_row(saved.get(name)) for name in ("strides", "scale_x_y")},
        **{name: saved[name] for name in ("new_coords", "softmax") if is_number(saved.get(name))},
    }
    head = Head(saved["flavour"][:20], classes=_class_count(saved.get("classes")), **rows)
    return model_of(head, path)


def _table(
    archive: Archive, layer: Attributes, name: str, like: Floats | None = None
) -> Floats | None:
    """The layer's tensor `name`. With `like`, in its shape, or None if it has another size."""
    tensor = as_tensor(_member(layer, name))
    if tensor is None or (like is not None and math.prod(tensor.shape) != like.size):
        return None
    values = read_values(archive, tensor)
    return values if like is None else values.reshape(like.shape)


def _strides(
    archive: Archive, layer: Attributes, anchors_cells: Floats, grid_px: Floats | None
) -> Floats:
    one_per_level = anchors_cells[:, 0, 0]
    strides = _table(archive, layer, "stride", like=one_per_level)
    if strides is None and grid_px is not None:
        ratios = (grid_px / anchors_cells).mean(axis=(1, 2)).round()
        strides = ratios if same_anchors(anchors_cells * ratios[:, None, None], grid_px) else None
    if strides is None:
        strides = _traced_strides(archive, len(one_per_level))
    if strides is None:
        levels = " | ".join(map(anchors_text, anchors_cells))
        raise ModelError(
            f"it holds the anchors in cells ({levels}) but not the strides that turn them into "
            "pixels; pass the checkpoint that the trainer saved"
        )
    return strides


def _traced_strides(archive: Archive, n_levels: int) -> Floats | None:
    """Tracing makes the strides a constant: the one with a rising power of two for each level."""
    constants = archive.load("constants") if archive.member("constants.pkl") else ()
    for tensor in map(as_tensor, constants[:100] if isinstance(constants, tuple) else ()):
        if tensor and tensor.shape == (n_levels,):
            values = read_values(archive, tensor, "constants")
            if (np.frexp(values)[0] == 0.5).all() and (np.diff(values) > 0).all():
                return values
    return None


def _field_counts(layer: Attributes, n_anchors: int) -> tuple[int, int]:
    """The values in a slot, and the classes. Only an eager module states them."""
    if "nc" in layer:
        classes = _class_count(layer["nc"])
        return int(layer["no"]) if is_number(layer.get("no")) else 5 + classes, classes
    weight = as_tensor(_member(layer, "m.0.weight"))
    if weight is None or not weight.shape or weight.shape[0] % n_anchors:
        raise ModelError("it does not give its classes; pass the checkpoint that the trainer saved")
    n_fields = weight.shape[0] // n_anchors
    masks = as_tensor(_member(layer, "proto.cv3.conv.weight"))
    return n_fields, _class_count(n_fields - 5 - (sum(masks.shape[:1]) if masks else 0))


def _class_count(value: object) -> int:
    if not isinstance(value, int) or not 0 < value <= MAX_CLASSES:
        raise ModelError(f"its class count is not a whole number from 1 to {MAX_CLASSES:,}")
    return value


def _anchor_problems(
    path: Path, anchors_px: Floats, trained_px: Floats, yaml: object
) -> Iterator[Problem]:
    if not same_anchors(anchors_px, trained_px):
        yield Problem(
            "anchors_disagree",
            f"it decodes with the anchors {anchors_text(anchors_px)}, but its loss used "
            f"{anchors_text(trained_px)}, so its boxes will have the wrong size",
            str(path),
        )
    stated = _member(yaml, "anchors")
    if is_number(stated):
        message = "its YAML gives only a count, so training chose the anchors"
    elif rows := _number_rows(stated):
        listed = np.concatenate(rows)
        if listed.size % 2 or same_anchors(listed, anchors_px.ravel()):
            return
        message = f"training replaced the anchors of its YAML, which were {anchors_text(listed)}"
    else:
        return
    yield Problem("anchors_replaced", f"{message}; decode with the model's own", str(path))


def _export_settings(archive: Archive) -> Attributes:
    """The input's shape and the class names, which YOLOv5 puts beside its TorchScript."""
    try:
        return _attributes(json.loads(archive.member("extra/config.txt") or b"{}"))
    except (ValueError, RecursionError):
        return {}


def _outermost(parts: list[Attributes], name: str) -> Any:
    return next((part[name] for part in parts if name in part), None)


def _training_size(options: object, head: Head) -> tuple[int, int] | None:
    side, max_stride = _member(options, "imgsz"), max(head.strides)
    if is_number(side) and side > 0:  # the trainers round it up without recording that
        return size_wh(math.ceil(side / max_stride) * max_stride, "its training size")
    return None


def _anchor_free_head(archive: Archive, layer: Call) -> Head | None:
    stride, reg_max, classes = (_member(layer, name) for name in ("stride", "reg_max", "nc"))
    if not ((table := as_tensor(stride)) and isinstance(reg_max, int) and isinstance(classes, int)):
        return None
    strides = sorted(read_values(archive, table).ravel().tolist())
    are_strides = len(strides) <= _MAX_LEVELS and 1 <= strides[0] <= strides[-1] <= _MAX_STRIDE
    if not (are_strides and 0 < reg_max <= _MAX_STRIDE and 0 < classes <= MAX_CLASSES):
        raise ModelError("its detection layer has no valid strides, classes or reg_max")
    return Head("v8", strides=list(map(int, strides)), classes=classes, reg_max=reg_max)


def _from_anchor_free(path: Path, head: Head, layer: str, content: object) -> Model:
    network = _member(content, "ema") or _member(content, "model") or content
    names = listed_names(_member(network, "names"))
    saved = {key: _member(content, f"train_args.{key}") for key in _TRAIN_ARGS}
    args = {key: value for key, value in saved.items() if is_number(value) or _number_row(value)}
    return model_of(
        head,
        path,
        class_names=names if len(names) == head.classes else (),
        input_size=_training_size(args, head),
        problems=rotated_boxes(path, layer),
        layer=layer,
        yaml=_as_json(_member(network, "yaml")),
        train_args=args,
    )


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


def _attributes(value: object) -> Attributes:
    """An object's state, or a dict itself. Empty for anything else."""
    state = value.state if isinstance(value, Call) else value
    return state if isinstance(state, dict) else {}


def _member(owner: object, name: str) -> Any:
    """What `owner.name` would give, or None. `name` may have dots."""
    own = _attributes(owner)
    for table in (own, *(_attributes(own.get(registry)) for registry in _REGISTRIES)):
        if name in table:
            return table[name]
    first, dot, rest = name.partition(".")
    return _member(_member(own, first), rest) if dot else None


def _descendants(root: object) -> list[Attributes]:
    """The attributes of `root` and of all that it holds by name, outermost first, each once."""
    found: dict[int, Attributes] = {}
    queue = deque([root])
    while queue:
        own = _attributes(queue.popleft())
        if own and id(own) not in found:
            found[id(own)] = own
            queue.extend(own.values())
    return list(found.values())


def _detection_layer(parts: list[Attributes]) -> Attributes | None:
    """The outermost part with a tensor `anchors` of shape (levels, A, 2)."""
    for part in parts:
        if _are_anchors(_member(part, "anchors")):
            return part
        for key, value in part.items():
            if isinstance(key, str) and key.endswith(".anchors") and _are_anchors(value):
                prefix = key.removesuffix("anchors")
                names = [name for name in part if str(name).startswith(prefix)]
                return {name.removeprefix(prefix): part[name] for name in names}
    return None


def _number_row(value: object) -> list[float] | None:
    """`value` if it is a short list of numbers."""
    if isinstance(value, (list, tuple)) and len(value) <= _MAX_ROW and all(map(is_number, value)):
        return list(value)
    return None


def _number_rows(value: object) -> list[list[float]] | None:
    """`value` if it is a short list of short lists of numbers."""
    if not isinstance(value, (list, tuple)) or len(value) > _MAX_ROW:
        return None
    rows = [row for row in map(_number_row, value) if row]
    return rows if len(rows) == len(value) else None


def _are_anchors(value: object) -> bool:
    tensor = as_tensor(value)
    return tensor is not None and len(tensor.shape) == 3 and tensor.shape[2] == 2
