"""The small trainers: ports with a train.py, keras-yolo2, aXeleRate, RKNN and Yolo-FastestV2."""

import json

import numpy as np
import pytest
from configs_support import NINE, codes, made_up, saved, tuned

from anchorkit.configs import Level, apply_edit, looks_like_config, plan_edit, read_config
from anchorkit.detector import BestShape, Ratio
from anchorkit.errors import ConfigError

SIX = "4,6, 9,8, 10,12, 20,30, 50,40, 45,60"
SCRIPT = """\
import os
os.remove("model_data/anchors.txt")
if __name__ == "__main__":
    anchors_path = 'model_data/anchors.txt'
    anchors_mask = [[6, 7, 8], [3, 4, 5], [0, 1, 2]]
    input_shape = [320, 640]
"""


def project(folder, anchors=NINE, script=SCRIPT, **files):
    files = {"model_data/anchors.txt": anchors, "train.py": script} | {
        f"{name.replace('__', '/')}.py": text for name, text in files.items()
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder / "model_data/anchors.txt"


def test_the_script_gives_the_size_and_is_never_run_or_written(tmp_path, monkeypatch):
    path = project(tmp_path)
    monkeypatch.chdir(path.parent)
    config = read_config("anchors.txt")
    assert (config.input_size, config.resize) == ((640, 320), "letterbox")
    assert tuned(path).startswith("25,16, 30,23")
    assert (tmp_path / "train.py").read_text() == SCRIPT
    assert read_config(path, size="96x64").trainer.advice[-1] == (
        "Set input_shape to (64, 96) in train.py."
    )


@pytest.mark.parametrize(
    ("files", "assigner"),
    [
        ({}, BestShape()),
        ({"script": SCRIPT + "    model_path = 'yolov5_s.pth'\n"}, Ratio(4)),
        ({"nets__yolo_training": "self.ignore_threshold = 0.5\n"}, BestShape()),
        ({"nets__yolo_training": "self.threshold      = 3\n"}, Ratio(3)),
        ({"nets__yolo_training": "pass", "utils__dataloader": "self.threshold = 4"}, Ratio(4)),
    ],
)
def test_the_assigner_comes_from_the_projects_code(tmp_path, files, assigner):
    assert read_config(project(tmp_path, **files)).detector.assigner == assigner


def test_mosaic_draws_smaller_scales_for_its_share_of_the_images(tmp_path):
    script = SCRIPT + "    mosaic = True\n    mosaic_prob = 0.5\n    special_aug_ratio = 0.8\n"
    augmentation = read_config(project(tmp_path, script=script)).detector.preprocessing.augmentation
    widths = augmentation.scales(np.random.default_rng(0), 20_000)[:, 0]
    # Only the other 60% can exceed 1, and 1 of their range of 1.75 does.
    assert np.mean(widths > 1) == pytest.approx(0.6 / 1.75, abs=0.01)


def test_masks_are_chosen_by_the_number_of_anchors(tmp_path):
    script = SCRIPT + "    if tiny:\n        anchors_mask = [[3, 4, 5], [1, 2, 3]]\n"
    assert read_config(project(tmp_path, NINE, script)).strides == (8, 16, 32)
    config = read_config(project(tmp_path, SIX, script))
    assert (config.strides, codes(config)) == ((16, 32), {"unused_anchor", "shared_anchor"})
    path = project(tmp_path, SIX, script, nets__yolo_training="def check_in_anchors_mask(): 0")
    assert codes(read_config(path)) == {"shared_anchor"}
    with pytest.raises(ConfigError, match=r"6 anchors, but anchors_mask \(.*train.py:5\) needs 9"):
        read_config(project(tmp_path, SIX))


@pytest.mark.parametrize(
    "files",
    [
        {
            "script": "from config import *\nprint(anchors_mask)",
            "config": "anchors_mask = [[3, 4, 5], [0, 1, 2]]\ninput_shape = (96, 96)",
        },
        {
            "script": "anchors_mask = [[3, 4, 5], [0, 1, 2]]\ninput_shape = args.input_shape\n"
            "parser.add_argument('--input-shape', default=[96, 96])"
        },
    ],
)
def test_settings_in_a_config_module_or_a_flag(tmp_path, files):
    config = read_config(project(tmp_path, SIX, **files))
    assert (config.input_size, config.problems) == ((96, 96), ())


def test_a_copy_elsewhere_is_written_for_the_scripts_masks(tmp_path):
    (tmp_path / "port").mkdir()
    script = "anchors_mask = [[3, 4, 5], [0, 1, 2]]"
    config = read_config(project(tmp_path / "port", SIX, script))
    apply_edit(plan_edit(config, made_up(config), output=tmp_path / "new.txt"))
    assert (tmp_path / "new.txt").read_text() == "49,32, 54,39, 59,46, 97,64, 102,71, 107,78"


@pytest.mark.parametrize(
    ("text", "written"),
    [("1,1.5, 2,2, 3,3, 4,4, 5,5", "3.03125,2, "), ("32,48, 64,64, 96,96, 9,9, 8,8", "97,64, ")],
)
def test_five_anchors_are_yolov2s(tmp_path, text, written):
    path = saved(tmp_path, "five.txt", text)
    assert read_config(path).levels[0].anchors[0].tolist() == [32, 48]
    assert tuned(path).startswith(written)


def test_axelerate_has_fractions_coarsest_first_and_the_height_first(tmp_path):
    path = saved(tmp_path, "axelerate.json")
    config = read_config(path)
    assert config.input_size == (320, 224)
    assert config.levels == (Level(16, [[32, 56], [64, 28]]), Level(32, [[160, 112], [240, 168]]))
    model = json.loads(tuned(path, size="160x128"))["model"]
    assert (model["input_size"], model["anchors"][0][0]) == ([128, 160], [97 / 160, 0.5])


def test_keras_yolo2_is_written_in_cells(tmp_path):
    path = saved(tmp_path, "yolo2.json")
    assert str(read_config(path).detector.preprocessing.augmentation) == "scale x1 to x1.1"
    assert json.loads(tuned(path, 1))["model"]["anchors"] == [97 / 32, 2]
    with pytest.raises(ConfigError, match="square input"):
        tuned(path, size="64x128")
    with pytest.raises(ConfigError, match="SqueezeNet has no whole stride"):
        read_config(saved(tmp_path, "yolo2.json", None, ("MobileNet", "SqueezeNet")))


def test_fastest_v2(tmp_path):
    config = read_config(saved(tmp_path, "fastest.data", None, ("anchor_num=2", "anchor_num=3")))
    assert (config.detector.assigner, config.resize) == (Ratio(2), "stretch")
    assert codes(config) == {"num_mismatch"}
    assert "anchor_num=2\n" in tuned(config.path)


def test_rknn_keeps_a_number_on_each_line(tmp_path):
    assert tuned(saved(tmp_path, "rknn.txt")).startswith("25.0\n16.0\n30.0\n")
    ids = "".join(f"{i:06}\n" for i in range(18))
    assert not looks_like_config(saved(tmp_path, "train.txt", ids))


@pytest.mark.parametrize(
    "script",
    [
        "ANCHORS_MASK = {masks}\nINPUT_SHAPE = (320, 320)",
        "anchor_masks = np.array({masks})\ninput_shape = 320",
        "cfg = {{'anchors_mask': {masks}, 'input_shape': [320, 320]}}",
        "side = 32 * 10\nanchors_mask, input_shape = {masks}, [side] * 2",
        "def __init__(self):\r\n\tself.anchors_mask = {masks}\r\n\tself.input_shape = 320, 320",
    ],
)
def test_other_ways_to_write_the_settings(tmp_path, script):
    config = read_config(project(tmp_path, SIX, script.format(masks=[[3, 4, 5], [0, 1, 2]])))
    assert (config.input_size, config.problems) == ((320, 320), ())
    assert config.detector.anchors.masks == ((0, 1, 2), (3, 4, 5))


def test_a_short_or_untidy_list_is_known_by_its_name(tmp_path):
    path = project(tmp_path, "4,6, 9,8, 20,30, 50,40", "anchors_mask = [[2, 3], [0, 1]]")
    assert read_config(path).detector.anchors.counts == [2, 2]
    assert not looks_like_config(path.rename(path.with_name("0001.txt")))
    with pytest.raises(ConfigError, match=r"txt:2: the trainers read only the first line"):
        read_config(project(tmp_path, SIX.replace(", ", ",\n")))


def test_one_number_a_line_as_numpy_saves_it(tmp_path):
    np.savetxt(tmp_path / "a.txt", np.arange(10, 28))
    assert read_config(tmp_path / "a.txt").levels[2] == Level(32, [[22, 23], [24, 25], [26, 27]])
