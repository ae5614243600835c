"""The anchor generator of a TensorFlow pipeline.config, and the feature extractor under it.

The generator is read as it was meant, with its mistakes as problems. Level n has the stride 2 ** n.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anchorkit.configs.description import Assumptions, whole_cells
from anchorkit.configs.generator_values import check_count
from anchorkit.configs.syntax.proto import Message
from anchorkit.configs.syntax.text import Splice
from anchorkit.detector import Generator, Preprocessing
from anchorkit.detector.generators import GridAnchors, MultiscaleAnchors, Numbers, SsdAnchors
from anchorkit.errors import Problem, listed

_GENERATORS = {
    "ssd": (SsdAnchors.name, MultiscaleAnchors.name),
    "faster_rcnn": (GridAnchors.name, MultiscaleAnchors.name),
}
_SIDES = ("width", "height")
_PLACEMENT = [f"{side}_{what}" for side in _SIDES for what in ("stride", "offset")]
_SIDE_RANGE_PX = (0.01, 100_000)
# The reader has repaired these in the generator, so they must be written even if it is unchanged.
_REPAIRS = {
    "level_mismatch": ("min_level", "max_level", "num_layers"),
    "counts_differ": ("reduce_boxes_in_lowest_layer",),
}

_MAX_LEVEL = 12
_BACKBONE_TOP = 5
_SIX_LAYERS = range(4, 10)
# For each kind of extractor: its levels, and whether `num_layers` can take the coarse ones away.
_SSD_KINDS = {
    r"ssd_(mobilenet_v[12](_keras)?|inception_v2|pnasnet|resnet\d+_v1_ppn)": (_SIX_LAYERS, True),
    r"ssd_(mobilenet_(v3_\w+|edgetpu|v1_ppn)|mobiledet_\w+)": (_SIX_LAYERS, False),
    r"ssd_inception_v3": (range(3, 9), True),
    r"ssd_spaghettinet|embedded_ssd_mobilenet_v1": (range(4, 9), False),
    r"ssd_mobilenet_v2_mnasfpn": (range(3, 7), False),
}


class AnchorSettings:
    """The messages of a `model` that decide its anchors. `extractor` has the levels meant."""

    def __init__(self, model: Message) -> None:
        stage = "first_stage_" * (model.name == "faster_rcnn")
        self.model, self.message = model, model.message(f"{stage}anchor_generator").choice()
        if self.message.name not in _GENERATORS[model.name]:
            raise self.message.node.error(
                f"{self.message.name} is not read; {model.name} models are read with "
                f"{listed(_GENERATORS[model.name])}"
            )
        self.are_relative = self.message.name == SsdAnchors.name
        self.problems: list[Problem] = []
        self.assumed: Assumptions = []
        stated = _extractor(model, self.assumed)
        self._stated_levels = stated.levels
        self.extractor = replace(stated, levels=self._meant_levels(stated))

    def generator(self, resized: Preprocessing) -> Generator:
        build = {
            GridAnchors.name: self._grid,
            MultiscaleAnchors.name: self._multiscale,
            SsdAnchors.name: self._ssd,
        }[self.message.name]
        generator = build(tuple(1 << level for level in self.extractor.levels), resized)
        sides_px = np.concatenate(generator.exact_wh())
        if not _SIDE_RANGE_PX[0] <= sides_px.min() <= sides_px.max() <= _SIDE_RANGE_PX[1]:
            raise self.message.node.error(
                f"these numbers give anchors with sides from {sides_px.min():.3g} to "
                f"{sides_px.max():.3g} px; expected {_SIDE_RANGE_PX[0]} to {_SIDE_RANGE_PX[1]:,}"
            )
        return generator

    def changes(self, resized: Preprocessing, new: Generator) -> Iterator[Splice]:
        """Splices that give the model the generator `new`, and repair its problems."""
        old, codes = self.generator(resized).parameters, {each.code for each in self.problems}
        repaired = {name for code in codes for name in _REPAIRS.get(code, ())}
        values = {
            name: _tidy(value)
            for name, value in new.parameters.items()
            if name in repaired or _tidy(value) != _tidy(old.get(name))
        }
        if "wrong_coordinates" in codes:
            values["normalize_coordinates"] = self.model.name == "ssd"
        if self.are_relative and "scales" in values:
            values |= self._ssd_scales(values.pop("scales"))
        yield from self.message.update(values)
        extractor, levels = self.extractor, self.extractor.levels
        if levels != self._stated_levels and extractor.pyramid is not None:
            yield from extractor.pyramid.update({"min_level": levels[0], "max_level": levels[-1]})
        elif levels != self._stated_levels and extractor.counted_in is not None:
            yield from extractor.counted_in.update({"num_layers": len(levels)})

    def _ssd_scales(self, scales: Numbers) -> dict[str, Any]:
        if listed := self.message.repeated("scales"):
            return {"scales": (*scales, *(item.value for item in listed[len(scales) :]))}
        if np.allclose(scales, np.linspace(scales[0], scales[-1], len(scales)), 1e-12, 0):
            return {"min_scale": scales[0], "max_scale": scales[-1]}
        # The API ignores the two ends once it has a list, and they would mislead.
        return {"scales": scales, "min_scale": (), "max_scale": ()}

    def _meant_levels(self, extractor: Extractor) -> range:
        """Where the generator and the extractor differ, those of the one that was edited."""
        message = self.message
        if message.name == MultiscaleAnchors.name:
            own = _level_range(message)
            is_stock = own == extractor.usual
        else:
            count = message.get("num_layers", 6).whole() if self.are_relative else 1
            n_scales = len(message.repeated("scales"))
            own = range(extractor.levels[0], extractor.levels[0] + min(count, n_scales or count))
            is_stock = len(own) == 6 and not 0 < n_scales < len(extractor.levels)
        if own == extractor.levels or (not extractor.is_known and own[-1] < 16):
            return own
        mismatch = (
            f"{message.name} has {_described(own)}, but the feature extractor has "
            f"{_described(extractor.levels)}"
        )
        if message.name == GridAnchors.name or not (is_stock or extractor.can_have(own)):
            raise message.node.error(f"{mismatch}; give the generator the extractor's levels")
        meant = extractor.levels if is_stock else own
        self._report("level_mismatch", f"{mismatch}; both are taken to have {_described(meant)}")
        return meant

    def _grid(self, strides: tuple[int, ...], _: Preprocessing) -> Generator:
        self.message.require_known(["scales", "aspect_ratios", *_SIDES, *_PLACEMENT])
        scales = self._numbers("scales")
        generator = GridAnchors(
            feature_strides=strides,
            scales=scales,
            aspect_ratios=self._ratios(len(scales)),
            base_wh=self._per_axis("{}", 256),
            step_xy=self._per_axis("{}_stride", 16),
            offset_xy=self._per_axis("{}_offset", 0, minimum=-1000),
        )
        self._check_step(generator.step_xy, strides[0])
        return generator

    def _multiscale(self, strides: tuple[int, ...], resized: Preprocessing) -> Generator:
        message, is_ssd = self.message, self.model.name == "ssd"
        names = "min_level max_level anchor_scale aspect_ratios scales_per_octave"
        message.require_known([*names.split(), "normalize_coordinates"])
        if message.flag("normalize_coordinates", True) != is_ssd:
            self._report(
                "wrong_coordinates",
                f"{self.model.name} needs normalize_coordinates: {str(is_ssd).lower()}",
            )
        count = message.get("scales_per_octave", 2).whole()
        return MultiscaleAnchors(
            feature_strides=strides,
            aspect_ratios=self._ratios(count),
            anchor_scale=message.get("anchor_scale", 4).positive(),
            scales_per_octave=count,
            pad_multiple=self.extractor.pad_multiple,
            knows_input=is_ssd and fixed_input_wh(resized) is not None,
        )

    def _ssd(self, strides: tuple[int, ...], resized: Preprocessing) -> Generator:
        message, count, fixed_wh = self.message, len(strides), fixed_input_wh(resized)
        if resized.resize == "none":
            raise message.node.error(
                "without resizing, these anchors have other sizes in each image, which is not "
                "modelled; use fixed_shape_resizer"
            )
        if message.repeated("scales"):
            scales = self._numbers("scales")
        elif count == 1:
            raise message.node.error("a single layer needs its scale in `scales`")
        else:
            first, last = message.get("min_scale", 0.2), message.get("max_scale", 0.95)
            scales = _tidy(tuple(np.linspace(first.positive(), last.positive(), count)))
        between = message.get("interpolated_scale_aspect_ratio", 1)
        base_w, base_h = (message.get(f"base_anchor_{side}", 1).positive() for side in _SIDES)
        generator = SsdAnchors(
            feature_strides=strides,
            input_wh=fixed_wh or resized.input_size,
            scales=scales[:count],
            end_scale=(*scales, 1)[count],
            aspect_ratios=self._ratios(1),
            interpolated_scale_aspect_ratio=between.number(),
            reduce_boxes_in_lowest_layer=message.flag("reduce_boxes_in_lowest_layer", True),
            base_wh=(base_w, base_h),
            steps_xy=self._per_level("stride", count, minimum=1),
            offsets_xy=self._per_level("offset", count, minimum=-1000),
            pad_multiple=self.extractor.pad_multiple,
            is_padded_to_square=resized.resize == "short_side" and fixed_wh is not None,
        )
        message.require_known([*generator.parameters, "min_scale", "max_scale", *_PLACEMENT])
        # The coarse levels have a cell or two, which people space as they like.
        if generator.steps_xy:
            self._check_step(generator.steps_xy[0], strides[0])
        predictors = self.model.message("box_predictor").names
        is_shared = "weight_shared_convolutional_box_predictor" in predictors
        if is_shared and len({len(wh) for wh in generator.exact_wh()}) > 1:
            self._report(
                "counts_differ",
                "a weight-shared predictor needs the same number of anchors on each level, so "
                "reduce_boxes_in_lowest_layer is taken as false",
            )
            return replace(generator, reduce_boxes_in_lowest_layer=False)
        return generator

    def _numbers(self, name: str) -> Numbers:
        if not (items := self.message.repeated(name)):
            raise self.message.node.error(f"{self.message.name} has no {name}")
        return tuple(item.positive() for item in items)

    def _ratios(self, n_sizes: int) -> Numbers:
        ratios = self._numbers("aspect_ratios")
        check_count(len(ratios) * n_sizes, self.message.node)
        return ratios

    def _per_axis(self, name: str, default: int, minimum: int = 1) -> tuple[int, int]:
        x, y = (self.message.get(name.format(side), default).whole(minimum) for side in _SIDES)
        return x, y

    def _per_level(self, what: str, count: int, minimum: int) -> tuple[tuple[int, int], ...]:
        xs, ys = (self.message.repeated(f"{side}_{what}") for side in _SIDES)
        if (xs or ys) and not len(xs) == len(ys) == count:
            raise (xs or ys)[0].error(
                f"width_{what} has {len(xs)} values and height_{what} {len(ys)}; expected one for "
                f"each of the {count} layers"
            )
        return tuple((x.whole(minimum), y.whole(minimum)) for x, y in zip(xs, ys, strict=True))

    def _check_step(self, step_xy: tuple[float, float], stride: int) -> None:
        if not np.allclose(step_xy, stride, rtol=0.1):
            self._report(
                "strides_mismatch",
                f"the anchors are {step_xy[0]:g}x{step_xy[1]:g} px apart, but the features "
                f"{stride} px, so the anchors do not lie where the network looks. Set width_stride "
                f"and height_stride to {stride}: they do not change the number of cells",
            )

    def _report(self, code: str, message: str) -> None:
        self.problems.append(self.message.node.problem(code, message))


def fixed_input_wh(resized: Preprocessing) -> tuple[int, int] | None:
    """The size of the network's input, if it is the same for all images."""
    if resized.resize == "stretch":
        return resized.input_size
    return resized.padding.to_wh if resized.padding else None


@dataclass(frozen=True)
class Extractor:
    """The network under the anchors.

    Attributes:
        usual: The levels that a stock generator has with it.
        pyramid: The message that sets its first and last level, if it has one.
        counted_in: The message whose `num_layers` sets the number of its levels, if that does.
        pad_multiple: It pads its input to this multiple, unknown to the generator.
        is_known: It is one of the API's.
    """

    kind: str
    levels: range
    usual: range
    pyramid: Message | None = None
    counted_in: Message | None = None
    pad_multiple: int = 1
    is_known: bool = True

    def can_have(self, levels: range) -> bool:
        if self.pyramid is not None:
            return 2 <= levels[0] <= _BACKBONE_TOP and levels[-1] <= _MAX_LEVEL
        return self.counted_in is not None and levels == self.usual[: len(levels)]

    @property
    def size_multiple(self) -> int:
        """A pyramid doubles each grid to add it to the next one, which must have that size."""
        if self.pyramid is None:
            return 1
        top = self.levels[-1] if "bifpn" in self.kind else min(self.levels[-1], _BACKBONE_TOP)
        return 1 << top if self.pad_multiple % (1 << top) and top > self.levels[0] else 1

    @property
    def min_side_px(self) -> int:
        return 129 if re.match("(?!faster_rcnn).*(resnet|efficientnet)", self.kind) else 33

    def takes(self, side_px: int) -> bool:
        whole_px = whole_cells(whole_cells(side_px, self.pad_multiple), 1 << self.levels[0])
        return side_px >= self.min_side_px and whole_px % self.size_multiple == 0


def _extractor(model: Message, assumed: Assumptions) -> Extractor:
    message = model.message("feature_extractor")
    kind, is_rpn = str(message.get("type", "").value), model.name == "faster_rcnn"
    pyramid = message.message("bifpn" if "bifpn" in kind else "fpn")
    # The builder does not pass the field on to Faster R-CNN's pyramid.
    multiple = 32 if is_rpn else message.get("pad_to_multiple", 1).whole()
    if (pyramid or re.search("_(bi)?fpn", kind)) and "mnasfpn" not in kind:
        usual = range(2, 7) if is_rpn else range(3, 8)
        levels = _level_range(pyramid) if pyramid else usual
        return Extractor(kind, levels, usual, pyramid, pad_multiple=multiple)
    if is_rpn:
        stride = message.get("first_stage_features_stride", 16)
        if stride.whole() not in (4, 8, 16, 32):
            raise stride.unexpected("a stride of 8 or 16")
        # This one accepts a stride of 8, and does nothing with it.
        level = 4 if kind == "faster_rcnn_inception_v2" else stride.whole().bit_length() - 1
        return Extractor(kind, range(level, level + 1), range(level, level + 1))
    known = next((v for pattern, v in _SSD_KINDS.items() if re.fullmatch(pattern, kind)), None)
    if known is None:
        assumed.append(
            "The feature extractor is not one of the API's. It is taken to have the generator's "
            "levels; for ssd_anchor_generator, with strides that double from 16."
        )
    if kind == "ssd_inception_v3":
        assumed.append("Inception v3 is taken to pad its convolutions, which adds a few cells.")
    usual, is_counted = known or (_SIX_LAYERS, False)
    levels = usual[: message.get("num_layers", 6).whole()] if is_counted else usual
    counted_in = message if is_counted else None
    return Extractor(kind, levels, usual, None, counted_in, multiple, is_known=bool(known))


def _level_range(message: Message) -> range:
    first, last = message.get("min_level", 3), message.get("max_level", 7)
    if not first.whole(0) <= last.whole(0) <= _MAX_LEVEL:
        raise last.error(
            f"the levels are {first.value} to {last.value}; expected rising levels up to "
            f"{_MAX_LEVEL}, where level n has the stride 2^n"
        )
    return range(first.whole(0), last.whole(0) + 1)


def _described(levels: range) -> str:
    return f"level {levels[0]}" if len(levels) == 1 else f"levels {levels[0]} to {levels[-1]}"


def _tidy(value: Any) -> Any:
    """Without the last digits that arithmetic leaves, as in 0.27999999999999997."""
    if isinstance(value, tuple):
        return tuple(map(_tidy, value))
    return float(f"{value:.14g}") if isinstance(value, float) else value
