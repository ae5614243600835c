"""Solves for the strides of a model YAML, which may hold modules that only its fork defines.

Facts come first: the steps of the stock modules, and that joined layers share a grid. What they
leave open is settled by customs, the most reliable first. A custom never overrides what is already
known. Where the customs leave two answers, or none, the model is refused.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import log2
from typing import TypeAlias

from anchorkit.configs.syntax.tree import MAX_NUMBER
from anchorkit.configs.trainers.model_yaml.layers import IMAGE, Layer, LayerGraph
from anchorkit.detector.anchors import in_order_of
from anchorkit.errors import ConfigError, argument

Link: TypeAlias = tuple[int, int, float]
"""(a, b, n): the stride of layer b is 2**n times that of layer a."""

_TOLERANCE = 1e-6
_P5, _P6 = 5, 6
_P6_LEVELS = 4
_MAX_LEVELS = 5
_STRIDE_COMMENT = re.compile(r"#.*?\bP\d/(\d{1,3})\b", re.IGNORECASE)


@dataclass(frozen=True)
class Solution:
    """The strides, and what they rest on.

    Attributes:
        of_levels: In the order of the detection layer's inputs.
        of_layers: For each layer before it. Between modules that are not stock ones they are only
            a guess. Empty if the user's strides overrule the layers.
    """

    of_levels: list[int]
    of_layers: list[float]
    assumptions: list[str]


def find_levels(graph: LayerGraph, given: tuple[int, ...] | None = None) -> Solution:
    """`given` is the user's `model_strides`, finest first. They win over the layers."""
    n_levels, option = _count_levels(graph), argument("model_strides")
    try:
        solved = _counted_levels(graph, n_levels) if n_levels else _distinct_levels(graph)
    except ConfigError:
        if given is None:
            raise
        solved = Solution([], [], [])
    if given is None:
        return solved
    if tuple(sorted(solved.of_levels)) == given:
        return replace(solved, assumptions=[])
    if graph.anchors and n_levels not in (None, len(given)):
        message = f"the model has {n_levels} levels, but {option} has {len(given)} strides"
        raise graph.anchors.error(message)
    if len(solved.of_levels) != len(given):
        return Solution(list(given), [], [])
    found = sorted(solved.of_levels)
    note = f"The strides are those of {option}, though the layers suggest {found}."
    return Solution(in_order_of(given, solved.of_levels), [], [note])


def _count_levels(graph: LayerGraph) -> int | None:
    """None if neither rows of anchors nor the head's known code show how many there are."""
    rows, n_inputs = graph.anchor_rows, len(graph.detect.sources)
    if not (rows or (graph.anchors and graph.has_stock_head)):
        return None
    # A second half of the inputs is auxiliary, and uses the anchors of the first again.
    if graph.detect.module == "IAuxDetect" or (rows and n_inputs == 2 * len(rows.value) > 2):
        return n_inputs // 2 or 1
    return n_inputs


def _counted_levels(graph: LayerGraph, n_levels: int) -> Solution:
    detect = graph.detect
    solution = Solver(graph, detect.sources[:n_levels]).solve()
    if graph.has_stock_head:
        return solution
    if len(set(solution.of_levels)) < n_levels < len(detect.sources):
        # Not auxiliary inputs, but two branches for each level.
        solution = Solver(graph, detect.sources[::2]).solve()
    note = f"{detect.module} uses its anchors as Detect does."
    return replace(solution, assumptions=[*solution.assumptions, note])


def _distinct_levels(graph: LayerGraph) -> Solution:
    """A level for each stride that the head reads. Some heads read two branches of each."""
    detect = graph.detect
    if graph.anchors:
        raise detect.row.error(
            f"the code of {detect.module} is not known, and no rows of anchors show how many "
            f"levels it has; {_how_to_settle()}"
        )
    solution = Solver(graph, detect.sources).solve()
    strides = list(dict.fromkeys(solution.of_levels))
    if detect.module != "Detect" and sorted(strides) not in (strides, strides[::-1]):
        # YOLOv9's DSegment reads the features for its masks last.
        reason = f"{detect.module} reads strides {strides}, which may not all be levels"
        raise detect.row.error(f"{reason}; {_how_to_settle()}")
    return replace(solution, of_levels=strides)


def _how_to_settle() -> str:
    option = argument("model_strides")
    return f"give the strides, or a checkpoint or export of this model, as {option}"


class Solver:
    """`levels` are the numbers of the layers that the levels read."""

    def __init__(self, graph: LayerGraph, levels: Sequence[int]) -> None:
        self.graph, self.levels = graph, levels
        self.layers = graph.layers[: graph.detect.index]
        self.grids = _Grids()
        self.assumptions: list[str] = []
        self.unknown = [layer for layer in self.layers if layer.step is None]
        self.single = [layer for layer in self.unknown if len(layer.sources) == 1]
        self.after_stem = [x for x in self.single if x.row is not self.layers[0].row]
        self.fusions = [layer for layer in self.unknown if len(layer.sources) > 1]

    def solve(self) -> Solution:
        """Raises ConfigError if the layers contradict each other, or leave a doubt."""
        self._add_facts()
        if not self._are_levels_tied_to(IMAGE):
            self._add_customs()
        # What is still open has no effect on the levels.
        self._keep_grid(self.unknown)
        strides = [self.grids.stride(level) or 0 for level in self.levels]
        if any(stride % 1 or not 1 <= stride < MAX_NUMBER for stride in strides):
            raise self._doubt(f"the layers give strides {_listed(strides)}, which cannot be right")
        of_layers = [self.grids.stride(layer.index) or 0 for layer in self.layers]
        return Solution(list(map(int, strides)), of_layers, self.assumptions)

    def _add_facts(self) -> None:
        for layer in self.layers:
            if layer.step is None:
                continue
            octaves, sources = log2(layer.step) * self.graph.repeats(layer), layer.grid_sources()
            if not self.grids.link((source, layer.index, octaves) for source in sources):
                strides = [self.grids.stride(source) or 0 for source in sources]
                joined = f"strides {_listed(strides)}" if all(strides) else "different strides"
                raise layer.row.error(
                    f"this layer joins {joined}; expected one stride. Check its layer numbers. If "
                    f"the model does build, {_how_to_settle()}"
                )

    def _add_customs(self) -> None:
        resizing = {layer.module for layer in self.single if self._step(layer)}
        self._keep_grid(x for x in self.single if x.is_block_variant() and x.module not in resizing)
        self._settle_neck()
        self._copy_steps()
        self._follow_stride_arguments()
        if not self._are_levels_tied_to(self.levels[0]):
            self._space_levels()
        self._join_fusions()
        if not self._are_levels_tied_to(IMAGE):
            self._tie_levels_to_backbone()
        if not self._are_levels_tied_to(IMAGE):
            self._settle_backbone()
        self._check_fusions()
        self._check_comment()
        if not self.assumptions:
            self.assumptions.append(
                f"The code of {_names(self.unknown)} is not known. Where the other layers do not "
                "show what such a module does, it keeps the size of the grid."
            )

    def _settle_neck(self) -> None:
        """In a neck, a module changes the grid only to be joined with another layer."""
        joined = {i for layer in self.layers if len(layer.sources) > 1 for i in layer.sources}
        joined -= set(self.levels)
        # Or to make a level from another, which the spacing of the levels settles.
        joined |= {i for i in self.levels if i >= 0 and self.layers[i].sources[0] in self.levels}
        for layer in self.unknown:
            if len(layer.sources) > 1:
                if all(self.grids.octaves(a, b) == 0 for a, b in pairwise(layer.sources)):
                    self._keep_grid([layer])
            elif not layer.in_backbone and layer.index not in joined and layer.is_plain():
                self._keep_grid([layer])

    def _copy_steps(self) -> None:
        """A module does the same wherever it has the same arguments, its channels aside."""
        alike = defaultdict(list)
        for layer in self.after_stem:
            alike[layer.module, repr(layer.arguments[1:])].append(layer)
        for layers in alike.values():
            known = [step for step in set(map(self._step, layers)) if step is not None]
            if len(known) == 1:
                self.grids.link((layer.sources[0], layer.index, known[0]) for layer in layers)

    def _follow_stride_arguments(self) -> None:
        """If a module must shrink the grid somewhere, an argument that fits is its stride."""
        uses = defaultdict(list)
        for layer in self.after_stem:
            uses[layer.module, len(layer.arguments)].append(layer)
        for layers in uses.values():
            if self.grids.copy().link((x.sources[0], x.index, 0) for x in layers):
                continue
            fitting = {
                links for links in _by_each_argument(layers) if self.grids.copy().link(links)
            }
            if len(fitting) == 1:
                self.grids.link(*fitting)
                self._assume(f"the argument of {layers[0].module} that is 1 or 2 is its stride")

    def _space_levels(self) -> None:
        """Each level has twice the stride of the one before, or else half."""
        strided = [x for x in self.single if x.is_like_strided_conv() and self._step(x) is None]
        # So many inputs are several branches, each with all the levels.
        for octaves in (1, -1) if len(self.levels) <= _MAX_LEVELS else ():
            if self.grids.link((a, b, octaves) for a, b in pairwise(self.levels)):
                if odd := next((layer for layer in strided if self._step(layer) == 0), None):
                    raise self._doubt(f"{odd.module} may halve the grid, by its arguments", odd)
                self._assume("each level has twice the stride of the next finer one")
                return
        self._join_fusions()
        self._keep_grid([layer for layer in self.single if not layer.in_backbone])
        if not self._are_levels_tied_to(self.levels[0]):
            raise self._doubt("the layers do not show the strides")

    def _join_fusions(self) -> None:
        """The modules with several inputs are plain joins, if all of them can be."""
        self.grids.link((source, x.index, 0) for x in self.fusions for source in x.sources)

    def _tie_levels_to_backbone(self) -> None:
        """Behind a neck that resizes inside its modules, the coarsest level is the backbone's."""
        backbone = [layer.index for layer in self.layers if layer.in_backbone]
        first = self.levels[0]
        if not backbone or any(self.grids.are_tied(index, first) for index in backbone):
            return
        neck = [layer for layer in self.single if not layer.in_backbone]
        if not self.fusions:
            self._keep_grid(neck)
            return
        coarsest = max(self.levels, key=lambda level: self.grids.octaves(first, level) or 0)
        custom = backbone[-1], coarsest, 0
        plain = [layer for layer in neck if layer.is_plain() and self._step(layer) is None]
        if_kept = self.grids.copy()
        for layer in plain:
            if_kept.link([(layer.sources[0], layer.index, 0)])
        if not if_kept.link([custom]):
            raise self._doubt(f"the strides depend on {_names(plain)}, whose code is not known")
        self.grids.link([custom])
        self._assume("the coarsest level has the stride of the backbone's last layer")

    def _settle_backbone(self) -> None:
        """Finds how much the modules between the image and the neck shrink the grid."""
        first = self.levels[0]
        entry = next(x for x in self.layers if self.grids.are_tied(x.index, first))
        path = self._open_path_to(entry)
        for layer in reversed(self.single):
            ends = layer.sources[0], layer.index
            if layer not in path and not any(self.grids.are_tied(end, IMAGE) for end in ends):
                self._keep_grid([layer])
        self._keep_grid(path[1:])
        stem = path[0]
        tied = [x for x in self.layers if self.grids.are_tied(stem.index, x.index)]
        before = self.grids.octaves(IMAGE, stem.sources[0]) or 0
        at_least = {x: before + (self.grids.octaves(stem.index, x.index) or 0) for x in tied}
        extra = self._choose_extra_octaves(at_least, path)
        self.grids.link([(stem.sources[0], stem.index, extra)])

    def _open_path_to(self, layer: Layer) -> list[Layer]:
        """The layers from the image to `layer` whose step is still open."""
        path = []
        while True:
            source = layer.sources[0]
            if not self.grids.are_tied(source, layer.index):
                path.append(layer)
            if self.grids.are_tied(IMAGE, source):
                return path[::-1]
            layer = self.layers[source]

    def _choose_extra_octaves(self, at_least: dict[Layer, float], path: list[Layer]) -> int:
        """`at_least` is log2 of each layer's stride, if all of `path` keep the grid."""
        deepest = round(max(at_least.values()))
        by_arguments = sum(not layer.is_plain() for layer in path)
        fewest = sum(x.is_like_strided_conv() or not (x.index or x.is_plain()) for x in path)
        possible = range(deepest + fewest, deepest + sum(map(self._most_octaves, path)) + 1)
        in_backbone = {layer: n for layer, n in at_least.items() if layer.in_backbone}
        # A head can go below the backbone to add a level, or to make up for a shallow backbone.
        below = deepest - round(max(in_backbone.values(), default=deepest))
        usual_ends = (_P5, _P5 + below, _P6 if len(self.levels) >= _P6_LEVELS else _P5)
        usual = [end for end in possible if end in usual_ends or end == possible[0] > _P5]
        stated = _end_in_comments(in_backbone)
        stated = stated and stated + below
        if stated and (stated == deepest + by_arguments or (stated in usual and not below)):
            end, why = stated, "as the file's comments say"
        elif len(usual) == 1 and stated not in possible:
            end, why = usual[0], "as is usual"
        else:
            reason = f"the strides depend on {_names(path)}, whose code is not known"
            raise self._doubt(reason, path[0])
        if not self._do_arguments_allow(path, end - deepest):
            reason = f"the arguments of {_names(path)} do not lead to stride {2 ** min(end, 64)}"
            raise self._doubt(f"{reason} ({why})", path[0])
        self._assume(f"the coarsest layer has stride {2 ** min(end, 64)}, {why}")
        return end - deepest

    def _do_arguments_allow(self, path: list[Layer], octaves: int) -> bool:
        """Whether `path` can shrink the grid so far, if arguments like a convolution's are that.

        A stride of 2 sets no limit: a stem with those arguments often pools as well.
        """
        most = sum(0 if x.is_like_plain_conv() else self._most_octaves(x) for x in path)
        fewest = sum(layer.is_like_strided_conv() for layer in path)
        # A first layer that cuts the image into patches: [64, 4], [64, 7, 4] or [64, 8, 8].
        patch = [] if path[0].index else path[0].arguments[1:3]
        if patch[-1:] == [4] or patch in ([8, 8], [16, 16]):
            fewest += round(log2(patch[-1]))
        return fewest <= octaves <= most

    def _most_octaves(self, layer: Layer) -> int:
        """How far a module may shrink the grid, going by its place and its arguments."""
        if layer.row is self.layers[0].row:
            # A stem widens the image's 3 channels as it shrinks the grid.
            return 0 if layer.arguments == [3] else 3
        before, channels = self.layers[layer.sources[0]].argument(0), layer.argument(0)
        # In a block that keeps the channels, a 4 is a reduction or a number of heads.
        if 4 in layer.arguments and channels != before:
            return 2
        if 2 in layer.arguments:
            return 1
        return int(type(before) is int and type(channels) is int and channels > before)

    def _check_fusions(self) -> None:
        """A module that fuses several grids gives one of them, never a finer or coarser one."""
        for layer in self.fusions:
            steps = [self.grids.octaves(source, layer.index) for source in layer.sources]
            known = [step for step in steps if step is not None]
            if len(known) == len(steps) and not min(known) <= 0 <= max(known):
                raise self._doubt(f"the stride of {layer.module} is not known", layer)

    def _check_comment(self) -> None:
        """A comment that names other levels than P3 to P5 was not left over from a stock file."""
        comment = self.graph.levels_in_comment()
        named = sorted(2 ** int(n) for n in re.findall(r"\d", comment[1])) if comment else []
        found = sorted(self.grids.stride(level) or 0 for level in self.levels)
        is_guess = self.assumptions and all(found) and len(named) == len(found)
        if is_guess and named not in (found, [8, 16, 32], [8, 16, 32, 64]):
            raise self._doubt(f"the comment says {named}, but the layers suggest {_listed(found)}")

    def _keep_grid(self, layers: Iterable[Layer]) -> None:
        for layer in layers:
            self.grids.link([(layer.sources[0], layer.index, 0)])

    def _step(self, layer: Layer) -> float | None:
        """In octaves, if it is known yet."""
        return self.grids.octaves(layer.sources[0], layer.index)

    def _are_levels_tied_to(self, layer: int) -> bool:
        return all(self.grids.are_tied(layer, level) for level in self.levels)

    def _assume(self, clause: str) -> None:
        self.assumptions.append(
            f"The code of {_names(self.unknown)} is not known, so the strides assume that "
            f"{clause}. If not, {_how_to_settle()}."
        )

    def _doubt(self, reason: str, layer: Layer | None = None) -> ConfigError:
        return (layer or self.graph.detect).row.error(f"{reason}; {_how_to_settle()}")


def _by_each_argument(layers: Sequence[Layer]) -> Iterator[tuple[Link, ...]]:
    """The steps of `layers`, for each argument that could be the stride of them all."""
    for values in zip(*(layer.arguments for layer in layers), strict=True):
        if all(type(value) is int and value in (1, 2) for value in values):
            yield tuple((x.sources[0], x.index, n - 1) for x, n in zip(layers, values, strict=True))


def _end_in_comments(backbone: dict[Layer, float]) -> int | None:
    """log2 of the backbone's last stride, going by its last comment like `# P5/32`.

    None if a module that is not known shrinks the grid after that comment: comments on early layers
    are often left over from the model that the file was copied from.
    """
    after = 0.0
    for layer, octaves in reversed(backbone.items()):
        comment = layer.comment(_STRIDE_COMMENT)
        if comment and octaves + after == max(backbone.values()):
            return int(comment[1]).bit_length() - 1 + round(after)
        after += log2(layer.step or 1)
    return None


def _names(layers: Sequence[Layer]) -> str:
    return ", ".join(sorted({layer.module for layer in layers}))


def _listed(strides: Sequence[float]) -> str:
    return ", ".join(f"{stride:g}" for stride in strides)


@dataclass
class _Grids:
    """A union-find of layers. Within one set, every ratio of strides is known."""

    _parents: dict[int, tuple[int, float]] = field(default_factory=dict)

    def octaves(self, a: int, b: int) -> float | None:
        """log2 of b's stride over a's, or None if nothing ties them together yet."""
        (root_a, above_a), (root_b, above_b) = self._find(a), self._find(b)
        return above_b - above_a if root_a == root_b else None

    def are_tied(self, a: int, b: int) -> bool:
        return self.octaves(a, b) is not None

    def link(self, links: Iterable[Link]) -> bool:
        """Adds all of the links, or none if one contradicts what is known. Says which it did."""
        before = dict(self._parents)
        for a, b, octaves in links:
            (root_a, above_a), (root_b, above_b) = self._find(a), self._find(b)
            gap = above_a + octaves - above_b
            # The earlier layer stays the root, which keeps the trees flat.
            if root_a < root_b:
                self._parents[root_b] = root_a, gap
            elif root_b < root_a:
                self._parents[root_a] = root_b, -gap
            elif abs(gap) > _TOLERANCE:
                self._parents = before
                return False
        return True

    def copy(self) -> _Grids:
        return _Grids(dict(self._parents))

    def stride(self, layer: int) -> float | None:
        octaves = self.octaves(IMAGE, layer)
        return None if octaves is None else round(2 ** min(octaves, 64), 6)

    def _find(self, layer: int) -> tuple[int, float]:
        total = 0.0
        while layer in self._parents:
            layer, octaves = self._parents[layer]
            total += octaves
        return layer, total
