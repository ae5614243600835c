"""Choose k: fit each of a range, and see what an anchor adds on images it was not fitted to."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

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
from anchorkit.fitting.sizes import MAX_ANCHORS, Sizes, checked_count, checked_seed, checked_sizes
from anchorkit.geometry.arrays import Floats, Ints

# An anchor pays if it adds a point of mean IoU.
PAYING_GAIN = 0.01
_FOLDS = 3


@dataclass(frozen=True, eq=False)
class Sweep(Displayable):
    """One fit for each k, by rising k. Their mean IoU never falls."""

    fits: tuple[Fit, ...]
    held_out_iou: tuple[float, ...] | None
    """Cross-validated mean IoU for each k; None if there are too few images to hold any out."""

    @property
    def ks(self) -> tuple[int, ...]:
        return tuple(len(fit.anchors) for fit in self.fits)

    @property
    def enough(self) -> Fit:
        """The fit past which anchors add under a point each; the last, if they still add more."""
        iou = np.array(self.held_out_iou or [fit.mean_iou for fit in self.fits])
        return self.fits[int(np.argmax(iou - PAYING_GAIN * np.array(self.ks)))]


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
    """`fit` for each of `ks`, each starting from the one before.

    `image_index` (n,) says which boxes share an image, and so are held out together. Without it
    every row is held out on its own.
    """
    sizes, seed = checked_sizes(wh, weights), checked_seed(seed)
    require_type("ks", ks, Iterable, "several values of k, such as range(3, 13)")
    counts = sorted({checked_count(k) for k in islice(ks, MAX_ANCHORS + 1)})
    if not counts:
        raise AnchorkitError("there are no values of k to try")
    images = np.arange(len(sizes)) if image_index is None else np.asarray(image_index)
    if images.shape != (len(sizes),) or images.dtype.kind not in "iu" or images.min() < 0:
        raise AnchorkitError(f"image_index must be {len(sizes)} whole numbers of 0 or more")

    fitter = Fitter(sizes, counts[-1], method, objective, ONWARD)
    fits = [fitter.scored(fitter.anchors(counts[0], seed), rounded)]
    for k in counts[1:]:
        last = fits[-1]
        new = fitter.scored(fitter.anchors(k, seed, last.anchors), rounded)
        if new.mean_iou < last.mean_iou or new.score < last.score:
            new = fitter.scored(_extended(last.anchors, new.anchors), rounded=False)
        fits.append(new)
    return Sweep(tuple(fits), _cross_validated(sizes, images, counts, method, objective, seed))


def _extended(fewer_wh: Floats, more_wh: Floats) -> Floats:
    """All of `fewer_wh`, filled up with the least like them of `more_wh`: it cannot score less."""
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
