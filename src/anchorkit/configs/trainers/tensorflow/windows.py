"""Augmentations that cut a window from the image, or pad it, before the resizer gets it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from anchorkit.geometry.arrays import Floats
from anchorkit.geometry.placement import resize_scale

IMAGE_WH = np.array([4.0, 3.0])
"""A step does not know its image, so it takes the most common shape."""

_ATTEMPTS = 100


class Window(Protocol):
    def draw_wh(self, rng: np.random.Generator, n: int) -> Floats:
        """(n, 2) sizes, in the unit of `IMAGE_WH`."""


@dataclass(frozen=True)
class Resized:
    """A window takes the place of the image. `limits` are the resizer's, if it keeps the aspect."""

    window: Window
    limits: tuple[int, int] | None

    def draw(self, rng: np.random.Generator, n: int) -> Floats:
        return self._scale(self.window.draw_wh(rng, n)) / self._scale(IMAGE_WH)

    def _scale(self, wh: Floats) -> Floats:
        return resize_scale(wh, self.limits, "short_side") if self.limits else 1 / wh

    def __str__(self) -> str:
        return str(self.window)


@dataclass(frozen=True)
class AreaCrop:
    """As `tf.image.sample_distorted_bounding_box`: ranges of the share of the area and of w / h."""

    area: tuple[float, float]
    aspect: tuple[float, float]

    def draw_wh(self, rng: np.random.Generator, n: int) -> Floats:
        window_wh, rows = np.tile(IMAGE_WH, (n, 1)), np.arange(n)
        for _ in range(_ATTEMPTS):
            aspect = rng.uniform(*self.aspect, len(rows))
            low, high = np.sqrt(np.outer(self.area, IMAGE_WH.prod() / aspect))
            high = np.minimum(high, np.minimum(IMAGE_WH[0] / aspect, IMAGE_WH[1]))
            height, fits = high - (high - low) * rng.random(len(rows)), low <= high
            window_wh[rows[fits]] = np.column_stack([height * aspect, height])[fits]
            if not len(rows := rows[~fits]):
                break
        return window_wh

    def __str__(self) -> str:
        return f"crop down to {self.area[0]:.0%} of the area"


@dataclass(frozen=True)
class AspectCrop:
    """The largest window with this w / h."""

    aspect: float

    def draw_wh(self, rng: np.random.Generator, n: int) -> Floats:
        shape_wh = np.array([self.aspect, 1])
        return np.tile(shape_wh * (IMAGE_WH / shape_wh).min(), (n, 1))

    def __str__(self) -> str:
        return f"crop to the aspect {self.aspect:.2g}"


@dataclass(frozen=True)
class Square:
    """Its side is the image's long side times a random factor, or with `is_zoom` divided by it."""

    low: float
    high: float
    is_zoom: bool

    def draw_wh(self, rng: np.random.Generator, n: int) -> Floats:
        factor = rng.uniform(self.low, self.high, (n, 1)).repeat(2, axis=1)
        return IMAGE_WH.max() * (1 / factor if self.is_zoom else factor)

    def __str__(self) -> str:
        return f"{'scale' if self.is_zoom else 'square crop'} x{self.low:.2g} to x{self.high:.2g}"


@dataclass(frozen=True)
class Canvas:
    """Each side is padded on its own, up to twice its length."""

    def draw_wh(self, rng: np.random.Generator, n: int) -> Floats:
        return IMAGE_WH * rng.uniform(1, 2, (n, 2))

    def __str__(self) -> str:
        return "pad up to x2"
