"""What new anchors can be expected to gain in training.

Each range is that of the training runs for the case in docs/benchmarks.md, in mAP50-95 points.
"""

from __future__ import annotations

from dataclasses import dataclass

from anchorkit.detector.assigners.iou import GOOD_IOU
from anchorkit.errors import argument
from anchorkit.tuning.decision import Decision
from anchorkit.tuning.metrics import Trial

# No training run had a larger share of boxes without a match.
_MAX_MEASURED_UNMATCHED = 0.15


@dataclass(frozen=True)
class Expectation:
    """What to expect from training with new anchors in place of the old ones.

    Attributes:
        text: In plain sentences.
        map_points: The lowest and highest gain in similar training runs, or None without such runs.
    """

    text: str
    map_points: tuple[float, float] | None = None


def expect(decision: Decision, old: Trial, new: Trial, *, from_scratch: bool) -> Expectation:
    way = "From scratch" if from_scratch else "When fine-tuning"
    if old.detector.assigner.positive_iou is not None:
        return _by_iou(decision, old, from_scratch=from_scratch)
    # YOLOv5's kind of loss is the only one that was measured in fine-tuning.
    is_like_v5 = old.detector.assigner.averages_per_level
    if decision.verdict == "keep" and (is_like_v5 or from_scratch or not old.has_small_objects):
        return Expectation(f"{way}, new anchors would gain little or nothing.", (-1.5, 1.5))
    if old.unmatched_share - new.unmatched_share > _MAX_MEASURED_UNMATCHED:
        return Expectation(
            f"{way}, expect a clear gain, because many more boxes are trained. How much is not "
            "known: no such case was measured."
        )
    if is_like_v5 and from_scratch:
        return Expectation(f"{way}, expect up to 8 mAP points, as on one similar dataset.", (0, 8))
    if is_like_v5:
        later = "up to 2" if decision.metric == "unmatched" else "little or nothing"
        return Expectation(
            f"{way}, expect faster first epochs: 0 to 3 mAP points after a short run (up to 30 "
            f"epochs), and {later} after a long one.",
            (0, 3),
        )
    low, high = (1.5, 19) if decision.metric == "coarse" else (0.5, 3)
    if from_scratch:
        return Expectation(f"{way}, expect {low:g} to {high:g} mAP points.", (low, high))
    return Expectation(
        f"On similar data, new anchors gained {low:g} to {high:g} mAP points from scratch. "
        "Fine-tuning was not measured with this trainer's rule: expect less."
        + f" To try them, run `tune` with {argument('force', True)}."
        * (decision.verdict == "keep")
    )


def _by_iou(decision: Decision, old: Trial, *, from_scratch: bool) -> Expectation:
    """The runs are of a small network with RetinaNet's head and matcher, from scratch."""
    if decision.verdict == "keep" and not old.worth["low_iou"]:
        return Expectation(
            "On such data, fitted anchors gained little, and some trained worse.", (-8, 3)
        )
    if decision.verdict == "keep":
        return Expectation("No gain from new anchors could be shown.")
    text = "From scratch, a small RetinaNet gained 2 to 8 mAP points, and 33 on lines of text."
    if from_scratch and old.detector.assigner.positive_iou == GOOD_IOU:
        return Expectation(text, (2, 33))
    unmeasured = "Two-stage detectors were" if from_scratch else "Fine-tuning was"
    return Expectation(f"{text} {unmeasured} not measured: expect less.")
