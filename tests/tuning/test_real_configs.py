import json
import shutil

import pytest
from conftest import SHARED
from tuning_support import is_accepted, real_dataset

import anchorkit as ak

EXPECTED = SHARED / "configs" / "expected.json"
ENTRIES = [
    *(json.loads(EXPECTED.read_text()) if EXPECTED.exists() else ()),
    "experiencor-keras-yolo3/config_voc.json",
    "keras-yolo3/tiny_yolo_anchors.txt",
    "keras-yolo3/yolo_anchors.txt",
    "mmdetection/yolov3.py.txt",
    "mmyolo/yolov5.py.txt",
    "mmyolo/yolov5_child.py.txt",
    "paddledetection/ppyolo/ppyolo_r18vd_coco.yml",
    "paddledetection/ppyolo/ppyolo_r50vd_dcn_1x_coco.yml",
    "paddledetection/yolov3/yolov3_darknet53_270e_coco.yml",
]


@pytest.mark.parametrize(
    ("name", "size", "verdict"),
    [("bccd", 320, "keep"), ("deeppcb", 320, "change"), ("voc2007_trainval", 640, "keep")],
)
@pytest.mark.parametrize("seed", range(2))
def test_verdicts_agree_with_training(shared, name, size, verdict, seed):
    config = ak.read_config(shared / "configs" / "yolov5" / "yolov5s.yaml", size=size)
    assert ak.check(real_dataset(shared, name), config, seed=seed).verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize(("index", "name"), list(enumerate(ENTRIES)))
def test_a_tuned_file_reads_back_sound_and_is_kept(shared, tmp_path, index, name):
    family = name.split("/")[0]
    shutil.copytree(shared / "configs" / family, tmp_path / family, copy_function=shutil.copyfile)
    boxes = real_dataset(shared, ["deeppcb", "neu", "raccoon", "tt100k", "sroie"][index % 5])
    config = ak.read_config(tmp_path / name)
    result = ak.tune(boxes, config, force=True)
    ak.apply_edit(result.plan_edit())
    written = ak.read_config(tmp_path / name)
    assert written.levels == result.levels != config.levels
    assert {problem.code for problem in written.problems} <= {"shared_anchor"}
    assert is_accepted(ak.check(boxes, written))
