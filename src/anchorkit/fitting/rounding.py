"""Rounds anchors for printing, as far as the score allows."""

from __future__ import annotations

import numpy as np

from anchorkit.fitting.objectives import Objective
from anchorkit.fitting.scoring import coverage
from anchorkit.fitting.sizes import Sizes
from anchorkit.geometry.arrays import Floats

# The last digit of a score shown to four places.
FREE_LOSS = 1e-4
_MAX_DECIMALS = 12
_DOWN_OR_UP = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])[:, None]


def shortened(sizes: Sizes, anchor_wh: Floats, objective: Objective) -> Floats:
    """The anchors to the fewest decimals that keep their score and keep them apart."""
    needed = coverage(sizes, anchor_wh, objective).score - FREE_LOSS
    for decimals in range(_MAX_DECIMALS):
        rounded_wh = _best_rounding(sizes, anchor_wh, objective, 10.0**decimals)
        are_apart = len(set(map(tuple, rounded_wh.tolist()))) == len(anchor_wh)
        if are_apart and coverage(sizes, rounded_wh, objective).score >= needed:
            return rounded_wh
    return anchor_wh


def _best_rounding(sizes: Sizes, anchor_wh: Floats, objective: Objective, steps: float) -> Floats:
    """Each side down or up to a multiple of 1 / `steps`, whichever suits the anchor's own boxes."""
    k = len(anchor_wh)
    _, anchor = objective.nearest(sizes.wh, anchor_wh)
    options_wh = np.maximum(np.floor(anchor_wh * steps) + _DOWN_OR_UP, 1) / steps
    scores = objective.score(objective.similarity(sizes.wh, options_wh[:, anchor])) * sizes.weights
    best = np.argmax([np.bincount(anchor, option, k) for option in scores], axis=0)
    return options_wh[best, np.arange(k)]
