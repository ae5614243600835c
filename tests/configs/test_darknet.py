import pytest
from configs_support import DARKNET, TWO_LEVELS, codes, saved, tuned

from anchorkit.configs import Level, plan_edit, read_config
from anchorkit.detector.assigners import BestShape
from anchorkit.errors import ConfigError
from anchorkit.head import Head


def edited(tmp_path, *edits):
    return saved(tmp_path, "net.cfg", None, *edits)


def test_reading(tmp_path):
    config = read_config(edited(tmp_path))
    assert config.levels == TWO_LEVELS
    assert config.head == Head(
        "v3", anchors=config.detector.anchors.wh_px, strides=[8, 16], classes=2
    )
    assert (config.input_size, config.resize, config.detector.assigner) == (
        (64, 96),
        "stretch",
        BestShape(),
    )
    assert str(config.detector.preprocessing.augmentation) == "jitter 0.3, input size x0.71 to x1.4"
    assert config.loss_settings == {"ignore_thresh": 0.5, "truth_thresh": 1}
    assert not config.problems


def test_v4_settings_come_finest_first(tmp_path):
    v4 = "iou_thresh=.2\niou_loss=ciou\nscale_x_y={}\nobj_normalizer={}\nmask ="
    path = edited(
        tmp_path, ("mask = 2", v4.format(1.05, 0.4) + "2"), ("mask = 0", v4.format(1.2, 4) + "0")
    )
    config = read_config(path)
    assert (config.head.scale_x_y, config.detector.assigner) == ((1.2, 1.05), BestShape(0.2))
    assert config.loss_settings["obj_normalizer"] == [4, 0.4]
    assert config.loss_settings["iou_normalizer"] == 0.75


@pytest.mark.parametrize(
    ("edits", "problems"),
    [
        ([("mask = 0,1", "mask = 1,2")], {"unused_anchor", "shared_anchor"}),
        ([("num=4\n", "")], {"num_mismatch", "mask_out_of_range"}),
        ([("num=4", "num=5")], {"num_mismatch"}),
        ([("9,8,  20", "9,8  20")] * 2, {"missing_comma"}),
        ([("50,40", "50,41")], {"lists_differ"}),
        ([("classes=2", "classes=3")] * 2, {"filters_mismatch"}),
        ([("mask = 2,3\n", "")], {"filters_mismatch", "shared_anchor"}),
        ([("mask = 0,1", "mask=2,3"), ("mask = 2,3", "mask=0,1")], {"anchor_order"}),
        ([("num=4", "num=4\nnum=9"), ("50,40\n", "50,40, # a, b\n;anchors=1\n")], set()),
    ],
)
def test_problems_are_found_and_fixed(tmp_path, edits, problems):
    path = edited(tmp_path, *edits)
    config = read_config(path)
    assert codes(config) == problems
    assert all(problem.line for problem in config.problems)
    tuned(path, 2)


def test_an_unused_anchor_still_competes(tmp_path):
    config = read_config(edited(tmp_path, ("mask = 0,1", "mask = 1,2")))
    assert config.detector.anchors.wh_px[0].tolist() == [4, 6]
    assert all(0 not in mask for mask in config.detector.anchors.masks)
    assert config.detector.anchors.masks == ((1, 2), (2, 3))
    assert [problem.code for problem in config.harmful_problems] == ["unused_anchor"]


def test_heads_with_different_classes_stay_so(tmp_path):
    config = read_config(edited(tmp_path, ("classes=2", "classes=3")))
    assert config.head is None
    assert codes(config.with_levels(TWO_LEVELS)) == {"classes_differ"}
    assert "+filters=16\n" in plan_edit(config, TWO_LEVELS).diff


def test_parked_levels_are_in_order(tmp_path):
    config = read_config(edited(tmp_path))
    assert not config.with_levels([TWO_LEVELS[0], Level(16, [[1, 1]])]).problems


def test_writing_changes_only_what_depends_on_the_anchors(tmp_path):
    config = read_config(edited(tmp_path), size="128x100")
    levels = [Level(8, [[5, 6], [7, 8], [9, 10.5]]), Level(16, [[30, 40], [50, 60]])]
    want = (
        DARKNET.replace("4,6,  9,8,  20,30,  50,40", "5,6,  7,8,  9,10.5,  30,40,  50,60")
        .replace("num=4", "num=5")
        .replace("mask = 0,1", "mask = 0,1,2")
        .replace("mask = 2,3", "mask = 3,4")
        .replace("filters=14 #", "filters=21 #")
        .replace("width=64\nheight = 96", "width=128\nheight = 112")
    )
    assert plan_edit(config, levels).files == {config.path: want.encode()}


def test_region_anchors_are_in_cells(tmp_path):
    config = read_config(saved(tmp_path, "region.cfg"))
    assert config.levels == (Level(32, [[16, 24], [48, 40]]),)
    assert config.head.softmax
    diff = plan_edit(config, [Level(32, [[8, 4]])]).diff
    assert [line for line in diff.splitlines()[2:] if line[0] == "+"] == [
        "+filters=6",
        "+anchors = 0.25,0.125",
        "+num=1",
    ]


def test_region_without_num_keeps_its_anchors(tmp_path):
    path = saved(tmp_path, "region.cfg", None, ("num=2\n", ""))
    assert codes(read_config(path)) == {"num_mismatch"}
    assert "num=2\n" in tuned(path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("9,8", "9\N{FULLWIDTH COMMA}8"), "cfg:23: .*full-width comma"),
        (("4,6", "-4,6"), "cfg:23: .*0 or more"),
        (("anchors", "Anchors"), r"cfg:21: \[yolo\] has no anchors="),
        (("[yolo]", "[yolo] # coarse"), "cfg:21: .*alone on its line"),
        (("-1, 1", "-1, 0"), "cfg:31: .*strides 8 and 2"),
        (("= -3", "= -30"), "cfg:28: .*layers before"),
        (("num=4", "num=400000"), "over 1,000 anchors"),
        (("width=64", "width=wide"), "cfg:2: found 'wide'"),
    ],
)
def test_errors_name_the_line(tmp_path, edit, message):
    with pytest.raises(ConfigError, match=message):
        read_config(edited(tmp_path, edit))
