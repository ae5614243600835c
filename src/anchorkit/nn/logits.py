"""Reads the logits that a loss needs from the outputs, and writes their gradient back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from anchorkit.geometry.arrays import Array
from anchorkit.head.outputs import OBJECTNESS
from anchorkit.nn import cpu
from anchorkit.nn.batch import LossBatch, split

_FIRST_CLASS = OBJECTNESS + 1

_Layout: TypeAlias = tuple[Sequence[int], tuple[int, ...], torch.dtype]
"""A level's shape, `_memory_order` and type."""


def read_logits(
    batch: LossBatch, image: Tensor, slot: Tensor, counts: list[int], first_dense: int
) -> tuple[Tensor, Tensor, Tensor]:
    """In float32: a few fields of all slots (fields, N, S), and M slots' boxes and classes.

    The few run from `first_dense` to objectness. The M come level by level, `counts` of each, as
    (4, M) and (classes, M).
    """
    layouts = [(level.shape, _memory_order(level)) for level in batch.levels]
    addresses = cpu.run_in_numpy(_addresses, image, slot, counts, layouts)
    return _Read.apply(first_dense, *batch.levels, *addresses)  # type: ignore[no-untyped-call]


def _addresses(
    image: Array, slot: Array, counts: list[int], layouts: list[tuple[Sequence[int], Sequence[int]]]
) -> tuple[Array, ...]:
    """For each level, the place of its slots' first field in its memory."""
    addresses, first_slot = [], 0
    levels = zip(split(image, counts), split(slot, counts), layouts, strict=True)
    for images, slots, (shape, order) in levels:
        _, n_anchors, _, n_cells = shape
        image_step, anchor_step, _, cell_step = _steps(shape, order)
        local = slots - first_slot
        anchor, cell = local // n_cells, local % n_cells
        addresses.append(images * image_step + anchor * anchor_step + cell * cell_step)
        first_slot += n_anchors * n_cells
    return tuple(addresses)


class _Read(torch.autograd.Function):
    """All reads as one operation. It takes the levels, then the addresses of their matched slots.

    Filling an output-sized gradient is much of a step's cost. Autograd would fill one for each
    read and then add them.
    """

    @staticmethod
    def forward(ctx: Any, first: int, *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        levels, addresses = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
        ctx.save_for_backward(*addresses)
        ctx.first = first
        ctx.layouts = [(level.shape, _memory_order(level), level.dtype) for level in levels]
        dense = [level[:, :, first:_FIRST_CLASS].movedim(2, 0).flatten(2) for level in levels]
        rows = _take(levels, addresses)
        return torch.cat(dense, 2).float(), rows[:OBJECTNESS].clone(), rows[_FIRST_CLASS:]

    @staticmethod
    def backward(
        ctx: Any, dense_grad: Tensor, box_grad: Tensor, class_grad: Tensor
    ) -> tuple[Tensor | None, ...]:
        parts = [box_grad, torch.zeros_like(box_grad[:1]), class_grad]
        counts = [address.shape[0] for address in ctx.saved_tensors]
        rows = zip(*[part.split_with_sizes(counts, 1) for part in parts], strict=True)
        dense = dense_grad.split_with_sizes([shape[1] * shape[3] for shape, *_ in ctx.layouts], 2)
        levels = zip(dense, rows, ctx.saved_tensors, ctx.layouts, strict=True)
        grads = [_gradient(ctx.first, *level) for level in levels]
        return None, *grads, *[None] * len(grads)


def _take(levels: Sequence[Tensor], addresses: Sequence[Tensor]) -> Tensor:
    """(fields, M) in float32."""
    n_fields, counts = levels[0].shape[2], [address.shape[0] for address in addresses]
    orders = [_memory_order(level) for level in levels]
    sources = [
        (level.permute(order).contiguous().view(-1), address, _steps(level.shape, order)[2])
        for level, address, order in zip(levels, addresses, orders, strict=True)
    ]
    if not all(_takes_windows(level) for level in levels):
        parts = [memory[_places(address, n_fields, step)] for memory, address, step in sources]
        return torch.cat(parts, 1).float()
    rows = cpu.new_empty(levels[0], (n_fields, sum(counts)))
    for (memory, address, step), part in zip(
        sources, rows.split_with_sizes(counts, 1), strict=True
    ):
        torch.gather(_windows(memory, n_fields, step), 1, address.expand_as(part), out=part)
    return rows


def _gradient(
    first: int, dense: Tensor, parts: tuple[Tensor, ...], address: Tensor, layout: _Layout
) -> Tensor:
    """One level's, from those of its dense fields (fields, N, slots) and parts of its rows."""
    shape, order, dtype = layout
    n_images, n_anchors, n_fields, n_cells = shape
    memory = cpu.new_empty(dense, [math.prod(shape)], dtype).zero_()
    grad = memory.view([shape[axis] for axis in order]).movedim((0, 1, 2, 3), order)
    grad[:, :, first:_FIRST_CLASS] = dense.reshape(-1, n_images, n_anchors, n_cells).movedim(0, 2)
    out = cpu.large_buffer(dense, (n_fields, address.shape[0]))
    rows, step = torch.cat(parts, out=out).to(dtype), _steps(shape, order)[2]
    if _takes_windows(memory):
        _windows(memory, n_fields, step).scatter_add_(1, address.expand_as(rows), rows)
    else:  # on CUDA this is one kernel, where index_put_ would check, sort and copy
        memory.index_add_(0, _places(address, n_fields, step).flatten(), rows.flatten())
    return grad


def _places(address: Tensor, n_fields: int, step: int) -> Tensor:
    """(fields, M) places in a level's memory."""
    return address + torch.arange(n_fields, device=address.device)[:, None] * step


def _takes_windows(memory: Tensor) -> bool:
    """Torch adds half floats in a copy, whose rows would not overlap. So does a compiler."""
    return cpu.is_eager_cpu(memory) and memory.dtype == torch.float32


def _windows(memory: Tensor, n_fields: int, step: int) -> Tensor:
    """Overlapping rows of `memory`, one for each field, in which a slot's address is its column.

    They save a table of `_places`, and let threads share the fields. Two fields never have the
    same place, so the threads cannot collide.
    """
    return memory.as_strided((n_fields, memory.numel() - (n_fields - 1) * step), (step, 1))


def _memory_order(level: Tensor) -> tuple[int, ...]:
    """The axes from slowest to fastest. A gradient laid out otherwise would be copied."""
    _, anchor_step, field_step, cell_step = level.stride()
    if field_step > cell_step:
        return 0, 1, 2, 3
    return (0, 3, 1, 2) if anchor_step < cell_step else (0, 1, 3, 2)


def _steps(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """Each axis's stride in a tensor without gaps."""
    steps, step = [0] * 4, 1
    for axis in reversed(order):
        steps[axis], step = step, step * shape[axis]
    return steps
