"""The numbers of a generator, a matcher or a resize in a config, each checked where it stands."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anchorkit.configs.description import Assumptions
from anchorkit.configs.syntax.tree import MAX_ANCHORS, Node
from anchorkit.detector.augmentation import Window
from anchorkit.detector.generators import Numbers

MAX_INPUT_PX = 16_384

_MAX_LEVELS = 16
_MAX_RATIO = 1000
_SIZES = 0.001, 100_000


def between(node: Node, low: float, high: float, what: str) -> float:
    """A whole number comes back as an int, to be shown as one."""
    if type(node.value) not in (int, float) or not low <= node.value <= high:
        raise node.unexpected(f"{what} from {low:,g} to {high:,g}")
    return int(node.value) if node.value % 1 == 0 else float(node.value)


def size(node: Node) -> float:
    """A side of an anchor in pixels, or a factor on one."""
    return between(node, *_SIZES, "a size")


def sizes(listed: Node) -> Numbers:
    return tuple(map(size, listed.items("a list of sizes")))


def ratios(listed: Node) -> Numbers:
    items = listed.items("a list of aspect ratios")
    return tuple(between(item, 1 / _MAX_RATIO, _MAX_RATIO, "an aspect ratio") for item in items)


def iou(node: Node) -> float:
    return between(node, 0, 1, "an IoU")


def side_px(node: Node) -> int:
    """A side of an image, or a stride."""
    between(node, 1, MAX_INPUT_PX, "a number of pixels")
    return node.whole()


def rising(strides: Sequence[int], place: Node) -> tuple[int, ...]:
    if len(strides) > _MAX_LEVELS or list(strides) != sorted(strides):
        raise place.unexpected(f"at most {_MAX_LEVELS} levels, from the finest to the coarsest")
    return tuple(strides)


def check_count(per_cell: int, place: Node) -> None:
    if per_cell > MAX_ANCHORS:
        raise place.error(f"{per_cell:,} anchors in each cell; the limit is {MAX_ANCHORS:,}")


def crop(kind: str, fractions: Sequence[Node], place: Node, assumed: Assumptions) -> list[Window]:
    """A `RandomCrop` of Detectron2 or MMDetection that comes before the resize."""
    if kind not in ("relative", "relative_range"):
        assumed.append(
            f"The crop at {place.place}, whose effect depends on the size of each image, keeps the "
            "size of boxes."
        )
        return []
    side = math.sqrt(math.prod(between(part, 0.01, 1, "a fraction") for part in fractions))
    assumed.append("The random crop has the shape of the image.")
    return [Window(side, side if kind == "relative" else 1, 1)]
