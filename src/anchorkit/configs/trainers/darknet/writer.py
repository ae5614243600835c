"""Puts anchors into a cfg, with the num, mask, classes and filters that go with them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from anchorkit.configs.config import Config
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import literal, rewrite
from anchorkit.configs.trainers.darknet.heads import DEFAULT_CLASSES, HeadSection, find_heads
from anchorkit.configs.trainers.darknet.sections import Section, parse_sections


def write(source: ConfigText, config: Config) -> ConfigText:
    sections = parse_sections(source)
    heads = find_heads(sections)
    if config.classes and config.classes != heads[-1].classes:
        heads = [_with_classes(head, config.classes) for head in heads]
    heads.sort(key=lambda head: head.stride)
    width, height = config.input_size
    splices = [*_set(sections[0], "width", [width]), *_set(sections[0], "height", [height])]
    for head, mask in zip(heads, config.detector.anchors.masks, strict=True):
        splices += _head_splices(head, mask, config)
    return source.spliced(splices)


def _with_classes(head: HeadSection, classes: int) -> HeadSection:
    """Raises ConfigError if more than `classes` and `filters` would have to change."""
    for key in ("tree", "counters_per_class"):
        if option := head.section.get(key):
            raise option.error(f"{key}= depends on the classes; set it and classes={classes} first")
    if head.convolution is None:
        raise head.section.title.error(
            f"no convolution comes straight before this head; set classes={classes} and the "
            "filters that feed it by hand"
        )
    return replace(head, classes=classes)


def _head_splices(head: HeadSection, mask: tuple[int, ...], config: Config) -> Iterator[Splice]:
    section = head.section
    anchors = config.detector.anchors.wh_px
    anchors = anchors[list(mask)] if section.kind == "region" else anchors
    sides = (anchors / head.unit_px).ravel().tolist()
    if head.glued:
        pairs = (f"{literal(w)},{literal(h)}" for w, h in zip(sides[::2], sides[1::2], strict=True))
        yield Splice(head.listed.start, head.listed.end, ",  ".join(pairs))
    else:
        yield from rewrite(head.listed, sides)
    if len(anchors) != head.num:
        yield from _set(section, "num", [len(anchors)])
    if section.kind != "region" and (section.get("mask") or mask != tuple(range(len(anchors)))):
        yield from _set(section, "mask", mask)
    if head.classes != section.whole("classes", DEFAULT_CLASSES):
        yield from _set(section, "classes", [head.classes])
    if head.convolution:
        yield from _set(head.convolution, "filters", [head.filters_for(len(mask))])


def _set(section: Section, key: str, values: Sequence[int]) -> Iterator[Splice]:
    if option := section.get(key):
        yield from rewrite(option, list(values))
    else:
        line = f"{key}={','.join(map(str, values))}"
        yield section.title.source.lines_after(section.title.start, [line])
