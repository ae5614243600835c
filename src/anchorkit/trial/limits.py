"""What holds a detector back on a dataset, whatever its anchors are."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anchorkit.configs import Config
from anchorkit.detector import Detector
from anchorkit.detector.assigners.assigner import Coverage, GroundTruth
from anchorkit.errors import argument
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


def held_back(
    boxes: GroundTruth, n_in_image: Ints, detector: Detector[Any], coverage: Coverage
) -> dict[str, Floats]:
    """For each limit, how far it affects each box: 0 or 1, or its chance in a crowded image.

    Args:
        boxes: At their labelled size in the input.
        n_in_image: (n,) the number of boxes in each one's image.
        coverage: That of `detector`'s assigner for these boxes.
    """
    preprocessing, cap = detector.preprocessing, detector.max_detections
    is_thin = np.minimum(*boxes.wh_px.T) < preprocessing.min_side_px
    is_dropped = is_thin | too_long(boxes.wh_px, preprocessing)
    is_too_far = False if coverage.out_of_reach is None else coverage.out_of_reach
    return {
        "out_of_reach": 1.0 * (is_too_far & ~is_dropped),
        "dropped": np.maximum(is_dropped, _excess(n_in_image, preprocessing.max_boxes_per_image)),
        "no_positive": 1.0 * ~(coverage.is_trained | is_dropped),
        "detections_capped": _excess(n_in_image, cap.at_most if cap else None),
    }


def _excess(n_in_image: Ints, at_most: int | None) -> Floats:
    return (1 - (at_most or np.inf) / n_in_image).clip(0)
