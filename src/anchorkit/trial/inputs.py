"""A dataset and a config from whatever the caller has: paths, or objects that are already read."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from os import PathLike
from typing import Any, TypeAlias, TypedDict

from anchorkit.configs import Config, ConfigLike, looks_like_config, read_config
from anchorkit.configs.read import TorchModule
from anchorkit.datasets import Boxes, read_boxes
from anchorkit.errors import AnchorkitError, DatasetError, argument
from anchorkit.files import AnyPath, Progress
from anchorkit.geometry.placement import Resize, Size
from anchorkit.models import looks_like_model

DataLike: TypeAlias = Boxes | AnyPath | Iterable[AnyPath]


class InputOptions(TypedDict, total=False):
    """The options of `read_config` and of `read_boxes`."""

    size: Size | None
    resize: Resize | None
    hyp: AnyPath | None
    model_strides: Iterable[int] | AnyPath | None
    classes: int | str | Iterable[str | int] | None
    split: str | None
    format: str | None
    skip_difficult: bool
    image_size: Size | None
    strict: bool
    progress: Progress | None


def read_inputs(
    data: DataLike, config: ConfigLike, options: InputOptions, *, all_sizes: bool = False
) -> tuple[Boxes, Config]:
    """`classes` is the model's number of classes if it is a number, and else a selection.

    With `all_sizes` every image's size is needed, however the config resizes.
    """
    if unknown := options.keys() - InputOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    first = data[0] if isinstance(data, list | tuple) and data else data
    if isinstance(config, Boxes | str | PathLike) and not _is_config(config) and _is_config(first):
        what = first if isinstance(first, str | PathLike) else "the model"
        raise AnchorkitError(f"DATA comes first and CONFIG last, so {what} belongs at the end")
    reading: dict[str, Any] = dict(options)
    names = ["size", "resize", "hyp", "model_strides"]
    if isinstance(options.get("classes"), int):
        names.append("classes")
    config = read_config(config, **{name: reading.pop(name, None) for name in names})
    # Unless it is stretched, such an image makes an input of its own shape.
    all_sizes |= bool(config.detector.preprocessing.padding) and config.resize != "stretch"
    resize = None if all_sizes else config.resize
    return read_dataset(data, **reading).sized_for(resize, reading.get("progress")), config


def split_paths(paths: Sequence[AnyPath]) -> tuple[Sequence[AnyPath], AnyPath | None]:
    """The paths of a dataset, and the config if there is one at the end."""
    *data, last = paths
    # A name that is no file can be that of a stock model.
    is_config = bool(data) and (_is_config(last) or _is_config(data[0]) or not os.path.exists(last))
    return (data, last) if is_config else (paths, None)


def read_dataset(data: DataLike, **reading: Any) -> Boxes:
    """`read_boxes`, which also takes `Boxes`, and says so if it is given a config by mistake."""
    if isinstance(data, Boxes):
        for name in (name for name in reading.keys() - {"classes", "progress"} if reading[name]):
            raise AnchorkitError(
                f"the boxes are already read, so pass {argument(name)} to read_boxes instead"
            )
        classes = reading.get("classes")
        return data if classes is None else data.only_classes(classes)
    try:
        return read_boxes(data, **reading)
    except DatasetError:
        for path in filter(_is_config, data if isinstance(data, list | tuple) else [data]):
            raise DatasetError(
                f"{path} is a config or a model, where labels are expected. `inspect` shows it, "
                "and `check DATA CONFIG` checks its anchors"
            ) from None
        raise


def _is_config(given: object) -> bool:
    if isinstance(given, str | PathLike):
        return looks_like_model(given) or looks_like_config(given)
    return isinstance(given, Config | TorchModule)
