"""What one path from the user is: an archive, a folder, a description, a list or a label file."""

from __future__ import annotations

import os
import posixpath
import re

from anchorkit.datasets import limits
from anchorkit.datasets.discovery import conventions, splits
from anchorkit.datasets.discovery.class_names import DESCRIPTION_SUFFIXES
from anchorkit.datasets.discovery.label_source import LabelSource
from anchorkit.datasets.discovery.lists import listed_sources
from anchorkit.datasets.discovery.recognise import recognise, suffix_of
from anchorkit.datasets.files.tree import Disk, Tree, absolute
from anchorkit.datasets.formats import BY_NAME, FORMATS, LabelFormat
from anchorkit.datasets.parsing.text import lines, quoted
from anchorkit.datasets.rows import LabelBatch
from anchorkit.errors import DatasetError, argument
from anchorkit.files import IMAGE_SUFFIXES

_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_COCO_RESULTS = rb'(?s)\s*\[\s*\{(?=.*"image_id").*"bbox"'
_CAN_EXPLAIN = {".json": "coco", ".xml": "cvat", ".csv": "csv", ".tsv": "csv"}
"""For a file of no known format: the parser whose error most likely names the cause."""


def open_tree(disk: Disk, given: str) -> tuple[Tree, str]:
    """The tree that `given` lies in or is, and its path there."""
    path = absolute(os.path.expanduser(given))
    try:
        os.stat(given and path)
    except (OSError, ValueError) as error:
        raise DatasetError(f"{given}: {getattr(error, 'strerror', error)}") from None
    if not disk.is_folder(path) and not disk.is_file(path):
        raise DatasetError(f"{given}: expected a file or a folder, not a pipe or a device")
    if path.lower().endswith(_ARCHIVES) and disk.is_file(path):
        from anchorkit.datasets.files.archives import open_archive

        return open_archive(path), path
    return disk, path


def find_sources(
    tree: Tree, path: str, forced: LabelFormat | None, choice: splits.SplitChoice
) -> tuple[list[LabelSource], list[str]]:
    """The label files that `path` stands for (at least one), and notes for the user."""
    if tree.is_folder(path):
        return _in_folder(tree, path, forced, choice)
    if path.lower().endswith(DESCRIPTION_SUFFIXES):
        from anchorkit.datasets.discovery.descriptions import Description

        return Description(tree, path, forced).sources(choice)
    folder, name = posixpath.split(path)
    format = None if forced and not forced.per_image else recognise(tree, path)
    if format is None and suffix_of(path) in (".csv", ".tsv"):
        format = BY_NAME["csv"]
    # A detector's results are read when asked for, and never taken for labels in a folder.
    if format is None and re.match(_COCO_RESULTS, tree.head(path, 65_536)):
        format = BY_NAME["coco"]
    own = splits.split_in(name) or splits.split_in(posixpath.basename(folder))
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
    tree: Tree, path: str, forced: LabelFormat | None, choice: splits.SplitChoice
) -> tuple[list[LabelSource], list[str]]:
    from anchorkit.datasets.discovery.folders import FolderSearch

    search = FolderSearch(tree, path, forced, choice)
    sources, notes = search.run()
    if sources:
        skipped = [
            tree.shown(file)
            for file in search.unrecognised
            if not conventions.is_side_file(posixpath.basename(file))
        ]
        return sources, [*notes, unrecognised_note(skipped)] if skipped else notes
    # The user may have passed the images folder, as for a YOLO trainer.
    for mirror in conventions.mirror_folders(tree, path, of_images=True) if tree.on_disk else ():
        sources, notes = FolderSearch(tree, mirror, forced, choice).run()
        if sources:
            return sources, [f"Read the labels in {tree.shown(mirror)}.", *notes]
    message = f"{tree.shown(path)}: no {f'{forced.name} ' if forced else ''}annotations were found"
    if unrecognised := search.unrecognised:
        raise DatasetError(f"{message}. {_why_unknown(tree, min(unrecognised, key=_label_rank))}")
    if packed := [name for name in tree.listing(path).files if name.lower().endswith(_ARCHIVES)]:
        raise DatasetError(f"{message}; to read the archive {min(packed)} in it, pass that file")
    raise DatasetError(f"{message} in it; expected XML, JSON, CSV or text label files with boxes")


def unrecognised_note(paths: list[str]) -> str:
    more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
    return f"Skipped files that hold no labels of a known format: {', '.join(paths[:3])}{more}."


def _label_rank(path: str) -> tuple[bool, bool, int]:
    """Lowest for the file that was most likely meant to hold labels."""
    folder, name = posixpath.split(path)
    is_aside = name.lower().startswith(("class", "readme", "licen"))
    is_elsewhere = not conventions.holds_labels(posixpath.basename(folder))
    return is_aside, is_elsewhere, (".csv", ".tsv", ".xml", ".json", ".txt").index(suffix_of(path))


def _why_unknown(tree: Tree, path: str) -> str:
    folder, name = posixpath.split(path)
    try:
        start = next(filter(None, lines(tree.head(path, 4_096))), None)
        if start is None:
            tree.read(path, limits.LABEL_BYTES)
            return f"{tree.shown(path)}: the file is empty"
        reason = f"it starts {quoted(start)}, which is no known format, nor names any label file"
        if format := BY_NAME.get(_CAN_EXPLAIN.get(suffix_of(path), "")):
            source = LabelSource(format, tree, folder, [name], folder)
            LabelBatch(source, [name], [tree.read(path, limits.LABEL_BYTES)]).parse()
            reason = "its format was not recognised"
    except DatasetError as error:
        reason = str(error)
    return f"{tree.shown(path)}: {reason}. Set {argument('format')} to one of {', '.join(FORMATS)}"
