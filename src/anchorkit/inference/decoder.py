"""Finds out how to read a runtime's outputs: from a model and a config, and where those are silent,
from the outputs' shapes and values. Also compares the model with the config.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from anchorkit import errors
from anchorkit.configs import Config, read_config
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.errors import AnchorkitError, ConfigError, ModelError, Problem, argument
from anchorkit.geometry.arrays import Array, numbers
from anchorkit.geometry.placement import Resize, Size
from anchorkit.head import Head
from anchorkit.head.coding import Activated
from anchorkit.head.layouts import OutputLayout, arrange
from anchorkit.head.outputs import (
    MAX_FRACTION,
    OBJECTNESS,
    Outputs,
    Quantization,
    check_activation,
    read_outputs,
)
from anchorkit.head.spec import slot_counts
from anchorkit.models import Model, looks_like_model, read_model
from anchorkit.models.model import anchors_text, head_outputs, same_anchors

Shapes: TypeAlias = tuple[tuple[int, ...], ...]

_USUAL_WH = (640, 640)
# A centre may lie outside its cell, but the mean of all moves much less than a stock stride.
_SPAN_SLACK_PX = 24


class DecodeOptions(NamedTuple):
    """Those of `detect_files`. None means that the value is found from the files or the outputs."""

    config: str | PathLike[str] | None = None
    names: str | PathLike[str] | None = None
    size: Size | None = None
    resize: Resize | None = None
    layout: OutputLayout | None = None
    activated: Activated | None = None
    quantization: Quantization | None = None


class Decoder:
    """What the files say about a model's outputs. It assumes the rest, and notes that.

    Attributes:
        model: The export that is run. None for saved outputs.
        config: The trainer's config that the caller passed, or that a trained model implies.
        head: The export's own if it has one, since the graph decodes with that, or the config's.
    """

    def __init__(self, model: Model | None, options: DecodeOptions) -> None:
        path = options.config
        trained = read_model(path) if path and looks_like_model(path) else None
        self.model, self.config = model, read_config(trained or path) if path else None
        self._models, self._options = [each for each in (model, trained) if each], options
        self.assumptions: tuple[str, ...] = ()
        if self.config:
            self.config.require_yolo("outputs are decoded")
        self.head = self._known_head()
        self.resize = self._resize()
        self.class_names = next((each.class_names for each in self._models if each.class_names), ())
        if options.names is not None:
            lines = ConfigText.read(Path(options.names)).printable.splitlines()
            self.class_names = tuple(filter(None, map(str.strip, lines)))

    @property
    def problems(self) -> tuple[Problem, ...]:
        """Where the config differs from the model. `read` handles the classes."""
        found = compare(self.model, self.config) if self.model and self.config else ()
        own = [problem for model in self._models for problem in model.problems]
        return (
            *(problem for problem in own if problem.code == "anchors_disagree"),
            *(problem for problem in found if problem.code != "classes_differ"),
        )

    def assume(self, sentence: str) -> None:
        self.assumptions = tuple(dict.fromkeys([*self.assumptions, sentence]))

    def assumed_size(self) -> tuple[int, int]:
        w, h = self.config.input_size if self.config else _USUAL_WH
        self.assume(f"The input is {w}x{h}; pass {argument('size')} if not.")
        return w, h

    def read(
        self, arrays: Sequence[Array], input_wh: tuple[int, int] | None
    ) -> tuple[Head, Outputs]:
        """The head that fits all that a runtime gave for one batch, and its outputs among them."""
        options, quantization = self._options, self._options.quantization
        kept = head_outputs([array.ndim for array in arrays])
        if quantization is not None:
            pairs = numbers("quantization", quantization)
            quantization = pairs[kept].tolist() if pairs.shape == (len(arrays), 2) else quantization
        arrays = [arrays[index] for index in kept]
        head = self._head_for(tuple(array.shape for array in arrays))
        if options.names is not None and len(self.class_names) != head.classes:
            raise ModelError(
                f"{options.names}: {len(self.class_names)} names for {head.classes} classes; "
                "expected one a line"
            )
        # The shape of decoded rows would also fit a head of one level.
        expects_rows = self.head is None or (self.model and self.model.head)
        layout = options.layout or ("decoded" if expects_rows else None)
        outputs = read_outputs(head, arrays, layout, False, quantization, input_wh)
        outputs = outputs._replace(known_input_wh=outputs.known_input_wh or self.assumed_size())
        outputs = _with_value_range(outputs, options)
        check_activation(head, outputs)
        if outputs.decoded and self.head:
            _check_rows(head, arrays[0].shape[-2], outputs.input_wh)
        elif outputs.decoded:
            _check_centres(outputs, outputs.input_wh)
        return head, outputs

    def _known_head(self) -> Head | None:
        for problem in (problem for model in self._models for problem in model.problems):
            if problem.code == "extra_outputs":
                raise ModelError(str(problem))
        if self.model and self.model.head:
            return self.model.head
        if self.config is None:
            return None
        # `_head_for` finds a missing class count from the outputs.
        head = self.config.head if self.config.classes else self.config.with_classes(1).head
        if head is None:
            raise ConfigError(
                f"{self.config.path}: this gives no plain YOLO head with known anchors; "
                f"pass the trained checkpoint as {argument('config')}"
            )
        return head

    def _resize(self) -> Resize:
        if self._options.resize is not None:
            errors.require_choice("resize", self._options.resize, ("letterbox", "stretch"))
            return self._options.resize
        if config := self.config:
            is_stretched = config.resize == "stretch" and not config.trainer.letterboxes_to_detect
        else:
            is_stretched = self.head is not None and self.head.traits.is_often_stretched
        if not is_stretched:
            return "letterbox"
        self.assume(
            "Images are stretched, as in AlexeyAB's Darknet; pjreddie's letterboxes them. Pass "
            f"{argument('resize', 'letterbox')} if the model was trained that way."
        )
        return "stretch"

    def _head_for(self, shapes: Shapes) -> Head:
        """`head`, with the class count of the outputs if the config's does not count."""
        head, config, is_rows = self.head, self.config, len(shapes) == 1 and len(shapes[0]) <= 3
        if head is None:
            if is_rows and 5 < shapes[0][-1] < shapes[0][-2]:
                self.assume("The outputs are rows that YOLOv5 or YOLOv7 has decoded.")
                return rows_head(classes=shapes[0][-1] - 5)
            name = f"{self.model.path}: the graph holds" if self.model else "raw outputs hold"
            raise ModelError(
                f"{name} no anchors; pass the checkpoint or the trainer's config as "
                f"{argument('config')}"
            )
        if config is None or any(model.head for model in self._models):
            return head
        if config.trainer.refit_recall is not None and not is_rows:
            self.assume(
                "Training kept the config's anchors. AutoAnchor can replace them and leave the "
                f"file unchanged; pass the checkpoint as {argument('config')} to be sure."
            )
        if config.classes and (not _dataset_sets_classes(config) or self._fits(head, shapes)):
            return head
        found = self._only_fit(head, shapes)
        if found and config.classes:
            self.assume(
                f"The outputs have {found.classes} classes, not the config's {head.classes}."
            )
        elif found:
            self.assume(
                f"Boxes are decoded as in YOLO{head.flavour}, for {config.trainer.name}. The "
                f"config has no class count; the outputs give {found.classes}."
            )
        elif not config.classes:
            raise ConfigError(
                f"{config.path}: this has no class count, and outputs of shapes {list(shapes)} fit "
                f"none or several for its {[len(mask) for mask in head.masks]} anchors at strides "
                f"{list(head.strides)}; check the file, or pass {argument('layout')}"
            )
        return found or head

    def _only_fit(self, head: Head, shapes: Shapes) -> Head | None:
        """`head` with the one class count that fits the outputs. None for none or several."""
        anchor_counts = {1, *map(len, head.masks)}
        counts = {length // n_anchors - 5 for length in shapes[0] for n_anchors in anchor_counts}
        stated = self.model and self.model.classes
        heads = [replace(head, classes=n) for n in ([stated] if stated else counts) if n > 0]
        fitting = [each for each in heads if self._fits(each, shapes)]
        return fitting[0] if len(fitting) == 1 else None

    def _fits(self, head: Head, shapes: Shapes) -> bool:
        try:
            arrange(head, shapes, self._options.layout, None)
        except AnchorkitError:
            return False
        return True


def rows_head(classes: int = 1) -> Head:
    """For rows that are decoded already, which need YOLOv5's conventions but no anchors."""
    return Head("v5", anchors=[[1, 1]], strides=[1], classes=classes)


def _check_rows(head: Head, n_rows: int, input_wh: tuple[int, int]) -> None:
    """With a wrong input size, decoded rows would give wrong boxes and no error."""
    if n_rows != (expected := sum(slot_counts(head, input_wh))):
        raise AnchorkitError(
            f"the output has {n_rows:,} rows, but an input of {input_wh[0]}x{input_wh[1]} gives "
            f"{expected:,}; pass the {argument('size')} that the model ran at, and outputs from "
            "before NMS"
        )


def _check_centres(outputs: Outputs, input_wh: tuple[int, int]) -> None:
    """Without a head the number of rows is unknown, but their centres must cover the input."""
    (rows,) = outputs.levels
    span = 2 * rows.real(rows.stored[0, :2, 0]).mean(axis=1)
    w, h = span * input_wh if outputs.layout == "decoded_fractions" else span
    if not np.allclose((w, h), input_wh, rtol=0, atol=_SPAN_SLACK_PX):
        raise AnchorkitError(
            f"the output's rows spread over about {w:.0f}x{h:.0f} pixels, not an input of "
            f"{input_wh[0]}x{input_wh[1]}; expected YOLOv5's decoded rows, and the "
            f"{argument('size')} that the model ran at"
        )


def _with_value_range(outputs: Outputs, options: DecodeOptions) -> Outputs:
    """`outputs` with the unit or the activation that its values show, unless the caller gave it."""
    if not outputs.decoded:
        activated = _activation(outputs) if options.activated is None else options.activated
        return outputs._replace(activated=activated)
    (rows,) = outputs.levels
    is_fractions = 0 < rows.real(rows.stored[0, 0]).max() <= MAX_FRACTION
    layout: OutputLayout = "decoded_fractions" if is_fractions else "decoded"
    return outputs._replace(layout=options.layout or layout)


def _activation(outputs: Outputs) -> Activated:
    """Logits are negative for background and for boxes smaller than their anchor. No sigmoid is."""

    def is_ever_negative(fields: int | slice) -> bool:
        # A quantised probability can miss 0 by a step.
        return any(
            level.real(level.stored[:, fields]).min() < -(level.quantization or (0,))[0]
            for level in outputs.levels
        )

    if is_ever_negative(OBJECTNESS):
        return False
    return "except_wh" if is_ever_negative(slice(2, 4)) else True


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
    errors.require_type("model", model, Model, "the result of read_model")
    errors.require_type("config", config, Config, "the result of read_config")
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
    if config.detector.anchors.are_placeholders:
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
    """Some trainers ignore a config's count. A trained model's count is always real."""
    return config.trainer.takes_classes_from_data and not config.origin.is_trained


def _decoding(head: Head) -> str:
    scales = [
        round(scale, 2) for _, scale in sorted(zip(head.strides, head.scale_x_y, strict=True))
    ]
    return f"{'squared' if head.squared_sizes else 'exponential'} sizes and scale_x_y {scales}"
