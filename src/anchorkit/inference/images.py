"""From an image file to a network's input, as the trainers make it."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from anchorkit.errors import AnchorkitError
from anchorkit.files import IMAGE_SUFFIXES
from anchorkit.geometry.arrays import Floats, Ints
from anchorkit.geometry.placement import Convention, Placement


def image_paths(paths: Iterable[Path]) -> list[Path]:
    """`paths`, with each folder replaced by the images directly in it."""
    found = []
    for path in paths:
        if not path.is_dir():
            found.append(path)
            continue
        inside = [each for each in path.iterdir() if each.suffix.lower() in IMAGE_SUFFIXES]
        if not (visible := sorted(each for each in inside if not each.name.startswith("."))):
            raise AnchorkitError(f"{path}: there are no images in this folder")
        found += visible
    return found


def open_image(path: Path) -> Image.Image:
    """In RGB, and upright according to its EXIF orientation."""
    try:
        with Image.open(path, formats=_formats()) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or f"not an image that can be read ({error})"
        raise AnchorkitError(f"{path}: {reason}") from None
    if image.mode.startswith("I"):  # Pillow would clip 16 bits; the trainers keep the upper 8
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGBA").convert("RGB") if image.mode == "P" else image.convert("RGB")


def _formats() -> list[str]:
    """Pillow's readers for `IMAGE_SUFFIXES`. Some of its other readers run outside programs."""
    by_suffix = Image.registered_extensions()
    return sorted({by_suffix.get(suffix, "") for suffix in IMAGE_SUFFIXES} & Image.OPEN.keys())


def network_input(image: Image.Image, placement: Placement) -> Floats:
    """(height, width, channels) float32 from 0 to 1."""
    pixels = np.atleast_3d(np.asarray(image))
    (w, h), (left, top) = placement.resized_wh, placement.offset_xy
    resized = _resized(_resized(pixels, h, 0, placement.convention), w, 1, placement.convention)
    if placement.convention == "v5":  # which resizes whole bytes
        resized = np.floor(resized + 0.5)
    shape = (*placement.input_wh[::-1], pixels.shape[2])
    canvas = np.full(shape, placement.pad_value, dtype=np.float32)
    canvas[top : top + h, left : left + w] = resized / 255
    return canvas


def _resized(pixels: Floats | Ints, length: int, axis: int, convention: Convention) -> Floats:
    """Linear interpolation. Pillow's filter also antialiases, and the trainers do not.

    OpenCV, which YOLOv5 uses, aligns the two images' edges, and Darknet their outer pixels.
    """
    last = pixels.shape[axis] - 1
    if convention == "v5":
        position = ((np.arange(length) + 0.5) * (last + 1) / length - 0.5).clip(0, last)
    else:
        position = np.linspace(0, last, length)
    before = position.astype(np.intp)
    weight = (position - before).astype(np.float32).reshape(-1, *[1] * (2 - axis))
    low, high = (pixels.take(i, axis, mode="clip").astype(np.float32) for i in (before, before + 1))
    return low + (high - low) * weight
