"""Image sizes from file headers. No pixel is decoded."""

from __future__ import annotations

import warnings
from typing import IO, TYPE_CHECKING

from anchorkit.datasets.files.tree import Tree
from anchorkit.errors import DatasetError
from anchorkit.geometry.placement import MAX_SIDE_PX

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

_KINDS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
_ORIENTATION, _TIFF_WIDTH, _TIFF_HEIGHT = 274, 256, 257
_ON_ITS_SIDE = (5, 6, 7, 8)


def file_wh(tree: Tree, path: str) -> tuple[int, int] | str:
    """The width and height of an image file, or the reason why there are none."""
    try:
        with tree.open(path) as file:
            return header_wh(file)
    except (DatasetError, OSError) as error:
        return f"its image {tree.shown(path)} gives no size ({error})"


def header_wh(file: IO[bytes]) -> tuple[int, int]:
    """Width and height as a viewer shows the image, with its EXIF orientation applied."""
    try:
        image = _open(file)
        tags = getattr(image, "tag_v2", None)  # whether a TIFF's `size` is turned varies by release
        width, height = (tags[_TIFF_WIDTH], tags[_TIFF_HEIGHT]) if tags else image.size
    except DatasetError:
        raise
    except Exception as error:  # Pillow's plugins raise many kinds on a damaged file
        raise DatasetError(f"damaged header: {error}") from None
    if not (0 < width <= MAX_SIDE_PX and 0 < height <= MAX_SIDE_PX):
        raise DatasetError(f"damaged header: {width} x {height} pixels")
    orientation = tags.get(_ORIENTATION) if tags else _orientation(image.info.get("exif"))
    return (height, width) if orientation in _ON_ITS_SIDE else (width, height)


def _open(file: IO[bytes]) -> ImageFile:
    """Unlike `Image.open`, this takes aerial images of any number of pixels."""
    from PIL import Image

    prefix = file.read(16)
    file.seek(0)
    for load_plugins in (Image.preinit, Image.init):
        load_plugins()
        for kind in _KINDS:
            factory, accepts = Image.OPEN.get(kind, (None, None))
            if factory and accepts and accepts(prefix) is True:
                return factory(file, "")
    raise DatasetError("not an image of a known kind")


def _orientation(exif_bytes: bytes | None) -> object:
    """From the header's own EXIF block: `getexif` would decode a whole PNG to look for more."""
    if not exif_bytes:
        return None
    from PIL import Image

    exif = Image.Exif()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            exif.load(exif_bytes)
            return exif.get(_ORIENTATION)
        except Exception:  # viewers, too, show an image with damaged EXIF as it is stored
            return None
