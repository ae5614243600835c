"""Two models on the same images, and real models."""

import numpy as np
import pytest
from cli_support import run, run_json
from evaluation_support import as_boxes, as_found, scene

import anchorkit as ak
from anchorkit.evaluation import measure, read_truth
from anchorkit.inference.predictors import open_predictor

BOXES = scene()
DATA = as_boxes(BOXES)
SCORES = np.random.default_rng(1).uniform(0.3, 1, len(BOXES))
GOOD = as_found(BOXES, SCORES)


@pytest.mark.parametrize("n_images", [1, 40])
def test_a_model_against_itself_differs_by_0(n_images):
    boxes = scene(n_images)
    found = as_found(boxes[::3], n_images=n_images)
    difference = ak.evaluate(as_boxes(boxes), found, against=found).difference
    assert (difference.map, difference.low, difference.high, difference.where) == (0, 0, 0, {})


def shifted(share):
    return as_found(BOXES + share * BOXES[:, 4:5] * [0, 0, 1, 0, 0, 0], SCORES)


def without(is_lost):
    return as_found(BOXES[~is_lost], SCORES[~is_lost])


@pytest.mark.parametrize(
    ("where", "worse"),
    [
        (["small_boxes"], without(BOXES[:, 4] < 12)),
        (["class"], without((BOXES[:, 1] == 1) & (SCORES < 0.8))),
        (["coordinates"], shifted(0.15)),
        (["coordinates"], shifted(0.5)),
        (["scores"], as_found(BOXES[SCORES > 0.83], 1.66)),
        ([], without(SCORES < 0.5)),
    ],
)
def test_the_loss_is_found_where_it_was_planted(where, worse):
    difference = ak.evaluate(DATA, worse, against=GOOD).difference
    assert difference.low <= difference.map <= difference.high < 0
    assert list(difference.where) == where
    mirrored = ak.evaluate(DATA, GOOD, against=worse).difference
    assert (mirrored.map, mirrored.where) == (-difference.map, difference.where)


def test_lower_scores_are_named_though_map_is_the_same():
    difference = ak.evaluate(DATA, as_found(BOXES, SCORES / 3), against=GOOD).difference
    assert (difference.map, list(difference.where)) == (0, ["scores"])


def test_the_interval_is_as_wide_as_the_binomial_one():
    boxes = scene(400, classes=1)[::16]
    is_found = np.random.default_rng(0).random(400) < 0.5
    worse, good = as_found(boxes[is_found], n_images=400), as_found(boxes, n_images=400)
    difference = ak.evaluate(as_boxes(boxes), worse, against=good).difference
    assert difference.high - difference.map == pytest.approx(1.96 * 0.5 / 20, rel=0.25)


@pytest.fixture
def coco128(shared):
    pytest.importorskip("onnxruntime")
    return shared / "data" / "coco128val.tar.gz"


@pytest.mark.slow
def test_the_broken_int8_export_is_found_and_its_cause_named(coco128, shared):
    broken, sound = (shared / "trained" / f"{n}_int8.onnx" for n in ("yolov8n_static", "yolo11n"))
    scores = run_json("eval", coco128, broken, "--against", sound)
    difference = scores["difference"]
    assert (scores["map"], difference["other_map"]) == pytest.approx((0.108, 0.338), abs=0.007)
    assert difference["high"] < 0 and "quantised" in difference["where"]["scores"]
    assert scores["held_out"] is False


@pytest.mark.slow
def test_several_sizes_are_measured_on_one_sample(coco128, shared):
    model = open_predictor(shared / "trained" / "yolo11n_int8.onnx")
    full, small = measure(read_truth(coco128), [model, model.at_size(128)], max_images=16)
    assert full.n_images == small.n_images == 16
    assert full.map > small.map > 0


def test_a_checkpoint_gets_its_export_command(coco128, shared):
    result = run("eval", coco128, shared / "trained" / "yolov8n.pt")
    assert result.exit_code == 2 and "yolo export" in result.stderr
