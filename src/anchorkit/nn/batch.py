"""What every flavour's loss reads: one step's outputs and targets, and the table of their matches.

Without `is_eager_cpu`, every shape follows from the shapes of the arguments, so that a GPU never
waits for the host and the loss is one graph.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from anchorkit.geometry.arrays import Array, sigmoid
from anchorkit.geometry.boxes import BoxPairs, corners
from anchorkit.head import BestShape, Head, ShapeAssigner
from anchorkit.head.coding import Slots, decode_box, size_factor
from anchorkit.head.encode import match_table
from anchorkit.head.outputs import OBJECTNESS
from anchorkit.head.spec import Grid

NO_TARGET = -1
_FIRST_CLASS = OBJECTNESS + 1
_IOU_EPS = 1e-7
_AXES = (0, 1, 2, 3)


@dataclass(frozen=True)
class FlavourLoss(ABC):
    """Its fields are the settings, under the trainer's names, with the stock values as defaults."""

    def make_rule(self) -> ShapeAssigner:
        return BestShape()

    @classmethod
    def converted(
        cls, settings: Mapping[str, Any], head: Head, input_wh: tuple[int, int]
    ) -> Mapping[str, Any]:
        """Those of a config's `settings` that need other values here, to train as they do there."""
        return {}

    @abstractmethod
    def parts(self, batch: LossBatch) -> list[Tensor]:
        """The box, objectness and class terms, and the matches' mean IoU."""


@dataclass(frozen=True)
class LossBatch:
    """N images of S slots each, and T rows of targets."""

    head: Head
    rule: ShapeAssigner
    grid: Grid
    input_wh: tuple[int, int]
    levels: Sequence[Tensor]  # (N, anchors, 5 + classes, cells) views of the outputs
    targets: Tensor  # (T, 6); a row that is not real holds a dummy box
    real: Tensor  # (T,)
    is_early: bool = False  # in training, so that v2 pulls unmatched boxes towards their anchors
    distributed: bool = False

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

    def match_table(self) -> tuple[Tensor, Tensor]:
        """Each slot that a target could match, and whether it does: (planes, cells, T)."""
        return match_table(self.rule, self.targets, self.grid)

    def weighted_sum(self, values: Tensor, level_weights: Sequence[float]) -> Tensor:
        """The sum of `values` (N, S), each level's times its weight."""
        levels = zip(self.slot_counts, level_weights, strict=True)
        weights = torch.cat([values.new_ones(count) * weight for count, weight in levels])
        return (values.sum(0) * weights).sum()


@dataclass(frozen=True)
class Matched:
    """M rows, level by level. Where shapes are fixed, rows that are not `active` fill the table."""

    counts: list[int]  # rows on each level
    active: Tensor  # (M,)
    is_last: Tensor  # (M,) whether the row is its slot's last match
    last: Tensor  # (M,) the row that is
    key: Tensor  # (M,) the slot's place in a flattened (N, S)
    target: Tensor  # (M,) row of the batch's targets
    class_id: Tensor  # (M,)
    slots: Slots
    box_logits: Tensor  # (4, M)
    class_logits: Tensor  # (classes, M)
    target_px: Tensor  # (4, M) centre and size
    positive: Tensor  # (N, S) whether a slot has a match
    dense_logits: Tensor  # (fields, N, S), objectness last

    @property
    def objectness_logits(self) -> Tensor:
        """(N, S). The gradient of a squeeze needs no copy."""
        dense = self.dense_logits
        return dense.squeeze(0) if dense.shape[0] == 1 else dense[-1]

    def per_slot(self, values: Tensor) -> Tensor:
        """(N, S): the value of each slot's last match, and 0 for a slot without one."""
        # Only one addend of a slot is not zero, so the order of a GPU's additions cannot matter.
        spread = values.new_zeros(self.positive.numel())
        return spread.index_add_(0, self.key, values * self.is_last).view_as(self.positive)

    def box_pairs(self, squared_sizes: bool) -> BoxPairs:
        """Each row's decoded box against its target."""
        return box_pairs(self.box_logits, self.target_px, self.slots, squared_sizes)

    def mean(self, values: Tensor) -> Tensor:
        return (values.detach() * self.active).sum() / self.active.sum().clamp(min=1)


def box_pairs(logits: Array, target_px: Array, slots: Slots, squared_sizes: bool) -> BoxPairs:
    """In cells, the unit that the trainers' epsilon is meant for."""
    centre, size = decode_box(sigmoid(logits[:2]), size_factor(logits[2:], squared_sizes), slots)
    target = target_px / slots.stride
    boxes = corners(centre / slots.stride, size / slots.stride)
    return BoxPairs(boxes, corners(target[:2], target[2:]), _IOU_EPS)


def collect_matches(
    batch: LossBatch,
    slot: Tensor,
    passes: Tensor,
    slot_target: Tensor | None = None,
    dense_boxes: bool = False,
) -> Matched:
    """The matches that `match_table` gave as `slot` and `passes`.

    `slot_target` (N, S) gives each slot a further target, or NO_TARGET, that comes before those.
    With `dense_boxes`, `dense_logits` holds the box fields as well as objectness.
    """
    slots, targets = _rows(batch, slot, passes, slot_target)
    counts, slot, target = [len(each) for each in slots], torch.cat(slots), torch.cat(targets)
    active, target = target != NO_TARGET, target.clamp(min=0)
    image, class_id = batch.targets.T[:2].long().index_select(1, target)
    n_slots = batch.grid.slot_table.shape[1]
    key, row = image * n_slots + slot, torch.arange(len(slot), device=slot.device)
    # Of several plain writes to one place, torch may keep any.
    last_row = key.new_full((batch.n_images * n_slots,), -1)
    last = last_row.scatter_reduce_(0, key, torch.where(active, row, -1), "amax")[key]

    first_dense = 0 if dense_boxes else OBJECTNESS
    dense_logits, box_logits, class_logits = _Read.apply(  # type: ignore[no-untyped-call]
        first_dense, counts, image, slot, *batch.levels
    )
    return Matched(
        counts=counts,
        active=active,
        is_last=last == row,
        last=last.clamp(min=0),
        key=key,
        target=target,
        class_id=class_id,
        slots=Slots.from_table(batch.grid.slot_table.index_select(1, slot)),
        box_logits=box_logits,
        class_logits=class_logits,
        target_px=batch.target_boxes_px().contiguous().index_select(1, target),
        positive=last_row.view(batch.n_images, n_slots) >= 0,
        dense_logits=dense_logits,
    )


def is_eager_cpu(tensor: Tensor) -> bool:
    """If so, a shape may depend on values, so that work that a mask would zero can be skipped."""
    return not torch.compiler.is_compiling() and tensor.is_cpu


def new_empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """On the CPU in huge pages, which NumPy asks Linux for and torch does not.

    Without them, the page faults of a large tensor take longer than most operations that fill it.
    """
    if not is_eager_cpu(like):
        return like.new_empty(shape, dtype=dtype)
    return torch.from_numpy(np.empty(shape, f"i{dtype.itemsize}")).view(dtype)


def binary_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Element by element. Labels are constants to the gradient, and may lie outside 0 to 1."""
    return _CrossEntropy.apply(logits, labels)  # type: ignore[no-untyped-call]


def smoothed(labels: Tensor, eps: float) -> Tensor:
    return labels * (1 - eps) + eps / 2 if eps else labels


class _CrossEntropy(torch.autograd.Function):
    """log(1 + exp(t)) - y * t, with its derivative written out to save passes over memory.

    torch's own subtracts two numbers the size of the logit. In float32 that rounds away the small
    losses of background slots, which make up most of a trained model's loss.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        ctx.save_for_backward(logits, labels)
        loss = softplus(logits, out=new_empty(logits, logits.shape))  # type: ignore[call-arg]
        return loss.addcmul_(labels, logits, value=-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, labels = ctx.saved_tensors
        slope = torch.sigmoid(logits, out=new_empty(logits, logits.shape))
        return slope.sub_(labels).mul_(grad), None


def _rows(
    batch: LossBatch, slot: Tensor, passes: Tensor, slot_target: Tensor | None
) -> tuple[list[Tensor], list[Tensor]]:
    """For each level, its rows' slots and targets, in the order that decides which is last."""
    index = torch.arange(len(batch.real), device=slot.device)
    rows = torch.stack([slot, torch.where(passes & batch.real, index, NO_TARGET)])
    levels = [
        x.flatten(1) for x in rows.split_with_sizes([len(mask) for mask in batch.head.masks], 1)
    ]
    if slot_target is not None:
        every_slot = torch.arange(slot_target.shape[1], device=slot.device).expand_as(slot_target)
        earlier = torch.stack([every_slot, slot_target]).split_with_sizes(batch.slot_counts, 2)
        levels = [torch.cat([a.flatten(1), b], 1) for a, b in zip(earlier, levels, strict=True)]
    if is_eager_cpu(slot):
        levels = [x.index_select(1, (x[1] != NO_TARGET).nonzero()[:, 0]) for x in levels]
    return [x[0] for x in levels], [x[1] for x in levels]


class _Read(torch.autograd.Function):
    """In float32: a few fields of all slots (fields, N, S), and M slots' boxes and classes.

    The few run from `first` to objectness. The M come level by level, `counts` of each.

    All reads are one operation, because filling an output-sized gradient is much of a step's cost.
    Autograd would fill one for each read and then add them.
    """

    @staticmethod
    def forward(
        ctx: Any, first: int, counts: list[int], image: Tensor, slot: Tensor, *levels: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        matched = new_empty(slot, (levels[0].shape[2], len(slot)))
        addresses, first_slot = [], 0
        ctx.first, ctx.layouts = first, []
        parts = (each.split_with_sizes(counts, -1) for each in (image, slot, matched))
        for level, images, slots, rows in zip(levels, *parts, strict=True):
            _, n_anchors, n_fields, n_cells = level.shape
            # A gradient that is laid out otherwise than its output would be copied.
            order = _memory_order(level)
            memory = level.permute(order).contiguous()
            image_step, anchor_step, field_step, cell_step = memory.movedim(_AXES, order).stride()
            anchor, cell = (slots - first_slot) // n_cells, (slots - first_slot) % n_cells
            addresses.append(images * image_step + anchor * anchor_step + cell * cell_step)
            table, index = _fields(memory, addresses[-1], field_step, n_fields)
            rows.copy_(table.gather(1, index).view_as(rows))
            ctx.layouts.append((memory.shape, order, level.dtype))
            first_slot += n_anchors * n_cells
        ctx.save_for_backward(*addresses)
        dense = [level[:, :, first:_FIRST_CLASS].movedim(2, 0).flatten(2) for level in levels]
        return torch.cat(dense, 2).float(), matched[:OBJECTNESS].clone(), matched[_FIRST_CLASS:]

    @staticmethod
    def backward(
        ctx: Any, dense: Tensor, box: Tensor, classes: Tensor
    ) -> tuple[Tensor | None, ...]:
        grads, first_slot, first_row = [], 0, 0
        for address, (shape, order, dtype) in zip(ctx.saved_tensors, ctx.layouts, strict=True):
            memory = new_empty(dense, shape, dtype).zero_()
            grad = memory.movedim(_AXES, order)
            (_, n_anchors, _, n_cells), step = grad.shape, grad.stride(2)
            own = dense.narrow(2, first_slot, n_anchors * n_cells)
            own = own.reshape(*own.shape[:2], n_anchors, n_cells)
            grad[:, :, ctx.first : _FIRST_CLASS] = own.movedim(0, 2)
            for field, rows in (0, box), (_FIRST_CLASS, classes):
                table, index = _fields(memory, address + field * step, step, len(rows))
                own = rows.narrow(1, first_row, len(address)).to(dtype)
                table.scatter_add_(1, index, own.reshape(index.shape))
            grads.append(grad)
            first_slot, first_row = first_slot + n_anchors * n_cells, first_row + len(address)
        return None, None, None, None, *grads


def _fields(memory: Tensor, address: Tensor, step: int, count: int) -> tuple[Tensor, Tensor]:
    """A view of `memory`, and the index of `count` fields from each `address` along its axis 1.

    Overlapping rows, one for each field, save a table of all places, and let threads share the
    fields. Torch adds half floats in a copy, whose rows would not overlap. So does a compiler.
    """
    if is_eager_cpu(memory) and memory.dtype == torch.float32:
        rows = memory.as_strided((count, memory.numel() - (count - 1) * step), (step, 1))
        return rows, address.expand(count, -1)
    places = address + torch.arange(count, device=address.device)[:, None] * step
    return memory.view(1, -1), places.view(1, -1)


def _memory_order(level: Tensor) -> tuple[int, ...]:
    """The axes from slowest to fastest."""
    _, anchor_step, field_step, cell_step = level.stride()
    if field_step > cell_step:
        return _AXES
    return (0, 3, 1, 2) if anchor_step < cell_step else (0, 1, 3, 2)
