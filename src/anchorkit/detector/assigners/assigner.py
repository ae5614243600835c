"""What every assigner takes and gives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Generic, NamedTuple

from anchorkit.detector.anchors import AnchorsT, Level
from anchorkit.geometry.arrays import Bools, Floats, Ints


@dataclass(frozen=True)
class GroundTruth:
    """n boxes in network inputs. The boxes of one input are in the order of their labels.

    Attributes:
        view: (n,) the input that each box is in.
        centre_xy: (n, 2) in fractions of `image_wh`, or of the input if that is None.
        wh_px: (n, 2) in input pixels.
        image_wh: (n, 2) the resized image, if the trainer puts it into the input's top left corner.
        padded_wh: (n, 2) the input around that image.
    """

    view: Ints
    centre_xy: Floats
    wh_px: Floats
    _: KW_ONLY
    image_wh: Floats | None = None
    padded_wh: Floats | None = None

    def __len__(self) -> int:
        return len(self.view)


@dataclass(frozen=True)
class Assignment:
    """The positives of n boxes.

    Attributes:
        positives: For each level, (n, A): whether a box is a positive of each anchor in some cell.
        has_slot: (n,) whether a box has a positive that no other box takes from it.
        level_weights: Each level's part of the loss, in any unit.
        out_of_reach: (n,) whether a box has positives, but none that can predict all of its edges.
            None if the assigner does not model that.
        best_iou: (n,) each box's highest IoU with an anchor on the grid, if the assigner uses that.
    """

    positives: tuple[Bools, ...]
    has_slot: Bools
    level_weights: Floats
    out_of_reach: Bools | None = None
    best_iou: Floats | None = None


class Coverage(NamedTuple):
    """For each of n boxes, taken alone: the anchors that it matches, and whether it is trained.

    An assigner by IoU adds the best IoU on the grid, and the index of that anchor's level.
    """

    n_matches: Ints
    is_trained: Bools
    best_iou: Floats | None = None
    best_level: Ints | None = None
    out_of_reach: Bools | None = None

    @classmethod
    def of_matches(cls, n_matches: Ints) -> Coverage:
        return cls(n_matches, n_matches > 0)


class Assigner(ABC, Generic[AnchorsT]):
    """A trainer's rule for assigning boxes to one kind of anchors."""

    metrics: ClassVar[tuple[str, ...]]
    """The names of the metrics that mean something under this rule. See `tuning/metrics.py`."""
    averages_per_level: ClassVar[bool] = False
    """Whether the loss is a mean per level, as opposed to a sum over all positives."""
    adapts_to_boxes: ClassVar[bool] = False
    """Whether it sets a threshold for each box, so that the anchors' sizes hardly matter."""

    @abstractmethod
    def assign(
        self, boxes: GroundTruth, anchors: AnchorsT, input_wh: tuple[int, int]
    ) -> Assignment: ...

    @abstractmethod
    def coverage(
        self, boxes: GroundTruth, anchors: AnchorsT, input_wh: tuple[int, int]
    ) -> Coverage:
        """Fast enough for every box of a large dataset."""

    @property
    def positive_iou(self) -> float | None:
        """The IoU on the grid from which an anchor is a positive. None if there is no such rule."""
        return None

    def detectable_px(self, levels: Sequence[Level], max_growth: float) -> Floats | None:
        """(2, 2): the lowest and the highest (w, h) that `levels` can learn. None for no limit."""
        return None

    @property
    @abstractmethod
    def description(self) -> str:
        """The end of the sentence "A box matches ..."."""
