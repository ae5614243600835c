"""A config file's text, held so that every byte that is not edited can be written back."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from anchorkit.errors import ConfigError
from anchorkit.files import encoding_of

MAX_BYTES = 1 << 20

_BOM = "\ufeff"
_LINE_END = re.compile(r"\r\n|\r|\n")


class Splice(NamedTuple):
    """`text` takes the place of the characters from `start` up to `end`."""

    start: int
    end: int
    text: str


@dataclass(frozen=True)
class ConfigText:
    """`text` has no byte order mark. Bytes that `codec` lacks stand in it as lone surrogates."""

    path: Path
    text: str
    codec: str = "utf-8"
    bom: str = ""
    home: Path = field(default=Path(), compare=False)
    """The folder that it was read from. It stays when the text gets the `path` of a copy."""

    @classmethod
    def read(cls, path: Path) -> ConfigText:
        try:
            if path.exists() and not path.is_file():
                raise ConfigError(f"{path}: not a file; expected a trainer's config")
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}") from None
        if len(data) > MAX_BYTES:
            raise ConfigError(f"{path}: over {MAX_BYTES >> 20} MiB, too large for a config")
        return cls.from_bytes(path, data)

    @classmethod
    def from_bytes(cls, path: Path, data: bytes) -> ConfigText:
        if (codec := _exact_codec(data)) is None:
            raise ConfigError(f"{path}: not text; expected a trainer's config")
        text = data.decode(codec, "surrogateescape")
        bom = _BOM if text.startswith(_BOM) else ""
        return cls(path, text.removeprefix(bom), codec, bom, path.parent)

    def to_bytes(self) -> bytes:
        try:
            return (self.bom + self.text).encode(self.codec, "surrogateescape")
        except UnicodeError:
            raise ConfigError(
                f"{self.path}: the new text does not fit the file's encoding, {self.codec}; save "
                "the config as UTF-8"
            ) from None

    @cached_property
    def printable(self) -> str:
        """`text` at the same offsets, with U+FFFD for what parsers and terminals cannot take."""
        return re.sub(
            "[\0-\x08\x0b\x0e-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", "\ufffd", self.text
        )

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *(match.end() for match in _LINE_END.finditer(self.text))]

    @property
    def newline(self) -> str:
        """The file's own line end."""
        match = _LINE_END.search(self.text)
        return match[0] if match else "\n"

    def line(self, offset: int) -> int:
        """The number, from 1, of the line that holds `offset`."""
        return bisect_right(self.line_starts, offset)

    def column(self, offset: int) -> int:
        return offset - self.line_starts[self.line(offset) - 1]

    def line_end(self, offset: int) -> int:
        """Where the line that holds `offset` ends, before its line break."""
        match = _LINE_END.search(self.text, offset)
        return match.start() if match else len(self.text)

    def lines_after(self, offset: int, lines: Iterable[str]) -> Splice:
        """Adds `lines` below the line that holds `offset`."""
        end = self.line_end(offset)
        return Splice(end, end, "".join(self.newline + line for line in lines))

    def spliced(self, splices: Iterable[Splice]) -> ConfigText:
        pieces, done = [], 0
        for start, end, text in sorted(set(splices)):
            if start < done:
                raise ConfigError(
                    f"{self.path}:{self.line(start)}: this value is used in places that now need "
                    "different values; write it out in each place"
                )
            pieces += [self.text[done:start], text]
            done = end
        return replace(self, text="".join([*pieces, self.text[done:]]))


def _exact_codec(data: bytes) -> str | None:
    """A codec that gives these very bytes back, with their byte order. None if they are no text."""
    # The detector takes longer to load than a config takes to read, and stock YAMLs hold an emoji.
    is_utf8 = data.decode(errors="ignore").encode() == data and b"\0" not in data
    codec = "utf-8" if is_utf8 else encoding_of(data)
    if codec is None:
        return None
    if codec in ("utf-16", "utf-32"):
        codec += "-le" if data.startswith(b"\xff") else "-be"
    with suppress(UnicodeError):
        if codec != "utf-8-sig" and data.decode(codec).encode(codec) == data:
            return codec
    # Encodings can be mixed, and Shift-JIS has two codes for some characters. This keeps any byte.
    return "utf-8"
