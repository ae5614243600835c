"""A model YAML with levels dropped, or a finer one added.

Pretrained weights load by layer number, so only the detection layer ever gets another number.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from anchorkit.configs.network import Layers, Outputs, Strides, Variant, feeding_only
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.trainers.yolov5.costs import flops_per_pixel
from anchorkit.configs.trainers.yolov5.finer_level import CannotAddError, finer_level
from anchorkit.configs.trainers.yolov5.graph import DetectLevels
from anchorkit.configs.trainers.yolov5.layer_writer import PLACEHOLDER, LevelChange, write_layers
from anchorkit.configs.trainers.yolov5.layers import (
    IMAGE,
    PLAIN_HEADS,
    STOCK_HEADS,
    Layer,
    LayerGraph,
)
from anchorkit.configs.trainers.yolov5.strides import solve_strides
from anchorkit.detector.anchors import level_name
from anchorkit.errors import ConfigError

_FINEST_STRIDE = 4
# train.py and val.py pad images to a multiple of this, or of the coarsest level if that is more.
_PADDED_TO = 32


@dataclass
class _Variant(Variant):
    graph: LayerGraph
    layer_strides: list[float]
    change: LevelChange | None = None

    def __post_init__(self) -> None:
        self.size_multiple = round(max(self.layer_strides))

    def flops_per_pixel(self, outputs: Outputs) -> float | None:
        return flops_per_pixel(self.graph, self.layer_strides, outputs)

    def text(self) -> ConfigText:
        return write_layers(self.change, self.graph) if self.change else self.graph.model.source


class YamlLayers(Layers):
    def __init__(self, graph: LayerGraph, levels: DetectLevels) -> None:
        """`levels` must hold the strides of the layers."""
        super().__init__(graph.model.source, tuple(sorted(levels.strides)))
        self._graph, self._in_file_order = graph, levels.strides
        self._layer_strides = levels.layer_strides or []

    def _variant(self, strides: Strides) -> Variant:
        if strides == self.strides:
            return _Variant(self._graph, self._layer_strides)
        if reason := self._obstacle(strides):
            raise self.refusal(strides, reason)
        try:
            change, graph = self._changed(strides)
        except CannotAddError as error:
            raise self.refusal(strides, str(error)) from None
        try:
            solved = solve_strides(graph, graph.detect.sources[: len(strides)])
        except ConfigError:
            solved = None
        if not solved or tuple(sorted(solved.of_levels)) != strides:
            raise self.refusal(strides, "the layers would no longer show the strides")
        variant = _Variant(graph, solved.of_layers, change)
        if variant.size_multiple > max(_PADDED_TO, strides[-1]):
            raise self.refusal(
                strides,
                f"the backbone would still reach stride {variant.size_multiple}, but the trainer "
                "would no longer pad images to a multiple of that; start from a P5 model",
            )
        variant.advice = (_weights_advice(change, graph),)
        return variant

    def _obstacle(self, strides: Strides) -> str | None:
        graph, module = self._graph, self._graph.detect.module
        if module not in (("Detect",) if graph.is_anchor_free else STOCK_HEADS):
            return f"the code of {module} is not known, and it may need these levels"
        if len(graph.detect.sources) > len(self.strides):
            return "trainers with auxiliary outputs have the number of levels in their code"
        if graph.detect is not graph.layers[-1]:
            return f"other layers follow {module}"
        if graph.layers[0].row is graph.layers[1].row:
            return "the backbone is a single module"
        if any(IMAGE in layer.sources for layer in graph.layers[1:]):
            return "the model reads two images"
        if module not in PLAIN_HEADS and strides[0] != self.strides[0]:
            return f"{module} depends on the finest level"
        if strides[0] >= self.strides[0]:
            return None
        if strides[0] < _FINEST_STRIDE:
            return f"no level is added below stride {_FINEST_STRIDE}"
        if self._in_file_order != list(self.strides):
            return f"{module} does not read the finest level first"
        return None

    def _changed(self, strides: Strides) -> tuple[LevelChange, LayerGraph]:
        old = self._graph
        dropped = {i for i, stride in enumerate(self._in_file_order) if stride not in strides}
        kept = [s for i, s in enumerate(old.detect.sources) if i not in dropped]
        body = old.layers[:-1]
        spare = [layer.index for layer in body if layer.module == PLACEHOLDER]
        unused = feeding_only([x.sources for x in body], [*old.detect.sources, *spare], kept)
        if old.detect.module in PLAIN_HEADS:
            # Other heads have weights worth keeping, such as Segment's prototype masks.
            body = body[: max(layer.index for layer in body if layer.index not in unused) + 1]
        layers = [_placeholder(layer) if layer.index in unused else layer for layer in body]
        added = []
        if strides[0] < self.strides[0]:
            added = finer_level(old, self._layer_strides, len(layers))
            kept.insert(0, added[-1].index)
        detect = replace(old.detect, index=len(layers) + len(added), sources=tuple(kept))
        change = LevelChange(old, strides, dropped, added)
        return change, replace(old, layers=[*layers, *added, detect], detect=detect)


def _placeholder(layer: Layer) -> Layer:
    return replace(layer, sources=(layer.index - 1,), repeats=1, module=PLACEHOLDER, arguments=[])


def _weights_advice(change: LevelChange, graph: LayerGraph) -> str:
    old, new = change.old.detect, graph.detect
    fresh = []
    if change.added:
        fresh.append(f"the new {level_name(change.strides[0])} layers")
    if new.index != old.index or new.sources[0] != old.sources[0]:
        fresh.append(f"{new.module}, as with any new number of classes")
    if not fresh:
        return "Pretrained weights still load into every layer."
    return f"Pretrained weights still load into every layer except {' and '.join(fresh)}."
