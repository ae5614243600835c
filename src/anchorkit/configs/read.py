"""`read_config`: a `Config` from a trainer's file, a trained model or a torchvision model."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

from anchorkit.configs.config import Config
from anchorkit.configs.options import ModelStrides, ReadOptions
from anchorkit.configs.origin import ConfigFile, Program
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.trainers import TORCHVISION, is_config, module_for
from anchorkit.errors import ConfigError, argument, require_type
from anchorkit.geometry.placement import Resize, Size
from anchorkit.head import Head
from anchorkit.models import Model, looks_like_model, read_trained


@runtime_checkable
class TorchModule(Protocol):
    """A `torch.nn.Module`, recognised without importing torch."""

    def modules(self) -> Iterator[Any]: ...


ConfigLike: TypeAlias = str | PathLike[str] | Config | Model | Head | TorchModule


def read_config(
    path: ConfigLike,
    *,
    hyp: str | PathLike[str] | None = None,
    size: Size | None = None,
    resize: Resize | None = None,
    classes: int | None = None,
    model_strides: ModelStrides | None = None,
) -> Config:
    """Reads a trainer's config, with the files that it inherits. Nothing in them is executed.

    Args:
        path: A config file, whose kind is recognised from its text. Or a trained model: its path,
            a `Model` or a `Head`; the trainer's defaults are then assumed. Or a torchvision
            detector: `"torchvision:NAME"` with the name of its builder, or the model itself, which
            is left as it was. Or a `Config`, to get it again with other options.
        hyp: The hyperparameter file of YOLOv5 or YOLOv7, or the args.yaml of an Ultralytics run.
        size: The input size, in place of the config's. It is rounded up to whole grid cells.
        resize: `"letterbox"`, `"stretch"` or `"none"`, in place of the config's.
        classes: The number of classes, in place of the config's.
        model_strides: The strides of a modified YOLOv5 or YOLOv7 model, where its layers leave
            them in doubt. Or the path of a checkpoint or an export of that model.

    Raises:
        ConfigError: If the file cannot be read, or the model is of a kind that is not covered.
        ModelError: If a trained model cannot be read.

    Example:
        >>> config = ak.read_config("demo/model.yaml", size=320)
        >>> config.strides, config.input_size
        ((8, 16, 32), (320, 320))
    """
    expected = "the path of a config or a model, a torchvision model, a Model or a Head"
    require_type("the config", path, str | PathLike | Config | Model | Head | TorchModule, expected)
    config = _read(path, ReadOptions.checked(hyp, size, resize, model_strides))
    return config if classes is None else config.with_classes(classes)


def looks_like_config(path: str | PathLike[str]) -> bool:
    """Whether `path` is a trainer's config, even of a kind that `read_config` refuses."""
    try:
        return names_builder(path) or is_config(ConfigText.read(Path(path)))
    except ConfigError:
        return False


def names_builder(path: str | PathLike[str]) -> bool:
    """Whether `path` has the form `torchvision:NAME`."""
    return os.fspath(path).lower().startswith(TORCHVISION)


def read_text(source: ConfigText, options: ReadOptions) -> Config:
    config = module_for(source).read(source, options)
    if options.size and config.network:
        # The backbone can be coarser than every level, and its grid must be whole too.
        multiple = config.network.size_multiple
        if multiple > config.strides[-1] and any(side % multiple for side in config.input_size):
            rounded = options.updated(ReadOptions())
            rounded.size = rounded.input_size(config.input_size, multiple)
            return read_text(source, rounded)
    return _finished(replace(config, origin=config.origin.file or ConfigFile(source)), options)


def _read(given: ConfigLike, options: ReadOptions) -> Config:
    if isinstance(given, Config):
        return given if options == ReadOptions() else _read_again(given, options)
    if isinstance(given, Head):
        return _read_head(given, Path(f"the {given.flavour} head"), options)
    if isinstance(given, Model):
        options = replace(options, size=options.size or given.input_size)
        return _read_head(given.require_head(), given.path, options)
    if isinstance(given, TorchModule):
        from anchorkit.configs.trainers.torchvision_live import live_model

        return _finished(live_model(given).read(options), options)
    if names_builder(given):
        from anchorkit.configs.trainers.torchvision import stock_model

        return _finished(stock_model(os.fspath(given)).read(options), options)
    return _read_path(Path(given), options)


def _read_path(path: Path, options: ReadOptions) -> Config:
    if not os.path.lexists(path):
        from anchorkit.configs.trainers.ultralytics import read_stock_name, scaled_source

        if source := scaled_source(path):
            return read_text(source, options)
        if config := read_stock_name(path, options):
            return _finished(config, options)
    if not looks_like_model(path):
        return read_text(ConfigText.read(path), options)
    if isinstance(model := read_trained(path), Model):
        return _read(model, options)
    from anchorkit.configs.trainers.ultralytics import read_checkpoint

    return _finished(read_checkpoint(model, options), options)


def _read_again(config: Config, options: ReadOptions) -> Config:
    """With `options` over its earlier ones. Anchors and classes that the caller changed stay."""
    options = config.options.updated(options)
    if file := config.origin.file:
        again = read_text(file.source, options)
    elif isinstance(config.origin, Program):
        again = _finished(config.origin.read(options), options)  # type: ignore[attr-defined]
    elif config.head:
        again = _read_head(config.head, config.path, options)
    else:
        again = _read_path(config.path, options)
    again = replace(again, classes=config.classes)
    # SSD's anchors can be fractions of the input, which may now have another size.
    anchors = config.detector.anchors.with_input_size(again.input_size)
    return again if again.levels == anchors.levels else again.with_anchors(anchors)


def _read_head(head: Head, path: Path, options: ReadOptions) -> Config:
    from anchorkit.configs.trainers import trained_model

    return _finished(trained_model.read(head, path, options), options)


def _finished(config: Config, options: ReadOptions) -> Config:
    if options.hyp is not None and not config.trainer.takes_hyp:
        raise ConfigError(
            f"{config.path}: {config.trainer.name} takes no hyp file; leave out {options.hyp}"
        )
    if options.model_strides not in (None, config.strides):
        raise ConfigError(
            f"{config.path}: this model's strides are {list(config.strides)}; leave out "
            f"{argument('model_strides')}, which is for a YOLOv5 or YOLOv7 YAML"
        )
    decoding = config.head_options or {}
    if decoding.get("flavour") == "v5" or decoding.get("new_coords"):
        # A side is its anchor's times (2 * sigmoid(t)) ** 2.
        config = replace(config, detector=replace(config.detector, max_growth=4.0))
    return replace(config, assumptions=tuple(options.assumptions), options=options)
