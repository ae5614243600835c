"""The label files in a folder and the folders below it."""

from __future__ import annotations

import posixpath
import re
from dataclasses import replace
from itertools import takewhile

from anchorkit.datasets.discovery import conventions, splits
from anchorkit.datasets.discovery.class_names import description_files
from anchorkit.datasets.discovery.descriptions import Description
from anchorkit.datasets.discovery.label_source import LabelSource
from anchorkit.datasets.discovery.lists import listed_sources
from anchorkit.datasets.discovery.recognise import format_of_group, is_broken_json, recognise
from anchorkit.datasets.files.tree import Tree, WalkError, join, walk
from anchorkit.datasets.formats import SUFFIXES, TABLE, LabelFormat
from anchorkit.errors import DatasetError, argument

_RUN_FOLDER = r"/runs/(?:train|val|test|detect|predict|segment|pose|obb)[\w-]*/"
"""Where YOLO trainers save predictions, next to copies of the images with the boxes drawn in."""


class FolderSearch:
    """One search of `root`. Afterwards, `unrecognised` holds the files of no known format."""

    def __init__(
        self, tree: Tree, root: str, forced: LabelFormat | None, choice: splits.SplitChoice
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
        if described and unsplit and self._is_divided and self._wanted != splits.ALL:
            found = [source for source in found if source.split]
            self._notes.append(
                f"Left out labels outside any split, such as {unsplit[0].shown} "
                f"({argument('split', splits.ALL)} reads them)."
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
                is_group = forced.per_image and not all(map(conventions.is_side_file, files))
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
        is_aside = (
            format.name == "yolo" and conventions.is_side_file(name) and not splits.split_in(name)
        )
        return None if is_aside and not source.image_paths.find(name, name) else source

    def _without_trainer_outputs(
        self, found: list[LabelSource], described: list[LabelSource]
    ) -> list[LabelSource]:
        """A trainer's log or predictions look like YOLO labels, but are not the dataset's."""

        def may_be_output(source: LabelSource) -> bool:
            folders = source.folder[len(self._root) :].lower().split("/")
            is_loose = len(source.files) == 1 and not any(map(conventions.holds_labels, folders))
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
            split = stem if stem in asked else splits.split_in(stem)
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
        if self._wanted != splits.ALL and (self._wanted or any(map(self._choice.suits, named))):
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
    return source.format.name != "yolo" or any(source.image_paths.find(f, f) for f in source.files)


def _first_split(names: list[str]) -> str | None:
    return next(filter(None, map(splits.split_in, names)), None)
