"""Images: opening them, making a network's input as the trainers do, and drawing boxes on them."""

from __future__ import annotations

import colorsys
import io
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from anchorkit.datasets.images import ORIENTATION, exif_orientation
from anchorkit.errors import AnchorkitError, argument
from anchorkit.files import IMAGE_SUFFIXES
from anchorkit.geometry.arrays import Floats, Ints
from anchorkit.geometry.placement import Placement
from anchorkit.head import Detections

MAX_PIXELS = 1 << 30
"""Also the limit of OpenCV, which the trainers read images with."""

_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".webp": "WEBP", ".bmp": "BMP"}
_GOLDEN_TURN = 0.381966  # keeps any number of hues far apart
_MAX_LABEL_CHARS = 40


class Frame:
    """One image. It is decoded when its pixels are first needed, once for all predictors.

    Args:
        name: Its path, also inside an archive. Messages show it, and saved outputs are found by it.
        open: Gives the image, its file or that file's bytes. By default `name` is opened.
        wh: Its upright size, if that is known without opening it.
    """

    def __init__(
        self,
        name: str,
        open: Callable[[], Image.Image | Path | IO[bytes] | bytes] | None = None,
        wh: tuple[int, int] | None = None,
    ) -> None:
        self.name, self._wh = name, wh
        self._open = open or (lambda: Path(name))
        self._pixels: Image.Image | None = None

    @property
    def wh(self) -> tuple[int, int]:
        return self._wh or self.pixels.size

    @property
    def pixels(self) -> Image.Image:
        """In RGB, and upright according to its EXIF orientation. Raises if it cannot be read."""
        if self._pixels is None:
            try:
                self._pixels = _upright_rgb(self._open())
            except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
                reason = getattr(error, "strerror", None)
                # Pillow's words for an unknown format hold the address of a Python object.
                detail = "unknown format" if isinstance(error, UnidentifiedImageError) else error
                reason = reason or f"not an image that can be read ({detail})"
                raise AnchorkitError(f"{self.name}: {reason}") from None
        return self._pixels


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


def opened(source: Path | IO[bytes] | bytes) -> ImageFile.ImageFile:
    """Only the header is read so far."""
    # Some of Pillow's other readers run outside programs.
    by_suffix = Image.registered_extensions()
    formats = sorted({by_suffix.get(suffix, "") for suffix in IMAGE_SUFFIXES} & Image.OPEN.keys())
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, "r", formats)


@contextmanager
def large_images() -> Iterator[None]:
    """Lets Pillow open up to `MAX_PIXELS`. It warns above its limit, and refuses at twice that."""
    own, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = own


def upright(image: Image.Image) -> Image.Image:
    """An opened file's pixels, turned by its EXIF orientation alone, as by the trainers' OpenCV."""
    # Pillow turns a TIFF while decoding it, by its XMP too.
    if image.format == "TIFF" and image.getexif().get(ORIENTATION, 1) != exif_orientation(image):
        image.getexif()[ORIENTATION] = 1
        return image.copy()  # the file's own size stays turned
    image.load()
    if exif_orientation(image) > 1:
        with suppress(SyntaxError, ValueError):  # from other tags, once it has turned
            ImageOps.exif_transpose(image, in_place=True)
    return image


def _upright_rgb(image: Image.Image | Path | IO[bytes] | bytes) -> Image.Image:
    if not isinstance(image, Image.Image):
        with opened(image) as file:
            image = upright(file)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits; the trainers keep the upper 8
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image.convert("RGBA") if image.mode == "P" else image
    return image if image.mode == "RGB" else image.convert("RGB")


def network_input(image: Image.Image, placement: Placement) -> Floats:
    """(height, width, channels) float32 from 0 to 1. In memory the channels come first."""
    pixels = np.atleast_3d(np.asarray(image))
    (w, h), (left, top) = placement.resized_wh, placement.offset_xy
    if (w, h) != image.size:
        pixels = (_as_opencv if placement.resizer.is_opencv else _as_darknet)(pixels, w, h)
    canvas = np.full((pixels.shape[2], *placement.input_wh[::-1]), placement.pad_value, np.float32)
    content = canvas[:, top : top + h, left : left + w]
    np.divide(pixels.transpose(2, 0, 1), 255, out=content, dtype=np.float32)
    return canvas.transpose(1, 2, 0)


def _as_darknet(pixels: Floats | Ints, w: int, h: int) -> Floats | Ints:
    """Linear interpolation. Pillow's filter also antialiases, and the trainers do not."""
    for axis, length in enumerate((h, w)):
        position = np.linspace(0, pixels.shape[axis] - 1, length)
        before = position.astype(np.intp)
        weight = (position - before).astype(np.float32).reshape(-1, *[1] * (2 - axis))
        low, high = (pixels.take(before + i, axis, mode="clip").astype(np.float32) for i in (0, 1))
        pixels = low + (high - low) * weight
    return pixels


def _as_opencv(pixels: Ints, w: int, h: int) -> Ints:
    """The bytes of OpenCV's linear interpolation, which works with weights of 11 bits.

    Its rounding matters: one grey level can move a quantised network's scores by several points.
    """

    def taps(old: int, new: int) -> Iterator[tuple[Ints, Ints]]:
        position = ((np.arange(new) + 0.5) / (new / old) - 0.5).astype(np.float32)
        before = np.floor(position)
        for index, weight in (before, 1 - (position - before)), (before + 1, position - before):
            yield index.astype(np.intp).clip(0, old - 1), np.rint(weight * 2048).astype(np.int32)

    old_h, old_w, n_channels = pixels.shape
    columns = [
        ((index[:, None] * n_channels + np.arange(n_channels)).ravel(), weight.repeat(n_channels))
        for index, weight in taps(old_w, w)
    ]
    total = np.full((h, w * n_channels), 2, np.int32)
    for index, weight in taps(old_h, h):
        rows = pixels.reshape(old_h, -1)[index]
        left, right = (rows.take(column, axis=1) * share for column, share in columns)
        total += ((left + right) >> 4) * weight[:, None] >> 16
    return (total >> 2).reshape(h, w, n_channels)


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
    image = Frame(str(source)).pixels.copy()  # without the file, which Pillow would ask again
    _draw(image, found, class_names)
    # Metadata is not copied, since it can show where the photo was taken.
    image.info.clear()
    encoded = io.BytesIO()
    image.save(encoded, _FORMATS[path.suffix.lower()], quality=92)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded.getvalue())


def _draw(image: Image.Image, found: Detections, class_names: Sequence[str]) -> None:
    """Draws on `image`, the most confident last so that it lies on top."""
    from PIL import ImageDraw, ImageFont

    line_px = max(round(max(image.size) / 350), 2)
    font = ImageFont.load_default(6 * line_px)
    draw = ImageDraw.Draw(image)
    for class_id, confidence, xyxy in reversed(list(found.rows())):
        # Darknet's boxes are not clipped to the image.
        x1, y1, x2, y2 = (min(max(x, 0), n - 1) for x, n in zip(xyxy, image.size * 2, strict=True))
        rgb = colorsys.hsv_to_rgb((0.3 + class_id * _GOLDEN_TURN) % 1, 0.65, 1.0)
        colour = tuple(round(255 * part) for part in rgb)  # light enough for black text
        draw.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=colour, width=line_px)
        name = "".join(filter(str.isprintable, class_names[class_id][:_MAX_LABEL_CHARS]))
        label = f"{name} {confidence:.2f}"
        w, h = draw.textlength(label, font) + 2 * line_px, 8 * line_px
        left, top = max(min(x1, image.width - w), 0), y1 - h if y1 >= h else y1
        draw.rectangle((left, top, left + w, top + h), fill=colour)
        draw.text((left + line_px, top), label, fill="black", font=font)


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
