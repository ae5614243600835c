"""Boxes as a trainer will see them, resized and augmented, and the levels that they belong on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from anchorkit.datasets import Boxes
from anchorkit.detector import Preprocessing
from anchorkit.detector.assigners import GroundTruth
from anchorkit.geometry.arrays import Bools, Floats, Ints
from anchorkit.geometry.placement import resize_scale

# A small dataset is seen several times, and a large one in part. That gives shares to within a
# third of a point, at a cost that does not grow.
_MIN_BOXES, _MAX_BOXES = 20_000, 60_000
_MAX_EPOCHS = 200
# Matching on the grid costs far more for each box, and its thresholds for a change are wider.
_MIN_PLACED_BOXES, _MAX_PLACED_BOXES = 1_500, 20_000
_TILES = 64
# A class with this many boxes weighs half as much as a large one: too few to learn it well.
_FEW_BOXES = 4
# A box belongs to the coarsest level on which it spans this many cells: from 44 px at stride 16,
# and from 88 px at stride 32. Limits of 0.7 or 1.5 times these trained a little worse.
MIN_CELLS = 2.75
# A level is needed if this share of the boxes belongs on it,
_NEEDED = 0.05
# or if this share is more than twice too large or too small for every other level that is.
_STRANDED = 0.002


@dataclass(frozen=True)
class Sample(GroundTruth):
    """One row for each time that the trainer sees a box.

    Attributes:
        box: The row in the dataset.
        weight: How many of the dataset's boxes the row stands for.
        labelled_wh_px: The size before augmentation.
        dropped_share: The share of the boxes that the trainer drops as too thin or too many.
    """

    box: Ints
    image: Ints
    class_id: Ints
    weight: Floats
    labelled_wh_px: Floats
    dropped_share: float = 0.0

    def __getitem__(self, rows: Bools) -> Sample:
        values: dict[str, Any] = {f.name: getattr(self, f.name) for f in fields(self)}
        values |= {key: x[rows] for key, x in values.items() if isinstance(x, np.ndarray)}
        return Sample(**values)

    @cached_property
    def n_images(self) -> int:
        return int(np.count_nonzero(np.bincount(self.image)))

    @cached_property
    def shares(self) -> Floats:
        """Weights that add up to 1, with every box equal."""
        return self.weight / self.weight.sum()

    @cached_property
    def class_sizes(self) -> Floats:
        """The number of boxes of each class."""
        return np.bincount(self.class_id, self.weight).astype(float)

    @cached_property
    def balanced(self) -> Floats:
        """Weights that add up to 1, with every class equal, as it is in mAP."""
        return balanced_weights(self.class_id, self.weight)

    def class_means(self, values: Floats | Bools) -> Floats:
        """The mean of `values` in each class; 0 for a class without boxes."""
        return np.bincount(self.class_id, self.weight * values) / self.class_sizes.clip(1e-30)


def as_labelled(boxes: Boxes, preprocessing: Preprocessing) -> GroundTruth:
    """Every box, resized to the input, without augmentation."""
    input_wh, resize = preprocessing.input_size, preprocessing.resize
    cxcywh_px = boxes.cxcywh_at(input_wh, resize)
    centre_px, wh_px = cxcywh_px[:, :2], np.asfortranarray(cxcywh_px[:, 2:])
    if preprocessing.padding is None:
        return GroundTruth(boxes.image_index, centre_px / input_wh, wh_px)
    sizes_wh = np.tile(np.array(input_wh, float), (boxes.n_images, 1))
    if resize != "stretch":
        sizes_wh = boxes.image_wh.clip(1) * resize_scale(boxes.image_wh.clip(1), input_wh, resize)
    image_wh, padded_wh = (
        each.astype(np.float32).take(boxes.image_index, axis=0)
        for each in (sizes_wh, preprocessing.padding.padded(sizes_wh.round().clip(1)))
    )
    if resize == "letterbox":
        centre_px = centre_px - (input_wh - image_wh) / 2
    centre_xy = centre_px / image_wh
    return GroundTruth(boxes.image_index, centre_xy, wh_px, image_wh=image_wh, padded_wh=padded_wh)


def draw_sample(labelled: GroundTruth, class_id: Ints, preprocessing: Preprocessing) -> Sample:
    """The boxes that the trainer does not drop. The draw is fixed, so verdicts never vary."""
    rng, is_placed = np.random.default_rng(0), preprocessing.padding is not None
    fewest, most = (_MIN_PLACED_BOXES, _MAX_PLACED_BOXES) if is_placed else (_MIN_BOXES, _MAX_BOXES)
    box, chance = _some_images(labelled.view, class_id, most, rng)
    _, first, image = np.unique(labelled.view[box], return_index=True, return_inverse=True)
    rank_in_image = np.arange(len(box)) - first[image]
    is_extra = rank_in_image >= (preprocessing.max_boxes_per_image or len(box))

    epochs = min(-(-fewest // len(box)), _MAX_EPOCHS)
    n_views = epochs * len(first)
    view = (np.arange(epochs)[:, None] * len(first) + image).ravel()
    box, weight = np.tile(box, epochs), np.tile(1 / (chance * epochs), epochs)
    scale = preprocessing.augmentation.scales(rng, n_views)[view]
    # A window stays on its image, and an expanded image in its frame. YOLO's mosaic goes anywhere.
    shift = rng.random((n_views, 2))[view] * (1 - scale if is_placed else 1)
    # What falls outside the input is seen in another crop, not lost.
    tile, centre_xy = np.divmod(labelled.centre_xy[box] * scale + shift, 1)
    wh_px, image_wh, padded_wh = labelled.wh_px[box], None, None
    if labelled.image_wh is None or labelled.padded_wh is None:
        wh_px = np.minimum(wh_px * scale, preprocessing.input_size)
    else:
        # The parts of a box that leave its image are cut off.
        image_wh = labelled.image_wh[box].astype(float)
        padded_wh = labelled.padded_wh[box].astype(float)
        half_wh = wh_px / image_wh * scale / 2
        low, high = np.maximum(centre_xy - half_wh, 0), np.minimum(centre_xy + half_wh, 1)
        centre_xy, wh_px = (low + high) / 2, (high - low) * image_wh
    tile_x, tile_y = (tile.astype(np.int64) % _TILES).T
    _, view = np.unique((view * _TILES + tile_x) * _TILES + tile_y, return_inverse=True)
    is_dropped = np.tile(is_extra, epochs) | (np.minimum(*wh_px.T) < preprocessing.min_side_px)
    sample = Sample(
        view,
        centre_xy,
        wh_px,
        image_wh=image_wh,
        padded_wh=padded_wh,
        box=box,
        image=labelled.view[box],
        class_id=class_id[box],
        weight=weight,
        labelled_wh_px=labelled.wh_px[box],
        dropped_share=float(np.average(is_dropped, weights=weight)),
    )
    return sample[~(is_dropped | too_long(wh_px, preprocessing))]


def balanced_weights(class_id: Ints, weight: Floats) -> Floats:
    """`weight`, scaled so that it adds up to 1, and every class has about the same total."""
    weight = weight / (np.bincount(class_id, weight) + _FEW_BOXES)[class_id]
    return weight / weight.sum()


def drawn_rows(weights: Floats, n: int, rng: np.random.Generator) -> Ints:
    """n rows in proportion to their weights. Even steps give less noise than independent draws."""
    cumulative = weights.cumsum()
    steps = (np.arange(n) + rng.random()) * (cumulative[-1] / (n + 1e-6))
    return np.searchsorted(cumulative, steps, "right")


def too_long(wh_px: Floats, preprocessing: Preprocessing) -> Bools:
    """Whether the trainer drops each box for its aspect ratio."""
    return np.maximum(*wh_px.T) >= preprocessing.max_aspect * np.minimum(*wh_px.T)


def _some_images(
    image: Ints, class_id: Ints, max_boxes: int, rng: np.random.Generator
) -> tuple[Ints, Floats]:
    """The rows of some whole images, image by image, and the chance that each had to be drawn.

    An image with a rare class has a higher chance, so that no class is missed.
    """
    n_boxes = np.bincount(image)
    chance = np.ones(len(n_boxes))
    if len(image) > max_boxes:
        class_sizes = np.bincount(class_id)
        rarity = 1 / (class_sizes[class_id] * np.count_nonzero(class_sizes))
        # Half of the boxes are drawn evenly, and half for the rarity of their image's classes.
        need = np.bincount(image, rarity)
        chance = (1 / len(image) + need / (need @ n_boxes)) * (n_boxes > 0)
        # What an image cannot use, because its chance stops at 1, goes to the others.
        for _ in range(4):
            chance = np.minimum(chance * max(max_boxes / (chance @ n_boxes), 1 / chance.sum()), 1)
    # Even steps along the images in a random order draw each with its chance, and at least one.
    order, is_drawn = rng.permutation(len(chance)), np.empty(len(chance), bool)
    is_drawn[order] = np.diff(np.floor(chance[order].cumsum() + 0.5), prepend=0) > 0
    rows = np.flatnonzero(is_drawn[image])
    rows = rows[np.argsort(image[rows], kind="stable")]
    return rows, chance[image[rows]]


def size_px(wh_px: Floats) -> Floats:
    return np.sqrt(wh_px[..., 0] * wh_px[..., 1])


def level_for(wh_px: Floats, strides: Sequence[int]) -> Ints:
    """For each box, an index into the rising, distinct `strides`."""
    return np.searchsorted(MIN_CELLS * np.array(strides[1:]), size_px(wh_px), side="right")


def needed_levels(wh_px: Floats, weights: Floats, strides: Sequence[int]) -> Bools:
    """For each of the rising `strides`, whether the boxes need it. `weights` add up to 1."""
    level = level_for(wh_px, strides)
    share = np.bincount(level, weights, len(strides))
    needed = share >= min(_NEEDED, share.max())
    is_near = needed[level_for(wh_px * 2, strides)] | needed[level_for(wh_px / 2, strides)]
    return needed | (np.bincount(level, weights * ~is_near, len(strides)) >= _STRANDED)


def too_coarse(wh_px: Floats, stride: int, finest_stride: int, cells: float = 1) -> Bools:
    """Whether each box spans fewer than `cells` cells of a grid, though a finer grid exists."""
    return (size_px(wh_px) < cells * stride) & (stride > finest_stride)
