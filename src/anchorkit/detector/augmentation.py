"""How a trainer changes the size of boxes at random, as a few steps whose factors multiply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from anchorkit.geometry.arrays import Floats
from anchorkit.geometry.placement import Resize, resize_scale

CROP_CHANCE = 0.5
CROP_ASSUMPTION = "The random crop, which depends on where the boxes lie, hits half of the images."

# Darknet lets a crop's edges meet or cross, which leaves almost no image.
_NARROWEST_CROP = 0.05
_USUAL_IMAGE_WH = np.array([4.0, 3.0])


class Step(Protocol):
    def draw(self, rng: np.random.Generator, n: int) -> Floats:
        """Factors on w and h, (n, 2), or on both alike, (n, 1)."""


@dataclass(frozen=True)
class Augmentation:
    """Independent random steps. With none, boxes keep their size."""

    steps: tuple[Step, ...] = ()

    def scales(self, rng: np.random.Generator, n: int) -> Floats:
        """(n, 2) positive factors on w and h. Boxes that outgrow the input are not clipped."""
        factors = np.ones((n, 2))
        for step in self.steps:
            factors *= step.draw(rng, n)
        return factors

    def __str__(self) -> str:
        return ", ".join(map(str, self.steps)) or "none"


@dataclass(frozen=True)
class Choice:
    """One of several augmentations, drawn for each image. `chances` add up to 1."""

    branches: tuple[Augmentation, ...]
    chances: tuple[float, ...]

    def draw(self, rng: np.random.Generator, n: int) -> Floats:
        chosen = rng.choice(len(self.branches), n, p=self.chances)
        factors = np.empty((n, 2))
        for index, branch in enumerate(self.branches):
            rows = np.flatnonzero(chosen == index)
            factors[rows] = branch.scales(rng, len(rows))
        return factors

    def __str__(self) -> str:
        pairs = zip(self.branches, self.chances, strict=True)
        return " or ".join(f"{branch} ({chance:.0%})" for branch, chance in pairs)


def one_of(branches: Sequence[Augmentation], weights: Sequence[float]) -> tuple[Step, ...]:
    """The steps of a random choice among `branches`. Branches that are alike count as one."""
    chances: dict[Augmentation, float] = {}
    for branch, weight in zip(branches, weights, strict=True):
        if weight > 0:
            chances[branch] = chances.get(branch, 0) + weight / sum(weights)
    if len(chances) == 1:
        return next(iter(chances)).steps
    return (Choice(tuple(chances), tuple(chances.values())),)


@dataclass(frozen=True)
class Scale:
    """A factor drawn evenly from a range."""

    low: float
    high: float
    width_only: bool = False

    def draw(self, rng: np.random.Generator, n: int) -> Floats:
        # A range may reach 0 or below, where the image vanishes or is turned over.
        factors = np.maximum(np.abs(rng.uniform(self.low, self.high, (n, 1))), 1e-6)
        return np.hstack([factors, np.ones((n, 1))]) if self.width_only else factors

    def __str__(self) -> str:
        return f"{'width' if self.width_only else 'scale'} x{self.low:.2g} to x{self.high:.2g}"


def training_scale(
    sizes_wh: Sequence[tuple[int, int]], input_wh: tuple[int, int], resize: Resize
) -> tuple[Scale, ...]:
    """One range for the sizes that take the place of `input_wh` in training. Empty if it is 1.

    Which limit of a size holds depends on the image's shape, so the most common one is taken.
    """
    areas = resize_scale(_USUAL_IMAGE_WH, np.array([input_wh, *sizes_wh]), resize).prod(axis=1)
    # Rounded, so that sizes which are scaled to whole pixels give the same range again.
    factors = np.sqrt(areas[1:] / areas[0]).round(2).tolist()
    return (Scale(min(factors), max(factors)),) if set(factors) - {1} else ()


@dataclass(frozen=True)
class RandomMultiScale:
    """The input size times, or as often divided by, a number drawn evenly from 1 to `limit`."""

    limit: float

    def draw(self, rng: np.random.Generator, n: int) -> Floats:
        return (1 + (self.limit - 1) * rng.random((n, 1))) ** rng.choice([-1, 1], (n, 1))

    def __str__(self) -> str:
        low, high = sorted([1 / self.limit, self.limit])
        return f"input size x{low:.2g} to x{high:.2g}"


@dataclass(frozen=True)
class InputSizes:
    """One of `sizes_wh` takes the place of `input_wh`."""

    sizes_wh: tuple[tuple[int, int], ...]
    input_wh: tuple[int, int]

    def draw(self, rng: np.random.Generator, n: int) -> Floats:
        return np.divide(self.sizes_wh, self.input_wh)[rng.integers(len(self.sizes_wh), size=n)]

    def __str__(self) -> str:
        sides = [max(size) for size in self.sizes_wh]
        return f"input size {min(sides)} to {max(sides)}"


@dataclass(frozen=True)
class Window:
    """With probability `chance`, a window of `low` to `high` times the image fills the input."""

    low: float
    high: float
    chance: float

    def draw(self, rng: np.random.Generator, n: int) -> Floats:
        side = self.low + (self.high - self.low) * rng.random((n, 1))
        return np.where(rng.random((n, 1)) < self.chance, 1 / side, 1.0)

    def __str__(self) -> str:
        return (
            f"expand up to x{self.high:.2g}" if self.high > 1 else f"crop down to x{self.low:.2g}"
        )


@dataclass(frozen=True)
class JitterCrop:
    """Darknet's crop, which then fills the input.

    Each edge moves on its own by up to `jitter` of the side. `resize` moves both axes alike, to
    between 1/`resize` and `resize` of the side; below 1 it only ever widens the crop.
    """

    jitter: float
    resize: float = 1.0

    def draw(self, rng: np.random.Generator, n: int) -> Floats:
        outward = (1 - max(self.resize, 1 / self.resize)) / 2
        inward = max(1 - 1 / self.resize, 0) / 2
        side = np.ones((n, 2))
        for _edge in range(2):
            side -= rng.uniform(-self.jitter, self.jitter, (n, 2))
            side -= rng.uniform(outward, inward, (n, 1))
        return 1 / np.maximum(side, _NARROWEST_CROP)

    def __str__(self) -> str:
        return f"jitter {self.jitter:g}" + (f", resize {self.resize:g}" if self.resize != 1 else "")


@dataclass(frozen=True)
class Aspect:
    """The aspect changes by the quotient of two factors within 1 ± `jitter`.

    One side shrinks, or with `height_only` the width stays and the height changes either way.
    """

    jitter: float
    height_only: bool = False

    def draw(self, rng: np.random.Generator, n: int) -> Floats:
        sides = rng.uniform(1 - self.jitter, 1 + self.jitter, (n, 2))
        width = sides[:, :1]
        return sides / (width if self.height_only else np.maximum(width, sides[:, 1:]))

    def __str__(self) -> str:
        return f"aspect jitter {self.jitter:g}"
