"""Reads a torchvision model that the user's program has built, and perhaps changed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import takewhile
from operator import attrgetter
from typing import Any

import numpy as np

from anchorkit.configs.problems import Reporter
from anchorkit.configs.trainers import ANCHOR_FREE
from anchorkit.configs.trainers.torchvision.lines import Family, Target
from anchorkit.configs.trainers.torchvision.live_generator import read_anchors, read_default_boxes
from anchorkit.configs.trainers.torchvision.model import (
    MATCHER_FALLBACK,
    SSD_FALLBACK,
    TorchvisionModel,
)
from anchorkit.detector import Detector, Generator, Padding, Preprocessing
from anchorkit.detector.assigners.iou import MaxIou
from anchorkit.errors import AnchorkitError, ConfigError, Problem
from anchorkit.geometry.placement import size_wh

_FAMILIES = {family.value: family for family in Family}
_HEADS = ("RPNHead", "RetinaNetHead", "SSDHead", "SSDLiteHead")
_PREDICTORS = ("FastRCNNPredictor", "MaskRCNNPredictor")


def live_model(given: Any) -> TorchvisionModel:
    """`given` is a torch module that is, or holds, one detector."""
    name = f"the {type(given).__name__} model"
    try:
        model = _detector_in(given)
        name = f"the {type(model).__name__} model"
        return _described(model, name, is_wrapped=model is not given)
    except AnchorkitError as error:
        raise ConfigError(f"{name}: {error}") from error.__cause__


def _detector_in(given: Any) -> Any:
    found = [each for each in given.modules() if _base(each, *_FAMILIES, "FCOS")]
    if not found:
        raise ConfigError(
            "this holds no Faster R-CNN, RetinaNet or SSD of torchvision. Pass such a model before "
            "you script or trace it; for a YOLO, pass the path of its config or checkpoint"
        )
    if len(found) > 1:
        raise ConfigError(f"this holds {len(found)} detectors; pass one of them")
    if _base(found[0], "FCOS"):
        raise ConfigError(ANCHOR_FREE)
    return found[0]


def _described(model: Any, name: str, *, is_wrapped: bool) -> TorchvisionModel:
    from anchorkit.configs.trainers.torchvision.backbone import backbone_strides

    family = _FAMILIES[str(_base(model, *_FAMILIES))]
    owner = _part(model, "rpn", "RegionProposalNetwork") if family is Family.RCNN else model
    transform = _part(model, "transform", "GeneralizedRCNNTransform")
    preprocessing, assigner = _preprocessing(transform), _assigner(owner)
    assert preprocessing.padding
    is_fixed = preprocessing.resize == "stretch"
    # A huge max_size is the usual way to set no limit.
    long, short = preprocessing.input_size
    image_wh = np.array([long if is_fixed else min(long, 2 * short), short])
    input_wh = size_wh(preprocessing.padding.padded(image_wh).astype(int).tolist())
    strides, are_exact = backbone_strides(model.backbone, input_wh, is_fixed=is_fixed)
    if list(strides) != sorted(strides):
        raise ConfigError(f"its feature maps have strides {list(strides)}; put the finest first")

    report = partial(Problem, path=name)
    generator: Generator
    if family is Family.SSD:
        if not is_fixed:
            raise ConfigError("its transform has no fixed_size, which SSD's default boxes need")
        boxes = _unchanged(owner, "anchor_generator", "DefaultBoxGenerator")
        generator, problems = read_default_boxes(boxes, strides, input_wh, report)
    else:
        anchors = _unchanged(owner, "anchor_generator", "AnchorGenerator")
        generator, problems = read_anchors(anchors, strides, report)

    target = _target(model, owner.head, family, generator.counts, is_wrapped)
    problems += _head_problems(target, generator, report)
    assumptions = [
        f"Your {type(part).__name__} resizes and matches as torchvision's class does."
        for part in dict.fromkeys([model, owner, transform])
        if _own_methods(part)
    ]
    if not are_exact:
        assumptions.append(f"The backbone's grids are close to those of strides {list(strides)}.")
    detector = Detector(generator, assigner, preprocessing)
    return TorchvisionModel(name, detector, target, tuple(problems), tuple(assumptions))


def _preprocessing(transform: Any) -> Preprocessing:
    padding = Padding(size_wh(transform.size_divisible, "size_divisible")[0])
    if transform.fixed_size is not None:
        sizes = [size_wh(transform.fixed_size, "fixed_size")]
    else:
        sides = np.ravel(transform.min_size).tolist() or [0]
        limits = (size_wh((transform.max_size, side), "max_size, min_size") for side in sides)
        sizes = [(long, min(long, short)) for long, short in limits]
    if getattr(transform, "_skip_resize", False):
        return Preprocessing(sizes[-1], "none", padding=padding)
    return Preprocessing(
        sizes[-1],
        "short_side" if transform.fixed_size is None else "stretch",
        padding=padding,
        training_sizes=tuple(sizes) if len(set(sizes)) > 1 else (),
    )


def _assigner(owner: Any) -> MaxIou:
    matcher = _unchanged(owner, "proposal_matcher", "Matcher")
    positive, negative = float(matcher.high_threshold), float(matcher.low_threshold)
    if not (0 <= negative <= positive <= 1 and positive):
        raise ConfigError(
            f"its IoU thresholds are {positive:g} and {negative:g}; expected a foreground one "
            "above 0 and at most 1, and a background one that is no higher"
        )
    fallback = MATCHER_FALLBACK if matcher.allow_low_quality_matches else None
    fallback = SSD_FALLBACK if _base(matcher, "SSDMatcher") else fallback
    return MaxIou(positive=positive, negative=negative, fallback=fallback)


def _target(model: Any, head: Any, family: Family, counts: list[int], is_wrapped: bool) -> Target:
    head_counts = _head_counts(head, len(counts))
    roi_heads = dict(model.roi_heads.named_children()) if family is Family.RCNN else {}
    predictors = {k: v for k, v in roi_heads.items() if k in ("box_predictor", "mask_predictor")}
    return Target(
        family=family,
        head=_base(head, *_HEADS) if head_counts else None,
        head_counts=head_counts or tuple(counts),
        classes=_classes(model),
        has_masks="mask_predictor" in predictors,
        has_own_predictors=not all(_base(each, *_PREDICTORS) for each in predictors.values()),
        is_wrapped=is_wrapped,
    )


def _head_counts(head: Any, n_levels: int) -> tuple[int, ...]:
    """From the layers that predict four offsets for each anchor. Empty for a user's own head."""
    try:
        match _base(head, *_HEADS):
            case "RPNHead":
                layers = [head.bbox_pred] * n_levels
            case "RetinaNetHead":
                layers = [head.regression_head.bbox_reg] * n_levels
            case "SSDHead":
                layers = list(head.regression_head.module_list)
            case "SSDLiteHead":
                layers = [block[-1] for block in head.regression_head.module_list]
            case _:
                layers = []
        return tuple(layer.out_channels // 4 for layer in layers)
    except (AttributeError, TypeError):
        return ()


def _head_problems(target: Target, generator: Generator, report: Reporter) -> Iterator[Problem]:
    if list(target.head_counts) != generator.counts:
        yield report(
            "head_mismatch",
            f"the head predicts {list(target.head_counts)} anchors per cell, but the generator "
            f"makes {generator.counts}; the head's last layers must be rebuilt",
        )


def _classes(model: Any) -> int | None:
    """torchvision counts the background, though RetinaNet can also train label 0."""
    for path in (
        "roi_heads.box_predictor.cls_score.out_features",
        "head.classification_head.num_classes",
        "head.classification_head.num_columns",
    ):
        with suppress(AttributeError):
            return max(attrgetter(path)(model) - 1, 1)
    return None


def _part(owner: Any, name: str, kind: str) -> Any:
    part = getattr(owner, name, None)
    if not _base(part, kind):
        raise ConfigError(f"its {name} is a {type(part).__name__}; expected torchvision's {kind}")
    return part


def _unchanged(owner: Any, name: str, kind: str) -> Any:
    part = _part(owner, name, kind)
    if changed := [m for m in _own_methods(part) if any(m in vars(c) for c in _bases(part))]:
        raise ConfigError(
            f"its {name} has its own {changed[0]}, so what it does is not known; expected "
            f"torchvision's {kind}"
        )
    return part


def _own_methods(part: Any) -> list[str]:
    """The methods that a user's subclass defines, other than those that only set up or show."""
    classes = takewhile(lambda kind: kind not in _bases(part), type(part).__mro__)
    methods = {name for kind in classes for name, value in vars(kind).items() if callable(value)}
    return sorted(methods - {"__init__", "__repr__"})


def _bases(part: Any) -> list[type]:
    return [kind for kind in type(part).__mro__ if kind.__module__.startswith("torchvision.")]


def _base(part: Any, *names: str) -> str | None:
    """Which of these torchvision classes it is. By name, as torchvision may not be installed."""
    return next((kind.__name__ for kind in _bases(part) if kind.__name__ in names), None)
