"""The format of a file, or of the files in a folder, from their first bytes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from anchorkit.datasets.discovery.conventions import is_side_file
from anchorkit.datasets.files.tree import Tree, join
from anchorkit.datasets.formats import SUFFIXES, TABLE, LabelFormat
from anchorkit.datasets.parsing.text import utf8
from anchorkit.errors import DatasetError

_HEAD_BYTES = (2_048, 262_144)
"""The short read is enough for nearly every file. The long one gets past a long preamble."""
_VOTES = 3
_NOT_ASCII = bytes(range(128, 256))


def suffix_of(path: str) -> str:
    return path[path.rfind(".") :].lower()


def recognise(tree: Tree, path: str, formats: Sequence[LabelFormat] = TABLE) -> LabelFormat | None:
    suffix = suffix_of(path)
    formats = [f for f in formats if suffix in f.suffixes.split() or suffix not in SUFFIXES]
    for size in _HEAD_BYTES if formats else ():
        data = tree.head(path, size)
        # The start of a character, cut off by the read, would look like another encoding.
        whole = data.rstrip(_NOT_ASCII) if len(data) == size else data
        try:
            head = utf8(whole).decode().replace("\r\n", "\n").replace("\r", "\n")
        except DatasetError:
            return None
        for format in formats:
            if format.recognises(path, head):
                return format
        if len(data) < size:
            break
    return None


def is_broken_json(tree: Tree, path: str) -> bool:
    """Whether a file is empty, or was cut off before anything could tell its format."""
    import json

    data = tree.head(path, _HEAD_BYTES[-1])
    try:
        json.loads(utf8(data))
    except (ValueError, RecursionError, DatasetError):
        return len(data) < _HEAD_BYTES[-1]
    return False


def format_of_group(tree: Tree, folder: str, files: Sequence[str]) -> LabelFormat | None:
    """The one-file-per-image format that the files have, by a vote among a few of them."""
    votes: Counter[LabelFormat] = Counter()
    step = max(1, len(files) // _VOTES)
    for i in (i for start in range(step) for i in range(start, len(files), step)):
        if not is_side_file(files[i]) and (format := recognise(tree, join(folder, files[i]))):
            votes[format] += 1
            if votes[format] == _VOTES:
                break
    best = min(votes, key=lambda f: (-votes[f], not f.per_image, f.name != "yolo"), default=None)
    return best if best and best.per_image else None
