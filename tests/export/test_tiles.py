import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from cli_support import run, run_json
from PIL import Image

import anchorkit as ak


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def add(name, xyxy, image=None, split="train", suffix=".png", wh=(200, 120), **saving):
    """An image whose red and green are each pixel's own x and y, and its boxes."""
    x, y = np.meshgrid(range(wh[0]), range(wh[1]))
    image = image or Image.fromarray(np.dstack([x, y, x]).astype(np.uint8))
    for kind in "images", "labels":
        Path("src", kind, split).mkdir(parents=True, exist_ok=True)
    image.save(f"src/images/{split}/{name}{suffix}", **saving)
    low, high = np.hsplit(np.reshape(xyxy, (-1, 4)), 2)
    rows = np.hstack([(low + high) / 2, high - low]) / (wh * 2)
    text = "".join(f"{i} {' '.join(map(str, row))}\n" for i, row in enumerate(rows))
    Path(f"src/labels/{split}/{name}.txt").write_text(text)


def written(split="train", folder="out"):
    """Each image's file, with the corners of its boxes by class."""
    for path in sorted(Path(folder, "images", split).iterdir()):
        text = Path(folder, "labels", split, path.stem + ".txt").read_text()
        rows = np.array(text.split(), float).reshape(-1, 5)
        centre, wh = np.hsplit(rows[:, 1:] * (Image.open(path).size * 2), 2)
        yield (
            path,
            dict(zip(rows[:, 0], np.hstack([centre - wh / 2, centre + wh / 2]), strict=True)),
        )


@pytest.mark.parametrize("seed", range(12))
def test_the_tiles_labels_map_back_to_the_original_boxes(seed):
    rng = np.random.default_rng(seed)
    wh, tile = tuple(rng.integers(60, 256, 2).tolist()), rng.integers(32, 100, 2).tolist()
    low = rng.uniform(0, np.subtract(wh, 8), (15, 2))
    boxes = np.hstack([low, np.minimum(low + rng.uniform(3, 60, (15, 2)), wh)])
    add("a", boxes, wh=wh)
    done = ak.cut_tiles("src", "out", tile=tile, overlap=rng.choice([0, 0.2, 0.5]), whole=False)
    seen_whole = set()
    for path, parts in written():
        pixels = np.asarray(Image.open(path)).astype(int)
        start, end = pixels[0, 0, :2], pixels[-1, -1, :2] + 1
        inside = boxes.clip([*start] * 2, [*end] * 2)
        for i, part in parts.items():
            np.testing.assert_allclose(part + [*start] * 2, inside[int(i)], atol=1e-3)
        shares = (inside[:, 2:] - inside[:, :2]).prod(1) / (boxes[:, 2:] - boxes[:, :2]).prod(1)
        assert {*np.flatnonzero(shares > 0.7)} <= {*parts} <= {*np.flatnonzero(shares > 0)}
        seen_whole |= {*np.flatnonzero(shares == 1)}
    assert done.not_held == len(boxes) - len(seen_whole)


def test_a_sliver_is_neither_labelled_nor_shown_as_background():
    add("a", [60, 10, 102, 50], wh=(300, 100))
    ak.cut_tiles("src", "out", tile=100, overlap=0)
    assert {path.name: len(parts) for path, parts in written()} == {
        "a.x0_y0.png": 1,
        "a.x200_y0.png": 0,
        "a.png": 1,
    }


def test_a_whole_copy_has_no_labels_that_vanish_at_the_input_size():
    add("a", [[10, 10, 14, 14], [20, 20, 60, 60]])
    result = run_json("tile", "src", "-o", "out", "--tile", 100, "--size", 64)
    found = {path.name: [*parts] for path, parts in written()}
    assert (found["a.png"], found["a.x0_y0.png"]) == ([1], [0, 1])
    assert "imgsz=64" in result["commands"]["train"]


def test_the_validation_split_stays_whole_and_apart():
    add("a", [10, 10, 30, 30])
    add("a", [90, 10, 130, 30], split="val")
    result = run_json("tile", "src", "-o", "out", "--tile", "100x60")
    assert (result["splits"]["val"]["tiles"], result["tiling"]["tile_wh"]) == (0, [100, 60])
    ((path, parts),) = written("val")
    assert path.read_bytes() == Path("src/images/val/a.png").read_bytes()
    np.testing.assert_allclose(parts[0], [90, 10, 130, 30], atol=1e-4)
    assert Path(yaml.safe_load(Path("out/data.yaml").read_text())["val"]).samefile(path.parent)
    assert ak.cut_tiles("src", "cut", tile=100, cut_val=True).splits["val"]["tiles"] > 0


def test_whole_images_are_held_out_if_the_dataset_validates_on_its_training_images():
    for name in "abcde":
        add(name, [10, 10, 30, 30])
    Path("src/data.yaml").write_text("train: images/train\nval: images/train\nnames: [nut]\n")
    ak.cut_tiles("src/data.yaml", "out", tile=100, cut_val=True)
    train, val = ({path.name[0] for path, _ in written(split)} for split in ("train", "val"))
    assert (len(val), train | val, train & val) == (1, {*"abcde"}, set())


@pytest.mark.parametrize("is_archive", [False, True])
def test_an_image_that_both_splits_list_is_not_trained_on(is_archive):
    for name in "abc":
        add(name, [10, 10, 30, 30], split="all")
    for split, names in ("train", "ab"), ("val", "bc"):
        Path(f"src/{split}.txt").write_text("".join(f"./images/all/{n}.png\n" for n in names))
    Path("src/data.yaml").write_text("train: train.txt\nval: val.txt\nnames: [nut]\n")
    data = shutil.make_archive("src", "zip", "src") if is_archive else "src/data.yaml"
    done = ak.cut_tiles(data, "out", tile=100)
    train, val = ({path.name[0] for path, _ in written(split)} for split in ("train", "val"))
    assert (train, val) == ({"a"}, {"b", "c"})
    assert "only for validation: 1" in done.assumptions[-1]


def coco_splits():
    """The class with the id 3 differs between the splits, and the first box is a crowd."""
    for split, names in ("train", {3: "nut", 7: "bolt"}), ("val", {1: "bolt", 3: "pin"}):
        Path("src").mkdir(exist_ok=True)
        Image.new("L", (90, 90)).save(f"src/{split}.png")
        boxes = [{"image_id": 1, "category_id": i, "bbox": [9 * i, 9, 9, 9]} for i in names]
        labels = {
            "images": [{"id": 1, "file_name": f"{split}.png", "width": 90, "height": 90}],
            "annotations": [{**boxes[0], "bbox": [1, 40, 30, 30], "iscrowd": 1}, *boxes],
            "categories": [{"id": i, "name": name} for i, name in names.items()],
        }
        Path(f"src/{split}.json").write_text(json.dumps(labels))


def test_splits_with_other_classes_share_the_training_splits_ids():
    coco_splits()
    found = json.loads(ak.cut_tiles("src", "out", form="coco").validation.read_text())
    assert {x["id"]: x["name"] for x in found["categories"]} == {3: "nut", 7: "bolt", 8: "pin"}
    assert [box["category_id"] for box in found["annotations"]] == [7, 7, 8]


def test_classes_are_those_of_the_training_split_and_crowds_are_not_counted():
    coco_splits()
    done = ak.cut_tiles("src", "out", classes=iter([3, 7]))
    assert [[*parts] for _, parts in written("val")] == [[1]]
    assert done.splits["train"]["boxes"] == 2
    assert "no crowds" in done.assumptions[-1]


def test_classes_with_one_name_keep_their_numbers():
    add("a", [[10, 10, 30, 30], [40, 10, 60, 30], [70, 10, 90, 30]])
    Path("src/data.yaml").write_text("train: images/train\nnames: [crane, crane, boat]\n")
    assert yaml.safe_load(ak.cut_tiles("src/data.yaml", "out").data.read_text())["nc"] == 3
    assert [[*parts] for _, parts in written()] == [[0, 1, 2]]


def test_a_validation_split_of_which_nothing_is_left_is_refused():
    add("a", [10, 10, 30, 30])
    add("b", [10, 10, 30, 30], split="val", suffix=".bmp")
    os.truncate("src/images/val/b.bmp", 100)
    with pytest.raises(ak.DatasetError, match="no image of the val split"):
        ak.cut_tiles("src", "out")


def test_damaged_exif_and_a_link_to_a_new_folder_do_no_harm():
    add("a.1", [10, 10, 30, 30], exif=b"Exif\0\0junkjunk")
    Path("out").symlink_to("elsewhere")
    assert ak.cut_tiles("src", "out", tile=100).problems == ()
    assert Path("elsewhere/images/train/a_1.x0_y0.png").is_file()


def test_coco_keeps_ids_and_crowds_and_names_cannot_lead_out():
    add("a", [])
    box = {"image_id": 1, "category_id": 7, "bbox": [10, 10, 20, 20]}
    labels = {
        "images": [{"id": 1, "file_name": "../images/train/a.png", "width": 200, "height": 120}],
        "annotations": [box, {**box, "bbox": [50, 50, 20, 20], "iscrowd": 1}],
        "categories": [{"id": 7, "name": "nut"}],
    }
    Path("src/labels/all.json").write_text(json.dumps(labels))
    done = ak.cut_tiles("src/labels/all.json", "out", tile=100, form="coco", whole=False)
    found = json.loads(done.data.read_text())
    assert found["images"][0]["file_name"] == "a.x0_y0.png"
    first = [each for each in found["annotations"] if each["image_id"] == 1]
    assert [(each["category_id"], each["iscrowd"]) for each in first] == [(7, 0), (7, 1)]
    assert ak.read_boxes("out").image_path(0).is_file()


def test_exif_but_not_xmp_turns_tiles_and_whole_images():
    upright, exif = Image.new("L", (200, 120)), Image.Exif()
    upright.paste(255, (10, 20, 40, 30))
    exif[0x0112] = 6
    add("a", [10, 20, 40, 30], upright.rotate(90, expand=True), suffix=".jpg", exif=exif)
    add("b", [10, 20, 40, 30], upright, suffix=".webp", xmp=b'<a tiff:Orientation="3"/>')
    add("c", [10, 20, 40, 30], upright.rotate(90, expand=True), "val", ".jpg", exif=exif)
    add("d", [10, 20, 40, 30], upright, suffix=".tif", tiffinfo={700: b'<a tiff:Orientation="6"/>'})
    add("e", [10, 20, 40, 30], upright.rotate(90, expand=True), suffix=".tif", exif=exif)
    ak.cut_tiles("src", "out", tile=100)
    files = [*written(), *written("val")]
    assert {path.name[0] for path, _ in files} == {*"abcde"}
    for path, parts in files:
        assert not Image.open(path).getexif()
        for xyxy in parts.values():
            assert np.mean(Image.open(path).crop(xyxy.tolist())) > 240


@pytest.mark.parametrize("orientation", [3, 6])
def test_a_png_that_programs_turn_differently_is_left_out(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    add("a", [10, 20, 40, 30], exif=exif)
    add("b", [10, 20, 40, 30])
    add("c", [10, 20, 40, 30], split="val")
    png = (path := Path("src/images/train/a.png")).read_bytes()
    tags, pixels, end = (png.index(chunk) - 4 for chunk in (b"eXIf", b"IDAT", b"IEND"))
    path.write_bytes(png[:tags] + png[pixels:end] + png[tags:pixels] + png[end:])
    (problem,) = ak.cut_tiles("src", "out", tile=100).problems
    assert "orientation follows its pixels" in problem.message
    assert {path.name[0] for path, _ in written()} == {"b"}


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
def test_16_bit_greyscale_is_kept(suffix):
    values = np.random.default_rng(0).integers(65536, size=(120, 200), dtype=np.uint16)
    add("a", [10, 10, 30, 30], Image.fromarray(values), suffix=suffix)
    ak.cut_tiles("src", "out", tile=100)
    assert np.array_equal(Image.open("out/images/train/a.x0_y0.png"), values[:100, :100])


@pytest.mark.parametrize("kind", [np.float32, np.int32, "16-bit colour"])
def test_a_depth_that_would_be_lost_is_refused(kind):
    if kind == "16-bit colour":
        add("a", [10, 10, 30, 30], suffix=".ppm")
        Path("src/images/train/a.ppm").write_bytes(b"P6 200 120 65535 " + bytes(200 * 120 * 6))
    else:
        add("a", [10, 10, 30, 30], Image.fromarray(np.zeros((120, 200), kind)), suffix=".tif")
    with pytest.raises(ak.DatasetError, match="8 bits a channel"):
        ak.cut_tiles("src", "out", tile=100)
    assert not Path("out").exists()


def test_an_image_past_the_limit_is_refused_from_its_header():
    add("a", [10, 10, 30, 30], suffix=".ppm")
    Path("src/images/train/a.ppm").write_bytes(b"P6 40000 40000 255 ")
    limit = Image.MAX_IMAGE_PIXELS
    with pytest.raises(ak.DatasetError, match="1,073,741,824 pixels"):
        ak.cut_tiles("src", "out", tile=2000)
    assert limit == Image.MAX_IMAGE_PIXELS


def test_a_jpeg_past_pillows_own_limit_is_cut(monkeypatch):
    add("a", [10, 10, 30, 30], suffix=".jpg")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert ak.cut_tiles("src", "out", tile=100).splits["train"]["tiles"] > 0


def test_an_archive_is_cut_and_a_damaged_image_is_a_problem():
    for name in "abc":
        add(name, [10, 10, 30, 30])
    add("d", [10, 10, 30, 30], split="val")
    os.truncate("src/images/train/b.png", 100)
    with zipfile.ZipFile("src.zip", "w") as archive:
        for path in Path("src").rglob("*.*"):
            archive.write(path)
    done = ak.cut_tiles("src.zip", "out", tile=100)
    assert [problem.code for problem in done.problems] == ["unreadable_file"]
    assert {path.name[0] for path, _ in written()} == {"a", "c"}


@pytest.mark.parametrize("folder", ["src/tiles", "src/images/train/tiles", "mine", "mine/notes"])
def test_nothing_is_written_into_the_source_or_over_other_files(folder):
    add("a", [10, 10, 30, 30])
    Path("mine").mkdir()
    Path("mine/notes").write_text("mine")
    before = sorted(Path().rglob("*"))
    assert run("tile", "src", "-o", folder).exit_code == 2
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_run_that_stops_leaves_nothing(error, monkeypatch):
    def fail(*_args, **_options):
        raise error

    add("a", [10, 10, 30, 30])
    Path("out").mkdir()
    monkeypatch.setattr(Image.Image, "save", fail)
    assert run("tile", "src", "-o", "out", "--tile", 100).exit_code in (2, 130)
    assert os.listdir("out") == []


def test_a_folder_among_the_labels_is_refused():
    for name in "ab":
        add(name, [10, 10, 40, 40])
    with pytest.raises(ak.AnchorkitError, match="inside the dataset"):
        ak.cut_tiles("src/images/train", "src/labels/train/tiles", tile=64)


def test_splits_that_are_given_as_two_paths_stay_apart():
    for name in "abcdefgh":
        add(name, [10, 10, 40, 40], split="val" if name in "cde" else "train")
    ak.cut_tiles(["src/labels/train", "src/labels/val"], "out", tile=64)
    assert [path.stem for path, _ in written("val")] == ["c", "d", "e"]


def test_plan_weighs_no_larger_input_for_a_folder_of_tiles():
    for name in "abcde":
        add(name, [[10, 10, 14, 14], [150, 90, 154, 94]])
    tiles = ak.cut_tiles("src", "out", tile=64).data
    assert ak.plan(tiles, "yolo11n.pt", size=160).recommended.cost <= 1
    assert ak.plan("src", "yolo11n.pt", size=160).recommended.cost > 1
