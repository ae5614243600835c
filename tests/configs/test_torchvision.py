"""`torchvision:NAME`, without torch. `test_real_torchvision.py` runs the lines."""

import subprocess
import sys

import lxml.html
import pytest
from cli_support import run, run_json, write_voc
from generator_support import GENERATORS, assert_matches_golden

import anchorkit as ak
from anchorkit.configs.trainers.torchvision import BUILDERS

RETINANET, SSD = "torchvision:retinanet_resnet50_fpn", "torchvision:ssd300_vgg16"


@pytest.mark.parametrize(
    ("builder", "golden"),
    [
        ("retinanet_resnet50_fpn", "torchvision_retinanet"),
        ("fasterrcnn_resnet50_fpn", "torchvision_rpn_fpn"),
        ("ssd300_vgg16", "torchvision_ssd300"),
        ("ssdlite320_mobilenet_v3_large", "torchvision_ssdlite320"),
    ],
)
def test_a_name_gives_the_golden_anchors_and_matches(builder, golden):
    assert_matches_golden(ak.read_config(f"torchvision:{builder}"), golden)


def test_other_anchors_stay_when_the_config_is_read_again():
    small = GENERATORS["torchvision_retinanet_untouched_box"]
    config = ak.read_config(
        ak.read_config(RETINANET, classes=3).with_levels(small.levels), size=400
    )
    assert (config.generator, config.input_size, config.classes) == (small, (666, 400), 3)
    assert_matches_golden(config, "torchvision_retinanet_untouched_box")


def test_a_name_needs_no_torch():
    program = f"import sys, anchorkit; anchorkit.read_config({SSD!r}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "numpy" in modules and "torch" not in modules


def test_inspect_shows_the_generator():
    found = run_json("inspect", "TorchVision:FasterRCNN_ResNet50_FPN", "--size", "600x1000")
    assert found["generator"]["sizes"] == [[32], [64], [128], [256], [512]]
    assert (found["input_size"], found["resize"]) == ([1000, 600], "short_side")


def test_a_mistyped_name_lists_the_right_ones():
    with pytest.raises(ak.ConfigError, match=f"Did you mean {RETINANET}\\?") as error:
        ak.read_config("torchvision:retinanet_resnet_fpn")
    assert all(name in str(error.value) for name in BUILDERS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "torchvision:fcos_resnet50_fpn"], "anchor-free"),
        (["inspect", "torchvision:"], "ssd300_vgg16"),
        (["inspect", SSD, "--size", "512"], "300x300, and takes no other; leave out --size"),
        (["inspect", RETINANET, "--resize", "stretch"], "resizing is short_side"),
        (["inspect", RETINANET, "--hyp", "hyp.yaml"], "takes no hyp file"),
        (["inspect", RETINANET, "--as", "c"], "only for YOLO models"),
        (["detect", "output.npy", "--config", SSD], "only for YOLO models"),
        (["check", RETINANET, "labels"], "DATA comes first"),
        # There is no such dataset, so these come before any work.
        (["tune", "labels", RETINANET, "--write"], "no config file to write"),
        (["tune", "labels", RETINANET, "-o", "model.py"], "no config file to write"),
    ],
)
def test_refusals(arguments, message):
    result = run(*arguments)
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.slow
def test_the_yolo_loss_refuses_a_generator():
    pytest.importorskip("torch")
    from anchorkit.nn import YoloLoss

    with pytest.raises(ak.ConfigError, match="only for YOLO models"):
        YoloLoss.from_config(ak.read_config(RETINANET), classes=3)


def test_a_torch_model_that_is_no_detector_is_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(ak.ConfigError, match="the Conv2d model: this holds no Faster R-CNN"):
        ak.read_config(torch.nn.Conv2d(3, 3, 1))


def test_the_lines_for_an_ssd_with_other_classes():
    config = ak.read_config(SSD, classes=4)
    assert config.origin.lines(config.detector, config.classes, False).splitlines()[4:] == [
        'model = ssd300_vgg16(weights="DEFAULT")',
        "# Checkpoints hold no anchors: run these lines before load_state_dict too.",
        "model.anchor_generator = DefaultBoxGenerator(",
        "    aspect_ratios=[[2], [2, 3], [2, 3], [2, 3], [2], [2]],",
        "    scales=[0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05],",
        "    steps=[8, 16, 32, 64, 100, 300],",
        ")",
        "num_classes = 5  # label 0 is the background",
        "channels = [block.in_channels for block in model.head.regression_head.module_list]",
        "new = SSDHead(channels, [4, 6, 6, 6, 4, 4], num_classes)",
        "model.head.classification_head = new.classification_head",
    ]


@pytest.fixture(scope="module")
def text_lines(tmp_path_factory):
    sizes = [(80 + 3 * i, 8 + i % 7) for i in range(60)]
    return write_voc(tmp_path_factory.mktemp("torchvision") / "labels", sizes)


@pytest.mark.slow
def test_tune_gives_the_same_lines_everywhere(text_lines, tmp_path):
    arguments = "tune", text_lines, RETINANET, "--size", "600", "--classes-from-data"
    found = run_json(*arguments)
    lines = found["lines"]
    assert (found["verdict"], found["written"], found["command"]) == ("change", None, None)
    assert "min_size=(600,), max_size=1000" in lines and "num_classes = 2 " in lines
    assert lines == ak.tune(text_lines, RETINANET, size=600, classes_from_data=True).lines

    shown = run(*arguments, "--report", tmp_path / "report.html").stdout
    page = lxml.html.parse(tmp_path / "report.html").getroot().text_content()
    for text in (shown, page):
        assert lines.strip() in text and "--write" not in text
    assert "checkpoint holds no anchors" in " ".join(found["steps"])


def test_check_and_plan_never_ask_to_write(text_lines):
    checked = run("check", text_lines, RETINANET)
    assert checked.exit_code == 1 and "lines to paste" in " ".join(checked.stdout.split())
    planned = run("plan", text_lines, RETINANET, "--max-cost", "0.5")
    assert planned.exit_code == 0
    assert "--write" not in checked.stdout + planned.stdout
