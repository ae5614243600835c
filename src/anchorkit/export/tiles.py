"""`cut_tiles`: a dataset cut into tiles, in a form that a trainer takes as it is."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, NamedTuple

import numpy as np
import yaml
from PIL import Image, ImageFile, JpegImagePlugin

from anchorkit.datasets import GroundTruth, read_ground_truth
from anchorkit.datasets.cleaning import refuse_problems
from anchorkit.datasets.images import exif_orientation
from anchorkit.datasets.naming import kind
from anchorkit.errors import AnchorkitError, DatasetError, Problem, argument, require_choice
from anchorkit.files import IMAGE_SUFFIXES, AnyPath, Progress
from anchorkit.geometry.arrays import Bools, Floats, Ints
from anchorkit.geometry.boxes import corners
from anchorkit.geometry.placement import Size, size_wh
from anchorkit.geometry.tiles import OVERLAP, Tiling
from anchorkit.inference.images import MAX_PIXELS, large_images, opened, upright
from anchorkit.inference.predictors import in_parallel

# SAHI and Ultralytics' own crops both keep a box of which a tenth is left, and trainers drop sides
# under 2 px. A tile with only such slivers is not written, so they teach little as background.
_MIN_SHARE_LEFT, _MIN_SIDE_PX = 0.1, 2
_EMPTY_PER_FULL_TILE = 0.1
_HELD_OUT = 0.2
_JPEG_QUALITY = 95
_MAX_STEM_CHARS = 48
_YOLO_LINE = "{:.0f} {:.8f} {:.8f} {:.8f} {:.8f}\n"
_COCO_FILE = "annotations/instances_{}.json"
_DRAFT = ".anchorkit-partial"
_LATE_EXIF = (
    "left out: its EXIF orientation follows its pixels, so trainers turn it and browsers do not; "
    "save it without EXIF, the way it was labelled"
)


@dataclass(frozen=True)
class TiledDataset:
    """What `cut_tiles` wrote.

    Attributes:
        data: The file to give the trainer: `data.yaml`, or the training split's COCO JSON.
        validation: The same for the validation split.
        splits: For each split, its numbers of `images` (of the source), `tiles`, `empty_tiles`,
            `whole_images` and `boxes`. Crowds are not counted.
        not_held: The number of the source's boxes that no tile holds whole.
    """

    data: Path
    validation: Path
    tiling: Tiling
    splits: dict[str, dict[str, int]]
    not_held: int
    assumptions: tuple[str, ...]
    problems: tuple[Problem, ...]


class _Piece(NamedTuple):
    """An image to write: a window of the source, and the part of each box that it shows."""

    name: str
    window: tuple[int, int, int, int]
    is_whole: bool
    xyxy: Floats
    class_id: Ints
    crowd: Bools

    @property
    def wh(self) -> tuple[int, int]:
        return self.window[2] - self.window[0], self.window[3] - self.window[1]


class _Split:
    """Some images of a ground truth, and the pieces that they become."""

    def __init__(
        self, truth: GroundTruth, images: list[int], tiling: Tiling | None, names: list[str]
    ) -> None:
        self.truth, self.images, self.tiling = truth, images, tiling
        self.written: list[_Piece] = []
        self.not_held = 0
        # Two classes may have one name, so a number stays wherever its name fits.
        ids = [i if names[i] == n else names.index(n) for i, n in enumerate(truth.class_names)]
        self._class_id = np.take(ids, truth.class_id)
        ends = np.bincount(truth.image_index, minlength=truth.n_images).cumsum()
        self._rows_of = np.split(np.argsort(truth.image_index, kind="stable"), ends[:-1])
        self._crowd = truth.crowd
        self._rng, self._empty_due = np.random.default_rng(0), 1.0

    def pieces(self, image: int, stem: str, input_wh: tuple[int, int] | None) -> list[_Piece]:
        (w, h), rows = self.truth.image_wh[image].tolist(), self._rows_of[image]
        xyxy = np.hstack(corners(*np.hsplit(self.truth.cxcywh[rows], 2)))
        class_id, crowd = self._class_id[rows], self._crowd[rows]
        whole = _Piece(stem, (0, 0, w, h), True, xyxy, class_id, crowd)
        if self.tiling is None or len(windows := self.tiling.windows((w, h))) == 1:
            return [whole]
        self.not_held += int((~self.tiling.holds(xyxy, (w, h)) & ~crowd).sum())
        full, empty = [], []
        for x1, y1, x2, y2 in windows.tolist():
            part = xyxy.clip([x1, y1] * 2, [x2, y2] * 2) - [x1, y1] * 2
            is_kept = _is_enough(part, xyxy, (x2 - x1) * (y2 - y1))
            boxes = part[is_kept], class_id[is_kept], crowd[is_kept]
            piece = _Piece(f"{stem}.x{x1}_y{y1}", (x1, y1, x2, y2), False, *boxes)
            if not piece.crowd.all():
                full.append(piece)
            elif not _sides(part).prod(axis=1).any():
                empty.append(piece)
        # An image without boxes is there as background, so it gives a tile too.
        self._empty_due += _EMPTY_PER_FULL_TILE * len(full) + (len(rows) == 0)
        chosen = self._rng.permutation(len(empty))[: int(self._empty_due)]
        self._empty_due -= len(chosen)
        if input_wh:
            is_seen = _sides(xyxy).min(axis=1) * np.divide(input_wh, (w, h)).min() >= _MIN_SIDE_PX
            boxes = xyxy[is_seen], class_id[is_seen], crowd[is_seen]
            whole = _Piece(stem, whole.window, True, *boxes)
        return [*full, *(empty[i] for i in chosen), *[whole] * self.tiling.whole_image]

    def counts(self) -> dict[str, int]:
        tiles = [piece for piece in self.written if not piece.is_whole]
        return {
            "images": len(self.images),
            "tiles": len(tiles),
            "empty_tiles": sum(len(piece.xyxy) == 0 for piece in tiles),
            "whole_images": len(self.written) - len(tiles),
            "boxes": sum(int((~piece.crowd).sum()) for piece in self.written),
        }


def cut_tiles(
    data: AnyPath | Iterable[AnyPath],
    folder: AnyPath,
    *,
    tile: Size = 640,
    overlap: float = OVERLAP,
    whole: bool = True,
    size: Size | None = None,
    cut_val: bool = False,
    form: Literal["yolo", "coco"] = "yolo",
    split: str | None = None,
    classes: Iterable[str | int] | None = None,
    strict: bool = False,
    progress: Progress | None = None,
    **reading: Any,
) -> TiledDataset:
    """Cuts the training images of a dataset into tiles, and writes them with their labels.

    Args:
        data: The paths that `read_boxes` takes. If they have no validation split, a fifth of the
            images become one.
        folder: A new or empty folder, outside the dataset's.
        tile: A tile's side, or its width and height, in pixels of the image.
        overlap: The share of a tile that its neighbour also covers.
        whole: Also keep each training image whole, for boxes that are larger than a tile.
        size: The model's input. A whole copy beside its tiles then has no labels that would be
            under 2 px in it, which trainers drop.
        cut_val: Cut the validation images too. By default they stay whole.
        form: `"yolo"` for folders with a `data.yaml`, or `"coco"` for COCO's JSON.
        split: The split to train on. It and the other options are those of `read_boxes`.

    Raises:
        AnchorkitError: If the dataset cannot be read, an image is too large or would lose bits, or
            the folder cannot be used. Nothing is left in the folder then.

    Examples:
        >>> ak.cut_tiles("data.yaml", "tiled", tile=640).data  # doctest: +SKIP
        PosixPath('tiled/data.yaml')
    """
    require_choice("form", form, _WRITERS)
    tiling, folder = Tiling.checked(tile, overlap, whole), Path(folder)
    input_wh = None if size is None else size_wh(size)
    given = [data] if isinstance(data, str | os.PathLike) else list(data)

    train = read_ground_truth(given, split=split, for_training=True, progress=progress, **reading)
    val = read_ground_truth(given, progress=progress, **reading)
    if classes is not None:
        # By name, because each split may have other classes, and other numbers for them.
        train = train.only_classes(classes)
        shared = _names_used(train) & _names_used(val)
        val = val.only_classes(shared) if shared else train
    train, val = train.sized_for(None, progress), val.sized_for(None, progress)
    # The reader's note on the splits that it left out would count the validation split among them.
    assumptions = [line for line in train.assumptions if argument("split") not in line]
    if len({*train.splits, *train.image_splits} - {None}) > 2:
        assumptions.append("Only the training and the validation split were written.")

    _check_outside(folder, [*given, *train.label_paths, *val.label_paths], [train, val])
    in_val = set(_identities(val))
    train_images = [i for i, key in enumerate(_identities(train)) if key not in in_val]
    val_images = list(range(val.n_images))
    kinds = np.array([kind(split or "") for split in train.image_splits])
    is_val, is_trained = kinds == "val", ~np.isin(kinds, ["val", "test"])
    if not val.held_out and is_val.any() and is_trained.any():  # each split was given as a path
        train_images, val_images = (np.flatnonzero(each).tolist() for each in (is_trained, is_val))
        val = train
    elif not (val.held_out and train_images):
        n = min(math.ceil(_HELD_OUT * train.n_images), train.n_images - 1)
        order = np.random.default_rng(0).permutation(train.n_images).tolist()
        val, val_images, train_images = train, order[:n], order[n:]
        taken = f"{n:,} of the images were set aside" if n else "the only image is used twice"
        assumptions.append(f"For lack of a validation split, {taken}.")
    elif n := train.n_images - len(train_images):
        assumptions.append(f"Images that both splits list are used only for validation: {n:,}.")
    if form == "yolo" and (train.crowd.any() or val.crowd.any()):
        assumptions.append("YOLO's format has no crowds or ignored regions, so they were left out.")

    names = [*train.class_names]
    names += (Counter(val.class_names) - Counter(names)).elements()
    splits = {"train": _Split(train, train_images, tiling, names)}
    if val_images:
        splits["val"] = _Split(val, val_images, tiling if cut_val else None, names)
    problems = list(dict.fromkeys([*train.problems, *val.problems]))
    write_labels, file = _WRITERS[form]
    with _draft(folder) as draft, large_images(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # about damaged EXIF
        problems += _write_images(splits, input_wh, draft, progress)
        if strict:
            refuse_problems(problems)
        write_labels(splits, names, draft, folder.resolve())
    return TiledDataset(
        data=folder / file.format("train"),
        validation=folder / file.format([*splits][-1]),
        tiling=tiling,
        splits={name: each.counts() for name, each in splits.items()},
        not_held=splits["train"].not_held,
        assumptions=tuple(assumptions),
        problems=tuple(problems),
    )


def _names_used(truth: GroundTruth) -> set[str]:
    return {truth.class_names[i] for i in np.unique(truth.class_id)}


def _identities(truth: GroundTruth) -> list[Hashable]:
    """What shows that two splits list one image: its file, or in an archive its name and boxes."""
    sums = np.bincount(truth.image_index, truth.cxcywh.sum(axis=1), truth.n_images)
    return [
        path.resolve() if (path := truth.image_path(i)) else (name, sums[i])
        for i, name in enumerate(truth.image_names)
    ]


def _sides(xyxy: Floats) -> Floats:
    return xyxy[:, 2:] - xyxy[:, :2]


def _is_enough(part: Floats, xyxy: Floats, tile_area: int) -> Bools:
    """Whether a tile keeps the part of each box. A huge box is measured against the tile."""
    least_area = _MIN_SHARE_LEFT * _sides(xyxy).prod(axis=1).clip(max=tile_area)
    least_wh = _sides(xyxy).clip(max=_MIN_SIDE_PX) * (1 - 1e-6)
    return (_sides(part).prod(axis=1) >= least_area) & (_sides(part) >= least_wh).all(axis=1)


def _check_outside(folder: Path, given: Iterable[AnyPath], truths: Iterable[GroundTruth]) -> None:
    """Trainers search a dataset's folders in depth, so the tiles would become part of it."""
    paths = (truth.image_path(i) for truth in truths for i in range(truth.n_images))
    for source in {*map(Path, given), *(path.parent for path in paths if path)}:
        if folder.resolve().is_relative_to(source.resolve()):
            raise AnchorkitError(f"{folder} is inside the dataset, {source}; name another folder")


@contextmanager
def _draft(folder: Path) -> Iterator[Path]:
    """A hidden folder, whose contents appear in `folder` only once all are written."""
    draft, is_new = folder.resolve() / _DRAFT, not folder.exists()
    if not is_new and (folder.is_file() or {*os.listdir(folder)} - {_DRAFT}):
        raise AnchorkitError(f"{folder} is not empty; name a new folder")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        yield draft
        # What a trainer is given comes last: data.yaml, or the annotations.
        for path in sorted(draft.iterdir(), key=lambda path: path.name < "images"):
            path.rename(folder / path.name)
        draft.rmdir()
    except BaseException as error:
        shutil.rmtree(draft.parent if is_new else draft, ignore_errors=True)
        if isinstance(error, OSError):
            raise AnchorkitError(f"{folder}: cannot be written: {error.strerror}") from None
        raise


def _write_images(
    splits: dict[str, _Split],
    input_wh: tuple[int, int] | None,
    draft: Path,
    progress: Progress | None,
) -> list[Problem]:
    problems: list[Problem] = []
    stems: set[str] = set()
    done, total = count(1), sum(len(split.images) for split in splits.values())

    def jobs(split: _Split, place: Path) -> Iterator[Callable[[], list[_Piece] | Problem]]:
        for i, file in split.truth.read_images(split.images):
            if isinstance(file, Problem):
                problems.append(file)
                continue
            name, labelled_wh = split.truth.image_names[i], tuple(split.truth.image_wh[i])
            pieces = split.pieces(i, _new_stem(name, stems), input_wh)
            yield partial(_cut, file, name, labelled_wh, pieces, place)

    for name, split in splits.items():
        (place := draft / "images" / name).mkdir(parents=True)
        for pieces in in_parallel(lambda job: job(), jobs(split, place)):
            if isinstance(pieces, Problem):
                problems.append(pieces)
            else:
                split.written += pieces
            if progress:
                progress(next(done), total)
        if not split.written:
            why = problems[-1] if problems else "its tiles would hold only slivers or crowds"
            raise DatasetError(f"no image of the {name} split can be written: {why}")
    return problems


def _new_stem(name: str, taken: set[str]) -> str:
    """Without dots or slashes, so it stays in its folder and is never the name of a tile."""
    path = PureWindowsPath(name)
    stem = path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name
    stem = re.sub(r"[^\w-]", "_", stem)[:_MAX_STEM_CHARS] or "image"
    numbered = (f"{stem}-{n}" for n in count(len(taken)))
    stem = next(each for each in chain([stem], numbered) if each.casefold() not in taken)
    taken.add(stem.casefold())
    return stem


def _cut(
    file: bytes, name: str, labelled_wh: tuple[int, ...], pieces: list[_Piece], place: Path
) -> list[_Piece] | Problem:
    """Writes the pieces of one image, and gives them with their file names."""
    try:
        image: Image.Image = (header := opened(file))
        _check_depth(header, name)
        is_jpeg = isinstance(image, JpegImagePlugin.JpegImageFile)
        sampling = JpegImagePlugin.get_sampling(image) if is_jpeg else -1
        in_header = exif_orientation(image)
        if image.format == "PNG":
            image.load()  # its EXIF may come after its pixels
        if (orientation := exif_orientation(image)) != in_header and image.size == labelled_wh:
            return Problem("unreadable_file", _LATE_EXIF, name)
        is_copied = image.format in ("JPEG", "PNG") and orientation == 1
        if not (is_copied and all(piece.is_whole for piece in pieces)):
            image = _as_labelled(image, labelled_wh, orientation)
    except Image.DecompressionBombError:
        raise DatasetError(f"{name}: over {MAX_PIXELS:,} pixels; split the image first") from None
    except (OSError, ValueError, SyntaxError) as error:
        return Problem("unreadable_file", f"not an image that can be read ({error})", name)
    if image.size != labelled_wh:
        sizes = "the labels are for {}x{}, but the image is {}x{}".format(*labelled_wh, *image.size)
        return Problem("size_mismatch", f"{sizes}; it was left out", name)
    pieces = [each._replace(name=each.name + (".jpg" if is_jpeg else ".png")) for each in pieces]
    for piece in pieces:
        if piece.is_whole and is_copied:
            (place / piece.name).write_bytes(file)
        else:
            # Each format takes its own options. PNG's higher levels cost far more than they save.
            image.crop(piece.window).save(
                place / piece.name, quality=_JPEG_QUALITY, subsampling=sampling, compress_level=1
            )
    return pieces


def _as_labelled(image: Image.Image, labelled_wh: tuple[int, ...], orientation: int) -> Image.Image:
    """Upright, unless the labels' size shows that their tool ignored the EXIF orientation."""
    if orientation > 4 and image.size == labelled_wh != labelled_wh[::-1]:
        image.load()
    else:
        image = upright(image)
    if image.mode.startswith("I"):
        return image if image.mode == "I;16" else Image.fromarray(np.asarray(image, np.uint16))
    return image if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else image.convert("RGB")


def _check_depth(image: ImageFile.ImageFile, name: str) -> None:
    """Pillow opens 16-bit colour as 8 bits without a word, and PNG has no 32 bits."""
    decoder, stored = (image.tile[0][0], str(image.tile[0][3])) if image.tile else ("", "")
    is_deep = re.search(r", (?!255)\d{3,}" if "ppm" in decoder else ";16[BLN]", stored)
    is_wide = image.mode == "F" or re.search(";(32|16[BLN]?S)", stored)
    if is_wide or (is_deep and not image.mode.startswith("I")):
        raise DatasetError(
            f"{name}: tiles can have 8 bits a channel, or 16 in greyscale, and this image has "
            "more; convert the images first"
        )


def _write_yolo(splits: dict[str, _Split], names: list[str], draft: Path, home: Path) -> None:
    for name, split in splits.items():
        (place := draft / "labels" / name).mkdir(parents=True)
        for piece in split.written:
            wh = _sides(piece.xyxy)
            cxcywh = np.hstack([piece.xyxy[:, :2] + wh / 2, wh]) / (piece.wh * 2)
            rows = np.column_stack([piece.class_id, cxcywh])[~piece.crowd]
            text = "".join(_YOLO_LINE.format(*row) for row in rows.tolist())
            (place / piece.name).with_suffix(".txt").write_text(text, "utf-8")
    # YOLOv5 and v7 would take a relative path from their own folder. Trainers insist on a val.
    paths = {
        key: str(home / "images" / (key if key in splits else "train")) for key in ("train", "val")
    }
    description = yaml.safe_dump({**paths, "nc": len(names), "names": names}, sort_keys=False)
    (draft / "data.yaml").write_text(description, "utf-8")


def _write_coco(splits: dict[str, _Split], names: list[str], draft: Path, home: Path) -> None:
    own = {i: int(n) for n, i in splits["train"].truth.category_ids.items() if n.isdecimal()}
    unused = count(max(own.values(), default=0) + 1)
    ids = [own[i] if i in own else next(unused) for i in range(len(names))]
    categories = [{"id": number, "name": name} for number, name in zip(ids, names, strict=True)]
    (draft / "annotations").mkdir()
    for split_name, split in splits.items():
        images, boxes = [], list[dict[str, Any]]()
        for image_id, piece in enumerate(split.written, 1):
            w, h = piece.wh
            images.append({"id": image_id, "file_name": piece.name, "width": w, "height": h})
            xywh = np.hstack([piece.xyxy[:, :2], _sides(piece.xyxy)]).round(4).tolist()
            for bbox, i, crowd in zip(xywh, piece.class_id, piece.crowd, strict=True):
                box = {"id": len(boxes) + 1, "image_id": image_id, "category_id": ids[i]}
                boxes.append(box | {"bbox": bbox, "area": bbox[2] * bbox[3], "iscrowd": int(crowd)})
        # pycocotools needs the key info to score results.
        whole = {"info": {}, "images": images, "annotations": boxes, "categories": categories}
        (draft / _COCO_FILE.format(split_name)).write_text(json.dumps(whole), "utf-8")


_WRITERS = {"yolo": (_write_yolo, "data.yaml"), "coco": (_write_coco, _COCO_FILE)}
