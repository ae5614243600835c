"""WIDER FACE: an image's path, its number of faces, then `x y w h` and six flags for each."""

from __future__ import annotations

import numpy as np

from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing import outlines
from anchorkit.datasets.parsing.fields import Fields
from anchorkit.datasets.parsing.text import lines
from anchorkit.datasets.rows import Classes, LabelBatch, ParseProblem, Rows
from anchorkit.errors import DatasetError

_INVALID_FLAG = 7


def parse(batch: LabelBatch) -> Rows:
    text, fields = lines(batch.contents[0]), Fields(batch.contents)
    is_count = fields.count == 1
    is_count[is_count] = ~np.isnan(fields.numbers(fields.first[is_count]))
    is_name = ~is_count & np.append(is_count[1:], False)
    if not is_name.any():
        raise DatasetError("expected an image's path, then its number of faces on the next line")
    image_of_line = np.cumsum(is_name) - 1
    is_box = ~is_name & np.isin(fields.count, (4, 10)) & (image_of_line >= 0)
    names = [text[line - 1] for line in fields.line[is_name].tolist()]
    stated = fields.numbers(fields.first[np.flatnonzero(is_name) + 1])

    problems = fields.problems(is_name | is_count | is_box, "x y w h and six flags")
    xywh = fields.columns(is_box, 0, 4)
    image_index = image_of_line[is_box]
    has_flags = fields.count[is_box] == 10
    invalid = has_flags & (fields.numbers(fields.first[is_box] + _INVALID_FLAG * has_flags) == 1)
    is_face = (stated[image_index] != 0) | xywh.any(axis=0)  # an empty image has a line of zeros
    n_found = np.bincount(image_index[is_face], minlength=len(names))
    n_lines = np.bincount(
        image_of_line[~is_name & ~is_count & (image_of_line >= 0)], None, len(names)
    )
    for i in np.flatnonzero((n_found > stated) | (n_lines < stated)).tolist():
        reason = f"{names[i]} is said to have {stated[i]:g} faces, but {n_found[i]} follow"
        problems.append(ParseProblem("bad_row", reason, place=int(fields.line[is_name][i])))

    corners, classes = outlines.from_corner_and_size(xywh), Classes(0 * image_index, ["face"])
    rows = Rows(
        corners, classes, image_index, fields.line[is_box], Images.of(names), None, problems
    )
    rows.convention = "xywh"
    return rows.only(is_face).with_crowds(invalid[is_face], "Faces marked invalid", batch)
