"""Opens an ONNX file, and describes its image input."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnxruntime
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]

from anchorkit.errors import ModelError
from anchorkit.geometry.placement import size_wh

# Named one by one, because onnxruntime also has a provider that sends the input to a server.
_GPU_PROVIDERS = {f"{name}ExecutionProvider" for name in ("CUDA", "ROCM", "MIGraphX", "Dml")}


class ImageInput(NamedTuple):
    """`batch` and `size_wh` are None if they are dynamic."""

    batch: int | None
    channels: int
    channels_last: bool
    size_wh: tuple[int, int] | None

    @classmethod
    def from_shapes(cls, shapes: Sequence[Sequence[object]]) -> ImageInput:
        """From the shapes of all of a graph's inputs. Anything but a size is a dynamic axis."""
        sizes = [[n if isinstance(n, int) and n > 0 else None for n in shape] for shape in shapes]
        match sizes:
            case [[batch, 1 | 3 as channels, h, w]]:
                channels_last = False
            case [[batch, h, w, 1 | 3 as channels]]:
                channels_last = True
            case _:
                raise ModelError(f"its inputs have shapes {sizes}; expected one batch of images")
        fixed_wh = size_wh((w, h), "its input size") if w and h else None
        return cls(batch, channels, channels_last, fixed_wh)

    def shape(self, input_wh: tuple[int, int]) -> tuple[int, ...]:
        (w, h), batch = input_wh, self.batch or 1
        return (batch, h, w, self.channels) if self.channels_last else (batch, self.channels, h, w)


def load_graph(path: Path) -> onnx.ModelProto:
    """The model without its external data, which is checked to lie in the model's folder."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    # The operator sets come after the graph, so a file cut between two fields lacks them.
    if not (model.graph.node and model.graph.output and model.opset_import):
        raise ModelError("the ONNX file is cut short or damaged; copy or export it again")
    entries = (entry for tensor in tensors_in(model) for entry in tensor.external_data)
    for location in {entry.value for entry in entries if entry.key == "location"}:
        _check_location(path, location)
    return model


def image_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Old exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def shape_of(value: onnx.ValueInfoProto) -> tuple[int, ...]:
    """0 means a dynamic or unknown axis."""
    return tuple(max(axis.dim_value, 0) for axis in value.type.tensor_type.shape.dim)


def tensors_in(message: Any) -> Iterator[onnx.TensorProto]:
    """Every tensor, also in attributes, subgraphs and functions. Protobuf limits the depth."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from tensors_in(child)


def open_session(model: bytes | Path, options: Any, providers: Sequence[str] = ()) -> Any:
    """An onnxruntime session that logs nothing. The CPU runs what `providers` do not."""
    options.log_severity_level = 4
    providers = [*providers, "CPUExecutionProvider"]
    return onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)


def fastest_session(path: Path) -> Any:
    """A session on a GPU, if onnxruntime has one that starts, or else on the CPU."""
    options = onnxruntime.SessionOptions()
    # Threads that spin between runs would take the cores from the decoding of images.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if gpus := [name for name in onnxruntime.get_available_providers() if name in _GPU_PROVIDERS]:
        with suppress(ModelError), onnx_errors():
            return open_session(path, options, gpus)
    with onnx_errors():
        return open_session(path, options)


@contextmanager
def onnx_errors() -> Iterator[None]:
    """Wraps calls to onnx and onnxruntime, whose errors have no common class but Exception."""
    try:
        yield
    except Exception as error:
        raise ModelError(f"the graph cannot be run: {' '.join(str(error).split())[:400]}") from None


def _check_location(path: Path, location: str) -> None:
    # A download cache links a model and its data to files that lie together elsewhere.
    folders = path.parent.resolve(), path.resolve().parent
    try:
        target = (path.parent / location).resolve()
        is_inside = any(target.is_relative_to(folder) for folder in folders)
    except (ValueError, TypeError, RuntimeError):
        is_inside = False
    if not is_inside:
        raise ModelError(f"it keeps data in {location!r}, which is outside its folder")
    if not target.is_file():
        raise ModelError(f"it keeps data in {location!r}, which is missing; copy that beside it")
