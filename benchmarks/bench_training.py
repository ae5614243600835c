"""Which anchors train the example's detector best: stock, k-medians, YOLOv5's refit or `tune`.

Each run takes about a minute of one core. Finished runs are kept in --runs and not repeated.
"""

import json
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from layer_setup import coco_head
from setting import Setting, argument_parser, setting_from
from timing import print_table

import anchorkit as ak
from anchorkit.detector import Augmentation
from anchorkit.detector.augmentation import Scale

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
from image_data import SCALE_JITTER, ImageData, read_images
from train import train

SIZE = 320
DATASETS = {"bccd": "BCCD", "neu": "NEU-DET", "deeppcb": "DeepPCB"}
FLAVOURS = ("v3", "v5")
CHOICES = ("stock", "k-medians", "YOLOv5's refit", "tune")


def anchor_sets(data: ImageData, flavour: str, setting: Setting) -> tuple[dict, str]:
    """Nine anchors for each choice, fitted to the training images only; and `check`'s verdict."""
    training, stock = data.split()[0], coco_head(flavour, len(data.class_names))
    low, high = np.split(np.concatenate(training.labels)[:, 1:], 2, axis=1)
    image_index = np.repeat(np.arange(len(training)), list(map(len, training.labels)))
    cxcywh_px = np.hstack([(low + high) / 2, high - low])
    boxes = ak.Boxes.from_arrays(cxcywh_px, image_wh=(SIZE, SIZE), image_index=image_index)
    config = ak.read_config(stock, size=SIZE, resize="letterbox")
    jitter = Augmentation((Scale(*SCALE_JITTER),))
    preprocessing = replace(config.detector.preprocessing, augmentation=jitter)
    config = replace(config, detector=replace(config.detector, preprocessing=preprocessing))
    tuned = ak.tune(boxes, config, force=True)
    sets = {
        "stock": stock.anchors,
        "k-medians": ak.fit(boxes.wh, method="median").anchors,
        "tune": np.vstack([level.anchors for level in tuned.levels]),
    }
    if setting.peers:
        sets["YOLOv5's refit"] = setting.kmean_anchors(boxes.wh)[1]
    return {choice: anchors.round(2) for choice, anchors in sets.items()}, tuned.verdict


def trained_map(data: ImageData, run: dict, runs_file: Path) -> float:
    """mAP50-95 in percent."""
    runs_file.touch()
    for done in map(json.loads, runs_file.read_text().splitlines()):
        if done["run"] == run:
            return done["map"]
    shape = {"strides": [8, 16, 32], "classes": len(data.class_names)}
    head = ak.Head(run["flavour"], anchors=run["anchors"], **shape)
    score = 100 * train(data, head, run["steps"], run["seed"]).map50_95
    with runs_file.open("a") as file:
        print(json.dumps({"run": run, "map": score}), file=file)
    return score


def mean_and_error(values: np.ndarray, sign: str = "") -> str:
    error = values.std(ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.nan
    return f"{values.mean():{sign}.1f} ± {error:.1f}"


def report(scores: dict, verdicts: dict) -> None:
    """`scores[choice]` is (cases, seeds)."""
    header = ["Anchors", *(f"{DATASETS[name]} {flavour}" for name, flavour in verdicts), "Mean"]
    changed = np.array([verdict == "change" for verdict in verdicts.values()])[:, None]
    forced = scores.pop("tune")
    tuned = {"tune --force": forced, "tune": np.where(changed, forced, scores["stock"])}
    rows = [
        [choice, *map(mean_and_error, (*values, values.mean(axis=0)))]
        for choice, values in {**scores, **tuned}.items()
    ]
    rows.append(["verdict", *verdicts.values(), ""])
    for other in scores.keys() - {"k-medians"}:
        gain = forced - scores[other]
        cells = (mean_and_error(values, "+") for values in (*gain, gain.mean(axis=0)))
        rows.append([f"tune --force less {other}", *cells])
    print_table(f"mAP50-95 in %: mean ± standard error of {forced.shape[1]} seeds", header, rows)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--runs", type=Path, required=True, help="a file of finished runs")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=1500)
    arguments = parser.parse_args()
    with setting_from(arguments) as setting:
        data = {
            name: read_images(ak.read_boxes(setting.unpacked(name), split="all"), SIZE)
            for name in DATASETS
        }
        cases = {
            case: anchor_sets(data[case[0]], case[1], setting) for case in product(data, FLAVOURS)
        }
    scores = {}
    for seed, (case, (sets, _)), choice in product(range(arguments.seeds), cases.items(), CHOICES):
        if choice in sets:
            run = {"data": case[0], "flavour": case[1], "anchors": sets[choice].tolist()}
            run |= {"steps": arguments.steps, "seed": seed}
            scores.setdefault(choice, []).append(trained_map(data[case[0]], run, arguments.runs))
    by_case = {
        choice: np.reshape(found, (arguments.seeds, -1)).T for choice, found in scores.items()
    }
    report(by_case, {case: verdict for case, (_, verdict) in cases.items()})


if __name__ == "__main__":
    main()
