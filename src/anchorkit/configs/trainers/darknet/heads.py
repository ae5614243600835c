"""A cfg's [yolo], [Gaussian_yolo] and [region] sections, and their problems."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from anchorkit.configs.problems import mask_problems
from anchorkit.configs.syntax.tree import MAX_ANCHORS, MAX_NUMBER, Node
from anchorkit.configs.trainers.darknet.graph import HEADS, layer_outputs
from anchorkit.configs.trainers.darknet.sections import Section
from anchorkit.errors import ConfigError, Problem

DEFAULT_CLASSES = 20

_ABSENT_SIDE = 0.5
_MAX_HEADS = 32


@dataclass(frozen=True)
class HeadSection:
    """`listed` is the anchors= option, `sides` its numbers in the file's unit."""

    section: Section
    stride: int
    convolution: Section | None
    listed: Node
    sides: list[float]
    num: int
    mask: list[int]
    classes: int

    @property
    def unit_px(self) -> int:
        return self.stride if self.section.kind == "region" else 1

    @property
    def glued(self) -> list[Node]:
        """Items that hold several numbers with only blanks between them."""
        return [item for item in self.listed.value if len(item.text.split()) > 1]

    def anchor_px(self, index: int) -> tuple[float, float]:
        sides = self.sides[2 * index : 2 * index + 2] if index >= 0 else []
        w, h, *_ = *sides, _ABSENT_SIDE, _ABSENT_SIDE
        return w * self.unit_px or 1.0, h * self.unit_px or 1.0

    def filters_for(self, n_anchors: int) -> int:
        kind = self.section.kind
        coords = {"yolo": 4, "Gaussian_yolo": 8}.get(kind) or self.section.whole("coords", 4)
        return n_anchors * (coords + 1 + self.classes)


def find_heads(sections: list[Section]) -> list[HeadSection]:
    """In the file's order."""
    layers = sections[1:]
    heads = [
        _head(layer, *output)
        for layer, output in zip(layers, layer_outputs(layers), strict=True)
        if layer.kind in HEADS
    ]
    if not heads:
        raise ConfigError(
            f"{sections[0].title.source.path}: no [yolo], [Gaussian_yolo] or [region] section, so "
            "this model has no anchors (a classifier, or anchor-free like YOLOv1)"
        )
    if len(heads) > _MAX_HEADS:
        raise heads[-1].section.title.error(f"over {_MAX_HEADS} heads")
    return heads


def _head(section: Section, stride: float, convolution: Section | None) -> HeadSection:
    if stride < 1 or stride % 1:
        raise section.title.error(
            f"the layers give this head a stride of {stride:g}; expected whole pixels"
        )
    listed = section.need("anchors")
    if listed.value[-1].value == "":
        listed.value.pop()
    num = section.whole("num", 1)
    mask = None if section.kind == "region" else section.get("mask")
    if max(num, len(mask.value) if mask else 0) > MAX_ANCHORS:
        raise section.title.error(f"over {MAX_ANCHORS:,} anchors")
    indices = [item.whole(-MAX_NUMBER) for item in mask.value] if mask else list(range(num))
    classes = section.whole("classes", DEFAULT_CLASSES)
    head = HeadSection(
        section, int(stride), convolution, listed, listed.sides(), num, indices, classes
    )
    # With no mask the count is num, unless the list and the filters agree that num is wrong.
    n_listed = len(head.sides) // 2
    if not mask and convolution and convolution.whole("filters", 1) == head.filters_for(n_listed):
        return replace(head, mask=list(range(n_listed)))
    return head


def head_problems(heads: list[HeadSection]) -> Iterator[Problem]:
    for head in heads:
        yield from _list_problems(head)
        yield from _filters_problems(head)
    first = heads[0]
    if first.section.kind != "region":
        n_anchors = min(first.num, len(first.sides) // 2)
        place = first.section.get("mask") or first.section.title
        yield from mask_problems(n_anchors, [head.mask for head in heads], place.problem)
        if other := next((head for head in heads if head.sides != first.sides), None):
            line = first.listed.source.line(first.listed.start)
            yield other.listed.problem(
                "lists_differ", f"anchors= differs from the list on line {line}"
            )
    if other := next((head for head in heads if head.classes != first.classes), None):
        yield (other.section.get("classes") or other.section.title).problem(
            "classes_differ",
            f"classes={other.classes}, but {first.classes} in the first head; set them all alike",
        )


def _list_problems(head: HeadSection) -> Iterator[Problem]:
    section = head.section
    if head.glued:
        item = head.glued[0]
        yield item.problem(
            "missing_comma",
            f"no comma in {item.text!r}: Darknet reads {item.value:g} and shifts every later pair",
        )
    n_meant = sum(len(item.text.split()) for item in head.listed.value)
    if n_meant != 2 * head.num:
        num = section.get("num")
        yield (num or section.title).problem(
            "num_mismatch",
            f"num is {head.num if num else 'missing'}, but {n_meant / 2:g} anchors are listed",
        )
    outside = [index for index in head.mask if not 0 <= index < head.num]
    if outside and (mask := section.get("mask")):
        yield mask.problem(
            "mask_out_of_range",
            f"mask indices {outside} are not from 0 to num - 1 = {head.num - 1}",
        )


def _filters_problems(head: HeadSection) -> Iterator[Problem]:
    needed, convolution = head.filters_for(len(head.mask)), head.convolution
    if convolution and (filters := convolution.whole("filters", 1)) != needed:
        yield (convolution.get("filters") or convolution.title).problem(
            "filters_mismatch",
            f"filters={filters}, but {len(head.mask)} anchors and {head.classes} classes need "
            f"{needed}; Darknet stops on this",
        )
