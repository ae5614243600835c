"""Models that users have changed."""

import copy

import pytest

pytest.importorskip("torchvision")

import numpy as np
import torch
from torch import nn
from torchvision.models.detection import FasterRCNN, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.ssd import SSD
from torchvision_support import assert_trains_with_the_anchors_of, changed, pasted

import anchorkit as ak

RATIOS = (0.5, 1, 2)
SIZES = ((16,), (32,), (64,))


class Pyramid(nn.Module):
    out_channels = 8

    def __init__(self, steps=(8, 2, 2), channels=3, padding=1):
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(8 if i else channels, 8, 3, step, padding), nn.BatchNorm2d(8))
            for i, step in enumerate(steps)
        )

    def forward(self, x):
        maps = {str(i): (x := stage(x)) for i, stage in enumerate(self.stages)}
        return maps if len(maps) > 1 else x


def build(kind=RetinaNet, sizes=SIZES, backbone=None, **options):
    name = "rpn_anchor_generator" if kind is FasterRCNN else "anchor_generator"
    options = {"min_size": 64, "max_size": 100, name: AnchorGenerator(sizes, RATIOS), **options}
    return kind(backbone or Pyramid(), 3, **options)


def ssd(**options):
    backbone = Pyramid()
    backbone.out_channels = [8] * 3
    return SSD(
        backbone, DefaultBoxGenerator([[2], [], [2, 3]], clip=False), (100, 70), 3, **options
    )


def test_changed_settings_are_read():
    grey = {"backbone": Pyramid((4, 2, 4), channels=1), "image_mean": [0], "image_std": [1]}
    model = build(min_size=(48, 80, 64), fg_iou_thresh=0.6, bg_iou_thresh=0.2, **grey).double()
    config = ak.read_config(model)
    assigner, preprocessing = config.detector.assigner, config.detector.preprocessing
    assert (config.strides, config.classes, config.generator.sizes) == ((4, 8, 32), 2, SIZES)
    assert (assigner.positive, assigner.negative) == (0.6, 0.2)
    assert preprocessing.input_size == (100, 64)
    assert str(preprocessing.augmentation) == "scale x0.75 to x1.2"  # 80 px meets max_size
    assert_trains_with_the_anchors_of(config, model.float(), channels=1)
    assert pasted(ak.read_config(config, size=32), model).transform.min_size == (24, 40, 32)


def test_the_lowest_limit_on_detections_counts():
    def limit(model):
        return ak.read_config(model).detector.max_detections[:2]

    assert limit(build(detections_per_img=7)) == limit(ssd(detections_per_img=7))
    assert limit(build(FasterRCNN, box_detections_per_img=500)) == (500, "box_detections_per_img")
    assert limit(build(FasterRCNN, rpn_post_nms_top_n_test=30)) == (30, "rpn_post_nms_top_n_test")


MODELS = {
    "retinanet": build,
    "one level": lambda: build(FasterRCNN, ((16, 32),), Pyramid((16,))),
    "stretched": lambda: build(FasterRCNN, fixed_size=(90, 70)),
    "no limit": lambda: build(max_size=100_000),
    "ssd": lambda: ssd(iou_thresh=0.4),
}


@pytest.mark.parametrize("recounted", [False, True])
@pytest.mark.parametrize("classes", [None, 5])
@pytest.mark.parametrize("name", MODELS)
def test_the_lines_change_a_wrapped_model(name, classes, recounted):
    model = MODELS[name]()
    wrapped = nn.DataParallel(model)
    config = changed(ak.read_config(wrapped, classes=classes), recounted=recounted)
    pasted(config, wrapped)
    assert_trains_with_the_anchors_of(config, model)
    again = ak.read_config(model)
    assert (again.detector, again.classes, again.problems) == (config.detector, classes or 2, ())


@pytest.mark.slow
@pytest.mark.parametrize("free_counts", [False, True])
@pytest.mark.parametrize("name", ["retinanet", "one level", "ssd"])
def test_from_boxes_to_a_training_step(name, free_counts):
    wh = np.random.default_rng(0).lognormal(np.log([90, 12]), 0.2, (200, 2))
    boxes = ak.Boxes.from_arrays(np.hstack([np.full_like(wh, 100), wh]), image_wh=(300, 200))
    model = MODELS[name]()
    assert ak.plan(boxes, model).options
    result = ak.tune(boxes, model, force=True, free_counts=free_counts, classes_from_data=True)
    exec(result.lines, {"model": model})
    assert_trains_with_the_anchors_of(result.planned, model)
    assert ak.read_config(model).levels == result.levels != result.config.levels
    assert ak.check(boxes, model).verdict == "keep"


@pytest.mark.skipif(not hasattr(torch, "compile"), reason="needs PyTorch 2")
def test_compiled_models_are_read():
    model = build()
    plain = ak.read_config(model).detector
    model.backbone = torch.compile(model.backbone)
    assert ak.read_config(torch.compile(model)).detector == plain


def test_the_model_is_left_as_it_was():
    model = build()
    model.backbone.stages[0].append(torch.ao.quantization.FakeQuantize())
    model.backbone.stages[1].register_forward_hook(lambda *call: call[2] + torch.rand(1))
    model.backbone.stages[2].eval()
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    modes = [module.training for module in model.modules()]
    ak.read_config(model)
    assert all(torch.equal(state[name], value) for name, value in model.state_dict().items())
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), random)


def test_grids_that_no_stride_gives_are_a_stated_assumption():
    config = ak.read_config(build(backbone=Pyramid(padding=0), min_size=800, max_size=1333))
    assert config.strides == pytest.approx((8, 16, 32), abs=1)
    assert any("close to" in sentence for sentence in config.assumptions)


def edited(model, path, value):
    *owners, name = path.split(".")
    setattr(model.get_submodule(".".join(owners)), name, value)
    return model


@pytest.mark.parametrize(
    ("make", "codes", "sizes"),
    [
        (lambda: build(sizes=((16, 32, 64),)), ["level_mismatch", "head_mismatch"], SIZES),
        (lambda: build(sizes=((16, 32),)), ["level_mismatch"], ((16, 32),) * 3),
        (
            lambda: build(FasterRCNN, (16, 32), Pyramid((16,))),
            ["level_mismatch", "head_mismatch"],
            ((16, 32),),
        ),
        (
            lambda: edited(build(), "anchor_generator", AnchorGenerator(SIZES, (1,))),
            ["head_mismatch"],
            SIZES,
        ),
        (
            lambda: edited(build(sizes=(20, 40, 80)), "anchor_generator.sizes", SIZES),
            ["stale_anchors"],
            SIZES,
        ),
    ],
)
def test_the_lines_fix_the_usual_mistakes(make, codes, sizes):
    model = make()
    config = ak.read_config(model)
    assert [problem.code for problem in config.harmful_problems] == codes
    assert config.generator.sizes == sizes
    assert_trains_with_the_anchors_of(config, pasted(config, model))
    assert ak.read_config(model).problems == ()


class Shifted(AnchorGenerator):
    def grid_anchors(self, *arguments):
        return [anchors + 4 for anchors in super().grid_anchors(*arguments)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: build(sizes=(8, 16, 32, 64, 128)), "feature maps is 3, but .* for 5"),
        (lambda: build(sizes=((16,), (32, 40), (64,))), r"\[3, 6, 3\] anchors per cell"),
        (lambda: build(sizes=(16, -32, 64)), "positive numbers"),
        (lambda: build(sizes=(16, float("nan"), 64)), "positive numbers"),
        (lambda: build(fg_iou_thresh=50), "IoU thresholds"),
        (lambda: build(min_size=0), "min_size"),
        (lambda: build(anchor_generator=Shifted(SIZES, RATIOS)), "its own grid_anchors"),
        (lambda: edited(build(), "transform", nn.Identity()), "GeneralizedRCNNTransform"),
        (lambda: edited(build(), "backbone", nn.Linear(7, 7)), "gives no feature maps"),
        (lambda: edited(build(), "backbone", nn.LazyConv2d(8, 3)), "run the model once"),
        (lambda: nn.Sequential(build(), build()), "2 detectors"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ak.ConfigError, match=message):
        ak.read_config(make())


def test_fcos_is_anchor_free(detection):
    with pytest.raises(ak.ConfigError, match="anchor-free"):
        ak.read_config(detection.fcos_resnet50_fpn())


def test_a_head_of_the_users_own_is_never_replaced():
    model = edited(build(), "head", nn.Identity())
    assert isinstance(pasted(changed(ak.read_config(model)), model).head, nn.Identity)
    with pytest.raises(NotImplementedError, match=r"\[2, 2, 2\] anchors per cell"):
        pasted(changed(ak.read_config(model), recounted=True), model)
