"""Pascal VOC: one XML file per image, with corners in pixels."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from copy import copy
from typing import Any, TypeAlias

import numpy as np
from lxml import etree

from anchorkit.datasets import parsing
from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing import check_entities, columns, flags, numbers, utf8
from anchorkit.datasets.rows import (
    FOREIGN,
    UNREADABLE,
    Classes,
    LabelBatch,
    ParseProblem,
    Rows,
    owners,
)
from anchorkit.errors import DatasetError
from anchorkit.geometry.arrays import Floats

_OBJECTS = "file/annotation/object"


def parse(batch: LabelBatch) -> Rows:
    files, problems = _parse_many(batch.contents)
    if _select(files, "count(file/annotation)") < len(batch.files):
        problems += _lower_tags(files)
    n_files = len(batch.files)
    names, widths, heights = (
        _column(files, "file", n_files, f"*/{path}/text()[1]")
        for path in ("filename[1]", "size[1]/width[1]", "size[1]/height[1]")
    )
    names = [name.strip() or stem for name, stem in zip(names, batch.stems(), strict=True)]
    images = Images.of(names, columns(widths, heights).T)

    objects = _objects(files)
    counts = Counter(element.getparent() for element in objects)
    image_index, place = owners([counts[file[0]] if len(file) else 0 for file in files])
    labels, difficult, *sides = (
        _column(files, _OBJECTS, len(place), f"{path}[1]/text()[1]")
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
        corners = parsing.turned(corners, _cvat_radians(objects))
    classes = Classes.named(labels)
    rows = Rows(corners, classes, image_index, place, images, flags(difficult), problems)
    rows.convention = "xyxy"
    return rows


def _objects(files: Element) -> list[Element]:
    """An `<object>` for each box, also where they came wrapped or several boxes shared one."""
    for extra in _select(files, f"{_OBJECTS}/bndbox[position() > 1]")[::-1]:
        element = extra.getparent()
        own = element.makeelement("object")
        own.extend([*map(copy, _select(element, "name|difficult")), extra])
        element.addnext(own)
    if not (objects := _select(files, _OBJECTS)):
        etree.strip_tags(files, "objects")
    return objects or _select(files, _OBJECTS)


def _cvat_radians(objects: list[Element]) -> Floats:
    """CVAT saves a rotated box upright, with its angle among the attributes."""
    path = "string(attributes/attribute[name='rotation']/value)"
    return np.radians(np.nan_to_num(numbers([_select(element, path) or 0 for element in objects])))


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
        return parsing.turned(parsing.from_centres(values[:4]), values[4])
    xs, ys = (
        numbers(_select(element, f"(polygon|bndbox)//*[starts-with(name(), '{axis}')]/text()"))
        for axis in "xy"
    )
    count = len(xs) if len(xs) == len(ys) else 0
    return parsing.from_points(np.array([xs[:count], ys[:count]]), [count])


Element: TypeAlias = Any


def _parse(data: bytes) -> Element:
    """The root element, with namespaces removed."""
    check_entities(data)
    try:
        try:
            root = etree.fromstring(data, _parser())
        except etree.XMLSyntaxError:
            # Tools save in the system's code page whatever they declare, or declare nothing. And
            # scripts paste names like "R&D.jpg" in as they are.
            text = re.sub(rb"&(?!#?\w+;)", b"&amp;", utf8(data).lstrip())
            root = etree.fromstring(_without_declaration(text), _parser())
    except etree.XMLSyntaxError as error:
        reason = "it is empty" if not data.strip() else error.msg
        raise DatasetError(f"not valid XML, or cut short: {reason}") from None
    if root.nsmap:
        for element in root.iter("{*}*"):
            element.tag = element.tag.rpartition("}")[2]
    return root


def _parse_many(contents: Sequence[bytes]) -> tuple[Element, list[ParseProblem]]:
    """One tree, `<files><file>...</file>...</files>`. An unreadable file's `<file>` is empty.

    One parse of the joined files costs less than one for each, and frees the interpreter longer.
    """
    joined = b"</file><file>".join(map(_without_declaration, contents))
    if b"xmlns" not in joined:
        try:
            files = etree.fromstring(b"<files><file>%b</file></files>" % joined, _parser())
            if len(files) == len(contents) and all(len(file) == 1 for file in files):
                return files, []
        except etree.XMLSyntaxError:
            pass
    files, problems = etree.Element("files"), []
    for i, content in enumerate(contents):
        file = etree.SubElement(files, "file")
        try:
            file.append(_parse(content))
        except DatasetError as error:
            problems.append(ParseProblem(UNREADABLE, str(error), i))
    return files, problems


def _select(element: Element, path: str) -> Any:
    return element.xpath(path, smart_strings=False)


def _column(root: Element, owners: str, count: int, value: str) -> list[str]:
    """The text at `value` below each of the `count` elements at `owners`; "" where there is none.

    `value` must select one node at most, or the column would not line up with its owners.
    """
    found: list[str] = _select(root, f"{owners}/{value}")
    if len(found) in (0, count):
        return found or [""] * count
    text_of = etree.XPath(f"string({value})")
    return [str(text_of(owner)) for owner in _select(root, owners)]


def _without_declaration(data: bytes) -> bytes:
    """Text in another encoding then fails to parse as UTF-8, rather than being misread."""
    data = data.removeprefix(b"\xef\xbb\xbf")
    return data[data.find(b"?>") + 2 :] if data.startswith(b"<?xml ") else data


def _parser() -> Any:
    # Not collect_ids=False: as a side effect, libxml2 would open the DTD that a file names.
    return etree.XMLParser(
        resolve_entities=False,
        no_network=True,
        remove_blank_text=True,
        remove_comments=True,
        remove_pis=True,
    )
