"""keras-yolo3: a line for each image, `path xmin,ymin,xmax,ymax,class ...`, in pixels."""

from __future__ import annotations

import re

import numpy as np

from anchorkit.datasets import limits
from anchorkit.datasets.cleaning import refuse_sizes_as_corners
from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing.numbers import columns, numbers
from anchorkit.datasets.parsing.text import lines, quoted
from anchorkit.datasets.rows import Classes, LabelBatch, ParseProblem, Rows, owners

_FIRST_BOX = re.compile(r"\s[^\s,]*,[^\s,]*,")  # a path may hold spaces, and even a comma
_IMAGE = re.compile(r"\.[A-Za-z]\w{1,3}\Z")


def parse(batch: LabelBatch) -> Rows:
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
    if ((ids >= 0) & (ids <= limits.CLASS_ID) & (ids == np.floor(ids))).all():
        return Classes.numbered(ids.astype(np.intp), batch.source.class_list.names)
    return Classes.named(labels)
