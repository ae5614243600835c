"""DOTA: one text file per image. A line has four corners in pixels, a class and a difficulty."""

from __future__ import annotations

import numpy as np

from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing import outlines
from anchorkit.datasets.parsing.fields import Fields
from anchorkit.datasets.rows import LabelBatch, Rows

_MAX_DIFFICULTY = 2
"""A larger number at the end of a line is part of the name, as in "Boeing 737"."""


def parse(batch: LabelBatch) -> Rows:
    fields = Fields(batch.contents)
    is_long, last = fields.count > 9, np.full(len(fields.count), np.nan)
    last[is_long] = fields.numbers((fields.first + fields.count - 1)[is_long])
    has_flag = last <= _MAX_DIFFICULTY
    good, classes = fields.names(fields.count >= 9, 8, fields.count - 8 - has_flag)
    xy = fields.columns(good, 0, 8).T.reshape(-1, 2).T
    corners = outlines.from_points(xy, np.full(np.count_nonzero(good), 4))
    rows = fields.rows(good, corners, classes, Images.of(batch.stems()))
    rows.difficult = (has_flag & (last > 0))[good]

    understood = good.copy()
    # The header: imagesource:..., gsd:... and, in later versions, 'acquisition dates':...
    understood[~good] = [
        ":" in word or "acquisition" in word for word in fields.words(fields.first[~good])
    ]
    rows.problems = fields.problems(understood, "four corners, a class and a difficulty")
    return rows
