from pathlib import Path

import numpy as np
import pytest
from cli_support import run, run_json
from hypothesis import given, settings
from hypothesis import strategies as st
from tuning_support import config, dataset, photos, real_dataset, sizes, unmatched_by_ratio

import anchorkit as ak
from anchorkit.cli.demo import write_demo
from anchorkit.planning.accuracy import HALF_SCORE_PX, box_scores

STRIDES = 8, 16, 32


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("demo"))[1]


def test_the_score_by_hand():
    wh = np.array([[HALF_SCORE_PX] * 2, [2 * HALF_SCORE_PX] * 2, [HALF_SCORE_PX / 2] * 2])
    own, shrunk, enlarged = box_scores(wh, np.array([[1.0], [0.5], [2.0]]), 8)
    assert own == shrunk == enlarged == pytest.approx(0.5)
    assert box_scores(wh[2:], np.full(2, 3.0), 8) == enlarged
    with_p2, without_p3 = (box_scores(wh[:1], np.ones(2), stride) for stride in (4, 16))
    assert without_p3 < own < with_p2


def test_wide_images_get_a_wide_input_and_the_flags_for_it():
    plan = ak.plan(photos(sizes(400, 60), (1280, 384)))
    w, h = plan.recommended.input_size
    assert w / h == pytest.approx(1280 / 384, rel=0.15)
    assert plan.recommended.cost == pytest.approx(w * h / 640**2)
    assert f"`--img {w}`" in plan.reason
    assert plan.commands["export"].endswith(f"--imgsz {h} {w}")
    assert "padding fills 70%" in plan.reason


def test_large_objects_get_a_smaller_input_and_enlarged_images_are_named():
    plan = ak.plan(photos(sizes(400, 90), (200, 200)))
    assert plan.recommended.input_size == (224, 224)
    assert "enlarged 3.2 times" in plan.reason


def test_small_objects_in_large_images_get_tiles():
    best = ak.plan(photos(sizes(400, 24), (4000, 3000))).recommended
    assert best.cost == pytest.approx(np.prod(best.tiles) + best.tiling.whole_image)
    assert best.tiling.tile_wh[0] * best.tiles[0] > 4000
    assert best.too_small == 0


def test_tiny_objects_never_get_a_smaller_input():
    boxes = photos(sizes(400, 20), (5472, 3648))
    within = ak.plan(boxes, max_cost=4)
    assert within.recommended.cost > 3
    assert "tiles" in within.advice[0]
    assert "tiles" in " ".join(ak.check(boxes, config("v5")).advice)


def test_a_rare_small_class_counts_as_much_as_the_others():
    common = sizes(4000, 200)
    alone, both = (ak.plan(dataset(*groups)) for groups in ([common], [common, sizes(40, 24)]))
    assert both.recommended.cost > 4 * alone.recommended.cost
    assert both.recommended.worst_class == "1"


def test_levels_are_dropped_only_if_no_box_needs_them(model):
    small = ak.plan(dataset(sizes(400, 18)), model)
    assert any("drop P4/16 and P5/32" in line for line in small.advice)
    mixed = ak.plan(dataset(np.vstack([sizes(3000, 18), sizes(5, 500, 0.05)])), model)
    assert all(option.too_large == 0 or option.strides == STRIDES for option in mixed.options)
    mixed = ak.plan(dataset(sizes(400, 18), sizes(20, 400)), model)
    assert all(option.strides == STRIDES for option in mixed.options)


@settings(max_examples=20)
@given(
    st.integers(4, 900),
    st.tuples(st.integers(30, 6000), st.integers(30, 6000)),
    st.sampled_from([None, 0.1, 0.5, 3]),
    st.sampled_from(["v3", "v5"]),
)
def test_any_plan_is_sound(side_px, image_wh, max_cost, flavour):
    plan = ak.plan(photos(sizes(60, side_px), image_wh), config(flavour), max_cost=max_cost)
    costs = [option.cost for option in plan.options]
    assert costs == sorted(costs)
    assert costs[-1] <= (max_cost or np.inf)
    assert plan.recommended in plan.options
    assert len(plan.options) <= 7
    assert all(side % 32 == 0 for option in plan.options for side in option.input_size)
    assert all(0 <= option.accuracy_kept <= 1 for option in plan.options)


def test_a_budget_that_nothing_fits_names_the_cheapest():
    with pytest.raises(ak.AnchorkitError, match=r"160x160, costs 0\.063"):
        ak.plan(dataset(sizes(9, 50)), max_cost=0.01)


@pytest.mark.parametrize(
    ("side_px", "image_px", "code"), [(30, 1280, "larger_input"), (300, 640, "smaller_input")]
)
def test_check_gives_the_size_that_plan_does(side_px, image_px, code):
    boxes = photos(sizes(400, side_px), (image_px, image_px))
    (advice,) = (r for r in ak.check(boxes, config("v5")).recommendations if "input" in r.code)
    w, h = advice.detector.input_size
    assert (advice.code, f"{w}x{h}" in advice.text) == (code, True)
    assert (w, h) == ak.plan(boxes, config("v5")).recommended.input_size


def test_check_gives_no_advice_on_size_if_none_helps():
    result = ak.check(dataset(sizes(400, 55, 0.3)), config("v5"))
    assert not [r for r in result.recommendations if "input" in r.code]


@pytest.mark.parametrize("strides", [(8,), (8, 16), (16, 32)])
def test_tune_writes_other_levels_and_keeps_the_boxes_matched(model, tmp_path, strides):
    boxes = dataset(sizes(800, 18), sizes(5, 200))
    result = ak.tune(boxes, model, strides=strides)
    ak.apply_edit(result.plan_edit(tmp_path / "new.yaml"))
    again = ak.tune(boxes, tmp_path / "new.yaml", strides=strides)
    assert (again.config.strides, again.config.levels) == (strides, result.levels)
    assert (again.verdict, unmatched_by_ratio(boxes.wh, result.levels)) == ("keep", 0)
    assert any("three levels" in line for line in result.advice)


def test_tune_adds_a_finer_level(shared, tmp_path):
    stock = shared / "configs/yolov5/yolov5n.yaml"
    result = ak.tune(dataset(sizes(800, 9)), stock, strides=[4, 8, 16, 32])
    ak.apply_edit(result.plan_edit(tmp_path / "p2.yaml"))
    assert ak.read_config(tmp_path / "p2.yaml").levels == result.levels
    assert result.after.levels[0].share > 0.99


def test_levels_that_cannot_be_written_are_refused(model):
    with pytest.raises(ak.ConfigError, match="either end"):
        ak.tune(dataset(sizes(9, 50)), model, strides=[8, 32])


def test_the_command(model, tmp_path):
    labels, page = model.with_name("labels"), tmp_path / "plan.html"
    found = run_json("plan", labels, model, "--max-cost", 0.5, "--report", page)
    assert found["recommended"] in found["options"]
    assert {"input_size", "strides", "tiles", "cost"} < found["recommended"].keys()
    assert "Accuracy against cost" in page.read_text("utf-8")
    assert "number of pixels" in run("plan", labels).stdout
    assert "DATA comes first" in run("plan", model, labels).stderr


def test_real_datasets(shared):
    def plan(name, size=None):
        return ak.plan(
            real_dataset(shared, name), shared / "configs/yolov5/yolov5n.yaml", size=size
        )

    assert np.divide(*plan("kitti").recommended.input_size) > 2.5
    assert plan("raccoon").recommended.cost < 0.5
    assert max(plan("neu").recommended.input_size) <= 320
    assert plan("tt100k").recommended.cost > 2
    pcb = plan("deeppcb", 320).options
    assert any(option.input_size == (320, 320) and 32 not in option.strides for option in pcb)


def test_assumed_strides_are_said_with_the_result():
    model = Path(__file__).parents[1] / "configs/wild/yaml-backbone-in-stages/model.yaml"
    for call in ak.check, ak.plan:
        assert "coarsest layer has stride 32" in call(dataset(sizes(9, 50)), model).advice[0]


def test_one_image_full_of_small_boxes_does_not_move_the_size():
    usual = photos(sizes(400, 300), (1280, 960))
    crowd = np.full((150, 4), [600, 400, 20, 20])
    both = ak.Boxes.from_arrays(
        np.vstack([usual.cxcywh, crowd]),
        image_wh=(1280, 960),
        image_index=np.append(usual.image_index, [100] * 150),
    )
    assert ak.plan(both).recommended.input_size == ak.plan(usual).recommended.input_size


def test_a_model_with_masks_gets_no_tiles():
    boxes = photos(sizes(400, 12), (4000, 3000))
    assert ak.plan(boxes, "yolov8n.pt").recommended.tiling
    assert not any(option.tiling for option in ak.plan(boxes, "yolov8n-seg.pt").options)


def test_boxes_that_the_trainer_drops_come_before_the_advice():
    plan = ak.plan(photos(np.full((40, 2), [1500, 8]), (2000, 2000)), "yolov5s.pt")
    assert plan.reason.startswith("With this choice, 100.0% of the boxes are dropped")
    assert 4 not in plan.recommended.strides


def test_a_budget_does_not_make_the_trainer_drop_more_boxes():
    plan = ak.plan(photos(sizes(400, 5.5, 0.1), (1920, 1080)), "yolo11n.pt", max_gflops=4)
    assert plan.recommended.dropped <= plan.present.dropped + 0.02


def test_yolox_gets_cocos_json_and_sizes_that_stay_above_0(tmp_path):
    (exp := tmp_path / "exp.py").write_text(
        "from yolox.exp import Exp as Base\nclass Exp(Base):\n def __init__(self): self.depth = 1"
    )
    plan = ak.plan(photos(sizes(400, 12), (4000, 3000)), exp)
    assert plan.commands["tile"].endswith("--as coco") and "point the config" in plan.advice[0]
    assert "random_size to (4, 6)" in ak.read_config(exp, size=160).trainer.advice[0]
