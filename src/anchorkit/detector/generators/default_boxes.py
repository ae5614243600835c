"""The generators of SSD in torchvision and MMDetection. Each level has its own head."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anchorkit.detector.generators.generator import (
    Generator,
    Grid,
    Numbers,
    Tunable,
    default_boxes,
    numbers,
    shapes,
    spread_grid,
    spread_strides,
)
from anchorkit.geometry.arrays import Floats


@dataclass(frozen=True, kw_only=True)
class TorchvisionDefaultBoxes(Generator):
    """`scales` are fractions of each side of the input. There is one more than there are levels."""

    name = "DefaultBoxGenerator"

    input_wh: tuple[int, int]
    aspect_ratios: tuple[Numbers, ...]
    scales: Numbers
    steps: tuple[int, ...] | None = None
    clip: bool = True

    @property
    def parameters(self) -> dict[str, Any]:
        names = "aspect_ratios", "scales", "steps", "clip"
        return {name: getattr(self, name) for name in names}

    @property
    def strides(self) -> tuple[int, ...]:
        return self.steps or spread_strides(self.input_wh, self.feature_strides)

    def exact_wh(self) -> list[Floats]:
        cells = map(default_boxes, self.scales, self.scales[1:], self.aspect_ratios)
        return [cell * self.input_wh for cell in cells]

    def finished(self, wh_px: Floats) -> Floats:
        return np.minimum(wh_px, np.array(self.input_wh, wh_px.dtype)) if self.clip else wh_px

    def grid(self, level: int, padded_wh: Floats) -> Grid:
        grid = spread_grid(padded_wh, self.feature_strides[level])
        if self.steps is None:
            return grid
        step = np.full_like(padded_wh, self.steps[level])
        return Grid(grid.cells, step, step / 2)

    def tunable(self) -> list[Tunable]:
        return [Tunable.of("size", self.scales), *_ratios(self.aspect_ratios)]

    def with_values(self, values: Sequence[Floats]) -> TorchvisionDefaultBoxes:
        scales, *ratios = map(numbers, values)
        return replace(self, scales=scales, aspect_ratios=tuple(ratios))

    def with_input_size(self, input_wh: tuple[int, int]) -> TorchvisionDefaultBoxes:
        return replace(self, input_wh=input_wh)


@dataclass(frozen=True, kw_only=True)
class MMDetectionDefaultBoxes(Generator):
    """`min_sizes` and `max_sizes` are in pixels, with one of each for every level."""

    name = "SSDAnchorGenerator"

    min_sizes: Numbers
    max_sizes: Numbers
    ratios: tuple[Numbers, ...]
    scale_major: bool = False

    @property
    def parameters(self) -> dict[str, Any]:
        names = "min_sizes", "max_sizes", "ratios", "scale_major"
        return {"strides": self.feature_strides, **{name: getattr(self, name) for name in names}}

    def exact_wh(self) -> list[Floats]:
        cell = _scale_major_cell if self.scale_major else default_boxes
        return list(map(cell, self.min_sizes, self.max_sizes, self.ratios))

    def grid(self, level: int, padded_wh: Floats) -> Grid:
        cells, step, _ = super().grid(level, padded_wh)
        return Grid(cells, step, step / 2)

    def tunable(self) -> list[Tunable]:
        """As in the stock configs, each level ends where the next begins."""
        return [Tunable.of("size", [*self.min_sizes, self.max_sizes[-1]]), *_ratios(self.ratios)]

    def with_values(self, values: Sequence[Floats]) -> MMDetectionDefaultBoxes:
        sizes, *ratios = map(numbers, values)
        return replace(self, min_sizes=sizes[:-1], max_sizes=sizes[1:], ratios=tuple(ratios))


def _scale_major_cell(side: float, next_side: float, ratios: Numbers) -> Floats:
    """MMDetection picks its boxes by index, so with the other loop outside it picks others."""
    tallness = [1, *(value for ratio in ratios for value in (1 / ratio, ratio))]
    every = shapes([side, (side * next_side) ** 0.5], tallness)
    return every[[0, len(tallness), *range(1, len(tallness))]]


def _ratios(per_level: Sequence[Numbers]) -> list[Tunable]:
    return [Tunable.of("elongation", ratios, free=True) for ratios in per_level]
