"""`Config`: a detector, the trainer that will train it, and the file that describes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, singledispatch
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from anchorkit.configs.description import ConfigFile, Description, Overrides, ReadOptions
from anchorkit.configs.generator_values import MAX_INPUT_PX
from anchorkit.configs.network import Network, Outputs
from anchorkit.configs.trainer import LASTING_CODES, TOLERATED_CODES, order_problems
from anchorkit.detector import Generator, Level
from anchorkit.detector.anchors import AnchorList, Anchors, Points, consecutive_masks
from anchorkit.detector.assigners.iou import AnchorLabels, IouAssigner
from anchorkit.errors import AnchorkitError, ConfigError, Problem
from anchorkit.geometry.arrays import numbers, whole_number
from anchorkit.geometry.placement import Resize, Size, size_wh
from anchorkit.head import Head

_NEW_REG_MAX = (
    "With the new reg_max, pretrained weights no longer fit the head's branch for boxes. Use "
    "Ultralytics 8.4 or later: earlier versions ignore reg_max: in a YAML."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Config(Description):
    """A trainer's config, as `read_config` returns it.

    Attributes:
        trainer: The training program, with the limits that it sets on anchors.
        detector: The anchors, the assigner and the preprocessing.
        classes: The number of classes, or None if the file does not say.
        loss_settings: The file's own values, under the names that `YoloLoss` takes.
        problems: Mistakes in the file.
        assumptions: A sentence for each thing that the file does not say.
    """

    problems: tuple[Problem, ...] = ()
    assumptions: tuple[str, ...] = ()
    options: ReadOptions = field(default_factory=ReadOptions, repr=False)
    overrides: Overrides = field(default_factory=Overrides, repr=False)
    as_read: Description | None = field(default=None, repr=False)
    """Behind `stated`."""

    @property
    def stated(self) -> Description:
        """The file as it is, without the user's changes. One made by hand states itself."""
        return self.as_read or self

    @property
    def levels(self) -> tuple[Level, ...]:
        """The stride and the anchors of each level, finest first."""
        return self.detector.levels

    @property
    def strides(self) -> tuple[int, ...]:
        return self.detector.strides

    @property
    def input_size(self) -> tuple[int, int]:
        """(w, h) in pixels. If `resize` is `"short_side"`, the long and the short side's limits."""
        return self.detector.input_size

    @property
    def resize(self) -> Resize:
        return self.detector.preprocessing.resize

    @property
    def placeholders(self) -> bool:
        """Whether the file gives only the number of anchors, as in `anchors: 3`."""
        return bool(self.detector.anchors.are_placeholders)

    @property
    def is_anchor_free(self) -> bool:
        """Whether the model has no anchors, as YOLOv8 and YOLOX. Its levels then list none."""
        return self.detector.is_anchor_free

    @property
    def generator(self) -> Generator | None:
        """What makes the anchors of a RetinaNet, Faster R-CNN or SSD. None for a YOLO.

        Its `name` and `parameters` are the trainer's own.
        """
        anchors = self.detector.anchors
        return anchors if isinstance(anchors, Generator) else None

    @cached_property
    def head(self) -> Head | None:
        """The YOLO layer. None if no flavour covers it, or the file lacks classes or anchors."""
        if self.head_options is None or self.classes is None or self.placeholders:
            return None
        anchors = self.detector.anchors
        arguments = self.head_options | anchors.head_arguments
        return Head(strides=anchors.strides, classes=self.classes, **arguments)

    @cached_property
    def network(self) -> Network | None:
        """The model's cost, and the levels that it can have. None if its layers are unknown."""
        if self.layers is None or self.classes is None:
            return None
        n_anchors = max(len(level.anchors) for level in self.levels) or 1
        outputs = Outputs(self.classes, n_anchors, self.detector.anchors.settings.get("reg_max", 1))
        return Network(self.strides, self.layers, outputs)

    @property
    def harmful_problems(self) -> tuple[Problem, ...]:
        """The problems that lose boxes or stop the trainer. Writing anchors fixes them."""
        return tuple(problem for problem in self.problems if problem.code not in TOLERATED_CODES)

    def require_anchors(self) -> None:
        """For callers that cannot work without anchors.

        Raises:
            ConfigError: If the model is anchor-free.
        """
        if self.is_anchor_free:
            raise ConfigError(
                f"{self.path}: this model is anchor-free, so it has no anchors. Use `plan` to "
                "choose its input size and levels, and `check` to count the boxes it cannot train"
            )

    def require_tunable(self) -> None:
        """For callers that change the anchors, the levels or `reg_max`.

        Raises:
            ConfigError: If the model has none that can be changed.
        """
        if not self.trainer.is_tunable:
            raise ConfigError(
                f"{self.path}: this model is anchor-free, and only Ultralytics' YAMLs of such "
                "models can be tuned. Use `plan` to choose its input size, "
                "and `check` to count the boxes it cannot train"
            )

    def require_yolo(self, purpose: str) -> None:
        """For callers that need YOLO's list of anchors. `purpose` says what for.

        Raises:
            ConfigError: If the model is anchor-free, or has a `generator`.
        """
        self.require_anchors()
        if self.generator:
            raise ConfigError(
                f"{self.path}: {purpose} only for YOLO models, and this one makes its anchors "
                f"with {self.trainer.name}'s {self.generator.name}"
            )

    def require_file(self) -> ConfigFile:
        """For callers that write the config. Returns `origin`.

        Raises:
            ConfigError: If this is a trained model or a torchvision model.
        """
        if self.origin.file is None:
            raise ConfigError(f"{self.path}: {self.origin.why_no_file}")
        return self.origin.file

    def assign(
        self,
        boxes_xyxy: ArrayLike,
        *,
        input_size: Size | None = None,
        image_size: Size | None = None,
    ) -> AnchorLabels:
        """Matches the boxes of one image with the anchors of a RetinaNet, Faster R-CNN or SSD.

        Args:
            boxes_xyxy: (M, 4) corners in input pixels, that is, after resizing.
            input_size: The padded input. By default `image_size` as the trainer pads it, or else
                the config's input size.
            image_size: The image in the input's top left corner. By default it fills the input.

        Raises:
            AnchorkitError: If a box has no area, or the model is a YOLO: use `head.encode` then.
        """
        assigner, padding = self.detector.assigner, self.detector.preprocessing.padding
        if not (isinstance(assigner, IouAssigner) and padding):
            raise ConfigError(f"{self.path}: this model does not match by IoU; use head.encode")
        xyxy = numbers("boxes_xyxy", boxes_xyxy)
        xyxy = xyxy if xyxy.size else xyxy.reshape(0, 4)
        if xyxy.shape[1:] != (4,):
            raise AnchorkitError(f"boxes_xyxy has the shape {xyxy.shape}; expected (M, 4)")
        if not (np.isfinite(xyxy).all() and (xyxy[:, 2:] > xyxy[:, :2]).all()):
            raise AnchorkitError("boxes_xyxy needs finite corners, with x2 > x1 and y2 > y1")
        input_wh = None if input_size is None else size_wh(input_size, "input_size")
        image_wh = input_wh or self.input_size
        image_wh = image_wh if image_size is None else size_wh(image_size, "image_size")
        input_wh = input_wh or size_wh(padding.padded(np.array(image_wh)).astype(int).tolist())
        if image_wh[0] > input_wh[0] or image_wh[1] > input_wh[1] or max(input_wh) > MAX_INPUT_PX:
            raise AnchorkitError(
                f"input_size is {input_wh}; it must hold the image, which is {image_wh}, and have "
                f"sides of at most {MAX_INPUT_PX:,} px"
            )
        anchors = self.detector.anchors.with_input_size(input_wh)
        return assigner.label(xyxy, anchors, input_wh, image_wh)

    def with_classes(self, classes: int) -> Config:
        """The same config for another number of classes."""
        return replace(self, classes=whole_number("the number of classes", classes))

    def with_levels(self, levels: Sequence[Level]) -> Config:
        """The config that you get if you write `levels` and read the file again. Writes nothing.

        Args:
            levels: Finest first. Their strides are the model's, or one of `network.variants()`.
                For a model with a generator, they are the levels of a result of `tune`.

        Raises:
            ConfigError: If the model cannot be given these strides, or cannot be tuned, or the
                trainer forbids the counts.
        """
        self.require_tunable()
        if (anchors := self.detector.anchors.with_levels(levels)) is None:
            raise ConfigError(
                f"{self.path}: {self.trainer.name} takes no list of anchors for this model, but "
                "settings such as sizes and ratios; pass the levels of tune's result for it"
            )
        return self.with_anchors(anchors)

    def with_anchors(self, anchors: Anchors) -> Config:
        """As `with_levels`, for anchors of the kind that `detector` has."""
        is_moved = anchors.strides != self.strides
        return _holding(anchors, self._with_strides(anchors.strides) if is_moved else self)

    def _with_strides(self, strides: tuple[int, ...]) -> Config:
        if self.layers is None:
            raise ConfigError(
                f"{self.path}: the levels have strides {list(strides)}; the model's are "
                f"{list(self.strides)}, and they cannot be changed, as its layers are not known"
            )
        old, new = self.layers.variant(self.strides), self.layers.variant(strides)
        nearest = [min(self.strides, key=lambda own: abs(own - stride)) for stride in strides]
        picks = [self.strides.index(stride) for stride in nearest]
        advice = (*(line for line in self.trainer.advice if line not in old.advice), *new.advice)
        masks = self.trainer.fixed_masks
        trainer = replace(
            self.trainer,
            advice=advice,
            command=self.trainer.command and new.fit_weights(self.trainer.command),
            fixed_masks=masks and consecutive_masks([len(masks[i]) for i in picks]),
        )
        return replace(
            self,
            trainer=trainer,
            detector=self.detector.with_strides(strides),
            loss_settings=_per_level(self.loss_settings, picks),
            head_options=self.head_options and _per_level(self.head_options, picks),
        )


@singledispatch
def _holding(anchors: Anchors, config: Config) -> Config:
    """`config` once `anchors` are written into it, which fixes all but the lasting problems."""
    problems = tuple(problem for problem in config.problems if problem.code in LASTING_CODES)
    return replace(config, detector=config.detector.with_anchors(anchors), problems=problems)


@_holding.register
def _holding_points(anchors: Points, config: Config) -> Config:
    trainer, own = config.trainer, config.stated.detector.anchors.reg_max
    if anchors.reg_max != own and not trainer.reach_setting:
        raise ConfigError(f"{config.path}: this head's reg_max is {own}, and is set in its code")
    advice = [line for line in trainer.advice if line != _NEW_REG_MAX]
    trainer = replace(trainer, advice=(*advice, *[_NEW_REG_MAX] * (anchors.reg_max != own)))
    return replace(config, trainer=trainer, detector=config.detector.with_anchors(anchors))


@_holding.register
def _holding_list(anchors: AnchorList, config: Config) -> Config:
    """A trainer limits a list's counts, and may round it or change its order."""
    trainer, old = config.trainer, config.detector.anchors
    breaks_masks = trainer.fixed_counts and anchors.counts != old.counts
    if breaks_masks or (trainer.equal_counts and len(set(anchors.counts)) > 1):
        needed = f"exactly {old.counts}" if breaks_masks else "the same number on each"
        raise ConfigError(
            f"{config.path}: the levels have {anchors.counts} anchors; {trainer.name} needs "
            + needed
        )
    is_sound = len(old.wh_px) == len(old.used) == sum(old.counts)
    if is_sound and anchors.levels == old.levels:
        anchors = replace(old, are_placeholders=False)
    else:
        anchors = trainer.anchor_list(trainer.as_trained(anchors.levels))
    is_shared = sum(anchors.counts) > len(anchors.used)
    lasting = LASTING_CODES | ({"shared_anchor"} if is_shared else set())
    problems = (
        *(problem for problem in config.problems if problem.code in lasting),
        *order_problems(anchors.levels, config.input_size, partial(Problem, path=str(config.path))),
    )
    return replace(config, detector=config.detector.with_anchors(anchors), problems=problems)


def _per_level(settings: dict[str, Any], picks: list[int]) -> dict[str, Any]:
    """A list among the settings has a value for each level."""
    return {
        key: [value[i] for i in picks] if isinstance(value, list) else value
        for key, value in settings.items()
    }
