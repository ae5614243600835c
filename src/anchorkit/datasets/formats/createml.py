"""Create ML JSON: a list of images, each box given by its centre and size in pixels."""

from __future__ import annotations

from typing import Any

import msgspec

from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing import outlines
from anchorkit.datasets.parsing.json_files import Record, attributes_of, decode, labels
from anchorkit.datasets.rows import Classes, LabelBatch, Rows, owners


class _Box(Record):
    x: Any = None
    y: Any = None
    width: Any = None
    height: Any = None


class _Annotation(Record):
    label: Any = None
    coordinates: _Box | None = None


class _Image(Record):
    # Apple's own tools and examples spell these keys in more than one way.
    image: Any = None
    imagefilename: Any = None
    imageURL: Any = None
    annotations: list[_Annotation] | None = None
    annotation: list[_Annotation] | None = None


_DECODER = msgspec.json.Decoder(list[_Image])


def parse(batch: LabelBatch) -> Rows:
    entries = decode(batch.contents[0], _DECODER, "Create ML")
    groups = [image.annotations or image.annotation or [] for image in entries]
    found = [annotation for group in groups for annotation in group]
    boxes = [annotation.coordinates or _Box() for annotation in found]
    cxcywh = attributes_of(boxes, "x", "y", "width", "height")
    images = Images.of([str(i.image or i.imagefilename or i.imageURL) for i in entries])
    classes = Classes.named(labels([annotation.label for annotation in found]))
    corners, counts = outlines.from_centres(cxcywh), [*map(len, groups)]
    return Rows(corners, classes, *owners(counts), images, convention="cxcywh")
