"""Draws detections on images, and chooses the files for the drawings."""

from __future__ import annotations

import colorsys
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from anchorkit.errors import AnchorkitError, argument
from anchorkit.head import Detections
from anchorkit.inference.images import open_image

_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".webp": "WEBP", ".bmp": "BMP"}
_GOLDEN_TURN = 0.381966  # keeps any number of hues far apart
_MAX_LABEL_CHARS = 40


def drawing_paths(output: Path, images: Sequence[Path], keep: Iterable[Path] = ()) -> list[Path]:
    """Where each image's drawing goes. `output` is a file name for one image, or a folder.

    Raises if a drawing would replace one of `images` or of `keep`, under any of its names.
    """
    name = argument("output")
    if not images:
        raise AnchorkitError(f"{name} needs the image that the outputs were made from; pass it too")
    if output.is_dir() or not output.suffix:
        if output.exists() and not output.is_dir():
            raise AnchorkitError(f"{name} is {output}, a file that is not named as an image")
        targets = [output / each for each in _distinct_names(images)]
    elif output.suffix.lower() not in _FORMATS:
        raise AnchorkitError(
            f"{name} is {output}; expected a folder, or one of {' '.join(_FORMATS)}"
        )
    elif len(images) > 1:
        raise AnchorkitError(f"{name} is {output}; name a folder for the {len(images)} images")
    else:
        targets = [output]
    inputs = {_identity(path) for path in (*images, *keep) if path.exists()}
    for target in targets:
        if target.exists() and _identity(target) in inputs:
            raise AnchorkitError(f"{name} would overwrite the input {target}; choose another path")
    return targets


def save_drawing(source: Path, found: Detections, class_names: Sequence[str], path: Path) -> None:
    image = open_image(source)
    _draw(image, found, class_names)
    # Metadata is not copied, since it can show where the photo was taken.
    image.info.clear()
    encoded = io.BytesIO()
    image.save(encoded, _FORMATS[path.suffix.lower()], quality=92)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded.getvalue())


def _draw(image: Image.Image, found: Detections, class_names: Sequence[str]) -> None:
    """Draws on `image`, the most confident last so that it lies on top."""
    line_px = max(round(max(image.size) / 350), 2)
    font = ImageFont.load_default(6 * line_px)
    draw = ImageDraw.Draw(image)
    for class_id, confidence, xyxy in reversed(list(found.rows())):
        # Darknet's boxes are not clipped to the image.
        x1, y1, x2, y2 = (min(max(x, 0), n - 1) for x, n in zip(xyxy, image.size * 2, strict=True))
        colour = _colour(class_id)
        draw.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=colour, width=line_px)
        name = "".join(filter(str.isprintable, class_names[class_id][:_MAX_LABEL_CHARS]))
        label = f"{name} {confidence:.2f}"
        w, h = draw.textlength(label, font) + 2 * line_px, 8 * line_px
        left, top = max(min(x1, image.width - w), 0), y1 - h if y1 >= h else y1
        draw.rectangle((left, top, left + w, top + h), fill=colour)
        draw.text((left + line_px, top), label, fill="black", font=font)


def _colour(class_id: int) -> tuple[int, ...]:
    """Light enough for black text."""
    rgb = colorsys.hsv_to_rgb((0.3 + class_id * _GOLDEN_TURN) % 1, 0.65, 1.0)
    return tuple(round(255 * part) for part in rgb)


def _distinct_names(images: Sequence[Path]) -> list[str]:
    """The images' own names, numbered where two are equal or differ only in case."""
    names: dict[str, str] = {}
    for image in images:
        suffix = image.suffix if image.suffix.lower() in _FORMATS else ".png"
        candidate, copy = image.stem + suffix, 1
        while candidate.lower() in names:
            copy += 1
            candidate = f"{image.stem}-{copy}{suffix}"
        names[candidate.lower()] = candidate
    return list(names.values())


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
