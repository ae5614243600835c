"""How an image is brought to the size of a network's input."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Literal, TypeAlias, get_args

import numpy as np

from anchorkit.errors import AnchorkitError, argument, require_choice
from anchorkit.geometry.arrays import Floats, Ints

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
