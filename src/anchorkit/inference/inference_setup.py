"""Chooses the preprocessing and the head from a model, a config and the caller's options."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeAlias

from anchorkit.configs import Config, read_config
from anchorkit.errors import (
    AnchorkitError,
    ConfigError,
    ModelError,
    Problem,
    argument,
    require_choice,
)
from anchorkit.geometry.arrays import Array
from anchorkit.geometry.placement import Resize
from anchorkit.head import Head
from anchorkit.head.layouts import OutputLayout, arrange
from anchorkit.inference.comparison import compare
from anchorkit.models import Model, looks_like_model, read_model

Shapes: TypeAlias = tuple[tuple[int, ...], ...]

_USUAL_WH = (640, 640)
_KERAS_YOLO3 = "keras-yolo3 (qqwweee)"


@dataclass
class InferenceSetup:
    """What the files say. Its methods add to `assumptions` where they do not.

    Attributes:
        model: The export that is run. None for saved outputs.
        config: The trainer's config that the caller passed, or the one that `reference` implies.
        reference: The trained model that the caller passed as the config.
    """

    model: Model | None
    config: Config | None
    reference: Model | None
    assumptions: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, model_path: Path | None, config_path: Path | None) -> InferenceSetup:
        model = read_model(model_path) if model_path else None
        if model and model.format != "onnx":
            raise ModelError(
                f"{model.path}: only ONNX is run; export it, and pass this file as "
                f"{argument('config')}"
            )
        if config_path is None:
            return cls(model, None, None)
        reference = read_model(config_path) if looks_like_model(config_path) else None
        config = read_config(reference or config_path)
        config.require_yolo("outputs are decoded")
        if config.trainer.name == _KERAS_YOLO3:
            # It stretches images only in training.
            config = read_config(config, resize="letterbox")
        return cls(model, config, reference)

    @property
    def _models(self) -> list[Model]:
        return [model for model in (self.model, self.reference) if model]

    @property
    def class_names(self) -> tuple[str, ...]:
        return next((model.class_names for model in self._models if model.class_names), ())

    @property
    def problems(self) -> tuple[Problem, ...]:
        """Where the config differs from the model. `head_for` handles the classes."""
        found = compare(self.model, self.config) if self.model and self.config else ()
        own = [problem for model in self._models for problem in model.problems]
        return (
            *(problem for problem in own if problem.code == "anchors_disagree"),
            *(problem for problem in found if problem.code != "classes_differ"),
        )

    @property
    def head(self) -> Head | None:
        """The model's own head if it has one, since the graph decodes with that."""
        for problem in (problem for model in self._models for problem in model.problems):
            if problem.code == "extra_outputs":
                raise ModelError(str(problem))
        if self.model and self.model.head:
            return self.model.head
        if self.config is None:
            return None
        # `head_for` finds a missing class count from the outputs.
        head = self.config.head if self.config.classes else self.config.with_classes(1).head
        if head is None:
            raise ConfigError(
                f"{self.config.path}: this gives no plain YOLO head with known anchors; "
                f"pass the trained checkpoint as {argument('config')}"
            )
        return head

    @property
    def expects_rows(self) -> bool:
        """Whether the outputs must be decoded rows: the graph decodes, or there is no head."""
        return self.head is None or bool(self.model and self.model.head)

    def head_for(self, outputs: Sequence[Array], layout: OutputLayout | None) -> Head:
        """`head`, with the class count of the outputs if the config's does not count."""
        shapes = tuple(output.shape for output in outputs)
        head, is_rows = self.head, len(shapes) == 1 and len(shapes[0]) <= 3
        if head is None:
            if is_rows and 5 < shapes[0][-1] < shapes[0][-2]:
                self.assumptions.append("The outputs are rows that YOLOv5 or YOLOv7 has decoded.")
                return rows_head(classes=shapes[0][-1] - 5)
            name = f"{self.model.path}: the graph holds" if self.model else "raw outputs hold"
            raise ModelError(
                f"{name} no anchors; pass the checkpoint or the trainer's config as "
                f"{argument('config')}"
            )
        if self.config is None or any(model.head for model in self._models):
            return head
        if head.flavour == "v5" and not is_rows:
            self.assumptions.append(
                "Training kept the config's anchors. AutoAnchor can replace them and leave the "
                f"file unchanged; pass the checkpoint as {argument('config')} to be sure."
            )
        if self.config.classes is None:
            return self._with_found_classes(self.config, head, shapes, layout)
        # YOLOv5 and YOLOv7 take the classes from the dataset, whatever the model's YAML says.
        if head.flavour != "v5" or _fits(head, shapes, layout):
            return head
        if found := self._only_fit(head, shapes, layout):
            self.assumptions.append(
                f"The outputs have {found.classes} classes, not the config's {head.classes}."
            )
        return found or head

    def _with_found_classes(
        self, config: Config, head: Head, shapes: Shapes, layout: OutputLayout | None
    ) -> Head:
        if found := self._only_fit(head, shapes, layout):
            self.assumptions.append(
                f"Boxes are decoded as in YOLO{head.flavour}, for {config.trainer.name}. The "
                f"config has no class count; the outputs give {found.classes}."
            )
            return found
        raise ConfigError(
            f"{config.path}: this has no class count, and outputs of shapes {list(shapes)} fit "
            f"none or several for its {[len(mask) for mask in head.masks]} anchors at strides "
            f"{list(head.strides)}; check the file, or pass {argument('layout')}"
        )

    def _only_fit(self, head: Head, shapes: Shapes, layout: OutputLayout | None) -> Head | None:
        """`head` with the one class count that fits the outputs. None for none or several."""
        anchor_counts = {1, *map(len, head.masks)}
        counts = {length // n_anchors - 5 for length in shapes[0] for n_anchors in anchor_counts}
        stated = self.model and self.model.classes
        heads = [replace(head, classes=n) for n in ([stated] if stated else counts) if n > 0]
        fitting = [each for each in heads if _fits(each, shapes, layout)]
        return fitting[0] if len(fitting) == 1 else None

    def input_size(self, asked: tuple[int, int] | None) -> tuple[int, int]:
        fixed_wh = self.model.input_size if self.model else None
        if asked and fixed_wh and asked != fixed_wh:
            raise AnchorkitError(
                f"{argument('size')} is {_x(asked)}, but the graph takes only {_x(fixed_wh)}"
            )
        if known_wh := asked or fixed_wh:
            return known_wh
        input_wh = self.config.input_size if self.config else _USUAL_WH
        self.assumptions.append(f"The input is {_x(input_wh)}; pass {argument('size')} if not.")
        return input_wh

    def resize(self, asked: Resize | None) -> Resize:
        if asked is not None:
            require_choice("resize", asked, ("letterbox", "stretch"))
            return asked
        if self.config:
            is_stretched = self.config.resize == "stretch"
        else:
            is_stretched = self.head is not None and self.head.flavour != "v5"
        if not is_stretched:
            return "letterbox"
        self.assumptions.append(
            "Images are stretched, as in AlexeyAB's Darknet; pjreddie's letterboxes them. Pass "
            f"{argument('resize', 'letterbox')} if the model was trained that way."
        )
        return "stretch"


def rows_head(classes: int = 1) -> Head:
    """For rows that are decoded already, which need YOLOv5's conventions but no anchors."""
    return Head("v5", anchors=[[1, 1]], strides=[1], classes=classes)


def _fits(head: Head, shapes: Shapes, layout: OutputLayout | None) -> bool:
    try:
        arrange(head, shapes, layout, None)
    except AnchorkitError:
        return False
    return True


def _x(wh: tuple[int, int]) -> str:
    return f"{wh[0]}x{wh[1]}"
