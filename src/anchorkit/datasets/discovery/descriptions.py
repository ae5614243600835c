"""Datasets that a data.yaml or a Darknet .data file describes."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from pathlib import Path

from anchorkit.datasets.discovery import conventions, splits
from anchorkit.datasets.discovery.class_names import read_description
from anchorkit.datasets.discovery.label_source import LabelSource
from anchorkit.datasets.discovery.lists import listed_sources
from anchorkit.datasets.discovery.recognise import format_of_group, recognise
from anchorkit.datasets.files.tree import Tree, walk
from anchorkit.datasets.formats import LabelFormat
from anchorkit.datasets.parsing.text import quoted
from anchorkit.errors import DatasetError


class Description:
    """`splits` holds the paths written for each split."""

    def __init__(self, tree: Tree, path: str, forced: LabelFormat | None) -> None:
        self._tree, self._path, self._forced = tree, path, forced
        values = read_description(tree, path)
        self.splits = {
            key: [str(written) for written in (value if isinstance(value, list) else [value])]
            for key, value in values.items()
            # In a .data file, `eval` names a metric.
            if splits.split_in(key) == key != "eval" and value not in ("", "null", "~", [])
        }
        self._folder = posixpath.dirname(path)
        near, top = conventions.upwards(self._folder, 2), values.get("path")
        tops = conventions.locate(tree, top, near) if isinstance(top, str) and top else ()
        self._bases = [*dict.fromkeys([*filter(tree.is_folder, tops), *near])]

    def sources(self, choice: splits.SplitChoice) -> tuple[list[LabelSource], list[str]]:
        """The label files of the chosen splits, and what to tell the user."""
        shown = self._tree.shown(self._path)
        if not self.splits:
            raise DatasetError(
                f"{shown}: it has no train entry; add one, or pass the labels folder"
            )
        chosen, notes = choice.among(self.splits, shown)
        training = [w for s in self.splits if splits.is_training(s) for w in self.splits[s]]
        sources = []
        for split, written in ((s, w) for s in self.splits if s in chosen for w in self.splits[s]):
            found = next(filter(None, self._candidates(written)), [])
            if not found:
                message = f"{shown}: no labels were found for {split}: {quoted(written)}"
                if choice.wanted != splits.ALL:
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
        for path in conventions.locate(tree, written, self._bases):
            if tree.is_folder(path):
                for labels in (*conventions.mirror_folders(tree, path, of_images=True), path):
                    yield self._labels_in(labels)
            elif (format := recognise(tree, path)) and not format.per_image:
                folder, name = posixpath.split(path)
                yield [LabelSource(format, tree, folder, [name], self._folder)]
            else:
                yield listed_sources(tree, path, self._folder, self._forced, self._bases)
        for path in conventions.locate(tree, conventions.as_labels(written), self._bases):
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
