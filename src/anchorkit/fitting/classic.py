"""k-means on (w, h), as in YOLO9000 and the scripts that followed it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from anchorkit.fitting.objectives import BLOCK_PAIRS, best_anchor
from anchorkit.fitting.sizes import Sizes
from anchorkit.geometry.arrays import Floats, Ints
from anchorkit.geometry.shapes import shape_iou

# Neither a median nor a mean maximises IoU, so the loop can cycle.
MAX_ITERATIONS = 300

Similarity: TypeAlias = Callable[[Floats, Floats], Floats]
Centres: TypeAlias = Callable[[Ints, int], Floats]


def _closeness(a_wh: Floats, b_wh: Floats) -> Floats:
    squared = (a_wh[..., 0] - b_wh[..., 0]) ** 2 + (a_wh[..., 1] - b_wh[..., 1]) ** 2
    return 1 / (squared + np.finfo(np.float64).tiny)


def _means(sizes: Sizes) -> Centres:
    weighted_sides = sizes.wh.T * sizes.weights

    def centres(cluster: Ints, k: int) -> Floats:
        sums = [np.bincount(cluster, side, k) for side in weighted_sides]
        return (sums / np.bincount(cluster, sizes.weights, k)).T

    return centres


def _medians(sizes: Sizes) -> Centres:
    # Sorted by side once; each iteration then needs only a radix sort by cluster.
    orders = np.argsort(sizes.wh.T, axis=1, kind="stable")

    def centres(cluster: Ints, k: int) -> Floats:
        weight = np.bincount(cluster, sizes.weights, k)
        halfway = np.cumsum(weight) - weight / 2
        medians = []
        for side, by_side in zip(sizes.wh.T, orders, strict=True):
            rows = by_side.take(np.argsort(cluster.take(by_side), kind="stable"))
            passed = np.cumsum(sizes.weights.take(rows))
            middle = [passed.searchsorted(halfway, "left"), passed.searchsorted(halfway, "right")]
            medians.append(side[rows.take(middle, mode="clip")].mean(axis=0))
        return np.transpose(medians)

    return centres


VARIANTS: dict[str, tuple[Similarity, Callable[[Sizes], Centres]]] = {
    "median": (shape_iou, _medians),
    "mean": (shape_iou, _means),
    "euclidean": (_closeness, _means),
}


def k_means(
    distinct: Sizes, k: int, variant: str, rng: np.random.Generator, start_wh: Floats | None = None
) -> Floats:
    """Start from `start_wh` and random boxes, k in all; move them until no box changes cluster."""
    similarity, centres_of = VARIANTS[variant]
    centres = centres_of(distinct)
    odds = distinct.weights / distinct.weights.sum()
    centre_wh = distinct.wh[rng.choice(len(distinct), k, replace=False, p=odds)].astype(float)
    if start_wh is not None:
        centre_wh[: len(start_wh)] = start_wh
    previous: Ints = np.empty(0, np.uint16)
    for _ in range(MAX_ITERATIONS):
        cluster = _assign(distinct, centre_wh, similarity)
        if np.array_equal(cluster, previous):
            break
        centre_wh, previous = centres(cluster, k), cluster
    return centre_wh


def _assign(sizes: Sizes, centre_wh: Floats, similarity: Similarity) -> Ints:
    """Each box's cluster. A cluster left empty takes the worst-covered box of a larger one."""
    k = len(centre_wh)
    best, cluster = np.empty(len(sizes)), np.empty(len(sizes), np.uint16)
    for start in range(0, len(sizes), BLOCK_PAIRS // k):
        rows = slice(start, start + BLOCK_PAIRS // k)
        best[rows], cluster[rows] = best_anchor(similarity(sizes.wh[rows], centre_wh[:, None]))
    for empty in np.flatnonzero(np.bincount(cluster, minlength=k) == 0):
        can_be_spared = np.bincount(cluster, minlength=k)[cluster] > 1
        cluster[np.where(can_be_spared, best, np.inf).argmin()] = empty
    return cluster
