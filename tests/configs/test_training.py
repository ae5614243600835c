"""What a config says about the training run: its command, its filters and its class count."""

import math
import os
import shlex
from pathlib import Path

import pytest
from configs_support import SAMPLES, saved

from anchorkit.configs import apply_edit, plan_edit, read_config
from anchorkit.configs.train_command import train_command
from anchorkit.errors import ConfigError

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the commands are quoted for sh")

V7 = ("[5, 3], 1, Detect", "[5, 3], 1, IDetect")
AUX = ("[5, 3], 1, Detect", "[5, 3, 2, 3], 1, IAuxDetect")
V5_START = "python train.py --cfg out --data DATA.yaml --img 640"


def command(path, data=None, from_scratch=False, output="out", **options):
    config = read_config(path, **options)
    return train_command(config, path=Path(output), data=data, from_scratch=from_scratch)


@pytest.mark.parametrize(
    ("name", "sample", "edits", "expected"),
    [
        ("model.yaml", "model.yaml", [], f"{V5_START} --weights WEIGHTS.pt"),
        ("my_yolov5n.yaml", "model.yaml", [], f"{V5_START} --weights yolov5n.pt"),
        ("yolov5s6.yaml", "model.yaml", [], f"{V5_START} --weights yolov5s6.pt"),
        ("yolov5lite.yaml", "model.yaml", [], f"{V5_START} --weights WEIGHTS.pt"),
        ("yolov7-tiny.yaml", "model.yaml", [V7], f"{V5_START} --weights yolov7-tiny.pt"),
        ("yolov7-pcb.yaml", "model.yaml", [V7], f"{V5_START} --weights yolov7_training.pt"),
        (
            "yolov7-e6e.yaml",
            "model.yaml",
            [AUX],
            f"{V5_START.replace('train', 'train_aux')} --weights yolov7-e6e_training.pt",
        ),
        (
            "yolov4-tiny-3l.cfg",
            "net.cfg",
            [],
            "./darknet detector train DATA.data out yolov4-tiny.conv.29",
        ),
        ("yolov4-csp.cfg", "net.cfg", [], "./darknet detector train DATA.data out WEIGHTS.conv"),
        ("a.yml", "paddle.yml", [], "python tools/train.py -c out"),
        ("a.py", "mmyolo.py", [], "python tools/train.py out --cfg-options load_from=WEIGHTS.pth"),
        (
            "a.py",
            "mmyolo.py",
            [("spread =", "load_from = 'a'\nspread =")],
            "python tools/train.py out",
        ),
        ("a.json", "config.json", [], "python train.py -c out"),
    ],
)
def test_command_to_fine_tune(tmp_path, name, sample, edits, expected):
    assert command(saved(tmp_path, name, SAMPLES[sample], *edits)) == expected


def test_command_quotes_the_users_files(tmp_path):
    hyp = saved(tmp_path, "it's {a}.yaml", "anchor_t: 3\n")
    data = saved(tmp_path, "my data; $x.yaml", "train: a\n")
    line = command(tmp_path / "model.yaml", data, True, "-m.yaml", hyp=hyp, size=320)
    assert shlex.split(line)[2:] == [
        *("--cfg", "./-m.yaml", "--data", str(data), "--img", "320"),
        *("--weights", "", "--hyp", str(hyp)),
    ]
    assert command(tmp_path / "net.cfg", data, True) == "./darknet detector train DATA.data out"


def test_a_trained_model_has_no_command(tmp_path):
    assert command(read_config(saved(tmp_path, "model.yaml")).head) is None


def test_advice_fits_the_run(tmp_path):
    def advice(path, **options):
        return " ".join(read_config(path, **options).trainer.advice)

    path = saved(tmp_path, "model.yaml", None, V7)
    assert advice(path, size=320) == ""
    assert advice(path, size="320x160").startswith("Pad the images to 320x160")
    assert advice(path, size="320x160", resize="stretch").startswith(
        "Stretch the images to 320x160"
    )
    for name in ("training", "deploy"):
        (tmp_path / name).mkdir()
    assert "cfg/deploy" in advice(saved(tmp_path / "training", "model.yaml", None, V7))


@pytest.mark.parametrize(
    ("name", "edits", "limit"),
    [
        ("model.yaml", [], 100),
        ("model.yaml", [V7], 20),
        ("mmyolo.py", [], 20),
        ("mmyolo.py", [("border=", "max_aspect_ratio=50, border=")], 50),
        ("mmdet.py", [], math.inf),
        ("net.cfg", [], math.inf),
    ],
)
def test_aspect_limit(tmp_path, name, edits, limit):
    config = read_config(saved(tmp_path, name, None, *edits))
    assert config.detector.preprocessing.max_aspect == limit
    assert bool(config.trainer.aspect_setting) == (limit < math.inf)


@pytest.mark.parametrize("name", SAMPLES)
def test_writes_the_class_count(tmp_path, name):
    path = saved(tmp_path, name)
    config = read_config(path)
    apply_edit(plan_edit(config.with_classes(7), config.levels))
    found = read_config(path)
    holds_count = not name.endswith((".txt", ".json"))
    assert found.classes == (7 if holds_count else config.classes)
    assert (found.levels, found.problems) == (config.levels, ())


def test_darknet_gets_classes_and_filters_in_every_head(tmp_path):
    config = read_config(saved(tmp_path, "net.cfg"))
    text = plan_edit(config.with_classes(7), config.levels).after.text
    expected = SAMPLES["net.cfg"].replace("classes=2", "classes=7")
    assert text == expected.replace("filters=14", "filters=24")
    config = read_config(saved(tmp_path, "net.cfg", None, ("jitter", "counters_per_class=5,9\nj")))
    with pytest.raises(ConfigError, match="counters_per_class= depends on the classes"):
        plan_edit(config.with_classes(7), config.levels)


def test_a_runs_options_give_the_size_and_lead_to_its_hyp_file(tmp_path):
    model, run = saved(tmp_path, "model.yaml"), tmp_path / "runs/exp"
    run.mkdir(parents=True)
    opt = run / "opt.yaml"
    opt.write_text("hyp: data/h.yaml\nimg_size:\n- 300\n- 640\nmulti_scale: true\n")

    def found():
        config = read_config(model, hyp=opt)
        return config.detector.assigner.anchor_t, config.trainer.command.hyp

    config = read_config(model, hyp=opt)
    assert config.input_size == (304, 304)
    assert len(config.detector.preprocessing.augmentation.steps) == 2
    assert read_config(model, hyp=opt, size=64).input_size == (64, 64)
    assert found() == (4, Path("HYP.yaml"))
    (run / "hyp.yaml").write_text("anchor_t: 3")
    assert found() == (3, run / "hyp.yaml")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/h.yaml").write_text("anchor_t: 2")
    assert found() == (2, tmp_path / "data/h.yaml")


def test_a_run_without_a_hyp_file_still_gives_its_size(tmp_path):
    (tmp_path / "opt.yaml").write_text("hyp: null\nimgsz: 512\n")
    config = read_config(saved(tmp_path, "model.yaml"), hyp=tmp_path / "opt.yaml")
    assert config.input_size == (512, 512)
