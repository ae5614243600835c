"""k-means on (w, h), as in YOLO9000 and the scripts that followed it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import isqrt
from typing import TypeAlias

import numpy as np

from anchorkit.fitting.scoring import BLOCK_PAIRS, best_anchor
from anchorkit.fitting.sizes import Sizes
from anchorkit.geometry.arrays import Floats, Ints
from anchorkit.geometry.boxes import shape_iou

# Neither a median nor a mean maximises IoU, so the loop can cycle.
MAX_ITERATIONS = 300
# More than rounding can add to a distance, or take from it, on a scale of 1.
_ROUNDING = 1e-9

# From each box's cluster to the (k, 2) centres.
Centres: TypeAlias = Callable[[Ints], Floats]


@dataclass(frozen=True)
class Variant:
    """`distance` turns a `similarity` into a metric: it obeys the triangle inequality."""

    similarity: Callable[[Floats, Floats], Floats]
    distance: Callable[[Floats], Floats]
    centres: Callable[[Sizes, int], Centres]


def _closeness(a_wh: Floats, b_wh: Floats) -> Floats:
    squared = (a_wh[..., 0] - b_wh[..., 0]) ** 2 + (a_wh[..., 1] - b_wh[..., 1]) ** 2
    return 1 / (squared + np.finfo(np.float64).tiny)


def _means(sizes: Sizes, k: int) -> Centres:
    weighted_sides = sizes.wh.T * sizes.weights

    def centres(cluster: Ints) -> Floats:
        sums = [np.bincount(cluster, side, k) for side in weighted_sides]
        return (sums / np.bincount(cluster, sizes.weights, k)).T

    return centres


def _medians(sizes: Sizes, k: int) -> Centres:
    """Sorts each side once, into blocks, and keeps each cluster's weight in each block.

    An iteration then reads only the boxes that changed cluster, and the blocks that hold a median.
    """
    n, width = len(sizes), isqrt(len(sizes)) + 1
    axes, clusters = np.arange(2)[:, None], np.arange(k)
    order = np.argsort(sizes.wh.T, axis=1)
    cell_of = np.empty_like(order)
    cell_of[axes, order] = axes * (k + 1) * width + np.arange(n) // width
    # By axis, cluster and block. Cluster k stands for none.
    counted, table = np.full(n, k, np.uint16), np.zeros((2, k + 1, width))
    # The last block is filled up with a row that has no weight.
    order = np.hstack([order, np.full((2, width**2 - n), n)]).reshape(2, width, width)
    weights = np.append(sizes.weights, 0)

    def centres(cluster: Ints) -> Floats:
        moved = np.flatnonzero(cluster != counted)
        cells, moved_weights = cell_of.take(moved, axis=1), np.tile(weights[moved], 2)
        for change, of in ((np.subtract, counted), (np.add, cluster)):
            index = (cells + of[moved].astype(np.intp) * width).ravel()
            change(table, np.bincount(index, moved_weights, table.size).reshape(table.shape), table)
        counted[:] = cluster

        passed = table[:, :k].cumsum(axis=2)
        halfway = passed[..., -1:] / 2
        medians = []
        for reaches in (np.greater_equal, np.greater):  # The lower median, and the upper.
            block = reaches(passed, halfway).argmax(axis=2)
            rows = order[axes, block]
            is_member = cluster.take(rows, mode="clip") == clusters[:, None]
            within = (weights[rows] * is_member).cumsum(axis=2)
            # Counted back from the block's end, which then reaches halfway whatever the rounding.
            upto = passed[axes, clusters, block, None] - (within[..., -1:] - within)
            place = reaches(upto, halfway).argmax(axis=2)
            medians.append(sizes.wh[rows[axes, clusters, place], axes].T)
        return (medians[0] + medians[1]) / 2

    return centres


VARIANTS = {
    "median": Variant(shape_iou, lambda iou: 1 - iou, _medians),
    "mean": Variant(shape_iou, lambda iou: 1 - iou, _means),
    "euclidean": Variant(_closeness, lambda closeness: closeness**-0.5, _means),
}


def k_means(
    distinct: Sizes, k: int, method: str, rng: np.random.Generator, start_wh: Floats | None = None
) -> Floats:
    """Start from `start_wh` and random boxes, k in all; move them until no box changes cluster.

    An empty cluster takes the worst-covered box of a larger one.

    A box is looked at again only when the centres have moved far enough to use up the lead of
    its own centre over the next (after Hamerly, 2010).
    """
    variant = VARIANTS[method]
    centres = variant.centres(distinct, k)
    odds = distinct.weights / distinct.weights.sum()
    centre_wh = distinct.wh[rng.choice(len(distinct), k, replace=False, p=odds)].astype(float)
    if start_wh is not None:
        centre_wh[: len(start_wh)] = start_wh
    cluster, lead = np.full(len(distinct), k, np.uint16), np.zeros(len(distinct))
    members = np.bincount(cluster)
    for _ in range(MAX_ITERATIONS):
        previous, unsure = cluster.copy(), np.flatnonzero(lead <= 0)
        for start in range(0, len(unsure), BLOCK_PAIRS // k):
            rows = unsure[start : start + BLOCK_PAIRS // k]
            nearest, lead[rows] = _nearest(distinct.wh.T.take(rows, axis=1).T, centre_wh, variant)
            members += np.bincount(nearest, None, k + 1) - np.bincount(cluster[rows], None, k + 1)
            cluster[rows] = nearest
        for empty in np.flatnonzero(members[:k] == 0):
            similarity = variant.similarity(distinct.wh, centre_wh[cluster])
            worst = np.where(members[cluster] > 1, similarity, np.inf).argmin()
            members[[cluster[worst], empty]] += -1, 1
            cluster[worst], lead[worst] = empty, 0
        if np.array_equal(cluster, previous):
            break
        last_wh, centre_wh = centre_wh, centres(cluster)
        lead -= 2 * variant.distance(variant.similarity(last_wh, centre_wh)).max() + _ROUNDING
    return centre_wh


def _nearest(wh: Floats, centre_wh: Floats, variant: Variant) -> tuple[Ints, Floats]:
    """Each box's nearest centre, and by how much the next one is further away."""
    similarity = variant.similarity(wh, centre_wh[:, None])
    best, cluster = best_anchor(similarity)
    similarity[cluster, np.arange(len(wh))] = np.finfo(np.float64).tiny
    next_distance = variant.distance(similarity.max(axis=0))
    return cluster, next_distance * (1 - _ROUNDING) - variant.distance(best)
