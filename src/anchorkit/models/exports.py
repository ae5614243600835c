"""Reads the head of an ONNX export. A graph cut at the convolutions gives only a part of it.

Exporters write the decoding in many ways: sliced in place or split, constants folded or not, four
times the anchors or once. All of them turn logits of zero into each slot's anchor, so the part of
the graph after its last convolutions is run on known logits.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx

from anchorkit.detector.assigners.region import REG_MAX
from anchorkit.errors import ModelError, Problem
from anchorkit.geometry.arrays import Floats, sigmoid
from anchorkit.geometry.placement import size_wh
from anchorkit.head import Flavour, Head
from anchorkit.head.coding import size_factor
from anchorkit.models.graphs import (
    Feed,
    ImageInput,
    Node,
    OnnxFile,
    onnx_errors,
    shape_of,
    tensors_in,
)
from anchorkit.models.model import (
    CLASSIFIER,
    Model,
    check_has_anchors,
    coarse_scores,
    extra_outputs,
    head_from_levels,
    head_outputs,
    listed_names,
    model_of,
    rotated_boxes,
    same_anchors,
    split_head,
)

_PROBE_WH = (256, 256)  # for a graph that takes any size: a multiple of every stock stride
_MIN_CHANNELS = 6  # a box, objectness and one class
_LAYERS = {"detect": "Detect", "segment": "Segment", "pose": "Pose", "obb": "OBB"}
_FIX = "take them from the checkpoint that it was exported from"
_CUT = f"the graph is cut at the convolutions, so it holds no anchors; {_FIX}"
_UNKNOWN = (
    "the graph does not end as a known detector does; expected YOLOv2 to v5, v7, YOLOX, or "
    "Ultralytics' YOLOv8 to YOLO26"
)
_UNREADABLE = (
    "the graph decodes its boxes, but not in a way that shows its anchors. Either the model is "
    f"anchor-free, or quantisation hides the anchors; then {_FIX}"
)
_CONVOLUTIONS = {"Conv", "ConvInteger", "QLinearConv", "FusedConv"}
_QUANTISER = "DynamicQuantizeLinear"
_ACTIVATIONS = {"Sigmoid", "Exp"}
_NOT_ARITHMETIC = {"NonMaxSuppression", "If", "Loop", "Scan"}
_STATIC_QUANTISERS = {"QuantizeLinear", "DequantizeLinear"}
# These pass values on as they are, but for rounding.
_MOVES = _STATIC_QUANTISERS | {
    *(_QUANTISER, "Cast", "Identity", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze"),
    *("Concat", "QLinearConcat", "Split", "Slice", "ScatterND", "ReduceMax", "TopK"),
}


class OutputConv(NamedTuple):
    """The output of one of the last convolutions."""

    name: str
    element_type: int
    channels: int
    stride: int  # 0 unless it is a grid over the input


def read_export(path: Path) -> Model:
    file = OnnxFile(path)
    subgraph = DecodeSubgraph(file)
    image = ImageInput.from_shapes(list(map(shape_of, file.inputs)))
    if subgraph.classifies:
        raise ModelError(CLASSIFIER)
    run_wh = image.size_wh or _PROBE_WH
    feeds = file.feeds_for(subgraph.convolutions, image.shape(run_wh))
    convs = sorted((_output_conv(each, run_wh) for each in feeds), key=lambda conv: conv.stride)
    if not convs or not convs[0].stride:
        raise ModelError(_UNKNOWN)
    names = listed_names(_literal(file.metadata.get("names")))
    if len({conv.stride for conv in convs}) < len(convs):
        model = _anchor_free(subgraph, convs, image, len(names) or None)
    elif "task" in file.metadata or any(conv.channels < _MIN_CHANNELS for conv in convs):
        raise ModelError(_UNKNOWN)
    else:
        model = _anchor_based(subgraph, convs, image)
    classes = model.classes or len(names) or None
    names = names if len(names) == classes else ()
    return _with_coarse_scores(replace(model, classes=classes, class_names=names), subgraph)


def _anchor_free(
    subgraph: DecodeSubgraph, convs: list[OutputConv], image: ImageInput, classes: int | None
) -> Model:
    """From the convolutions for boxes and for classes on each level."""
    path, metadata = subgraph.file.path, subgraph.file.metadata
    by_stride = groupby(convs, key=lambda conv: conv.stride)
    channels = {stride: [conv.channels for conv in own] for stride, own in by_stride}
    layer = _LAYERS.get(metadata.get("task", ""), "")
    head = split_head(channels, classes, is_v8=bool(layer))
    if head is None or not (layer or _is_plausible(head, subgraph)):
        raise ModelError(_UNKNOWN)
    final_rows = (sum(subgraph.shape[1:2]) or head.traits.max_det) if subgraph.selects else None
    args: dict[str, Any] = {}
    if isinstance(size := _literal(metadata.get("imgsz")), list):
        args["imgsz"] = list(size_wh(size, "its recorded size"))
    assumed = f"The graph does not name its trainer. It is read as {head.traits.words}."
    return model_of(
        head,
        path,
        "onnx",
        input_size=image.size_wh,
        problems=rotated_boxes(path, layer),
        assumptions=() if layer else (assumed,),
        final_rows=final_rows,
        layer=layer,
        train_args=args,
    )


def _is_plausible(head: Head, subgraph: DecodeSubgraph) -> bool:
    """For a graph that names no task. YOLOv6 and decoupled YOLOv5 heads end in the same way."""
    # They put an objectness of 1 into their rows.
    if not head.coding.has_objectness and subgraph.shape[2:] == (5 + head.classes,) != (6,):
        return False
    # YOLOv5's exporter records the stride. Of its forks, only those with a DFL decode as v8 does.
    usual = (REG_MAX,) if "stride" in subgraph.file.metadata else (REG_MAX, 1, None)
    return subgraph.has_dfl or head.reg_max in usual


def _anchor_based(subgraph: DecodeSubgraph, convs: list[OutputConv], image: ImageInput) -> Model:
    """From one convolution on each level, which predicts all of a slot."""
    path, classes, why = subgraph.file.path, None, _UNREADABLE
    size = image.size_wh or subgraph.traced_size(convs[0].stride)
    run = partial(subgraph.run, convs, image.batch or 1, size or _PROBE_WH)
    at_zero = run(logit=0)
    if subgraph.decodes:
        for rows, ones in zip(at_zero.values(), run(logit=1).values(), strict=True):
            if rows.ndim == 3 and rows.size and rows.shape[2] >= _MIN_CHANNELS:
                zeros, ones = np.array([rows[0], ones[0]], dtype=np.float64)
                if head := _recover_head(zeros, ones, convs, size or _PROBE_WH):
                    check_has_anchors(head)
                    problems = extra_outputs(path, rows.shape[2], head.classes)
                    return model_of(head, path, "onnx", input_size=size, problems=problems)
    else:
        shapes = [at_zero[name].shape for name in subgraph.outputs if name in at_zero]
        counts = (s[-1] - 5 for s in shapes if len(s) == 5 and s[-1] >= _MIN_CHANNELS)
        classes, why = next(counts, None), _CUT
    return Model(
        path=path,
        format="onnx",
        head=None,
        strides=tuple(conv.stride for conv in convs),
        classes=classes,
        input_size=size,
        problems=(Problem("no_anchors", why, str(path)),),
    )


def _with_coarse_scores(model: Model, subgraph: DecodeSubgraph) -> Model:
    # onnxruntime's QOperator format adds a suffix to the names that it replaces.
    nodes = tuple(node.name.removesuffix("_quant") for node in subgraph.arithmetic)
    how = "`anchorkit inspect` lists them" if all(nodes) else "give them names first"
    fix = f"Quantise again, with the nodes after the last convolutions left in float; {how}."
    if not (problems := coarse_scores(model.path, subgraph.score_step, fix)):
        return model
    listed = nodes if all(nodes) else ()
    return replace(model, problems=(*problems, *model.problems), nodes_to_exclude=listed)


def _output_conv(tensor: Feed, input_wh: tuple[int, int]) -> OutputConv:
    if len(tensor.shape) != 4 or not all(tensor.shape):
        return OutputConv(tensor.name, tensor.element_type, channels=0, stride=0)
    _, channels, rows, columns = tensor.shape
    stride = input_wh[0] // columns
    is_grid = (columns * stride, rows * stride) == input_wh
    return OutputConv(tensor.name, tensor.element_type, channels, stride if is_grid else 0)


def _literal(text: str | None) -> object:
    """The trainers record metadata as the text of Python values."""
    try:
        return ast.literal_eval(text or "")
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


class DecodeSubgraph:
    """The nodes between the last convolutions and the head's `outputs`. `shape` is the first's."""

    def __init__(self, file: OnnxFile) -> None:
        values = file.graph.output
        kept = [values[index] for index in head_outputs([len(shape_of(each)) for each in values])]
        self.file, self.outputs, self.shape = file, [each.name for each in kept], shape_of(kept[0])
        dfl = _dfl_nodes(file.graph)
        self.has_dfl = bool(dfl)

        def is_last(node: Node) -> bool:
            return node.op_type in (*_CONVOLUTIONS, _QUANTISER) and dfl.isdisjoint(node.output)

        nodes = file.nodes_before(self.outputs, stop_at=is_last)
        # Dynamic quantisation passes the scale of a convolution's input on to its output.
        self._scales = [
            Feed(name, onnx.TensorProto.FLOAT, ())
            for node in nodes
            if node.op_type == _QUANTISER
            for name in node.output[1:2]
        ]
        # A dynamic export also looks at the shapes of earlier tensors, to make its grid.
        valued = file.nodes_before(self.outputs, lambda n: is_last(n) or n.op_type == "Shape")
        last = [node for node in valued if node.op_type in _CONVOLUTIONS and is_last(node)]
        self.convolutions = [name for node in last for name in node.output[:1]]
        self.nodes = [node for node in nodes if node.op_type == _QUANTISER or not is_last(node)]
        self._operators = {node.op_type for node in self.nodes}
        self._constants = file.constants_of(self.nodes)

    def traced_size(self, finest_stride: int) -> tuple[int, int] | None:
        """YOLOv7's `--dynamic` takes any input size, but keeps the grids of the size it traced."""
        shapes = (
            each.dims for part in (*self._constants, *self.nodes) for each in tensors_in(part)
        )
        grids = [s[2:4] for s in shapes if len(s) == 5 and s[4] == 2 and s[2] * s[3] > 1]
        rows, columns = max(grids, default=(0, 0))
        return (columns * finest_stride, rows * finest_stride) if grids else None

    @property
    def selects(self) -> bool:
        """Whether the graph chooses the final detections."""
        return not self._operators.isdisjoint({"NonMaxSuppression", "TopK"})

    @property
    def classifies(self) -> bool:
        """Whether the outputs are scores of whole images, and not detections."""
        is_pooled = not self._operators.isdisjoint({"GlobalAveragePool", "ReduceMean", "Gemm"})
        return len(self.shape) == 2 and not self.selects and (is_pooled or not self.decodes)

    @property
    def arithmetic(self) -> list[Node]:
        """The nodes that work on the convolutions' values, without those that quantise them."""
        nodes = _downstream(self.nodes, set(self.convolutions), lambda op: op != "Shape")
        return [node for node in nodes if node.op_type not in _STATIC_QUANTISERS]

    @property
    def score_step(self) -> float:
        """The largest step with which a sigmoid's values are quantised. 0 if they stay floats."""
        sigmoids = {
            name for node in self.nodes if "Sigmoid" in node.op_type for name in node.output
        }
        moves = _downstream(self.nodes, sigmoids, _MOVES.__contains__)
        names = {name for n in moves if n.op_type in _STATIC_QUANTISERS for name in n.input[1:2]}
        constants = {tensor.name: tensor for tensor in self._constants} | {
            name: tensor
            for node in self.nodes
            if node.op_type == "Constant"
            for name, tensor in zip(node.output, tensors_in(node), strict=False)
        }
        with onnx_errors():
            folder, scales = str(self.file.path.parent), names & constants.keys()
            steps = (onnx.numpy_helper.to_array(constants[name], folder) for name in scales)
            return max((float(step.min()) for step in steps), default=0.0)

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
        self, convs: list[OutputConv], batch: int, input_wh: tuple[int, int], logit: Literal[0, 1]
    ) -> dict[str, Any]:
        """The outputs and the concatenations, by name, when every activation is given `logit`.

        Leaves out those that need more than arithmetic, such as NMS.
        """
        (w, h), feeds = input_wh, list(self._scales)
        for name, element_type, channels, stride in convs:
            feeds.append(Feed(name, element_type, (batch, channels, h // stride, w // stride)))
        known = {"", *(feed.name for feed in feeds), *(tensor.name for tensor in self._constants)}
        nodes = []
        for node in self.nodes:
            is_arithmetic = not node.domain and node.op_type not in _NOT_ARITHMETIC
            if is_arithmetic and known.issuperset(node.input):
                nodes += _with_fixed_input(node, logit) if node.op_type in _ACTIVATIONS else [node]
                known.update(node.output)
        joined = [name for node in nodes if node.op_type == "Concat" for name in node.output]
        names = [name for name in dict.fromkeys([*self.outputs, *joined]) if name in known]
        return self.file.run(nodes, feeds, names) if names else {}


def _downstream(
    nodes: Iterable[Node], names: set[str], passes: Callable[[str], bool]
) -> list[Node]:
    """The nodes that the tensors `names` reach through operators that `passes` accepts."""
    reached, found = set(names), []
    for node in nodes:
        if passes(node.op_type) and not reached.isdisjoint(node.input):
            reached.update(node.output)
            found.append(node)
    return found


def _dfl_nodes(graph: onnx.GraphProto) -> set[str]:
    """The outputs of the nodes from a softmax to the convolution that takes its mean."""
    shares = {name for node in graph.node if "Softmax" in node.op_type for name in node.output}
    moves = _downstream(graph.node, shares, _MOVES.__contains__)
    shares.update(name for node in moves for name in node.output)
    means = _downstream(graph.node, shares, _CONVOLUTIONS.__contains__)
    return {name for node in (*moves, *means) for name in node.output} if means else set()


def _with_fixed_input(activation: Node, logit: Literal[0, 1]) -> list[Node]:
    """`activation` applied to `logit` instead of its input, which a bias or a scale may change.

    x - x is 0 and its exponential 1, in whatever shape and number type x has.
    """
    zero, one = (f"{''.join(activation.output)} fixed at {value}" for value in (0, 1))
    return [
        onnx.helper.make_node("Sub", [*activation.input] * 2, [zero]),
        onnx.helper.make_node("Exp", [zero], [one]),
        onnx.helper.make_node(activation.op_type, [one if logit else zero], activation.output),
    ]


def _recover_head(
    at_zero: Floats, at_one: Floats, convs: Sequence[OutputConv], input_wh: tuple[int, int]
) -> Head | None:
    """From one image's rows (slots, fields) for logits of 0, and for logits of 1.

    None unless every row is a YOLO slot: centred in its cell, with one of its level's anchors.
    """
    classes = int(np.isclose(at_zero[0, 5:], 0.5).sum())
    if not (classes and np.isfinite([at_zero, at_one]).all() and np.allclose(at_zero[:, 4], 0.5)):
        return None
    unit = np.tile(input_wh, 2) if at_zero[:, :2].max() < 1 else np.ones(4)
    boxes_px, at_one_px = at_zero[:, :4] * unit, at_one[:, :4] * unit
    channels = {conv.stride: conv.channels for conv in convs}
    anchors, first_rows, start = {}, {}, 0
    while start < len(boxes_px):
        stride = round(2 * boxes_px[start, 0])
        n_anchors = channels.pop(stride, 0) // at_zero.shape[1]
        level = _level_anchors(boxes_px[start:], n_anchors, stride, input_wh) if n_anchors else None
        if level is None:
            return None
        anchors[stride], first_rows[stride] = level, start
        start += n_anchors * (input_wh[0] // stride) * (input_wh[1] // stride)
    strides = sorted(anchors)
    firsts = [first_rows[stride] for stride in strides]
    levels = [anchors[stride] for stride in strides]
    return _matching_head(levels, strides, classes, boxes_px[firsts], at_one_px[firsts])


def _level_anchors(
    boxes_px: Floats, n_anchors: int, stride: int, input_wh: tuple[int, int]
) -> Floats | None:
    """(A, 2) from the level that `boxes_px` starts with."""
    rows, columns = input_wh[1] // stride, input_wh[0] // stride
    level = boxes_px[: n_anchors * rows * columns]
    if len(level) < n_anchors * rows * columns:
        return None
    centres_px = (np.indices((rows, columns))[::-1].reshape(2, -1).T + 0.5) * stride
    # torch's exports go anchor by anchor, TensorFlow's cell by cell.
    for planes in level.reshape(n_anchors, -1, 4), level.reshape(-1, n_anchors, 4).swapaxes(0, 1):
        anchors = planes[:, :1, 2:]
        expected = np.concatenate(np.broadcast_arrays(centres_px, anchors), axis=2)
        if same_anchors(planes, expected):
            return anchors[:, 0].astype(np.float32).astype(np.float64)
    return None


def _matching_head(
    anchors: list[Floats], strides: list[int], classes: int, at_zero: Floats, at_one: Floats
) -> Head | None:
    """The head whose formulas move each level's box from `at_zero` to `at_one`, (levels, 4)."""
    logit = np.ones(1)
    scale_x_y = ((at_one[:, 0] - at_zero[:, 0]) / strides / (sigmoid(logit) - 0.5)).round(2)
    for squared in (True, False):
        if np.allclose(at_one[:, 2:], at_zero[:, 2:] * size_factor(logit, squared), rtol=0.01):
            flavour: Flavour = "v5" if squared else "v3"
            if not (scale_x_y == (2 if squared else 1)).all():
                flavour = "v4"
            options = {"scale_x_y": scale_x_y, "new_coords": squared and flavour == "v4"}
            return head_from_levels(flavour, anchors, strides, classes=classes, **options)
    return None
