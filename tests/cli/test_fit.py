import re

import numpy as np
import pytest
import yaml
from cli_support import run, run_json, write_voc
from fitting_support import cloud, iou_table


@pytest.fixture
def two_sizes(tmp_path):
    return write_voc(tmp_path / "voc", [(40, 20)] * 3 + [(200, 100)], image_wh=(1280, 640))


@pytest.mark.parametrize(
    ("options", "anchors"),
    [
        ([], [[20, 10], [100, 50]]),
        (["--resize", "stretch"], [[20, 20], [100, 100]]),
        (["--resize", "none"], [[40, 20], [200, 100]]),
        (["--size", "640x160"], [[10, 5], [50, 25]]),
    ],
)
def test_anchors_are_in_input_pixels(two_sizes, options, anchors):
    found = run_json("fit", two_sizes, "-k", 2, *options)
    assert (found["anchors"], found["shares"]) == (anchors, [0.75, 0.25])
    assert (found["mean_iou"], found["boxes"], found["problems"]) == (1, 4, [])


def test_what_is_printed_is_what_is_scored(tmp_path):
    wh = cloud(300).round(2) / 10
    text = run("fit", write_voc(tmp_path / "voc", wh)).stdout
    darknet = np.reshape(re.search("^anchors = (.*)", text, re.M)[1].split(","), (9, 2))
    yolov5 = yaml.safe_load(re.search(r"^anchors:\n(  - .*\n){3}", text, re.M)[0])["anchors"]
    assert np.array_equal(darknet.astype(float), np.reshape(yolov5, (9, 2)))
    assert f"Mean IoU {iou_table(wh, darknet).max(axis=1).mean():.4f}" in text
    for words in "letterboxed into 640x640", "letter_box=1", "--imgsz 640", "anchorkit tune":
        assert words in text
    assert "stride 32 is too coarse" in text


def test_well_placed_anchors_get_no_warning(two_sizes):
    assert run_json("fit", two_sizes, "-k", 2, "--strides", "8,16")["warnings"] == []


def test_lines_that_no_trainer_would_take_get_a_warning(two_sizes):
    empty_level, odd_size = run_json("fit", two_sizes, "-k", 2, "--size", 500)["warnings"]
    assert "stride 32" in empty_level
    assert "multiple" in odd_size


def test_one_level_also_gives_yolov2_cells(two_sizes):
    assert "0.625,0.3125,  3.125,1.5625" in run("fit", two_sizes, "-k2", "--strides", 32).stdout


def test_a_range_and_a_proof(tmp_path):
    found = run_json("fit", write_voc(tmp_path / "voc", cloud(60) / 2), "-k", "2-5", "--prove")
    assert [each["k"] for each in found["sweep"]] == [2, 3, 4, 5]
    assert found["anchors"] in [each["anchors"] for each in found["sweep"]]
    assert 0 <= found["upper_bound"] - found["mean_iou"] < 0.02


def test_problems_go_to_standard_error(tmp_path):
    result = run("fit", write_voc(tmp_path / "voc", [(9, 9), (20, 20), (0, 5)]), "-k", 1)
    assert result.exit_code == 0
    assert "2.xml" in result.stderr
    assert "2.xml" not in result.stdout


def test_fractions_without_images_name_both_ways_out(tmp_path):
    (tmp_path / "a.txt").write_text("0 0.5 0.5 0.25 0.5\n")
    refusal = run("fit", tmp_path, "-k", 1)
    assert refusal.exit_code == 2
    assert "--image-size" in refusal.stderr
    assert "--resize stretch" in refusal.stderr
    assert run_json("fit", tmp_path, "-k1", "--resize", "stretch")["anchors"] == [[160, 320]]
    assert run_json("fit", tmp_path, "-k1", "--image-size", "800x400")["anchors"] == [[160, 160]]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["-k", "0"], "k is 0"),
        (["-k", "-3"], "k is -3"),
        (["-k", "9-3"], "rising range"),
        (["-k", "3"], "only 2 distinct sizes"),
        (["--size", "big"], "--size is 'big'"),
        (["--strides", "8,0"], "--strides"),
        (["-k1", "--seed", "-1"], "seed is -1"),
        (["--report", "labels.xml"], "must end in .html"),
        (["--plot", "nowhere/a.png"], "no folder"),
        (["nowhere"], "nowhere"),
    ],
)
def test_bad_input_gets_one_message(two_sizes, options, words):
    result = run("fit", two_sizes, *options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.count("Error:") == 1
    assert words in result.stderr


@pytest.mark.slow
def test_voc_reaches_the_yolo9000_table(unpacked):
    images = unpacked("voc2007") / "VOC2007" / "ImageSets" / "Main" / "trainval.txt"
    nine, five = (run_json("fit", images, "--resize", "stretch", "-k", k) for k in (9, 5))
    assert nine["boxes"] == 15_662
    assert nine["mean_iou"] >= 0.6727
    assert five["mean_iou"] >= 0.6022
