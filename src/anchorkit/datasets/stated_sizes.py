"""Compares the image sizes that labels state with the sizes of the image files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from anchorkit.datasets.discovery.conventions import may_be_unrelated
from anchorkit.datasets.files import headers
from anchorkit.datasets.files.tree import Tree, in_reading_order, join
from anchorkit.datasets.images import Progress
from anchorkit.datasets.rows import Rows
from anchorkit.errors import Problem
from anchorkit.geometry.arrays import Bools, Floats

# A tiny dataset is compared whole. In a larger one, many headers would slow the read.
_TINY_IMAGES = 64
_MIN_SAMPLED, _IMAGES_PER_SAMPLE = 4, 500
_MAX_CHANCE = 0.01
_SLACK_PX = 1.5
"""Some tools count pixels from 1."""


def correct_sizes(parts: Sequence[Rows], progress: Progress | None) -> list[Problem]:
    """Opens a few headers for each source, and all if one differs. Changes `parts` in place."""
    n_images = sum(len(rows.images) for rows in parts)
    n = max(n_images // (_IMAGES_PER_SAMPLE * len(parts)), _MIN_SAMPLED)
    n = _TINY_IMAGES if n_images <= _TINY_IMAGES else min(n, _TINY_IMAGES)
    samples = [sample for rows in parts for sample in _samples(rows, n)]
    differing = set()
    for (rows, i), tree, path in in_reading_order(samples):
        wh = headers.file_wh(tree, path)
        if not isinstance(wh, str) and [*wh] != rows.images.wh[i].tolist():
            differing.add(rows)
    return [problem for rows in parts if rows in differing for problem in _correct(rows, progress)]


def _samples(rows: Rows, n: int) -> Iterator[tuple[tuple[Rows, int], Tree, str]]:
    """`n` images from all over one source, and the narrowest and widest: wrong sizes stand out."""
    images, stated = rows.images, np.flatnonzero(rows.images.has_size())
    if not len(stated):
        return
    widths = images.wh[stated, 0]
    spread = {k * (len(stated) - 1) // (n - 1) for k in range(n)}
    for i in stated[sorted({*spread, widths.argmin(), widths.argmax()})].tolist():
        source, name = images.sources[i], images.names[i]
        if found := source.image_paths.find_quickly(images.files[i], name):
            folder, file = found
            is_inside = folder.startswith(f"{source.root}/")
            if is_inside or not may_be_unrelated(source.folder, folder, name):
                yield (rows, i), source.tree, join(folder, file)


def _correct(rows: Rows, progress: Progress | None) -> list[Problem]:
    """A trainer loads the image, so the image's size is the one that counts."""
    images, is_stated = rows.images, rows.images.has_size()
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


def _were_drawn_at(stated_wh: Floats, real_wh: Floats, rows: Rows, which: Bools) -> bool:
    """Whether the images were resized after labelling, rather than the stated sizes being wrong.

    Boxes spread over the image that they were drawn on. So if they fit both sizes, that is the
    smaller one, unless they are so few that they may lie in that part by chance.
    """
    n_stated, n_real = (_n_outside(rows, which, wh) for wh in (stated_wh, real_wh))
    index = rows.image_index[which[rows.image_index]]
    chance = np.minimum(stated_wh[index] / real_wh[index], 1).prod()
    return n_stated < n_real or (n_stated == n_real and bool(chance < _MAX_CHANCE))


def _n_outside(rows: Rows, which: Bools, image_wh: Floats) -> int:
    """How many boxes of the images `which` cross the right or bottom edge."""
    outside = (rows.corners[2:] > image_wh[rows.image_index].T + _SLACK_PX).any(axis=0)
    return int(np.count_nonzero(outside & which[rows.image_index]))
