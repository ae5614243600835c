"""Recognises the format of a trained file, and calls its reader."""

from __future__ import annotations

import os
from pathlib import Path

from anchorkit.errors import ModelError, require_type
from anchorkit.files import AnyPath
from anchorkit.head import Head
from anchorkit.models.model import Model, errors_about
from anchorkit.models.saved_outputs import is_dump, read_saved

_SUFFIXES = (".pt", ".pth", ".ckpt", ".torchscript", ".ptl", ".onnx", ".npy", ".npz")
_PORTED = "pass the .pt or decoded .onnx file that it was made from"
_UNREAD_SUFFIXES = {
    ".weights": "Darknet's weights hold no anchors; pass the .cfg that they were trained with",
    **dict.fromkeys(
        (".tflite", ".rknn", ".hef", ".engine", ".blob", ".kmodel", ".mlmodel", ".safetensors"),
        f"anchorkit does not read this format; {_PORTED}",
    ),
}
_ZIP = b"PK\x03\x04"
_PICKLE = b"\x80"
_ONNX = b"\x08"  # the tag of its first field, the version


def looks_like_model(path: AnyPath) -> bool:
    """Whether `path` has the suffix of a trained model, including formats that are not read."""
    suffixes = {suffix.lower() for suffix in Path(path).suffixes[-2:]}
    # Detectors are also saved as `.pth.tar`.
    suffix = ".pth" if suffixes == {".pth", ".tar"} else Path(path).suffix.lower()
    return (suffix in _SUFFIXES or suffix in _UNREAD_SUFFIXES) and not os.path.isdir(path)


def read_head(path: AnyPath) -> Head:
    """Reads the head of a trained model.

    Args:
        path: A file that `read_model` takes.

    Returns:
        The head, with the anchors that the model really uses, in input pixels.

    Raises:
        ModelError: As for `read_model`, and if the file holds no anchors.

    Examples:
        >>> ak.read_head("best.pt").strides  # doctest: +SKIP
        (8, 16, 32)
    """
    return read_model(path).require_head()


def read_model(path: AnyPath) -> Model:
    """Reads a checkpoint or an ONNX export of a YOLO, or a TorchScript file of YOLOv5 or v7.

    It needs neither torch nor the trainer, and runs no code from a checkpoint. ONNX needs the
    `onnx` extra.

    Args:
        path: The trained file, or the saved outputs of an anchor-free model.

    Returns:
        Its head, strides, classes and input size, as far as the file holds them.

    Raises:
        ModelError: If the file is missing or damaged, or the model is of another kind.
        AnchorkitError: If `path` is not a path.

    Examples:
        >>> ak.read_model("best.pt").class_names  # doctest: +SKIP
        ('cat', 'dog')
    """
    require_type("path", path, str | os.PathLike, "the path of a trained model")
    path = Path(path)
    with errors_about(path):
        if path.exists() and not path.is_file():
            raise ModelError("not a file; expected a checkpoint or an ONNX export")
        with path.open("rb") as file:
            start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise ModelError("a Git LFS pointer, not the model; run `git lfs pull`")
        if refusal := _UNREAD_SUFFIXES.get(path.suffix.lower()):
            raise ModelError(refusal)
        if is_dump(path):
            return read_saved(path)
        if start.startswith((_ZIP, _PICKLE)):
            from anchorkit.models.checkpoints import read_checkpoint

            return read_checkpoint(path, zipped=start.startswith(_ZIP))
        if start.startswith(_ONNX):
            return _read_onnx(path)
        found = f"starts with {start[:16]!r}" if start else "is empty"
        raise ModelError(f"the file {found}; expected a checkpoint or an ONNX export")


def _read_onnx(path: Path) -> Model:
    try:
        from anchorkit.models.exports import read_export
    except ModuleNotFoundError as error:
        raise ModelError(
            f"reading ONNX needs the extra `onnx`, which has {error.name}; run "
            "`pip install onnx onnxruntime`"
        ) from None
    return read_export(path)
