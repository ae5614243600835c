"""One step's outputs and targets, in the form that every flavour's loss reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from anchorkit.geometry.arrays import Array
from anchorkit.head import Head, ShapeAssigner
from anchorkit.head.encode import match_table
from anchorkit.head.spec import Grid
from anchorkit.nn import cpu


@dataclass(frozen=True)
class LossBatch:
    """N images of S slots each, and T rows of targets."""

    head: Head
    grid: Grid
    input_wh: tuple[int, int]
    levels: Sequence[Tensor]  # (N, anchors, 5 + classes, cells) views of the outputs
    targets: Tensor  # (T, 6); a row that is not real holds a dummy box
    real: Tensor  # (T,)

    @property
    def n_images(self) -> int:
        return self.levels[0].shape[0]

    @property
    def slot_counts(self) -> list[int]:
        """The slots of one image on each level."""
        return [level.shape[1] * level.shape[3] for level in self.levels]

    def target_boxes_px(self) -> Tensor:
        """(4, T) centres and sizes."""
        return (self.targets.T[2:].reshape(2, 2, -1) * self.grid.input_wh[:, None]).flatten(0, 1)

    def match_table(self, rule: ShapeAssigner) -> tuple[Tensor, Tensor]:
        """Each slot that a target could match, and whether it does: (planes, cells, T)."""
        return cpu.run_in_numpy(partial(match_table, rule), self.targets, self.grid)

    def weighted_sum(self, values: Tensor, level_weights: Sequence[float]) -> Tensor:
        """The sum of `values` (N, S), each level's times its weight."""
        levels = zip(self.slot_counts, level_weights, strict=True)
        weights = torch.cat([values.new_ones(count) * weight for count, weight in levels])
        return (values.sum(0) * weights).sum()


def split(array: Array, counts: Sequence[int]) -> list[Array]:
    """Views of `counts` entries each."""
    parts, start = [], 0
    for count in counts:
        parts.append(array[start : start + count])
        start = start + count
    return parts
