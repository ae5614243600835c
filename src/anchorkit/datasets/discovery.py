"""From the path that a user gives to the label files that it stands for."""

from __future__ import annotations

import os
import posixpath
import re
from dataclasses import replace
from itertools import takewhile

from anchorkit.datasets import naming
from anchorkit.datasets.formats import BY_NAME, FORMATS, SUFFIXES, TABLE, LabelFormat
from anchorkit.datasets.lists import (
    Description,
    format_of_group,
    is_broken_json,
    listed_sources,
    recognise,
    suffix_of,
)
from anchorkit.datasets.parsing import lines, quoted
from anchorkit.datasets.rows import LabelBatch
from anchorkit.datasets.sources import DESCRIPTION_SUFFIXES, LabelSource, description_files
from anchorkit.datasets.trees import Tree, WalkError, absolute, join, walk
from anchorkit.errors import DatasetError, argument
from anchorkit.files import IMAGE_SUFFIXES, LABEL_BYTES, encoding_of

_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_COCO_RESULTS = rb'(?s)\s*\[\s*\{(?=.*"image_id").*"bbox"'
_CAN_EXPLAIN = {".json": "coco", ".xml": "cvat", ".csv": "csv", ".tsv": "csv"}
"""For a file of no known format: the parser whose error most likely names the cause."""

_RUN_FOLDER = r"/runs/(?:train|val|test|detect|predict|segment|pose|obb)[\w-]*/"
"""Where YOLO trainers save predictions, next to copies of the images with the boxes drawn in."""


def open_tree(disk: Tree, given: str) -> tuple[Tree, str]:
    """The tree that `given` lies in or is, and its path there."""
    path = absolute(os.path.expanduser(given))
    try:
        os.stat(given and path)
    except (OSError, ValueError) as error:
        raise DatasetError(f"{given}: {getattr(error, 'strerror', error)}") from None
    if not disk.is_folder(path) and not disk.is_file(path):
        raise DatasetError(f"{given}: expected a file or a folder, not a pipe or a device")
    if path.lower().endswith(_ARCHIVES) and disk.is_file(path):
        from anchorkit.datasets.archives import Archive

        return Archive(path), path
    return disk, path


def find_sources(
    tree: Tree, path: str, forced: LabelFormat | None, choice: naming.SplitChoice
) -> tuple[list[LabelSource], list[str]]:
    """The label files that `path` stands for (at least one), and notes for the user."""
    if tree.is_folder(path):
        return _in_folder(tree, path, forced, choice)
    if path.lower().endswith(DESCRIPTION_SUFFIXES):
        from anchorkit.datasets.lists import Description

        return Description(tree, path, forced).sources(choice)
    folder, name = posixpath.split(path)
    format = None if forced and not forced.per_image else recognise(tree, path)
    if format is None and suffix_of(path) in (".csv", ".tsv"):
        format = BY_NAME["csv"]
    head = tree.head(path, 65_536)
    # A detector's results are read when asked for, and never taken for labels in a folder.
    if format is None and re.match(_COCO_RESULTS, head):
        format = BY_NAME["coco"]
    if format is None and b"\0" in head and encoding_of(head) is None:
        expected = "a folder, a label file, a data.yaml, or a zip or tar archive"
        raise DatasetError(f"{tree.shown(path)}: it is not text; expected {expected}")
    own = naming.split_in(name) or naming.split_in(posixpath.basename(folder))
    in_contents = own is None and any(f and f.may_name_splits for f in (forced, format))
    if choice.wanted and not in_contents:
        choice.among([own], tree.shown(path))
    is_text = suffix_of(path) not in (*_CAN_EXPLAIN, *IMAGE_SUFFIXES)
    may_be_list = format is None and is_text and (forced is None or forced.per_image)
    if may_be_list and (sources := listed_sources(tree, path, folder, forced)):
        return sources, []
    if format := forced or format:
        source = LabelSource(format, tree, folder, [name], folder, listed=True)
        source.split_in_contents = in_contents
        return [source], []
    raise DatasetError(_why_unknown(tree, path))


def _in_folder(
    tree: Tree, path: str, forced: LabelFormat | None, choice: naming.SplitChoice
) -> tuple[list[LabelSource], list[str]]:

    search = FolderSearch(tree, path, forced, choice)
    sources, notes = search.run()
    if sources:
        skipped = [
            tree.shown(file)
            for file in search.unrecognised
            if not naming.is_side_file(posixpath.basename(file))
        ]
        return sources, [*notes, unrecognised_note(skipped)] if skipped else notes
    # The user may have passed the images folder, as for a YOLO trainer.
    for mirror in naming.mirror_folders(tree, path, of_images=True) if tree.on_disk else ():
        sources, notes = FolderSearch(tree, mirror, forced, choice).run()
        if sources:
            return sources, [f"Read the labels in {tree.shown(mirror)}.", *notes]
    message = f"{tree.shown(path)}: no {f'{forced.name} ' if forced else ''}annotations were found"
    if unrecognised := search.unrecognised:
        raise DatasetError(f"{message}. {_why_unknown(tree, min(unrecognised, key=_label_rank))}")
    if packed := [name for name in tree.listing(path).files if name.lower().endswith(_ARCHIVES)]:
        raise DatasetError(f"{message}; to read the archive {min(packed)} in it, pass that file")
    expected = forced.suffixes if forced else "XML, JSON, CSV or text"
    raise DatasetError(f"{message} in it; expected {expected} label files with boxes")


def unrecognised_note(paths: list[str]) -> str:
    more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
    return f"Skipped files that hold no labels of a known format: {', '.join(paths[:3])}{more}."


def _label_rank(path: str) -> tuple[bool, bool, int]:
    """Lowest for the file that was most likely meant to hold labels."""
    folder, name = posixpath.split(path)
    is_aside = name.lower().startswith(("class", "readme", "licen"))
    is_elsewhere = not naming.holds_labels(posixpath.basename(folder))
    return is_aside, is_elsewhere, (".csv", ".tsv", ".xml", ".json", ".txt").index(suffix_of(path))


def _why_unknown(tree: Tree, path: str) -> str:
    folder, name = posixpath.split(path)
    try:
        start = next(filter(None, lines(tree.head(path, 4_096))), None)
        if start is None:
            tree.read(path, LABEL_BYTES)
            return f"{tree.shown(path)}: the file is empty"
        reason = f"it starts {quoted(start)}, which is no known format, nor names any label file"
        if format := BY_NAME.get(_CAN_EXPLAIN.get(suffix_of(path), "")):
            source = LabelSource(format, tree, folder, [name], folder)
            LabelBatch(source, [name], [tree.read(path, LABEL_BYTES)]).parse()
            reason = "its format was not recognised"
    except DatasetError as error:
        reason = str(error)
    return f"{tree.shown(path)}: {reason}. Set {argument('format')} to one of {', '.join(FORMATS)}"


class FolderSearch:
    """One search of `root`. Afterwards, `unrecognised` holds the files of no known format."""

    def __init__(
        self, tree: Tree, root: str, forced: LabelFormat | None, choice: naming.SplitChoice
    ) -> None:
        self._tree, self._root, self._forced, self._choice = tree, root, forced, choice
        self._wanted = choice.wanted
        self._notes: list[str] = []
        self._is_divided = choice.wanted is not None
        self.unrecognised: list[str] = []

    def run(self) -> tuple[list[LabelSource], list[str]]:
        """The sources of the chosen splits, and what to tell the user."""
        described: list[LabelSource] = []
        found: list[LabelSource] = []
        closed: set[str] = set()
        for folder in walk(self._tree, self._root, closed):
            if sources := self._described_in(folder):
                described += sources
                closed.add(folder)
            elif "/imagesets/" in f"{folder[len(self._root) :]}/".lower():
                if posixpath.basename(folder).lower() in ("imagesets", "main"):
                    found += self._lists_in(folder)
            else:
                found += self._labels_in(folder) + self._lists_in(folder)
        found = self._without_trainer_outputs(found, described)
        self._name_splits(found, described)
        # A description may point outside its own folder. What it covers is not read beside it.
        homes = {source.folder for source in described}
        found = [source for source in found if source.folder not in homes]
        unsplit = [source for source in found if not source.split]
        if described and unsplit and self._is_divided and self._wanted != naming.ALL:
            found = [source for source in found if source.split]
            self._notes.append(
                f"Left out labels outside any split, such as {unsplit[0].shown} "
                f"({argument('split', naming.ALL)} reads them)."
            )
        return described + self._choose(found, described), self._notes

    def _described_in(self, folder: str) -> list[LabelSource]:
        """What a data.yaml or .data file here names, if it leads to labels."""
        if self._forced is not None and not self._forced.is_yolo:
            return []
        for path in description_files(self._tree, folder):
            try:
                description = Description(self._tree, path, self._forced)
                if description.splits:
                    sources, notes = description.sources(self._choice)
                    self._notes += notes
                    self._is_divided |= len(description.splits) > 1
                    return sources
            except WalkError:
                raise
            except DatasetError as error:
                if posixpath.basename(path).lower().startswith(("data", "obj")):
                    self._notes.append(f"Searched the folder instead of following {error}.")
        return []

    def _labels_in(self, folder: str) -> list[LabelSource]:
        tree, forced, sources = self._tree, self._forced, []
        for suffix in SUFFIXES:
            files = tree.listing(folder).by_suffix.get(suffix)
            if not files or (forced and suffix not in forced.suffixes.split()):
                continue
            if forced is None:
                format = format_of_group(tree, folder, files)
            else:
                is_group = forced.per_image and not all(map(naming.is_side_file, files))
                format = forced if is_group else None
            if format:
                sources.append(LabelSource(format, tree, folder, files, self._root))
                continue
            singles = {name: self._single(folder, name, files) for name in files}
            sibling = next(filter(None, singles.values()), None)
            for name, source in singles.items():
                path = join(folder, name)
                if source is not None:
                    sources.append(source)
                elif sibling and suffix == ".json" and is_broken_json(tree, path):
                    sources.append(LabelSource(sibling.format, tree, folder, [name], self._root))
                elif tree.head(path, 64).strip():
                    self.unrecognised.append(path)
        return sources

    def _single(self, folder: str, name: str, group: list[str]) -> LabelSource | None:
        tree, forced, path = self._tree, self._forced, join(folder, name)
        format = recognise(tree, path, [forced] if forced else TABLE)
        if format is None and len(group) == 1 and not name.lower().endswith(".txt"):
            format = forced
        if format is None:
            return None
        source = LabelSource(format, tree, folder, [name], self._root)
        # A file of anchors, or a training log, is a row of numbers too.
        is_aside = format.name == "yolo" and naming.is_side_file(name) and not naming.split_in(name)
        return None if is_aside and not source.find_image(name, name) else source

    def _without_trainer_outputs(
        self, found: list[LabelSource], described: list[LabelSource]
    ) -> list[LabelSource]:
        """A trainer's log or predictions look like YOLO labels, but are not the dataset's."""

        def may_be_output(source: LabelSource) -> bool:
            folders = source.folder[len(self._root) :].lower().split("/")
            is_loose = len(source.files) == 1 and not any(map(naming.holds_labels, folders))
            return source.format.name == "yolo" and (is_loose or "runs" in folders)

        outputs = {s for s in found if not s.listed and may_be_output(s) and not _has_images(s)}
        outputs |= {s for s in found if re.search(_RUN_FOLDER, f"{s.folder[len(self._root) :]}/")}
        others = [source for source in found if source not in outputs]
        if not outputs or not (described or any(map(_has_images, others))):
            return found
        self.unrecognised += [join(s.folder, s.files[0]) for s in found if s in outputs]
        return others

    def _name_splits(self, found: list[LabelSource], described: list[LabelSource]) -> None:
        """By the first name that sets a source apart: a top folder `test_data` is no split."""
        paths = {
            source: source.folder[len(self._root) :].split("/")
            + ([] if source.format.per_image else source.files)
            for source in (*found, *described)
        }
        levels = zip(*paths.values(), strict=False)
        n_shared = sum(1 for _ in takewhile(lambda names: len({*names}) == 1, levels))
        searched = [source for source in found if not source.listed]
        for source in searched:
            source.split = _first_split(paths[source][n_shared:])
        if not described and not any(source.split for source in found):
            # The user may have asked for a split, and pointed at its own folder.
            own = [posixpath.basename(self._root)] if self._wanted else []
            for source in searched:
                source.split = _first_split([*reversed(paths[source][:n_shared]), *own])

    def _lists_in(self, folder: str) -> list[LabelSource]:
        """Lists that are named after a split, such as train.txt or 2007_val.txt."""
        files = self._tree.listing(folder).by_suffix.get(".txt", [])
        asked = [name.strip() for name in (self._wanted or "").split(",") if name.strip()]
        splits_named, names = ["train", "val", "test", *asked], "\n".join(files).lower()
        if not any(split in names for split in splits_named):
            return []
        words = "|".join(map(re.escape, splits_named))
        sources = []
        for file in filter(re.compile(rf"(?i)(?:\d+_)?(?:{words})\w{{0,7}}\.txt").fullmatch, files):
            stem, path = file[:-4].lower(), join(folder, file)
            split = stem if stem in asked else naming.split_in(stem)
            if split and stem.endswith(split) and recognise(self._tree, path) is None:
                for source in listed_sources(self._tree, path, self._root, self._forced):
                    source.split = split
                    sources.append(source)
        return sources

    def _choose(self, found: list[LabelSource], described: list[LabelSource]) -> list[LabelSource]:
        if not found:
            return []
        listed = {source.folder for source in found if source.listed}
        searched = {source.folder for source in found if not source.listed}
        named = {source.split for source in found}
        # Lists divide up the folders that they point into, which then form no split of their own.
        if self._wanted != naming.ALL and (self._wanted or any(map(self._choice.suits, named))):
            found = [source for source in found if source.listed or source.folder not in listed]
        else:
            found = [s for s in found if not s.listed or s.folder not in searched]
        where = self._tree.shown(self._root)
        # A description has chosen already, but its other splits may lie among those found.
        there = {source.split for source in (*found, *described)}
        if there == {None} and all(source.format.may_name_splits for source in found):
            return [replace(source, split_in_contents=True) for source in found]
        chosen, notes = self._choice.among(there, where)
        self._notes += notes
        return [source for source in found if source.split in chosen]


def _has_images(source: LabelSource) -> bool:
    """Labels in pixels count as having them."""
    return source.format.name != "yolo" or any(source.find_image(f, f) for f in source.files)


def _first_split(names: list[str]) -> str | None:
    return next(filter(None, map(naming.split_in, names)), None)
