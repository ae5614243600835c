"""What the trainer and the user allow new anchors to be."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from anchorkit.configs import Trainer
from anchorkit.geometry.arrays import Floats

MIN_SIDE_PX = 1.0

_IOU_DROP, _IOU_DROP_BY_CHANCE = 0.07, 0.13


def allowed_iou_drop(class_sizes: Floats) -> Floats:
    """How far the mean IoU of each class may fall. An old anchor may fit a small one by chance."""
    return _IOU_DROP + _IOU_DROP_BY_CHANCE / np.sqrt(class_sizes.clip(1))


@dataclass(frozen=True)
class ProposalOptions:
    """Limits and choices for a proposer.

    Attributes:
        max_side_px: The longest side that an anchor may have.
        baseline: The anchors that new ones must do no harm against, if not the detector's own.
        guards_classes: Check that no class is served much worse, which can take many fits.
    """

    trainer: Trainer
    max_side_px: float
    free_counts: bool = False
    decimals: bool = False
    seed: int = 0
    baseline: Any = None
    guards_classes: bool = True

    def rounded(self, sides_px: Floats) -> Floats:
        """Within the limits, in whole pixels. With `decimals`, sides under 10 get tenths."""
        sides_px = np.clip(sides_px, MIN_SIDE_PX, np.floor(self.max_side_px))
        has_tenths = (sides_px < 10) & (self.decimals and not self.trainer.whole_pixels)
        return np.where(has_tenths, sides_px.round(1), sides_px.round())
