"""The variants of a model that are worth weighing, each with its cost and its score."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from anchorkit.configs import Config
from anchorkit.geometry.arrays import Floats
from anchorkit.geometry.placement import resize_scale
from anchorkit.planning.accuracy import ANY_LEVELS, best_scores, box_scores, can_spare
from anchorkit.planning.scene import Scene
from anchorkit.planning.sizes import input_sizes, long_side_px
from anchorkit.planning.tiles import Tiling, tilings


@dataclass(frozen=True)
class Variant:
    """`cost` is 1 for the config as it stands. `kept` is its share of the best accuracy."""

    input_wh: tuple[int, int]
    long_side_px: int
    strides: tuple[int, ...]
    tiling: Tiling | None
    cost: float
    kept: float


class Variants:
    """Weighs variants of `config` on `scene`."""

    def __init__(self, config: Config, scene: Scene) -> None:
        self.config, self.scene, self._network = config, scene, config.network
        self._pixels = self._input_pixels(config.input_size, scene.image_wh) @ scene.shares
        self.flops = self._network.flops(config.input_size) if self._network else None
        augmentation = config.detector.preprocessing.augmentation
        self._jitter = augmentation.scales(np.random.default_rng(0), len(scene.wh_px))
        self._best = float(self.best_scores(scene) @ scene.balanced)
        self.present = self.weighed(config.input_size, config.strides)

    def of_sizes(self) -> list[Variant]:
        """The present one, and the same levels at other sizes and shapes."""
        sizes = input_sizes(self.config, self.scene)
        return [self.weighed(input_wh, self.config.strides) for input_wh in sizes]

    def of_levels(self, variant: Variant) -> Iterator[Variant]:
        """`variant` with levels dropped that almost no box needs.

        No finer level is added: in training, P2 lost to a larger input of the same cost.
        """
        if self._network is None or self.config.is_anchor_free:
            return
        own = variant.strides
        scale_xy = resize_scale(self.scene.image_wh, variant.input_wh, self.config.resize)
        wh_px = self.scene.wh_px * scale_xy
        weights = np.maximum(self.scene.shares, self.scene.balanced)
        for strides in self._network.variants():
            if set(strides) < set(own) and can_spare(own, strides, wh_px * self._jitter, weights):
                yield self.weighed(variant.input_wh, strides)

    def of_tiles(self) -> list[Variant]:
        input_wh, strides = self.config.input_size, self.config.strides
        return [self.weighed(input_wh, strides, each) for each in tilings(self.scene, self.config)]

    def weighed(
        self, input_wh: tuple[int, int], strides: tuple[int, ...], tiling: Tiling | None = None
    ) -> Variant:
        flops = self._network.flops(input_wh, strides) if self._network and self.flops else None
        image_wh, shares = self.scene.image_wh, self.scene.shares
        pixels = self._input_pixels(input_wh, image_wh)
        if tiling:
            each = self._input_pixels(input_wh, np.minimum(image_wh, tiling.tile_wh))
            pixels = each * tiling.counts(image_wh).prod(axis=1) + pixels * tiling.whole_image
        # Rounded, so that a budget is not missed by the last digit of a sum.
        cost = round(float(pixels @ shares / self._pixels), 12)
        if flops and self.flops:
            cost = flops / self.flops * (cost if tiling else 1)
        scores = self.scores(self.scene, input_wh, strides, tiling)
        return Variant(
            input_wh,
            long_side_px(self.config, self.scene, input_wh),
            strides,
            tiling,
            cost,
            float(np.clip(scores @ self.scene.balanced / self._best, 1e-30, 1)),
        )

    def scales(self, scene: Scene, input_wh: tuple[int, int], tiling: Tiling | None) -> Floats:
        """(n, 2) input pixels for each image pixel, in the pass that is to find each box."""
        whole = resize_scale(scene.image_wh, input_wh, self.config.resize)
        if tiling is None:
            return whole
        tile_wh = np.minimum(scene.image_wh, tiling.tile_wh)
        tiled = resize_scale(tile_wh, input_wh, self.config.resize)
        return np.where(tiling.holds(scene)[:, None] | (not tiling.whole_image), tiled, whole)

    def scores(
        self,
        scene: Scene,
        input_wh: tuple[int, int],
        strides: tuple[int, ...],
        tiling: Tiling | None,
    ) -> Floats:
        scores = box_scores(scene.wh_px, self.scales(scene, input_wh, tiling), self.scored(strides))
        return scores * tiling.holds(scene) if tiling and not tiling.whole_image else scores

    def best_scores(self, scene: Scene) -> Floats:
        """What each box could score at any cost, which is at least what it scores now."""
        now = self.scores(scene, self.config.input_size, self.config.strides, None)
        return np.maximum(best_scores(scene.wh_px, self.scored(self.config.strides)), now)

    def scored(self, strides: tuple[int, ...]) -> tuple[int, ...]:
        """The strides that limit the size of boxes.

        A generator's do not: its anchors can span any number of cells, and a second stage looks at
        each box again.
        """
        return ANY_LEVELS if self.config.generator else strides

    def _input_pixels(self, input_wh: tuple[int, int], image_wh: Floats) -> Floats:
        """(n,) the area of the input that each image makes."""
        padding = self.config.detector.preprocessing.with_input_size(input_wh).padding
        if padding is None:
            return np.full(len(image_wh), float(np.prod(input_wh)))
        resized_wh = image_wh * resize_scale(image_wh, input_wh, self.config.resize)
        return padding.padded(resized_wh.round().clip(1)).prod(axis=1)
