"""The levels of a model YAML: which layers they read, and at what strides."""

from __future__ import annotations

from dataclasses import dataclass

from anchorkit.configs.syntax.tree import Node
from anchorkit.configs.trainers.yolov5.layers import STOCK_HEADS, LayerGraph
from anchorkit.configs.trainers.yolov5.strides import how_to_settle, solve_strides
from anchorkit.detector.anchors import in_order_of
from anchorkit.errors import ConfigError, argument


@dataclass(frozen=True)
class DetectLevels:
    """The detection layer's levels.

    Attributes:
        strides: In the order of its inputs.
        layer_strides: For each layer before it. None if the user's strides overrule the layers.
    """

    strides: list[int]
    layer_strides: list[float] | None
    assumptions: list[str]


def find_levels(graph: LayerGraph, given: tuple[int, ...] | None = None) -> DetectLevels:
    """`given` is the user's `model_strides`, finest first. They win over the layers."""
    if given is None:
        return _solved(graph)
    try:
        solved = _solved(graph)
    except ConfigError:
        solved = None
    if solved and tuple(sorted(solved.strides)) == given:
        return DetectLevels(solved.strides, solved.layer_strides, [])
    rows, option = graph.anchors(), argument("model_strides")
    n_levels = len(rows.value if isinstance(rows.value, list) else graph.detect.sources)
    is_open = graph.detect.module not in STOCK_HEADS and not isinstance(rows.value, list)
    if graph.detect.module == "IAuxDetect":
        n_levels = _count_levels(graph, rows)
    if len(given) != n_levels and not is_open:
        raise rows.error(f"the model has {n_levels} levels, but {option} has {len(given)} strides")
    if not solved or len(solved.strides) != len(given):
        return DetectLevels(list(given), None, [])
    note = f"The strides are those of {option}, though the layers suggest {sorted(solved.strides)}."
    return DetectLevels(in_order_of(given, solved.strides), None, [note])


def find_anchor_free_levels(graph: LayerGraph, given: tuple[int, ...] | None) -> DetectLevels:
    """As `find_levels`, where no rows of anchors show how many levels there are."""
    detect = graph.detect
    if not isinstance(detect.row.at(0), list):
        raise detect.row.error(f"{detect.module} reads no list of levels, so this is no detector")
    if given:
        return DetectLevels(list(given), None, [])
    solution = solve_strides(graph, detect.sources)
    # Some heads read two branches for each level.
    strides = list(dict.fromkeys(solution.of_levels))
    if detect.module != "Detect" and sorted(strides) not in (strides, strides[::-1]):
        # YOLOv9's DSegment reads the features for its masks last.
        raise detect.row.error(
            f"{detect.module} reads strides {strides}, which may not all be levels; "
            f"{how_to_settle()}"
        )
    return DetectLevels(strides, solution.of_layers, solution.assumptions)


def _solved(graph: LayerGraph) -> DetectLevels:
    detect, rows = graph.detect, graph.anchors()
    if detect.module not in STOCK_HEADS and not isinstance(rows.value, list):
        raise detect.row.error(
            f"the code of {detect.module} is not known, and no rows of anchors show how many "
            f"levels it has; {how_to_settle()}"
        )
    n_levels = _count_levels(graph, rows)
    solution = solve_strides(graph, detect.sources[:n_levels])
    strides, assumptions = solution.of_levels, solution.assumptions
    if detect.module not in STOCK_HEADS:
        if len(set(strides)) < n_levels < len(detect.sources):
            # Not auxiliary inputs, but two branches for each level.
            solution = solve_strides(graph, detect.sources[::2])
            strides, assumptions = solution.of_levels, solution.assumptions
        assumptions = [*assumptions, f"{detect.module} uses its anchors as Detect does."]
    return DetectLevels(strides, solution.of_layers, assumptions)


def _count_levels(graph: LayerGraph, rows: Node) -> int:
    """A second half of the inputs is auxiliary, and uses the anchors of the first again."""
    n_inputs = len(graph.detect.sources)
    has_twice_the_rows = isinstance(rows.value, list) and n_inputs == 2 * len(rows.value) > 2
    is_auxiliary = graph.detect.module == "IAuxDetect" or has_twice_the_rows
    return n_inputs // 2 or 1 if is_auxiliary else n_inputs
