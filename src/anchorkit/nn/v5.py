"""YOLOv5's loss: means over each level's matches or slots, times the batch size."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from anchorkit.detector.anchors import in_order_of
from anchorkit.detector.assigners.shape import V5_HYP
from anchorkit.geometry.arrays import Array, namespace, sigmoid
from anchorkit.head import Head, Ratio, ShapeAssigner
from anchorkit.head.coding import Slots
from anchorkit.nn.batch import (
    FlavourLoss,
    LossBatch,
    Matched,
    binary_cross_entropy,
    box_pairs,
    collect_matches,
    is_eager_cpu,
    new_empty,
    smoothed,
)

_FOCAL_ALPHA = 0.25


@dataclass(frozen=True)
class V5Loss(FlavourLoss):
    """A gain that is None takes YOLOv5's stock value for the head and the input size."""

    anchor_t: float = V5_HYP["anchor_t"]
    box: float | None = None
    obj: float | None = None
    cls: float | None = None
    obj_pw: float = V5_HYP["obj_pw"]
    cls_pw: float = V5_HYP["cls_pw"]
    fl_gamma: float = V5_HYP["fl_gamma"]
    label_smoothing: float = V5_HYP["label_smoothing"]

    def make_rule(self) -> ShapeAssigner:
        return Ratio(self.anchor_t)

    @classmethod
    def converted(
        cls, settings: Mapping[str, Any], head: Head, input_wh: tuple[int, int]
    ) -> Mapping[str, Any]:
        """YOLOv5 scales a hyp file's gains, which are for 3 levels, 80 classes and 640 px."""
        hyp, levels = {**V5_HYP, **settings}, 3 / len(head.strides)
        return {
            "box": hyp["box"] * levels,
            "obj": hyp["obj"] * levels * (max(input_wh) / 640) ** 2,
            "cls": hyp["cls"] * levels * head.classes / 80,
        }

    def parts(self, batch: LossBatch) -> list[Tensor]:
        given = {"box": self.box, "obj": self.obj, "cls": self.cls}
        stock = self.converted({}, batch.head, batch.input_wh)
        gains = {name: stock[name] if gain is None else gain for name, gain in given.items()}
        matched = collect_matches(batch, *batch.match_table())
        weight, (iou, ciou, slope) = _match_weights(batch, matched), _overlaps(matched)
        box = _BoxTerm.apply(matched.box_logits, ciou, slope, weight * gains["box"])  # type: ignore[no-untyped-call]

        label = matched.per_slot(ciou.clamp(min=0))
        obj = _cross_entropy(matched.objectness_logits, label, self.obj_pw, self.fl_gamma)
        levels = zip(_balance(batch.head.strides), batch.slot_counts, strict=True)
        obj = batch.weighted_sum(obj, [gains["obj"] * balance / count for balance, count in levels])

        cls = torch.zeros_like(box)
        if batch.head.classes > 1:
            one_hot = new_empty(box, matched.class_logits.shape).zero_()
            one_hot.scatter_(0, matched.class_id[None], 1.0)
            labels = smoothed(one_hot, self.label_smoothing)
            cls = _cross_entropy(matched.class_logits, labels, self.cls_pw, self.fl_gamma)
            cls = (cls.sum(0) * (weight * (gains["cls"] / batch.head.classes))).sum()
        return [box, obj, cls, matched.mean(iou)]


def _overlaps(matched: Matched) -> list[Tensor]:
    """IoU and CIoU (M,), and CIoU's derivative by the box's logits (4, M)."""
    arrays: list[Array] = [matched.box_logits.detach(), matched.target_px, *matched.slots]
    if is_eager_cpu(matched.key):
        # The time goes into the many small calls, and NumPy's cost less than half of torch's.
        arrays = [each.numpy() for each in arrays]
    logits, target_px, slots = *arrays[:2], Slots(*arrays[2:])
    pairs = box_pairs(logits, target_px, slots, squared_sizes=True)
    ciou, by_centre, by_size = pairs.ciou_with_gradient()
    activated = sigmoid(logits)
    centre, size = activated[:2], activated[2:]
    # In cells, a side is (2 * size)^2 * anchor / stride.
    by_size = by_size * size**2 * (slots.anchor_wh_px * 8 / slots.stride)
    slope = namespace(logits).concatenate([by_centre * centre * slots.scale_x_y, by_size])
    return [torch.as_tensor(x) for x in (pairs.iou, ciou, slope * (1 - activated))]


class _BoxTerm(torch.autograd.Function):
    """The weighted sum of 1 - CIoU. Autograd would take a hundred small steps to find `slope`."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, ciou: Tensor, slope: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(slope, weight)
        return ((1 - ciou) * weight).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slope, weight = ctx.saved_tensors
        return slope * (weight * -grad), None, None, None


def _match_weights(batch: LossBatch, matched: Matched) -> Tensor:
    """(M,): the number of images divided by the level's matches; 0 for an inactive row."""
    levels = matched.active.split_with_sizes(matched.counts)
    n_images: int | Tensor = batch.n_images
    totals = torch.stack([active.sum() for active in levels])
    if batch.distributed:
        totals = torch.cat([totals, totals.new_ones(1) * n_images])
        torch.distributed.all_reduce(totals)
        n_images, totals = totals[-1], totals[:-1]
    weights = (n_images / totals.clamp(min=1).float()).unbind()
    return torch.cat([active * weight for active, weight in zip(levels, weights, strict=True)])


def _balance(strides: tuple[int, ...]) -> list[float]:
    """Each level's weight for objectness. YOLOv5 lists five, from the finest; later ones repeat."""
    stock = (4.0, 1.0, 0.4) if len(strides) == 3 else (4.0, 1.0, 0.25, 0.06, 0.02)
    return in_order_of([stock[min(rank, len(stock) - 1)] for rank in range(len(strides))], strides)


def _cross_entropy(logits: Tensor, labels: Tensor, pos_weight: float, gamma: float) -> Tensor:
    loss = binary_cross_entropy(logits, labels)
    if pos_weight != 1:
        loss = loss + (pos_weight - 1) * labels * softplus(-logits)
    if gamma > 0:
        miss = labels * torch.sigmoid(-logits) + (1 - labels) * torch.sigmoid(logits)
        alpha = labels * _FOCAL_ALPHA + (1 - labels) * (1 - _FOCAL_ALPHA)
        # Below 1, a power has an infinite slope at 0, which a saturated sigmoid reaches.
        loss = loss * alpha * miss.clamp(min=1e-20) ** gamma
    return loss
