"""What holds a detector back on a dataset, whatever its anchors are."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anchorkit.configs import Config
from anchorkit.datasets import Boxes
from anchorkit.detector import Detector
from anchorkit.detector.assigners.assigner import Coverage, GroundTruth
from anchorkit.errors import Problem, argument
from anchorkit.geometry.arrays import Floats, Ints
from anchorkit.trial.sampling import too_long

MAX_HELD_BACK = 0.02
"""With a larger share of the boxes behind one limit, something must change."""


@dataclass(frozen=True)
class Recommendation:
    """One piece of advice.

    Attributes:
        code: A stable snake_case name for its kind.
        text: The advice in plain sentences.
        detector: The variant that it recommends and that its figures were measured on, if any.
    """

    code: str
    text: str
    detector: Detector[Any] | None = field(default=None, repr=False)


def assumed_strides(config: Config) -> Iterator[Recommendation]:
    """Every figure depends on the strides, so a guess about them is shown with the verdict."""
    for sentence in config.assumptions:
        if argument("model_strides") in sentence:
            yield Recommendation("assumed_strides", sentence)


def crowds_of(boxes: Boxes, detector: Detector[Any]) -> tuple[Ints, Ints]:
    """For each box, how many share its image, and how many its limit of detections."""
    n_in_image = np.bincount(boxes.image_index)[boxes.image_index]
    if not (detector.max_detections and detector.max_detections.per_class):
        return n_in_image, n_in_image
    pair = boxes.image_index * len(boxes.class_names) + boxes.class_id
    _, group, sizes = np.unique(pair, return_inverse=True, return_counts=True)
    return n_in_image, sizes[group]


def held_back(
    boxes: GroundTruth, crowds: tuple[Ints, Ints], detector: Detector[Any], coverage: Coverage
) -> dict[str, Floats]:
    """For each limit, how far it affects each box: 0 or 1, or its chance in a crowded image.

    Args:
        boxes: At their labelled size in the input.
        crowds: What `crowds_of` gives for these boxes.
        coverage: That of `detector`'s assigner for these boxes.
    """
    preprocessing, cap = detector.preprocessing, detector.max_detections
    n_in_image, n_rivals = crowds
    is_thin = np.minimum(*boxes.wh_px.T) < preprocessing.min_side_px
    is_dropped = is_thin | too_long(boxes.wh_px, preprocessing)
    is_too_far = False if coverage.out_of_reach is None else coverage.out_of_reach
    return {
        "out_of_reach": 1.0 * (is_too_far & ~is_dropped),
        "dropped": np.maximum(is_dropped, _excess(n_in_image, preprocessing.max_boxes_per_image)),
        "no_positive": 1.0 * ~(coverage.is_trained | is_dropped),
        "detections_capped": _excess(n_rivals, cap.at_most if cap else None),
    }


def limit_problems(
    shares: Mapping[str, float], labelled: GroundTruth, config: Config
) -> Iterator[Problem]:
    """A problem for each limit that holds back too many boxes. It names the setting to change."""
    size, reach = argument("size"), config.trainer.reach_setting
    at_most, setting, per_class = config.detector.max_detections or (None, None, False)
    words = {
        "out_of_reach": f"are beyond the head's reach. Use a smaller {size}"
        + f", or raise {reach}" * bool(reach),
        "dropped": f"are dropped by {config.trainer.name}. "
        + ". ".join(_why_dropped(labelled, config)),
        "no_positive": f"get no positive and are not trained. Use a larger {size}, or tiles",
        "detections_capped": f"cannot be found, because an image gets at most {at_most} "
        f"detections{' of a class' * per_class}. Raise {setting}: the fullest image has "
        f"{np.bincount(labelled.view).max():,} boxes",
    }
    for name, share in shares.items():
        if share > MAX_HELD_BACK:
            code = "trainer_drops_boxes" if name == "dropped" else name
            yield Problem(code, f"{share:.1%} of the boxes {words[name]}")


def _why_dropped(labelled: GroundTruth, config: Config) -> Iterator[str]:
    limits, trainer, size = config.detector.preprocessing, config.trainer, argument("size")
    if labelled.wh_px.min() < limits.min_side_px:
        yield f"It drops those under {limits.min_side_px:g} px in the input: use a larger {size}"
    if too_long(labelled.wh_px, limits).any():
        shape = f"one side {limits.max_aspect:g} times the other"
        yield f"It drops those with {shape}: raise {trainer.aspect_setting}"
    at_most, most = limits.max_boxes_per_image, np.bincount(labelled.view).max()
    if at_most and most > at_most:
        fix = f"raise {trainer.max_boxes_setting} to {most:,}"
        yield f"It takes at most {at_most} from an image: {fix}"


def _excess(n_in_image: Ints, at_most: int | None) -> Floats:
    return (1 - (at_most or np.inf) / n_in_image).clip(0)
