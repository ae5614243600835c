import pytest
from cli_support import run, run_json, write_voc
from configs_support import saved


@pytest.mark.parametrize(("resize", "height"), [([], 20), (["--resize", "stretch"], 40)])
def test_a_datasets_boxes_are_shown_at_the_input_size(tmp_path, resize, height):
    labels = write_voc(tmp_path / "voc", [(80, 40)], image_wh=(640, 320))
    found = run_json("inspect", labels, "--size", 320, *resize)
    assert (found["unit"], found["width"][0], found["height"][0]) == ("input_pixels", 40, height)
    assert "width (input px)" in run("inspect", labels, "--size", 320, *resize).stdout
    assert "needs --size" in run("inspect", labels, "--resize", "stretch").stderr


def test_model_strides_replace_what_the_layers_suggest(tmp_path):
    found = run_json("inspect", saved(tmp_path, "model.yaml"), "--model-strides", "16,32")
    assert [level["stride"] for level in found["levels"]] == [16, 32]
    refusal = run("inspect", tmp_path / "net.cfg", "--model-strides", "16,32").stderr
    assert "leave out --model-strides" in refusal
