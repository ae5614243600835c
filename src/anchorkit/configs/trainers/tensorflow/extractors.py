"""What the API's feature extractors give and take. Level n has the stride 2 ** n."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from anchorkit.configs.options import ReadOptions, whole_cells
from anchorkit.configs.syntax.proto_message import Message
from anchorkit.configs.syntax.text import Splice

_MAX_LEVEL = 12
_BACKBONE_TOP = 5
_SIX_LAYERS = range(4, 10)
# For each kind: its levels, and whether `num_layers` can take the coarse ones away.
_SSD_KINDS = {
    r"ssd_(mobilenet_v[12](_keras)?|inception_v2|pnasnet|resnet\d+_v1_ppn)": (_SIX_LAYERS, True),
    r"ssd_(mobilenet_(v3_\w+|edgetpu|v1_ppn)|mobiledet_\w+)": (_SIX_LAYERS, False),
    r"ssd_inception_v3": (range(3, 9), True),
    r"ssd_spaghettinet|embedded_ssd_mobilenet_v1": (range(4, 9), False),
    r"ssd_mobilenet_v2_mnasfpn": (range(3, 7), False),
}


@dataclass(frozen=True)
class Extractor:
    """The network under the anchors.

    Attributes:
        usual: The levels that a stock generator has with it.
        possible: The levels that the config can ask of it. None if it is not one of the API's.
        pyramid: The message that sets its first and last level, if it has one.
        has_num_layers: That field sets the number of its levels.
        pad_multiple: It pads its input to this multiple, unknown to the generator.
    """

    message: Message
    kind: str
    levels: range
    usual: range
    possible: range | None
    pyramid: Message | None = None
    has_num_layers: bool = False
    pad_multiple: int = 1

    def can_have(self, levels: range) -> bool:
        if self.possible is None or levels == self.levels:
            return True
        is_inside = levels[0] in self.possible and levels[-1] in self.possible
        if self.pyramid is not None:
            return is_inside and levels[0] <= _BACKBONE_TOP
        return is_inside and self.has_num_layers and levels[0] == self.levels[0]

    def changes_for(self, levels: range) -> Iterator[Splice]:
        if levels != self.levels and self.pyramid is not None:
            yield from self.pyramid.update({"min_level": levels[0], "max_level": levels[-1]})
        elif levels != self.levels and self.has_num_layers:
            yield from self.message.update({"num_layers": len(levels)})

    @property
    def size_multiple(self) -> int:
        """A pyramid doubles each grid to add it to the next one, which must have that size."""
        if self.pyramid is None:
            return 1
        top = self.levels[-1] if "bifpn" in self.kind else min(self.levels[-1], _BACKBONE_TOP)
        return 1 << top if self.pad_multiple % (1 << top) and top > self.levels[0] else 1

    @property
    def min_side_px(self) -> int:
        if self.kind.startswith("faster_rcnn") or not re.search("resnet|efficientnet", self.kind):
            return 33
        return 129

    def takes(self, side_px: int) -> bool:
        whole_px = whole_cells(whole_cells(side_px, self.pad_multiple), 1 << self.levels[0])
        return side_px >= self.min_side_px and whole_px % self.size_multiple == 0


def read_extractor(model: Message, options: ReadOptions) -> Extractor:
    message = model.message("feature_extractor")
    kind, is_rpn = str(message.get("type", "").value), model.name == "faster_rcnn"
    pyramid = message.message("bifpn" if "bifpn" in kind else "fpn")
    if pyramid or re.search("_(bi)?fpn", kind):
        usual = range(2, 7) if is_rpn else range(3, 8)
        levels = read_levels(pyramid) if pyramid else usual
        found = Extractor(message, kind, levels, usual, range(2, _MAX_LEVEL + 1), pyramid)
        if "mnasfpn" in kind:
            found = _single_shot(message, kind, options)
    elif is_rpn:
        return _single_level(message, kind)
    else:
        found = _single_shot(message, kind, options)
    # The builder does not pass the field on to Faster R-CNN's pyramid.
    multiple = 32 if is_rpn else message.get("pad_to_multiple", 1).whole()
    return replace(found, pad_multiple=multiple)


def read_levels(message: Message) -> range:
    """From `min_level` to `max_level`."""
    first, last = message.get("min_level", 3), message.get("max_level", 7)
    if not first.whole(0) <= last.whole(0) <= _MAX_LEVEL:
        raise last.error(
            f"the levels are {first.value} to {last.value}; expected rising levels up to "
            f"{_MAX_LEVEL}, where level n has the stride 2^n"
        )
    return range(first.whole(0), last.whole(0) + 1)


def _single_level(message: Message, kind: str) -> Extractor:
    stride = message.get("first_stage_features_stride", 16)
    if stride.whole() not in (4, 8, 16, 32):
        raise stride.unexpected("a stride of 8 or 16")
    # This one accepts a stride of 8, and does nothing with it.
    level = 4 if kind == "faster_rcnn_inception_v2" else stride.whole().bit_length() - 1
    levels = range(level, level + 1)
    return Extractor(message, kind, levels, levels, levels)


def _single_shot(message: Message, kind: str, options: ReadOptions) -> Extractor:
    known = next((v for pattern, v in _SSD_KINDS.items() if re.fullmatch(pattern, kind)), None)
    if known is None:
        options.assume(
            "The feature extractor is not one of the API's. It is taken to have the generator's "
            "levels; for ssd_anchor_generator, with strides that double from 16."
        )
        return Extractor(message, kind, _SIX_LAYERS, _SIX_LAYERS, None)
    if kind == "ssd_inception_v3":
        options.assume("Inception v3 is taken to pad its convolutions, which adds a few cells.")
    usual, has_num_layers = known
    levels = usual[: message.get("num_layers", 6).whole()] if has_num_layers else usual
    return Extractor(message, kind, levels, usual, usual, has_num_layers=has_num_layers)
