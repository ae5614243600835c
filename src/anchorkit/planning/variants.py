"""The variants of a model that are worth weighing, each with its cost and its score."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from anchorkit.configs import Config
from anchorkit.configs.description import whole_cells
from anchorkit.geometry.arrays import Floats
from anchorkit.geometry.placement import resize_scale
from anchorkit.geometry.tiles import Tiling
from anchorkit.planning.accuracy import (
    ANY_LEVELS,
    MAX_ENLARGING,
    Scene,
    best_scores,
    box_scores,
    can_spare,
)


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
        if self._network is None or not len(self.config.levels[0].anchors):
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
        return np.where(~scene.is_cut(tiling)[:, None] | (not tiling.whole_image), tiled, whole)

    def scores(
        self,
        scene: Scene,
        input_wh: tuple[int, int],
        strides: tuple[int, ...],
        tiling: Tiling | None,
    ) -> Floats:
        scores = box_scores(scene.wh_px, self.scales(scene, input_wh, tiling), self.scored(strides))
        return scores * ~scene.is_cut(tiling) if tiling and not tiling.whole_image else scores

    def best_scores(self, scene: Scene) -> Floats:
        """What each box could score at any cost, which is at least what it scores now."""
        now = self.scores(scene, self.config.input_size, self.config.strides, None)
        return np.maximum(best_scores(scene.wh_px, self.scored(self.config.strides)), now)

    def scored(self, strides: tuple[int, ...]) -> tuple[int, ...]:
        """The strides that limit the size of boxes.

        They do not under a rule that matches by IoU on the grid: its anchors can span any number of
        cells, and a second stage looks at each box again.
        """
        return ANY_LEVELS if self.config.detector.preprocessing.padding else strides

    def _input_pixels(self, input_wh: tuple[int, int], image_wh: Floats) -> Floats:
        """(n,) the area of the input that each image makes."""
        padding = self.config.detector.preprocessing.with_input_size(input_wh).padding
        if padding is None:
            return np.full(len(image_wh), float(np.prod(input_wh)))
        resized_wh = image_wh * resize_scale(image_wh, input_wh, self.config.resize)
        return padding.padded(resized_wh.round().clip(1)).prod(axis=1)


_MIN_SIDE_PX, _USUAL_MAX_SIDE_PX = 160, 1536
_SIDES_PX = (
    *range(32, 512, 32),
    *range(512, 1024, 64),
    *range(1024, 2048, 128),
    *range(2048, 4097, 256),
)
# The stride of a backbone. A generator's coarser levels round their grids up, and need no more.
_BACKBONE_STRIDE = 32


def input_sizes(config: Config, scene: Scene) -> list[tuple[int, int]]:
    """The present size, and then the others."""
    others = _short_sides if config.resize == "short_side" else _long_sides
    found = [] if config.trainer.fixed_input else others(config, scene)
    return list(dict.fromkeys([config.input_size, *found]))


def long_side_px(config: Config, scene: Scene, input_wh: tuple[int, int]) -> int:
    """Of the input that the usual image makes. A short side's long limit is seldom reached."""
    if config.resize != "short_side":
        return max(input_wh)
    image_wh = np.array(scene.usual_image_wh, float)
    return round((image_wh * resize_scale(image_wh, input_wh, config.resize)).max())


def _long_sides(config: Config, scene: Scene) -> Iterator[tuple[int, int]]:
    """For each long side, the shapes that hold the usual image, and nine images in ten."""
    own_px, image_px = max(config.input_size), max(scene.usual_image_wh)
    tried_px = [s for s in (*_SIDES_PX, image_px) if _MIN_SIDE_PX <= s <= _limit_px(config, own_px)]
    sides_px = sorted({_whole(config, side) for side in (*tried_px, own_px)})
    shapes = {(scene.usual_image_wh[0] / image_px, scene.usual_image_wh[1] / image_px)}
    if config.trainer.square_input:
        shapes = {(1.0, 1.0)}
    elif config.resize == "letterbox":
        shape_wh = scene.image_wh / np.maximum(*scene.image_wh.T)[:, None]
        shapes.add((scene.quantile(shape_wh[:, 0], 0.9), scene.quantile(shape_wh[:, 1], 0.9)))
    for side_px in sides_px:
        if side_px <= max(MAX_ENLARGING * image_px, own_px) or side_px == sides_px[0]:
            for w, h in sorted(shapes):
                yield _whole(config, side_px * w), _whole(config, side_px * h)


def _short_sides(config: Config, scene: Scene) -> Iterator[tuple[int, int]]:
    """(long limit, short side), in the config's own proportion."""
    own_long, own_short = config.input_size
    own_px, image_px = long_side_px(config, scene, config.input_size), max(scene.usual_image_wh)
    longest_px = min(max(MAX_ENLARGING * image_px, own_px), _limit_px(config, own_px))
    native_px = own_short * image_px / own_px
    is_first = True
    for short in sorted({_whole(config, side) for side in (*_SIDES_PX, native_px)}):
        long = whole_cells(round(short * own_long / own_short), config.trainer.size_multiple)
        side_px = long_side_px(config, scene, (long, short))
        if side_px >= _MIN_SIDE_PX and (side_px <= longest_px or is_first):
            is_first = False
            yield long, short


def _limit_px(config: Config, own_px: int) -> int:
    """Models that pad each image often start near the largest size that a YOLO is given."""
    return max(_USUAL_MAX_SIDE_PX, 2 * own_px * bool(config.detector.preprocessing.padding))


def _whole(config: Config, side_px: float) -> int:
    """Rounded up to whole cells, unless it is only a little over."""
    if config.detector.preprocessing.padding:
        multiple = max(_BACKBONE_STRIDE, config.trainer.size_multiple)
    else:
        multiple = config.network.size_multiple if config.network else config.strides[-1]
    side_px = int(np.ceil(side_px / multiple - 0.15)) * multiple
    return whole_cells(max(side_px, config.trainer.min_input_px), multiple)


_COUNTS_ALONG = (*range(2, 12), 12, 14, 17, 20, 24)
_OVERLAPS = (0.1, 0.2, 0.3)
# Smaller images fit into an input that trainers and boards can take.
_LARGE_IMAGE_PX = 1280
# With more boxes cut than this, one more pass on the whole image must find them.
_FEW_CUT = 0.005
_MAX_TILE_ENLARGING = 1.2
_STEP_PX = 8


def tilings(scene: Scene, config: Config) -> Iterator[Tiling]:
    """More and more tiles of the input's shape, until they hold no more pixels than it does."""
    if max(scene.usual_image_wh) < _LARGE_IMAGE_PX and not config.trainer.fixed_input:
        return
    is_turned = config.resize == "short_side" and scene.usual_image_wh[0] < scene.usual_image_wh[1]
    input_wh = config.input_size[::-1] if is_turned else config.input_size
    inputs = max(np.divide(scene.usual_image_wh, input_wh))
    for n, overlap in product(_COUNTS_ALONG, _OVERLAPS):
        size = inputs / (n - (n - 1) * overlap)
        if size * _MAX_TILE_ENLARGING >= 1:
            w, h = (_STEP_PX * math.ceil(size * side / _STEP_PX) for side in input_wh)
            is_cut = scene.is_cut(Tiling((w, h), overlap))
            yield Tiling((w, h), overlap, whole_image=bool(is_cut @ scene.balanced > _FEW_CUT))


# Twice the cost must raise the accuracy by this share of itself.
_WORTH_OF_DOUBLING = 0.05
# The present variant stays unless another is better by this much.
_WORTH_OF_CHANGING = 0.01
# Below this the estimate is least sure, and even large objects lost much. Only a budget goes there.
_MIN_LONG_SIDE_PX = 224
_COST_STEPS = (0.25, 0.5, 2.0)
_CLEARLY_MORE = 1.02


def recommended(variants: Sequence[Variant], present: Variant) -> Variant:
    def worth(variant: Variant) -> float:
        bonus = _WORTH_OF_CHANGING * (variant == present)
        return math.log(variant.kept) - _WORTH_OF_DOUBLING * math.log2(variant.cost) + bonus

    trusted = [each for each in variants if is_trusted(each) or each == present]
    # Of equals, the one with fewer levels, though the layers may not tell how much that saves.
    return max(trusted or variants, key=lambda each: (round(worth(each), 9), -len(each.strides)))


def is_trusted(variant: Variant) -> bool:
    return variant.long_side_px >= _MIN_LONG_SIDE_PX


def front(variants: Iterable[Variant]) -> list[Variant]:
    """By rising cost, each more accurate than all that are cheaper."""
    found: list[Variant] = []
    for variant in sorted(variants, key=lambda each: (each.cost, -each.kept, len(each.strides))):
        if not found or variant.kept > found[-1].kept:
            found.append(variant)
    return found


def worth_showing(variants: Sequence[Variant], chosen: Variant, present: Variant) -> list[Variant]:
    """`chosen`, steps of cost round it, the present input, and tiles where they would help."""
    shown, efficient = [chosen], front(variants)
    for step in _COST_STEPS:
        nearest = min(efficient, key=lambda each: abs(math.log(each.cost / chosen.cost / step)))
        is_apart = all(abs(math.log2(nearest.cost / each.cost)) > 0.4 for each in shown)
        if is_apart and (step < 1 or nearest.kept > chosen.kept * _CLEARLY_MORE):
            shown.append(nearest)
    # The present input as it is, and as cheap as it can be without a loss.
    as_good = [each for each in variants if each.kept >= present.kept * (1 - 1e-3)]
    same_size = [
        each for each in as_good if (each.input_wh, each.tiling) == (present.input_wh, None)
    ]
    shown += [*front(same_size)[:1], *(each for each in same_size if each == present)]
    # Tiles cost more than a large input, but a board may take no large input.
    tiled = [each for each in variants if each.tiling and each.kept > 1.1 * present.kept]
    if tiled and not any(each.tiling for each in shown):
        shown.append(recommended(tiled, present))
    return sorted(dict.fromkeys(shown), key=lambda each: (each.cost, len(each.strides)))
