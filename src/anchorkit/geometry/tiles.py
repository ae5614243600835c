"""Large images cut into overlapping tiles, laid out as SAHI does it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from anchorkit.geometry.arrays import Bools, Floats, Ints

# Labels in whole pixels often end exactly on a tile's edge. Rounding must not push them over it.
_EDGE_PX = 1e-6


@dataclass(frozen=True)
class Tiling:
    """How images are cut. Each tile is resized to the model's input.

    The last tile of a row or column is moved back, so that it ends at the image's edge. Only an
    image that is smaller than a tile gives a smaller one.

    Attributes:
        tile_wh: In pixels of the image.
        overlap: The share of a tile that its neighbour also covers.
        whole_image: The model also runs once on the whole image, for boxes that no tile holds.
    """

    tile_wh: tuple[int, int]
    overlap: float
    whole_image: bool = False

    @property
    def sahi(self) -> dict[str, int | float | bool]:
        """The arguments for SAHI's `get_sliced_prediction`."""
        return {
            "slice_width": self.tile_wh[0],
            "slice_height": self.tile_wh[1],
            "overlap_width_ratio": self.overlap,
            "overlap_height_ratio": self.overlap,
            "perform_standard_pred": self.whole_image,
        }

    def windows(self, image_wh: tuple[int, int]) -> Ints:
        """(n, 4) the corners of an image's tiles, row by row. The whole image is not among them."""
        columns, rows = self.counts(image_wh)
        row, column = np.divmod(np.arange(columns * rows), columns)
        return np.hstack(self._window(np.column_stack([column, row]), image_wh)).astype(np.int64)

    def counts(self, image_wh: ArrayLike) -> Ints:
        """(..., 2) the columns and rows of tiles in images of these sizes."""
        beyond_px = np.subtract(image_wh, self.tile_wh).clip(0)
        return 1 + np.ceil(beyond_px / self._step_xy).astype(np.int64)

    def holds(self, xyxy: Floats, image_wh: ArrayLike) -> Bools:
        """Whether some tile holds each of (n, 4) boxes whole. Each may have its own image size."""
        low, high = xyxy[:, :2] + _EDGE_PX, xyxy[:, 2:] - _EDGE_PX
        # Only the last tile that starts before the box can hold it, or the one that was moved back.
        _, end = self._window(np.floor(low / self._step_xy), image_wh)
        is_held = (high <= end) | (low >= np.subtract(image_wh, self.tile_wh))
        return is_held[:, 0] & is_held[:, 1]

    def _window(self, place_xy: ArrayLike, image_wh: ArrayLike) -> tuple[Floats, Floats]:
        """The top left and bottom right corners of the tiles in these columns and rows."""
        end = np.minimum(np.multiply(place_xy, self._step_xy) + self.tile_wh, image_wh)
        return np.maximum(end - self.tile_wh, 0), end

    @property
    def _step_xy(self) -> Floats:
        return np.array([side - int(self.overlap * side) for side in self.tile_wh], float)
