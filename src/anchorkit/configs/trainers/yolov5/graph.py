"""Follows strides through the layers of a model YAML to its detection layer."""

from __future__ import annotations

from typing import NamedTuple

from anchorkit.configs.syntax.tree import MAX_NUMBER, Node
from anchorkit.configs.trainers import ANCHOR_FREE

_YOLOV7_MODULES = {"IDetect", "IAuxDetect", "IBin", "IKeypoint", "MP", "SPPCSPC", "ReOrg", "DownC"}

# Module: where its step stands among its arguments, and the default.
_SHRINKING = {
    **dict.fromkeys(
        [
            "Conv",
            "DWConv",
            "GhostConv",
            "RepConv",
            "RepConv_OREPA",
            "RobustConv",
            "CrossConv",
            "MixConv2d",
            "GhostBottleneck",
            "Ghost",
            "Focus",
            "nn.Conv2d",
            "GSConv",
        ],
        (2, 1),
    ),
    "Contract": (0, 2),
    "MP": (0, 2),
    "SP": (1, 1),
    "DownC": (2, 2),
}
_GROWING = {
    "nn.Upsample": (1, 1),
    "Expand": (0, 2),
    "nn.ConvTranspose2d": (2, 1),
    "DWConvTranspose2d": (2, 1),
}
_BUILT_IN_STEP = {"Focus": 2, "ReOrg": 2, "Stem": 4, "GhostStem": 4}
_POOLS = {"nn.MaxPool2d", "nn.AvgPool2d"}
# How the names of modules that keep the size begin.
_SAME_SIZE = (
    "C3",
    "Bottleneck",
    "SPP",
    "GhostSPP",
    "GhostCSP",
    "ResCSP",
    "ResXCSP",
    "RepBottleneck",
    "RepRes",
    "Concat",
    "Shortcut",
    "Chuncat",
    "Foldcut",
    "Transformer",
    "Implicit",
    "nn.ZeroPad2d",
    "nn.BatchNorm2d",
    "nn.Identity",
)
# Nearly every backbone gets this coarse. One that seems not to has a step that went unseen.
_USUAL_BACKBONE_STRIDE = 32


class DetectLayer(NamedTuple):
    """The last layer. `strides` follow its inputs; `unknown` names modules taken to keep size."""

    module: str
    arguments: list[Node]
    strides: list[int]
    is_yolov7: bool
    unknown: list[str]


def find_detect_layer(model: Node) -> DetectLayer:
    rows = [*model.need("backbone").items(), *model.need("head").items()]
    for row in rows:
        is_layer = len(row.items("a layer")) == 4 and isinstance(row.value[3].value, list)
        if not is_layer:
            raise row.unexpected("a layer: [from, number, module, [arguments]]")
    modules = [str(row.value[2].value) for row in rows]
    arguments = rows[-1].value[3].value
    if len(arguments) < 2 or not (model.get("anchors") or isinstance(arguments[1].value, list)):
        if any(argument.value == "anchors" for argument in arguments):
            raise rows[-1].error("this layer takes anchors, but the file has no anchors:")
        raise rows[-1].error(ANCHOR_FREE)
    unknown = sorted({module for module in modules[:-1] if not _is_known(module)})
    doubt = f"; the strides of {', '.join(unknown)} are not known" if unknown else ""
    strides = _layer_strides(rows[:-1], model.number_at("depth_multiple", 1), doubt)
    inputs = _inputs(rows[-1], strides)
    if any(stride % 1 for stride in inputs) or (unknown and max(strides) < _USUAL_BACKBONE_STRIDE):
        raise rows[-1].error(
            f"the layers give strides {inputs}, which cannot be right{doubt}; "
            "a trained checkpoint holds the real ones"
        )
    # The second half of IAuxDetect's inputs is auxiliary, and reuses the anchors of the first.
    main = inputs[: len(inputs) // 2 or 1] if modules[-1] == "IAuxDetect" else inputs
    is_yolov7 = not _YOLOV7_MODULES.isdisjoint(modules)
    return DetectLayer(modules[-1], arguments, list(map(int, main)), is_yolov7, unknown)


def argument_value(model: Node, detect: DetectLayer, position: int) -> Node:
    """An argument of the detection layer, which may name a key of the file."""
    argument = detect.arguments[position]
    return model.need(argument.value) if isinstance(argument.value, str) else argument


def _is_known(module: str) -> bool:
    tables = (_SHRINKING, _GROWING, _BUILT_IN_STEP, _POOLS)
    return module.startswith(_SAME_SIZE) or any(module in table for table in tables)


def _layer_strides(rows: list[Node], depth_multiple: float, doubt: str) -> list[float]:
    strides: list[float] = []
    for row in rows:
        inputs = _inputs(row, strides)
        _, number, module, arguments = row.value
        if module.value == "Concat" and len(set(inputs)) > 1:
            raise row.error(f"this layer joins strides {inputs}; expected one stride{doubt}")
        repeats = max(round(number.whole() * depth_multiple), 1) if number.whole() > 1 else 1
        stride = inputs[0] * _step(str(module.value), arguments) ** min(repeats, 16)
        if not 1 / MAX_NUMBER < stride < MAX_NUMBER:
            raise row.error(f"the layers so far give a stride of {stride:g}")
        strides.append(stride)
    return strides


def _inputs(row: Node, strides: list[float]) -> list[float]:
    sources = row.value[0]
    earlier = strides or [1.0]
    found = []
    for item in sources.items() if isinstance(sources.value, list) else [sources]:
        index = item.whole(-MAX_NUMBER)
        if not -len(earlier) <= index < len(earlier):
            raise item.unexpected(f"one of the {len(strides)} layers before this one")
        found.append(earlier[index])
    return found


def _step(module: str, arguments: Node) -> float:
    def argument(position: int, default: float) -> float:
        found = arguments.get(position)
        return max(found.positive(), 1 / MAX_NUMBER) if found and found.value != "None" else default

    if module in _POOLS:
        return argument(1, argument(0, 1))
    if module in _GROWING:
        return 1 / argument(*_GROWING[module])
    step = argument(*_SHRINKING[module]) if module in _SHRINKING else 1
    return step * _BUILT_IN_STEP.get(module, 1)
