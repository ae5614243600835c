"""Opens an ONNX file, and runs it or a part of it. A part runs within limits of memory and time."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]
from onnx import external_data_helper, helper, shape_inference

from anchorkit.errors import ModelError
from anchorkit.geometry.placement import size_wh

Node: TypeAlias = onnx.NodeProto

MAX_BYTES = 2 << 30
MAX_SECONDS = 60.0

_DAMAGED = "the ONNX file is cut short or damaged; copy or export it again"
_MAX_FED_VALUES = MAX_BYTES // 8
_MAX_METADATA_CHARS = 1 << 20
_SMALL_TENSOR = 64  # shapes, axes and scales, whose values shape inference reads
_IR_VERSION = 8  # one that every supported onnxruntime reads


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


class Feed(NamedTuple):
    """A tensor of zeros."""

    name: str
    element_type: int
    shape: tuple[int, ...]


class OnnxFile:
    """A model without its external data, which is checked to lie in the model's folder."""

    def __init__(self, path: Path) -> None:
        try:
            model = onnx.load(path, format="protobuf", load_external_data=False)
        except DecodeError:
            raise ModelError(_DAMAGED) from None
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
        self.path, self.graph, self._opsets = path, model.graph, model.opset_import
        self.metadata = {
            each.key: each.value[:_MAX_METADATA_CHARS] for each in model.metadata_props
        }
        # Old exporters list the weights as inputs too.
        weights = {tensor.name for tensor in self.graph.initializer}
        self.inputs = [value for value in self.graph.input if value.name not in weights]

    def nodes_before(
        self, names: Iterable[str], stop_at: Callable[[Node], bool] | None = None
    ) -> list[Node]:
        """The nodes that `names` come from, in order, back to and with those to `stop_at`."""
        needed, nodes = set(names), []
        for node in reversed(self.graph.node):
            if not needed.isdisjoint(node.output):
                nodes.append(node)
                if not (stop_at and stop_at(node)):
                    needed.update(filter(None, node.input))
        return nodes[::-1]

    def constants_of(self, nodes: Iterable[Node]) -> list[onnx.TensorProto]:
        used = {name for node in nodes for name in node.input}
        return [tensor for tensor in self.graph.initializer if tensor.name in used]

    def feeds_for(self, names: list[str], shape: tuple[int, ...]) -> list[Feed]:
        """The type and shape of the tensors `names`, for an input of `shape`."""
        image = Feed(self.inputs[0].name, self.inputs[0].type.tensor_type.elem_type, shape)
        nodes, feeds, small = self.nodes_before(names), [image], []
        for tensor in self.graph.initializer:
            if math.prod(tensor.dims) <= _SMALL_TENSOR:
                small.append(tensor)
            else:  # as an input it is not copied
                feeds.append(Feed(tensor.name, tensor.data_type, tuple(tensor.dims)))
        with onnx_errors():
            inferred = shape_inference.infer_shapes(self._part(nodes, feeds, [], small))
        found = {
            value.name: Feed(value.name, value.type.tensor_type.elem_type, shape)
            for value in inferred.graph.value_info
            if (shape := shape_of(value)) and all(shape)
        }
        if found.keys() >= set(names):
            return [found[name] for name in names]
        # Inference stops at a size that the graph computes, as for the padding in YOLOv3-tiny.
        return [
            Feed(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in self.run(nodes, [image], names).items()
        ]

    def run(self, nodes: list[Node], feeds: list[Feed], names: list[str]) -> dict[str, Any]:
        """The tensors `names`, as `nodes` compute them from `feeds`."""
        if sum(math.prod(feed.shape) for feed in feeds) > _MAX_FED_VALUES:
            raise ModelError("its tensors are too large to run; export it with a batch of one")
        with onnx_errors():
            model = self._part(nodes, feeds, names, self.constants_of(nodes))
            session = open_session(model.SerializeToString(), _limited_options())
            zeros = {
                feed.name: np.zeros(feed.shape, helper.tensor_dtype_to_np_dtype(feed.element_type))
                for feed in feeds
            }
            options = onnxruntime.RunOptions()
            options.log_severity_level = 4
            timer = threading.Timer(MAX_SECONDS, setattr, (options, "terminate", True))
            timer.start()
            try:
                return dict(zip(names, session.run(None, zeros, options), strict=True))
            finally:
                timer.cancel()

    def _part(
        self, nodes: list[Node], feeds: list[Feed], names: list[str], constants: list[Any]
    ) -> onnx.ModelProto:
        """A model of these nodes that refers to no file."""
        inputs = [helper.make_tensor_value_info(*feed) for feed in feeds]
        outputs = [onnx.ValueInfoProto(name=name) for name in names]
        graph = helper.make_graph(nodes, "part", inputs, outputs, constants)
        model = helper.make_model(graph, opset_imports=self._opsets, ir_version=_IR_VERSION)
        for tensor in filter(external_data_helper.uses_external_data, tensors_in(model)):
            external_data_helper.load_external_data_for_tensor(tensor, str(self.path.parent))
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
        return model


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
