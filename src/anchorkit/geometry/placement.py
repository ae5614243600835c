"""Where an image goes in a network's input, and the way back to the image's pixels."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from anchorkit.geometry.arrays import Floats, clip
from anchorkit.geometry.resize import resize_scale

Convention: TypeAlias = Literal["darknet", "v5"]


class Placement(NamedTuple):
    """An image of `image_wh` pixels, resized and centred in an input of `input_wh`.

    To make the input: fill it with `pad_value`, resize the image to `resized_wh`, and paste it at
    `offset_xy`. Without `letterbox` the image is stretched over the whole input.
    """

    convention: Convention
    image_wh: tuple[int, int]
    input_wh: tuple[int, int]
    letterbox: bool

    @property
    def content_wh(self) -> tuple[float, float]:
        """The image's size in input pixels, as the trainer uses it to map boxes back.

        Darknet rounds the shorter side down. YOLOv5 keeps its fraction.
        """
        if not self.letterbox:
            return self.input_wh
        w, h = _letterboxed_wh(self.image_wh, self.input_wh)
        return (w, h) if self.convention == "v5" else (max(int(w), 1), max(int(h), 1))

    @property
    def resized_wh(self) -> tuple[int, int]:
        w, h = self.content_wh
        return max(round(w), 1), max(round(h), 1)

    @property
    def offset_xy(self) -> tuple[int, int]:
        """The padding on the left and on top."""
        (w, h), (input_w, input_h) = self.resized_wh, self.input_wh
        return (input_w - w) // 2, (input_h - h) // 2

    @property
    def pad_value(self) -> float:
        """The grey of the padding, from 0 to 1."""
        return 114 / 255 if self.convention == "v5" else 0.5

    def to_image(self, xyxy_px: Floats) -> Floats:
        """(n, 4) corners in input pixels as pixels of the image. YOLOv5 clips them to it.

        Both trainers subtract exactly half the padding, although they paste at a whole pixel.
        """
        pad, scale, limit = _inverse_transform(self, xyxy_px.dtype)
        xyxy = (xyxy_px - pad) * scale
        return np.minimum(clip(xyxy, 0.0), limit) if self.convention == "v5" else xyxy


@lru_cache(maxsize=64)
def _inverse_transform(placement: Placement, dtype: np.dtype[Any]) -> tuple[Floats, ...]:
    """The padding, the scale and the image's size, each for the four corner coordinates."""
    (w, h), (image_w, image_h) = placement.content_wh, placement.image_wh
    pad_xy = (placement.input_wh[0] - w) / 2, (placement.input_wh[1] - h) / 2
    rows = pad_xy * 2, (image_w / w, image_h / h) * 2, (image_w, image_h) * 2
    return tuple(np.array(rows, dtype))


@lru_cache(maxsize=64)
def _letterboxed_wh(image_wh: tuple[int, int], input_wh: tuple[int, int]) -> tuple[float, float]:
    w, h = (resize_scale(np.array(image_wh), input_wh, "letterbox") * image_wh).tolist()
    # Removes float error, which would make Darknet round 415.99999999999994 down.
    return round(w, 9), round(h, 9)
