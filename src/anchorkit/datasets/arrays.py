"""Raw rows from a caller's arrays."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from anchorkit.datasets import limits
from anchorkit.datasets.box_conventions import refuse_other_convention, sample_of
from anchorkit.datasets.cleaning import MAX_FRACTION, look_like_fractions
from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing.outlines import from_centres
from anchorkit.datasets.rows import Classes, Rows
from anchorkit.errors import DatasetError
from anchorkit.geometry.arrays import Floats, Ints, to_numpy
from anchorkit.geometry.placement import MAX_SIDE_PX

_MOST_IMAGES = 100_000_000
_MOST_UNUSED_SIZES = 10


def rows_from_arrays(
    cxcywh_px: ArrayLike,
    image_wh: ArrayLike,
    image_index: ArrayLike | None,
    class_id: ArrayLike | None,
    class_names: Sequence[str] | None,
) -> Rows:
    """Checks and copies the arguments of `Boxes.from_arrays`."""
    boxes, sizes = _floats(cxcywh_px, "cxcywh_px"), _floats(image_wh, "image_wh")
    if boxes.ndim != 2 or boxes.shape[1] != 4 or not len(boxes):
        raise DatasetError(f"cxcywh_px has shape {boxes.shape}; expected (n, 4) with n >= 1")
    if sizes.ndim not in (1, 2) or sizes.shape[-1] != 2:
        raise DatasetError(f"image_wh has shape {sizes.shape}; expected (2,) or (n_images, 2)")
    if not ((sizes >= 1) & (sizes <= MAX_SIDE_PX)).all():
        raise DatasetError(f"image_wh must hold pixels from 1 to {MAX_SIDE_PX:,}")

    n = len(boxes)
    index: Ints
    if image_index is None:
        if sizes.ndim == 2 and len(sizes) not in (1, n):
            raise DatasetError(f"{n} boxes lie in {len(sizes)} images; image_index must say where")
        index, n_images = np.arange(n), n
    else:
        index = _indices(image_index, "image_index", n, len(sizes) if sizes.ndim == 2 else None)
        n_images = len(sizes) if sizes.ndim == 2 else int(index.max()) + 1
    if isinstance(class_names, str | Mapping) or not isinstance(class_names, Collection | None):
        raise DatasetError(f"class_names is a {type(class_names).__name__}; expected a list")
    names = [] if class_names is None else [*class_names]
    ids: Ints = np.zeros(n, np.intp)
    if class_id is not None:
        ids = _indices(class_id, "class_id", n, len(names) or limits.CLASS_ID + 1)
    images = Images.of([*map(str, range(n_images))], np.broadcast_to(sizes, (n_images, 2)))
    rows = Rows(from_centres(boxes.T), Classes.numbered(ids, names), index, np.arange(n), images)

    unmasked = np.ones(n, bool)
    for values in (cxcywh_px, image_index, class_id):
        if isinstance(values, np.ma.MaskedArray):
            unmasked &= ~np.ma.getmaskarray(values).reshape(n, -1).any(axis=1)
    if not unmasked.any():
        raise DatasetError("every box is masked")
    if image_index is not None and sizes.shape == (n, 2):
        _refuse_a_size_per_box(sizes[unmasked], sizes[index[unmasked]], index[unmasked])
    rows = rows.only_images(unmasked) if image_index is None else rows.only(unmasked)
    if sizes.max() > MAX_FRACTION and look_like_fractions(rows.corners):
        raise DatasetError(
            "every value of cxcywh_px is about 1 or less, like a fraction of the image; expected "
            "pixels. Multiply them by the image's width and height"
        )
    at = sample_of(0, len(rows))
    extent = rows.images.extent(rows.image_index[at])
    refuse_other_convention(rows.corners[:, at], extent, "cxcywh", "cxcywh_px")
    return rows


def _refuse_a_size_per_box(by_box: Floats, by_image: Floats, index: Ints) -> None:
    """`image_wh` has as many rows as there are boxes. Each box's size is given in both readings."""
    _, first, image = np.unique(index, return_index=True, return_inverse=True)
    if len(first) == len(index) or (by_box != by_box[first][image]).any():
        return  # no image has two boxes, or the boxes of one image would disagree about its size
    if (by_box != by_image).any() or len(index) - index.max() > _MOST_UNUSED_SIZES:
        raise DatasetError(
            "image_wh seems to have one row for each box; with image_index, expected one row for "
            "each image, so that image_wh[image_index] is the size of each box's image"
        )


def _floats(values: ArrayLike, name: str) -> Floats:
    """A masked value becomes 0, whatever lies under the mask."""
    try:
        plain = values.filled(0) if isinstance(values, np.ma.MaskedArray) else to_numpy(values)
        return np.asarray(plain, np.float64)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise DatasetError(f"{name} is not an array of numbers: {error}") from None


def _indices(values: ArrayLike, name: str, n: int, count: int | None) -> Ints:
    array, count = _floats(values, name), _MOST_IMAGES if count is None else count
    if array.shape != (n,):
        raise DatasetError(f"{name} has shape {array.shape}; expected ({n},), one per box")
    wrong = array[~((array >= 0) & (array < count) & (array == array.round()))]
    if len(wrong):
        raise DatasetError(f"{name} holds {wrong[0]:g}; expected whole numbers, 0 to {count - 1}")
    return array.astype(np.intp)
