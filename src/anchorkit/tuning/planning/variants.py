"""The variants of a model that are worth weighing, each with its cost and its score."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from anchorkit.configs import Config
from anchorkit.geometry.arrays import Floats
from anchorkit.geometry.resize import resize_scale
from anchorkit.tuning.planning.accuracy import MAX_ENLARGING, best_scores, box_scores, can_spare
from anchorkit.tuning.planning.scene import Scene
from anchorkit.tuning.planning.tiles import Tiling, tilings

_LONG_SIDES_PX = (*range(160, 512, 32), *range(512, 1024, 64), *range(1024, 1537, 128))


@dataclass(frozen=True)
class Variant:
    """`cost` is 1 for the config as it stands. `kept` is its share of the best accuracy."""

    input_wh: tuple[int, int]
    strides: tuple[int, ...]
    tiling: Tiling | None
    cost: float
    kept: float


class Variants:
    """Weighs variants of `config` on `scene`."""

    def __init__(self, config: Config, scene: Scene) -> None:
        self.config, self.scene, self._network = config, scene, config.network
        self._multiple = self._network.size_multiple if self._network else config.strides[-1]
        self.flops = self._network.flops(config.input_size) if self._network else None
        augmentation = config.detector.preprocessing.augmentation
        self._jitter = augmentation.scales(np.random.default_rng(0), len(scene.wh_px))
        self._best = float(self.best_scores(scene) @ scene.balanced)
        self.present = self.weighed(config.input_size, config.strides)

    def of_sizes(self) -> list[Variant]:
        """The present one, and the same levels at other sizes and shapes."""
        sizes = dict.fromkeys([self.config.input_size, *self._input_sizes()])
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
        return [self.weighed(input_wh, strides, each) for each in tilings(self.scene, input_wh)]

    def weighed(
        self, input_wh: tuple[int, int], strides: tuple[int, ...], tiling: Tiling | None = None
    ) -> Variant:
        flops = self._network.flops(input_wh, strides) if self._network and self.flops else None
        if flops and self.flops:
            cost = flops / self.flops
        else:
            cost = float(np.prod(input_wh) / np.prod(self.config.input_size))
        if tiling:
            n_tiles = tiling.counts(self.scene.image_wh).prod(axis=1) @ self.scene.shares
            cost *= float(n_tiles) + tiling.whole_image
        scores = self.scores(self.scene, input_wh, strides, tiling)
        return Variant(
            input_wh,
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
        scores = box_scores(scene.wh_px, self.scales(scene, input_wh, tiling), strides)
        return scores * tiling.holds(scene) if tiling and not tiling.whole_image else scores

    def best_scores(self, scene: Scene) -> Floats:
        """What each box could score at any cost, which is at least what it scores now."""
        now = self.scores(scene, self.config.input_size, self.config.strides, None)
        return np.maximum(best_scores(scene.wh_px, self.config.strides), now)

    def _input_sizes(self) -> Iterator[tuple[int, int]]:
        """For each long side, the shapes that hold the usual image, and nine images in ten."""
        scene, own_px = self.scene, max(self.config.input_size)
        image_px = max(scene.usual_image_wh)
        longest_px = max(MAX_ENLARGING * image_px, own_px)
        native = [image_px] * (_LONG_SIDES_PX[0] < image_px < _LONG_SIDES_PX[-1])
        sides_px = {self._whole(side) for side in (*_LONG_SIDES_PX, own_px, *native)}
        shapes = {(1.0, 1.0)} if self.config.trainer.square_input else set()
        if not shapes:
            shape_wh = scene.image_wh / np.maximum(*scene.image_wh.T)[:, None]
            shapes.add((scene.usual_image_wh[0] / image_px, scene.usual_image_wh[1] / image_px))
            if self.config.resize == "letterbox":
                shapes.add(
                    (scene.quantile(shape_wh[:, 0], 0.9), scene.quantile(shape_wh[:, 1], 0.9))
                )
        for side_px in sorted(sides_px):
            if side_px <= longest_px or side_px == min(sides_px):
                yield from (
                    (self._whole(side_px * w), self._whole(side_px * h)) for w, h in sorted(shapes)
                )

    def _whole(self, side_px: float) -> int:
        """Rounded up to whole cells, unless it is only a little over."""
        return max(int(np.ceil(side_px / self._multiple - 0.15)), 1) * self._multiple
