"""Small ONNX detectors with weights set by hand, so that their detections are known.

The finest level's first anchor fires, as class 1, in each cell that is mostly red. Every box
logit is 0, so the box is that anchor, centred on the cell.
"""

import numpy as np
from PIL import Image

ANCHORS = np.array(
    [[[10, 14], [16.5, 30], [33, 23]], [[30, 61], [62, 45.25], [59, 119]]], dtype=np.float32
)
STRIDES = (8, 16)
CLASSES = 2
FIELDS = 5 + CLASSES
INPUT_WH = (96, 64)
CONFIDENCE = 1 / (1 + np.exp(-10)) / (1 + np.exp(-3))

YAML = """nc: {classes}
depth_multiple: 1
width_multiple: 1
anchors: {anchors}
backbone:
  - [-1, 1, Conv, [8, 3, 2]]
  - [-1, 1, Conv, [8, 3, 2]]
  - [-1, 1, Conv, [8, 3, 2]]
  - [-1, 1, Conv, [8, 3, 2]]
head:
  - [[2, 3], 1, Detect, [nc, anchors]]
"""


def write_yaml(path, anchors=ANCHORS, classes=CLASSES):
    rows = anchors if isinstance(anchors, int) else np.reshape(anchors, (2, -1)).tolist()
    path.write_text(YAML.format(anchors=rows, classes=classes))
    return path


def write_cfg(path, net="", yolo=""):
    """A Darknet cfg with the same levels."""
    anchors = ",".join(f"{side:g}" for side in ANCHORS.ravel())
    text = f"[net]\nwidth={INPUT_WH[0]}\nheight={INPUT_WH[1]}\n{net}\n"
    for stride, mask, before in ((8, "0,1,2", ""), (2, "3,4,5", "[route]\nlayers=0\n")):
        text += f"{before}[convolutional]\nfilters=8\nsize=3\npad=1\nstride={stride}\n"
        text += f"[convolutional]\nfilters={3 * FIELDS}\nsize=1\nstride=1\nactivation=linear\n"
        text += f"[yolo]\nmask={mask}\nanchors={anchors}\nnum=6\nclasses={CLASSES}\n{yolo}\n"
    path.write_text(text)
    return path


def red_square(size_wh=(192, 96), xyxy=(80, 32, 96, 48)):
    """By default letterboxed at half size, 8 pixels down, onto the cell in column 5 and row 3."""
    image = Image.new("RGB", size_wh)
    image.paste((255, 0, 0), xyxy)
    return image


RED_SQUARE_BOX = [78, 26, 98, 54]  # twice the anchor 10x14, about (88, 40)


def raw_outputs():
    """What the detector gives for `red_square()`, as NCHW."""
    outputs = []
    for stride in STRIDES:
        level = np.zeros((1, 3, FIELDS, INPUT_WH[1] // stride, INPUT_WH[0] // stride), np.float32)
        level[:, :, 4:] = np.array([-10, -3, 3]).reshape(3, 1, 1)
        level[:, 1, :4] = np.array([0.5, -0.5, -1, 2]).reshape(4, 1, 1)
        outputs.append(level)
    outputs[0][0, 0, 4, 3, 5] = 10
    return [level.reshape(1, -1, *level.shape[3:]) for level in outputs]


class Graph:
    """`graph.Mul(x, 2.0)` adds a node and gives its output's name. Numbers become constants."""

    def __init__(self, dtype=np.float32):
        self.dtype, self.nodes, self.constants = dtype, [], []

    def __getattr__(self, op_type):
        from onnx import helper

        def add(*inputs, n_outputs=1, **attributes):
            outputs = [f"{op_type}{len(self.nodes)}_{i}" for i in range(n_outputs)]
            names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            self.nodes.append(helper.make_node(op_type, names, outputs, outputs[0], **attributes))
            return outputs[0] if n_outputs == 1 else outputs

        return add

    def constant(self, value):
        from onnx import numpy_helper

        array = np.asarray(value)
        array = array.astype(self.dtype) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def save(
        self, path, input_shape, outputs, names=None, input_dtype=None, metadata=(), **options
    ):
        """`outputs` maps each name to its number of axes, or to its shape."""
        import onnx
        from onnx import helper

        def info(name, dtype, shape):
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return helper.make_tensor_value_info(name, kind, shape)

        inputs = [info("images", input_dtype or self.dtype, input_shape)]
        results = [
            info(name, self.dtype, [None] * axes if isinstance(axes, int) else axes)
            for name, axes in outputs.items()
        ]
        graph = helper.make_graph(self.nodes, "detector", inputs, results, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
        helper.set_model_props(model, dict(metadata) if names is None else {"names": str(names)})
        onnx.save(model, path, **options)
        return path


def convolutions(graph, images="images", bias_apart=False):
    levels = []
    for stride in STRIDES:
        weight, bias = np.zeros((3, FIELDS, 3, stride, stride)), np.zeros((3, FIELDS))
        bias[:, 4:] = -10, -3, 3
        bias[1, :4] = 0.5, -0.5, -1, 2
        if stride == STRIDES[0]:
            weight[0, 4, 0], weight[0, 4, 1] = 20 / stride**2, -20 / stride**2
        inputs = [images, weight.reshape(-1, 3, stride, stride)]
        if bias_apart:
            level = graph.Add(graph.Conv(*inputs, strides=[stride] * 2), bias.reshape(-1, 1, 1))
        else:
            level = graph.Conv(*inputs, bias.ravel(), strides=[stride] * 2)
        levels.append(level)
    return levels


def by_slot(graph, level, stride, batch=1):
    shape = [batch, 3, FIELDS, INPUT_WH[1] // stride, INPUT_WH[0] // stride]
    return graph.Transpose(graph.Reshape(level, shape), perm=[0, 1, 3, 4, 2])


def decoded(graph, levels, style="v5", batch=1):
    """The rows of all levels, in the arithmetic of one of several exporters."""
    rows = []
    for level, stride, anchors in zip(levels, STRIDES, ANCHORS, strict=True):
        logits = graph.Split(by_slot(graph, level, stride, batch), [2, 2, 3], axis=4, n_outputs=3)
        xy, wh, scores = map(graph.Sigmoid, logits)
        shape_hw = INPUT_WH[1] // stride, INPUT_WH[0] // stride
        cell = np.stack(np.indices(shape_hw)[::-1], axis=-1)[None, None].astype(float)
        anchors = anchors.reshape(1, 3, 1, 1, 2)
        scale = {"v3": 1.0, "v4": 1.2}.get(style, 2.0)
        xy = graph.Mul(graph.Add(graph.Mul(xy, scale), cell - (scale - 1) / 2), float(stride))
        if style == "v5":
            wh = graph.Mul(graph.Pow(graph.Mul(wh, 2.0), 2.0), anchors * np.ones_like(cell))
        elif style in ("v3", "v4"):
            wh = graph.Mul(graph.Exp(logits[1]), anchors)
        else:
            wh = graph.Mul(graph.Mul(wh, wh), 4 * anchors)
        if style == "tensorflow":
            xy, wh = (graph.Div(each, np.array(INPUT_WH, float)) for each in (xy, wh))
        slots = graph.Concat(xy, wh, scores, axis=4)
        if style == "tensorflow":
            slots = graph.Transpose(slots, perm=[0, 2, 3, 1, 4])
        rows.append(graph.Reshape(slots, [batch, -1, FIELDS]))
    return graph.Concat(*(rows[::-1] if style == "v3" else rows), axis=1)


def write_onnx(
    path, style="v5", *, dtype=np.float32, batch=1, free=False, bias_apart=False, **options
):
    """`style` is one of `decoded`'s, or `nchw`, `nahwc` or `sigmoid` for a graph that is cut."""
    graph = Graph(dtype)
    levels = convolutions(graph, bias_apart=bias_apart)
    if style == "nchw":
        outputs = dict.fromkeys(levels[::-1], 4)
    elif style == "sigmoid":
        outputs = dict.fromkeys(map(graph.Sigmoid, levels), 4)
    elif style == "nahwc":
        outputs = {by_slot(graph, *pair): 5 for pair in zip(levels, STRIDES, strict=True)}
    else:
        outputs = {decoded(graph, levels, style, batch): 3}
    shape = ["n", 3, "h", "w"] if free else [batch, 3, *INPUT_WH[::-1]]
    return graph.save(path, shape, outputs, **options)


ULTRALYTICS = {
    "task": "detect",
    "stride": "16",
    "imgsz": "[64, 96]",
    "names": "{0: 'cat', 1: 'dog'}",
}


def split_convolutions(graph, box_bias, n_scores, red=(0, 1.0)):
    """For each level a box that is constant, then scores. The last ones fire in a red cell.

    `red` is the channel of the input that is red, and its highest value.
    """
    levels = []
    for stride in STRIDES:
        parts = []
        for bias in (box_bias, *(np.full(n, -10.0) for n in n_scores)):
            weight = np.zeros((len(bias), 3, stride, stride))
            if parts and stride == STRIDES[0]:
                gain = 20 / stride**2 / red[1]
                weight[-1, red[0]], weight[-1, 1] = gain, -gain
            parts.append(graph.Conv("images", weight, np.array(bias), strides=[stride] * 2))
        levels.append(parts)
    return levels


def cells():
    """(2, slots) the column and row of each slot, and (slots,) its stride."""
    grids = [np.indices((INPUT_WH[1] // s, INPUT_WH[0] // s), float)[::-1] for s in STRIDES]
    strides = [np.full(grid[0].size, float(s)) for grid, s in zip(grids, STRIDES, strict=True)]
    return np.hstack([grid.reshape(2, -1) for grid in grids]), np.hstack(strides)


V8_BOX = [64, 24, 112, 72]  # from (44, 28) in the input: 1.5 cells left and right, 1 up and 2 down


def write_v8(path, style="rows", metadata=ULTRALYTICS, reg_max=16, free=False):
    """`style` is `rows`, `final`, `split` or `joined`."""
    graph, bins = Graph(), np.full((4, reg_max), -30.0)
    bins[[0, 0, 1, 2, 2, 3], np.minimum([1, 2, 1, 1, 2, 2], reg_max - 1)] = 0
    levels = split_convolutions(graph, bins.ravel() if reg_max > 1 else [1.5, 1, 1.5, 2], [CLASSES])
    if style == "split":
        outputs = dict.fromkeys([part for level in levels for part in level], 4)
    elif style == "joined":
        outputs = dict.fromkeys([graph.Concat(*level, axis=1) for level in levels], 4)
    else:
        box, scores = (
            graph.Concat(*(graph.Reshape(part, [0, 0, -1]) for part in parts), axis=2)
            for parts in zip(*levels, strict=True)
        )
        if reg_max > 1:
            box = graph.Transpose(graph.Reshape(box, [1, 4, reg_max, -1]), perm=[0, 2, 1, 3])
            weight = np.arange(float(reg_max)).reshape(1, -1, 1, 1)
            box = graph.Reshape(graph.Conv(graph.Softmax(box, axis=1), weight), [1, 4, -1])
        (cell, stride), scores = cells(), graph.Sigmoid(scores)
        before, after = graph.Split(box, [2, 2], axis=1, n_outputs=2)
        low, high = graph.Sub(cell + 0.5, before), graph.Add(cell + 0.5, after)
        if style == "rows":
            box = graph.Concat(graph.Div(graph.Add(low, high), 2.0), graph.Sub(high, low), axis=1)
            outputs = {graph.Concat(graph.Mul(box, stride), scores, axis=1): 3}
        else:
            best = graph.ReduceMax(scores, axes=[1])
            class_id = graph.Cast(graph.ArgMax(scores, axis=1), to=1)
            box = graph.Mul(graph.Concat(low, high, axis=1), stride)
            rows = graph.Transpose(graph.Concat(box, best, class_id, axis=1), perm=[0, 2, 1])
            _, order = graph.TopK(graph.Reshape(best, [-1]), [20], n_outputs=2)
            outputs = {graph.Gather(rows, order, axis=1): [1, 20, 6]}
    shape = ["n", 3, "h", "w"] if free else [1, 3, *INPUT_WH[::-1]]
    return graph.save(path, shape, outputs, metadata=metadata)


def write_yolox(path):
    """As YOLOX exports: no metadata, and boxes that are not decoded. They are 2 by 1 cells."""
    graph = Graph()
    levels = split_convolutions(graph, [0.5, 0.25, np.log(2), 0], [1, CLASSES], red=(2, 255))
    joined = [graph.Concat(box, *map(graph.Sigmoid, scores), axis=1) for box, *scores in levels]
    rows = graph.Concat(*(graph.Reshape(level, [0, 0, -1]) for level in joined), axis=2)
    return graph.save(path, [1, 3, *INPUT_WH[::-1]], {graph.Transpose(rows, perm=[0, 2, 1]): 3})
