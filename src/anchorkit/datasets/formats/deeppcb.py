"""DeepPCB: one text file per image, of `x1 y1 x2 y2 class` in pixels."""

from __future__ import annotations

import numpy as np

from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing.fields import Fields
from anchorkit.datasets.rows import Classes, LabelBatch, Rows

_NAMES = ("open", "short", "mousebite", "spur", "copper", "pin-hole")


def parse(batch: LabelBatch) -> Rows:
    fields = Fields(batch.contents)
    good = fields.count == 5
    good[good] = np.isin(fields.columns(good, 4, 5)[0], range(1, len(_NAMES) + 1))
    values = fields.columns(good, 0, 5)
    # Beside each tested board lies its template, X_temp.jpg, which has no defects.
    images = Images.of([f"{stem}_test" for stem in batch.stems()])
    rows = fields.rows(
        good, values[:4], Classes.from_one(values[4].astype(np.intp), _NAMES), images, "xyxy"
    )
    rows.problems = fields.problems(good, "x1 y1 x2 y2 and a class from 1 to 6")
    return rows
