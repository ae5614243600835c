"""A pipeline.config into a `Config`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from anchorkit.configs.config import Config
from anchorkit.configs.description import Assumptions, Description, ReadOptions, Unless, scaled_side
from anchorkit.configs.generator_values import MAX_INPUT_PX
from anchorkit.configs.syntax.proto import Message
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.trainer import Command, Trainer
from anchorkit.configs.trainers import ANCHOR_FREE
from anchorkit.configs.trainers.tensorflow_anchors import (
    Extractor,
    GeneratorReader,
    even_scales,
    fixed_input_wh,
    generator_message,
    read_extractor,
)
from anchorkit.detector import Detector, Padding, Preprocessing
from anchorkit.detector.assigners.grid_iou import Border
from anchorkit.detector.assigners.iou import Fallback, MaxIou
from anchorkit.detector.augmentation import Augmentation, Scale, Step, one_of
from anchorkit.detector.generators import SsdAnchors
from anchorkit.errors import Problem, argument, listed
from anchorkit.geometry.arrays import Floats
from anchorkit.geometry.placement import resize_scale

_FORCED = Fallback("first", "first_box")
_MATCHER_FIELDS = (
    "matched_threshold unmatched_threshold ignore_thresholds negatives_lower_than_unmatched "
    "force_match_for_each_row use_matmul_gather"
)
_ADVICE = (
    "Train into an empty model_dir, and export with this same config: checkpoints hold no anchors.",
)


def read(source: ConfigText, options: ReadOptions) -> Description:
    assumed: Assumptions = []
    root = Message.parse(source)
    model = model_message(root)
    extractor = read_extractor(model, assumed)
    reader = GeneratorReader(model, extractor)
    extractor = replace(extractor, levels=reader.levels())
    own = read_resizer(model)
    generator = reader.generator(extractor.levels, own)
    problems = reader.problems
    assigner = _rpn_assigner(model) if model.name == "faster_rcnn" else _assigner(model, problems)
    return Description(
        path=source.path,
        trainer=_trainer(extractor),
        detector=Detector(generator, assigner, own),
        classes=model.get("num_classes", 0).whole(0) or None,
        problems=(*problems, *training_problems(root)),
        assumptions=assumed,
        follow=partial(_at_input, root, extractor),
    )


def _at_input(root: Message, extractor: Extractor, found: Description) -> Description:
    model, resized = model_message(root), found.detector.preprocessing
    w, h = resized.input_size
    if max(w, h) > MAX_INPUT_PX:
        raise extractor.message.node.error(
            f"an input of {w}x{h} is too large; expected at most {MAX_INPUT_PX:,} px"
        )
    if resized.padding and resized.padding.to_wh:
        resized = replace(resized, padding=Padding(to_wh=(w, w)))
    generator = GeneratorReader(model, extractor).generator(extractor.levels, resized)
    assumed = list(found.assumptions)
    _state_sizes(root.node.source, resized, isinstance(generator, SsdAnchors), assumed)
    return replace(
        found,
        detector=Detector(
            generator, found.detector.assigner, with_training(resized, root, assumed)
        ),
        problems=(*found.problems, *_size_problems(model, extractor, resized)),
        assumptions=assumed,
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
    source: ConfigText, resized: Preprocessing, is_relative: bool, assumed: Assumptions
) -> None:
    w, h = resized.input_size
    named = re.search(r"_(\d{3,4})x\1_", source.path.name)
    if resized.resize == "none":
        assumed.append(f"Images are not resized. Anchors are shown on an input of {w}x{h}.")
    elif named and int(named[1]) not in (w, h):
        sentence = f"The input is the resizer's {w}x{h}, not the size in the file's name."
        assumed.append(Unless("size", sentence))
    if is_relative and fixed_input_wh(resized) is None:
        assumed.append(f"The anchors follow each image's short side, which is taken as {h} px.")


# The reader has repaired these in the generator, so they must be written even if it is unchanged.
_REPAIRS = {
    "level_mismatch": ("min_level", "max_level", "num_layers"),
    "counts_differ": ("reduce_boxes_in_lowest_layer",),
}


def write(source: ConfigText, config: Config) -> ConfigText:
    root, old = Message.parse(source), read(source, ReadOptions())
    model, codes = model_message(root), {problem.code for problem in old.problems}
    splices = [*_generator(model, old, config, codes), *_input_size(root, old, config)]
    if "threshold_order" in codes:
        matcher = model.message("matcher").choice()
        matched = matcher.get("matched_threshold", 0.5).value
        splices += matcher.update({"unmatched_threshold": matched})
    if config.classes is not None:
        splices += model.update({"num_classes": config.classes})
    train = root.message("train_config")
    heads = [(each.classes, each.detector.anchors.counts) for each in (old, config)]
    if heads[0] != heads[1] and train.get("fine_tune_checkpoint_type", "").value == "full":
        # "full" also restores the heads, which now have another shape.
        splices += train.update({"fine_tune_checkpoint_type": "detection"})
    return source.spliced(splices)


def _generator(model: Message, old: Description, new: Config, codes: set[str]) -> Iterator[Splice]:
    assert new.generator
    message, before = generator_message(model), old.detector.anchors.parameters
    repaired = {name for code in codes for name in _REPAIRS.get(code, ())}
    values = {
        name: _tidy(value)
        for name, value in new.generator.parameters.items()
        if name in repaired or _tidy(value) != _tidy(before.get(name))
    }
    if "wrong_coordinates" in codes:
        values["normalize_coordinates"] = model.name == "ssd"
    if isinstance(new.generator, SsdAnchors) and "scales" in values:
        values |= _ssd_scales(message, values.pop("scales"))
    yield from message.update(values)
    levels = [stride.bit_length() - 1 for stride in new.generator.feature_strides]
    yield from read_extractor(model, []).changes_for(range(levels[0], levels[-1] + 1))


def _ssd_scales(message: Message, scales: tuple[float, ...]) -> dict[str, Any]:
    if listed := message.repeated("scales"):
        return {"scales": (*scales, *(item.value for item in listed[len(scales) :]))}
    if np.allclose(scales, even_scales(scales[0], scales[-1], len(scales)), rtol=1e-13, atol=0):
        return {"min_scale": scales[0], "max_scale": scales[-1]}
    # The API ignores the two ends once it has a list, and they would mislead.
    return {"scales": scales, "min_scale": (), "max_scale": ()}


def _input_size(root: Message, old: Description, new: Config) -> Iterator[Splice]:
    if new.input_size == old.detector.input_size:
        return
    resizer = model_message(root).message("image_resizer").choice()
    yield from resizer.update(dict(zip(SIZE_FIELDS[resizer.name], new.input_size, strict=True)))
    factor = max(new.input_size) / max(old.detector.input_size)
    for option in augmentations(root):
        if option.name == SCALE_AND_PAD:
            side = scaled_side(option.get("output_size", 512).whole(), factor, 1)
            yield from option.update({"output_size": side})


def _tidy(value: Any) -> Any:
    """Without the last digits that arithmetic leaves, as in 0.27999999999999997."""
    if isinstance(value, tuple):
        return tuple(map(_tidy, value))
    return float(f"{value:.14g}") if isinstance(value, float) else value


IMAGE_WH = np.array([4.0, 3.0])
"""A step does not know its image, so it takes the most common shape."""

_ATTEMPTS = 100


class Window(Protocol):
    def draw_wh(self, rng: np.random.Generator, n: int) -> Floats:
        """(n, 2) sizes, in the unit of `IMAGE_WH`."""


@dataclass(frozen=True)
class Resized:
    """A window takes the place of the image. `limits` are the resizer's, if it keeps the aspect."""

    window: Window
    limits: tuple[int, int] | None

    def draw(self, rng: np.random.Generator, n: int) -> Floats:
        return self._scale(self.window.draw_wh(rng, n)) / self._scale(IMAGE_WH)

    def _scale(self, wh: Floats) -> Floats:
        return resize_scale(wh, self.limits, "short_side") if self.limits else 1 / wh

    def __str__(self) -> str:
        return str(self.window)


@dataclass(frozen=True)
class AreaCrop:
    """As `tf.image.sample_distorted_bounding_box`: ranges of the share of the area and of w / h."""

    area: tuple[float, float]
    aspect: tuple[float, float]

    def draw_wh(self, rng: np.random.Generator, n: int) -> Floats:
        window_wh, rows = np.tile(IMAGE_WH, (n, 1)), np.arange(n)
        for _ in range(_ATTEMPTS):
            aspect = rng.uniform(*self.aspect, len(rows))
            low, high = np.sqrt(np.outer(self.area, IMAGE_WH.prod() / aspect))
            high = np.minimum(high, np.minimum(IMAGE_WH[0] / aspect, IMAGE_WH[1]))
            height, fits = high - (high - low) * rng.random(len(rows)), low <= high
            window_wh[rows[fits]] = np.column_stack([height * aspect, height])[fits]
            if not len(rows := rows[~fits]):
                break
        return window_wh

    def __str__(self) -> str:
        return f"crop down to {self.area[0]:.0%} of the area"


@dataclass(frozen=True)
class AspectCrop:
    """The largest window with this w / h."""

    aspect: float

    def draw_wh(self, rng: np.random.Generator, n: int) -> Floats:
        shape_wh = np.array([self.aspect, 1])
        return np.tile(shape_wh * (IMAGE_WH / shape_wh).min(), (n, 1))

    def __str__(self) -> str:
        return f"crop to the aspect {self.aspect:.2g}"


@dataclass(frozen=True)
class Square:
    """Its side is the image's long side times a random factor, or with `is_zoom` divided by it."""

    low: float
    high: float
    is_zoom: bool

    def draw_wh(self, rng: np.random.Generator, n: int) -> Floats:
        factor = rng.uniform(self.low, self.high, (n, 1)).repeat(2, axis=1)
        return IMAGE_WH.max() * (1 / factor if self.is_zoom else factor)

    def __str__(self) -> str:
        return f"{'scale' if self.is_zoom else 'square crop'} x{self.low:.2g} to x{self.high:.2g}"


@dataclass(frozen=True)
class Canvas:
    """Each side is padded on its own, up to twice its length."""

    def draw_wh(self, rng: np.random.Generator, n: int) -> Floats:
        return IMAGE_WH * rng.uniform(1, 2, (n, 2))

    def __str__(self) -> str:
        return "pad up to x2"


SIZE_FIELDS = {
    "fixed_shape_resizer": {"width": 300, "height": 300},
    "keep_aspect_ratio_resizer": {"max_dimension": 1024, "min_dimension": 600},
}
"""The fields that make up `Preprocessing.input_size`, with their defaults."""
SCALE_AND_PAD = "random_scale_crop_and_pad_to_square"

_OTHER_FIELDS = "resize_method convert_to_grayscale pad_to_max_dimension per_channel_pad_value"
_UNRESIZED_WH = (1024, 1024)
_NOT_MODELLED = {
    "autoaugment_image",
    "random_absolute_pad_image",
    "random_crop_pad_image",
    "random_pad_image",
    "random_rotation90",
    "random_self_concat_image",
    "resize_image",
    "ssd_random_crop_pad",
    "ssd_random_crop_pad_fixed_aspect_ratio",
    SCALE_AND_PAD,
}


def read_resizer(model: Message) -> Preprocessing:
    resizer = model.message("image_resizer").choice()
    if resizer.name in ("identity_resizer", "pad_to_multiple_resizer"):
        padding = Padding(resizer.get("multiple", 1).whole())
        return Preprocessing(_UNRESIZED_WH, "none", padding=padding)
    if (fields := SIZE_FIELDS.get(resizer.name)) is None:
        raise resizer.node.error(f"{resizer.name} is not modelled; use {' or '.join(SIZE_FIELDS)}")
    resizer.require_known([*fields, *_OTHER_FIELDS.split()])
    nodes = [resizer.get(name, default) for name, default in fields.items()]
    for node in nodes:
        if node.whole() > MAX_INPUT_PX:
            raise node.unexpected(f"at most {MAX_INPUT_PX:,} px")
    first, second = (node.whole() for node in nodes)
    if resizer.name == "fixed_shape_resizer":
        return Preprocessing((first, second), "stretch", padding=Padding())
    if second > first:
        raise resizer.node.error(f"min_dimension is {second}, above max_dimension, {first}")
    to_wh = (first, first) if resizer.flag("pad_to_max_dimension") else None
    return Preprocessing((first, second), "short_side", padding=Padding(to_wh=to_wh))


def with_training(resized: Preprocessing, root: Message, assumed: Assumptions) -> Preprocessing:
    steps: list[Step] = []
    left_out = []
    for option in augmentations(root):
        found = _steps(option, resized)
        steps += found or ()
        left_out += [option.name] * (found is None and option.name in _NOT_MODELLED)
    if left_out:
        assumed.append(f"What {listed(left_out)} can do to the size of boxes is left out.")
    if steps and resized.resize != "none":
        assumed.append("Random crops are drawn as for 4:3 images, wherever the boxes lie.")
    return replace(
        resized, augmentation=Augmentation(tuple(steps)), max_boxes_per_image=_box_limit(root)
    )


def augmentations(root: Message) -> list[Message]:
    options = root.message("train_config").messages("data_augmentation_options")
    return [option.choice() for option in options if option.names]


def training_problems(root: Message) -> Iterator[Problem]:
    train, limit = root.message("train_config"), _box_limit(root)
    if (unused := train.get("max_number_of_boxes", 100)).whole(0) > max(limit, 100):
        yield unused.problem(
            "ignored_setting",
            f"max_number_of_boxes has no effect in train_config, so an image keeps only {limit} "
            "boxes; set it in train_input_reader",
        )
    for option in train.messages("data_augmentation_options"):
        if len(set(option.names)) > 1:
            yield option.node.problem(
                "ignored_setting",
                f"of these augmentations only the last, {option.choice().name}, is used; give each "
                "its own data_augmentation_options",
            )


def _box_limit(root: Message) -> int:
    return root.message("train_input_reader").get("max_number_of_boxes", 100).whole()


def _steps(option: Message, resized: Preprocessing) -> tuple[Step, ...] | None:
    """None if the option leaves sizes alone, or is not modelled."""
    if resized.resize == "none":
        # Without a resizer a crop changes no size, and with one a scale is undone.
        is_scale = option.name == "random_image_scale"
        return (Scale(*_range(option, "{}_scale_ratio", 0.5, 2)),) if is_scale else None
    if not (choices := _windows(option)):
        return None
    limits = resized.input_size if resized.resize == "short_side" else None
    branches = [Augmentation((Resized(window, limits),)) for window, _ in choices]
    chances = [chance for _, chance in choices]
    return one_of([*branches, Augmentation()], [*chances, len(chances) - sum(chances)])


def _windows(option: Message) -> list[tuple[Window, float]]:
    """One is drawn evenly, and then used with its chance."""
    match option.name:
        case "random_crop_image":
            return [_area_crop(option, (0.1, 1), _range(option, "{}_aspect_ratio", 0.75, 1.33))]
        case "ssd_random_crop" | "ssd_random_crop_fixed_aspect_ratio":
            is_fixed, aspect = option.name.endswith("ratio"), option.get("aspect_ratio", 1)
            fixed = (aspect.positive(), aspect.positive()) if is_fixed else None
            return [
                _area_crop(each, (0, 0), fixed or _range(each, "{}_aspect_ratio", 0, 0))
                for each in option.messages("operations")
            ] or [(AreaCrop((0.1, 1), fixed or (0.5, 2)), 0.85)]
        case "random_crop_to_aspect_ratio":
            return [(AspectCrop(option.get("aspect_ratio", 1).positive()), 1)]
        case "random_square_crop_by_scale":
            return [(Square(*_range(option, "scale_{}", 0.6, 1.3), is_zoom=False), 1)]
        case "random_scale_crop_and_pad_to_square":
            return [(Square(*_range(option, "scale_{}", 0.1, 2), is_zoom=True), 1)]
        case "random_pad_image" if set(option.names) <= {"pad_color"}:
            return [(Canvas(), 1)]
    return []


def _area_crop(
    message: Message, usual_area: tuple[float, float], aspect: tuple[float, float]
) -> tuple[Window, float]:
    crop = AreaCrop(_range(message, "{}_area", *usual_area), aspect)
    return crop, 1 - min(message.get("random_coef", 0).number(0), 1)


def _range(message: Message, name: str, low: float, high: float) -> tuple[float, float]:
    names = name.format("min"), name.format("max")
    low, high = message.get(names[0], low).number(), message.get(names[1], high).number()
    if not 0 < low <= high:
        raise message.node.error(
            f"{names[0]} is {low:g} and {names[1]} {high:g}; expected rising numbers above 0"
        )
    return low, high
