"""Box sizes in, anchors and their exact score out."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike

from anchorkit.display import Displayable
from anchorkit.errors import AnchorkitError, argument, require_choice
from anchorkit.fitting.binning import binned
from anchorkit.fitting.classic import k_means
from anchorkit.fitting.objectives import IOU, OBJECTIVES
from anchorkit.fitting.rounding import shortened
from anchorkit.fitting.scoring import coverage
from anchorkit.fitting.search import AnchorSearch
from anchorkit.fitting.search_budget import THOROUGH, SearchBudget
from anchorkit.fitting.sizes import Sizes, checked_count, checked_seed, checked_sizes
from anchorkit.geometry.arrays import Floats
from anchorkit.geometry.boxes import by_area

Method: TypeAlias = Literal["search", "median", "mean", "euclidean"]
ObjectiveName: TypeAlias = Literal["iou", "ratio"]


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

    Example:
        >>> ak.fit([[10, 12], [10, 12], [11, 12], [80, 40]], k=2).anchors.tolist()
        [[10.0, 12.0], [80.0, 40.0]]
    """
    sizes, k = checked_sizes(wh, weights), checked_count(k)
    fitter = Fitter(sizes, k, method, objective)
    return fitter.scored(fitter.anchors(k, checked_seed(seed)), rounded)


class Fitter:
    """Prepares boxes once for fits of up to `max_k` anchors."""

    def __init__(
        self,
        sizes: Sizes,
        max_k: int,
        method: Method,
        objective: ObjectiveName,
        budget: SearchBudget = THOROUGH,
    ) -> None:
        require_choice("method", method, get_args(Method))
        require_choice("objective", objective, get_args(ObjectiveName))
        self._sizes, self._max_k, self._budget = sizes, max_k, budget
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
        return AnchorSearch(self.summary, self._max_k, self._objective, self._budget)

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
