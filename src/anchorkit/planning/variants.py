"""The ways to run a model that are worth weighing, each with its cost, score and limits.

The sizes and tiles that are listed depend on the images and not on the present input. So a user
who follows the advice and asks again has the same choice.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from typing import Any, TypeAlias

import numpy as np

from anchorkit.configs import Config
from anchorkit.configs.network import Strides
from anchorkit.detector import Detector, Padding
from anchorkit.detector.assigners.assigner import Coverage, GroundTruth
from anchorkit.geometry.arrays import Bools, Floats
from anchorkit.geometry.placement import resize_scale
from anchorkit.geometry.tiles import Tiling
from anchorkit.planning.accuracy import (
    MAX_ENLARGING,
    TILE_ERROR,
    USUAL_STRIDE,
    Scene,
    box_scores,
    needed_strides,
    too_large,
)
from anchorkit.trial.limits import MAX_HELD_BACK, held_back
from anchorkit.trial.sampling import size_px

Wh: TypeAlias = tuple[int, int]

MAX_SQUARE_PX = 1920
"""YOLO's trainers train on squares. A longer input must be so narrow that it is worth not to."""

_MAX_PIXELS = 1536**2
# To read an image and sort out its detections is counted as this many pixels of input, so that a
# tiny input saves little. With it, COCO and VOC get the sizes that people train them at.
_FIXED_PIXELS = 512**2
_MIN_SIDE_PX = 160
_SIDES_PX = (
    *range(32, 512, 32),
    *range(512, 1024, 64),
    *range(1024, 2048, 128),
    *range(2048, 4097, 256),
)
# A backbone goes down to this stride, also in a model whose levels end before it.
_BACKBONE_STRIDE = 32
# A shape that fills more of its square than this is not worth the trouble.
_NEARLY_SQUARE = 0.85

TILE_INPUT_PX = 640
_COUNTS_ALONG = (*range(2, 12), 12, 14, 17, 20, 24)
_OVERLAPS = (0.1, 0.2, 0.3)
# Smaller images fit into an input that trainers and boards can take.
_LARGE_IMAGE_PX = 1280
# With more boxes cut than this, one more pass on the whole image must find them.
_FEW_CUT = 0.005
_MAX_TILE_ENLARGING = 1.2
_TILE_STEP_PX = 8

# How far the published comparisons go.
_PUBLISHED_SIDES_PX, _PUBLISHED_RATIO, _PUBLISHED_PASSES = range(192, 2151), 1.75, 21
# A share that was counted on a sample must stay this far inside a limit.
_SAMPLE_MARGIN = 0.9
# With these strides only a box's own size counts.
_ANY_LEVELS = (USUAL_STRIDE, 1 << 30)


@dataclass(frozen=True)
class Variant:
    """One way to run the model.

    Attributes:
        long_side_px: Of the input that the usual image makes.
        cost: For the mean image. It is 1 for the config as it stands.
        effort: `cost` in another unit, with the work on an image that no smaller input saves.
        kept: The share of the mAP that it would have if no box were too small or too large.
        doubt: The share of its mAP that is not trusted when it is compared.
        lost: Roughly, the share of the boxes that are too thin to train or beyond the head's reach.
    """

    input_wh: Wh
    strides: Strides
    tiling: Tiling | None
    long_side_px: int = field(default=0, compare=False)
    cost: float = field(default=0, compare=False)
    effort: float = field(default=0, compare=False)
    kept: float = field(default=0, compare=False)
    doubt: float = field(default=0, compare=False)
    lost: float = field(default=0, compare=False)


class Variants:
    """Lists and weighs variants of `config`. Scores are made on a part of `scene`."""

    def __init__(self, config: Config, scene: Scene, *, keeps_levels: bool = False) -> None:
        self.config, self.scene, self._few = config, scene, scene.thinned()
        self._network, self._preprocessing = config.network, config.detector.preprocessing
        self.flops = self._network.flops(config.input_size) if self._network else None
        may_move = not (keeps_levels or scene.is_tiled) and can_tune(config)
        self._writable = self._network.variants() if self._network and may_move else ()
        # A few scales stand for the augmentation, so that no random draw tips a choice.
        drawn = self._preprocessing.augmentation.scales(np.random.default_rng(0), 256)
        self._jitter = np.sort(drawn, axis=0)[32::64]
        # Choosing comes back to the same variants, so each is worked out once.
        self.weighed, self.held_back = cache(self._weighed), cache(self._held_back)
        self.of_input, self.of_levels = cache(self._of_input), cache(self._of_levels)
        self._pixels = self._mean_pixels(config.input_size, None, self._preprocessing.padding)
        self.present = self.weighed(config.input_size, config.strides, None)

    # What there is to choose from

    def _of_input(self, strides: Strides) -> list[Variant]:
        """These levels at every size and shape, on whole images and on tiles."""
        tiled = self.of_tiles(TILE_INPUT_PX, strides)
        if self.config.trainer.fixed_input:
            return [self.weighed(self.config.input_size, strides, None), *tiled]
        shorts = (self._limits(self._whole(side_px, strides)) for side_px in _SIDES_PX)
        sizes = shorts if self.config.resize == "short_side" else self._long_sides(strides)
        longest_px = max(MAX_ENLARGING * self.scene.sizes_wh.max(), 2 * _MIN_SIDE_PX)
        if self.scene.is_tiled:  # a larger input would be paid for on every tile
            longest_px = min(longest_px, self.present.long_side_px)
        found: list[Variant] = []
        for input_wh in dict.fromkeys(sizes):
            fits = self._mean_pixels(input_wh, None, self._preprocessing.padding) <= _MAX_PIXELS
            if fits and _MIN_SIDE_PX <= self._long_side_px(input_wh) <= longest_px:
                found.append(self.weighed(input_wh, strides, None))
        return [*found, *tiled]

    def _long_sides(self, strides: Strides) -> Iterator[Wh]:
        """The shape that holds nine images in ten or, to stretch them to, the usual ones."""
        quantile, sizes_wh = self.scene.image_quantile, self.scene.sizes_wh
        aspects = (quantile(np.divide(*sizes_wh.T), q) for q in (0.25, 0.75))
        shapes = {(min(aspect, 1), min(1 / aspect, 1)) for aspect in aspects}
        if self.config.resize == "letterbox":
            widths, heights = sizes_wh.T / np.maximum(*sizes_wh.T)
            shapes = {(quantile(widths, 0.9), quantile(heights, 0.9))}
        for side_px, (w, h) in product(_SIDES_PX, sorted(shapes)):
            if self.config.trainer.square_input or w * h > _NEARLY_SQUARE:
                w = h = 1
            side_px = self._whole(side_px, strides)
            if side_px <= MAX_SQUARE_PX or w * h <= 0.5:
                yield self._whole(side_px * w, strides), self._whole(side_px * h, strides)

    def _limits(self, short_px: int) -> Wh:
        """(long limit, short side), in the config's own proportion."""
        (own_long, own_short), multiple = self.config.input_size, self.config.trainer.size_multiple
        return math.ceil(round(short_px * own_long / own_short) / multiple) * multiple, short_px

    def of_tiles(self, side_px: int, strides: Strides) -> Iterator[Variant]:
        """More and more tiles in the largest image, until an input of this side enlarges them."""
        trainer, extent_wh = self.config.trainer, self.scene.sizes_wh.max(axis=0)
        is_small = extent_wh.max() < _LARGE_IMAGE_PX and not trainer.fixed_input
        if is_small or trainer.needs_outlines or self.scene.is_tiled:
            return
        side_px = (
            max(self.config.input_size) if trainer.fixed_input else self._whole(side_px, strides)
        )
        most_wh = [self.scene.image_quantile(sides, 0.98) for sides in self.scene.sizes_wh.T]
        for n, overlap in product(_COUNTS_ALONG, _OVERLAPS):
            scale = side_px * (n - (n - 1) * overlap) / extent_wh.max()
            if scale > _MAX_TILE_ENLARGING:
                continue
            input_wh = filled_wh = side_px, side_px
            if trainer.fixed_input:
                input_wh = filled_wh = self.config.input_size
            elif self.config.resize == "short_side":
                input_wh = self._limits(side_px)
            elif not trainer.square_input:
                # A panorama's tiles are no higher than it is.
                w, h = (self._whole(min(side * scale, side_px), strides) for side in most_wh)
                input_wh = filled_wh = w, h
            w, h = (_TILE_STEP_PX * math.ceil(side / scale / _TILE_STEP_PX) for side in filled_wh)
            cut = self._few.is_cut(Tiling((w, h), overlap)) @ self._few.balanced
            yield self.weighed(input_wh, strides, Tiling((w, h), overlap, bool(cut > _FEW_CUT)))

    def _of_levels(self, variant: Variant) -> list[Variant]:
        """`variant` with or without P2, and with only the levels that its boxes need."""
        if not (self._network and self._writable):
            return []
        own, few, writable = variant.strides, self._few, self._writable
        wh_px = few.wh_px * self.scales(few, variant)
        # The smallest and the largest box may be stray labels.
        rows = size_px(wh_px).argsort()[slice(1, -1) if len(wh_px) > 2 else slice(None)]
        seen_px = (wh_px[rows, None] * self._jitter).reshape(-1, 2)
        weights = np.maximum(few.shares, few.balanced)[rows].repeat(len(self._jitter))
        needed = needed_strides(own, seen_px, weights)
        # P2 is never left alone: it has no pretrained layers.
        fewer = [s for s in writable if needed <= set(s) < set(own) and s[-1] >= USUAL_STRIDE]
        if fewer:
            all_px = self.scene.wh_px * self.scales(self.scene, variant)
            fewer = [s for s in fewer if s[-1] == own[-1] or too_large(all_px, s).sum() <= 1]
        found = sorted(fewer, key=len)[:1]
        toggled = own[1:] if own[0] < USUAL_STRIDE else (USUAL_STRIDE // 2, *own)
        # `tune` would leave a new level idle, unless some boxes belong on it.
        is_used = len(toggled) < len(own) or toggled[0] in needed_strides(toggled, seen_px, weights)
        is_known = toggled in writable and self._network.flops(variant.input_wh, toggled)
        if is_used and is_known and self.flops:
            found.append(toggled)
        return [self.weighed(variant.input_wh, strides, variant.tiling) for strides in found]

    def _whole(self, side_px: float, strides: Strides) -> int:
        """Rounded up to whole cells, unless it is only a little over."""
        trainer = self.config.trainer
        multiple = max(_BACKBONE_STRIDE, trainer.size_multiple)
        if self._network:
            multiple = max(multiple, self._network.layers.variant(strides).size_multiple)
        elif self._preprocessing.padding is None:
            multiple = max(multiple, strides[-1])
        cells = max(side_px / multiple - 0.15, trainer.min_input_px / multiple)
        return math.ceil(cells) * multiple

    # What each one gives

    def _weighed(self, input_wh: Wh, strides: Strides, tiling: Tiling | None) -> Variant:
        variant = Variant(input_wh, strides, tiling, self._long_side_px(input_wh))
        scores, lost = self.scores(self._few, variant)
        cost = self.cost(variant, self._preprocessing.padding)
        return replace(
            variant,
            cost=cost,
            effort=cost * self._pixels + _FIXED_PIXELS * self._pixel_cost((640, 640), strides),
            kept=max(float(scores @ self._few.balanced), 1e-9),
            # A larger input matched or beat tiles wherever both were tried.
            doubt=TILE_ERROR * bool(tiling),
            lost=float(lost @ self._few.shares),
        )

    def cost(self, variant: Variant, padding: Padding | None) -> float:
        """Against the config as it stands, if both pad each image so. None pads to the input."""
        is_own = padding == self._preprocessing.padding
        now = self._pixels if is_own else self._mean_pixels(self.config.input_size, None, padding)
        cost = self._mean_pixels(variant.input_wh, variant.tiling, padding) / now
        # Rounded, so that a budget is not missed by the last digit of a sum.
        return round(cost * self._pixel_cost(variant.input_wh, variant.strides), 12)

    def _pixel_cost(self, input_wh: Wh, strides: Strides) -> float:
        """Against a pixel today. It depends on the levels and, with attention, on the size."""
        flops = self._network.flops(input_wh, strides) if self._network else None
        area = math.prod(input_wh) / math.prod(self.config.input_size)
        return flops / self.flops / area if flops and self.flops else 1.0

    def scores(self, scene: Scene, variant: Variant) -> tuple[Floats, Bools]:
        """Each box's score, and whether it is too thin to train or beyond the head's reach."""
        scale_xy, strides = self.scales(scene, variant), self.limiting(variant.strides)
        scores, wh_px = box_scores(scene.wh_px, scale_xy, strides[0]), scene.wh_px * scale_xy
        # Assumed: these count half. Augmentation shows the trainer some of them at another size.
        is_lost = (short_px := np.minimum(*wh_px.T)) < self._preprocessing.min_side_px
        scores[is_lost | too_large(wh_px, strides)] /= 2
        if (reach_cells := self.config.detector.anchors.reach_cells) < math.inf:
            # A thin box often holds no centre of the coarsest grid, which reaches furthest.
            stride = short_px.clip(strides[:2][-1], strides[-1])
            iou = 2 * reach_cells * stride / np.maximum(*wh_px.T)
            # What is predicted too short has at most that IoU, and mAP counts from 0.5 to 1.
            scores *= (2 * iou - 1).clip(0.01, 1)
            is_lost |= iou < 1
        if variant.tiling and not variant.tiling.whole_image:
            scores *= ~scene.is_cut(variant.tiling)
        return scores, is_lost

    def scales(self, scene: Scene, variant: Variant) -> Floats:
        """(n, 2) input pixels for each image pixel, in the pass that is to find each box."""
        seen_wh = scene.image_wh
        if tiling := variant.tiling:
            is_whole = scene.is_cut(tiling)[:, None] if tiling.whole_image else False
            seen_wh = np.where(is_whole, seen_wh, np.minimum(seen_wh, tiling.tile_wh))
        return resize_scale(seen_wh, variant.input_wh, self.config.resize)

    def limiting(self, strides: Strides) -> Strides:
        """The strides that limit the size of boxes.

        None do under a rule that matches by IoU: its anchors can span any number of cells, and a
        second stage looks at each box again.
        """
        return _ANY_LEVELS if self.config.detector.assigner.positive_iou else strides

    def max_passes(self, variant: Variant) -> int:
        """How often the model runs on the largest image."""
        if variant.tiling is None:
            return 1
        n_tiles = int(variant.tiling.counts(self.scene.sizes_wh).prod(axis=1).max())
        return n_tiles + (variant.tiling.whole_image and n_tiles > 1)

    def small_share(self, variant: Variant) -> float:
        wh_px = self.scene.wh_px * self.scales(self.scene, variant)
        return _share(size_px(wh_px) < variant.strides[0], self.scene)

    def cut_share(self, variant: Variant) -> float:
        return _share(self.scene.is_cut(variant.tiling), self.scene) if variant.tiling else 0.0

    def is_extrapolated(self, variant: Variant) -> bool:
        """Whether the change to it lies outside the published comparisons."""
        both = variant, self.present
        return variant != self.present and (
            any(each.long_side_px not in _PUBLISHED_SIDES_PX for each in both)
            or abs(math.log(variant.kept / self.present.kept)) > math.log(_PUBLISHED_RATIO)
            or self.max_passes(variant) > _PUBLISHED_PASSES
            or variant.strides[0] > max(self.present.strides[0], USUAL_STRIDE)
            or any(map(self.is_beyond_reach, both))
        )

    def _mean_pixels(self, input_wh: Wh, tiling: Tiling | None, padding: Padding | None) -> float:
        """Of all the inputs that one image makes."""

        def pixels(image_wh: Floats) -> Floats | int:
            if padding is None:
                return math.prod(input_wh)
            own = replace(self._preprocessing, padding=padding).with_input_size(input_wh)
            resized_wh = (image_wh * resize_scale(image_wh, input_wh, own.resize)).round()
            return np.multiply(*(own.padding or padding).padded(resized_wh.clip(1)).T)

        total = pixels(sizes_wh := self.scene.sizes_wh)
        if tiling:
            n_tiles = np.multiply(*tiling.counts(sizes_wh).T)
            whole = np.where(tiling.whole_image & (n_tiles > 1), total, 0)
            total = n_tiles * pixels(np.minimum(sizes_wh, tiling.tile_wh)) + whole
        return float((total * self.scene.size_shares).sum())

    def _long_side_px(self, input_wh: Wh) -> int:
        """A short side's long limit is seldom reached."""
        if self.config.resize != "short_side":
            return max(input_wh)
        image_wh = np.array(self.scene.usual_image_wh, float)
        return round((image_wh * resize_scale(image_wh, input_wh, "short_side")).max())

    # What `check` will say of it

    def detector(self, variant: Variant) -> Detector[Any]:
        detector = self.config.detector
        if variant.strides != detector.strides:
            detector = detector.with_strides(variant.strides)
        return detector.with_input_size(variant.input_wh)

    def _held_back(self, variant: Variant) -> dict[str, float]:
        """The share of the boxes behind each of `check`'s limits, once the anchors are tuned."""
        scene, detector = self.scene, self.detector(variant)
        scale_xy, crowds = self.scales(scene, variant), scene.crowds.T
        if tiling := variant.tiling:
            in_tile = np.multiply(*(tiling.tile_wh / scene.image_wh).clip(max=1).T)
            crowds = np.ceil(crowds * in_tile).astype(np.int64)
        view, wh_px = np.zeros(len(scale_xy), np.int64), scene.wh_px * scale_xy
        centre_xy = ((scene.centre_xy - scene.image_wh / 2) * scale_xy / variant.input_wh + 0.5) % 1
        boxes, assigner = GroundTruth(view, centre_xy, wh_px), detector.assigner
        coverage = Coverage.of_matches(view + 1)
        # Under any other rule, new anchors give every box a positive that can reach it.
        if "out_of_reach" in assigner.metrics:
            coverage = assigner.coverage(boxes, detector.anchors, variant.input_wh)
        found = held_back(boxes, (crowds[0], crowds[1]), detector, coverage)
        if assigner.adapts_to_boxes:
            # No anchors help a box that holds no cell's centre.
            found["no_positive"] = 1 - np.multiply(*(wh_px / detector.strides[0]).clip(max=1).T)
        is_thin = np.minimum(*wh_px.T) < self._preprocessing.min_side_px
        return {name: _share(x, scene) for name, x in {**found, "thin": is_thin}.items()}

    def is_beyond_reach(self, variant: Variant) -> bool:
        return self.held_back(variant)["out_of_reach"] > MAX_HELD_BACK

    def is_accepted(self, variant: Variant) -> bool:
        """Whether it is inside each limit of `check` that the size of the input can meet."""
        limit = MAX_HELD_BACK * (_SAMPLE_MARGIN if self.scene.is_sample else 1)
        if variant.lost > 3 * limit:  # only saves time
            return False
        shares = self.held_back(variant)
        # Boxes that are dropped for their aspect or their number stay so at any size.
        dropped = shares["dropped" if shares["dropped"] - shares["thin"] <= limit else "thin"]
        return max(dropped, shares["out_of_reach"], shares["no_positive"]) <= limit


def can_tune(config: Config) -> bool:
    """Whether `tune` takes this config, and can give the change back to its model."""
    is_fixed = config.origin.is_trained or config.detector.assigner.adapts_to_boxes
    return config.trainer.is_tunable and not is_fixed


def _share(values: Floats | Bools, scene: Scene) -> float:
    # Rounded, so that a limit is not passed by the last digit of a sum.
    return round(float(values @ scene.shares), 12)
