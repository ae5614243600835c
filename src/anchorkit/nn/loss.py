"""`YoloLoss`: checks its arguments, then runs the flavour's loss eagerly or as a graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import cache
from typing import Any, NamedTuple, Protocol, get_args

import torch
from torch import Tensor

from anchorkit.errors import AnchorkitError, ConfigError, require_choice
from anchorkit.geometry.arrays import number, numbers, per_level, to_numpy
from anchorkit.geometry.boxes import IouKind
from anchorkit.head import Head
from anchorkit.head.encode import (
    PADDING,
    check_target_shape,
    check_targets,
    is_real,
    valid_fields,
)
from anchorkit.head.spec import Grid, check_channels, input_size_of, make_grid
from anchorkit.nn.batch import FlavourLoss, LossBatch
from anchorkit.nn.darknet import MSE_IOU_NORMALIZER, V2Loss, V3Loss, V4Loss
from anchorkit.nn.v5 import V5Loss

PRIOR_IMAGES = 12_800
"""Until it has seen this many images, v2 pulls every unmatched box towards its anchor."""

MIN_TORCH_TO_COMPILE = "2.4"

_MIN_COMPILED_ROWS = 64
_FLAVOURS: dict[str, type[FlavourLoss]] = {"v2": V2Loss, "v3": V3Loss, "v4": V4Loss, "v5": V5Loss}
_WITHOUT_EFFECT = ("cls_normalizer", "max_delta")
_NO_LOSS = (
    "this loss is only for YOLO models v2 to v5 whose anchors and classes are known; train others "
    "with their own framework's loss"
)


class LossConfig(Protocol):
    """What `YoloLoss.from_config` reads. `anchorkit.read_config` returns one."""

    @property
    def head(self) -> Head | None: ...
    @property
    def loss_settings(self) -> Mapping[str, Any]: ...
    @property
    def input_size(self) -> tuple[int, int]: ...
    def with_classes(self, classes: int) -> LossConfig: ...


class Loss(NamedTuple):
    """The loss of one batch, as float32 scalars on the outputs' device.

    Attributes:
        total: `box + obj + cls`. Call `backward` on this.
        box: The box term.
        obj: The objectness term.
        cls: The class term.
        iou: The mean IoU of the positives' boxes with their ground truth; 0 without a positive.
            It has no gradient.
    """

    total: Tensor
    box: Tensor
    obj: Tensor
    cls: Tensor
    iou: Tensor


class YoloLoss(torch.nn.Module):
    """The loss of YOLOv2, v3, v4 or v5. As in the trainers, it grows with the batch size.

    Args:
        head: The anchors, levels and flavour.
        compile: For a GPU: run through `torch.compile` and, on CUDA, replay a CUDA graph.
        distributed: Take v5's means over the batches of all processes, so that their losses add up
            to the loss of the whole batch. Every process must then make every call. The other
            flavours are sums, which add up in any case.
        **settings: The trainer's settings, by its own names. The others take the stock values.

    Raises:
        AnchorkitError: If the flavour has no such setting, a value is out of range, or `compile`
            is on and torch is older than 2.4.

    Examples:
        >>> import torch
        >>> from anchorkit.nn import YoloLoss
        >>> criterion = YoloLoss(ak.Head("v3", anchors=[[20, 30]], strides=[32], classes=1))
        >>> loss = criterion([torch.zeros(1, 6, 2, 2)], targets=[])
        >>> round(loss.total.item(), 3)  # four background slots, each with a loss of log(2)
        2.773
    """

    def __init__(
        self, head: Head, *, compile: bool = False, distributed: bool = False, **settings: Any
    ) -> None:
        super().__init__()
        if not isinstance(head, Head):
            raise AnchorkitError(
                f"head is a {type(head).__name__}; expected a Head. For a config, use "
                "YoloLoss.from_config"
            )
        if compile and torch.__version__ < MIN_TORCH_TO_COMPILE:
            raise AnchorkitError(
                f"compile=True needs torch {MIN_TORCH_TO_COMPILE} or later, and this is "
                f"{torch.__version__}; upgrade torch, or leave compile off"
            )
        self.head = head
        self.settings = _checked_settings(head, settings)
        self.rule = self.settings.make_rule()
        self.compiled, self.distributed = compile, distributed
        # Never evicted: a CUDA graph that the caller captured reads these by address.
        self._grids: dict[tuple[torch.device, tuple[int, int]], Grid] = {}

    @classmethod
    def from_config(
        cls, config: LossConfig, *, classes: int | None = None, **overrides: Any
    ) -> YoloLoss:
        """Makes the loss that a trainer's config describes.

        v5's gains are scaled as its trainer scales them. Darknet's `iou_normalizer` is converted
        to a weight that suits a true gradient.

        Args:
            config: From `read_config`.
            classes: The number of classes, instead of the config's. v5's `cls` gain follows it.
            **overrides: Arguments of `YoloLoss`. They replace the config's values.

        Returns:
            The loss. Its `head` decodes the model's outputs.

        Raises:
            ConfigError: If the config has no YOLO head with known anchors and classes.

        Examples:
            >>> from anchorkit.nn import YoloLoss
            >>> YoloLoss.from_config(ak.read_config("demo/model.yaml"), classes=2).head.classes
            2
        """
        if not hasattr(config, "loss_settings"):
            raise AnchorkitError(
                f"config is a {type(config).__name__}; expected the result of read_config"
            )
        head = (config if classes is None else config.with_classes(classes)).head
        if head is None or head.flavour not in _FLAVOURS:
            raise ConfigError(_NO_LOSS)
        settings = {k: v for k, v in config.loss_settings.items() if k not in _WITHOUT_EFFECT}
        settings |= _FLAVOURS[head.flavour].converted(settings, head, config.input_size)
        return cls(head, **settings | overrides)

    def forward(self, outputs: Sequence[Tensor], targets: Any, seen: int = PRIOR_IMAGES) -> Loss:
        """The loss of one batch, on the outputs' device.

        Args:
            outputs: For each level, in the order of the head's strides, raw logits of any float
                type: (N, A * (5 + classes), H, W), or (N, A, H, W, 5 + classes).
            targets: (T, 6): image, class, cx, cy, w, h as fractions of the input. A row whose
                image is -1 is padding. On the CPU they are checked at every call. On a GPU they
                are checked at the first, and later a bad row makes the loss NaN.
            seen: v2 only: the number of images trained on so far.

        Returns:
            The total, its three terms, and the mean IoU of the positives.

        Raises:
            AnchorkitError: If the outputs do not fit the head, or a target is out of range.
        """
        outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
        input_wh = _input_size(self.head, outputs)
        targets = _target_tensor(targets)
        grid = self._checked_grid(outputs[0], targets, input_wh)
        device = outputs[0].device
        targets = self._padded(targets).to(device, non_blocking=device.type == "cuda")

        run = _compiled_terms() if self.compiled else YoloLoss._terms
        terms = run(self, outputs, targets, grid, bool(seen < PRIOR_IMAGES))
        if self.compiled:  # a CUDA graph overwrites its result at the next replay
            terms = terms.clone()
        return Loss(terms[0], terms[1], terms[2], terms[3], terms[4].detach())

    def _padded(self, targets: Tensor) -> Tensor:
        """At least one row; with `compile` a power of two, so that few graphs are needed."""
        n_rows = max(len(targets), 1)
        if self.compiled:
            n_rows = max(1 << (n_rows - 1).bit_length(), _MIN_COMPILED_ROWS)
        if n_rows == len(targets):
            return targets
        return torch.cat([targets, targets.new_full((n_rows - len(targets), 6), PADDING)])

    def _checked_grid(self, output: Tensor, targets: Tensor, input_wh: tuple[int, int]) -> Grid:
        """The tables for this size and device. Checks the targets if no GPU must wait for that."""
        if torch.compiler.is_compiling():
            return make_grid(self.head, input_wh, like=output)
        key = output.device, input_wh
        if targets.is_cpu or (key not in self._grids and not targets.is_meta):
            check_targets(to_numpy(targets), self.head.classes, len(output))
        if key not in self._grids:
            with torch.inference_mode(False):  # validation may come before training
                self._grids[key] = make_grid(self.head, input_wh, like=output)
        return self._grids[key]

    def _terms(self, outputs: list[Tensor], targets: Tensor, grid: Grid, is_early: bool) -> Tensor:
        """The five fields of `Loss`."""
        batch, valid = self._batch(outputs, targets, grid, is_early)
        box, obj, cls, iou = self.settings.parts(batch)
        return torch.stack([box + obj + cls, box, obj, cls, iou]) * torch.where(valid, 1, math.nan)

    def _batch(
        self, outputs: list[Tensor], targets: Tensor, grid: Grid, is_early: bool
    ) -> tuple[LossBatch, Tensor]:
        """The batch, and whether every row of `targets` is in range or is padding."""
        head = self.head
        image_fits, class_fits, box_fits = valid_fields(targets, head.classes, len(outputs[0]))
        fits = image_fits & class_fits & box_fits
        real = is_real(targets) & fits
        levels = [
            raw.reshape(raw.shape[0], len(mask), 5 + head.classes, -1)
            if raw.ndim == 4
            else raw.flatten(2, 3).mT
            for raw, mask in zip(outputs, head.masks, strict=True)
        ]
        input_wh = input_size_of(head, [raw.shape[2:4] for raw in outputs])
        safe = torch.where(real[:, None], targets, 0.5)
        batch = LossBatch(
            head, self.rule, grid, input_wh, levels, safe, real, is_early, self.distributed
        )
        return batch, (fits | (targets[:, 0] == PADDING)).all()


def _checked_settings(head: Head, given: Mapping[str, Any]) -> FlavourLoss:
    """The flavour's stock settings, changed by `given`."""
    if head.flavour not in _FLAVOURS:
        raise AnchorkitError(_NO_LOSS)
    names = [field.name for field in fields(_FLAVOURS[head.flavour])]
    for name in given:
        if name not in names:
            raise AnchorkitError(
                f"the {head.flavour} loss has no setting {name!r}; it takes {', '.join(names)}"
            )
    if "obj_normalizer" in names:
        given = {"obj_normalizer": 1.0, **given}
    if given.get("iou_loss") == "mse":
        given = {"iou_normalizer": MSE_IOU_NORMALIZER, **given}
    return _FLAVOURS[head.flavour](**{name: _checked(name, x, head) for name, x in given.items()})


def _checked(name: str, value: Any, head: Head) -> Any:
    if name == "iou_loss":
        require_choice(name, value, ("mse", *get_args(IouKind)))
        return value
    if name in ("bias_match", "rescore"):
        require_choice(name, value, (False, True))
        return bool(value)
    if name == "obj_normalizer":
        return per_level(name, value, len(head.strides))
    if name in ("label_smooth_eps", "label_smoothing"):
        return number(name, value, high=1)
    return number(name, value)


@cache
def _compiled_terms() -> Callable[..., Tensor]:
    # It is one graph in any case. With `fullgraph`, a run would stop if it had more kinds of input
    # than the compiler's cache holds. Without it, the run continues eagerly.
    return torch.compile(YoloLoss._terms, mode="reduce-overhead")


def _target_tensor(targets: Any) -> Tensor:
    if not isinstance(targets, Tensor):
        targets = torch.from_numpy(numbers("targets", targets))
    targets = targets.detach().float() if targets.numel() else targets.new_zeros(0, 6).float()
    check_target_shape(targets)
    return targets


def _input_size(head: Head, outputs: Sequence[Tensor]) -> tuple[int, int]:
    """Checks the outputs' shapes against the head, and returns the input's width and height."""
    fits = len(outputs) == len(head.masks) and all(
        isinstance(raw, Tensor)
        and (raw.ndim == 4 or (raw.ndim == 5 and raw.shape[1] == len(mask)))
        and raw.shape[0] == outputs[0].shape[0] > 0
        for raw, mask in zip(outputs, head.masks, strict=True)
    )
    if not fits:
        found = [
            tuple(raw.shape) if isinstance(raw, Tensor) else type(raw).__name__ for raw in outputs
        ]
        raise AnchorkitError(
            f"outputs are {found}; expected a tensor for each of the strides {list(head.strides)}, "
            "all of one batch, as (N, A * (5 + classes), H, W) or (N, A, H, W, 5 + classes)"
        )
    check_channels(head, [raw.shape[1] * math.prod(raw.shape[4:]) for raw in outputs])
    return input_size_of(head, [raw.shape[2:4] for raw in outputs])
