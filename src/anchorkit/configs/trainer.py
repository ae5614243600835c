"""The limits that a trainer sets on anchors, as data, so that no other code asks for its name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from anchorkit.detector.anchors import AnchorList, Level, Masks
from anchorkit.geometry.arrays import Floats

THREE_BY_THREE: Masks = ((0, 1, 2), (3, 4, 5), (6, 7, 8))

UNUSED_ANCHOR_PX = 1.0
"""Side given to an anchor that must be listed but is in no mask, so that no real box picks it."""


@dataclass(frozen=True)
class Command:
    """How a trainer is started. Words may hold {config}, {data}, {size} and {weights}.

    Attributes:
        words: What every run needs, as it is typed in a shell.
        fine_tuning: The words that follow, to start from pretrained weights.
        from_scratch: The words that follow, to start from random weights.
        data_suffixes: The kinds of file that {data} can be.
        stock_weights: Patterns for a config's file name, each with the weights that go with it.
            The first that matches is used.
        other_weights: Stands for the weights if no pattern matches.
        hyp: The hyperparameter file to pass.
    """

    words: str
    fine_tuning: str = ""
    from_scratch: str = ""
    data_suffixes: tuple[str, ...] = ()
    stock_weights: tuple[tuple[str, str], ...] = ()
    other_weights: str = "WEIGHTS"
    hyp: Path | None = None


@dataclass(frozen=True)
class SizeFlags:
    """The words that set the size for training and for export.

    They may hold {width}, {height}, and {size} for the longer of the two. If the trainer pads to
    squares, `rect` makes it train on the images' own shape.
    """

    train: str
    export: str
    rect: str | None = "--rect"


@dataclass(frozen=True)
class Trainer:
    """The constraints of one training program.

    Attributes:
        equal_counts: Every level needs the same number of anchors.
        whole_pixels: Anchors must be whole numbers.
        order_check: It reverses the levels if anchor area falls with the stride. It compares the
            mean of the first and last level, or the first and last anchor. None: it never does.
        refit_recall: It replaces the anchors (AutoAnchor) at this best possible recall or less.
        fixed_masks: Masks that are set in its code, finest level first, or None.
        takes_hyp: It reads a separate hyperparameter file.
        takes_classes_from_data: The dataset decides the number of classes, so the config's
            number is never too small.
        label_loader: Whose code reads its YOLO label files, if it is one that is modelled.
        letterboxes_to_detect: It stretches images only in training.
        exported_as: The name under which ports know its models, if not their flavour's.
        aspect_setting: Names the setting behind `Preprocessing.max_aspect`, if there is one.
        max_boxes_setting: The same for `Preprocessing.max_boxes_per_image`.
        is_tunable: Whether `tune` can change its anchors, or its `reg_max` and levels.
        reach_setting: Names its `reg_max`, if that can be changed.
        square_input: Its model takes only square inputs.
        fixed_input: Its model takes only the input size that it has.
        size_multiple: The sides of its model's input must be multiples of this. A YOLO's grids
            set their own.
        min_input_px: Its model takes no shorter side.
        size_flags: How it is given the input size, if `tune` does not write that into its config.
        command: How it is started. None if the file is not one that a trainer reads.
        advice: What the user must do for this run that the command does not do.
    """

    name: str
    equal_counts: bool = False
    whole_pixels: bool = False
    order_check: Literal["mean_area", "end_anchors"] | None = None
    refit_recall: float | None = None
    fixed_masks: Masks | None = None
    takes_hyp: bool = False
    takes_classes_from_data: bool = False
    label_loader: Literal["yolov5", "yolov7"] | None = None
    letterboxes_to_detect: bool = False
    exported_as: str | None = None
    aspect_setting: str | None = None
    max_boxes_setting: str | None = None
    is_tunable: bool = True
    reach_setting: str | None = None
    square_input: bool = False
    fixed_input: bool = False
    size_multiple: int = 1
    min_input_px: int = 1
    size_flags: SizeFlags | None = None
    command: Command | None = None
    advice: tuple[str, ...] = ()

    @property
    def fixed_counts(self) -> bool:
        """Whether each level must keep its number of anchors."""
        return self.fixed_masks is not None

    def would_reverse(self, levels: Sequence[Level]) -> bool:
        """Whether it would give these levels' anchors to the strides in the opposite order."""
        first, last = levels[0], levels[-1]
        direction = np.sign(last.stride - first.stride)
        if self.order_check == "mean_area":
            return bool((last.areas.mean() - first.areas.mean()) * direction < 0)
        if self.order_check == "end_anchors" and direction:
            return bool((last.areas[-1] - first.areas[0]) * direction <= 0)
        return False

    def as_trained(self, levels: Sequence[Level]) -> tuple[Level, ...]:
        """`levels` after its order check."""
        ordered = levels[::-1] if self.would_reverse(levels) else levels
        return tuple(Level(a.stride, b.anchors) for a, b in zip(levels, ordered, strict=True))

    def anchor_list(self, levels: Sequence[Level]) -> AnchorList:
        """The anchors closest to `levels` that its config can hold. The counts must be allowed.

        Anchors are rounded if they must be whole. If two share a place in fixed masks, the larger
        stays, because a small anchor on a coarse grid does more harm than the reverse.
        """
        listed = AnchorList.from_levels(levels)
        wh_px, masks = listed.wh_px, self.fixed_masks or listed.masks
        if self.fixed_masks:
            places = np.concatenate(masks)
            wh_px = np.array([_largest(wh_px[places == i]) for i in range(places.max() + 1)])
        wh_px = np.maximum(wh_px.round(), 1) if self.whole_pixels else wh_px
        return AnchorList(wh_px, masks, listed.strides)


def _largest(anchor_wh: Floats) -> Floats:
    if len(anchor_wh) == 0:
        return np.full(2, UNUSED_ANCHOR_PX)
    return anchor_wh[anchor_wh.prod(axis=1).argmax()]
