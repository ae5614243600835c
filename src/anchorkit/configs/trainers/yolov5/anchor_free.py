"""The layers of an anchor-free model YAML, such as YOLOv8's or YOLO11's."""

from __future__ import annotations

from dataclasses import dataclass

from anchorkit.configs.network import Network, Outputs
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.yaml_tree import parse_yaml
from anchorkit.configs.trainers.yolov5.graph import DetectLevels
from anchorkit.configs.trainers.yolov5.layers import parse_layers
from anchorkit.configs.trainers.yolov5.network import YamlLayers
from anchorkit.configs.trainers.yolov5.strides import how_to_settle, solve_strides


@dataclass(frozen=True)
class AnchorFreeModel:
    """What the file says.

    Attributes:
        head: The module of the detection layer, such as `Detect` or `DetectX`.
        strides: Finest first.
        network: None if the user's strides overrule the layers.
    """

    head: str
    strides: tuple[int, ...]
    classes: int
    network: Network | None
    assumptions: tuple[str, ...]


def read_anchor_free(
    source: ConfigText, model_strides: tuple[int, ...] | None = None
) -> AnchorFreeModel | None:
    """None if the model has anchors. Raises ConfigError if its levels are not clear."""
    graph = parse_layers(parse_yaml(source))
    if not graph.is_anchor_free:
        return None
    detect = graph.detect
    if not isinstance(detect.row.at(0), list):
        raise detect.row.error(f"{detect.module} reads no list of levels, so this is no detector")
    classes = graph.detect_argument(0).whole()
    if model_strides:
        return AnchorFreeModel(detect.module, model_strides, classes, None, ())
    solved = solve_strides(graph, detect.sources)
    # Some heads read two branches for each level.
    levels = DetectLevels(list(dict.fromkeys(solved.of_levels)), solved.of_layers, [])
    in_order = sorted(levels.strides)
    if detect.module != "Detect" and levels.strides not in (in_order, in_order[::-1]):
        # YOLOv9's DSegment reads the features for its masks last.
        raise detect.row.error(
            f"{detect.module} reads strides {levels.strides}, which may not all be levels; "
            f"{how_to_settle()}"
        )
    layers = YamlLayers(graph, levels)
    assumptions = solved.assumptions
    if graph.scale.is_guessed:
        assumptions.append(
            f"The scale is {graph.scale.letter}, the first in scales:, as the file name has none."
        )
    network = Network(layers.strides, layers, Outputs(classes, 1))
    return AnchorFreeModel(detect.module, layers.strides, classes, network, tuple(assumptions))
