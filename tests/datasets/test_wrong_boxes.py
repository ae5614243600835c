"""Labels that could give wrong boxes without a warning, and the valid labels that resemble them."""

import io
import json
import shutil

import numpy as np
import pytest
from datasets_support import WRITERS, LabelledImage, jpeg, random_images, save, voc
from PIL import Image

from anchorkit.datasets import Boxes, read_boxes
from anchorkit.datasets.fields import Fields
from anchorkit.datasets.formats.yolo import joined_rows
from anchorkit.errors import DatasetError

IMAGE_WH = np.array([640, 480])
seeds = pytest.mark.parametrize("seed", range(5))


def codes(boxes):
    return [problem.code for problem in boxes.problems]


def made_up(seed, n=60, overhang=0.0):
    """Corners in fractions. With `overhang`, each box crosses an edge by that share of its side."""
    rng = np.random.default_rng(seed)
    wh = rng.uniform(0.05, 0.3, (n, 2))
    low = rng.random((n, 2)) * (1 - wh)
    if overhang:
        low[:, 0] = np.where(rng.random(n) < 0.5, -overhang, 1 / wh[:, 0] - 1 + overhang) * wh[:, 0]
    return np.hstack([low, low + wh])


def written_as(convention, xyxy):
    low, high = xyxy[:, :2], xyxy[:, 2:]
    start = {"xywh": low, "cxcywh": (low + high) / 2}.get(convention)
    return xyxy if start is None else np.hstack([start, high - low])


def yolo_rows(table, style=".6f"):
    return [f"{i % 3} " + " ".join(f"{v:{style}}" for v in row) for i, row in enumerate(table)]


def coco(bboxes, **more):
    images = [{"id": 1, "file_name": "a.jpg", "width": 640, "height": 480}]
    found = [{"image_id": 1, "category_id": 1, "bbox": bbox, **more} for bbox in bboxes]
    return json.dumps({"images": images, "annotations": found})


def read_as(format, table, folder):
    """`table` is in fractions, and is written column for column as the format's four numbers."""
    px = (table * np.tile(IMAGE_WH, 2)).round(2).tolist()
    if format == "arrays":
        return Boxes.from_arrays(px, image_wh=IMAGE_WH)
    name, text = {
        "yolo": ("a.txt", "\n".join(yolo_rows(table))),
        "coco": ("a.json", coco(px)),
        "voc": ("a.xml", voc(LabelledImage("a", IMAGE_WH, [(0, *box) for box in px]))),
        "csv": ("a.csv", "file,xmin,ymin,w,h\n" + "".join(f"a,{str(b)[1:-1]}\n" for b in px)),
    }[format]
    return read_boxes(save(folder / name, text), image_size=IMAGE_WH)


OWN = {"yolo": "cxcywh", "arrays": "cxcywh", "coco": "xywh", "csv": "xywh", "voc": "xyxy"}
NAMED = {"xyxy": "two corners", "xywh": "the top-left corner", "cxcywh": "a centre"}


@seeds
@pytest.mark.parametrize("convention", NAMED)
@pytest.mark.parametrize("format", OWN)
def test_another_convention_is_refused_by_name(tmp_path, format, convention, seed):
    table = written_as(convention, made_up(seed, 200))
    if convention == OWN[format]:
        assert codes(read_as(format, table, tmp_path)) == []
    else:
        with pytest.raises(DatasetError, match=f"They fit as {NAMED[convention]}"):
            read_as(format, table, tmp_path)


@seeds
@pytest.mark.parametrize(("n", "overhang"), [(4, 0.05), (60, 0.05), (60, 0.4)])
@pytest.mark.parametrize("format", OWN)
def test_boxes_that_really_cross_an_edge_are_clipped(tmp_path, format, n, overhang, seed):
    boxes = read_as(format, written_as(OWN[format], made_up(seed, n, overhang)), tmp_path)
    assert codes(boxes) == ["clipped"] * n


@seeds
@pytest.mark.parametrize("convention", ["cxcywh", "xyxy"])
def test_a_confidence_before_the_box_is_refused_and_one_after_it_is_not(tmp_path, convention, seed):
    xyxy, confidence = made_up(seed), np.random.default_rng(seed).uniform(0.3, 1, (60, 1))
    first = np.hstack([confidence, written_as(convention, xyxy)])
    with pytest.raises(DatasetError, match=f"confidence.*then {NAMED[convention]}"):
        read_boxes(save(tmp_path / "a.txt", "\n".join(yolo_rows(first))))
    last = np.hstack([written_as("cxcywh", xyxy), confidence])
    assert codes(read_boxes(save(tmp_path / "a.txt", "\n".join(yolo_rows(last))))) == []


def test_one_wrong_export_among_valid_ones_is_named(tmp_path):
    save(tmp_path / "good" / "a.txt", "\n".join(yolo_rows(written_as("cxcywh", made_up(0, 900)))))
    save(tmp_path / "wrong" / "b.txt", "\n".join(yolo_rows(made_up(1, 20))))
    with pytest.raises(DatasetError, match=r"b\.txt: read as a centre"):
        read_boxes(tmp_path)


@pytest.mark.parametrize(
    ("mode", "bbox"),
    [
        (0, [64, 48, 192, 144]),
        ("BoxMode.XYXY_ABS", [64, 48, 192, 144]),
        ("<BoxMode.XYXY_ABS: 0>", [64, 48, 192, 144]),
        ("xyxy", [64, 48, 192, 144]),
        (1, [64, 48, 128, 96]),
        (2, [0.1, 0.1, 0.3, 0.3]),
        (3, [0.1, 0.1, 0.2, 0.2]),
        (4, [128, 96, 96, 128, 90]),
    ],
)
def test_bbox_mode(tmp_path, mode, bbox):
    boxes = read_boxes(save(tmp_path / "a.json", coco([bbox], bbox_mode=mode)))
    np.testing.assert_allclose(boxes.cxcywh, [[128, 96, 128, 96]])


@pytest.mark.parametrize(("mode", "convention"), [(1, "xyxy"), (0, "xywh")])
def test_a_bbox_mode_that_the_boxes_contradict_is_refused(tmp_path, mode, convention):
    bboxes = written_as(convention, made_up(0)) * np.tile(IMAGE_WH, 2)
    with pytest.raises(DatasetError, match=f"They fit as {NAMED[convention]}"):
        read_boxes(save(tmp_path / "a.json", coco(bboxes.tolist(), bbox_mode=mode)))


def test_one_box_outside_shows_a_confidence_before_the_box(tmp_path):
    rows = ["0 0.4 0.5 0.2 0.1 0.1", "0 0.5 0.3 0.6 0.2 0.1", "0 0.9 0.7 0.8 0.1 0.2"]
    with pytest.raises(DatasetError, match="a confidence"):
        read_boxes(save(tmp_path / "a.txt", "\n".join(rows)))


@pytest.mark.parametrize("side", [0.1, 0.45])
def test_boxes_that_cross_an_edge_do_not_make_a_last_confidence_a_first(tmp_path, side):
    rows = [f"0 {cx} 0.5 {side} {side} 0.6" for cx in (0.01, 0.99, 0.5)]
    assert codes(read_boxes(save(tmp_path / "a.txt", "\n".join(rows)))) == ["clipped"] * 2


def test_a_polygon_does_not_hide_rows_of_corners(tmp_path):
    rows = [*yolo_rows(made_up(0, 12)), "0 .1 .1 .3 .1 .3 .3 .2 .4 .1 .3"]
    with pytest.raises(DatasetError, match="They fit as two corners"):
        read_boxes(save(tmp_path / "a.txt", "\n".join(rows)))


def test_an_unknown_bbox_mode_is_refused(tmp_path):
    with pytest.raises(DatasetError, match="bbox_mode is '7'"):
        read_boxes(save(tmp_path / "a.json", coco([[1, 1, 5, 5]], bbox_mode=7)))


@seeds
@pytest.mark.parametrize("n_joined", [2, 3, 4])
@pytest.mark.parametrize("between", ["", " "])
@pytest.mark.parametrize(("style", "end"), [(".6f", ""), (".3g", ""), (".4f", " 0.9100")])
def test_joined_rows_are_no_polygon(tmp_path, n_joined, between, style, end, seed):
    rows = [row + end for row in yolo_rows(written_as("cxcywh", made_up(seed, 12)), style)]
    path = save(tmp_path / "a.txt", "\n".join([*rows[:8], between.join(rows[8 : 8 + n_joined])]))
    boxes = read_boxes(path)
    assert (len(boxes), [(p.code, p.line) for p in boxes.problems]) == (8, [("bad_row", 9)])
    assert "line end" in boxes.problems[0].message
    with pytest.raises(DatasetError, match=r"a\.txt:9"):
        read_boxes(path, strict=True)
    assert len(read_boxes(path, format="yolo-seg")) == 9


@pytest.mark.parametrize(
    "row",
    [
        "0 0.5000 0.5000 0.8000 0.60001 0.6000 0.7000 0.4000 0.5800",
        "0 0.5 0.501234 0.801234 0.6012341 0.601234 0.701234 0.401234 0.581234",
        "0 0.5 0.5 0.8 0.6041671 0.6 0.7 0.4 0.583333",
        "0 0.5 0.5 0.8 0.60 0.6 0.7 0.4 0.58",
        "1.0 0.5 0.5 0.8 0.6 2.0 0.6 0.7 0.4 0.58",
        "0 0.5 0.5 0.8 0.61 0.6 0.7 0.4 0.58 2 0.3 0.3 0.1 0.1",
    ],
)
def test_large_joined_boxes_that_form_a_convex_outline(tmp_path, row):
    boxes = read_boxes(save(tmp_path / "a.txt", f"0 .5 .5 .2 .2\n{row}"))
    assert (len(boxes), codes(boxes)) == (1, ["bad_row"])


def test_labels_written_without_any_line_end_are_refused(tmp_path):
    rows = yolo_rows(written_as("cxcywh", made_up(0, 90)), "")
    for i in range(30):
        save(tmp_path / f"{i}.txt", "".join(rows[3 * i : 3 * i + 2 + i % 2]))
    with pytest.raises(DatasetError, match=r"30 of 30 boxes are unusable.*line end"):
        read_boxes(tmp_path)


@pytest.mark.parametrize("n_points", [4, 6, 7, 8])
@pytest.mark.parametrize("n_boxes", [0, 20])
def test_true_polygons_stay_polygons(tmp_path, n_points, n_boxes):
    rng = np.random.default_rng(n_points)
    boxes = yolo_rows(written_as("cxcywh", made_up(0, n_boxes)))
    polygons = []
    for _ in range(25):
        angles = (np.arange(n_points) + rng.uniform(0, 0.6, n_points)) * 2 * np.pi / n_points
        radii = rng.uniform(0.02, 0.15, 2) * rng.uniform(0.7, 1, (n_points, 1))
        points = rng.uniform(0.15, 0.5, 2) + radii * np.c_[np.cos(angles), np.sin(angles)]
        polygons.append(points)
        alone = "\n".join([*yolo_rows([points.ravel()]), *boxes])
        assert not joined_rows(Fields([alone.encode()])).any()
    text = "\n".join([*yolo_rows([points.ravel() for points in polygons]), *boxes])
    found = read_boxes(save(tmp_path / "a.txt", text), image_size=1)
    assert codes(found) == []
    np.testing.assert_allclose(found.wh[:25], np.ptp(polygons, axis=1), atol=1e-5)


NAMES_WITH_SPACES = ["traffic light", "road work sign", "speed limit 50", "car"]
NAMES_WITH_SPACES += ["3 wheeler", "7up can", "red 2 door car", "fish & chips (hot)"]
ROW_OF = {
    "kitti": "{} 0.00 0 -1.5 10 20 50 40 1.5 1.6 3.9 1 1 20 0.1",
    "kitti with scores": "{} -1 -1 -10 10 20 50 40 1.5 1.6 3.9 1 1 20 0.1 0.93",
    "kitti in whole numbers": "{} 0 0 0 10 20 50 40 0 0 0 0 0 0 0",
    "kitti with whole numbers and scores": "{} 0 0.0 0 10 20 50 40 0 0 0 0 0 0 0 0.9",
    "dota": "10 20 50 20 50 40 10 40 {} 1",
    "dota with scores": "10 20 50 20 50 40 10 40 {} 0.93",
    "dota without difficulty": "10 20 50 20 50 40 10 40 {}",
    "yolo": "{} 0.3 0.3 0.4 0.2",
}


@pytest.mark.parametrize("kind", ROW_OF)
@pytest.mark.parametrize("names", [NAMES_WITH_SPACES, *([n] for n in NAMES_WITH_SPACES)], ids=str)
def test_class_names_with_spaces(tmp_path, kind, names):
    path = save(tmp_path / "a.txt", "\n".join(map(ROW_OF[kind].format, names)))
    boxes = read_boxes(path, image_size=100)
    assert (boxes.format, codes(boxes)) == (kind.split()[0], [])
    assert [boxes.class_names[i] for i in boxes.class_id] == names
    np.testing.assert_allclose(boxes.cxcywh, [[30, 30, 40, 20]] * len(names))


@pytest.mark.parametrize("kind", [kind for kind in ROW_OF if kind != "dota without difficulty"])
def test_a_name_that_ends_in_a_possible_truncation_or_difficulty(tmp_path, kind):
    boxes = read_boxes(save(tmp_path / "a.txt", ROW_OF[kind].format("class 1")), image_size=100)
    assert (boxes.class_names, boxes.wh.tolist()) == (("class 1",), [[40, 20]])


@pytest.mark.parametrize("kind", ["kitti", "dota", "yolo"])
def test_two_joined_rows_are_no_long_name(tmp_path, kind):
    a, b, c = map(ROW_OF[kind].format, "abc")
    boxes = read_boxes(save(tmp_path / "a.txt", f"{a}\n{b}\n{c} {a}\n"), image_size=100)
    assert (boxes.class_names, codes(boxes)) == (("a", "b"), ["bad_row"])


@pytest.mark.parametrize(
    ("name", "text", "format"),
    [
        ("a.txt", "10.5,20.0,40.0,20.5,1,4,0,0", "visdrone"),
        ("a.txt", "10.5,20.0,40.0,20.5,1.0,4.0,0.0,0.0", "visdrone"),
        ("a.txt", "10.5,20.0,40.0,20.5,0.87,4,-1,-1", "visdrone"),
        ("00_not/a.txt", "10.5 20.0 50.5 40.5 3", "deeppcb"),
        ("a.txt", "a.jpg\n1\n10.5 20.0 40.0 20.5 0 0 0 0 0 0", "widerface"),
    ],
)
def test_pixels_with_decimals(tmp_path, name, text, format):
    boxes = read_boxes(save(tmp_path / name, text))
    assert (boxes.format, boxes.wh.tolist()) == (format, [[40, 20.5]])


@pytest.mark.parametrize("kind", ["voc", "coco", "cvat", "labelme", "csv TensorFlow"])
@pytest.mark.parametrize("factor", [0.5, 3])
@pytest.mark.parametrize("resized", [False, True])
def test_stated_sizes_that_are_not_the_images(tmp_path, kind, factor, resized):
    """Either only the stated size is wrong, or the images were resized after labelling."""
    true = [image for image in random_images(0, 12) if image.boxes]
    for image in true:
        save(tmp_path / "set" / "images" / image.name, jpeg(image.wh))
    scale = factor if resized else 1
    stated = [
        LabelledImage(
            image.stem,
            [int(side * factor) for side in image.wh],
            [(c, *(v * scale for v in box)) for c, *box in image.boxes],
        )
        for image in true
    ]
    path = WRITERS[kind](tmp_path / "set", stated)
    archive = shutil.make_archive(tmp_path / "export", "gztar", tmp_path / "set")
    for boxes in map(read_boxes, (path, archive)):
        assert codes(boxes) == ["size_mismatch"] * len(true)
        assert boxes.image_wh.tolist() == [[*image.wh] for image in true]
        np.testing.assert_allclose(boxes.wh, [box[3:] for image in true for box in image.xywh()])


@pytest.mark.parametrize(("box", "image_width"), [((0, 0, 90, 40), 100), ((0, 0, 40, 90), 50)])
def test_a_stated_size_that_ignores_the_exif_orientation(tmp_path, box, image_width):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[274] = 6
    Image.new("L", (100, 50)).save(buffer, "JPEG", exif=exif)
    save(tmp_path / "a.jpg", buffer.getvalue())
    boxes = read_boxes(save(tmp_path / "a.xml", voc(LabelledImage("a", (100, 50), [(0, *box)]))))
    assert (boxes.wh.tolist(), codes(boxes)) == ([[*box[2:]]], ["size_mismatch"])
    assert boxes.image_wh[0, 0] == image_width


@pytest.mark.parametrize("n_images", [12, 300])
@pytest.mark.parametrize("stated_wh", [(480, 640), (320, 240), (600, 450), (1280, 960)])
def test_one_wrong_size_among_right_ones_moves_no_box(tmp_path, n_images, stated_wh):
    image = jpeg((640, 480))
    for i in range(n_images):
        wh = stated_wh if i == 5 else (640, 480)
        save(tmp_path / f"{i}.jpg", image)
        save(tmp_path / f"{i}.xml", voc(LabelledImage(str(i), wh, [(0, 10, 10, 90, 40)])))
    boxes = read_boxes(tmp_path)
    assert (codes(boxes), boxes.wh.tolist()) == (["size_mismatch"], [[80, 30]] * n_images)
    assert (boxes.image_wh == (640, 480)).all()


@pytest.mark.parametrize(
    ("labels", "images"), [("{}", "images"), ("labels/{}", "."), ("{}/Annotations", "JPEGImages")]
)
def test_a_folder_for_each_class_shares_the_images(tmp_path, labels, images):
    save(tmp_path / images / "a.jpg", jpeg((100, 50)))
    for i, name in enumerate(["pipe", "crack"]):
        text = voc(LabelledImage("a", (100, 50), [(i, 20 * i, 0, 90, 40)]))
        save(tmp_path / labels.format(name) / "a.xml", text)
    boxes = read_boxes(tmp_path)
    assert (len(boxes), boxes.n_images) == (2, 1)


def test_an_unrelated_image_of_the_same_name_changes_no_size(tmp_path):
    save(tmp_path / "holiday_images" / "a.jpg", jpeg((20, 20)))
    text = voc(LabelledImage("a", (100, 50), [(0, 0, 0, 90, 40)]))
    boxes = read_boxes(save(tmp_path / "my_labels" / "a.xml", text))
    assert (boxes.wh.tolist(), codes(boxes)) == ([[90, 40]], [])


def test_arrays_with_a_size_for_each_box_or_in_fractions():
    cxcywh, sizes = [[50, 50, 9 + i, 9] for i in range(4)], [(640, 480)] * 2 + [(100, 100)] * 2
    with pytest.raises(DatasetError, match="one row for each box"):
        Boxes.from_arrays(cxcywh, image_wh=sizes, image_index=[0, 0, 1, 1])
    for index in ([3, 2, 1, 0], [0, 2, 0, 2], None):  # as many images as boxes
        boxes = Boxes.from_arrays(cxcywh, image_wh=sizes, image_index=index)
        assert [*map(tuple, boxes.image_wh)] == sizes
    with pytest.raises(DatasetError, match="like a fraction"):
        Boxes.from_arrays([[0.5, 0.5, 0.2, 0.2]], image_wh=(640, 480))
    assert len(Boxes.from_arrays([[0.5, 0.5, 0.2, 0.2]], image_wh=(1, 1))) == 1


def test_labelme_shapes_of_one_group_are_one_object(tmp_path):
    def shape(label, group, x, kind="polygon"):
        points = [[x, 10], [x + 10, 10], [x, 30]]
        return {"label": label, "group_id": group, "points": points, "shape_type": kind}

    shapes = [shape("car", 0, 10), shape("car", None, 30), shape("car", 0, 50), shape("car", 1, 5)]
    shapes += [shape("wheel", 0, 20), shape("car", 0, 80, "linestrip"), shape("car", None, 60)]
    for name in "ab":
        save(
            tmp_path / f"{name}.json",
            json.dumps({"shapes": shapes, "imageWidth": 99, "imageHeight": 99}),
        )
    boxes = read_boxes(tmp_path)
    assert (boxes.wh[:, 0].tolist(), codes(boxes)) == ([50, 10, 10, 10, 10] * 2, [])
