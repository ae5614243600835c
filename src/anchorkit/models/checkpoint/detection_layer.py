"""The detection layer of a YOLOv5 or YOLOv7 file that torch saved."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from anchorkit.errors import ModelError, Problem
from anchorkit.geometry.arrays import Floats
from anchorkit.geometry.placement import size_wh
from anchorkit.head import Head
from anchorkit.models.checkpoint.anchor_free import find_anchor_free
from anchorkit.models.checkpoint.archives import Archive, as_tensor, open_archive, read_values
from anchorkit.models.checkpoint.modules import (
    Attributes,
    attributes,
    descendants,
    detection_layer,
    member,
    number_row,
    number_rows,
)
from anchorkit.models.model import (
    ANCHOR_FREE,
    MAX_CLASSES,
    AnchorFreeCheckpoint,
    Model,
    ModelFormat,
    anchors_text,
    check_has_anchors,
    extra_outputs,
    head_from_levels,
    is_number,
    listed_names,
    same_anchors,
)

# Only heads that predict the distances to a box's sides have these (distribution focal loss).
_DFL_MEMBERS = ("reg_max", "dfl.conv.weight")
_ANCHOR_FREE_CLASS = re.compile(r"detect_?x$|yolox|anchor_?free", re.IGNORECASE)


def read_checkpoint(path: Path, zipped: bool) -> Model | AnchorFreeCheckpoint:
    with open_archive(path, zipped) as archive:
        content = archive.load()
        if isinstance(member(content, "flavour"), str):
            return _from_saved_head(path, attributes(content))
        # The trainers run and export the moving average where there is one.
        for network in (member(content, "ema"), content):
            parts = descendants(network)
            if layer := detection_layer(parts):
                return _from_layer(path, archive, layer, [*parts, attributes(content)])
        if anchor_free := find_anchor_free(path, archive, content):
            return anchor_free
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
    _check_positive(anchors_cells)
    strides = _strides(archive, layer, anchors_cells, grid_px)
    trained_px = anchors_cells * strides[:, None, None]
    anchors_px = trained_px if grid_px is None else grid_px
    n_fields, classes = _field_counts(layer, n_anchors=anchors_px.shape[1])

    order = np.argsort(strides, kind="stable")
    head = head_from_levels("v5", list(anchors_px[order]), strides[order].tolist(), classes=classes)
    check_has_anchors(head)
    parts = [*parts, _export_settings(archive)]
    names = listed_names(_outermost(parts, "names"))
    problems = (
        *_anchor_problems(path, anchors_px, trained_px, _outermost(parts, "yaml")),
        *extra_outputs(path, n_fields, classes),
    )
    return Model(
        path=path,
        format=_format(archive, layer),
        head=head,
        strides=head.strides,
        classes=classes,
        class_names=names if len(names) == classes else (),
        input_size=_input_size(parts, max(head.strides)),
        problems=problems,
    )


def _ignores_anchors(layer: Attributes, n_anchors: int) -> bool:
    """Anchor-free heads that were added to YOLOv5 often keep its `anchors` buffer."""
    if any(member(layer, name) is not None for name in _DFL_MEMBERS):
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
        **{name: number_rows(saved.get(name)) for name in ("anchors", "masks")},
        **{name: number_row(saved.get(name)) for name in ("strides", "scale_x_y")},
        **{name: saved[name] for name in ("new_coords", "softmax") if is_number(saved.get(name))},
    }
    head = Head(saved["flavour"][:20], classes=_class_count(saved.get("classes")), **rows)
    strides = tuple(sorted(head.strides))
    return Model(path=path, format="checkpoint", head=head, strides=strides, classes=head.classes)


def _table(
    archive: Archive, layer: Attributes, name: str, like: Floats | None = None
) -> Floats | None:
    """The layer's tensor `name`. With `like`, in its shape, or None if it has another size."""
    tensor = as_tensor(member(layer, name))
    if tensor is None or (like is not None and math.prod(tensor.shape) != like.size):
        return None
    values = read_values(archive, tensor)
    return values if like is None else values.reshape(like.shape)


def _check_positive(anchors_cells: Floats) -> None:
    if not (anchors_cells > 0).all():
        raise ModelError(
            f"its finest anchors are {anchors_text(anchors_cells[0])} in cells, and not all its "
            "anchors are positive. A YAML with `anchors: 3` leaves such placeholders unless "
            "AutoAnchor replaces them; train again with real anchors"
        )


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
    weight = as_tensor(member(layer, "m.0.weight"))
    if weight is None or not weight.shape or weight.shape[0] % n_anchors:
        raise ModelError("it does not give its classes; pass the checkpoint that the trainer saved")
    n_fields = weight.shape[0] // n_anchors
    masks = as_tensor(member(layer, "proto.cv3.conv.weight"))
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
    stated = member(yaml, "anchors")
    if is_number(stated):
        message = "its YAML gives only a count, so training chose the anchors"
    elif rows := number_rows(stated):
        listed = np.concatenate(rows)
        if listed.size % 2 or same_anchors(listed, anchors_px.ravel()):
            return
        message = f"training replaced the anchors of its YAML, which were {anchors_text(listed)}"
    else:
        return
    yield Problem("anchors_replaced", f"{message}; decode with the model's own", str(path))


def _format(archive: Archive, layer: Attributes) -> ModelFormat:
    if archive.member("constants.pkl"):
        return "torchscript"
    return "checkpoint" if "nc" in layer else "state_dict"


def _export_settings(archive: Archive) -> Attributes:
    """The input's shape and the class names, which YOLOv5 puts beside its TorchScript."""
    try:
        return attributes(json.loads(archive.member("extra/config.txt") or b"{}"))
    except (ValueError, RecursionError):
        return {}


def _outermost(parts: list[Attributes], name: str) -> Any:
    return next((part[name] for part in parts if name in part), None)


def _input_size(parts: list[Attributes], max_stride: int) -> tuple[int, int] | None:
    if (shape := number_row(parts[-1].get("shape"))) and len(shape) == 4:
        return size_wh([int(shape[3]), int(shape[2])], "its input size")
    side = member(_outermost(parts, "opt"), "imgsz")
    if is_number(side) and side > 0:  # YOLOv5 rounds it up without recording that
        return size_wh(math.ceil(side / max_stride) * max_stride, "its training size")
    return None
