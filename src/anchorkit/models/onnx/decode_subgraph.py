"""The part of a graph that follows its last convolutions, cut off so that it can run alone.

Exporters write the decoding in many ways: sliced in place or split, constants folded or not, four
times the anchors or once. All of them turn logits of zero into each slot's anchor.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import onnx

from anchorkit.models.onnx.graph import tensors_in
from anchorkit.models.onnx.output_convs import OutputConv
from anchorkit.models.onnx.run_subgraph import Feed, constants_of, nodes_before, run_nodes

_CONVOLUTIONS = {"Conv", "ConvInteger", "QLinearConv", "FusedConv"}
_QUANTISER = "DynamicQuantizeLinear"
_ACTIVATIONS = {"Sigmoid", "Exp"}
_NOT_ARITHMETIC = {"NonMaxSuppression", "If", "Loop", "Scan"}


class DecodeSubgraph:
    """The nodes between the last convolutions and `outputs`."""

    def __init__(self, model: onnx.ModelProto, folder: Path, outputs: Iterable[str]) -> None:
        self._model, self._folder, self.outputs = model, folder, list(outputs)
        nodes = nodes_before(model.graph, self.outputs, stop_at={*_CONVOLUTIONS, _QUANTISER})
        # Dynamic quantisation passes the scale of a convolution's input on to its output.
        self._scales = [
            Feed(name, onnx.TensorProto.FLOAT, ())
            for node in nodes
            if node.op_type == _QUANTISER
            for name in node.output[1:2]
        ]
        self.convolutions = [node.output[0] for node in nodes if node.op_type in _CONVOLUTIONS]
        self.nodes = [node for node in nodes if node.op_type not in _CONVOLUTIONS]
        self._constants = constants_of(model.graph, self.nodes)

    def constant_shapes(self) -> list[tuple[int, ...]]:
        parts = [*self._constants, *self.nodes]
        return [tuple(tensor.dims) for part in parts for tensor in tensors_in(part)]

    @property
    def decodes(self) -> bool:
        """Whether anything is multiplied after an activation, as a box's size must be."""
        activated: set[str] = set()
        for node in self.nodes:
            follows = not activated.isdisjoint(node.input)
            if follows and node.op_type in ("Mul", "Pow"):
                return True
            if node.op_type in _ACTIVATIONS or (follows and node.op_type != "Shape"):
                activated.update(node.output)
        return False

    def run(
        self, convs: list[OutputConv], shape_nhw: tuple[int, int, int], logit: Literal[0, 1]
    ) -> dict[str, Any]:
        """The outputs and the concatenations, by name, when every activation is given `logit`.

        Leaves out those that need more than arithmetic, such as NMS.
        """
        n, h, w = shape_nhw
        feeds = [
            Feed(c.name, c.element_type, (n, c.channels, h // c.stride, w // c.stride))
            for c in convs
        ]
        feeds += self._scales
        known = {"", *(feed.name for feed in feeds), *(tensor.name for tensor in self._constants)}
        nodes = []
        for node in self.nodes:
            is_arithmetic = not node.domain and node.op_type not in _NOT_ARITHMETIC
            if is_arithmetic and known.issuperset(node.input):
                nodes += _with_fixed_input(node, logit) if node.op_type in _ACTIVATIONS else [node]
                known.update(node.output)
        joined = [name for node in nodes if node.op_type == "Concat" for name in node.output]
        names = [name for name in dict.fromkeys([*self.outputs, *joined]) if name in known]
        return run_nodes(self._model, self._folder, nodes, feeds, names) if names else {}


def _with_fixed_input(activation: onnx.NodeProto, logit: Literal[0, 1]) -> list[onnx.NodeProto]:
    """`activation` applied to `logit` instead of its input, which a bias or a scale may change.

    x - x is 0 and its exponential 1, in whatever shape and number type x has.
    """
    zero, one = (f"{''.join(activation.output)} fixed at {value}" for value in (0, 1))
    return [
        onnx.helper.make_node("Sub", [*activation.input] * 2, [zero]),
        onnx.helper.make_node("Exp", [zero], [one]),
        onnx.helper.make_node(activation.op_type, [one if logit else zero], activation.output),
    ]
