"""Darknet's assigner."""

from __future__ import annotations

from dataclasses import dataclass

from anchorkit.detector.assigners.shape import ShapeAssigner
from anchorkit.geometry.arrays import Array, arange
from anchorkit.geometry.checks import number
from anchorkit.geometry.shapes import shape_iou

V4_IOU_THRESH = 0.213
"""The `iou_thresh` of the stock yolov4.cfg."""


@dataclass(frozen=True)
class BestShape(ShapeAssigner):
    """Darknet's rule: the anchor with the highest shape IoU, and any other above `iou_thresh`.

    The lowest index wins a tie. A shape IoU equal to `iou_thresh` does not match.
    """

    iou_thresh: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "iou_thresh", number("iou_thresh", self.iou_thresh))

    @property
    def description(self) -> str:
        others = f", and any other above {self.iou_thresh:g}" if self.iou_thresh < 1 else ""
        return f"the anchor with the highest shape IoU{others}"

    def matches(self, box_wh_px: Array, anchor_wh_px: Array) -> Array:
        iou = shape_iou(box_wh_px[..., None, :], anchor_wh_px)
        is_best = iou.argmax(-1)[..., None] == arange(iou.shape[-1], like=iou)
        return is_best | (iou > self.iou_thresh) if self.iou_thresh < 1 else is_best
