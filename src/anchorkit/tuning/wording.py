"""An outcome in sentences: the reason for its verdict, and what to expect from training.

Each range is that of the training runs for the case in docs/benchmarks.md, in mAP50-95 points.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from anchorkit.detector.anchors import level_names
from anchorkit.detector.assigners.iou import GOOD_IOU
from anchorkit.errors import Problem, argument
from anchorkit.geometry.arrays import Floats
from anchorkit.planning.accuracy import can_spare
from anchorkit.tuning.choice import Ground, Job, Outcome
from anchorkit.tuning.cross_validation import MIN_IMAGES
from anchorkit.tuning.metrics import METRICS, Trial

# No training run had a larger share of boxes without a match.
_MAX_MEASURED_UNMATCHED = 0.15

_REASONS = {
    Ground.BETTER: "{comparison}.",
    Ground.TRAINS_MORE: "{before[no_positive]:.1%} of the boxes get no positive and are not "
    "trained, against {after[no_positive]:.1%} with new anchors.",
    Ground.CLOSER: "The objects are small, and new anchors fit them more closely: the mean IoU "
    "rises from {old.mean_iou:.2f} to {new.mean_iou:.2f}.",
    Ground.LONGER_REACH: "",
    Ground.OTHER_LEVELS: "As you asked, {levels}.",
    Ground.NOT_FITTED: "{why_not}. In training, {figures}.",
    Ground.NONE_FOUND: "No other anchors were found that serve every class as well.",
    Ground.TOO_FEW_IMAGES: f"Under {MIN_IMAGES} images are too few to show that a change helps.",
    Ground.ALREADY_REACHED: "{reached:.1%} of the boxes already reach an anchor with an IoU of "
    f"{GOOD_IOU:g}.",
    Ground.MAY_BE_CHANCE: "{comparison}, but on {old.boxes.n_images:,} images that may be chance.",
    Ground.HARMS_A_CLASS: "New anchors that harm no class would gain too little. {comparison}.",
    Ground.SMALL_GAIN: "New anchors would gain too little. {comparison}.",
    Ground.NO_GAIN: "New anchors do not serve these boxes noticeably better.",
}


@dataclass(frozen=True)
class Expectation:
    """What to expect from training with new anchors in place of the old ones.

    Attributes:
        text: In plain sentences.
        map_points: The lowest and highest gain in similar training runs, or None without such runs.
    """

    text: str
    map_points: tuple[float, float] | None = None


def reason(
    job: Job, outcome: Outcome, left: Sequence[Problem], idle: Sequence[int], names: Sequence[str]
) -> str:
    """`left` are the limits that the outcome does not lift, and `names` those of the classes."""
    sentences = [_why(job, outcome, names)] if outcome.is_change or not left else []
    if left:
        sentences += [f"{problem.message}." for problem in left]
        sentences.append(f"`tune` cannot change {'these' if len(left) > 1 else 'that'}.")
    if 0 < len(idle) < len(outcome.config.strides):
        verb, subject = ("is", "it") if len(idle) == 1 else ("are", "they")
        sentences.append(
            f"{'With the new anchors, ' * outcome.changes(job.config)}{level_names(idle)} {verb} "
            f"idle: almost no box is trained there, so {subject} can be removed."
        )
    return " ".join(sentences)


def _why(job: Job, outcome: Outcome, class_names: Sequence[str]) -> str:
    """Its figures are those of the anchors that would be written, on all the images."""
    old, new = outcome.search.old, outcome.search.new
    before, after = job.evaluated(old).limits, job.evaluated(outcome.trial).limits
    words = _REASONS[outcome.ground].format(
        old=old,
        new=new,
        before=before,
        after=after,
        comparison=new and _comparison(old, new, class_names),
        levels=", and ".join(_level_changes(old, outcome.trial)),
        why_not=job.kind.why_not_fitted(old.detector),
        figures=_figures(old),
        reached=1 - old.means.get("low_iou", 0),
    )
    anchors = outcome.trial.detector.anchors
    if anchors.reach_cells != old.detector.anchors.reach_cells:
        words = (
            f"{words} {before['out_of_reach']:.1%} of the boxes are beyond the head's reach, "
            f"against {after['out_of_reach']:.1%} with reg_max {anchors.reg_max}."
        ).lstrip()
    if not outcome.repair.problems:
        return words
    problem = outcome.repair.problems[0]
    if problem.code == "placeholders":
        return "The config gives only a number of anchors, not their sizes."
    lead = f"The config has a problem: {problem.message.rstrip('.')}."
    if outcome.repair.config is None or outcome.ground is Ground.NOT_FITTED:
        return lead
    if outcome.ground.calls_for_change:
        return f"{lead} With that fixed, {words[0].lower()}{words[1:]}"
    return f"{lead} With that fixed, the anchors are good."


def expectation(job: Job, outcome: Outcome) -> Expectation:
    repair, ground, old = outcome.repair, outcome.ground, outcome.search.old
    if ground is Ground.OTHER_LEVELS:
        return Expectation(" ".join(_of_other_levels(old, outcome.config.strides)))
    if ground is Ground.LONGER_REACH:
        return Expectation(
            "Expect better boxes for long objects. The layers that predict boxes become wider, and "
            "start from random weights."
        )
    if any(problem.code == "placeholders" for problem in repair.problems):
        return Expectation("These anchors take the place of the trainer's own refit.")
    if repair.config is None:
        return Expectation("Without this change, the model does not train as it should.")
    if repair.problems and not ground.calls_for_change:
        return Expectation("Only that problem is fixed.")
    if ground is Ground.NOT_FITTED:
        return Expectation("`plan` weighs other input sizes and levels.")
    if outcome.search.evidence is None and not ground.calls_for_change:
        return Expectation("What new anchors would gain is not known.")
    bpr, trainer = job.evaluated(old).bpr, job.config.trainer
    if bpr <= (trainer.refit_recall or -1):
        return Expectation(
            f"At a best possible recall of {bpr:.1%}, {trainer.name} will refit the anchors by "
            "itself, so expect about the same accuracy. What `tune` gives is anchors that stand in "
            "the file, for your port to use.",
            (-1.5, 1.5),
        )
    if old.detector.assigner.positive_iou is not None:
        return _by_iou(ground, old, job.from_scratch)
    return _by_shape(ground, old, outcome.search.new or old, job.from_scratch)


def _by_shape(ground: Ground, old: Trial, new: Trial, from_scratch: bool) -> Expectation:
    way = "From scratch" if from_scratch else "When fine-tuning"
    is_kept = not ground.calls_for_change
    metric = _main_metric(old, new) if ground in (Ground.BETTER, Ground.TRAINS_MORE) else None
    # YOLOv5's kind of loss is the only one that was measured in fine-tuning.
    is_like_v5 = old.detector.assigner.averages_per_level
    if is_kept and (is_like_v5 or from_scratch or not old.has_small_objects):
        return Expectation(f"{way}, new anchors would gain little or nothing.", (-1.5, 1.5))
    if old.unmatched_share - new.unmatched_share > _MAX_MEASURED_UNMATCHED:
        return Expectation(
            f"{way}, expect a clear gain, because many more boxes are trained. How much is not "
            "known: no such case was measured."
        )
    if is_like_v5 and from_scratch:
        return Expectation(f"{way}, expect up to 8 mAP points, as on one similar dataset.", (0, 8))
    if is_like_v5:
        later = "up to 2" if metric == "unmatched" else "little or nothing"
        return Expectation(
            f"{way}, expect faster first epochs: 0 to 3 mAP points after a short run (up to 30 "
            f"epochs), and {later} after a long one.",
            (0, 3),
        )
    low, high = (1.5, 19) if metric == "coarse" else (0.5, 3)
    if from_scratch:
        return Expectation(f"{way}, expect {low:g} to {high:g} mAP points.", (low, high))
    to_try = f" To try them, run `tune` with {argument('force', True)}." if is_kept else ""
    return Expectation(
        f"On similar data, new anchors gained {low:g} to {high:g} mAP points from scratch. "
        f"Fine-tuning was not measured with this trainer's rule: expect less.{to_try}"
    )


def _by_iou(ground: Ground, old: Trial, from_scratch: bool) -> Expectation:
    """The runs are of a small network with RetinaNet's head and matcher, from scratch."""
    if not ground.calls_for_change and not old.worth["low_iou"]:
        return Expectation("On such data, new anchors gained little in training.", (0, 3))
    if not ground.calls_for_change:
        return Expectation("No gain from new anchors could be shown.")
    text = (
        "From scratch, a small RetinaNet gained about 1 mAP point on a dataset that the search was "
        "not designed on, and more on lines of text."
    )
    if from_scratch and old.detector.assigner.positive_iou == GOOD_IOU:
        return Expectation(text, (-1, 3))
    unmeasured = "Two-stage detectors were" if from_scratch else "Fine-tuning was"
    return Expectation(f"{text} {unmeasured} not measured.")


def _of_other_levels(present: Trial, strides: Sequence[int]) -> Iterator[str]:
    sample, own = present.boxes, present.detector.strides
    kept = [stride for stride in own if stride in strides]
    if len(kept) < len(own):
        weights = np.maximum(sample.shares, sample.balanced)
        yield (
            "Almost no box needs what is dropped, so expect no loss from that."
            if can_spare(own, kept, sample.wh_px, weights)
            else "Some boxes belong on what is dropped. Expect a loss for them; how much is not "
            "known."
        )
    if len(kept) < len(strides):
        yield (
            "In published runs on small objects, P2 gained about 4% of the mAP. Its layers are "
            "new, so it needs a long schedule. `plan` compares it with a larger input."
        )


def _level_changes(old: Trial, new: Trial) -> Iterator[str]:
    before, after = set(old.detector.strides), set(new.detector.strides)
    for verb, strides in ("dropped", before - after), ("added", after - before):
        if strides:
            yield f"{level_names(sorted(strides))} {'is' if len(strides) == 1 else 'are'} {verb}"


def _figures(trial: Trial) -> str:
    *first, last = (f"{share:.1%} {METRICS[name].wording}" for name, share in trial.means.items())
    return ", ".join([*first, "and " * bool(first) + last])


def _comparison(old: Trial, new: Trial, class_names: Sequence[str]) -> str:
    """The figures of the metric that improves most: for one class, if most of the gain is there."""
    name, sample = _main_metric(old, new), old.boxes
    before, after, where = old.means[name], new.means[name], ""
    balanced_falls = _falls(old, new, name) * sample.balanced
    if before - after < balanced_falls.sum() / 2:
        class_id = int(np.bincount(sample.class_id, balanced_falls).argmax())
        before, after = (trial.class_shares(name)[class_id] for trial in (old, new))
        where = f"In the class {class_names[class_id][:40]}, "
    return f"{where}{before:.1%} {METRICS[name].wording}, against {after:.1%} with new anchors"


def _main_metric(old: Trial, new: Trial) -> str:
    def worth(name: str) -> float:
        falls = _falls(old, new, name)
        return float(max(falls @ old.boxes.shares, falls @ old.boxes.balanced)) * old.worth[name]

    return max(filter(old.worth.__getitem__, old.worth), key=worth)


def _falls(old: Trial, new: Trial, name: str) -> Floats:
    return np.subtract(old.values[name], new.values[name], dtype=float)
