"""Runs part of an ONNX graph on zeros, within limits of memory and time."""

from __future__ import annotations

import math
import threading
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import external_data_helper, helper

from anchorkit.errors import ModelError
from anchorkit.models.onnx.graph import onnx_errors, open_session, tensors_in

MAX_BYTES = 2 << 30
MAX_SECONDS = 60.0

_MAX_FED_VALUES = MAX_BYTES // 8
_IR_VERSION = 8  # one that every supported onnxruntime reads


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
    graph: onnx.GraphProto, names: Iterable[str], stop_at: Collection[str] = ()
) -> list[onnx.NodeProto]:
    """The nodes that `names` come from, in order, back to and with the operators `stop_at`."""
    needed, nodes = set(names), []
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            nodes.append(node)
            if node.op_type not in stop_at:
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
