"""Times the peers of `bench_generators.py` on an .npz of boxes. Runs in the peers' environment."""

import json
import sys
import time
from pathlib import Path

import numpy as np


def dense_matcher(arrays: dict[str, np.ndarray], model_name: str) -> list:
    """Seconds for torchvision's IoU and matcher, and each image's number of positives."""
    import torch
    from torchvision.models import detection
    from torchvision.models.detection.image_list import ImageList
    from torchvision.ops import box_iou

    torch.set_num_threads(1)
    model = getattr(detection, model_name)(weights=None, weights_backbone=None)
    head = getattr(model, "rpn", model)
    seconds, positives = 0.0, []
    for image, (w, h) in enumerate(arrays["padded_wh"].tolist()):
        grids = [torch.empty(1, 1, -(-h // s), -(-w // s)) for s in arrays["strides"].tolist()]
        (anchors,) = head.anchor_generator(ImageList(torch.empty(1, 1, h, w), [(h, w)]), grids)
        boxes = torch.tensor(arrays["xyxy"][arrays["image"] == image], dtype=torch.float32)
        start = time.perf_counter()
        labels = head.proposal_matcher(box_iou(boxes, anchors))
        seconds += time.perf_counter() - start
        positives.append(int((labels >= 0).sum()))
    return [seconds, positives]


def anchor_optimization(arrays: dict[str, np.ndarray], folder: str) -> list:
    """Seconds for martinzlocha/anchor-optimization with its defaults, and its scales and ratios."""
    from anchor_optimization.optimize_anchors import anchors_optimize

    path = Path(folder) / "boxes.csv"
    # It skips a box with a corner at 0.
    np.savetxt(path, arrays["xyxy"].round() + 1, "image.jpg,%d,%d,%d,%d,object")
    start = time.perf_counter()
    found = anchors_optimize(str(path), seed=0)
    return [time.perf_counter() - start, found["scales"], found["ratios"]]


if __name__ == "__main__":
    peer = {"dense_matcher": dense_matcher, "anchor_optimization": anchor_optimization}[sys.argv[1]]
    print(json.dumps(peer(dict(np.load(sys.argv[2])), sys.argv[3])))
