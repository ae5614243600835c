"""What else a user should know or do, beside the verdict. Each appears only where it applies."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from anchorkit.configs import Trainer
from anchorkit.detector import Detector
from anchorkit.errors import argument
from anchorkit.trial.limits import Recommendation
from anchorkit.trial.sampling import Sample
from anchorkit.tuning.evaluation import Evaluation
from anchorkit.tuning.metrics import Trial
from anchorkit.tuning.proposers import ProposalOptions, propose
from anchorkit.tuning.proposers.recall_repair import RECALL_MARGIN

_FEW_DROPPED = 0.01
_CLASSES_NAMED = 3
# A class is badly served if this share of its boxes is never trained, or has no near anchor.
_BADLY_SERVED = {
    "untrained": (0.05, "never trained"),
    "no_positive": (0.2, "without a positive"),
    "low_iou": (0.5, "under an IoU of 0.5"),
    "far": (0.5, "far from every anchor"),
}
_CLOSER_IOU = 0.03


def dropped_boxes(sample: Sample, detector: Detector[Any]) -> Iterator[Recommendation]:
    limits = detector.preprocessing
    if (share := sample.dropped_share) >= _FEW_DROPPED:
        causes = [f"thinner than {limits.min_side_px:g} px"] * bool(limits.min_side_px)
        if limits.max_boxes_per_image:
            causes.append(f"past its limit of {limits.max_boxes_per_image} for an image")
        text = f"The trainer drops {share:.1%} of the boxes as {' or '.join(causes)}."
        yield Recommendation("dropped_boxes", text)


def badly_served_classes(result: Evaluation) -> Iterator[Recommendation]:
    found = []
    for group in result.breakdown.by_class:
        for name, (limit, words) in _BADLY_SERVED.items():
            if (share := group.means.get(name) or 0) >= limit and share * group.boxes >= 2:
                found.append((share / limit, f"{group.name[:40]} ({share:.0%} {words})"))
                break
    if found:
        named = [words for _, words in sorted(found, reverse=True)[:_CLASSES_NAMED]]
        more = f", and {len(found) - len(named)} more" * (len(found) > len(named))
        yield Recommendation("badly_served", f"Badly served classes: {', '.join(named)}{more}.")


def autoanchor(result: Evaluation, trainer: Trainer) -> Iterator[Recommendation]:
    if trainer.refit_recall is not None and result.bpr < trainer.refit_recall + RECALL_MARGIN:
        yield Recommendation(
            "autoanchor",
            f"The best possible recall (BPR) is {result.bpr:.1%}. At {trainer.refit_recall:.0%} or "
            f"less {trainer.name} replaces the anchors, unless you give it --noautoanchor.",
        )


def free_counts(trial: Trial, options: ProposalOptions) -> Iterator[Recommendation]:
    """For small objects, which all belong on one level. `trial` has the best anchors so far."""
    may_differ = not (options.trainer.equal_counts or options.trainer.fixed_counts)
    if options.free_counts or not (may_differ and trial.has_small_objects):
        return
    sample = trial.boxes
    free = propose(
        trial.detector, sample, sample.labelled_wh_px, replace(options, free_counts=True)
    )
    if free is None:
        return
    before, after = trial.iou @ sample.shares, Trial(sample, free).iou @ sample.shares
    if after - before >= _CLOSER_IOU:
        counts = ", ".join(str(len(level.anchors)) for level in free.levels)
        yield Recommendation(
            "free_counts",
            f"With {argument('free_counts', True)} the levels would get {counts} anchors, for a "
            f"mean IoU of {after:.2f} against {before:.2f}. From scratch that gained up to 2 more "
            "mAP points on small objects, but many boards expect equal counts.",
            free,
        )
