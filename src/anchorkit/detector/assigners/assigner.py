"""What every assigner takes and gives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic

from anchorkit.detector.anchors import AnchorsT, Level
from anchorkit.geometry.arrays import Bools, Floats, Ints


@dataclass(frozen=True)
class GroundTruth:
    """n boxes in network inputs. The boxes of one input are in the order of their labels.

    Attributes:
        view: (n,) the input that each box is in.
        centre_xy: (n, 2) in fractions of the input.
        wh_px: (n, 2) in input pixels.
    """

    view: Ints
    centre_xy: Floats
    wh_px: Floats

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
    """

    positives: tuple[Bools, ...]
    has_slot: Bools
    level_weights: Floats
    out_of_reach: Bools | None = None


class Assigner(ABC, Generic[AnchorsT]):
    """A trainer's rule for assigning boxes to one kind of anchors."""

    metrics: ClassVar[tuple[str, ...]]
    """The names of the metrics that mean something under this rule. See `tuning/metrics.py`."""
    averages_per_level: ClassVar[bool] = False
    """Whether the loss is a mean per level, as opposed to a sum over all positives."""

    @abstractmethod
    def assign(
        self, boxes: GroundTruth, anchors: AnchorsT, input_wh: tuple[int, int]
    ) -> Assignment: ...

    @abstractmethod
    def count_matches(
        self, boxes: GroundTruth, anchors: AnchorsT, input_wh: tuple[int, int]
    ) -> Ints:
        """(n,) how many anchors each box matches. Fast enough for every box of a large dataset."""

    def detectable_px(self, levels: Sequence[Level], max_growth: float) -> Floats | None:
        """(2, 2): the lowest and the highest (w, h) that `levels` can learn. None for no limit."""
        return None

    @property
    @abstractmethod
    def description(self) -> str:
        """The end of the sentence "A box matches ..."."""
