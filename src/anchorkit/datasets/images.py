"""The images of a dataset: their names, where their labels came from, and their sizes."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from anchorkit.datasets.trees import Tree, in_reading_order
from anchorkit.errors import DatasetError, Problem
from anchorkit.files import DOCUMENT_BYTES, Progress
from anchorkit.geometry.arrays import Bools, Floats, Ints
from anchorkit.geometry.placement import MAX_SIDE_PX

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile


_IMAGES_PER_REPORT = 500

_KINDS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
ORIENTATION, _TIFF_WIDTH, _TIFF_HEIGHT = 274, 256, 257
_ON_ITS_SIDE = (5, 6, 7, 8)


@dataclass(eq=False, repr=False)
class Images:
    """One entry per image in each array."""

    names: NDArray[np.object_]
    ids: NDArray[np.object_]
    """COCO's `id`, as written; None in other formats."""
    wh: Floats
    """(m, 2) pixels; NaN until known."""
    in_fractions: Bools
    """Whether the image's boxes are given as fractions of it, rather than in pixels."""
    sources: NDArray[Any]
    """The `LabelSource` that labels the image; None for boxes that came as arrays."""
    files: NDArray[np.object_]
    """The name of its label file in the source's folder."""
    unsized: NDArray[np.object_]
    """Why the image's header gave no size; None unless that was tried and failed."""
    splits: NDArray[np.object_]
    """The split that the label file itself puts the image in, if any."""
    irregular: Bools
    """Whether its label file has more than plain, valid rows, and so may have a `LabelQuirk`."""
    false_polygon_line: Ints
    """A line of its YOLO file that is as long as a polygon without being one, or 0."""

    @classmethod
    def of(
        cls, names: Sequence[str], stated_wh: Floats | None = None, *, in_fractions: bool = False
    ) -> Images:
        """Images as a label file describes them. A size that no image can have is unknown."""
        n = len(names)
        wh = np.full((n, 2), np.nan)
        if stated_wh is not None:
            possible = (stated_wh >= 1) & (stated_wh <= MAX_SIDE_PX)
            np.copyto(wh, stated_wh, where=possible[:, :1] & possible[:, 1:])
        return cls(
            names=np.fromiter(names, object, n),
            ids=np.empty(n, object),
            wh=wh,
            in_fractions=np.full(n, in_fractions),
            sources=np.empty(n, object),
            files=np.empty(n, object),
            unsized=np.empty(n, object),
            splits=np.empty(n, object),
            irregular=np.zeros(n, bool),
            false_polygon_line=np.zeros(n, np.intp),
        )

    @classmethod
    def join(cls, parts: Sequence[Images]) -> Images:
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))

    def __len__(self) -> int:
        return len(self.names)

    def only(self, keep: Bools) -> Images:
        return Images(*(getattr(self, column.name)[keep] for column in fields(self)))

    def has_size(self) -> Bools:
        return ~np.isnan(self.wh[:, 0])

    def extent(self, index: Ints) -> Floats:
        """(2, n) width and height of the images `index` in the unit of their boxes, or NaN."""
        return np.where(self.in_fractions, 1.0, self.wh.T).take(index, axis=1)

    def path(self, i: int) -> str | None:
        """Where image `i` lies in its source's tree, if it is there."""
        return self.sources[i] and self.sources[i].find_image(self.files[i], self.names[i])

    def problem(self, i: int, code: str, message: str, place: object = None) -> Problem:
        """A problem in the labels of image `i`."""
        source = self.sources[i]
        if source is None:
            return Problem(code, message if place is None else f"row {place}: {message}")
        if not source.format.per_image:
            message = f"{message} (image {self.names[i]})"
        return source.problem(code, message, self.files[i], place)

    def measure(
        self, wanted: Bools, default_wh: tuple[int, int] | None, progress: Progress | None = None
    ) -> None:
        """Fills in the `wanted` sizes that no label states, opening each header once at most."""
        todo = np.flatnonzero(wanted & ~self.has_size() & ~self.unsized.astype(bool))
        if not len(todo):
            return
        files = self.image_files(todo)
        self.unsized[np.setdiff1d(todo, [i for i, _, _ in files])] = "its image was not found"
        for done, (i, tree, path) in enumerate(in_reading_order(files), 1):
            size = file_wh(tree, path)
            self.unsized[i], self.wh[i] = (size, np.nan) if isinstance(size, str) else (None, size)
            if (
                progress
                and len(files) > _IMAGES_PER_REPORT
                and not (len(files) - done) % _IMAGES_PER_REPORT
            ):
                progress(done, len(files))
        if default_wh is not None:
            self.wh[todo[np.isnan(self.wh[todo, 0])]] = default_wh

    def image_files(self, indices: Ints) -> list[tuple[int, Tree, str]]:
        """The index, tree and path of those of the images `indices` that are there."""
        files, sources = [], self.sources[indices]
        for run in np.split(indices, np.flatnonzero(sources[1:] != sources[:-1]) + 1):
            if (
                len(run)
                and (source := self.sources[run[0]])
                and source.may_have_images(self.names[run])
            ):
                files += [(i, source.tree, path) for i in run.tolist() if (path := self.path(i))]
        return files


def file_wh(tree: Tree, path: str) -> tuple[int, int] | str:
    """The width and height of an image file, or the reason why there are none."""
    try:
        with tree.open(path, DOCUMENT_BYTES) as file:
            return header_wh(file)
    except DatasetError as error:
        return f"its image {tree.shown(path)} gives no size ({error})"


def header_wh(file: IO[bytes]) -> tuple[int, int]:
    """Width and height as a viewer shows the image, with its EXIF orientation applied."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about damaged EXIF
        try:
            image = _open(file)
            # Whether a TIFF's `size` is turned varies by release.
            tags = getattr(image, "tag_v2", None)
            width, height = (tags[_TIFF_WIDTH], tags[_TIFF_HEIGHT]) if tags else image.size
        except Exception as error:  # Pillow's plugins raise many kinds on a damaged file
            raise DatasetError(f"no readable header: {error}") from None
        if exif_orientation(image) in _ON_ITS_SIDE:
            width, height = height, width
    if not (0 < width <= MAX_SIDE_PX and 0 < height <= MAX_SIDE_PX):
        raise DatasetError(f"damaged header: {width} x {height} pixels")
    return width, height


def exif_orientation(image: Image) -> int:
    """From 1, upright, to 8, by the part of the file that has been read.

    Pillow's `getexif` also takes it from XMP, which the trainers' OpenCV ignores.
    """
    tags: Any = getattr(image, "tag_v2", {})
    # Viewers show an image with damaged EXIF as it is stored, and so it was labelled.
    with suppress(Exception):
        if not tags and "exif" in image.info:
            from PIL.Image import Exif

            (tags := Exif()).load(image.info["exif"])
        return int(tags.get(ORIENTATION, 1))
    return 1


def _open(file: IO[bytes]) -> ImageFile:
    """Unlike `Image.open`, this takes aerial images of any number of pixels."""
    from PIL import Image

    prefix = file.read(16)
    file.seek(0)
    for load_plugins in (Image.preinit, Image.init):
        load_plugins()
        for kind in _KINDS:
            factory, accepts = Image.OPEN.get(kind, (None, None))
            if not (factory and accepts and accepts(prefix) is True):
                continue
            try:
                return factory(file, "")
            except Image.DecompressionBombError:
                if kind != "JPEG":
                    raise
            # JPEG's reader applies the limit to the header too, though it reserves no memory.
            own, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            try:
                file.seek(0)
                return factory(file, "")
            finally:
                Image.MAX_IMAGE_PIXELS = own
    raise DatasetError("not an image of a known kind")
