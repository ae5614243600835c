"""`detect_files`: the detections of an ONNX export on images, or of tensors from a board."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import starmap, zip_longest
from pathlib import Path
from typing import Any

from anchorkit.errors import AnchorkitError, Problem, require_type
from anchorkit.files import AnyPath, Progress
from anchorkit.geometry.placement import Resize, Size, size_wh
from anchorkit.geometry.tiles import OVERLAP, Tiling
from anchorkit.head import Detections
from anchorkit.head.coding import Activated
from anchorkit.head.outputs import Quantization
from anchorkit.head.spec import OutputLayout
from anchorkit.inference.decoder import DecodeOptions
from anchorkit.inference.images import Frame, drawing_paths, image_paths, large_images, save_drawing
from anchorkit.inference.predictors import (
    Export,
    Predictor,
    SavedBatch,
    Thresholds,
    in_parallel,
)
from anchorkit.inference.tiling import Tiled
from anchorkit.models.saved_outputs import is_dump


@dataclass(frozen=True)
class ImageDetections:
    """The detections of one image.

    Attributes:
        image: The image file. None for saved outputs that came without images.
        image_wh: The size of the upright image, or None.
        detections: In pixels of the upright image, or of the network's input if there is no image.
    """

    image: Path | None
    image_wh: tuple[int, int] | None
    detections: Detections


@dataclass(frozen=True, kw_only=True)
class DetectionRun:
    """The result of `detect_files`: the detections, and how the outputs were read.

    Attributes:
        found: One entry for each image.
        class_names: One for each class: its name, or its number if no file names it.
        input_size: The network's input, (w, h).
        resize: How the images were brought to that size.
        layout: The `layout` with which `Head.detect` reads these outputs.
        activated: The same for `activated`.
        assumptions: A sentence for each thing that neither the files nor the caller said.
        problems: Where the config differs from the model.
        drawn: The drawings that were written.
    """

    found: tuple[ImageDetections, ...]
    class_names: tuple[str, ...]
    input_size: tuple[int, int]
    resize: Resize
    layout: OutputLayout
    activated: Activated
    assumptions: tuple[str, ...]
    problems: tuple[Problem, ...]
    drawn: tuple[Path, ...] = ()


@large_images()
def detect_files(
    source: AnyPath | Sequence[AnyPath],
    images: AnyPath | Sequence[AnyPath] = (),
    *,
    config: AnyPath | None = None,
    names: AnyPath | None = None,
    output: AnyPath | None = None,
    size: Size | None = None,
    resize: Resize | None = None,
    layout: OutputLayout | None = None,
    activated: Activated | None = None,
    quantization: Quantization | None = None,
    conf_thresh: float | None = None,
    nms_thresh: float | None = None,
    tile: Size | None = None,
    overlap: float = OVERLAP,
    whole: bool = True,
    progress: Progress | None = None,
) -> DetectionRun:
    """Runs an ONNX export with its trainer's preprocessing, or decodes saved outputs.

    Args:
        source: An ONNX file, or the `.npy` or `.npz` files that hold one batch's outputs.
        images: Images, or folders of them. With saved outputs: none, or those of the batch.
        config: A trainer's config or a trained model, for outputs that are not yet decoded.
        names: A text file with one class name on each line.
        output: Where to draw the boxes: an image file, or a folder for several images. An input
            is never overwritten.
        size: The network's input, if the files do not fix it.
        resize: `"letterbox"` or `"stretch"`. By default the trainer's.
        layout: As for `Head.detect`. By default it is found from the outputs' shapes.
        activated: As for `Head.detect`. By default it is found from the outputs' values.
        quantization: As for `Head.detect`, and so are `conf_thresh` and `nms_thresh`.
        tile: Run on tiles of this size, and merge their boxes. `overlap` is as for `cut_tiles`.
        whole: With `tile`, also run once on the whole image.
        progress: Called with the number of finished images and their total.

    Returns:
        The detections of each image, and how the outputs were read.

    Raises:
        ModelError: If the model or the saved outputs cannot be read or run.
        AnchorkitError: If an image cannot be read, or the outputs do not fit the options.

    Examples:
        >>> from anchorkit.inference import detect_files
        >>> run = detect_files("best.onnx", "dog.jpg", output="boxes.jpg")  # doctest: +SKIP
        >>> run.found[0].detections.class_id  # doctest: +SKIP
        array([16,  1,  2])
    """
    for name, path in {"config": config, "names": names, "output": output}.items():
        require_type(name, path, str | os.PathLike | None, "a path")
    sources, paths = _paths("source", source), image_paths(_paths("images", images))
    is_saved = all(map(is_dump, sources))
    if not sources or (len(sources) > 1 and not is_saved):
        raise AnchorkitError("expected one ONNX file, or outputs saved as .npy or .npz")
    drawn = [] if output is None else drawing_paths(Path(output), paths, keep=sources)
    size = None if size is None else size_wh(size)
    options = DecodeOptions(config, names, size, resize, layout, activated, quantization)
    predictor = (
        SavedBatch(sources, options) if is_saved else Export(sources[0], options, as_trainer=True)
    )
    runner = predictor if tile is None else Tiled(predictor, Tiling.checked(tile, overlap, whole))
    stock_thresh = predictor.head.traits.conf_thresh  # tiles need a number
    thresholds = Thresholds(stock_thresh if conf_thresh is None else conf_thresh, nms_thresh)
    if isinstance(predictor, SavedBatch):
        sizes = [Frame(str(path)).wh for path in paths]
        rows = zip_longest(paths, sizes, predictor.detections(sizes, thresholds))
        found = list(starmap(ImageDetections, rows))
    elif paths:
        found = list(_run_on(runner, paths, thresholds, progress))
    else:
        raise AnchorkitError(f"{sources[0]}: pass at least one image to run it on")
    class_names = predictor.class_names or tuple(map(str, range(predictor.head.classes)))
    for image, each, target in zip(paths, found, drawn, strict=False):
        save_drawing(image, each.detections, class_names, target)
    return DetectionRun(
        found=tuple(found),
        class_names=class_names,
        input_size=predictor.input_wh or predictor.outputs.input_wh,
        resize=predictor.decoder.resize,
        layout=predictor.outputs.layout,
        activated=predictor.outputs.activated,
        assumptions=predictor.decoder.assumptions,
        problems=predictor.problems,
        drawn=tuple(drawn),
    )


def _paths(name: str, given: Any) -> list[Path]:
    paths = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for path in paths:
        require_type(name, path, str | os.PathLike, "a path, or a list of paths")
    return list(map(Path, paths))


def _run_on(
    predictor: Predictor, paths: list[Path], thresholds: Thresholds, progress: Progress | None
) -> Iterator[ImageDetections]:
    def detect(path: Path) -> ImageDetections:
        frame = Frame(str(path))
        return ImageDetections(path, frame.wh, predictor.predict(frame, thresholds))

    for done, found in enumerate(in_parallel(detect, paths), 1):
        yield found
        if progress:
            progress(done, len(paths))
