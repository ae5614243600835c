"""Real datasets and real exports, against counts and arrays that were made independently."""

import csv
from collections import Counter

import numpy as np
import pytest

from anchorkit.datasets import read_boxes

pytestmark = pytest.mark.slow

DROPPED = {"not_a_number", "zero_area", "outside_image", "duplicate"}


def n_regions_that_are_not_boxes(path, format):
    lines = path.read_text(errors="replace").splitlines()
    if format == "kitti":
        return sum(line.startswith("DontCare") for line in lines)
    if format == "visdrone":
        return sum(line.split(",")[5] in ("0", "11") for line in lines)
    if format == "widerface":
        return sum(line.split()[7:8] == ["1"] for line in lines)
    return 0


def test_every_format_sample_gives_its_count(unpacked):
    root, formats = unpacked("formats") / "formats", Counter()
    with (root / "COUNTS.tsv").open(encoding="utf-8") as file:
        samples = [row for row in csv.DictReader(file, delimiter="\t") if int(row["boxes"])]
    for sample in samples:
        path = root / sample["path"]
        boxes = read_boxes(path)
        n_dropped = sum(problem.code in DROPPED for problem in boxes.problems)
        n_left_out = n_regions_that_are_not_boxes(path, sample["format"])
        assert len(boxes) + n_dropped + n_left_out == int(sample["boxes"]), path
        formats[boxes.format] += 1
    assert len(formats) == 14


@pytest.mark.parametrize(
    "form", ["voc_cvat", "cvat", "coco_cvat", "coco_plain", "labelme", "openimages", "darknet", ""]
)
def test_the_forms_of_one_dataset_agree(unpacked, form):
    def table(boxes):
        stems = [name.removesuffix(".jpg") for name in boxes.image_names]
        columns = (boxes.image_index, boxes.class_id, boxes.cxcywh_at(1000, "stretch").tolist())
        rows = [(stems[i], boxes.class_names[c], *box) for i, c, box in zip(*columns, strict=True)]
        return sorted(rows, key=lambda row: (row[:2], round(row[2] + 7 * row[3], 1)))

    root = unpacked("formats") / "formats" / "same100"
    expected, found = table(read_boxes(root / "voc")), table(read_boxes(root / form))
    assert [row[:2] for row in found] == [row[:2] for row in expected]
    np.testing.assert_allclose([r[2:] for r in found], [r[2:] for r in expected], atol=0.01)


def test_voc_trainval(shared, unpacked):
    path = unpacked("voc2007") / "VOC2007" / "ImageSets" / "Main" / "trainval.txt"
    boxes, expected = read_boxes(path), np.load(shared / "data" / "boxes" / "voc2007_trainval.npz")
    assert (len(boxes), boxes.n_images, boxes.problems) == (15_662, 5_011, ())
    np.testing.assert_array_equal(boxes.cxcywh, np.hstack([expected["cxcy"], expected["wh"]]))
    np.testing.assert_array_equal(boxes.image_wh[boxes.image_index], expected["img_wh"])
    assert len(read_boxes(path, skip_difficult=True)) == 12_608


@pytest.mark.parametrize(
    ("name", "n_images", "n_records", "ending"),
    [
        ("bccd", 364, 4_888, ".jpg"),
        ("neu", 1_800, 4_189, ".jpg"),
        ("deeppcb", 501, 3_346, "_test.jpg"),
    ],
)
def test_sets_with_images(unpacked, name, n_images, n_records, ending):
    boxes = read_boxes(unpacked(name), split="all")
    assert len(boxes) + sum(problem.code in DROPPED for problem in boxes.problems) == n_records
    paths = {boxes.image_path(i) for i in range(boxes.n_images)}
    assert len(paths) == n_images
    assert all(path.is_file() and path.name.endswith(ending) for path in paths)
