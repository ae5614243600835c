"""DOTA: one text file per image. A line has four corners in pixels, a class and a difficulty."""

from __future__ import annotations

import numpy as np

from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing import outlines
from anchorkit.datasets.parsing.fields import Fields
from anchorkit.datasets.rows import Classes, LabelBatch, Rows


def parse(batch: LabelBatch) -> Rows:
    fields = Fields(batch.contents)
    good = (fields.count == 9) | (fields.count == 10)
    xy = fields.columns(good, 0, 8).T.reshape(-1, 2).T
    corners = outlines.from_points(xy, np.full(np.count_nonzero(good), 4))
    classes = Classes.named(fields.words(fields.first[good] + 8))
    rows = fields.rows(good, corners, classes, Images.of(batch.stems()))
    has_flag = fields.count[good] == 10
    rows.difficult = has_flag & (fields.numbers(fields.first[good] + 8 + has_flag) > 0)

    understood = good.copy()
    # The header: imagesource:..., gsd:... and, in later versions, 'acquisition dates':...
    understood[~good] = [
        ":" in word or "acquisition" in word for word in fields.words(fields.first[~good])
    ]
    rows.problems = fields.problems(understood, "four corners, a class and a difficulty")
    return rows
