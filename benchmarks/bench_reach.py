"""Ultralytics trains and exports the YAMLs that `tune` writes, on generated long boxes.

Each image holds one bar of 260 to 440 px. So that so short a bar is beyond reach, and a CPU can do
the training, the model that is scored has only P3, whose reach is 240 px.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import yaml
from PIL import Image
from timing import machine, print_table

import anchorkit as ak
from anchorkit.detector import Points

IMAGE_WH = 448, 64
SETTINGS = yaml.safe_load(
    """{imgsz: 448, rect: true, scale: 0.0, translate: 0.0, mosaic: 0.0, epochs: 10, batch: 16,
    nbs: 16, optimizer: AdamW, lr0: 0.002, warmup_epochs: 0, val: false, plots: false, workers: 0,
    amp: false, device: cpu, cache: ram}"""
)


def write_dataset(folder: Path, n_train: int, n_val: int) -> Path:
    rng, (w, h) = np.random.default_rng(0), IMAGE_WH
    for split, count in (("train", n_train), ("val", n_val)):
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for i in range(count):
            pixels = rng.integers(60, 110, (h, w, 3), np.uint8)
            length, thickness = rng.integers(260, 440), rng.integers(12, 28)
            x, y = rng.integers(w - length), rng.integers(h - thickness)
            pixels[y : y + thickness, x : x + length] = rng.integers(150, 256, 3)
            Image.fromarray(pixels).save(folder / "images" / split / f"{i}.png")
            box = (x + length / 2) / w, (y + thickness / 2) / h, length / w, thickness / h
            (folder / "labels" / split / f"{i}.txt").write_text(" ".join(map(str, (0, *box))))
    data = {"path": str(folder), "train": "images/train", "val": "images/val", "names": ["bar"]}
    return saved(folder / "data.yaml", data)


def saved(path: Path, content: dict) -> Path:
    path.write_text(yaml.safe_dump(content))
    return path


def trained(peers: Path, model: Path, weights: object, args: Path) -> list:
    """The shares of the old and the new parameters that load, mAP, mAP50, and if it exports."""
    command = [peers, Path(__file__).with_name("peer_ultralytics.py"), model, str(weights), args]
    environment = os.environ | {"YOLO_OFFLINE": "true"}
    run = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, env=environment)
    return json.loads(run.stdout.splitlines()[-1])


def accuracy(peers: Path, weights: Path, folder: Path) -> None:
    data = write_dataset(folder, 320, 100)
    args = saved(folder / "args.yaml", SETTINGS | {"data": str(data)})
    before, after = folder / "before.yaml", folder / "after.yaml"
    ak.apply_edit(ak.plan_edit(ak.read_config(weights), Points((8,), 16).levels, output=before))
    ak.apply_edit(ak.tune(data, before, hyp=args).plan_edit(after))
    rows = []
    for model in (before, after):
        checked = ak.check(data, model, hyp=args)
        beyond = checked.before.troubles["out_of_reach"]
        _, mean_ap, ap50, is_exported = trained(peers, model, weights, args)
        reg_max = checked.config.detector.anchors.reg_max
        rows.append([reg_max, f"{beyond:.0%}", f"{mean_ap:.1%}", f"{ap50:.1%}", is_exported])
    print_table("Long boxes", ["reg_max", "Beyond reach", "mAP", "mAP50", "Exports"], rows)


def edits(peers: Path, weights: Path, folder: Path) -> None:
    """One short epoch shows that each trains. The share is for the model's own 80 classes."""
    data = write_dataset(folder, 4, 2)
    args = saved(folder / "args.yaml", SETTINGS | {"data": str(data), "epochs": 1, "imgsz": 224})
    rows = []
    for name in (weights, "yolo11n.yaml", "yolo11s.yaml", "yolo26n.yaml"):
        config = ak.read_config(name)
        own = config.detector.anchors
        cells = []
        for points in (
            Points(own.strides, 32),
            *map(own.with_strides, [(8, 16), (4, 8, 16), (4, 8, 16, 32)]),
        ):
            model = folder / f"model-{len(rows)}-{len(cells)}.yaml"
            ak.apply_edit(ak.plan_edit(config, points.levels, output=model))
            (of_old, of_new), *_, is_exported = trained(peers, model, name, args)
            gflops = ak.read_config(model).network.flops((640, 640)) / 1e9
            cells.append(
                f"{of_old:.0%}, {of_new:.0%}, {gflops:.1f}" + ", no export" * (not is_exported)
            )
        rows.append([Path(name).stem, *cells])
    header = ["Model", "reg_max 32", "Without P5", "P2 for P5", "With P2"]
    print_table("Loaded parameters, of the old model's and the new one's; GFLOPs", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="a Python with ultralytics, onnx")
    parser.add_argument("--weights", type=Path, required=True, help="yolov8n.pt")
    parser.add_argument("--only", choices=["accuracy", "edits"])
    arguments = parser.parse_args()
    print(machine())
    for part in (accuracy, edits):
        if arguments.only in (None, part.__name__):
            with tempfile.TemporaryDirectory() as scratch:
                part(arguments.peers, arguments.weights.absolute(), Path(scratch))
