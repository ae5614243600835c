"""VisDrone-DET: one text file per image, of `left,top,width,height,score,class,...` in pixels."""

from __future__ import annotations

import numpy as np

from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing import outlines
from anchorkit.datasets.parsing.fields import Fields
from anchorkit.datasets.rows import Classes, LabelBatch, Rows

_NAMES = (
    *("pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle"),
    *("bus", "motor"),
)
_IGNORED_REGION, _OTHERS = 0, 11


def parse(batch: LabelBatch) -> Rows:
    fields = Fields(batch.contents)
    good = fields.count == 8
    good[good] = np.isin(fields.columns(good, 5, 6)[0], range(_OTHERS + 1))
    values = fields.columns(good, 0, 6)
    score, number = values[4], values[5].astype(np.intp)
    corners = outlines.from_corner_and_size(values[:4])
    classes = Classes.from_one(number, _NAMES)
    rows = fields.rows(good, corners, classes, Images.of(batch.stems()), "xywh")
    rows.problems = fields.problems(good, "eight numbers, the sixth a class from 0 to 11")
    ignored = (score == 0) | (number == _IGNORED_REGION) | (number == _OTHERS)
    return rows.with_crowds(ignored, 'Ignored regions and the class "others"', batch)
