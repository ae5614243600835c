"""`Predictor`: anything that gives an image's detections, and the predictors of YOLO models."""

from __future__ import annotations

import math
import os
import shlex
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from copy import copy
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeVar

import numpy as np

from anchorkit.errors import AnchorkitError, ModelError, Problem, argument
from anchorkit.files import AnyPath
from anchorkit.geometry.arrays import Bools, Floats
from anchorkit.geometry.placement import Placement, Size, size_wh
from anchorkit.geometry.tiles import Tiling
from anchorkit.head import Detections, Head
from anchorkit.head.decode import Candidates, DetectSettings, detect, find_candidates
from anchorkit.head.outputs import Outputs
from anchorkit.inference.decoder import DecodeOptions, Decoder
from anchorkit.inference.images import Frame
from anchorkit.models import Model, read_model
from anchorkit.models.model import coarse_scores
from anchorkit.models.saved_outputs import NO_LEVELS, is_dump, read_dumps, rows_head

__all__ = ["Candidates", "Frame", "Predictor", "Thresholds", "in_parallel", "open_predictor"]

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# One decodes an image while the other runs the network, which has threads of its own.
_WORKERS = 2


class Thresholds(NamedTuple):
    """As for `Head.detect`. None means the flavour's default."""

    conf_thresh: float | None = None
    nms_thresh: float | None = None
    max_det: int | None = None
    multi_label: bool | None = None


class Predictor(ABC):
    """Gives an image's detections, also to several threads at once. Only `predict` is required.

    Attributes:
        class_names: One for each class, or empty if no file names them.
        classes: Their number, if it is known.
        input_wh: The size that images are resized into, if it is known.
        strides: Finest first, or empty if they are not known.
        tiling: How it cuts images, if it does.
        is_dynamic: Whether `at_size` changes the real input, and so the time for an image.
        has_candidates: Whether it has `candidates`.
        needs_pixels: Whether it opens a frame whose size is known.
        assumptions: Complete only after an image, since the outputs can add to them.
    """

    class_names: tuple[str, ...] = ()
    classes: int | None = None
    input_wh: tuple[int, int] | None = None
    strides: tuple[int, ...] = ()
    tiling: Tiling | None = None
    is_dynamic = False
    has_candidates = False
    needs_pixels = True
    problems: tuple[Problem, ...] = ()
    assumptions: tuple[str, ...] = ()

    @abstractmethod
    def predict(self, frame: Frame, thresholds: Thresholds) -> Detections:
        """In pixels of the upright image. A ModelError concerns all images, other errors one."""

    def candidates(self, frame: Frame, thresholds: Thresholds) -> Candidates:
        """The boxes before NMS, to which it can be applied with any settings."""
        raise ModelError("these detections are final; the boxes before NMS are not known")

    def scale(self, image_wh: tuple[int, int]) -> tuple[float, float] | None:
        """Input pixels per image pixel on each axis, if that is known."""
        return None

    def reaches(self, box_wh_px: Floats) -> Bools:
        """Whether its head can predict each of (n, 2) sizes in input pixels. True if not known."""
        return np.ones(len(box_wh_px), dtype=bool)

    def at_size(self, size: Size) -> Predictor:
        """The same model at another input size."""
        raise ModelError(f"these detections are made already; {argument('size')} needs the model")


def open_predictor(path: AnyPath, **options: Any) -> Predictor:
    """An ONNX export, or a folder of saved outputs. The options are those of `DecodeOptions`."""
    if is_dump(Path(path)):
        raise ModelError(
            f"{path}: these are one batch's outputs; pass a folder with a file for each image"
        )
    kind = SavedFolder if os.path.isdir(path) else Export
    return kind(Path(path), DecodeOptions(**options))


def in_parallel(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """`map` on threads. Few items are under way at once, which bounds memory and Ctrl-C's wait."""
    with ThreadPoolExecutor(_WORKERS) as pool:
        waiting: deque[Future[_Result]] = deque()
        for item in items:
            waiting.append(pool.submit(copy_context().run, function, item))
            if len(waiting) > _WORKERS:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


class HeadPredictor(Predictor):
    """A predictor whose outputs a `Head` decodes. `outputs` are the latest that it read."""

    has_candidates = True
    outputs: Outputs

    def __init__(self, model: Model | None, options: DecodeOptions) -> None:
        self.decoder = decoder = Decoder(model, options)
        self.head, self.class_names = decoder.head or rows_head(), decoder.class_names
        self.problems, self.classes = decoder.problems, model.classes if model else None
        self._letterbox = decoder.resize == "letterbox"

    def predict(self, frame: Frame, thresholds: Thresholds) -> Detections:
        candidates = self.candidates(frame, thresholds)
        return candidates.detections(candidates.kept())

    def scale(self, image_wh: tuple[int, int]) -> tuple[float, float]:
        w, h = self.placement(image_wh).content_wh
        return w / image_wh[0], h / image_wh[1]

    def reaches(self, box_wh_px: Floats) -> Bools:
        if not (head := self.decoder.head):
            return super().reaches(box_wh_px)
        largest_wh: Any = np.concatenate(head.slot_sizes) * head.coding.max_growth
        return (largest_wh >= box_wh_px[:, None]).all(axis=2).any(axis=1)

    def placement(self, image_wh: tuple[int, int]) -> Placement:
        assert self.input_wh
        return self.head.placement(image_wh, self.input_wh, self._letterbox)

    def _read(
        self, arrays: Sequence[Any], input_wh: tuple[int, int] | None
    ) -> tuple[Head, Outputs]:
        self.head, self.outputs = head, outputs = self.decoder.read(arrays, input_wh)
        self.class_names = self.class_names if len(self.class_names) == head.classes else ()
        # Final detections alone do not show how many classes there are.
        is_known = self.decoder.head or self.class_names or not outputs.is_final
        self.classes, self.has_candidates = head.classes if is_known else None, not outputs.is_final
        return head, outputs

    def _settings(self, head: Head, outputs: Outputs, thresholds: Thresholds) -> DetectSettings:
        conf_thresh, nms_thresh, max_det, multi_label = thresholds
        if outputs.is_final and nms_thresh is not None:
            self.decoder.assume("The model's detections are final, so no NMS is run on them.")
        self.assumptions = self.decoder.assumptions
        limit: Any = "stock" if max_det is None else max_det
        return DetectSettings.checked(head, conf_thresh, nms_thresh, multi_label, limit)


class Export(HeadPredictor):
    """An ONNX file. At a smaller size than its fixed input, the image is shrunk inside that.

    With `as_trainer` it does as the trainer's own `predict`: a fixed input takes no other size, and
    without a size a dynamic one is padded as little as it can be.
    """

    def __init__(self, path: Path, options: DecodeOptions, as_trainer: bool = False) -> None:
        self.model = read_model(path)
        if self.model.format != "onnx":
            command = self.model.require_head().traits.export_command.format(shlex.quote(str(path)))
            raise ModelError(f"{path}: only ONNX is run; export it with `{command}`")
        super().__init__(self.model, options)
        self.strides, self.is_dynamic = self.model.strides, self.model.input_size is None
        self.has_candidates = self.model.final_rows is None
        self._is_exact = as_trainer and not self.is_dynamic
        is_free = as_trainer and self.is_dynamic and not options.size
        self._is_tight = is_free and self.head.traits.pads_little
        self._set_size(options.size or self.model.input_size or self.decoder.assumed_size())
        from anchorkit.inference.network import Network  # needs onnxruntime

        self._network = Network(path)

    def at_size(self, size: Size) -> Export:
        other = copy(self)
        other._set_size(size)
        return other

    def placement(self, image_wh: tuple[int, int]) -> Placement:
        placement = super().placement(image_wh)
        tensor_wh = self._whole_cells(placement.resized_wh) if self._is_tight else self._tensor_wh
        return placement._replace(input_wh=tensor_wh, within_wh=self.input_wh)

    def candidates(self, frame: Frame, thresholds: Thresholds) -> Candidates:
        placement = self.placement(frame.pixels.size)
        arrays = self._network.run(frame.pixels, placement)
        try:
            head, outputs = self._read(arrays, placement.input_wh)
        except AnchorkitError:
            # A step that ruins the scores also ruins the class ids beside them.
            for problem in (each for each in self.problems if each.code == "coarse_scores"):
                raise ModelError(str(problem)) from None
            raise
        settings = self._settings(head, outputs, thresholds)
        return find_candidates(head, outputs, 0, placement, settings)

    def _set_size(self, size: Size) -> None:
        self.input_wh = w, h = size_wh(size)
        self._tensor_wh = max_w, max_h = self.model.input_size or self._whole_cells((w, h))
        if w > max_w or h > max_h or (self._is_exact and (w, h) != self._tensor_wh):
            raise ModelError(
                f"{self.model.path}: {argument('size')} is {w}x{h}, but the graph takes only "
                f"{max_w}x{max_h}. Export it with dynamic axes: "
                "`dynamic=True` in Ultralytics, `--dynamic` in YOLOv5"
            )

    def _whole_cells(self, wh: tuple[int, int]) -> tuple[int, int]:
        # A backbone is usually this coarse, even if its coarsest level was dropped.
        stride = math.lcm(self.strides[-1], 32)
        return wh[0] + -wh[0] % stride, wh[1] + -wh[1] % stride


class SavedBatch(HeadPredictor):
    """The files that hold the outputs for one batch."""

    needs_pixels = False

    def __init__(self, files: Sequence[Path], options: DecodeOptions) -> None:
        super().__init__(None, options)
        input_wh = None if options.size is None else size_wh(options.size)
        _, outputs = self._read(read_dumps(files), input_wh)
        self.input_wh = outputs.input_wh
        self.strides = () if self.head.strides == NO_LEVELS else tuple(sorted(self.head.strides))
        if outputs.decoded and (pair := outputs.levels[0].gate.quantization):
            fix = "Cut the graph at its last convolutions, or give the scores their own output."
            self.problems += coarse_scores(files[0], pair[0], fix)

    def detections(self, sizes: list[tuple[int, int]], thresholds: Thresholds) -> list[Detections]:
        """For each image of the batch. Without the images' `sizes` they are in input pixels."""
        if len(sizes) not in (0, self.outputs.n_images):
            raise AnchorkitError(
                f"the outputs are a batch of {self.outputs.n_images}, but there are {len(sizes)} "
                "images; pass those that the batch was made of, or none"
            )
        settings = self._settings(self.head, self.outputs, thresholds)
        return detect(self.head, self.outputs, sizes or None, self._letterbox, settings)


class SavedFolder(SavedBatch):
    """A file of outputs for each image, named as the image is, with or without its suffix."""

    def __init__(self, folder: Path, options: DecodeOptions) -> None:
        if not (files := sorted(filter(is_dump, folder.rglob("[!.]*")))):
            raise ModelError(f"{folder}: there are no .npy or .npz files in this folder")
        super().__init__(files[:1], options)
        self._files: dict[str, list[Path]] = {}
        for file in files:
            self._files.setdefault(file.stem.lower(), []).append(file)

    def candidates(self, frame: Frame, thresholds: Thresholds) -> Candidates:
        name = PurePath(frame.name.lower())
        files = self._files.get(name.name) or self._files.get(name.stem, [])
        if len(files) != 1:
            raise AnchorkitError(
                f"{frame.name}: {len(files)} files of saved outputs have this image's name; "
                f"expected one, such as {PurePath(frame.name).stem}.npz"
            )
        try:
            arrays = read_dumps(files)
        except ModelError as error:  # it concerns only this image
            raise AnchorkitError(str(error)) from None
        head, outputs = self._read(arrays, self.input_wh)
        if outputs.n_images != 1:
            raise ModelError(
                f"{files[0]}: it holds {outputs.n_images} images' outputs; expected one"
            )
        settings = self._settings(head, outputs, thresholds)
        return find_candidates(head, outputs, 0, self.placement(frame.wh), settings)
