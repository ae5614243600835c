"""Large images cut into overlapping tiles, laid out as SAHI does it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from anchorkit.configs import Config
from anchorkit.geometry.arrays import Bools, Floats
from anchorkit.planning.scene import Scene

_COUNTS_ALONG = (*range(2, 12), 12, 14, 17, 20, 24)
_OVERLAPS = (0.1, 0.2, 0.3)
# Smaller images fit into an input that trainers and boards can take.
_LARGE_IMAGE_PX = 1280
# With more boxes cut than this, one more pass on the whole image must find them.
_FEW_CUT = 0.005
_MAX_ENLARGING = 1.2
_STEP_PX = 8


@dataclass(frozen=True)
class Tiling:
    """How images are cut. Each tile is resized to the model's input.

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

    def counts(self, image_wh: Floats) -> Floats:
        """(..., 2) columns and rows."""
        return 1 + np.ceil((image_wh - self.tile_wh).clip(0) / self._step_xy)

    def holds(self, scene: Scene) -> Bools:
        """Whether some tile holds each box whole. The last tile ends at the image's edge."""
        low = scene.centre_xy - scene.wh_px / 2 + 1e-6
        end = low // self._step_xy * self._step_xy + self.tile_wh
        is_held = (low + scene.wh_px - 2e-6 <= end) | (low >= scene.image_wh - self.tile_wh)
        return is_held[:, 0] & is_held[:, 1]

    @property
    def _step_xy(self) -> Floats:
        return np.array([side - int(self.overlap * side) for side in self.tile_wh], float)


def tilings(scene: Scene, config: Config) -> Iterator[Tiling]:
    """More and more tiles of the input's shape, until they hold no more pixels than it does."""
    if max(scene.usual_image_wh) < _LARGE_IMAGE_PX and not config.trainer.fixed_input:
        return
    is_turned = config.resize == "short_side" and scene.usual_image_wh[0] < scene.usual_image_wh[1]
    input_wh = config.input_size[::-1] if is_turned else config.input_size
    inputs = max(np.divide(scene.usual_image_wh, input_wh))
    for n, overlap in product(_COUNTS_ALONG, _OVERLAPS):
        size = inputs / (n - (n - 1) * overlap)
        if size * _MAX_ENLARGING >= 1:
            w, h = (_STEP_PX * math.ceil(size * side / _STEP_PX) for side in input_wh)
            is_cut = ~Tiling((w, h), overlap).holds(scene)
            yield Tiling((w, h), overlap, whole_image=bool(is_cut @ scene.balanced > _FEW_CUT))
