"""Reads the files of each source, and has them parsed into raw rows."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import TypeAlias

import numpy as np

from anchorkit.datasets import limits
from anchorkit.datasets.discovery import conventions
from anchorkit.datasets.discovery.label_source import LabelSource
from anchorkit.datasets.files.tree import join
from anchorkit.datasets.images import Images, Progress
from anchorkit.datasets.rows import FOREIGN, UNREADABLE, LabelBatch, ParseProblem, Rows
from anchorkit.errors import DatasetError, Problem

_Parsed: TypeAlias = tuple[LabelBatch, Rows | DatasetError]

_FILES_PER_READ = 64
_SMALL_FILE_BYTES = 16_384
_FILES_WORTH_A_THREAD = 500
_BATCH_BYTES = {".xml": 150_000, ".txt": 1_500_000, ".json": 1_500_000}


@dataclass
class Loaded:
    """The rows of one source, and what gave none."""

    source: LabelSource
    parts: list[Rows] = field(default_factory=list)
    bad_rows: list[Problem] = field(default_factory=list)
    bad_files: list[Problem] = field(default_factory=list)
    unrecognised: list[str] = field(default_factory=list)
    n_good_files: int = 0


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Parsers make many objects and no cycles, so the collector would walk them all for nothing."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


@_collector_paused()
def load(
    sources: Sequence[LabelSource], progress: Progress | None, keeps_crowds: bool
) -> list[Loaded]:
    """`progress` counts files, or bytes where the one file is a long table."""
    loaded = {source: Loaded(source, bad_files=[*source.missing]) for source in sources}
    done, total = 0, sum(len(source.files) for source in sources)
    batches = (
        batch._replace(keeps_crowds=keeps_crowds)
        for source in sources
        for batch in _batches(loaded[source], progress, total == 1)
    )
    n_xml_files = sum(len(source.files) for source in sources if source.format.suffixes == ".xml")
    in_thread = n_xml_files >= _FILES_WORTH_A_THREAD  # only lxml lets another thread run meanwhile
    for batch, rows in _parsed_in_thread(batches) if in_thread else map(_parsed, batches):
        _keep(loaded[batch.source], batch, rows)
        done += len(batch.files)
        if progress and done < total:
            progress(done, total)
    if progress and total > 1:
        progress(total, total)
    for source in sources:
        _add_backgrounds(loaded[source])
    return [*loaded.values()]


def _batches(loaded: Loaded, progress: Progress | None, alone: bool) -> Iterator[LabelBatch]:
    source = loaded.source
    batch, size = LabelBatch(source, [], [], progress if alone else None), 0
    if source.format.is_streamed:
        yield batch._replace(files=source.files)
        return
    for start in range(0, len(source.files), _FILES_PER_READ):
        files, contents = _read(loaded, source.files[start : start + _FILES_PER_READ])
        batch.files.extend(files)
        batch.contents.extend(contents)
        size += sum(map(len, contents))
        if source.format.per_image and size >= _BATCH_BYTES[source.format.suffixes]:
            yield batch
            batch, size = LabelBatch(source, [], []), 0
    if batch.files:
        yield batch


def _read(loaded: Loaded, files: list[str]) -> tuple[list[str], list[bytes]]:
    """Those of `files` that can be read, and their contents. The others become problems."""
    source = loaded.source
    heads = source.tree.heads(source.folder, files, _SMALL_FILE_BYTES)
    if all(heads) and max(map(len, heads)) < _SMALL_FILE_BYTES:
        return files, heads
    limit = limits.LABEL_BYTES if source.format.per_image else limits.DOCUMENT_BYTES
    contents = {}
    for file, head in zip(files, heads, strict=True):
        is_whole = 0 < len(head) < _SMALL_FILE_BYTES
        try:
            contents[file] = (
                head if is_whole else source.tree.read(join(source.folder, file), limit)
            )
        except DatasetError as error:
            loaded.bad_files.append(source.problem(UNREADABLE, str(error), file))
    return [*contents], [*contents.values()]


def _parsed(batch: LabelBatch) -> _Parsed:
    try:
        return batch, batch.parse()
    except DatasetError as error:
        if batch.source.format.per_image:  # the error is about all files, not about one
            raise
        return batch, error


def _parsed_in_thread(batches: Iterator[LabelBatch]) -> Iterator[_Parsed]:
    """Parses each batch while the next is read, which saves a fifth of the time on VOC2007."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        jobs = (pool.submit(copy_context().run, _parsed, batch) for batch in batches)
        for job, _next in pairwise(chain(jobs, [None])):
            assert job is not None
            yield job.result()


def _keep(loaded: Loaded, batch: LabelBatch, rows: Rows | DatasetError) -> None:
    source = loaded.source
    if isinstance(rows, DatasetError):
        loaded.bad_files.append(source.problem(UNREADABLE, str(rows), batch.files[0]))
        return
    rows.images.sources.fill(source)
    rows.images.files[:] = batch.files
    good = np.ones(len(batch.files), bool)
    for problem in rows.problems:
        file = batch.files[problem.file]
        if _is_unrelated(source, file, problem, rows):
            good[problem.file] = False
            if not conventions.is_side_file(file):
                loaded.unrecognised.append(source.tree.shown(join(source.folder, file)))
        elif problem.code in (FOREIGN, UNREADABLE):
            good[problem.file] = False
            loaded.bad_files.append(source.problem(UNREADABLE, problem.reason, file, problem.place))
        else:
            loaded.bad_rows.append(
                source.problem(problem.code, problem.reason, file, problem.place)
            )
    loaded.n_good_files += int(np.count_nonzero(good))
    loaded.parts.append(rows.only_images(good) if source.format.per_image else rows)


def _is_unrelated(source: LabelSource, file: str, problem: ParseProblem, rows: Rows) -> bool:
    """Whether a bad file is just another file among the labels: no image expects it."""
    if len(source.files) == 1:
        return False
    if conventions.is_side_file(file):
        is_other_kind = problem.file not in rows.image_index
    else:
        # Valid XML or JSON of another kind is no damaged label. Words in a text file may be one.
        can_tell = source.format.place != "line" or source.image_paths.may_exist()
        is_other_kind = problem.code == FOREIGN and can_tell
    return is_other_kind and not source.image_paths.find(file, file)


def _add_backgrounds(loaded: Loaded) -> None:
    """YOLO gives an empty image no label file."""
    source = loaded.source
    if not loaded.parts or not source.format.is_yolo:
        return
    files = source.unlabelled if source.listed else source.image_paths.without_labels()
    if files:
        images = Images.of([file.rpartition(".")[0] or file for file in files], in_fractions=True)
        images.sources.fill(source)
        images.files[:] = files
        last = loaded.parts[-1]
        last.images = Images.join([last.images, images])
