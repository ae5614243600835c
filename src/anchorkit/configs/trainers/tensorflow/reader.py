"""A pipeline.config into a `Config`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from anchorkit.configs.config import Config
from anchorkit.configs.options import ReadOptions
from anchorkit.configs.syntax.proto_message import Message
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.trainer import Command, Trainer
from anchorkit.configs.trainers import ANCHOR_FREE
from anchorkit.configs.trainers.tensorflow.anchors import GeneratorReader, fixed_input_wh
from anchorkit.configs.trainers.tensorflow.extractors import Extractor, read_extractor
from anchorkit.configs.trainers.tensorflow.preprocessing import (
    at_asked_size,
    read_resizer,
    training_problems,
    with_training,
)
from anchorkit.detector import Detector, Preprocessing
from anchorkit.detector.assigners.grid_iou import Border
from anchorkit.detector.assigners.iou import Fallback, MaxIou
from anchorkit.detector.generators.tensorflow import SsdAnchors
from anchorkit.errors import Problem, argument

_FORCED = Fallback("first", "first_box")
_MATCHER_FIELDS = (
    "matched_threshold unmatched_threshold ignore_thresholds negatives_lower_than_unmatched "
    "force_match_for_each_row use_matmul_gather"
)
_ADVICE = (
    "Train into an empty model_dir, and export with this same config: checkpoints hold no anchors.",
)


def read(source: ConfigText, options: ReadOptions) -> Config:
    root = Message.parse(source)
    model = model_message(root)
    extractor = read_extractor(model, options)
    reader = GeneratorReader(model, extractor)
    extractor = replace(extractor, levels=reader.levels())
    resized = at_asked_size(read_resizer(model), extractor, options)
    generator = reader.generator(extractor.levels, resized)
    problems = [*reader.problems, *_size_problems(model, extractor, resized)]
    assigner = _rpn_assigner(model) if model.name == "faster_rcnn" else _assigner(model, problems)
    _state_sizes(source, resized, isinstance(generator, SsdAnchors), options)
    return Config(
        path=source.path,
        trainer=_trainer(extractor),
        detector=Detector(generator, assigner, with_training(resized, root, options)),
        classes=model.get("num_classes", 0).whole(0) or None,
        problems=(*problems, *training_problems(root)),
    )


def model_message(root: Message) -> Message:
    model = root.message("model").choice()
    if model.name == "center_net":
        raise model.node.error(ANCHOR_FREE)
    if model.name not in ("ssd", "faster_rcnn"):
        raise model.node.error(f"the model is {model.name}; expected ssd or faster_rcnn")
    return model


def _trainer(extractor: Extractor) -> Trainer:
    script = "model_main_tf2.py" if extractor.kind.endswith("_keras") else "model_main.py"
    return Trainer(
        "TensorFlow Object Detection",
        fixed_input=extractor.kind.startswith("embedded"),
        size_multiple=extractor.size_multiple,
        min_input_px=extractor.min_side_px,
        command=Command(f"python {script} --pipeline_config_path {{config}} --model_dir MODEL_DIR"),
        advice=_ADVICE,
    )


def _rpn_assigner(model: Message) -> MaxIou:
    """Its thresholds are set in the API's code."""
    border = Border("clip" if model.flag("clip_anchors_to_image") else "prune")
    return MaxIou(positive=0.7, negative=0.3, fallback=_FORCED, border=border)


def _assigner(model: Message, problems: list[Problem]) -> MaxIou:
    matcher, similarity = model.message("matcher").choice(), model.message("similarity_calculator")
    for part in (matcher, *([similarity.choice()] if similarity else [])):
        if part.name not in ("argmax_matcher", "iou_similarity"):
            raise part.node.error(
                f"{part.name} is not modelled; only argmax_matcher with iou_similarity is"
            )
    matcher.require_known(_MATCHER_FIELDS.split())
    for name, usual in (("ignore_thresholds", False), ("negatives_lower_than_unmatched", True)):
        if matcher.flag(name, usual) != usual:
            raise matcher.get(name, usual).error(
                f"{name}: {str(not usual).lower()} is not modelled"
            )
    matched, unmatched = (matcher.get(f"{un}matched_threshold", 0.5) for un in ("", "un"))
    if (positive := matched.positive()) > 1:
        raise matched.unexpected("an IoU of at most 1")
    if unmatched.number(0) > positive:
        message = (
            f"unmatched_threshold is above matched_threshold, which stops the trainer; both are "
            f"taken as {positive:g}"
        )
        problems.append(unmatched.problem("threshold_order", message))
    fallback = _FORCED if matcher.flag("force_match_for_each_row") else None
    return MaxIou(positive=positive, negative=min(unmatched.number(), positive), fallback=fallback)


def _size_problems(
    model: Message, extractor: Extractor, resized: Preprocessing
) -> Iterator[Problem]:
    input_wh = fixed_input_wh(resized)
    if input_wh and not all(map(extractor.takes, input_wh)):
        multiple = f", in multiples of {extractor.size_multiple}" * (extractor.size_multiple > 1)
        yield model.message("image_resizer").node.problem(
            "unfit_input",
            f"the input is {input_wh[0]}x{input_wh[1]}, which stops the trainer: the feature "
            f"extractor takes sides from {extractor.min_side_px} px{multiple}. Change it, or pass "
            f"{argument('size')}",
        )


def _state_sizes(
    source: ConfigText, resized: Preprocessing, is_relative: bool, options: ReadOptions
) -> None:
    w, h = resized.input_size
    named = re.search(r"_(\d{3,4})x\1_", source.path.name)
    if resized.resize == "none":
        options.assume(f"Images are not resized. Anchors are shown on an input of {w}x{h}.")
    elif named and options.size is None and int(named[1]) not in (w, h):
        options.assume(f"The input is the resizer's {w}x{h}, not the size in the file's name.")
    if is_relative and fixed_input_wh(resized) is None:
        options.assume(f"The anchors follow each image's short side, which is taken as {h} px.")
