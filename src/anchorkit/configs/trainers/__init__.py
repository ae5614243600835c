"""One module for each trainer, and the table that tells from a file's text which one it needs."""

from __future__ import annotations

import re
from importlib import import_module
from typing import Protocol, cast

from anchorkit.configs.config import Config
from anchorkit.configs.description import Description, ReadOptions
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.errors import ConfigError, argument


class TrainerModule(Protocol):
    """What each trainer's module holds."""

    def read(self, source: ConfigText, options: ReadOptions) -> Description:
        """The file as it is. It sets `origin` only if the file can have bases."""

    def write(self, source: ConfigText, config: Config) -> ConfigText:
        """`source` with the anchors, masks and input size of `config`, and all that follows.

        A module that reads only anchor-free models has no `write`.
        """


TORCHVISION = "torchvision:"
ANCHOR_FREE = (
    "this model is anchor-free, so it has no anchors; of such models, `check` and `plan` take "
    "YOLOv8 and its successors, and YOLOX"
)
SCALE_AND_RATIO = (
    "this model makes its anchors from scales and ratios, in a framework that is not read; such "
    "models are read from torchvision, Detectron2, MMDetection and the TensorFlow Object Detection "
    "API. `anchorkit fit` shows the sizes in a dataset"
)

_LINE = r"^[ \t]*"
_DETECTRON2_PYTHON = (
    r"^(from|import) detectron2\b|^from \.[\w.]* import [(\s\w,]{0,200}\b(dataloader|model)\b"
)
_READERS = {
    "darknet": _LINE + r"\[ *(net|network|convolutional|yolo|region) *\](?![ \t]*,)",
    "yolov5": r"^backbone *:",
    "yolox": r"^class Exp\(",
    # Paddle's _BASE_ is a list of .yml files, and its sections are not in capitals.
    "detectron2": r"^MODEL *:|^_BASE_ *: *[^\s\[#].*\.yaml|"
    r"\A(?=[\s\S]*^_BASE_ *:)[\s\S]*^(DATASETS|INPUT|SOLVER|OUTPUT_DIR) *:",
    "paddle": r"^(_BASE_|architecture|YOLOv3Head|TrainReader) *:",
    "openmmlab": rf"\A(?![\s\S]*({_DETECTRON2_PYTHON}))[\s\S]*"
    r"^(_base_ *[=.]|model *= *(\w*[(\[{]|_base_)|with read_base\()",
    "keras_json": r'\A[^{]*\{(?=[\s\S]*"model"\s*:)(?=[\s\S]*"anchors"\s*:)',
    # After a colon, only the kind of model tells a text protobuf from YAML.
    "tensorflow": r"(^|[}>])[ \t]*model\s*([{<]|:\s*[{<](\s|#.*$)*(ssd|faster_rcnn|center_net)\b)",
    "fastest_v2": _LINE + r"anchor_num *=[ \t]*\d+[ \t]*(#.*)?$",
    "anchors_file": r"\A\s*[\d.][\d. \t]*([,\uff0c][\d. \t]*){9,}(#.*)?$\s*\Z",
    # Rockchip's number on each line. A list of image ids is longer, or has leading zeros.
    "trained_model": r"\A\s*"
    r"(?:(?:0|[1-9]\d{0,3})(?:\.\d*(?:e[-+]\d\d)?)?[ \t]*(?:\n\s*|\Z)){12,48}\Z",
}
_REFUSALS = {
    r"^anchors_(scales|ratios) *:": SCALE_AND_RATIO,
    _DETECTRON2_PYTHON: (
        "this is a LazyConfig or a script of Detectron2, whose values are known only by running "
        "it. Name a YAML config; a script that calls get_cfg() can save one with cfg.dump()"
    ),
    r"^anchor_t *:": "this is a hyp file; name the model's YAML, and pass this one as {hyp}",
    r"\A(?=[\s\S]*^(imgsz|img_size) *:)[\s\S]*^(hyp|close_mosaic) *:": (
        "these are the options of a run; name its checkpoint or YAML, and pass this file as {hyp}"
    ),
    r"^(depth|width)_multiple *:": "this model YAML has no backbone: and so no layers",
    r"^anchors_p\d\w* *:": "this is a catalogue of anchors with no layers; name the model's YAML",
}


def _finds(pattern: str, source: ConfigText) -> bool:
    return bool(re.search(pattern, source.text.replace("\r", "\n"), re.M))


def _reader(source: ConfigText) -> str | None:
    # A short or untidy list of numbers could be labels, unless its name says otherwise.
    is_named = "anchor" in source.path.name.lower()
    is_numbers = is_named and re.fullmatch(r"\s*\d[\d.,\s]*", re.sub("#.*", "", source.text))
    names = (name for name, pattern in _READERS.items() if _finds(pattern, source))
    return next(names, "anchors_file" if is_numbers else None)


def refusal(source: ConfigText) -> str | None:
    """Why this kind of config has no anchors to work on, if it is such a kind."""
    reasons = (why for pattern, why in _REFUSALS.items() if _finds(pattern, source))
    return next((why.format(hyp=argument("hyp")) for why in reasons), None)


def is_config(source: ConfigText) -> bool:
    return bool(_reader(source) or refusal(source))


def module_for(source: ConfigText) -> TrainerModule:
    if name := _reader(source):
        return cast(TrainerModule, import_module(f"{__name__}.{name}"))
    if not re.sub("#.*", "", source.text).strip():
        raise ConfigError(f"{source.path}: the file is empty")
    reason = refusal(source) or (
        "not a config that can be read; expected a Darknet .cfg, a YOLOv5, YOLOv7, Ultralytics, "
        "Detectron2 or PaddleDetection YAML, an MMDetection, MMYOLO or YOLOX .py, the config.json "
        "of keras-yolo2, keras-yolo3 or aXeleRate, a TensorFlow pipeline.config, a Yolo-FastestV2 "
        ".data, or a file of anchors"
    )
    raise ConfigError(f"{source.path}: {reason}")
