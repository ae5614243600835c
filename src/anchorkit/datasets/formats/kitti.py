"""KITTI: one text file per image. Fields 5 to 8 of a line's 15 are the corners, in pixels."""

from __future__ import annotations

from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing.fields import Fields
from anchorkit.datasets.rows import Classes, LabelBatch, Rows


def parse(batch: LabelBatch) -> Rows:
    fields = Fields(batch.contents)
    good = (fields.count == 15) | (fields.count == 16)  # predictions add a score
    classes = Classes.named(fields.words(fields.first[good]))
    rows = fields.rows(good, fields.columns(good, 4, 8), classes, Images.of(batch.stems()))
    rows.problems = fields.problems(good, "the 15 fields of a KITTI label")
    return rows.without_class("dontcare", "DontCare regions")
