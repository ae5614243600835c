"""`label_quirks`. The expected effects were recorded from YOLOv5's and YOLOv7's own loaders."""

import shutil

import pytest
from datasets_support import random_images, save, write_dataset

from anchorkit.datasets import read_boxes

BOX, OTHER = "0 0.5 0.5 0.2 0.2\n", "1 0.3 0.3 0.1 0.2\n"
SQUARE, TRIANGLE = "0 .1 .1 .9 .1 .9 .9 .1 .9\n", "0 .2 .2 .6 .2 .4 .9\n"
SKIPS, MISREADS, V7_SKIPS = ("skips", "skips"), ("misreads", "misreads"), ("reads", "skips")


def quirks(boxes):
    return [(q.kind, q.line, (q.yolov5, q.yolov7)) for q in boxes.label_quirks]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (BOX + "1 .3 .3 .1 .2 0.9\n1 .4 .3 .1 .2 0.9", ("extra_column", 2, SKIPS)),
        (SQUARE.strip() + " 0.9", ("extra_column", 1, SKIPS)),
        (BOX + "0 .5 .5 1.000002 .2", ("above_one", 2, SKIPS)),
        ("0 -.1 .1 .95 .1 .95 .9 -.1 .9", ("above_one", 1, SKIPS)),
        (BOX + "0 -0.01 .5 .2 .2", ("negative", 2, SKIPS)),
        (BOX + "-1 .5 .5 .2 .2", ("negative", 2, SKIPS)),
        ("cat .5 .5 .2 .2", ("class_name", 1, SKIPS)),
        (BOX.replace(" ", ","), ("separator", 1, SKIPS)),
        (BOX.replace(".", ","), ("separator", 1, SKIPS)),
        (BOX.encode("utf-8-sig"), ("encoding", 1, SKIPS)),
        (BOX.encode("utf-16"), ("encoding", 1, SKIPS)),
        (BOX + "\ufeff" + OTHER, ("encoding", 2, SKIPS)),
        ("# checked, twice\n" + BOX, ("bad_row", 1, SKIPS)),
        ("class x y w h\n" + BOX, ("bad_row", 1, SKIPS)),
        (BOX + " \n" + OTHER, ("bad_row", 2, SKIPS)),
        (BOX + "0 nan .5 .2 .2", ("bad_row", 2, SKIPS)),
        (SQUARE + BOX, ("boxes_with_polygons", 2, MISREADS)),
        ("0 .5 .5 .2 .2 .45 .5 1 0 0 0", ("not_a_polygon", 1, MISREADS)),
        (TRIANGLE, ("seven_columns", 1, V7_SKIPS)),
        (BOX + OTHER + BOX, ("duplicate", 3, V7_SKIPS)),
        (BOX + "\n" + OTHER, ("empty_line", 2, V7_SKIPS)),
    ],
)
def test_each_kind(tmp_path, content, expected):
    assert quirks(read_boxes(save(tmp_path / "a.txt", content))) == [expected]


@pytest.mark.parametrize(
    "content",
    [
        f"\n{BOX}{OTHER}\n \n".replace("\n", "\r\n"),
        BOX.replace(" ", "\t"),
        "0.0 5e-1 .5 1.00000001 .2",
        "0 .95 .5 .2 .2",  # only the corner lies outside
        "0 -.05 .1 .5 .1 .5 .9 -.05 .9",
        SQUARE + TRIANGLE,
    ],
)
def test_what_both_trainers_read(tmp_path, content):
    assert read_boxes(save(tmp_path / "a.txt", content)).label_quirks == ()


@pytest.mark.parametrize("kind", ["yolo", "yolo polygons", "voc"])
def test_clean_files_are_not_read_again(tmp_path, kind, monkeypatch):
    boxes = read_boxes(write_dataset(kind, tmp_path, random_images(0, 30)))
    monkeypatch.delattr("anchorkit.datasets.trees.Tree.read")
    assert boxes.label_quirks == ()


@pytest.mark.parametrize("packed", [False, True])
def test_quirks_name_their_files_whichever_classes_are_chosen(tmp_path, packed):
    for name, content in {"a": BOX + OTHER + OTHER, "b": BOX, "c": "1 .5 .5 1.1 .2"}.items():
        path = save(tmp_path / "labels" / f"{name}.txt", content).parent
    path = shutil.make_archive(tmp_path / "set", "gztar", path) if packed else path
    found = [(q.kind, q.path[-5:]) for q in read_boxes(path, classes=0).label_quirks]
    assert found == [("duplicate", "a.txt"), ("above_one", "c.txt")]


def test_class_numbers_stay_as_written(tmp_path):
    boxes = read_boxes(save(tmp_path / "a.txt", BOX + "7 .3 .3 .1 .2"))
    assert (boxes.class_id.tolist(), len(boxes.class_names)) == ([0, 7], 8)
