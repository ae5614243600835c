"""How the pipelines of a RetinaNet, Faster R-CNN or SSD resize and pad, and how to change that."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from anchorkit.configs import generator_values as values
from anchorkit.configs.description import Assumptions, Description, assumed_size
from anchorkit.configs.syntax.inheritance import InheritedConfig
from anchorkit.configs.syntax.tree import UNKNOWN, Keys, Node
from anchorkit.configs.trainers.openmmlab import language
from anchorkit.detector import Padding, Preprocessing
from anchorkit.detector.augmentation import (
    CROP_ASSUMPTION,
    CROP_CHANCE,
    Augmentation,
    InputSizes,
    Scale,
    Step,
    Window,
    one_of,
    training_scale,
)
from anchorkit.errors import argument
from anchorkit.geometry.placement import Resize

_USUAL_LIMITS = 1333, 800
_SIDES_PER_RANGE = 17
_MOSAICS = ("Mosaic", "CachedMosaic")
_RESIZES = ("Resize", "RandomResize", "RandomChoiceResize", "MultiScaleFlipAug", *_MOSAICS)
_PADS = ("Pad", "BatchFixedSizePad")
_MODELLED = (*_RESIZES, "RandomAffine", "MinIoURandomCrop", "RandomCrop")
_CHANGES_SCALE = re.compile("Scale|Crop|Affine|Resize|Size|Perspective")
_LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader", "data")


class _Sizes(NamedTuple):
    """What a pipeline resizes to: (w, h), or for `short_side` the long and the short limit."""

    mode: Resize
    drawn: tuple[tuple[int, int], ...]


def read_resizing(tree: Node, ssd_side: int | None, assumed: Assumptions) -> Preprocessing:
    """At the config's own size. `ssd_side` is the input that an SSD's strides are made for."""
    train, test = language.pipeline(tree, "train"), language.pipeline(tree, "test")
    trained, tested = _final_sizes(train, assumed), _final_sizes(test, assumed)
    if not train:
        assumed.append("There is no scale augmentation, as no training pipeline was found.")
        trained = tested
    if trained is None and train and all(node.value is not UNKNOWN for node in train):
        trained = _Sizes("none", (_USUAL_LIMITS,))
    elif trained is None:
        usual = (ssd_side, ssd_side) if ssd_side else _USUAL_LIMITS
        trained = tested or _Sizes("stretch" if ssd_side else "short_side", (usual,))
        if not tested:
            assumed.append(assumed_size(usual))
    if tested and tested.mode != trained.mode:
        assumed.append("Testing resizes in another way than training; that of training is used.")
    input_wh = max((tested if tested and tested.mode == trained.mode else trained).drawn)
    return Preprocessing(
        input_wh,
        trained.mode,
        Augmentation(
            (*_steps(train, assumed), *training_scale(trained.drawn, input_wh, trained.mode))
        ),
        padding=_padding(tree, train),
    )


def size_changes(
    inherited: InheritedConfig, own: Preprocessing, input_wh: tuple[int, int]
) -> Iterator[tuple[Keys, Any]]:
    """Every size in the pipelines, changed in proportion as `own` gets the size `input_wh`."""
    tree, factors = inherited.tree, np.divide(input_wh, own.input_size)
    if input_wh == own.input_size:
        return
    if not any(_final_resizes(language.pipeline(tree, stage)) for stage in ("train", "test")):
        raise tree.error(
            f"no pipeline with a resize was found, so {argument('size')} cannot be written"
        )

    def scaled(wh: tuple[int, int]) -> list[int]:
        is_turned = own.resize == "short_side" and wh[0] < wh[1]
        return [max(round(x), 1) for x in np.multiply(wh, factors[:: -1 if is_turned else 1])]

    variables = filter(inherited.written_here, ("train_pipeline", "test_pipeline"))
    for root in (*variables, *_LOADERS, "model"):
        found = tree.get(root)
        for keys, node in found.walk((root,)) if found else []:
            if key := _size_key(node):
                sizes = [scaled(wh) for wh in _listed_sizes(node.need(key), key)]
                yield (*keys, key), sizes if _is_list(node.need(key), key) else sizes[0]
            if language.kind(node) == "RandomAffine" and node.get("border"):
                x, y = (round(-side.number()) for side in node.need("border").two_items().value)
                yield (*keys, "border"), [-side for side in scaled((x, y))] if x and y else [-x, -y]


def _size_key(transform: Node) -> str | None:
    """The key of a transform that holds a size of the resized image."""
    kind = language.kind(transform)
    names: tuple[str, ...] = ()
    if kind in (*_RESIZES, "MixUp", "CachedMixUp"):
        names = language.SIZE_KEYS
    elif kind in _PADS:
        names = ("size",)
    elif kind == "RandomCrop" and "absolute" in str(transform.at("crop_type") or "absolute"):
        names = ("crop_size",)
    return next(filter(transform.get, names), None)


def _is_list(node: Node, key: str) -> bool:
    """Two numbers are one size, except in `scales=[...]`, where each is the side of a square."""
    if not isinstance(node.value, list):
        return False
    return bool(node.get(0, 0)) or (key == "scales" and not node.text.startswith("("))


def _listed_sizes(node: Node, key: str) -> list[tuple[int, int]]:
    items = node.items() if _is_list(node, key) else [node]
    pairs = (x.two_items().value if isinstance(x.value, list) else [x, x] for x in items)
    return [(values.side_px(w), values.side_px(h)) for w, h in pairs]


def _branches(transform: Node) -> list[list[Node]]:
    """The lists of transforms that a wrapper runs, or chooses among."""
    inner = transform.get("transforms") or transform.get("policies")
    if inner is None or language.kind(transform) in ("Albu", *_RESIZES):
        return []
    if language.kind(transform) in ("RandomChoice", "AutoAugment"):
        return [x.value if isinstance(x.value, list) else [x] for x in inner.items()]
    return [inner.value if isinstance(inner.value, list) else [inner]]


def _final_resizes(transforms: list[Node]) -> list[Node]:
    """The transform that gives an image its last size: one for each way through the pipeline."""
    for transform in reversed(transforms):
        kind = language.kind(transform)
        if kind in _RESIZES and _size_key(transform):
            return [transform]
        inner = str(transform.at("resize_type") or kind).rpartition(".")[2]
        if inner not in _RESIZES and re.search("Resize|ShortestSize", inner):
            raise transform.error(
                "this resize is not modelled; only Resize, RandomResize and RandomChoiceResize are"
            )
        if found := [node for branch in _branches(transform) for node in _final_resizes(branch)]:
            return found
    return []


def _final_sizes(transforms: list[Node], assumed: Assumptions) -> _Sizes | None:
    resizes = _final_resizes(transforms)
    choices = list(dict.fromkeys(map(_drawn, resizes)))
    if len({choice.mode for choice in choices}) > 1:
        raise resizes[0].error("some branches of the pipeline keep the aspect and others stretch")
    if len(choices) > 1:
        assumed.append("The sizes of all branches of the pipeline are equally likely.")
    drawn = tuple(size for choice in choices for size in choice.drawn)
    return _Sizes(choices[0].mode, drawn) if choices else None


def _drawn(transform: Node) -> _Sizes:
    kind, key = language.kind(transform), _size_key(transform) or ""
    if (inner := transform.get("resize_type")) and inner.value not in ("Resize", "mmdet.Resize"):
        raise inner.unexpected("Resize, the only one that is modelled")
    sizes = _listed_sizes(transform.need(key), key)
    # MMDetection 2 calls the size img_scale, and keeps the aspect unless told otherwise.
    is_old = key == "img_scale"
    holder = next((node for _, node in transform.walk() if node.get("keep_ratio")), transform)
    keeps_ratio = holder.flag("keep_ratio", is_old)
    is_range = is_old and kind == "Resize" and transform.at("multiscale_mode") != "value"
    if len(sizes) == 2 and (is_range or kind == "RandomResize"):
        sizes = _between(*sizes)
    elif ends := transform.get("ratio_range"):
        low, high = sorted(values.between(x, 0.01, 10, "a factor") for x in ends.two_items().value)
        factors = np.linspace(low, high, 4 * _SIDES_PER_RANGE)
        sizes = [(int(w * x) or 1, int(h * x) or 1) for w, h in sizes[:1] for x in factors]
    if keeps_ratio:
        return _Sizes("short_side", tuple((max(wh), min(wh)) for wh in sizes))
    return _Sizes("stretch", tuple(sizes))


def _between(first: tuple[int, int], last: tuple[int, int]) -> list[tuple[int, int]]:
    """Each side is drawn on its own. If both vary, an even lattice stands for all the pairs."""
    ws, hs = (range(min(ends), max(ends) + 1) for ends in zip(first, last, strict=True))
    if min(len(ws), len(hs)) == 1:
        return list(product(ws, hs))
    lattice = (np.linspace(x[0], x[-1], _SIDES_PER_RANGE).round() for x in (ws, hs))
    return [(int(w), int(h)) for w, h in product(*lattice)]


def _steps(train: list[Node], assumed: Assumptions) -> Iterator[Step]:
    """A crop or an expansion changes the size of boxes only if a resize follows it."""
    last = max((i for i, node in enumerate(train) if _final_resizes([node])), default=-1)
    for i, transform in enumerate(train):
        kind = language.kind(transform)
        if kind == "RandomCrop" and i < last:
            fractions = transform.need("crop_size").two_items().value
            yield from values.crop(transform.at("crop_type"), fractions, transform, assumed)
        elif kind in _MOSAICS and i < last:
            # A mosaic is twice as wide as an image, unless an affine's border crops it again.
            if not any(node.at("border") not in (None, [0, 0]) for node in train[i:last]):
                yield Scale(0.5, 0.5)
        elif kind == "Resize" and (factor := transform.get("scale_factor")) and i > last:
            times = values.between(factor.get(0) or factor, 0.01, 10, "a factor")
            yield Scale(times, times)
        elif i <= last or kind not in ("Expand", "MinIoURandomCrop"):
            yield from scale_steps([transform], assumed)
        for _, node in transform.walk():
            name = language.kind(node)
            is_inner_crop = name == "RandomCrop" and node is not transform and i <= last
            if is_inner_crop or (_CHANGES_SCALE.search(name) and name not in _MODELLED):
                assumed.append(f"The transform at {node.place} keeps the size of boxes.")


def _padding(tree: Node, train: list[Node]) -> Padding:
    preprocessor = tree.get("model", "data_preprocessor")
    parts = [*train, *(node for _, node in (preprocessor.walk() if preprocessor else []))]
    pads = [node for node in parts if language.kind(node) in _PADS]
    divisors = [tree.get("model", "data_preprocessor", "pad_size_divisor")]
    divisors += [pad.get("size_divisor") for pad in pads]
    sizes = [wh for pad in pads if pad.get("size") for wh in _listed_sizes(pad.need("size"), "")]
    multiple = max(map(values.side_px, filter(None, divisors)), default=1)
    return Padding(multiple, max(sizes, default=None))


def read_preprocessing(
    tree: Node, usual_wh: tuple[int, int], assumed: Assumptions
) -> Preprocessing:
    if not (input_wh := language.own_size(tree)):
        assumed.append(assumed_size(input_wh := usual_wh))
    train = language.pipeline(tree, "train")
    if not train:
        assumed.append("There is no scale augmentation, as no training pipeline was found.")
    nested = [node for transform in train for _, node in transform.walk()]
    resizers = [node for node in nested if language.kind(node) in ("Resize", "RandomResize")]
    stretches = any(node.at("keep_ratio") is not True for node in resizers)
    filters = [node for node in nested if language.kind(node) == "YOLOv5RandomAffine"]
    return Preprocessing(
        input_wh,
        "stretch" if stretches else "letterbox",
        Augmentation(tuple(scale_steps(train, assumed))),
        min_side_px=max((node.number_at("min_bbox_size", 2) for node in filters), default=0.0),
        max_aspect=min(
            (node.number_at("max_aspect_ratio", 20, minimum=1) for node in filters),
            default=math.inf,
        ),
    )


def scale_steps(transforms: list[Node], assumed: Assumptions) -> Iterator[Step]:
    for transform in transforms:
        name = language.kind(transform)
        if transform.value is UNKNOWN:
            assumed.append(
                f"The transform at {transform.place}, which is known only by running "
                "the config, keeps the size of boxes."
            )
        elif name.endswith("RandomAffine"):
            yield Scale(*_range(transform, "scaling_ratio_range", (0.5, 1.5)))
        elif name == "Expand":
            yield Window(
                *_range(transform, "ratio_range", (1, 4)), transform.number_at("prob", 0.5)
            )
        elif name == "MinIoURandomCrop":
            assumed.append(CROP_ASSUMPTION)
            yield Window(transform.number_at("min_crop_size", 0.3, minimum=0.01), 1, CROP_CHANCE)
        elif name == "RandomChoice":
            branches = [_branch(node, assumed) for node in transform.need("transforms").items()]
            yield from one_of(branches, _weights(transform.get("prob"), len(branches)))
        elif name == "RandomApply":
            chance = min(transform.number_at("prob", 0.5), 1)
            branch = _branch(transform.need("transforms"), assumed)
            yield from one_of([branch, Augmentation()], [chance, 1 - chance])
        elif name == "Compose":
            yield from _branch(transform.need("transforms"), assumed).steps


def _branch(node: Node, assumed: Assumptions) -> Augmentation:
    """`node` is one transform or a list of them."""
    transforms = node.value if isinstance(node.value, list) else [node]
    return Augmentation(tuple(scale_steps(transforms, assumed)))


def _weights(listed: Node | None, n_branches: int) -> list[float]:
    if listed is None:
        return [1.0] * n_branches
    weights = [item.number(0) for item in listed.items("a list of probabilities")]
    if len(weights) != n_branches or not any(weights):
        raise listed.unexpected(f"{n_branches} probabilities that add up to 1")
    return weights


def with_training_sizes(tree: Node, found: Description) -> Description:
    own = found.detector.preprocessing
    sizes = _size_steps(tree, language.pipeline(tree, "train"), own.input_size)
    return found.with_preprocessing(augmentation=Augmentation((*own.augmentation.steps, *sizes)))


def _size_steps(tree: Node, train: list[Node], input_wh: tuple[int, int]) -> Iterator[Step]:
    """The training sizes, where they differ from the input size."""
    per_batch = tree.get("model", "data_preprocessor", "batch_augments")
    for _, transform in per_batch.entries() if per_batch else []:
        if sides := language.batch_sides(tree, transform, input_wh):
            # The batch gets this size whatever size the pipeline gave it.
            yield Scale(min(sides) / input_wh[1], max(sides) / input_wh[1])
            return
    last = next(filter(language.sizes_of, reversed(train)), None)
    sizes = (
        [language.resized(tree, size, input_wh) for size in language.sizes_of(last)] if last else []
    )
    if last and len(sizes) == 2 and not last.get("scales"):
        low, high = sorted(max(size) / max(input_wh) for size in sizes)
        yield Scale(low, high)
    elif sizes not in ([], [list(input_wh)]):
        yield InputSizes(tuple((w, h) for w, h in sizes), input_wh)


def _range(transform: Node, key: str, default: tuple[float, float]) -> tuple[float, float]:
    node = transform.get(key)
    low, high = sorted(node.pair()) if node else default
    return low, high
