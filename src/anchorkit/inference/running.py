"""`detect_files`: the detections of an ONNX export on images, or of tensors from a board."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from anchorkit.configs.syntax.text import ConfigText
from anchorkit.errors import AnchorkitError, Problem, require_type
from anchorkit.geometry.placement import Resize, Size, size_wh
from anchorkit.head import Detections
from anchorkit.head.layouts import OutputLayout
from anchorkit.head.outputs import Activated, Quantization
from anchorkit.inference.decoder import DecodeOptions, Decoder
from anchorkit.inference.drawing import drawing_paths, save_drawing
from anchorkit.inference.dumps import is_dump, read_dumps
from anchorkit.inference.images import image_paths, open_image
from anchorkit.inference.inference_setup import InferenceSetup, rows_head

PathLike: TypeAlias = str | os.PathLike[str]
Progress: TypeAlias = Callable[[int, int], None]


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


def detect_files(
    source: PathLike | Sequence[PathLike],
    images: PathLike | Sequence[PathLike] = (),
    *,
    config: PathLike | None = None,
    names: PathLike | None = None,
    output: PathLike | None = None,
    size: Size | None = None,
    resize: Resize | None = None,
    layout: OutputLayout | None = None,
    activated: Activated | None = None,
    quantization: Quantization | None = None,
    conf_thresh: float | None = None,
    nms_thresh: float = 0.45,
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
        progress: Called with the number of finished images and their total.

    Returns:
        The detections of each image, and how the outputs were read.

    Raises:
        ModelError: If the model or the saved outputs cannot be read or run.
        AnchorkitError: If an image cannot be read, or the outputs do not fit the options.

    Example:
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
    setup = InferenceSetup.read(
        None if is_saved else sources[0], None if config is None else Path(config)
    )
    drawn = [] if output is None else drawing_paths(Path(output), paths, keep=sources)
    options = DecodeOptions(
        size=None if size is None else size_wh(size),
        resize=setup.resize(resize),
        layout=layout,
        activated=activated,
        quantization=quantization,
        conf_thresh=conf_thresh,
        nms_thresh=nms_thresh,
    )
    if is_saved:
        decoder, found = _from_dumps(sources, paths, setup, options)
    else:
        decoder, found = _from_export(sources[0], paths, setup, options, progress)
    class_names = _class_names(names, setup, decoder.head.classes)
    for image, each, target in zip(paths, found, drawn, strict=False):
        save_drawing(image, each.detections, class_names, target)
    return DetectionRun(
        found=tuple(found),
        class_names=class_names,
        input_size=decoder.input_wh,
        resize=options.resize,
        layout=decoder.layout,
        activated=decoder.activated,
        assumptions=tuple(setup.assumptions),
        problems=setup.problems,
        drawn=tuple(drawn),
    )


def _paths(name: str, given: Any) -> list[Path]:
    paths = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for path in paths:
        require_type(name, path, str | os.PathLike, "a path, or a list of paths")
    return list(map(Path, paths))


def _from_dumps(
    sources: list[Path], paths: list[Path], setup: InferenceSetup, options: DecodeOptions
) -> tuple[Decoder, list[ImageDetections]]:
    arrays = read_dumps(sources)
    decoder = Decoder.from_outputs(setup, arrays, options)
    if not paths:
        return decoder, [ImageDetections(None, None, each) for each in decoder.detect(arrays, None)]
    if len(paths) != decoder.n_images:
        raise AnchorkitError(
            f"the outputs are a batch of {decoder.n_images}, but there are {len(paths)} images; "
            "pass those that the batch was made of, or none"
        )
    sizes = [open_image(path).size for path in paths]
    return decoder, list(map(ImageDetections, paths, sizes, decoder.detect(arrays, sizes)))


def _from_export(
    source: Path,
    paths: list[Path],
    setup: InferenceSetup,
    options: DecodeOptions,
    progress: Progress | None,
) -> tuple[Decoder, list[ImageDetections]]:
    from anchorkit.inference.network import Network

    if not paths:
        raise AnchorkitError(f"{source}: pass at least one image to run it on")
    input_wh = setup.input_size(options.size)
    options = replace(options, size=input_wh)
    network, head = Network(source), setup.head or rows_head()
    decoder, found = None, []
    for path in paths:
        image = open_image(path)
        placement = head.placement(image.size, input_wh, options.resize == "letterbox")
        arrays = network.run(image, placement)
        decoder = decoder or Decoder.from_outputs(setup, arrays, options)
        found.append(ImageDetections(path, image.size, *decoder.detect(arrays, [image.size])))
        if progress:
            progress(len(found), len(paths))
    assert decoder is not None
    return decoder, found


def _class_names(path: PathLike | None, setup: InferenceSetup, classes: int) -> tuple[str, ...]:
    if path is None:
        known = setup.class_names
        return known if len(known) == classes else tuple(map(str, range(classes)))
    lines = ConfigText.read(Path(path)).printable.splitlines()
    names = tuple(filter(None, map(str.strip, lines)))
    if len(names) != classes:
        raise AnchorkitError(
            f"{path}: {len(names)} names for {classes} classes; expected one a line"
        )
    return names
