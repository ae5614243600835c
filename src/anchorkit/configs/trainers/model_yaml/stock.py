"""The layers of the stock models, for names such as yolo11n.pt, which the trainer would download.

All of these families are one design: five halvings with a block after each but the first, and a PAN
neck. They differ in their blocks and scales. The layer numbers are those of the published weights.
"""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.yaml_tree import flow_text

STOCK_NAME = re.compile(
    r"(?!.*-p2\.pt|yolo(?!v8|26).*-p2)"  # P2 is published only as these two's YAMLs
    r"yolo(?=v3(?:-spp|-tiny)?u|v5[nsmlx]6?u|v9[tsmce]|v10[nsmblx]|(?:v8|11|12|26)[nsmlx]?[-.])"
    r"(?P<family>v?\d+)(?P<letter>[a-z])?u?(?P<task>-seg|-pose|-obb|-cls|-oiv7|-world(?:v2)?)?"
    r"(?:-sppu)?(?P<levels>-p[26]|6u|-tinyu)?\.(?:yaml|pt)"
)
"""The models that Ultralytics finds or downloads itself."""

_YOLOV5_NAME = re.compile(r"yolov5([nsmlx])\.pt")
_LETTERS = "nsmlx"
_ANCHORS = [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119], [116, 90, 156, 198, 373, 326]]

_Block = tuple[Any, ...]
"""Repeats, module and arguments."""


class _Family(NamedTuple):
    """The neck's blocks are for P4 and P3 on the way down, then for P4 and P5 on the way up.

    Attributes:
        scales: Depth, width and most channels, for the letters n, s, m, l and x.
        ending: What follows the backbone's last stage.
        narrows: A 1x1 convolution comes before each upsampling, and the way up joins that.
    """

    scales: tuple[tuple[float, float, int], ...]
    stages: tuple[_Block, ...]
    ending: tuple[_Block, ...]
    neck: tuple[_Block, ...]
    stem: _Block = (1, "Conv", 64, 3, 2)
    narrows: bool = False


_STAGE_WIDTHS = (128, 256, 512, 1024)
_NECK_WIDTHS = (512, 256, 512, 1024)
_SPPF = (1, "SPPF", 1024, 5)
_V5 = _Family(
    scales=(
        (0.33, 0.25, 1024),
        (0.33, 0.5, 1024),
        (0.67, 0.75, 1024),
        (1, 1, 1024),
        (1.33, 1.25, 1024),
    ),
    stages=tuple((n, "C3", c) for n, c in zip((3, 6, 9, 3), _STAGE_WIDTHS, strict=True)),
    ending=(_SPPF,),
    neck=tuple((3, "C3", c, False) for c in _NECK_WIDTHS),
    stem=(1, "Conv", 64, 6, 2, 2),
    narrows=True,
)
_V8 = _Family(
    scales=((0.33, 0.25, 1024), (0.33, 0.5, 1024), (0.67, 0.75, 768), (1, 1, 512), (1, 1.25, 512)),
    stages=tuple((n, "C2f", c, True) for n, c in zip((3, 6, 6, 3), _STAGE_WIDTHS, strict=True)),
    ending=(_SPPF,),
    neck=tuple((3, "C2f", c) for c in _NECK_WIDTHS),
)
_11 = _Family(
    scales=((0.5, 0.25, 1024), (0.5, 0.5, 1024), (0.5, 1, 512), (1, 1, 512), (1, 1.5, 512)),
    stages=(
        *((2, "C3k2", c, False, 0.25) for c in (256, 512)),
        *((2, "C3k2", c, True) for c in (512, 1024)),
    ),
    ending=(_SPPF, (2, "C2PSA", 1024)),
    neck=tuple((2, "C3k2", c, c == 1024) for c in _NECK_WIDTHS),
)
_12 = _11._replace(
    stages=(*_11.stages[:2], (4, "A2C2f", 512, True, 4), (4, "A2C2f", 1024, True, 1)),
    ending=(),
    neck=(*((2, "A2C2f", c, False, -1) for c in _NECK_WIDTHS[:3]), _11.neck[3]),
)
_26 = _11._replace(
    ending=((*_SPPF, 3, True), _11.ending[1]),
    neck=(*((2, "C3k2", c, True) for c in _NECK_WIDTHS[:3]), (1, "C3k2", 1024, True, 0.5, True)),
)
_FAMILIES = {"v5": _V5, "v8": _V8, "11": _11, "12": _12, "26": _26}
# The head, its arguments after nc, and the file's other keys.
_TASKS: dict[str | None, tuple[str, tuple[Any, ...], dict[str, Any]]] = {
    None: ("Detect", (), {"nc": 80}),
    "-oiv7": ("Detect", (), {"nc": 601}),
    "-seg": ("Segment", (32, 256), {"nc": 80}),
    "-pose": ("Pose", ("kpt_shape",), {"nc": 1, "kpt_shape": [17, 3]}),
    "-obb": ("OBB", (1,), {"nc": 15}),
}


def stock_source(path: Path) -> ConfigText | None:
    """The YAML that a path with no file stands for. None if its layers are not known."""
    if unscaled := unscaled_file(path):
        return replace(ConfigText.read(unscaled), path=path)
    if name := _YOLOV5_NAME.fullmatch(str(path)):
        depth, width, _ = _V5.scales[_LETTERS.index(name[1])]
        keys = {"nc": 80, "depth_multiple": depth, "width_multiple": width, "anchors": _ANCHORS}
        return ConfigText(path, model_text(keys | _layers(_V5, (1, "Detect", "nc", "anchors"))))
    name = STOCK_NAME.fullmatch(str(path))
    if not name or name["family"] not in _FAMILIES or name["task"] not in _TASKS:
        return None
    family, letter = _FAMILIES[name["family"]], name["letter"] or "n"
    if name["levels"] == "-p2":
        p4, p3, *up = family.neck
        family = family._replace(neck=(p4, p3, (*p3[:2], p3[2] // 2, *p3[3:]), p3, *up))
    elif name["levels"]:
        return None
    head, arguments, keys = _TASKS[name["task"]]
    if name["family"] == "26":
        head, keys = head + "26" * (head != "Detect"), keys | {"end2end": True, "reg_max": 1}
    keys = keys | {"scales": {letter: list(family.scales[_LETTERS.index(letter)])}}
    return ConfigText(path, model_text(keys | _layers(family, (1, head, "nc", *arguments))))


def unscaled_file(path: Path) -> Path | None:
    """As in Ultralytics, a missing yolov8s.yaml means the yolov8.yaml beside it, at scale s."""
    unscaled = path.parent / re.sub(r"(\d)[nsmlx](.*\.ya?ml)$", r"\1\2", path.name)
    return unscaled if unscaled != path and os.path.isfile(unscaled) else None


def _layers(design: _Family, head: _Block) -> dict[str, Any]:
    rows: list[list[Any]] = []
    taps = []

    def add(block: _Block, source: int | list[int] = -1) -> int:
        rows.append([source, *block[:2], list(block[2:])])
        return len(rows) - 1

    add(design.stem)
    for width, block in zip(_STAGE_WIDTHS, design.stages, strict=True):
        add((1, "Conv", width, 3, 2))
        taps.append(add(block))
    for block in design.ending:
        add(block)
    n_backbone, n_down, joins = len(rows), len(design.neck) // 2, []
    for block, tap in zip(design.neck[:n_down], taps[-2::-1], strict=False):
        joins.append(add((1, "Conv", block[2], 1, 1)) if design.narrows else len(rows) - 1)
        add((1, "nn.Upsample", "None", 2, "nearest"))
        add((1, "Concat", 1), [-1, tap])
        add(block)
    levels = [len(rows) - 1]
    for block in design.neck[n_down:]:
        add((1, "Conv", block[2] // 2, 3, 2))
        add((1, "Concat", 1), [-1, joins.pop()])
        levels.append(add(block))
    add(head, levels)
    return {"backbone": rows[:n_backbone], "head": rows[n_backbone:]}


def model_text(model: dict[str, Any]) -> str:
    """As these files are written by hand: a line for each layer, and for each row of anchors."""
    lines = []
    for key, value in model.items():
        if isinstance(value, list) and value and all(isinstance(row, list) for row in value):
            lines += [f"{key}:", *(f"  - {flow_text(row)}" for row in value)]
        else:
            lines.append(f"{flow_text(key)}: {flow_text(value)}")
    return "\n".join([*lines, ""])
