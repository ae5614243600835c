"""The losses whose true gradients are the deltas of Darknet's [region] and [yolo] layers.

All are sums over slots and images.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from anchorkit.detector.assigners.shape import V4_IOU_THRESH
from anchorkit.geometry.boxes import BoxPairs, IouKind, corners
from anchorkit.head import BestShape, Head, ShapeAssigner
from anchorkit.head.coding import Slots, decode_box, encode_box, size_factor, small_box_weight
from anchorkit.nn.batch import (
    NO_TARGET,
    FlavourLoss,
    LossBatch,
    Matched,
    binary_cross_entropy,
    collect_matches,
    is_eager_cpu,
    smoothed,
)

DARKNET_IOU_GAIN = 100.0
"""Turns a cfg's `iou_normalizer` into a weight for an IoU loss.

Darknet's IoU deltas lack most of the chain rule and are tens of times larger than the true
gradient, so the cfg's small number would barely train the boxes. Found by training the example.
"""

MAX_IOU_WEIGHT = 10.0
"""The limit of the converted value. At twice this, the example's classes train badly."""

_STOCK_IOU_NORMALIZER, MSE_IOU_NORMALIZER = 0.07, 0.75
_PRIOR_SCALE = 0.01
_CLASS_GATE_LOGIT = math.log(0.25 / 0.75)
_PAIRS_AT_ONCE = 2**22  # about 300 MB of temporaries if none can be skipped
_IOU_STEPS = 2**30  # whole numbers of these hold a float32 IoU above 0.01 exactly


@dataclass(frozen=True)
class V2Loss(FlavourLoss):
    thresh: float = 0.6
    bias_match: bool = True
    rescore: bool = True
    coord_scale: float = 1.0
    object_scale: float = 5.0
    noobject_scale: float = 1.0
    class_scale: float = 1.0

    def assign(self, batch: LossBatch) -> tuple[Matched, Tensor]:
        """The matches, and the slots (N, S) that have no objectness term."""
        boxes = _decoded_boxes(batch)
        slot, passes = batch.match_table()
        if not self.bias_match:
            low, high = boxes[:, :, batch.targets[:, 0].long(), slot[:, 0]]
            predicted_wh = (high - low).permute(2, 1, 0)  # (T, anchors, 2)
            passes = batch.rule.matches(batch.target_boxes_px()[2:].T, predicted_wh).T[:, None]
        matched = collect_matches(batch, slot, passes, dense_boxes=batch.is_early)
        return matched, _overlaps_any_target(batch, boxes, self.thresh) & ~matched.positive

    def parts(self, batch: LossBatch) -> list[Tensor]:
        matched, ignored = self.assign(batch)
        iou = matched.box_pairs(squared_sizes=False).iou
        box = _coordinate_error(batch, matched, squared_centre=True) * matched.is_last
        box = self.coord_scale * box.sum()
        if batch.is_early:
            centre, size = matched.dense_logits[:2], matched.dense_logits[2:4]
            off_anchor = _squared_error(centre.sigmoid(), 0.5) + _squared_error(size, 0.0)
            box = box + _PRIOR_SCALE * (off_anchor * ~matched.positive).sum()

        label = matched.per_slot(iou.detach()) if self.rescore else matched.positive.float()
        weight = torch.where(matched.positive, self.object_scale, self.noobject_scale)
        obj = _squared_error(matched.objectness_logits.sigmoid(), label) * weight * ~ignored

        if batch.head.softmax:
            cls = cross_entropy(matched.class_logits.T, matched.class_id, reduction="none")
        else:
            cls = _logistic_error(matched.class_logits, _slot_classes(matched)).sum(0)
        return [box, obj.sum(), self.class_scale * (cls * matched.is_last).sum(), matched.mean(iou)]


@dataclass(frozen=True)
class V3Loss(FlavourLoss):
    ignore_thresh: float = 0.7
    truth_thresh: float = 1.0

    def assign(self, batch: LossBatch) -> tuple[Matched, Tensor]:
        """The matches, and the slots (N, S) that have no objectness term."""
        boxes = _decoded_boxes(batch)
        taken = _best_target(batch, boxes, self.truth_thresh) if self.truth_thresh < 1 else None
        matched = collect_matches(batch, *batch.match_table(), taken)
        return matched, _overlaps_any_target(batch, boxes, self.ignore_thresh) & ~matched.positive

    def parts(self, batch: LossBatch) -> list[Tensor]:
        matched, ignored = self.assign(batch)
        iou = matched.box_pairs(squared_sizes=False).iou
        box = _coordinate_error(batch, matched, squared_centre=False) * matched.is_last
        obj = _logistic_error(matched.objectness_logits, matched.positive.float()) * ~ignored
        cls = _logistic_error(matched.class_logits, _slot_classes(matched)).sum(0) * matched.is_last
        return [box.sum(), obj.sum(), cls.sum(), matched.mean(iou)]


@dataclass(frozen=True)
class V4Loss(V3Loss):
    iou_thresh: float = V4_IOU_THRESH
    iou_loss: IouKind | Literal["mse"] = "ciou"
    iou_normalizer: float = _STOCK_IOU_NORMALIZER * DARKNET_IOU_GAIN
    obj_normalizer: Sequence[float] = ()  # 1 for each level
    label_smooth_eps: float = 0.0

    def make_rule(self) -> ShapeAssigner:
        return BestShape(self.iou_thresh)

    @classmethod
    def converted(
        cls, settings: Mapping[str, Any], head: Head, input_wh: tuple[int, int]
    ) -> Mapping[str, Any]:
        if "iou_normalizer" not in settings or settings.get("iou_loss") == "mse":
            return {}
        weight = settings["iou_normalizer"] * DARKNET_IOU_GAIN
        return {"iou_normalizer": min(weight, MAX_IOU_WEIGHT)}

    def assign(self, batch: LossBatch) -> tuple[Matched, Tensor]:
        matched, ignored = super().assign(batch)
        top_class = [level.detach()[:, :, 5:].amax(2).flatten(1) for level in batch.levels]
        return matched, ignored & (torch.cat(top_class, 1).float() > _CLASS_GATE_LOGIT)

    def parts(self, batch: LossBatch) -> list[Tensor]:
        matched, ignored = self.assign(batch)
        squared = batch.head.new_coords
        classes, pairs = _slot_classes(matched), matched.box_pairs(squared)
        if self.iou_loss == "mse":
            box = _coordinate_error(batch, matched, squared)
        else:
            box = 1 - pairs.measure(self.iou_loss)
        if self.iou_thresh < 1:
            box = box / classes.sum(0)[matched.last].clamp(min=1)

        obj = (
            _logistic_error(matched.objectness_logits, matched.positive.float(), squared) * ~ignored
        )
        cls = _logistic_error(
            matched.class_logits, smoothed(classes, self.label_smooth_eps), squared
        )
        return [
            self.iou_normalizer * (box * matched.active).sum(),
            batch.weighted_sum(obj, self.obj_normalizer),
            (cls.sum(0) * matched.is_last).sum(),
            matched.mean(pairs.iou),
        ]


def _coordinate_error(batch: LossBatch, matched: Matched, squared_centre: bool) -> Tensor:
    """(M,): `delta_yolo_box` as a loss, with its weight 2 - w * h."""
    squared_sizes = batch.head.squared_sizes
    centre, size = matched.box_logits.chunk(2)
    centre_px, wh_px = matched.target_px.chunk(2)
    centre_label, size_label = encode_box(centre_px, wh_px, matched.slots, squared_sizes)
    error = _logistic_error(centre, centre_label, squared_centre) * matched.slots.scale_x_y
    error = error + _squared_error(size.sigmoid() if squared_sizes else size, size_label)
    return error.sum(0) * small_box_weight(batch.targets[matched.target, 4:].T)


def _slot_classes(matched: Matched) -> Tensor:
    """(classes, M): at a slot's last match, 1 for the class of each of its matches."""
    n_classes, n_rows = matched.class_logits.shape
    place = matched.class_id * n_rows + matched.last
    votes = matched.class_logits.new_zeros(n_rows * n_classes)
    return votes.index_add_(0, place, matched.active.float()).clamp(max=1).view(n_classes, n_rows)


def _logistic_error(logits: Tensor, labels: Tensor, squared: bool = False) -> Tensor:
    """The loss behind Darknet's delta, label - sigmoid.

    Sent straight to the logit, that delta is the gradient of cross-entropy. Sent back through the
    sigmoid, as in v2 and with new_coords, it is that of the `squared` error.
    """
    if squared:
        return _squared_error(logits.sigmoid(), labels)
    return binary_cross_entropy(logits, labels)


def _squared_error(values: Tensor, labels: Tensor | float) -> Tensor:
    return (values - labels).square() / 2


def _decoded_boxes(batch: LossBatch) -> Tensor:
    """(2, 2, N, S) corners in input pixels, as constants to the gradient."""
    levels = [level.detach()[:, :, :4].movedim(2, 0).flatten(2) for level in batch.levels]
    centre, size = torch.cat(levels, 2).float().chunk(2)
    factor = size_factor(size, batch.head.squared_sizes)
    slots = Slots.from_table(batch.grid.slot_table[:, None])
    return torch.stack(corners(*decode_box(centre.sigmoid(), factor, slots)))


def _overlaps_any_target(batch: LossBatch, boxes: Tensor, thresh: float) -> Tensor:
    """(N, S): whether a slot's box has an IoU above `thresh` with some target."""
    hits = boxes.new_zeros(boxes[0, 0].numel())
    for key, _, iou in _pairs(batch, boxes, thresh):
        hits.index_add_(0, key.flatten(), (iou > thresh).float().flatten())
    return hits.view_as(boxes[0, 0]) > 0


def _best_target(batch: LossBatch, boxes: Tensor, thresh: float) -> Tensor:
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
        if is_eager_cpu(boxes):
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
