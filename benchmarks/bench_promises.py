"""Whether `tune` keeps its promises, on every box set, with every trainer, at many sizes."""

import shutil

import numpy as np
from setting import Setting, argument_parser, setting_from
from timing import print_table

import anchorkit as ak

CONFIGS = (
    "yolov5/yolov5n.yaml",
    "yolov5/yolov5s6.yaml",
    "yolov7/yolov7-tiny.yaml",
    "mmyolo/yolov5.py.txt",
    "mmdetection/yolov3.py.txt",
    "darknet/yolov4-tiny.cfg",
    "darknet/yolov7.cfg",
    "paddledetection/yolov3/yolov3_darknet53_270e_coco.yml",
    "keras-yolo3/tiny_yolo_anchors.txt",
    "experiencor-keras-yolo3/config_voc.json",
)
SIZES = (256, 320, 416, 640, 1024, 1280, 1536)
LIMITS = {
    "Shortest side is under 1 px, by": 0,
    "Longest side, over the larger of the input and the old longest": 1.25,
    "`check` does not keep the result": 0,
    "A second `tune` changes it": 0,
    "Seeds that disagree with the first": 0,
    "Fall in the mean IoU of a class of 20 boxes or more": 0.1,
    "The same, of any class": 0.2,
    "Boxes lost after tuning on a tenth of the images, %": 0.05,
}


def matched(wh_px: np.ndarray, config: ak.Config, levels) -> np.ndarray:
    detector = config.with_levels(levels).detector if levels else config.detector
    return detector.assigner.count_size_matches(wh_px, detector.anchors) > 0


def measure(boxes: ak.Boxes, tenth: ak.Boxes, path, size: int, seeds: int) -> list[float]:
    """A figure for each of `LIMITS`. The anchors are forced, so that every case has new ones."""
    config = ak.read_config(path, size=size)
    result = ak.tune(boxes, config, force=True)
    sides = np.vstack([level.anchors for level in result.levels])
    old_longest = max(level.anchors.max() for level in config.levels)
    output = path.with_name(f"tuned-{path.name}")
    ak.apply_edit(result.plan_edit(output))
    second = ak.tune(boxes, output, size=size)
    verdicts = [ak.check(boxes, config, seed=seed).verdict for seed in range(1, seeds)]
    groups = (side.breakdown.by_class for side in (result.before, result.after or result.before))
    falls = [
        (a.means["mean_iou"] - b.means["mean_iou"], a.boxes) for a, b in zip(*groups, strict=True)
    ]
    was_matched = result.wh_px[matched(result.wh_px, config, None)]
    is_matched = matched(was_matched, config, ak.tune(tenth, config, force=True).levels)
    return [
        max(1 - sides.min(), 0),
        sides.max() / max(*config.input_size, old_longest),
        # A limit that `tune` cannot lift is the promise's one exception, and it must be named.
        second.verdict != "keep" and not (second.after is None and "cannot" in result.reason),
        second.plan_edit().changed,
        sum(verdict != result.verdict for verdict in verdicts),
        max((fall for fall, n_boxes in falls if n_boxes >= 20), default=0),
        max(fall for fall, _ in falls),
        # The tenth's own boxes are never lost, so these are among the other nine tenths.
        100 * np.count_nonzero(~is_matched) / (0.9 * len(was_matched)),
    ]


def promises(setting: Setting, seed: int, seeds: int) -> None:
    """Each pair of box set and trainer gets one size, and all sizes are used equally often."""
    configs = setting.scratch / "configs"
    shutil.copytree(setting.data.parent / "configs", configs, copy_function=shutil.copyfile)
    names = sorted(path.stem for path in (setting.data / "boxes").glob("*.npz"))
    figures = []
    for name in names:
        boxes, tenth = setting.boxes(name), setting.boxes(name, 0.1, seed)
        for config in CONFIGS:
            size = SIZES[(len(figures) + seed) % len(SIZES)]
            figures.append(measure(boxes, tenth, configs / config, size, seeds))
            for (promise, limit), figure in zip(LIMITS.items(), figures[-1], strict=True):
                if figure > limit:
                    print(f"{name}, {config}, {size}: {promise}: {figure:.3g}", flush=True)
    worst = np.max(figures, axis=0)
    rows = [
        [p, f"{x:.3g}", f"{limit:g}"] for (p, limit), x in zip(LIMITS.items(), worst, strict=True)
    ]
    print_table(f"The worst of {len(figures)} cases", ["Measure", "Worst", "Limit"], rows)


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--seed", type=int, default=0, help="chooses the sizes and the tenths")
    parser.add_argument("--seeds", type=int, default=4, help="how many seeds must agree")
    arguments = parser.parse_args()
    with setting_from(arguments) as setting:
        promises(setting, arguments.seed, arguments.seeds)
