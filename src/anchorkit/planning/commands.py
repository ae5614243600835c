"""The commands that take a user from an option of a plan to a model that runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from anchorkit.configs import Config, read_config
from anchorkit.configs.train_command import shell_line, train_command
from anchorkit.datasets import Boxes
from anchorkit.geometry.tiles import Tiling
from anchorkit.planning.variants import MAX_SQUARE_PX, Variant, Variants, can_tune

_TILE_FOLDERS = [Path(up, f"tiled{n}") for up in ("", "..", "../..") for n in ("", 2, 3, 4)]
_ANY_SPLIT = "classes", "image_size", "format"
_READING = "split", "skip_difficult", *_ANY_SPLIT
_MODEL = "resize", "hyp", "model_strides"


class Given(NamedTuple):
    """What `plan` was given, and the boxes that it read."""

    data: Any
    options: Mapping[str, Any]
    boxes: Boxes

    @property
    def paths(self) -> list[Path]:
        listed = self.data if isinstance(self.data, list) else [self.data]
        return [Path(each) for each in listed if isinstance(each, str | PathLike)] or [Path("DATA")]

    @property
    def tile_folder(self) -> Path:
        """`tile` takes a new folder outside the dataset's, and the user may stand in that."""
        image = self.boxes.image_path(0)
        sources = [path.resolve() for path in (*self.paths, *([image.parent] if image else []))]
        new = (folder for folder in _TILE_FOLDERS if not folder.exists())
        outside = (x for x in new if not any(map(x.resolve().is_relative_to, sources)))
        return next(outside, Path("FOLDER"))


def commands(variant: Variant, variants: Variants, given: Given, *, trains: bool) -> dict[str, str]:
    """By name, in the order in which they are run. What is not known is written in capitals.

    Unless it `trains`, the model is run as it is.
    """
    (width, height), flags = variant.input_wh, variants.config.trainer.size_flags
    found = dict(_training(variant, variants, given)) if trains else {}
    if flags and (trains or variant.input_wh != variants.present.input_wh):
        found["export"] = flags.export.format(width=width, height=height, size=max(width, height))
    if variant.tiling:
        tiles, model = _tile_flags(variant.tiling), Path("BEST.onnx")
        reading = _flags(given.options, _ANY_SPLIT if trains else ("split", *_ANY_SPLIT))
        if not trains and "export" not in found:
            model = variants.config.path
            tiles += _flags(given.options, ("size", "resize"))
        found["eval"] = _line("eval", *given.paths, model, *reading, *tiles)
        found["detect"] = _line("detect", model, "IMAGE", *tiles)
    return found


def _training(variant: Variant, variants: Variants, given: Given) -> Iterator[tuple[str, str]]:
    config, detector = variants.config, variants.detector(variant)
    data, options, flags = given.paths, given.options, config.trainer.size_flags
    reading, path = list(_flags(options, _READING)), config.path
    size = str(max(variant.input_wh)) if flags else "{}x{}".format(*variant.input_wh)
    if variant.tiling:
        takes_coco, folder = _names_data_in_config(config), given.tile_folder
        words = [*_tile_flags(variant.tiling), "--size", size, *["--as", "coco"] * takes_coco]
        yield "tile", _line("tile", *data, *reading, "-o", folder, *words)
        data, reading = [folder if takes_coco else folder / "data.yaml"], []
    # A trainer with flags for the size needs `tune` only for other levels, or for its anchors.
    is_moved = variant.strides != config.strides
    if can_tune(config) and (is_moved or config.trainer.refit_recall or not flags):
        words = ["--size", size] * (not config.trainer.fixed_input)
        words += ["--strides", ",".join(map(str, variant.strides))] * is_moved
        if file := config.origin.file:
            path = path if file.is_saved else Path(f"{file.source.path.stem}-tuned.yaml")
            words += ["--write"] if file.is_saved else ["-o", path]
        yield "tune", _line("tune", *data, config.path, *reading, *_flags(options, _MODEL), *words)
    planned = replace(
        config.with_anchors(detector.anchors) if is_moved else config, detector=detector
    )
    if train := train_command(planned, path=path, data=data[0], from_scratch=False):
        is_long = max(variant.input_wh) > MAX_SQUARE_PX
        yield "train", f"{train} {flags.rect}" if flags and flags.rect and is_long else train


def settings(variant: Variant, config: Config) -> Iterator[str]:
    """What the user must set by hand for this variant, because no command does."""
    if variant.tiling and _names_data_in_config(config):
        yield "Before you train, point the config at the dataset that `tile` writes."
    if variant.input_wh == config.input_size or can_tune(config):
        return
    if config.trainer.size_flags is None:
        yield "Set the input size to {}x{} in the trainer's config.".format(*variant.input_wh)
    elif config.trainer.size_flags.rect is None:
        yield from read_config(config, size=variant.input_wh).trainer.advice


def _names_data_in_config(config: Config) -> bool:
    """Most such trainers read COCO's JSON. The others read YOLO's folders."""
    command = config.trainer.command
    return "data" not in command.words if command else bool(config.detector.preprocessing.padding)


def _tile_flags(tiling: Tiling) -> list[Any]:
    w, h = tiling.tile_wh
    words = ["--tile", w if w == h else f"{w}x{h}", "--overlap", tiling.overlap]
    return words if tiling.whole_image else [*words, "--no-whole"]


def _flags(options: Mapping[str, Any], names: Sequence[str]) -> Iterator[Any]:
    """These options as the command takes them. A number of classes is no filter."""
    for name in names:
        value = options.get(name)
        if not value or (name == "classes" and isinstance(value, int)):
            continue
        yield f"--{name.replace('_', '-')}"
        if isinstance(value, list | tuple):
            yield ("x" if name.endswith("size") else ",").join(map(str, value))
        elif value is not True:
            yield value


def _line(*words: Any) -> str:
    return shell_line(["anchorkit", *words])
