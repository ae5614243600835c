"""PaddleDetection, MMDetection and MMYOLO. The tests run the written configs to check them."""

import runpy

import pytest
import yaml
from configs_support import MMYOLO, PADDLE_BASE, TWO_LEVELS, codes, made_up, saved, tuned

from anchorkit.configs import Level, apply_edit, plan_edit, read_config
from anchorkit.detector.assigners import BestShape, Ratio
from anchorkit.errors import ConfigError

CHILD = "_base_ = ['./mmyolo.py', 'absent.py']\n"
OTHER = "[[(5, 5), (9, 9)], [(30, 30), (60, 60)]]"


@pytest.mark.parametrize(
    ("name", "size", "resize", "rule", "augmentation"),
    [
        (
            "paddle_child.yml",
            (128, 128),
            "stretch",
            BestShape(),
            "expand up to x2, input size 64 to 128",
        ),
        ("mmyolo_child.py", (128, 96), "letterbox", Ratio(3), "scale x0.75 to x1.2"),
        ("mmdet.py", (128, 128), "letterbox", BestShape(0.5), "scale x0.5 to x1"),
    ],
)
def test_reading(tmp_path, name, size, resize, rule, augmentation):
    config = read_config(saved(tmp_path, name))
    assert (config.levels, config.head.classes, config.problems) == (TWO_LEVELS, 2, ())
    assert (config.input_size, config.resize, config.detector.assigner) == (size, resize, rule)
    assert str(config.detector.preprocessing.augmentation) == augmentation


@pytest.mark.parametrize(
    "own",
    [
        "",
        "TrainReader:\n    batch_size: 2 # small",
        "YOLOv3Head: {iou_aware: true}\nTrainReader: {}\n",
        "YOLOv3Head:\n  anchors:\n  - [4, 6]\n  - [9, 8]\n  - [20, 30]\n  - - 50\n    - 40\n",
    ],
)
def test_paddle_overrides_in_the_named_file(tmp_path, own):
    path = saved(tmp_path, "top.yml", "_BASE_: [paddle.yml]\n" + own)
    top = yaml.safe_load(tuned(path, 3, size=256))
    assert (tmp_path / "paddle.yml").read_text() == PADDLE_BASE
    resize, pad, target = top["TrainReader"]["batch_transforms"]
    assert resize == {"BatchRandomResize": {"target_size": [128, 256], "keep_ratio": False}}
    assert pad == {"PadBox": {"num_max_boxes": 7}}
    for copy in (top["YOLOv3Head"], target["Gt2YoloTarget"]):
        assert copy["anchor_masks"] == [[3, 4, 5], [0, 1, 2]]
        assert copy["anchors"][0] == [25, 16]


def test_paddle_copies_that_disagree(tmp_path):
    path = saved(tmp_path, "paddle.yml", None, ("[9, 8]", "[9, 9]"))
    assert [(p.code, p.line) for p in read_config(path).problems] == [("copies_differ", 13)]
    assert "# fine" in tuned(path, 1)


def test_paddle_takes_whole_pixels(tmp_path):
    config = read_config(saved(tmp_path, "paddle.yml"))
    levels = config.with_levels([Level(8, [[0.2, 4.6]]), TWO_LEVELS[1]]).levels
    assert levels[0] == Level(8, [[1, 5]])


@pytest.mark.parametrize("name", ["paddle_child.yml", "mmyolo_child.py"])
def test_a_copy_in_another_folder_finds_its_bases(tmp_path, name):
    config = read_config(saved(tmp_path, name))
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "a/b")
    apply_edit(plan_edit(config, config.levels, output=tmp_path / "link" / name))
    assert read_config(tmp_path / "link" / name).levels == TWO_LEVELS


def test_base_files_are_never_written(tmp_path):
    config = read_config(saved(tmp_path, "paddle_child.yml"))
    with pytest.raises(ConfigError, match="inherits this file"):
        plan_edit(config, made_up(config), output=tmp_path / "paddle.yml")
    (tmp_path / "_base_").mkdir()
    base = read_config(saved(tmp_path / "_base_", "paddle.yml"))
    with pytest.raises(ConfigError, match="other configs inherit"):
        plan_edit(base, made_up(base))


def test_mmyolo_is_edited_at_its_variables(tmp_path):
    text = tuned(saved(tmp_path, "mmyolo.py"), 1, size=64)
    assert text == (
        MMYOLO.replace("(4, 6), (9, 8)", "(25, 16)")
        .replace("(20, 30), (50, 40)", "(49, 32)")
        .replace("priors=2", "priors=1")
        .replace("(128, 96)", "(64, 64)")
    )


@pytest.mark.parametrize(
    "own", ["", "model = dict(\n    bbox_head={'x': 1})  # mine", "model = dict()\n"]
)
def test_mmyolo_overrides_in_the_named_file(tmp_path, own):
    path = saved(tmp_path, "top.py", CHILD + own)
    tuned(path, 1, size=64)
    top = runpy.run_path(path)
    assert top["model"]["bbox_head"]["prior_generator"] == {"base_sizes": [[(25, 16)], [(49, 32)]]}
    assert top["model"]["bbox_head"]["head_module"] == {"num_base_priors": 1}
    mosaic, affine = top["train_dataloader"]["dataset"]["pipeline"]
    assert (mosaic["img_scale"], affine["border"]) == ((64, 64), (-32, -32))
    assert (tmp_path / "mmyolo.py").read_text("utf-8") == MMYOLO


@pytest.mark.parametrize(
    ("own", "first", "problems"),
    [
        (f"anchors = {OTHER}", 4, {"copies_differ"}),
        (f"_base_.model.bbox_head.prior_generator.base_sizes = {OTHER}", 5, set()),
        (f"_base_.model.bbox_head.update(prior_generator=dict(base_sizes={OTHER}))", 5, set()),
        (
            "model = _base_.model\nmodel.bbox_head.head_module.num_base_priors = 3",
            4,
            {"num_mismatch"},
        ),
        (
            "model = dict(bbox_head=dict(prior_generator=dict(base_sizes={{_base_.anchors}})))",
            4,
            set(),
        ),
    ],
)
def test_ways_to_inherit(tmp_path, own, first, problems):
    path = saved(tmp_path, "top.py", CHILD + own)
    config = read_config(path)
    assert (config.detector.anchors.wh_px[0, 0], codes(config)) == (first, problems)
    assert "absent.py" in config.assumptions[0]
    tuned(path, 3)
    tuned(path, 1)


@pytest.mark.parametrize(
    "statement",
    [
        "anchors = load()",
        "if True:\n    anchors = []",
        "anchors[0].reverse()",
        "anchors += more",
        "anchors[1] = [scaled(a) for a in anchors[1]]",
    ],
)
def test_a_config_is_never_run(tmp_path, statement):
    marker = tmp_path / "ran"
    code = f"open({str(marker)!r}, 'w')\n{statement}\nspread ="
    with pytest.raises(ConfigError, match=r"py:7: .* known only by running"):
        read_config(saved(tmp_path, "mmyolo.py", None, ("spread =", code)))
    assert not marker.exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yml", "_BASE_: [a.yml]", "inherits from itself"),
        ("a.py", "_base_ = 'a.py'", "inherits from itself"),
        ("a.yml", "_BASE_: [gone.yml]", r"a\.yml:1: the base file .* does not exist"),
        ("a.py", "_base_ = 'gone.py'", r"a\.py:1: the base file .* was not found"),
        ("a.yml", "architecture: YOLOv3\nPPYOLOEHead: {a: 1}", "anchor-free"),
        ("a.py", "model = dict(bbox_head=dict(type='FCOSHead'))", "anchor-free"),
        ("a.py", "model = dict(rpn=dict(a=dict(type='AnchorGenerator')))", "scales and ratios"),
        ("a.py", "model = dict(a=1\N{FULLWIDTH COMMA}b=2)", r"a\.py:1: not valid Python"),
    ],
)
def test_refusals(tmp_path, name, text, message):
    with pytest.raises(ConfigError, match=message):
        read_config(saved(tmp_path, name, text))
