"""Bytes into text."""

from __future__ import annotations

import io
from typing import IO

from anchorkit.errors import DatasetError
from anchorkit.files import encoding_of

_BLOCK_BYTES = 2**18
_BLOCKS_SAMPLED = 32


def utf8(data: bytes) -> bytes:
    """Text in any encoding as UTF-8, without a byte-order mark."""
    if _is_ascii(data):
        return data
    return data.decode(_encoding(data), "replace").encode("utf-8", "replace")


def text_stream(file: IO[bytes]) -> IO[str]:
    """The same for a file too long to hold in memory. Every line end becomes a line feed."""
    sample: list[bytes] = []
    while len(sample) < _BLOCKS_SAMPLED and (block := file.read(_BLOCK_BYTES)):
        if not _is_ascii(block):
            sample.append(block + file.readline(_BLOCK_BYTES))
    file.seek(0)
    return io.TextIOWrapper(file, _encoding(b"".join(sample)) if sample else "utf-8", "replace")


def _is_ascii(data: bytes) -> bool:
    """ASCII is UTF-8 already, and most datasets then never pay for importing the detector."""
    return data.isascii() and b"\0" not in data


def _encoding(data: bytes) -> str:
    encoding = encoding_of(data)
    if encoding is None:
        raise DatasetError("it is not text")
    return encoding


def lines(data: bytes) -> list[str]:
    """Stripped lines, whichever system's line ends they had. Blank ones stay, for counting."""
    return [line.decode().strip() for line in utf8(data).splitlines()]


def quoted(text: object) -> str:
    """A user's text for a message: short, and with control characters escaped."""
    shown = repr(text)
    return shown if len(shown) <= 60 else f"{shown[:56]}...{shown[-1]}"
