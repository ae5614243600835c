import pytest
from cli_support import run, run_json, write_voc
from PIL import Image
from tuning_support import sizes

from anchorkit.cli.demo import write_demo


@pytest.fixture
def demo(tmp_path):
    return write_demo(tmp_path)


def test_check_tune_write_check(demo):
    _, model = demo
    original = model.read_bytes()
    assert run_json("check", *demo, status=1)["verdict"] == "change"
    proposed = run_json("tune", *demo)["levels"]
    assert model.read_bytes() == original

    result = run("tune", *demo, "--write")
    assert result.exit_code == 0
    for words in "model.yaml.bak", "--cfg", "need the old config", "will refit", "+  - [":
        assert words in result.stdout
    assert len(result.stdout.splitlines()) <= 27
    assert model.with_name("model.yaml.bak").read_bytes() == original
    assert run_json("inspect", model)["levels"] == proposed
    assert run_json("check", *demo)["verdict"] == "keep"


def test_keep_writes_nothing_unless_forced(demo, tmp_path):
    model, labels = demo[1], write_voc(tmp_path / "large", sizes(60, 100))
    original = model.read_bytes()
    assert (
        run_json("tune", labels, model, "--write")["levels"] == run_json("inspect", model)["levels"]
    )
    assert not model.with_name("model.yaml.bak").exists()
    run_json("tune", labels, model, "-o", tmp_path / "same.yaml")
    assert (tmp_path / "same.yaml").read_bytes() == original
    assert run_json("tune", labels, model, "--force", "--write")["verdict"] == "keep"
    assert model.read_bytes() != original


def test_keep_leaves_alone_a_mask_that_loses_no_box(shared, tmp_path):
    stock = shared / "configs" / "darknet" / "yolov4-tiny.cfg"
    labels = write_voc(tmp_path / "large", sizes(60, 200))
    assert run_json("tune", labels, stock, "-o", tmp_path / "same.cfg")["verdict"] == "keep"
    assert (tmp_path / "same.cfg").read_bytes() == stock.read_bytes()


def test_a_failed_report_leaves_the_config_as_it_was(demo, tmp_path):
    original = demo[1].read_bytes()
    (tmp_path / "folder.html").mkdir()
    assert run("tune", *demo, "--write", "--report", tmp_path / "folder.html").exit_code == 2
    assert demo[1].read_bytes() == original


def test_a_copy_never_replaces_what_is_no_config(demo):
    label = demo[0] / "000.xml"
    original = label.read_bytes()
    assert run("tune", *demo, "-o", label).exit_code == 2
    assert label.read_bytes() == original


def test_slips_in_the_arguments_are_named(demo):
    labels, model = demo
    assert "then CONFIG" in run("check", labels).stderr
    assert "DATA comes first" in run("tune", model, labels).stderr
    assert "is a config" in run("fit", model).stderr
    assert "--hyp does not go with a dataset" in run("inspect", labels, "--hyp", model).stderr


def test_a_hyp_file_that_overrides_the_anchors_is_the_first_step(demo, tmp_path):
    (tmp_path / "hyp.yaml").write_text("anchor_t: 4\nanchors: 3\n")
    assert "hyp.yaml:2" in run_json("tune", *demo, "--hyp", tmp_path / "hyp.yaml")["steps"][0]


def test_write_and_output_exclude_each_other(demo):
    result = run("tune", *demo, "--write", "-o", "other.yaml")
    assert (result.exit_code, result.stdout) == (2, "")


def test_inspect_tells_a_dataset_from_a_config(demo):
    labels, model = (run_json("inspect", path) for path in demo)
    assert (labels["format"], labels["images"], labels["problems"]) == ("voc", 300, [])
    assert (model["input_size"], model["classes"]) == ([640, 640], 4)
    assert model["levels"][0] == {"stride": 8, "anchors": [[10, 13], [16, 30], [33, 23]]}
    assert "crack" in run("inspect", demo[0]).stdout
    assert "116,90  156,198  373,326" in run("inspect", demo[1]).stdout


def test_the_demo_runs_every_step_and_overwrites_nothing(tmp_path):
    result = run("demo", tmp_path)
    assert result.exit_code == 0
    assert result.stdout.count("Verdict: change") == 2
    assert {"report.html", "tuned.yaml"} < {path.name for path in tmp_path.iterdir()}
    assert "not empty" in run("demo", tmp_path).stderr


def test_the_tables_come_with_verbose(demo):
    short, long = (run("check", *demo, *flags).stdout for flags in ([], ["-v"]))
    assert short.startswith("Verdict: change")
    assert "By class" in long
    assert "By class" not in short
    assert "You train from scratch" in run("check", *demo, "--from-scratch", "-v").stdout


def test_resizing_is_remembered(demo):
    run("tune", *demo, "--size", "640x192", "--resize", "stretch", "--write")
    again = run_json("check", *demo)
    assert (again["input_size"], again["resize"]) == ([640, 192], "stretch")


def test_advice_names_the_flags_of_tune_in_check(demo, tmp_path):
    labels = write_voc(tmp_path / "small", sizes(60, 14))
    assert "`tune` with --strides 8," in run("check", labels, demo[1], "--size", 320).stdout


def test_the_size_is_remembered_and_is_in_the_training_command(demo):
    assert " --img 320 " in run_json("tune", *demo, "--size", 320, "--write")["command"]
    assert run_json("check", *demo)["input_size"] == [320, 320]


@pytest.mark.parametrize(("n_classes", "flags"), [(5, []), (1, ["--classes-from-data"])])
def test_a_cfg_gets_the_classes_of_the_data(shared, tmp_path, n_classes, flags):
    text = (shared / "configs/darknet/yolov4-tiny.cfg").read_text()
    cfg = tmp_path / "net.cfg"
    cfg.write_text(text.replace("classes=80", "classes=2").replace("filters=255", "filters=21"))
    folders = [write_voc(tmp_path / str(i), sizes(12, 200, seed=i), chr(i)) for i in b"abcde"]
    run_json("tune", *folders[:n_classes], cfg, "--write", *flags)
    want = text.replace("classes=80", f"classes={n_classes}")
    assert cfg.read_text() == want.replace("filters=255", f"filters={3 * (5 + n_classes)}")


def test_a_plot_replaces_only_an_earlier_plot(demo, tmp_path):
    photo = tmp_path / "photo.png"
    Image.new("RGB", (8, 8)).save(photo)
    original = photo.read_bytes()
    assert "not replaced" in run("tune", *demo, "--plot", photo, "--write").stderr
    assert photo.read_bytes() == original
    for name in "a.png", "a.png", "a.svg", "a.svg":
        assert run("fit", demo[0], "--plot", tmp_path / name).exit_code == 0
