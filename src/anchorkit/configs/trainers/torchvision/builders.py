"""The stock models, under the names of their builders in `torchvision.models.detection`."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, NamedTuple

from anchorkit.configs.trainers import ANCHOR_FREE, TORCHVISION
from anchorkit.configs.trainers.torchvision.lines import Family, Target
from anchorkit.configs.trainers.torchvision.model import (
    MATCHER_FALLBACK,
    SSD_FALLBACK,
    TorchvisionModel,
)
from anchorkit.detector import Detector, Padding, Preprocessing
from anchorkit.detector.assigners.iou import MaxIou
from anchorkit.detector.generators.pytorch import TorchvisionAnchors, TorchvisionDefaultBoxes
from anchorkit.errors import ConfigError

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
            padding=Padding(32),
            training_sizes=tuple((1333, side) for side in range(640, 801, 32)),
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
        has_masks=builder.startswith("maskrcnn"),
    )
    assumption = "The model is as its builder makes it. If you change it, pass the model in Python."
    return TorchvisionModel(TORCHVISION + builder, detector, target, assumptions=(assumption,))
