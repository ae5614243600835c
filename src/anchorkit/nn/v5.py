"""YOLOv5's loss: means over each level's matches or slots, times the batch size."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import softplus

from anchorkit.detector.anchors import in_order_of
from anchorkit.head import ShapeAssigner
from anchorkit.head.encode import match_table
from anchorkit.nn.batch import LossBatch
from anchorkit.nn.hyperparameters import V5Settings
from anchorkit.nn.logistic import binary_cross_entropy, smoothed
from anchorkit.nn.matched import Matched, collect_matches

_FOCAL_ALPHA = 0.25


def v5_parts(
    batch: LossBatch, settings: V5Settings, rule: ShapeAssigner, distributed: bool
) -> list[Tensor]:
    """The box, objectness and class terms, and the matches' mean IoU."""
    matched = collect_matches(batch, *match_table(rule, batch.targets, batch.grid))
    gains = settings.gains(batch.head, batch.input_wh)
    weight = _match_weights(batch, matched, distributed)
    pairs = matched.box_pairs(squared_sizes=True)
    ciou = pairs.measure("ciou")
    box = ((1 - ciou) * weight).sum() * gains["box"]

    label = matched.per_slot(ciou.detach().clamp(min=0))
    obj = _cross_entropy(matched.dense_logits[-1], label, settings.obj_pw, settings.fl_gamma)
    levels = zip(_balance(batch.head.strides), batch.slot_counts, strict=True)
    obj = batch.weighted_sum(obj, [balance / count for balance, count in levels]) * gains["obj"]

    cls = torch.zeros_like(box)
    if batch.head.classes > 1:
        one_hot = torch.zeros_like(matched.class_logits).scatter_(1, matched.class_id[:, None], 1.0)
        labels = smoothed(one_hot, settings.label_smoothing)
        cls = _cross_entropy(matched.class_logits, labels, settings.cls_pw, settings.fl_gamma)
        cls = (cls.sum(1) * weight).sum() * (gains["cls"] / batch.head.classes)
    return [box, obj, cls, matched.mean(pairs.iou)]


def _match_weights(batch: LossBatch, matched: Matched, distributed: bool) -> Tensor:
    """(M,): the number of images divided by the level's matches; 0 for an inactive row."""
    levels = matched.active.float().split_with_sizes(matched.counts)
    n_images = levels[0].new_ones(()) * batch.n_images
    totals = torch.stack([n_images, *[active.sum() for active in levels]])
    if distributed:
        torch.distributed.all_reduce(totals)
    weights = totals[0] / totals[1:].clamp(min=1)
    return torch.cat([active * weights[level] for level, active in enumerate(levels)])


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
