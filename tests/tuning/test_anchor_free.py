import json
import re
from pathlib import Path

import pytest
import yaml
from cli_support import run

import anchorkit as ak
from anchorkit.detector import SimOTA, TaskAligned
from anchorkit.export import export_anchors

MODEL = """\
nc: 2
scales:
  n: [0.5, 0.25, 1024]
  s: [0.5, 0.5, 1024]
backbone:
  - [-1, 1, Conv, [64, 3, 2]]
  - [-1, 1, Conv, [128, 3, 2]]
  - [-1, 1, Conv, [256, 3, 2]]
head:
  - [-1, 1, Conv, [512, 3, 2]]
  - [[2, 3], 1, Detect, [nc]]
"""
EXP = """\
from yolox.exp import Exp as Base
SIDE = 320
class Exp(Base):
    def __init__(self):
        super().__init__()
        self.num_classes = 3
        self.input_size = (SIDE, 2 * SIDE)
        self.mosaic_scale = (0.5, 1.5)
        self.multiscale_range = 2
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """At 640 px: a box between all cell centres, one past P4's reach of 480 px, and two others."""
    monkeypatch.chdir(tmp_path)
    Path("yolov8.yaml").write_text(MODEL)
    Path("exp.py").write_text(EXP)
    Path("args.yaml").write_text("imgsz: 640\nscale: 0.0\nmulti_scale: false\n")
    rows = [(0, 32.5, 32.5, 35.5, 35.5), (1, 0, 0, 600, 600), *[(1, 90, 90, 190, 190)] * 2]
    notes = [
        {"id": i, "image_id": i, "category_id": c, "bbox": [x, y, x2 - x, y2 - y]}
        for i, (c, x, y, x2, y2) in enumerate(rows)
    ]
    images = [{"id": i, "file_name": f"{i}.jpg", "width": 640, "height": 640} for i in range(4)]
    names = [{"id": 0, "name": "bolt"}, {"id": 1, "name": "plate"}]
    coco = {"images": images, "annotations": notes, "categories": names}
    Path("data.json").write_text(json.dumps(coco))


def test_a_yaml_is_found_by_its_scale():
    small, nano = ak.read_config("yolov8s.yaml"), ak.read_config("yolov8n.yaml")
    assert (small.strides, small.classes, small.head.flavour) == ((8, 16), 2, "v8")
    assert (small.head.reg_max, ak.read_config("exp.py").head.flavour) == (16, "yolox")
    assert small.detector.assigner == TaskAligned(widens=True)
    assert small.network.flops((64, 64)) > nano.network.flops((64, 64))


@pytest.mark.parametrize(
    ("head", "rule"), [("DetectX", SimOTA(2.5, inside_box=True)), ("DDetect", TaskAligned())]
)
def test_forks_of_yolov5_keep_the_older_rules(head, rule):
    Path("fork.yaml").write_text("anchors: 1\nnc: 2\n" + MODEL[MODEL.index("backbone") :])
    Path("fork.yaml").write_text(Path("fork.yaml").read_text().replace("Detect", head))
    assert ak.read_config("fork.yaml").detector.assigner == rule


def test_a_head_without_a_grid_is_refused():
    Path("detr.yaml").write_text(MODEL.replace("Detect", "RTDETRDecoder"))
    with pytest.raises(ak.ConfigError, match="anchor-free"):
        ak.read_config("detr.yaml")


def test_the_settings_of_a_run():
    Path("args.yaml").write_text("imgsz: [300, 500]\nscale: [0.8, 2]\nmulti_scale: 0.25\n")
    config = ak.read_config("yolov8.yaml", hyp="args.yaml")
    assert config.input_size == (512, 512)
    assert str(config.detector.preprocessing.augmentation).count("scale") == 2
    assert config.detector.preprocessing.augmentation.steps[1].low == 0.75


def test_stock_names_need_no_file():
    config = ak.read_config(ak.read_config("yolo26n-p6.yaml"), size=320)
    assert (config.strides, config.input_size) == ((8, 16, 32, 64), (320, 320))
    assert (config.network, config.detector.anchors.reg_max) == (None, 1)
    assert "no file yolo11s.pt" in ak.read_config("yolo11s.pt").assumptions[0]
    for name in "yolov5s.yaml", "runs/yolo11s.pt":
        with pytest.raises(ak.AnchorkitError, match="No such file"):
            ak.read_config(name)


def test_a_checkpoint():
    torch = pytest.importorskip("torch")
    head = torch.nn.Identity()
    head.nc, head.reg_max, head.stride = 2, 8, torch.tensor([8.0, 16.0])
    network = torch.nn.Sequential(head)
    network.yaml = yaml.safe_load(MODEL) | {"scale": "s"}
    torch.save({"model": network, "train_args": {"imgsz": 320, "scale": 0.0}}, "best.pt")
    config = ak.read_config("best.pt")
    assert (config.strides, config.input_size, config.classes) == ((8, 16), (320, 320), 2)
    assert config.detector.anchors.reg_max == 8
    Path("yolov8s-8.yaml").write_text(f"reg_max: 8\n{MODEL}")
    assert config.network.flops((64, 64)) == ak.read_config("yolov8s-8.yaml").network.flops(
        (64, 64)
    )
    assert ak.read_config(config, hyp="args.yaml").input_size == (640, 640)
    shown = run("tune", "data.json", "best.pt", "--size", "640", "-o", "m.yaml")
    assert "yolo train model=m.yaml data=DATA.yaml imgsz=640 pretrained=best.pt" in shown.stdout
    copy = yaml.safe_load(Path("m.yaml").read_text())
    assert (copy["scales"], copy["reg_max"] > 16) == ({"s": [0.5, 0.5, 1024]}, True)
    assert "--output" in run("tune", "data.json", "best.pt", "--size", "640", "--write").stderr
    assert ak.read_config(config, size=96).input_size == (96, 96)
    assert ak.read_model("best.pt").head.reg_max == 8

    network.yaml["head"] = network.yaml
    torch.save({"model": network}, "best.pt")
    assert ak.read_config("best.pt").network is None


def test_an_exp_file():
    config = ak.read_config("exp.py")
    assert (config.input_size, config.classes, config.strides) == ((640, 320), 3, (8, 16, 32))
    assert str(config.detector.preprocessing.augmentation) == (
        "scale x0.5 to x1.5, scale x0.8 to x1.2"
    )
    Path("exp.py").write_text(EXP.replace("(SIDE, 2 * SIDE)", "size_from_the_environment()"))
    with pytest.raises(ak.ConfigError, match=r"exp.py:7: .* only by running"):
        ak.read_config("exp.py")


@pytest.mark.parametrize(
    ("head", "rule"),
    [
        ("type='YOLOXHead', strides=(8, 16)", SimOTA(2.5, inside_box=True)),
        ("type='YOLOv8Head', head_module=dict(featmap_strides=[8, 16], reg_max=8)", TaskAligned()),
    ],
)
def test_openmmlab_heads(head, rule):
    Path("mm.py").write_text(f"model = dict(bbox_head=dict({head}))")
    config = ak.read_config("mm.py")
    assert (config.strides, config.detector.assigner) == ((8, 16), rule)
    assert config.detector.anchors.reg_max == (8 if "reg_max" in head else 1)


def test_a_batch_size_replaces_the_pipelines_size():
    Path("mm.py").write_text(
        "resize = dict(type='BatchSyncRandomResize', random_size_range=(208, 624))\n"
        "model = dict(bbox_head=dict(type='YOLOXHead'))\n"
        "model['data_preprocessor'] = dict(batch_augments=[resize])\n"
        "train_pipeline = [dict(type='Mosaic', img_scale=(640, 640))]\n"
        "test_pipeline = [dict(type='Resize', scale=(416, 416))]\n"
    )
    assert str(ak.read_config("mm.py").detector.preprocessing.augmentation) == "scale x0.5 to x1.5"


def test_check_counts_the_boxes():
    result = ak.check("data.json", "yolov8.yaml", hyp="args.yaml")
    assert (result.verdict, result.evidence) == ("change", None)
    assert "25.0% of the boxes are beyond" in result.reason
    plate, bolt = (group.means for group in result.before.breakdown.by_class)
    assert (plate["out_of_reach"], bolt["no_candidate"]) == (pytest.approx(1 / 3), 0)
    # At a random place, a box of 3 px holds a centre of P3 9 times in 64, or of P4 9 in 256.
    assert bolt["no_centre"] == pytest.approx(1 - 9 / 64 - 9 / 256, abs=0.08)
    Path("mm.py").write_text("model = dict(bbox_head=dict(type='YOLOv8Head'))")
    assert ak.check("data.json", "mm.py").before.untrained == 1


@pytest.mark.parametrize("config", ["yolov8.yaml", "exp.py"])
def test_no_output_shows_figures_of_anchors(config):
    shown = run("check", "data.json", config, "-v", "--report", "page.html")
    assert shown.exit_code == (config == "yolov8.yaml")
    for text in shown.output, Path("page.html").read_text().partition("<body")[2]:
        assert "beyond reach" in text
        assert not re.search(r"\b(IoU|BPR|anchors)\b", re.sub(r"base64,[^\"]*", "", text))
    payload = json.loads(run("check", "data.json", config, "--json").stdout)
    assert payload["levels"][0] == {"stride": 8, "anchors": []}
    assert payload["before"]["mean_iou"] is payload["evidence"] is None


@pytest.mark.parametrize("path", ["yolov8.yaml", "exp.py"])
def test_what_needs_anchors_is_refused(path):
    config = ak.read_config(path)
    with pytest.raises(ak.ConfigError, match="anchor-free"):
        export_anchors(config, "rknn")
    with pytest.raises(ak.ConfigError, match=r"anchor-free|no list of anchors"):
        config.with_levels([ak.Level(stride, [[8, 8]]) for stride in config.strides])
    shown = run("inspect", path)
    assert (shown.exit_code, "anchor-free" in shown.stderr) == (2, True)


def test_only_an_ultralytics_yaml_is_tuned():
    shown = run("tune", "data.json", "yolov8s.yaml", "--hyp", "args.yaml", "-o", "m.yaml")
    assert "yolo train model=m.yaml data=DATA.yaml imgsz=640 pretrained=yolov8s.pt" in shown.stdout
    assert ak.check("data.json", "m.yaml", hyp="args.yaml").verdict == "keep"
    config = ak.read_config("exp.py")
    for call in lambda: ak.tune("data.json", config), lambda: ak.plan_edit(config, None):
        with pytest.raises(ak.ConfigError, match=r"anchor-free.*`plan`"):
            call()
