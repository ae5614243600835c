"""Large images cut into overlapping tiles, laid out as SAHI does it."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from anchorkit.errors import AnchorkitError, argument
from anchorkit.geometry.arrays import Bools, Floats, Ints, number
from anchorkit.geometry.placement import Size, size_wh

# Labels in whole pixels often end exactly on a tile's edge. Rounding must not push them over it.
_EDGE_PX = 1e-6
_MIN_SIDE_PX, _MAX_OVERLAP = 32, 0.9
_MAX_TILES = 100_000

OVERLAP = 0.2
TILE_MARK = re.compile(r"\.x\d+_y\d+")
"""`tile` ends each tile's name with its corner."""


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

    def __post_init__(self) -> None:
        object.__setattr__(self, "tile_wh", size_wh(self.tile_wh, "tile"))
        object.__setattr__(self, "overlap", number("overlap", self.overlap, high=_MAX_OVERLAP))

    @classmethod
    def checked(cls, tile: Size, overlap: float, whole_image: bool) -> Tiling:
        """From a command's arguments. Smaller tiles would be too many to be meant."""
        if min(tile_wh := size_wh(tile, "tile")) < _MIN_SIDE_PX:
            raise AnchorkitError(
                f"{argument('tile')} is {tile}; expected {_MIN_SIDE_PX} px or more"
            )
        return cls(tile_wh, overlap, whole_image)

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
        if columns * rows > _MAX_TILES:
            raise AnchorkitError(
                f"an image of {image_wh[0]}x{image_wh[1]} would have over {_MAX_TILES:,} tiles; "
                f"use a larger {argument('tile')} or less {argument('overlap')}"
            )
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
