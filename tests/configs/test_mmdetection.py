"""MMDetection's RetinaNet, RPN and SSD configs."""

from dataclasses import replace

import numpy as np
import pytest
from configs_support import codes

from anchorkit.configs import apply_edit, plan_edit, read_config
from anchorkit.detector import Limit, Padding
from anchorkit.detector.assigners.grid_iou import Border
from anchorkit.detector.assigners.iou import Fallback, MaxIou
from anchorkit.detector.augmentation import Scale, Window
from anchorkit.errors import ConfigError

RETINA = """\
model = dict(
    data_preprocessor=dict(pad_size_divisor=32),
    backbone=dict(type='ResNet'),
    neck=dict(type='FPN', start_level=2, num_outs=2),
    bbox_head=dict(
        type='RetinaHead',
        num_classes=5,
        anchor_generator=dict(
            type='AnchorGenerator',
            octave_base_scale=4,  # of the stride
            scales_per_octave=2,
            ratios=[0.25, 1.0],
            strides=[16, 32])),
    train_cfg=dict(assigner=dict(type='MaxIoUAssigner', pos_iou_thr=0.5, neg_iou_thr=0.4)))
train_pipeline = [dict(type='Resize', scale=(400, 600), keep_ratio=True)]
train_dataloader = dict(dataset=dict(type='RepeatDataset', dataset=dict(pipeline=train_pipeline)))
test_dataloader = dict(dataset=dict(pipeline=train_pipeline))
"""
SSD = """\
model = dict(
    bbox_head=dict(type='SSDHead', num_classes=5, anchor_generator=dict(
        type='SSDAnchorGenerator', scale_major=False, basesize_ratio_range=(0.2, 0.9),
        strides=[16, 32, 100, 300], ratios=[[2], [2, 3], [2], [2]])),
    train_cfg=dict(assigner=dict(type='MaxIoUAssigner', pos_iou_thr=0.5, neg_iou_thr=0.5)))
train_pipeline = [dict(type='Resize', scale=(300, 300))]
"""
OLD_RPN = """\
model = dict(
    rpn_head=dict(type='RPNHead', num_classes=1, anchor_generator=dict(
        type='AnchorGenerator', scales=[2 ** i for i in range(2, 4)], ratios=[1], strides=[16])),
    roi_head=dict(bbox_head=[dict(num_classes=1), dict(num_classes=1)]))
train_cfg = dict(rpn=dict(allowed_border=3, assigner=dict(
    type='MaxIoUAssigner', pos_iou_thr=0.7, neg_iou_thr=0.3, min_pos_iou=0.2,
    gt_max_assign_all=False)))
data = dict(
    train=dict(pipeline=[
        dict(type='Resize', img_scale=[(900, 500), (900, 600)]),
        dict(type='Pad', size_divisor=16)]),
    test=dict(pipeline=[dict(type='MultiScaleFlipAug', img_scale=(900, 500),
        transforms=[dict(type='Resize', keep_ratio=True)])]))
"""


@pytest.fixture
def save(tmp_path):
    def saved(text, base=None):
        if base:
            (tmp_path / "base.py").write_text(base)
        (tmp_path / "own.py").write_text("_base_ = 'base.py'\n" * bool(base) + text)
        return tmp_path / "own.py"

    return saved


def with_generator(settings):
    return f"model = dict(bbox_head=dict(anchor_generator=dict({settings})))\n"


def with_pipeline(transforms):
    return f"train_dataloader = dict(dataset=dict(dataset=dict(pipeline=[{transforms}])))\n"


def written(path, options=None, **changes):
    config = read_config(path, **options or {})
    new = replace(config.generator, **changes)
    apply_edit(plan_edit(config, new.levels))
    found = read_config(path)
    assert (found.generator, found.classes, found.problems) == (new, config.classes, ())
    assert found.input_size == config.input_size
    assert not plan_edit(read_config(path, **options or {}), new.levels).changed
    return path.read_text()


def test_a_retinanet(save):
    config = read_config(save(RETINA))
    side = 64 * 2**0.5
    expected = [[128, 32], [2 * side, side / 2], [64, 64], [side, side]]
    np.testing.assert_allclose(config.levels[0].anchors, expected)
    assert (config.resize, config.input_size, config.classes) == ("short_side", (600, 400), 5)
    assert config.problems == config.assumptions == ()


def test_the_layout_of_version_2(save):
    path = save(OLD_RPN)
    config = read_config(path)
    steps = config.detector.preprocessing
    assert (config.generator.scales, steps.padding) == ((4, 8), Padding(16))
    assert steps.augmentation.steps == (Scale(1, 1.2),)
    assert config.detector.assigner == MaxIou(
        positive=0.7,
        negative=0.3,
        fallback=Fallback("first", "last_box", 0.2),
        border=Border("drop", 3, 16),
    )
    text = written(path, {"classes": 7, "size": 250}, scales=(3, 5))
    assert text == (
        OLD_RPN.replace("[2 ** i for i in range(2, 4)]", "[3, 5]")
        .replace("dict(num_classes=1)", "dict(num_classes=7)")
        .replace("900, 500", "450, 250")
        .replace("900, 600", "450, 300")
    )


def test_only_what_changed_is_written(save):
    assert written(save(RETINA), ratios=(0.5, 1)) == RETINA.replace("0.25", "0.5")
    own = written(save("", RETINA), scales=(2, 3), base_sizes=(16, 40))
    settings = "base_sizes=[16, 40], scales=[2, 3], octave_base_scale=None, scales_per_octave=None"
    assert own.endswith(with_generator(settings))


def test_a_base_that_is_imported(save, tmp_path):
    (tmp_path / "base.py").write_text(RETINA)
    text = written(save("with read_base():\n    from .base import *\n"), scales=(2, 3))
    assert "model['bbox_head']['anchor_generator']['scales'] = [2, 3]" in text


def test_a_stock_base_that_is_not_here(save):
    path = save("_base_ = 'absent::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py'\n")
    assert read_config(path).strides == (4, 8, 16, 32, 64)
    assert written(path, {"classes": 2}, scales=(4,)).count("num_classes=2") == 2


def test_scales_beside_inherited_octave_keys(save):
    path = save(with_generator("scales=[3]"), RETINA)
    (problem,) = read_config(path).harmful_problems
    assert (problem.code, problem.line) == ("scales_with_octave", 2)
    assert "octave_base_scale=None, scales_per_octave=None, scales=[3]" in written(path)


def test_octave_keys_beside_inherited_scales(save):
    base = RETINA.replace("octave_base_scale=4", "scales=[8]").replace("scales_per_octave=2,", "")
    path = save(with_generator("octave_base_scale=2, scales_per_octave=1"), base)
    assert read_config(path).generator.scales == (2,)
    assert "scales=None" in written(path)
    assert "scales=[5], octave_base_scale=None" in written(path, scales=(5,))


def test_ssd_sizes(save):
    path = save(SSD)
    generator = read_config(path).generator
    assert (generator.min_sizes, generator.max_sizes) == ((30, 60, 165, 270), (60, 165, 270, 375))
    assert "min_sizes" not in written(path, ratios=((2, 4), (2, 3), (2,), (2,)))
    assert "max_sizes=[60, 165, 270, 375]" in written(path, min_sizes=(20, 60, 165, 270))
    with pytest.raises(ConfigError, match="made for one input size"):
        read_config(path, size=512)


@pytest.mark.parametrize("setting", ["basesize_ratio_range=(0.1, 0.9)", "input_size=320"])
def test_an_ssd_range_that_cannot_be_built(save, setting):
    path = save(with_generator(setting), SSD)
    assert [problem.code for problem in read_config(path).harmful_problems] == ["ssd_size_range"]
    assert "min_sizes=" in written(path)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (with_generator("strides=[8, 16]"), "strides_mismatch"),
        ("train_pipeline = [dict(type='Resize', scale=(64, 64))]", "ignored_setting"),
    ],
)
def test_mistakes_that_only_the_user_can_fix(save, text, code):
    config = read_config(save(text, RETINA))
    assert codes(config) == codes(config.with_levels(config.levels)) == {code}
    assert config.input_size == (600, 400)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (RETINA, None),
        (f"{RETINA}model['test_cfg'] = dict(max_per_img=-1)", None),
        (f"{RETINA}model['test_cfg'] = dict(max_per_img=50)", (50, "model.test_cfg")),
        (
            f"{OLD_RPN}test_cfg = dict(rpn=dict(max_per_img=80), rcnn=dict(max_per_img=500))",
            (80, "test_cfg.rpn"),
        ),
        ("_base_ = 'absent::faster-rcnn_r50_fpn_1x_coco.py'", (100, "model.test_cfg.rcnn")),
        ("_base_ = 'absent::retinanet_r50_fpn_1x_coco.py'", (100, "model.test_cfg")),
        ("_base_ = 'absent::yolov3_d53_8xb8-ms-608-273e_coco.py'", (100, "model.test_cfg")),
        ("_base_ = 'absent::yolov5_s-v61_syncbn_8xb16-300e_coco.py'", (300, "model.test_cfg")),
        ("model = dict(bbox_head=dict(type='YOLOXHead'), test_cfg=dict(max_per_img=9))", None),
    ],
)
def test_the_lowest_limit_on_detections_counts(save, text, limit):
    found = read_config(save(text)).detector.max_detections
    assert found == (limit and Limit(limit[0], f"{limit[1]}.max_per_img"))


RESIZE = "dict(type='Resize', scale=(600, 400), keep_ratio=True)"
CROP = "dict(type='RandomCrop', crop_type='relative', crop_size=(0.5, 0.5))"


@pytest.mark.parametrize(
    ("transforms", "steps"),
    [
        (f"{CROP}, {RESIZE}", (Window(0.5, 0.5, 1),)),
        (f"{RESIZE}, {CROP}, dict(type='Expand')", ()),
        (f"dict(type='Mosaic', img_scale=(600, 400)), {RESIZE}", (Scale(0.5, 0.5),)),
        (
            "dict(type='RandomChoiceResize', scales=[200, 300], keep_ratio=True)",
            (Scale(0.37, 0.56),),  # a 4:3 image gets a short side of 150 to 225 px, for 400
        ),
        (
            f"dict(type='RandomChoice', transforms=[[{RESIZE}], [{RESIZE.replace('400', '300')}]])",
            (Scale(0.75, 1),),
        ),
    ],
)
def test_pipelines(save, transforms, steps):
    found = read_config(save(with_pipeline(transforms), RETINA)).detector.preprocessing
    assert found.augmentation.steps == steps


def test_a_new_size_reaches_crops_and_pads(save):
    transforms = (
        "dict(type='RandomResize', scale=(600, 600), ratio_range=(0.5, 2), keep_ratio=True), "
        "dict(type='RandomCrop', crop_size=(600, 600)), dict(type='Pad', size=(600, 600))"
    )
    path = save(with_pipeline(transforms), RETINA)
    # The short side of a 4:3 image is 225 to 900 px in training, and 400 px in testing.
    assert read_config(path).detector.preprocessing.augmentation.steps == (Scale(0.56, 2.25),)
    assert transforms.replace("600", "300") in written(path, {"size": 200})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_generator("ratios=[0]"), "expected an aspect ratio"),
        (with_generator("octave_base_scale=1e999"), "expected a size from"),
        (with_generator("scales_per_octave=10**8"), "anchors in each cell"),
        (with_generator("base_sizes=[4]"), "each of the 2 strides"),
        (with_generator("strides=[32, 16]"), "finest to the coarsest"),
        (with_generator("ratios=load()"), "only by running"),
        (with_generator("type='LegacyAnchorGenerator'"), "not modelled"),
        (with_pipeline("dict(type='FixShapeResize')"), "FixShapeResize is not modelled"),
        ("model = dict(query_head=dict(), train_cfg=[dict()])", "by queries, as Co-DETR"),
        ("model = dict(train_cfg=[dict()])", "expected one dict of training settings"),
        ("model = dict(train_cfg=settings())", "only by running"),
        ("model = dict(train_cfg=dict(assigner=None))", "model.train_cfg has no assigner"),
        ("model = dict(bbox_head=dict(type='FreeAnchorRetinaHead'))", "own predictions"),
        ("model = dict(train_cfg=dict(assigner=dict(type='UniformAssigner')))", "MaxIoUAssigner"),
        ("model = dict(train_cfg=dict(assigner=dict(pos_iou_thr=50)))", "expected an IoU"),
    ],
)
def test_errors_name_their_line(save, text, message):
    with pytest.raises(ConfigError, match=rf"own\.py:2: .*{message}"):
        read_config(save(text, RETINA))
