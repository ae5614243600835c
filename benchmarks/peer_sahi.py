"""SAHI in the peers' Python: `cut COCO IMAGES OUT [EXT]`, or `detect MODEL IMAGES CONF OUT`."""

import json
import sys
import time
from pathlib import Path

from sahi import AutoDetectionModel
from sahi.predict import get_sliced_prediction
from sahi.slicing import slice_coco


def cut(labels: str, images: str, output: str, suffix: str | None = None) -> None:
    start = time.perf_counter()
    slice_coco(labels, images, "tiles", output, slice_height=640, slice_width=640, out_ext=suffix)
    print(time.perf_counter() - start)


def detect(weights: str, images: str, confidence: str, output: str) -> None:
    model = AutoDetectionModel.from_pretrained(
        "ultralytics", weights, confidence_threshold=float(confidence), image_size=320, device="cpu"
    )
    results = []
    for path in sorted(Path(images).iterdir()):
        found = get_sliced_prediction(str(path), model, 320, 320, 0.2, 0.2, verbose=0)
        results += found.to_coco_predictions(path.stem)
    Path(output).write_text(json.dumps(results, default=float))


if __name__ == "__main__":
    {"cut": cut, "detect": detect}[sys.argv[1]](*sys.argv[2:])
