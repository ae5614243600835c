"""mmengine's Python configs, which inherit through `_base_` or `read_base()`.

A stock config that is named as a base, but is not here, is stood in for by an outline, which holds
only what bears on anchors. An empty `dict()` in it keeps the place of a transform that does not,
because child configs change transforms by their position.
"""

from __future__ import annotations

import keyword
import os
import re
from collections.abc import Iterator
from functools import partial
from importlib.machinery import PathFinder
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

from anchorkit.configs.syntax.inheritance import Language, Outline, deepest_dict, nested
from anchorkit.configs.syntax.python import evaluate
from anchorkit.configs.syntax.text import Splice
from anchorkit.configs.syntax.tree import UNKNOWN, Keys, Node

_OPENING = re.compile(r"(?:dict\s*\(|\{)(?:\r?\n[ \t]*)?")

_V3 = [
    [(10, 13), (16, 30), (33, 23)],
    [(30, 61), (62, 45), (59, 119)],
    [(116, 90), (156, 198), (373, 326)],
]
_V3_MOBILE_320 = [
    [(10, 15), (24, 36), (72, 42)],
    [(35, 87), (102, 96), (60, 170)],
    [(220, 125), (128, 222), (264, 266)],
]
_V4 = [
    [(12, 16), (19, 36), (40, 28)],
    [(36, 75), (76, 55), (72, 146)],
    [(142, 110), (192, 243), (459, 401)],
]
_P6 = [
    [(19, 27), (44, 40), (38, 94)],
    [(96, 68), (86, 152), (180, 137)],
    [(140, 301), (303, 264), (238, 542)],
    [(436, 615), (739, 380), (925, 792)],
]

_MMYOLO = """
anchors, strides, img_scale = {anchors}, {strides}, {size}
num_classes, num_det_layers, prior_match_thr = {classes}, len(strides), 4
scaling_ratio_range = {scales}
affine_scale = scaling_ratio_range[1] - 1
model_test_cfg = dict(max_per_img=300)
model = dict(test_cfg=model_test_cfg, bbox_head=dict(
    type="YOLOv{version}Head",
    head_module=dict(num_classes=num_classes, featmap_strides=strides, num_base_priors=3),
    prior_generator=dict(type="YOLOAnchorGenerator", base_sizes=anchors, strides=strides)))
pre_transform = [dict(), dict()]
mosaic_affine_pipeline = [
    dict(type="Mosaic", img_scale=img_scale),
    dict(type="YOLOv5RandomAffine", scaling_ratio_range=scaling_ratio_range)]
randchoice_mosaic_pipeline = dict(
    type="RandomChoice", transforms=[mosaic_affine_pipeline, mosaic_affine_pipeline])
train_pipeline = [*pre_transform, {mosaic}, dict(), dict(), dict(), dict()]
test_pipeline = [
    dict(), dict(type="YOLOv5KeepRatioResize", scale=img_scale),
    dict(type="LetterResize", scale=img_scale), dict(), dict()]
"""
_MMDETECTION = """
model = dict(bbox_head=dict(type="YOLOV3Head", num_classes=80, anchor_generator=dict(
    type="YOLOAnchorGenerator", base_sizes={anchors}, strides=[32, 16, 8])),
    test_cfg=dict(max_per_img=100))
train_pipeline = [
    dict(), dict(), dict(type="Expand", ratio_range=(1, 2)), dict(type="MinIoURandomCrop"),
    dict(type="RandomResize", scale={scale}, keep_ratio=True), dict(), dict(), dict()]
test_pipeline = [
    dict(), dict(type="Resize", scale=({side}, {side}), keep_ratio=True), dict(), dict()]
"""
_RETINANET = """
model = dict(
    data_preprocessor=dict(pad_size_divisor=32),
    bbox_head=dict(type="RetinaHead", num_classes=80, anchor_generator=dict(
        type="AnchorGenerator", octave_base_scale=4, scales_per_octave=3, ratios=[0.5, 1, 2],
        strides=[8, 16, 32, 64, 128])),
    test_cfg=dict(max_per_img=100),
    train_cfg=dict(assigner=dict(type="MaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.4)))
"""
_RCNN = """
model = dict(
    data_preprocessor=dict(pad_size_divisor=32),
    rpn_head=dict(type="RPNHead", anchor_generator=dict(
        type="AnchorGenerator", scales=[8], ratios=[0.5, 1, 2], strides=[4, 8, 16, 32, 64])),
    roi_head=dict(bbox_head={boxes}, mask_head={masks}),
    test_cfg=dict(rpn=dict(max_per_img=1000), rcnn=dict(max_per_img=100)),
    train_cfg=dict(rpn=dict(allowed_border={border}, assigner=dict(
        type="MaxIoUAssigner", pos_iou_thr=0.7, neg_iou_thr=0.3, min_pos_iou=0.3))))
"""
_COCO = """
resize = dict(type="Resize", scale=(1333, 800), keep_ratio=True)
train_pipeline = [dict(), dict(), resize, dict(), dict()]
test_pipeline = [dict(), resize, dict(), dict()]
"""
_LOADERS = """
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
"""
_REPEATED = "train_dataloader = dict(dataset=train_dataloader)"

_YOLOV5 = re.compile(r"yolov5_([nsmlx])(-v61|-p6-v62)_syncbn(_fast|-detect)?_8xb16-300e_coco\.py")
_YOLOV7 = re.compile(r"yolov7_(tiny|l|x|(?:w|d|e|e2e)-p6)_syncbn_fast_8x16b-300e_coco\.py")
# MMYOLO's configs for other datasets. Their anchors and classes are not held here.
_DERIVED = re.compile(
    r"yolov(?:5_[nsmlx]-v61|(7)_tiny)_[\w-]+-\d+e_(?:cat|balloon|crowdhuman|(voc))\.py"
)
_YOLOV3 = re.compile(
    r"yolov3_(d53_8xb8|mobilenetv2_8xb24)-(?:amp-)?(?:ms-)?(320|416|608)-(?:273|300)e_coco\.py"
)
# Without a schedule in its name, it is one of the files in _base_/models.
_WITH_FPN = re.compile(
    r"(retinanet|(?:faster|mask|cascade|cascade-mask)-rcnn)_(?:r18|r50|r101|x101-\d+x4d)_fpn"
    r"(_(?:1x|2x|20e)_coco)?\.py"
)


def kind(node: Node | None) -> str:
    """The `type` of a dict, without its scope."""
    named = node.at("type") if node else None
    return named.rpartition(".")[2] if isinstance(named, str) else ""


def _outline_of(reference: str) -> Outline | None:
    """The outline of the stock config that `reference` names, if it names one."""
    name = PurePosixPath(reference.rpartition("::")[2]).name
    if found := _YOLOV5.fullmatch(name):
        scales = (0.5, 1.5) if found[1] in "ns" else (0.1, 1.9)
        text = _mmyolo(5, _P6 if "p6" in found[2] else _V3, scales)
    elif found := _YOLOV7.fullmatch(name):
        scales = (0.5, 1.6) if found[1] == "tiny" else (0.1, 2.0)
        text = _mmyolo(7, _P6 if "p6" in found[1] else _V4, scales)
    elif found := _DERIVED.fullmatch(name):
        scales = (0.5, 1.6) if found[1] else (0.24456, 1.75544) if found[2] else (0.5, 1.5)
        text = _mmyolo(7 if found[1] else 5, None, scales, 512 if found[2] else 640)
    elif found := _YOLOV3.fullmatch(name):
        side, is_mobile = int(found[2]), "mobile" in found[1]
        anchors = _V3_MOBILE_320 if is_mobile and side == 320 else _V3
        scale = sorted({(320, 320), (side, side)})
        text = _MMDETECTION.format(anchors=anchors[::-1], side=side, scale=scale)
        text += _LOADERS + _REPEATED * is_mobile
    elif found := _WITH_FPN.fullmatch(name):
        text = _with_fpn(found[1]) + (_COCO + _LOADERS if found[2] else "")
    else:
        return None
    return Outline(Path(reference), text)


def _with_fpn(model: str) -> str:
    if model == "retinanet":
        return _RETINANET
    head, is_cascade = {"num_classes": 80}, "cascade" in model
    return _RCNN.format(
        boxes=[head] * 3 if is_cascade else head,
        masks=head if "mask" in model else None,
        border=0 if is_cascade else -1,
    )


def _mmyolo(
    version: int,
    anchors: list[list[tuple[int, int]]] | None,
    scales: tuple[float, float],
    side: int = 640,
) -> str:
    return (_MMYOLO + _LOADERS).format(
        version=version,
        anchors=anchors,
        classes=anchors and 80,
        strides=[8, 16, 32, 64] if anchors is _P6 else [8, 16, 32],
        size=(1280, 1280) if anchors is _P6 else (side, side),
        scales=scales,
        mosaic="*mosaic_affine_pipeline" if version == 5 else "randchoice_mosaic_pipeline",
    )


def _locate(reference: Node) -> Path | Outline | None:
    """A config copied out of its repository often lacks a base that has no bearing on anchors."""
    package, _, name = reference.value.rpartition("::")
    here = reference.source.path.parent
    folders = _package_folders(package, here) if package else [here]
    paths = (folder / (name + suffix) for folder in folders for suffix in ("", ".txt"))
    return next(filter(os.path.isfile, paths), None) or _outline_of(reference.value)


def _package_folders(package: str, here: Path) -> Iterator[Path]:
    """Where a package keeps its configs: as it is installed, or in a checkout around `here`."""
    if not package.isidentifier():
        return
    # The finder looks at file names only: it imports nothing.
    spec = PathFinder.find_spec(package)
    installed = map(Path, (spec and spec.submodule_search_locations) or [])
    around = (folder / package for folder in (here.absolute(), *here.absolute().parents))
    for root in filter(os.path.isdir, chain(installed, around)):
        yield from (root / ".mim" / "configs", root, root.parent / "configs")


def _override(own: Node, keys: Keys, value: Any, *, tuples: bool) -> Splice:
    holder, rest = deepest_dict(own, keys)
    source = own.source
    if _holds_unknown(value):
        raise own.error(
            f"{keys[-1]} cannot be repeated here unless it is run; copy it into this file"
        )
    text = _python(nested(rest[1:], value), tuples)
    opening = _OPENING.match(source.text, holder.start)
    is_literal = holder is not own and holder.source is source and holder.style == "flow"
    if is_literal and opening and rest[0] not in holder.value:
        name = f"{rest[0]!r}: " if opening[0].startswith("{") else f"{rest[0]}="
        gap = opening[0][len(opening[0].rstrip()) :] or " "
        return Splice(opening.end(), opening.end(), f"{name}{text},{gap}")
    root, *way = keys[: len(keys) - len(rest) + 1]
    target = f"{root}" + "".join(f"[{key!r}]" for key in way)
    return source.lines_after(len(source.text.rstrip()), ["", f"{target} = {text}"])


def _holds_unknown(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return value is UNKNOWN or any(map(_holds_unknown, parts))


def _python(value: Any, tuples: bool) -> str:
    if isinstance(value, dict):
        texts = {key: _python(item, tuples) for key, item in value.items()}
        if all(key.isidentifier() and not keyword.iskeyword(key) for key in value):
            return f"dict({', '.join(f'{key}={text}' for key, text in texts.items())})"
        return f"{{{', '.join(f'{key!r}: {text}' for key, text in texts.items())}}}"
    if not isinstance(value, list):
        return ascii(value)
    items = ", ".join(_python(item, tuples) for item in value)
    # The transforms insist on tuples for sizes and ranges.
    is_pair = len(value) == 2 and all(isinstance(item, int | float) for item in value)
    return f"({items})" if tuples and is_pair else f"[{items}]"


LANGUAGE = Language(evaluate, _locate, partial(_override, tuples=True), tuples=True)
WITH_LISTS = Language(evaluate, _locate, partial(_override, tuples=False))
"""For scales and ratios, where two numbers are a list like any other."""
