"""`eval`: scoring at COCO's size and ten times that, and the whole command beside `yolo val`."""

import json
import sys
import time
from pathlib import Path

import numpy as np
from setting import argument_parser, setting_from
from timing import print_table, process_cost

import anchorkit as ak

CLASSES, BOXES_EACH, DETECTIONS_EACH, SIDE_PX = 80, 7, 300, 640
COMMAND = [sys.executable, "-m", "anchorkit", "eval"]


def made_up(n_images):
    """Boxes, and detections that all lie near one. Half of them have its class."""
    rng = np.random.default_rng(0)
    wh = np.exp(rng.uniform(np.log(6), np.log(300), (n_images, BOXES_EACH, 2)))
    cxcywh = np.dstack([rng.uniform(wh / 2, SIDE_PX - wh / 2), wh])
    class_id = rng.integers(CLASSES, size=wh.shape[:2])
    boxes = ak.Boxes.from_arrays(
        cxcywh.reshape(-1, 4),
        image_wh=(SIDE_PX, SIDE_PX),
        image_index=np.arange(class_id.size) // BOXES_EACH,
        class_id=class_id.ravel(),
    )
    found = []
    for own, own_class in zip(cxcywh, class_id, strict=True):
        box = rng.integers(BOXES_EACH, size=DETECTIONS_EACH)
        centre = own[box, :2] + own[box, 2:] * rng.normal(0, 0.25, (len(box), 2))
        half = own[box, 2:] * rng.lognormal(0, 0.25, (len(box), 2)) / 2
        guess = np.where(rng.random(len(box)) < 0.5, own_class[box], rng.permutation(box) * 11)
        xyxy, score = np.hstack([centre - half, centre + half]), rng.random(len(box)) ** 8
        found.append(ak.Detections(xyxy.astype(np.float32), np.sort(score)[::-1], guess))
    return boxes, found


def score(n_images, result):
    """Runs in a process of its own, whose peak memory is measured."""
    import anchorkit.evaluation  # noqa: F401

    boxes, found = made_up(n_images)
    start_s = time.perf_counter()
    ak.evaluate(boxes, found)
    Path(result).write_text(json.dumps(time.perf_counter() - start_s))


def scoring(setting, counts):
    rows, result = [], setting.scratch / "seconds.json"
    for n_images in counts:
        code = f"import bench_eval; bench_eval.score({n_images}, {str(result)!r})"
        _, peak_mb = process_cost([sys.executable, "-c", code], 1, Path(__file__).parent)
        seconds = json.loads(result.read_text())
        rows.append([f"{n_images:,}", f"{n_images * DETECTIONS_EACH:,}", f"{seconds:.2f}"])
        rows[-1].append(f"{peak_mb:,.0f}")
    print_table("Scoring and causes", ["Images", "Detections", "Seconds", "Peak MB"], rows)


def whole_command(setting, model):
    (data,) = setting.unpacked("coco128val").rglob("data.yaml")
    size = ak.read_model(model).input_size[0]
    commands = {"`anchorkit eval`": [*COMMAND, data, model]}
    if setting.peers:
        words = f"val task=detect model={model} data={data} imgsz={size} project={setting.scratch}"
        yolo = [setting.peers.with_name("yolo"), *words.split()]
        commands |= {"`yolo val`": yolo, "`yolo val plots=False`": [*yolo, "plots=False"]}
    costs = {name: process_cost(command, 2, setting.scratch) for name, command in commands.items()}
    rows = [[name, f"{seconds:.2f}", f"{mb:,.0f}"] for name, (seconds, mb) in costs.items()]
    print_table(f"{model.name} on coco128val", ["Command", "Seconds", "Peak MB"], rows)


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--model", type=Path, help="an Ultralytics export, for the whole command")
    parser.add_argument("--images", type=int, nargs="*", default=[5_000, 50_000])
    arguments = parser.parse_args()
    with setting_from(arguments) as setting:
        if arguments.images:
            scoring(setting, arguments.images)
        if arguments.model:
            whole_command(setting, arguments.model.absolute())
