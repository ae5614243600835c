"""Where an MMDetection or MMYOLO config keeps its anchors and its sizes."""

from __future__ import annotations

from anchorkit.configs.options import scaled_side
from anchorkit.configs.syntax.tree import Keys, Node

HEAD: Keys = ("model", "bbox_head")
RPN: Keys = ("model", "rpn_head")
PRIOR_COUNT: Keys = (*HEAD, "head_module", "num_base_priors")
DEFAULT_PRIOR_COUNT = 3
POINT_HEADS = ("YOLOv8Head", "YOLOXHead")
ANCHOR_HEADS = (
    "AnchorHead",
    "RPNHead",
    "RetinaHead",
    "RetinaSepBNHead",
    "PISARetinaHead",
    "SSDHead",
    "PISASSDHead",
    "ATSSHead",
    "GFLHead",
    "LDHead",
)
GENERATORS = ("AnchorGenerator", "SSDAnchorGenerator")
SIZE_KEYS = ("scale", "img_scale", "scales")


def kind(node: Node | None) -> str:
    """The `type` of a dict, without its scope."""
    named = node.at("type") if node else None
    return named.rpartition(".")[2] if isinstance(named, str) else ""


def generator(tree: Node) -> Keys:
    return *HEAD, "prior_generator" if tree.get(*HEAD, "prior_generator") else "anchor_generator"


def anchor_head(tree: Node) -> Keys:
    return RPN if tree.get(*RPN) else HEAD


def has_generator(tree: Node) -> bool:
    """Whether the anchors come from scales and ratios, by one of the generators that are read."""
    return kind(tree.get(*anchor_head(tree), "anchor_generator")) in GENERATORS


def class_count(tree: Node) -> Node | None:
    if tree.get(*RPN):
        # A cascade has a list of heads.
        heads = tree.get("model", "roi_head", "bbox_head")
        return heads and (heads.get("num_classes") or heads.get(0, "num_classes"))
    return tree.get(*HEAD, "head_module", "num_classes") or tree.get(*HEAD, "num_classes")


def level_strides(tree: Node) -> list[int]:
    """In the order of `base_sizes`."""
    stated = tree.get(*HEAD, "head_module", "featmap_strides") or tree.get(*HEAD, "strides")
    if kind(tree.get(*HEAD)) not in POINT_HEADS:
        stated = tree.need(*generator(tree), "strides")
    if stated is None:
        return [8, 16, 32]
    items = stated.items()
    return [(item.get(0) or item).whole() for item in items]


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


def sizes_of(transform: Node) -> list[list[float]]:
    """The (w, h) that a transform resizes to, or draws its size from."""
    node = next(filter(None, map(transform.get, SIZE_KEYS)), None)
    if not (node and any(word in kind(transform) for word in ("Resize", "Mosaic", "MultiScale"))):
        return []
    if type(node.value) is int:
        return [[node.positive()] * 2]
    return [item.pair() for item in node.items()] if node.get(0, 0) else [node.pair()]


def own_size(tree: Node) -> tuple[int, int] | None:
    """The size at which the model is tested, or else the largest at which it is trained."""
    transforms = [*pipeline(tree, "test"), *pipeline(tree, "train")]
    sizes = next(filter(None, map(sizes_of, transforms)), None)
    return (int(max(sizes)[0]) or 1, int(max(sizes)[1]) or 1) if sizes else None


def batch_sides(tree: Node, transform: Node, input_wh: tuple[int, int]) -> list[int]:
    """The least and greatest height that `transform` resizes whole batches to, if it does."""
    if not kind(transform).endswith("BatchSyncRandomResize"):
        return []
    sides = transform.need("random_size_range").pair()
    return [resized(tree, [side, side], input_wh)[1] for side in sides]


def resized(tree: Node, size_wh: list[float], input_wh: tuple[int, int]) -> list[int]:
    """`size_wh`, changed in proportion as the input size becomes `input_wh`."""
    stride = max(level_strides(tree))
    axes = zip(size_wh, input_wh, own_size(tree) or input_wh, strict=True)
    return [scaled_side(side, new / old, stride) for side, new, old in axes]
