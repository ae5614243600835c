"""The matches of a batch as one table over all levels, with their logits and boxes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from anchorkit.geometry.boxes import BoxPairs, corners
from anchorkit.head.coding import Slots, decode_box, size_factor
from anchorkit.head.outputs import OBJECTNESS
from anchorkit.nn.batch import LossBatch, read_logits, shapes_may_vary

NO_TARGET = -1
_IOU_EPS = 1e-7


class Matched(NamedTuple):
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
    class_logits: Tensor  # (M, classes)
    target_px: Tensor  # (4, M) centre and size
    positive: Tensor  # (N, S) whether a slot has a match
    dense_logits: Tensor  # (fields, N, S), objectness last

    def per_slot(self, values: Tensor) -> Tensor:
        """(N, S): the value of each slot's last match, and 0 for a slot without one."""
        # Only one addend of a slot is not zero, so the order of a GPU's additions cannot matter.
        spread = values.new_zeros(self.positive.numel())
        return spread.index_add_(0, self.key, values * self.is_last).view_as(self.positive)

    def box_pairs(self, squared_sizes: bool) -> BoxPairs:
        """Each row's decoded box against its target."""
        centre, size = self.box_logits.chunk(2)
        centre, size = decode_box(centre.sigmoid(), size_factor(size, squared_sizes), self.slots)
        stride = self.slots.stride  # the trainers' epsilon is meant for cell units
        target = corners(*(self.target_px / stride).chunk(2))
        return BoxPairs(corners(centre / stride, size / stride), target, _IOU_EPS)

    def mean(self, values: Tensor) -> Tensor:
        return (values.detach() * self.active).sum() / self.active.sum().clamp(min=1)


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
    groups = _by_level(batch, slot, passes, slot_target)
    counts = [group.shape[1] for group in groups]
    slot, target = torch.cat(groups, 1)
    active, target = target != NO_TARGET, target.clamp(min=0)
    image, class_id = batch.targets[:, :2].long()[target].T
    n_slots = batch.grid.slot_table.shape[1]
    key = image * n_slots + slot

    # A maximum does not depend on the order of the writes, as an assignment's winner would.
    row = torch.arange(len(key), device=key.device)
    last_row = key.new_full((batch.n_images * n_slots,), -1)
    last_row = last_row.scatter_reduce(0, key, torch.where(active, row, -1), "amax")
    last = last_row[key]

    first_dense = 0 if dense_boxes else OBJECTNESS
    dense_logits, logits = read_logits(batch, image, slot, counts, first_dense)
    box_logits, _, class_logits = logits.split_with_sizes([4, 1, batch.head.classes], 1)
    return Matched(
        counts=counts,
        active=active,
        is_last=last == row,
        last=last.clamp(min=0),
        key=key,
        target=target,
        class_id=class_id,
        slots=Slots.from_table(batch.grid.slot_table[:, slot]),
        box_logits=box_logits.T.contiguous(),
        class_logits=class_logits,
        target_px=batch.target_boxes_px().contiguous()[:, target],
        positive=(last_row >= 0).view(batch.n_images, n_slots),
        dense_logits=dense_logits,
    )


def _by_level(
    batch: LossBatch, slot: Tensor, passes: Tensor, slot_target: Tensor | None
) -> list[Tensor]:
    """For each level, a (2, rows) table of slot and target, in the order that decides "last"."""
    target = torch.arange(len(batch.targets), device=slot.device)
    table = torch.stack([slot, torch.where(passes & batch.real, target, NO_TARGET)])
    groups = [
        part.flatten(1) for part in table.split_with_sizes([len(m) for m in batch.head.masks], 1)
    ]
    if slot_target is not None:
        every_slot = torch.arange(slot_target.shape[1], device=slot.device).expand_as(slot_target)
        earlier = torch.stack([every_slot, slot_target]).split_with_sizes(batch.slot_counts, 2)
        groups = [torch.cat([a.flatten(1), b], 1) for a, b in zip(earlier, groups, strict=True)]
    if shapes_may_vary(slot):
        groups = [group[:, group[1] != NO_TARGET] for group in groups]
    return groups
