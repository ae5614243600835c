"""What all anchor generators share. Each framework's formulas are in a module of its own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from anchorkit.detector.anchors import Level
from anchorkit.errors import ConfigError
from anchorkit.geometry.arrays import Floats

Numbers: TypeAlias = tuple[float, ...]
Kind: TypeAlias = Literal["size", "ratio", "elongation"]
_G = TypeVar("_G", bound="Generator")


class Grid(NamedTuple):
    """The centres of one level's anchors, in pixels. The first axis of each array is x and y."""

    cells: Floats
    step: Floats
    origin: Floats


class Tunable(NamedTuple):
    """Some of a generator's numbers. New ones have the same order from small to large.

    Attributes:
        kind: An elongation is a ratio that gives both a wide and a tall anchor.
        has_free_count: The last axis may get another length, which changes the anchors per cell.
    """

    kind: Kind
    values: Floats
    has_free_count: bool = False

    @classmethod
    def of(cls, kind: Kind, values: ArrayLike, free: bool = False) -> Tunable:
        return cls(kind, np.array(values, float), free)


@dataclass(frozen=True, kw_only=True)
class Generator(ABC):
    """A framework's recipe for anchors, with the numbers that a config gives it.

    Attributes:
        feature_strides: The network's strides, finest first. A level has ceil(side / stride) cells.
    """

    name: ClassVar[str]
    """Its name in the framework."""
    are_placeholders: ClassVar[bool] = False

    feature_strides: tuple[int, ...]

    @property
    @abstractmethod
    def parameters(self) -> dict[str, Any]:
        """Its numbers, under the framework's names."""

    @abstractmethod
    def exact_wh(self) -> list[Floats]:
        """For each level, (A, 2) sizes in the order of a cell, before any rounding or clipping.

        The logarithm of each side is linear in the logarithms of the `tunable` values.
        """

    @abstractmethod
    def tunable(self) -> list[Tunable]:
        """The numbers that may change without a change to the network."""

    @abstractmethod
    def with_values(self: _G, values: Sequence[Floats]) -> _G:
        """The same generator with an array in place of each item of `tunable`."""

    def finished(self, wh_px: Floats) -> Floats:
        """(..., 2) exact sizes, after the framework's rounding or clipping."""
        return wh_px

    def grid(self, level: int, padded_wh: Floats) -> Grid:
        """The level's centres on inputs of the sizes (2, n). By default the first is at 0."""
        stride = self.feature_strides[level]
        step = np.full_like(padded_wh, stride)
        return Grid(np.ceil(padded_wh / stride), step, np.zeros_like(step))

    @property
    def strides(self) -> tuple[int, ...]:
        return self.feature_strides

    @cached_property
    def levels(self) -> tuple[Level, ...]:
        pairs = zip(self.strides, self.exact_wh(), strict=True)
        return tuple(Level(stride, self.finished(wh)).made_by(self) for stride, wh in pairs)

    @property
    def counts(self) -> list[int]:
        return [len(level.anchors) for level in self.levels]

    def with_input_size(self: _G, input_wh: tuple[int, int]) -> _G:
        return self

    def with_strides(self: _G, strides: Sequence[int]) -> _G:
        raise ConfigError(
            f"the strides of a model with {self.name} belong to its network, and cannot be changed"
        )


def shapes(sizes_px: ArrayLike, tallness: ArrayLike, *, ratio_first: bool = True) -> Floats:
    """(A, 2) every size with every ratio h / w. `ratio_first` makes the ratio the outer loop."""
    root = np.sqrt(np.asarray(tallness, float))
    wh = np.stack([1 / root, root], -1)[:, None] * np.asarray(sizes_px, float)[:, None]
    return (wh if ratio_first else wh.swapaxes(0, 1)).reshape(-1, 2)


def default_boxes(side: float, next_side: float, ratios: Numbers) -> Floats:
    """One cell of SSD: two squares, then a wide and a tall box for each ratio."""
    tallness = [value for ratio in ratios for value in (1 / ratio, ratio)]
    return np.vstack([shapes([side, (side * next_side) ** 0.5], [1]), shapes([side], tallness)])


def spread_grid(padded_wh: Floats, stride: int) -> Grid:
    """Cells of equal size that fill the input, with an anchor in the middle of each."""
    cells = np.ceil(padded_wh / stride)
    return Grid(cells, padded_wh / cells, padded_wh / cells / 2)


def spread_strides(input_wh: tuple[int, int], feature_strides: Sequence[int]) -> tuple[int, ...]:
    """The steps of `spread_grid` along the longer side, to the nearest pixel."""
    return tuple(round(max(input_wh) / -(-max(input_wh) // s)) for s in feature_strides)


def numbers(values: Floats) -> Any:
    """Nested tuples, in which a whole number is an int."""
    if values.ndim:
        return tuple(map(numbers, values))
    return int(values) if values % 1 == 0 else float(values)
