"""What a trainer asks of a config, and the problems of a file that falls short.

The limits are data, so that no other code asks for a trainer's name.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import Node
from anchorkit.detector import Limit
from anchorkit.detector.anchors import AnchorList, Level, Masks
from anchorkit.errors import Problem
from anchorkit.geometry.arrays import Floats

THREE_BY_THREE: Masks = ((0, 1, 2), (3, 4, 5), (6, 7, 8))

UNUSED_ANCHOR_PX = 1.0
"""Side given to an anchor that must be listed but is in no mask, so that no real box picks it."""

_CELL_PX = 32
_USUAL_SIDE_PX = 416

LASTING_CODES = frozenset(
    {
        "classes_differ",
        "coarse_scores",
        "repeated_stride",
        "hyp_overrides_anchors",
        "strides_mismatch",
        "unfit_input",
        "ignored_setting",
        "sizes_on_every_level",
    }
)
"""Problems that only the user can fix. Writing anchors fixes all others."""

TOLERATED_CODES = LASTING_CODES | {"anchor_order", "anchor_units", "shared_anchor"}
"""Any other problem loses boxes or stops the trainer, and so is a reason to write anchors."""


@dataclass(frozen=True)
class Command:
    """How a trainer is started. Words may hold {config}, {data}, {size} and {weights}.

    Attributes:
        words: What every run needs, as it is typed in a shell.
        fine_tuning: The words that follow, to start from pretrained weights.
        from_scratch: The words that follow, to start from random weights.
        without_config: The whole command for a model that has only weights. Empty if none.
        data_suffixes: The kinds of file that {data} can be.
        stock_weights: Patterns for a config's file name, each with the weights that go with it.
            The first that matches is used.
        other_weights: Stands for the weights if no pattern matches.
        hyp: The hyperparameter file to pass.
        flags: Further words, which keep the settings of the run that was read.
    """

    words: str
    fine_tuning: str = ""
    from_scratch: str = ""
    without_config: str = ""
    data_suffixes: tuple[str, ...] = ()
    stock_weights: tuple[tuple[str, str], ...] = ()
    other_weights: str = "WEIGHTS"
    hyp: Path | None = None
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class SizeFlags:
    """The words that set the size for training, and the whole command that exports at a size.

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
        needs_outlines: It trains on masks, keypoints or angles, which `tile` does not write.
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
    needs_outlines: bool = False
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


Reporter: TypeAlias = Callable[[str, str], Problem]
"""Makes a problem at some place in a file from a code and a message."""

Unit: TypeAlias = Literal["pixels", "cells", "fractions"]
"""What the numbers in a file's anchors count."""


def limit_in_code(home: Path, file: str, name: str, default: int | None) -> Limit | None:
    """A limit that a project sets in its Python `file`, which lies in `home` or the folder above.

    The file is read, so that a user who raises the number is not told to do so again.
    """
    path = next(filter(os.path.isfile, (home / file, home / os.pardir / file)), None)
    code = re.sub("#.*", "", ConfigText.read(path).text) if path else ""
    found = re.search(rf"\b{name}\b['\"]? *[=:] *([1-9]\d{{0,8}})\b", code)
    count = int(found[1]) if found else default
    return Limit(count, f"{name} in {file}") if count else None


def mask_problems(
    n_anchors: int,
    masks: Sequence[Sequence[int]],
    report: Reporter,
    *,
    harmless: Collection[int] = (),
) -> Iterator[Problem]:
    """Anchors that are in no mask, other than the `harmless` ones, and those in several masks."""
    uses = Counter(index for mask in masks for index in mask)
    if unused := sorted(set(range(n_anchors)) - {*uses, *harmless}):
        yield report(
            "unused_anchor",
            f"anchor indices {unused} are in no mask, so boxes closest to them are never trained",
        )
    if shared := sorted(index for index, count in uses.items() if count > 1):
        yield report("shared_anchor", f"anchor indices {shared} are in more than one mask")


def zero_problems(listed: Node) -> Iterator[Problem]:
    """In a list of sides. The numbers of a generator are checked where they are read."""
    zeros = (node for _, node in listed.walk() if node.value == 0)
    if isinstance(listed.value, list) and (zero := next(zeros, None)):
        yield zero.problem(
            "zero_anchor", "an anchor has a side of 0, so it matches no box; it is taken as 1 px"
        )


def unit_problems(
    levels: Sequence[Level], input_wh: tuple[int, int], unit: Unit, report: Reporter
) -> Iterator[Problem]:
    """Anchors whose numbers look as if they were made for a trainer that takes another unit."""
    # A level that is switched off has one tiny or huge square, repeated.
    active = [each for each in levels if np.ptp(each.anchors) or not each.is_disabled(input_wh)]
    if not active:
        return
    wh_px = np.concatenate([level.anchors for level in active])
    if likely := _likely_unit(wh_px, max(*input_wh, _USUAL_SIDE_PX), unit):
        yield report(
            "anchor_units",
            f"these anchors look like {likely}, but the trainer takes them as {unit}, which gives "
            f"sides from {wh_px.min():.3g} to {wh_px.max():.5g} px",
        )


def _likely_unit(wh_px: Floats, input_px: int, unit: Unit) -> str | None:
    if unit != "pixels":
        larger = "pixels" if unit == "cells" else "pixels or grid cells"
        return larger if wh_px.max() > 2 * input_px else None
    if wh_px.max() <= 1:
        return "fractions of the input"
    # Anchors for tiny objects are as small as numbers of cells. But they are hardly ever under
    # 2 px, since trainers drop such boxes, and nobody writes pixels to two decimals there.
    smallest_px = np.sqrt(wh_px.prod(axis=1).min())
    has_decimals = not np.allclose(wh_px, wh_px.round(1))
    fits_grid = wh_px.max() <= 1.5 * input_px / _CELL_PX
    return "grid cells" if fits_grid and smallest_px < (2 if has_decimals else 1) else None


def order_problems(
    levels: Sequence[Level], input_wh: tuple[int, int], report: Reporter
) -> Iterator[Problem]:
    """The first level, from the finest, whose anchors are smaller than a finer level's."""
    active = [level for level in levels if not level.is_disabled(input_wh)]
    for fine, coarse in pairwise(active):
        # Either mean alone is misled by one odd anchor.
        is_smaller = coarse.areas.mean() < fine.areas.mean()
        is_smaller &= np.log(coarse.areas).mean() < np.log(fine.areas).mean()
        if is_smaller and fine.stride < coarse.stride:
            yield report(
                "anchor_order",
                f"the anchors at stride {coarse.stride} are smaller than those at stride "
                f"{fine.stride}; small anchors belong on fine grids",
            )
            return
