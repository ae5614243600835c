"""What scoring needs: the validation split, crowds, ids and the images' bytes."""

import json
import shutil

import pytest
from datasets_support import jpeg, random_images, save, write_dataset

from anchorkit.datasets import Boxes, GroundTruth, read_boxes, read_ground_truth
from anchorkit.errors import DatasetError

BOX = "0 0.5 0.5 0.2 0.2\n"
XML = "<annotation><object><name>a</name><difficult>{}</difficult><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></object></annotation>"  # noqa: E501
CSV = "filename,xmin,ymin,xmax,ymax,split\nt,1,1,9,9,train\nv,1,1,9,9,Val\n"
YOLO = {"labels/one/t.txt": BOX, "labels/two/v.txt": BOX}


def coco(name):
    annotations = [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 8, 8]}]
    return json.dumps({"images": [{"id": 1, "file_name": name}], "annotations": annotations})


LAYOUTS = {
    "data.yaml": ({**YOLO, "data.yaml": "train: images/one\nval: images/two"}, "train val"),
    "darknet": (
        {
            **YOLO,
            "a.list": "images/one/t.jpg",
            "b.list": "images/two/v.jpg",
            "obj.data": "train = a.list\nvalid = b.list\neval = coco",
        },
        "train valid",
    ),
    "roboflow": (
        {"train/labels/t.txt": BOX, "valid/labels/v.txt": BOX, "test/labels/x.txt": BOX},
        "test train valid",
    ),
    "only a test split": ({"train/labels/t.txt": BOX, "test/labels/v.txt": BOX}, "test train"),
    "voc": (
        {
            **{f"Annotations/{name}.xml": XML.format(0) for name in "tvx"},
            **{f"ImageSets/Main/{s}.txt": name for s, name in [("val", "v"), ("test", "x")]},
        },
        "test val",
    ),
    "coco": (
        {f"annotations/instances_{s}2017.json": coco(s[0]) for s in ("train", "val")},
        "train2017 val2017",
    ),
    "csv": ({"all.csv": CSV}, "train val"),
}


def lay_out(root, files):
    for name, content in files.items():
        save(root / name, content)
    return root


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_validation_split_is_read(tmp_path, layout):
    files, splits = LAYOUTS[layout]
    truth = read_ground_truth(lay_out(tmp_path / "set", files))
    assert (truth.image_names, truth.held_out, truth.splits) == (("v",), True, (*splits.split(),))
    for split in truth.splits:
        part = read_ground_truth(tmp_path / "set", split=split)
        assert (part.n_images, part.held_out) == (1, not split.startswith("train"))


@pytest.mark.parametrize(
    ("files", "path", "held_out"),
    [
        ({**YOLO, "data.yaml": "train: images/one\nval: ./images/one/"}, "data.yaml", False),
        ({**YOLO, "data.yaml": "train: images/one"}, "", False),
        ({"labels/a.txt": BOX}, "", None),
        ({"valid/labels/a.txt": BOX}, "valid", True),
        ({"val.json": coco("a")}, "val.json", True),
        ({"train.json": coco("a")}, "train.json", False),
    ],
)
def test_whether_the_images_were_held_out(tmp_path, files, path, held_out):
    assert read_ground_truth(lay_out(tmp_path / "set", files) / path).held_out is held_out


def test_crowds_ids_and_empty_images_in_coco(tmp_path):
    document = {
        "images": [{"id": i, "file_name": f"{i}.jpg", "width": 99, "height": 99} for i in (42, 7)],
        "categories": [{"id": 90, "name": "b"}, {"id": 3, "name": "a"}],
        "annotations": [
            {"image_id": 7, "category_id": 90, "bbox": [0, 0, 50, 50], "iscrowd": 1},
            {"image_id": 7, "category_id": 3, "bbox": [0, 0, 5, 5]},
        ],
    }
    path = save(tmp_path / "a.json", json.dumps(document))
    truth = read_ground_truth(path)
    assert (truth.crowd.tolist(), truth.class_id.tolist()) == ([True, False], [1, 0])
    assert (truth.image_ids, truth.category_ids) == (("42", "7"), {"3": 0, "90": 1})
    assert truth.only_classes("a").crowd.tolist() == [False]
    assert read_boxes(path).wh.tolist() == [[5, 5]]


def test_difficult_boxes_are_flagged(tmp_path):
    truth = read_ground_truth(lay_out(tmp_path, {"a.xml": XML.format(1), "b.xml": XML.format(0)}))
    assert (truth.difficult.tolist(), truth.crowd.any()) == ([True, False], False)


def test_a_region_without_a_class_is_a_crowd_of_each(tmp_path):
    rows = [f"{name} 0 0 0 1 1 {x} 9 0 0 0 0 0 0 0\n" for name, x in [("Car", 3), ("DontCare", 5)]]
    save(tmp_path / "a.txt", "".join(rows) + rows[0].replace("Car", "Van"))
    truth = read_ground_truth(tmp_path)
    assert (truth.class_names, truth.class_id.tolist()) == (("Car", "Van"), [0, 0, 1, 1])
    assert (truth.crowd.tolist(), truth.wh[:, 0].tolist()) == ([0, 1, 1, 0], [2, 4, 4, 2])
    with pytest.raises(DatasetError, match="only crowds"):
        read_ground_truth(save(tmp_path / "a.txt", rows[1]))


def test_groups_in_a_csv_file(tmp_path):
    text = "filename,xmin,ymin,xmax,ymax,iscrowd\na,1,1,9,9,1\na,1,1,5,5,0\n"
    assert read_ground_truth(save(tmp_path / "a.csv", text)).crowd.tolist() == [True, False]


@pytest.mark.parametrize("packed", [None, "zip", "gztar"])
def test_the_bytes_of_each_image(tmp_path, packed):
    images, path = random_images(0, 5), tmp_path / "set"
    write_dataset("voc", tmp_path / "linked", images)
    shutil.copytree(tmp_path / "linked", path)  # links inside an archive are not followed
    (path / "images" / images[2].name).unlink()
    truth = read_ground_truth(shutil.make_archive(path, packed, path) if packed else path)
    found = dict(truth.read_images())
    assert found.pop(2).code == "missing_file"
    assert found == {i: jpeg(images[i].wh) for i in (0, 1, 3, 4)}
    assert [i for i, _ in truth.read_images([4])] == [4]


def test_the_training_split_with_its_crowds(tmp_path):
    text = "filename,xmin,ymin,xmax,ymax,split,iscrowd,difficult\n"
    text += "t,1,1,9,9,train,1,0\nt,1,1,8,8,train,0,1\nt,1,1,7,7,train,0,0\nv,1,1,9,9,val,0,0\n"
    path = save(tmp_path / "a.csv", text)
    truth = read_ground_truth(path, for_training=True, skip_difficult=True)
    assert (truth.wh[:, 0].tolist(), truth.crowd.tolist()) == ([8, 6], [True, False])


def test_boxes_from_arrays_have_no_split_and_no_files():
    truth = GroundTruth.of(Boxes.from_arrays([[5, 5, 2, 2]], image_wh=(10, 10)), ())
    assert truth.held_out is None
    assert [found.code for _, found in truth.read_images()] == ["missing_file"]
