"""What the training pipeline of an MMDetection or MMYOLO config does to boxes."""

from __future__ import annotations

import math
from collections.abc import Iterator

from anchorkit.configs.options import ReadOptions
from anchorkit.configs.syntax.tree import UNKNOWN, Node
from anchorkit.configs.trainers.openmmlab import places
from anchorkit.detector import Preprocessing
from anchorkit.detector.augmentation import (
    CROP_ASSUMPTION,
    CROP_CHANCE,
    Augmentation,
    InputSizes,
    Scale,
    Step,
    Window,
    one_of,
)


def read_preprocessing(
    tree: Node, input_wh: tuple[int, int], options: ReadOptions
) -> Preprocessing:
    train = places.pipeline(tree, "train")
    if not train:
        options.assume("There is no scale augmentation, as no training pipeline was found.")
    nested = [node for transform in train for _, node in transform.walk()]
    resizers = [node for node in nested if places.kind(node) in ("Resize", "RandomResize")]
    stretches = any(node.at("keep_ratio") is not True for node in resizers)
    filters = [node for node in nested if places.kind(node) == "YOLOv5RandomAffine"]
    return Preprocessing(
        input_wh,
        options.resize_mode("stretch" if stretches else "letterbox"),
        Augmentation((*scale_steps(train, options), *_size_steps(tree, train, input_wh))),
        min_side_px=max((node.number_at("min_bbox_size", 2) for node in filters), default=0.0),
        max_aspect=min(
            (node.number_at("max_aspect_ratio", 20, minimum=1) for node in filters),
            default=math.inf,
        ),
    )


def scale_steps(transforms: list[Node], options: ReadOptions) -> Iterator[Step]:
    for transform in transforms:
        name = places.kind(transform)
        if transform.value is UNKNOWN:
            options.assume(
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
            options.assume(CROP_ASSUMPTION)
            yield Window(transform.number_at("min_crop_size", 0.3, minimum=0.01), 1, CROP_CHANCE)
        elif name == "RandomChoice":
            branches = [_branch(node, options) for node in transform.need("transforms").items()]
            yield from one_of(branches, _weights(transform.get("prob"), len(branches)))
        elif name == "RandomApply":
            chance = min(transform.number_at("prob", 0.5), 1)
            branch = _branch(transform.need("transforms"), options)
            yield from one_of([branch, Augmentation()], [chance, 1 - chance])
        elif name == "Compose":
            yield from _branch(transform.need("transforms"), options).steps


def _branch(node: Node, options: ReadOptions) -> Augmentation:
    """`node` is one transform or a list of them."""
    transforms = node.value if isinstance(node.value, list) else [node]
    return Augmentation(tuple(scale_steps(transforms, options)))


def _weights(listed: Node | None, n_branches: int) -> list[float]:
    if listed is None:
        return [1.0] * n_branches
    weights = [item.number(0) for item in listed.items("a list of probabilities")]
    if len(weights) != n_branches or not any(weights):
        raise listed.unexpected(f"{n_branches} probabilities that add up to 1")
    return weights


def _size_steps(tree: Node, train: list[Node], input_wh: tuple[int, int]) -> Iterator[Step]:
    """The training sizes, where they differ from the input size."""
    per_batch = tree.get("model", "data_preprocessor", "batch_augments")
    for _, transform in per_batch.entries() if per_batch else []:
        if sides := places.batch_sides(tree, transform, input_wh):
            # The batch gets this size whatever size the pipeline gave it.
            yield Scale(min(sides) / input_wh[1], max(sides) / input_wh[1])
            return
    last = next(filter(places.sizes_of, reversed(train)), None)
    sizes = [places.resized(tree, size, input_wh) for size in places.sizes_of(last)] if last else []
    if last and len(sizes) == 2 and not last.get("scales"):
        low, high = sorted(max(size) / max(input_wh) for size in sizes)
        yield Scale(low, high)
    elif sizes not in ([], [list(input_wh)]):
        yield InputSizes(tuple((w, h) for w, h in sizes), input_wh)


def _range(transform: Node, key: str, default: tuple[float, float]) -> tuple[float, float]:
    node = transform.get(key)
    low, high = sorted(node.pair()) if node else default
    return low, high
