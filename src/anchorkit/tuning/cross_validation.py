"""How much new anchors would help, measured on images that they were not fitted to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from anchorkit.configs import Trainer
from anchorkit.detector import Detector
from anchorkit.fitting.folds import image_folds
from anchorkit.geometry.arrays import Floats, Ints
from anchorkit.tuning.metrics import METRICS, Trial
from anchorkit.tuning.proposers import propose
from anchorkit.tuning.sampling import Sample

_FOLDS = 4
MIN_IMAGES = 2 * _FOLDS


@dataclass(frozen=True)
class CrossValidation:
    """Old against new anchors, on images that the new ones were not fitted to.

    Attributes:
        old: The value of each metric with the old anchors.
        new: The same with new anchors.
        gain: The fall in each metric divided by its threshold, summed. 1 is just worth a change.
        margin: Half the width of a 95% confidence interval for `gain`.
    """

    old: dict[str, float]
    new: dict[str, float]
    gain: float
    margin: float
    images: int

    @property
    def calls_for_change(self) -> bool:
        return self.gain >= 1 and self.gain - self.margin >= 0.5

    @property
    def main_metric(self) -> str:
        """The metric that new anchors improve most."""
        return max(self.old, key=lambda n: (self.old[n] - self.new[n]) / METRICS[n].threshold)


def cross_validate(
    sample: Sample, trainer: Trainer, detector: Detector[Any], *, free_counts: bool, seed: int
) -> CrossValidation | None:
    """Holds out each quarter of the images in turn. None if there are too few images."""
    sample = sample[~sample.dropped]
    n_images = len(np.unique(sample.image))
    if n_images < MIN_IMAGES:
        return None
    names = detector.assigner.metrics
    fold = image_folds(sample.image, _FOLDS, seed)
    old, new = np.empty((2, len(names), len(sample)))
    for held_out in fold == np.arange(_FOLDS)[:, None]:
        fitted_wh = sample.wh_px[~held_out]
        proposal = propose(detector, trainer, [fitted_wh], free_counts=free_counts, seed=seed)
        for values, candidate in (old, detector), (new, proposal or detector):
            values[:, held_out] = list(Trial(sample[held_out], candidate).values.values())
    thresholds = np.array([METRICS[name].threshold for name in names])
    gains = ((old - new) / thresholds[:, None]).sum(axis=0)
    return CrossValidation(
        old=dict(zip(names, old.mean(axis=1).tolist(), strict=True)),
        new=dict(zip(names, new.mean(axis=1).tolist(), strict=True)),
        gain=float(gains.mean()),
        margin=_margin(gains, sample.image, n_images),
        images=n_images,
    )


def _margin(values: Floats, image: Ints, n_images: int) -> float:
    """Half a 95% interval for the mean of `values`, where only whole images are independent."""
    deviations = np.bincount(image, values - values.mean())
    error = np.sqrt((deviations**2).sum() * n_images / (n_images - 1)) / len(values)
    # Student's t at 97.5%, to within 1% from 7 degrees of freedom up.
    return float((1.96 + 2.4 / (n_images - 2)) * error)
