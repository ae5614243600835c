"""The trainers themselves load what was written, where they are installed."""

import json
import os
import re
import shutil
import subprocess

import pytest
from configs_support import made_up, saved
from graph_support import model_text

from anchorkit.configs import apply_edit, plan_edit, read_config
from anchorkit.detector import Points

# YOLOv5 is AGPL, so it lives in an environment of its own and runs in another process.
BUILD_YOLOV5 = """
import json, sys
from yolov5.models.yolo import Model
detect = Model(sys.argv[1]).model[-1]
anchors_px = detect.anchors * detect.stride[:, None, None]
print(json.dumps([detect.stride.tolist(), anchors_px.tolist()]))
"""
COUNT_YOLOV5 = """
import json, sys, thop, torch
from yolov5.models.yolo import Model
old, *models = map(Model, sys.argv[1:])
shapes = {name: tensor.shape for name, tensor in old.state_dict().items()}
for model, state in [(model, model.state_dict()) for model in models]:
    new = {k.split(".")[1] for k, v in state.items() if shapes.get(k) != v.shape}
    macs = thop.profile(model.fuse(), inputs=(torch.zeros(1, 3, 64, 64),), verbose=False)[0]
    print(json.dumps([model.stride.tolist(), sorted(map(int, new)), 2 * macs]))
"""
# For each file: its strides, reg_max, the layers that lack weights, and its operations at 64 px.
TRAIN_ULTRALYTICS = """
import json, sys, torch
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.torch_utils import get_flops
old, *models = (DetectionModel(path, verbose=False) for path in sys.argv[1:])
shapes = {name: tensor.shape for name, tensor in old.state_dict().items()}
batch = {"img": torch.rand(2, 3, 64, 64), "batch_idx": torch.zeros(1), "cls": torch.zeros(1, 1)}
for model in models:
    new = {k.split(".")[1] for k, v in model.state_dict().items() if shapes.get(k) != v.shape}
    model.args = get_cfg()
    model.loss(batch | {"bboxes": torch.full((1, 4), 0.5)})[0].sum().backward()
    found = [model.stride.tolist(), model.model[-1].reg_max, sorted(map(int, new))]
    print(json.dumps([*found, get_flops(model.eval().fuse(verbose=False), 64) * 1e9]))
"""

pytestmark = pytest.mark.slow


def trainer(program, name):
    """CI installs every trainer, so a missing one is a failure there."""
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}")
    return program


def run_yolov5(program, home, *paths):
    """The lines that `program` prints."""
    python = trainer(os.environ.get("YOLOV5_PYTHON"), "YOLOV5_PYTHON, a Python that has yolov5")
    # As it is imported, YOLOv5 would otherwise test the network and write to the home folder.
    environment = {**os.environ, "YOLO_OFFLINE": "true", "HOME": str(home), "PYTHONPATH": ""}
    command = [python, "-c", program, *paths]
    run = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr
    return run.stdout.splitlines()


def with_strides(config, strides, output):
    apply_edit(plan_edit(config, config.detector.with_strides(strides).levels, output=output))
    return output


def written(path, output, count):
    config = read_config(path, size=128)
    levels = made_up(config, count)
    apply_edit(plan_edit(config, levels, output=output))
    return config, levels


@pytest.mark.parametrize("name", ["yolov2-tiny-voc.cfg", "yolov3-tiny.cfg"])
def test_darknet_loads_the_result(shared, tmp_path, name):
    darknet = trainer(shutil.which("darknet"), "darknet")
    config, levels = written(shared / "configs/darknet" / name, tmp_path / name, 4)
    run = subprocess.run([darknet, "ops", tmp_path / name], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    outputs = re.findall(r"-> +(\d+) x +\d+ x +(\d+) .*\n +\d+ (?:yolo|detection)", run.stderr)
    assert sorted((128 // int(cells), int(channels)) for cells, channels in outputs) == [
        (level.stride, 4 * (5 + config.classes)) for level in levels
    ]


@pytest.mark.parametrize("count", [1, 3])
def test_yolov5_builds_the_result(tmp_path, count):
    path = saved(tmp_path, "model.yaml", None, ("nearest", "'nearest'"))
    _, levels = written(path, tmp_path / "tuned.yaml", count)
    strides, anchors_px = json.loads(
        run_yolov5(BUILD_YOLOV5, tmp_path, tmp_path / "tuned.yaml")[-1]
    )
    assert strides == [level.stride for level in levels]
    assert anchors_px == [level.anchors.tolist() for level in levels]


def test_yolov5_builds_other_levels_and_only_new_layers_lack_weights(tmp_path):
    config = read_config(saved(tmp_path, "model.yaml", model_text()))
    new_layers = {(8, 16): [21], (4, 8, 16, 32): [26, 27], (4, 8, 16): [23, 24]}
    paths = [with_strides(config, s, tmp_path / f"{len(s)}.yaml") for s in new_layers]
    lines = run_yolov5(COUNT_YOLOV5, tmp_path, config.path, *paths)
    found = [json.loads(line) for line in lines if line.startswith("[[")]
    assert found == [
        [list(strides), new, pytest.approx(config.network.flops((64, 64), strides), rel=0.02)]
        for strides, new in new_layers.items()
    ]


@pytest.mark.parametrize(("name", "head"), [("yolov8n", 22), ("yolo11s", 23), ("yolo26n", 23)])
def test_ultralytics_trains_the_result_and_only_new_layers_lack_weights(tmp_path, name, head):
    config = read_config(f"{name}.yaml")
    own = config.detector.anchors
    new_layers = {
        own: [],
        Points(own.strides, 24): [head],
        own.with_strides((8, 16)): [],
        own.with_strides((4, 8, 16, 32)): [head + 2, head + 3],
    }
    paths = [tmp_path / f"{i}.yaml" for i in range(len(new_layers))]
    expected = []
    for (points, new), path in zip(new_layers.items(), paths, strict=True):
        apply_edit(plan_edit(config, points.levels, output=path))
        flops = pytest.approx(read_config(path).network.flops((64, 64)), rel=0.002)
        expected.append([list(points.strides), points.reg_max, new, flops])
    lines = run_yolov5(TRAIN_ULTRALYTICS, tmp_path, f"{name}.yaml", *paths)
    assert [json.loads(line) for line in lines if line.startswith("[[")] == expected


@pytest.mark.parametrize("stride", [16, 32])
def test_darknet_loads_a_cfg_without_a_head(shared, tmp_path, stride):
    darknet = trainer(shutil.which("darknet"), "darknet")
    config = read_config(shared / "configs/darknet/yolov3-tiny.cfg", size=256)
    path = with_strides(config, [stride], tmp_path / "net.cfg")
    run = subprocess.run([darknet, "ops", path], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert re.findall(r"-> +(\d+) x .*\n +\d+ yolo", run.stderr) == [str(256 // stride)]
    counted = float(re.search(r"Operations: (\d+)", run.stdout)[1])
    assert config.network.flops((256, 256), [stride]) == pytest.approx(counted, rel=0.01)
