"""The input size of a model YAML. The format has no key for it, so a comment records it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import cast

from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import Node
from anchorkit.configs.trainers.yolov5.training import default_side
from anchorkit.geometry.resize import Resize

_COMMENT = re.compile(
    r"# anchors for --img (\d{1,6})(?: \(input (\d{1,6})x(\d{1,6})\))?(?:, resize (stretch|none))?"
)
_P6_LEVELS = 4


def usual_side(strides: Sequence[int], anchors: Node) -> int:
    """The size that the file's anchors were most likely made for, if no comment says."""
    is_p6_model = isinstance(anchors.value, list) and len(strides) >= _P6_LEVELS
    return default_side(max(strides)) if is_p6_model else 640


def size_comment(input_wh: tuple[int, int], resize: Resize) -> str:
    """`--img` takes the longer side, so a size that is not square is also written out."""
    w, h = input_wh
    shape = "" if w == h else f" (input {w}x{h})"
    return f"# anchors for --img {max(w, h)}{shape}" + f", resize {resize}" * (
        resize != "letterbox"
    )


def recorded_resize(source: ConfigText) -> Resize:
    match = _COMMENT.search(source.text)
    return cast(Resize, match[4]) if match and match[4] else "letterbox"


def recorded_size(source: ConfigText, stride: int) -> tuple[int, int] | None:
    """(w, h) from the comment, in whole cells of `stride`."""
    match = _COMMENT.search(source.text)
    if not match:
        return None
    img = int(match[1])
    w, h = int(match[2] or img), int(match[3] or img)
    # A user who edits only the flag means a square of that size.
    w, h = (w, h) if max(w, h) == img else (img, img)
    return max(w + -w % stride, stride), max(h + -h % stride, stride)


def record_size(anchors: Node, input_wh: tuple[int, int], resize: Resize) -> list[Splice]:
    """Updates the comment, or adds it on a line of its own above the list of anchors."""
    source, comment = anchors.source, size_comment(input_wh, resize)
    if updates := [Splice(*match.span(), comment) for match in _COMMENT.finditer(source.text)]:
        return updates
    start = anchors.start - source.column(anchors.start)
    line = source.text[start : anchors.start]
    indent = line[: len(line) - len(line.lstrip(" "))]
    return [Splice(start, start, indent + comment + source.newline)]
