"""Generators with their frameworks' stock numbers, and a dense matcher to compare with."""

import json
from pathlib import Path

import numpy as np

import anchorkit as ak
from anchorkit.detector import Padding, Preprocessing
from anchorkit.detector.assigners.grid_iou import Border
from anchorkit.detector.assigners.iou import Atss, Fallback, MaxIou
from anchorkit.detector.generators import (
    Detectron2Anchors,
    GridAnchors,
    MMDetectionAnchors,
    MMDetectionDefaultBoxes,
    MultiscaleAnchors,
    SsdAnchors,
    TorchvisionAnchors,
    TorchvisionDefaultBoxes,
)

GOLDEN = Path(__file__).parent / "detector" / "golden"
P2_P6, P3_P7 = (4, 8, 16, 32, 64), (8, 16, 32, 64, 128)
MOBILE, VGG = (16, 32, 64, 128, 256, 512), (8, 16, 32, 64, 100, 300)
RATIOS, SIZES = (0.5, 1, 2), (32, 64, 128, 256, 512)
OCTAVE = (1, 2 ** (1 / 3), 2 ** (2 / 3))
SSD_RATIOS = ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,))


def per_level(kind, strides, sizes, ratios=RATIOS):
    return kind(feature_strides=strides, sizes=tuple(sizes), aspect_ratios=(ratios,) * len(strides))


def scaled_bases(strides, scales, ratios=RATIOS):
    return MMDetectionAnchors(
        feature_strides=strides, base_sizes=strides, scales=scales, ratios=ratios
    )


GENERATORS = {
    "detectron2_retinanet": per_level(
        Detectron2Anchors, P3_P7, [tuple(s * x for x in OCTAVE) for s in SIZES]
    ),
    "detectron2_rpn_c4": per_level(Detectron2Anchors, (16,), [SIZES]),
    "detectron2_rpn_fpn": per_level(Detectron2Anchors, P2_P6, zip(SIZES)),
    "mmdetection_atss": scaled_bases(P3_P7, (8,), (1,)),
    "mmdetection_retinanet": scaled_bases(P3_P7, tuple(4 * x for x in OCTAVE)),
    "mmdetection_rpn_border": scaled_bases(P2_P6, (8,)),
    "mmdetection_rpn_fpn": scaled_bases(P2_P6, (8,)),
    "mmdetection_ssd300": MMDetectionDefaultBoxes(
        feature_strides=VGG,
        min_sizes=(21, 45, 99, 153, 207, 261),
        max_sizes=(45, 99, 153, 207, 261, 315),
        ratios=SSD_RATIOS,
    ),
    "tf_grid_clipped": GridAnchors(
        feature_strides=(16,), scales=(0.25, 0.5, 1, 2), aspect_ratios=RATIOS
    ),
    "tf_multiscale": MultiscaleAnchors(feature_strides=P3_P7, aspect_ratios=(1, 2, 0.5)),
    "tf_ssd": SsdAnchors(
        feature_strides=MOBILE,
        input_wh=(300, 300),
        scales=(0.2, 0.35, 0.5, 0.65, 0.8, 0.95),
        aspect_ratios=(1, 2, 0.5, 3, 0.3333),
    ),
    "torchvision_retinanet": per_level(
        TorchvisionAnchors, P3_P7, [tuple(int(s * x) for x in OCTAVE) for s in SIZES]
    ),
    "torchvision_retinanet_untouched_box": per_level(
        TorchvisionAnchors, P3_P7, zip((4, 6, 8, 12, 16)), (1,)
    ),
    "torchvision_rpn_fpn": per_level(TorchvisionAnchors, P2_P6, zip(SIZES)),
    "torchvision_ssd300": TorchvisionDefaultBoxes(
        feature_strides=VGG,
        input_wh=(300, 300),
        aspect_ratios=SSD_RATIOS,
        scales=(0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05),
        steps=VGG,
    ),
    "torchvision_ssdlite320": TorchvisionDefaultBoxes(
        feature_strides=MOBILE,
        input_wh=(320, 320),
        aspect_ratios=((2, 3),) * 6,
        scales=(0.2, 0.35, 0.5, 0.65, 0.8, 0.95, 1),
    ),
}


def golden(name):
    with np.load(GOLDEN / f"{name}.npz") as arrays:
        return {**arrays, **json.loads(str(arrays["meta"]))}


def assigner_of(matcher):
    """From the `matcher` of a golden, or of the stock configs' expected values."""
    border = Border(matcher["border"], matcher["margin"])
    if matcher["kind"] == "atss":
        return Atss(topk=matcher["topk"], border=border)
    fallback = matcher["fallback"] and Fallback(**matcher["fallback"])
    return MaxIou(
        positive=matcher["positive"], negative=matcher["negative"], fallback=fallback, border=border
    )


def config_of(name, generator=None, assigner=None, preprocessing=None):
    """A config without a file, with the anchors and the matcher of a golden."""
    case = golden(name)
    if case["input_size"] == case["image_size"] and case["input_size"][0] in (300, 320):
        usual = Preprocessing(tuple(case["input_size"]), "stretch", padding=Padding())
    else:
        usual = Preprocessing((1333, 800), "short_side", padding=Padding(32))
    detector = ak.Detector(
        generator or GENERATORS[name],
        assigner or assigner_of(case["matcher"]),
        preprocessing or usual,
    )
    return ak.Config(path=Path(name), trainer=ak.Trainer(name), detector=detector, classes=None)


def assert_matches_golden(config, name):
    case = golden(name)
    found = config.assign(
        case["boxes"], input_size=case["input_size"], image_size=case["image_size"]
    )
    np.testing.assert_allclose(found.anchors_xyxy, case["anchors"], atol=0.005, rtol=0)
    np.testing.assert_allclose(found.best_iou, case["best_iou"], atol=0.001, rtol=0)
    firm = ~case["fragile"]
    np.testing.assert_array_equal(found.box_index[firm], case["assigned"][firm])
