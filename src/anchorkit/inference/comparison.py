"""Where a trained model and a config disagree."""

from __future__ import annotations

from collections.abc import Iterator

from anchorkit.configs import Config
from anchorkit.errors import Problem, require_type
from anchorkit.head import Head
from anchorkit.models import Model
from anchorkit.models.model import anchors_text, same_anchors


def compare(model: Model, config: Config) -> tuple[Problem, ...]:
    """Finds where a config differs from a trained model.

    Rounding to float16 is no difference. A value that one of the files lacks is not compared.
    Neither is the `nc` of a YOLOv5 or YOLOv7 YAML, since training takes it from the dataset.

    Args:
        model: From `read_model`.
        config: From `read_config`.

    Returns:
        A problem for each difference in strides, classes, a level's anchors or the decoding.

    Raises:
        AnchorkitError: If an argument has another type.

    Example:
        >>> from anchorkit.inference import compare
        >>> compare(ak.read_model("best.pt"), ak.read_config("yolov5s.yaml"))  # doctest: +SKIP
        ()
    """
    require_type("model", model, Model, "the result of read_model")
    require_type("config", config, Config, "the result of read_config")
    config.require_yolo("trained files are compared")
    differences = _differences(model, config)
    return tuple(Problem(code, message, str(config.path)) for code, message in differences)


def _differences(model: Model, config: Config) -> Iterator[tuple[str, str]]:
    name = model.path.name
    if model.strides != config.strides:
        yield (
            "strides_differ",
            f"the strides are {list(config.strides)} here, but {list(model.strides)} in {name}",
        )
    classes = None if _dataset_sets_classes(config) else config.classes
    if None not in (model.classes, classes) and model.classes != classes:
        yield (
            "classes_differ",
            f"there are {config.classes} classes here, but {model.classes} in {name}",
        )
    if model.head is None:
        return
    if config.placeholders:
        yield "anchors_differ", f"this gives only a count of anchors; use the anchors of {name}"
        return
    trained = dict(zip(model.head.strides, model.head.level_anchors, strict=True))
    for level in config.levels:
        if level.stride in trained and not same_anchors(trained[level.stride], level.anchors):
            yield (
                "anchors_differ",
                f"the anchors at stride {level.stride} are {anchors_text(level.anchors)} here, "
                f"but {anchors_text(trained[level.stride])} in {name}",
            )
    if config.head and model.strides == config.strides:
        here, there = _decoding(config.head), _decoding(model.head)
        if here != there:
            yield "decoding_differs", f"boxes are decoded with {here} here, but {there} in {name}"


def _dataset_sets_classes(config: Config) -> bool:
    """These trainers ignore the `nc` of a model YAML. A trained model's count is always real."""
    return config.origin.file is not None and config.trainer.name in ("YOLOv5", "YOLOv7")


def _decoding(head: Head) -> str:
    scales = [
        round(scale, 2) for _, scale in sorted(zip(head.strides, head.scale_x_y, strict=True))
    ]
    return f"{'squared' if head.squared_sizes else 'exponential'} sizes and scale_x_y {scales}"
