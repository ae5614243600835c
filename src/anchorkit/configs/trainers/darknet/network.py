"""A cfg with heads dropped, together with the layers that fed only them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from anchorkit.configs.network import Layers, Outputs, Strides, Variant, feeding_only
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.trainer import Command
from anchorkit.configs.trainers.darknet.costs import flops_per_cell
from anchorkit.configs.trainers.darknet.graph import (
    CONVOLUTIONS,
    Output,
    is_unknown,
    layer_outputs,
    layer_sources,
    references,
)
from anchorkit.configs.trainers.darknet.heads import HeadSection, find_heads
from anchorkit.configs.trainers.darknet.sections import Section, parse_sections

# The data loader reads these from the last layer alone. With Darknet's defaults.
_LOADER_KEYS = {"jitter": ".2", "resize": "1", "random": "0", "max": "200"}
_OTHER_REFERENCES = ("share_index", "embedding_layer", "yolo_layer")
_SECTION = re.compile(
    r"""\[[^\r\n]*
    (?: (?:\s*[#;][^\r\n]*(?![^\r\n]))* \s*[^\s\[#;][^\r\n]*(?![^\r\n]) )*
    (?:\s*[\r\n])?""",
    re.VERBOSE,
)


class CfgLayers(Layers):
    """The file is parsed only when something is asked."""

    @cached_property
    def sections(self) -> list[Section]:
        return parse_sections(self.source)

    @cached_property
    def layers(self) -> list[Section]:
        return self.sections[1:]

    @cached_property
    def outputs(self) -> list[Output]:
        return layer_outputs(self.layers)

    @cached_property
    def heads(self) -> dict[int, HeadSection]:
        """By layer number."""
        return {self.layers.index(head.section): head for head in find_heads(self.sections)}

    @cached_property
    def sources(self) -> list[list[int]]:
        return [layer_sources(layer, index) for index, layer in enumerate(self.layers)]

    def _variant(self, strides: Strides) -> Variant:
        if strides == self.strides:
            return _Variant(self, set())
        if strides[0] < self.strides[0]:
            raise self.refusal(strides, "a head can be dropped from a cfg, but not added")
        dropped = {index for index, head in self.heads.items() if head.stride not in strides}
        removed = feeding_only(self.sources, dropped, self.heads.keys() - dropped)
        if not dropped <= removed:
            raise self.refusal(strides, "other layers read the output of a head that would go")
        for layer in self.layers[min(removed) :]:
            if is_unknown(layer) or any(map(layer.get, _OTHER_REFERENCES)):
                line = self.source.line(layer.title.start)
                reason = f"[{layer.kind}] on line {line} may depend on the layer numbers"
                raise self.refusal(strides, reason)
        return _Variant(self, removed)


class _Variant(Variant):
    def __init__(self, cfg: CfgLayers, removed: set[int]) -> None:
        self.cfg, self.removed = cfg, removed
        self.kept = [index for index in range(len(cfg.layers)) if index not in removed]
        self.size_multiple = round(max(cfg.outputs[index].stride for index in self.kept))
        first = min((i for i in removed if cfg.layers[i].kind in CONVOLUTIONS), default=None)
        self.first_moved = first if first is not None and first < self.kept[-1] else None
        if self.first_moved is not None:
            self.advice = (
                "Darknet loads weights in order and checks nothing, so pretrained weights fit "
                f"only the first {first} layers now. Cut longer ones: ./darknet partial OLD.cfg "
                f"OLD.weights WEIGHTS.conv.{first} {first}",
            )

    def fit_weights(self, command: Command) -> Command:
        if (first := self.first_moved) is None:
            return command
        # Darknet's files of first layers are named for their number: yolov4.conv.137.
        stock = [row for row in command.stock_weights if int(row[1].rpartition(".")[2]) <= first]
        return replace(command, stock_weights=tuple(stock), other_weights=f"WEIGHTS.conv.{first}")

    def flops_per_pixel(self, outputs: Outputs) -> float | None:
        cfg = self.cfg
        filters = {
            head.convolution: outputs.anchors
            * (head.filters_for(1) - head.classes + outputs.classes)
            for head in cfg.heads.values()
            if head.convolution
        }
        costs = flops_per_cell(cfg.sections[0], cfg.layers, cfg.outputs, filters)
        total = 0.0
        for index in self.kept:
            cost, stride = costs[index], cfg.outputs[index].stride
            if cost is None:
                return None
            # After a global pool there is one cell, whatever the input.
            total += cost / stride**2 if stride else 0
        return total

    def text(self) -> ConfigText:
        source = self.cfg.source
        removals = (_removal(self.cfg.layers[index]) for index in self.removed)
        return source.spliced([*removals, *self._renumbered(), *self._loader_settings()])

    def _renumbered(self) -> Iterator[Splice]:
        """A reference stays relative or absolute, as it was written."""
        numbers = {old: new for new, old in enumerate(self.kept)}
        for index in self.kept:
            for item, source in references(self.cfg.layers[index], index):
                value = numbers[source] - (numbers[index] if item.value < 0 else 0)
                if value != item.value:
                    yield Splice(item.start, item.end, str(value))

    def _loader_settings(self) -> Iterator[Splice]:
        """The head that is now last takes them over, so that the augmentation stays the same."""
        heads = self.cfg.heads
        old, new = heads[max(heads)].section, heads[max(heads.keys() - self.removed)].section
        for key, default in _LOADER_KEYS.items():
            if old.number(key, float(default)) != new.number(key, float(default)):
                given, present = old.first(key), new.first(key)
                value = given.text if given else default
                if present:
                    yield Splice(present.start, present.end, value)
                else:
                    yield new.title.source.lines_after(new.title.start, [f"{key}={value}"])


def _removal(layer: Section) -> Splice:
    """Its lines and the blank ones that follow. Comments after its last option stay."""
    source, title = layer.title.source, layer.title
    lines = _SECTION.match(source.text, title.start)
    assert lines
    return Splice(title.start - source.column(title.start), lines.end(), "")
