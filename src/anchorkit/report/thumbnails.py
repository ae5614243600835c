"""Small crops of the images round single boxes, for a page."""

from __future__ import annotations

from io import BytesIO

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from anchorkit.datasets import Boxes

_SIDE_PX = 128
_CONTEXT = 1.6
_MIN_CROP_PX = 32


def thumbnail(boxes: Boxes, row: int) -> bytes | None:
    """A JPEG of one box, outlined, with what is round it. None if its image cannot be opened."""
    path = boxes.image_path(int(boxes.image_index[row]))
    if path is None:
        return None
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError):
        return None
    centre_xy, wh = np.split(boxes.cxcywh_at(image.size, "stretch")[row], 2)
    half_px = max(_CONTEXT * wh.max(), _MIN_CROP_PX) / 2
    corners = (*(centre_xy - half_px), *(centre_xy + half_px))
    crop = image.transform((_SIDE_PX, _SIDE_PX), Image.Transform.EXTENT, corners, fillcolor="white")
    offset = wh / half_px * _SIDE_PX / 4 + 1
    ImageDraw.Draw(crop).rectangle(
        [*(_SIDE_PX / 2 - offset), *(_SIDE_PX / 2 + offset)], outline="red"
    )
    file = BytesIO()
    crop.save(file, "JPEG", quality=85)
    return file.getvalue()
