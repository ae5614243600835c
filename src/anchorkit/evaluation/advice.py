"""What to do about the misses, and where the gap between two models sits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from anchorkit.errors import argument
from anchorkit.evaluation.causes import TINY_PX, Evidence, too_small_below_px
from anchorkit.evaluation.runs import NO_LIMIT, Run
from anchorkit.evaluation.scoring import Matching, Rates, margin
from anchorkit.geometry.arrays import Floats, Ints

_MIN_GAIN = 0.005
_FEW_SCORES = 16
_MIN_SHARE = 1 / 3


@dataclass(frozen=True)
class Trial:
    """A setting that was tried on the same outputs, with all others as they were, and gained."""

    setting: str
    value: float
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class Difference:
    """This model's mAP less the other's, with a paired 95% interval over the choice of images.

    Attributes:
        other_map: The other model's mAP.
        where: A sentence for each place where the worse model loses. The keys are `scores`,
            `coordinates`, `small_boxes` and `class`.
    """

    map: float
    low: float
    high: float
    other_map: float
    where: dict[str, str]


def trials_of(run: Run, evidence: Evidence) -> list[Trial]:
    """The best value of each cheap setting, if it raises F1. The largest gain is first."""
    now = evidence.matching.rates(evidence.conf_thresh)
    confidences = [percent / 100 for percent in range(1, 100)]
    tried: dict[str, dict[float, Rates]] = {
        # Of equally good thresholds, the nearest to the present one is taken.
        "conf_thresh": {
            value: evidence.matching.rates(value)
            for value in sorted(confidences, key=lambda value: abs(value - evidence.conf_thresh))
        },
        "nms_thresh": {
            value: Matching(evidence.labels, found).rates(evidence.conf_thresh)
            for (value, limit), found in run.retried.items()
            if limit < NO_LIMIT
        },
    }
    if unlimited := evidence.unlimited:
        needed = int(np.bincount(unlimited.found.image).max(initial=0))
        tried["max_det"] = {-(-needed // 100) * 100: unlimited.rates(evidence.conf_thresh)}
    trials = [
        Trial(setting, value, *rates, rates.f1)
        for setting, values in tried.items()
        for value, rates in sorted(values.items(), key=lambda item: -item[1].f1)[:1]
        if rates.f1 >= now.f1 + _MIN_GAIN
    ]
    return sorted(trials, key=lambda trial: -trial.f1)


def advice_of(evidence: Evidence, missed: Mapping[str, Ints], trials: list[Trial]) -> Iterator[str]:
    now, side_px = evidence.matching.rates(evidence.conf_thresh), evidence.labels.side_px
    for trial in trials:
        yield (
            f"`{argument(trial.setting, trial.value)}` raises F1 from {now.f1:.1%} to "
            f"{trial.f1:.1%} on these images: precision {trial.precision:.1%}, recall "
            f"{trial.recall:.1%}."
        )
    small, beyond = missed["too_small"], missed.get("out_of_reach", ())
    if len(small):
        edge_px = 2 ** np.floor(np.log2(side_px[small].max()) + 1)
        below, counts, is_found = side_px < edge_px, evidence.labels.counts, evidence.is_found
        yield (
            f"Recall is {is_found[counts & below].mean():.0%} under {edge_px:.0f} px, and "
            f"{is_found[counts & ~below].mean():.0%} above. `anchorkit plan` weighs a larger "
            "input, a finer level and tiles against their cost."
        )
    if len(beyond):
        yield (
            f"{len(beyond):,} missed boxes have a size that the head cannot predict. "
            "`anchorkit tune` fits the anchors or the reach to your data; then train again."
        )
    rest = np.concatenate([missed[c] for c in ("low_score", "wrong_class", "poor_box", "not_seen")])
    if len(small) or len(beyond) or not len(rest):
        if len(rest) > len(small) + len(beyond):
            yield f"Geometry does not explain the other {len(rest):,}: they need data or training."
    elif (side_px[evidence.labels.counts] < TINY_PX).mean() > 0.8:
        yield (
            f"Most boxes are under {TINY_PX} px, so too few are larger to show whether size is the "
            "cause. `anchorkit plan` estimates what a larger input would gain."
        )
    else:
        yield (
            "Nothing here points to geometry: small boxes are not missed clearly more often than "
            "large ones of their class. Look at the labels, the data and the training."
        )


def difference_of(runs: Sequence[Run], evidence: Sequence[Evidence]) -> Difference:
    run, other = runs
    gap, half = run.map - other.map, margin(run.errors - other.errors)
    where: dict[str, str] = {}
    if abs(gap) > half:
        worse, better = (0, 1) if gap < 0 else (1, 0)
        where.update(_map_loss(runs[worse], runs[better], evidence[worse], evidence[better]))
        where.update(_score_loss(evidence[worse], evidence[better]))
    elif evidence[0].is_found.sum() < 0.9 * evidence[1].is_found.sum():
        # The same mAP can hide scores that no longer reach the threshold.
        where.update(_score_loss(*evidence))
    return Difference(gap, gap - half, gap + half, other.map, where)


def _score_loss(worse: Evidence, better: Evidence) -> Iterator[tuple[str, str]]:
    levels, usual = (np.unique(each.matching.found.confidence) for each in (worse, better))
    mine, theirs = worse.matching.box_confidence, better.matching.box_confidence
    both = better.is_found & np.isfinite(mine)
    if 0 < len(levels) <= min(_FEW_SCORES, len(usual) / 4, len(worse.is_confident) / 4):
        sentence = (
            f"Its scores take only {len(levels)} value{'s' * (len(levels) > 1)}, the lowest "
            f"{levels[0]:.2f}, as when they are quantised in one tensor with the coordinates. Keep "
            "the layers after the last convolutions in float, or give the scores their own output."
        )
        yield "scores", sentence
    elif both.any() and np.median(mine[both]) < 0.8 * np.median(theirs[both]):
        before, after = np.median(theirs[both]), np.median(mine[both])
        yield "scores", f"Its scores on the same boxes are lower: {after:.2f} against {before:.2f}."


def _map_loss(
    worse: Run, better: Run, mine: Evidence, theirs: Evidence
) -> Iterator[tuple[str, str]]:
    # mAP is the product of three shares: of boxes seen, of their ranking, and of their tightness.
    kept = _factors(worse) / _factors(better)
    _, ranking, tightness = np.log(kept) / np.log(kept.prod())
    is_lost = theirs.is_found & ~mine.is_found
    n_near = (is_lost & mine.near_spare(mine.matching.pairs.is_same_class)).sum()
    if tightness >= _MIN_SHARE or n_near > max(is_lost.sum() / 2, theirs.is_found.sum() / 20):
        sentence = (
            f"Its boxes fit less well: AP at an IoU of 0.75 is {_ap75(worse):.1%} against "
            f"{_ap75(better):.1%}. Check the resizing, the anchors and the coordinates' precision."
        )
        yield "coordinates", sentence
    elif ranking >= _MIN_SHARE:
        yield "scores", "It finds the boxes, but ranks more false detections above them."

    labels, among = worse.labels, theirs.is_found
    edge_px = too_small_below_px(labels, mine.is_found, among, mine.small_px)
    n_small = (is_lost & (labels.side_px < edge_px)).sum()
    if n_small > is_lost.sum() / 2:
        sentence = f"Of {is_lost.sum():,} boxes that only it misses, {n_small:,} are small"
        yield "small_boxes", f"{sentence}: under {edge_px:.0f} px."

    ap, other_ap = (run.precision.ap[..., 0].mean(axis=0) for run in (worse, better))
    loss = other_ap - ap
    worst, n_others = np.nanargmax(loss), np.isfinite(loss).sum() - 1
    rest = np.nansum(loss) - loss[worst]
    if n_others and loss[worst] > max(rest / 2, 3 * rest / n_others):
        sentence = f"{ap[worst]:.1%} against {other_ap[worst]:.1%}"
        yield "class", f"It loses most on {labels.class_names[worst]}: AP is {sentence}."


def _factors(run: Run) -> Floats:
    steps = np.maximum([1, np.nanmean(run.precision.recall50), run.map50, run.map], 1e-9)
    return steps[1:] / steps[:-1]


def _ap75(run: Run) -> float:
    return float(np.nanmean(run.precision.ap[5, :, 0]))
