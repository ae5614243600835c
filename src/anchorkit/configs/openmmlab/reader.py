"""An MMDetection or MMYOLO config as a `Config`."""

from __future__ import annotations

from collections.abc import Iterator

from anchorkit.configs.config import Config
from anchorkit.configs.formats import ANCHOR_FREE, SCALE_AND_RATIO
from anchorkit.configs.inheritance import Family
from anchorkit.configs.level import Level, listed_in_turn
from anchorkit.configs.openmmlab import places
from anchorkit.configs.openmmlab.language import LANGUAGE
from anchorkit.configs.request import OTA_ASSUMPTION, Request
from anchorkit.configs.source import Source
from anchorkit.configs.trainer import Trainer
from anchorkit.configs.tree import UNKNOWN, Node
from anchorkit.detector.assigners import BestShape, Ratio, ShapeAssigner
from anchorkit.detector.augmentation import (
    CROP_ASSUMPTION,
    CROP_CHANCE,
    Augmentation,
    InputSizes,
    Scale,
    Step,
    Window,
)
from anchorkit.errors import ConfigError, Problem

MMDETECTION = Trainer("MMDetection", equal_counts=True)
MMYOLO = Trainer(
    "MMYOLO",
    equal_counts=True,
    advice=("A checkpoint trained with YOLOAutoAnchorHook brings its own anchors.",),
)


def read(source: Source, request: Request) -> Config:
    family = Family(source, LANGUAGE)
    tree = family.tree
    _check_kind(family)
    for reference in family.missing:
        request.assume(f"The base {reference.value!r}, which was not found, changes nothing here.")
    head = tree.need(*places.HEAD)
    is_mmyolo = bool(head.get("prior_generator"))
    listed = tree.need(*places.generator(tree), "base_sizes")
    levels = _levels(listed, places.level_strides(tree))
    anchors, masks = listed_in_turn(levels)
    own_wh = places.own_size(tree)
    usual_wh, because = (640, 640) if is_mmyolo else (608, 608), None if own_wh else "as is usual"
    input_wh = request.input_size(own_wh or usual_wh, levels[-1].stride, because=because)
    train = places.pipeline(tree, "train")
    stretches = any(
        t.at("keep_ratio") is not True
        for t in train
        if places.kind(t) in ("Resize", "RandomResize")
    )
    classes = head.get("head_module", "num_classes") or head.get("num_classes")
    rule = _ratio_rule(head, request) if is_mmyolo else _grid_rule(tree, request)
    is_covered = places.kind(head) in ("YOLOV3Head", "YOLOv5Head", "YOLOv7Head")
    return Config(
        path=source.path,
        trainer=MMYOLO if is_mmyolo else MMDETECTION,
        anchors=anchors,
        masks=masks,
        strides=tuple(level.stride for level in levels),
        classes=classes.whole() if classes else None,
        input_size=input_wh,
        resize=request.resize_mode("stretch" if stretches else "letterbox"),
        rule=rule,
        augmentation=Augmentation(tuple(_steps(tree, train, input_wh, request))),
        min_side_px=2.0 if is_mmyolo else 0.0,
        loss_settings={"anchor_t": rule.anchor_t} if isinstance(rule, Ratio) else {},
        problems=tuple(_faults(family, listed, len(masks[0]))),
        head_options={"flavour": "v5" if is_mmyolo else "v3"} if is_covered else None,
        origin=family.origin,
    ).with_order_checked(listed)


def _check_kind(family: Family) -> None:
    tree = family.tree
    found = tree.get(*places.generator(tree))
    if places.kind(found) == "YOLOAnchorGenerator":
        return
    model = tree.get("model")
    parts = list(model.walk()) if model else []
    if any("AnchorGenerator" in places.kind(node) for _, node in parts):
        raise ConfigError(f"{tree.source.path}: {SCALE_AND_RATIO}")
    way = places.generator(tree)
    for keys, node in parts:
        if node.value is UNKNOWN and ("model", *keys) == (*way, "type")[: len(keys) + 1]:
            raise node.unexpected("a literal")
    if places.kind(tree.get(*places.HEAD)) and not (found and found.get("base_sizes")):
        raise ConfigError(f"{tree.source.path}: {ANCHOR_FREE}")
    if family.missing:
        reference = family.missing[0]
        raise reference.error(f"the base file {reference.value!r} was not found, nor any anchors")
    raise ConfigError(f"{tree.source.path}: no model.bbox_head with a YOLOAnchorGenerator")


def _levels(listed: Node, strides: list[int]) -> list[Level]:
    rows = [row.pairs() for row in listed.items("a list of (w, h) pairs for each level")]
    if len(rows) != len(strides) or len({len(row) for row in rows}) > 1:
        raise listed.error(
            f"the levels have {[len(row) for row in rows]} anchors; expected the same number for "
            f"each of the strides {strides}"
        )
    return sorted(map(Level, strides, rows), key=lambda level: level.stride)


def _ratio_rule(head: Node, request: Request) -> ShapeAssigner:
    if places.kind(head) == "YOLOv7Head":
        request.assume(OTA_ASSUMPTION)
    return Ratio(head.number_at("prior_match_thr", 4, minimum=1))


def _grid_rule(tree: Node, request: Request) -> ShapeAssigner:
    request.assume(
        "GridAssigner compares anchors by their IoU with the box from the middle of its cell; "
        "the best-shape rule stands in."
    )
    assigner = tree.get("model", "train_cfg", "assigner") or tree.get("train_cfg", "assigner")
    return BestShape(assigner.number_at("pos_iou_thr", 0.5) if assigner else 0.5)


def _faults(family: Family, listed: Node, count: int) -> Iterator[Problem]:
    variable = family.own.get("anchors")
    if variable and isinstance(variable.value, list) and variable.plain() != listed.plain():
        yield variable.problem(
            "copies_differ", "anchors is not passed to the model's base_sizes, so it has no effect"
        )
    if module := family.tree.get(*places.PRIOR_COUNT[:-1]):
        declared = module.number_at("num_base_priors", places.DEFAULT_PRIOR_COUNT)
        if declared != count:
            yield (module.get("num_base_priors") or module).problem(
                "num_mismatch",
                f"num_base_priors is {declared:g}, but each level has {count} anchors",
            )


def _steps(
    tree: Node, train: list[Node], input_wh: tuple[int, int], request: Request
) -> Iterator[Step]:
    if not train:
        request.assume("There is no scale augmentation, as no training pipeline was found.")
    for transform in train:
        name = places.kind(transform)
        if name.endswith("RandomAffine"):
            yield Scale(*_range(transform, "scaling_ratio_range", (0.5, 1.5)))
        elif name == "Expand":
            yield Window(
                *_range(transform, "ratio_range", (1, 4)), transform.number_at("prob", 0.5)
            )
        elif name == "MinIoURandomCrop":
            request.assume(CROP_ASSUMPTION)
            yield Window(transform.number_at("min_crop_size", 0.3, minimum=0.01), 1, CROP_CHANCE)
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
