"""The input size of a model YAML. The format has no key for it, so a comment records it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple, cast

from anchorkit.configs.options import whole_cells
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import Node
from anchorkit.geometry.placement import Resize

_COMMENT = re.compile(
    r"# anchors for --img (\d{1,6})(?: \(input (\d{1,6})x(\d{1,6})\))?(?:, resize (stretch|none))?"
)
_P6_LEVELS = 4


class RecordedInput(NamedTuple):
    """What the comment says. `size` is (w, h)."""

    size: tuple[int, int] | None
    resize: Resize


NOTHING_RECORDED = RecordedInput(None, "letterbox")


def default_side(coarsest_stride: int) -> int:
    """The P6 models are made for 1280 px."""
    return 1280 if coarsest_stride == 64 else 640


def usual_side(strides: Sequence[int], anchors: Node) -> int:
    """The size that the file's anchors were most likely made for, if no comment says."""
    is_p6_model = isinstance(anchors.value, list) and len(strides) >= _P6_LEVELS
    return default_side(max(strides)) if is_p6_model else 640


def size_comment(input_wh: tuple[int, int], resize: Resize) -> str:
    """`--img` takes the longer side, so a size that is not square is also written out."""
    w, h = input_wh
    shape = "" if w == h else f" (input {w}x{h})"
    mode = "" if resize == "letterbox" else f", resize {resize}"
    return f"# anchors for --img {max(w, h)}{shape}{mode}"


def recorded_input(source: ConfigText, stride: int) -> RecordedInput:
    """The size is rounded up to whole cells of `stride`."""
    match = _COMMENT.search(source.text)
    if not match:
        return NOTHING_RECORDED
    img = int(match[1])
    w, h = int(match[2] or img), int(match[3] or img)
    # A user who edits only the flag means a square of that size.
    w, h = (w, h) if max(w, h) == img else (img, img)
    size = whole_cells(w, stride), whole_cells(h, stride)
    return RecordedInput(size, cast(Resize, match[4] or "letterbox"))


def record_size(anchors: Node, input_wh: tuple[int, int], resize: Resize) -> list[Splice]:
    """Updates the comment, or adds it on a line of its own above the list of anchors."""
    source, comment = anchors.source, size_comment(input_wh, resize)
    if updates := [Splice(*match.span(), comment) for match in _COMMENT.finditer(source.text)]:
        return updates
    start = anchors.start - source.column(anchors.start)
    line = source.text[start : anchors.start]
    indent = line[: len(line) - len(line.lstrip(" "))]
    return [Splice(start, start, indent + comment + source.newline)]
