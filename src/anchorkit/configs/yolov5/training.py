"""What YOLOv5 and YOLOv7 take from their flags and hyp file rather than from the model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from anchorkit.configs.request import OTA_ASSUMPTION, Request
from anchorkit.configs.source import Source
from anchorkit.configs.trainer import Trainer
from anchorkit.configs.tree import Node
from anchorkit.configs.yaml_tree import parse_yaml
from anchorkit.detector.assigners import Ratio
from anchorkit.detector.augmentation import Augmentation, Scale
from anchorkit.errors import Problem

YOLOV5 = Trainer(
    "YOLOv5",
    equal_counts=True,
    order_check="mean_area",
    refit_recall=0.98,
    advice=(
        "Pass the file to train.py with --cfg: with --weights alone, or --resume, the "
        "checkpoint's anchors win.",
    ),
)
YOLOV7 = replace(
    YOLOV5,
    name="YOLOv7",
    order_check="end_anchors",
    advice=(
        *YOLOV5.advice,
        "cfg/deploy holds a second copy of the anchors: give it the same ones before you "
        "reparameterise the model.",
    ),
)

_V5_LOSS = {
    "anchor_t": 4.0,
    "box": 0.05,
    "obj": 1.0,
    "cls": 0.5,
    "obj_pw": 1.0,
    "cls_pw": 1.0,
    "fl_gamma": 0.0,
    "label_smoothing": 0.0,
}
_V7_LOSS = _V5_LOSS | {"obj": 0.7, "cls": 0.3}
_MIN_SIDE_PX = 2.0


def customary_side(coarsest_stride: int) -> int:
    """The P6 models are made for 1280 px."""
    return 1280 if coarsest_stride == 64 else 640


def training_settings(trainer: Trainer, side: int, stride: int, request: Request) -> dict[str, Any]:
    """Fields of a `Config`. `side` is the input size unless one was asked for."""
    hyp = _read_hyp(request)
    is_v7 = trainer is YOLOV7 or bool(hyp and hyp.get("loss_ota"))
    trainer, loss, scale = (YOLOV7, _V7_LOSS, 0.9) if is_v7 else (YOLOV5, _V5_LOSS, 0.5)
    if hyp is None:
        request.assume(
            f"The hyp file is the default (anchor_t 4, scale {scale}); pass yours if not."
        )
    else:
        if missing := [key for key in ("anchor_t", "scale") if not hyp.get(key)]:
            request.assume(f"The hyp file has no {' or '.join(missing)}; the default is used.")
        loss = {
            key: hyp.number_at(key, value, 1 if key == "anchor_t" else 0)
            for key, value in loss.items()
        }
        scale = hyp.number_at("scale", scale)
    if is_v7 and (hyp is None or hyp.number_at("loss_ota", 1) == 1):
        request.assume(OTA_ASSUMPTION)
    input_wh = request.input_size((side, side), stride, because="the customary size")
    problems = _anchors_override(hyp)
    is_square = input_wh[0] == input_wh[1]
    prepared = "" if is_square else " on images padded to {}x{} beforehand".format(*input_wh)
    advice = (
        f"The size is not in the file: train with --img {max(input_wh)}{prepared}, and give "
        "`check` the same --size.",
        *(() if hyp else ["An anchors: key in the hyp file would replace these anchors."]),
    )
    step = Scale(1 - scale, (1.1 if is_v7 else 1) + scale)
    return {
        "trainer": replace(trainer, advice=trainer.advice + advice),
        "input_size": input_wh,
        "resize": request.resize_mode("letterbox"),
        "rule": Ratio(loss["anchor_t"]),
        "augmentation": Augmentation(() if step == Scale(1, 1) else (step,)),
        "min_side_px": _MIN_SIDE_PX,
        "loss_settings": dict(loss),
        "problems": problems,
    }


def _read_hyp(request: Request) -> Node | None:
    path = request.take_hyp()
    if path is None:
        return None
    hyp = parse_yaml(Source.read(path))
    # A run's opt.yaml holds the values under hyp:.
    inner = hyp.get("hyp")
    hyp = inner if inner and isinstance(inner.value, dict) else hyp
    if hyp.value.keys().isdisjoint({*_V5_LOSS, "scale", "lr0", "anchors"}) or hyp.get("backbone"):
        raise hyp.error("not a hyp file; expected keys such as anchor_t and scale")
    return hyp


def _anchors_override(hyp: Node | None) -> tuple[Problem, ...]:
    count = hyp and hyp.get("anchors")
    if not (count and count.value):
        return ()
    message = (
        "anchors: in the hyp file makes the trainer drop the model's anchors; delete this line"
    )
    return (count.problem("hyp_overrides_anchors", message),)
