"""Greedy non-maximum suppression."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from anchorkit.geometry.arrays import Bools, Floats, Ints
from anchorkit.geometry.boxes import BoxPairs, corners

_BLOCK = 640  # boxes compared together; memory is this times the number kept
_FEW = 80  # among so few, comparing all pairs takes less time than finding the near ones
_EARLIER = np.triu(np.ones((_FEW, _FEW), dtype=bool), 1)


class Overlap(NamedTuple):
    """Boxes conflict if their IoU, minus `centre_distance ** beta` if given, exceeds `thresh`."""

    thresh: float
    beta: float | None = None

    def conflict(self, a: Floats, b: Floats) -> Bools:
        pairs = BoxPairs(a, b)
        if self.beta is None:
            return pairs.iou > self.thresh
        return pairs.iou - pairs.centre_distance() ** self.beta > self.thresh

    def cores(self, boxes: Floats) -> Floats:
        """The boxes, shrunk only so far that two which conflict still touch.

        An IoU above t needs, on each axis, an overlap above t / (1 + t) of the two sides' sum.
        """
        shrink = (1 - self.thresh) / (1 + self.thresh) + 1e-3  # the margin covers rounding
        low, high = boxes
        return np.array(corners((low + high) / 2, (high - low) * shrink))


def nms(boxes: Floats, group: Ints, overlap: Overlap, limit: int | None = None) -> Ints:
    """Indices, rising, of the first `limit` boxes that survive.

    `boxes` is (2, 2, n) corners, best first. A box is dropped if it conflicts with an earlier
    survivor of its group.
    """
    # No box depends on a later one, so with a limit the first few usually suffice.
    count = len(group) if limit is None else 2 * limit
    while True:
        kept = _survivors(boxes[..., :count], group[:count], overlap)
        if limit is None or len(kept) >= limit or count >= len(group):
            return kept[:limit]
        count *= 4


def _survivors(boxes: Floats, group: Ints, overlap: Overlap) -> Ints:
    if len(group) <= _BLOCK:
        return _block_survivors(boxes, group, overlap)
    order = np.argsort(group, kind="stable")
    boxes, group = boxes.take(order, axis=2), group[order]
    cores = overlap.cores(boxes)
    kept = []
    earlier = order[:0]  # the boxes kept so far in the group that the next block may continue
    for start in range(0, len(group), _BLOCK):
        block = np.arange(start, min(start + _BLOCK, len(group)))
        earlier = earlier[group[earlier] == group[start]]
        if len(earlier):
            same_group = block[group[block] == group[start]]
            new, old = _touching(cores.take(same_group, axis=2), cores.take(earlier, axis=2))
            pairs = boxes.take(block[new], axis=2), boxes.take(earlier[old], axis=2)
            block = np.delete(block, new[overlap.conflict(*pairs)])
        kept.append(block[_block_survivors(boxes.take(block, axis=2), group[block], overlap)])
        earlier = np.concatenate([earlier, kept[-1]])
    return np.sort(order[np.concatenate(kept)])


def _touching(a: Floats, b: Floats) -> tuple[Ints, Ints]:
    """Indices into `a` and `b` of the pairs that touch."""
    (a_low, a_high), (b_low, b_high) = a[..., None], b[:, :, None]
    in_x, in_y = (a_low <= b_high) & (a_high >= b_low)
    return np.divmod(np.flatnonzero(in_x & in_y), b.shape[2])


def _block_survivors(boxes: Floats, group: Ints, overlap: Overlap) -> Ints:
    count = len(group)
    if count <= _FEW:
        better, worse = ((group[:, None] == group) & _EARLIER[:count, :count]).nonzero()
    else:
        better, worse = _near_pairs(overlap.cores(boxes), group)
    conflict = overlap.conflict(boxes.take(better, axis=2), boxes.take(worse, axis=2))
    better, worse = better[conflict], worse[conflict]
    # Each round settles one more link of every chain of conflicts, and chains are short.
    alive = np.ones(count, dtype=bool)
    while True:
        settled = np.ones(count, dtype=bool)
        settled[worse[alive[better]]] = False
        if settled.tobytes() == alive.tobytes():
            return alive.nonzero()[0]
        alive = settled


def _near_pairs(boxes: Floats, group: Ints) -> tuple[Ints, Ints]:
    """The lower and the higher index of the pairs that touch and share a group."""
    (left, top), (right, bottom) = boxes
    # The groups lie side by side, and each box meets those that start before its right edge.
    shift = group * (2 * float(right.max() - left.min()) + 1)
    order = (left + shift).argsort()
    after = np.arange(1, len(order) + 1)
    ends = (left + shift)[order].searchsorted((right + shift)[order], "right")
    counts = np.maximum(ends - after, 0)
    a = order.repeat(counts)
    b = order[np.arange(len(a)) + (after + counts - counts.cumsum()).repeat(counts)]
    near = ((top[a] <= bottom[b]) & (top[b] <= bottom[a])).nonzero()[0]
    return np.minimum(a[near], b[near]), np.maximum(a[near], b[near])
