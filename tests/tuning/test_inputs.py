"""`check` and `tune` take what the command takes."""

import json

import pytest
from cli_support import run, run_json
from tuning_support import STOCK

import anchorkit as ak
from anchorkit.cli.demo import write_demo


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("demo"))


def test_every_kind_of_argument_gives_the_commands_result(demo):
    labels, model = demo
    want = run_json("tune", *demo, "--size", 320, "--classes", "crack")
    head = ak.Head("v5", anchors=STOCK, strides=[8, 16, 32], classes=4)
    trained = ak.Model(path=model, format="onnx", head=head, strides=(8, 16, 32), classes=4)
    datasets = labels, str(labels), [labels], ak.read_boxes(labels)
    for data, config in zip(datasets, (model, head, trained, ak.read_config(model)), strict=True):
        result = ak.tune(data, config, size=320, classes=["crack"])
        assert (len(result.boxes), result.config.input_size) == (want["boxes"], (320, 320))
        assert [x.anchors.tolist() for x in result.levels] == [x["anchors"] for x in want["levels"]]


def test_a_config_keeps_its_changes_and_earlier_options(demo, tmp_path):
    (tmp_path / "hyp.yaml").write_text("anchor_t: 3\n")
    config = ak.read_config(demo[1], hyp=tmp_path / "hyp.yaml", classes=7)
    halved = tuple(ak.Level(level.stride, level.anchors / 2) for level in config.levels)
    again = ak.read_config(config.with_levels(halved), size=320)
    assert (again.levels, again.input_size, again.head.classes) == (halved, (320, 320), 7)
    assert again.detector.assigner.anchor_t == 3


def test_a_number_of_classes_is_the_models(demo):
    result = ak.check(*demo, classes=2)
    assert (result.config.classes, len(result.boxes.class_names)) == (2, 4)


def test_errors_name_arguments_in_python_and_flags_in_the_command(demo):
    assert "--free-counts cannot" in run("tune", *demo, "--free-counts").stderr
    assert "--size is 'big'" in run("check", *demo, "--size", "big").stderr
    with pytest.raises(ak.AnchorkitError, match=r"^size is 'big'"):
        ak.check(*demo, size="big")
    with pytest.raises(ak.AnchorkitError, match="DATA comes first"):
        ak.check(demo[1], demo[0])
    with pytest.raises(TypeError, match="imgsz"):
        ak.check(*demo, imgsz=320)


@pytest.mark.parametrize("arguments", [["nowhere.yaml"], ["model.yaml", "--no-such-flag"]])
def test_with_json_an_error_is_json_too(demo, arguments):
    result = run("check", demo[0], *arguments, "--json")
    message = json.loads(result.stdout)["error"]
    assert (result.exit_code, arguments[-1] in message, message in result.stderr) == (2, True, True)


def test_a_report_is_saved_only_under_a_fitting_name(demo, tmp_path):
    result = ak.check(*demo)
    ak.save_report(result, tmp_path / "page.html")
    assert "Verdict: change" in (tmp_path / "page.html").read_text("utf-8")
    for path in demo[1], tmp_path / "no" / "page.html":
        with pytest.raises(ak.AnchorkitError, match=path.name):
            ak.save_report(result, path)
