"""What a trainer's config says about anchors and about the boxes that they will meet."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from anchorkit.configs.faults import HARMFUL_FAULTS, LASTING_FAULTS, order_faults
from anchorkit.configs.level import Level, Masks
from anchorkit.configs.source import Source
from anchorkit.configs.trainer import Trainer
from anchorkit.configs.tree import Node
from anchorkit.detector.assigners import ShapeAssigner
from anchorkit.detector.augmentation import Augmentation
from anchorkit.errors import ConfigError, Problem
from anchorkit.geometry.arrays import Floats
from anchorkit.geometry.resize import Resize
from anchorkit.head import Head


@dataclass(frozen=True)
class Origin:
    """The named file, the files that it inherits, and the places where it names them."""

    source: Source
    bases: tuple[Source, ...] = ()
    references: tuple[Node, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Config:
    """A detector's anchors and how its trainer will use them. Levels always come finest first.

    anchors: (K, 2) in input pixels, as listed. Under the best-shape rule all of them compete,
        and the lowest index wins a tie.
    masks, strides: for each level, its indices into `anchors`, and its stride.
    classes: None if the file does not say.
    input_size: (w, h).
    min_side_px: the trainer drops thinner boxes.
    loss_settings: the file's own values, unconverted, under the names that `YoloLoss` takes.
    assumptions: a sentence for each thing that the file does not say.
    placeholders: the file gives only a count, so `anchors` are the trainer's stand-ins.
    head_options: `Head`'s flavour and decoding options, or None if no flavour covers the model.
    origin: the text that was read, or None if there is no file to write.
    """

    path: Path
    trainer: Trainer
    anchors: Floats
    masks: Masks
    strides: tuple[int, ...]
    classes: int | None
    input_size: tuple[int, int]
    resize: Resize
    rule: ShapeAssigner
    augmentation: Augmentation = field(default_factory=Augmentation)
    min_side_px: float = 0.0
    max_boxes_per_image: int | None = None
    loss_settings: dict[str, Any] = field(default_factory=dict)
    problems: tuple[Problem, ...] = ()
    assumptions: tuple[str, ...] = ()
    placeholders: bool = False
    head_options: dict[str, Any] | None = None
    origin: Origin | None = field(default=None, repr=False)

    @cached_property
    def levels(self) -> tuple[Level, ...]:
        return tuple(
            Level(stride, self.anchors[list(mask)])
            for stride, mask in zip(self.strides, self.masks, strict=True)
        )

    @cached_property
    def head(self) -> Head | None:
        """None if no flavour covers the model, or the file lacks the classes or the anchors."""
        if self.head_options is None or self.classes is None or self.placeholders:
            return None
        return Head(
            anchors=self.anchors,
            masks=self.masks,
            strides=self.strides,
            classes=self.classes,
            **self.head_options,
        )

    @property
    def harmful_problems(self) -> tuple[Problem, ...]:
        """The faults that lose boxes or stop the trainer. Writing anchors mends them."""
        return tuple(problem for problem in self.problems if problem.code in HARMFUL_FAULTS)

    def with_levels(self, levels: Sequence[Level]) -> Config:
        """The config that writing `levels` and reading the result would give. Touches no file.

        Raises ConfigError if the strides are not this model's or the trainer forbids the counts.
        """
        self._check_fit(levels)
        anchors, masks = self.trainer.listed(self.trainer.as_trained(levels))
        indices = sorted(index for mask in self.masks for index in mask)
        if tuple(levels) == self.levels and indices == list(range(len(self.anchors))):
            anchors, masks = self.anchors, self.masks
        changed = replace(self, anchors=anchors, masks=masks, placeholders=False)
        is_shared = sum(map(len, masks)) > len(set().union(*masks))
        lasting = LASTING_FAULTS | ({"shared_anchor"} if is_shared else set())
        problems = (
            *(problem for problem in self.problems if problem.code in lasting),
            *order_faults(changed.levels, self.input_size, partial(Problem, path=str(self.path))),
        )
        return replace(changed, problems=problems)

    def with_order_checked(self, place: Node) -> Config:
        """With a fault added, at `place`, if the anchors are out of order for their strides."""
        faults = order_faults(self.levels, self.input_size, place.problem)
        return replace(self, problems=(*self.problems, *faults))

    def _check_fit(self, levels: Sequence[Level]) -> None:
        strides = [level.stride for level in levels]
        counts = [len(level.anchors) for level in levels]
        own_counts = [len(mask) for mask in self.masks]
        if strides != list(self.strides):
            raise ConfigError(
                f"{self.path}: the levels have strides {strides}; the model's are "
                f"{list(self.strides)}"
            )
        if self.trainer.fixed_counts and counts != own_counts:
            needed = f"exactly {own_counts}"
        elif self.trainer.equal_counts and len(set(counts)) > 1:
            needed = "the same number on each"
        else:
            return
        raise ConfigError(
            f"{self.path}: the levels have {counts} anchors; {self.trainer.name} needs {needed}"
        )
