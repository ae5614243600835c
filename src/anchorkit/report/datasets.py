"""A dataset, as blocks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from anchorkit.report.blocks import Block, Table, Text, counted, name, percent

if TYPE_CHECKING:
    from anchorkit.datasets import Boxes, Summary

_MAX_CLASSES = 20
_MAX_IMAGE_SIZES = 3
_UNITS = {
    "pixels": ("px", ".1f"),
    "input_pixels": ("input px", ".1f"),
    "fractions": ("of the image", ".4f"),
}


def dataset_words(boxes: Boxes) -> str:
    return " ".join([f"{_contents(boxes)}.", *boxes.assumptions])


def summary_blocks(boxes: Boxes, summary: Summary) -> Iterator[Block]:
    yield Text(_contents(boxes), "lead")
    facts = [*boxes.assumptions, _image_words(summary)]
    if summary.images_without_boxes:
        facts.append(f"Without boxes: {counted(summary.images_without_boxes, 'image')}.")
    yield Text(" ".join(facts))

    unit, digits = _UNITS[summary.unit]
    spreads = [
        [f"width ({unit})", *(f"{value:{digits}}" for value in summary.width)],
        [f"height ({unit})", *(f"{value:{digits}}" for value in summary.height)],
        ["boxes per image", *(f"{value:,.0f}" for value in summary.boxes_per_image)],
    ]
    named = {0: "min", 0.5: "median", 1: "max"}
    yield Table("Boxes", ["", *(named.get(q, f"{q:.0%}") for q in summary.quantiles)], spreads)

    classes = sorted(summary.boxes_per_class.items(), key=lambda item: -item[1])
    rows = [[name(c), f"{n:,}", percent(n / summary.boxes)] for c, n in classes[:_MAX_CLASSES]]
    more = len(classes) - len(rows)
    note = f"And {more:,} more; --json lists them all." if more else ""
    yield Table("Classes", ["class", "boxes", "share"], rows, note=note)


def _contents(boxes: Boxes) -> str:
    return (
        f"{counted(len(boxes), 'box', 'boxes')} of "
        f"{counted(len(boxes.class_names), 'class', 'classes')} in "
        f"{counted(boxes.n_images, 'image')} ({boxes.format})"
    )


def _image_words(summary: Summary) -> str:
    parts = [f"{w}x{h} ({count:,})" for w, h, count in summary.image_sizes[:_MAX_IMAGE_SIZES]]
    if others := len(summary.image_sizes) - len(parts):
        parts.append(counted(others, "other size"))
    if summary.images_without_size:
        parts.append(f"unknown ({summary.images_without_size:,})")
    return f"Image sizes: {', '.join(parts)}."
