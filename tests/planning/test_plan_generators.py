"""`plan`, and the advice on size, for RetinaNet, Faster R-CNN and SSD."""

import re
from dataclasses import replace

import numpy as np
import pytest
from generator_support import GENERATORS, config_of
from tuning_support import photos, sizes

import anchorkit as ak
from anchorkit.detector import Padding, Preprocessing
from anchorkit.planning import advice

EFFICIENTDET = """\
model { ssd {
  image_resizer {
    keep_aspect_ratio_resizer { min_dimension: 384 max_dimension: 640 pad_to_max_dimension: true }
  }
  feature_extractor { type: "ssd_efficientnet-b0_bifpn_keras" }
  matcher { argmax_matcher { force_match_for_each_row: true } }
  anchor_generator { multiscale_anchor_generator { aspect_ratios: [1, 2, 0.5] } }
} }
"""


def padded_pixels(image_wh, long, short):
    scale = min(long / max(image_wh), short / min(image_wh))
    return np.prod([-(-round(side * scale) // 32) * 32 for side in image_wh])


@pytest.mark.parametrize("name", GENERATORS)
def test_the_estimate_depends_on_the_boxes_alone(name):
    resized = Preprocessing((1333, 800), "short_side", padding=Padding(32))
    boxes = photos(np.vstack([sizes(90, 25), sizes(30, 900)]), (1600, 1200))
    plan, other = (
        ak.plan(boxes, config_of(each, preprocessing=resized))
        for each in (name, "detectron2_retinanet")
    )
    assert np.array_equal(plan.front, other.front)
    assert {(len(o.strides), o.too_large) for o in plan.options} == {(len(plan.config.levels), 0)}


@pytest.mark.parametrize("image_wh", [(1600, 1200), (1200, 1600), (2000, 400), (4000, 6000)])
def test_both_limits_change_together_and_cost_follows_the_images(image_wh):
    plan = ak.plan(photos(sizes(200, 16), image_wh), config_of("torchvision_rpn_fpn"))
    now = padded_pixels(image_wh, 1333, 800)
    for option in plan.options:
        (long, short), tiling = option.input_size, option.tiling
        assert (short % 32, long) == (0, round(short * 1333 / 800))
        pixels = padded_pixels(image_wh, long, short)
        if tiling:
            each = padded_pixels(np.minimum(tiling.tile_wh, image_wh), long, short)
            pixels = each * np.prod(option.tiles) + pixels * tiling.whole_image
            assert tiling.tile_wh[0] == tiling.tile_wh[1]
        assert option.cost == pytest.approx(pixels / now)
    assert plan.recommended.cost > 2


def test_sizes_are_not_rounded_to_the_coarsest_stride():
    plan = ak.plan(photos(sizes(200, 40), (640, 480)), config_of("tf_ssd"))
    w, h = plan.recommended.input_size
    assert (w % 32, h % 32, w / h) == (0, 0, pytest.approx(4 / 3, rel=0.1))
    assert plan.recommended.cost == pytest.approx(w * h / 300**2)


def test_the_usual_image_is_not_made_smaller_than_the_estimate_reaches():
    plan = ak.plan(photos(sizes(200, 400), (640, 640)), config_of("detectron2_rpn_c4"))
    assert plan.recommended.input_size == (373, 224)
    assert "short side of 224 (long side at most 373)" in plan.reason


def test_a_fixed_input_gets_only_tiles():
    config = replace(config_of("torchvision_ssd300"), trainer=ak.Trainer("ssd", fixed_input=True))
    plan = ak.plan(photos(sizes(200, 30), (1024, 768)), config)
    assert {option.input_size for option in plan.options} == {(300, 300)}
    assert (
        plan.recommended.cost
        == np.prod(plan.recommended.tiles) + plan.recommended.tiling.whole_image
    )
    assert [step for step, line in plan.commands.items() if "--size" in line] == ["tile"]
    assert ak.plan(photos(sizes(200, 150), (320, 240)), config).recommended.is_present


def test_a_model_that_does_not_resize_has_no_plan():
    unresized = Preprocessing((640, 640), "none", padding=Padding())
    with pytest.raises(ak.AnchorkitError, match="does not resize"):
        ak.plan(photos(sizes(9, 50), (640, 480)), config_of("tf_multiscale", None, None, unresized))


@pytest.mark.parametrize("side_px", [20, 300])
@pytest.mark.parametrize(
    "model", ["torchvision:retinanet_resnet50_fpn", EFFICIENTDET], ids=["tv", "tf"]
)
def test_the_model_takes_every_size_as_it_is_named(model, side_px, tmp_path):
    if model == EFFICIENTDET:
        (model := tmp_path / "pipeline.config").write_text(EFFICIENTDET)
    plan = ak.plan(photos(sizes(200, side_px), (1200, 900)), model)
    named = re.search(r"--size (\w+)( --write)?$", plan.commands["tune"])
    assert ak.read_config(model, size=named[1]).input_size == plan.recommended.input_size
    assert bool(named[2]) == bool(plan.config.origin.file)
    for option in plan.options:
        assert ak.read_config(model, size=option.input_size).input_size == option.input_size


def test_the_advice_names_a_short_side():
    boxes, config = photos(sizes(50, 14), (900, 1500)), config_of("mmdetection_retinanet")
    (found,) = advice.size_advice(config, boxes)
    assert found.code == "larger_input"
    assert f"short side of {found.detector.input_size[1]} " in found.text


def test_atss_gets_an_input_at_which_boxes_hold_a_cells_centre():
    config = config_of("mmdetection_atss")
    boxes = photos(np.vstack([sizes(360, 300), sizes(40, 20, 0.05)]), (1600, 1200))
    detector = config.detector.with_input_size(ak.plan(boxes, config).recommended.input_size)
    assert ak.check(boxes, replace(config, detector=detector)).verdict == "keep"


def test_atss_names_the_boxes_that_lose_their_anchors_to_neighbours():
    cxcywh = np.array([[100 + i / 10, 100, 30, 30] for i in range(20)])
    boxes = ak.Boxes.from_arrays(cxcywh, image_wh=(640, 480), image_index=np.zeros(20, int))
    plan = ak.plan(boxes, config_of("mmdetection_atss"))
    assert any("With this choice" in line and "no positive" in line for line in plan.advice)
