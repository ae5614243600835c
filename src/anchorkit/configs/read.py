"""`read_config`: a `Config` from a trainer's file, a trained model or a torchvision model."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeVar, runtime_checkable

from anchorkit.configs.config import Config
from anchorkit.configs.description import (
    ConfigFile,
    Description,
    Overrides,
    ReadOptions,
    overridden,
)
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.trainers import TORCHVISION, is_config, module_for, refusal
from anchorkit.errors import ConfigError, ModelError, argument, require_choice, require_type
from anchorkit.files import AnyPath
from anchorkit.geometry.arrays import whole_number
from anchorkit.geometry.placement import Resize, Size, size_wh
from anchorkit.head import Head
from anchorkit.models import Model, looks_like_model, read_model
from anchorkit.models.model import model_of


@runtime_checkable
class TorchModule(Protocol):
    """A `torch.nn.Module`, recognised without importing torch."""

    def modules(self) -> Iterator[Any]: ...


ConfigLike: TypeAlias = AnyPath | Config | Model | Head | TorchModule

ModelStrides: TypeAlias = Sequence[int] | AnyPath
"""Strides, also as text such as "8,16,32", or the path of a trained model that has them."""

_STOCK_HINT = ". Download it; only some stock names, such as yolo11n.pt, need no file"
_Given = TypeVar("_Given", ReadOptions, Overrides)


def read_config(
    path: ConfigLike,
    *,
    hyp: AnyPath | None = None,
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

    Examples:
        >>> config = ak.read_config("demo/model.yaml", size=320)
        >>> config.strides, config.input_size
        ((8, 16, 32), (320, 320))
    """
    expected = "the path of a config or a model, a torchvision model, a Model or a Head"
    require_type("the config", path, str | PathLike | Config | Model | Head | TorchModule, expected)
    require_type("hyp", hyp, str | PathLike | None, "the path of a hyp file")
    if resize is not None:
        require_choice("resize", resize, ("letterbox", "stretch", "none"), ConfigError)
    asked = Overrides(None if size is None else size_wh(size), resize)
    options = ReadOptions(
        None if hyp is None else Path(hyp),
        None if model_strides is None else _strides(model_strides),
    )
    config = _read(path, options, asked)
    return config if classes is None else config.with_classes(classes)


def looks_like_config(path: AnyPath) -> bool:
    """Whether `path` is a trainer's config, even of a kind that `read_config` refuses."""
    try:
        return names_builder(path) or is_config(ConfigText.read(Path(path)))
    except ConfigError:
        return False


def names_builder(path: AnyPath) -> bool:
    """Whether `path` has the form `torchvision:NAME`."""
    return os.fspath(path).lower().startswith(TORCHVISION)


def read_text(source: ConfigText, options: ReadOptions) -> Config:
    return _config(_describe_text(source, options), options, Overrides())


def _read(given: ConfigLike, options: ReadOptions, asked: Overrides) -> Config:
    if isinstance(given, Config):
        return _read_again(given, options, asked)
    if isinstance(given, Head):
        given = model_of(given, Path(f"the {given.flavour} head"))
    elif isinstance(given, str | PathLike) and os.path.lexists(given) and looks_like_model(given):
        given = read_model(given)
    if isinstance(given, Model):
        from anchorkit.configs.trainers import trained_model

        stated = trained_model.read_model(given, options)
        # A checkpoint's `train_args` are read as a run's settings, so a hyp file can replace them.
        is_run = "imgsz" in given.train_args and given.format != "onnx"
        own_wh = None if is_run else given.input_size
        return _config(stated, options, replace(asked, size=asked.size or own_wh))
    if isinstance(given, TorchModule):
        from anchorkit.configs.trainers.torchvision_live import live_model

        return _config(live_model(given), options, asked)
    return _config(_describe_path(given, options), options, asked)


def _read_again(config: Config, options: ReadOptions, asked: Overrides) -> Config:
    """With these over its earlier ones. Anchors and classes that the caller changed stay."""
    if (options, asked) == (ReadOptions(), Overrides()):
        return config
    options, asked = _over(config.options, options), _over(config.overrides, asked)
    if options == config.options or not (config.origin.file or config.origin.is_trained):
        stated = config.stated
    elif (file := config.origin.file) and file.is_saved:
        stated = _describe_text(file.source, options)
    else:
        head = config.origin.is_trained and not os.path.isfile(config.path) and config.head
        given = model_of(head, config.path) if head else config.path
        stated = _read(given, options, Overrides()).stated
    again = replace(_config(stated, options, asked), classes=config.classes)
    # SSD's anchors can be fractions of the input, which may now have another size.
    anchors = config.detector.anchors.with_input_size(again.input_size)
    return again if anchors.is_like(again.detector.anchors) else again.with_anchors(anchors)


def _over(old: _Given, new: _Given) -> _Given:
    return replace(old, **{name: value for name, value in vars(new).items() if value})


def _describe_path(path: AnyPath, options: ReadOptions) -> Description:
    if names_builder(path):
        from anchorkit.configs.trainers.torchvision import stock_model

        return stock_model(os.fspath(path))
    if not os.path.lexists(path):
        from anchorkit.configs.trainers.yolov5 import read_name

        if stock := read_name(Path(path), options):
            return stock
        if looks_like_model(path):
            is_bare = os.fspath(path).startswith("yolo")
            raise ModelError(f"{path}: No such file or directory{_STOCK_HINT * is_bare}")
    source = ConfigText.read(Path(path))
    return _describe_run(source, options) or _describe_text(source, options)


def _describe_run(source: ConfigText, options: ReadOptions) -> Description | None:
    """The options of a run are enough by themselves if they name a stock model."""
    if not refusal(source):
        return None
    from anchorkit.configs.trainers.ultralytics import stock_model_of_run
    from anchorkit.configs.trainers.yolov5 import read_name

    name = stock_model_of_run(source)
    found = name and read_name(name, replace(options, hyp=options.hyp or source.path))
    if not found:
        return None
    # The first says that there is no such file, which is beside the point here.
    assumed = [f"The run's model, {name}, is the stock one.", *found.assumptions[1:]]
    return replace(found, path=source.path, assumptions=assumed)


def _describe_text(source: ConfigText, options: ReadOptions) -> Description:
    stated = module_for(source).read(source, options)
    return replace(stated, origin=stated.origin.file or ConfigFile(source))


def _config(stated: Description, options: ReadOptions, asked: Overrides) -> Config:
    """Every `Config` is made here."""
    path, strides = stated.path, stated.detector.strides
    if options.hyp is not None and not stated.trainer.takes_hyp:
        raise ConfigError(
            f"{path}: {stated.trainer.name} takes no hyp file; leave out {options.hyp}"
        )
    if options.model_strides not in (None, strides):
        raise ConfigError(
            f"{path}: this model's strides are {list(strides)}; leave out "
            f"{argument('model_strides')}, which is for a YOLOv5 or YOLOv7 YAML"
        )
    found = overridden(stated, asked)
    decoding = found.head_options or {}
    if decoding.get("flavour") == "v5" or decoding.get("new_coords"):
        # A side is its anchor's times (2 * sigmoid(t)) ** 2.
        found = replace(found, detector=replace(found.detector, max_growth=4.0))
    shared = {each.name: getattr(found, each.name) for each in fields(Description)}
    return Config(**shared, as_read=stated, options=options, overrides=asked)


def _strides(given: ModelStrides) -> tuple[int, ...]:
    """Finest first."""
    expected = "strides such as 8, 16, 32, or the path of a trained model"
    require_type("model_strides", given, Iterable | PathLike, expected)
    if isinstance(given, str) and re.fullmatch(r"[ ,]*([0-9]{1,9}\b[ ,]*)*", given):
        given = [int(word) for word in given.replace(",", " ").split()]
    elif isinstance(given, str | PathLike):
        given = read_model(given).strides
    if strides := sorted(whole_number("model_strides", stride) for stride in given):
        return tuple(strides)
    raise ConfigError(f"{argument('model_strides')} gives no strides; expected {expected}")
