"""`read_boxes`: find the label files, parse them, choose the boxes, clean them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from anchorkit.datasets import cleaning
from anchorkit.datasets.box_conventions import refuse_other_convention, sample_of
from anchorkit.datasets.boxes import Boxes
from anchorkit.datasets.deduplicate import deduplicate, merge_shared_images
from anchorkit.datasets.discovery.paths import find_sources, open_tree, unrecognised_note
from anchorkit.datasets.discovery.splits import SplitChoice
from anchorkit.datasets.files.tree import Disk
from anchorkit.datasets.formats import BY_NAME, FORMATS, LabelFormat
from anchorkit.datasets.ground_truth import GroundTruth
from anchorkit.datasets.images import Progress
from anchorkit.datasets.loading import Loaded, load
from anchorkit.datasets.rows import Rows
from anchorkit.datasets.stated_sizes import correct_sizes
from anchorkit.errors import DatasetError, Problem, argument, require_type
from anchorkit.geometry.placement import Size, size_wh

AnyPath: TypeAlias = str | os.PathLike[str]


def read_boxes(
    paths: AnyPath | Iterable[AnyPath],
    *,
    format: str | None = None,
    split: str | Iterable[str] | None = None,
    classes: str | int | Iterable[str | int] | None = None,
    skip_difficult: bool = False,
    image_size: Size | None = None,
    strict: bool = False,
    progress: Progress | None = None,
) -> Boxes:
    """Reads the boxes of a dataset, and repairs or drops those that are wrong.

    Args:
        paths: One or more folders, archives, label files, lists of images or `data.yaml` files.
        format: One of `anchorkit.datasets.FORMATS`. By default it is recognised from the files.
        split: A name, several names (a list, or joined by commas), or `"all"`. By default the
            training split is read.
        classes: Keep only these classes. Give names, or the dataset's own numbers.
        skip_difficult: Leave out the boxes that are marked difficult.
        image_size: The size of images whose size is in neither the labels nor an image header.
        strict: Make any problem in the labels an error.
        progress: Called as `progress(done, total)` during long reads, from the calling thread.
            Each stage of a read has its own total.

    Returns:
        The boxes, ordered by the paths of their files, then as each file has them.

    Raises:
        DatasetError: If the labels are missing, ambiguous, mostly unusable or without boxes.
        AnchorkitError: If an argument has the wrong type.

    Example:
        >>> boxes = ak.read_boxes("demo/labels")
        >>> boxes.format, boxes.problems
        ('voc', ())
    """
    choice = SplitChoice(_split_names(split))
    for name, flag in (("skip_difficult", skip_difficult), ("strict", strict)):
        require_type(name, flag, int | np.bool_ | None, "True or False")
    boxes = _read(paths, format, choice, image_size, progress, skip_difficult)
    boxes = replace(boxes if classes is None else boxes.only_classes(classes), _strict=strict)
    if strict:
        cleaning.refuse_problems(boxes.problems)
    return boxes


def read_ground_truth(
    paths: AnyPath | Iterable[AnyPath],
    *,
    format: str | None = None,
    split: str | Iterable[str] | None = None,
    image_size: Size | None = None,
    progress: Progress | None = None,
) -> GroundTruth:
    """Reads a dataset as `read_boxes` does, but with its crowds, to score or to copy it.

    By default the validation split is read, else the test split, else what `read_boxes` reads.
    """
    choice = SplitChoice(_split_names(split), for_scoring=True)
    return GroundTruth.of(_read(paths, format, choice, image_size, progress), choice.met)


def _read(
    paths: AnyPath | Iterable[AnyPath],
    format: str | None,
    choice: SplitChoice,
    image_size: Size | None,
    progress: Progress | None,
    skip_difficult: bool = False,
) -> Boxes:
    if progress is not None and not callable(progress):
        raise DatasetError(f"{argument('progress')} is {progress!r}; expected a function")
    given = _as_paths(paths)
    what = ", ".join(given)
    default_wh = None if image_size is None else size_wh(image_size, "image_size")
    loaded, notes = _load(given, _format_named(format), choice, progress)
    for part in loaded:
        notes += _choose_inside(part, choice)

    bad_files = [problem for part in loaded for problem in part.bad_files]
    bad_rows = [problem for part in loaded for problem in part.bad_rows]
    if bad_files:
        n_files = len(bad_files) + sum(part.n_good_files for part in loaded)
        cleaning.refuse_mostly_bad(
            what, len(bad_files), n_files, "files cannot be read", bad_files[0]
        )
    if unrecognised := [path for part in loaded for path in part.unrecognised]:
        notes.append(unrecognised_note(unrecognised))
    rows = _gather(loaded, default_wh, progress, notes, bad_files)
    if rows is None or not (len(rows) or bad_rows):
        raise DatasetError(" ".join([f"{what}: there are no boxes in it.", *notes]))

    chosen = np.ones(len(rows), bool)
    if skip_difficult and rows.difficult is not None:
        chosen &= ~rows.difficult
    rows, repairs = cleaning.clean(rows, chosen, bad_rows, what)
    if not len(rows):
        raise DatasetError(f"{what}: no usable box is left by {argument('skip_difficult', True)}")
    formats = sorted({source.format.name for source in set(rows.images.sources)})
    if len(loaded) > 1:
        rows = merge_shared_images(rows)
    problems = (*((problem, None) for problem in (*bad_files, *bad_rows)), *repairs)
    return Boxes("+".join(formats), (*dict.fromkeys(notes),), rows, problems, default_wh)


def _as_paths(paths: AnyPath | Iterable[AnyPath]) -> list[str]:
    try:
        several = [paths] if isinstance(paths, str | bytes | os.PathLike) else paths
        given = sorted({os.fsdecode(path) for path in several})
    except TypeError:
        given = []
    if not given:
        raise DatasetError("expected the path of a dataset, or several paths")
    return given


def _split_names(split: str | Iterable[str] | None) -> str | None:
    """In lower case and joined by commas."""
    names = [*split] if isinstance(split, Iterable) and not isinstance(split, str) else [split]
    for name in () if split is None else names:
        require_type("split", name, str, "a name, or a list of names")
    return ",".join(name.strip().lower() for name in names if name) or None


def _format_named(name: str | None) -> LabelFormat | None:
    if name is not None and str(name).lower() not in BY_NAME:
        expected = f"expected one of {', '.join(FORMATS)}"
        raise DatasetError(f"{argument('format')} is {name!r}; {expected}")
    return None if name is None else BY_NAME[str(name).lower()]


def _load(
    given: Sequence[str], forced: LabelFormat | None, choice: SplitChoice, progress: Progress | None
) -> tuple[list[Loaded], list[str]]:
    sources, notes, disk = [], [], Disk()
    with ExitStack() as open_trees:
        for name in given:
            tree, path = open_tree(disk, name)
            open_trees.callback(tree.close)
            found, remarks = find_sources(tree, path, forced, choice)
            sources += found
            notes += remarks
        sources.sort(key=lambda source: (source.folder, source.files[0]))
        return load(sources, progress, choice.for_scoring), notes


def _choose_inside(part: Loaded, choice: SplitChoice) -> list[str]:
    """Keeps the wanted splits of a file that holds several. Returns what to tell the user."""
    source = part.source
    if not (source.format.may_name_splits and part.parts):
        return []
    (rows,) = part.parts
    named = {text: (text or "").strip().lower() or None for text in set(rows.images.splits)}
    if not (any(named.values()) or source.split_in_contents):
        return []
    chosen, notes = choice.among({*named.values()}, source.shown)
    if any(name not in chosen for name in named.values()):
        is_chosen = np.array([named[s] in chosen for s in rows.images.splits], bool)
        part.parts[0] = rows.only_images(is_chosen)
    return notes


def _gather(
    loaded: list[Loaded],
    default_wh: tuple[int, int] | None,
    progress: Progress | None,
    notes: list[str],
    problems: list[Problem],
) -> Rows | None:
    """All rows, each image once and sized where clipping needs it. Adds to the two lists."""
    parts = []
    for part in loaded:
        if part.parts:
            rows = Rows.join(part.parts)
            part.parts.clear()
            _refuse_fractions_as_pixels(part, rows)
            parts.append((part.source, rows))
    if not parts:
        return None
    kept = [parts[0][1]]
    if len(parts) > 1:
        kept, skipped = deduplicate(parts)
        notes += skipped
    if default_wh is None:
        kept = [_without_orphan_labels(rows, problems) for rows in kept]
    problems += correct_sizes(kept, progress)
    rows = Rows.join(kept)
    notes += rows.notes

    # Fractions are clipped at 1, but pixels at the image's size. If that waited until a size is
    # needed, the number of boxes would depend on which results had been asked for before.
    images = rows.images
    unsized = ~images.in_fractions & ~images.has_size()
    if unsized.any():
        unsized &= rows.boxes_per_image() > 0
        images.measure(unsized, default_wh, progress)
        if count := np.count_nonzero(unsized & ~images.has_size()):
            notes.append(
                f"The size of {count:,} images is unknown, so their boxes were not clipped at the "
                f"right and bottom; {argument('image_size')} gives it."
            )
    _refuse_other_conventions(rows, kept)
    return rows


def _refuse_other_conventions(joined: Rows, parts: list[Rows]) -> None:
    """Each source is judged alone: one export among several may be the wrong one."""
    start = 0
    for part in parts:
        at, start = sample_of(start, start + len(part)), start + len(part)
        if part.convention and len(part):
            where, extent = (
                part.images.sources[0].shown,
                joined.images.extent(joined.image_index[at]),
            )
            refuse_other_convention(joined.corners[:, at], extent, part.convention, where)


def _without_orphan_labels(rows: Rows, problems: list[Problem]) -> Rows:
    """A YOLO trainer goes through the images, so it never sees the labels of a deleted one."""
    source = rows.images.sources[0] if len(rows) else None
    if source is None or not source.format.is_yolo:
        return rows
    if source.has_all_images or not (files := {*source.image_paths.without_images()}):
        return rows
    is_orphan = np.array([file in files for file in rows.images.files])
    with_boxes = np.unique(rows.image_index[is_orphan[rows.image_index]]).tolist()
    if 2 * len(with_boxes) > len(np.unique(rows.image_index)):
        return rows  # the labels were copied without their images
    reason = "its image was not found; its boxes were dropped"
    problems += [rows.images.problem(i, "no_image_size", reason) for i in with_boxes]
    return rows.only_images(~is_orphan)


def _refuse_fractions_as_pixels(part: Loaded, rows: Rows) -> None:
    if len(rows) and not rows.images.in_fractions[0] and cleaning.look_like_fractions(rows.corners):
        raise DatasetError(
            f"{part.source.shown}: every coordinate is about 1 or less, "
            f"like a fraction of the image, but {part.source.format.name} labels are in pixels"
        )
