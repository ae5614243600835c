"""`Detector`: all that decides how a ground-truth box is trained."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple

import numpy as np

from anchorkit.detector.anchors import AnchorsT, Level
from anchorkit.detector.assigners import Assigner
from anchorkit.detector.augmentation import Augmentation
from anchorkit.detector.generators import rounded_up
from anchorkit.geometry.arrays import Floats
from anchorkit.geometry.placement import Resize


@dataclass(frozen=True)
class Padding:
    """The image lies in the input's top left corner, and is padded to a multiple or to a size."""

    multiple: int = 1
    to_wh: tuple[int, int] | None = None

    def padded(self, image_wh: Floats) -> Floats:
        return rounded_up(np.maximum(image_wh, self.to_wh or 0), self.multiple)


@dataclass(frozen=True)
class Preprocessing:
    """What the trainer does to images and boxes before it assigns the boxes to anchors.

    Attributes:
        input_size: (w, h) in pixels. For `short_side`, the limits of the long and the short side.
        min_side_px: The trainer drops thinner boxes.
        max_boxes_per_image: The trainer drops an image's boxes after this many.
        max_aspect: The trainer drops boxes whose long side is this many times the short one, or
            more.
        padding: None if the trainer moves images about in the input, as YOLO's trainers do.
    """

    input_size: tuple[int, int]
    resize: Resize
    augmentation: Augmentation = field(default_factory=Augmentation)
    min_side_px: float = 0.0
    max_boxes_per_image: int | None = None
    max_aspect: float = math.inf
    padding: Padding | None = None

    def with_input_size(self, input_wh: tuple[int, int]) -> Preprocessing:
        """The size that is padded to changes in proportion."""
        padding = self.padding
        if padding and padding.to_wh:
            w, h = np.multiply(padding.to_wh, input_wh) / self.input_size
            padding = replace(padding, to_wh=(max(round(w), 1), max(round(h), 1)))
        return replace(self, input_size=input_wh, padding=padding)


class Limit(NamedTuple):
    """A count that a trainer allows, and the name under which a user can raise it."""

    at_most: int
    setting: str
    per_class: bool = False


@dataclass(frozen=True)
class Detector(Generic[AnchorsT]):
    """A detector's geometry. It is immutable: the `with_` methods give variants to compare.

    Attributes:
        max_growth: Its decoding cannot give a side that is more than this times the anchor's.
        max_detections: The most that it gives for one image. None for no limit.
    """

    anchors: AnchorsT
    assigner: Assigner[AnchorsT]
    preprocessing: Preprocessing
    max_growth: float = math.inf
    max_detections: Limit | None = None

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

    def detectable_px(self, levels: Sequence[Level]) -> Floats | None:
        """(2, 2): the lowest and the highest (w, h) that these of its levels can learn."""
        limits = self.assigner.detectable_px(levels, self.max_growth)
        reach_px = 2 * self.anchors.reach_cells * levels[-1].stride
        return None if limits is None else np.minimum(limits, self.input_size).clip(max=reach_px)

    def with_anchors(self, anchors: AnchorsT) -> Detector[AnchorsT]:
        return replace(self, anchors=anchors)

    def with_input_size(self, input_wh: tuple[int, int]) -> Detector[AnchorsT]:
        return replace(
            self,
            anchors=self.anchors.with_input_size(input_wh),
            preprocessing=self.preprocessing.with_input_size(input_wh),
        )

    def with_strides(self, strides: Sequence[int]) -> Detector[AnchorsT]:
        """The same detector with levels dropped or added, so that it has these strides."""
        return self.with_anchors(self.anchors.with_strides(strides))
