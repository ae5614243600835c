"""What all readers of users' files agree on."""

import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable
from itertools import islice
from os import PathLike
from typing import TypeAlias

AnyPath: TypeAlias = str | PathLike[str]
Progress: TypeAlias = Callable[[int, int], object]
"""It is called with the number of finished items, and their total."""

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".jfif", ".mpo"),
    *(".ppm", ".pgm", ".gif", ".avif", ".jp2"),
)

MAX_VALUES = 200_000
"""Values in a YAML file or a config. An alias or a variable counts as all that it stands for."""
MAX_DEPTH = 64
"""Levels of nesting in a YAML file or a config."""

MIB = 2**20

DOCUMENT_BYTES = 16_384 * MIB
"""An image, or a file that labels many."""
LABEL_BYTES = 256 * MIB
"""A file that labels one image. LabelMe embeds the image in it."""
DESCRIPTION_BYTES = MIB
"""A data.yaml, a Darknet .data or a list of class names."""
CSV_CELL_CHARACTERS = 4 * MIB
CLASS_ID = 100_000

ARCHIVE_MEMBERS = 5_000_000
ARCHIVE_RATIO = 200
ARCHIVE_FREE_BYTES = 64 * MIB
"""An archive may unpack to this much, or to `ARCHIVE_RATIO` times its own size."""

_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "gb18030", "big5", "cp932"),
)
"""Each further code page takes short names from these: with Windows-1250, `pièce` is `pičce`."""
_NON_ASCII_WORD = rb"(?<![@-\xff])[@-\x7f]*[\x80-\xff][@-\xff]*"
"""The second byte of a Chinese or Japanese character may be any from `@` on."""
_WORDS_SAMPLED = 10_000


def encoding_of(data: bytes) -> str | None:
    """The codec that a text file was saved with, or None if it is not text.

    The detector expects prose. A label file has a few names, repeated among numbers and tags, so
    it is shown each name once, after an English word. A file in UTF-16 cannot be cut up so.
    """
    import chardet

    if b"\0" not in data and not data.startswith((BOM_UTF8, BOM_UTF16_LE, BOM_UTF16_BE)):
        words = (word[0] for word in islice(re.finditer(_NON_ASCII_WORD, data), _WORDS_SAMPLED))
        end = b"\n" if data[-1:].isascii() else b""  # the file may be cut inside a character
        data = b"\n".join(b"name\n" + word for word in dict.fromkeys(words)) + end
    # A Russian word has several letters in a row, and one Chinese name is often valid Korean too.
    others = {"cp1251": re.search(rb"[\x80-\xff]{2}", data), "cp949": data.count(b"name\n") != 1}
    candidates = [*_ENCODINGS, *filter(others.get, others)]
    return chardet.detect(data, include_encodings=candidates, compat_names=False)["encoding"]
