"""RetinaNet, Faster R-CNN and SSD: the speed of assignment and `tune`, and the search's quality."""

import json
import subprocess
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from setting import ANCHORKIT, Setting, run
from timing import best_seconds, print_table, process_cost

import anchorkit as ak
from anchorkit.trial.sampling import as_labelled, draw_sample
from anchorkit.tuning.metrics import Trial
from anchorkit.tuning.proposers.generator import GeneratorFit, ServedBoxes
from anchorkit.tuning.proposers.generator_space import GeneratorSpace

RETINANET, FASTER_RCNN, SSD = "retinanet_resnet50_fpn", "fasterrcnn_resnet50_fpn", "ssd300_vgg16"
STOCK = (
    "mmdetection/retinanet/retinanet_r50_fpn_1x_coco.py",
    "tf-object-detection/ssd_mobilenet_v2_fpnlite_320x320_coco17_tpu-8.config",
    "detectron2/COCO-Detection/faster_rcnn_R_50_FPN_3x.yaml",
    "mmdetection/ssd/ssd300_coco.py",
    "tf-object-detection/ssd_mobilenet_v2_320x320_coco17_tpu-8.config",
    "mmdetection/cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py",
)
SETS = (
    *("raccoon", "bccd", "neu", "deeppcb", "voc2007_trainval", "voc2007_test", "tt100k"),
    *("sroie", "fod_a", "kitti", "widerface", "visdrone", "coco2017_train"),
)


def stock_config(setting: Setting, name: str) -> ak.Config:
    return ak.read_config(setting.data.parent / "generators" / "configs" / name)


def in_input(boxes: ak.Boxes, config: ak.Config) -> dict[str, np.ndarray]:
    """Corners in input pixels, with each box's image, and each image's padded input."""
    truth = as_labelled(boxes, config.detector.preprocessing)
    _, first, image = np.unique(truth.view, return_index=True, return_inverse=True)
    centre_px = truth.centre_xy * truth.image_wh
    xyxy = np.hstack([centre_px - truth.wh_px / 2, centre_px + truth.wh_px / 2])
    return {"xyxy": xyxy, "image": image, "padded_wh": truth.padded_wh[first].astype(int)}


def ask_peer(setting: Setting, name: str, argument: str, **arrays: np.ndarray) -> list | None:
    """None if the peer is not installed."""
    np.savez(path := setting.scratch / "boxes.npz", **arrays)
    command = [setting.peers, Path(__file__).with_name("peer_generators.py"), name, path, argument]
    done = setting.peers and subprocess.run(command, capture_output=True, text=True)
    if not done or "ModuleNotFoundError" in done.stderr:
        return None
    done.check_returncode()
    return json.loads(done.stdout.splitlines()[-1])


def assign_each(config: ak.Config, images: list[tuple[np.ndarray, list[int]]]) -> None:
    for xyxy, input_wh in images:
        config.assign(xyxy, input_size=input_wh)


def assignment(setting: Setting) -> None:
    """Neither side is timed for making the list of all anchors."""
    boxes, rows = setting.boxes("visdrone", share=0.01), []
    for name in RETINANET, FASTER_RCNN:
        config = ak.read_config(f"torchvision:{name}")
        arrays = in_input(boxes, config)
        sizes = arrays["padded_wh"].tolist()
        images = [(arrays["xyxy"][arrays["image"] == i], size) for i, size in enumerate(sizes)]
        detector, truth = config.detector, as_labelled(boxes, config.detector.preprocessing)
        together = partial(detector.assigner.assign, truth, detector.anchors, detector.input_size)
        times_s = [best_seconds(partial(assign_each, config, images)), best_seconds(together)]
        peer = ask_peer(setting, "dense_matcher", name, strides=np.array(config.strides), **arrays)
        peer_s, theirs = peer or (np.nan, np.nan)
        ours = [(config.assign(xyxy, input_size=wh).box_index >= 0).sum() for xyxy, wh in images]
        cells = [f"{1e3 * s / len(images):.2f} ms ({peer_s / s:.0f}x)" for s in times_s]
        counts = f"{sum(ours):,}, {np.sum(theirs):,}"
        rows.append([name, f"{1e3 * peer_s / len(images):.0f} ms", *cells, counts])
    header = ["Model", "torchvision", "`config.assign`", "As in `check`", "Positives: ours, theirs"]
    print_table(f"One of {len(images)} VisDrone images, with {len(boxes):,} boxes", header, rows)


def small_tunes(setting: Setting) -> None:
    config, rows = ak.read_config(f"torchvision:{RETINANET}"), []
    for name in "tt100k", "sroie", "visdrone", "neu", "voc2007_trainval":
        boxes = setting.boxes(name, share=1800 / len(setting.boxes(name)))
        ours_s = best_seconds(partial(ak.tune, boxes, config, force=True), 3)
        result = ak.tune(boxes, config, force=True)
        missed = [
            side.troubles["low_iou"] for side in (result.before, result.after or result.before)
        ]
        arrays = in_input(boxes, config)
        peer = ask_peer(setting, "anchor_optimization", str(setting.scratch), **arrays)
        if peer:
            sizes = tuple(tuple(4 * stride * x for x in peer[1]) for stride in config.strides)
            theirs = replace(config.generator, sizes=sizes, aspect_ratios=(tuple(peer[2]),) * 5)
            sample = draw_sample(*_labelled(boxes, config))
            missed.append(Trial(sample, config.detector.with_anchors(theirs)).means["low_iou"])
        peer_words = f"{peer[0]:.1f} s ({peer[0] / ours_s:.0f}x)" if peer else "-"
        shares = ", ".join(f"{share:.0%}" for share in missed)
        rows.append([name, f"{len(boxes):,}", f"{ours_s:.2f} s", peer_words, shares])
    header = ["Set", "Boxes", "`tune`", "anchor-optimization", "Under 0.5: stock, ours, theirs"]
    print_table("RetinaNet on about 1,800 boxes", header, rows)


def large_tunes(setting: Setting) -> None:
    coco = setting.unpacked("coco2017-yolo")
    datasets = ak.read_boxes(setting.voc_trainval), ak.read_boxes(coco, image_size=(640, 480))
    rows = []
    for name in RETINANET, FASTER_RCNN, SSD:
        model = f"torchvision:{name}"
        times_s = [best_seconds(partial(ak.tune, x, model, force=True), 2) for x in datasets]
        command = [ANCHORKIT, "tune", coco, model, "--image-size", "640x480", "--force"]
        whole = "{:.1f} s, {:.0f} MB".format(*process_cost(command, 1))
        rows.append([name, *(f"{s:.2f} s" for s in times_s), whole])
    header = ["Model", "VOC trainval", "COCO", "COCO, whole process"]
    print_table("`tune --force`, beyond reading", header, rows)


def evolved_score(score: Callable[[np.ndarray], float], space: GeneratorSpace) -> float:
    """Differential evolution, from random starts, with 600 trials for each number."""
    rng, size = np.random.default_rng(0), len(space.start)
    count = max(4 * size, 24)
    moves = rng.uniform(-1.5, 0.8, (count, 1)) * rng.random((count, size))
    population = space.allowed(space.start + moves + rng.normal(0, 0.4, (count, size)))
    scores = np.array([score(each) for each in population])
    for i in np.arange(150 * count) % count:
        good = population[scores.argsort()[-1 - rng.integers(count // 6)]]
        a, b = population[rng.choice(count, 2, replace=False)]
        change = rng.uniform(0.4, 0.9) * (good - population[i] + a - b)
        trial = space.allowed(population[i] + change * (rng.random(size) < 0.85))
        if (trial_score := score(trial)) >= scores[i]:
            population[i], scores[i] = trial, trial_score
    return float(scores.max())


def search_quality(setting: Setting) -> None:
    """The search before classes are guarded, with its numbers rounded as they are written."""
    configs = [ak.read_config(f"torchvision:{RETINANET}")]
    configs += [stock_config(setting, name) for name in STOCK]
    rows = []
    for i, name in enumerate(SETS):
        boxes, other = setting.boxes(name), configs[1 + i % len(STOCK)]
        cells = []
        for config in configs[0], other:
            sample, detector = draw_sample(*_labelled(boxes, config)), config.detector
            space = GeneratorSpace(detector.anchors, max(detector.input_size))
            fit = GeneratorFit(space, ServedBoxes.of(detector, sample), sample.balanced)
            ours = fit.score(np.log(fit.short_numbers(fit.refined(fit.rough()))))
            gap = evolved_score(fit.score, space) - ours
            cells.append(f"{fit.score(space.start):.3f} to {ours:.3f} ({gap:+.4f})")
        rows.append([name, cells[0], other.path.stem[:28], cells[1]])
    header = ["Set", "torchvision's RetinaNet", "Another model", "Its scores"]
    print_table("The objective: stock to tuned (what evolution adds)", header, rows)


def _labelled(boxes: ak.Boxes, config: ak.Config) -> tuple:
    preprocessing = config.detector.preprocessing
    return as_labelled(boxes, preprocessing), boxes.class_id, preprocessing


PARTS = (assignment, small_tunes, large_tunes, search_quality)

if __name__ == "__main__":
    run(PARTS, __doc__)
