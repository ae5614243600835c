"""Compares the image sizes that labels state with the sizes of the image files."""

from __future__ import annotations

from contextlib import closing

import numpy as np

from anchorkit.datasets.discovery.conventions import may_be_unrelated
from anchorkit.datasets.files import headers
from anchorkit.datasets.images import Images, Progress
from anchorkit.datasets.rows import Rows
from anchorkit.errors import Problem
from anchorkit.geometry.arrays import Bools, Floats

_IMAGES_SAMPLED = 4
_SLACK_PX = 1.5
"""Some tools count pixels from 1."""


def correct_sizes(rows: Rows, progress: Progress | None) -> list[Problem]:
    """Opens a few headers, and all if one differs. Changes the `rows` of one source in place.

    A trainer loads the image, so the image's size is the one that counts.
    """
    images = rows.images
    is_stated = images.has_size()
    if not _any_sample_differs(images, is_stated):
        return []
    stated_wh, real = images.wh.copy(), images.only(is_stated)
    real.wh[:] = np.nan
    real.measure(np.ones(len(real), bool), None, progress)
    real_wh = stated_wh.copy()
    real_wh[is_stated] = real.wh
    differs = (np.abs(real_wh - stated_wh) > _SLACK_PX).any(axis=1)
    is_turned = (real_wh == stated_wh[:, ::-1]).all(axis=1)

    outcome = np.full(len(images), "the image's size is used", object)
    images.wh[differs] = real_wh[differs]
    turned, resized = (differs & ~images.in_fractions & group for group in (is_turned, ~is_turned))
    # The labelling tool ignored the EXIF orientation, and the boxes keep their shapes only so.
    if _n_outside(rows, turned, stated_wh) < _n_outside(rows, turned, real_wh):
        images.wh[turned] = stated_wh[turned]
        outcome[turned] = "the boxes fit only the stated size, which is used"
    if _were_drawn_at(stated_wh, real_wh, rows, resized):
        scale = np.where(resized[:, None], real_wh / stated_wh, 1.0)
        rows.corners = rows.corners * np.tile(scale[rows.image_index].T, (2, 1))
        outcome[resized] = "the boxes fit the stated size better, and were scaled to the image"
    message = "the labels state a size of {:g}x{:g}, but the image is {:g}x{:g}; {}"
    return [
        images.problem(i, "size_mismatch", message.format(*stated_wh[i], *real_wh[i], outcome[i]))
        for i in np.flatnonzero(differs).tolist()
    ]


def _any_sample_differs(images: Images, is_stated: Bools) -> bool:
    stated = np.flatnonzero(is_stated)
    if not len(stated):
        return False
    source, last = images.sources[0], _IMAGES_SAMPLED - 1
    sample = {int(stated[k * (len(stated) - 1) // last]) for k in range(_IMAGES_SAMPLED)}
    with closing(source.tree):
        for i in sorted(sample):
            if found := source.image_paths.find_quickly(images.files[i], images.names[i]):
                folder, file = found
                (wh,) = headers.read_sizes(source.tree, folder, [file])
                if not isinstance(wh, str) and list(wh) != images.wh[i].tolist():
                    is_inside = folder.startswith(f"{source.root}/")
                    return is_inside or not may_be_unrelated(source.folder, folder, images.names[i])
    return False


def _were_drawn_at(stated_wh: Floats, real_wh: Floats, rows: Rows, which: Bools) -> bool:
    """Whether the images were resized after labelling, rather than the stated sizes being wrong.

    Boxes spread over the image that they were drawn on. So if they fit both sizes, that is the
    smaller one.
    """
    n_stated, n_real = (_n_outside(rows, which, wh) for wh in (stated_wh, real_wh))
    return (n_stated, stated_wh[which].sum()) < (n_real, real_wh[which].sum())


def _n_outside(rows: Rows, which: Bools, image_wh: Floats) -> int:
    """How many boxes of the images `which` cross the right or bottom edge."""
    outside = (rows.corners[2:] > image_wh[rows.image_index].T + _SLACK_PX).any(axis=0)
    return int(np.count_nonzero(outside & which[rows.image_index]))
