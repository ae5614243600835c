"""Each cause is found where it was planted, geometry nowhere else, and the advice holds."""

import numpy as np
import pytest
from cli_support import run_json
from evaluation_support import SIDE, as_boxes, as_found, causes, scene, write_coco
from models_support import write_yaml

import anchorkit as ak

BOXES = scene()
DATA = as_boxes(BOXES)
SOME = np.arange(len(BOXES)) % 10 == 0


def test_a_low_score_and_the_confidence_that_mends_it():
    found = as_found(BOXES, np.where(SOME, 0.125, 0.9))
    scores = ak.evaluate(DATA, found)
    assert causes(scores) == {"low_score": 64}
    assert "`conf_thresh=0.12` raises F1 from 94.7% to 100.0%" in scores.advice[0]
    assert not scores.misses.keys() & {"lost_in_nms", "over_limit", "out_of_reach"}


def test_another_class():
    found = BOXES.copy()
    found[SOME, 1] = (found[SOME, 1] + 1) % 3
    scores = ak.evaluate(DATA, as_found(found))
    assert causes(scores) == {"wrong_class": 64}
    assert scores.false_detections["wrong_class"] == 64


def test_one_class_that_is_taken_for_the_next_is_no_shift_of_ids():
    boxes = BOXES * [1, 0, 1, 1, 1, 1]
    found = boxes + np.array([0, 1, 0, 0, 0, 0])
    assert causes(ak.evaluate(as_boxes(boxes), as_found(found))) == {"wrong_class": 640}


def test_a_poor_box():
    found = BOXES.copy()
    found[SOME, 4] *= 0.3
    assert causes(ak.evaluate(DATA, as_found(found))) == {"poor_box": 64}


def test_not_seen():
    scores = ak.evaluate(DATA, as_found(BOXES[~SOME]))
    assert causes(scores) == {"not_seen": 64}
    assert scores.missed["not_seen"].tolist() == np.flatnonzero(SOME).tolist()
    assert "Nothing points to geometry for 64" in scores.advice[-1]


@pytest.mark.parametrize(("size", "edge_px"), [(SIDE, 16), (SIDE // 2, 8)])
def test_too_small(size, edge_px):
    is_small = BOXES[:, 4] < 16
    scores = ak.evaluate(DATA, as_found(BOXES[~is_small & ~SOME]), size=size)
    assert causes(scores) == {"too_small": is_small.sum(), "not_seen": (SOME & ~is_small).sum()}
    assert f"0% under {edge_px} px" in scores.advice[0] and "plan" in scores.advice[0]


def test_a_class_of_only_tiny_boxes_is_too_small():
    boxes = BOXES.copy()
    boxes[:, 1] = boxes[:, 4] < 8
    scores = ak.evaluate(as_boxes(boxes), as_found(boxes[boxes[:, 1] == 0]))
    assert causes(scores) == {"too_small": boxes[:, 1].sum()}


@pytest.mark.parametrize("n_images", [1, 4, 40])
def test_misses_that_have_nothing_to_do_with_size_are_not_blamed_on_it(n_images):
    for seed in range(12):
        boxes, rng = scene(n_images, (3, 70), seed), np.random.default_rng(100 + seed)
        found = boxes[rng.random(len(boxes)) < rng.uniform(0.05, 0.95)]
        assert not ak.evaluate(as_boxes(boxes), as_found(found, 0.9, n_images)).misses["too_small"]


def test_a_weak_class_that_happens_to_be_small_is_not_blamed_on_size():
    boxes, luck = BOXES.copy(), np.random.default_rng(1).random((2, len(BOXES)))
    boxes[:, 1] = luck[0] < np.where(boxes[:, 4] < 16, 0.85, 0.05)
    scores = ak.evaluate(as_boxes(boxes), as_found(boxes[luck[1] > 0.1 + 0.8 * boxes[:, 1]]))
    assert scores.by_size[0].recall < 0.4 < 0.8 < scores.by_size[-1].recall
    assert not scores.misses["too_small"]


def on_board(tmp_path, boxes, found, **options):
    """Scores `found` as the decoded rows that a board saved. The anchors reach 236x476 px."""
    (tmp_path / "out").mkdir(exist_ok=True)
    for image in range(int(boxes[:, 0].max()) + 1):
        own, rows = found[found[:, 0] == image], np.zeros((1, 6000, 8), np.float32)
        rows[0, : len(own), :4] = np.hstack([own[:, 2:4] + own[:, 4:] / 2, own[:, 4:]])
        rows[0, : len(own), 4] = np.linspace(0.9, 0.8, len(own))
        rows[0, np.arange(len(own)), 5 + own[:, 1].astype(int)] = 1
        np.savez(tmp_path / "out" / f"{100 + image:06}.npz", rows)
    data, config = (
        write_coco(tmp_path / "val.json", boxes),
        write_yaml(tmp_path / "m.yaml", classes=3),
    )
    return ak.evaluate(data, tmp_path / "out", config=config, size=SIDE, **options)


def test_lost_in_nms_and_the_threshold_that_mends_it(tmp_path):
    boxes = scene(2, (60, 60))
    boxes = np.vstack([boxes, boxes[:5] + np.array([0, 0, 8, 0, 0, 0])])  # an IoU of 0.76
    scores = on_board(tmp_path, boxes, boxes)
    assert causes(scores) == {"lost_in_nms": 5}
    assert "`nms_thresh=0.8` raises F1 from 92.8% to 100.0%" in scores.advice[0]
    assert on_board(tmp_path, boxes, boxes, nms_thresh=0.8).recall == 1
    # A neighbour's own box is no sign that this one was seen.
    assert causes(on_board(tmp_path, boxes, boxes[:-5])) == {"not_seen": 5}


def test_over_the_limit_and_the_limit_that_mends_it(tmp_path):
    boxes = np.array([[0, 0, x, y, 12, 12] for x in range(0, 320, 16) for y in range(0, 320, 16)])
    scores = on_board(tmp_path, boxes, boxes)
    assert causes(scores) == {"over_limit": 100}
    assert "`max_det=400` raises F1 from 85.7% to 100.0%" in scores.advice[0]
    assert on_board(tmp_path, boxes, boxes, max_det=400).map == 1


def test_beyond_reach_but_only_if_such_boxes_are_missed_more(tmp_path):
    usual = scene(2, (30, 60))
    long = np.array([[i % 2, 0, 0, 30 * i, 310, 20] for i in range(8)])
    boxes = np.vstack([usual, long])
    scores = on_board(tmp_path, boxes, usual)
    assert causes(scores) == {"out_of_reach": 8}
    assert "tune" in scores.advice[0]
    assert causes(on_board(tmp_path, boxes, boxes[::2])) == {"not_seen": 20}


def test_whole_images_that_fail_at_random_are_not_blamed_on_size():
    for seed in range(20):
        boxes, rng = scene(20), np.random.default_rng(seed)
        image = boxes[:, 0].astype(int)
        boxes[:, 4:] = np.exp(rng.uniform(1.8, 4.2, 20)[image] + rng.normal(0, 0.1, 320))[:, None]
        found = as_found(boxes[rng.random(20)[image] > 0.3], 0.9, 20)
        assert not ak.evaluate(as_boxes(boxes), found).misses["too_small"]


def test_large_boxes_that_are_missed_are_named_and_not_put_down_to_the_labels():
    found = as_found(BOXES[BOXES[:, 4] < 32])
    scores = ak.evaluate(DATA, found, against=as_found(BOXES))
    assert "recall is 100% under 32 px, and 0% above" in scores.advice[-1]
    assert "100% under 32 px, and 0% above" in scores.difference.where["size"]


def test_a_damaged_file_of_outputs_leaves_out_its_image_and_can_fail_the_gate(tmp_path):
    boxes = scene(4, (30, 60))
    on_board(tmp_path, boxes, boxes)
    (tmp_path / "out/000102.npz").write_bytes(b"PK")
    words = "eval", tmp_path / "val.json", tmp_path / "out", "--config", tmp_path / "m.yaml"
    found = run_json(*words, "--size", SIDE, "--min-map", 0.5, status=1)
    assert (found["map"], found["images"]) == (1, 3)
