import numpy as np
import pytest
from cli_support import run_json
from PIL import Image

import anchorkit as ak

HALVES = [[0, 0, 100, 100], [80, 0, 180, 100]]


def found(*rows):
    rows = np.reshape(rows, (-1, 6)).astype(float)
    return ak.Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int))


def merged(*parts, windows=HALVES):
    return [[*xyxy, round(score, 6), i] for i, score, xyxy in ak.merge_tiles(parts, windows).rows()]


def test_a_box_that_both_tiles_hold_is_given_once():
    both = found([82, 10, 96, 30, 0.7, 0]), found([3, 10, 16, 31, 0.9, 0], [3, 10, 16, 31, 0.5, 1])
    assert merged(*both) == [[83, 10, 96, 31, 0.9, 0], [83, 10, 96, 31, 0.5, 1]]


def test_a_box_that_stays_cut_is_trusted_less_but_not_at_the_images_edge():
    left = found([70, 10, 100, 30, 0.9, 0], [0, 70, 30, 100, 0.8, 0])
    assert merged(left, found()) == [[0, 70, 30, 100, 0.8, 0], [70, 10, 100, 30, 0.54, 0]]


def test_neighbours_stay_apart_and_a_small_box_inside_a_large_one_stays():
    left = found([60, 10, 100, 30, 0.9, 0], [60, 32, 100, 50, 0.8, 0], [84, 12, 90, 18, 0.5, 0])
    right = found([0, 10, 40, 30, 0.6, 0], [0, 32, 60, 50, 0.6, 0])
    assert [row[2] for row in merged(left, right)] == [120, 140, 90]


@pytest.mark.parametrize("seed", range(20))
def test_perfect_parts_give_the_boxes_back(seed):
    rng = np.random.default_rng(seed)
    windows = ak.Tiling((64, 48), 0.2).windows((300, 200))
    low = rng.uniform(0, [250, 150], (8, 2))
    boxes = np.hstack([low, np.minimum(low + rng.uniform(4, 150, (8, 2)), [300, 200])])
    parts = []
    for x1, y1, x2, y2 in windows:
        part = boxes.clip([x1, y1] * 2, [x2, y2] * 2) - [x1, y1] * 2
        is_seen = (part[:, 2:] > part[:, :2]).all(axis=1)
        parts.append(found(np.c_[part, rng.uniform(0.5, 1, 8), range(8)][is_seen]))
    result = ak.merge_tiles(parts, windows)
    best = [result.xyxy[result.class_id == i][0] for i in range(8)]
    np.testing.assert_allclose(best, boxes, atol=1)


def test_wrong_windows_are_refused():
    with pytest.raises(ak.AnchorkitError, match=r"expected \(1, 4\)"):
        ak.merge_tiles([found()], HALVES)


def test_a_tiling_checks_its_arguments():
    assert ak.Tiling(100, 0.2).windows((180, 100)).tolist() == HALVES
    with pytest.raises(ak.AnchorkitError, match="overlap"):
        ak.Tiling((100, 100), 20)


def test_eval_names_boxes_that_the_tiles_cut(tmp_path):
    """The model finds a white box only if it sees all of it."""

    def model(image):
        box = image.getbbox()
        return [[*box, 0.9, 0]] if box and min(box) > 0 and box[2] < image.width else []

    for i, (x1, x2) in enumerate([(10, 30)] * 4 + [(50, 150)] * 3):
        image = Image.new("L", (200, 100))
        image.paste(255, (x1, 20, x2, 60))
        image.save(tmp_path / f"{i}.png")
        (tmp_path / f"{i}.txt").write_text(f"0 {(x1 + x2) / 400} 0.4 {(x2 - x1) / 200} 0.4")
    assert ak.evaluate(tmp_path, model, tile=100, whole=False).misses["cut_by_tiles"] == 3
    assert ak.evaluate(tmp_path, model, tile=100).map == pytest.approx(1)
    assert "cut_by_tiles" not in ak.evaluate(tmp_path, model).misses
    with pytest.raises(ak.ModelError, match="needs the model"):
        ak.evaluate(tmp_path, [[]] * 7, tile=100)


def test_tiles_find_what_the_whole_image_is_too_large_for(shared, unpacked, tmp_path):
    pytest.importorskip("onnxruntime")
    photo = Image.open(sorted(unpacked("coco128val").rglob("*.jpg"))[1])
    photo.thumbnail((320, 320))
    large = Image.new("RGB", (1600, 320), "grey")
    large.paste(photo, (512, 0))
    photo.save(tmp_path / "photo.png")
    large.save(tmp_path / "large.png")

    def best(name, *flags):
        result = run_json("detect", shared / "trained/yolo11n_int8.onnx", tmp_path / name, *flags)
        return result["images"][0]["detections"][0]

    alone, tiled = best("photo.png"), best("large.png", "--tile", 320)
    assert tiled["name"] == alone["name"]
    np.testing.assert_allclose(tiled["xyxy"], np.add(alone["xyxy"], [512, 0] * 2), atol=12)


def test_a_perfect_detector_gives_one_whole_box_wherever_it_lies():
    rng, windows = np.random.default_rng(0), ak.Tiling((640, 640), 0.2).windows((1920, 1280))
    low, high = windows[:, [0, 1, 0, 1]], windows[:, [2, 3, 2, 3]]
    for wh in rng.uniform(10, 900, (200, 2)):
        xy = rng.uniform(0, (1920, 1280) - wh)
        box = np.hstack([xy, xy + wh])
        parts = [
            found([*part, rng.uniform(0.5, 1), 0]) if min(part[2:] - part[:2]) > 2 else found()
            for part in box.clip(low, high) - low
        ]
        assert ak.merge_tiles(parts, windows).xyxy == pytest.approx(box[None], abs=3)
