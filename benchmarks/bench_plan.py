"""The error of `plan`'s estimate against published results, and the time of `plan`."""

import csv
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from unittest.mock import patch

import numpy as np
from setting import Setting, run
from timing import best_seconds, print_table

import anchorkit as ak
from anchorkit.geometry.tiles import Tiling
from anchorkit.planning import accuracy
from anchorkit.planning.variants import Variant, Variants

HALF_SCORES_PX = np.arange(7, 13, 0.25)
# The box set that stands for each dataset, and the height from which its benchmark counts a box.
BOX_SETS = {
    "coco": ("coco2017_train", 0),
    "coco_person": ("coco2017_train", 0),
    "kitti": ("kitti", 25),
    "uavdt": ("visdrone", 0),
    "visdrone": ("visdrone", 0),
    "voc": ("voc2007_test", 0),
    "widerface": ("widerface", 10),
}


def benchmark_boxes(setting: Setting, name: str, min_height_px: int) -> ak.Boxes:
    """Without difficult boxes. COCO's images, whose sizes are not stored, count as 640x480."""
    boxes = setting.boxes(name)
    cxcywh, image_wh = boxes.cxcywh, boxes.image_wh
    if name.startswith("coco"):
        cxcywh, image_wh = cxcywh * (1, 0.75, 1, 0.75), image_wh * (1, 0.75)
    rows = cxcywh[:, 3] >= min_height_px
    if name.startswith("voc"):
        rows &= ~np.load(setting.data / "boxes" / f"{name}.npz")["difficult"]
    return ak.Boxes.from_arrays(
        cxcywh[rows],
        image_wh=image_wh,
        image_index=boxes.image_index[rows],
        class_id=boxes.class_id[rows],
    )


def comparisons(setting: Setting) -> list[tuple[dict, dict]]:
    """Each published row, with the first of its series."""
    with (setting.data.parent / "published.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    series = (list(group) for _, group in groupby(rows, lambda row: row["series"]))
    return [(row, first) for first, *others in series for row in others]


def estimator(setting: Setting):
    """A function from a published row to `plan`'s score for it."""
    head = ak.Head("v5", anchors=[[32, 32]], strides=[8], classes=1)

    @cache
    def scene(dataset: str) -> accuracy.Scene:
        boxes, detector = (
            benchmark_boxes(setting, *BOX_SETS[dataset]),
            ak.read_config(head).detector,
        )
        sizes = boxes.image_wh.astype(float)
        return accuracy.Scene.of(boxes, detector, sizes, boxes.cxcywh)

    @cache
    def variants(dataset: str, resize: str) -> Variants:
        config = ak.read_config(head)
        preprocessing = replace(config.detector.preprocessing, resize=resize)
        detector = replace(config.detector, preprocessing=preprocessing)
        return Variants(replace(config, detector=detector), scene(dataset))

    def score(row: dict) -> float:
        tiling, found = None, variants(row["dataset"], row["resize"])
        if row["tiles"]:
            side, overlap = row["tiles"].removesuffix("+whole").split("/")
            tiling = Tiling((int(side), int(side)), float(overlap), "+" in row["tiles"])
        input_wh = int(row["input_w"]), int(row["input_h"])
        variant = Variant(input_wh, tuple(map(int, row["strides"].split(","))), tiling)
        return found.scores(found.scene, variant)[0] @ found.scene.balanced

    return score


def estimate(setting: Setting) -> None:
    pairs, score = comparisons(setting), estimator(setting)
    published = np.array([float(row["value"]) / float(first["value"]) for row, first in pairs])
    change = np.array([row["change"] for row, _ in pairs])
    source = np.array([row["source"].split("@")[0] for row, _ in pairs])

    def errors(half_score_px: float) -> np.ndarray:
        with patch.object(accuracy, "HALF_SCORE_PX", half_score_px):
            return np.array([score(row) / score(first) for row, first in pairs]) - published

    table, in_use = np.array(list(map(errors, HALF_SCORES_PX))), errors(accuracy.HALF_SCORE_PX)

    def best_on(rows: np.ndarray) -> int:
        return np.abs(table[:, rows & np.isin(change, ["size", "tiles"])]).mean(axis=1).argmin()

    left_out = np.array([table[best_on(source != own), i] for i, own in enumerate(source)])
    both = zip(published + in_use, change == "tiles", strict=True)
    low, high = np.transpose([accuracy.likely_range(x, adds_tiles=tiles) for x, tiles in both])
    is_inside = (low <= published) & (published <= high)
    rows = [
        [
            kind,
            str(of_kind.sum()),
            f"{100 * np.abs(published - 1)[of_kind].mean():.1f}",
            *(
                f"{100 * np.abs(x[of_kind]).mean():.1f} ({100 * x[of_kind].mean():+.1f})"
                for x in (in_use, left_out)
            ),
            f"{is_inside[of_kind].mean():.0%}",
        ]
        for kind in ("size", "p2", "drop_p5", "tiles")
        for of_kind in [change == kind]
    ]
    header = ["Change", "Pairs", "No change", "`plan`", "Each source left out", "Inside the range"]
    print_table("Mean error in points (and bias)", header, rows)
    best = HALF_SCORES_PX[best_on(source == source)]
    print(f"The best HALF_SCORE_PX is {best:g}; {accuracy.HALF_SCORE_PX:g} is in use.")


def planning(setting: Setting) -> None:
    config = ak.read_config(setting.data.parent / "configs" / "yolov5" / "yolov5s.yaml")
    datasets = {name: setting.boxes(name) for name in ("raccoon", "voc2007_trainval", "visdrone")}
    coco = datasets["coco2017_train"] = benchmark_boxes(setting, *BOX_SETS["coco"])
    datasets["the same, ten times"] = ak.Boxes.from_arrays(
        np.tile(coco.cxcywh, (10, 1)),
        image_wh=(640, 480),
        image_index=np.arange(10 * len(coco)) // 7,
    )
    rows = [
        [
            name,
            f"{len(boxes):,}",
            "{}x{}".format(*ak.plan(boxes, config).recommended.input_size),
            f"{best_seconds(partial(ak.plan, boxes, config), 3):.2f} s",
        ]
        for name, boxes in datasets.items()
    ]
    print_table("`plan`, beyond reading", ["Dataset", "Boxes", "Recommended", "Time"], rows)


PARTS = (estimate, planning)

if __name__ == "__main__":
    run(PARTS, __doc__)
