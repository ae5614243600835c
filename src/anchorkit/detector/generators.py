"""Anchors that a trainer makes from sizes and ratios, as RetinaNet, Faster R-CNN and SSD do.

After `Generator` come the formulas of torchvision, Detectron2 and MMDetection, whose ratios are
h / w, and those of the TensorFlow Object Detection API, whose ratios are w / h.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from anchorkit.detector.anchors import Anchors, Level, level_name
from anchorkit.errors import ConfigError
from anchorkit.geometry.arrays import Floats

Numbers: TypeAlias = tuple[float, ...]
Kind: TypeAlias = Literal["size", "ratio", "elongation"]
_G = TypeVar("_G", bound="Generator")
_P = TypeVar("_P", bound="PerLevel")

_SHAPES_LISTED = 5

_LOWEST_LAYER_SCALE = 0.1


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
class Generator(Anchors):
    """A framework's recipe for anchors, with the numbers that a config gives it.

    Attributes:
        feature_strides: The network's strides, finest first. A level has ceil(side / stride) cells.
    """

    name: ClassVar[str]
    """Its name in the framework."""
    parameter_names: ClassVar[tuple[str, ...]]
    decimals = 0

    feature_strides: tuple[int, ...]

    @property
    def parameters(self) -> dict[str, Any]:
        """Its numbers, under the framework's names."""
        values = {"strides": self.feature_strides, **vars(self)}
        return {name: values[name.lower()] for name in self.parameter_names}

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

    @property
    def summary(self) -> dict[str, str]:
        """Sizes and shapes in the same terms for every framework."""
        every_wh, rows = self.exact_wh(), {}
        for stride, wh in zip(self.strides, every_wh, strict=True):
            title = f"sizes on {level_name(stride)} (px)"
            title += ", again" * (title in rows)
            sizes_px = np.sort(np.sqrt(wh.prod(axis=1)))
            rows[title] = " ".join(dict.fromkeys(f"{size:.0f}" for size in sizes_px))
        wideness = np.sort(np.divide(*np.vstack(every_wh).T))[::-1]
        shapes = [*dict.fromkeys(f"{x:.2g}:1" if x >= 0.96 else f"1:{1 / x:.2g}" for x in wideness)]
        is_few = len(shapes) <= _SHAPES_LISTED
        rows["shapes (w:h)"] = " ".join(shapes) if is_few else f"{shapes[0]} to {shapes[-1]}"
        return rows

    @property
    def settings(self) -> dict[str, Any]:
        return {"generator": {"type": self.name, **self.parameters}}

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


def rounded_up(wh_px: Floats, multiple: int) -> Floats:
    return np.ceil(wh_px / multiple) * multiple


def numbers(values: Floats) -> Any:
    """Nested tuples, in which a whole number is an int."""
    if values.ndim:
        return tuple(map(numbers, values))
    return int(values) if values % 1 == 0 else float(values)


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
    parameter_names = "sizes", "aspect_ratios"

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
    parameter_names = "SIZES", "ASPECT_RATIOS", "OFFSET"

    offset: float = 0.0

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
    parameter_names = "strides", "base_sizes", "scales", "ratios", "scale_major", "center_offset"

    base_sizes: Numbers
    scales: Numbers
    ratios: Numbers
    scale_major: bool = True
    center_offset: float = 0.0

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
    parameter_names = "aspect_ratios", "scales", "steps", "clip"

    input_wh: tuple[int, int]
    aspect_ratios: tuple[Numbers, ...]
    scales: Numbers
    steps: tuple[int, ...] | None = None
    clip: bool = True

    @property
    def strides(self) -> tuple[int, ...]:
        side = max(self.input_wh)
        return self.steps or tuple(round(side / -(-side // s)) for s in self.feature_strides)

    def exact_wh(self) -> list[Floats]:
        cells = map(default_boxes, self.scales, self.scales[1:], self.aspect_ratios)
        return [cell * self.input_wh for cell in cells]

    def finished(self, wh_px: Floats) -> Floats:
        return np.minimum(wh_px, np.array(self.input_wh, wh_px.dtype)) if self.clip else wh_px

    def grid(self, level: int, padded_wh: Floats) -> Grid:
        """Without `steps`, cells of equal size fill the input."""
        cells, _, zeros = super().grid(level, padded_wh)
        step = zeros + self.steps[level] if self.steps else padded_wh / cells
        return Grid(cells, step, step / 2)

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
    parameter_names = "strides", "min_sizes", "max_sizes", "ratios", "scale_major"

    min_sizes: Numbers
    max_sizes: Numbers
    ratios: tuple[Numbers, ...]
    scale_major: bool = False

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
        cells, step, _ = super().grid(level, rounded_up(padded_wh, self.pad_multiple))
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
        cells, _, zeros = super().grid(level, rounded_up(padded_wh, self.pad_multiple))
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


def _filled(xy: tuple[float, float], zeros: Floats) -> Floats:
    return zeros + np.array(xy, zeros.dtype)[:, None]


def _shapes(sizes: Sequence[float] | Floats, wideness: Sequence[float]) -> Floats:
    return shapes(sizes, wideness)[:, ::-1]
