"""COCO's mean average precision of a model on held-out images."""

from __future__ import annotations

import numpy as np
import torch
from faster_coco_eval import COCO, COCOeval_faster
from image_data import ImageData, as_tensor
from tiny_net import TinyNet

import anchorkit as ak

BATCH_SIZE = 16


@torch.no_grad()
def predict(model: TinyNet, data: ImageData) -> list[ak.Detections]:
    model.eval()
    device = next(model.parameters()).device
    found = []
    for images in as_tensor(data.images).split(BATCH_SIZE):
        outputs = model(images.to(device).float().div_(255))
        found += model.head.detect(
            outputs, conf_thresh=0.001, multi_label=True, max_det=100, image_wh=data.size
        )
    return found


def mean_average_precision(found: list[ak.Detections], data: ImageData) -> tuple[float, float]:
    """mAP50 and mAP50-95, as fractions."""
    detections = _coco_boxes([np.column_stack([f.class_id, f.xyxy, f.confidence]) for f in found])
    if not detections:
        return 0.0, 0.0
    truth = COCO(
        {
            "images": [{"id": image} for image in range(len(data))],
            "categories": [{"id": i, "name": name} for i, name in enumerate(data.class_names)],
            "annotations": _coco_boxes([np.insert(rows, 5, 1.0, axis=1) for rows in data.labels]),
        }
    )
    evaluator = COCOeval_faster(truth, truth.loadRes(detections), "bbox")
    evaluator.run()
    return float(evaluator.stats[1]), float(evaluator.stats[0])


def _coco_boxes(images: list[np.ndarray]) -> list[dict]:
    """From each image's rows of class, x1, y1, x2, y2, score."""
    rows = [(image, *row) for image, boxes in enumerate(images) for row in boxes.tolist()]
    return [
        {
            "id": number,
            "image_id": image,
            "category_id": int(class_id),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "area": (x2 - x1) * (y2 - y1),
            "iscrowd": 0,
            "score": score,
        }
        for number, (image, class_id, x1, y1, x2, y2, score) in enumerate(rows, 1)
    ]
