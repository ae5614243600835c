"""What lies beside the labels in real exports and working folders."""

import json

import pytest
from datasets_support import LabelledImage, coco, jpeg, save

from anchorkit.datasets import read_boxes
from anchorkit.errors import DatasetError

LINE = "0 0.5 0.5 0.2 0.5\n"
COCO = coco([LabelledImage("a", (200, 100), [(0, 10, 10, 50, 60)])])


def label(root, split=""):
    save(root / "images" / split / "a.jpg", jpeg((200, 100)))
    save(root / "labels" / split / "a.txt", LINE)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("notes.json", json.dumps({"categories": [{"id": 0, "name": "cat"}], "info": {}})),
        ("predictions.json", json.dumps([{"image_id": 1, "category_id": 1, "bbox": [1, 1, 5, 5]}])),
        ("loss.txt", "1 0.5 0.4 0.3 0.2\n"),
        ("runs/detect/predict/labels/b.txt", "0 0.5 0.5 0.1 0.1 0.9\n"),
        ("train_log.csv", "epoch,train/box_loss,x/lr0,x/lr1\n0,0.1,0.01,0.01\n"),
        ("curve.csv", "x,precision\n0.1,0.9\n"),
    ],
)
def test_by_products_are_not_labels(tmp_path, name, text):
    label(tmp_path)
    save(tmp_path / name, text)
    boxes = read_boxes(tmp_path)
    assert (boxes.wh.tolist(), boxes.problems) == ([[40, 50]], ())


def test_predictions_beside_drawn_images_are_not_labels(tmp_path):
    label(tmp_path / "set")
    save(tmp_path / "runs/detect/exp/b.jpg", jpeg((200, 100)))
    save(tmp_path / "runs/detect/exp/labels/b.txt", LINE)
    assert read_boxes(tmp_path).image_names == ("a",)
    assert read_boxes(tmp_path / "runs/detect/exp").image_names == ("b",)


@pytest.mark.parametrize("text", ["", '{"info": {"year": 20'])
def test_json_cut_off_before_its_format_shows_is_reported(tmp_path, text):
    save(tmp_path / "a.json", COCO)
    save(tmp_path / "b.json", text)
    save(tmp_path / "settings.json", "{}")
    assert [problem.code for problem in read_boxes(tmp_path).problems] == ["unreadable_file"]


def test_a_broken_training_file_is_not_replaced_by_another_split(tmp_path):
    save(tmp_path / "val.json", COCO)
    save(tmp_path / "train.json", '{"info": {')
    with pytest.raises(DatasetError, match=r"train\.json"):
        read_boxes(tmp_path)


@pytest.mark.parametrize("split", [None, "train"])
def test_a_description_in_another_folder_lets_no_other_split_in(tmp_path, split):
    label(tmp_path / "set", "train")
    label(tmp_path / "set", "val")
    save(tmp_path / "cfg" / "set.yaml", "path: ../set\ntrain: images/train\n")
    assert len(read_boxes(tmp_path, split=split)) == 1


def test_a_refusal_points_at_the_likeliest_file(tmp_path):
    save(tmp_path / "export.zip", b"")
    with pytest.raises(DatasetError, match=r"export\.zip in it, pass that file"):
        read_boxes(tmp_path)
    save(tmp_path / "calib" / "a.txt", "P0: 1 0\n")
    save(tmp_path / "label_2" / "a.txt", "car 1 1\n")
    with pytest.raises(DatasetError, match="label_2"):
        read_boxes(tmp_path)
