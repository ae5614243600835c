"""A detector's anchors, level by level. Levels always come finest first."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anchorkit.errors import ConfigError, listed
from anchorkit.geometry.arrays import Floats, Ints

Masks: TypeAlias = tuple[tuple[int, ...], ...]
"""For each level, the indices of its anchors in one list."""

AnchorsT = TypeVar("AnchorsT", bound="Anchors")
_T = TypeVar("_T")

# Anchors this small, or this many times the input, are there to match nothing.
_DISABLED_BELOW_PX = 2
_DISABLED_ABOVE_INPUTS = 2


@dataclass(frozen=True, eq=False, init=False)
class Level:
    """One detection level: a stride and its anchors.

    Args:
        stride: Input pixels per grid cell. P3 has stride 8, P4 has 16, and P5 has 32.
        anchors: (A, 2) widths and heights in input pixels. The level keeps a read-only copy.

    Raises:
        ConfigError: If the anchors are not pairs of positive numbers.

    Examples:
        >>> ak.Level(8, [[10, 13], [16, 30]]).name
        'P3/8'
    """

    stride: int
    anchors: Floats
    source: Anchors | None = field(default=None, init=False, repr=False)
    """What made it, if a config holds other numbers than these anchors. See `made_by`."""

    def __init__(self, stride: int, anchors: ArrayLike) -> None:
        try:
            wh = np.array(anchors, dtype=np.float64)
        except (TypeError, ValueError):
            wh = np.empty(0)
        is_pairs = wh.ndim == 2 and wh.shape[1] == 2 and len(wh) > 0
        if not (is_pairs and np.all(np.isfinite(wh) & (wh > 0))):
            raise ConfigError(
                f"the anchors at stride {stride} are {anchors!r}; "
                "expected one or more pairs of positive width and height"
            )
        wh.flags.writeable = False
        vars(self).update(stride=stride, anchors=wh)

    @classmethod
    def without_anchors(cls, stride: int) -> Level:
        """A level of an anchor-free detector. Its `anchors` have the shape (0, 2)."""
        level = object.__new__(cls)
        vars(level).update(stride=stride, anchors=np.empty((0, 2)))
        return level

    def made_by(self, source: Anchors) -> Level:
        """Records the generator that made this level, so that a config can be given its levels."""
        vars(self).update(source=source)
        return self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Level):
            return NotImplemented
        return self.stride == other.stride and np.array_equal(self.anchors, other.anchors)

    def __hash__(self) -> int:
        return hash((self.stride, self.anchors.tobytes()))

    @property
    def name(self) -> str:
        return level_name(self.stride)

    @property
    def areas(self) -> Floats:
        """(A,) square pixels."""
        return self.anchors.prod(axis=1)

    def is_disabled(self, input_wh: tuple[int, int]) -> bool:
        """Whether its anchors are so small or so large that they are meant to match no box."""
        if not len(sizes_px := np.sqrt(self.areas)):
            return False
        is_tiny = sizes_px.max() <= _DISABLED_BELOW_PX
        return bool(is_tiny or sizes_px.min() >= _DISABLED_ABOVE_INPUTS * max(input_wh))


class Anchors(ABC):
    """A kind of anchors. It answers for itself, so that no other code asks which kind it has."""

    are_placeholders: bool = False
    """Whether the config gives only a count of anchors."""
    decimals: ClassVar[int] = 3
    """Those that are worth showing in an anchor's side."""

    if TYPE_CHECKING:
        # At run time, a property here would become the default of a subclass's field.
        @property
        def strides(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def levels(self) -> tuple[Level, ...]:
        """The anchors that each cell of each level predicts from."""

    @property
    @abstractmethod
    def summary(self) -> dict[str, str]:
        """The rows of a table that shows them to a user, by title."""

    @property
    def all_wh_px(self) -> Floats:
        """(K, 2) those of all the levels."""
        return np.vstack([level.anchors for level in self.levels])

    @property
    def settings(self) -> dict[str, Any]:
        """What a config states that `levels` do not show, under the keys that the JSON has."""
        return {}

    @property
    def head_arguments(self) -> dict[str, Any]:
        """What `Head` needs to know of them, beside the strides."""
        return {}

    @property
    def reach_cells(self) -> float:
        """The longest distance that a cell can predict, from its centre to a box's edge."""
        return math.inf

    @abstractmethod
    def with_strides(self: AnchorsT, strides: Sequence[int]) -> AnchorsT:
        """The same kind of anchors on other levels. Levels that stay keep their anchors."""

    def with_input_size(self: AnchorsT, input_wh: tuple[int, int]) -> AnchorsT:
        """The anchors that the same config gives on another input."""
        return self

    def with_levels(self: AnchorsT, levels: Sequence[Level]) -> AnchorsT | None:
        """The anchors of this kind that have these levels. None if they are not known."""
        sources = [self, *(level.source for level in levels[:1])]
        alike = (each for each in sources[::-1] if isinstance(each, type(self)))
        return next((each for each in alike if each.levels == tuple(levels)), None)

    def is_like(self, other: Anchors) -> bool:
        """Whether a model gets the same from both, but for the rounding of a change of unit."""
        both = zip(self.levels, other.levels, strict=False)
        return (self.strides, self.reach_cells) == (other.strides, other.reach_cells) and all(
            a.anchors.shape == b.anchors.shape and np.allclose(a.anchors, b.anchors, 1e-12, 0)
            for a, b in both
        )


@dataclass(frozen=True, eq=False)
class AnchorList(Anchors):
    """YOLO's anchors: one list of sizes, and for each level a mask that selects from it.

    Attributes:
        wh_px: (K, 2) in input pixels, as listed. An anchor may be in no mask, or in several.
        are_placeholders: The config gives only a count, and these sizes are the trainer's.
    """

    wh_px: Floats
    masks: Masks
    strides: tuple[int, ...]
    are_placeholders: bool = False

    @classmethod
    def from_levels(cls, levels: Sequence[Level]) -> AnchorList:
        """The levels' anchors, one level after another."""
        masks = consecutive_masks([len(level.anchors) for level in levels])
        wh_px = np.concatenate([level.anchors for level in levels])
        return cls(wh_px, masks, tuple(level.stride for level in levels))

    @cached_property
    def levels(self) -> tuple[Level, ...]:
        return tuple(map(Level, self.strides, (self.wh_px[list(mask)] for mask in self.masks)))

    @property
    def head_arguments(self) -> dict[str, Any]:
        return {"anchors": self.wh_px, "masks": self.masks}

    @property
    def counts(self) -> list[int]:
        return [len(mask) for mask in self.masks]

    @cached_property
    def used(self) -> Ints:
        """The indices that are in some mask, in rising order."""
        return np.unique(np.concatenate(self.masks))

    @property
    def summary(self) -> dict[str, str]:
        rows: dict[str, list[str]] = {}
        for level in self.levels:
            rows.setdefault(level.name, []).append(pairs(level.anchors.round(self.decimals)))
        return {title: "; ".join(words) for title, words in rows.items()}

    def is_like(self, other: Anchors) -> bool:
        """An anchor in no mask counts too, because it takes boxes from the others."""
        return (
            isinstance(other, AnchorList)
            and (self.masks, len(self.wh_px)) == (other.masks, len(other.wh_px))
            and super().is_like(other)
        )

    def with_levels(self, levels: Sequence[Level]) -> AnchorList | None:
        return self.from_levels(levels) if all(len(each.anchors) for each in levels) else None

    def with_strides(self, strides: Sequence[int]) -> AnchorList:
        """A new level gets the nearest level's anchors, scaled with the stride."""
        nearest = [
            min(self.levels, key=lambda level: abs(np.log(level.stride / stride)))
            for stride in strides
        ]
        both = zip(strides, nearest, strict=True)
        return self.from_levels([Level(s, old.anchors * (s / old.stride)) for s, old in both])


@dataclass(frozen=True)
class Points(Anchors):
    """The anchors of an anchor-free detector: each cell predicts one box from its centre.

    Attributes:
        reg_max: The bins of the distribution focal loss (DFL). With 1 there is no DFL and no limit.
    """

    strides: tuple[int, ...]
    reg_max: int = 1

    @property
    def levels(self) -> tuple[Level, ...]:
        return tuple(Level.without_anchors(stride).made_by(self) for stride in self.strides)

    @property
    def summary(self) -> dict[str, str]:
        return {"levels": " ".join(map(level_name, self.strides))} | {
            name: str(value) for name, value in self.settings.items()
        }

    @property
    def settings(self) -> dict[str, Any]:
        return {"reg_max": self.reg_max} if self.reg_max > 1 else {}

    @property
    def head_arguments(self) -> dict[str, Any]:
        return {"reg_max": self.reg_max}

    @property
    def reach_cells(self) -> float:
        # The loss clamps its target to just under the last bin.
        return self.reg_max - 1.01 if self.reg_max > 1 else math.inf

    def with_strides(self, strides: Sequence[int]) -> Points:
        return replace(self, strides=tuple(strides))


def pairs(anchor_wh: Iterable[Iterable[float]], within: str = ",", between: str = " ") -> str:
    """Sizes as text, with every digit that they have."""
    return between.join(within.join(f"{side:.12g}" for side in wh) for wh in anchor_wh)


def level_name(stride: int) -> str:
    """The field's name for a level, such as P3/8."""
    return f"P{stride.bit_length() - 1}/{stride}" if stride.bit_count() == 1 else f"stride {stride}"


def level_names(strides: Sequence[int]) -> str:
    return listed(map(level_name, strides))


def consecutive_masks(counts: Sequence[int]) -> Masks:
    """Masks that give the first `counts[0]` anchors of a list to the first level, and so on."""
    return tuple(tuple(range(a, b)) for a, b in pairwise(accumulate(counts, initial=0)))


def split_by_level(per_anchor: NDArray[Any], counts: Sequence[int]) -> list[NDArray[Any]]:
    """The rows of `per_anchor` for each level, under `consecutive_masks`."""
    return [per_anchor[list(mask)] for mask in consecutive_masks(counts)]


def finest_first(strides: Sequence[int]) -> list[int]:
    """Positions of `strides` by rising value. Equal strides keep their order."""
    return sorted(range(len(strides)), key=strides.__getitem__)


def in_order_of(per_level: Sequence[_T], strides: Sequence[int]) -> list[_T]:
    """Items that come finest level first, in the order of `strides`."""
    return [per_level[rank] for rank in finest_first(finest_first(strides))]
