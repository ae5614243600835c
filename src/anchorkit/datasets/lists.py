"""Files that name other files: a data.yaml, a Darknet .data, and lists of images.

A file is a list only if it has no label format, so formats are recognised here too.
"""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from anchorkit.datasets import naming
from anchorkit.datasets.formats import SUFFIXES, TABLE, LabelFormat
from anchorkit.datasets.naming import is_side_file
from anchorkit.datasets.parsing import lines, quoted, utf8
from anchorkit.datasets.sources import LabelSource, read_description
from anchorkit.datasets.trees import Tree, folded, join, walk
from anchorkit.errors import DatasetError, Problem
from anchorkit.files import IMAGE_SUFFIXES, LABEL_BYTES

_LABEL_SUFFIXES = (".txt", ".xml", ".json")
_KNOWN_SUFFIXES = {*IMAGE_SUFFIXES, *_LABEL_SUFFIXES}
_LONGEST_LINE = 8_192
_PAIR = r".*?\.\w{3,4}[ \t]+(.+\.(?:txt|xml|json))"
_VOC_CLASS_LINE = r"(\S+)\s+(-1|0|1)"
_HEAD_BYTES = (2_048, 262_144)
"""The short read is enough for nearly every file. The long one gets past a long preamble."""
_VOTES = 3
_NOT_ASCII = bytes(range(128, 256))


class Description:
    """`splits` holds the paths written for each split."""

    def __init__(self, tree: Tree, path: str, forced: LabelFormat | None) -> None:
        self._tree, self._path, self._forced = tree, path, forced
        values = read_description(tree, path)
        self.splits = {
            key: [str(written) for written in (value if isinstance(value, list) else [value])]
            for key, value in values.items()
            # In a .data file, `eval` names a metric.
            if naming.split_in(key) == key != "eval" and value not in ("", "null", "~", [])
        }
        self._folder = posixpath.dirname(path)
        near, top = naming.upwards(self._folder, 2), values.get("path")
        tops = naming.locate(tree, top, near) if isinstance(top, str) and top else ()
        self._bases = [*dict.fromkeys([*filter(tree.is_folder, tops), *near])]

    def sources(self, choice: naming.SplitChoice) -> tuple[list[LabelSource], list[str]]:
        """The label files of the chosen splits, and what to tell the user."""
        shown = self._tree.shown(self._path)
        if not self.splits:
            raise DatasetError(
                f"{shown}: it has no train entry, so it describes no dataset; expected a "
                "data.yaml that names the images, or the labels folder"
            )
        chosen, notes = choice.among(self.splits, shown)
        training = [w for s in self.splits if naming.is_training(s) for w in self.splits[s]]
        sources = []
        for split, written in ((s, w) for s in self.splits if s in chosen for w in self.splits[s]):
            found = next(filter(None, self._candidates(written)), [])
            if not found:
                message = f"{shown}: no labels were found for {split}: {quoted(written)}"
                if choice.wanted != naming.ALL:
                    raise DatasetError(f"{message}. Correct that path, or pass the labels folder")
                notes.append(f"{message}.")
            for source in found:
                source.split, source.description = split, self._path
                source.is_trained_on = Path(written) in map(Path, training)
            sources += found
        if not sources:
            raise DatasetError(f"{shown}: no labels were found for any split")
        return sources, notes

    def _candidates(self, written: str) -> Iterator[list[LabelSource]]:
        """The sources at each place that `written` may mean, the likeliest first."""
        tree = self._tree
        for path in naming.locate(tree, written, self._bases):
            if tree.is_folder(path):
                for labels in (*naming.mirror_folders(tree, path, of_images=True), path):
                    yield self._labels_in(labels)
            elif (format := recognise(tree, path)) and not format.per_image:
                folder, name = posixpath.split(path)
                yield [LabelSource(format, tree, folder, [name], self._folder)]
            else:
                yield listed_sources(tree, path, self._folder, self._forced, self._bases)
        for path in naming.locate(tree, naming.as_labels(written), self._bases):
            yield self._labels_in(path)

    def _labels_in(self, top: str) -> list[LabelSource]:
        sources = []
        for folder in walk(self._tree, top):
            files = self._tree.listing(folder).by_suffix.get(".txt", [])
            if format := format_of_group(self._tree, folder, files):
                sources.append(
                    LabelSource(self._forced or format, self._tree, folder, files, self._folder)
                )
        return sources


def listed_sources(
    tree: Tree, path: str, root: str, forced: LabelFormat | None, bases: Sequence[str] = ()
) -> list[LabelSource]:
    """The label files of the images that the list at `path` names; none if it names none."""
    with tree.blamed(path):
        entries = _entries(tree.read(path, LABEL_BYTES))
    bases = [*dict.fromkeys([*bases, *naming.upwards(posixpath.dirname(path), 3)])]
    in_image_sets = "/imagesets/" in path.lower()
    suffixes = forced.suffixes.split() if forced else _LABEL_SUFFIXES
    suffixes = sorted(suffixes, key=lambda suffix: in_image_sets and suffix != ".xml")

    sources, missing = [], []
    for written, names in entries.items():
        stems = [_stem(name) for name in names]
        candidates = _label_folders(tree, written, bases, suffixes)
        source, labelled = _best_match(tree, candidates, stems, root, forced)
        rest = [name for name, stem in zip(names, stems, strict=True) if stem not in labelled]
        if source is not None:
            sources.append(source)
            if source.format.is_yolo:
                source.unlabelled = _backgrounds(source, rest)
                rest = sorted({*rest} - {*source.unlabelled})
        elif folder := next(naming.locate(tree, written, bases), None):
            backgrounds = tree.listing(folder).by_stem(IMAGE_SUFFIXES)
            rest = [name for name in rest if _stem(name) not in backgrounds]
        for name in rest:
            reason = f"no labels were found for {quoted(posixpath.join(written, name))}"
            missing.append(Problem("missing_file", reason, tree.shown(path), names[name]))
    if sources:
        sources[0].missing = missing
    return sources


def _entries(data: bytes) -> dict[str, dict[str, int]]:
    """The line of each name, by the folder written before it; both sorted."""
    entries: dict[str, dict[str, int]] = {}
    for number, line in enumerate(lines(data), 1):
        if not line or line[0] == "#":
            continue
        if len(line) > _LONGEST_LINE:
            raise DatasetError(
                f"line {number} is too long to name an image, and is no known format"
            )
        if " " in line or "\t" in line:
            if pair := re.fullmatch(_PAIR, line):
                line = pair[1]
            elif flagged := re.fullmatch(_VOC_CLASS_LINE, line):
                if flagged[2] == "-1":  # the image holds no object of the list's class
                    continue
                line = flagged[1]
        folder, _, name = line.strip('"').replace("\\", "/").rpartition("/")
        entries.setdefault(folder, {}).setdefault(name, number)
    return dict(sorted(entries.items()))


def _stem(name: str) -> str:
    has_suffix = "." in name and suffix_of(name) in _KNOWN_SUFFIXES
    return folded(name.rpartition(".")[0] if has_suffix else name)


def _label_folders(
    tree: Tree, written: str, bases: Sequence[str], suffixes: Sequence[str]
) -> Iterator[tuple[str, str | None, str]]:
    """Label folder, image folder and suffix for names in the folder `written`, likeliest first."""
    as_labels = naming.as_labels(written)
    for suffix in suffixes:
        for folder in naming.locate(tree, written, bases) if written else ():
            images = folder if tree.listing(folder).by_stem(IMAGE_SUFFIXES) else None
            for mirror in (*naming.mirror_folders(tree, folder, of_images=True), folder):
                yield mirror, images, suffix
        if as_labels != written:  # the images themselves may have been left behind
            yield from ((f, None, suffix) for f in naming.locate(tree, as_labels, bases))
        for base in bases[:3]:
            for name in filter(naming.holds_labels, tree.listing(base).folders):
                inside = naming.locate(tree, written, [join(base, name)], keep=0)
                yield from ((folder, None, suffix) for folder in inside)
        yield bases[0], None, suffix


def _best_match(
    tree: Tree,
    candidates: Iterator[tuple[str, str | None, str]],
    stems: list[str],
    root: str,
    forced: LabelFormat | None,
) -> tuple[LabelSource | None, dict[str, str]]:
    """The first candidate with labels for some of `stems`, and its label files by stem."""
    for folder, images, suffix in candidates:
        by_stem = tree.listing(folder).by_stem((suffix,))
        files = sorted({by_stem[stem] for stem in stems if stem in by_stem})
        if files and (format := forced or format_of_group(tree, folder, files)):
            return LabelSource(format, tree, folder, files, root, None, True, images), by_stem
    return None, {}


def _backgrounds(source: LabelSource, names: list[str]) -> list[str]:
    """Those of the unlabelled `names` that a YOLO trainer would take as empty images."""
    if names and source.may_have_images():
        return sorted(name for name in names if source.find_image(name, name))
    return sorted(names)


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
