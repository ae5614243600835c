"""mAP against pycocotools and by hand, and the command round it."""

import tarfile

import numpy as np
import pytest
from cli_support import run, run_json
from evaluation_support import (
    SIDE,
    as_boxes,
    as_found,
    causes,
    codes,
    messy,
    results,
    scene,
    write_coco,
    write_json,
)
from PIL import Image

import anchorkit as ak

# From pycocotools 2.0.11: mAP, mAP50, and the right and the false detections at 0.25.
PYCOCOTOOLS = {
    0: (0.26629684132901327, 0.45150801271055646, 119, 318),
    1: (0.2594030829419147, 0.5330693699111368, 120, 326),
    2: (0.2492538194835808, 0.4928988835297001, 116, 321),
}


@pytest.mark.parametrize("seed", PYCOCOTOOLS)
def test_equals_pycocotools(seed, tmp_path):
    truth, found = messy(seed)
    data, model = write_coco(tmp_path / "val.json", **truth), write_json(tmp_path / "r.json", found)
    mean_ap, map50, right, false = PYCOCOTOOLS[seed]
    for size in None, 213:
        scores = ak.evaluate(data, model, size=size)
        assert (scores.map, scores.map50) == pytest.approx((mean_ap, map50), abs=1e-9)
        assert (scores.recall, scores.precision) == (right / 140, right / (right + false))
        assert sum(scores.misses.values()) == 140 - right
        assert sum(scores.false_detections.values()) == false


def test_sizes_are_in_input_pixels_and_each_box_has_one():
    boxes = scene(1)[:4]
    boxes[:, 4:] = [[16], [32], [32], [70]]
    scores = ak.evaluate(as_boxes(boxes), as_found(boxes[1:], n_images=1), size=SIDE // 2)
    rows = [(size.name, size.boxes, size.recall, size.ap) for size in scores.by_size]
    assert rows == [("8-16", 1, 0, 0), ("16-32", 2, 1, 1), ("32-64", 1, 1, 1)]


def test_an_image_without_boxes_counts(tmp_path):
    boxes = scene(1)[:1]
    data = write_coco(tmp_path / "val.json", boxes, image_ids=[0, 1])
    stray = boxes + np.array([1, 0, 0, 0, 0, 0])
    scores = ak.evaluate(data, as_found(np.vstack([boxes, stray]), [0.8, 0.9], n_images=2))
    assert (scores.images, scores.map, scores.precision) == (2, 0.5, 0.5)


@pytest.mark.parametrize(("found", "precision"), [([0], 1), ([0, 1], 1), ([0, 2], 0.5)])
def test_a_difficult_box_is_neither_right_nor_wrong_and_no_crowd(found, precision, tmp_path):
    corners = [(0, 0, 50, 50), (100, 100, 200, 200), (120, 120, 140, 140)]
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    objects = "".join(
        f"<object><name>a</name><difficult>{i}</difficult>{box.format(*corners[i])}</object>"
        for i in (0, 1)
    )
    size = "<size><width>300</width><height>300</height></size>"
    (tmp_path / "1.xml").write_text(f"<annotation>{size}{objects}</annotation>")
    scores = ak.evaluate(tmp_path, [[[*corners[i], 0.5 + i / 10, 0] for i in found]])
    assert (scores.boxes, scores.recall) == (1, 1)
    assert scores.precision == scores.map50 == precision


def test_a_dense_image_is_not_cut_without_a_word():
    boxes = np.array([[0, 0, x, y, 12, 12] for x in range(0, 320, 16) for y in range(0, 320, 16)])
    data, found = as_boxes(boxes), as_found(boxes, n_images=1)
    whole = ak.evaluate(data, found)
    assert whole.map == 1
    assert "pycocotools takes only 100" in " ".join(whole.assumptions)
    assert "detections_capped" in codes(ak.evaluate(data, [found[0][:100]]))
    assert causes(ak.evaluate(data, found, max_det=150)) == {"over_limit": 250}


def test_chosen_classes_are_scored_alone():
    boxes = scene()
    scores = ak.evaluate(as_boxes(boxes), as_found(boxes), classes="bee")
    assert [each.name for each in scores.by_class] == ["bee"]
    assert scores.precision == scores.map == 1


@pytest.fixture
def pictures(tmp_path):
    """Each image's red value is its number."""
    boxes, folder = scene(4), tmp_path / "val"
    folder.mkdir()
    for i in range(4):
        Image.new("RGB", (SIDE, SIDE), (i, 0, 0)).save(folder / f"{100 + i:06}.png")
    write_coco(folder / "labels.json", boxes)
    return folder, lambda image: as_found(boxes)[image.getpixel((0, 0))[0]]


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: rows.tolist(),
        lambda rows: ak.Detections(rows[:, :4], rows[:, 4], rows[:, 5]),
        lambda rows: {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5] + 1},
    ],
)
def test_a_function_is_a_model(form, pictures):
    folder, model = pictures
    assert ak.evaluate(folder, lambda image: form(model(image))).map == 1


@pytest.mark.parametrize("wrong", [None, "box", [[1, 2, 3, 4]], [[9, 9, 1, 1, 0.5, 0]], {}])
def test_a_function_that_gives_something_else_is_told_so(wrong, pictures):
    with pytest.raises(ak.ModelError, match="x1, y1, x2, y2"):
        ak.evaluate(pictures[0], lambda image: wrong)


def test_bad_images_are_named_and_left_out_also_in_an_archive(pictures, tmp_path):
    folder, model = pictures
    (folder / "000101.png").write_bytes(b"not an image")
    (folder / "000102.png").unlink()
    with tarfile.open(tmp_path / "data.tar.gz", "w:gz") as archive:
        archive.add(folder, "val")
    calls = []
    scores = ak.evaluate(tmp_path / "data.tar.gz", model, progress=lambda *n: calls.append(n))
    assert (scores.images, scores.map, calls[-1]) == (2, 1, (4, 4))
    assert "000101.png" in str(scores.problems) and "000102.png" in str(scores.problems)
    assert "BytesIO" not in str(scores.problems)


def test_the_report_shows_missed_boxes(pictures, tmp_path):
    folder, model = pictures
    scores = ak.evaluate(folder, lambda image: model(image)[1:])
    ak.save_report(scores, tmp_path / "page.html", thumbnails=True)
    page = (tmp_path / "page.html").read_text()
    assert "Recall against box size" in page and "Missed: not seen" in page
    assert page.count("image/jpeg") == 4


@pytest.fixture
def files(tmp_path):
    boxes = scene()
    data = write_coco(tmp_path / "val.json", boxes)
    return data, write_json(tmp_path / "r.json", results(boxes[::2]))


def test_the_command_leads_with_the_result_on_one_screen(files):
    result = run("eval", *files)
    assert result.exit_code == 0
    assert result.stdout.startswith("mAP ") and len(result.stdout.splitlines()) <= 30
    payload = run_json("eval", *files)
    assert payload.keys() >= {"map", "map50", "by_size", "by_class", "misses", "advice", "problems"}
    assert payload["recall"] == 0.5


def test_only_min_map_gives_status_1(files):
    assert run("eval", *files, "--min-map", 0.4).exit_code == 0
    assert run_json("eval", *files, "--min-map", 0.6, status=1)["map"] < 0.6
    for wrong in ("--min-map", 40), ("--min-map", "nan"), ("--nms", 0.5), ("--conf", "nan"):
        assert run("eval", *files, *wrong).exit_code == 2


def test_no_detection_at_all_scores_0_and_says_so(files, tmp_path):
    payload = run_json("eval", files[0], write_json(tmp_path / "none.json", []))
    assert payload["map"] == 0
    assert {problem["code"] for problem in payload["problems"]} == {"no_predictions"}


def test_thumbnails_without_a_report_are_refused_before_the_model_is_opened(files):
    assert "--report" in run("eval", files[0], "absent.onnx", "--thumbnails").stderr
