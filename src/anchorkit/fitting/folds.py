"""Cross-validation folds of whole images, because the boxes of one image are correlated."""

from __future__ import annotations

import numpy as np

from anchorkit.geometry.arrays import Ints


def image_folds(image_index: Ints, n_folds: int, seed: int) -> Ints:
    """The fold of each box. The images that have boxes are split evenly, at random."""
    images, image_of_box = np.unique(image_index, return_inverse=True)
    return (np.random.default_rng(seed).permutation(len(images)) % n_folds)[image_of_box]
