"""`read_boxes`: find the label files, parse them, choose the boxes, clean them."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from anchorkit.datasets import cleaning
from anchorkit.datasets.boxes import Boxes
from anchorkit.datasets.copies import deduplicate, merge_shared_images
from anchorkit.datasets.discovery import find_sources, open_tree, unrecognised_note
from anchorkit.datasets.formats import BY_NAME, FORMATS, LabelFormat
from anchorkit.datasets.ground_truth import GroundTruth
from anchorkit.datasets.images import Images
from anchorkit.datasets.naming import SplitChoice, is_side_file
from anchorkit.datasets.rows import FOREIGN, UNREADABLE, LabelBatch, ParseProblem, Rows
from anchorkit.datasets.sources import LabelSource
from anchorkit.datasets.trees import Tree, join
from anchorkit.errors import DatasetError, Problem, argument, require_type
from anchorkit.files import DOCUMENT_BYTES, LABEL_BYTES, AnyPath, Progress
from anchorkit.geometry.placement import Size, size_wh

_FILES_PER_READ = 64
_SMALL_FILE_BYTES = 16_384
_FILES_WORTH_A_THREAD = 500
_BATCH_BYTES, _XML_BATCH_BYTES = 1_500_000, 150_000
_FLAG = int | np.bool_ | None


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

    Examples:
        >>> boxes = ak.read_boxes("demo/labels")
        >>> boxes.format, boxes.problems
        ('voc', ())
    """
    require_type("strict", strict, _FLAG, "True or False")
    choice = SplitChoice(_split_names(split))
    boxes = _Reader(choice, image_size, progress).read(paths, format, skip_difficult)
    boxes = replace(boxes if classes is None else boxes.only_classes(classes), _strict=strict)
    if strict:
        cleaning.refuse_problems(boxes.problems)
    return boxes


def read_ground_truth(
    paths: AnyPath | Iterable[AnyPath],
    *,
    format: str | None = None,
    split: str | Iterable[str] | None = None,
    for_training: bool = False,
    skip_difficult: bool = False,
    image_size: Size | None = None,
    progress: Progress | None = None,
) -> GroundTruth:
    """Reads a dataset as `read_boxes` does, but with its crowds, to score or to copy it.

    By default the validation split is read, else the test split. Without either, or with
    `for_training`, it is the split that `read_boxes` reads.
    """
    choice = SplitChoice(_split_names(split), for_scoring=not for_training)
    reader = _Reader(choice, image_size, progress, keeps_crowds=True)
    return GroundTruth.of(reader.read(paths, format, skip_difficult), choice.met)


class _Reader:
    """One read. It gathers what gave no row, and what to tell the user."""

    def __init__(
        self,
        choice: SplitChoice,
        image_size: Size | None,
        progress: Progress | None,
        keeps_crowds: bool = False,
    ) -> None:
        if progress is not None and not callable(progress):
            raise DatasetError(f"{argument('progress')} is {progress!r}; expected a function")
        self._choice, self._progress, self._keeps_crowds = choice, progress, keeps_crowds
        self._default_wh = None if image_size is None else size_wh(image_size, "image_size")
        self._notes: list[str] = []
        self._unrecognised: list[str] = []
        self._bad_files: list[Problem] = []
        self._bad_rows: list[Problem] = []
        self._n_files = self._n_read = self._n_good = 0

    def read(
        self, paths: AnyPath | Iterable[AnyPath], format: str | None, skip_difficult: bool
    ) -> Boxes:
        require_type("skip_difficult", skip_difficult, _FLAG, "True or False")
        given, notes, bad_files = _as_paths(paths), self._notes, self._bad_files
        what, parts = ", ".join(given), self._load_all(given, _format_named(format))
        if bad_files:
            n_bad, state = len(bad_files), "files cannot be read"
            cleaning.refuse_mostly_bad(what, n_bad, n_bad + self._n_good, state, bad_files[0])
        if self._unrecognised:
            notes.append(unrecognised_note(self._unrecognised))
        if not parts or not (len(rows := self._joined(parts)) or self._bad_rows):
            raise DatasetError(" ".join([f"{what}: there are no boxes in it.", *notes]))

        chosen = ~(rows.flags(rows.difficult) & bool(skip_difficult))
        rows, repairs = cleaning.clean(rows, chosen, self._bad_rows, what)
        if not len(rows):
            raise DatasetError(
                f"{what}: no usable box is left by {argument('skip_difficult', True)}"
            )
        formats = "+".join(sorted({source.format.name for source in set(rows.images.sources)}))
        problems = (*((problem, None) for problem in (*bad_files, *self._bad_rows)), *repairs)
        rows = merge_shared_images(rows) if len(parts) > 1 else rows
        return Boxes(formats, (*dict.fromkeys(notes),), rows, problems, self._default_wh)

    def _load_all(
        self, given: list[str], forced: LabelFormat | None
    ) -> list[tuple[LabelSource, Rows]]:
        sources, disk = [], Tree()
        with ExitStack() as stack:
            for name in given:
                tree, path = open_tree(disk, name)
                stack.callback(tree.close)
                found, notes = find_sources(tree, path, forced, self._choice)
                sources += found
                self._notes += notes
            sources.sort(key=lambda source: (source.folder, source.files[0]))
            self._n_files = sum(len(source.files) for source in sources)
            # Parsers make many objects and no cycles, so the collector would walk them for nothing.
            stack.callback(gc.enable if gc.isenabled() else gc.disable)
            gc.disable()
            return [(s, rows) for s in sources if (rows := self._load(s)) is not None]

    def _load(self, source: LabelSource) -> Rows | None:
        self._bad_files += source.missing
        try:
            parts = [
                self._checked(source, *parsed) for parsed in _parsed(source, self._batches(source))
            ]
        except DatasetError as error:
            if source.format.per_image:  # the error is about all files, not about one
                raise
            self._bad_files.append(source.problem(UNREADABLE, str(error), source.files[0]))
            return None
        if not parts:
            return None
        rows = Rows.join(parts)
        if source.format.is_yolo:
            rows.images = Images.join([rows.images, _backgrounds(source)])
        return self._chosen_inside(source, rows) if source.format.may_name_splits else rows

    def _batches(self, source: LabelSource) -> Iterator[LabelBatch]:
        """Progress counts files, or bytes where the one file is a long table."""
        files, contents, size = list[str](), list[bytes](), 0
        own_progress = self._progress if self._n_files == 1 else None
        for start in range(0, len(source.files), _FILES_PER_READ):
            names = source.files[start : start + _FILES_PER_READ]
            found = (
                dict.fromkeys(names, b"")
                if source.format.is_streamed
                else self._read_files(source, names)
            )
            files += found
            contents += found.values()
            size += sum(map(len, found.values()))
            self._n_read += len(names)
            is_last = start + len(names) == len(source.files)
            if is_last or size >= (
                _XML_BATCH_BYTES if source.format.suffixes == ".xml" else _BATCH_BYTES
            ):
                if self._progress and self._n_files > 1:
                    self._progress(self._n_read, self._n_files)
                if files:
                    yield LabelBatch(source, files, contents, own_progress, self._keeps_crowds)
                files, contents, size = [], [], 0

    def _read_files(self, source: LabelSource, files: list[str]) -> dict[str, bytes]:
        """The contents of those `files` that can be read. The others become problems."""
        heads = source.tree.heads(source.folder, files, _SMALL_FILE_BYTES)
        contents = dict(zip(files, heads, strict=True))
        limit = LABEL_BYTES if source.format.per_image else DOCUMENT_BYTES
        for file in [f for f, head in contents.items() if len(head) in (0, _SMALL_FILE_BYTES)]:
            try:
                contents[file] = source.tree.read(join(source.folder, file), limit)
            except DatasetError as error:
                del contents[file]
                self._bad_files.append(source.problem(UNREADABLE, str(error), file))
        return contents

    def _checked(self, source: LabelSource, files: list[str], rows: Rows) -> Rows:
        """Takes over the parser's problems, and leaves out the files that are no labels."""
        rows.images.sources.fill(source)
        rows.images.files[:] = files
        good = np.ones(len(files), bool)
        for problem in rows.problems:
            file, (code, reason, at, place) = files[problem.file], problem
            if _is_unrelated(source, file, problem, rows):
                good[at] = False
                if not is_side_file(file):
                    self._unrecognised.append(source.tree.shown(join(source.folder, file)))
            elif code in (FOREIGN, UNREADABLE):
                good[at] = False
                self._bad_files.append(source.problem(UNREADABLE, reason, file, place))
            else:
                self._bad_rows.append(source.problem(code, reason, file, place))
        self._n_good += int(np.count_nonzero(good))
        return rows.only_images(good) if source.format.per_image else rows

    def _chosen_inside(self, source: LabelSource, rows: Rows) -> Rows:
        """Keeps the wanted splits of a file that holds several."""
        named = {text: (text or "").strip().lower() or None for text in set(rows.images.splits)}
        if not (any(named.values()) or source.split_in_contents):
            return rows
        chosen, notes = self._choice.among({*named.values()}, source.shown)
        self._notes += notes
        return rows.only_images(np.array([named[s] in chosen for s in rows.images.splits], bool))

    def _joined(self, parts: list[tuple[LabelSource, Rows]]) -> Rows:
        """All rows, with each image once, and sized where clipping needs it."""
        for source, rows in parts:
            _refuse_fractions_as_pixels(source, rows)
        kept, skipped = deduplicate(parts)
        if self._default_wh is None:
            kept = [_without_orphan_labels(rows, self._bad_files) for rows in kept]
        self._bad_files += cleaning.correct_sizes(kept, self._progress)
        rows = Rows.join(kept)
        self._notes += [*skipped, *rows.notes]

        # Fractions are clipped at 1, but pixels at the image's size. If that waited until a size is
        # needed, the number of boxes would depend on which results had been asked for before.
        images = rows.images
        needed = ~images.in_fractions & (rows.boxes_per_image() > 0)
        images.measure(needed, self._default_wh, self._progress)
        if count := np.count_nonzero(needed & ~images.has_size()):
            self._notes.append(
                f"The size of {count:,} of {len(images):,} images is unknown, so their boxes were "
                f"not clipped at the right and bottom; {argument('image_size')} gives it."
            )
        start = 0
        for part in kept:  # each alone: one export among several may be the wrong one
            at, start = cleaning.sample_of(start, start + len(part)), start + len(part)
            if part.convention and len(part):
                extent, where = images.extent(rows.image_index[at]), part.images.sources[0].shown
                cleaning.refuse_other_convention(
                    rows.corners[:, at], extent, part.convention, where
                )
        return rows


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


def _parsed(source: LabelSource, batches: Iterator[LabelBatch]) -> Iterator[tuple[list[str], Rows]]:
    """lxml can parse while this thread reads on, which saves a fifth of the time on VOC2007."""
    if source.format.suffixes != ".xml" or len(source.files) < _FILES_WORTH_A_THREAD:
        yield from ((batch.files, batch.parse()) for batch in batches)
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        yield from pool.map(lambda batch: (batch.files, batch.parse()), batches)


def _without_orphan_labels(rows: Rows, problems: list[Problem]) -> Rows:
    """A YOLO trainer goes through the images, so it never sees the labels of a deleted one."""
    source = rows.images.sources[0] if len(rows) else None
    if not (source and source.format.is_yolo and (files := {*source.files_without_images()})):
        return rows
    is_orphan = np.array([file in files for file in rows.images.files])
    with_boxes = np.unique(rows.image_index[is_orphan[rows.image_index]]).tolist()
    if 2 * len(with_boxes) > len(np.unique(rows.image_index)):
        return rows  # the labels were copied without their images
    reason = "its image was not found; its boxes were dropped"
    problems += [rows.images.problem(i, "no_image_size", reason) for i in with_boxes]
    return rows.only_images(~is_orphan)


def _refuse_fractions_as_pixels(source: LabelSource, rows: Rows) -> None:
    if len(rows) and not rows.images.in_fractions[0] and cleaning.look_like_fractions(rows.corners):
        raise DatasetError(
            f"{source.shown}: every coordinate is about 1 or less, "
            f"like a fraction of the image, but {source.format.name} labels are in pixels"
        )


def _is_unrelated(source: LabelSource, file: str, problem: ParseProblem, rows: Rows) -> bool:
    """Whether a bad file is just another file among the labels: no image expects it."""
    if len(source.files) == 1:
        return False
    if is_side_file(file):
        is_other_kind = problem.file not in rows.image_index
    else:
        # Valid XML or JSON of another kind is no damaged label. Words in a text file may be one.
        can_tell = source.format.place != "line" or source.may_have_images()
        is_other_kind = problem.code == FOREIGN and can_tell
    return is_other_kind and not source.find_image(file, file)


def _backgrounds(source: LabelSource) -> Images:
    """YOLO gives an empty image no label file."""
    files = source.unlabelled if source.listed else source.images_without_labels()
    images = Images.of([file.rpartition(".")[0] or file for file in files], in_fractions=True)
    images.sources.fill(source)
    images.files[:] = files
    return images
