"""Anchors in the wrong unit, or with a side of 0."""

import pytest
from configs_support import NINE, SAMPLES, codes, saved

from anchorkit.configs import apply_edit, plan_edit, read_config

CELLS = "0.57,0.68, 0.9,1.4, 1.87,2.06, 2.5,1.9, 3.34,5.47, 4,6, 7.88,3.53, 8,8, 9.77,9.17"
STRIDE_UNITS = "1.25,1.625, 2,3.75, 4.125,2.875, 1.9,3.8, 3.9,2.8, 3.7,7.4, 3.6,2.8, 5,6, 11.7,10.2"
FRACTIONS = ", ".join(f"0.{i}2,0.{i}5" for i in range(9))
TINY = "1.4,1.5, 2.7,2.1, 3,4, 4.4,4.6, 5,6, 7,6, 8,9, 10,11, 12.5,13"
REFITTED = "2.344,3.127, 3,4, 4,4, 4.4,4.6, 5,6, 7,6, 8,9, 10,11, 12.5,13"
DISABLED = "0.1,0.1, 0.1,0.1, 0.1,0.1, 4,5, 6,6, 8,9, 2560,2560, 2560,2560, 2560,2560"
DISABLED_FINE = DISABLED.replace("2560", "12")


@pytest.mark.parametrize("name", ["anchors.txt", "config.json"])
@pytest.mark.parametrize("anchors", [CELLS, STRIDE_UNITS, FRACTIONS])
def test_other_units_for_pixels(tmp_path, name, anchors):
    path = saved(tmp_path, name, None, (NINE, anchors))
    assert "anchor_units" in codes(read_config(path))


@pytest.mark.parametrize("anchors", [TINY, REFITTED, DISABLED, DISABLED_FINE])
def test_tiny_objects_and_disabled_levels_are_no_mistake(tmp_path, anchors):
    assert codes(read_config(saved(tmp_path, "anchors.txt", anchors))) == set()


@pytest.mark.parametrize(
    ("name", "edits"),
    [
        ("region.cfg", [("0.5,0.75, 1.5,1.25", "16,24, 48,40")]),
        ("yolo2.json", [("0.5, 0.75, 1.5, 1.25", "16, 24, 48, 40")]),
        ("axelerate.json", [("[0.5, 0.5]", "[5, 3.5]")]),
        ("model.yaml", [("4,6, 9,8", "0.12,0.19, 1,1"), ("20,30, 50,40", "2,3, 5,4")]),
        ("mmyolo.py", [("(4, 6)", "(0.12, 0.19)"), ("(20, 30), (50, 40)", "(9, 9), (9, 10)")]),
    ],
)
def test_wrong_unit_in_other_trainers(tmp_path, name, edits):
    assert codes(read_config(saved(tmp_path, name, None, *edits))) == {"anchor_units"}


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("net.cfg", "4,6", "0,6"),
        ("region.cfg", "0.5,", "0,"),
        ("model.yaml", "4,6", "0,6"),
        ("paddle.yml", "[4, 6]", "[0, 6]"),
        ("mmyolo.py", "(4, 6)", "(0, 6)"),
        ("anchors.txt", "4,6", "0,6"),
        ("yolo2.json", "0.5,", "0,"),
        ("axelerate.json", "[0.1,", "[0,"),
        ("rknn.txt", "4.0\n6", "0.0\n6"),
        ("fastest.data", "4,6", "0,6"),
    ],
)
def test_a_side_of_zero_is_fixed_by_writing(tmp_path, name, old, new):
    path = saved(tmp_path, name, SAMPLES[name].replace(old, new))
    config = read_config(path)
    assert [problem.code for problem in config.harmful_problems] == ["zero_anchor"]
    apply_edit(plan_edit(config, config.levels))
    found = read_config(path)
    assert (found.problems, found.levels[0].anchors[0, 0]) == ((), 1)


def test_rows_that_the_trainer_reverses_are_checked_too(tmp_path):
    path = saved(tmp_path, "model.yaml", None, ("4,6, 9,8", "0,90, 90,80"))
    assert codes(read_config(path)) == {"zero_anchor", "anchor_order"}
