"""The pipeline.config of the TensorFlow Object Detection API. Defaults are those of its protos."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from anchorkit.configs.config import Config
from anchorkit.configs.description import Assumptions, Description, ReadOptions, Scaling, Unless
from anchorkit.configs.generator_values import MAX_INPUT_PX
from anchorkit.configs.syntax.proto import Message
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.trainer import Command, Trainer
from anchorkit.configs.trainers import ANCHOR_FREE
from anchorkit.configs.trainers.tensorflow_anchors import AnchorSettings, fixed_input_wh
from anchorkit.detector import Detector, Limit, Padding, Preprocessing
from anchorkit.detector.assigners.grid_iou import Border
from anchorkit.detector.assigners.iou import Fallback, MaxIou
from anchorkit.detector.augmentation import Augmentation, Scale, Step, Window
from anchorkit.errors import Problem, argument

# The fields that make up `Preprocessing.input_size`, with their defaults.
_SIZE_FIELDS = {
    "fixed_shape_resizer": {"width": 300, "height": 300},
    "keep_aspect_ratio_resizer": {"max_dimension": 1024, "min_dimension": 600},
}
_RESIZER_FIELDS = "resize_method convert_to_grayscale pad_to_max_dimension per_channel_pad_value"
_MATCHER_FIELDS = (
    "matched_threshold unmatched_threshold ignore_thresholds negatives_lower_than_unmatched "
    "force_match_for_each_row use_matmul_gather"
)
_UNRESIZED_WH = (1024, 1024)
_SCALE_AND_PAD = "random_scale_crop_and_pad_to_square"
_CHANGES_SIZES = re.compile("crop|pad|rotation|concat|resize_image|autoaugment")
_FORCED = Fallback("first", "first_box")
_ADVICE = (
    "Train into an empty model_dir, and export with this same config: checkpoints hold no anchors."
)


def read(source: ConfigText, options: ReadOptions) -> Description:
    root = Message.parse(source)
    settings = AnchorSettings(model := _model(root))
    resized = _resizing(model.message("image_resizer").choice())
    generator, extractor = settings.generator(resized), settings.extractor
    problems, assumed = settings.problems, settings.assumed
    assigner = _assigner(model, problems)
    max_boxes = root.message("train_input_reader").get("max_number_of_boxes", 100).whole()
    steps = [step for option in _augmentations(root) for step in _steps(option, resized, assumed)]
    trained = replace(
        resized, augmentation=Augmentation(tuple(steps)), max_boxes_per_image=max_boxes
    )
    script = "model_main_tf2.py" if extractor.kind.endswith("_keras") else "model_main.py"
    trainer = Trainer(
        "TensorFlow Object Detection",
        max_boxes_setting="max_number_of_boxes in train_input_reader",
        fixed_input=extractor.kind.startswith("embedded"),
        size_multiple=extractor.size_multiple,
        min_input_px=extractor.min_side_px,
        command=Command(f"python {script} --pipeline_config_path {{config}} --model_dir MODEL_DIR"),
        advice=(_ADVICE,),
    )
    return Description(
        path=source.path,
        trainer=trainer,
        detector=Detector(generator, assigner, trained, max_detections=_max_detections(model)),
        classes=model.get("num_classes", 0).whole(0) or None,
        problems=(*problems, *_ignored_settings(root.message("train_config"), max_boxes)),
        assumptions=assumed,
        follow=partial(_at_input, settings),
    )


def write(source: ConfigText, config: Config) -> ConfigText:
    root, old = Message.parse(source), config.stated
    model, train = _model(root), root.message("train_config")
    splices = [
        *AnchorSettings(model).changes(old.detector.preprocessing, config.detector.anchors),
        *_size_changes(root, Scaling(old.detector.input_size, config.input_size)),
    ]
    if any(problem.code == "threshold_order" for problem in old.problems):
        matcher = model.message("matcher").choice()
        matched = matcher.get("matched_threshold", 0.5).value
        splices += matcher.update({"unmatched_threshold": matched})
    if config.classes is not None:
        splices += model.update({"num_classes": config.classes})
    heads = [(each.classes, each.detector.anchors.counts) for each in (old, config)]
    if heads[0] != heads[1] and train.get("fine_tune_checkpoint_type", "").value == "full":
        # "full" also restores the heads, which now have another shape.
        splices += train.update({"fine_tune_checkpoint_type": "detection"})
    return source.spliced(splices)


def _model(root: Message) -> Message:
    model = root.message("model").choice()
    if model.name == "center_net":
        raise model.node.error(ANCHOR_FREE)
    if model.name not in ("ssd", "faster_rcnn"):
        raise model.node.error(f"the model is {model.name}; expected ssd or faster_rcnn")
    return model


def _assigner(model: Message, problems: list[Problem]) -> MaxIou:
    if model.name == "faster_rcnn":
        # The RPN's thresholds are set in the API's code.
        border = Border("clip" if model.flag("clip_anchors_to_image") else "prune")
        return MaxIou(positive=0.7, negative=0.3, fallback=_FORCED, border=border)
    matcher, similarity = model.message("matcher").choice(), model.message("similarity_calculator")
    for part in (matcher, *([similarity.choice()] if similarity else [])):
        if part.name not in ("argmax_matcher", "iou_similarity"):
            raise part.node.error(
                f"{part.name} is not modelled; only argmax_matcher with iou_similarity is"
            )
    matcher.require_known(_MATCHER_FIELDS.split())
    for name, usual in (("ignore_thresholds", False), ("negatives_lower_than_unmatched", True)):
        if matcher.flag(name, usual) != usual:
            node = matcher.get(name, usual)
            raise node.error(f"{name}: {node.text} is not modelled")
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


def _max_detections(model: Message) -> Limit:
    """The lowest of the limits. The API refuses more for a class than in all, so both are named."""
    stage = "second_stage_" * (model.name == "faster_rcnn")
    nms = model.message(f"{stage}post_processing").message("batch_non_max_suppression")
    names = "max_total_detections", "max_detections_per_class"
    total, of_class = (nms.get(name, 100).whole() for name in names)
    limit = Limit(min(total, of_class), " and ".join(names), per_class=of_class < total)
    if stage and (proposals := model.get("first_stage_max_proposals", 300).whole()) < limit.at_most:
        return Limit(proposals, "first_stage_max_proposals")
    return limit


def _resizing(resizer: Message) -> Preprocessing:
    if resizer.name in ("identity_resizer", "pad_to_multiple_resizer"):
        padding = Padding(resizer.get("multiple", 1).whole())
        return Preprocessing(_UNRESIZED_WH, "none", padding=padding)
    if (fields := _SIZE_FIELDS.get(resizer.name)) is None:
        raise resizer.node.error(f"{resizer.name} is not modelled; use {' or '.join(_SIZE_FIELDS)}")
    resizer.require_known([*fields, *_RESIZER_FIELDS.split()])
    first, second = (resizer.get(name, default).whole() for name, default in fields.items())
    if resizer.name == "fixed_shape_resizer":
        return Preprocessing((first, second), "stretch", padding=Padding())
    if second > first:
        raise resizer.node.error(f"min_dimension is {second}, above max_dimension, {first}")
    to_wh = (first, first) if resizer.flag("pad_to_max_dimension") else None
    return Preprocessing((first, second), "short_side", padding=Padding(to_wh=to_wh))


def _at_input(settings: AnchorSettings, found: Description) -> Description:
    """Adds what depends on the input size, which may be the user's."""
    resized, extractor = found.detector.preprocessing, settings.extractor
    (w, h), place = resized.input_size, settings.model.message("image_resizer").node
    if max(w, h) > MAX_INPUT_PX:
        raise place.error(f"an input of {w}x{h} is too large; expected at most {MAX_INPUT_PX:,} px")
    if resized.padding and resized.padding.to_wh:
        found = found.with_preprocessing(padding=Padding(to_wh=(w, w)))
    named = re.search(r"_(\d{3,4})x\1_", found.path.name)
    if resized.resize == "none":
        found = found.assuming(f"Images are not resized. Anchors are shown on an input of {w}x{h}.")
    elif named and int(named[1]) not in (w, h):
        sentence = f"The input is the resizer's {w}x{h}, not the size in the file's name."
        found = found.assuming(Unless("size", sentence))
    input_wh = fixed_input_wh(found.detector.preprocessing)
    if input_wh is None and settings.are_relative:
        return found.assuming(f"The anchors follow each image's short side, taken as {h} px.")
    if input_wh is None or all(map(extractor.takes, input_wh)):
        return found
    multiple = f", in multiples of {extractor.size_multiple}" * (extractor.size_multiple > 1)
    unfit = place.problem(
        "unfit_input",
        f"the input is {input_wh[0]}x{input_wh[1]}, which stops the trainer: the feature "
        f"extractor takes sides from {extractor.min_side_px} px{multiple}. Change it, or pass "
        f"{argument('size')}",
    )
    return replace(found, problems=(*found.problems, unfit))


def _size_changes(root: Message, scaling: Scaling) -> Iterator[Splice]:
    if (new_wh := scaling.new_wh) == scaling.own_wh:
        return
    resizer = _model(root).message("image_resizer").choice()
    yield from resizer.update(dict(zip(_SIZE_FIELDS[resizer.name], new_wh, strict=True)))
    for option in _augmentations(root):
        if option.name == _SCALE_AND_PAD:
            side = scaling.side(option.get("output_size", 512).whole(), new_wh.index(max(new_wh)))
            yield from option.update({"output_size": side})


def _augmentations(root: Message) -> list[Message]:
    options = root.message("train_config").messages("data_augmentation_options")
    return [option.choice() for option in options if option.names]


def _steps(option: Message, resized: Preprocessing, assumed: Assumptions) -> list[Step]:
    # Without a resizer a crop changes no size, and with one a scale is undone.
    if resized.resize == "none" and option.name == "random_image_scale":
        return [Scale(*_range(option, "{}_scale_ratio", 0.5, 2))]
    if resized.resize != "none" and (step := _zoom(option)):
        assumed.append("Random crops and pads keep the image's shape, wherever the boxes lie.")
        return [step]
    if _CHANGES_SIZES.search(option.name):
        assumed.append(f"What {option.name} can do to the size of boxes is left out.")
    return []


def _zoom(option: Message) -> Step | None:
    """What a crop or a pad does to boxes, once the resizer has fitted it into the input."""
    match option.name:
        case "random_crop_image":
            return _crop([option], (0.1, 1))
        case "ssd_random_crop" | "ssd_random_crop_fixed_aspect_ratio":
            operations = option.messages("operations")
            return _crop(operations, (0, 0)) if operations else Window(0.1**0.5, 1, 0.85)
        case "random_square_crop_by_scale":
            low, high = _range(option, "scale_{}", 0.6, 1.3)
            return Scale(1 / high, 1 / low)
        case "random_scale_crop_and_pad_to_square":
            return Scale(*_range(option, "scale_{}", 0.1, 2))
        case "random_pad_image" if set(option.names) <= {"pad_color"}:
            return Window(1, 2, 1)
    return None


def _crop(operations: list[Message], usual_area: tuple[float, float]) -> Window:
    """One range for all `operations`, of which one is drawn."""
    areas = [area for each in operations for area in _range(each, "{}_area", *usual_area)]
    skipped = sum(min(each.get("random_coef", 0).number(0), 1) for each in operations)
    return Window(min(*areas, 1) ** 0.5, min(max(areas), 1) ** 0.5, 1 - skipped / len(operations))


def _range(message: Message, name: str, low: float, high: float) -> tuple[float, float]:
    names = name.format("min"), name.format("max")
    low, high = message.get(names[0], low).number(), message.get(names[1], high).number()
    if not 0 < low <= high:
        raise message.node.error(
            f"{names[0]} is {low:g} and {names[1]} {high:g}; expected rising numbers above 0"
        )
    return low, high


def _ignored_settings(train: Message, max_boxes: int) -> Iterator[Problem]:
    if (unused := train.get("max_number_of_boxes", 100)).whole(0) > max(max_boxes, 100):
        yield unused.problem(
            "ignored_setting",
            f"max_number_of_boxes has no effect in train_config, so an image keeps only "
            f"{max_boxes} boxes; set it in train_input_reader",
        )
    for option in train.messages("data_augmentation_options"):
        if len(set(option.names)) > 1:
            yield option.node.problem(
                "ignored_setting",
                f"of these augmentations only the last, {option.choice().name}, is used; give each "
                "its own data_augmentation_options",
            )
