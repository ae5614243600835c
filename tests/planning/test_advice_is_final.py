"""On random datasets and every kind of model: follow the plan, and ask again."""

import shlex
import shutil

import numpy as np
import pytest
from cli_support import run

import anchorkit as ak

STOCK = [
    "yolov5/yolov5n.yaml",
    "yolov5/yolov5s6.yaml",
    "yolov7/yolov7-tiny.yaml",
    "darknet/yolov3.cfg",
    "darknet/yolov4-tiny.cfg",
    "detectron2/Base-RetinaNet.yaml",
    "tf-object-detection/ssd_mobilenet_v2_320x320_coco17_tpu-8.config",
    "experiencor-keras-yolo3/config.json",
]
NAMES = ["yolov8n.pt", "yolo11n.yaml", "yolo26n.pt", "torchvision:ssd300_vgg16"]
NAMES += ["torchvision:fasterrcnn_resnet50_fpn"]


def random_rows(seed):
    """For each box: its image, that image's size, its class, and its corners."""
    rng = np.random.default_rng(seed)
    n_images, n_kinds = rng.integers(40, 120), rng.integers(1, 3)
    long_px = np.exp(rng.uniform(np.log(300), np.log(5000), (n_kinds, 1)))
    shapes = [(1, 1), (1, 0.75), (1, 0.5625), (0.75, 1), (1, 0.3)]
    sizes_wh = (long_px * rng.choice(shapes, n_kinds)).round()
    image = rng.integers(n_images, size=4 * n_images)
    image_wh, class_id = sizes_wh[image % n_kinds], rng.integers(3, size=len(image))
    usual = np.exp(rng.uniform(np.log(0.01), np.log(0.4)) + rng.normal(0, 0.3, (3, 2)))
    usual[0] *= rng.choice([(1, 1), (1, 1), (5, 0.5)])
    wh = usual[class_id] * image_wh.max(axis=1, keepdims=True)
    wh = (wh * np.exp(rng.normal(0, 0.3, (len(image), 1)))).clip(2, image_wh - 1)
    low = rng.uniform(0, image_wh - wh)
    return np.column_stack([image, image_wh, class_id, low, low + wh]).round(1)


def saved(rows, path):
    lines = ["i{:g}.jpg,{:g},{:g},c{:g},{:g},{:g},{:g},{:g}".format(*row) for row in rows]
    path.write_text("\n".join(["filename,width,height,class,xmin,ymin,xmax,ymax", *lines]))
    return path


def choice(option):
    return option.input_size, len(option.strides), option.tiling


def assert_final_and_accepted(seed, model, folder):
    data = saved(random_rows(seed), folder / "labels.csv")
    present = ak.plan(data, model).present
    budget = {"max_gflops": present.gflops * 0.7} if present.gflops and seed % 3 == 0 else {}
    plan = ak.plan(data, model, **budget)
    best = plan.recommended
    assert all(x.gflops <= budget["max_gflops"] * (1 + 1e-9) for x in plan.options if budget)
    if best.cost > 1 and not plan.problems:
        assert best.map_ratio_range[0] > 1

    words = shlex.split(best.commands.get("tune", ""))[1:]
    if words:
        # The tiles' folder is not made here, and the levels and size are written all the same.
        words[1] = data
        assert run(*words).exit_code == 0
        model = words[words.index("-o") + 1] if "-o" in words else model
    size = None if plan.config.trainer.fixed_input else best.input_size
    again = ak.plan(data, model, size=size, **budget)
    assert choice(again.recommended) == choice(best)
    assert again.recommended.is_present or best.tiling
    if best.tiling:
        return
    # A trainer with flags is told only the long side.
    size = max(size) if plan.config.trainer.size_flags else size
    assert choice(ak.plan(data, model, size=size, **budget).recommended) == choice(best)
    is_left = any(line.startswith("With this choice") for line in plan.advice)
    if not is_left and not (words and plan.config.origin.file is None):
        result = ak.check(data, model, size=size)
        assert result.verdict == "keep", result.reason
        advised = {x.detector.input_size for x in result.recommendations if "input" in x.code}
        assert budget or advised <= {best.input_size}
        assert "drop_levels" not in {x.code for x in result.recommendations}


def assert_steady(seed, model, folder):
    rows = random_rows(seed)
    first = ak.plan(saved(rows, folder / "labels.csv"), model).recommended
    image, w, h = rows[0, :3]
    for row in (
        [image, w, h, 9, 10, 10, 13, 13],  # a speck, in a class of its own
        [image, w, h, 0, 0, 0, w, h],  # a box round the whole image
        [999, 20000, 20000, 0, 50, 50, 90, 90],  # a huge image
        [999, *rows[1, 1:]],  # one more of the usual kind
    ):
        other = ak.plan(saved([*rows, row], folder / "more.csv"), model).recommended
        assert abs(np.log2(other.cost / first.cost)) < 0.6, row


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("check", [assert_final_and_accepted, assert_steady])
def test_one_case(check, tmp_path):
    check(2, "yolov8n.pt", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("check", [assert_final_and_accepted, assert_steady])
@pytest.mark.parametrize("model", [*NAMES, *STOCK])
@pytest.mark.parametrize("draw", range(4))
def test_every_kind_of_model(check, model, draw, tmp_path, request):
    seed = 100 * draw + [*NAMES, *STOCK].index(model)
    if model in STOCK:
        model = shutil.copy(request.getfixturevalue("shared") / "configs" / model, tmp_path)
        (tmp_path / model).chmod(0o644)
    check(seed, model, tmp_path)
