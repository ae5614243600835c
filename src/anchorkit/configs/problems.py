"""The problems that a config can have, and the checks that all trainers share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import pairwise
from typing import Literal, TypeAlias

import numpy as np

from anchorkit.configs.syntax.tree import Node
from anchorkit.detector.anchors import Level
from anchorkit.errors import Problem
from anchorkit.geometry.arrays import Floats

Reporter: TypeAlias = Callable[[str, str], Problem]
"""Makes a problem at some place in a file from a code and a message."""

Unit: TypeAlias = Literal["pixels", "cells", "fractions"]
"""What the numbers in a file's anchors count."""

_CELL_PX = 32
_USUAL_SIDE_PX = 416

HARMFUL_CODES = frozenset(
    {
        "unused_anchor",
        "num_mismatch",
        "counts_differ",
        "threshold_order",
        "wrong_coordinates",
        "mask_out_of_range",
        "missing_comma",
        "lists_differ",
        "filters_mismatch",
        "copies_differ",
        "too_few_classes",
        "zero_anchor",
        "level_mismatch",
        "head_mismatch",
        "stale_anchors",
        "scales_with_octave",
        "ssd_size_range",
    }
)
"""Problems that lose boxes or stop the trainer. Writing anchors fixes all of them."""

LASTING_CODES = frozenset(
    {
        "classes_differ",
        "repeated_stride",
        "hyp_overrides_anchors",
        "strides_mismatch",
        "unfit_input",
        "ignored_setting",
        "sizes_on_every_level",
    }
)
"""Problems that only the user can fix."""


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
    active = [level for level in levels if not (level.is_disabled(input_wh) and _is_square(level))]
    if not active:
        return
    wh_px = np.concatenate([level.anchors for level in active])
    if likely := _likely_unit(wh_px, max(*input_wh, _USUAL_SIDE_PX), unit):
        yield report(
            "anchor_units",
            f"these anchors look like {likely}, but the trainer takes them as {unit}, which gives "
            f"sides from {wh_px.min():.3g} to {wh_px.max():.5g} px",
        )


def _is_square(level: Level) -> bool:
    return bool(np.ptp(level.anchors) == 0)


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
