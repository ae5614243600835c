"""The model YAML that YOLOv5, YOLOv7 and Ultralytics share: its input, and changes of its levels.

`layers` parses the rows, `strides` solves for their strides, `costs` counts their operations, and
`stock` has the stock models. Pretrained weights load by layer number, so when levels are dropped or
added, only the detection layer ever gets another number.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from anchorkit.configs.config import Config
from anchorkit.configs.description import whole_cells
from anchorkit.configs.network import (
    Flops,
    Layers,
    Outputs,
    Strides,
    Variant,
    feeding,
    feeding_only,
)
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import Node, literal, rewrite
from anchorkit.configs.syntax.yaml_tree import flow_text, insert_before, remove_items, replace_item
from anchorkit.configs.trainers.model_yaml.costs import count_flops, takes_channels
from anchorkit.configs.trainers.model_yaml.layers import IMAGE, Layer, LayerGraph, parse_layers
from anchorkit.configs.trainers.model_yaml.strides import Solution, Solver
from anchorkit.detector.anchors import level_name
from anchorkit.errors import ConfigError
from anchorkit.geometry.placement import MAX_SIDE_PX, Resize

# Stands where a layer was dropped, so that the layers after it keep their numbers.
_PLACEHOLDER = "nn.Identity"
_FINEST_STRIDE = 4
_TIED_TO_FINEST = ("Segment", "Segment26", "ISegment", "IBin", "IKeypoint")
# Training and validation pad images to a multiple of this, or of the coarsest level if it is more.
_PADDED_TO = 32
_SIZE_IN_COMMENT = r"(\d{1,6})(?: \(input (\d{1,6})x(\d{1,6})\))?(?:, resize (stretch|none))?"


class Input(NamedTuple):
    """A model's input. The format has no key for it. `because` says where the size comes from."""

    size_wh: tuple[int, int] = (640, 640)
    resize: Resize = "letterbox"
    because: str = "the usual size"

    def of_run(self, size: Node | None, stride: int) -> Input:
        """With the size in a run's settings, if they have one."""
        if size is None:
            return self
        if (side := size.whole()) > MAX_SIDE_PX:
            raise size.unexpected(f"{MAX_SIDE_PX:,} or less")
        return Input((whole_cells(side, stride),) * 2, self.resize, f"as in {size.source.path}")


def recorded_input(graph: LayerGraph, stride: int) -> Input | None:
    """What the comment of `written` says, rounded up to whole cells of `stride`."""
    if not (match := re.search(_size_comment(graph) + _SIZE_IN_COMMENT, graph.model.source.text)):
        return None
    side = int(match[1])
    w, h = int(match[2] or side), int(match[3] or side)
    # A user who edits only the flag means a square of that size.
    w, h = (w, h) if max(w, h) == side else (side, side)
    size_wh = whole_cells(w, stride), whole_cells(h, stride)
    return Input(size_wh, cast(Resize, match[4] or "letterbox"), "as the comment in the file says")


def written(graph: LayerGraph, splices: list[Splice], config: Config, own: Input) -> ConfigText:
    """The file after `splices`, with the classes of `config` and a comment that records its input.

    A new comment goes above the anchors, or else the first key. `own` is the file's present input.
    """
    if config.classes:
        splices = [*splices, *rewrite(graph.classes(), config.classes)]
    source, lead = graph.model.source.spliced(splices), _size_comment(graph)
    is_as_read = source.text == config.require_file().source.text
    if is_as_read and (config.input_size, config.resize) == (own.size_wh, own.resize):
        return source
    w, h = config.input_size
    # The flag takes the longer side, so a size that is not square is also written out.
    comment = f"{lead}{max(w, h)}" + f" (input {w}x{h})" * (w != h)
    comment += f", resize {config.resize}" * (config.resize != "letterbox")
    present = re.finditer(lead + _SIZE_IN_COMMENT, source.text)
    if updates := [Splice(*match.span(), comment) for match in present]:
        return source.spliced(updates)
    edited = parse_layers(source)
    below = edited.anchors or edited.model
    start = below.start - source.column(below.start)
    line = source.text[start : below.start]
    indent = line[: len(line) - len(line.lstrip(" "))]
    return source.spliced([Splice(start, start, indent + comment + source.newline)])


def _size_comment(graph: LayerGraph) -> str:
    return "# anchors for --img " if graph.anchors else "# made for imgsz="


class YamlLayers(Layers):
    """`solution` must hold the strides of the layers."""

    def __init__(self, graph: LayerGraph, solution: Solution) -> None:
        super().__init__(graph.model.source, tuple(sorted(solution.of_levels)))
        self.graph, self.solution = graph, solution

    def _variant(self, strides: Strides) -> Variant:
        if strides == self.strides:
            return _Variant(self, strides, self.graph, self.solution.of_layers)
        if reason := self._obstacle(strides):
            raise self.refusal(strides, reason)
        old = self.graph.detect
        in_file_order = zip(old.sources, self.solution.of_levels, strict=True)
        kept = [source for source, stride in in_file_order if stride in strides]
        is_finer, is_light = strides[0] < self.strides[0], self.graph.has_plain_head
        # A head with many weights keeps its number, and so them, unless new layers come before it.
        body = self._body_for(kept, shorten=is_finer or is_light)
        added = self._finer_level(strides, len(body)) if is_finer else []
        sources = (*(layer.index for layer in added[-1:]), *kept)
        detect = replace(old, index=len(body) + len(added), sources=sources)
        graph = replace(self.graph, layers=[*body, *added, detect], detect=detect)
        try:
            solved = Solver(graph, sources).solve()
        except ConfigError:
            solved = None
        if not solved or tuple(sorted(solved.of_levels)) != strides:
            raise self.refusal(strides, "the layers would no longer show the strides")
        fresh = [f"the new {level_name(strides[0])} layers"] if added else []
        if detect.index != old.index or sources[0] != old.sources[0]:
            why = (
                "as with any new number of classes" if is_light else "the head, which starts afresh"
            )
            fresh.append(f"{old.module}, {why}")
        exceptions = f" except {' and '.join(fresh)}" if fresh else ""
        advice = f"Pretrained weights still load into every layer{exceptions}."
        variant = _Variant(self, strides, graph, solved.of_layers, added, (advice,))
        if variant.size_multiple > max(_PADDED_TO, strides[-1]):
            raise self.refusal(
                strides,
                f"the backbone would still reach stride {variant.size_multiple}, but the trainer "
                "would no longer pad images to a multiple of that; start from a P5 model",
            )
        return variant

    def _obstacle(self, strides: Strides) -> str | None:
        graph, module = self.graph, self.graph.detect.module
        if not graph.has_stock_head:
            return f"the code of {module} is not known, and it may need these levels"
        if len(graph.detect.sources) > len(self.strides):
            return "trainers with auxiliary outputs have the number of levels in their code"
        if graph.detect is not graph.layers[-1]:
            return f"other layers follow {module}"
        if graph.layers[0].row is graph.layers[1].row:
            return "the backbone is a single module"
        if any(IMAGE in layer.sources for layer in graph.layers[1:]):
            return "the model reads two images"
        if module in _TIED_TO_FINEST and strides[0] != self.strides[0]:
            return f"{module} depends on the finest level"
        if strides[0] < min(self.strides[0], _FINEST_STRIDE):
            return f"no level is added below stride {_FINEST_STRIDE}"
        if strides[0] < self.strides[0] and self.solution.of_levels != list(self.strides):
            return f"{module} does not read the finest level first"
        return None

    def _body_for(self, kept: list[int], *, shorten: bool) -> list[Layer]:
        """The layers before the head, if it reads only the layers `kept`."""
        *body, detect = self.graph.layers
        spare = [layer.index for layer in body if layer.module == _PLACEHOLDER]
        unused = feeding_only([x.sources for x in body], [*detect.sources, *spare], kept)
        if shorten:
            body = body[: max(layer.index for layer in body if layer.index not in unused) + 1]
        return [_placeholder(layer) if layer.index in unused else layer for layer in body]

    def _finer_level(self, strides: Strides, first: int) -> list[Layer]:
        """Upsampling, a join with the backbone, and the finest level's block at half the width.

        `first` is the number of the first new layer.
        """
        output = self.graph.detect.sources[0]
        join, *block = self._block(strides, output)
        upsample = replace(join, module="nn.Upsample", arguments=["None", 2, "nearest"])
        added = [
            replace(upsample, index=first, sources=(output,)),
            replace(join, index=first + 1, sources=(first, self._backbone_output(strides))),
        ]
        numbers = {layer.index: first + 1 + i for i, layer in enumerate([join, *block])}
        for layer in block:
            if (arguments := _narrower(layer)) is None:
                reason = f"the arguments of {layer.module}, in the finest level, are not known"
                raise self.refusal(strides, reason)
            index, sources = numbers[layer.index], tuple(map(numbers.__getitem__, layer.sources))
            added.append(replace(layer, index=index, sources=sources, arguments=arguments))
        return added

    def _block(self, strides: Strides, output: int) -> list[Layer]:
        """The layers from the last join of the top-down path to `output`."""
        layers = self.graph.layers
        sources = [layer.sources for layer in layers]
        joins = [
            i
            for i in feeding(sources, [output])
            if layers[i].module == "Concat"
            and any(layers[source].module == "nn.Upsample" for source in sources[i])
        ]
        if not joins:
            raise self.refusal(strides, "the finest level has no nn.Upsample and Concat to copy")
        sources[max(joins)] = ()
        block = sorted(feeding(sources, [output]))
        if block[0] != max(joins):
            raise self.refusal(strides, "the finest level's block also reads other layers")
        return [layers[index] for index in block]

    def _backbone_output(self, strides: Strides) -> int:
        """The last layer of the finest stride which all of the later backbone goes through."""
        backbone = [layer for layer in self.graph.layers if layer.in_backbone]
        wanted, found = strides[0], None
        for layer, stride in zip(backbone, self.solution.of_layers, strict=False):
            if layer.step is None and not layer.is_block_variant():
                reason = f"the code of {layer.module} is not known, nor which layer has stride"
                raise self.refusal(strides, f"{reason} {wanted}")
            if stride > wanted:
                break
            later = backbone[layer.index + 1 :]
            if stride == wanted and all(min(x.sources) >= layer.index for x in later):
                found = layer.index
        if found is None:
            raise self.refusal(strides, f"the backbone has no layer of stride {wanted}")
        return found


@dataclass
class _Variant(Variant):
    """`graph` is that of `old` with the levels `strides`. `added` make a new finest level."""

    old: YamlLayers
    strides: Strides
    graph: LayerGraph
    layer_strides: list[float]
    added: Sequence[Layer] = ()
    advice: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.size_multiple = round(max(self.layer_strides))

    def flops(self, outputs: Outputs) -> Flops | None:
        return count_flops(self.graph, self.layer_strides, outputs)

    def text(self) -> ConfigText:
        source = self.old.source
        try:
            edited = source.spliced([*self._rows(), *self._levels()])
            found = parse_layers(edited).layers
        except ConfigError:
            found = []
        if list(map(_meaning, found)) != list(map(_meaning, self.graph.layers)):
            raise ConfigError(
                f"{source.path}: the layers cannot be edited as they are written; put each on a "
                "line of its own, with no YAML aliases"
            )
        return edited

    def _rows(self) -> Iterator[Splice]:
        old, n_kept = self.old.graph, self.graph.detect.index - len(self.added)
        for before, after in zip(old.layers[:n_kept], self.graph.layers, strict=False):
            if _meaning(before) != _meaning(after):
                yield replace_item(before.row, _row_text(after), "dropped; keeps the layer numbers")
        removed = [layer.row for layer in old.layers[n_kept:-1]]
        for part in old.parts:
            yield from remove_items(part, {i for i, row in enumerate(part.value) if row in removed})
        if self.added:
            note = f"{self.added[-1].index} ({level_name(self.strides[0])})"
            rows = [(_row_text(x), note if x is self.added[-1] else "") for x in self.added]
            yield insert_before(old.model.need("head"), old.detect.row, rows)

    def _levels(self) -> Iterator[Splice]:
        """The head's inputs, the comment that names them, and their rows of anchors."""
        old = self.old.graph
        dropped = {i for i, s in enumerate(self.old.solution.of_levels) if s not in self.strides}
        inputs = old.detect.row.value[0]
        if self.added or inputs.plain() != list(old.detect.sources):
            yield Splice(inputs.start, inputs.end, literal(list(self.graph.detect.sources)))
        else:
            yield from remove_items(inputs, dropped)
        if comment := old.levels_in_comment():
            names = (level_name(stride).split("/")[0] for stride in self.strides)
            yield Splice(*comment.span(1), ", ".join(names))
        if rows := old.anchor_rows:
            yield from remove_items(rows, dropped)
            if self.added:
                # A copy of the first row has the same spacing.
                first = rows.value[0]
                is_one_line = first.style == "flow" and len(first.text.splitlines()) == 1
                text = first.text if is_one_line else literal(first.plain())
                yield insert_before(rows, first, [(text, level_name(self.strides[0]))])


def _placeholder(layer: Layer) -> Layer:
    return replace(layer, sources=(layer.index - 1,), repeats=1, module=_PLACEHOLDER, arguments=[])


def _narrower(layer: Layer) -> list[Any] | None:
    """Its arguments at half the channels. None if their meaning is not known."""
    # A2C2f needs a multiple of 64 channels, which half of a nano model's are not.
    if layer.module in ("Concat", "A2C2f"):
        return layer.arguments
    channels, rest = layer.argument(0), layer.arguments[1:]
    is_simple = layer.is_block_variant() and all(isinstance(value, bool) for value in rest)
    is_known = type(channels) is int and (takes_channels(layer) or is_simple)
    return [channels // 2, *rest] if is_known else None


def _row_text(layer: Layer) -> str:
    sources = [-1 if source == layer.index - 1 else source for source in layer.sources]
    listed = sources if len(sources) > 1 else sources[0]
    return flow_text([listed, layer.repeats, layer.module, layer.arguments])


def _meaning(layer: Layer) -> tuple[object, ...]:
    # The detection layer's arguments may hold the rows of anchors.
    arguments = [value for value in layer.arguments if not isinstance(value, list)]
    return layer.sources, layer.repeats, layer.module, repr(arguments)
