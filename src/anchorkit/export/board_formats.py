"""A head's anchors in the forms that ports to edge boards read. Levels come finest first."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from anchorkit.errors import AnchorkitError

if TYPE_CHECKING:
    from anchorkit.head import Head

Names: TypeAlias = Sequence[str] | None
Pairs: TypeAlias = list[list[float]]

# YOLOv5's own defaults, for the thresholds that these files must state.
_CONF_THRESH, _NMS_THRESH = 0.25, 0.45
_HAILO_BOXES_PER_CLASS = 80


def rknn(head: Head, input_size: tuple[int, int], class_names: Names) -> str:
    """`anchors_yolov5.txt` of rknn_model_zoo: a number on every line, so no comment or blank."""
    levels = _levels(head)
    counts = [len(pairs) for _, pairs in levels]
    if len(set(counts)) > 1:
        raise AnchorkitError(
            f"the levels have {counts} anchors, but RKNN's file is split equally; use --as c"
        )
    return "".join(f"{side}\n" for _, pairs in levels for pair in pairs for side in pair)


def hailo(head: Head, input_size: tuple[int, int], class_names: Names) -> str:
    """The JSON of `nms_postprocess`. HailoRT holds anchors as integers.

    Only Hailo's parser knows the names that belong in `encoded_layer`.
    """
    decoders = [
        {
            "name": f"bbox_decoder_{stride}",
            "w": [max(round(w), 1) for w, _ in pairs],
            "h": [max(round(h), 1) for _, h in pairs],
            "stride": stride,
            "encoded_layer": "",
        }
        for stride, pairs in _levels(head)
    ]
    return _json(
        nms_scores_th=_CONF_THRESH,
        nms_iou_th=_NMS_THRESH,
        image_dims=input_size[::-1],
        max_proposals_per_class=_HAILO_BOXES_PER_CLASS,
        background_removal=False,
        classes=head.classes,
        bbox_decoders=decoders,
    )


def depthai(head: Head, input_size: tuple[int, int], class_names: Names) -> str:
    """`nn_config` and `mappings` for DepthAI 2, and `heads` for the NN archive of DepthAI 3."""
    (w, h), levels = input_size, _levels(head)
    labels = list(class_names or map(str, range(head.classes)))
    masks, start = {}, 0
    for stride, pairs in levels:  # each is named for the columns of its grid
        masks[f"side{w // stride}"] = list(range(start, start + len(pairs)))
        start += len(pairs)
    old_metadata = {
        "classes": head.classes,
        "coordinates": 4,
        "anchors": [side for _, pairs in levels for pair in pairs for side in pair],
        "anchor_masks": masks,
        "iou_threshold": _NMS_THRESH,
        "confidence_threshold": _CONF_THRESH,
    }
    metadata = {
        "subtype": "yolov5" if head.squared_sizes else "yolov3",
        "classes": labels,
        "n_classes": head.classes,
        "anchors": [pairs for _, pairs in levels],
        "iou_threshold": _NMS_THRESH,
        "conf_threshold": _CONF_THRESH,
    }
    return _json(
        nn_config={
            "output_format": "detection",
            "NN_family": "YOLO",
            "input_size": f"{w}x{h}",
            "NN_specific_metadata": old_metadata,
        },
        mappings={"labels": labels},
        heads=[{"parser": "YOLO", "metadata": metadata}],
    )


def c_array(head: Head, input_size: tuple[int, int], class_names: Names) -> str:
    """Declarations for C or C++. A level with fewer anchors than the rest is padded with zeros."""
    levels = _levels(head)
    counts = [len(pairs) for _, pairs in levels]
    rows = [_braced([_braced([f"{w}f", f"{h}f"]) for w, h in pairs]) for _, pairs in levels]
    lines = [
        f"#define YOLO_INPUT_WIDTH {input_size[0]}",
        f"#define YOLO_INPUT_HEIGHT {input_size[1]}",
        f"#define YOLO_CLASSES {head.classes}",
        f"#define YOLO_LEVELS {len(levels)}",
        "",
        f"static const int yolo_strides[YOLO_LEVELS] = {_braced([s for s, _ in levels])};",
        f"static const int yolo_anchor_counts[YOLO_LEVELS] = {_braced(counts)};",
        "",
        "/* Width and height in input pixels. */",
        f"static const float yolo_anchors[YOLO_LEVELS][{max(counts)}][2] = {{",
        *(f"    {row}," for row in rows),
        "};",
    ]
    return "\n".join(lines) + "\n"


BOARD_FORMATS: dict[str, Callable[[Head, tuple[int, int], Names], str]] = {
    "rknn": rknn,
    "hailo": hailo,
    "depthai": depthai,
    "c": c_array,
}


def _levels(head: Head) -> list[tuple[int, Pairs]]:
    pairs = [anchors.round(4).tolist() for anchors in head.level_anchors]
    return sorted(zip(head.strides, pairs, strict=True), key=lambda level: level[0])


def _json(**content: object) -> str:
    return json.dumps(content, indent=2) + "\n"


def _braced(items: Sequence[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"
