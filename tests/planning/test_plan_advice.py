"""Datasets on which advice is easily wrong, the commands that are printed, and `measure`."""

import shlex
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from cli_support import run, run_json
from PIL import Image
from tuning_support import dataset, photos, real_dataset, sizes

import anchorkit as ak
from anchorkit.inference.predictors import Predictor
from anchorkit.report.plans import trade_off


def joined(*parts):
    """One dataset, from pairs of a dataset and the class that its boxes get."""
    firsts = np.cumsum([0, *(boxes.n_images for boxes, _ in parts)])
    return ak.Boxes.from_arrays(
        np.vstack([boxes.cxcywh for boxes, _ in parts]),
        image_wh=np.vstack([boxes.image_wh for boxes, _ in parts]),
        image_index=np.hstack(
            [x.image_index + n for (x, _), n in zip(parts, firsts, strict=False)]
        ),
        class_id=np.hstack([np.full(len(boxes), name) for boxes, name in parts]),
    )


def test_long_boxes_are_brought_within_reach():
    boxes = photos(np.tile([1130.0, 40], (40, 1)), (1280, 1280))
    plan = ak.plan(boxes, "yolov8s.pt", size=1280)
    assert [problem.code for problem in plan.problems] == ["out_of_reach"]
    assert (plan.present.too_large, plan.recommended.out_of_reach) == (1, 0)
    assert "reg_max" in " ".join(plan.advice)
    assert not any("you can drop" in line for line in plan.advice)
    assert plan.recommended.cost < 1
    size, strides = plan.recommended.input_size, plan.recommended.strides
    tuned = ak.tune(boxes, "yolov8s.pt", size=size, strides=strides).planned
    assert tuned.detector.anchors.reg_max == 16 and ak.check(boxes, tuned).verdict == "keep"


def test_a_limit_that_no_size_meets_is_named_with_its_setting():
    plan = ak.plan(dataset(sizes(1200, 40), per_image=600), "yolov8n.pt")
    assert plan.present.detections_capped == pytest.approx(0.5)
    assert any("max_det" in line and "600" in line for line in plan.advice)


def test_mixed_image_sizes_get_alike_advice_on_both_sides_of_the_median():
    large = photos(sizes(200, 90), (6000, 4000))
    plans = [ak.plan(joined((photos(sizes(n, 40), (320, 240)), 0), (large, 0))) for n in (196, 204)]
    widths = [plan.recommended.input_size[0] for plan in plans]
    assert abs(widths[0] - widths[1]) <= 128  # one step
    assert all("far larger than the others" in plan.advice[-1] for plan in plans)


def test_a_stray_class_and_a_stray_image_are_named_and_decide_nothing():
    usual = photos(sizes(400, 300), (1920, 1080))
    alone = ak.plan(usual).recommended
    for stray, name, words in (
        (photos(sizes(1, 12), (1920, 1080)), 1, "one or two images do not decide the plan: '1'"),
        (photos(sizes(4, 60), (20000, 20000)), 0, "(20000x20000)"),
    ):
        plan = ak.plan(joined((usual, 0), (stray, name)))
        assert (plan.recommended.input_size, plan.recommended.cost) == (
            alone.input_size,
            alone.cost,
        )
        assert words in plan.advice[-1]


@pytest.mark.parametrize("side_px", [1, 3])
def test_specks_are_too_small_at_any_size(side_px):
    plan = ak.plan(photos(np.full((100, 2), float(side_px)), (640, 480)))
    assert plan.reason.startswith("100% of the boxes are too small at any input size")
    assert plan.recommended.accuracy_kept < 0.4


def test_long_images_get_long_inputs_and_low_tiles():
    plan = ak.plan(photos(sizes(400, 9), (1424, 416)))
    assert plan.recommended.input_size[0] > 1920
    tiled = [x for x in ak.plan(photos(sizes(400, 25), (8000, 200))).options if x.tiling]
    assert tiled and all(x.input_size[1] <= 256 for x in tiled)


def test_a_gain_inside_the_error_is_not_paid_for():
    boxes = photos(sizes(400, 40), (1280, 1280))
    best = ak.plan(boxes, size=320).recommended.input_size[0]
    assert ak.plan(boxes, size=best - 64).recommended.is_present


def test_p2_wins_where_it_pays(shared):
    # It adds about a tenth to YOLOv5's cost, and far more to YOLO11's.
    boxes = photos(np.vstack([sizes(360, 9), sizes(40, 400)]), (1280, 960))
    v5, v11 = (shared / "configs/yolov5/yolov5s.yaml", "yolo11n.pt")
    assert ak.plan(boxes, v5, max_cost=1.25).recommended.strides[0] == 4
    assert ak.plan(boxes, v11, max_cost=1.25).recommended.strides[0] == 8


def test_a_budget_in_gflops():
    plan = ak.plan(photos(sizes(400, 20), (1920, 1080)), "yolo11n.pt", max_gflops=4)
    assert plan.present.gflops == pytest.approx(6.5, abs=0.1)  # as Ultralytics lists it
    assert 3 < plan.recommended.gflops <= 4
    with pytest.raises(ak.AnchorkitError, match="cost of this model's layers is not known"):
        ak.plan(dataset(sizes(9, 50)), max_gflops=4)


def test_the_cost_without_padding_is_said():
    plan = ak.plan(photos(sizes(400, 40), (1280, 384)), "yolo11n.pt", max_cost=1)
    w, h = plan.recommended.input_size
    assert plan.recommended.unpadded_cost == pytest.approx(w * h / (640 * 192), rel=0.1)
    assert any(".pt model" in line for line in plan.advice)


def test_check_does_not_repeat_the_shape_of_the_export():
    boxes = photos(sizes(400, 40), (1280, 384))
    w, h = ak.plan(boxes, "yolo11n.pt").recommended.input_size
    result = ak.check(boxes, "yolo11n.pt", size=w)
    assert h < w / 2 and not [x for x in result.recommendations if "input" in x.code]


def test_sizes_suit_the_backbone_of_a_model_without_p5():
    head = ak.Head("v5", anchors=[[20, 20], [50, 50]], strides=[8, 16], classes=1)
    plan = ak.plan(photos(sizes(400, 50), (500, 410)), head)
    assert all(side % 32 == 0 for option in plan.options for side in option.input_size)


@pytest.mark.slow
@pytest.mark.parametrize("n_large", [0, 4])
def test_the_steps_for_tiles_run_and_check_accepts_their_result(n_large, tmp_path, monkeypatch):
    (home := tmp_path / "data").mkdir()
    monkeypatch.chdir(home)
    rng, lines = np.random.default_rng(0), ["filename,class,xmin,ymin,xmax,ymax"]
    for i, wh in enumerate([(4200, 2700), (4800, 2700)]):
        Image.new("L", wh).save(f"my {i}.jpg")
        corners = rng.integers(1900, size=(60, 2))
        lines += [f"my {i}.jpg,a,{x},{y},{x + 12},{y + 12}" for x, y in corners]
        # No tile holds these, so the whole images are kept too.
        lines += [f"my {i}.jpg,a,{x},{y},{x + 700},{y + 700}" for x, y in corners[:n_large]]
    (home / "my labels.csv").write_text("\n".join(lines))
    found = run_json("plan", "my labels.csv", "yolo11n.yaml")
    best, steps = found["recommended"], found["commands"]
    assert [step for step in steps if step != "tune"] == [
        "tile",
        "train",
        "export",
        "eval",
        "detect",
    ]
    assert best["max_passes"] > np.prod(best["tiles"]) and best["sahi_model"] == {"image_size": 640}
    assert best["sahi"]["perform_standard_pred"] or not n_large
    for step in ("tile", "tune"):
        assert step not in steps or run(*shlex.split(steps[step])[1:]).exit_code == 0
    model, data = (word.partition("=")[2] for word in shlex.split(steps["train"])[2:4])
    assert run("check", data, model, "--size", 640).exit_code == 0


def test_tiles_go_into_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiled").mkdir()
    assert " -o tiled2 " in ak.plan(photos(sizes(400, 24), (4000, 3000))).commands["tile"]


def test_python_and_json_have_the_same_names(tmp_path):
    (labels := tmp_path / "a.csv").write_text(
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,4000,3000,a,9,9,30,30"
    )
    found, plan = run_json("plan", labels), ak.plan(labels)
    assert [key for key in found if not hasattr(plan, key)] == []
    assert [key for key in found["recommended"] if not hasattr(plan.recommended, key)] == []


@pytest.mark.parametrize("model", [None, "yolov8n.pt"])
@pytest.mark.parametrize("side_px", [15, 30])
def test_no_two_labels_of_the_plot_overlap(model, side_px):
    figure = trade_off(ak.plan(photos(sizes(400, side_px), (1920, 1080)), model))
    figure.draw_without_rendering()
    places = [text.get_window_extent() for text in figure.axes[0].texts]
    assert len(places) > 4 and not any(a.overlaps(b) for a, b in combinations(places, 2))


@pytest.mark.slow
@pytest.mark.parametrize("size", [224, 640, 1280])
def test_it_recommends_what_people_found_to_work(shared, size):
    wh = np.load(shared / "data/boxes/coco2017_train.npz")["wh_norm"][::20].astype(float)
    for boxes, low, high in (
        (photos(wh * (640, 480), (640, 480)), 416, 704),
        (real_dataset(shared, "voc2007_trainval"), 352, 640),
        (real_dataset(shared, "visdrone"), 1280, 1920),
    ):
        best = ak.plan(boxes, shared / "configs/yolov5/yolov5s.yaml", size=size).recommended
        assert low <= max(best.input_size) <= high and not best.tiling


class FindsFrom(Predictor):
    """Finds the one box of each image, if the input is at least this wide."""

    class_names, is_dynamic, needs_pixels, input_wh = ("a",), True, False, (640, 640)

    def __init__(self, min_width):
        self.min_width = min_width

    def at_size(self, size):
        other = FindsFrom(self.min_width)
        other.input_wh = size
        return other

    def predict(self, frame, thresholds):
        xyxy = [
            [10.0, 10, 40, 40] if self.input_wh[0] >= self.min_width else [300.0, 300, 340, 340]
        ]
        return ak.Detections(np.array(xyxy), np.array([0.9]), np.array([0]))


@pytest.mark.parametrize(
    ("min_width", "costs"), [(200, (0, 0.3)), (600, (0.7, 0.8)), (700, (1.2, 3))]
)
def test_measuring_goes_by_the_map_and_not_by_the_estimate(min_width, costs, monkeypatch):

    model = FindsFrom(min_width)
    monkeypatch.setattr("anchorkit.planning.measuring.open_predictor", lambda *_, **__: model)
    boxes = ak.Boxes.from_arrays(
        np.tile([25.0, 25, 30, 30], (20, 1)),
        image_wh=(640, 480),
        image_index=np.arange(20),
        class_names=["a"],
    )
    head = ak.Head("v8", strides=[8, 16, 32], classes=1)
    plan = ak.plan(boxes, replace(ak.read_config(head), path=Path("best.onnx")), measure=True)
    assert [x.map for x in plan.options] == [
        float(x.input_size[0] >= min_width) for x in plan.options
    ]
    assert costs[0] < plan.recommended.cost < costs[1]
    assert list(plan.commands) == ["export"]


def test_a_model_that_finds_nothing_is_not_sent_to_a_smaller_input(monkeypatch):
    model = FindsFrom(10_000)
    monkeypatch.setattr("anchorkit.planning.measuring.open_predictor", lambda *_, **__: model)
    head = ak.Head("v8", strides=[8, 16, 32], classes=1)
    config = replace(ak.read_config(head), path=Path("best.onnx"))
    plan = ak.plan(dataset(sizes(20, 50)), config, measure=True)
    assert plan.recommended.is_present and "finds almost nothing" in plan.reason


def test_measuring_needs_an_export():
    with pytest.raises(ak.AnchorkitError, match="name its ONNX export"):
        ak.plan(dataset(sizes(9, 50)), "yolo11n.pt", measure=True)
