"""How much input is accepted. Each limit lies well above real use; docs/datasets.md lists them."""

from anchorkit.errors import DatasetError

MIB = 2**20

DOCUMENT_BYTES = 16_384 * MIB
"""A file that labels many images."""
LABEL_BYTES = 256 * MIB
"""A file that labels one image. LabelMe embeds the image in it."""
DESCRIPTION_BYTES = MIB
"""A data.yaml, a Darknet .data or a list of class names."""
IMAGE_BYTES = 4_096 * MIB
CSV_CELL_CHARACTERS = 4 * MIB
CLASS_ID = 100_000

ARCHIVE_MEMBERS = 5_000_000
ARCHIVE_RATIO = 200
ARCHIVE_FREE_BYTES = 64 * MIB
"""An archive may unpack to this much, or to `ARCHIVE_RATIO` times its own size."""


def check_size(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise DatasetError(
            f"its size, {size_bytes:,} bytes, is past the limit of {limit_bytes // MIB:,} MiB"
        )


def check_entities(xml: bytes) -> None:
    """No labelling tool declares any."""
    if b"<!ENTITY" in xml.replace(b"\0", b""):  # in UTF-16 too
        raise DatasetError("it declares XML entities, which are refused: they can expand endlessly")
