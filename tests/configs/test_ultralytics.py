"""Editing an Ultralytics YAML, stock names, and the runs of these trainers."""

import pickle
import random
import shlex
from pathlib import Path

import pytest
import yaml
from graph_support import model_text

import anchorkit as ak
from anchorkit.configs.train_command import train_command
from anchorkit.detector import Points

SCALES = (
    "scales:\n  n: [0.5, 0.25, 1024]  # nano\n  s: [0.5, 0.5, 1024]\n  m: [1, 1, 64]  # large\n"
)
LAYERS = model_text().partition("backbone:")[2].replace("nc, anchors", "nc")
MODEL = f"# mine\nnc: 2\n{SCALES}backbone:{LAYERS}"
# GFLOPs at 640 and at 320 px, from get_flops of Ultralytics 8.4.190 on the fused model.
COUNTED = {
    "yolov5nu.pt": (7.7249, 1.9312),
    "yolov8s.pt": (28.6026, 7.1507),
    "yolov8m.yaml": (78.9367, 19.7342),
    "yolov8n-seg.pt": (12.0028, 3.0007),
    "yolov8n-p2.yaml": (17.2276, 4.3069),
    "yolo26n-p2.yaml": (7.5275, 1.8588),
    "yolo11n.pt": (6.5425, 1.6241),
    "yolo11x.pt": (195.2724, 48.7490),
    "yolo11n-pose.pt": (7.6375, 1.8979),
    "yolo11n-obb.yaml": (6.7879, 1.6855),
    "yolo12n.pt": (7.4710, 1.6834),
    "yolo12l.pt": (95.4311, 22.6290),
    "yolo26n.pt": (5.4803, 1.3470),
    "yolo26m.pt": (68.4257, 17.0604),
    "yolo26n-seg.pt": (9.2503, 2.2895),
    "yolo26n-pose.pt": (7.7423, 1.9125),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name="yolov8s.yaml", text=MODEL, **options):
    Path(name).write_bytes(text.encode())
    return ak.read_config(name, **options)


def write(config, points, output="m.yaml"):
    ak.apply_edit(ak.plan_edit(config, points and points.levels, output=output))
    return ak.read_config(output)


def command(config, path=None):
    return train_command(config, path=Path(path or config.path), data=None, from_scratch=False)


@pytest.mark.parametrize("name", COUNTED)
def test_the_cost_of_a_stock_name(name):
    network = ak.read_config(name, classes=80).network
    found = [network.flops((side, side)) / 1e9 for side in (640, 320)]
    assert found == pytest.approx(COUNTED[name], rel=5e-4)


def test_the_stock_yolov5_has_anchors(shared):
    stock = ak.read_config("yolov5s.pt")
    published = ak.read_config(shared / "configs/yolov5/yolov5s.yaml")
    assert stock.levels == published.levels
    assert stock.network.flops((640, 640)) == published.network.flops((640, 640))


def test_each_trainer_has_its_own_bottleneck():
    def extra(text):
        plain, more = (
            read("a.yaml", text.replace("SPPF, [128, 5]", module)).network.flops((32, 32))
            for module in ("nn.Identity, []", "Bottleneck, [128]")
        )
        return more - plain

    # On one cell: 128 channels to 64 by a 1x1 or a 3x3 convolution, and back by a 3x3.
    assert extra(model_text()) == 2 * 128 * 64 * (1 + 9)
    assert extra(f"nc: 2\nbackbone:{LAYERS}") == 2 * 128 * 64 * (9 + 9)


@pytest.mark.parametrize(
    "block", ["C2f, [128, True, 4, 0.25]", "C2PSA, [128, 0.25]", "Bottleneck, [128, True, 2]"]
)
def test_arguments_that_are_not_counted_give_no_cost(block):
    assert read(text=MODEL.replace("SPPF, [128, 5]", block)).network.flops((64, 64)) is None


def test_the_groups_of_a_c3_are_counted():
    plain, grouped = (
        read("a.yaml", model_text().replace("SPPF, [128, 5]", block)).network.flops((32, 32))
        for block in ("C3, [128]", "C3, [128, True, 4]")
    )
    # On one cell: a 3x3 convolution of 64 channels, of which a quarter is left.
    assert plain - grouped == 2 * 9 * 64 * 64 * 3 / 4


@pytest.mark.parametrize("stem", ["[64, 4, 4]", "[64, 8, 8]", "[64, 16, 16]"])
def test_patches_overrule_the_usual_strides(stem):
    rest = LAYERS.split("\n", 2)[2]
    with pytest.raises(ak.ConfigError, match="arguments of PatchEmbed"):
        read(text=f"nc: 2\nbackbone:\n  - [-1, 1, PatchEmbed, {stem}]\n{rest}")


def test_tune_says_when_the_head_starts_afresh():
    def advice(*strides):
        return ak.read_config("yolov8n.pt").with_levels(Points(strides, 16).levels).trainer.advice

    assert "Detect, the head, which starts afresh" in advice(4, 8, 16, 32)[0]
    assert advice(8, 16) == ("Pretrained weights still load into every layer.",)


@pytest.mark.parametrize(
    ("old", "new"),
    [("m.yaml", "m.txt"), ("m.yaml", "yolov8n6.yaml"), ("yolov8n-world.yaml", "mine.yaml")],
)
def test_a_name_that_ultralytics_would_not_build_is_refused(old, new):
    with pytest.raises(ak.ConfigError, match="would not build this model under that name"):
        write(read(old), None, new)


def test_a_copys_name_does_not_change_its_blocks():
    text = MODEL.replace(SCALES, "").replace("SPPF, [128, 5]", "C3k2, [128, False]")
    for old, new in [("yolo11m.yaml", "m.yaml"), ("mine.yaml", "yolo11l.yaml")]:
        with pytest.raises(ak.ConfigError, match="other blocks under this name"):
            write(read(old, text), None, new)
    assert write(read("yolo11m.yaml", text), None, "yolo11m-long.yaml").strides == (8, 16, 32)


@pytest.mark.parametrize(
    ("model", "strides"),
    [
        ("yolov3-tinyu.pt", (16, 32)),
        ("yolov3-spp.pt", (8, 16, 32)),
        ("yolov3.yaml", (8, 16, 32)),
        ("yolov5s.yaml", (8, 16, 32)),
        ("yolov8n-oiv7.pt", (8, 16, 32)),
        ("yolov8s-worldv2.pt", (8, 16, 32)),
    ],
)
def test_rarer_stock_models_of_a_run(model, strides):
    config = read("args.yaml", f"task: detect\nmodel: {model}\nimgsz: 320\nclose_mosaic: 10\n")
    assert (config.trainer.name, config.strides) == ("Ultralytics", strides)


def test_a_runs_model_at_another_scale_is_the_users_own():
    read("yolo11.yaml")
    with pytest.raises(ak.ConfigError, match="pass this file as hyp"):
        read("args.yaml", "task: detect\nmodel: yolo11s.yaml\nimgsz: 320\nclose_mosaic: 10\n")


def test_reg_max_changes_nothing_else():
    write(read(size=1280), Points((8, 16, 32), 28), "yolov8s.yaml")
    added = "# made for imgsz=1280\nreg_max: 28  # read by Ultralytics 8.4 and later\n"
    assert Path("yolov8s.yaml").read_text() == MODEL.replace("nc: 2", f"{added}nc: 2")
    found = write(ak.read_config("yolov8s.yaml"), Points((8, 16, 32), 32), "yolov8s.yaml")
    assert (found.input_size, found.detector.anchors.reg_max) == ((1280, 1280), 32)
    assert Path("yolov8s.yaml").read_text().count("reg_max") == 1


def test_its_own_levels_change_no_byte():
    config = read()
    assert not ak.plan_edit(config, config.levels).changed


@pytest.mark.parametrize("seed", range(12))
def test_every_edit_reads_back_at_the_planned_cost(seed):
    rng = random.Random(seed)
    own = read(text=MODEL.replace("\n", rng.choice(["\n", "\r\n"])))
    config = ak.read_config(rng.choice([own, "yolov8m.pt", "yolo12n.yaml", "yolo26s-obb.pt"]))
    points = Points(rng.choice(config.network.variants()), rng.choice([1, 16, 20, 40]))
    planned, found = config.with_levels(points.levels), write(config, points)
    assert found.detector.anchors == points
    assert found.network.flops((96, 64)) == planned.network.flops((96, 64))
    assert pickle.loads(pickle.dumps(planned)).strides == points.strides


def test_the_head_keeps_its_number_when_p5_is_dropped():
    write(read(), Points((8, 16), 16))
    layers = yaml.safe_load(Path("m.yaml").read_text())
    assert len(layers["backbone"] + layers["head"]) == 25
    assert layers["head"][-2:] == [[-1, 1, "nn.Identity", []], [[17, 20], 1, "Detect", ["nc"]]]


@pytest.mark.parametrize(
    "scales", [SCALES, "scales: {n: [0.5, 0.25, 1024], s: [0.5, 0.5, 1024]}\n"]
)
@pytest.mark.parametrize("points", [None, Points((8, 16, 32), 20)])
def test_a_copy_keeps_its_scale_under_any_name(scales, points):
    config = read(text=MODEL.replace(SCALES, scales))
    write(config, points)
    assert yaml.safe_load(Path("m.yaml").read_text())["scales"] == {"s": [0.5, 0.5, 1024]}
    write(config, points, "yolov8s-long.yaml")
    assert scales in Path("yolov8s-long.yaml").read_text()
    with pytest.raises(ak.ConfigError, match="would take the scale n from this name"):
        write(config, points, "yolov8n-long.yaml")


def test_scale_in_the_file_is_ignored():
    config = read("mine.yaml", f"scale: m\n{MODEL}")
    assert config.network.flops((64, 64)) == read("yolov8n.yaml").network.flops((64, 64))
    assert any("ignores scale:" in sentence for sentence in config.assumptions)


@pytest.mark.parametrize("head", ["v10Detect", "MyDetect"])
def test_reg_max_is_not_written_for_a_head_that_may_ignore_it(head):
    config = read(text=MODEL.replace("Detect", head))
    with pytest.raises(ak.ConfigError, match="set in its code"):
        write(config, Points(config.strides, 32))


def test_a_stock_name_is_written_only_under_a_new_name():
    points = Points((8, 16, 32), 32)
    with pytest.raises(ak.ConfigError, match="write a copy under a new name"):
        write(ak.read_config("yolo11n.yaml"), points, "yolo11n.yaml")
    with pytest.raises(ak.ConfigError, match="cfg/models"):
        write(ak.read_config("yolov9t.yaml"), points)
    assert not list(Path().iterdir())


def test_commands():
    start = "yolo train model={} data=DATA.yaml imgsz=640".format
    assert command(ak.read_config("yolo11n.pt")) == start("yolo11n.pt")
    assert command(read("yolo11.yaml")) == start("yolo11.yaml") + " pretrained=yolo11n.pt"
    assert command(read("yolov5s.yaml")) == start("yolov5s.yaml") + " pretrained=yolov5su.pt"
    assert command(read("yolo12s-seg.yaml")).endswith(" pretrained=yolo12s.pt")
    changed = ak.read_config("yolo26s-seg.yaml").with_levels(Points((8, 16), 1).levels)
    assert command(changed, "m.yaml") == start("m.yaml") + " pretrained=yolo26s-seg.pt"
    assert command(changed) is None
    assert command(ak.read_config("yolov5n.pt")).endswith("--img 640 --weights yolov5n.pt")


@pytest.mark.parametrize("model", ["yolo11s.pt", "/content/yolo11s.pt", "yolo11s.yaml"])
def test_a_runs_options_are_enough_with_a_stock_model(model):
    run = f"task: detect\nmodel: {model}\nimgsz: 960\nclose_mosaic: 10\nscale: 0.2\nmax_det: 500\n"
    config = read("args.yaml", run + "multi_scale: 0.25\n")
    assert (config.input_size, config.detector.max_detections.at_most) == ((960, 960), 500)
    assert config.network.flops((640, 640)) == pytest.approx(21.59e9, rel=1e-3)
    words = shlex.split(command(config))
    assert (words[2], words[-2:]) == (
        f"model={Path(model).name}",
        ["scale=0.2", "multi_scale=0.25"],
    )
    with pytest.raises(ak.ConfigError, match="pass this file as hyp"):
        read("args.yaml", run.replace(model, "mine/yolo11s.yaml"))


def test_a_classifier_is_refused_as_one():
    for call in (
        lambda: read(text=MODEL.replace("[17, 20, 23], 1, Detect", "-1, 1, Classify")),
        lambda: ak.read_config("yolo11n-cls.pt"),
        lambda: read(
            "a.yaml", "task: classify\nmodel: yolov8n-cls.pt\nimgsz: 64\nclose_mosaic: 0\n"
        ),
    ):
        with pytest.raises(ak.ConfigError, match="is a classifier"):
            call()


def test_yolo26_pose_states_its_limit():
    assert any("2 to 12 strides" in line for line in ak.read_config("yolo26n-pose.pt").assumptions)


def test_yolov5s_run_keeps_its_multi_scale_and_its_limit():
    assert read("a.yaml", model_text()).detector.max_detections.at_most == 300
    Path("opt.yaml").write_text("imgsz: 640\nmulti_scale: true\nhyp: {scale: 0.5, max_det: 900}\n")
    config = ak.read_config("a.yaml", hyp="opt.yaml")
    assert "--multi-scale" in command(config).split()
    assert config.detector.max_detections.at_most == 900


def test_yoloxs_random_size_follows_the_input():
    settings = "self.input_size = (416, 416); self.random_size = (10, 20)"
    text = f"class Exp(Base):\n    def __init__(self):\n        {settings}\n"
    config = read("yolox_tiny.py", text, size=832)
    assert "(832, 832), and random_size to (20, 40)" in config.trainer.advice[0]
    sizes = config.detector.preprocessing.augmentation.steps[-1]
    assert (832 * sizes.low, 832 * sizes.high) == pytest.approx((640, 1280))
    assert command(config) == "python tools/train.py -f yolox_tiny.py -c yolox_tiny.pth"
    assert config.detector.max_detections is None
