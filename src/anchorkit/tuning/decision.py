"""Keep or change, and the reason in a sentence."""

from __future__ import annotations

from typing import Literal, TypeAlias

from anchorkit.tuning.cross_validation import MIN_IMAGES, CrossValidation
from anchorkit.tuning.evaluation import Evaluation
from anchorkit.tuning.metrics import METRICS

Verdict: TypeAlias = Literal["keep", "change"]

# A gain of this many boxes is clear without held-out images.
_MOST = 0.5


def decide(
    old: Evaluation, new: Evaluation | None, evidence: CrossValidation | None, *, placeholders: bool
) -> tuple[Verdict, str]:
    """The verdict on the anchors themselves. `new` is None if no others could be found."""
    if new is None:
        return "keep", "No other anchors were found that train as many of the boxes."
    if placeholders:
        return "change", "The config gives only a number of anchors, not their sizes."
    if evidence is None:
        if old.troubles["unmatched"] - new.troubles["unmatched"] >= _MOST:
            return "change", f"{old.troubles['unmatched']:.0%} {METRICS['unmatched'].wording}."
        return "keep", f"Under {MIN_IMAGES} images are too few to show that a change would help."
    name = evidence.main_metric
    comparison = (
        f"{old.troubles[name]:.1%} {METRICS[name].wording}, against {evidence.new[name]:.1%} "
        "with new anchors on held-out images"
    )
    if evidence.calls_for_change:
        return "change", f"{comparison}."
    if evidence.gain >= 1:
        return "keep", f"{comparison}, but on {evidence.images:,} images that could be chance."
    if evidence.gain >= 0.25:
        return "keep", f"New anchors would gain too little: {comparison}."
    return "keep", "On held-out images, new anchors do not serve these boxes noticeably better."
