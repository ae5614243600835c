"""KITTI: one text file per image. A line has a class and 14 numbers; 4 to 7 are the corners."""

from __future__ import annotations

import numpy as np

from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing.fields import Fields
from anchorkit.datasets.rows import LabelBatch, Rows
from anchorkit.geometry.arrays import Ints

_NUMBERS = 14


def parse(batch: LabelBatch) -> Rows:
    fields = Fields(batch.contents)
    n_words = _name_lengths(fields)
    good, classes = fields.names(n_words > 0, 0, n_words)
    corners = fields.numbers((fields.first + n_words)[good] + np.arange(3, 7)[:, None])
    rows = fields.rows(good, corners, classes, Images.of(batch.stems()), "xyxy")
    rows.problems = fields.problems(good, "the 15 fields of a KITTI label")
    return rows.with_crowd_class("dontcare", "DontCare regions", batch)


def _name_lengths(fields: Fields) -> Ints:
    """The words in each line's class name. Predictions add a score, as a 15th number."""
    n_words = fields.count - _NUMBERS
    if len(longer := np.flatnonzero(n_words > 1)):
        last = fields.first[longer] + n_words[longer] - 1
        # A name may end in a number too. With a score, the object's height in metres is in the
        # place of ymax, and these are no corners.
        corners = fields.numbers(last + np.arange(4, 8)[:, None])
        are_corners = (corners[2:] > corners[:2]).all(axis=0)
        n_words[longer] -= ~np.isnan(fields.numbers(last)) & ~are_corners
    return n_words
