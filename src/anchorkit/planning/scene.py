"""Boxes in their images' own pixels, which is where every input size starts from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from anchorkit.geometry.arrays import Floats, Ints
from anchorkit.trial.sampling import balanced_weights, drawn_rows

_ROWS = 3000


@dataclass(frozen=True)
class Scene:
    """n boxes, each with the size of its image. Both kinds of weight add up to 1."""

    centre_xy: Floats
    wh_px: Floats
    image_wh: Floats
    shares: Floats
    """Every box of the dataset counts the same."""
    balanced: Floats
    """Every class counts the same."""

    @cached_property
    def usual_image_wh(self) -> tuple[int, int]:
        """The median long side, at the median aspect ratio."""
        long_px = self.quantile(np.maximum(*self.image_wh.T), 0.5)
        aspect = self.quantile(np.divide(*self.image_wh.T), 0.5)
        return round(long_px * min(aspect, 1)) or 1, round(long_px / max(aspect, 1)) or 1

    def quantile(self, values: Floats, q: float) -> float:
        order = values.argsort()
        rank = int(np.searchsorted(self.shares[order].cumsum(), q))
        return float(values[order[min(rank, len(order) - 1)]])


def some_rows(class_id: Ints) -> tuple[Ints, Floats, Floats]:
    """Few enough boxes to try hundreds of variants on, with their `shares` and `balanced` weights.

    Half of them are drawn with every class equal, so that rare classes are among them.
    """
    balanced = balanced_weights(class_id, np.ones(len(class_id)))
    is_small = len(class_id) <= _ROWS
    chance = np.ones(len(class_id)) if is_small else balanced + 1 / len(class_id)
    rows = drawn_rows(chance, min(len(class_id), _ROWS), np.random.default_rng(0))
    shares, balanced = 1 / chance[rows], balanced[rows] / chance[rows]
    return rows, shares / shares.sum(), balanced / balanced.sum()
