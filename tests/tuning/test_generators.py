"""`check` and `tune` for RetinaNet, Faster R-CNN and SSD."""

from itertools import pairwise

import numpy as np
import pytest
from generator_support import GENERATORS, config_of
from tuning_support import dataset, real_dataset, sizes

import anchorkit as ak
from anchorkit.detector import Augmentation, Padding, Preprocessing
from anchorkit.detector.augmentation import Scale
from anchorkit.report.json import tuning_payload
from anchorkit.trial.sampling import as_labelled, draw_sample

RETINANET, RPN = "torchvision:retinanet_resnet50_fpn", "torchvision:fasterrcnn_resnet50_fpn"
TUNABLE = sorted(set(GENERATORS) - {"mmdetection_atss", "torchvision_retinanet_untouched_box"})
LINES = dataset(sizes(500, 1) * [90, 12])


def best_ious(boxes, config):
    """From the matcher for one image, which the goldens check."""
    scale = min(config.input_size) / 640
    centre_px, half_px = np.hsplit(boxes.cxcywh * scale * [1, 1, 0.5, 0.5], 2)
    xyxy = np.hstack([centre_px - half_px, centre_px + half_px])
    return config.assign(xyxy, image_size=min(config.input_size)).best_iou


@pytest.mark.slow
@pytest.mark.parametrize("name", TUNABLE)
def test_tuned_anchors_fit_better_keep_their_order_and_are_final(name):
    config = config_of(name)
    result = ak.tune(LINES, config)
    new = result.planned
    assert result.verdict == "change"
    assert best_ious(LINES, new).mean() > best_ious(LINES, config).mean() + 0.1
    np.testing.assert_allclose(result.after.iou, best_ious(LINES, new), atol=1e-3)
    assert new.generator.counts == config.generator.counts
    for old, tuned in zip(config.generator.tunable(), new.generator.tunable(), strict=True):
        assert (np.diff(tuned.values.ravel()[old.values.ravel().argsort()]) >= 0).all()
        assert all(float(f"{value:.3g}") == value for value in tuned.values.ravel())
    old_wh, new_wh = (np.vstack([x.anchors for x in each.levels]) for each in (config, new))
    old_px, new_px = (np.sqrt(wh.prod(axis=1).max()) for wh in (old_wh, new_wh))
    assert new_wh.min() >= 1
    assert new_px <= 1.3 * max(old_px, *config.input_size)
    again = ak.tune(LINES, new)
    assert (again.verdict, again.after) == ("keep", None)


def test_the_seed_changes_nothing_and_forcing_twice_changes_nothing_more():
    first, second = (ak.tune(LINES, RETINANET, seed=seed) for seed in (0, 7))
    assert first.levels == second.levels
    assert ak.tune(LINES, first.planned, force=True).levels == first.levels


def test_anchors_that_reach_nine_boxes_in_ten_are_kept_and_the_missed_class_is_named():
    result = ak.check(dataset(sizes(700, 70), sizes(80, 10), sizes(200, 150)), RETINANET)
    assert result.verdict == "keep"
    assert "already reach" in result.reason
    assert any("Badly served classes: 1 " in line for line in result.advice)


def test_anchors_that_miss_most_classes_are_changed_however_few_boxes_those_have():
    boxes = dataset(sizes(900, 70), sizes(40, 12), sizes(40, 1) * [120, 9])
    assert ak.check(boxes, RETINANET).verdict == "change"


def test_large_boxes_stay_covered_when_most_boxes_are_tiny():
    rng = np.random.default_rng(0)
    larger = np.exp(rng.uniform(np.log(30), np.log(200), (200, 1))) * sizes(200, 1, 0.05)
    result = ak.tune(dataset(np.vstack([sizes(3000, 11), larger])), RPN)
    assert result.verdict == "change"
    assert (result.after.iou[3000:] < 0.5).mean() < 0.2


def test_force_gives_new_anchors_after_keep():
    result = ak.tune(dataset(sizes(400, 70)), RETINANET, force=True)
    assert result.verdict == "keep"
    assert result.after.mean_iou > result.before.mean_iou


@pytest.mark.parametrize("model", [RETINANET, RPN, "torchvision:ssd300_vgg16"])
@pytest.mark.parametrize("rare_wh", [(300, 300), (60, 130)])
def test_a_rare_class_stays_covered(model, rare_wh):
    boxes = dataset(sizes(3000, 1) * [40, 9], sizes(8, 1, 0.05) * rare_wh)
    result = ak.tune(boxes, model, force=True)
    config = result.planned or result.config
    before, after = (
        best_ious(boxes, x)[boxes.class_id == 1].mean() for x in (result.config, config)
    )
    assert after >= min(before - 0.12, 0.53)
    assert result.after.mean_iou > result.before.mean_iou + 0.05


def test_levels_that_no_box_needs_keep_their_anchors():
    result = ak.tune(dataset(sizes(600, 11)), RETINANET)
    assert result.planned.generator.sizes[0][0] < 16
    assert result.planned.generator.sizes[-1] == (512, 645, 812)


@pytest.mark.parametrize("name", ["mmdetection_retinanet", "detectron2_retinanet"])
def test_the_sizes_of_neighbouring_levels_do_not_overlap(name):
    result = ak.tune(dataset(sizes(1500, 16, spread=0.7)), config_of(name))
    sizes_px = [np.sqrt(level.areas) for level in result.levels]
    assert all(fine.max() < 1.05 * coarse.min() for fine, coarse in pairwise(sizes_px))


def test_free_counts_add_anchors_where_they_pay():
    boxes = dataset(sizes(300, 1) * [150, 15], sizes(300, 1) * [15, 150], sizes(300, 20))
    fixed, free = (ak.tune(boxes, RPN, free_counts=x) for x in (False, True))
    assert len(set(free.planned.generator.counts)) == 1
    assert free.planned.generator.counts[0] > 3
    assert free.after.mean_iou > fixed.after.mean_iou + 0.02


def test_the_shares_are_those_worked_by_hand():
    """One box equals an anchor. A small one lies in it, and the anchors it claims go to the first.

    Another small one lies alone, and lives on the fallback.
    """
    cxcywh = [[96, 96, 32, 32], [96, 96, 2, 2], [400, 400, 8, 8], [200, 200, 32, 32]]
    boxes = ak.Boxes.from_arrays(cxcywh, image_wh=(800, 800), image_index=[0] * 4)
    result = ak.check(boxes, RETINANET)
    expected = {"low_iou": 0.5, "very_low_iou": 0.5, "fallback": 0.25, "no_positive": 0.25}
    assert result.before.troubles == pytest.approx(expected)
    (level,) = result.before.breakdown.by_level
    assert (level.name, level.boxes, level.means["no_positive"]) == ("P3/8", 4, pytest.approx(0.25))


def test_boxes_under_mmdetections_minimum_are_never_trained():
    boxes = dataset(sizes(50, 8, 0.05), sizes(70, 50, 0.05))
    assert ak.check(boxes, config_of("mmdetection_rpn_fpn")).before.untrained == 50
    assert ak.check(boxes, config_of("detectron2_rpn_fpn")).before.untrained == 0


def test_atss_is_checked_but_not_tuned():
    config = config_of("mmdetection_atss")
    result = ak.check(dataset(sizes(300, 4)), config)
    assert (result.verdict, result.after) == ("change", None)
    assert result.before.troubles["no_positive"] > 0.3
    assert "no positive" in result.reason and "`tune` cannot" in result.reason
    assert ak.check(dataset(sizes(300, 90)), config).verdict == "keep"
    with pytest.raises(ak.ConfigError, match="ATSS"):
        ak.tune(LINES, config)


def test_json_has_the_trainers_own_numbers():
    result = ak.tune(LINES, config_of("tf_multiscale"))
    generator = tuning_payload(result)["generator"]
    assert generator["type"] == "multiscale_anchor_generator"
    size_px, wideness = 8 * generator["anchor_scale"], generator["aspect_ratios"][0]
    expected = [size_px * wideness**0.5, size_px / wideness**0.5]
    np.testing.assert_allclose(result.levels[0].anchors[0], expected)


def test_a_generator_takes_only_levels_that_it_can_make():
    config = config_of("tf_multiscale")
    with pytest.raises(ak.ConfigError, match="sizes and ratios"):
        config.with_levels([ak.Level(x.stride, x.anchors / 2) for x in config.levels])
    with pytest.raises(ak.ConfigError, match="cannot be changed"):
        ak.tune(LINES, config, strides=[8, 16])


def test_short_side_resizing_follows_each_images_orientation():
    image_wh = [(500, 375), (375, 500), (1242, 375)]
    boxes = ak.Boxes.from_arrays([[50, 50, 30, 30]] * 3, image_wh=image_wh, image_index=[0, 1, 2])
    usual = Preprocessing((1333, 800), "short_side", padding=Padding(32))
    truth = as_labelled(boxes, usual)
    np.testing.assert_allclose(truth.wh_px[:, 0], [64, 64, 30 * 1333 / 1242])
    assert truth.padded_wh.tolist() == [[1088, 800], [800, 1088], [1344, 416]]


@pytest.mark.parametrize("scale", [Scale(0.25, 1), Scale(1, 3)])
def test_augmented_boxes_stay_inside_their_image(scale):
    boxes = dataset(sizes(200, 200))
    usual = Preprocessing((300, 300), "stretch", Augmentation((scale,)), padding=Padding())
    sample = draw_sample(as_labelled(boxes, usual), boxes.class_id, usual)
    assert (np.abs(sample.centre_xy * 300 - 150) + sample.wh_px / 2 <= 150 + 1e-6).all()
    assert (np.median(sample.wh_px / sample.labelled_wh_px) > 1) == (scale.low == 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "config", "verdict"),
    [
        ("voc2007_trainval", RPN, "keep"),
        ("voc2007_trainval", "torchvision:ssd300_vgg16", "keep"),
        ("voc2007_trainval", "detectron2/COCO-Detection/faster_rcnn_R_50_FPN_3x.yaml", "keep"),
        ("voc2007_trainval", "mmdetection/ssd/ssd300_coco.py", "keep"),
        ("bccd", RETINANET, "keep"),
        ("tt100k", RETINANET, "change"),
        ("tt100k", RPN, "change"),
        ("sroie", "mmdetection/retinanet/retinanet_r50_fpn_1x_coco.py", "change"),
        ("widerface", "torchvision:ssd300_vgg16", "change"),
        ("widerface", "mmdetection/ssd/ssdlite_*.py", "change"),
        ("widerface", "tf-object-detection/ssd_mobilenet_v2_fpnlite_*.config", "change"),
    ],
)
def test_verdicts_on_real_data(shared, name, config, verdict):
    if "/" in config:
        (config,) = (shared / "generators" / "configs").glob(config)
    assert ak.check(real_dataset(shared, name), config).verdict == verdict
