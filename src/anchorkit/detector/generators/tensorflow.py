"""The generators of the TensorFlow Object Detection API. Its aspect ratios are w / h."""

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
    numbers,
    shapes,
)
from anchorkit.geometry.arrays import Floats

_LOWEST_LAYER_SCALE = 0.1


@dataclass(frozen=True, kw_only=True)
class GridAnchors(Generator):
    """One level. `scales` multiply `base_wh`; the rest is in pixels."""

    name = "grid_anchor_generator"

    scales: Numbers
    aspect_ratios: Numbers
    base_wh: tuple[float, float] = (256, 256)
    step_xy: tuple[float, float] = (16, 16)
    offset_xy: tuple[float, float] = (0, 0)

    @property
    def parameters(self) -> dict[str, Any]:
        per_axis = {"": self.base_wh, "_stride": self.step_xy, "_offset": self.offset_xy}
        return {
            "scales": self.scales,
            "aspect_ratios": self.aspect_ratios,
            **{
                side + ending: pair[axis]
                for ending, pair in per_axis.items()
                for axis, side in enumerate(("width", "height"))
            },
        }

    def exact_wh(self) -> list[Floats]:
        return [_shapes(self.scales, self.aspect_ratios) * self.base_wh]

    def grid(self, level: int, padded_wh: Floats) -> Grid:
        cells, _, zeros = super().grid(level, padded_wh)
        return Grid(cells, _filled(self.step_xy, zeros), _filled(self.offset_xy, zeros))

    def tunable(self) -> list[Tunable]:
        return [
            Tunable.of("size", self.scales, free=True),
            Tunable.of("ratio", self.aspect_ratios, free=True),
        ]

    def with_values(self, values: Sequence[Floats]) -> GridAnchors:
        return replace(self, scales=numbers(values[0]), aspect_ratios=numbers(values[1]))


@dataclass(frozen=True, kw_only=True)
class MultiscaleAnchors(Generator):
    """`anchor_scale` is the smallest size of a level, in strides.

    Attributes:
        pad_multiple: The network pads its input to this multiple, which can add cells.
        knows_input: It is told the input's size, and then starts at 0 on an axis that the stride
            does not divide. Faster R-CNN never tells it, nor does an SSD whose inputs vary.
    """

    name = "multiscale_anchor_generator"

    aspect_ratios: Numbers
    anchor_scale: float = 4.0
    scales_per_octave: int = 2
    pad_multiple: int = 1
    knows_input: bool = True

    @property
    def parameters(self) -> dict[str, Any]:
        return {
            "min_level": self.feature_strides[0].bit_length() - 1,
            "max_level": self.feature_strides[-1].bit_length() - 1,
            "anchor_scale": self.anchor_scale,
            "aspect_ratios": self.aspect_ratios,
            "scales_per_octave": self.scales_per_octave,
        }

    def exact_wh(self) -> list[Floats]:
        octave = 2 ** (np.arange(self.scales_per_octave) / self.scales_per_octave)
        cell = _shapes(self.anchor_scale * octave, self.aspect_ratios)
        return [cell * stride for stride in self.feature_strides]

    def grid(self, level: int, padded_wh: Floats) -> Grid:
        cells, step, _ = super().grid(level, _padded(padded_wh, self.pad_multiple))
        return Grid(cells, step, step / 2 * ((padded_wh % step == 0) | (not self.knows_input)))

    def tunable(self) -> list[Tunable]:
        return [
            Tunable.of("size", [self.anchor_scale]),
            Tunable.of("ratio", self.aspect_ratios, free=True),
        ]

    def with_values(self, values: Sequence[Floats]) -> MultiscaleAnchors:
        return replace(self, anchor_scale=numbers(values[0])[0], aspect_ratios=numbers(values[1]))


@dataclass(frozen=True, kw_only=True)
class SsdAnchors(Generator):
    """A size is one of `scales`, times `base_wh`, times the shorter side of the input.

    Attributes:
        end_scale: What follows the last of `scales`, for the size between two levels.
        steps_xy: Pixels between centres on each level. If empty, the cells fill the input.
        offsets_xy: The first centre of each level. If empty, half a step.
        pad_multiple: The network pads its input to this multiple, which can add cells.
        is_padded_to_square: The input is a square with the longer side of any size it is given.
    """

    name = "ssd_anchor_generator"

    input_wh: tuple[int, int]
    scales: Numbers
    aspect_ratios: Numbers
    interpolated_scale_aspect_ratio: float = 1.0
    reduce_boxes_in_lowest_layer: bool = True
    base_wh: tuple[float, float] = (1, 1)
    end_scale: float = 1.0
    steps_xy: tuple[tuple[int, int], ...] = ()
    offsets_xy: tuple[tuple[int, int], ...] = ()
    pad_multiple: int = 1
    is_padded_to_square: bool = False

    @property
    def parameters(self) -> dict[str, Any]:
        return {
            "num_layers": len(self.scales),
            "scales": self.scales,
            "aspect_ratios": self.aspect_ratios,
            "interpolated_scale_aspect_ratio": self.interpolated_scale_aspect_ratio,
            "reduce_boxes_in_lowest_layer": self.reduce_boxes_in_lowest_layer,
            "base_anchor_width": self.base_wh[0],
            "base_anchor_height": self.base_wh[1],
        }

    @property
    def strides(self) -> tuple[int, ...]:
        long_side = np.full((2, 1), float(max(self.input_wh)))
        grids = (self.grid(level, long_side) for level in range(len(self.feature_strides)))
        return tuple(round(grid.step.max()) for grid in grids)

    def exact_wh(self) -> list[Floats]:
        cells = list(map(self._cell, self.scales, (*self.scales[1:], self.end_scale)))
        if self.reduce_boxes_in_lowest_layer:
            fixed = _shapes([_LOWEST_LAYER_SCALE], [1])
            cells[0] = np.vstack([fixed, _shapes(self.scales[:1], [2, 0.5])])
        return [cell * self.base_wh * min(self.input_wh) for cell in cells]

    def grid(self, level: int, padded_wh: Floats) -> Grid:
        cells, _, zeros = super().grid(level, _padded(padded_wh, self.pad_multiple))
        step = _filled(self.steps_xy[level], zeros) if self.steps_xy else padded_wh / cells
        origin = _filled(self.offsets_xy[level], zeros) if self.offsets_xy else step / 2
        return Grid(cells, step, origin)

    def tunable(self) -> list[Tunable]:
        """Only the base can change the lowest layer's fixed scale and ratios."""
        is_reduced = self.reduce_boxes_in_lowest_layer
        return [
            Tunable.of("size", self.scales),
            Tunable.of("ratio", self.aspect_ratios, free=True),
            *(Tunable.of("size", [side]) for side in self.base_wh if is_reduced),
        ]

    def with_values(self, values: Sequence[Floats]) -> SsdAnchors:
        scales, ratios, *base = map(numbers, values)
        base_wh = (base[0][0], base[1][0]) if base else self.base_wh
        return replace(self, scales=scales, aspect_ratios=ratios, base_wh=base_wh)

    def with_input_size(self, input_wh: tuple[int, int]) -> SsdAnchors:
        side = max(input_wh)
        return replace(self, input_wh=(side, side) if self.is_padded_to_square else input_wh)

    def _cell(self, scale: float, next_scale: float) -> Floats:
        between = [self.interpolated_scale_aspect_ratio] * (
            self.interpolated_scale_aspect_ratio > 0
        )
        return np.vstack(
            [_shapes([scale], self.aspect_ratios), _shapes([(scale * next_scale) ** 0.5], between)]
        )


def _padded(input_wh: Floats, multiple: int) -> Floats:
    return input_wh if multiple == 1 else np.ceil(input_wh / multiple) * multiple


def _filled(xy: tuple[float, float], zeros: Floats) -> Floats:
    return zeros + np.array(xy, zeros.dtype)[:, None]


def _shapes(sizes: Sequence[float] | Floats, wideness: Sequence[float]) -> Floats:
    return shapes(sizes, wideness)[:, ::-1]
