"""How an image is brought to the size of a network's input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from anchorkit.errors import AnchorkitError, argument, require_choice
from anchorkit.geometry.arrays import Floats, Ints, clip

Resize: TypeAlias = Literal["letterbox", "stretch", "none", "short_side"]
Size: TypeAlias = int | str | Sequence[int]
"""Whole pixels: one side of a square, `(width, height)`, or text such as `"640x384"`."""

MAX_SIDE_PX = 1_000_000


def size_wh(size: Size, name: str = "size") -> tuple[int, int]:
    """`size` as (width, height). `name` is the argument's name, for errors."""
    match size:
        case (int(w), int(h)) if 0 < w <= MAX_SIDE_PX and 0 < h <= MAX_SIDE_PX:
            return int(w), int(h)  # a fast path: `Head.detect` checks the size of every image
        case int():
            sides = [size]
        case str():
            words = [word.strip() for word in size.lower().split("x")]
            sides = [int(word) if word.isdecimal() and len(word) < 10 else 0 for word in words]
        case _:
            sides = np.ravel(np.asarray(size, dtype=object)).tolist()
    in_range = all(isinstance(side, Integral) and 0 < side <= MAX_SIDE_PX for side in sides)
    if len(sides) not in (1, 2) or not in_range:
        raise AnchorkitError(
            f"{argument(name)} is {size!r}; expected whole pixels from 1 to {MAX_SIDE_PX:,}, "
            "as one side (640) or as width and height (640x384)"
        )
    return int(sides[0]), int(sides[-1])


def resize_scale(
    image_wh: Floats | Ints, input_wh: tuple[int, int] | Ints, resize: Resize
) -> Floats:
    """Input pixels per image pixel on each axis, in the shape (..., 2) of `image_wh`.

    `letterbox` keeps the aspect and pads, `stretch` fills the input, `none` does not resize.
    `short_side` keeps the aspect, with the input's sides as limits for the long and the short side.
    """
    require_choice("resize", resize, get_args(Resize))
    limit_wh = np.asarray(input_wh, dtype=np.float64)
    if resize == "short_side":
        is_turned = (image_wh[..., :1] < image_wh[..., 1:]) != (
            limit_wh[..., :1] < limit_wh[..., 1:]
        )
        limit_wh = np.where(is_turned, limit_wh[..., ::-1], limit_wh)
    scale = limit_wh / image_wh
    if resize in ("letterbox", "short_side"):
        scale[..., 0] = scale[..., 1] = np.minimum(scale[..., 0], scale[..., 1])
    return np.ones_like(scale) if resize == "none" else scale


Convention: TypeAlias = Literal["darknet", "v5", "v8", "yolox"]


class Resizer(NamedTuple):
    """How one trainer's program makes an input, and maps boxes back to the image.

    Attributes:
        resized: Rounds the letterboxed size, to resize the image.
        mapped: Rounds that size, to map boxes back.
        pad_value: The grey of the padding, from 0 to 1.
        is_opencv: It resizes whole bytes and aligns the two images' edges. Darknet resizes floats
            and aligns the outer pixels.
        is_centred: It pads on all sides, not only at the right and the bottom.
        halves_padding: To map boxes back it subtracts exactly half the padding, although it
            pastes at a whole pixel.
        is_bgr_255: Its networks take blue, green and red from 0 to 255, not RGB from 0 to 1.
        clips: It clips boxes to the image.
    """

    resized: Callable[[float], int]
    mapped: Callable[[float], float]
    pad_value: float = 114 / 255
    is_opencv: bool = True
    is_centred: bool = True
    halves_padding: bool = False
    is_bgr_255: bool = False
    clips: bool = True


def _whole_part(side: float) -> int:
    """Darknet divides integers, so 415.99999999999994 must not be rounded down."""
    return int(round(side, 9))


_RESIZERS: dict[Convention, Resizer] = {
    "darknet": Resizer(
        _whole_part, _whole_part, 0.5, is_opencv=False, halves_padding=True, clips=False
    ),
    "v5": Resizer(round, float, halves_padding=True),
    "v8": Resizer(round, round),
    "yolox": Resizer(int, float, is_centred=False, is_bgr_255=True, clips=False),
}


class Placement(NamedTuple):
    """An image of `image_wh` pixels, resized and placed in an input of `input_wh`.

    To make the input: fill it with `pad_value`, resize the image to `resized_wh`, and paste it at
    `offset_xy`. Without `letterbox` the image is stretched over the whole input. With `within_wh`
    it is resized as for an input of that size, and the rest is padding.
    """

    convention: Convention
    image_wh: tuple[int, int]
    input_wh: tuple[int, int]
    letterbox: bool
    within_wh: tuple[int, int] | None = None

    @property
    def resizer(self) -> Resizer:
        return _RESIZERS[self.convention]

    @property
    def content_wh(self) -> tuple[float, float]:
        """The image's size in input pixels, as the trainer uses it to map boxes back."""
        w, h = map(self.resizer.mapped, self._exact_wh)
        return w or 1, h or 1

    @property
    def resized_wh(self) -> tuple[int, int]:
        w, h = map(self.resizer.resized, self._exact_wh)
        return w or 1, h or 1

    @property
    def offset_xy(self) -> tuple[int, int]:
        """The padding on the left and on top."""
        (w, h), (input_w, input_h) = self.resized_wh, self.input_wh
        return ((input_w - w) // 2, (input_h - h) // 2) if self.resizer.is_centred else (0, 0)

    @property
    def pad_value(self) -> float:
        """The grey of the padding, from 0 to 1."""
        return self.resizer.pad_value

    def to_image(self, xyxy_px: Floats) -> Floats:
        """(n, 4) corners in input pixels as pixels of the image. YOLOv5 and v8 clip them to it."""
        pad, scale, limit = _inverse_transform(self, xyxy_px.dtype)
        xyxy = (xyxy_px - pad) * scale
        return np.minimum(clip(xyxy, 0.0), limit) if self.resizer.clips else xyxy

    @property
    def _exact_wh(self) -> tuple[float, float]:
        (w, h), (max_w, max_h) = self.image_wh, self.within_wh or self.input_wh
        scale = min(max_w / w, max_h / h)
        return (w * scale, h * scale) if self.letterbox else (max_w, max_h)


@lru_cache(maxsize=64)
def _inverse_transform(placement: Placement, dtype: np.dtype[Any]) -> tuple[Floats, ...]:
    """The padding, the scale and the image's size, each for the four corner coordinates."""
    (w, h), (image_w, image_h) = placement.content_wh, placement.image_wh
    half_xy = (placement.input_wh[0] - w) / 2, (placement.input_wh[1] - h) / 2
    pad_xy = half_xy if placement.resizer.halves_padding else placement.offset_xy
    rows = pad_xy * 2, (image_w / w, image_h / h) * 2, (image_w, image_h) * 2
    return tuple(np.array(rows, dtype))
