"""MMDetection's RetinaNet, RPN and SSD: a head with an `anchor_generator`, and its assigner."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from anchorkit.configs import generator_values as values
from anchorkit.configs.description import Assumptions, Description
from anchorkit.configs.syntax.inheritance import InheritedConfig
from anchorkit.configs.syntax.tree import UNKNOWN, Keys, Node, plain_lists
from anchorkit.configs.trainer import Trainer
from anchorkit.configs.trainers.openmmlab import pipelines
from anchorkit.configs.trainers.openmmlab.language import kind
from anchorkit.detector import Detector, Generator, Padding
from anchorkit.detector.assigners.grid_iou import Border
from anchorkit.detector.assigners.iou import Atss, Fallback, IouAssigner, MaxIou
from anchorkit.detector.generators import MMDetectionAnchors, MMDetectionDefaultBoxes, Numbers
from anchorkit.errors import Problem

HEAD: Keys = ("model", "bbox_head")
RPN: Keys = ("model", "rpn_head")
KINDS = (MMDetectionAnchors.name, MMDetectionDefaultBoxes.name)
ANCHOR_HEADS = (
    *("AnchorHead", "RPNHead", "RetinaHead", "RetinaSepBNHead", "PISARetinaHead"),
    *("SSDHead", "PISASSDHead", "ATSSHead", "GFLHead", "LDHead"),
)

# Their configs name an assigner, but the positives are chosen by the model's predictions.
_LEARNT = ("FreeAnchorRetinaHead", "PAAHead", "LADHead", "DDODHead", "TOODHead")
_MAX_TOPK = 100
# The stages of these backbones have the strides 4, 8, 16 and 32.
_FOUR_STAGES = ("ResNet", "ResNetV1d", "ResNeXt", "Res2Net", "ResNeSt", "SwinTransformer")
_OCTAVE = "octave_base_scale", "scales_per_octave"
# By input size and the start of basesize_ratio_range: the first level's sizes, in percent.
_FIRST_SSD_LEVEL = {
    (300, 0.15): (7, 15),
    (300, 0.2): (10, 20),
    (512, 0.1): (4, 10),
    (512, 0.15): (7, 15),
}


def has_generator(tree: Node) -> bool:
    """Whether the anchors come from scales and ratios, by one of the generators that are read."""
    is_read = kind(tree.get(*_head_keys(tree), "anchor_generator")) in KINDS
    return is_read and not tree.get("model", "query_head")


def settings_keys(tree: Node, name: str) -> Keys:
    """Where the model's train_cfg or test_cfg is. MMDetection 2 kept them beside it at first."""
    # In MMDetection 3 those beside the model set up its loops, and have a type.
    is_beside = tree.get(name) and not (tree.get("model", name) or tree.get(name, "type"))
    return (name,) if is_beside else ("model", name)


def describe(inherited: InheritedConfig, trainer: Trainer, assumed: Assumptions) -> Description:
    tree = inherited.tree
    node = tree.need(*_head_keys(tree), "anchor_generator")
    problems: list[Problem] = []
    generator, is_ssd = _generator(inherited, node, problems), kind(node) == "SSDAnchorGenerator"
    ssd_side = generator.strides[-1] if is_ssd else None
    preprocessing = pipelines.padded_preprocessing(tree, ssd_side, assumed)
    assigner = _assigner(tree, preprocessing.padding or Padding(), assumed)
    if (real := _pyramid_strides(tree)) and real != generator.strides:
        message = (
            f"strides is {list(generator.strides)}, but the backbone and the neck give "
            f"{list(real)}, so the anchors do not lie on their cells. To change their size, use "
            "scales or base_sizes"
        )
        problems.append(node.need("strides").problem("strides_mismatch", message))
    return Description(
        path=inherited.origin.source.path,
        trainer=replace(trainer, equal_counts=not is_ssd, fixed_input=is_ssd),
        detector=Detector(generator, assigner, preprocessing),
        problems=(*problems, *_unused_pipeline(inherited)),
        anchors_at=node,
    )


def changes(inherited: InheritedConfig, new: Generator) -> Iterator[tuple[Keys, Any]]:
    """The changes that give the head the generator `new`, and let MMDetection build it."""
    keys = (*_head_keys(inherited.tree), "anchor_generator")
    node = inherited.tree.need(*keys)
    faults: list[Problem] = []
    old = _generator(inherited, node, faults).parameters
    names = {name for name, value in new.parameters.items() if value != old[name]}
    settings: dict[str, Any] = {}
    if kind(node) == "SSDAnchorGenerator":
        # With both of these, basesize_ratio_range is not looked at.
        names |= {"min_sizes", "max_sizes"} if faults or names - {"ratios"} else set()
    elif "scales" in names or (faults and not _means_octave(inherited, node)):
        names.add("scales")
        settings = {name: None for name in _OCTAVE if node.get(name)}
    elif faults:
        settings = {"scales": None}
    settings = {name: value for name, value in new.parameters.items() if name in names} | settings
    # Each override goes to the front of its dict.
    for name in reversed(settings):
        yield (*keys, name), plain_lists(settings[name])


def _head_keys(tree: Node) -> Keys:
    return RPN if tree.get(*RPN) else HEAD


def _generator(inherited: InheritedConfig, node: Node, faults: list[Problem]) -> Generator:
    """If MMDetection cannot build it, the one that is meant, and the reason goes into `faults`."""
    listed = node.need("strides")
    strides = values.rising([_stride(item) for item in listed.items()], listed)
    if kind(node) == "SSDAnchorGenerator":
        return _default_boxes(node, strides, faults)
    if centers := node.get("centers"):
        raise centers.error("anchors with their own centers are not supported; use center_offset")
    ratios = values.ratios(node.need("ratios"))
    bases, offset = node.get("base_sizes"), node.get("center_offset")
    return MMDetectionAnchors(
        feature_strides=strides,
        base_sizes=values.sizes(_per_level(bases, strides)) if bases else strides,
        scales=_scales(inherited, node, len(ratios), faults),
        ratios=ratios,
        scale_major=node.flag("scale_major", True),
        center_offset=values.between(offset, 0, 1, "an offset") if offset else 0,
    )


def _stride(node: Node) -> int:
    if not isinstance(node.value, list):
        return values.side_px(node)
    x, y = map(values.side_px, node.two_items().value)
    if x != y:
        raise node.error("strides that differ between x and y are not supported")
    return x


def _per_level(listed: Node, strides: tuple[int, ...]) -> Node:
    if len(listed.items()) != len(strides):
        raise listed.unexpected(f"one item for each of the {len(strides)} strides")
    return listed


def _means_octave(inherited: InheritedConfig, node: Node) -> bool:
    """Of `scales` and the octave keys, the ones that a child sets are the ones that are meant."""
    scales, octave = node.get("scales"), [found for name in _OCTAVE if (found := node.get(name))]
    if scales is None or len(octave) < len(_OCTAVE):
        return scales is None and bool(octave)
    return min(map(inherited.distance, octave)) < inherited.distance(scales)


def _scales(
    inherited: InheritedConfig, node: Node, n_ratios: int, faults: list[Problem]
) -> Numbers:
    if _means_octave(inherited, node):
        place, others = node.need("scales_per_octave"), "scales"
        base, count = values.size(node.need("octave_base_scale")), place.whole()
        values.check_count(count * n_ratios, place)
        scales = tuple(base * 2 ** (i / count) if i else base for i in range(count))
    else:
        place, others = node.need("scales"), " and ".join(_OCTAVE)
        scales = values.sizes(place)
        values.check_count(len(scales) * n_ratios, place)
    if all(map(node.get, ("scales", *_OCTAVE))):
        message = (
            "the generator has both scales and the octave keys, also counting those of base files, "
            f"so MMDetection cannot build it; set {others} to None"
        )
        faults.append(place.problem("scales_with_octave", message))
    return scales


def _default_boxes(node: Node, strides: tuple[int, ...], faults: list[Problem]) -> Generator:
    rows = _per_level(node.need("ratios"), strides).items()
    ratios = tuple(() if row.value == [] else values.ratios(row) for row in rows)
    values.check_count(2 + 2 * max(map(len, ratios)), node.need("ratios"))
    if node.get("min_sizes") or node.get("max_sizes"):
        listed = (_per_level(node.need(name), strides) for name in ("min_sizes", "max_sizes"))
        min_sizes, max_sizes = map(values.sizes, listed)
    else:
        min_sizes, max_sizes = _spread_sizes(node, len(strides), faults)
    return MMDetectionDefaultBoxes(
        feature_strides=strides,
        min_sizes=min_sizes,
        max_sizes=max_sizes,
        ratios=ratios,
        scale_major=node.flag("scale_major", True),
    )


def _spread_sizes(node: Node, n_levels: int, faults: list[Problem]) -> list[Numbers]:
    """The min_sizes and max_sizes that `basesize_ratio_range` stands for."""
    ends, stated_side = node.get("basesize_ratio_range"), node.get("input_size")
    side = values.side_px(stated_side) if stated_side else 300
    start, stop = 0.15, 0.9
    if ends:
        start, stop = (values.between(x, 0.01, 10, "a fraction") for x in ends.two_items().value)
    low, high = int(start * 100), int(stop * 100)
    step = (high - low) // (n_levels - 2) if n_levels > 2 else 0
    if step < 1:
        raise (ends or node).error(
            f"basesize_ratio_range cannot be spread over {n_levels} levels; give min_sizes and "
            "max_sizes"
        )
    starts = range(low, high + 1, step)
    first = _FIRST_SSD_LEVEL.get((side, start))
    percents = [first or (low / 2, low), *((x, x + step) for x in starts[: n_levels - 1])]
    is_floats = not ends or (ends.text[:1] != "[" and {type(x) for x in ends.plain()} == {float})
    if not (first and len(starts) == n_levels - 1 and is_floats):
        message = (
            f"MMDetection cannot build {n_levels} levels from this basesize_ratio_range at "
            f"input_size {side}: it takes only a tuple of floats like those of its stock configs. "
            "Give min_sizes and max_sizes"
        )
        faults.append((ends or stated_side or node).problem("ssd_size_range", message))
    return [tuple(int(side * x[i] / 100) or 1 for x in percents) for i in (0, 1)]


def _assigner(tree: Node, padding: Padding, assumed: Assumptions) -> IouAssigner:
    keys = _head_keys(tree)
    head = tree.need(*keys)
    if kind(head) in _LEARNT:
        raise head.error(
            f"{kind(head)} chooses its positives by the model's own predictions, so its "
            "anchors cannot be judged from the labels"
        )
    if kind(head) not in ANCHOR_HEADS:
        assumed.append(f"The head at {head.place} uses its anchors as AnchorHead does.")
    root = settings_keys(tree, "train_cfg")
    keys = (*root, "rpn") if keys == RPN else root
    settings = tree.get(*keys) or tree.get(*root) or head
    if not (node := tree.get(*keys, "assigner")):
        if settings.value is UNKNOWN or isinstance(settings.value, list):
            raise settings.unexpected("one dict of training settings")
        raise settings.error(
            f"{'.'.join(map(str, keys))} has no assigner, so it is not known how anchors are "
            "matched with boxes; name the config that you train with, not one made for inference"
        )
    margin_px = settings.number_at("allowed_border", -1, -values.MAX_INPUT_PX)
    multiple = None if padding.to_wh else padding.multiple
    border = Border("drop" if margin_px >= 0 else "none", max(margin_px, 0), multiple)
    if kind(node.get("iou_calculator")) not in ("", "BboxOverlaps2D"):
        assumed.append(f"The iou_calculator at {node.place} gives the plain IoU.")
    if kind(node) == "MaxIoUAssigner":
        return _max_iou(node, border, assumed)
    if kind(node) == "ATSSAssigner" and not node.get("alpha"):
        values.between(node.need("topk"), 1, _MAX_TOPK, "a number of candidates")
        return Atss(topk=node.need("topk").whole(), border=border)
    raise (node.get("type") or node).unexpected(
        "an assigner that is modelled: MaxIoUAssigner, or ATSSAssigner without alpha"
    )


def _max_iou(node: Node, border: Border, assumed: Assumptions) -> MaxIou:
    negative, least = node.need("neg_iou_thr"), node.get("min_pos_iou")
    if isinstance(negative.value, list):
        assumed.append("Anchors below the range of neg_iou_thr count as negatives, not as ignored.")
        negative = negative.two_items().value[1]
    fallback = Fallback(
        "all" if node.flag("gt_max_assign_all", True) else "first",
        "last_box",
        values.iou(least) if least else 0,
    )
    return MaxIou(
        positive=values.between(node.need("pos_iou_thr"), 0.01, 1, "an IoU"),
        negative=values.iou(negative),
        fallback=fallback if node.flag("match_low_quality", True) else None,
        border=border,
    )


def _unused_pipeline(inherited: InheritedConfig) -> Iterator[Problem]:
    variable = inherited.written_here("train_pipeline")
    used = pipelines.pipeline(inherited.tree, "train")
    is_own = variable and not all(inherited.distance(node) for _, node in variable.entries())
    if variable and is_own and used and all(map(inherited.distance, used)):
        yield variable.problem(
            "ignored_setting",
            "train_pipeline is not passed to the dataset of train_dataloader, so it has no effect; "
            "the pipeline of the base file is used",
        )


def _pyramid_strides(tree: Node) -> tuple[int, ...] | None:
    """The strides of the levels, if the backbone and the neck are stock ones."""
    backbone, neck = tree.get("model", "backbone"), tree.get("model", "neck")
    if not (backbone and neck) or backbone.get("strides") or backbone.get("patch_size"):
        return None
    if kind(backbone) not in _FOUR_STAGES or kind(neck) not in ("FPN", "PAFPN"):
        return None
    stages = backbone.at("out_indices") or [0, 1, 2, 3]
    start, count = neck.at("start_level") or 0, neck.at("num_outs")
    is_plain = any(stages == [0, 1, 2, 3][first:] for first in range(4))
    if not (is_plain and start in range(len(stages)) and count in range(1, 10)):
        return None
    return tuple(4 << int(stages[int(start)] + level) for level in range(int(count)))
