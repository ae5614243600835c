"""The message of an anchor generator, read as it was meant, with its mistakes as problems."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from anchorkit.configs.syntax.proto_message import Message
from anchorkit.configs.syntax.tree import MAX_ANCHORS, Node
from anchorkit.configs.trainers.tensorflow.extractors import Extractor, read_levels
from anchorkit.detector import Generator, Preprocessing
from anchorkit.detector.generators.generator import Numbers
from anchorkit.detector.generators.tensorflow import GridAnchors, MultiscaleAnchors, SsdAnchors
from anchorkit.errors import Problem, listed

_SIDES = ("width", "height")
_PLACEMENT = [f"{side}_{what}" for side in _SIDES for what in ("stride", "offset")]
_GENERATORS = {
    "ssd": (SsdAnchors.name, MultiscaleAnchors.name),
    "faster_rcnn": (GridAnchors.name, MultiscaleAnchors.name),
}
_SIDE_RANGE_PX = (0.01, 100_000)


def generator_message(model: Message) -> Message:
    stage = "first_stage_" * (model.name == "faster_rcnn")
    message = model.message(f"{stage}anchor_generator").choice()
    if message.name not in _GENERATORS[model.name]:
        raise message.node.error(
            f"{message.name} is not read; {model.name} models are read with "
            f"{listed(_GENERATORS[model.name])}"
        )
    return message


def even_scales(first: float, last: float, count: int) -> Numbers:
    return tuple(float(f"{scale:.14g}") for scale in np.linspace(first, last, count))


@dataclass
class GeneratorReader:
    model: Message
    extractor: Extractor
    problems: list[Problem] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.message = generator_message(self.model)

    def levels(self) -> range:
        """Where the generator and the extractor differ, those of the one that was edited."""
        extractor, message = self.extractor, self.message
        if message.name == MultiscaleAnchors.name:
            own = read_levels(message)
            is_stock = own == extractor.usual
        else:
            count = 1
            if message.name == SsdAnchors.name:
                count = _count(message.get("num_layers", 6))
            n_scales = len(message.repeated("scales")) or MAX_ANCHORS
            own = range(extractor.levels[0], extractor.levels[0] + min(count, n_scales))
            is_stock = len(own) == 6 and n_scales >= len(extractor.levels)
        if own == extractor.levels or (extractor.possible is None and own[-1] < 16):
            return own
        mismatch = (
            f"{message.name} has {_described(own)}, but the feature extractor has "
            f"{_described(extractor.levels)}"
        )
        is_settable = extractor.possible and extractor.can_have(own)
        if message.name == GridAnchors.name or not (is_stock or is_settable):
            raise message.node.error(f"{mismatch}; give the generator the extractor's levels")
        meant = extractor.levels if is_stock else own
        self._report("level_mismatch", f"{mismatch}; both are taken to have {_described(meant)}")
        return meant

    def generator(self, levels: range, preprocessing: Preprocessing) -> Generator:
        build = {
            GridAnchors.name: self._grid,
            MultiscaleAnchors.name: self._multiscale,
            SsdAnchors.name: self._ssd,
        }[self.message.name]
        generator = build(tuple(1 << level for level in levels), preprocessing)
        sides_px = np.concatenate(generator.exact_wh())
        if not _SIDE_RANGE_PX[0] <= sides_px.min() <= sides_px.max() <= _SIDE_RANGE_PX[1]:
            raise self.message.node.error(
                f"these numbers give anchors with sides from {sides_px.min():.3g} to "
                f"{sides_px.max():.3g} px; expected {_SIDE_RANGE_PX[0]} to {_SIDE_RANGE_PX[1]:,}"
            )
        return generator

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

    def _multiscale(self, strides: tuple[int, ...], preprocessing: Preprocessing) -> Generator:
        message, is_ssd = self.message, self.model.name == "ssd"
        names = "min_level max_level anchor_scale aspect_ratios scales_per_octave"
        message.require_known([*names.split(), "normalize_coordinates"])
        if message.flag("normalize_coordinates", True) != is_ssd:
            self._report(
                "wrong_coordinates",
                f"{self.model.name} needs normalize_coordinates: {str(is_ssd).lower()}",
            )
        count = _count(message.get("scales_per_octave", 2))
        return MultiscaleAnchors(
            feature_strides=strides,
            aspect_ratios=self._ratios(count),
            anchor_scale=message.get("anchor_scale", 4).positive(),
            scales_per_octave=count,
            pad_multiple=self.extractor.pad_multiple,
            knows_input=is_ssd and fixed_input_wh(preprocessing) is not None,
        )

    def _ssd(self, strides: tuple[int, ...], preprocessing: Preprocessing) -> Generator:
        message, count = self.message, len(strides)
        if preprocessing.resize == "none":
            raise message.node.error(
                "without resizing, these anchors have other sizes in each image, which is not "
                "modelled; use fixed_shape_resizer"
            )
        if message.repeated("scales"):
            scales = self._numbers("scales")
        else:
            first, last = message.get("min_scale", 0.2), message.get("max_scale", 0.95)
            if count == 1:
                raise message.node.error("a single layer needs its scale in `scales`")
            scales = even_scales(first.positive(), last.positive(), count)
        fixed_wh = fixed_input_wh(preprocessing)
        generator = SsdAnchors(
            feature_strides=strides,
            input_wh=fixed_wh or preprocessing.input_size,
            scales=scales[:count],
            end_scale=(*scales, 1)[count],
            aspect_ratios=self._ratios(1),
            interpolated_scale_aspect_ratio=message.get(
                "interpolated_scale_aspect_ratio", 1
            ).number(),
            reduce_boxes_in_lowest_layer=message.flag("reduce_boxes_in_lowest_layer", True),
            base_wh=(
                message.get("base_anchor_width", 1).positive(),
                message.get("base_anchor_height", 1).positive(),
            ),
            steps_xy=self._per_level("stride", count, minimum=1),
            offsets_xy=self._per_level("offset", count, minimum=-1000),
            pad_multiple=self.extractor.pad_multiple,
            is_padded_to_square=preprocessing.resize == "short_side" and fixed_wh is not None,
        )
        message.require_known([*generator.parameters, "min_scale", "max_scale", *_PLACEMENT])
        # The coarse levels have a cell or two, which people space as they like.
        if generator.steps_xy:
            self._check_step(generator.steps_xy[0], strides[0])
        is_shared = self.model.message("box_predictor").message(
            "weight_shared_convolutional_box_predictor"
        )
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
        if len(ratios) * n_sizes > MAX_ANCHORS:
            raise self.message.node.error(f"over {MAX_ANCHORS:,} anchors in a cell")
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


def fixed_input_wh(preprocessing: Preprocessing) -> tuple[int, int] | None:
    """The size of the network's input, if it is the same for all images."""
    if preprocessing.resize == "stretch":
        return preprocessing.input_size
    return preprocessing.padding.to_wh if preprocessing.padding else None


def _count(node: Node) -> int:
    if node.whole() > MAX_ANCHORS:
        raise node.unexpected(f"at most {MAX_ANCHORS:,}")
    return node.whole()


def _described(levels: range) -> str:
    return f"level {levels[0]}" if len(levels) == 1 else f"levels {levels[0]} to {levels[-1]}"
