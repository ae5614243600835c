"""How much new anchors would help, measured on images that they were not fitted to."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from anchorkit.fitting.fitter import image_folds
from anchorkit.geometry.arrays import Floats
from anchorkit.trial.sampling import Sample
from anchorkit.tuning.kinds import kind_of
from anchorkit.tuning.metrics import Trial
from anchorkit.tuning.proposers.options import ProposalOptions

_FOLDS = 4
MIN_IMAGES = 2 * _FOLDS


@dataclass(frozen=True)
class CrossValidation:
    """Old against new anchors, on images that the new ones were not fitted to.

    Attributes:
        old: The value of each metric with the old anchors.
        new: The same with new anchors.
        gain: The fall in each metric divided by its threshold, summed. 1 is just worth a change.
            Boxes weigh the same, or classes do, whichever gives more.
        margin: Half the width of a 95% confidence interval for `gain`.
        iou_gain: The rise in mean shape IoU, with equal weight for each class.
    """

    old: dict[str, float]
    new: dict[str, float]
    gain: float
    margin: float
    iou_gain: float
    images: int

    @property
    def calls_for_change(self) -> bool:
        return self.gain >= 1 and self.gain - self.margin >= 0.5


def cross_validate(present: Trial, options: ProposalOptions) -> CrossValidation | None:
    """Holds out each quarter of the images in turn. None if there are too few images.

    It uses a fixed seed, so that the verdict does not depend on the user's. These anchors are
    never written, so they need not spare every class.
    """
    detector, sample = present.detector, present.boxes
    if sample.n_images < MIN_IMAGES:
        return None
    names = detector.assigner.metrics
    options = replace(options, seed=0, guards_classes=False)
    fold = image_folds(sample.image, _FOLDS, seed=0)
    old = np.array([*present.values.values(), present.iou])
    new = np.empty_like(old)
    for held_out in fold == np.arange(_FOLDS)[:, None]:
        fitted, tested = sample[~held_out], sample[held_out]
        proposal = kind_of(detector).propose(detector, fitted, fitted.labelled_wh_px, options)
        trial = Trial(tested, detector.with_anchors(proposal or detector.anchors))
        new[:, held_out] = [*trial.values.values(), trial.iou]
    iou_gain, old, new = float((new[-1] - old[-1]) @ sample.balanced), old[:-1], new[:-1]
    gains, weights = _gains(old - new, present)
    return CrossValidation(
        old=dict(zip(names, (old @ sample.shares).tolist(), strict=True)),
        new=dict(zip(names, (new @ sample.shares).tolist(), strict=True)),
        gain=float(gains @ weights),
        margin=_margin(gains, weights, sample),
        iou_gain=iou_gain,
        images=sample.n_images,
    )


def gain(old: Trial, new: Trial | None) -> float:
    """As `CrossValidation.gain`, on the same boxes. With None it is the most that can be gained."""
    falls = np.array(list(old.values.values()), float)
    gains, weights = _gains(falls - list(new.values.values()) if new else falls, old)
    return float(gains @ weights)


def _gains(falls: Floats, trial: Trial) -> tuple[Floats, Floats]:
    """Each box's gain from the fall in each metric, and the weights under which it is largest."""
    gains = np.array(list(trial.worth.values())) @ falls
    return gains, max(trial.boxes.shares, trial.boxes.balanced, key=lambda weights: gains @ weights)


def _margin(values: Floats, weights: Floats, sample: Sample) -> float:
    """Half a 95% interval for the mean of `values`, where only whole images are independent."""
    n = sample.n_images
    deviations = np.bincount(sample.image, weights * (values - values @ weights))
    error = np.sqrt((deviations**2).sum() * n / (n - 1))
    # Student's t at 97.5%, to within 1% from 7 degrees of freedom up.
    return float((1.96 + 2.4 / (n - 2)) * error)
