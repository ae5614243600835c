"""Boxes as a trainer will see them: resized, then scaled and shifted at random, image by image."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np

from anchorkit.datasets import Boxes
from anchorkit.detector import Preprocessing
from anchorkit.detector.assigners import GroundTruth
from anchorkit.geometry.arrays import Bools, Floats, Ints

# A small dataset is seen several times, and a large one in part: enough for shares to within a
# third of a point, at a cost that does not grow.
_MIN_BOXES, _MAX_BOXES = 20_000, 60_000
_MAX_EPOCHS = 200
_TILES = 64


@dataclass(frozen=True)
class Sample(GroundTruth):
    """One row for each time that the trainer sees a box."""

    box: Ints
    """The row in the dataset."""
    image: Ints

    def __getitem__(self, rows: Bools) -> Sample:
        return Sample(*(getattr(self, column.name)[rows] for column in fields(self)))

    @property
    def kept_wh_px(self) -> Floats:
        return self.wh_px[~self.dropped]


def as_labelled(boxes: Boxes, preprocessing: Preprocessing) -> GroundTruth:
    """Every box, resized to the input, without augmentation."""
    cxcywh_px = boxes.cxcywh_at(preprocessing.input_size, preprocessing.resize)
    centre_xy = cxcywh_px[:, :2] / preprocessing.input_size
    wh_px = np.asfortranarray(cxcywh_px[:, 2:])
    return GroundTruth(boxes.image_index, centre_xy, wh_px, np.zeros(len(boxes), bool))


def draw_sample(
    labelled: GroundTruth, preprocessing: Preprocessing, rng: np.random.Generator
) -> Sample:
    image_index = labelled.view
    box = _rows_of_some_images(image_index, rng)
    _, first, image, per_image = np.unique(
        image_index[box], return_index=True, return_inverse=True, return_counts=True
    )
    rank_in_image = np.arange(len(box)) - first[image]
    is_extra = rank_in_image >= (preprocessing.max_boxes_per_image or per_image.max())

    epochs = min(-(-_MIN_BOXES // len(box)), _MAX_EPOCHS)
    n_views = epochs * len(first)
    view = (np.arange(epochs)[:, None] * len(first) + image).ravel()
    box = np.tile(box, epochs)
    scale = preprocessing.augmentation.scales(rng, n_views)[view]
    wh_px = np.minimum(labelled.wh_px[box] * scale, preprocessing.input_size)
    position = labelled.centre_xy[box] * scale + rng.random((n_views, 2))[view]
    # What falls outside the input is seen in another crop, not lost.
    tile, centre_xy = np.divmod(position, 1)
    tile_x, tile_y = (tile.astype(np.int64) % _TILES).T
    _, view = np.unique((view * _TILES + tile_x) * _TILES + tile_y, return_inverse=True)
    dropped = np.tile(is_extra, epochs) | (wh_px.min(axis=1) < preprocessing.min_side_px)
    return Sample(view, centre_xy, wh_px, dropped, box, image_index[box])


def _rows_of_some_images(image_index: Ints, rng: np.random.Generator) -> Ints:
    """The rows of random whole images, up to the limit, image by image."""
    per_image = np.bincount(image_index)
    order = rng.permutation(len(per_image))
    chosen = np.zeros(len(per_image), bool)
    chosen[order] = np.cumsum(per_image[order]) - per_image[order] < _MAX_BOXES
    rows = np.flatnonzero(chosen[image_index])
    return rows[np.argsort(image_index[rows], kind="stable")]
