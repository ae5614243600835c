"""What a generator's anchors are fitted to: the mean of the boxes' best IoU on the grid."""

from __future__ import annotations

import numpy as np

from anchorkit.detector import Generator
from anchorkit.detector.assigners.anchor_grid import AnchorGrid, Border, PlacedBoxes
from anchorkit.geometry.arrays import Floats
from anchorkit.tuning.grids import size_px
from anchorkit.tuning.sampling import drawn_rows

# Each side is multiplied by a log-normal factor with this sigma, so that the anchors spread out.
BLUR = 0.25
# This share of the boxes gets other sizes, from the median to the whole image. They keep the
# coarser levels ready for objects that the labels lack.
_RESERVE = 0.03
# A box counts on the levels where it spans this many cells. Without a limit the finest grid would
# win every box. The last levels of SSD have so few cells that they count from a part of the input.
_MIN_CELLS, _MAX_CELLS, _LARGE_PART = 2, 12, 0.4
_STEP = 0.001


def blurred_boxes(placed: PlacedBoxes, weights: Floats, n: int) -> PlacedBoxes:
    """n boxes in proportion to `weights`, blurred and moved a little, with the reserve among them."""
    rng = np.random.default_rng(0)
    by_size = size_px(placed.wh.T).argsort()
    centre_xy, wh, image_wh, padded_wh = placed.take(by_size[drawn_rows(weights[by_size], n, rng)])
    median_px = size_px(wh[:, n // 2])
    reserve = np.arange(0.5 / _RESERVE, n, 1 / _RESERVE).astype(int)
    growth = (image_wh[:, reserve].min(axis=0) / median_px).clip(1)
    sizes_px = median_px * growth ** ((np.arange(len(reserve)) + 0.5) / len(reserve))
    wh[:, reserve] *= sizes_px / size_px(wh[:, reserve].T)
    uniform = _even_points(n, 4)
    radius = BLUR * np.sqrt(-2 * np.log(uniform[0]))
    angle = 2 * np.pi * uniform[1]
    wh = np.minimum(wh * np.exp(radius * [np.cos(angle), np.sin(angle)]), image_wh)
    # A small dataset would otherwise be fitted to where its few boxes happen to lie in their cells.
    centre_xy = np.clip(centre_xy + (uniform[2:] - 0.5) * image_wh / 8, wh / 2, image_wh - wh / 2)
    return PlacedBoxes(centre_xy, wh, image_wh, padded_wh).astype(np.float32)


class GridObjective:
    """Scores (K, 2) anchor sizes on the grids of `generator`."""

    def __init__(self, boxes: PlacedBoxes, generator: Generator, border: Border) -> None:
        self._grid = AnchorGrid(boxes, generator, border)
        strides = np.array(generator.strides)[self._grid.level, None]
        sizes_px = size_px(boxes.wh.T)
        low = np.minimum(_MIN_CELLS * strides, _LARGE_PART * boxes.padded_wh.min(axis=0))
        suits = (sizes_px >= low) | (strides == strides.min())
        suits &= (sizes_px <= _MAX_CELLS * strides) | (strides == strides.max())
        self._suits = suits.astype(np.float32)

    def score(self, anchor_wh: Floats) -> float:
        return float(self._ious(anchor_wh).max(axis=0).mean())

    def slopes(self, anchor_wh: Floats) -> tuple[float, Floats]:
        """The score, and (K, 2) its derivatives by the logarithms of the sides."""
        ious = self._ious(anchor_wh, smooth=True)
        best = ious.max(axis=0)
        is_best = np.equal(ious, best, out=np.empty_like(ious))
        # Any border rule can be in force, so these are differences and not formulas.
        moved = (self._ious(anchor_wh * np.exp(step), smooth=True) for step in _STEP * np.eye(2))
        gains = [np.einsum("kn,kn->k", each - ious, is_best) for each in moved]
        return float(best.mean()), np.transpose(gains) / (_STEP * len(best))

    def _ious(self, anchor_wh: Floats, *, smooth: bool = False) -> Floats:
        ious = self._grid.best_ious(anchor_wh.T.astype(np.float32)[:, :, None], smooth=smooth)
        ious *= self._suits
        return ious


def _even_points(n: int, dimensions: int) -> Floats:
    """(dimensions, n) points that fill the unit cube more evenly than random ones."""
    root = 2.0
    for _ in range(20):
        root = (1 + root) ** (1 / (dimensions + 1))
    return (0.5 + np.outer(root ** -np.arange(1.0, dimensions + 1), np.arange(1, n + 1))) % 1
