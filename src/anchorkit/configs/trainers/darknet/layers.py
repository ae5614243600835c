"""A cfg's sections as a network: strides, heads and cost, and how to drop a head.

Darknet drops all blanks, and a key's first copy wins.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from anchorkit.configs.network import Flops, Layers, Outputs, Strides, Variant, feeding_only
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import MAX_ANCHORS, MAX_NUMBER, Node, comma_list
from anchorkit.configs.trainer import Command
from anchorkit.errors import ConfigError

# Darknet has no trailing comments, but its number parsers stop at one, to the same effect.
_LINE = re.compile(
    r"(?<![^\r\n])[ \t]*(?:(?P<title>\[[^\r\n]*)|(?P<key>[^\s#;=][^\r\n=]*)=(?P<value>[^\r\n#;]*))"
)

_HEADS = {"yolo", "Gaussian_yolo", "region"}
_CONVOLUTIONS = {"convolutional", "conv"}
_POOLS = {"maxpool", "max", "local_avgpool", "local_avg"}
_STRIDED = {*_CONVOLUTIONS, *_POOLS, "crnn", "conv_lstm", "local"}
_POOLED_WHOLE = {"avgpool", "avg", "connected", "conn", "implicit", "implicit_add", "implicit_mul"}
_SAME_CHANNELS = {
    *("activation", "batchnorm", "control_channels", "dropout", "shift_channels", "shortcut"),
    *_HEADS,
}
_KNOWN = {
    *_STRIDED,
    *_POOLED_WHOLE,
    *_SAME_CHANNELS,
    *("route", "scale_channels", "sam", "reorg", "reorg3d"),
    *("contrastive", "cost", "crop", "detection", "empty", "gru", "history", "l2norm", "logistic"),
    *("lrn", "lstm", "normalization", "rnn", "silence", "soft", "softmax"),
}
_GROWING = re.compile("upsample|deconv|transpose")
# Nearly every backbone gets this coarse. One that seems not to has a step that went unseen.
_USUAL_BACKBONE_STRIDE = 32
DEFAULT_CLASSES = 20
_ABSENT_SIDE = 0.5
_MAX_HEADS = 32
# The data loader reads these from the last layer alone. With Darknet's defaults.
_LOADER_KEYS = {"jitter": ".2", "resize": "1", "random": "0", "max": "200"}
_OTHER_REFERENCES = ("share_index", "embedding_layer", "yolo_layer")
_SECTION = re.compile(
    r"""\[[^\r\n]*
    (?: (?:\s*[#;][^\r\n]*(?![^\r\n]))* \s*[^\s\[#;][^\r\n]*(?![^\r\n]) )*
    (?:\s*[\r\n])?""",
    re.VERBOSE,
)
_UNCOUNTED = {"crnn", "conv_lstm", "local", "connected", "conn", "deconvolutional", "deconv"}


@dataclass(eq=False)
class Section:
    kind: str
    title: Node
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)

    def get(self, key: str) -> Node | None:
        """The option as a list of comma-separated items."""
        span = self.spans.get(key)
        return comma_list(self.title.source, *span) if span else None

    def need(self, key: str) -> Node:
        if found := self.get(key):
            return found
        raise self.title.error(f"[{self.kind}] has no {key}=")

    def first(self, key: str) -> Node | None:
        found = self.get(key)
        return found and found.value[0]

    def number(self, key: str, default: float) -> float:
        found = self.first(key)
        return found.number(0) if found else default

    def whole(self, key: str, default: int, minimum: float = 1) -> int:
        found = self.first(key)
        return found.whole(minimum) if found else default

    def is_on(self, key: str) -> bool:
        return self.number(key, 0) >= 1


def _parse_sections(source: ConfigText) -> list[Section]:
    """[net], then the layers."""
    sections: list[Section] = []
    for line in _LINE.finditer(source.text):
        if line["title"]:
            title = Node("".join(line["title"].split()), source, *line.span("title"))
            if not re.fullmatch(r"\[[\w-]+\]", title.value):
                raise title.unexpected("a [section] alone on its line, as Darknet needs it")
            sections.append(Section(title.value[1:-1], title))
        elif sections and line["value"].strip():
            sections[-1].spans.setdefault("".join(line["key"].split()), line.span("value"))
    if sections[0].kind not in ("net", "network"):
        raise sections[0].title.unexpected("[net] as the first section")
    return sections


class _Output(NamedTuple):
    """A layer's output. `stride` is 0 where it has no grid; `convolution` sets its channels."""

    stride: float
    convolution: Section | None = None


def _layer_outputs(layers: list[Section]) -> list[_Output]:
    outputs: list[_Output] = []
    for layer in layers:
        output = _output(layer, outputs)
        if output.stride > MAX_NUMBER:
            raise layer.title.error("the strides so far leave no cell of any input")
        outputs.append(output)
    unseen = [layer for layer in layers if _is_unknown(layer) and not layer.get("stride")]
    is_too_fine = max((output.stride for output in outputs), default=0) < _USUAL_BACKBONE_STRIDE
    if unseen and (is_too_fine or unseen[0] is layers[0]):
        raise unseen[0].title.error(
            f"[{unseen[0].kind}] is not one of Darknet's sections, and it may shrink the grid; add "
            "stride=2 to it if it halves the grid, or stride=1 if it keeps it"
        )
    return outputs


def _references(layer: Section, index: int) -> list[tuple[Node, int]]:
    """Each item that names an earlier layer, and that layer's number."""
    option = layer.get("layers" if layer.kind == "route" else "from")
    return [(item, _number(item, index)) for item in (option.value if option else ())]


def _is_unknown(layer: Section) -> bool:
    return not (layer.kind in _KNOWN or _GROWING.search(layer.kind))


def _output(layer: Section, earlier: list[_Output]) -> _Output:
    previous = earlier[-1] if earlier else _Output(1)
    kind = layer.kind
    # A fork's own section, such as [depthwise], states its stride as a convolution does.
    if kind in _STRIDED or _is_unknown(layer):
        convolution = layer if kind in _CONVOLUTIONS else None
        return _Output(previous.stride * _step(layer), convolution)
    if kind == "route":
        return _route(layer, earlier)
    if kind in ("scale_channels", "sam"):
        return _Output(earlier[_number(layer.need("from").value[0], len(earlier))].stride)
    if _GROWING.search(kind):
        step = layer.whole("stride", 2 if "upsample" in kind else 1, -MAX_NUMBER) or 1
        return _Output(previous.stride / step if step > 0 else previous.stride * -step)
    if kind in ("reorg", "reorg3d"):
        # With Darknet's default of 1 the layer would do nothing. YOLOR's bare [reorg] halves.
        step = layer.whole("stride", 2)
        return _Output(previous.stride / step if layer.is_on("reverse") else previous.stride * step)
    if kind in _POOLED_WHOLE:
        return _Output(0)
    return previous if kind in _SAME_CHANNELS else _Output(previous.stride)


def _step(layer: Section) -> int:
    if layer.is_on("maxpool_depth"):
        return 1
    stride = layer.whole("stride", 1)
    step = layer.whole("stride_x", stride)
    if step != layer.whole("stride_y", stride):
        raise layer.title.error("stride_x and stride_y differ; only square cells are supported")
    return step


def _route(layer: Section, earlier: list[_Output]) -> _Output:
    option = layer.need("layers")
    joined = [earlier[_number(item, len(earlier))] for item in option.value]
    if len({output.stride for output in joined}) > 1:
        strides = " and ".join(f"{output.stride:g}" for output in joined)
        raise option.error(f"this route joins layers of strides {strides}; expected one stride")
    is_whole_layer = len(joined) == 1 and layer.whole("groups", 1) == 1
    return joined[0] if is_whole_layer else _Output(joined[0].stride)


def _number(item: Node, n_earlier: int) -> int:
    index = item.whole(-MAX_NUMBER)
    if not -n_earlier <= index < n_earlier:
        raise item.unexpected(f"one of the {n_earlier} layers before this one")
    return index % n_earlier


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


class CfgLayers(Layers):
    """A parsed cfg. `heads` are by layer number, and so in the file's order."""

    def __init__(self, source: ConfigText) -> None:
        self.net, *self.layers = _parse_sections(source)
        self.outputs = _layer_outputs(self.layers)
        self.heads = {
            index: _head(layer, *self.outputs[index])
            for index, layer in enumerate(self.layers)
            if layer.kind in _HEADS
        }
        if not self.heads:
            raise ConfigError(
                f"{source.path}: no [yolo], [Gaussian_yolo] or [region] section, so this model "
                "has no anchors (a classifier, or anchor-free like YOLOv1)"
            )
        if len(self.heads) > _MAX_HEADS:
            raise self.layers[max(self.heads)].title.error(f"over {_MAX_HEADS} heads")
        super().__init__(source, tuple(sorted(head.stride for head in self.heads.values())))

    @cached_property
    def sources(self) -> list[list[int]]:
        """For each layer, the numbers of the layers that it reads. The image is -1."""
        return [
            ([] if layer.kind == "route" or layer.kind.startswith("implicit") else [index - 1])
            + [number for _, number in _references(layer, index)]
            for index, layer in enumerate(self.layers)
        ]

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
            if _is_unknown(layer) or any(map(layer.get, _OTHER_REFERENCES)):
                line = self.source.line(layer.title.start)
                reason = f"[{layer.kind}] on line {line} may depend on the layer numbers"
                raise self.refusal(strides, reason)
        return _Variant(self, removed)


class _Variant(Variant):
    def __init__(self, cfg: CfgLayers, removed: set[int]) -> None:
        self.cfg, self.removed = cfg, removed
        self.kept = [index for index in range(len(cfg.layers)) if index not in removed]
        self.size_multiple = round(max(cfg.outputs[index].stride for index in self.kept))
        first = min((i for i in removed if cfg.layers[i].kind in _CONVOLUTIONS), default=None)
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

    def flops(self, outputs: Outputs) -> Flops | None:
        cfg = self.cfg
        filters = {
            head.convolution: outputs.anchors
            * (head.filters_for(1) - head.classes + outputs.classes)
            for head in cfg.heads.values()
        }
        channels, total = {-1: cfg.net.whole("channels", 3)}, 0.0
        for index in self.kept:
            layer, stride = cfg.layers[index], cfg.outputs[index].stride
            if layer.kind in _UNCOUNTED or _is_unknown(layer):
                return None
            inputs = [channels[source] for source in cfg.sources[index]] or [0]
            c1, size = inputs[0], layer.whole("size", 1)
            # The cost of one cell, as Darknet counts its BFLOPs.
            c2, cost = c1, 0.0
            if layer.kind in _CONVOLUTIONS:
                c2 = filters.get(layer) or layer.whole("filters", 1)
                cost = 2 * c1 * c2 * size**2 / layer.whole("groups", 1)
            elif layer.kind in ("maxpool", "max"):
                c2 = layer.whole("out_channels", 1) if layer.is_on("maxpool_depth") else c1
                cost = c2 * size**2
            elif layer.kind == "route":
                c2 = sum(inputs) // layer.whole("groups", 1)
            elif layer.kind in ("reorg", "reorg3d"):
                before = cfg.outputs[index - 1].stride if index else 1
                c2 = round(c1 * (stride / (before or 1)) ** 2)
            channels[index] = c2
            # After a global pool there is one cell, whatever the input.
            total += cost / stride**2 if stride else 0
        return Flops(total)

    def text(self) -> ConfigText:
        source = self.cfg.source
        removals = (_removal(self.cfg.layers[index]) for index in self.removed)
        return source.spliced([*removals, *self._renumbered(), *self._loader_settings()])

    def _renumbered(self) -> Iterator[Splice]:
        """A reference stays relative or absolute, as it was written."""
        numbers = {old: new for new, old in enumerate(self.kept)}
        for index in self.kept:
            for item, source in _references(self.cfg.layers[index], index):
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
