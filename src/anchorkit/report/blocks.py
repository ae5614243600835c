"""The parts of a report, for a terminal or a page. All their strings are plain text."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal, TypeAlias

from anchorkit.errors import Problem

# Control characters, text-direction overrides, and the surrogates for bytes in a file name that
# are not text.
_NOT_TEXT = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_NAME_CHARS = 120

_MAX_MESSAGE_CHARS = 500


@dataclass(frozen=True)
class Text:
    """A paragraph. `keep` and `change` are the tones of a verdict."""

    text: str
    tone: Literal["plain", "lead", "keep", "change", "warning", "aside"] = "plain"


@dataclass(frozen=True)
class Points:
    """A list, which is not shown if it is empty."""

    title: str
    points: Sequence[str]


@dataclass(frozen=True)
class Table:
    """The first `names` columns hold words, and the rest numbers."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    names: int = 1
    note: str = ""


@dataclass(frozen=True)
class Code:
    """Lines to copy, which are never wrapped."""

    title: str
    text: str
    is_diff: bool = False


@dataclass(frozen=True)
class Plot:
    """Only a page shows these."""

    title: str
    svg: bytes
    note: str


@dataclass(frozen=True)
class Gallery:
    """JPEG files, each with a caption. Only a page shows these."""

    title: str
    images: Sequence[tuple[bytes, str]]
    note: str = ""


Block: TypeAlias = Text | Points | Table | Code | Plot | Gallery


def as_text(text: str) -> str:
    """`text` with anything that could control a terminal written as an escape."""
    return _NOT_TEXT.sub(lambda found: ascii(found[0])[1:-1], text)


def name(text: str, limit: int = _MAX_NAME_CHARS) -> str:
    """A user's class or file name on one line, shortened in the middle if it is very long."""
    text = text.replace("\n", "\\n")
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-limit // 2 :]}"


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def problem_blocks(problems: Sequence[Problem], each: int = 3) -> list[Block]:
    """Up to `each` problems of every kind. Nothing if there are none."""
    if not problems:
        return []
    rows = []
    counts = Counter(problem.code for problem in problems)
    for code, count in counts.most_common():
        first = islice((problem for problem in problems if problem.code == code), each)
        for i, problem in enumerate(first):
            kind = "" if i else f"{code} ({count:,})"
            rows.append([kind, name(str(problem), _MAX_MESSAGE_CHARS)])
    left_out = len(problems) - len(rows)
    note = f"And {left_out:,} more; --json lists them all." if left_out else ""
    return [Table(counted(len(problems), "problem"), ["kind", "where and what"], rows, 2, note)]


def input_words(input_wh: tuple[int, int], resize: str) -> str:
    size = "{}x{}".format(*input_wh)
    return {
        "letterbox": f"images letterboxed into {size}",
        "stretch": f"images stretched to {size}",
        "short_side": f"images resized to a short side of {min(input_wh)} and a long side of at "
        f"most {max(input_wh)}",
        "none": f"images not resized (resize none) for a {size} input",
    }[resize]
