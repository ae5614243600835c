"""The problems that a config can have, and the checks that all trainers share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from anchorkit.detector.anchors import Level
from anchorkit.errors import Problem

Reporter: TypeAlias = Callable[[str, str], Problem]
"""Makes a problem at some place in a file from a code and a message."""

HARMFUL_CODES = frozenset(
    {
        "unused_anchor",
        "num_mismatch",
        "mask_out_of_range",
        "missing_comma",
        "lists_differ",
        "filters_mismatch",
        "copies_differ",
        "too_few_classes",
    }
)
"""Problems that lose boxes or stop the trainer. Writing anchors fixes all of them."""

LASTING_CODES = frozenset({"classes_differ", "hyp_overrides_anchors"})
"""Problems that only the user can fix."""


def mask_problems(
    n_anchors: int, masks: Sequence[Sequence[int]], report: Reporter, *, first: int = 0
) -> Iterator[Problem]:
    """Anchors from index `first` on that are in no mask, and anchors that are in several."""
    uses = Counter(index for mask in masks for index in mask)
    if unused := [index for index in range(first, n_anchors) if index not in uses]:
        yield report(
            "unused_anchor",
            f"anchor indices {unused} are in no mask, so boxes closest to them are never trained",
        )
    if shared := sorted(index for index, count in uses.items() if count > 1):
        yield report("shared_anchor", f"anchor indices {shared} are in more than one mask")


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
