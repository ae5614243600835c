"""COCO's mean average precision of a model on held-out images."""

from __future__ import annotations

import numpy as np
import torch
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
    labels = np.concatenate(data.labels)
    low, high = labels[:, 1:3], labels[:, 3:]
    boxes = ak.Boxes.from_arrays(
        np.hstack([(low + high) / 2, high - low]),
        image_wh=np.full((len(data), 2), data.size),
        image_index=np.repeat(np.arange(len(data)), [len(rows) for rows in data.labels]),
        class_id=labels[:, 0].astype(int),
        class_names=data.class_names,
    )
    scores = ak.evaluate(boxes, found)
    return scores.map50, scores.map
