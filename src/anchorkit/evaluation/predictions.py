"""Another program's detections: COCO's results JSON, YOLO text files, a list or a function."""

from __future__ import annotations

import posixpath
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from anchorkit.configs.syntax.text import ConfigText
from anchorkit.datasets import GroundTruth
from anchorkit.datasets.parsing.fields import Fields
from anchorkit.datasets.parsing.json_files import Record, attributes_of, decode, tuples
from anchorkit.datasets.parsing.numbers import ids
from anchorkit.errors import AnchorkitError, DatasetError, ModelError, Problem, argument
from anchorkit.evaluation.scoring import MATCH_IOU, Found, Labels, overlaps
from anchorkit.files import IMAGE_SUFFIXES
from anchorkit.geometry.arrays import Floats, Ints, to_numpy
from anchorkit.geometry.placement import Resize, resize_scale
from anchorkit.head import Detections
from anchorkit.inference.predictors import Frame, PathLike, Predictor, Thresholds

_FILES_AT_ONCE = 256
_KEYS_TRIED = 500
_MAX_FRACTION = 2
_NAME_FILES = ("classes.txt", "labels.txt")
_YOLO_LINE = "a class number, cx cy w h as fractions, and a confidence"
_ROWS = "`Detections`, or rows of x1, y1, x2, y2, confidence and a whole class id"
_RESULT = "image_id, category_id, a bbox of x, y, width and height, and a score"


class _Final:
    """Detections after NMS, of whose model only what the user says is known."""

    has_candidates = False
    strides: tuple[int, ...] = ()
    class_names: tuple[str, ...] = ()
    input_wh: tuple[int, int] | None = None
    resize: Resize = "letterbox"

    def scale(self, image_wh: tuple[int, int]) -> tuple[float, float] | None:
        if self.input_wh is None:
            return None
        x, y = resize_scale(np.array(image_wh), self.input_wh, self.resize)
        return x, y


@dataclass(eq=False)
class Saved(_Final):
    """The detections of all images. The class ids, also in `names`, are as in the file."""

    found: Found
    names: dict[int, str] = field(default_factory=dict)
    assumptions: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


class Function(_Final, Predictor):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def predict(self, frame: Frame, thresholds: Thresholds) -> Detections:
        # A copy, since the function may draw on the image or resize it.
        given = _detections(self._function(frame.pixels.copy()))
        return replace(given, class_id=_checked(Found.joined([given])).class_id)


class _Result(Record):
    image_id: Any = None
    file_name: Any = None
    category_id: Any = None
    category_name: Any = None
    bbox: Any = None
    score: Any = None


class _Named(Record):
    id: Any = None
    name: Any = None
    file_name: Any = None


class _Dataset(Record):
    """Some tools save their results as a whole dataset, whose annotations have scores."""

    annotations: list[_Result]
    images: Sequence[_Named] = ()
    categories: Sequence[_Named] = ()


def is_saved(path: Path) -> bool:
    if path.is_dir():
        suffixes = {file.suffix.lower() for file in path.iterdir()}
        return not suffixes & {".npy", ".npz"}
    return path.suffix.lower() == ".json"


def read_saved(path: Path, truth: GroundTruth) -> Saved:
    try:
        saved = _yolo_folder(path, truth) if path.is_dir() else _coco_results(path, truth)
    except OSError as error:
        raise AnchorkitError(f"{error.filename}: {error.strerror}") from None
    except DatasetError as error:
        raise AnchorkitError(f"{path}: {error}") from None
    n_silent = len(np.setdiff1d(truth.image_index, saved.found.image))
    if 2 * n_silent > truth.n_images:
        message = f"{n_silent:,} of {truth.n_images:,} images have boxes, but no prediction"
        saved.problems.append(Problem("no_predictions", message, str(path)))
    return saved


def read_names(path: PathLike) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, ConfigText.read(Path(path)).printable.splitlines())))


def listed(images: Sequence[Any], truth: GroundTruth) -> Saved:
    if len(images) != truth.n_images:
        raise AnchorkitError(
            f"there are detections for {len(images):,} images; expected them for each of the "
            f"{truth.n_images:,} in the dataset's `image_names`"
        )
    return Saved(_checked(Found.joined([*map(_detections, images)])))


def _detections(given: Any) -> Detections:
    try:
        if isinstance(given, Mapping):
            columns = [given[key] for key in ("boxes", "scores", "labels")]
        elif hasattr(given, "confidence"):
            columns = [given.xyxy, given.confidence, given.class_id]
        else:
            rows = to_numpy(given) if len(given) else np.empty((0, 6))
            columns = [rows[:, :4], rows[:, 4], rows[:, 5:]]
        xyxy, score, class_id = (np.asarray(to_numpy(column), float) for column in columns)
        n = len(score)
        return Detections(xyxy.reshape(n, 4), score.reshape(n), class_id.reshape(n))  # type: ignore[arg-type]
    except (TypeError, ValueError, LookupError):
        raise ModelError(f"expected {_ROWS}; got {reprlib.repr(given)}") from None


def _checked(found: Found) -> Found:
    if not (usable := _usable(found.class_id, found.xywh.T, found.confidence)).all():
        _, class_id, (x, y, w, h), score = (column[~usable][0] for column in found)
        row = ", ".join(f"{value:g}" for value in (x, y, x + w, y + h, score, class_id))
        raise ModelError(f"expected {_ROWS}; got {row}")
    return found._replace(class_id=found.class_id.astype(np.intp))


def _yolo_folder(folder: Path, truth: GroundTruth) -> Saved:
    files = sorted(
        file
        for file in folder.rglob("[!.]*.[tT][xX][tT]")
        if file.name.lower() not in _NAME_FILES and file.is_file()
    )
    if not files:
        raise DatasetError("expected YOLO text files, or outputs saved as .npy or .npz")
    parts, problems = [], []
    for start in range(0, len(files), _FILES_AT_ONCE):
        fields = Fields([file.read_bytes() for file in files[start : start + _FILES_AT_ONCE]])
        if len(fields.count) and (fields.count == 5).all():
            raise DatasetError("its lines have no confidence; save them with save_conf=True")
        is_good = fields.count == 6
        class_id, *cxcywh, score = values = fields.columns(is_good, 0, 6)
        usable = _usable(class_id, values[1:5], score) & (values[1:5] <= _MAX_FRACTION).all(axis=0)
        is_good[is_good] = usable
        parts.append(np.array([fields.file[is_good] + start, *values[:, usable]]))
        problems += [
            Problem("bad_row", bad.reason, str(files[start + bad.file]), bad.place)  # type: ignore[arg-type]
            for bad in fields.problems(is_good, _YOLO_LINE)
        ]
    file, class_id, *cxcywh, score = np.hstack(parts)
    _refuse_mostly_bad(problems, len(file))
    keys = [file.relative_to(folder).as_posix() for file in files]
    image_of = _by_name(keys, truth)
    problems += _unknown_images(keys, image_of, truth, folder)
    image = image_of[file.astype(np.intp)]
    centre_xy, wh = np.split(np.transpose(cxcywh) * np.tile(truth.image_wh[image], 2), 2, axis=1)
    found = Found(image, class_id.astype(np.intp), np.hstack([centre_xy - wh / 2, wh]), score)
    return Saved(found.only(image >= 0), problems=problems)


def _coco_results(path: Path, truth: GroundTruth) -> Saved:
    decoder = msgspec.json.Decoder(list[_Result] | _Dataset)
    content = decode(path.read_bytes(), decoder, "COCO's results")
    content = _Dataset(content) if isinstance(content, list) else content
    results = content.annotations
    class_id, score = attributes_of(results, "category_id", "score")
    xywh = tuples([result.bbox for result in results], 4)
    usable = _usable(class_id, xywh, score)
    problems = [
        Problem("bad_row", f"detection {i + 1}: expected {_RESULT}; dropped", str(path))
        for i in np.flatnonzero(~usable).tolist()
    ]
    _refuse_mostly_bad(problems, int(usable.sum()))
    names = {int(c.id): str(c.name) for c in content.categories if isinstance(c.id, int) and c.name}
    _, firsts = np.unique(np.where(usable, class_id, -1), return_index=True)
    for i in firsts[usable[firsts]].tolist():
        if results[i].category_name:
            names[int(class_id[i])] = str(results[i].category_name)

    # Results come image by image, so each run of equal keys is looked up once.
    written = [*map(attrgetter("image_id", "file_name"), results)]
    is_first = np.array([a != b for a, b in pairwise([None, *written])], bool)
    keys = [written[i] for i in np.flatnonzero(is_first).tolist()]
    key = (np.cumsum(is_first) - 1)[usable]
    found = Found(key, class_id[usable].astype(np.intp), xywh.T[usable], score[usable])
    image_ids = ids(image_id for image_id, _ in keys)
    listed = {ids([image.id])[0]: image.file_name for image in content.images}
    files = [str(name or listed.get(i) or "") for i, (_, name) in zip(image_ids, keys, strict=True)]
    image_of, assumptions = _images_of(image_ids, files, found, truth)
    shown = [file or image_id for file, image_id in zip(files, image_ids, strict=True)]
    problems += _unknown_images(shown, image_of, truth, path)
    found = found._replace(image=image_of[key]).only(image_of[key] >= 0)
    if _are_corners(found, truth):
        raise DatasetError("its boxes look like two corners; expected x, y, width and height")
    return Saved(found, names, assumptions, problems)


def _usable(class_id: Floats, box: Floats, score: Floats) -> Any:
    is_class = (class_id >= 0) & (class_id < 2**53) & (class_id == np.floor(class_id))
    return is_class & np.isfinite(score) & (np.abs(box) < 1e9).all(axis=0) & (box[-2:] >= 0).all(0)


def _refuse_mostly_bad(problems: Sequence[Problem], n_good: int) -> None:
    if len(problems) > n_good:
        raise AnchorkitError(f"most predictions cannot be read. The first: {problems[0]}")


def _are_corners(found: Found, truth: GroundTruth) -> bool:
    """Whether every "width" is a right edge: beyond the left one, and often out of the image."""
    low, size = np.hsplit(found.xywh, 2)
    if not (size >= low).all():
        return False
    return (low + size > 1.1 * truth.image_wh[found.image]).any(axis=1).sum() > 2 + len(low) / 10


def _images_of(
    image_ids: list[str], files: list[str], found: Found, truth: GroundTruth
) -> tuple[Ints, list[str]]:
    """The image for each key, or -1, by the way of reading them under which boxes are found."""
    own = {image_id: i for i, image_id in enumerate(truth.image_ids) if image_id}
    by_id = np.array([own.get(image_id, -1) for image_id in image_ids], np.intp)
    # YOLOv5 and Ultralytics use the file's stem as the id, whatever the dataset's ids are.
    by_name = _by_name([f or i for f, i in zip(files, image_ids, strict=True)], truth)
    first, second = (by_id, by_name) if own and not any(files) else (by_name, by_id)
    readings = {"": first, "The predictions' images are matched by another key": second}
    numbers = {int(k): i for k, i in own.items() if k.isdecimal()}
    numbers = numbers or dict(enumerate(np.argsort(truth.image_names).tolist()))
    for shift in (0, -1, 1):
        shifted = [numbers.get(int(i) + shift, -1) if i.isdecimal() else -1 for i in image_ids]
        reason = "are off by one" if own else "count the images in the order of their names"
        readings.setdefault(f"The predictions' image ids {reason} ({shift:+})", np.array(shifted))

    labels = Labels.of(truth, range(truth.n_images))
    tops = found.only(found.image % (1 + len(image_ids) // _KEYS_TRIED) == 0).best(1)

    def n_hits(image_of: Ints) -> int:
        moved = tops._replace(image=image_of[tops.image].astype(np.intp))
        pairs = overlaps(labels, moved.only(np.argsort(moved.image)))
        return len({*pairs.detection[pairs.iou >= MATCH_IOU]})

    hits = {reason: n_hits(image_of) for reason, image_of in readings.items()}
    best = max(hits, key=hits.__getitem__)
    if hits[best] > 2 * hits[""] + 2 or (hits[best] and (first < 0).all()):
        return readings[best], [f"{best}; the boxes show it."] * (readings[best] is not second)
    return first, []


def _by_name(files: Iterable[str], truth: GroundTruth) -> Ints:
    """The image with the longest ending of each path in common, or -1 for none or several."""
    owner: dict[str, int] = {}
    for i, name in enumerate(truth.image_names):
        for ending in _endings(name):
            owner[ending] = -1 if ending in owner else i
    images = [next((owner[e] for e in _endings(file) if e in owner), -1) for file in files]
    return np.array(images, np.intp)


def _endings(file: str) -> list[str]:
    """Without the suffix, longest first. The last is the stem as an id, which loses its zeros."""
    # A stem may hold dots, as Roboflow's do.
    base, suffix = posixpath.splitext(file := file.replace("\\", "/"))
    *folders, stem = (base if suffix.lower() in (*IMAGE_SUFFIXES, ".txt") else file).split("/")
    endings = ["/".join([*folders[i:], stem]) for i in range(len(folders) + 1)]
    return [*endings, "#" + stem.lstrip("0")] if stem.isdecimal() else endings


def _unknown_images(
    keys: Sequence[str], image_of: Ints, truth: GroundTruth, path: Path
) -> list[Problem]:
    unknown = [*dict.fromkeys(keys[i] for i in np.flatnonzero(image_of < 0).tolist())]
    if not unknown:
        return []
    message = (
        f"{len(unknown):,} of its images, such as {unknown[0]}, match none or several of the "
        f"dataset's, such as {truth.image_names[0]}. {argument('split')} chooses other images"
    )
    if (image_of < 0).all():
        raise DatasetError(message)
    return [Problem("unknown_image", message, str(path))]
