"""Image sizes from file headers. No pixel is decoded."""

from __future__ import annotations

import struct
import warnings
from collections.abc import Sequence
from typing import IO, TYPE_CHECKING

from anchorkit.datasets.files.tree import Tree, join
from anchorkit.errors import DatasetError
from anchorkit.geometry.placement import MAX_SIDE_PX

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

_KINDS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
_ORIENTATION, _TIFF_WIDTH, _TIFF_HEIGHT = 274, 256, 257
_ON_ITS_SIDE = (5, 6, 7, 8)
_HEAD_BYTES = 4_096
_JPEG_PREAMBLE = {0xE0, *range(0xE2, 0xF0), 0xC4, 0xDB, 0xDD, 0xFE}
"""Markers of the segments that may stand before the size, less 0xE1, which holds EXIF."""
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


def read_sizes(tree: Tree, folder: str, names: Sequence[str]) -> list[tuple[int, int] | str]:
    """For each image file in `folder`: its width and height, or the reason why there are none."""
    # In a compressed archive, a second read of a file would unpack everything before it again.
    heads = tree.heads(folder, names, _HEAD_BYTES) if tree.on_disk else [b""] * len(names)
    return [
        _plain_wh(head) or _file_wh(tree, join(folder, name))
        for name, head in zip(names, heads, strict=True)
    ]


def _file_wh(tree: Tree, path: str) -> tuple[int, int] | str:
    try:
        with tree.open(path) as file:
            return header_wh(file)
    except (DatasetError, OSError) as error:
        return f"its image {tree.shown(path)} gives no size ({error})"


def _plain_wh(head: bytes) -> tuple[int, int] | None:
    """The size of an ordinary JPEG or PNG without EXIF.

    With Pillow alone, reading 2,000 YOLO label files into pixels takes 114 ms instead of 40 ms.
    """
    width = height = 0
    if head.startswith(b"\xff\xd8"):
        at = 2
        while at + 9 < len(head) and head[at] == 0xFF and head[at + 1] in _JPEG_PREAMBLE:
            at += 2 + (head[at + 2] << 8 | head[at + 3])
        if at + 9 < len(head) and head[at : at + 2] in (b"\xff\xc0", b"\xff\xc2"):
            height, width = struct.unpack_from(">HH", head, at + 5)
    elif head.startswith(_PNG_START) and head.find(b"IDAT") > 32 and b"eXIf" not in head:
        width, height = struct.unpack_from(">II", head, len(_PNG_START))
    return (width, height) if 0 < width <= MAX_SIDE_PX and 0 < height <= MAX_SIDE_PX else None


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
        except Exception:  # viewers, too, show a image with damaged EXIF as it is stored
            return None
