"""What else a user should know or do, beside the verdict."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anchorkit.configs import Trainer
from anchorkit.detector import Detector
from anchorkit.detector.anchors import level_name
from anchorkit.detector.assigners import GroundTruth
from anchorkit.tuning.evaluation import IDLE_BELOW, Evaluation
from anchorkit.tuning.grids import size_px
from anchorkit.tuning.proposers.anchor_list import RECALL_MARGIN
from anchorkit.tuning.sampling import Sample

_MANY = 0.10
_FEW_DROPPED = 0.01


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


def recommend(
    labelled: GroundTruth,
    sample: Sample,
    detector: Detector[Any],
    trainer: Trainer,
    before: Evaluation,
    after: Evaluation | None,
) -> tuple[Recommendation, ...]:
    subject = f"With the {'new' if after else 'present'} anchors"
    return (
        *_small_boxes(labelled, detector),
        *_dropped_boxes(sample, detector),
        *_about_anchors(after or before, subject, trainer),
        Recommendation(
            "from_scratch",
            "This advice is for training from scratch. Pretrained weights have learnt their own "
            "anchors, so a change is worth less when you fine-tune.",
        ),
    )


def _small_boxes(labelled: GroundTruth, detector: Detector[Any]) -> Iterator[Recommendation]:
    finest, sizes_px = detector.strides[0], size_px(labelled.wh_px)
    if (share := float(np.mean(sizes_px < finest))) < _MANY:
        return
    finer = detector.with_strides([max(finest // 2, 1), *detector.strides])
    doubled = "x".join(str(2 * side) for side in detector.input_size)
    larger = "" if detector.preprocessing.resize == "none" else f"an input of {doubled}, or "
    yield Recommendation(
        "small_boxes",
        f"{share:.0%} of the boxes are smaller than a cell of the finest grid ({finest} px). No "
        f"anchors can fix that. With {larger}a level at stride {finer.strides[0]} it would be "
        f"{np.mean(sizes_px < finer.strides[0]):.0%}.",
        finer,
    )


def _dropped_boxes(sample: Sample, detector: Detector[Any]) -> Iterator[Recommendation]:
    limits = detector.preprocessing
    if (share := float(sample.dropped.mean())) >= _FEW_DROPPED:
        causes = [f"thinner than {limits.min_side_px:g} px"] * bool(limits.min_side_px)
        if limits.max_boxes_per_image:
            causes.append(f"past its limit of {limits.max_boxes_per_image} for an image")
        text = f"The trainer drops {share:.1%} of the boxes as {' or '.join(causes)}."
        yield Recommendation("dropped_boxes", text)


def _about_anchors(result: Evaluation, subject: str, trainer: Trainer) -> Iterator[Recommendation]:
    for level in result.levels:
        if level.share < IDLE_BELOW:
            state = "is disabled" if level.disabled else "has almost no positives"
            text = f"{subject} {level_name(level.stride)} {state}, so it will detect nothing."
            yield Recommendation("idle_level", text)
    groups = result.breakdown.by_class
    if lost := [group.name[:40] for group in groups if (group.means["untrained"] or 0) > 0.5]:
        names = ", ".join(lost[:5]) + ", ..." * (len(lost) > 5)
        text = f"{subject} most boxes of these classes are never trained: {names}."
        yield Recommendation("untrained_classes", text)
    limit, recall = trainer.refit_recall, 1 - result.untrained / len(result.iou)
    if limit is not None and recall < limit + RECALL_MARGIN:
        yield Recommendation(
            "autoanchor",
            f"{subject} the best possible recall (BPR) is only {recall:.1%}. At {limit:.0%} or "
            f"less {trainer.name} replaces the anchors, unless you give it --noautoanchor.",
        )
