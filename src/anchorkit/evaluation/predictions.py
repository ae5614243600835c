"""Another program's detections: COCO's results JSON, YOLO text files, a list or a function."""

from __future__ import annotations

import posixpath
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from anchorkit.datasets import GroundTruth
from anchorkit.datasets.fields import Fields
from anchorkit.datasets.formats.json_files import Record, attributes_of, decode
from anchorkit.datasets.parsing import ids
from anchorkit.errors import AnchorkitError, DatasetError, ModelError, Problem, argument
from anchorkit.evaluation.scoring import MATCH_IOU, Found, Labels, overlaps
from anchorkit.files import IMAGE_SUFFIXES
from anchorkit.geometry.arrays import Bools, Ints, to_numpy
from anchorkit.geometry.placement import Resize, resize_scale, size_wh
from anchorkit.head import Detections
from anchorkit.inference.decoder import DecodeOptions, read_names
from anchorkit.inference.predictors import Frame, Predictor, Thresholds

_FILES_AT_ONCE, _DETECTIONS_TRIED = 256, 1000
_LINE = "a class number, cx cy w h as fractions, and a confidence (save_conf=True)"
_RESULT = "numbers for category_id, score, and a bbox of x, y, width and height"
_ROWS = "`Detections`, or rows of x1, y1, x2, y2, confidence and a whole class id"


class Final(Predictor):
    """Detections after NMS, from a function, or else `found` already for the whole dataset.

    Of their model, only what the user says is known. `names` are those that a file gives its ids.
    """

    found: Found | None = None

    def __init__(self, given: Any, truth: GroundTruth, said: DecodeOptions) -> None:
        self.input_wh = None if said.size is None else size_wh(said.size)
        self.resize: Resize = said.resize or "letterbox"
        self.class_names = () if said.names is None else read_names(said.names)
        self.names: dict[int, str] = {}
        self.needs_pixels = callable(given)
        if callable(given):
            self._function = given
        elif isinstance(given, Path):
            try:
                self.found = (self._yolo if given.is_dir() else self._coco)(given, truth)
            except (OSError, DatasetError) as error:
                raise AnchorkitError(f"{given}: {getattr(error, 'strerror', error)}") from None
        elif isinstance(given, Sequence) and len(given) == truth.n_images:
            self.found = _checked(Found.joined([*map(_detections, given)]))
        else:
            raise AnchorkitError(
                "expected a model's path, a function, or a list of detections for each of the "
                f"dataset's {truth.n_images:,} `image_names`"
            )

    def predict(self, frame: Frame, thresholds: Thresholds) -> Detections:
        # A copy, since the function may draw on the image or resize it.
        given = _detections(self._function(frame.pixels.copy()))
        return Detections(given.xyxy, given.confidence, _checked(Found.joined([given])).class_id)

    def scale(self, image_wh: tuple[int, int]) -> Any:
        return self.input_wh and tuple(resize_scale(np.array(image_wh), self.input_wh, self.resize))

    def _yolo(self, folder: Path, truth: GroundTruth) -> Found:
        files = sorted({*folder.rglob("[!.]*.[tT][xX][tT]")} - {*folder.rglob("classes.txt")})
        if not files:
            raise DatasetError("expected YOLO text files, or outputs saved as .npy or .npz")
        parts, bad_rows = [], []
        for start in range(0, len(files), _FILES_AT_ONCE):
            fields = Fields([file.read_bytes() for file in files[start : start + _FILES_AT_ONCE]])
            is_good = fields.count == 6
            values = fields.columns(is_good, 0, 6)
            part = Found(fields.file[is_good] + start, values[0], values[1:5].T, values[5])
            is_good[is_good] = usable = _usable(part) & (values[1:5] < 2).all(axis=0)
            parts.append(part.only(usable))
            for _, reason, file, line in fields.problems(is_good, _LINE):
                bad_rows.append(Problem("bad_row", reason, str(files[start + file]), line))  # type: ignore[arg-type]
        keys = [file.relative_to(folder).as_posix() for file in files]
        found = Found._make(map(np.concatenate, zip(*parts, strict=True)))
        image_of, first_of = _by_name(keys, truth), dict[int, str]()
        for key, image in zip(keys, image_of.tolist(), strict=True):
            if image >= 0 and first_of.setdefault(image, key) != key:
                raise DatasetError(f"{first_of[image]} and {key} are for one image; name one run")
        found = self._in_dataset(found, bad_rows, keys, image_of, truth)
        found.xywh[:, :2] -= found.xywh[:, 2:] / 2
        return found._replace(xywh=found.xywh * np.tile(truth.image_wh[found.image], 2))

    def _coco(self, path: Path, truth: GroundTruth) -> Found:
        results = decode(path.read_bytes(), msgspec.json.Decoder(list[_Result]), "COCO's results")
        values = attributes_of(results, "category_id", "score", *(f"bbox.{c}" for c in "xywh"))
        # Ultralytics gives file names, beside ids that need not be the dataset's.
        has_files = bool(results and results[0].file_name)
        written = [*map(attrgetter("file_name" if has_files else "image_id"), results)]
        key_of = {each: i for i, each in enumerate(dict.fromkeys(written))}
        key = np.fromiter(map(key_of.get, written), np.intp)
        found = Found(key, values[0], values[2:].T, values[1])
        usable = _usable(found)
        bad_rows = [
            Problem("bad_row", f"detection {i + 1}: expected {_RESULT}", str(path))
            for i in np.flatnonzero(~usable).tolist()
        ]
        if results and results[0].category_name:  # as in SAHI's files
            self.names = {
                int(values[0, i]): str(results[i].category_name) for i in usable.nonzero()[0]
            }
        keys, own = ids(key_of), {image_id: i for i, image_id in enumerate(truth.image_ids)}
        by_id = np.array([-1 if has_files else own.get(key, -1) for key in keys], np.intp)
        # YOLOv5 writes the file's stem as the id, whatever the dataset's ids are.
        by_name, found = _by_name(keys, truth), found.only(usable)
        ways = sorted([by_id, by_name], key=lambda images: -(images >= 0).sum())
        if ((by_id != by_name) & (by_id >= 0) & (by_name >= 0)).any():
            ways.sort(key=partial(_n_hits, found, truth), reverse=True)
        return self._in_dataset(found, bad_rows, keys, ways[0], truth)

    def _in_dataset(
        self, found: Found, bad: list[Problem], keys: list[str], image_of: Ints, truth: GroundTruth
    ) -> Found:
        """`found.image` indexes the file's `keys`, whose images are `image_of`, or -1."""
        if len(bad) > len(found.image):
            raise AnchorkitError(f"most predictions cannot be read. The first: {bad[0]}")
        if len(unknown := np.flatnonzero(image_of < 0)):
            message = (
                f"{len(unknown):,} images of the predictions, such as {keys[unknown[0]]}, match "
                f"none or several of the dataset's, such as {truth.image_names[0]}; their ids may "
                f"be shifted, or of another {argument('split')}"
            )
            if len(unknown) == len(keys):
                raise DatasetError(message)
            bad.append(Problem("unknown_image", message))
        self.problems, image = tuple(bad), image_of[found.image]
        return found._replace(image=image, class_id=found.class_id.astype(np.intp)).only(image >= 0)


class _Box(Record, array_like=True, forbid_unknown_fields=True):
    x: Any
    y: Any
    w: Any
    h: Any


class _Result(Record):
    bbox: _Box
    score: Any
    category_id: Any
    category_name: Any = None
    image_id: int | float | str | None = None
    file_name: str | None = None


def holds_predictions(path: Path) -> bool:
    if path.is_dir():
        return not any(path.rglob("*.[nN][pP][yYzZ]"))
    return path.suffix.lower() == ".json"


def _detections(given: Any) -> Detections:
    try:
        if isinstance(given, Mapping):
            columns = [given[key] for key in ("boxes", "scores", "labels")]
        elif hasattr(given, "confidence"):
            columns = [given.xyxy, given.confidence, given.class_id]
        else:
            rows = to_numpy(given) if len(given) else np.empty((0, 6))
            columns = [rows[:, :4], rows[:, 4], rows[:, 5:]]
        # Copies, since a runtime may write the next image's outputs into the same memory.
        xyxy, score, class_id = (np.array(to_numpy(column), float) for column in columns)
        return Detections(xyxy.reshape(len(score), 4), score.ravel(), class_id.reshape(len(score)))
    except (TypeError, ValueError, LookupError):
        raise ModelError(f"expected {_ROWS}; got {reprlib.repr(given)}") from None


def _checked(found: Found) -> Found:
    if not _usable(found).all():
        raise ModelError(f"expected {_ROWS}; some are NaN, negative or have swapped corners")
    return found._replace(class_id=found.class_id.astype(np.intp))


def _usable(found: Found) -> Bools:
    class_id, (x, y, w, h) = found.class_id, found.xywh.T
    is_class = (class_id >= 0) & (class_id < 2**53) & (class_id == np.floor(class_id))
    is_box = (w >= 0) & (h >= 0) & (abs(x) + abs(y) + abs(w) + abs(h) < 1e9)
    return is_class & is_box & np.isfinite(found.confidence)


def _n_hits(found: Found, truth: GroundTruth, image_of: Ints) -> int:
    """How many of some confident detections fit a box, if their keys stand for these images."""
    some = found.only(np.argsort(-found.confidence)[:_DETECTIONS_TRIED])
    some = some._replace(image=image_of[some.image])
    images = range(truth.n_images)
    some = some.only(some.image >= 0).of_images(images, truth.n_images)
    return int((overlaps(Labels.of(truth, images), some).iou >= MATCH_IOU).sum())


def _by_name(files: Iterable[str], truth: GroundTruth) -> Ints:
    """For each, the image whose path shares its longest ending, or -1 for none or several."""
    owner: dict[str, int] = {}
    for i, name in enumerate(truth.image_names):
        for ending in _endings(name):
            owner[ending] = -1 if ending in owner else i
    images = [next((owner[e] for e in _endings(file) if e in owner), -1) for file in files]
    return np.array(images, np.intp)


def _endings(file: str) -> list[str]:
    """Without the suffix, longest first. The last is the stem as an id, which loses its zeros."""
    base, suffix = posixpath.splitext(file := file.replace("\\", "/"))
    # A bare stem may hold dots, as Roboflow's do.
    *folders, stem = (base if suffix.lower() in (*IMAGE_SUFFIXES, ".txt") else file).split("/")
    endings = ["/".join([*folders[i:], stem]) for i in range(len(folders) + 1)]
    return [*endings, "#" + stem.lstrip("0")] if stem.isdecimal() else endings
