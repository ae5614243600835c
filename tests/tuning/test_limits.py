"""`check` says change when one limit holds back over 2% of the boxes."""

from dataclasses import replace

import numpy as np
import pytest
from cli_support import run, run_json
from tuning_support import config, dataset, sizes, with_preprocessing

import anchorkit as ak
from anchorkit.detector import Limit


def problem(result, code):
    (found,) = (each for each in result.problems if each.code == code)
    return found.message


def capped(trainer, *limit):
    return replace(trainer, detector=replace(trainer.detector, max_detections=Limit(*limit)))


@pytest.mark.parametrize(("per_image", "share"), [(50, 0), (51, 1 / 51), (60, 1 / 6)])
def test_boxes_past_the_limit_of_detections(per_image, share):
    boxes = dataset(sizes(per_image * 10, 90), per_image=per_image)
    result = ak.tune(boxes, capped(config("v5"), 50, "max_det"))
    assert result.before.limits["detections_capped"] == pytest.approx(share)
    assert (result.verdict, result.after) == ("change" if share > 0.02 else "keep", None)
    if share > 0.02:
        assert "Raise max_det" in problem(result, "detections_capped")
        assert result.reason.startswith("16.7% of") and "`tune` cannot" in result.reason


def test_a_limit_for_each_class_counts_each_class():
    boxes = dataset(sizes(60, 90), sizes(40, 90, seed=1), per_image=100)
    result = ak.check(boxes, capped(config("v5"), 50, "max_boxes", True))
    assert result.before.limits["detections_capped"] == pytest.approx(0.1)


def test_dropped_boxes_name_each_setting():
    trainer = with_preprocessing(config("v5"), max_boxes_per_image=9)
    trainer = replace(trainer, trainer=replace(trainer.trainer, max_boxes_setting="max="))
    result = ak.check(dataset(sizes(380, 90), np.full((20, 2), 1.5), per_image=10), trainer)
    assert result.before.limits["dropped"] == pytest.approx(0.05 + 0.95 * 0.1)
    assert result.verdict == "change"
    words = problem(result, "trainer_drops_boxes")
    assert "larger size" in words and "raise max= to 10" in words


def test_a_few_images_that_show_untrained_boxes_get_new_anchors():
    boxes = dataset(sizes(1900, 60), sizes(100, (300, 6), 0.05), per_image=300)
    result = ak.tune(boxes, config("v5"))
    assert (result.verdict, result.evidence) == ("change", None)
    assert result.before.limits["no_positive"] == 0.05 > result.after.limits["no_positive"]
    assert "will refit" in result.expectation.text
    assert ak.check(boxes, config("v5").with_levels(result.levels)).verdict == "keep"


@pytest.mark.slow
def test_anchors_that_train_more_boxes_are_settled_and_the_reason_says_so(shared, tmp_path):
    rng = np.random.default_rng(27)
    groups = []
    for _ in range(rng.integers(2, 9)):
        typical, spread = np.exp(rng.uniform(1.2, 7.2, 2)), rng.uniform(0.1, 0.7)
        groups.append(typical * np.exp(rng.normal(0, spread, (rng.integers(5, 100), 2))))
    rng.shuffle(wh := np.vstack(groups).clip(1, 1270))
    cxcywh = np.c_[rng.uniform(wh / 2, 1280 - wh / 2), wh]
    images = np.arange(len(wh)) // rng.choice([3, 80])
    boxes = ak.Boxes.from_arrays(cxcywh, image_wh=(1280, 1280), image_index=images)
    (ssd,) = (shared / "configs/tf-object-detection").glob("ssd_mobilenet_v2*")
    result = ak.tune(boxes, ssd)
    assert "get no positive and are not trained, against" in result.reason
    ak.apply_edit(result.plan_edit(tmp_path / "tuned.config"))
    assert not ak.tune(boxes, tmp_path / "tuned.config").plan_edit().changed


def test_boxes_that_lose_their_anchor_to_neighbours_are_never_kept():
    result = ak.check(dataset(sizes(3000, 4), per_image=3000), "torchvision:ssd300_vgg16")
    assert result.before.limits["no_positive"] > 0.3
    assert result.verdict == "change"


@pytest.mark.parametrize(("n_long", "status"), [(1, 0), (3, 1)])
def test_boxes_beyond_reach_get_a_larger_reg_max(tmp_path, n_long, status):
    rows = [f"{i}.jpg,1280,1280,a,100,100,{1200 if i < n_long else 200},200" for i in range(100)]
    header = "filename,width,height,class,xmin,ymin,xmax,ymax"
    (labels := tmp_path / "labels.csv").write_text("\n".join([header, *rows]))
    found = run_json("check", labels, "yolo11n.yaml", "--size", 1280, status=status)
    assert found["before"]["limits"]["out_of_reach"] == n_long / 100
    assert ("out_of_reach" in {each["code"] for each in found["problems"]}) == status
    output = tmp_path / "yolo11n-long.yaml"
    tuned = run_json("tune", labels, "yolo11n.yaml", "--size", 1280, "-o", output)
    # Scaled up, a box fills the input: 640 px to each edge are 20 cells of P5.
    assert tuned["reg_max"] == (24 if status else 16)
    assert run("check", labels, output, "--size", 1280).exit_code == 0
