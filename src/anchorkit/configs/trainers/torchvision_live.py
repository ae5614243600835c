"""Reads a torchvision model that the user's program has built, and perhaps changed."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from operator import attrgetter
from typing import Any

import numpy as np

from anchorkit.configs.description import Description
from anchorkit.configs.trainers import ANCHOR_FREE
from anchorkit.configs.trainers.torchvision import (
    MATCHER_FALLBACK,
    SSD_FALLBACK,
    Family,
    TorchvisionModel,
)
from anchorkit.detector import Detector, Generator, Limit, Padding, Preprocessing
from anchorkit.detector.assigners.iou import MaxIou
from anchorkit.detector.augmentation import Augmentation, training_scale
from anchorkit.detector.generators import (
    Numbers,
    TorchvisionAnchors,
    TorchvisionDefaultBoxes,
    numbers,
)
from anchorkit.errors import AnchorkitError, ConfigError, Problem
from anchorkit.geometry.arrays import Ints
from anchorkit.geometry.placement import Resize, size_wh

_FAMILIES = {family.value: family for family in Family}
_HEADS = ("RPNHead", "RetinaNetHead", "SSDHead", "SSDLiteHead")
_PREDICTORS = ("FastRCNNPredictor", "MaskRCNNPredictor")
_MAX_NUMBER = 100_000
_MAX_IN_A_LIST = 32
# Under autocast the generator keeps its anchors in bfloat16.
_CACHE_TOLERANCE = 0.01
_QUICK_WH = (512, 128)


def live_model(given: Any) -> Description:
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


def _described(model: Any, name: str, *, is_wrapped: bool) -> Description:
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
    strides, are_exact = _backbone_strides(model.backbone, input_wh, is_fixed=is_fixed)
    if list(strides) != sorted(strides):
        raise ConfigError(f"its feature maps have strides {list(strides)}; put the finest first")

    problems: dict[str, str] = {}
    if family is Family.SSD:
        if not is_fixed:
            raise ConfigError("its transform has no fixed_size, which SSD's default boxes need")
        generator = _default_boxes(owner, strides, input_wh, problems)
    else:
        generator = _anchors(owner, strides, problems)

    head_counts = _head_counts(owner.head, len(strides))
    if head_counts and list(head_counts) != generator.counts:
        problems["head_mismatch"] = (
            f"the head predicts {list(head_counts)} anchors per cell, but the generator makes "
            f"{generator.counts}; the head's last layers must be rebuilt"
        )
    assumptions = [
        f"Your {type(part).__name__} resizes and matches as torchvision's class does."
        for part in dict.fromkeys([model, owner, transform])
        if _own_methods(part)
    ]
    if not are_exact:
        assumptions.append(f"The backbone's grids are close to those of strides {list(strides)}.")
    roi_heads = dict(model.roi_heads.named_children()) if family is Family.RCNN else {}
    predictors = [roi_heads[key] for key in ("box_predictor", "mask_predictor") if key in roi_heads]
    return TorchvisionModel(
        family,
        _base(owner.head, *_HEADS) if head_counts else None,
        Detector(generator, assigner, preprocessing, max_detections=_max_detections(model)),
        head_counts,
        classes=_classes(model),
        min_sizes=tuple(np.ravel(transform.min_size).tolist()),
        has_masks="mask_predictor" in roi_heads,
        has_own_predictors=not all(_base(each, *_PREDICTORS) for each in predictors),
        is_wrapped=is_wrapped,
    ).describe(name, assumptions, [Problem(code, text, name) for code, text in problems.items()])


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
    resize: Resize = "short_side" if transform.fixed_size is None else "stretch"
    augmentation = Augmentation(training_scale(sizes, sizes[-1], resize))
    return Preprocessing(sizes[-1], resize, augmentation, padding=padding)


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


def _max_detections(model: Any) -> Limit | None:
    """The lowest, under its name in the constructor. An R-CNN finds only what its RPN proposes."""
    rpn, roi_heads = getattr(model, "rpn", None), getattr(model, "roi_heads", None)
    counts = {
        "detections_per_img": getattr(model, "detections_per_img", 0),
        "box_detections_per_img": getattr(roi_heads, "detections_per_img", 0),
        "rpn_post_nms_top_n_test": getattr(rpn, "_post_nms_top_n", {}).get("testing"),
    }
    return min((Limit(int(n), name) for name, n in counts.items() if n and n > 0), default=None)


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


def _anchors(owner: Any, strides: tuple[int, ...], problems: dict[str, str]) -> Generator:
    generator = _unchanged(owner, "anchor_generator", "AnchorGenerator")
    sizes = tuple(_numbers("sizes", row) for row in generator.sizes)
    ratios = tuple(_numbers("aspect_ratios", row) for row in generator.aspect_ratios)
    # torchvision pairs them with zip.
    n_given, n_levels = min(len(sizes), len(ratios)), len(strides)
    if n_given == n_levels:
        made = list(map(generator.generate_anchors, sizes, ratios))
        _check_current(generator.cell_anchors, made, problems)
    else:
        mismatch = _mismatch(n_given, n_levels)
        sizes, ratios = _as_meant(sizes, n_levels), ratios[:1] * n_levels * (len(set(ratios)) == 1)
        if not len(sizes) == len(ratios) == n_levels:
            raise ConfigError(f"{mismatch}; give it sizes and aspect ratios for each")
        message = f"{mismatch}, so the model cannot run; the sizes are taken as {sizes}"
        problems["level_mismatch"] = message
    anchors = TorchvisionAnchors(
        feature_strides=strides, sizes=sizes[:n_levels], aspect_ratios=ratios[:n_levels]
    )
    if len(set(anchors.counts)) > 1:
        raise ConfigError(
            f"its levels have {anchors.counts} anchors per cell; they share one head, so give "
            "each the same number"
        )
    return anchors


def _default_boxes(
    owner: Any, strides: tuple[int, ...], input_wh: tuple[int, int], problems: dict[str, str]
) -> Generator:
    generator = _unchanged(owner, "anchor_generator", "DefaultBoxGenerator")
    ratios = tuple(_numbers("aspect_ratios", row, 0) for row in generator.aspect_ratios)
    if len(ratios) != len(strides):
        raise ConfigError(f"{_mismatch(len(ratios), len(strides))}; give it ratios for each")
    steps = generator.steps
    if steps is not None:
        steps = _numbers("steps", steps, len(strides))[: len(strides)]
        if any(step % 1 for step in steps):
            raise ConfigError(f"its generator's steps are {steps}; expected whole pixels")
    boxes = TorchvisionDefaultBoxes(
        feature_strides=strides,
        input_wh=input_wh,
        aspect_ratios=ratios,
        scales=_numbers("scales", generator.scales, len(strides) + 1)[: len(strides) + 1],
        steps=steps,
        clip=bool(generator.clip),
    )
    _check_current(generator._wh_pairs, generator._generate_wh_pairs(len(strides)), problems)
    return boxes


def _as_meant(sizes: tuple[Numbers, ...], n_levels: int) -> tuple[Numbers, ...]:
    """One tuple for several levels, or several tuples for one level."""
    if n_levels == 1:
        return (tuple(dict.fromkeys(sum(sizes, ()))),)
    if len(set(sizes)) > 1:
        return sizes
    return tuple(zip(sizes[0])) if len(sizes[0]) == n_levels else sizes[:1] * n_levels


def _mismatch(n_given: int, n_levels: int) -> str:
    return f"the number of feature maps is {n_levels}, but the generator has anchors for {n_given}"


def _check_current(kept: Sequence[Any], made: Sequence[Any], problems: dict[str, str]) -> None:
    """A generator makes its anchors once, in its constructor."""
    is_current = len(kept) == len(made) and all(
        old.shape == new.shape and old.to(new).allclose(new, rtol=_CACHE_TOLERANCE)
        for old, new in zip(kept, made, strict=True)
    )
    if not is_current:
        problems["stale_anchors"] = (
            "the generator's numbers were set after it was built, so the model still uses the "
            "old anchors; assign a new generator"
        )


def _numbers(name: str, given: Any, at_least: int = 1) -> Any:
    try:
        # Rounded, so that a computed 0.35000000000000003 is printed as 0.35.
        values = np.array([round(float(value), 12) for value in given])
    except (TypeError, ValueError):
        values = np.array([np.nan])
    is_in_range = ((values > 0) & (values <= _MAX_NUMBER)).all()
    if not (is_in_range and at_least <= len(values) <= _MAX_IN_A_LIST):
        raise ConfigError(
            f"its generator has {reprlib.repr(given)} in {name}; expected a list of {at_least} to "
            f"{_MAX_IN_A_LIST} positive numbers, none over {_MAX_NUMBER:,}"
        )
    return numbers(values)


def _backbone_strides(
    backbone: Any, input_wh: tuple[int, int], *, is_fixed: bool
) -> tuple[tuple[int, ...], bool]:
    """Found by running it on a blank image. `is_fixed` says that it gets no other input.

    Also whether each level has ceil(side / stride) cells. Unpadded layers give fewer.
    """
    import torch

    if any(map(torch.nn.parameter.is_lazy, [*backbone.parameters(), *backbone.buffers()])):
        raise ConfigError("its backbone has lazy layers without weights; run the model once first")
    if not is_fixed:
        # It may need a larger image.
        with suppress(ConfigError):
            cells = _grids(backbone, _QUICK_WH)
            strides = _QUICK_WH[0] // cells[:, 0]
            is_plain = (np.ceil(_QUICK_WH / strides[:, None]) == cells).all()
            if is_plain and cells[:, 0].min() > 1 and not (_QUICK_WH[0] % cells[:, 0]).any():
                return tuple(strides.tolist()), True
    found = [_stride(input_wh, cells) for cells in _grids(backbone, input_wh)]
    return tuple(stride for stride, _ in found), all(is_exact for _, is_exact in found)


def _stride(input_wh: tuple[int, int], cells: Ints) -> tuple[int, bool]:
    """The stride whose grid is closest. Of several, a power of two, or else the smallest."""
    strides = np.arange(1, 2 * max(input_wh))
    errors = abs(np.ceil(input_wh / strides[:, None]) - cells).sum(axis=1)
    closest = strides[errors == errors.min()].tolist()
    return min(closest, key=lambda stride: stride.bit_count() > 1), not errors.min()


def _grids(backbone: Any, input_wh: tuple[int, int]) -> Ints:
    """(levels, 2) columns and rows."""
    import torch

    # `forward` of the original module compiles nothing.
    backbone = getattr(backbone, "_orig_mod", backbone)
    weight = next(backbone.parameters(), torch.empty(0))
    # Grey and multispectral models have another first convolution.
    convolutions = (each for each in backbone.modules() if isinstance(each, torch.nn.Conv2d))
    channels = next((each.in_channels for each in convolutions), 3)
    width, height = input_wh
    with _left_as_it_was(backbone, weight.device):
        try:
            maps = backbone.forward(weight.new_zeros((1, channels, height, width)))
            maps = maps.values() if isinstance(maps, Mapping) else [maps]
            return np.array([(each.shape[3], each.shape[2]) for each in maps])
        except Exception as error:
            raise ConfigError(
                f"its backbone gives no feature maps for a blank image of {width}x{height}, so "
                f"its strides are not known ({type(error).__name__}: {error})"
            ) from error


@contextmanager
def _left_as_it_was(module: Any, device: Any) -> Iterator[None]:
    """Evaluation mode. The buffers are saved because a quantiser's observers learn in any mode."""
    import torch

    modes = {each: each.training for each in module.modules()}
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    # Not `eval()`: users override it, to freeze layers for example.
    for each in modes:
        each.training = False
    try:
        with torch.no_grad(), torch.random.fork_rng([device] * (device.type == "cuda")):
            yield
    finally:
        for each, mode in modes.items():
            each.training = mode
        for buffer, saved in buffers:
            if not (buffer.is_meta or torch.equal(buffer, saved)):
                buffer.data = saved
