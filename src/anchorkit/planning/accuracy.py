"""An estimate of the mAP from the sizes of the boxes, and the sample of boxes that it is made on.

benchmarks/bench_plan.py fits the constants to published results, and gives their error.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from anchorkit.datasets import Boxes
from anchorkit.detector import Detector
from anchorkit.geometry.arrays import Bools, Floats, Ints
from anchorkit.geometry.tiles import TILE_MARK, Tiling
from anchorkit.trial.limits import crowds_of
from anchorkit.trial.sampling import MIN_CELLS, drawn_rows, needed_levels, size_px

# The best fit is 9.25 px. It is rounded up, as small models lose more with size than large ones.
HALF_SCORE_PX, STEEPNESS = 10.0, 1.5
P2_GAIN_PX = 1.0
MEAN_ERROR, TILE_ERROR = 0.035, 0.14
"""Of the ratio between the mAP at two sizes, and of that between tiles and whole images."""
MAX_ENLARGING = 2.0
"""Enlarging an image more than this counts as no gain."""
USUAL_STRIDE = 8

# Shares are counted on this many boxes, which gives one of 2% to within a tenth of itself.
_MAX_ROWS = 20_000
# Few enough boxes to try hundreds of variants on.
_FEW_ROWS = 1500
# The range round an estimate: this share of the mAP, and this share of the estimated change.
_FIXED_ERROR, _RELATIVE_ERROR = 0.03, 0.2
# The stock YOLOs meet boxes of up to 20 cells. Larger ones are not measured.
_MAX_CELLS = 24
# A class in so few images is no evidence. One in `_HALF_IMAGES` more counts half.
_STRAY_IMAGES, _HALF_IMAGES = 2, 4
# Images are strays if they are this rare, and this many times as long as all the others.
_RARE, _FAR_LARGER = 0.02, 2
# Among fewer images, none is rare.
_MIN_IMAGES = 10


def box_scores(wh_px: Floats, scale_xy: Floats, finest_stride: int) -> Floats:
    """From 0 to 1, for (n, 2) sizes in image pixels, which are then resized by `scale_xy`."""
    w, h = (wh_px * np.minimum(scale_xy, MAX_ENLARGING)).T
    # The harmonic mean of the sides, because a thin box is as hard as its short side makes it.
    effective_px = 2 * w * h / (w + h)
    if finest_stride < USUAL_STRIDE:
        effective_px += P2_GAIN_PX
    elif finest_stride > USUAL_STRIDE:
        # Assumed: a box that belongs on a finer grid than there is acts like a smaller one.
        fit = effective_px / (MIN_CELLS * finest_stride)
        effective_px *= fit.clip(math.sqrt(USUAL_STRIDE / finest_stride), 1)
    return 1 / (1 + (HALF_SCORE_PX / effective_px) ** STEEPNESS)


def likely_range(ratio: float, *, adds_tiles: bool) -> tuple[float, float]:
    """Where the true ratio of two mAPs probably lies, if this is the estimate."""
    error = _FIXED_ERROR + _RELATIVE_ERROR * abs(math.log(ratio)) + TILE_ERROR * adds_tiles
    return ratio * math.exp(-error), ratio * math.exp(error)


def can_spare(own: Sequence[int], kept: Sequence[int], wh_px: Floats, weights: Floats) -> bool:
    """Whether the `kept` levels serve the boxes as well as all of the model's `own` do."""
    becomes_too_large = too_large(wh_px, kept) & ~too_large(wh_px, own)
    return needed_strides(own, wh_px, weights) <= set(kept) and not becomes_too_large.any()


def needed_strides(own: Sequence[int], wh_px: Floats, weights: Floats) -> set[int]:
    """By the rule with which `tune` leaves a level idle."""
    return set(np.array(own)[needed_levels(wh_px, weights / weights.sum(), own)].tolist())


def too_large(input_wh_px: Floats, strides: Sequence[int]) -> Bools:
    return size_px(input_wh_px) > _MAX_CELLS * strides[-1]


@dataclass(frozen=True)
class Scene:
    """n boxes in their images' own pixels, which is where every input size starts from.

    Attributes:
        crowds: (n, 2) what `crowds_of` gives for them.
        shares: Weights that add up to 1, with every box of the dataset equal.
        balanced: The same with every class equal, as in mAP, as far as its boxes are evidence.
        sizes_wh: (m, 2) the different sizes of the dataset's images, and not only of these boxes'.
        size_shares: (m,) the share of the images that has each.
        stray_images: Those that are left out, because they are far larger than all the others.
        stray_classes: Those that are in too few images to count as a class.
        is_sample: The dataset has more boxes.
        is_tiled: `tile` wrote it.
    """

    centre_xy: Floats
    wh_px: Floats
    image_wh: Floats
    class_id: Ints
    crowds: Ints
    shares: Floats
    balanced: Floats
    sizes_wh: Floats
    size_shares: Floats
    stray_images: Ints
    stray_classes: Ints
    is_sample: bool
    is_tiled: bool

    @classmethod
    def of(cls, boxes: Boxes, detector: Detector[Any], image_wh: Floats, cxcywh: Floats) -> Scene:
        """`image_wh` has a row for each image, and `cxcywh` has the boxes in those pixels."""
        has_boxes = np.bincount(boxes.image_index, minlength=len(image_wh)) > 0
        is_stray = _far_larger(np.maximum(*image_wh.T), has_boxes)
        rows = np.flatnonzero(~is_stray[boxes.image_index])
        class_id, image = boxes.class_id[rows], boxes.image_index[rows]
        class_weights, stray_classes = _class_weights(class_id, image)
        equal = np.full(len(rows), 1 / len(rows))
        # One image with far more boxes than the others counts as one of them.
        n_boxes = np.bincount(image, minlength=len(image_wh))
        is_crowd = _far_larger(n_boxes, n_boxes > 0)
        part = np.where(is_crowd, n_boxes[~is_crowd].max() / n_boxes.clip(1), 1)[image]
        part *= (np.bincount(class_id) / np.bincount(class_id, part).clip(1e-30))[class_id]
        drawn, shares, balanced = _drawn(equal, class_weights[class_id] * part, _MAX_ROWS)
        # Column by column, the arithmetic on pairs is several times quicker.
        centre_xy, wh_px = np.hsplit(np.asfortranarray(cxcywh[rows[drawn]]), 2)
        # As complex numbers, pairs sort far more quickly than as rows.
        sizes, counts = np.unique(image_wh[has_boxes & ~is_stray] @ [1, 1j], return_counts=True)
        return cls(
            centre_xy,
            wh_px,
            np.asfortranarray(image_wh[image[drawn]]),
            class_id[drawn],
            np.column_stack([each[rows[drawn]] for each in crowds_of(boxes, detector)]),
            shares,
            balanced,
            np.column_stack([sizes.real, sizes.imag]),
            counts / counts.sum(),
            np.flatnonzero(is_stray),
            stray_classes,
            is_sample=len(drawn) < len(rows),
            is_tiled=any(map(TILE_MARK.search, boxes.image_names[:100])),
        )

    def thinned(self) -> Scene:
        """Fewer boxes, drawn evenly along their sizes, so that one more box changes little."""
        order = np.argsort(size_px(self.wh_px) / np.maximum(*self.image_wh.T))
        drawn, shares, balanced = _drawn(self.shares[order], self.balanced[order], _FEW_ROWS)
        names = "centre_xy", "wh_px", "image_wh", "class_id", "crowds"
        rows: dict[str, Any] = {
            name: np.asfortranarray(getattr(self, name)[order[drawn]]) for name in names
        }
        return replace(self, shares=shares, balanced=balanced, **rows)

    @cached_property
    def usual_image_wh(self) -> tuple[int, int]:
        """The median long side, at the median aspect ratio."""
        long_px = self.image_quantile(np.maximum(*self.sizes_wh.T), 0.5)
        aspect = self.image_quantile(np.divide(*self.sizes_wh.T), 0.5)
        return round(long_px * min(aspect, 1)) or 1, round(long_px / max(aspect, 1)) or 1

    @cached_property
    def hopeless_share(self) -> float:
        """Of the boxes that are smaller than a usual cell, however much they are enlarged."""
        return float((size_px(self.wh_px) * MAX_ENLARGING < USUAL_STRIDE) @ self.shares)

    def image_quantile(self, values: Floats, q: float) -> float:
        """Among the images, of a value for each of `sizes_wh`."""
        order = values.argsort()
        rank = int(np.searchsorted(self.size_shares[order].cumsum(), q))
        return float(values[order[min(rank, len(order) - 1)]])

    def is_cut(self, tiling: Tiling) -> Bools:
        return ~tiling.holds(self._xyxy, self.image_wh)

    @cached_property
    def _xyxy(self) -> Floats:
        return np.hstack([self.centre_xy - self.wh_px / 2, self.centre_xy + self.wh_px / 2])


def _far_larger(sizes: Floats | Ints, has_boxes: Bools) -> Bools:
    rising = np.sort(sizes[has_boxes])
    n_rare = max(int(_RARE * len(rising)), 1) if len(rising) >= _MIN_IMAGES else 0
    return has_boxes & (sizes > _FAR_LARGER * rising[-1 - n_rare])


def _class_weights(class_id: Ints, image: Ints) -> tuple[Floats, Ints]:
    """The weight of one box of each class, and the classes that are strays."""
    n_boxes = np.bincount(class_id)
    # Counting the images takes a sort, and matters only for a small class.
    is_small = n_boxes < 1000
    rows = np.flatnonzero(is_small[class_id])
    pairs = np.sort(image[rows].astype(np.int64) * len(n_boxes) + class_id[rows])
    pairs = pairs[np.diff(pairs, prepend=-1) > 0]  # np.unique would import numpy.ma
    n_images = np.where(is_small, np.bincount(pairs % len(n_boxes), None, len(n_boxes)), n_boxes)
    evidence = (n_images - _STRAY_IMAGES).clip(0)
    # Every box counts a little, so that some weight is left if all classes are rare.
    weights = evidence / (evidence + _HALF_IMAGES) / n_boxes.clip(1) + 0.1 / len(class_id)
    is_stray = (n_boxes > 0) & (evidence == 0) & (n_images.max() >= _MIN_IMAGES)
    return weights, np.flatnonzero(is_stray)


def _drawn(shares: Floats, balanced: Floats, max_rows: int) -> tuple[Ints, Floats, Floats]:
    """Some rows with their new weights. Half are drawn by `balanced`, to find the rare classes."""
    rows: Ints = np.arange(len(shares))
    if len(rows) > max_rows:
        chance = shares + balanced / balanced.sum()
        rows = drawn_rows(chance, max_rows, np.random.default_rng(0))
        shares, balanced = shares[rows] / chance[rows], balanced[rows] / chance[rows]
    return rows, shares / shares.sum(), balanced / balanced.sum()
