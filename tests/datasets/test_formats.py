"""Each format: boxes written are read back, however the file was saved again, or damaged."""

import random
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from datasets_support import NAMES, WRITERS, random_images, save, sorted_cxcywh, write_dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from anchorkit.datasets import FORMATS, read_boxes, summarise
from anchorkit.errors import DatasetError

every_kind = pytest.mark.parametrize("kind", WRITERS)
IMAGES = random_images(7, 4)


def assert_same(boxes, images):
    assert boxes.problems == ()
    found = sorted(boxes.cxcywh.round(2).tolist())
    np.testing.assert_allclose(found, sorted_cxcywh(images), atol=0.006)


def label_files(path):
    return [path] if path.is_file() else sorted(path.iterdir())


def test_every_format_has_a_writer():
    assert {kind.split()[0] for kind in WRITERS} == {*FORMATS} - {"yolo-seg", "yolo-pose"}


@every_kind
@settings(max_examples=8)
@given(seed=st.integers(0, 2**32), n_images=st.integers(1, 6), halves=st.booleans())
def test_random_boxes_come_back(kind, seed, n_images, halves):
    whole_pixels = kind in ("visdrone", "widerface", "deeppcb") or not halves
    images = random_images(seed, n_images, step=1 if whole_pixels else 0.5)
    with tempfile.TemporaryDirectory() as folder:
        path = write_dataset(kind, Path(folder), images)
        boxes = read_boxes(path)
        assert boxes.format == kind.split()[0]
        assert_same(boxes, images)
        assert_same(read_boxes(folder), images)
        assert_same(read_boxes(path, format=boxes.format), images)


@every_kind
def test_each_box_keeps_its_image_and_class(kind, tmp_path):
    boxes = read_boxes(write_dataset(kind, tmp_path, IMAGES))
    images = [boxes.image_path(i).stem.removesuffix("_test") for i in boxes.image_index]
    assert images == [p.stem for p in IMAGES for _ in p.boxes]
    written = [c for p in IMAGES for c, *_ in p.boxes]
    assert boxes.class_id.tolist() == ([0] * len(written) if kind == "widerface" else written)
    if kind.split()[0] not in ("yolo", "keras", "visdrone", "widerface", "deeppcb"):
        assert boxes.class_names == NAMES


@every_kind
def test_an_archive_reads_like_its_folder(kind, tmp_path):
    write_dataset(kind, tmp_path / "set", IMAGES)
    boxes = read_boxes(shutil.make_archive(tmp_path / "export", "zip", tmp_path / "set"))
    assert_same(boxes, IMAGES)
    assert boxes.image_path(0) is None


@pytest.mark.parametrize("kind", ["voc", "yolo", "labelme"])
def test_many_files_keep_their_order_across_batches(kind, tmp_path, monkeypatch):
    from anchorkit.datasets import reading

    for name in ("_BATCH_BYTES", "_XML_BATCH_BYTES"):
        monkeypatch.setattr(reading, name, 5_000)
    images, reports = random_images(1, 700), []
    boxes = read_boxes(write_dataset(kind, tmp_path, images), progress=lambda *r: reports.append(r))
    in_order = [(w, h) for p in images for *_, w, h in p.xywh()]
    np.testing.assert_allclose(boxes.wh, in_order, atol=0.006)
    assert len(reports) > 2
    assert reports == sorted(reports)
    assert reports[-1] == (700, 700)


def accented(text):
    return text.replace("car", "véhicule léger".replace(" ", "_"))


RESAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "empty lines": lambda text: ("\n" + text.replace("\n", "\n \n") + "\n\n").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "accents": lambda text: accented(text).encode(),
    "windows-1252": lambda text: accented(text).encode("cp1252"),
    "gbk": lambda text: text.replace("car", "小型汽车").encode("gbk"),
}


@every_kind
@pytest.mark.parametrize("how", RESAVED)
def test_saved_again(kind, how, tmp_path):
    path = write_dataset(kind, tmp_path, IMAGES)
    for file in label_files(path):
        save(file, RESAVED[how](file.read_text()))
    assert_same(read_boxes(path), IMAGES)


@pytest.mark.parametrize("kind", ["yolo", "yolo polygons", "kitti", "dota"])
@pytest.mark.parametrize("separator", ["\t", "  ", ";", ",", ", "])
@pytest.mark.parametrize("mark", [".", ","])
def test_other_separators_and_decimal_marks(kind, separator, mark, tmp_path):
    path = write_dataset(kind, tmp_path, IMAGES)
    for file in label_files(path):
        text = file.read_text()
        save(file, text.replace(" ", separator).replace(".", "." if "," in separator else mark))
    assert_same(read_boxes(path), IMAGES)


def damaged(data, rng):
    junk = [b"nan", b"-1", b"1e999", b"1e308", b"null", b"[]", b"{}", b'"x"', b"", b"\xff", b"\0"]
    junk += [b"9" * 30, b"[[1]]", b"true", b",", b"\n", b'"', b"<", b"0"]
    for _ in range(rng.randint(1, 3)):
        pattern = rng.choice(
            [rb"[\d.]+", rb"\w+", rb"\[[^][]*]", rb"{[^{}]*}", rb'"[^"]*"', rb"(?s)."]
        )
        if spans := [match.span() for match in re.finditer(pattern, data)]:
            start, end = rng.choice(spans)
            data = data[:start] + rng.choice(junk) + (data[end:] if rng.random() < 0.95 else b"")
    return data


def fuzz(kind, folder, rounds, seed=0):
    rng, path = random.Random(seed), write_dataset(kind, folder, IMAGES[:2])
    file, n_read = label_files(path)[0], 0
    sound = file.read_bytes()
    for _ in range(rounds):
        save(file, damaged(sound, rng))
        try:
            forced = rng.choice([None, kind.split()[0], kind.split()[0], rng.choice(FORMATS)])
            boxes = read_boxes(path, format=forced)
            summarise(boxes)
            wh = boxes.sized_for("letterbox").wh_at(640)
        except DatasetError:
            continue
        assert ((wh > 0) & (wh <= 640.001)).all()
        n_read += 1
    return n_read


@every_kind
@pytest.mark.slow
def test_damaged_files_raise_only_our_own_errors(kind, tmp_path):
    assert fuzz(kind, tmp_path, 60) > 0
