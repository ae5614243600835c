"""Keep or change, and the reason in a sentence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from anchorkit.detector.assigners.iou import GOOD_IOU
from anchorkit.tuning.cross_validation import MIN_IMAGES, CrossValidation
from anchorkit.tuning.metrics import METRICS, Trial

Verdict: TypeAlias = Literal["keep", "change"]

# A gain of this many boxes is clear without held-out images.
_CLEAR_GAIN = 0.15
_CLEAR_IOU_GAIN = 0.5
_NOTICEABLE_GAIN = 0.25
# With this much more mean IoU, small objects trained better from scratch under Darknet's rule.
_CLOSER_IOU = 0.05


class Decision(NamedTuple):
    """`metric` is the one that new anchors improve most, if that is the reason for a change."""

    verdict: Verdict
    reason: str
    metric: str | None = None


def decide(
    old: Trial,
    new: Trial | None,
    evidence: CrossValidation | None,
    class_names: Sequence[str],
    *,
    pays: bool,
    from_scratch: bool,
) -> Decision:
    """The verdict on the anchors themselves. Its figures are those of `new`, on all the images.

    `new` is None if no other anchors were found. `pays` says whether they gain enough on the
    images that they were fitted to.
    """
    if new is None:
        return Decision("keep", "No other anchors were found that serve every class as well.")
    metric, comparison = _main_comparison(old, new, class_names)
    is_by_iou = old.detector.assigner.positive_iou is not None
    if evidence is None:
        reaches_more = is_by_iou and old.means["low_iou"] - new.means["low_iou"] >= _CLEAR_IOU_GAIN
        if reaches_more or old.unmatched_share - new.unmatched_share >= _CLEAR_GAIN:
            return Decision("change", f"{comparison}.", metric)
        return Decision(
            "keep", f"Under {MIN_IMAGES} images are too few to show that a change helps."
        )
    if evidence.calls_for_change and pays:
        return Decision("change", f"{comparison}.", metric)
    is_like_darknet = not (old.detector.assigner.averages_per_level or is_by_iou)
    is_closer = evidence.iou_gain >= _CLOSER_IOU and evidence.gain >= 0
    if from_scratch and is_like_darknet and old.has_small_objects and is_closer:
        return Decision(
            "change",
            "The objects are small, and new anchors fit them more closely: the mean IoU rises from "
            f"{old.iou @ old.boxes.shares:.2f} to {new.iou @ new.boxes.shares:.2f}.",
        )
    if is_by_iou and not old.worth["low_iou"]:
        reached = f"{1 - old.means['low_iou']:.1%} of the boxes already reach an anchor"
        return Decision("keep", f"{reached} with an IoU of {GOOD_IOU:g}.")
    if evidence.gain >= 1 and pays:
        return Decision(
            "keep", f"{comparison}, but on {evidence.images:,} images that may be chance."
        )
    if evidence.gain >= 1:
        return Decision(
            "keep", f"New anchors that harm no class would gain too little. {comparison}."
        )
    if evidence.gain >= _NOTICEABLE_GAIN:
        return Decision("keep", f"New anchors would gain too little. {comparison}.")
    return Decision("keep", "New anchors do not serve these boxes noticeably better.")


def nothing_to_tune(trial: Trial, why: str) -> Decision:
    """The verdict on a model whose anchors are no choice, with the figures of all its metrics."""
    *first, last = (f"{share:.1%} {METRICS[name].wording}" for name, share in trial.means.items())
    figures = ", ".join([*first, "and " * bool(first) + last])
    return Decision("keep", f"{why}. In training, {figures}.")


def _main_comparison(old: Trial, new: Trial, class_names: Sequence[str]) -> tuple[str, str]:
    """The metric that improves most, and its figures: for one class, if most gain is there."""
    sample = old.boxes
    gains = {
        name: np.subtract(old.values[name], new.values[name], dtype=float) for name in old.values
    }
    best = {name: max(gain @ sample.shares, gain @ sample.balanced) for name, gain in gains.items()}
    counted = [name for name in best if old.worth[name]]
    name = max(counted, key=lambda name: best[name] * old.worth[name])
    before, after, where = old.means[name], new.means[name], ""
    if before - after < best[name] / 2:
        class_id = int(np.bincount(sample.class_id, gains[name] * sample.balanced).argmax())
        before, after = (trial.class_shares(name)[class_id] for trial in (old, new))
        where = f"In the class {class_names[class_id][:40]}, "
    wording = METRICS[name].wording
    return name, f"{where}{before:.1%} {wording}, against {after:.1%} with new anchors"
