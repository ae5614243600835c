"""One step's outputs and targets, in the form that every flavour's loss reads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anchorkit.head import Head
from anchorkit.head.grid import Grid
from anchorkit.head.outputs import OBJECTNESS


class LossBatch(NamedTuple):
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
        return (self.targets[:, 2:] * self.grid.input_wh.repeat(2)).T

    def weighted_sum(self, values: Tensor, level_weights: Sequence[float]) -> Tensor:
        """The sum of `values` (N, S), each level's times its weight."""
        parts = zip(values.split_with_sizes(self.slot_counts, 1), level_weights, strict=True)
        return torch.stack([part.sum() * weight for part, weight in parts]).sum()


def shapes_may_vary(tensor: Tensor) -> bool:
    """Whether a shape may depend on values, so that work that a mask would zero can be skipped.

    That is free on the CPU. A GPU would have to stop for the host, and a graph cannot hold it.
    """
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()


def read_logits(
    batch: LossBatch, image: Tensor, slot: Tensor, counts: Sequence[int], first_dense: int
) -> tuple[Tensor, Tensor]:
    """In float32: a few fields of all slots (fields, N, S), and M whole slots (M, fields).

    The few run from `first_dense` to objectness. The M come level by level, `counts` of each.
    """
    pieces, start = [], 0
    places = zip(image.split_with_sizes(counts), slot.split_with_sizes(counts), strict=True)
    for level, (images, slots) in zip(batch.levels, places, strict=True):
        _, n_anchors, _, n_cells = level.shape
        local = slots - start
        index = images, local // n_cells, local % n_cells
        pieces.append(_Read.apply(level, *index, first_dense))  # type: ignore[no-untyped-call]
        start += n_anchors * n_cells
    return torch.cat([piece[0] for piece in pieces], 2), torch.cat([piece[1] for piece in pieces])


class _Read(torch.autograd.Function):
    """Both reads of a level as one operation.

    Filling an output-sized gradient is most of a step's cost. Autograd would fill one for each
    read and then add them.
    """

    @staticmethod
    def forward(
        ctx: Any, level: Tensor, image: Tensor, anchor: Tensor, cell: Tensor, first: int
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(image, anchor, cell)
        ctx.first, ctx.shape, ctx.dtype = first, level.shape, level.dtype
        ctx.order = _memory_order(level)
        dense = level[:, :, first : OBJECTNESS + 1].movedim(2, 0)
        dense = dense.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        return dense.flatten(2), level[image, anchor, :, cell].float()

    @staticmethod
    def backward(ctx: Any, dense_grad: Tensor, rows_grad: Tensor) -> tuple[Tensor | None, ...]:
        image, anchor, cell = ctx.saved_tensors
        _, n_anchors, n_fields, n_cells = ctx.shape
        memory = _zeros(math.prod(ctx.shape), ctx.dtype, like=dense_grad)
        grad = memory.view([ctx.shape[axis] for axis in ctx.order]).movedim((0, 1, 2, 3), ctx.order)
        dense_grad = torch.unflatten(dense_grad, 2, (n_anchors, n_cells))
        grad[:, :, ctx.first : OBJECTNESS + 1] = dense_grad.movedim(0, 2)

        # On CUDA this is one kernel, where index_put_ would check, sort and copy.
        image_step, anchor_step, field_step, cell_step = grad.stride()
        start = image * image_step + anchor * anchor_step + cell * cell_step
        place = start[:, None] + torch.arange(n_fields, device=start.device) * field_step
        memory.index_add_(0, place.flatten(), rows_grad.flatten().to(ctx.dtype))
        return grad, None, None, None, None


def _memory_order(level: Tensor) -> tuple[int, ...]:
    """The axes from slowest to fastest. A gradient laid out otherwise would be copied."""
    _, anchor_step, field_step, cell_step = level.stride()
    if field_step > cell_step:
        return 0, 1, 2, 3
    return (0, 3, 1, 2) if anchor_step < cell_step else (0, 1, 3, 2)


def _zeros(count: int, dtype: torch.dtype, like: Tensor) -> Tensor:
    if not shapes_may_vary(like):
        return like.new_zeros(count, dtype=dtype)
    # NumPy asks Linux for huge pages and torch does not, so page faults take nine tenths of the
    # time that torch needs for a large tensor.
    return torch.from_numpy(np.empty(count * dtype.itemsize, dtype=np.uint8)).view(dtype).zero_()
