"""A detector's anchors in the formats that programs for edge boards read."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from anchorkit.errors import ConfigError, require_choice, require_type

if TYPE_CHECKING:  # the command lists the formats in its help, which must not wait for NumPy
    from anchorkit.configs import Config

Pairs: TypeAlias = list[list[float]]

# YOLOv5's own defaults, for the thresholds that these files must state.
_CONF_THRESH, _NMS_THRESH = 0.25, 0.45
_HAILO_BOXES_PER_CLASS = 80
_RKNN_LEVELS = 3
# YOLOv4's stock scale_x_y of up to 1.2 moves a centre by at most a tenth of a cell.
_SCALE_X_Y_SLACK = 0.201


def export_anchors(config: Config, format: str, *, class_names: Sequence[str] = ()) -> str:
    """The text of the file from which a program for an edge board reads the anchors.

    Args:
        config: From `read_config`, which also takes a trained model. Its input size must be
            the one that the board runs.
        format: `"rknn"`, `"hailo"`, `"depthai"` or `"c"`.
        class_names: One for each class. Only DepthAI stores them. By default the class numbers.

    Returns:
        The text. Levels come finest first.

    Raises:
        ConfigError: If the config lacks the anchors or a class count that the format needs, or
            the program that reads the format cannot decode this head.

    Examples:
        >>> from anchorkit.export import export_anchors
        >>> export_anchors(ak.read_config("demo/model.yaml"), "rknn").splitlines()[:2]
        ['10.0', '13.0']
    """
    from anchorkit.configs import Config

    require_type("config", config, Config, "the result of read_config")
    require_choice("format", format, BOARD_FORMATS)
    if not config.head_options:
        config.require_yolo("the formats of boards are")
    if config.detector.anchors.are_placeholders:
        raise ConfigError(f"{config.path}: this gives only a count of anchors; pass the checkpoint")
    if len(class_names) not in (0, config.classes):
        raise ConfigError(f"{config.path}: {len(class_names)} names for {config.classes} classes")
    return BOARD_FORMATS[format](config, list(map(str, class_names)))


def _rknn(config: Config, class_names: list[str]) -> str:
    """`anchors_yolov5.txt` of rknn_model_zoo: a number on every line, so no comment or blank."""
    counts = [len(level.anchors) for level in config.levels]
    if not any(counts):
        raise ConfigError(
            f"{config.path}: this model is anchor-free, and Rockchip's examples for such models "
            "read no file; the format 'c' gives its strides and sizes"
        )
    if counts != counts[:1] * _RKNN_LEVELS:
        raise ConfigError(
            f"{config.path}: the levels have {counts} anchors, but Rockchip's examples always "
            f"split the file equally into {_RKNN_LEVELS} levels; use the format 'c' "
            "and adapt their code"
        )
    return "".join(f"{side}\n" for side in _sides(config))


def _hailo(config: Config, class_names: list[str]) -> str:
    """The JSON of `nms_postprocess`. HailoRT holds anchors as integers.

    Only Hailo's parser knows the names that belong in the keys that end in `_layer`.
    """
    head, decoders = config.head, []
    reg_max = config.detector.anchors.head_arguments.get("reg_max", 1)
    if head and head.reg_max == 1:
        raise ConfigError(
            f"{config.path}: Hailo's NMS for YOLOv8 needs DFL, and this head has none; decode on "
            "the host, with the format 'c'"
        )
    apart = ["reg", "objectness", "cls"] if head and head.coding.has_objectness else ["reg", "cls"]
    for stride, pairs in zip(config.strides, _level_pairs(config), strict=True):
        w, h = ([max(round(pair[axis]), 1) for pair in pairs] for axis in (0, 1))
        anchors = {"w": w, "h": h} if pairs else {}
        layers = {f"{name}_layer": "" for name in (["encoded"] if pairs else apart)}
        decoders.append({"name": f"bbox_decoder_{stride}", **anchors, "stride": stride, **layers})
    return _json(
        nms_scores_th=_CONF_THRESH,
        nms_iou_th=_NMS_THRESH,
        image_dims=config.input_size[::-1],
        max_proposals_per_class=_HAILO_BOXES_PER_CLASS,
        background_removal=False,
        classes=_class_count(config),
        **({"regression_length": reg_max} if reg_max > 1 else {}),
        bbox_decoders=decoders,
    )


def _depthai(config: Config, class_names: list[str]) -> str:
    """`nn_config` and `mappings` for DepthAI 2, and `heads` for the NN archive of DepthAI 3."""
    from anchorkit.detector.anchors import consecutive_masks

    (w, h), classes, levels = config.input_size, _class_count(config), _level_pairs(config)
    labels = class_names or [str(index) for index in range(classes)]
    # DepthAI 2 finds a level's mask by the number of columns of its grid.
    grids = [f"side{w // stride}" for stride in config.strides]
    if len(set(grids)) < len(grids):
        raise ConfigError(f"{config.path}: two levels have one stride, which DepthAI cannot decode")
    masks = consecutive_masks(list(map(len, levels)))
    old_metadata = {
        "classes": classes,
        "coordinates": 4,
        "anchors": _sides(config),
        "anchor_masks": {grid: mask for grid, mask in zip(grids, masks, strict=True) if mask},
        "iou_threshold": _NMS_THRESH,
        "confidence_threshold": _CONF_THRESH,
    }
    # Luxonis's exporter gives these names. The parsers sort those that contain "_yolo".
    subtype = _depthai_subtype(config)
    suffix = {"yolov3-tiny": "yolov3", "yolov8": "yolov6r2"}.get(subtype, subtype)
    outputs = [f"output{i + 1}_{suffix}" for i in range(len(levels))]
    metadata = {
        "subtype": subtype,
        "yolo_outputs": outputs,
        "strides": config.strides,
        "classes": labels,
        "n_classes": classes,
        "anchors": levels if any(levels) else None,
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
        heads=[{"parser": "YOLO", "metadata": metadata, "outputs": outputs}],
    )


def _depthai_subtype(config: Config) -> str:
    """It selects the formulas: v3's, v5's or v8's. DepthAI's parsers reject the v4 subtypes."""
    from anchorkit.detector import Ratio

    head = config.head
    if head and not head.coding.has_objectness:
        return "yolov8"
    if head is None:
        # YOLOv5's other heads, such as a decoupled one, keep both its assigner and its formulas.
        squared = is_supported = isinstance(config.detector.assigner, Ratio)
    else:
        squared = head.squared_sizes
        errors = [abs(scale - (2 if squared else 1)) for scale in head.scale_x_y]
        is_supported = (
            max(errors) <= _SCALE_X_Y_SLACK and not head.softmax and bool(len(head.anchors))
        )
    if not is_supported:
        raise ConfigError(
            f"{config.path}: DepthAI decodes only as YOLOv3, v5 or v8 does, and this head differs; "
            "use the format 'c' and decode in your own code"
        )
    if squared:
        return config.trainer.exported_as or "yolov5"
    return "yolov3-tiny" if config.strides == (16, 32) else "yolov3"


def _c_array(config: Config, class_names: list[str]) -> str:
    """Declarations for C or C++. A level with fewer anchors than the rest is padded with zeros."""
    head, levels = config.head, _level_pairs(config)
    counts = [len(pairs) for pairs in levels]
    rows = [_braced([_braced([f"{w}f", f"{h}f"]) for w, h in pairs]) for pairs in levels]
    lines = [
        f"#define YOLO_INPUT_WIDTH {config.input_size[0]}",
        f"#define YOLO_INPUT_HEIGHT {config.input_size[1]}",
        *([f"#define YOLO_CLASSES {config.classes}"] if config.classes else []),
        *([f"#define YOLO_REG_MAX {head.reg_max}"] if head and head.reg_max else []),
        f"#define YOLO_LEVELS {len(levels)}",
        "",
        f"static const int yolo_strides[YOLO_LEVELS] = {_braced(config.strides)};",
    ]
    anchors = [
        f"static const int yolo_anchor_counts[YOLO_LEVELS] = {_braced(counts)};",
        "",
        "/* Width and height in input pixels. */",
        f"static const float yolo_anchors[YOLO_LEVELS][{max(counts)}][2] = {{",
        *(f"    {row}," for row in rows),
        "};",
    ]
    return "\n".join(lines + anchors if any(counts) else lines) + "\n"


BOARD_FORMATS: dict[str, Callable[[Config, list[str]], str]] = {
    "rknn": _rknn,
    "hailo": _hailo,
    "depthai": _depthai,
    "c": _c_array,
}


def _level_pairs(config: Config) -> list[Pairs]:
    return [level.anchors.round(4).tolist() for level in config.levels]


def _sides(config: Config) -> list[float]:
    return [side for pairs in _level_pairs(config) for pair in pairs for side in pair]


def _class_count(config: Config) -> int:
    if config.classes is None:
        raise ConfigError(
            f"{config.path}: this gives no class count, which the format needs. In Python, "
            "read_config(path, classes=n) adds it"
        )
    return config.classes


def _json(**content: object) -> str:
    return json.dumps(content, indent=2) + "\n"


def _braced(items: Sequence[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"
