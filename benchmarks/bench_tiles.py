"""Cutting and merging tiles beside SAHI, and what training on tiles gains."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image
from setting import ANCHORKIT, Setting, run
from timing import best_seconds, print_table, process_cost

import anchorkit as ak
from anchorkit.inference import detect_files

PEER = Path(__file__).with_name("peer_sahi.py")
TRAINING = (
    "imgsz=320 batch=16 nbs=16 optimizer=AdamW lr0=0.001 warmup_bias_lr=0 close_mosaic=0 "
    "workers=0 val=False plots=False"
)


def write_mosaics(
    boxes: ak.Boxes, splits: dict, grid: tuple[int, int], cell_wh: tuple[int, int], folder: Path
) -> Path:
    """A YOLO dataset. Each image is fitted into the top left corner of its cell."""
    for split, images in splits.items():
        for kind in "images", "labels":
            (folder / kind / split).mkdir(parents=True)
        for n in range(len(images) // np.prod(grid)):
            mosaic, rows = Image.new("RGB", np.multiply(grid, cell_wh).tolist(), (114,) * 3), []
            for cell, i in enumerate(images[n * np.prod(grid) :][: np.prod(grid)]):
                scale = min(np.divide(cell_wh, boxes.image_wh[i]))
                xy = np.multiply(divmod(cell, grid[0])[::-1], cell_wh)
                wh = (boxes.image_wh[i] * scale).round().astype(int).tolist()
                mosaic.paste(
                    Image.open(boxes.image_path(i)).resize(wh, Image.BILINEAR), xy.tolist()
                )
                own = boxes.image_index == i
                cxcywh = (boxes.cxcywh[own] * scale + [*xy, 0, 0]) / (mosaic.size * 2)
                rows.append(np.c_[boxes.class_id[own], cxcywh])
            mosaic.save(folder / "images" / split / f"m{n}.jpg", quality=95)
            np.savetxt(folder / "labels" / split / f"m{n}.txt", np.vstack(rows), "%.6g")
    paths = "".join(f"{split}: {folder}/images/{split}\n" for split in splits)
    (folder / "data.yaml").write_text(f"{paths}names: {list(boxes.class_names)}\n")
    return folder / "data.yaml"


def photographs(setting: Setting) -> tuple[ak.Boxes, list[int]]:
    boxes = ak.read_boxes(setting.unpacked("coco128val") / "coco128val/data.yaml")
    return boxes, np.argsort(boxes.image_names).tolist()


def cutting(setting: Setting) -> None:
    boxes, order = photographs(setting)
    rows, output = [], setting.scratch / "tiles"
    for n_images in 8, 80:
        folder = setting.scratch / f"large{n_images}"
        images = np.resize(order, n_images * 24).tolist()
        splits = {"train": images, "val": order[:24]}
        data = write_mosaics(boxes, splits, (6, 4), (640, 640), folder)

        seconds = np.inf
        for _ in range(3):
            shutil.rmtree(output, ignore_errors=True)
            seconds = min(seconds, best_seconds(partial(ak.cut_tiles, data, output), 1))
        tiles = [path.name.split(".")[:-1] for path in (output / "images/train").iterdir()]

        def floor(path: Path, tiles: list = tiles) -> None:
            image = Image.open(path)
            for _, corner in (name for name in tiles if name[0] == path.stem and name[1:]):
                x, y = map(int, corner[1:].split("_y"))
                image.crop((x, y, x + 640, y + 640)).save(BytesIO(), "JPEG", quality=95)

        with ThreadPoolExecutor(2) as pool:
            paths = sorted((folder / "images/train").iterdir())
            floor_s = best_seconds(lambda: list(pool.map(floor, paths)), 3)  # noqa: B023
        shutil.rmtree(output)
        command_s, megabytes = process_cost([ANCHORKIT, "tile", data, "-o", output], 1)
        coco = ak.cut_tiles(data, folder.with_suffix(".coco"), tile=4096, form="coco").data
        peer = [setting.peers, PEER, "cut", coco, coco.parents[1] / "images/train", output / "sahi"]
        runs = (subprocess.check_output([*peer, *suffix]) for suffix in ([], [".jpg"]))
        peer_s = [float(each.split()[-1]) for each in runs]
        figures = (f"{each:.2f}" for each in (seconds, floor_s, *peer_s, command_s))
        rows.append([n_images, *figures, f"{megabytes:.0f}"])
    header = ["Images", "`cut_tiles`, s", "Floor, s", "SAHI, s", "SAHI to JPEG, s"]
    header += ["Command, s", "Command, MB"]
    print_table("Images of 3840x2560 into tiles of 640", header, rows)


def exported(setting: Setting, weights: Path) -> Path:
    command = [setting.peers.with_name("yolo"), "export", f"model={weights}", "format=onnx"]
    subprocess.run([*command, "imgsz=320"], capture_output=True, check=True)
    return weights.with_suffix(".onnx")


def against_sahi(setting: Setting, data: Path, weights: Path, title: str) -> None:
    """Both sides give each box one class, and are scored by the same code."""
    images, results, rows = data.parent / "images/val", setting.scratch / "sahi.json", []
    names = [Path(name).name for name in ak.read_boxes(data, split="val").image_names]
    model = weights.with_suffix(".onnx")
    for confidence in 0.001, 0.1, 0.25:
        paths = [images / Path(name).with_suffix(".jpg") for name in names]
        found = detect_files(model, paths, tile=320, conf_thresh=confidence).found
        ours = ak.evaluate(data, [each.detections for each in found]).map
        peer = [setting.peers, PEER, "detect", model, images, str(confidence), results]
        subprocess.run(peer, capture_output=True, check=True)
        rows.append([confidence, f"{ours:.1%}", f"{ak.evaluate(data, results).map:.1%}"])
    print_table(title, ["Confidence", "`detect --tile`", "SAHI"], rows)


def merging(setting: Setting) -> None:
    boxes, order = photographs(setting)
    data = write_mosaics(boxes, {"val": order}, (4, 4), (320, 320), setting.scratch / "mosaics")
    weights = Path(shutil.copy(setting.data.parent / "trained/yolov8n.pt", setting.scratch))
    print(f"Without tiles: {ak.evaluate(data, exported(setting, weights)).map:.1%}")
    against_sahi(setting, data, weights, "mAP on mosaics of COCO's photographs")


def training(setting: Setting) -> None:
    """About the same number of steps on tiles and on whole images."""
    boxes = ak.read_boxes(setting.unpacked("hituav320"))
    order = np.random.default_rng(0).permutation(boxes.n_images).tolist()
    splits = {"train": order[:768], "val": order[768:]}
    data = write_mosaics(boxes, splits, (3, 3), (320, 256), setting.scratch / "drone")
    tiles, rows = ak.cut_tiles(data, setting.scratch / "drone-tiles", tile=320).data, []
    for name, source, epochs in ("whole", data, 35), ("tiles", tiles, 3):
        command = [setting.peers.with_name("yolo"), "train", *TRAINING.split(), f"name={name}"]
        command += [f"model={setting.data.parent}/trained/yolov8n.pt", f"data={source}"]
        command += [f"epochs={epochs}", f"warmup_epochs={epochs / 10}"]
        subprocess.run([*command, f"project={setting.scratch}"], capture_output=True, check=True)
        model = exported(setting, weights := setting.scratch / name / "weights/last.pt")
        rows.append([name, *(f"{ak.evaluate(data, model, tile=n).map:.1%}" for n in (None, 320))])
    print_table("mAP on mosaics of HIT-UAV", ["Trained on", "Run whole", "Run on tiles"], rows)
    against_sahi(setting, data, weights, "The model that was trained on tiles")


PARTS = (cutting, merging, training)

if __name__ == "__main__":
    run(PARTS, __doc__)
