"""The losses whose true gradients are the deltas of Darknet's [region] and [yolo] layers.

All are sums over slots and images. Each returns the box, objectness and class terms and the
matches' mean IoU.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from anchorkit.head import BestShape, ShapeAssigner
from anchorkit.head.coding import encode_box, small_box_weight
from anchorkit.nn.batch import LossBatch
from anchorkit.nn.hyperparameters import V2Settings, V3Settings, V4Settings
from anchorkit.nn.logistic import binary_cross_entropy, smoothed
from anchorkit.nn.matched import Matched, collect_matches
from anchorkit.nn.overlaps import best_target, decoded_boxes, overlaps_any_target

_PRIOR_SCALE = 0.01
_CLASS_GATE_LOGIT = math.log(0.25 / 0.75)


class SlotAssignment(NamedTuple):
    matched: Matched
    ignored: Tensor  # (N, S) slots without an objectness term


def assign_v2(batch: LossBatch, settings: V2Settings, prior: bool) -> SlotAssignment:
    boxes, rule = decoded_boxes(batch), BestShape()
    slot, passes = batch.match_table(rule)
    if not settings.bias_match:
        low, high = boxes[:, :, batch.targets[:, 0].long(), slot[:, 0]]
        predicted_wh = (high - low).permute(2, 1, 0)  # (T, anchors, 2)
        passes = rule.matches(batch.target_boxes_px()[2:].T, predicted_wh).T[:, None]
    matched = collect_matches(batch, slot, passes, dense_boxes=prior)
    return SlotAssignment(
        matched, overlaps_any_target(batch, boxes, settings.thresh) & ~matched.positive
    )


def assign_v3(batch: LossBatch, settings: V3Settings, rule: ShapeAssigner) -> SlotAssignment:
    """v4's too."""
    boxes = decoded_boxes(batch)
    taken = best_target(batch, boxes, settings.truth_thresh) if settings.truth_thresh < 1 else None
    matched = collect_matches(batch, *batch.match_table(rule), taken)
    ignored = overlaps_any_target(batch, boxes, settings.ignore_thresh) & ~matched.positive
    if isinstance(settings, V4Settings):
        top_class = [level.detach()[:, :, 5:].amax(2).flatten(1) for level in batch.levels]
        ignored = ignored & (torch.cat(top_class, 1).float() > _CLASS_GATE_LOGIT)
    return SlotAssignment(matched, ignored)


def v2_parts(batch: LossBatch, settings: V2Settings, prior: bool) -> list[Tensor]:
    matched, ignored = assign_v2(batch, settings, prior)
    iou = matched.box_pairs(squared_sizes=False).iou
    box = _coordinate_error(batch, matched, squared_centre=True) * matched.is_last
    box = settings.coord_scale * box.sum()
    if prior:
        centre, size = matched.dense_logits[:2], matched.dense_logits[2:4]
        off_anchor = _squared_error(centre.sigmoid(), 0.5) + _squared_error(size, 0.0)
        box = box + _PRIOR_SCALE * (off_anchor * ~matched.positive).sum()

    label = matched.per_slot(iou.detach()) if settings.rescore else matched.positive.float()
    weight = torch.where(matched.positive, settings.object_scale, settings.noobject_scale)
    obj = _squared_error(matched.objectness_logits.sigmoid(), label) * weight * ~ignored

    if batch.head.softmax:
        cls = cross_entropy(matched.class_logits.T, matched.class_id, reduction="none")
    else:
        cls = _logistic_error(matched.class_logits, _slot_classes(matched)).sum(0)
    return [box, obj.sum(), settings.class_scale * (cls * matched.is_last).sum(), matched.mean(iou)]


def v3_parts(batch: LossBatch, settings: V3Settings) -> list[Tensor]:
    matched, ignored = assign_v3(batch, settings, BestShape())
    iou = matched.box_pairs(squared_sizes=False).iou
    box = _coordinate_error(batch, matched, squared_centre=False) * matched.is_last
    obj = _logistic_error(matched.objectness_logits, matched.positive.float()) * ~ignored
    cls = _logistic_error(matched.class_logits, _slot_classes(matched)).sum(0) * matched.is_last
    return [box.sum(), obj.sum(), cls.sum(), matched.mean(iou)]


def v4_parts(batch: LossBatch, settings: V4Settings, rule: ShapeAssigner) -> list[Tensor]:
    matched, ignored = assign_v3(batch, settings, rule)
    squared = batch.head.new_coords
    classes, pairs = _slot_classes(matched), matched.box_pairs(squared)
    if settings.iou_loss == "mse":
        box = _coordinate_error(batch, matched, squared)
    else:
        box = 1 - pairs.measure(settings.iou_loss)
    if settings.iou_thresh < 1:
        box = box / classes.sum(0)[matched.last].clamp(min=1)

    obj = _logistic_error(matched.objectness_logits, matched.positive.float(), squared) * ~ignored
    cls = _logistic_error(
        matched.class_logits, smoothed(classes, settings.label_smooth_eps), squared
    )
    return [
        settings.iou_normalizer * (box * matched.active).sum(),
        batch.weighted_sum(obj, settings.obj_normalizer),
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
