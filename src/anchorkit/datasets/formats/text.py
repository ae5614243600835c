"""The text formats of public datasets and of keras-yolo3, all in pixels."""

from __future__ import annotations

import re

import numpy as np

from anchorkit.datasets import parsing
from anchorkit.datasets.cleaning import refuse_sizes_as_corners
from anchorkit.datasets.fields import Fields
from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing import columns, lines, numbers, quoted, utf8
from anchorkit.datasets.rows import Classes, LabelBatch, ParseProblem, Rows, owners
from anchorkit.errors import DatasetError
from anchorkit.files import CLASS_ID
from anchorkit.geometry.arrays import Ints

_KITTI_NUMBERS = 14

_DOTA_MAX_DIFFICULTY = 2
"""A larger number at the end of a line is part of the name, as in "Boeing 737"."""
_VISDRONE_NAMES = (
    *("pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle"),
    *("bus", "motor"),
)
_IGNORED_REGION, _OTHERS = 0, 11
_DEEPPCB_NAMES = ("open", "short", "mousebite", "spur", "copper", "pin-hole")
_WIDER_INVALID_FLAG = 7
_FIRST_BOX = re.compile(r"\s[^\s,]*,[^\s,]*,")  # a path may hold spaces, and even a comma
_IMAGE = re.compile(r"\.[A-Za-z]\w{1,3}\Z")


def parse_kitti(batch: LabelBatch) -> Rows:
    """KITTI: one text file per image. A line has a class and 14 numbers; 4 to 7 are the corners."""
    fields = Fields(batch.contents)
    n_words = _name_lengths(fields)
    good, classes = fields.names(n_words > 0, 0, n_words)
    corners = fields.numbers((fields.first + n_words)[good] + np.arange(3, 7)[:, None])
    rows = fields.rows(good, corners, classes, Images.of(batch.stems()), "xyxy")
    rows.problems = fields.problems(good, "the 15 fields of a KITTI label")
    return rows.with_crowd_class("dontcare", "DontCare regions", batch)


def _name_lengths(fields: Fields) -> Ints:
    """The words in each line's class name. Predictions add a score, as a 15th number."""
    n_words = fields.count - _KITTI_NUMBERS
    if len(longer := np.flatnonzero(n_words > 1)):
        last = fields.first[longer] + n_words[longer] - 1
        # A name may end in a number too. With a score, the object's height in metres is in the
        # place of ymax, and these are no corners.
        corners = fields.numbers(last + np.arange(4, 8)[:, None])
        are_corners = (corners[2:] > corners[:2]).all(axis=0)
        n_words[longer] -= ~np.isnan(fields.numbers(last)) & ~are_corners
    return n_words


def parse_dota(batch: LabelBatch) -> Rows:
    """DOTA: a file per image. A line has four corners in pixels, a class and a difficulty."""
    fields = Fields(batch.contents)
    is_long, last = fields.count > 9, np.full(len(fields.count), np.nan)
    last[is_long] = fields.numbers((fields.first + fields.count - 1)[is_long])
    has_flag = last <= _DOTA_MAX_DIFFICULTY
    good, classes = fields.names(fields.count >= 9, 8, fields.count - 8 - has_flag)
    xy = fields.columns(good, 0, 8).T.reshape(-1, 2).T
    corners = parsing.from_points(xy, np.full(np.count_nonzero(good), 4))
    rows = fields.rows(good, corners, classes, Images.of(batch.stems()))
    rows.difficult = (has_flag & (last > 0))[good]

    understood = good.copy()
    # The header: imagesource:..., gsd:... and, in later versions, 'acquisition dates':...
    understood[~good] = [
        ":" in word or "acquisition" in word for word in fields.words(fields.first[~good])
    ]
    rows.problems = fields.problems(understood, "four corners, a class and a difficulty")
    return rows


def parse_visdrone(batch: LabelBatch) -> Rows:
    """VisDrone-DET: a file per image, of `left,top,width,height,score,class,...` in pixels."""
    fields = Fields(batch.contents)
    good = fields.count == 8
    good[good] = np.isin(fields.columns(good, 5, 6)[0], range(_OTHERS + 1))
    values = fields.columns(good, 0, 6)
    score, number = values[4], values[5].astype(np.intp)
    corners = parsing.from_corner_and_size(values[:4])
    classes = Classes.from_one(number, _VISDRONE_NAMES)
    rows = fields.rows(good, corners, classes, Images.of(batch.stems()), "xywh")
    rows.problems = fields.problems(good, "eight numbers, the sixth a class from 0 to 11")
    ignored = (score == 0) | (number == _IGNORED_REGION) | (number == _OTHERS)
    return rows.with_crowds(ignored, 'Ignored regions and the class "others"', batch)


def parse_deeppcb(batch: LabelBatch) -> Rows:
    """DeepPCB: one text file per image, of `x1 y1 x2 y2 class` in pixels."""
    fields = Fields(batch.contents)
    good = fields.count == 5
    good[good] = np.isin(fields.columns(good, 4, 5)[0], range(1, len(_DEEPPCB_NAMES) + 1))
    values = fields.columns(good, 0, 5)
    # Beside each tested board lies its template, X_temp.jpg, which has no defects.
    images = Images.of([f"{stem}_test" for stem in batch.stems()])
    rows = fields.rows(
        good,
        values[:4],
        Classes.from_one(values[4].astype(np.intp), _DEEPPCB_NAMES),
        images,
        "xyxy",
    )
    rows.problems = fields.problems(good, "x1 y1 x2 y2 and a class from 1 to 6")
    return rows


def parse_widerface(batch: LabelBatch) -> Rows:
    """WIDER FACE: an image's path, its number of faces, then `x y w h` and six flags for each."""
    text, fields = utf8(batch.contents[0]).splitlines(), Fields(batch.contents)
    is_count = fields.count == 1
    is_count[is_count] = ~np.isnan(fields.numbers(fields.first[is_count]))
    is_name = ~is_count & np.append(is_count[1:], False)
    if not is_name.any():
        raise DatasetError("expected an image's path, then its number of faces on the next line")
    image_of_line = np.cumsum(is_name) - 1
    is_box = ~is_name & np.isin(fields.count, (4, 10)) & (image_of_line >= 0)
    names = [text[line - 1].decode().strip() for line in fields.line[is_name].tolist()]
    stated = fields.numbers(fields.first[np.flatnonzero(is_name) + 1])

    problems = fields.problems(is_name | is_count | is_box, "x y w h and six flags")
    xywh = fields.columns(is_box, 0, 4)
    image_index = image_of_line[is_box]
    has_flags = fields.count[is_box] == 10
    invalid = has_flags & (
        fields.numbers(fields.first[is_box] + _WIDER_INVALID_FLAG * has_flags) == 1
    )
    is_face = (stated[image_index] != 0) | xywh.any(axis=0)  # an empty image has a line of zeros
    n_found = np.bincount(image_index[is_face], minlength=len(names))
    n_lines = np.bincount(
        image_of_line[~is_name & ~is_count & (image_of_line >= 0)], None, len(names)
    )
    for i in np.flatnonzero((n_found > stated) | (n_lines < stated)).tolist():
        reason = f"{names[i]} is said to have {stated[i]:g} faces, but {n_found[i]} follow"
        problems.append(ParseProblem("bad_row", reason, place=int(fields.line[is_name][i])))

    corners, classes = parsing.from_corner_and_size(xywh), Classes(0 * image_index, ["face"])
    rows = Rows(
        corners, classes, image_index, fields.line[is_box], Images.of(names), None, problems
    )
    rows.convention = "xywh"
    return rows.only(is_face).with_crowds(invalid[is_face], "Faces marked invalid", batch)


def parse_keras(batch: LabelBatch) -> Rows:
    """keras-yolo3: a line for each image, `path xmin,ymin,xmax,ymax,class ...`, in pixels."""
    index_of: dict[str, int] = {}
    boxes, entries, problems = [], [], []
    for number, text in enumerate(lines(batch.contents[0]), 1):
        if not text or text[0] == "#":
            continue
        line = re.sub(r"(?<=\d), +", ",", text) if ", " in text else text
        first = _FIRST_BOX.search(line)
        end = first.start() if first else len(line)
        name, words = line[:end].strip(' \t"'), line[end:].split()
        good = [word for word in words if word.count(",") == 4]
        bad = [word for word in words if word.count(",") != 4] if len(good) < len(words) else []
        if not _IMAGE.search(name) and (not words or "," in name):
            bad, good = [line], []
        else:
            entries.append((index_of.setdefault(name, len(index_of)), number, len(good)))
        for word in bad:
            reason = f"expected an image, then xmin,ymin,xmax,ymax,class; found {quoted(word)}"
            problems.append(ParseProblem("bad_row", reason, place=number))
        boxes += good

    cells = ",".join(boxes).split(",") if boxes else []
    corners = columns(*(cells[i::5] for i in range(4)))
    refuse_sizes_as_corners(corners)
    image_index, line_numbers, counts = np.array(entries, np.intp).reshape(-1, 3).T
    entry, _ = owners(counts)
    classes, images = _classes(cells[4::5], batch), Images.of([*index_of])
    index, place = image_index[entry], line_numbers[entry]
    return Rows(corners, classes, index, place, images, problems=problems, convention="xyxy")


def _classes(labels: list[str], batch: LabelBatch) -> Classes:
    ids = numbers(labels)
    if ((ids >= 0) & (ids <= CLASS_ID) & (ids == np.floor(ids))).all():
        return Classes.numbered(ids.astype(np.intp), batch.source.class_list.names)
    return Classes.named(labels)
