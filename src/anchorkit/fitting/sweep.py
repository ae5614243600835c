"""Helps to choose k: fits each k of a range, and cross-validates the fits on held-out images."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from anchorkit.display import Displayable
from anchorkit.errors import AnchorkitError, require_type
from anchorkit.fitting.binning import binned
from anchorkit.fitting.fitter import Fit, Fitter, Method, ObjectiveName
from anchorkit.fitting.folds import image_folds
from anchorkit.fitting.objectives import IOU
from anchorkit.fitting.scoring import coverage
from anchorkit.fitting.search_budget import ONWARD, ROUGH
from anchorkit.fitting.sizes import (
    MAX_ANCHORS,
    Sizes,
    checked_count,
    checked_seed,
    checked_sizes,
    unmasked_rows,
)
from anchorkit.geometry.arrays import Floats, Ints, has_mask, real_array

# One more anchor is worthwhile if it adds this much mean IoU.
WORTHWHILE_GAIN = 0.01
_FOLDS = 3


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
        return self.fits[int(np.argmax(iou - WORTHWHILE_GAIN * np.array(self.ks)))]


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

    Example:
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
