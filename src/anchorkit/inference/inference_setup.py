"""Chooses the preprocessing and the head from a model, a config and the caller's options."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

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
from anchorkit.geometry.resize import Resize
from anchorkit.head import Head
from anchorkit.head.layouts import OutputLayout, arrange
from anchorkit.inference.comparison import compare
from anchorkit.models import Model, looks_like_model, read_model

_USUAL_WH = (640, 640)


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
        if not looks_like_model(config_path):
            return cls(model, read_config(config_path), None)
        reference = read_model(config_path)
        config = read_config(reference)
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
        if self.config and self.config.head is None:
            raise ConfigError(
                f"{self.config.path}: this gives no YOLO head with known anchors and classes; "
                f"pass the trained checkpoint as {argument('config')}"
            )
        return self.config.head if self.config else None

    @property
    def expects_rows(self) -> bool:
        """Whether the outputs must be decoded rows: the graph decodes, or there is no head."""
        return self.head is None or bool(self.model and self.model.head)

    def head_for(self, outputs: Sequence[Array], layout: OutputLayout | None) -> Head:
        """`head`, with the class count of the outputs if the trainer overrides the config's."""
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
        if head.flavour != "v5" or any(model.head for model in self._models):
            return head
        if not is_rows:
            self.assumptions.append(
                "Training kept the config's anchors. AutoAnchor can replace them and leave the "
                f"file unchanged; pass the checkpoint as {argument('config')} to be sure."
            )
        return self._with_classes_of(head, shapes, layout)

    def _with_classes_of(
        self, head: Head, shapes: tuple[tuple[int, ...], ...], layout: OutputLayout | None
    ) -> Head:
        """YOLOv5 and YOLOv7 take the classes from the dataset, whatever the model's YAML says."""
        if _fits(head, shapes, layout):
            return head
        counts = {n // each - 5 for n in shapes[0] for each in (1, len(head.masks[0]))}
        stated = self.model and self.model.classes
        heads = [replace(head, classes=n) for n in ([stated] if stated else counts) if n > 0]
        fitting = [each for each in heads if _fits(each, shapes, layout)]
        if len(fitting) != 1:
            return head
        self.assumptions.append(
            f"The outputs have {fitting[0].classes} classes, not the config's {head.classes}."
        )
        return fitting[0]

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


def _fits(head: Head, shapes: tuple[tuple[int, ...], ...], layout: OutputLayout | None) -> bool:
    try:
        arrange(head, shapes, layout, None)
    except AnchorkitError:
        return False
    return True


def _x(wh: tuple[int, int]) -> str:
    return f"{wh[0]}x{wh[1]}"
