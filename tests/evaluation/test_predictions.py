"""Files of predictions give the right score or name the cause, never a quiet 0."""

import numpy as np
import pytest
from evaluation_support import (
    NAMES,
    as_found,
    codes,
    results,
    scene,
    write_coco,
    write_json,
    write_yolo,
)

import anchorkit as ak

COCO_91 = [i for i in range(1, 91) if i not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
NUMBERINGS = {"from 0": range(80), "from 1": range(1, 81), "91": COCO_91}
BOXES = scene(8)


@pytest.fixture
def data(tmp_path):
    return write_coco(tmp_path / "val.json", BOXES)


@pytest.fixture
def score(data, tmp_path):
    return lambda found, **more: ak.evaluate(data, write_json(tmp_path / "r.json", found), **more)


@pytest.mark.parametrize("ours", NUMBERINGS)
@pytest.mark.parametrize("theirs", NUMBERINGS)
def test_any_numbering_of_classes_gives_the_right_score(ours, theirs, tmp_path):
    boxes, names = scene(8, classes=80), [f"kind {i}" for i in range(80)]
    boxes[::2, 1] = 0  # as with COCO's people, most boxes have an id that shifts agree on
    data = write_coco(tmp_path / "val.json", boxes, NUMBERINGS[ours], names=names)
    found = results(boxes, category_ids=NUMBERINGS[theirs])
    scores = ak.evaluate(data, write_json(tmp_path / "r.json", found))
    assert scores.map == 1
    assert ("boxes show it" in " ".join(scores.assumptions)) == (ours != theirs)


def test_roboflows_heading_is_no_class(tmp_path):
    boxes = BOXES * [1, 0, 1, 1, 1, 1]
    data = write_coco(tmp_path / "val.json", boxes, (1, 0), names=("ant", "insects"))
    assert ak.evaluate(data, write_yolo(tmp_path / "run", boxes, 0.9)).map == 1


def test_another_order_of_classes_is_named_and_names_mend_it(score, tmp_path):
    found = results(BOXES, category_ids=(3, 2, 1))
    (problem,) = score(found).problems
    assert problem.code == "class_ids_differ" and "id 3 on ant" in problem.message
    (tmp_path / "names.txt").write_text("Cat\nbee\nant\n")
    assert score(found, names=tmp_path / "names.txt").map == 1
    assert score([{**r, "category_name": NAMES[3 - r["category_id"]]} for r in found]).map == 1


def test_names_that_do_not_match(score, tmp_path):
    def named(*names):
        (tmp_path / "names.txt").write_text("\n".join(names))
        return score(results(BOXES, category_ids=(0, 1, 2)), names=tmp_path / "names.txt")

    typo, lacking = named("ant", "bees", "cat"), named("ant", "bee", "dog", "eel")
    assert codes(typo) == codes(lacking) == ["class_names_differ"]
    assert (typo.map, lacking.map) == pytest.approx((1, 2 / 3))
    with pytest.raises(ak.AnchorkitError, match="no class named ant, bee and cat"):
        named("car", "bus")


@pytest.mark.parametrize(
    "key",
    [
        lambda i: {"image_id": 100 + i},
        lambda i: {"image_id": f"{100 + i:06}"},
        lambda i: {"image_id": 7 - i, "file_name": f"C:\\data\\{100 + i:06}.JPG"},
        lambda i: {"image_id": float(i)},
    ],
)
def test_images_are_found_by_id_stem_or_file(key, score):
    assert score([{**row, **key(row["image_id"])} for row in results(BOXES)]).map == 1


def test_stems_that_are_one_above_the_ids(tmp_path):
    data = write_coco(tmp_path / "val.json", BOXES, image_ids=range(99, 107))
    for image_ids in range(100, 108), range(99, 107):
        found = write_json(tmp_path / "r.json", results(BOXES, image_ids=image_ids))
        assert ak.evaluate(data, found).map == 1


def test_image_ids_that_are_shifted_by_one_are_named(score):
    assert "may be shifted" in str(score(results(BOXES, image_ids=range(1, 9))).problems)


def test_predictions_for_other_images(score):
    with pytest.raises(ak.AnchorkitError, match="such as 500"):
        score(results(BOXES, image_ids=range(500, 508)))
    scores = score(results(BOXES) + results(BOXES[:1], image_ids=[500]))
    assert (scores.map, codes(scores)) == (1, ["unknown_image"])


def test_boxes_in_another_form_are_named(score):
    corners = np.hstack([BOXES[:, :4], BOXES[:, 2:4] + BOXES[:, 4:]])
    assert "corners" in str(score(results(corners)).problems)
    assert "fractions" in str(score(results(BOXES / [1, 1, 320, 320, 320, 320])).problems)


def test_a_bad_detection_is_dropped_and_mostly_bad_ones_are_refused(score, data):
    good = results(BOXES)
    faults = {"score": float("nan"), "bbox": [1, 2, -3, 4], "category_id": "ant"}
    bad = [{**good[0], key: value} for key, value in faults.items()]
    scores = score(good + bad)
    assert (scores.map, codes(scores)) == (1, ["bad_row"] * 3)
    for content in bad, {"a": 1}, [1, 2], [{**good[0], "bbox": [1, 2, 3, 4, 5]}]:
        with pytest.raises(ak.AnchorkitError, match=r"r\.json"):
            score(content)
    with pytest.raises(ak.AnchorkitError, match="COCO's results"):
        ak.evaluate(data, data)


def test_a_folder_of_yolo_text(data, tmp_path):
    folder = write_yolo(tmp_path / "run" / "labels", BOXES, 0.9)
    (folder / "classes.txt").write_text("ant\nbee\ncat\n")
    with (folder / "000100.txt").open("a") as file:
        file.write("0 0.5 0.5 oops 0.1 0.9\n")
    scores = ak.evaluate(data, folder.parent)
    assert scores.map == 1
    assert [(problem.code, problem.line) for problem in scores.problems] == [("bad_row", 17)]
    with pytest.raises(ak.AnchorkitError, match="save_conf"):
        ak.evaluate(data, write_yolo(tmp_path / "plain", BOXES))


def test_corners_are_named_though_large_boxes_still_overlap(tmp_path):
    boxes = np.array([[image, 0, 30, 30, 280, 280] for image in range(8)])
    data, corners = write_coco(tmp_path / "val.json", boxes), boxes + np.array([0, 0, 0, 0, 30, 30])
    assert codes(ak.evaluate(data, write_json(tmp_path / "r.json", results(boxes)))) == []
    scores = ak.evaluate(data, write_json(tmp_path / "r.json", results(corners)))
    assert scores.map50 == 1 and "corners" in str(scores.problems)


@pytest.mark.parametrize("scale", [0.8, 1.25])
def test_pixels_of_the_input_are_named_though_some_boxes_overlap(scale, score):
    scaled = BOXES * [1, 1, scale, scale, scale, scale]
    scores = score(results(scaled) + results(BOXES[BOXES[:, 2] + BOXES[:, 3] < 100], 0.5))
    assert scores.recall > 0.1 and "pixels of the input" in str(scores.problems)


def test_two_rare_classes_that_are_swapped_are_named(tmp_path):
    boxes = BOXES.copy()
    boxes[:, 1] = np.resize([0, *[1] * 14, 2], len(boxes))
    found = write_json(tmp_path / "r.json", results(boxes, category_ids=(3, 2, 1)))
    assert codes(ak.evaluate(write_coco(tmp_path / "val.json", boxes), found)) == [
        "class_ids_differ"
    ]


def test_one_wrong_class_is_no_other_order(score):
    assert "class_ids_differ" not in codes(score(results(BOXES[:1], category_ids=(2, 3, 1))))


def test_ids_that_the_dataset_lacks_are_mentioned(score):
    scores = score(results(BOXES) + results(BOXES[:1], 0.5, category_ids=[57] * 3))
    assert scores.map == 1 and "lacks 1 of the model's ids" in " ".join(scores.assumptions)


def test_images_that_the_predictions_lack_are_counted_aloud(score):
    some = BOXES[BOXES[:, 0] < 6]
    assert "2 of the images with boxes" in " ".join(score(results(some)).assumptions)
    assert codes(score(results(some) + results(some, 0.002))) == ["no_predictions"]


def test_confidences_in_percent_are_mentioned(score):
    assert "go up to 90" in " ".join(score(results(BOXES, 90)).assumptions)


def test_doubts_about_the_other_model_say_whose_they_are(score, tmp_path):
    other = write_json(tmp_path / "other.json", results(BOXES[:16], 0.3))
    scores = score(results(BOXES, 0.01), against=other)
    assert scores.problems[0].message.startswith("for the other model: 7 of the images")
    assert "For the other model: No confidence is below 0.30" in " ".join(scores.assumptions)


@pytest.mark.parametrize(("name", "is_said"), [("val.json", False), ("labels.json", True)])
def test_a_dataset_without_a_validation_split_is_told_so(name, is_said, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    found = write_json(folder / "r.json", results(BOXES))
    scores = ak.evaluate(write_coco(folder / name, BOXES), found)
    assert ("training images" in " ".join(scores.assumptions)) == is_said


def test_names_that_belong_to_other_ids_give_no_quiet_0(score, tmp_path):
    (tmp_path / "names.txt").write_text("\n".join([*"uvwxyz", *NAMES]))
    assert codes(score(results(BOXES), names=tmp_path / "names.txt")) == ["class_ids_differ"]


@pytest.mark.parametrize("names", ["[cat, 'bee', ant, no]", "\n  2: ant\n  0: cat\n  1: bee"])
def test_names_may_come_from_a_data_yaml(names, score, tmp_path):
    found, path = results(BOXES, category_ids=(2, 1, 0)), tmp_path / "model.yaml"
    path.write_text(f"train: images\nnames: {names}\n")
    scores = score(found, names=path)
    assert (scores.map, codes(scores)) == (1, [])
    path.write_text("train: images\n")
    with pytest.raises(ak.AnchorkitError, match="expected `names`"):
        score(found, names=path)


def test_two_runs_in_one_folder_are_refused(tmp_path):
    for name in "predict", "predict2":
        write_yolo(tmp_path / "runs" / name, BOXES, 0.9)
    with pytest.raises(ak.AnchorkitError, match=r"predict2/000100\.txt are for one image"):
        ak.evaluate(write_coco(tmp_path / "val.json", BOXES), tmp_path / "runs")


def test_stems_that_are_also_the_ids_of_other_images(tmp_path):
    data = write_coco(tmp_path / "val.json", BOXES, image_ids=range(139, 99, -1))
    for ids in range(100, 140), range(139, 99, -1):
        found = write_json(tmp_path / "found.json", results(BOXES, image_ids=ids))
        assert ak.evaluate(data, found).map == 1


@pytest.mark.parametrize(("written", "expected"), [(0, 1), (2, 0)])
def test_on_one_of_a_models_classes_only_the_id_0_shows_a_shift(tmp_path, written, expected):
    boxes = scene(classes=1)
    data = write_coco(tmp_path / "val.json", boxes, [1], names=["thing"])
    others = results(boxes[:9] + np.array([0, 0, 72, 72, 0, 0]), 0.01, [1])
    found = write_json(tmp_path / "found.json", results(boxes, 0.9, [written]) + others)
    scores = ak.evaluate(data, found)
    assert round(scores.map, 2) == expected and ("class_ids_differ" in codes(scores)) != expected


def test_boxes_that_another_padding_moved(tmp_path):
    boxes = scene(sides=(30, 70))
    data = ak.Boxes.from_arrays(
        np.hstack([boxes[:, 2:4] + boxes[:, 4:] / 2, boxes[:, 4:]]),
        image_wh=np.full((40, 2), (400, 340)),
        image_index=boxes[:, 0].astype(int),
        class_id=boxes[:, 1].astype(int),
    )
    assert "boxes_misplaced" not in codes(ak.evaluate(data, as_found(boxes)))
    shaken = boxes.copy()
    shaken[:, 3] += np.random.default_rng(0).normal(0, 12, len(boxes))
    assert "boxes_misplaced" not in codes(ak.evaluate(data, as_found(shaken)))
    boxes[:, 3] -= 30  # all 60 px of padding were at the bottom
    assert "short side" in ak.evaluate(data, as_found(boxes)).problems[0].message
