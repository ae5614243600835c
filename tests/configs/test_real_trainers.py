"""The trainers themselves load what was written, where they are installed."""

import json
import os
import re
import shutil
import subprocess

import pytest
from configs_support import made_up, saved

from anchorkit.configs import apply_edit, plan_edit, read_config

# YOLOv5 is AGPL, so it lives in an environment of its own and runs in another process.
BUILD_YOLOV5 = """
import json, sys
from yolov5.models.yolo import Model
detect = Model(sys.argv[1]).model[-1]
anchors_px = detect.anchors * detect.stride[:, None, None]
print(json.dumps([detect.stride.tolist(), anchors_px.tolist()]))
"""


def trainer(program, name):
    """CI installs every trainer, so a missing one is a failure there."""
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}")
    return program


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
    python = trainer(os.environ.get("YOLOV5_PYTHON"), "YOLOV5_PYTHON, a Python that has yolov5")
    path = saved(tmp_path, "model.yaml", None, ("nearest", "'nearest'"))
    _, levels = written(path, tmp_path / "tuned.yaml", count)
    # As it is imported, YOLOv5 would otherwise test the network and write to the home folder.
    environment = {**os.environ, "YOLO_OFFLINE": "true", "HOME": str(tmp_path), "PYTHONPATH": ""}
    command = [python, "-c", BUILD_YOLOV5, tmp_path / "tuned.yaml"]
    run = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr
    strides, anchors_px = json.loads(run.stdout.splitlines()[-1])
    assert strides == [level.stride for level in levels]
    assert anchors_px == [level.anchors.tolist() for level in levels]
