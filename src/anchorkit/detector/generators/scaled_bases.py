"""MMDetection's generator: each level has a base size, and all share the scales and ratios."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from anchorkit.detector.generators.generator import (
    Generator,
    Grid,
    Numbers,
    Tunable,
    numbers,
    shapes,
)
from anchorkit.geometry.arrays import Floats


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
