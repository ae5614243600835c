"""`Detector`: all that decides how a ground-truth box is trained."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Generic

from anchorkit.detector.anchors import AnchorsT, Level
from anchorkit.detector.assigners import Assigner
from anchorkit.detector.augmentation import Augmentation
from anchorkit.geometry.resize import Resize


@dataclass(frozen=True)
class Preprocessing:
    """What the trainer does to images and boxes before it assigns the boxes to anchors.

    Attributes:
        input_size: (w, h) in pixels.
        min_side_px: The trainer drops thinner boxes.
        max_boxes_per_image: The trainer drops an image's boxes after this many.
        max_aspect: The trainer drops boxes whose long side is this many times the short one, or
            more.
    """

    input_size: tuple[int, int]
    resize: Resize
    augmentation: Augmentation = field(default_factory=Augmentation)
    min_side_px: float = 0.0
    max_boxes_per_image: int | None = None
    max_aspect: float = math.inf


@dataclass(frozen=True)
class Detector(Generic[AnchorsT]):
    """A detector's geometry. It is immutable: the `with_` methods give variants to compare.

    Attributes:
        max_growth: Its decoding cannot give a side that is more than this times the anchor's.
    """

    anchors: AnchorsT
    assigner: Assigner[AnchorsT]
    preprocessing: Preprocessing
    max_growth: float = math.inf

    @property
    def levels(self) -> tuple[Level, ...]:
        return self.anchors.levels

    @property
    def strides(self) -> tuple[int, ...]:
        return self.anchors.strides

    @property
    def input_size(self) -> tuple[int, int]:
        return self.preprocessing.input_size

    @property
    def is_anchor_free(self) -> bool:
        """Whether no level has anchor sizes."""
        return not any(len(level.anchors) for level in self.levels)

    def with_anchors(self, anchors: AnchorsT) -> Detector[AnchorsT]:
        return replace(self, anchors=anchors)

    def with_input_size(self, input_wh: tuple[int, int]) -> Detector[AnchorsT]:
        return replace(self, preprocessing=replace(self.preprocessing, input_size=input_wh))

    def with_strides(self, strides: Sequence[int]) -> Detector[AnchorsT]:
        return self.with_anchors(self.anchors.with_strides(strides))
