"""Gives each missed box one cause. Geometry is blamed only where recall shows that it matters."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product

import numpy as np

from anchorkit.evaluation.runs import Run
from anchorkit.evaluation.scoring import MATCH_IOU, SIZE_EDGES_PX, Matching, overlaps
from anchorkit.geometry.arrays import Bools, Floats, Ints

TINY_PX = 16
"""Two cells of the usual finest level. COCO calls a box small under twice this."""

_USUAL_INPUT_PX = 640
_MIN_ODDS_RATIO = 4
_SURE = 3  # standard deviations, which chance exceeds in about one dataset of a thousand
_ENOUGH_BOXES = 10


class Evidence:
    """What a run shows about its boxes at one confidence."""

    def __init__(self, run: Run, conf_thresh: float) -> None:
        self.run, self.conf_thresh = run, conf_thresh
        self.matching, unlimited = Matching(run.labels, run.found), run.retried.get("unlimited")
        self.unlimited = None if unlimited is None else Matching(run.labels, unlimited)
        self.is_found = self.matching.box_confidence >= conf_thresh
        self.is_seen = np.isfinite(self.matching.box_confidence)
        self.is_confident = run.found.confidence >= conf_thresh

    @property
    def share_seen(self) -> float:
        """The share of a class's boxes that is found at any confidence, on average."""
        labels = self.run.labels
        n_seen, n_all = (np.bincount(labels.class_id, x) for x in (self.is_seen, labels.counts))
        return float(np.mean(n_seen[n_all > 0] / n_all[n_all > 0]))

    def boxes_of(self, rows: Ints) -> Bools:
        return np.bincount(rows, minlength=len(self.is_found)) > 0

    def near_spare(self, chosen: Bools) -> Bools:
        """The boxes of the chosen pairs whose detection is confident, and finds no other box."""
        pairs, is_spare = self.matching.pairs, self.is_confident & ~self.matching.is_right
        return self.boxes_of(pairs.box[chosen & is_spare[pairs.detection]])

    def too_small_below_px(self, among: Bools) -> float:
        """The size below which these boxes are found far less often than larger ones, or 0."""
        labels, is_found = self.run.labels, self.is_found[among]
        side_px, class_id = labels.side_px[among], labels.class_id[among]
        # Without the input's size, sizes are in image pixels, and the usual input is supposed.
        usual_side_px = float(np.median(labels.image_wh.max(axis=1)))
        zoom = 1 if self.run.predictor.input_wh else max(usual_side_px / _USUAL_INPUT_PX, 1)
        for edge_px in 2.0 ** np.arange(np.floor(np.log2(2 * TINY_PX * zoom)), 1, -1):
            below = side_px < edge_px
            # The smallest boxes alone must not condemn those just below the edge.
            nearest, larger = is_found[below & (side_px >= edge_px / 2)], is_found[~below]
            if not (self._surely_fare_worse(below, among) and _fare_worse(nearest, larger, 2)):
                continue
            # A weak class may happen to be small. Where that is unknown, only tiny boxes count.
            n_comparable = np.isin(class_id[below], class_id[~below]).sum()
            is_tiny = n_comparable < min(_ENOUGH_BOXES, below.sum()) and edge_px <= TINY_PX * zoom
            octaves = np.log2(side_px.clip(edge_px / 2, edge_px * 2))
            if is_tiny or _rises_in_classes(is_found, octaves, class_id):
                return float(edge_px)
        return 0.0

    def size_gap_px(self, among: Bools) -> float:
        """Of any size at which recall clearly rises or falls, that with the widest gap; or 0."""
        labels, is_found, gaps = self.run.labels, self.is_found[among], {0.0: 0.0}
        side_px, class_id = labels.side_px[among], labels.class_id[among]
        for edge_px, sign in product(SIZE_EDGES_PX[1:-1], (1, -1)):
            is_worse = (side_px < edge_px) == (sign > 0)
            octaves = sign * np.log2(side_px.clip(edge_px / 2, edge_px * 2))
            is_clear = self._surely_fare_worse(is_worse, among)
            if is_clear and _rises_in_classes(is_found, octaves, class_id):
                gaps[edge_px] = is_found[~is_worse].mean() - is_found[is_worse].mean()
        return max(gaps, key=gaps.__getitem__)

    def _surely_fare_worse(self, group: Bools, among: Bools) -> bool:
        """Boxes of one image often fail together, and then count as fewer: the design effect."""
        is_found, image = self.is_found[among], self.run.labels.image[among]
        recall = np.bincount(group, is_found) / np.bincount(group).clip(1)
        errors = is_found - recall[group * 1]
        effect = (np.bincount(image, errors) ** 2).sum() / (errors @ errors or 1)
        return _fare_worse(is_found[group], is_found[~group], _SURE * max(effect, 1) ** 0.5)


def causes_of(evidence: Evidence) -> dict[str, Ints]:
    """For each cause that the run can show, the rows of its boxes."""
    is_open = evidence.run.labels.counts & ~evidence.is_found
    rows: dict[str, Ints] = {}
    for cause, (_, explains) in CAUSES.items():
        if (explained := explains(evidence, is_open)) is not None:
            rows[cause], is_open = np.flatnonzero(is_open & explained), is_open & ~explained
    return rows


def _over_limit(evidence: Evidence, _is_open: Bools) -> Bools | None:
    unlimited = evidence.unlimited
    return None if unlimited is None else unlimited.box_confidence >= evidence.conf_thresh


def _lost_in_nms(evidence: Evidence, _is_open: Bools) -> Bools | None:
    """A candidate fitted this box better than any other, and a neighbour was found."""
    if (candidates := evidence.run.retried.get("all")) is None:
        return None
    pairs = overlaps(evidence.run.labels, candidates)
    iou = pairs.iou * (pairs.is_same_class & evidence.run.labels.counts[pairs.box])
    best_iou = np.full(len(candidates.image), MATCH_IOU)
    np.maximum.at(best_iou, pairs.detection, iou)
    kept, is_right = evidence.matching.pairs, evidence.matching.is_right & evidence.is_confident
    has_neighbour = evidence.boxes_of(kept.box[kept.is_same_class & is_right[kept.detection]])
    return evidence.boxes_of(pairs.box[iou == best_iou[pairs.detection]]) & has_neighbour


def _cut_by_tiles(evidence: Evidence, is_open: Bools) -> Bools | None:
    """No tile holds the box, and either a part of it was found or such boxes fare worse."""
    if (tiling := evidence.run.predictor.tiling) is None:
        return None
    labels = evidence.run.labels
    xyxy = labels.xywh + np.pad(labels.xywh[:, :2], [(0, 0), (2, 0)])
    is_cut = ~tiling.holds(xyxy, labels.image_wh[labels.image])
    has_part = evidence.near_spare(evidence.matching.pairs.is_same_class)
    return (is_cut & has_part) | _blamed(is_cut, evidence, is_open)


def _out_of_reach(evidence: Evidence, is_open: Bools) -> Bools | None:
    predictor = evidence.run.predictor
    if not predictor.strides:
        return None
    return _blamed(~predictor.reaches(evidence.run.labels.wh_px), evidence, is_open)


def _blamed(is_beyond: Bools, evidence: Evidence, is_open: Bools) -> Bools:
    """The boxes beyond a known limit, if they fare worse. That takes less proof than for size."""
    is_found = evidence.is_found
    beyond, within = (is_found[(is_open | is_found) & side] for side in (is_beyond, ~is_beyond))
    return is_beyond & (not within.any() or _fare_worse(beyond, within, 0))


def _too_small(evidence: Evidence, is_open: Bools) -> Bools:
    labels, is_found = evidence.run.labels, evidence.is_found
    below = labels.side_px < evidence.too_small_below_px(is_open | is_found)
    # A class that is never found, however large, is not missed for its size.
    n_large, n_found = (np.bincount(labels.class_id, x) for x in (~below & is_open, is_found))
    return below & ((n_large < _ENOUGH_BOXES) | (n_found > 0))[labels.class_id]


def _wrong_class(evidence: Evidence, _is_open: Bools) -> Bools:
    pairs = evidence.matching.pairs
    return evidence.near_spare(~pairs.is_same_class & (pairs.iou >= MATCH_IOU))


CAUSES: dict[str, tuple[str, Callable[[Evidence, Bools], Bools | None]]] = {
    "over_limit": ("over the limit of detections", _over_limit),
    "lost_in_nms": ("lost in NMS to a neighbour", _lost_in_nms),
    "cut_by_tiles": ("cut by the tiles", _cut_by_tiles),
    "wrong_class": ("given another class", _wrong_class),
    "out_of_reach": ("beyond the anchors' or the head's reach", _out_of_reach),
    "too_small": ("too small for this input", _too_small),
    "low_score": ("found with too low a score", lambda e, _: e.is_seen),
    "poor_box": ("a poor box", lambda e, _: e.near_spare(e.matching.pairs.is_same_class)),
    "not_seen": ("not seen", lambda _, is_open: is_open),
}
"""Each cause's words and test. The first wins: what was found and then lost, geometry, the rest.

A test is given the missed boxes that are still open, and gives None if the run cannot show it.
"""


def false_detections(evidence: Evidence) -> dict[str, int]:
    """The confident detections that find no box, counted by what they lie on."""
    pairs, counts = evidence.matching.pairs, {}
    is_open, fits = evidence.matching.is_false & evidence.is_confident, pairs.iou >= MATCH_IOU
    kinds = {
        "duplicate": fits & pairs.is_same_class,
        "wrong_class": fits & evidence.run.labels.counts[pairs.box],
        "poor_box": pairs.is_same_class,
    }
    for kind, chosen in kinds.items():
        is_kind = is_open & (np.bincount(pairs.detection[chosen], minlength=len(is_open)) > 0)
        counts[kind], is_open = int(is_kind.sum()), is_open & ~is_kind
    return {**counts, "background": int(is_open.sum())}


def _fare_worse(group: Bools, others: Bools, deviations: float) -> bool:
    """Whether a group's odds of being found are far lower, by so many standard deviations."""
    found, missed, others_found, others_missed = (
        float(np.count_nonzero(boxes == outcome)) for boxes in (group, others) for outcome in (1, 0)
    )
    worse, better, total = missed * others_found, found * others_missed, len(group) + len(others)
    margins = len(group) * len(others) * (found + others_found) * (missed + others_missed)
    # The chi-squared test, with Yates' correction, without which one missed box could be proof.
    is_sure = max(worse - better - total / 2, 0) ** 2 * total >= deviations**2 * margins
    return worse > _MIN_ODDS_RATIO * better and is_sure


def _rises_in_classes(is_found: Bools, octaves: Floats, class_id: Ints) -> bool:
    """Whether twice the size clearly doubles the odds of being found, for boxes of one class.

    This is the score test of a logistic regression with a constant for each class.
    """
    n_boxes = np.bincount(class_id).clip(1)
    recall, mean = ((np.bincount(class_id, x) / n_boxes)[class_id] for x in (is_found, octaves))
    score = ((octaves - mean) * (is_found - recall)).sum()
    information = ((octaves - mean) ** 2 * recall * (1 - recall)).sum()
    return bool(score > max(np.log(2) * information, 2 * np.sqrt(information), 1e-6))
