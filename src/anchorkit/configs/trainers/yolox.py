"""A YOLOX Exp file as a `Config`. What it does not set has the value of YOLOX's base class.

YOLOX returns all that NMS leaves, so it has no limit of detections.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from anchorkit.configs.description import Description, ReadOptions
from anchorkit.configs.syntax.python import evaluate_attributes, parse_python
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import Node
from anchorkit.configs.trainer import Command, SizeFlags, Trainer
from anchorkit.detector import Detector, Points, Preprocessing, SimOTA
from anchorkit.detector.augmentation import Augmentation, Scale, Step, one_of
from anchorkit.errors import ConfigError
from anchorkit.geometry.placement import MAX_SIDE_PX
from anchorkit.models import Model

YOLOX = Trainer(
    "YOLOX",
    is_tunable=False,
    max_boxes_setting="max_labels of TrainTransform in the Exp's get_data_loader()",
    size_flags=SizeFlags(
        "self.input_size = ({height}, {width})",
        "python tools/export_onnx.py -f EXP.py -c BEST.pth",
        None,
    ),
    command=Command(
        "python tools/train.py -f {config}",
        fine_tuning="-c {weights}",
        without_config="python tools/train.py -f EXP.py -c {weights}",
        stock_weights=(("yolox_(nano|tiny|[smlx])", r"\g<0>.pth"),),
        other_weights="WEIGHTS.pth",
    ),
)

_STRIDES = (8, 16, 32)
_MIN_SIDE_PX = 1.0
_MAX_BOXES = 120


def read(source: ConfigText, options: ReadOptions) -> Description:
    exp = _settings(source)
    strides = options.model_strides or _STRIDES
    assumption = (
        f"The strides are {list(strides)}, and what the file does not set is YOLOX's default. "
        "The assigner is that of YOLOX since 2023; in 0.3.0 a candidate is also inside the box."
    )
    preprocessing = Preprocessing(
        _own_size(exp), "letterbox", min_side_px=_MIN_SIDE_PX, max_boxes_per_image=_MAX_BOXES
    )
    classes = exp.get("num_classes")
    return Description(
        path=source.path,
        trainer=YOLOX,
        detector=Detector(Points(strides), SimOTA(), preprocessing),
        classes=classes.whole() if classes else 80,
        head_options={"flavour": "yolox"},
        assumptions=[assumption],
        follow=partial(_at_input, exp),
    )


def read_trained(model: Model, options: ReadOptions) -> Description:
    """An export says nothing of its training, so it counts as an Exp that sets only its size."""
    w, h = model.input_size or (640, 640)
    exp = f"class Exp:\n def __init__(self): self.input_size = {h}, {w}"
    return read(ConfigText(model.path, exp), replace(options, model_strides=model.strides))


def _at_input(exp: Node, found: Description) -> Description:
    """`random_size` is absolute, so another input needs another one, in the same proportion."""
    own_wh, (w, h) = _own_size(exp), found.detector.input_size
    stated = exp.get("random_size")
    own: Sequence[float] = stated.pair() if stated else ()
    # On a smaller input, the steps to each side would reach down to nothing.
    if not own and h < own_wh[1] and (spread := exp.number_at("multiscale_range", 5)):
        own = own_wh[1] / 32 - spread, own_wh[1] / 32 + spread
    sizes = [max(round(steps * h / own_wh[1]), 1) for steps in own]
    if (w, h) != own_wh:
        also = f", and random_size to {tuple(sizes)}," if sizes else ""
        found = found.advising(f"Set input_size and test_size to ({h}, {w}){also} in the Exp file.")
    return found.with_preprocessing(augmentation=Augmentation(tuple(_steps(exp, sizes, h))))


def _settings(source: ConfigText) -> Node:
    """The attributes that `Exp.__init__` sets."""
    module = parse_python(source).body
    classes = [part for part in module if isinstance(part, ast.ClassDef) and part.name == "Exp"]
    if not classes:
        raise ConfigError(f"{source.path}: there is no class Exp")
    methods = (part for part in classes[-1].body if isinstance(part, ast.FunctionDef))
    body = next((method.body for method in methods if method.name == "__init__"), [])
    constants = [part for part in module if isinstance(part, ast.Assign)]
    return evaluate_attributes(source, [*constants, *body])


def _own_size(exp: Node) -> tuple[int, int]:
    size = exp.get("input_size")
    h, w = (side.whole() for side in size.two_items().value) if size else (640, 640)
    if size and max(h, w) > MAX_SIDE_PX:
        raise size.unexpected(f"sides of {MAX_SIDE_PX:,} or less")
    return w, h


def _steps(exp: Node, random_size: list[int], input_h: int) -> Iterator[Step]:
    mosaic = Scale(0.1, 2)
    if scale := exp.get("mosaic_scale"):
        mosaic = Scale(*scale.factor_range())
    chance = min(exp.number_at("mosaic_prob", 1), 1)
    yield from one_of([Augmentation((mosaic,)), Augmentation()], [chance, 1 - chance])
    # Both settings count steps of 32 px in the input's height.
    if random_size:
        low, high = (32 * steps / input_h for steps in random_size)
        yield Scale(low, high)
    elif spread := 32 * exp.number_at("multiscale_range", 5) / input_h:
        yield Scale(max(1 - spread, 32 / input_h), 1 + spread)
