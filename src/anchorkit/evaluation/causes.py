"""Gives each missed box one cause. Geometry is blamed only where recall shows that it matters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from anchorkit.evaluation.scoring import MATCH_IOU, Found, Labels, Matching, Pairs, overlaps
from anchorkit.geometry.arrays import Bools, Floats, Ints

TINY_PX = 16
"""Two cells of the usual finest level."""

_MIN_ODDS_RATIO = 4
_SURE = 3  # standard deviations, which chance exceeds in about one dataset of a thousand
_MIN_COMPARABLE = 10


@dataclass(frozen=True, eq=False)
class Evidence:
    """What a run shows about its boxes. A field is None where the predictor cannot tell.

    Attributes:
        small_px: No box of this side or more is called small.
        candidates: The detections that reach `conf_thresh`, before NMS.
        unlimited: The matching of those that NMS keeps, if there were no limit to their number.
        is_beyond_reach: For each box, whether the head cannot predict its size.
    """

    matching: Matching
    conf_thresh: float
    small_px: float
    candidates: Found | None = None
    unlimited: Matching | None = None
    is_beyond_reach: Bools | None = None

    @property
    def labels(self) -> Labels:
        return self.matching.labels

    @cached_property
    def is_found(self) -> Bools:
        return self.matching.box_confidence >= self.conf_thresh

    @cached_property
    def is_confident(self) -> Bools:
        return self.matching.found.confidence >= self.conf_thresh

    def boxes_of(self, pairs: Pairs, chosen: Bools) -> Bools:
        return np.bincount(pairs.box[chosen], minlength=len(self.is_found)) > 0

    def near_spare(self, chosen: Bools) -> Bools:
        """The boxes of the chosen pairs whose detection is confident, and finds no other box."""
        pairs, is_spare = self.matching.pairs, self.is_confident & ~self.matching.is_right
        return self.boxes_of(pairs, chosen & is_spare[pairs.detection])


class Cause(NamedTuple):
    """`explains` is given the missed boxes that no earlier cause took, and marks its own.

    It returns None if this run cannot show the cause.
    """

    words: str
    explains: Callable[[Evidence, Bools], Bools | None]


def causes_of(evidence: Evidence) -> dict[str, Ints]:
    """For each cause that the run can show, the rows of its boxes."""
    is_open = evidence.labels.counts & ~evidence.is_found
    rows: dict[str, Ints] = {}
    for code, cause in CAUSES.items():
        if (explained := cause.explains(evidence, is_open)) is not None:
            rows[code] = np.flatnonzero(is_open & explained)
            is_open = is_open & ~explained
    return rows


def too_small_below_px(labels: Labels, is_found: Bools, among: Bools, small_px: float) -> float:
    """The side below which boxes are found far less often than larger ones, or 0."""
    side_px, class_id, is_found = labels.side_px[among], labels.class_id[among], is_found[among]
    for edge_px in 2.0 ** np.arange(np.floor(np.log2(small_px)), 1, -1):
        below = side_px < edge_px
        # The smallest boxes alone must not condemn those just below the edge.
        just_below, larger = is_found[below & (side_px >= edge_px / 2)], is_found[~below]
        if not (_fare_worse(is_found[below], larger, _SURE) and _fare_worse(just_below, larger, 2)):
            continue
        # A weak class may happen to be small. Only tiny boxes are blamed where that is unknown.
        n_comparable = np.isin(class_id[below], class_id[~below]).sum()
        is_unknown = n_comparable < min(_MIN_COMPARABLE, below.sum())
        octaves = np.log2(side_px.clip(edge_px / 2, edge_px * 2))
        if (is_unknown and edge_px <= TINY_PX) or _rises_in_classes(is_found, octaves, class_id):
            return float(edge_px)
    return 0.0


def _fare_worse(group: Bools, others: Bools, deviations: float = 0) -> bool:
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


def _over_limit(evidence: Evidence, _is_open: Bools) -> Bools | None:
    unlimited = evidence.unlimited
    return None if unlimited is None else unlimited.box_confidence >= evidence.conf_thresh


def _lost_in_nms(evidence: Evidence, _is_open: Bools) -> Bools | None:
    """A candidate fitted this box better than any other, and a neighbour was found."""
    if evidence.candidates is None:
        return None
    pairs = overlaps(evidence.labels, evidence.candidates)
    iou = pairs.iou * (pairs.is_same_class & evidence.labels.counts[pairs.box])
    best_iou = np.full(len(evidence.candidates.image), MATCH_IOU)
    np.maximum.at(best_iou, pairs.detection, iou)
    kept, is_right = evidence.matching.pairs, evidence.matching.is_right & evidence.is_confident
    has_neighbour = evidence.boxes_of(kept, kept.is_same_class & is_right[kept.detection])
    return evidence.boxes_of(pairs, iou == best_iou[pairs.detection]) & has_neighbour


def _out_of_reach(evidence: Evidence, is_open: Bools) -> Bools | None:
    if (is_beyond := evidence.is_beyond_reach) is None:
        return None
    # No anchor would help a box that is far smaller than a cell.
    is_beyond = is_beyond & (evidence.labels.side_px >= TINY_PX / 4)
    among = is_open | evidence.is_found
    beyond, within = evidence.is_found[among & is_beyond], evidence.is_found[among & ~is_beyond]
    # The head is known not to reach them, so less proof is needed than for small boxes.
    return is_beyond & (not len(within) or _fare_worse(beyond, within))


def _too_small(evidence: Evidence, is_open: Bools) -> Bools:
    labels, is_found = evidence.labels, evidence.is_found
    edge_px = too_small_below_px(labels, is_found, is_open | is_found, evidence.small_px)
    below = labels.side_px < edge_px
    # A class that is never found, however large, is not missed for its size.
    n_large, n_found = (np.bincount(labels.class_id, x) for x in (~below & is_open, is_found))
    return below & ~((n_large >= _MIN_COMPARABLE) & (n_found == 0))[labels.class_id]


def _low_score(evidence: Evidence, _is_open: Bools) -> Bools:
    return np.isfinite(evidence.matching.box_confidence)


def _wrong_class(evidence: Evidence, _is_open: Bools) -> Bools:
    pairs = evidence.matching.pairs
    return evidence.near_spare(~pairs.is_same_class & (pairs.iou >= MATCH_IOU))


def _poor_box(evidence: Evidence, _is_open: Bools) -> Bools:
    return evidence.near_spare(evidence.matching.pairs.is_same_class)


CAUSES = {
    "over_limit": Cause("over the limit of detections", _over_limit),
    "lost_in_nms": Cause("lost in NMS to a neighbour", _lost_in_nms),
    "out_of_reach": Cause("beyond the anchors' or the head's reach", _out_of_reach),
    "too_small": Cause("too small for this input", _too_small),
    "low_score": Cause("found with too low a score", _low_score),
    "wrong_class": Cause("given another class", _wrong_class),
    "poor_box": Cause("a poor box", _poor_box),
    "not_seen": Cause("not seen", lambda _evidence, is_open: is_open),
}
"""The first that applies wins: what the network found and then lost, geometry, and the rest."""


def false_detections(evidence: Evidence) -> dict[str, int]:
    """The confident detections that find no box, counted by what they lie on."""
    pairs, counts = evidence.matching.pairs, {}
    is_open, fits = evidence.matching.is_false & evidence.is_confident, pairs.iou >= MATCH_IOU
    kinds = {
        "duplicate": fits & pairs.is_same_class,
        "wrong_class": fits & evidence.labels.counts[pairs.box],
        "poor_box": pairs.is_same_class,
    }
    for kind, chosen in kinds.items():
        is_kind = is_open & (np.bincount(pairs.detection[chosen], minlength=len(is_open)) > 0)
        counts[kind], is_open = int(is_kind.sum()), is_open & ~is_kind
    return {**counts, "background": int(is_open.sum())}
