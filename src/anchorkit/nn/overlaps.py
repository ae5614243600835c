"""Darknet's comparison of every slot's decoded box with every target of its image."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from anchorkit.geometry.boxes import BoxPairs, corners
from anchorkit.head.coding import Slots, decode_box, size_factor
from anchorkit.nn import cpu
from anchorkit.nn.batch import LossBatch
from anchorkit.nn.matched import NO_TARGET

_PAIRS_AT_ONCE = 2**22  # about 300 MB of temporaries if none can be skipped
_IOU_STEPS = 2**30  # whole numbers of these hold a float32 IoU above 0.01 exactly


def decoded_boxes(batch: LossBatch) -> Tensor:
    """(2, 2, N, S) corners in input pixels, as constants to the gradient."""
    levels = [level.detach()[:, :, :4].movedim(2, 0).flatten(2) for level in batch.levels]
    centre, size = torch.cat(levels, 2).float().chunk(2)
    factor = size_factor(size, batch.head.squared_sizes)
    slots = Slots.from_table(batch.grid.slot_table[:, None])
    return torch.stack(corners(*decode_box(centre.sigmoid(), factor, slots)))


def overlaps_any_target(batch: LossBatch, boxes: Tensor, thresh: float) -> Tensor:
    """(N, S): whether a slot's box has an IoU above `thresh` with some target."""
    hits = boxes.new_zeros(boxes[0, 0].numel())
    for key, _, iou in _pairs(batch, boxes, thresh):
        hits.index_add_(0, key.flatten(), (iou > thresh).float().flatten())
    return hits.view_as(boxes[0, 0]) > 0


def best_target(batch: LossBatch, boxes: Tensor, thresh: float) -> Tensor:
    """(N, S): the first target with a slot's highest IoU if that exceeds `thresh`, or NO_TARGET."""
    n_targets = len(batch.targets)
    best = torch.full((boxes[0, 0].numel(),), -1, device=boxes.device)
    for key, target, iou in _pairs(batch, boxes, thresh):
        # One integer that sorts by IoU and then by earliness lets a maximum find both.
        rank = (iou * _IOU_STEPS).long() * n_targets + (n_targets - 1 - target)
        rank = torch.where(iou > thresh, rank, -1)
        best = best.scatter_reduce(0, key.flatten(), rank.flatten(), "amax")
    return torch.where(best >= 0, n_targets - 1 - best % n_targets, NO_TARGET).view_as(boxes[0, 0])


def _pairs(
    batch: LossBatch, boxes: Tensor, thresh: float
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Place in (N, S), target and IoU of every pair that may exceed `thresh`, in portions."""
    n_slots = boxes.shape[3]
    target_px = batch.target_boxes_px().contiguous()
    target_boxes = torch.stack(corners(*target_px.chunk(2))) * batch.real  # padding has no area
    first_key = batch.targets[:, 0].long() * n_slots
    rows = torch.arange(len(first_key), device=boxes.device)
    n_portions = _portions(len(rows) * n_slots)
    for first in range(n_portions):
        portion = rows[first::n_portions]
        if cpu.is_eager_cpu(boxes):
            slot, target = _nearby(batch, target_px, portion[batch.real[portion]], thresh)
        else:
            slot, target = torch.arange(n_slots, device=boxes.device), portion[:, None]
        key = first_key[target] + slot
        yield key, target, BoxPairs(_take(boxes.flatten(2), key), _take(target_boxes, target)).iou


def _portions(n_pairs: int) -> int:
    if not torch.compiler.is_compiling():
        return -(-n_pairs // _PAIRS_AT_ONCE)
    # Compiled code stores far less for a pair, and every count of portions is another graph.
    return 1 if n_pairs <= 4 * _PAIRS_AT_ONCE else 16


def _take(boxes: Tensor, index: Tensor) -> Tensor:
    """`boxes[:, :, index]`, but faster on the CPU."""
    return boxes.gather(2, index.flatten().expand(2, 2, -1)).view(2, 2, *index.shape)


def _nearby(
    batch: LossBatch, target_px: Tensor, rows: Tensor, thresh: float
) -> tuple[Tensor, Tensor]:
    """Slot and target of the pairs that are close enough for an IoU above `thresh`.

    On each axis the box's centre is farthest from the target's when the box holds the target at
    one end and is 1 / thresh times as long. Also, a centre stays near its cell.
    """
    head = batch.head
    centre, size = target_px[:, rows, None].chunk(2)
    reach = size * ((1 - thresh) / max(2 * thresh, 1e-6))
    slots, targets, start = [], [], 0
    for level, stride, scale in zip(batch.levels, head.strides, head.scale_x_y, strict=True):
        _, n_anchors, _, n_cells = level.shape
        near_x, near_y = (
            (torch.arange(stride / 2, side, stride) - centre[axis]).abs()
            <= reach[axis] + stride * scale * 0.501
            for axis, side in enumerate(batch.input_wh)
        )
        row, cell = (near_y[:, :, None] & near_x[:, None]).flatten(1).nonzero(as_tuple=True)
        slots.append((start + cell + n_cells * torch.arange(n_anchors)[:, None]).flatten())
        targets.append(rows[row].repeat(n_anchors))
        start += n_anchors * n_cells
    return torch.cat(slots), torch.cat(targets)
