"""Which files are read: splits, lists, descriptions, second copies and the choice of classes."""

import subprocess
import sys

import pytest
from datasets_support import WRITERS, LabelledImage, coco, jpeg, random_images, save, voc, yolo

from anchorkit.datasets import read_boxes
from anchorkit.errors import DatasetError

BOX = "0 0.5 0.5 0.2 0.2\n"


def lay_out(root, files):
    for name, content in files.items():
        save(root / name, jpeg((100, 50)) if content is None else content)
    return root


def names(*args, **kwargs):
    return " ".join(read_boxes(*args, **kwargs).image_names)


@pytest.mark.parametrize(
    "folder", ["labels/{}", "{}/labels", "labels/{}2017", "set-{}/labels", "obj_{}_data"]
)
def test_the_training_split_is_the_default_and_is_named(tmp_path, folder):
    lay_out(tmp_path, {f"{folder.format(s)}/{s[:2]}.txt": BOX for s in ("train", "valid", "test")})
    boxes = read_boxes(tmp_path)
    assert boxes.image_names == ("tr",)
    assert all(word in boxes.assumptions[0] for word in ("train", "left out", "valid", "split="))
    assert names(tmp_path, split="val") == "va"
    assert (
        names(tmp_path, split="train,test") == names(tmp_path, split=["Train", "test"]) == "te tr"
    )
    assert names(tmp_path, split="all") == "te tr va"
    with pytest.raises(DatasetError, match=r'split="night".*it has test'):
        read_boxes(tmp_path, split="night")


def test_a_class_called_train_is_no_split(tmp_path):
    assert names(lay_out(tmp_path, {"bus/a.txt": BOX, "train/b.txt": BOX})) == "a b"


def test_a_top_folder_is_no_split(tmp_path):
    lay_out(tmp_path, {"test_set/train/a.txt": BOX, "test_set/val/b.txt": BOX})
    assert names(tmp_path) == "a"
    assert names(tmp_path / "test_set/val", split="val") == "b"


def test_side_files_that_hold_numbers(tmp_path):
    files = {"obj/a.txt": BOX, "obj/classes.txt": "0\n1\n", "obj/val.txt": "001\n002"}
    lay_out(tmp_path, files | {"model/yolo_anchors.txt": "10,13, 16,30, 33,23"})
    boxes = read_boxes(tmp_path)
    assert (boxes.image_names, boxes.problems, boxes.assumptions) == (("a",), (), ())


def test_files_that_label_the_same_images(tmp_path):
    def labels(*xs):
        return coco([LabelledImage("a", (100, 50), [(0, x, 0, x + 9, 9) for x in xs])])

    files = {"instances.json": labels(0, 10, 20), "keypoints.json": labels(10), "a.jpg": None}
    boxes = read_boxes(lay_out(tmp_path, files | {"captions.json": labels()}))
    assert (len(boxes), boxes.n_images) == (3, 1)
    assert len(read_boxes(lay_out(tmp_path, {"other_things.json": labels(50, 60)}))) == 5


def test_voc_image_sets(tmp_path):
    files = {
        f"Annotations/{s}.xml": voc(LabelledImage(s, (99, 99), [(0, 1, 1, 9, 9)])) for s in "abcd"
    }
    lists = {"train": "b\na\na\n", "val": "c", "night": "d", "car_train": "a -1\nb  1\n"}
    lay_out(tmp_path, files | {f"ImageSets/Main/{name}.txt": ids for name, ids in lists.items()})
    assert names(tmp_path) == "a.jpg b.jpg"
    assert names(tmp_path, split="night") == "d.jpg"
    assert names(tmp_path / "ImageSets/Main/car_train.txt") == "b.jpg"
    assert (
        names(tmp_path, split="all") == names(tmp_path / "Annotations") == "a.jpg b.jpg c.jpg d.jpg"
    )
    boxes = read_boxes(save(tmp_path / "ImageSets/Main/train.txt", "a\nb\ngone\n"))
    assert [(p.code, p.line) for p in boxes.problems] == [("missing_file", 3)]
    with pytest.raises(DatasetError, match="2 of 3 files"):
        read_boxes(save(tmp_path / "ImageSets/Main/train.txt", "a\nlost\ngone\n"))


@pytest.mark.parametrize(
    "description",
    [
        "train: images/train",
        "path: ../datasets/elsewhere\ntrain: images/train/",
        "path: /content/set\ntrain: [images/train]",
        "train: D:\\Work\\Set\\Images\\Train",
        "train: /home/someone/set/images/train",
        "train: lists/files.txt",
    ],
)
def test_paths_in_a_data_yaml(tmp_path, description):
    files = {"images/train/a.jpg": None, "images/train/empty.jpg": None, "labels/train/a.txt": BOX}
    files |= {"labels/val/v.txt": BOX, "data.yaml": f"{description}\nval: images/val\nnames: [no]"}
    lay_out(tmp_path, files | {"lists/files.txt": "./images/train/empty.jpg\n./images/train/a.jpg"})
    for path in (tmp_path, tmp_path / "data.yaml", tmp_path / "images/train"):
        boxes = read_boxes(path)
        assert (boxes.image_names, boxes.class_names) == (("a", "empty"), ("no",))
        assert (boxes.wh.tolist(), boxes.problems) == ([[20, 10]], ())


def test_a_roboflow_export_is_not_confused_with_one_in_the_folder_above(tmp_path):
    files = {f"{top}train/labels/{stem}.txt": BOX for top, stem in (("", "a"), ("set/", "b"))}
    files |= {"train/images/a.jpg": None, "set/train/images/b.jpg": None}
    lay_out(tmp_path, files | {"set/data.yaml": "train: ../train/images"})
    assert names(tmp_path / "set/data.yaml") == "b"


def test_a_missing_split_is_not_replaced_by_another(tmp_path):
    lay_out(
        tmp_path, {"labels/a.txt": BOX, "images/a.jpg": None, "d.yaml": "train: /x/train/images"}
    )
    with pytest.raises(DatasetError, match="no labels were found for train"):
        read_boxes(tmp_path / "d.yaml")


def test_an_image_of_another_split_lends_no_size(tmp_path):
    lay_out(tmp_path, {"labels/train/a.txt": BOX, "images/val/a.jpg": None})
    assert read_boxes(tmp_path).image_path(0) is None


@pytest.mark.parametrize("images", ["train2017", "images/train2017", "images", "annotations"])
def test_where_the_images_of_a_single_file_lie(tmp_path, images):
    labels = coco([LabelledImage("a", (0, 0), [(0, 1, 1, 9, 9)])])
    lay_out(tmp_path, {"annotations/instances_train2017.json": labels, f"{images}/A.JPG": None})
    boxes = read_boxes(tmp_path / "annotations/instances_train2017.json")
    assert boxes.image_wh.tolist() == [[100, 50]]


def test_stray_files_are_passed_over_but_damaged_labels_are_reported(tmp_path):
    files = {"a.txt": BOX, "b.txt": BOX, "todo.txt": "ask about the vans", "classes.txt": "car"}
    lay_out(tmp_path, files | {"c.txt": "oops", "c.jpg": None, "d.txt": bytes(range(256)) * 4})
    boxes = read_boxes(tmp_path)
    assert (boxes.image_names, boxes.class_names) == (("a", "b"), ("car",))
    assert sorted((p.code, p.path[-5:]) for p in boxes.problems) == [
        ("unreadable_file", "c.txt"),
        ("unreadable_file", "d.txt"),
    ]
    assert "todo.txt" in boxes.assumptions[0]


@pytest.mark.parametrize("other", ["yolo", "coco", "csv Open Images", "keras", "voc"])
def test_a_second_copy_counts_once_but_other_data_of_the_same_names_counts(tmp_path, other):
    images = random_images(0, 12)
    n_boxes = sum(len(image.boxes) for image in images)
    WRITERS["voc"](tmp_path / "one", images)
    WRITERS[other](tmp_path / "two", images)
    for paths in (tmp_path, [tmp_path / "two", tmp_path / "one"]):
        boxes = read_boxes(paths)
        assert (len(boxes), boxes.format, boxes.problems) == (n_boxes, "voc", ())
        assert "second copy" in boxes.assumptions[0]
    if other != "voc":
        assert read_boxes(tmp_path, format=other.split()[0]).format == other.split()[0]
    different = random_images(1, 12)
    WRITERS[other](tmp_path / "two", different)
    assert len(read_boxes(tmp_path)) == n_boxes + sum(len(p.boxes) for p in different)


@pytest.mark.parametrize(
    ("image", "labels", "n_boxes"),
    [(None, BOX, 3), (jpeg((60, 60)), BOX, 4), (None, BOX.replace("0.2", "0.3"), 4)],
    ids=["copy", "other image", "other boxes"],
)
def test_part_of_a_set_copied_with_its_images(tmp_path, image, labels, n_boxes):
    files = {f"data/{stem}.{end}": c for stem in "abc" for end, c in (("txt", BOX), ("jpg", None))}
    boxes = read_boxes(lay_out(tmp_path, files | {"b.txt": labels, "b.jpg": image}))
    assert (len(boxes), boxes.n_images) == (n_boxes, n_boxes)


@pytest.mark.parametrize("kind", ["voc", "yolo", "labelme"])
@pytest.mark.parametrize("shared", [True, False])
def test_a_folder_of_labels_for_each_class(tmp_path, kind, shared):
    for c in range(12):
        image = LabelledImage("a", (100, 50), [(0, 5 * c, 0, 5 * c + 9, 9 + 2 * c)])
        written = WRITERS[kind](tmp_path / "new", [image])
        (tmp_path / "labels").mkdir(exist_ok=True)
        written.rename(tmp_path / "labels" / f"class{c}")
        lay_out(tmp_path, {"images/a.jpg" if shared else f"images/class{c}/a.jpg": None})
    boxes = read_boxes(tmp_path)
    assert (len(boxes.wh), boxes.n_images, boxes.problems) == (12, 1 if shared else 12, ())


def test_a_copy_in_another_format_does_not_bring_back_a_split_left_out(tmp_path):
    a, b = (LabelledImage(stem, (100, 50), [(0, 10, 10, 30, 30)]) for stem in "ab")
    files = {"yolo/data.yaml": "train: train/images\nval: val/images", "all.json": coco([a, b])}
    lay_out(
        tmp_path, files | {"yolo/train/labels/a.txt": yolo(a), "yolo/val/labels/b.txt": yolo(b)}
    )
    assert names(tmp_path) == "a"
    assert len(read_boxes(tmp_path, split="all")) == 2


def test_several_paths_in_any_order_and_unit(tmp_path):
    image = LabelledImage("p", (200, 100), [(1, 0, 0, 50, 50)])
    lay_out(tmp_path, {"x/p.xml": voc(image), "y/q.txt": BOX, "y/classes.txt": "car"})
    for paths in (["x", "y"], ["y", "x", "x/p.xml"]):
        boxes = read_boxes([tmp_path / path for path in paths])
        assert boxes.wh_at(100, "stretch").tolist() == [[25, 50], [20, 20]]
        assert (boxes.format, boxes.class_names) == ("voc+yolo", ("car",))


def test_choosing_classes(tmp_path):
    boxes = [(c, 0, 0, 10 + c, 10) for c in range(3)]
    path = save(
        tmp_path / "set.json", coco([LabelledImage("a", (99, 99), [*boxes, (2, 0, 0, 0, 0)])])
    )
    for classes in ("car", ["CAR"], [2], "2"):  # COCO's own number for it
        chosen = read_boxes(path, classes=classes)
        assert (chosen.wh.tolist(), chosen.class_id.tolist(), chosen.problems) == (
            [[11, 10]],
            [1],
            (),
        )
    with pytest.raises(DatasetError, match="no class 'cat'; there are 1 bus, 2 car, 3 van"):
        read_boxes(path, classes=["car", "cat"])


def test_skip_difficult(tmp_path):
    text = voc(
        LabelledImage("a", (99, 99), [(0, 0, 0, 10, 10), (0, 0, 0, 20, 20), (0, 0, 0, 30, 30)])
    )
    text = text.replace("<difficult>0</difficult>", "", 1).replace("difficult>0", "difficult>1", 1)
    assert read_boxes(save(tmp_path / "a.xml", text), skip_difficult=True).wh[:, 0].tolist() == [
        10,
        30,
    ]


def test_strict_and_mostly_unusable(tmp_path):
    save(tmp_path / "a.txt", f"{BOX}\n0 0.5 0.5 0 0.2\n")
    (problem,) = read_boxes(tmp_path).problems
    assert (problem.code, problem.line) == ("zero_area", 3)
    with pytest.raises(DatasetError, match=r"strict=True.*a\.txt:3"):
        read_boxes(tmp_path, strict=True)
    save(tmp_path / "b.txt", "0 0.5 0.5\n")
    with pytest.raises(DatasetError, match="2 of 3 boxes are unusable"):
        read_boxes(tmp_path)


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("gone", {}, "gone: No such file"),
        ("", {}, "No such file"),
        ("a\0b", {}, "null"),
        ([], {}, "expected the path"),
        (7, {}, "expected the path"),
        ("a.txt", {"format": "xls"}, "format is 'xls'; expected one of voc"),
        ("a.txt", {"format": "coco"}, "a.txt: not valid JSON"),
        ("a.txt", {"split": "val"}, 'split="val": a.txt has no such split'),
        ("notes.txt", {}, "notes.txt: it starts 'hello'.*format"),
        ("cut.json", {}, "cut.json: not valid JSON"),
        ("empty.xml", {}, "empty.xml: the file is empty"),
        ("model.yaml", {}, "model.yaml: it has no train entry"),
        ("empty.yaml", {}, "empty.yaml: the file is empty"),
        ("best.pt", {}, "best.pt: it is not text; expected a folder"),
        ("a.txt", {"classes": "dog"}, "there are 0$"),
        ("bad.zip", {}, "bad.zip: the archive is damaged"),
        ("bad.tar.gz", {}, "bad.tar.gz: the archive is damaged"),
    ],
)
def test_bad_input(tmp_path, monkeypatch, path, options, message):
    files = {"a.txt": BOX, "notes.txt": "hello", "cut.json": '{"info": {', "empty.xml": ""}
    files |= {"model.yaml": "nc: 3", "bad.zip": "PK", "bad.tar.gz": b"\x1f\x8b\x08"}
    files |= {"empty.yaml": "# nothing\n", "best.pt": b"PK\3\4" + bytes(range(256))}
    monkeypatch.chdir(lay_out(tmp_path, files))
    with pytest.raises(DatasetError, match=message):
        read_boxes(path, **options)


def test_only_what_the_dataset_needs_is_imported(tmp_path):
    script = """
import sys
from anchorkit.datasets import FORMATS
assert "numpy" not in sys.modules
from anchorkit.datasets import read_boxes
read_boxes(sys.argv[1]).wh_at(640, "stretch")
print(*{"PIL", "lxml", "msgspec", "yaml", "chardet", "tarfile"} & set(sys.modules))
"""
    command = [sys.executable, "-c", script, lay_out(tmp_path, {"a.txt": BOX})]
    assert subprocess.run(command, capture_output=True, check=True).stdout.strip() == b""
