"""The Python lines that give a torchvision model the anchors, size and classes of a config.

The generator is assigned after the model is built, because most builders refuse it as an argument,
and the others could not load their weights with another number of anchors. Only layers whose shape
changes are replaced.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from anchorkit.configs.description import Description, Program
from anchorkit.configs.trainer import Trainer
from anchorkit.configs.trainers import ANCHOR_FREE, TORCHVISION
from anchorkit.detector import Detector, Generator, Padding, Preprocessing
from anchorkit.detector.assigners.iou import Fallback, MaxIou
from anchorkit.detector.augmentation import Augmentation, training_scale
from anchorkit.detector.generators import TorchvisionAnchors, TorchvisionDefaultBoxes
from anchorkit.errors import ConfigError, Problem

_MAX_LITERAL_CHARS = 70
_PACKAGE = "torchvision.models.detection"
_MODULES = {
    "partial": "functools",
    "BatchNorm2d": "torch.nn",
    "AnchorGenerator": f"{_PACKAGE}.anchor_utils",
    "DefaultBoxGenerator": f"{_PACKAGE}.anchor_utils",
    "FastRCNNPredictor": f"{_PACKAGE}.faster_rcnn",
    "GeneralizedRCNN": f"{_PACKAGE}.generalized_rcnn",
    "MaskRCNNPredictor": f"{_PACKAGE}.mask_rcnn",
    "RetinaNet": f"{_PACKAGE}.retinanet",
    "RetinaNetHead": f"{_PACKAGE}.retinanet",
    "RPNHead": f"{_PACKAGE}.rpn",
    "SSD": f"{_PACKAGE}.ssd",
    "SSDHead": f"{_PACKAGE}.ssd",
    "SSDLiteHead": f"{_PACKAGE}.ssdlite",
}


class Family(Enum):
    """The value is the base class in torchvision."""

    RCNN = "GeneralizedRCNN"
    RETINANET = "RetinaNet"
    SSD = "SSD"


@dataclass(frozen=True, kw_only=True)
class Target:
    """The model that the lines will change.

    Attributes:
        head: torchvision's class of the head that predicts from anchors. None for a user's own.
        head_counts: The anchors per cell that this head predicts on each level.
        classes: Without the background. None if the model does not say.
        builder: The function that makes it. None if the user's program has made it as `model`.
        has_own_predictors: An R-CNN's last layers for classes or masks are not torchvision's.
        is_wrapped: `model` holds the detector, as DataParallel does.
    """

    family: Family
    head: str | None
    head_counts: tuple[int, ...]
    classes: int | None = None
    builder: str | None = None
    min_sizes: tuple[int, ...] = ()
    has_masks: bool = False
    has_own_predictors: bool = False
    is_wrapped: bool = False


def lines_for(
    target: Target,
    own: Preprocessing,
    detector: Detector[Generator],
    classes: int | None,
    from_scratch: bool,
) -> str:
    """`own` is what the model does without these lines."""
    model = "detector" if target.is_wrapped else "model"
    preprocessing = detector.preprocessing
    sizes = {} if preprocessing == own else _sizes(preprocessing, target.min_sizes)
    classes = None if classes == target.classes else classes
    layers = list(_new_layers(target, model, detector.anchors.counts, classes))
    modules = _MODULES

    if target.builder:
        modules = {**modules, target.builder: _PACKAGE}
        weights = "weights=None, weights_backbone=None" if from_scratch else 'weights="DEFAULT"'
        arguments = [weights, *(f"{name}={value}" for name, value in sizes.items())]
        body = [f"model = {target.builder}({', '.join(arguments)})"]
    else:
        body = ["# After you build the model, and before you make the optimiser:"]
        if target.is_wrapped:
            kind = target.family.value
            body.append(f"detector = next(m for m in model.modules() if isinstance(m, {kind}))")
        body += [f"{model}.transform.{name} = {value}" for name, value in sizes.items()]
        layers += [f"{model}.to(next({model}.parameters()).device)"] * bool(layers)
    owner = f"{model}.rpn" if target.family is Family.RCNN else model
    body.append("# Checkpoints hold no anchors: run these lines before load_state_dict too.")
    body += [*_generator(owner, detector.anchors), *layers]

    words = set(re.findall(r"\w+", "\n".join(body)))
    imports = sorted(f"from {modules[name]} import {name}" for name in words & modules.keys())
    return "\n".join([*imports, "", *body]) + "\n"


def _sizes(preprocessing: Preprocessing, min_sizes: tuple[int, ...]) -> dict[str, object]:
    if preprocessing.resize == "stretch":
        return {"fixed_size": preprocessing.input_size}
    long, short = preprocessing.input_size
    # Testing uses the last.
    scaled = (max(round(side * short / min_sizes[-1]), 1) for side in min_sizes)
    others = dict.fromkeys(side for side in scaled if side != short)
    return {"min_size": (*others, short), "max_size": long}


def _generator(owner: str, generator: Generator) -> Iterator[str]:
    yield f"{owner}.anchor_generator = {generator.name}("
    for name, value in generator.parameters.items():
        if isinstance(value, tuple):
            yield f"    {name}={_literal(value, generator.name == 'DefaultBoxGenerator')},"
        elif value is False:
            yield f"    {name}=False,"
    yield ")"


def _literal(values: tuple[Any, ...], as_lists: bool) -> str:
    """In the types that TorchScript expects: one for all the numbers, and lists for SSD."""
    is_nested = isinstance(values[0], tuple)
    rows = [row if isinstance(row, tuple) else (row,) for row in values]
    kind = float if any(number % 1 for row in rows for number in row) else int
    sequence = list if as_lists else tuple
    items = [sequence(map(kind, row)) if is_nested else kind(row[0]) for row in rows]
    if is_nested and len(set(rows)) == 1 < len(rows):
        return f"{sequence(items[:1])} * {len(rows)}"
    text = str(sequence(items))
    if is_nested and len(text) > _MAX_LITERAL_CHARS:
        return text[0] + "".join(f"\n        {item}," for item in items) + f"\n    {text[-1]}"
    return text


def _new_layers(
    target: Target, model: str, counts: list[int], classes: int | None
) -> Iterator[str]:
    """`classes` is None if their number stays."""
    is_recounted = tuple(counts) != target.head_counts
    if not (is_recounted or classes):
        return
    if classes:
        yield f"num_classes = {classes + 1}  # label 0 is the background"
    if target.family is Family.RCNN:
        yield from _roi_predictors(model, target) if classes else ()
        if not is_recounted:
            return
    if target.head is None:
        needs = f"{counts} anchors per cell" + " and num_classes" * bool(classes)
        yield _left_to_user("head", needs)
    elif target.family is Family.RCNN:
        yield from _rpn_head(model, counts[0])
    else:
        if not classes:
            name = "num_columns" if target.family is Family.SSD else "num_classes"
            yield f"num_classes = {model}.head.classification_head.{name}"
        if target.family is Family.SSD:
            yield from _ssd_head(model, target.head, counts, is_recounted)
        else:
            yield from _retinanet_head(model, counts[0], is_recounted)


def _left_to_user(part: str, needs: str) -> str:
    return f'raise NotImplementedError("build your own {part} here, for {needs}")'


def _roi_predictors(model: str, target: Target) -> Iterator[str]:
    if target.has_own_predictors:
        yield _left_to_user("predictors", "num_classes")
        return
    yield f"roi = {model}.roi_heads"
    yield "channels = roi.box_predictor.cls_score.in_features"
    yield "roi.box_predictor = FastRCNNPredictor(channels, num_classes)"
    if target.has_masks:
        yield "channels = roi.mask_predictor.conv5_mask.in_channels"
        yield "roi.mask_predictor = MaskRCNNPredictor(channels, 256, num_classes)"


def _rpn_head(model: str, count: int) -> Iterator[str]:
    yield f"head = {model}.rpn.head"
    yield f"new = RPNHead(head.cls_logits.in_channels, {count})"
    yield "head.cls_logits, head.bbox_pred = new.cls_logits, new.bbox_pred"


def _retinanet_head(model: str, count: int, is_recounted: bool) -> Iterator[str]:
    yield f"head = {model}.head.classification_head"
    yield f"new = RetinaNetHead(head.cls_logits.in_channels, {count}, num_classes)"
    yield "head.cls_logits = new.classification_head.cls_logits"
    yield f"head.num_anchors, head.num_classes = {count}, num_classes"
    if is_recounted:
        yield f"{model}.head.regression_head.bbox_reg = new.regression_head.bbox_reg"


def _ssd_head(model: str, head: str, counts: list[int], is_recounted: bool) -> Iterator[str]:
    conv, norm = "block", ""
    if head == "SSDLiteHead":
        conv, norm = "block[-1]", ", norm"
        yield "norm = partial(BatchNorm2d, eps=0.001, momentum=0.03)"
    yield f"channels = [{conv}.in_channels for block in {model}.head.regression_head.module_list]"
    yield f"new = {head}(channels, {counts}, num_classes{norm})"
    part = "" if is_recounted else ".classification_head"
    yield f"{model}.head{part} = new{part}"


MATCHER_FALLBACK = Fallback("all", "own_best")
SSD_FALLBACK = Fallback("first", "last_box")

_ADVICE = (
    "Paste the lines into your training program, and also wherever you load the trained model: "
    "its checkpoint holds no anchors."
)


@dataclass(frozen=True)
class TorchvisionModel(Program):
    """A model before any option changes it. It holds no reference to a live model."""

    name: str
    detector: Detector[Any]
    target: Target
    problems: tuple[Problem, ...] = ()
    assumptions: tuple[str, ...] = ()

    def describe(self) -> Description:
        is_fixed = self.target.family is Family.SSD
        return Description(
            path=Path(self.name),
            trainer=Trainer("torchvision", fixed_input=is_fixed, advice=(_ADVICE,)),
            detector=self.detector,
            classes=self.target.classes,
            problems=self.problems,
            origin=self,
            assumptions=(
                *self.assumptions,
                "Your data loader does not crop or rescale the images.",
            ),
        )

    def lines(self, detector: Detector[Any], classes: int | None, from_scratch: bool) -> str:
        return lines_for(self.target, self.detector.preprocessing, detector, classes, from_scratch)


_SIZES = (32, 64, 128, 256, 512)
_RPN = MaxIou(positive=0.7, negative=0.3, fallback=MATCHER_FALLBACK)


class _Stock(NamedTuple):
    family: Family
    head: str
    detector: Detector[Any]


def _anchors(strides: tuple[int, ...], sizes: Iterable[tuple[int, ...]]) -> TorchvisionAnchors:
    ratios = ((0.5, 1, 2),) * len(strides)
    return TorchvisionAnchors(feature_strides=strides, sizes=tuple(sizes), aspect_ratios=ratios)


def _short_side(limits: tuple[int, int] = (1333, 800)) -> Preprocessing:
    return Preprocessing(limits, "short_side", padding=Padding(32))


def _rcnn(anchors: TorchvisionAnchors, preprocessing: Preprocessing) -> _Stock:
    return _Stock(Family.RCNN, "RPNHead", Detector(anchors, _RPN, preprocessing))


def _ssd(head: str, boxes: TorchvisionDefaultBoxes) -> _Stock:
    matcher = MaxIou(positive=0.5, negative=0.5, fallback=SSD_FALLBACK)
    stretched = Preprocessing(boxes.input_wh, "stretch", padding=Padding())
    return _Stock(Family.SSD, head, Detector(boxes, matcher, stretched))


_FPN_RCNN = _rcnn(_anchors((4, 8, 16, 32, 64), zip(_SIZES)), _short_side())
_MOBILE_ANCHORS = _anchors((32, 32, 64), [_SIZES] * 3)
_OCTAVES = [tuple(int(size * 2 ** (i / 3)) for i in range(3)) for size in _SIZES]
_RETINANET = _Stock(
    Family.RETINANET,
    "RetinaNetHead",
    Detector(
        _anchors((8, 16, 32, 64, 128), _OCTAVES),
        MaxIou(positive=0.5, negative=0.4, fallback=MATCHER_FALLBACK),
        _short_side(),
    ),
)

BUILDERS = {
    "fasterrcnn_resnet50_fpn": _FPN_RCNN,
    "fasterrcnn_resnet50_fpn_v2": _FPN_RCNN,
    "fasterrcnn_mobilenet_v3_large_fpn": _rcnn(_MOBILE_ANCHORS, _short_side()),
    "fasterrcnn_mobilenet_v3_large_320_fpn": _rcnn(_MOBILE_ANCHORS, _short_side((640, 320))),
    "maskrcnn_resnet50_fpn": _FPN_RCNN,
    "maskrcnn_resnet50_fpn_v2": _FPN_RCNN,
    "keypointrcnn_resnet50_fpn": _rcnn(
        _FPN_RCNN.detector.anchors,
        Preprocessing(
            (1333, 800),
            "short_side",
            Augmentation(training_scale([(1333, 640), (1333, 800)], (1333, 800), "short_side")),
            padding=Padding(32),
        ),
    ),
    "retinanet_resnet50_fpn": _RETINANET,
    "retinanet_resnet50_fpn_v2": _RETINANET,
    "ssd300_vgg16": _ssd(
        "SSDHead",
        TorchvisionDefaultBoxes(
            feature_strides=(8, 16, 32, 64, 128, 512),  # for grids of 38, 19, 10, 5, 3 and 1
            input_wh=(300, 300),
            aspect_ratios=((2,), (2, 3), (2, 3), (2, 3), (2,), (2,)),
            scales=(0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05),
            steps=(8, 16, 32, 64, 100, 300),
        ),
    ),
    "ssdlite320_mobilenet_v3_large": _ssd(
        "SSDLiteHead",
        TorchvisionDefaultBoxes(
            feature_strides=(16, 32, 64, 128, 256, 512),
            input_wh=(320, 320),
            aspect_ratios=((2, 3),) * 6,
            scales=(0.2, 0.35, 0.5, 0.65, 0.8, 0.95, 1),
        ),
    ),
}


def stock_model(given: str) -> TorchvisionModel:
    """`given` is `torchvision:NAME`."""
    builder = given.partition(":")[2].strip().lower()
    if builder == "fcos_resnet50_fpn":
        raise ConfigError(f"{given}: {ANCHOR_FREE}")
    if builder not in BUILDERS:
        close = get_close_matches(builder, BUILDERS, n=1)
        guess = f" Did you mean {TORCHVISION}{close[0]}?" if close else ""
        raise ConfigError(
            f"{given}: torchvision has no such detector with anchors.{guess} The names are "
            f"{', '.join(BUILDERS)}"
        )
    family, head, detector = BUILDERS[builder]
    target = Target(
        family=family,
        head=head,
        head_counts=tuple(detector.anchors.counts),
        builder=builder,
        min_sizes=tuple(range(640, 801, 32)) if builder.startswith("keypoint") else (),
        has_masks=builder.startswith("maskrcnn"),
    )
    assumption = "The model is as its builder makes it. If you change it, pass the model in Python."
    return TorchvisionModel(TORCHVISION + builder, detector, target, assumptions=(assumption,))
