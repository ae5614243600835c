"""The image resizer, the augmentations and the limit on boxes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from anchorkit.configs.generator_values import MAX_INPUT_PX
from anchorkit.configs.options import ReadOptions, whole_cells
from anchorkit.configs.syntax.proto_message import Message
from anchorkit.configs.trainers.tensorflow import windows
from anchorkit.configs.trainers.tensorflow.extractors import Extractor
from anchorkit.detector import Padding, Preprocessing
from anchorkit.detector.augmentation import Augmentation, Scale, Step, one_of
from anchorkit.errors import Problem, listed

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


def at_asked_size(own: Preprocessing, extractor: Extractor, options: ReadOptions) -> Preprocessing:
    """The size is rounded up to one that the extractor takes."""
    place = extractor.message.node
    asked = options.resized(own, place.source.path)
    if options.size is None:
        return own
    if extractor.kind.startswith("embedded") and asked.input_size != own.input_size:
        raise place.error(f"{extractor.kind} takes no other input size")
    w, h = (
        whole_cells(max(side, extractor.min_side_px), extractor.size_multiple)
        for side in asked.input_size
    )
    if max(w, h) > MAX_INPUT_PX:
        raise place.error(f"an input of {w}x{h} is too large; expected at most {MAX_INPUT_PX:,} px")
    if (w, h) != asked.input_size:
        options.assume(f"The input is rounded up to {w}x{h}, which the feature extractor takes.")
    padding = Padding(to_wh=(w, w)) if own.padding and own.padding.to_wh else own.padding
    return replace(own, input_size=(w, h), padding=padding)


def with_training(resized: Preprocessing, root: Message, options: ReadOptions) -> Preprocessing:
    steps: list[Step] = []
    left_out = []
    for option in augmentations(root):
        found = _steps(option, resized)
        steps += found or ()
        left_out += [option.name] * (found is None and option.name in _NOT_MODELLED)
    if left_out:
        options.assume(f"What {listed(left_out)} can do to the size of boxes is left out.")
    if steps and resized.resize != "none":
        options.assume("Random crops are drawn as for 4:3 images, wherever the boxes lie.")
    return replace(
        resized, augmentation=Augmentation(tuple(steps)), max_boxes_per_image=_box_limit(root)
    )


def augmentations(root: Message) -> list[Message]:
    options = root.message("train_config").messages("data_augmentation_options")
    return [option.choice() for option in options if option.fields()]


def training_problems(root: Message) -> Iterator[Problem]:
    train, limit = root.message("train_config"), _box_limit(root)
    if (unused := train.get("max_number_of_boxes", 100)).whole(0) > max(limit, 100):
        yield unused.problem(
            "ignored_setting",
            f"max_number_of_boxes has no effect in train_config, so an image keeps only {limit} "
            "boxes; set it in train_input_reader",
        )
    for option in train.messages("data_augmentation_options"):
        if len({field.name for field in option.fields()}) > 1:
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
    branches = [Augmentation((windows.Resized(window, limits),)) for window, _ in choices]
    chances = [chance for _, chance in choices]
    return one_of([*branches, Augmentation()], [*chances, len(chances) - sum(chances)])


def _windows(option: Message) -> list[tuple[windows.Window, float]]:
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
            ] or [(windows.AreaCrop((0.1, 1), fixed or (0.5, 2)), 0.85)]
        case "random_crop_to_aspect_ratio":
            return [(windows.AspectCrop(option.get("aspect_ratio", 1).positive()), 1)]
        case "random_square_crop_by_scale":
            return [(windows.Square(*_range(option, "scale_{}", 0.6, 1.3), is_zoom=False), 1)]
        case "random_scale_crop_and_pad_to_square":
            return [(windows.Square(*_range(option, "scale_{}", 0.1, 2), is_zoom=True), 1)]
        case "random_pad_image" if all(field.name == "pad_color" for field in option.fields()):
            return [(windows.Canvas(), 1)]
    return []


def _area_crop(
    message: Message, usual_area: tuple[float, float], aspect: tuple[float, float]
) -> tuple[windows.Window, float]:
    crop = windows.AreaCrop(_range(message, "{}_area", *usual_area), aspect)
    return crop, 1 - min(message.get("random_coef", 0).number(0), 1)


def _range(message: Message, name: str, low: float, high: float) -> tuple[float, float]:
    names = name.format("min"), name.format("max")
    low, high = message.get(names[0], low).number(), message.get(names[1], high).number()
    if not 0 < low <= high:
        raise message.node.error(
            f"{names[0]} is {low:g} and {names[1]} {high:g}; expected rising numbers above 0"
        )
    return low, high
