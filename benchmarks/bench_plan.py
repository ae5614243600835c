"""The error of `plan`'s estimate on datasets that it was not fitted to, and the time of `plan`."""

from functools import partial
from itertools import product

import numpy as np
from setting import Setting, run
from timing import best_seconds, print_table

import anchorkit as ak
from anchorkit.planning.accuracy import HALF_SCORE_PX, STEEPNESS, box_scores, some_rows

SIZES_PX = (320, 224, 160)
MAP = {
    "hituav320": (17.0, 10.8, 4.2),
    "sroie320": (46.3, 30.3, 12.0),
    "deeppcb": (31.2, 18.8, 8.4),
    "aquarium320": (20.7, 14.1, 7.5),
    "insulator320": (58.8, 53.8, 41.4),
    "bccd": (58.2, 54.6, 43.8),
    "neu": (30.2, 29.3, 25.1),
}
"""mAP50-95 in % at each size, from the training runs that docs/benchmarks.md describes."""
CURVES = [(HALF_SCORE_PX, STEEPNESS), *product(np.geomspace(8, 60, 30), np.arange(1, 4.1, 0.25))]


def estimated_kept(boxes: ak.Boxes) -> np.ndarray:
    """(curves, smaller sizes): the share of the score at the first size."""
    rows, _, weights = some_rows(boxes.class_id)
    long_px = boxes.image_wh[boxes.image_index[rows]].max(axis=1, keepdims=True)
    scores = [
        [box_scores(boxes.wh[rows], size / long_px, (8, 16, 32), curve) for size in SIZES_PX]
        for curve in CURVES
    ] @ weights
    return scores[:, 1:] / scores[:, :1]


def estimate(setting: Setting) -> None:
    datasets = [
        ak.read_boxes(setting.unpacked(name)) if name.endswith("320") else setting.boxes(name)
        for name in MAP
    ]
    estimates = np.array([estimated_kept(boxes) for boxes in datasets])
    measured = np.array([np.divide(row[1:], row[0]) for row in MAP.values()])
    errors = np.abs(estimates - measured[:, None]).mean(axis=2)
    rows, left_out = [], []
    for i, name in enumerate(MAP):
        curve = 1 + np.delete(errors, i, axis=0)[:, 1:].mean(axis=0).argmin()
        left_out.append(errors[i, curve])
        kept = [f"{a:.2f} ({b:.2f})" for a, b in zip(measured[i], estimates[i, curve], strict=True)]
        rows.append([name, *map(str, MAP[name]), *kept, f"{left_out[-1]:.3f}"])
    rows.append(["Mean", *[""] * 5, f"{np.mean(left_out):.3f}"])
    header = [*(f"mAP at {size}" for size in SIZES_PX), *(f"Kept at {s}" for s in SIZES_PX[1:])]
    print_table("Measured (estimated without this set)", ["Set", *header, "Error"], rows)
    print(f"The curve in use is off by {errors[:, 0].mean():.3f} on the sets it was fitted to.")


def planning(setting: Setting) -> None:
    config = ak.read_config(setting.data.parent / "configs" / "yolov5" / "yolov5n.yaml")
    datasets = {name: setting.boxes(name) for name in ("raccoon", "voc2007_trainval", "tt100k")}
    coco = datasets["coco2017_train"] = setting.boxes("coco2017_train")
    datasets["the same, ten times"] = ak.Boxes.from_arrays(
        np.tile(coco.cxcywh, (10, 1)),
        image_wh=(640, 640),
        image_index=np.arange(10 * len(coco)) // 7,
    )
    rows = [
        [name, f"{len(boxes):,}", f"{best_seconds(partial(ak.plan, boxes, config), 3):.2f} s"]
        for name, boxes in datasets.items()
    ]
    print_table("`plan`, beyond reading", ["Dataset", "Boxes", "Time"], rows)


PARTS = (estimate, planning)

if __name__ == "__main__":
    run(PARTS, __doc__)
