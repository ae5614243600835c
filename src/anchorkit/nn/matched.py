"""The matches of a batch as one table over all levels, with their logits and boxes."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from anchorkit.geometry.arrays import Array, arange, astype, clip, is_tensor, namespace, sigmoid
from anchorkit.geometry.boxes import BoxPairs, corners
from anchorkit.head.coding import Slots, decode_box, size_factor
from anchorkit.head.outputs import OBJECTNESS
from anchorkit.nn import cpu
from anchorkit.nn.batch import LossBatch, split
from anchorkit.nn.logits import read_logits

NO_TARGET = -1
_IOU_EPS = 1e-7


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
    n_planes = [len(mask) for mask in batch.head.masks]
    sizes = n_planes, batch.slot_counts, cpu.is_eager_cpu(slot)
    counts, slot, target = cpu.run_in_numpy(_rows, slot, passes, batch.real, slot_target, *sizes)
    n_slots = batch.grid.slot_table.shape[1]
    active, target, image, class_id, key, is_last, last, positive = cpu.run_in_numpy(
        _place_rows, slot, target, batch.targets, batch.n_images, n_slots
    )
    first_dense = 0 if dense_boxes else OBJECTNESS
    dense_logits, box_logits, class_logits = read_logits(batch, image, slot, counts, first_dense)
    return Matched(
        counts=counts,
        active=active,
        is_last=is_last,
        last=last,
        key=key,
        target=target,
        class_id=class_id,
        slots=Slots.from_table(batch.grid.slot_table.index_select(1, slot)),
        box_logits=box_logits,
        class_logits=class_logits,
        target_px=batch.target_boxes_px().contiguous().index_select(1, target),
        positive=positive,
        dense_logits=dense_logits,
    )


def _rows(
    slot: Array,
    passes: Array,
    real: Array,
    slot_target: Array | None,
    n_planes: list[int],
    n_slots: list[int],
    only_active: bool,
) -> tuple[list[int], Array, Array]:
    """Each level's count of rows, and the rows' slot and target, in the order of "last"."""
    xp = namespace(slot)
    target = xp.where(passes & real, arange(len(real), like=slot), NO_TARGET)
    slots, targets = ([part.ravel() for part in split(each, n_planes)] for each in (slot, target))
    if slot_target is not None:
        every_slot = xp.broadcast_to(arange(slot_target.shape[1], like=slot), slot_target.shape)
        for rows, earlier in ((slots, every_slot), (targets, slot_target)):
            for level, part in enumerate(split(earlier.T, n_slots)):
                rows[level] = xp.concatenate([part.ravel(), rows[level]])
    if only_active:
        kept = [xp.where(each != NO_TARGET) for each in targets]
        slots = [each[rows] for each, rows in zip(slots, kept, strict=True)]
        targets = [each[rows] for each, rows in zip(targets, kept, strict=True)]
    return [len(each) for each in slots], xp.concatenate(slots), xp.concatenate(targets)


def _place_rows(
    slot: Array, target: Array, targets: Array, n_images: int, n_slots: int
) -> tuple[Array, ...]:
    """`active`, `target`, the image, `class_id`, `key`, `is_last`, `last` and `positive`."""
    xp = namespace(slot)
    active, target = target != NO_TARGET, clip(target, 0)
    image, class_id = (astype(targets[:, field], xp.int64)[target] for field in (0, 1))
    key, row = image * n_slots + slot, arange(len(slot), like=slot)
    if is_tensor(key):  # of several writes to one place, torch may keep any
        last_row = key.new_full((n_images * n_slots,), -1)
        last_row.scatter_reduce_(0, key, xp.where(active, row, -1), "amax")
    else:
        last_row = xp.full(n_images * n_slots, -1, dtype=xp.int64)
        last_row[key[active]] = row[active]
    last, positive = last_row[key], last_row.reshape(n_images, n_slots) >= 0
    return active, target, image, class_id, key, last == row, clip(last, 0), positive
