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
    numbers,
    shapes,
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
