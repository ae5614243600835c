"""What YOLOv5 and YOLOv7 take from their flags and hyp file rather than from the model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from anchorkit.configs.config import Config
from anchorkit.configs.options import OTA_ASSUMPTION, USUAL_SIZE, ReadOptions, whole_cells
from anchorkit.configs.syntax.tree import Node
from anchorkit.configs.trainer import Command, SizeFlags, Trainer
from anchorkit.configs.trainers.yolov5.hyp import read_hyp
from anchorkit.configs.trainers.yolov5.input_size import NOTHING_RECORDED, RecordedInput
from anchorkit.detector import AnchorList, Detector, Preprocessing
from anchorkit.detector.assigners import Ratio
from anchorkit.detector.assigners.shape import V5_HYP
from anchorkit.detector.augmentation import Augmentation, Scale
from anchorkit.errors import Problem

_FLAGS = "--cfg {config} --data {data} --img {size}"
_V5_COMMAND = Command(
    f"python train.py {_FLAGS}",
    fine_tuning="--weights {weights}",
    from_scratch="--weights ''",
    data_suffixes=(".yaml", ".yml"),
    stock_weights=(("yolov5[nsmlx](6|-seg)?", r"\g<0>.pt"),),
    other_weights="WEIGHTS.pt",
)
_V7_WEIGHTS = (
    ("yolov7[-_]tiny", "yolov7-tiny.pt"),
    ("yolov7(x|-w6|-e6e?|-d6)?", r"\g<0>_training.pt"),
)
# By the detection layer, which train.py cannot train.
_OTHER_SCRIPTS = {"IAuxDetect": "train_aux.py", "Segment": "segment/train.py"}

YOLOV5 = Trainer(
    "YOLOv5",
    equal_counts=True,
    order_check="mean_area",
    refit_recall=0.98,
    takes_hyp=True,
    takes_classes_from_data=True,
    label_loader="yolov5",
    aspect_setting="ar_thr of box_candidates() in utils/augmentations.py",
    size_flags=SizeFlags("--img {size}", "--imgsz {height} {width}"),
    command=_V5_COMMAND,
)
YOLOV7 = replace(
    YOLOV5,
    name="YOLOv7",
    order_check="end_anchors",
    label_loader="yolov7",
    aspect_setting="ar_thr of box_candidates() in utils/datasets.py",
    size_flags=SizeFlags("--img {size}", "--img-size {height} {width}"),
    command=replace(_V5_COMMAND, stock_weights=_V7_WEIGHTS),
)

_V7_HYP = V5_HYP | {"obj": 0.7, "cls": 0.3}
_MIN_SIDE_PX = 2.0


def training_config(
    path: Path,
    trainer: Trainer,
    anchors: AnchorList,
    side: int,
    options: ReadOptions,
    *,
    module: str = "Detect",
    recorded: RecordedInput = NOTHING_RECORDED,
) -> Config:
    """A config without classes.

    `side` is the input size if nothing else gives one. `module` names the detection layer.
    """
    run = read_hyp(options)
    hyp = run.values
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
    stride, own_wh, because = anchors.strides[-1], (side, side), USUAL_SIZE
    if run.side:
        side = whole_cells(run.side, stride)
        own_wh, because = (side, side), f"as in {options.hyp}"
    elif recorded.size:
        own_wh, because = recorded.size, "as the comment above the anchors says"
    input_wh = options.input_size(own_wh, stride, because=because)
    steps = [Scale(1 - scale, (1.1 if is_v7 else 1) + scale), *[Scale(0.5, 1.5)] * run.multi_scale]
    augmentation = Augmentation(tuple(step for step in steps if step != Scale(1, 1)))
    resize = options.resize_mode(recorded.resize)
    preprocessing = Preprocessing(
        input_wh, resize, augmentation, _MIN_SIDE_PX, max_aspect=20 if is_v7 else 100
    )
    assert trainer.command
    words = f"python {_OTHER_SCRIPTS.get(module, 'train.py')} {_FLAGS}"
    command = replace(trainer.command, words=words, hyp=run.path)
    return Config(
        path=path,
        trainer=replace(trainer, command=command, advice=tuple(_advice(path, preprocessing))),
        detector=Detector(anchors, Ratio(loss["anchor_t"]), preprocessing),
        classes=None,
        loss_settings=dict(loss),
        problems=_anchors_override(hyp),
    )


def _advice(path: Path, preprocessing: Preprocessing) -> Iterator[str]:
    w, h = preprocessing.input_size
    if preprocessing.resize == "stretch":
        yield f"Stretch the images to {w}x{h} before training: the trainer keeps their aspect."
    elif preprocessing.resize == "none":
        yield f"Cut the images into tiles of {w}x{h} before training: the trainer resizes them."
    elif w != h:
        yield f"Pad the images to {w}x{h} before training: the trainer's input is square."
    folder = path.absolute().parent
    if folder.name == "training" and folder.with_name("deploy").is_dir():
        yield (
            "The model's YAML in cfg/deploy has its own copy of the anchors. Give it the same ones "
            "before you reparameterise the model."
        )


def _anchors_override(hyp: Node | None) -> tuple[Problem, ...]:
    count = hyp and hyp.get("anchors")
    if not (count and count.value):
        return ()
    message = (
        "anchors: in the hyp file makes the trainer drop the model's anchors; delete this line"
    )
    return (count.problem("hyp_overrides_anchors", message),)
