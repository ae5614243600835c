"""Lists of images: Darknet's train.txt, VOC's ImageSets, and pairs of image and label file."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence

from anchorkit.datasets import limits
from anchorkit.datasets.discovery import conventions
from anchorkit.datasets.discovery.label_source import LabelSource
from anchorkit.datasets.discovery.recognise import format_of_group, suffix_of
from anchorkit.datasets.files.tree import Tree, folded, join
from anchorkit.datasets.formats import LabelFormat
from anchorkit.datasets.parsing.text import lines, quoted
from anchorkit.errors import DatasetError, Problem
from anchorkit.files import IMAGE_SUFFIXES

_LABEL_SUFFIXES = (".txt", ".xml", ".json")
_KNOWN_SUFFIXES = {*IMAGE_SUFFIXES, *_LABEL_SUFFIXES}
_LONGEST_LINE = 8_192
_PAIR = r".*?\.\w{3,4}[ \t]+(.+\.(?:txt|xml|json))"
_VOC_CLASS_LINE = r"(\S+)\s+(-1|0|1)"


def listed_sources(
    tree: Tree, path: str, root: str, forced: LabelFormat | None, bases: Sequence[str] = ()
) -> list[LabelSource]:
    """The label files of the images that the list at `path` names; none if it names none."""
    try:
        entries = _entries(tree.read(path, limits.LABEL_BYTES))
    except DatasetError as error:
        raise DatasetError(f"{tree.shown(path)}: {error}") from None
    bases = [*dict.fromkeys([*bases, *conventions.upwards(posixpath.dirname(path), 3)])]
    in_image_sets = "/imagesets/" in path.lower()
    suffixes = forced.suffixes.split() if forced else _LABEL_SUFFIXES
    suffixes = sorted(suffixes, key=lambda suffix: in_image_sets and suffix != ".xml")

    sources, missing = [], []
    for written, names in entries.items():
        stems = [_stem(name) for name in names]
        candidates = _candidates(tree, written, bases, suffixes)
        source, labelled = _best_match(tree, candidates, stems, root, forced)
        rest = [name for name, stem in zip(names, stems, strict=True) if stem not in labelled]
        if source is not None:
            sources.append(source)
            if source.format.is_yolo:
                source.unlabelled = _backgrounds(source, rest)
                rest = sorted({*rest} - {*source.unlabelled})
        elif folder := next(conventions.locate(tree, written, bases), None):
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


def _candidates(
    tree: Tree, written: str, bases: Sequence[str], suffixes: Sequence[str]
) -> Iterator[tuple[str, str | None, str]]:
    """Label folder, image folder and suffix for names in the folder `written`, likeliest first."""
    as_labels = conventions.as_labels(written)
    for suffix in suffixes:
        for folder in conventions.locate(tree, written, bases) if written else ():
            images = folder if tree.listing(folder).by_stem(IMAGE_SUFFIXES) else None
            for mirror in (*conventions.mirror_folders(tree, folder, of_images=True), folder):
                yield mirror, images, suffix
        if as_labels != written:  # the images themselves may have been left behind
            yield from ((f, None, suffix) for f in conventions.locate(tree, as_labels, bases))
        for base in bases[:3]:
            for name in filter(conventions.holds_labels, tree.listing(base).folders):
                inside = conventions.locate(tree, written, [join(base, name)], keep=0)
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
            source = LabelSource(format, tree, folder, files, root, None, True, images)
            present = tree.listing(images).by_stem(IMAGE_SUFFIXES) if images else {}
            source.has_all_images = all(map(present.__contains__, stems))
            return source, by_stem
    return None, {}


def _backgrounds(source: LabelSource, names: list[str]) -> list[str]:
    """Those of the unlabelled `names` that a YOLO trainer would take as empty images."""
    if names and source.image_paths.may_exist():
        return sorted(name for name in names if source.image_paths.find(name, name))
    return sorted(names)
