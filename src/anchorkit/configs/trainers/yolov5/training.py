"""What YOLOv5 and YOLOv7 take from their flags and hyp file rather than from the model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from anchorkit.configs.config import Config
from anchorkit.configs.options import OTA_ASSUMPTION, ReadOptions
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import Node
from anchorkit.configs.syntax.yaml_tree import parse_yaml
from anchorkit.configs.trainer import Trainer
from anchorkit.detector import AnchorList, Detector, Preprocessing
from anchorkit.detector.assigners import Ratio
from anchorkit.detector.assigners.ratio import V5_HYP
from anchorkit.detector.augmentation import Augmentation, Scale
from anchorkit.errors import Problem

YOLOV5 = Trainer(
    "YOLOv5",
    equal_counts=True,
    order_check="mean_area",
    refit_recall=0.98,
    takes_hyp=True,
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

_V7_HYP = V5_HYP | {"obj": 0.7, "cls": 0.3}
_MIN_SIDE_PX = 2.0


def default_side(coarsest_stride: int) -> int:
    """The P6 models are made for 1280 px."""
    return 1280 if coarsest_stride == 64 else 640


def training_config(
    path: Path, trainer: Trainer, anchors: AnchorList, side: int, options: ReadOptions
) -> Config:
    """A config without classes or origin. `side` is the input size unless the user gave one."""
    hyp = _read_hyp(options)
    is_v7 = trainer is YOLOV7 or bool(hyp and hyp.get("loss_ota"))
    trainer, loss, scale = (YOLOV7, _V7_HYP, 0.9) if is_v7 else (YOLOV5, V5_HYP, 0.5)
    if hyp is None:
        options.assume(
            f"The hyp file is the default (anchor_t 4, scale {scale}); pass yours if not."
        )
    else:
        if missing := [key for key in ("anchor_t", "scale") if not hyp.get(key)]:
            options.assume(f"The hyp file has no {' or '.join(missing)}; the default is used.")
        loss = {
            key: hyp.number_at(key, value, 1 if key == "anchor_t" else 0)
            for key, value in loss.items()
        }
        scale = hyp.number_at("scale", scale)
    if is_v7 and (hyp is None or hyp.number_at("loss_ota", 1) == 1):
        options.assume(OTA_ASSUMPTION)
    input_wh = options.input_size((side, side), anchors.strides[-1], because="the usual size")
    is_square = input_wh[0] == input_wh[1]
    prepared = "" if is_square else " on images padded to {}x{} beforehand".format(*input_wh)
    advice = (
        f"The size is not in the file: train with --img {max(input_wh)}{prepared}, and give "
        "`check` the same size.",
        *(() if hyp else ["An anchors: key in the hyp file would replace these anchors."]),
    )
    step = Scale(1 - scale, (1.1 if is_v7 else 1) + scale)
    augmentation = Augmentation(() if step == Scale(1, 1) else (step,))
    resize = options.resize_mode("letterbox")
    preprocessing = Preprocessing(input_wh, resize, augmentation, _MIN_SIDE_PX)
    return Config(
        path=path,
        trainer=replace(trainer, advice=trainer.advice + advice),
        detector=Detector(anchors, Ratio(loss["anchor_t"]), preprocessing),
        classes=None,
        loss_settings=dict(loss),
        problems=_anchors_override(hyp),
    )


def _read_hyp(options: ReadOptions) -> Node | None:
    if options.hyp is None:
        return None
    hyp = parse_yaml(ConfigText.read(options.hyp))
    # A run's opt.yaml holds the values under hyp:.
    inner = hyp.get("hyp")
    hyp = inner if inner and isinstance(inner.value, dict) else hyp
    if hyp.value.keys().isdisjoint({*V5_HYP, "scale", "lr0", "anchors"}) or hyp.get("backbone"):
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
