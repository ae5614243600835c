"""What is known so far about the ratios between the strides of layers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from anchorkit.configs.trainers.yolov5.layers import IMAGE

Link: TypeAlias = tuple[int, int, float]
"""(a, b, n): the stride of layer b is 2**n times that of layer a."""

_TOLERANCE = 1e-6


class Grids:
    """A union-find of layers. Within one set, every ratio of strides is known."""

    def __init__(self) -> None:
        self._parents: dict[int, tuple[int, float]] = {}

    def octaves(self, a: int, b: int) -> float | None:
        """log2 of b's stride over a's, or None if nothing ties them together yet."""
        (root_a, above_a), (root_b, above_b) = self._find(a), self._find(b)
        return above_b - above_a if root_a == root_b else None

    def are_tied(self, a: int, b: int) -> bool:
        return self.octaves(a, b) is not None

    def link(self, links: Iterable[Link]) -> bool:
        """Adds all of the links, or none if one contradicts what is known. Says which it did."""
        moved = []
        for a, b, octaves in links:
            (root_a, above_a), (root_b, above_b) = self._find(a), self._find(b)
            gap = above_a + octaves - above_b
            if root_a != root_b:
                # The earlier layer stays the root, which keeps the trees flat.
                root, child, gap = (
                    (root_a, root_b, gap) if root_a < root_b else (root_b, root_a, -gap)
                )
                self._parents[child] = root, gap
                moved.append(child)
            elif abs(gap) > _TOLERANCE:
                for child in moved:
                    del self._parents[child]
                return False
        return True

    def allows(self, links: Iterable[Link]) -> bool:
        """Whether `link` would add them."""
        trial = Grids()
        trial._parents = dict(self._parents)
        return trial.link(links)

    def stride(self, layer: int) -> float | None:
        octaves = self.octaves(IMAGE, layer)
        return None if octaves is None else round(2 ** min(octaves, 64), 6)

    def _find(self, layer: int) -> tuple[int, float]:
        total = 0.0
        while layer in self._parents:
            layer, octaves = self._parents[layer]
            total += octaves
        return layer, total
