"""Opens an ONNX file, and runs it or a part of it. A part runs within limits of memory and time."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]
from onnx import external_data_helper, helper, shape_inference

from anchorkit.errors import ModelError
from anchorkit.geometry.placement import size_wh

MAX_BYTES = 2 << 30
MAX_SECONDS = 60.0

_DAMAGED = "the ONNX file is cut short or damaged; copy or export it again"
_MAX_FED_VALUES = MAX_BYTES // 8
_SMALL_TENSOR = 64  # shapes, axes and scales, whose values shape inference reads
_IR_VERSION = 8  # one that every supported onnxruntime reads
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
    is_whole = model.graph.node and model.graph.output and model.opset_import
    # Protobuf gives bytes for a name that is not text.
    names = (name for node in model.graph.node for name in (node.op_type, node.name))
    if not (is_whole and all(isinstance(name, str) for name in names)):
        raise ModelError(_DAMAGED)
    _sort_nodes(model.graph)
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


def _sort_nodes(graph: onnx.GraphProto) -> None:
    """onnxruntime's conversion to float16, as for `half=True`, puts its casts after their users."""
    makers = {name: i for i, node in enumerate(graph.node) for name in node.output if name}
    needs = {i: [makers[n] for n in node.input if n in makers] for i, node in enumerate(graph.node)}
    if any(maker >= i for i, own in needs.items() for maker in own):
        try:
            graph.node.extend([graph.node[i] for i in TopologicalSorter(needs).static_order()])
        except CycleError:
            raise ModelError(_DAMAGED) from None
        del graph.node[: len(needs)]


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


class Feed(NamedTuple):
    """A tensor of zeros."""

    name: str
    element_type: int
    shape: tuple[int, ...]

    @property
    def info(self) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(self.name, self.element_type, self.shape)

    def array(self) -> Any:
        return np.zeros(self.shape, helper.tensor_dtype_to_np_dtype(self.element_type))


def nodes_before(
    graph: onnx.GraphProto,
    names: Iterable[str],
    stop_at: Callable[[onnx.NodeProto], bool] | None = None,
) -> list[onnx.NodeProto]:
    """The nodes that `names` come from, in order, back to and with those to `stop_at`."""
    needed, nodes = set(names), []
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            nodes.append(node)
            if not (stop_at and stop_at(node)):
                needed.update(filter(None, node.input))
    return nodes[::-1]


def constants_of(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> list[onnx.TensorProto]:
    used = {name for node in nodes for name in node.input}
    return [tensor for tensor in graph.initializer if tensor.name in used]


def standalone(graph: onnx.GraphProto, whole: onnx.ModelProto, folder: Path) -> onnx.ModelProto:
    """A model of `graph`, a part of `whole`, that refers to no file."""
    model = helper.make_model(graph, opset_imports=whole.opset_import, ir_version=_IR_VERSION)
    for tensor in filter(external_data_helper.uses_external_data, tensors_in(model)):
        external_data_helper.load_external_data_for_tensor(tensor, str(folder))
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return model


def run_nodes(
    whole: onnx.ModelProto,
    folder: Path,
    nodes: Sequence[onnx.NodeProto],
    feeds: Sequence[Feed],
    names: Sequence[str],
) -> dict[str, Any]:
    """The tensors `names`, as `nodes` of `whole` compute them from `feeds`."""
    if sum(math.prod(feed.shape) for feed in feeds) > _MAX_FED_VALUES:
        raise ModelError("its tensors are too large to run; export it with a batch of one")
    with onnx_errors():
        inputs = [feed.info for feed in feeds]
        outputs = [onnx.ValueInfoProto(name=name) for name in names]
        graph = helper.make_graph(nodes, "part", inputs, outputs, constants_of(whole.graph, nodes))
        model = standalone(graph, whole, folder)
        session = open_session(model.SerializeToString(), _limited_options())
        run_options = onnxruntime.RunOptions()
        run_options.log_severity_level = 4
        timer = threading.Timer(MAX_SECONDS, setattr, (run_options, "terminate", True))
        timer.start()
        try:
            results = session.run(None, {feed.name: feed.array() for feed in feeds}, run_options)
        finally:
            timer.cancel()
    return dict(zip(names, results, strict=True))


def _limited_options() -> Any:
    _register_arena()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.use_env_allocators", "1")
    # Folding constants would allocate outside the arena.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return options


@cache
def _register_arena() -> None:
    """The limit applies only to sessions that ask for the shared allocator."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    limit = onnxruntime.OrtArenaCfg({"max_mem": MAX_BYTES})
    with suppress(RuntimeError):  # the program has registered one of its own
        onnxruntime.create_and_register_allocator(memory, limit)


def feeds_for(
    model: onnx.ModelProto, folder: Path, names: list[str], shape: tuple[int, ...]
) -> list[Feed]:
    """The type and shape of the tensors `names`, for an input of `shape`."""
    first = image_inputs(model.graph)[0]
    image_feed = Feed(first.name, first.type.tensor_type.elem_type, shape)
    nodes = nodes_before(model.graph, names)
    found = _inferred(model, folder, nodes, image_feed)
    if found.keys() >= set(names):
        return [found[name] for name in names]
    # Inference stops at a size that the graph computes, as for the padding in YOLOv3-tiny.
    return [
        Feed(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in run_nodes(model, folder, nodes, [image_feed], names).items()
    ]


def _inferred(
    model: onnx.ModelProto, folder: Path, nodes: list[onnx.NodeProto], image_feed: Feed
) -> dict[str, Feed]:
    """The tensors whose shapes follow from the input's. No weights are copied."""
    constants = model.graph.initializer
    small = [tensor for tensor in constants if math.prod(tensor.dims) <= _SMALL_TENSOR]
    large = [tensor for tensor in constants if math.prod(tensor.dims) > _SMALL_TENSOR]
    with onnx_errors():
        weights = [Feed(each.name, each.data_type, tuple(each.dims)).info for each in large]
        graph = helper.make_graph(nodes, "shapes", [image_feed.info, *weights], [], small)
        inferred = shape_inference.infer_shapes(standalone(graph, model, folder))
    return {
        value.name: Feed(value.name, value.type.tensor_type.elem_type, shape)
        for value in inferred.graph.value_info
        if (shape := shape_of(value)) and all(shape)
    }
