"""Runs an ONNX export in onnxruntime."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image

from anchorkit.errors import ModelError
from anchorkit.geometry.arrays import Floats
from anchorkit.geometry.placement import Placement
from anchorkit.inference.images import network_input
from anchorkit.models.graphs import ImageInput, onnx_errors, open_session
from anchorkit.models.model import errors_about

MAX_INPUT_VALUES = 1 << 28

# Named one by one, because onnxruntime also has a provider that sends the input to a server.
_GPU_PROVIDERS = {f"{name}ExecutionProvider" for name in ("CUDA", "ROCM", "MIGraphX", "Dml")}
_INPUT_TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
}


class Network:
    """`path` must have passed `read_model`, which checks where its external data lies."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with errors_about(path):
            self._session = _fastest_session(path)
            with onnx_errors():
                inputs = self._session.get_inputs()
                shapes, self._name = [each.shape for each in inputs], inputs[0].name
            self._input = ImageInput.from_shapes(shapes)
            if inputs[0].type not in _INPUT_TYPES:
                raise ModelError(f"its input is a {inputs[0].type}; expected floats or uint8")
        self._dtype = _INPUT_TYPES[inputs[0].type]

    def run(self, image: Image.Image, placement: Placement) -> list[Floats]:
        """The outputs for a batch of this one image."""
        shape = self._input.shape(placement.input_wh)
        with errors_about(self._path):
            if np.prod(shape, dtype=float) > MAX_INPUT_VALUES:
                raise ModelError(f"an input of shape {shape} is too large to run")
            is_grey = self._input.channels == 1
            pixels = network_input(image.convert("L") if is_grey else image, placement)
            if placement.resizer.is_bgr_255:
                pixels = pixels[..., ::-1]
            if placement.resizer.is_bgr_255 or self._dtype is np.uint8:
                pixels = (pixels * 255).round()
            pixels = pixels if self._input.channels_last else pixels.transpose(2, 0, 1)
            batch = np.ascontiguousarray(np.broadcast_to(pixels, shape), dtype=self._dtype)
            with onnx_errors():
                outputs = self._session.run(None, {self._name: batch})
            if max(output.ndim for output in outputs) < 3:
                raise ModelError("the graph does its own NMS; export it without --end2end")
            if not all(np.isfinite(output).all() for output in outputs):
                raise ModelError("its outputs hold NaN or infinity; if it is float16, try float32")
        return [output[:1] for output in outputs]


def _fastest_session(path: Path) -> Any:
    """A session on a GPU, if onnxruntime has one that starts, or else on the CPU."""
    options = onnxruntime.SessionOptions()
    # Threads that spin between runs would take the cores from the decoding of images.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if gpus := [name for name in onnxruntime.get_available_providers() if name in _GPU_PROVIDERS]:
        with suppress(ModelError), onnx_errors():
            return open_session(path, options, gpus)
    with onnx_errors():
        return open_session(path, options)
