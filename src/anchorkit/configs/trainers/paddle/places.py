"""Where a Paddle config keeps its copies of the anchors and its sizes."""

from __future__ import annotations

from collections.abc import Iterator

from anchorkit.configs.description import (
    scaled_side,
)
from anchorkit.configs.syntax.tree import Keys, Node

HEAD: Keys = ("YOLOv3Head",)
DEFAULT_WH = (608, 608)


def transforms(tree: Node, reader: str, name: str) -> Iterator[Keys]:
    """The keys of the settings of each transform called `name`."""
    for group in ("sample_transforms", "batch_transforms"):
        listed = tree.get(reader, group)
        for position, transform in listed.entries() if listed else []:
            if name in dict(transform.entries()):
                yield reader, group, position, name


def copies(tree: Node) -> list[Keys]:
    """The head, then each target maker: all hold `anchors` and `anchor_masks`."""
    return [HEAD, *transforms(tree, "TrainReader", "Gt2YoloTarget")]


def class_count(tree: Node) -> Node | None:
    return tree.get(*HEAD, "num_classes") or tree.get("num_classes")


def level_strides(tree: Node) -> list[int]:
    """In the order of the masks."""
    n_levels = len(tree.need(*HEAD, "anchor_masks").items())
    places = [(*keys, "downsample_ratios") for keys in copies(tree)[1:]]
    listed = next(
        filter(None, (tree.get(*keys) for keys in [*places, ("YOLOv3Loss", "downsample")])), None
    )
    strides = [item.whole() for item in listed.items()] if listed else [32, 16, 8][:n_levels]
    if len(strides) != n_levels:
        raise (listed or tree).error(f"{len(strides)} strides for {n_levels} anchor_masks")
    return strides


def size_places(tree: Node, *readers: str) -> Iterator[Keys]:
    for reader in readers:
        for name in ("Resize", "BatchRandomResize", "RandomResize"):
            for keys in transforms(tree, reader, name):
                if tree.get(*keys, "target_size"):
                    yield *keys, "target_size"


def sizes_wh(tree: Node, keys: Keys) -> list[tuple[int, int]]:
    """The sizes at one of `size_places`. Paddle writes a size as one side or as [h, w]."""
    node = tree.need(*keys)
    is_choice = keys[-2] != "Resize" and isinstance(node.value, list)
    sizes = [
        [int(side) or 1 for side in item.pair()] if isinstance(item.value, list) else [item.whole()]
        for item in (node.items() if is_choice else [node])
    ]
    return [(size[-1], size[0]) for size in sizes]


def own_size(tree: Node) -> tuple[int, int] | None:
    """The size at which the model is evaluated, or else the largest at which it is trained."""
    keys = next(size_places(tree, "EvalReader", "TestReader", "TrainReader"), None)
    return max(sizes_wh(tree, keys)) if keys else None


def resized(tree: Node, keys: Keys, input_wh: tuple[int, int]) -> list[tuple[int, int]]:
    """`sizes_wh`, changed in proportion as the input size becomes `input_wh`."""
    own_w, own_h = own_size(tree) or input_wh
    stride = max(level_strides(tree))
    return [
        (scaled_side(w, input_wh[0] / own_w, stride), scaled_side(h, input_wh[1] / own_h, stride))
        for w, h in sizes_wh(tree, keys)
    ]
