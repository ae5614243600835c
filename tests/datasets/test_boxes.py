"""`Boxes`: units, lazy image sizes, the cleaning policy and the summary."""

import dataclasses
import io
import pickle

import numpy as np
import pytest
from datasets_support import jpeg, save
from PIL import Image

from anchorkit.datasets import Boxes, images, read_boxes, summarise
from anchorkit.errors import AnchorkitError, DatasetError


def codes(boxes):
    return [problem.code for problem in boxes.problems]


@pytest.fixture
def yolo(tmp_path):
    """Three 200 x 100 images with a 40 x 50 box each, and one without a label file."""
    for name in "abc":
        save(tmp_path / "labels" / f"{name}.txt", "1 0.25 0.5 0.2 0.5\n")
    for name in "abcd":
        save(tmp_path / "images" / f"{name}.jpg", jpeg((200, 100)))
    return tmp_path


@pytest.mark.parametrize(
    ("size", "resize", "cxcywh"),
    [
        (400, "letterbox", [100, 200, 80, 100]),
        ("400x100", "letterbox", [150, 50, 40, 50]),
        (400, "stretch", [100, 200, 80, 200]),
        (400, "none", [50, 50, 40, 50]),
    ],
)
def test_fractions_and_pixels_reach_the_input_alike(yolo, size, resize, cxcywh):
    for boxes in (read_boxes(yolo), Boxes.from_arrays([[50, 50, 40, 50]], image_wh=(200, 100))):
        np.testing.assert_allclose(boxes.cxcywh_at(size, resize)[0], cxcywh)
        np.testing.assert_allclose(boxes.wh_at(size, resize)[0], cxcywh[2:])


def test_a_jpeg_past_pillows_limit_gives_its_size(yolo, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert read_boxes(yolo).image_wh[0].tolist() == [200, 100]
    assert Image.MAX_IMAGE_PIXELS == 1000


def test_a_table_in_data_finds_the_images_beside_that_folder(tmp_path):
    save(tmp_path / "data/train.csv", "filename,class,xmin,ymin,xmax,ymax\na.jpg,nut,5,5,50,50\n")
    save(tmp_path / "images/a.jpg", jpeg((200, 100)))
    assert read_boxes(tmp_path).image_path(0) == tmp_path / "images/a.jpg"


def test_columns(yolo):
    boxes = read_boxes(yolo)
    assert repr(boxes) == "Boxes(yolo: 3 boxes, 4 images, 2 classes, 0 problems)"
    assert boxes.image_names == ("a", "b", "c", "d")
    assert boxes.image_wh.tolist() == [[200, 100]] * 4
    assert boxes.image_path(3) == yolo / "images" / "d.jpg"
    assert pickle.loads(pickle.dumps(boxes)).image_path(0) == yolo / "images" / "a.jpg"
    with pytest.raises(dataclasses.FrozenInstanceError):
        boxes.format = "voc"
    with pytest.raises(ValueError, match="read-only"):
        boxes.wh[0] = 1
    with pytest.raises(AnchorkitError, match="resize is 'crop'"):
        boxes.wh_at(640, "crop")


def test_equal_sizes_stay_equal_wherever_they_lie(tmp_path):
    save(tmp_path / "a.txt", "".join(f"0 0.{i}3 0.{i}7 0.1 0.2\n" for i in range(1, 9)))
    assert len(np.unique(read_boxes(tmp_path).wh_at(640, "stretch"), axis=0)) == 1


def test_headers_are_opened_only_when_needed_and_once(yolo, monkeypatch):
    opened, file_wh = [], images.file_wh
    monkeypatch.setattr(images, "file_wh", lambda *a: (opened.append(a[1][-5:]), file_wh(*a))[1])
    boxes = read_boxes(yolo)
    boxes.sized_for("stretch").cxcywh_at(640, "stretch")
    assert opened == []
    assert boxes.wh.shape == boxes.wh_at(640).shape
    assert opened == ["a.jpg", "b.jpg", "c.jpg"]


def test_without_images_no_size_is_guessed(tmp_path):
    save(tmp_path / "a.txt", "0 0.5 0.5 0.2 0.5\n")
    with pytest.raises(DatasetError, match=r'a\.txt.*image_size=.*resize="stretch"'):
        read_boxes(tmp_path).sized_for("letterbox")
    assert read_boxes(tmp_path, image_size="200x100").wh.tolist() == [[40, 50]]


def test_pixels_without_images_need_a_size_only_to_be_resized(tmp_path):
    path = save(tmp_path / "train.txt", "a.jpg 10,10,300,60,0\n")
    boxes = read_boxes(path)
    assert boxes.wh.tolist() == boxes.wh_at(640, "none").tolist() == [[290, 50]]
    assert "not clipped" in boxes.assumptions[0]
    with pytest.raises(DatasetError, match="image_size"):
        boxes.wh_at(640, "stretch")
    assert read_boxes(path, image_size=200).wh.tolist() == [[190, 50]]


@pytest.mark.parametrize("content", [b"", b"not an image", jpeg((200, 100))[:30]])
def test_one_broken_image_among_many(yolo, content):
    save(yolo / "images" / "b.jpg", content)
    boxes = read_boxes(yolo)
    with pytest.raises(DatasetError, match=r"1 of 4 images.*b\.txt.*sized_for"):
        boxes.wh_at(640)
    rest = boxes.sized_for("letterbox")
    assert (len(boxes), codes(boxes), len(boxes.sized_for("stretch"))) == (3, [], 3)
    assert (len(rest.wh), codes(rest), rest.image_names) == (2, ["no_image_size"], ("a", "c", "d"))
    with pytest.raises(DatasetError, match="strict=True"):
        read_boxes(yolo, strict=True).sized_for("letterbox")
    assert read_boxes(yolo, image_size=100).wh[:, 0].tolist() == [40, 20, 40]


def test_the_labels_of_a_deleted_image_are_left_out(yolo):
    (yolo / "images" / "b.jpg").unlink()
    boxes = read_boxes(yolo)
    assert (len(boxes.wh), codes(boxes)) == (2, ["no_image_size"])
    assert boxes.image_names == ("a", "c", "d")
    listed = read_boxes(save(yolo / "some.txt", "images/a.jpg\nimages/b.jpg\n"))
    assert (len(listed.wh), codes(listed)) == (1, ["no_image_size"])
    with pytest.raises(DatasetError, match=r"strict=True.*b\.txt"):
        read_boxes(yolo, strict=True)
    assert read_boxes(yolo, image_size=100).wh[:, 0].tolist() == [40, 20, 40]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", [None, 1, 3, 6, 8])
def test_exif_orientation(tmp_path, kind, orientation):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[274] = orientation or 1
    Image.new("RGB", (20, 10)).save(buffer, kind, **({"exif": exif} if orientation else {}))
    save(tmp_path / f"a.{kind}", buffer.getvalue())
    save(tmp_path / "a.txt", "0 0.5 0.5 1 1")
    assert read_boxes(tmp_path).wh.tolist() == [[10, 20] if orientation in (6, 8) else [20, 10]]


def image_file(kind, mode="RGB", **options):
    Image.new(mode, (20, 10)).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


ODD_IMAGES = {
    "progressive": image_file("JPEG", progressive=True),
    "cmyk": image_file("JPEG", "CMYK"),
    "a long colour profile": image_file("JPEG", icc_profile=b"x" * 200_000),
    "damaged exif": image_file("JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7f"),
    "junk between segments": image_file("JPEG").replace(b"\xff\xdb", b"\0\0\xff\xff\xdb", 1),
    "pixels cut off": image_file("JPEG")[:-4],
    "16-bit png": image_file("PNG", "I;16"),
    "float tiff": image_file("TIFF", "F"),
    "lossless webp": image_file("WEBP", lossless=True),
    "bmp": image_file("BMP"),
}


@pytest.mark.parametrize("kind", ODD_IMAGES)
@pytest.mark.filterwarnings("error")
def test_odd_headers_give_their_size_whatever_the_suffix(tmp_path, kind):
    save(tmp_path / "a.jpg", ODD_IMAGES[kind])
    assert read_boxes(save(tmp_path / "a.txt", "0 0.5 0.5 1 1")).wh.tolist() == [[20, 10]]


def test_an_aerial_image_of_very_many_pixels(tmp_path):
    save(tmp_path / "a.ppm", b"P5 30000 20000 255\n")
    save(tmp_path / "a.txt", "0 0.5 0.5 0.01 0.01")
    assert read_boxes(tmp_path).wh.tolist() == [[300, 200]]


def test_the_policy():
    rows = [
        ([50, 50, 20, 10], None),
        ([50, 50, -20, 10], "duplicate"),
        ([60, 50, 20, -10], "swapped_corners"),
        ([95, 50, 20, 10], "clipped"),
        ([90.005, 20, 20, 10], None),
        ([150, 50, 20, 10], "outside_image"),
        ([50, 50, 0, 10], "zero_area"),
        ([50, np.nan, 20, 10], "not_a_number"),
        ([50, 50, np.inf, 10], "not_a_number"),
    ]
    given = np.array([row for row, _ in rows])
    before = given.copy()
    boxes = Boxes.from_arrays(given, image_wh=(100, 100), image_index=[0] * len(rows))
    assert codes(boxes) == [code for _, code in rows if code]
    np.testing.assert_allclose(boxes.wh[:, 0], [20, 20, 15, 19.995])
    np.testing.assert_array_equal(given, before)


def test_duplicates_are_those_that_a_set_finds():
    table = np.random.default_rng(0).integers(1, 5, (3_000, 6))
    boxes = Boxes.from_arrays(
        table[:, :4] + [9, 9, 0, 0],
        image_wh=(99, 99),
        image_index=table[:, 4],
        class_id=table[:, 5],
    )
    kept = np.column_stack([boxes.cxcywh - [9, 9, 0, 0], boxes.image_index, boxes.class_id])
    assert [*map(tuple, kept.tolist())] == [*dict.fromkeys(map(tuple, table.tolist()))]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cxcywh_px": [[1, 2, 3]]}, r"shape \(1, 3\)"),
        ({"cxcywh_px": np.empty((0, 4))}, "n >= 1"),
        ({"cxcywh_px": "boxes"}, "not an array of numbers"),
        ({"cxcywh_px": [[5, 5, 0, 0], [5, 5, 2, np.nan]]}, "2 of 2 boxes are unusable"),
        ({"image_wh": (0, 10)}, "image_wh must hold"),
        ({"image_wh": [(10, 10)] * 3}, "image_index must say"),
        ({"image_wh": [(10, 10)], "image_index": [0, 1]}, "image_index holds 1"),
        ({"class_names": {0: "a"}}, "class_names is a dict"),
        ({"class_names": 3}, "class_names is a int"),
        ({"cxcywh_px": np.ma.masked_all((2, 4))}, "every box is masked"),
        ({"class_id": [0, 0.5]}, "class_id holds 0.5"),
        ({"class_id": [0, 1], "class_names": ["a"]}, "class_id holds 1"),
    ],
)
def test_bad_arrays(change, message):
    with pytest.raises(DatasetError, match=message):
        Boxes.from_arrays(**{"cxcywh_px": [[5, 5, 2, 2]] * 2, "image_wh": (10, 10)} | change)


def test_masked_boxes_are_left_out():
    cxcywh = np.ma.masked_greater([[5, 5, 2, 2], [5, 5, 99, 3], [5, 5, 4, 4], [5, 5, 6, 6]], 50)
    class_id = np.ma.masked_less([0, 0, -1, 1], 0)
    boxes = Boxes.from_arrays(cxcywh, image_wh=(10, 10), class_id=class_id)
    assert (boxes.wh.tolist(), boxes.n_images, boxes.problems) == ([[2, 2], [6, 6]], 2, ())


@pytest.mark.slow
def test_tensors_that_need_gradients():
    torch = pytest.importorskip("torch")
    cxcywh = torch.tensor([[5.0, 5, 2, 4]], requires_grad=True, dtype=torch.bfloat16)
    assert Boxes.from_arrays(cxcywh, image_wh=torch.tensor([10, 10])).wh.tolist() == [[2, 4]]
    with pytest.raises(DatasetError, match="not an array of numbers"):
        Boxes.from_arrays([*cxcywh], image_wh=(10, 10))


@pytest.mark.parametrize("classes", [0, "1", [2, 0]])
def test_only_classes_is_the_selection_of_read_boxes(tmp_path, classes):
    save(tmp_path / "a.txt", "0 .5 .5 .2 .2\n1 .9 .5 .4 .2\n2 .5 .5 .1 .1\n2 .5 .5 0 .1\n3 .5\n")
    chosen = read_boxes(tmp_path, image_size=100).only_classes(classes)
    read = read_boxes(tmp_path, image_size=100, classes=classes)
    widths, lines = {"0": ([20], [5]), "1": ([30], [5, 2]), "[2, 0]": ([20, 10], [5, 4])}[
        str(classes)
    ]
    for boxes in (chosen, read):
        assert (boxes.wh[:, 0].tolist(), [p.line for p in boxes.problems]) == (widths, lines)
        assert boxes.class_names == ("0", "1", "2")


@pytest.mark.parametrize(
    "options",
    [
        {"split": 1},
        {"split": [None]},
        {"format": 3},
        {"classes": 1.5},
        {"progress": True},
        {"strict": "no"},
        {"image_size": 1.5},
    ],
)
def test_an_argument_of_the_wrong_type_is_named(yolo, options):
    with pytest.raises(AnchorkitError, match=f"^{next(iter(options))} is"):
        read_boxes(yolo, **options)


def test_summary(yolo):
    summary = summarise(read_boxes(yolo))
    assert (summary.images, summary.boxes, summary.images_without_boxes) == (4, 3, 1)
    assert summary.boxes_per_class == {"0": 0, "1": 3}
    assert (summary.boxes_per_image[0], summary.boxes_per_image[-1]) == (0, 1)
    assert (summary.unit, {*summary.width}, {*summary.height}) == ("pixels", {40}, {50})
    assert (summary.image_sizes, summary.images_without_size) == (((200, 100, 4),), 0)


def test_summary_without_images(tmp_path):
    summary = summarise(read_boxes(save(tmp_path / "a.txt", "0 0.5 0.5 0.2 0.5\n")))
    assert (summary.unit, {*summary.width}, summary.image_sizes) == ("fractions", {0.2}, ())


def test_summary_in_input_pixels():
    boxes = Boxes.from_arrays([[50, 50, 40, 50]], image_wh=(200, 100))
    for resize, height in (("letterbox", 100), ("stretch", 200)):
        summary = summarise(boxes, size=400, resize=resize)
        assert (summary.unit, {*summary.width}, {*summary.height}) == (
            "input_pixels",
            {80},
            {height},
        )
