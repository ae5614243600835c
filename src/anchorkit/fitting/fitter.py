"""`fit` and `sweep`: box sizes in, anchors and their exact scores out."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike

from anchorkit.display import Displayable
from anchorkit.errors import AnchorkitError, argument, require_choice, require_type
from anchorkit.fitting.classic import k_means
from anchorkit.fitting.scoring import IOU, OBJECTIVES, coverage, shortened
from anchorkit.fitting.search import ONWARD, ROUGH, THOROUGH, AnchorSearch, Stage
from anchorkit.fitting.sizes import (
    MAX_ANCHORS,
    Sizes,
    binned,
    checked_count,
    checked_seed,
    checked_sizes,
    unmasked_rows,
)
from anchorkit.geometry.arrays import Floats, Ints, has_mask, real_array
from anchorkit.geometry.boxes import by_area

Method: TypeAlias = Literal["search", "median", "mean", "euclidean"]
ObjectiveName: TypeAlias = Literal["iou", "ratio"]

# One more anchor is worthwhile if it adds this much mean IoU.
_WORTHWHILE_GAIN = 0.01
_FOLDS = 3


@dataclass(frozen=True, eq=False)
class Fit(Displayable):
    """Anchors, and how well they cover the boxes. Every score is exact, on all the boxes.

    Attributes:
        anchors: (k, 2) widths and heights in the unit of the boxes, by rising area.
        mean_iou: The mean, over the boxes, of the highest IoU with any anchor.
        score: The value of the objective: `mean_iou` again, or the ratio score.
        shares: (k,) the fraction of the boxes whose highest IoU is with each anchor.
        anchor_iou: (k,) the mean IoU of those boxes; 0 for an anchor that has none.
        method: As passed to `fit`.
        objective: As passed to `fit`.
        summary: The binned boxes, for plots.
    """

    anchors: Floats
    mean_iou: float
    score: float
    shares: Floats = field(repr=False)
    anchor_iou: Floats = field(repr=False)
    method: Method
    objective: ObjectiveName
    summary: Sizes = field(repr=False)


def fit(
    wh: ArrayLike,
    k: int = 9,
    *,
    method: Method = "search",
    objective: ObjectiveName = "iou",
    weights: ArrayLike | None = None,
    seed: int = 0,
    rounded: bool = False,
) -> Fit:
    """Finds the k anchors that cover the boxes best.

    The same boxes and seed give the same anchors, in any order of the rows.

    Args:
        wh: (n, 2) widths and heights in any one unit: an array, a tensor or nested lists. The
            masked rows of a masked array are left out.
        k: The number of anchors, from 1 to 1,024.
        method: `"search"` maximises the objective itself. `"median"`, `"mean"` and `"euclidean"`
            are the classic k-means variants; for them the objective only selects `score`.
        objective: `"iou"` for `mean_iou`, or `"ratio"` for `ratio_score`.
        weights: (n,) how many boxes each row represents. Rows with a masked weight are left out.
        seed: The seed of the random starts.
        rounded: Whether to round to the fewest decimals that cost less than 0.0001 of the score.

    Returns:
        The anchors and their scores.

    Raises:
        AnchorkitError: If a size is not positive and finite, or there are fewer than k distinct
            sizes.

    Examples:
        >>> ak.fit([[10, 12], [10, 12], [11, 12], [80, 40]], k=2).anchors.tolist()
        [[10.0, 12.0], [80.0, 40.0]]
    """
    sizes, k = checked_sizes(wh, weights), checked_count(k)
    fitter = Fitter(sizes, k, method, objective)
    return fitter.scored(fitter.anchors(k, checked_seed(seed)), rounded)


@dataclass(frozen=True, eq=False)
class Sweep(Displayable):
    """One fit for each k, by rising k. Their mean IoU never falls.

    Attributes:
        fits: The fits, each on all the boxes.
        held_out_iou: The cross-validated mean IoU for each k. None if there are too few images.
    """

    fits: tuple[Fit, ...]
    held_out_iou: tuple[float, ...] | None

    @property
    def ks(self) -> tuple[int, ...]:
        """The number of anchors of each fit."""
        return tuple(len(fit.anchors) for fit in self.fits)

    @property
    def enough(self) -> Fit:
        """The fit after which each anchor adds less than 0.01 of mean IoU, or else the last."""
        iou = np.array(self.held_out_iou or [fit.mean_iou for fit in self.fits])
        return self.fits[int(np.argmax(iou - _WORTHWHILE_GAIN * np.array(self.ks)))]


def sweep(
    wh: ArrayLike,
    ks: Iterable[int] = range(3, 13),
    *,
    image_index: ArrayLike | None = None,
    method: Method = "search",
    objective: ObjectiveName = "iou",
    weights: ArrayLike | None = None,
    seed: int = 0,
    rounded: bool = False,
) -> Sweep:
    """Runs `fit` for several values of k. Each fit starts from the previous one.

    Args:
        wh: As for `fit`, and so are `method`, `objective`, `weights`, `seed` and `rounded`.
        ks: The numbers of anchors to try.
        image_index: (n,) the image of each box. The boxes of one image are held out together.
            Without it, every row is held out on its own.

    Returns:
        The fits, their held-out scores, and the k that is enough.

    Raises:
        AnchorkitError: As for `fit`, and if `ks` is empty or `image_index` does not fit the boxes.

    Examples:
        >>> boxes = ak.read_boxes("demo/labels")
        >>> ak.sweep(boxes.wh_at(640), range(2, 5), image_index=boxes.image_index).ks
        (2, 3, 4)
    """
    sizes, seed = checked_sizes(wh, weights), checked_seed(seed)
    require_type("ks", ks, Iterable, "several values of k, such as range(3, 13)")
    counts = sorted({checked_count(k) for k in islice(ks, MAX_ANCHORS + 1)})
    if not counts:
        raise AnchorkitError("there are no values of k to try")
    images = np.arange(len(sizes)) if image_index is None else _images(image_index, wh, weights)

    fitter = Fitter(sizes, counts[-1], method, objective, ONWARD)
    fits = [fitter.scored(fitter.anchors(counts[0], seed), rounded)]
    for k in counts[1:]:
        last = fits[-1]
        new = fitter.scored(fitter.anchors(k, seed, last.anchors), rounded)
        if new.mean_iou < last.mean_iou or new.score < last.score:
            new = fitter.scored(_extended(last.anchors, new.anchors), rounded=False)
        fits.append(new)
    return Sweep(tuple(fits), _cross_validated(sizes, images, counts, method, objective, seed))


class Fitter:
    """Prepares boxes once for fits of up to `max_k` anchors."""

    def __init__(
        self,
        sizes: Sizes,
        max_k: int,
        method: Method,
        objective: ObjectiveName,
        stages: Sequence[Stage] = THOROUGH,
    ) -> None:
        require_choice("method", method, get_args(Method))
        require_choice("objective", objective, get_args(ObjectiveName))
        self._sizes, self._max_k, self._stages = sizes, max_k, stages
        self._method, self._objective_name = method, objective
        self._objective = OBJECTIVES[objective]
        self.summary = binned(sizes)
        if len(self.summary) < max_k and len(self._distinct) < max_k:
            n = len(self._distinct)
            raise AnchorkitError(
                f"the boxes have only {n} distinct size{'s' * (n > 1)}, too few for {max_k} "
                f"anchors; use {argument('k', n)}{' or less' * (n > 1)}"
            )

    @cached_property
    def _distinct(self) -> Sizes:
        return self._sizes.distinct()

    @cached_property
    def _search(self) -> AnchorSearch:
        return AnchorSearch(self.summary, self._max_k, self._objective, self._stages)

    def anchors(self, k: int, seed: int, start_wh: Floats | None = None) -> Floats:
        """(k, 2) anchors, unsorted. A search builds on `start_wh`, of fewer than k."""
        rng = np.random.default_rng(seed)
        if self._method != "search":
            # Most iterations change little. With very many boxes, those run on the bins.
            many = len(self._distinct) > 4 * len(self.summary) > 4 * k
            near_wh = k_means(self.summary, k, self._method, rng) if many else None
            return k_means(self._distinct, k, self._method, rng, start_wh=near_wh)
        if len(self.summary) <= k:
            # Every bin can have its anchor. The other anchors go to sizes that hardly differ.
            return k_means(self._distinct, k, "median", rng, start_wh=self.summary.wh)
        anchor_wh = self._search.best(k, rng, start_wh)
        # Through text, so that a side of 0.1 in float32 is 0.1 and not 0.10000000149.
        return anchor_wh.astype(str).astype(np.float64)

    def scored(self, anchor_wh: Floats, rounded: bool) -> Fit:
        if rounded:
            anchor_wh = shortened(self.summary, anchor_wh, self._objective)
        anchor_wh = by_area(anchor_wh)
        iou = on_objective = coverage(self._sizes, anchor_wh, IOU)
        if self._objective is not IOU:
            on_objective = coverage(self._sizes, anchor_wh, self._objective)
        return Fit(
            anchors=anchor_wh,
            mean_iou=iou.score,
            score=on_objective.score,
            shares=iou.shares,
            anchor_iou=iou.anchor_scores,
            method=self._method,
            objective=self._objective_name,
            summary=self.summary,
        )


def _images(image_index: Any, wh: Any, weights: ArrayLike | None) -> Ints:
    """The image of each box that is not masked."""
    images = real_array("image_index", image_index, masked=0)
    if images.shape != (len(wh),) or images.dtype.kind not in "iu" or images.min() < 0:
        raise AnchorkitError(f"image_index must be {len(wh)} whole numbers of 0 or more")
    rows = unmasked_rows(wh, weights)
    if has_mask(image_index) and np.ma.getmaskarray(image_index)[rows].any():
        raise AnchorkitError("image_index is masked for a box that is not; mask the box too")
    return images[rows]


def _extended(fewer_wh: Floats, more_wh: Floats) -> Floats:
    """`fewer_wh` plus the most different anchors of `more_wh`. It cannot score less."""
    least_alike = np.argsort(IOU.nearest(more_wh, fewer_wh)[0], kind="stable")
    return np.vstack([fewer_wh, more_wh[least_alike[: len(more_wh) - len(fewer_wh)]]])


def _cross_validated(
    sizes: Sizes,
    images: Ints,
    counts: Sequence[int],
    method: Method,
    objective: ObjectiveName,
    seed: int,
) -> tuple[float, ...] | None:
    fold = image_folds(images, _FOLDS, seed)
    fold_weights = [sizes.weights * (fold == i) for i in range(_FOLDS)]
    if not all(weights.any() for weights in fold_weights):
        return None
    parts = [binned(sizes[np.flatnonzero(weights)]) for weights in fold_weights]
    totals = np.zeros(len(counts))
    for held_out in parts:
        rest = Sizes.joined([part for part in parts if part is not held_out])
        # A fold may have fewer sizes than the largest k; it then gets an anchor for each.
        most = min(counts[-1], len(binned(rest)))
        fitter, anchor_wh = Fitter(rest, most, method, objective, ROUGH), None
        for i, k in enumerate(counts):
            if anchor_wh is None or len(anchor_wh) < most:
                anchor_wh = fitter.anchors(min(k, most), seed, anchor_wh)
            totals[i] += coverage(held_out, anchor_wh, IOU).score * held_out.weights.sum()
    return tuple((totals / sizes.weights.sum(dtype=np.float64)).tolist())


def image_folds(image_index: Ints, n_folds: int, seed: int) -> Ints:
    """The fold of each box. The images that have boxes are split evenly, at random."""
    images, image_of_box = np.unique(image_index, return_inverse=True)
    return (np.random.default_rng(seed).permutation(len(images)) % n_folds)[image_of_box]
