"""Pascal VOC: one XML file per image, with corners in pixels."""

from __future__ import annotations

from collections import Counter
from copy import copy

import numpy as np
from lxml import etree

from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing import outlines
from anchorkit.datasets.parsing.numbers import columns, flags, numbers
from anchorkit.datasets.parsing.xml_files import Element, column, parse_many, select
from anchorkit.datasets.rows import FOREIGN, Classes, LabelBatch, ParseProblem, Rows, owners
from anchorkit.geometry.arrays import Floats

_OBJECTS = "file/annotation/object"


def parse(batch: LabelBatch) -> Rows:
    files, problems = parse_many(batch.contents)
    if select(files, "count(file/annotation)") < len(batch.files):
        problems += _lower_tags(files)
    n_files = len(batch.files)
    names, widths, heights = (
        column(files, "file", n_files, f"*/{path}/text()[1]")
        for path in ("filename[1]", "size[1]/width[1]", "size[1]/height[1]")
    )
    names = [name.strip() or stem for name, stem in zip(names, batch.stems(), strict=True)]
    images = Images.of(names, columns(widths, heights).T)

    objects = _objects(files)
    counts = Counter(element.getparent() for element in objects)
    image_index, place = owners([counts[file[0]] if len(file) else 0 for file in files])
    labels, difficult, *sides = (
        column(files, _OBJECTS, len(place), f"{path}[1]/text()[1]")
        for path in (
            "name",
            "difficult",
            *(f"bndbox[1]/{s}" for s in ("xmin", "ymin", "xmax", "ymax")),
        )
    )
    corners = columns(*sides)
    if len(boxless := np.flatnonzero(np.isnan(corners).all(axis=0))):
        corners[:, boxless] = np.hstack([_other_outline(objects[i]) for i in boxless])
    if objects and objects[0].find("attributes") is not None:
        corners = outlines.turned(corners, _cvat_radians(objects))
    classes = Classes.named(labels)
    rows = Rows(corners, classes, image_index, place, images, flags(difficult), problems)
    rows.convention = "xyxy"
    return rows


def _objects(files: Element) -> list[Element]:
    """An `<object>` for each box, also where they came wrapped or several boxes shared one."""
    for extra in select(files, f"{_OBJECTS}/bndbox[position() > 1]")[::-1]:
        element = extra.getparent()
        own = element.makeelement("object")
        own.extend([*map(copy, select(element, "name|difficult")), extra])
        element.addnext(own)
    if not (objects := select(files, _OBJECTS)):
        etree.strip_tags(files, "objects")
    return objects or select(files, _OBJECTS)


def _cvat_radians(objects: list[Element]) -> Floats:
    """CVAT saves a rotated box upright, with its angle among the attributes."""
    path = "string(attributes/attribute[name='rotation']/value)"
    return np.radians(np.nan_to_num(numbers([select(element, path) or 0 for element in objects])))


def _lower_tags(files: Element) -> list[ParseProblem]:
    """Takes `<Annotation>` and its children as VOC too. Any other root is a problem."""
    problems = []
    for i, root in ((i, file[0]) for i, file in enumerate(files) if len(file)):
        if root.tag.lower() != "annotation":
            problems.append(ParseProblem(FOREIGN, f"expected <annotation>, found <{root.tag}>", i))
        elif root.tag != "annotation":
            for element in root.iter("*"):
                element.tag = element.tag.lower()
    return problems


def _other_outline(element: Element) -> Floats:
    """(4, 1): the hull of roLabelImg's rotated box or of a polygon; NaN if there is neither."""
    if (box := element.find("robndbox")) is not None:
        values = columns(*([box.findtext(tag)] for tag in ("cx", "cy", "w", "h", "angle")))
        return outlines.turned(outlines.from_centres(values[:4]), values[4])
    xs, ys = (
        numbers(select(element, f"(polygon|bndbox)//*[starts-with(name(), '{axis}')]/text()"))
        for axis in "xy"
    )
    count = len(xs) if len(xs) == len(ys) else 0
    return outlines.from_points(np.array([xs[:count], ys[:count]]), [count])
