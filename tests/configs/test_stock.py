"""The trainers' own configs, against strides, anchors and problems found independently."""

import json
import re
import shutil

import numpy as np
import pytest
from configs_support import assert_reads_back, codes, made_up

from anchorkit.configs import apply_edit, looks_like_config, plan_edit, read_config
from anchorkit.errors import ConfigError

SAVED_AS = {
    "plain": lambda text: text,
    "crlf_bom": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "spaced": lambda text: re.sub(r"(?m)^(\w+)=(.*)", r"  \1 = \2 # note, 1", text),
    "resized": lambda text: re.sub(r"(?m)^(width|height) *=.*", r"\1=768", text),
}
OTHERS = [
    "paddledetection/yolov3/yolov3_darknet53_270e_coco.yml",
    "paddledetection/ppyolo/ppyolo_r18vd_coco.yml",
    "paddledetection/ppyolo/ppyolo_r50vd_dcn_1x_coco.yml",
    "keras-yolo3/yolo_anchors.txt",
    "keras-yolo3/tiny_yolo_anchors.txt",
    "experiencor-keras-yolo3/config.json",
    "experiencor-keras-yolo3/config_voc.json",
    "experiencor-keras-yolo3/config_raccoon.json",
    "mmdetection/yolov3.py.txt",
    "mmyolo/yolov5.py.txt",
    "mmyolo/yolov5_child.py.txt",
]


@pytest.fixture
def stock(shared, tmp_path):
    return shutil.copytree(shared / "configs", tmp_path / "configs", copy_function=shutil.copyfile)


@pytest.fixture
def expected(shared):
    return json.loads((shared / "configs/expected.json").read_text())


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.slow
def test_strides_anchors_and_faults(stock, expected, saved_as):
    for name, want in expected.items():
        path = stock / name
        path.write_bytes(SAVED_AS[saved_as](path.read_text("utf-8")).encode())
        config = read_config(path)
        heads = sorted(want["heads"], key=lambda head: head["stride"])
        assert config.trainer.name.lower() == want["framework"], name
        assert list(config.strides) == [head["stride"] for head in heads], name
        for level, head in zip(config.levels, heads, strict=True):
            assert config.placeholders == (head["anchors"] is None), name
            assert config.placeholders or np.allclose(level.anchors, head["anchors"]), name
        assert codes(config) == {fault["code"] for fault in want["faults"]}, name
        assert config.classes == want["classes"], name
        is_resized = saved_as == "resized" and want["input_size_in_file"]
        assert list(config.input_size) == ([768, 768] if is_resized else want["input_size"]), name
        assert config.resize == ("letterbox" if want.get("letter_box", True) else "stretch"), name
        is_covered = not (config.placeholders or re.search("Gaussian|9000|seg", name))
        assert (config.head is not None) == is_covered, name


@pytest.mark.slow
def test_own_anchors_change_no_byte(stock, expected):
    for name in [*expected, *OTHERS]:
        config = read_config(stock / name)
        if not config.problems:
            files = plan_edit(config, config.levels).files
            assert files == {stock / name: (stock / name).read_bytes()}, name


@pytest.mark.parametrize(("count", "size"), [(None, None), (2, 384), (5, None)])
@pytest.mark.slow
def test_new_anchors_read_back(stock, expected, count, size):
    for name in [*expected, *OTHERS]:
        config = read_config(stock / name, size=size)
        levels = made_up(config, None if config.trainer.fixed_counts else count)
        output = (stock.parent / "tuned").with_suffix((stock / name).suffix)
        apply_edit(plan_edit(config, levels, output=output))
        is_flag = re.search(r"yolov[57]/|^keras", name)
        assert_reads_back(config, levels, read_config(output, size=size if is_flag else None))


def test_other_generators_are_refused_by_name(shared):
    paths = list((shared / "configs").glob("efficientdet*/*"))
    assert len(paths) == 3
    for path in paths:
        assert looks_like_config(path)
        with pytest.raises(ConfigError, match="scales and ratios"):
            read_config(path)


def test_no_dataset_looks_like_a_config(shared):
    assert not [path for path in (shared / "cases").rglob("*") if looks_like_config(path)]
