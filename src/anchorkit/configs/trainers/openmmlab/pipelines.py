"""How the pipelines of an MMDetection or MMYOLO config size images, and how to change that."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from anchorkit.configs import generator_values as values
from anchorkit.configs.description import Assumptions, Description, Scaling, assumed_size
from anchorkit.configs.syntax.tree import UNKNOWN, Keys, Node
from anchorkit.configs.trainers.openmmlab.language import kind
from anchorkit.detector import Padding, Preprocessing
from anchorkit.detector.augmentation import (
    CROP_ASSUMPTION,
    CROP_CHANCE,
    Augmentation,
    Scale,
    Step,
    Window,
    one_of,
    training_scale,
)
from anchorkit.geometry.placement import Resize

_Wh: TypeAlias = tuple[int, int]

_USUAL_LIMITS = 1333, 800
_MOSAICS = ("Mosaic", "CachedMosaic")
_RESIZES = ("Resize", "RandomResize", "RandomChoiceResize", "MultiScaleFlipAug", *_MOSAICS)
_PADS = ("Pad", "BatchFixedSizePad")
_MODELLED = (*_RESIZES, "RandomAffine", "MinIoURandomCrop", "RandomCrop")
_SETS_SIZE = re.compile("Resize|Mosaic|MultiScale")
_CHANGES_SCALE = re.compile("Scale|Crop|Affine|Resize|Size|Perspective")
_NO_PIPELINE = "There is no scale augmentation, as no training pipeline was found."


class _Sizes(NamedTuple):
    """What a pipeline resizes to: (w, h), or for `short_side` the long and the short limit."""

    mode: Resize
    drawn: list[_Wh]


def pipeline(tree: Node, stage: str) -> list[Node]:
    """The transforms of a stage, train or test: its data loader's, or else the usual variable's."""
    loader = tree.get(f"{stage}_dataloader") or tree.get("data", stage)
    # Datasets that are joined end to end each have a pipeline, nearly always the same one.
    used = [
        node
        for keys, node in (loader.walk() if loader else [])
        if keys[-1:] == ("pipeline",) and not any(isinstance(key, int) and key for key in keys)
    ]
    lists = used or filter(None, [tree.get(f"{stage}_pipeline")])
    return [transform for listed in lists for _, transform in listed.entries()]


def stated_size(tree: Node) -> _Wh | None:
    """The size at which a YOLO is tested, or else the largest at which it is trained."""
    sizes = _resizes([*pipeline(tree, "test"), *pipeline(tree, "train")])
    return max(sizes[0]) if sizes else None


def yolo_preprocessing(tree: Node, usual_wh: _Wh, assumed: Assumptions) -> Preprocessing:
    train, stated = pipeline(tree, "train"), stated_size(tree)
    assumed += [assumed_size(usual_wh)] * (not stated) + [_NO_PIPELINE] * (not train)
    stretches = any(node.at("keep_ratio") is not True for node in _all(train, "(Random)?Resize"))
    filters = _all(train, "YOLOv5RandomAffine")
    return Preprocessing(
        stated or usual_wh,
        "stretch" if stretches else "letterbox",
        Augmentation(tuple(_scales(train, assumed))),
        min_side_px=max((node.number_at("min_bbox_size", 2) for node in filters), default=0.0),
        max_aspect=min(
            (node.number_at("max_aspect_ratio", 20, minimum=1) for node in filters),
            default=math.inf,
        ),
    )


def with_training_sizes(tree: Node, found: Description) -> Description:
    """Adds the range of a YOLO's training sizes, which follow its input in whole cells."""
    own = found.detector.preprocessing
    w, h = own_wh = stated_size(tree) or own.input_size
    drawn = (_resizes(pipeline(tree, "train")) or [[]])[-1]
    # A batch gets this size whatever size the pipeline gave it.
    for node in _all([tree.get("model", "data_preprocessor")], r"\w*BatchSyncRandomResize"):
        drawn = [(int(side * w / h), int(side)) for side in node.need("random_size_range").pair()]
    scaling = Scaling(own_wh, own.input_size, max(found.detector.strides))
    scale = training_scale(list(map(scaling.size, drawn)), own.input_size, "letterbox")
    return found.with_preprocessing(augmentation=Augmentation((*own.augmentation.steps, *scale)))


def padded_preprocessing(tree: Node, ssd_side: int | None, assumed: Assumptions) -> Preprocessing:
    """For a RetinaNet, an RPN or an SSD. `ssd_side` is the input that an SSD's strides are for."""
    train = pipeline(tree, "train")
    trained, tested = _final_sizes(train), _final_sizes(pipeline(tree, "test"))
    assumed += [_NO_PIPELINE] * (not train)
    if trained is None and train and all(node.value is not UNKNOWN for node in train):
        trained = _Sizes("none", [_USUAL_LIMITS])
    elif trained is None:
        usual = (ssd_side, ssd_side) if ssd_side else _USUAL_LIMITS
        trained = tested or _Sizes("stretch" if ssd_side else "short_side", [usual])
        assumed += [assumed_size(usual)] * (not tested)
    if tested and tested.mode != trained.mode:
        assumed.append("Testing resizes in another way than training; that of training is used.")
    input_wh = max((tested if tested and tested.mode == trained.mode else trained).drawn)
    steps = *_steps(train, assumed), *training_scale(trained.drawn, input_wh, trained.mode)
    return Preprocessing(input_wh, trained.mode, Augmentation(steps), padding=_padding(tree, train))


def size_changes(
    tree: Node, roots: Iterable[str], resize: Resize, scaling: Scaling
) -> Iterator[tuple[Keys, Any]]:
    """Every size below `roots`, changed in proportion."""

    def scaled(w: int, h: int) -> list[int]:
        is_turned = resize == "short_side" and w < h
        return list(scaling.size((h, w))[::-1] if is_turned else scaling.size((w, h)))

    for keys, node in (each for root in roots for each in tree.value[root].walk((root,))):
        if key := _size_key(node):
            sizes = [scaled(*wh) for wh in _sizes(node)]
            yield (*keys, key), sizes if _is_list(node, key) else sizes[0]
        if kind(node).endswith("BatchSyncRandomResize"):
            sides = node.need("random_size_range").pair()
            yield (*keys, "random_size_range"), [scaling.side(x, 1) for x in sides]
        if kind(node).endswith("RandomAffine") and node.get("border"):
            # The border crops a mosaic, which is twice the input size, back to the input size.
            w, h = (round(-2 * side.number()) for side in node.need("border").two_items().value)
            if w > 0 and h > 0:
                yield (*keys, "border"), [-side // 2 for side in scaled(w, h)]
        if kind(node) == "BatchShapePolicy" and node.at("img_size") == scaling.own_wh[0]:
            yield (*keys, "img_size"), scaling.new_wh[0]


def _all(roots: Iterable[Node | None], pattern: str) -> list[Node]:
    """The transforms of these kinds, however deep they lie."""
    nodes = (node for root in roots if root for _, node in root.walk())
    return [node for node in nodes if re.fullmatch(pattern, kind(node))]


def _resizes(transforms: list[Node]) -> list[list[_Wh]]:
    return [_sizes(each) for each in transforms if _SETS_SIZE.search(kind(each)) and _sizes(each)]


def _size_key(transform: Node) -> str | None:
    """The key of a transform that holds a size of the resized image."""
    name = kind(transform)
    keys: tuple[str, ...] = ()
    if _SETS_SIZE.search(name) or name.endswith("MixUp"):
        keys = ("scale", "img_scale", "scales")
    elif name in _PADS:
        keys = ("size",)
    elif name == "RandomCrop" and "absolute" in str(transform.at("crop_type") or "absolute"):
        keys = ("crop_size",)
    return next(filter(transform.get, keys), None)


def _is_list(transform: Node, key: str) -> bool:
    """Two numbers are one size, except in `scales=[...]`, where each is the side of a square."""
    node = transform.need(key)
    is_sides = key == "scales" and not node.text.startswith("(")
    return isinstance(node.value, list) and (is_sides or bool(node.get(0, 0)))


def _sizes(transform: Node) -> list[_Wh]:
    if not (key := _size_key(transform)):
        return []
    items = transform.need(key).items() if _is_list(transform, key) else [transform.need(key)]
    pairs = (x.two_items().value if isinstance(x.value, list) else [x, x] for x in items)
    return [(values.side_px(w), values.side_px(h)) for w, h in pairs]


def _branches(transform: Node) -> list[list[Node]]:
    """The lists of transforms that a wrapper runs, or chooses among."""
    inner = transform.get("transforms") or transform.get("policies")
    if inner is None or kind(transform) in ("Albu", *_RESIZES):
        return []
    branches = inner.items() if kind(transform) in ("RandomChoice", "AutoAugment") else [inner]
    return [node.value if isinstance(node.value, list) else [node] for node in branches]


def _final_resizes(transforms: list[Node]) -> list[Node]:
    """The transform that gives an image its last size: one for each way through the pipeline."""
    for transform in reversed(transforms):
        inner = str(transform.at("resize_type") or kind(transform)).rpartition(".")[2]
        if inner not in _RESIZES and re.search("Resize|ShortestSize", inner):
            raise transform.error(
                f"{inner} is not modelled; only Resize, RandomResize and RandomChoiceResize are"
            )
        if kind(transform) in _RESIZES and _size_key(transform):
            return [transform]
        if found := [node for branch in _branches(transform) for node in _final_resizes(branch)]:
            return found
    return []


def _final_sizes(transforms: list[Node]) -> _Sizes | None:
    resizes = _final_resizes(transforms)
    choices = list(map(_drawn, resizes))
    if len({choice.mode for choice in choices}) > 1:
        raise resizes[0].error("some branches of the pipeline keep the aspect and others stretch")
    drawn = [size for choice in choices for size in choice.drawn]
    return _Sizes(choices[0].mode, drawn) if choices else None


def _drawn(transform: Node) -> _Sizes:
    """Of a range, only its ends."""
    sizes = _sizes(transform)
    if ends := transform.get("ratio_range"):
        factors = [values.between(x, 0.01, 10, "a factor") for x in ends.two_items().value]
        sizes = [(int(w * x) or 1, int(h * x) or 1) for w, h in sizes for x in factors]
    holder = next((node for _, node in transform.walk() if node.get("keep_ratio")), transform)
    # MMDetection 2 calls the size img_scale, and keeps the aspect unless told otherwise.
    if holder.flag("keep_ratio", _size_key(transform) == "img_scale"):
        return _Sizes("short_side", [(max(wh), min(wh)) for wh in sizes])
    return _Sizes("stretch", sizes)


def _padding(tree: Node, train: list[Node]) -> Padding:
    preprocessor = tree.get("model", "data_preprocessor")
    pads = _all([*train, preprocessor], "|".join(_PADS))
    divisors = [preprocessor and preprocessor.get("pad_size_divisor")]
    divisors += [pad.get("size_divisor") for pad in pads]
    multiple = max(map(values.side_px, filter(None, divisors)), default=1)
    return Padding(multiple, max((wh for pad in pads for wh in _sizes(pad)), default=None))


def _steps(train: list[Node], assumed: Assumptions) -> Iterator[Step]:
    """A crop or an expansion changes the size of boxes only if a resize follows it."""
    last = max((i for i, node in enumerate(train) if _final_resizes([node])), default=-1)
    for i, transform in enumerate(train):
        name = kind(transform)
        if name == "RandomCrop" and i < last:
            fractions = transform.need("crop_size").two_items().value
            yield from values.crop(transform.at("crop_type"), fractions, transform, assumed)
        elif name in _MOSAICS and i < last:
            # A mosaic is twice as wide as an image, unless an affine's border crops it again.
            if not any(node.at("border") not in (None, [0, 0]) for node in train[i:last]):
                yield Scale(0.5, 0.5)
        elif name == "Resize" and (factor := transform.get("scale_factor")) and i > last:
            times = values.between(factor.get(0) or factor, 0.01, 10, "a factor")
            yield Scale(times, times)
        elif i <= last or name not in ("Expand", "MinIoURandomCrop"):
            yield from _scales([transform], assumed)
        for _, node in transform.walk():
            is_inner_crop = kind(node) == "RandomCrop" and node is not transform and i <= last
            if is_inner_crop or (_CHANGES_SCALE.search(kind(node)) and kind(node) not in _MODELLED):
                assumed.append(f"The {kind(node)} at {node.place} keeps the size of boxes.")


def _scales(transforms: list[Node], assumed: Assumptions) -> Iterator[Step]:
    for transform in transforms:
        name = kind(transform)
        if transform.value is UNKNOWN:
            assumed.append(
                f"The transform at {transform.place}, which is known only by running "
                "the config, keeps the size of boxes."
            )
        elif name.endswith("RandomAffine"):
            yield Scale(*_range(transform, "scaling_ratio_range", (0.5, 1.5)))
        elif name == "Expand":
            low, high = _range(transform, "ratio_range", (1, 4))
            yield Window(low, high, transform.number_at("prob", 0.5))
        elif name == "MinIoURandomCrop":
            assumed.append(CROP_ASSUMPTION)
            yield Window(transform.number_at("min_crop_size", 0.3, minimum=0.01), 1, CROP_CHANCE)
        elif name in ("RandomChoice", "RandomApply", "Compose") and _branches(transform):
            branches = [Augmentation(tuple(_scales(x, assumed))) for x in _branches(transform)]
            yield from one_of([*branches, Augmentation()], _chances(transform, len(branches)))


def _chances(wrapper: Node, n_branches: int) -> list[float]:
    """Weights for its branches, and last for running none."""
    if kind(wrapper) == "RandomApply":
        chance = min(wrapper.number_at("prob", 0.5), 1)
        return [chance, 1 - chance]
    if (listed := wrapper.get("prob")) is None:
        return [*[1] * n_branches, 0]
    weights = [item.number(0) for item in listed.items("a list of probabilities")]
    if len(weights) != n_branches or not any(weights):
        raise listed.unexpected(f"{n_branches} probabilities that add up to 1")
    return [*weights, 0]


def _range(transform: Node, key: str, default: tuple[float, float]) -> tuple[float, float]:
    node = transform.get(key)
    return (min(node.pair()), max(node.pair())) if node else default
