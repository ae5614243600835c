"""The generators of torchvision and Detectron2, which list sizes and ratios for each level."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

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

_P = TypeVar("_P", bound="PerLevel")


@dataclass(frozen=True, kw_only=True)
class PerLevel(Generator):
    """`sizes` in pixels and `aspect_ratios` as h / w, with one tuple of each for every level."""

    sizes: tuple[Numbers, ...]
    aspect_ratios: tuple[Numbers, ...]

    def tunable(self) -> list[Tunable]:
        """All levels share one head, so ratios that are the same on all of them stay so."""
        if len(set(map(len, self.sizes))) > 1 or len(set(map(len, self.aspect_ratios))) > 1:
            return [
                *(Tunable.of("size", row) for row in self.sizes),
                *(Tunable.of("ratio", row) for row in self.aspect_ratios),
            ]
        return [
            Tunable.of("size", _one_if_alike(self.sizes), free=True),
            Tunable.of("ratio", _one_if_alike(self.aspect_ratios), free=True),
        ]

    def with_values(self: _P, values: Sequence[Floats]) -> _P:
        n_levels = len(self.feature_strides)
        if len(values) == 2:
            values = [row for x in values for row in np.broadcast_to(x, (n_levels, x.shape[-1]))]
        rows = tuple(map(numbers, values))
        return replace(self, sizes=rows[:n_levels], aspect_ratios=rows[n_levels:])


@dataclass(frozen=True, kw_only=True)
class TorchvisionAnchors(PerLevel):
    name = "AnchorGenerator"

    @property
    def parameters(self) -> dict[str, Any]:
        return {"sizes": self.sizes, "aspect_ratios": self.aspect_ratios}

    def exact_wh(self) -> list[Floats]:
        return list(map(shapes, self.sizes, self.aspect_ratios))

    def finished(self, wh_px: Floats) -> Floats:
        # Float32 decides which way a half goes. A side that rounds to 0 matches nothing.
        return np.maximum(2 * np.round(wh_px.astype(np.float32) / 2), 1e-3).astype(wh_px.dtype)

    def grid(self, level: int, padded_wh: Floats) -> Grid:
        cells, _, origin = super().grid(level, padded_wh)
        return Grid(cells, np.floor(padded_wh / cells), origin)


@dataclass(frozen=True, kw_only=True)
class Detectron2Anchors(PerLevel):
    """`offset` is the first centre, in strides."""

    name = "DefaultAnchorGenerator"

    offset: float = 0.0

    @property
    def parameters(self) -> dict[str, Any]:
        return {"SIZES": self.sizes, "ASPECT_RATIOS": self.aspect_ratios, "OFFSET": self.offset}

    def exact_wh(self) -> list[Floats]:
        pairs = zip(self.sizes, self.aspect_ratios, strict=True)
        return [shapes(sizes, ratios, ratio_first=False) for sizes, ratios in pairs]

    def grid(self, level: int, padded_wh: Floats) -> Grid:
        cells, step, _ = super().grid(level, padded_wh)
        return Grid(cells, step, self.offset * step)


def _one_if_alike(rows: tuple[Numbers, ...]) -> tuple[Numbers, ...]:
    return rows[:1] if len(set(rows)) == 1 else rows


@dataclass(frozen=True, kw_only=True)
class MMDetectionAnchors(Generator):
    """`ratios` are h / w. `center_offset` is the first centre, in base sizes."""

    name = "AnchorGenerator"

    base_sizes: Numbers
    scales: Numbers
    ratios: Numbers
    scale_major: bool = True
    center_offset: float = 0.0

    @property
    def parameters(self) -> dict[str, Any]:
        names = "base_sizes", "scales", "ratios", "scale_major", "center_offset"
        return {"strides": self.feature_strides, **{name: getattr(self, name) for name in names}}

    def exact_wh(self) -> list[Floats]:
        cell = shapes(self.scales, self.ratios, ratio_first=self.scale_major)
        return [cell * base for base in self.base_sizes]

    def grid(self, level: int, padded_wh: Floats) -> Grid:
        cells, step, origin = super().grid(level, padded_wh)
        return Grid(cells, step, origin + self.center_offset * self.base_sizes[level])

    def tunable(self) -> list[Tunable]:
        """With an offset the base sizes stay, because they also move the grid."""
        return [
            Tunable.of("size", self.scales, free=True),
            Tunable.of("ratio", self.ratios, free=True),
            Tunable.of("size", () if self.center_offset else self.base_sizes),
        ]

    def with_values(self, values: Sequence[Floats]) -> MMDetectionAnchors:
        scales, ratios, bases = map(numbers, values)
        return replace(self, scales=scales, ratios=ratios, base_sizes=bases or self.base_sizes)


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
