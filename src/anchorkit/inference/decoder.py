"""Finds out how to read a runtime's outputs: from a model and a config, and where those are silent,
from the outputs' shapes and values. Also compares the model with the config.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from os import PathLike
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from anchorkit import errors
from anchorkit.configs import Config, read_config
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.detector.assigners.region import REG_MAX
from anchorkit.errors import AnchorkitError, ConfigError, ModelError, Problem, argument
from anchorkit.geometry.arrays import Array, Floats, numbers
from anchorkit.geometry.placement import Resize, Size, size_wh
from anchorkit.head import Head
from anchorkit.head import outputs as values
from anchorkit.head.coding import Activated
from anchorkit.head.layouts import FINAL_FIELDS, arrange
from anchorkit.head.outputs import Outputs, Part, Quantization
from anchorkit.head.spec import OutputLayout, slot_counts
from anchorkit.models import Model, looks_like_model, read_model
from anchorkit.models.model import (
    anchors_text,
    head_outputs,
    same_anchors,
    split_head,
)

Shapes: TypeAlias = tuple[tuple[int, ...], ...]

_USUAL_WH = (640, 640)
_MAX_FINAL_ROWS = 2000
_STOCK_STRIDES = (8, 16, 32), (4, 8, 16, 32), (8, 16, 32, 64)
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
        self.assumptions = model.assumptions if model else ()
        if self.config and not self.config.head_options:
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
            w, h = _square_with(head, n_rows) or (w, h)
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
        pairs = values.quantization_pairs(arrays, quantization)
        known = self._head_for(tuple(array.shape for array in arrays))
        head = known or self._guessed_head(arrays, pairs[0], input_wh)
        if options.names is not None and len(self.class_names) != head.classes:
            raise ModelError(
                f"{options.names}: {len(self.class_names)} names for {head.classes} classes; "
                "expected one a line"
            )
        # The shape of decoded rows would also fit a head of one level.
        is_rows = len(arrays) == 1 and (not known or (self.model and self.model.head))
        is_decoded = is_rows and head.traits.row_layouts == ("decoded",)
        layout = options.layout or ("decoded" if is_decoded else None)
        outputs = values.read_outputs(head, arrays, layout, False, quantization, input_wh)
        # The head that stands for unknown anchors has no real levels.
        counted = None if head == rows_head(head.classes) or outputs.is_final else head
        if outputs.known_input_wh is None:
            n_rows = sum(math.prod(level.gate.stored.shape[2:]) for level in outputs.levels)
            outputs = outputs._replace(known_input_wh=self.assumed_size(counted, n_rows))
        outputs = _with_value_range(head, outputs, options)
        values.check_activation(head, outputs)
        if counted and (outputs.decoded or outputs.layout == "rows"):
            values.check_row_count(head, outputs)
        elif outputs.decoded and not outputs.is_final:
            _check_centres(outputs, outputs.input_wh)
        return head, outputs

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

    def _head_for(self, shapes: Shapes) -> Head | None:
        """`head`, with the class count of the outputs if the config's does not count."""
        head, config, is_rows = self.head, self.config, len(shapes) == 1 and len(shapes[0]) <= 3
        if not (head and config) or any(model.head for model in self._models):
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
        anchor_counts = {1, *map(len, head.slot_sizes)}
        counts = {
            length // n_anchors - taken
            for shape in shapes
            for length in shape
            for n_anchors in anchor_counts
            for taken in (
                0,
                *(width + head.coding.has_objectness for width in head.coding.box_widths),
            )
        }
        stated = self.model and self.model.classes
        heads = [replace(head, classes=n) for n in ([stated] if stated else counts) if n > 0]
        fitting = [each for each in heads if self._fits(each, shapes)]
        return fitting[0] if len(fitting) == 1 else None

    def _fits(self, head: Head, shapes: Shapes) -> bool:
        try:
            fit = arrange(head, shapes, self._options.layout, None)[-1]
        except AnchorkitError:
            return False
        # Final detections fit any count, and only their own six values show that they are such.
        is_own_box = (
            fit.layout == "decoded"
            or fit.box_fields == head.coding.box_widths[0]
            or len(fit.views[0]) > 1
        )
        return not fit.extra_fields and (is_own_box or fit.layout == "final")

    def _guessed_head(
        self,
        arrays: Sequence[Array],
        pair: tuple[float, float] | None,
        input_wh: tuple[int, int] | None,
    ) -> Head:
        """For outputs that need no anchors to be read."""
        if len(arrays) == 1 and arrays[0].ndim <= 3:
            head = _head_of_rows(arrays[0], pair, input_wh, len(self.class_names))
        else:
            heads = (_head_of_levels(arrays, axis, input_wh) for axis in (-3, -1))
            shapes = tuple(array.shape for array in arrays)
            head = next((head for head in heads if head and self._fits(head, shapes)), None)
        if head is None or (self.model and head != rows_head(head.classes)):
            name = f"{self.model.path}: the graph holds" if self.model else "raw outputs hold"
            raise ModelError(
                f"{name} no anchors; pass the checkpoint or the trainer's config as "
                f"{argument('config')}"
            )
        if not head.traits.words:
            self.assume("The outputs are rows that YOLOv5 or YOLOv7 has decoded.")
        else:
            self.assume(
                f"The outputs are from {head.traits.words}, at strides {list(head.strides)}; pass "
                f"the model as {argument('config')} to be sure."
            )
        return head


def rows_head(classes: int = 1) -> Head:
    """For rows that are decoded already, which need YOLOv5's conventions but no anchors."""
    return Head("v5", anchors=[[1, 1]], strides=[1], classes=classes)


def _head_of_rows(
    array: Array, pair: tuple[float, float] | None, input_wh: tuple[int, int] | None, classes: int
) -> Head | None:
    """By their number and their values. `classes` is 0 if it is not known."""
    stored = array.reshape(-1, *array.shape[-2:])[0]
    is_transposed = len(stored) < stored.shape[1] and stored.shape[1] != FINAL_FIELDS
    rows = Part((stored if is_transposed else stored.T)[None, :, None], pair)
    fields = rows.field(slice(None))[:, 0]
    if len(fields) < 5:
        return None
    heads = [Head("v8", strides=strides, classes=1) for strides in _STOCK_STRIDES]
    sizes = [input_wh or _square_with(head, fields.shape[1]) for head in heads]
    fitting = [
        head.strides
        for head, wh in zip(heads, sizes, strict=True)
        if wh and sum(slot_counts(head, wh)) == fields.shape[1]
    ]
    strides = (*fitting, _STOCK_STRIDES[0])[0]
    if not is_transposed and len(fields) > 5:
        if fields.shape[1] <= _MAX_FINAL_ROWS and values.is_final(rows):
            return Head(
                "v8",
                strides=strides,
                classes=classes
                or round(array[..., 5].max() if pair is None else fields[5].max()) + 1,
            )
        if not fitting:
            return rows_head(len(fields) - 5)
    # Masks and keypoints can follow the scores.
    scores = np.array(list(takewhile(values.are_probabilities, fields[4:]))).reshape(
        -1, fields.shape[1]
    )
    # In background YOLOX's objectness is near 0, but its classes are not.
    if (
        not is_transposed
        and len(scores) > 1
        and (scores[1:].sum(0).mean() > 0.1 or fields[2:4].min() < 0)
    ):
        return Head("yolox", strides=strides, classes=len(scores) - 1)
    classes = len(scores) or _classes_after_dfl(fields.mean(axis=1))
    return Head("v8", strides=strides, classes=classes) if classes else None


def _head_of_levels(
    arrays: Sequence[Array], axis: int, input_wh: tuple[int, int] | None
) -> Head | None:
    """By the channels on `axis`. Without `input_wh`, the coarsest stride is taken to be 32."""
    if any(array.ndim not in (3, 4) for array in arrays):
        return None
    columns = [array.shape[-1 if axis == -3 else -2] for array in arrays]
    width = input_wh[0] if input_wh else 32 * min(columns)
    levels: dict[int, list[int]] = {}
    for array, count in zip(arrays, columns, strict=True):
        levels.setdefault(max(width // count, 1), []).append(array.shape[axis])
    if split := {stride: own for stride, own in levels.items() if len(own) > 1}:
        return split_head(split, None)
    joined = np.moveaxis(arrays[0], axis, 0)
    classes = _classes_after_dfl(joined.reshape(len(joined), -1).mean(axis=1, dtype=float))
    return Head("v8", strides=sorted(levels), classes=classes) if classes else None


def _classes_after_dfl(means: Floats) -> int:
    """From each channel's mean, or 0. YOLOv5's fifth is objectness, which is the lowest of all."""
    scores = means[4 * REG_MAX :]
    return len(scores) if len(scores) and means[4] > scores.max() else 0


def _square_with(head: Head, n_rows: int) -> tuple[int, int] | None:
    """The square input for which the head has this many slots."""
    stride = max(head.strides)
    cells, left_over = divmod(n_rows, sum(slot_counts(head, (stride, stride))))
    side = math.isqrt(cells)
    return (side * stride,) * 2 if side and side**2 == cells and not left_over else None


def _check_centres(outputs: Outputs, input_wh: tuple[int, int]) -> None:
    """Without a head the number of rows is unknown, but their centres must cover the input."""
    span = 2 * outputs.first.field(np.s_[:2])[:, 0].mean(axis=1)
    w, h = span * input_wh if outputs.is_fractions else span
    if not np.allclose((w, h), input_wh, rtol=0, atol=_SPAN_SLACK_PX):
        raise AnchorkitError(
            f"the output's rows spread over about {w:.0f}x{h:.0f} pixels, not an input of "
            f"{input_wh[0]}x{input_wh[1]}; expected YOLOv5's decoded rows, and the "
            f"{argument('size')} that the model ran at"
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

    Example:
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
        own = trained.get(level.stride, ())
        if (
            len(own)
            and len(level.anchors)
            and not same_anchors(trained[level.stride], level.anchors)
        ):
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
    if not len(head.anchors):
        return f"the {head.flavour} formulas" + f" and reg_max {head.reg_max}" * bool(head.reg_max)
    scales = [
        round(scale, 2) for _, scale in sorted(zip(head.strides, head.scale_x_y, strict=True))
    ]
    return f"{'squared' if head.squared_sizes else 'exponential'} sizes and scale_x_y {scales}"
