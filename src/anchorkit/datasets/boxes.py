"""The cleaned boxes of a dataset, as columns."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import TypeVar, get_args

import numpy as np
from numpy.typing import ArrayLike

from anchorkit.datasets.cleaning import (
    DECIMALS,
    MAX_FRACTION,
    clean,
    look_like_fractions,
    refuse_other_convention,
    refuse_problems,
    sample_of,
)
from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing import from_centres
from anchorkit.datasets.quirks import LabelQuirk, find_quirks
from anchorkit.datasets.rows import Classes, Rows
from anchorkit.errors import DatasetError, Problem, argument, require_choice, require_type
from anchorkit.files import CLASS_ID, Progress
from anchorkit.geometry.arrays import Bools, Floats, Ints, to_numpy
from anchorkit.geometry.placement import MAX_SIDE_PX, Resize, Size, resize_scale, size_wh

_Array = TypeVar("_Array", bound=np.ndarray)
_Self = TypeVar("_Self", bound="Boxes")

_MOST_IMAGES = 100_000_000
_MOST_UNUSED_SIZES = 10


@dataclass(frozen=True, eq=False, repr=False)
class Boxes:
    """The ground truth of a dataset. Make one with `read_boxes` or `Boxes.from_arrays`.

    Every box has a positive area and lies inside its image. Every array is in the same order, and
    `len(boxes)` never changes. Image headers are opened when a result first needs them. If a needed
    size is unknown, that raises `DatasetError`; `sized_for` leaves such images out instead.

    Examples:
        >>> boxes = ak.Boxes.from_arrays([[100, 80, 40, 20]], image_wh=(1280, 720))
        >>> len(boxes), boxes.wh.tolist()
        (1, [[40.0, 20.0]])
    """

    format: str
    """The format of the labels, such as `"yolo"`. Several are joined by `+`."""
    assumptions: tuple[str, ...]
    """Sentences for the user: which split was read, what was left out, and so on."""
    _rows: Rows
    _problems: tuple[tuple[Problem, int | None], ...]
    """Each with the class of its box, if it is about one box."""
    _default_wh: tuple[int, int] | None = None
    _strict: bool = False

    @classmethod
    def from_arrays(
        cls,
        cxcywh_px: ArrayLike,
        *,
        image_wh: ArrayLike,
        image_index: ArrayLike | None = None,
        class_id: ArrayLike | None = None,
        class_names: Sequence[str] | None = None,
    ) -> Boxes:
        """Makes boxes from arrays or tensors, and cleans them like those of a file.

        Args:
            cxcywh_px: (n, 4) centre and size in pixels. A box with a masked value is left out.
            image_wh: One (width, height) for all images, or (n_images, 2): not one for each box.
            image_index: (n,) the image of each box. By default each box has its own image.
            class_id: (n,) the class of each box. By default all are of class 0.
            class_names: The name of each class. By default a class is named by its number.

        Returns:
            The usable boxes. The arguments are copied, and never changed.

        Raises:
            DatasetError: If shapes or values are wrong, if most boxes are unusable, or if the boxes
                look like fractions or corners.

        Examples:
            >>> boxes = ak.Boxes.from_arrays([[100, 80, 40, 20], [5, 5, 0, 9]], image_wh=(640, 480))
            >>> len(boxes), boxes.problems[0].code
            (1, 'zero_area')
        """
        rows = _rows_from_arrays(cxcywh_px, image_wh, image_index, class_id, class_names)
        rows, problems = clean(rows, np.ones(len(rows), bool), [], "cxcywh_px")
        return cls("arrays", (), rows, tuple(problems))

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return (
            f"Boxes({self.format}: {len(self):,} boxes, {self.n_images:,} images, "
            f"{len(self.class_names):,} classes, {len(self.problems):,} problems)"
        )

    @cached_property
    def problems(self) -> tuple[Problem, ...]:
        """What was repaired or dropped, with file and line."""
        return tuple(problem for problem, _ in self._problems)

    @cached_property
    def label_quirks(self) -> tuple[LabelQuirk, ...]:
        """Where YOLOv5 or YOLOv7 would skip or misread a YOLO label file; empty for other formats.

        There is one entry for each file and kind, whichever classes were chosen.
        """
        return tuple(find_quirks(self._rows.images))

    @property
    def n_images(self) -> int:
        """The number of images, with or without boxes."""
        return len(self._rows.images)

    @cached_property
    def class_id(self) -> Ints:
        """(n,) indices into `class_names`. In YOLO and keras labels, the numbers as written."""
        return _read_only(self._rows.classes.ids.astype(np.intp, copy=False))

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        """Every class, also those without boxes. A class with no name is named by its number."""
        return tuple(self._rows.classes.names)

    @cached_property
    def image_index(self) -> Ints:
        """(n,) indices into `image_names`."""
        return _read_only(self._rows.image_index.astype(np.intp, copy=False))

    @cached_property
    def image_names(self) -> tuple[str, ...]:
        """Every image, also those without boxes, as the labels call it."""
        return tuple(self._rows.images.names)

    @cached_property
    def image_wh(self) -> Ints:
        """(n_images, 2) pixels. An image without boxes whose size is unknown gets (0, 0)."""
        images = self._rows.images
        images.measure(np.ones(len(images), bool), self._default_wh)
        self._require_sizes(self._has_boxes)
        return _read_only(np.nan_to_num(images.wh).round().astype(np.int64))

    @cached_property
    def wh(self) -> Floats:
        """(n, 2) width and height in pixels of the original image."""
        in_pixels = not self._rows.images.in_fractions.any()
        return _read_only(self._wh_as_labelled() if in_pixels else self.wh_at(1, "none"))

    @cached_property
    def cxcywh(self) -> Floats:
        """(n, 4) centre and size in pixels of the original image."""
        return _read_only(self.cxcywh_at(1, "none"))

    def wh_at(self, size: Size, resize: Resize = "letterbox") -> Floats:
        """The sizes of the boxes as the network sees them.

        Args:
            size: The network's input: one side, `(width, height)`, or text such as `"640x384"`.
            resize: `"letterbox"` keeps the aspect and pads, `"stretch"` fills the input, and
                `"none"` leaves the image as it is.

        Returns:
            (n, 2) width and height in input pixels.

        Raises:
            DatasetError: If the size of an image is needed and unknown.

        Examples:
            >>> boxes = ak.Boxes.from_arrays([[100, 80, 40, 20]], image_wh=(1280, 720))
            >>> boxes.wh_at(640).tolist()
            [[20.0, 10.0]]
        """
        scale, _ = self._to_input(size, resize)
        return self._wh_as_labelled() * scale.take(self._rows.image_index, axis=0)

    def cxcywh_at(self, size: Size, resize: Resize = "letterbox") -> Floats:
        """The boxes as the network sees them. A letterboxed image lies in the middle.

        Args:
            size: The network's input: one side, `(width, height)`, or text such as `"640x384"`.
            resize: `"letterbox"` keeps the aspect and pads, `"stretch"` fills the input, and
                `"none"` leaves the image as it is.

        Returns:
            (n, 4) centre and size in input pixels.

        Raises:
            DatasetError: If the size of an image is needed and unknown.

        Examples:
            >>> boxes = ak.Boxes.from_arrays([[100, 80, 40, 20]], image_wh=(1280, 720))
            >>> boxes.cxcywh_at(640).tolist()
            [[50.0, 180.0, 20.0, 10.0]]
        """
        scale, padding = self._to_input(size, resize)
        corners, index = self._rows.corners, self._rows.image_index
        centres = (corners[:2] + corners[2:]).T / 2 * scale[index] + padding[index]
        return np.hstack([centres, self.wh_at(size, resize)])

    def image_path(self, i: int) -> Path | None:
        """Finds the file of an image.

        Args:
            i: An index into `image_names`.

        Returns:
            The path, or None if the file is missing or lies inside an archive.

        Examples:
            >>> ak.read_boxes("demo/labels").image_path(0) is None  # the demo has no images
            True
        """
        require_type("i", i, Integral, "the index of an image")
        images = self._rows.images
        path = images.path(i)
        return Path(path) if path is not None and images.sources[i].tree.on_disk else None

    def only_classes(self: _Self, classes: str | int | Iterable[str | int]) -> _Self:
        """Keeps the boxes of some classes, as `read_boxes(classes=...)` does.

        Args:
            classes: Names, or the dataset's own numbers.

        Returns:
            New boxes, with the same images and `class_names`. The problems of other classes' boxes
            are left out.

        Raises:
            DatasetError: If there is no such class, or it has no boxes.

        Examples:
            >>> cxcywh, names = [[50, 50, 40, 20], [50, 50, 8, 8]], ["car", "sign"]
            >>> boxes = ak.Boxes.from_arrays(
            ...     cxcywh, image_wh=(200, 100), class_id=[0, 1], class_names=names
            ... )
            >>> boxes.only_classes("sign").wh.tolist()
            [[8.0, 8.0]]
        """
        ids = self._rows.classes.find(classes)
        rows = self._rows.only(np.isin(self._rows.classes.ids, ids))
        if not len(rows):
            raise DatasetError(f"no usable box is left by {argument('classes')}")
        problems = tuple(pair for pair in self._problems if pair[1] is None or pair[1] in ids)
        return replace(self, _rows=rows, _problems=problems)

    def needs_image_sizes(self, resize: Resize) -> bool:
        """Whether `wh_at` needs the size of every image with boxes, for this way of resizing."""
        return bool(self._needs_size(resize)[self._has_boxes].all())

    def sized_for(self: _Self, resize: Resize | None, progress: Progress | None = None) -> _Self:
        """Leaves out the few images whose size `resize` needs and that is unknown.

        Args:
            resize: `"letterbox"`, `"stretch"` or `"none"`. With None, every size is needed.
            progress: Called as `progress(done, total)` while many headers are read.

        Returns:
            Boxes whose `wh_at` works with this `resize`. Each image left out becomes a problem.

        Raises:
            DatasetError: If those images hold most boxes, or the dataset was read with `strict`.

        Examples:
            >>> ak.read_boxes("demo/labels").sized_for("letterbox").problems
            ()
        """
        images = self._rows.images
        needed = self._needs_size(resize) if resize is not None else self._has_boxes
        images.measure(needed, self._default_wh, progress)
        lacking = needed & ~images.has_size()
        if not lacking.any():
            return self
        rows = self._rows.only_images(~lacking)
        if 2 * len(rows) < len(self):
            self._require_sizes(needed, may_resize=resize is not None)
        problems = [
            images.problem(i, "no_image_size", f"{images.unsized[i]}; its boxes were dropped")
            for i in np.flatnonzero(lacking).tolist()
        ]
        if self._strict:
            refuse_problems(problems)
        return replace(
            self, _rows=rows, _problems=(*self._problems, *((p, None) for p in problems))
        )

    @cached_property
    def _has_boxes(self) -> Bools:
        return self._rows.boxes_per_image() > 0

    def _needs_size(self, resize: Resize) -> Bools:
        require_choice("resize", resize, get_args(Resize))
        in_fractions = self._rows.images.in_fractions
        return self._has_boxes & np.where(in_fractions, resize != "stretch", resize != "none")

    def _wh_as_labelled(self) -> Floats:
        corners = self._rows.corners
        return np.ascontiguousarray((corners[2:] - corners[:2]).round(DECIMALS).T)

    def _to_input(self, size: Size, resize: Resize) -> tuple[Floats, Floats]:
        """Per image: input pixels to one unit of its labels, and the padding left and above."""
        images, input_wh = self._rows.images, size_wh(size)
        needed = self._needs_size(resize)
        self._require_sizes(needed)
        # A size that is not needed cancels out, so 1 may stand for it.
        image_wh = np.where(needed[:, None], images.wh, 1.0)
        scale = resize_scale(image_wh, input_wh, resize)
        resized_wh = image_wh * scale
        padding = (input_wh - resized_wh) / 2 * (resize == "letterbox")
        return np.where(images.in_fractions[:, None], resized_wh, scale), padding

    def _require_sizes(self, needed: Bools, *, may_resize: bool = True) -> None:
        images = self._rows.images
        images.measure(needed, self._default_wh)
        lacking = np.flatnonzero(needed & ~images.has_size())
        if not len(lacking):
            return
        first = int(lacking[0])
        stretch, none = argument("resize", "stretch"), argument("resize", "none")
        advice = (
            f", or use {stretch}, which needs no sizes for labels in fractions"
            if images.in_fractions[first]
            else f", or use {none}: for labels in pixels even {stretch} needs sizes"
        )
        if 2 * len(lacking) <= np.count_nonzero(needed):
            advice += ". In Python, boxes.sized_for(resize) leaves these images out"
        raise DatasetError(
            f"the size of {len(lacking):,} of {len(images):,} images is unknown. The first: "
            f"{images.problem(first, 'no_image_size', images.unsized[first])}. Put the images "
            f"with the labels, or give their size with {argument('image_size', 'WxH')}"
            f"{advice * may_resize}"
        )


def _read_only(array: _Array) -> _Array:
    array.flags.writeable = False
    return array


def _rows_from_arrays(
    cxcywh_px: ArrayLike,
    image_wh: ArrayLike,
    image_index: ArrayLike | None,
    class_id: ArrayLike | None,
    class_names: Sequence[str] | None,
) -> Rows:
    """Checks and copies the arguments of `Boxes.from_arrays`."""
    boxes, sizes = _floats(cxcywh_px, "cxcywh_px"), _floats(image_wh, "image_wh")
    if boxes.ndim != 2 or boxes.shape[1] != 4 or not len(boxes):
        raise DatasetError(f"cxcywh_px has shape {boxes.shape}; expected (n, 4) with n >= 1")
    if sizes.ndim not in (1, 2) or sizes.shape[-1] != 2:
        raise DatasetError(f"image_wh has shape {sizes.shape}; expected (2,) or (n_images, 2)")
    if not ((sizes >= 1) & (sizes <= MAX_SIDE_PX)).all():
        raise DatasetError(f"image_wh must hold pixels from 1 to {MAX_SIDE_PX:,}")

    n = len(boxes)
    index: Ints
    if image_index is None:
        if sizes.ndim == 2 and len(sizes) not in (1, n):
            raise DatasetError(f"{n} boxes lie in {len(sizes)} images; image_index must say where")
        index, n_images = np.arange(n), n
    else:
        index = _indices(image_index, "image_index", n, len(sizes) if sizes.ndim == 2 else None)
        n_images = len(sizes) if sizes.ndim == 2 else int(index.max()) + 1
    if isinstance(class_names, str | Mapping) or not isinstance(class_names, Collection | None):
        raise DatasetError(f"class_names is a {type(class_names).__name__}; expected a list")
    names = [] if class_names is None else [*class_names]
    ids: Ints = np.zeros(n, np.intp)
    if class_id is not None:
        ids = _indices(class_id, "class_id", n, len(names) or CLASS_ID + 1)
    images = Images.of([*map(str, range(n_images))], np.broadcast_to(sizes, (n_images, 2)))
    rows = Rows(from_centres(boxes.T), Classes.numbered(ids, names), index, np.arange(n), images)

    unmasked = np.ones(n, bool)
    for values in (cxcywh_px, image_index, class_id):
        if isinstance(values, np.ma.MaskedArray):
            unmasked &= ~np.ma.getmaskarray(values).reshape(n, -1).any(axis=1)
    if not unmasked.any():
        raise DatasetError("every box is masked")
    if image_index is not None and sizes.shape == (n, 2):
        _refuse_a_size_per_box(sizes[unmasked], sizes[index[unmasked]], index[unmasked])
    rows = rows.only_images(unmasked) if image_index is None else rows.only(unmasked)
    if sizes.max() > MAX_FRACTION and look_like_fractions(rows.corners):
        raise DatasetError(
            "every value of cxcywh_px is about 1 or less, like a fraction of the image; expected "
            "pixels. Multiply them by the image's width and height"
        )
    at = sample_of(0, len(rows))
    extent = rows.images.extent(rows.image_index[at])
    refuse_other_convention(rows.corners[:, at], extent, "cxcywh", "cxcywh_px")
    return rows


def _refuse_a_size_per_box(by_box: Floats, by_image: Floats, index: Ints) -> None:
    """`image_wh` has as many rows as there are boxes. Each box's size is given in both readings."""
    _, first, image = np.unique(index, return_index=True, return_inverse=True)
    if len(first) == len(index) or (by_box != by_box[first][image]).any():
        return  # no image has two boxes, or the boxes of one image would disagree about its size
    if (by_box != by_image).any() or len(index) - index.max() > _MOST_UNUSED_SIZES:
        raise DatasetError(
            "image_wh seems to have one row for each box; with image_index, expected one row for "
            "each image, so that image_wh[image_index] is the size of each box's image"
        )


def _floats(values: ArrayLike, name: str) -> Floats:
    """A masked value becomes 0, whatever lies under the mask."""
    try:
        plain = values.filled(0) if isinstance(values, np.ma.MaskedArray) else to_numpy(values)
        return np.asarray(plain, np.float64)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise DatasetError(f"{name} is not an array of numbers: {error}") from None


def _indices(values: ArrayLike, name: str, n: int, count: int | None) -> Ints:
    array, count = _floats(values, name), _MOST_IMAGES if count is None else count
    if array.shape != (n,):
        raise DatasetError(f"{name} has shape {array.shape}; expected ({n},), one per box")
    wrong = array[~((array >= 0) & (array < count) & (array == array.round()))]
    if len(wrong):
        raise DatasetError(f"{name} holds {wrong[0]:g}; expected whole numbers, 0 to {count - 1}")
    return array.astype(np.intp)
