"""A dataset in a few figures."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from anchorkit.datasets.boxes import Boxes
from anchorkit.datasets.rows import Rows
from anchorkit.errors import require_type
from anchorkit.files import Progress
from anchorkit.geometry.arrays import Floats
from anchorkit.geometry.placement import Resize, Size

Unit: TypeAlias = Literal["pixels", "fractions", "input_pixels"]

QUANTILES = (0.0, 0.05, 0.25, 0.5, 0.75, 0.95, 1.0)


@dataclass(frozen=True)
class Summary:
    """A dataset in a few figures. Make one with `summarise`.

    All values are plain Python values, ready for JSON. `boxes_per_image`, `width` and `height`
    hold one value for each of `quantiles`.

    Examples:
        >>> from anchorkit.datasets import summarise
        >>> summary = summarise(ak.Boxes.from_arrays([[50, 50, 40, 20]], image_wh=(200, 100)))
        >>> summary.boxes, summary.image_sizes
        (1, ((200, 100, 1),))
    """

    format: str
    """The format of the labels."""
    images: int
    """The number of images, with or without boxes."""
    boxes: int
    """The number of boxes."""
    images_without_boxes: int
    """The number of background images."""
    boxes_per_class: dict[str, int]
    """Every class, also those without boxes, in the order of `Boxes.class_names`."""
    quantiles: tuple[float, ...]
    """From 0 (the minimum) to 1 (the maximum)."""
    boxes_per_image: tuple[float, ...]
    """Quantiles of the number of boxes in an image."""
    width: tuple[float, ...]
    """Quantiles of the width of a box, in `unit`."""
    height: tuple[float, ...]
    """Quantiles of the height of a box, in `unit`."""
    unit: Unit
    """Of `width` and `height`: pixels of the original image, fractions of it if most sizes are
    unknown, or pixels of the network's input if `summarise` was given a `size`."""
    image_sizes: tuple[tuple[int, int, int], ...]
    """(width, height, number of images), the most common first."""
    images_without_size: int
    """The number of images whose size is unknown."""


def summarise(
    boxes: Boxes,
    progress: Progress | None = None,
    *,
    size: Size | None = None,
    resize: Resize = "letterbox",
) -> Summary:
    """Counts the boxes and images of a dataset, and measures how large they are.

    Opens the header of each image whose size the labels do not state. A missing image is no error.

    Args:
        boxes: The dataset.
        progress: Called as `progress(done, total)` while many headers are read.
        size: A network input size. If given, widths and heights are in its pixels, and leave out
            the few images whose size is unknown.
        resize: How images are brought to `size`: `"letterbox"`, `"stretch"` or `"none"`.

    Returns:
        The figures.

    Raises:
        DatasetError: If `size` is given, and the image sizes that it needs are mostly unknown.
        AnchorkitError: If an argument has the wrong type.

    Examples:
        >>> from anchorkit.datasets import summarise
        >>> boxes = ak.Boxes.from_arrays([[50, 50, 40, 20]], image_wh=(200, 100))
        >>> summarise(boxes).boxes_per_class
        {'0': 1}
        >>> summarise(boxes, size=100).width[0]
        20.0
    """
    require_type("boxes", boxes, Boxes, "Boxes, from read_boxes")
    rows, images = boxes._rows, boxes._rows.images
    images.measure(np.ones(len(images), bool), boxes._default_wh, progress)
    if size is None:
        wh, unit = _wh_in_image(rows)
    else:
        wh, unit = boxes.sized_for(resize).wh_at(size, resize), "input_pixels"

    per_class = dict.fromkeys(boxes.class_names, 0)
    for name, count in zip(boxes.class_names, np.bincount(boxes.class_id).tolist(), strict=False):
        per_class[name] += count
    per_image = rows.boxes_per_image()
    sizes = Counter(map(tuple, images.wh[images.has_size()].round().astype(int).tolist()))
    return Summary(
        format=boxes.format,
        images=len(images),
        boxes=len(boxes),
        images_without_boxes=int(np.count_nonzero(per_image == 0)),
        boxes_per_class=per_class,
        quantiles=QUANTILES,
        boxes_per_image=_spread(per_image),
        width=_spread(wh[:, 0]),
        height=_spread(wh[:, 1]),
        unit=unit,
        image_sizes=tuple((w, h, count) for (w, h), count in sizes.most_common()),
        images_without_size=len(images) - sizes.total(),
    )


def _wh_in_image(rows: Rows) -> tuple[Floats, Unit]:
    wh, images = (rows.corners[2:] - rows.corners[:2]).T, rows.images
    wh_px = wh * np.where(images.in_fractions[:, None], images.wh, 1.0)[rows.image_index]
    known = ~np.isnan(wh_px[:, 0])
    if 2 * np.count_nonzero(known) >= len(rows):
        return wh_px[known], "pixels"
    return wh[~known], "fractions"


def _spread(values: np.ndarray) -> tuple[float, ...]:
    return tuple(np.quantile(values, QUANTILES, method="nearest").round(8).tolist())
