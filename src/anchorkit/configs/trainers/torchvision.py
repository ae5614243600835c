"""torchvision's detection models, which have no file: the stock ones, and the lines to paste.

The lines assign the generator after the model is built, because most builders refuse it as an
argument, and the others could not load their weights with another number of anchors. Only layers
whose shape changes are replaced.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

from anchorkit.configs.description import Description, Program
from anchorkit.configs.trainer import Trainer
from anchorkit.configs.trainers import ANCHOR_FREE, TORCHVISION
from anchorkit.detector import Detector, Generator, Limit, Padding, Preprocessing
from anchorkit.detector.assigners.iou import Fallback, MaxIou
from anchorkit.detector.augmentation import Augmentation, training_scale
from anchorkit.detector.generators import TorchvisionAnchors, TorchvisionDefaultBoxes
from anchorkit.errors import ConfigError, Problem

MATCHER_FALLBACK = Fallback("all", "own_best")
SSD_FALLBACK = Fallback("first", "last_box")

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
_ADVICE = (
    "Paste the lines into your training program, and also wherever you load the trained model: "
    "its checkpoint holds no anchors."
)
_LEFT_TO_USER = 'raise NotImplementedError("build your own {} here, for {}")'
_SIZES = (32, 64, 128, 256, 512)


class Family(Enum):
    """The value is the base class in torchvision."""

    RCNN = "GeneralizedRCNN"
    RETINANET = "RetinaNet"
    SSD = "SSD"


@dataclass(frozen=True)
class TorchvisionModel(Program):
    """A model before any option or line changes it. It holds no reference to a live model.

    Attributes:
        head: torchvision's class of the head that predicts from anchors. None for a user's own.
        head_counts: The anchors per cell that it predicts on each level, if that is known.
        classes: Without the background. None if the model does not say.
        builder: The function that makes it. None if the user's program has made it as `model`.
        min_sizes: The short sides that training draws from. Testing uses the last.
        has_own_predictors: An R-CNN's last layers for classes or masks are not torchvision's.
        is_wrapped: `model` holds the detector, as DataParallel does.
    """

    family: Family
    head: str | None
    detector: Detector[Any]
    head_counts: tuple[int, ...] = ()
    classes: int | None = None
    builder: str | None = None
    min_sizes: tuple[int, ...] = ()
    has_masks: bool = False
    has_own_predictors: bool = False
    is_wrapped: bool = False

    def describe(
        self, name: str, assumptions: Iterable[str], problems: Sequence[Problem] = ()
    ) -> Description:
        return Description(
            path=Path(name),
            trainer=Trainer(
                "torchvision", fixed_input=self.family is Family.SSD, advice=(_ADVICE,)
            ),
            detector=self.detector,
            classes=self.classes,
            problems=problems,
            origin=self,
            assumptions=(*assumptions, "Your data loader does not crop or rescale the images."),
        )

    def lines(self, detector: Detector[Any], classes: int | None, from_scratch: bool) -> str:
        model, resized = "detector" if self.is_wrapped else "model", detector.preprocessing
        sizes = {} if resized == self.detector.preprocessing else _sizes(resized, self.min_sizes)
        classes = None if classes == self.classes else classes
        layers = list(_new_layers(self, model, detector.anchors.counts, classes))
        modules = _MODULES

        if self.builder:
            modules = {**modules, self.builder: _PACKAGE}
            weights = "weights=None, weights_backbone=None" if from_scratch else 'weights="DEFAULT"'
            arguments = [weights, *(f"{name}={value}" for name, value in sizes.items())]
            body = [f"model = {self.builder}({', '.join(arguments)})"]
        else:
            body = ["# After you build the model, and before you make the optimiser:"]
            if self.is_wrapped:
                kind = self.family.value
                body.append(f"detector = next(m for m in model.modules() if isinstance(m, {kind}))")
            body += [f"{model}.transform.{name} = {value}" for name, value in sizes.items()]
            layers += [f"{model}.to(next({model}.parameters()).device)"] * bool(layers)
        owner = f"{model}.rpn" if self.family is Family.RCNN else model
        body.append("# Checkpoints hold no anchors: run these lines before load_state_dict too.")
        body += [*_generator(owner, detector.anchors), *layers]

        words = set(re.findall(r"\w+", "\n".join(body)))
        imports = sorted(f"from {modules[name]} import {name}" for name in words & modules.keys())
        return "\n".join([*imports, "", *body]) + "\n"


def _pyramid(
    family: Family,
    strides: tuple[int, ...],
    sizes: Iterable[tuple[int, ...]],
    limits: tuple[int, int] = (1333, 800),
    min_sizes: tuple[int, ...] = (),
) -> TorchvisionModel:
    anchors = TorchvisionAnchors(
        feature_strides=strides, sizes=tuple(sizes), aspect_ratios=((0.5, 1, 2),) * len(strides)
    )
    head, high, low, limit = {
        Family.RCNN: ("RPNHead", 0.7, 0.3, Limit(100, "box_detections_per_img")),
        Family.RETINANET: ("RetinaNetHead", 0.5, 0.4, Limit(300, "detections_per_img")),
    }[family]
    matcher = MaxIou(positive=high, negative=low, fallback=MATCHER_FALLBACK)
    scale = training_scale([(limits[0], side) for side in min_sizes], limits, "short_side")
    resized = Preprocessing(limits, "short_side", Augmentation(scale), padding=Padding(32))
    detector = Detector(anchors, matcher, resized, max_detections=limit)
    return TorchvisionModel(family, head, detector, min_sizes=min_sizes)


def _ssd(head: str, max_detections: int, boxes: TorchvisionDefaultBoxes) -> TorchvisionModel:
    matcher = MaxIou(positive=0.5, negative=0.5, fallback=SSD_FALLBACK)
    stretched = Preprocessing(boxes.input_wh, "stretch", padding=Padding())
    limit = Limit(max_detections, "detections_per_img")
    return TorchvisionModel(
        Family.SSD, head, Detector(boxes, matcher, stretched, max_detections=limit)
    )


_rcnn = partial(_pyramid, Family.RCNN, (4, 8, 16, 32, 64), tuple(zip(_SIZES)))
_mobile_rcnn = partial(_pyramid, Family.RCNN, (32, 32, 64), [_SIZES] * 3)
_OCTAVES = [tuple(int(size * 2 ** (i / 3)) for i in range(3)) for size in _SIZES]
_RETINANET = _pyramid(Family.RETINANET, (8, 16, 32, 64, 128), _OCTAVES)

# Under the names of their builders in `torchvision.models.detection`.
BUILDERS = {
    "fasterrcnn_resnet50_fpn": _rcnn(),
    "fasterrcnn_resnet50_fpn_v2": _rcnn(),
    "fasterrcnn_mobilenet_v3_large_fpn": _mobile_rcnn(),
    "fasterrcnn_mobilenet_v3_large_320_fpn": _mobile_rcnn((640, 320)),
    "maskrcnn_resnet50_fpn": replace(_rcnn(), has_masks=True),
    "maskrcnn_resnet50_fpn_v2": replace(_rcnn(), has_masks=True),
    "keypointrcnn_resnet50_fpn": _rcnn(min_sizes=tuple(range(640, 801, 32))),
    "retinanet_resnet50_fpn": _RETINANET,
    "retinanet_resnet50_fpn_v2": _RETINANET,
    "ssd300_vgg16": _ssd(
        "SSDHead",
        200,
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
        300,
        TorchvisionDefaultBoxes(
            feature_strides=(16, 32, 64, 128, 256, 512),
            input_wh=(320, 320),
            aspect_ratios=((2, 3),) * 6,
            scales=(0.2, 0.35, 0.5, 0.65, 0.8, 0.95, 1),
        ),
    ),
}


def stock_model(given: str) -> Description:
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
    assumption = "The model is as its builder makes it. If you change it, pass the model in Python."
    return replace(BUILDERS[builder], builder=builder).describe(TORCHVISION + builder, [assumption])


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
    target: TorchvisionModel, model: str, counts: list[int], classes: int | None
) -> Iterator[str]:
    """`classes` is None if their number stays."""
    is_recounted = counts != list(target.head_counts or target.detector.anchors.counts)
    is_rcnn = target.family is Family.RCNN
    if classes:
        yield f"num_classes = {classes + 1}  # label 0 is the background"
        yield from _roi_predictors(model, target) if is_rcnn else ()
    # An RPN has one class, whatever the dataset has.
    if not is_recounted and (is_rcnn or not classes):
        return
    if target.head is None:
        needs = f"{counts} anchors per cell" + " and num_classes" * bool(classes)
        yield _LEFT_TO_USER.format("head", needs)
    elif is_rcnn:
        yield f"head = {model}.rpn.head"
        yield f"new = RPNHead(head.cls_logits.in_channels, {counts[0]})"
        yield "head.cls_logits, head.bbox_pred = new.cls_logits, new.bbox_pred"
    elif target.family is Family.SSD:
        if not classes:
            yield f"num_classes = {model}.head.classification_head.num_columns"
        yield from _ssd_head(model, target.head, counts, is_recounted)
    else:
        if not classes:
            yield f"num_classes = {model}.head.classification_head.num_classes"
        yield from _retinanet_head(model, counts[0], is_recounted)


def _roi_predictors(model: str, target: TorchvisionModel) -> Iterator[str]:
    if target.has_own_predictors:
        yield _LEFT_TO_USER.format("predictors", "num_classes")
        return
    yield f"roi = {model}.roi_heads"
    yield "channels = roi.box_predictor.cls_score.in_features"
    yield "roi.box_predictor = FastRCNNPredictor(channels, num_classes)"
    if target.has_masks:
        yield "channels = roi.mask_predictor.conv5_mask.in_channels"
        yield "roi.mask_predictor = MaskRCNNPredictor(channels, 256, num_classes)"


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
