"""Finds out how to read a runtime's outputs: from a model and a config, and where those are silent,
from the outputs' shapes and values. Also compares the model with the config.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anchorkit import errors
from anchorkit.configs import Config, read_config
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.yaml_tree import parse_yaml
from anchorkit.errors import AnchorkitError, ConfigError, ModelError, Problem, argument
from anchorkit.files import AnyPath
from anchorkit.geometry.arrays import Array, numbers
from anchorkit.geometry.placement import Resize, Size, size_wh
from anchorkit.head import Head
from anchorkit.head import outputs as values
from anchorkit.head.coding import Activated
from anchorkit.head.layouts import Shape
from anchorkit.head.outputs import Outputs, Quantization
from anchorkit.head.spec import OutputLayout, slot_counts
from anchorkit.models import Model, looks_like_model, read_model
from anchorkit.models.model import anchors_text, head_outputs, listed_names, same_anchors
from anchorkit.models.saved_outputs import NO_LEVELS, fits, guess_head, rows_head, square_with

_USUAL_WH = (640, 640)
# A centre may lie outside its cell, but the mean of all moves much less than a stock stride.
_SPAN_SLACK_PX = 24


class DecodeOptions(NamedTuple):
    """Those of `detect_files`. None means that the value is found from the files or the outputs."""

    config: AnyPath | None = None
    names: AnyPath | None = None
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
        is_trained = path and looks_like_model(path) and Path(path).exists()  # not a stock name
        trained = read_model(path) if path and is_trained else None
        self.model, self.config = model, read_config(trained or path) if path else None
        self._models, self._options = [each for each in (model, trained) if each], options
        self.assumptions = model.assumptions if model else ()
        if self.config and not self.config.head_options:
            self.config.require_yolo("outputs are decoded")
        self._settled: Head | None = None
        self.head = self._known_head()
        self.resize = self._resize()
        self.class_names = next((each.class_names for each in self._models if each.class_names), ())
        if options.names is not None:
            self.class_names = read_names(options.names)

    @property
    def problems(self) -> tuple[Problem, ...]:
        """Where the config differs from the model. `read` handles the classes."""
        found = compare(self.model, self.config) if self.model and self.config else ()
        own = [problem for model in self._models for problem in model.problems]
        return (
            *(problem for problem in own if problem.code in ("anchors_disagree", "coarse_scores")),
            *(problem for problem in found if problem.code != "classes_differ"),
        )

    def assume(self, sentence: str) -> None:
        self.assumptions = tuple(dict.fromkeys([*self.assumptions, sentence]))

    def assumed_size(self, head: Head | None = None, n_rows: int = 0) -> tuple[int, int]:
        """The one that the files record, unless only a square gives the `n_rows` of `head`."""
        recorded = self.model.train_args.get("imgsz") if self.model else None
        w, h = self.config.input_size if self.config else _USUAL_WH
        w, h = size_wh(list(map(int, recorded))[::-1]) if isinstance(recorded, list) else (w, h)
        if head and sum(slot_counts(head, (w, h))) != n_rows:
            w, h = square_with(head, n_rows) or (w, h)
        self.assume(f"The input is {w}x{h}; pass {argument('size')} if not.")
        return w, h

    def read(
        self, arrays: Sequence[Array], input_wh: tuple[int, int] | None
    ) -> tuple[Head, Outputs]:
        """The head that fits all that a runtime gave for one batch, and its outputs among them."""
        options, quantization = self._options, self._options.quantization
        kept = head_outputs([array.ndim for array in arrays])
        if quantization is not None:
            table = numbers("quantization", quantization)
            quantization = table[kept].tolist() if table.shape == (len(arrays), 2) else quantization
        arrays = [arrays[index] for index in kept]
        pair = values.quantization_pairs(arrays, quantization)[0]
        head = self._settled or self._head_for(arrays, pair, input_wh)
        # The shape of decoded rows would also fit a head of one level.
        has_anchors_in_graph = self.model and self.model.head and len(head.anchors)
        layout = options.layout or ("decoded" if has_anchors_in_graph else None)
        outputs = values.read_outputs(head, arrays, layout, False, quantization, input_wh)
        is_counted = not outputs.is_final and head.strides != NO_LEVELS
        if outputs.known_input_wh is None:
            n_slots = sum(math.prod(level.gate.stored.shape[2:]) for level in outputs.levels)
            size = self.assumed_size(head if is_counted else None, n_slots)
            outputs = outputs._replace(known_input_wh=size)
            if outputs.layout == "decoded" and is_counted:  # other shapes have as many rows
                _check_centres(outputs, size, may_be_fewer=True)
        elif not (self.head or input_wh):
            self.assume(f"The coarsest stride is 32; pass {argument('size')} if not.")
        outputs = _with_value_range(head, outputs, options)
        if self.model and self.model.head:  # its classes are certain, whatever follows them
            outputs = outputs._replace(extra=None)
        values.check_activation(head, outputs)
        if is_counted and (outputs.decoded or outputs.layout == "rows"):
            values.check_row_count(head, outputs)
        elif outputs.decoded and not outputs.is_final:
            _check_centres(outputs, outputs.input_wh)
        if is_counted:  # one image's values must not change how the next are read
            self._settled = head
        # Final detections do not show the classes that are absent from them.
        is_enough = outputs.is_final and len(self.class_names) > head.classes
        if options.names is not None and len(self.class_names) != head.classes and not is_enough:
            raise ModelError(
                f"{options.names}: {len(self.class_names)} names for {head.classes} classes; "
                "expected one a line"
            )
        return replace(head, classes=len(self.class_names)) if is_enough else head, outputs

    def _known_head(self) -> Head | None:
        for problem in (problem for model in self._models for problem in model.problems):
            if problem.code == "extra_outputs":
                raise ModelError(str(problem))
        trained = next((model.head for model in self._models if model.head), None)
        if trained or self.config is None:
            return trained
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

    def _head_for(
        self,
        arrays: list[Array],
        pair: tuple[float, float] | None,
        input_wh: tuple[int, int] | None,
    ) -> Head:
        """`head`, with the class count of the outputs if the config's does not count."""
        head, config, shapes = self.head, self.config, tuple(array.shape for array in arrays)
        if head is None:
            return self._guessed(guess_head(arrays, pair, input_wh))
        if config is None or any(model.head for model in self._models):
            return head
        if config.trainer.refit_recall is not None and (len(shapes) > 1 or len(shapes[0]) > 3):
            self.assume(
                "Training kept the config's anchors. AutoAnchor can replace them and leave the "
                f"file unchanged; pass the checkpoint as {argument('config')} to be sure."
            )
        if config.classes and not _dataset_sets_classes(config):
            return head
        guess = None if len(head.anchors) else guess_head(arrays, pair, input_wh)
        classes = self._classes_of(shapes, head, guess)
        if classes and config.classes not in (None, classes):
            self.assume(f"The outputs have {classes} classes, not the config's {head.classes}.")
        elif classes and not config.classes:
            self.assume(
                f"Boxes are decoded as in YOLO{head.flavour}, for {config.trainer.name}. The "
                f"config has no class count; the outputs give {classes}."
            )
        elif not config.classes:
            raise ConfigError(
                f"{config.path}: this has no class count, and outputs of shapes {list(shapes)} fit "
                f"none or several for its {[len(mask) for mask in head.masks]} anchors at strides "
                f"{list(head.strides)}; check the file, or pass {argument('layout')}"
            )
        return replace(head, classes=classes or head.classes)

    def _classes_of(self, shapes: tuple[Shape, ...], head: Head, guess: Head | None) -> int | None:
        """The count that fits the outputs. None for none or several."""
        layout, stated = self._options.layout, self.config and self.config.classes
        # Masks or fewer bins can make the shapes fit other counts too.
        if guess and (guess.flavour, guess.strides) == (head.flavour, head.strides):
            return guess.classes
        if stated and fits(head, shapes, layout):
            return stated
        taken = head.coding.box_widths[0] + head.coding.has_objectness
        counts = {
            n // per_cell - taken for n in shapes[0] for per_cell in {1, *map(len, head.slot_sizes)}
        }
        counts = {self.model.classes} if self.model and self.model.classes else counts
        found = [n for n in counts if n > 0 and fits(replace(head, classes=n), shapes, layout)]
        return found[0] if len(found) == 1 else None

    def _guessed(self, head: Head | None) -> Head:
        if head is None or (self.model and head != rows_head(head.classes)):
            name = f"{self.model.path}: the graph shows" if self.model else "these outputs show"
            raise ModelError(
                f"{name} no anchors and no anchor-free head; pass the checkpoint or the trainer's "
                f"config as {argument('config')}"
            )
        self.assume(f"The outputs are from {head.traits.words}; pass {argument('config')} if not.")
        return head


def read_names(path: AnyPath) -> tuple[str, ...]:
    """From a file with a class name on each line, or from the `names` of a dataset's YAML."""
    source = ConfigText.read(Path(path))
    if Path(path).suffix.lower() not in (".yaml", ".yml"):
        return tuple(filter(None, map(str.strip, source.printable.splitlines())))
    node = parse_yaml(source).child("names")
    # As they are written, since YAML would make False of a class named `no`.
    names = {
        str(key): name.value if isinstance(name.value, str) else name.text
        for key, name in (node.entries() if node else ())
    }
    if not (listed := listed_names(names)):
        raise ConfigError(f"{path}: expected `names`, as a list or by class ids from 0")
    return listed


def _check_centres(outputs: Outputs, input_wh: tuple[int, int], may_be_fewer: bool = False) -> None:
    """Where the number of rows does not prove the input's size, their centres must cover it."""
    span = 2 * outputs.first.field(np.s_[:2])[:, 0].mean(axis=1)
    w, h = span * input_wh if outputs.is_fractions else span
    beyond_px = np.subtract((w, h), input_wh)
    if may_be_fewer:
        is_off = beyond_px.max() > 2 * _SPAN_SLACK_PX
    else:
        is_off = not (abs(beyond_px) <= _SPAN_SLACK_PX).all()  # also if a centre is NaN
    if is_off:
        raise AnchorkitError(
            f"the output's rows spread over about {w:.0f}x{h:.0f} pixels, not an input of "
            f"{input_wh[0]}x{input_wh[1]}; pass the {argument('size')} that the model ran at, "
            "and decoded rows"
        )


def _with_value_range(head: Head, outputs: Outputs, options: DecodeOptions) -> Outputs:
    """`outputs` with the unit or the activation that its values show, unless the caller gave it."""
    if not outputs.decoded:
        found = options.activated
        return outputs._replace(
            activated=values.found_activation(head, outputs) if found is None else found
        )
    if outputs.layout == "decoded" and 0 < outputs.first.field(0).max() <= values.MAX_FRACTION:
        return outputs._replace(layout=options.layout or "decoded_fractions")
    return outputs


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

    Examples:
        >>> from anchorkit.inference import compare
        >>> compare(ak.read_model("best.pt"), ak.read_config("yolov5s.yaml"))  # doctest: +SKIP
        ()
    """
    errors.require_type("model", model, Model, "the result of read_model")
    errors.require_type("config", config, Config, "the result of read_config")
    if not config.head_options:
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
        own = trained.get(level.stride, level.anchors)
        if len(own) and len(level.anchors) and not same_anchors(own, level.anchors):
            yield (
                "anchors_differ",
                f"the anchors at stride {level.stride} are {anchors_text(level.anchors)} here, "
                f"but {anchors_text(own)} in {name}",
            )
    if config.head and model.strides == config.strides:
        here, there = _decoding(config.head), _decoding(model.head)
        if here != there:
            yield "decoding_differs", f"boxes are decoded with {here} here, but {there} in {name}"


def _dataset_sets_classes(config: Config) -> bool:
    """Some trainers ignore a config's count. A trained model's count is always real."""
    return config.trainer.takes_classes_from_data and not config.origin.is_trained


def _decoding(head: Head) -> str:
    if not len(head.anchors):
        bins = f" and reg_max {head.reg_max}" if head.reg_max else ""
        return f"the {head.flavour} formulas{bins}"
    scales = [
        round(scale, 2) for _, scale in sorted(zip(head.strides, head.scale_x_y, strict=True))
    ]
    return f"{'squared' if head.squared_sizes else 'exponential'} sizes and scale_x_y {scales}"
