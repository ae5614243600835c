"""What the numbers mean: what to do, what looks wrong, and where two models differ."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from anchorkit.errors import Problem, argument
from anchorkit.evaluation.causes import TINY_PX, Evidence
from anchorkit.evaluation.runs import NMS_TRIED
from anchorkit.evaluation.scoring import MATCH_IOU, OTHER_CLASS, Matching, Rates, margin
from anchorkit.geometry.arrays import Bools, Ints

_MIN_GAIN = 0.005
_COCO_LIMIT = 100
_FEW_SCORES = 16
_MIN_PAIRS = 20
_CUT_CONFIDENCE = 0.05  # with none below this, the predictions were cut at a threshold
_FAULTS = {"coarse_scores", "boxes_misplaced"}


@dataclass(frozen=True)
class Difference:
    """This model's mAP less `other_map`, with a paired 95% interval over the choice of images.

    `where` has a sentence for each place where the worse model loses: `scores`, `coordinates`,
    `small_boxes`, another `size`, or `class`.
    """

    map: float
    low: float
    high: float
    other_map: float
    where: dict[str, str]


def advice_of(
    evidence: Evidence, missed: Mapping[str, Ints], problems: Iterable[Problem]
) -> Iterator[str]:
    blocking = _FAULTS if evidence.is_found.mean() > 0.1 else {*_FAULTS, "class_ids_differ"}
    if faults := blocking & {problem.code for problem in problems}:
        yield f"Mend the problem `{min(faults)}` first. Until then the causes say little."
        return
    now, labels = evidence.matching.rates(evidence.conf_thresh), evidence.run.labels
    for setting, rates in sorted(_trials(evidence), key=lambda trial: -trial[1].f1):
        if rates.f1 >= now.f1 + _MIN_GAIN:
            yield (
                f"`{setting}` raises F1 from {now.f1:.1%} to {rates.f1:.1%} on these images: "
                f"precision {rates.precision:.1%}, recall {rates.recall:.1%}."
            )
    small, n_beyond = missed["too_small"], len(missed.get("out_of_reach", ()))
    if len(small):
        edge_px = 2 ** np.floor(np.log2(labels.side_px[small].max()) + 1)
        yield (
            f"Recall is {_recall_around(edge_px, evidence, labels.counts)}. `anchorkit plan` "
            "weighs a larger input, a finer level and tiles against their cost."
        )
    if n_beyond:
        yield (
            "The head cannot predict the size of some missed boxes. `anchorkit tune` fits the "
            "anchors or the reach to your data; then train again."
        )
    if len(missed.get("cut_by_tiles", ())):
        yield f"Some missed boxes fit into no tile. Try a larger {argument('overlap')} or tile."
    rest = np.hstack([missed[x] for x in ("low_score", "wrong_class", "poor_box", "not_seen")])
    n_rest, unexplained = len(rest), evidence.boxes_of(rest) | evidence.is_found
    if n_rest and not len(small) and (labels.side_px[labels.counts] < TINY_PX).mean() > 0.8:
        yield (
            f"Most boxes are under {TINY_PX} px, so too few are larger to show whether size is the "
            "cause. `anchorkit plan` estimates what a larger input would gain."
        )
    elif n_rest <= len(small) + n_beyond:
        return
    elif not (gap_px := evidence.size_gap_px(unexplained)):
        yield (
            f"Nothing points to geometry for {n_rest:,} of the misses. Look at the labels, the "
            "data and the training."
        )
    else:
        yield (
            f"Size matters for {n_rest:,} of the misses that no limit explains: recall is "
            f"{_recall_around(gap_px, evidence, unexplained)}. Check that the training set has "
            "such boxes, at this input size."
        )


def _recall_around(edge_px: float, evidence: Evidence, among: Bools) -> str:
    is_below = evidence.run.labels.side_px < edge_px
    below, above = (evidence.is_found[among & side].mean() for side in (is_below, ~is_below))
    return f"{below:.0%} under {edge_px:g} px, and {above:.0%} above"


def _trials(evidence: Evidence) -> Iterator[tuple[str, Rates]]:
    """The value with the best F1 for each cheap setting, tried alone on the same outputs."""
    run, conf_thresh = evidence.run, evidence.conf_thresh
    # Of equally good thresholds, the nearest to the present one is taken.
    confidences = sorted((i / 100 for i in range(1, 100)), key=lambda c: abs(c - conf_thresh))
    best = max(confidences, key=lambda each: evidence.matching.rates(each).f1)
    yield argument("conf_thresh", best), evidence.matching.rates(best)
    if "all" in run.retried:
        rates = {t: Matching(run.labels, run.retried[t]).rates(conf_thresh) for t in NMS_TRIED}
        best = max(rates, key=lambda each: rates[each].f1)
        yield argument("nms_thresh", best), rates[best]
    if unlimited := evidence.unlimited:
        needed = int(np.bincount(unlimited.found.image).max(initial=0))
        yield argument("max_det", needed + -needed % 100), unlimited.rates(conf_thresh)


def doubts_of(evidence: Evidence) -> Iterator[Problem | str]:
    """Why a score may be wrong, as problems, and why another tool's may differ, as remarks."""
    run, labels, found = evidence.run, evidence.run.labels, evidence.run.found
    n_found = np.bincount(found.image, minlength=labels.n_images)
    n_boxes = np.bincount(labels.image[labels.counts], minlength=labels.n_images)
    lowest = found.confidence.min(initial=np.inf)
    if n_silent := np.count_nonzero(n_boxes[n_found == 0]):
        message = f"{n_silent:,} of the images with boxes have no detection, and count as missed"
        # Down to a low confidence, a model has something to say on nearly every image.
        is_odd = n_silent > np.count_nonzero(n_boxes) * (0.1 if lowest < _CUT_CONFIDENCE else 0.5)
        yield Problem("no_predictions", message) if is_odd else f"{message}."
    if not n_found.any():
        return
    if cause := _misplacement(evidence):
        yield Problem("boxes_misplaced", f"the detections do not line up with the boxes: {cause}")
    if (limit := n_found.max()) >= _COCO_LIMIT and n_boxes[n_found == limit].max() > limit:
        message = (
            f"detections stop at {limit:,} for an image, but one has {n_boxes.max():,} boxes; "
            f"raise {argument('max_det')}, or the limit where the predictions are made"
        )
        yield Problem("detections_capped", message)
    if (highest := found.confidence.max()) > 1.5:
        yield f"Confidences go up to {highest:g}, but precision and recall expect 0 to 1."
    elif lowest >= _CUT_CONFIDENCE:
        yield f"No confidence is below {lowest:.2f}. mAP is usually higher with all down to 0.001."
    groups = (found.image * len(labels.class_names) + found.class_id)[found.class_id != OTHER_CLASS]
    if not run.retried and np.unique(groups, return_counts=True)[1].max(initial=0) > _COCO_LIMIT:
        yield "All detections count; pycocotools takes only 100 of a class from an image."


def _misplacement(evidence: Evidence) -> str | None:
    """What is wrong with the coordinates. Large boxes overlap even so, which makes a score."""
    labels, found, pairs = evidence.run.labels, evidence.run.found, evidence.matching.pairs
    if evidence.run.predictor.needs_pixels and evidence.run.predictor.strides:
        return None  # we ran this model and placed its boxes, so it is only weak
    if found.xywh.max() <= 2 < labels.xywh.max():
        return "they are fractions of the image, where pixels are expected"
    # The lower right corners, as fractions of the image. A few thousand show it as well as all.
    sample = found.only(slice(None, None, 1 + len(found.image) // 5000))
    ends, true_ends = (
        (each.xywh[:, :2] + each.xywh[:, 2:]) / labels.image_wh[each.image].clip(1)
        for each in (sample, labels)
    )
    overshoots = (ends > 1.05 * max(true_ends.max(), 1)).any(axis=1).mean() > 0.05
    is_hit = evidence.boxes_of(pairs.box[pairs.iou >= MATCH_IOU])
    is_hit = is_hit[np.isin(labels.image, found.image)]
    misses = is_hit.sum() < len(is_hit) / 10 and is_hit.sum() <= len(found.image) / 10
    if (overshoots or misses) and (found.xywh[:, 2:] >= found.xywh[:, :2]).all():
        return "they look like two corners, where x, y, width and height are expected"
    if _is_off_along_short_side(evidence):
        return (
            "they are off along each image's short side, as after another padding. A model's "
            "outputs are mapped back from padding on both sides, or with "
            f"{argument('resize', 'stretch')} from none"
        )
    falls_short = len(ends) >= 100 and (true_ends > ends.max(axis=0)).any(axis=1).mean() > 0.1
    if misses or ((overshoots or falls_short) and evidence.is_found.mean() < 0.25):
        return "they may be in pixels of the input, start at the centre, or be for other images"
    return None


def _is_off_along_short_side(evidence: Evidence) -> bool:
    """Another padding than the expected one moves the boxes in a way that is known."""
    labels, found, pairs = evidence.run.labels, evidence.run.found, evidence.matching.pairs
    near = np.flatnonzero(pairs.is_same_class & evidence.is_confident[pairs.detection])
    near = near[np.argsort(-pairs.iou[near])]
    near = near[np.unique(pairs.detection[near], return_index=True)[1]]
    image_wh = labels.image_wh[labels.image[pairs.box[near]]]
    short = np.arange(len(near)), image_wh.argmin(axis=1)
    found_px, true_px = (
        np.hstack([xywh[:, :2][short], (xywh[:, :2] + xywh[:, 2:])[short]])
        for xywh in (found.xywh[pairs.detection[near]], labels.xywh[pairs.box[near]])
    )
    short_px, long_px = np.tile(np.sort(image_wh).T, 2)
    # How far each edge is off if there was no padding, and if all of it came after the image.
    shifts_px = (long_px - short_px) * (np.outer([1, 0], true_px / short_px) - 0.5)
    is_free = (found_px > 1) & (found_px < short_px - 1)  # not clipped to the image
    off_px = (found_px - true_px - [0 * true_px, *shifts_px])[:, is_free]
    if is_free.sum() < _MIN_PAIRS:
        return False
    as_it_is, *mended = np.median(abs(off_px), axis=1)
    return bool(min(mended) < as_it_is / 2)


def difference_of(own: Evidence, other: Evidence) -> Difference:
    gap, half = own.run.map - other.run.map, margin(own.run.errors - other.run.errors)
    where: dict[str, str] = {}
    if abs(gap) > half:
        worse, better = (own, other) if gap < 0 else (other, own)
        where = dict([*_map_loss(worse, better), *_score_loss(worse, better)])
    elif own.is_found.sum() < 0.9 * other.is_found.sum():
        # The same mAP can hide scores that no longer reach the threshold.
        where = dict(_score_loss(own, other))
    return Difference(gap, gap - half, gap + half, other.run.map, where)


def _score_loss(worse: Evidence, better: Evidence) -> Iterator[tuple[str, str]]:
    levels, usual = (len(np.unique(each.run.found.confidence)) for each in (worse, better))
    cut, lowest = (each.run.found.confidence.min(initial=np.inf) for each in (worse, better))
    both = better.is_found & worse.is_seen
    after, before = (each.matching.box_confidence[both] for each in (worse, better))
    if 0 < levels <= min(_FEW_SCORES, usual / 4, len(worse.run.found.image) / 4):
        sentence = (
            f"Its scores take only {levels} value{'s' * (levels > 1)}, as when they are quantised "
            "in one tensor with the coordinates. Keep the layers after the last convolutions in "
            "float, or give the scores an output of their own."
        )
        yield "scores", sentence
    elif both.any() and after.mean() < 0.8 * before.mean():
        means = f"{after.mean():.2f} against {before.mean():.2f}"
        yield "scores", f"Its scores on the same boxes are lower: {means}."
    elif max(2 * lowest, _CUT_CONFIDENCE) <= cut <= 1:
        yield "scores", f"It keeps no confidence below {cut:.2f}, against {lowest:.2g}."


def _map_loss(worse: Evidence, better: Evidence) -> Iterator[tuple[str, str]]:
    # mAP is the product of three shares: of boxes seen, of their ranking, and of their tightness.
    steps = [[1, each.share_seen, each.run.map50, each.run.map] for each in (worse, better)]
    lost = np.diff(np.subtract(*np.log(np.maximum(steps, 1e-9))))
    _, is_ranking, is_tightness = lost < lost.sum() / 3
    is_lost = better.is_found & ~worse.is_found
    n_near = (is_lost & worse.near_spare(worse.matching.pairs.is_same_class)).sum()
    if is_tightness or n_near > max(is_lost.sum() / 2, better.is_found.sum() / 20):
        own, other = (np.nanmean(each.run.ap[..., 0], axis=1) for each in (worse, better))
        at = (other - own).argmax()
        aps = f"AP at an IoU of {0.5 + at / 20:g} is {own[at]:.1%} against {other[at]:.1%}"
        yield "coordinates", f"Its boxes fit less well: {aps}."
    elif is_ranking:
        yield "scores", "It finds the boxes, but its scores rank more false detections above them."

    edge_px = worse.too_small_below_px(better.is_found)
    if (n_small := (is_lost & (worse.run.labels.side_px < edge_px)).sum()) > is_lost.sum() / 2:
        counts = f"Of {is_lost.sum():,} boxes that only it misses, {n_small:,}"
        yield "small_boxes", f"{counts} are small: under {edge_px:g} px."
    elif gap_px := worse.size_gap_px(better.is_found):
        shares = _recall_around(gap_px, worse, better.is_found)
        yield "size", f"Of the boxes that the other finds, it finds {shares}."

    ap, other_ap = (each.run.ap[..., 0].mean(axis=0) for each in (worse, better))
    loss = other_ap - ap
    worst, n_others = np.nanargmax(loss), np.isfinite(loss).sum() - 1
    rest = np.nansum(loss) - loss[worst]
    if n_others and loss[worst] > max(rest / 2, 3 * rest / n_others):
        aps = f"AP is {ap[worst]:.1%} against {other_ap[worst]:.1%}"
        yield "class", f"It loses most on the class {worse.run.labels.class_names[worst]}: {aps}."
