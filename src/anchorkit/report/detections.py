"""A model's detections, as blocks and as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from anchorkit.detector.anchors import pairs
from anchorkit.report.blocks import Block, Table, Text, counted, input_words, name
from anchorkit.report.json import Payload

if TYPE_CHECKING:
    from anchorkit.inference import DetectionRun

_HEADER = ["class", "confidence", "x1", "y1", "x2", "y2"]


def run_blocks(run: DetectionRun, shows_layout: bool) -> Iterator[Block]:
    """The layout is of use to someone who decodes a board's outputs in their own program."""
    for index, found in enumerate(run.found):
        where = name(str(found.image)) if found.image else f"Image {index}, in input pixels"
        size = f" ({pairs([found.image_wh], 'x')})" if found.image_wh else ""
        yield Text(f"{where}{size}: {counted(len(found.detections), 'detection')}", "lead")
        rows = [
            [name(run.class_names[class_id]), f"{confidence:.3f}", *(f"{x:.1f}" for x in xyxy)]
            for class_id, confidence, xyxy in found.detections.rows()
        ]
        if rows:
            yield Table("", _HEADER, rows)
    if shows_layout:
        reading = f"layout={run.layout!r}, activated={run.activated!r}"
        yield Text(f"Read as {reading}, for {input_words(run.input_size, run.resize)}.", "aside")
    yield from (Text(f"Assumed: {sentence}", "aside") for sentence in run.assumptions)
    if run.drawn:
        where = str(run.drawn[0] if len(run.drawn) == 1 else run.drawn[0].parent)
        yield Text(f"Drew {counted(len(run.drawn), 'image')}: {where}")


def run_payload(run: DetectionRun) -> Payload:
    images = [
        {
            "path": found.image,
            "size": found.image_wh,
            "detections": [
                {"class_id": i, "name": run.class_names[i], "confidence": score, "xyxy": xyxy}
                for i, score, xyxy in found.detections.rows()
            ],
        }
        for found in run.found
    ]
    return {
        "images": images,
        "input_size": run.input_size,
        "resize": run.resize,
        "layout": run.layout,
        "activated": run.activated,
        "assumptions": run.assumptions,
        "problems": run.problems,
        "drawn": run.drawn,
    }
