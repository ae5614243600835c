from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("torch", reason="the tests of the loss need the `torch` extra")

import torch
from hypothesis import given
from hypothesis import strategies as st
from layer_support import COCO_ANCHORS, golden, random_outputs, random_targets
from layer_support_torch import assert_same_gradients, evaluate, fix_shapes, leaves
from models_support import write_yaml

from anchorkit import AnchorkitError, Head, read_config
from anchorkit.geometry.boxes import BoxPairs, corners
from anchorkit.nn import YoloLoss, darknet
from anchorkit.nn.darknet import DARKNET_IOU_GAIN, MAX_IOU_WEIGHT

each_flavour = pytest.mark.parametrize(
    "name", ["v2_stock_voc", "v3_stock", "v4_stock_ciou", "v4_ciou_new_coords", "v5_stock"]
)


def assert_same_result(got, want):
    np.testing.assert_allclose(got[0], want[0], rtol=1e-5)
    assert_same_gradients(got[1], want[1])


def stock_result(case, device="cpu", targets=None):
    targets = case["targets"] if targets is None else targets
    return evaluate(YoloLoss(case.head), leaves(case.raw, device), targets)


@pytest.mark.slow
@given(
    st.sampled_from([("v3", 1), ("v4", 1.2), ("v4", 2), ("v5", 2)]),
    st.sampled_from([0.0, 0.1, 0.3, 0.5, 0.7]),
    st.integers(0, 1000),
)
def test_skipping_work_on_the_cpu_changes_nothing(kind, thresh, seed):
    flavour, scale = kind
    masks = [[0], [1, 2, 3, 4], [4, 5, 6]]
    head = Head(
        flavour, anchors=COCO_ANCHORS, strides=[8, 16, 32], masks=masks, classes=3, scale_x_y=scale
    )
    settings = {} if flavour == "v5" else {"ignore_thresh": thresh, "truth_thresh": thresh + 0.35}
    criterion, rng = YoloLoss(head, **settings), np.random.default_rng(seed)
    outputs = leaves([2 * raw for raw in random_outputs(rng, head, 3, (160, 96))])
    targets = random_targets(rng, 40, 3, 3)
    want = evaluate(criterion, outputs, targets)
    with pytest.MonkeyPatch.context() as patch:
        fix_shapes(patch)
        patch.setattr(darknet, "_PAIRS_AT_ONCE", 5000)
        assert_same_result(evaluate(criterion, outputs, targets), want)


@each_flavour
def test_padding_and_boxes_without_area_change_nothing(name, device):
    case = golden(name)
    extra = [[-1] * 6, [-1, 99, np.nan, 1e9, 5, 5], [0, 0, 0.5, 0.5, 0.3, 0]]
    padded = np.insert(case["targets"], [0, 3, 3], extra, axis=0)
    assert_same_result(stock_result(case, device, padded), stock_result(case))


@each_flavour
@pytest.mark.parametrize("targets", [[], np.zeros((0, 6)), torch.empty(0)])
def test_no_targets_leave_only_objectness(name, targets, device):
    (total, box, obj, cls, iou), grads = stock_result(golden(name), device, targets)
    assert total == obj > 0 == box == cls == iou
    assert all(np.isfinite(grad).all() for grad in grads)


@each_flavour
def test_huge_logits_stay_finite(name, device):
    case = golden(name)
    options = {"fl_gamma": 0.5} if case.head.flavour == "v5" else {}
    for scale in (30, 1e4):
        outputs = leaves([raw * scale for raw in case.raw], device)
        numbers, grads = evaluate(YoloLoss(case.head, **options), outputs, case["targets"])
        assert np.isfinite(numbers).all()
        assert all(np.isfinite(grad).all() for grad in grads)


@each_flavour
def test_a_diverged_model_gives_nan_and_no_warning(name, device):
    case = golden(name)
    outputs = leaves([raw * np.float32("nan") for raw in case.raw], device)
    assert YoloLoss(case.head)(outputs, case["targets"]).total.isnan()


@each_flavour
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_computes_in_float32(name, dtype, device):
    case = golden(name)
    criterion, halves = YoloLoss(case.head), leaves(case.raw, device, dtype)
    with torch.autocast(device, dtype):
        got = evaluate(criterion, halves, case["targets"])
    want = evaluate(criterion, [raw.float() for raw in halves], case["targets"])
    np.testing.assert_allclose(got[0], want[0], rtol=1e-5)
    assert_same_gradients(got[1], want[1], rtol=0.05)


@each_flavour
def test_channels_last_yolov5s_own_layout_and_slices_of_a_wider_output(name, device):
    case = golden(name)
    criterion, want = YoloLoss(case.head), stock_result(case)

    def nahwc(raw):
        return raw.unflatten(1, (-1, 5 + case.head.classes)).movedim(2, -1).contiguous()

    def channels_last(raw):
        return raw.contiguous(memory_format=torch.channels_last)

    def later_channels(raw):
        return torch.cat([-raw, raw], 1)[:, raw.shape[1] :]

    def without_mask_fields(raw):
        return torch.cat([nahwc(raw), -nahwc(raw)], -1)[..., : 5 + case.head.classes]

    for change in (nahwc, channels_last, later_channels, without_mask_fields):

        def changed(outputs, targets, change=change):
            return criterion([change(raw) for raw in outputs], targets)

        assert_same_result(evaluate(changed, leaves(case.raw, device), case["targets"]), want)


def test_levels_may_differ_in_type_and_layout(device):
    case = golden("v5_basic")
    criterion, outputs = YoloLoss(case.head), leaves(case.raw, device)
    outputs[0] = outputs[0].half()
    outputs[1] = outputs[1].contiguous(memory_format=torch.channels_last)
    got = evaluate(criterion, outputs, case["targets"])
    want = evaluate(criterion, [raw.float().contiguous() for raw in outputs], case["targets"])
    np.testing.assert_allclose(got[0], want[0], rtol=1e-5)
    assert_same_gradients(got[1], want[1], rtol=0.05)


@pytest.mark.parametrize("in_numpy", [False, True])
def test_the_written_out_ciou_gradient_is_autograds(in_numpy):
    """Whole numbers make many boxes share an edge, touch or be equal."""
    rng = np.random.default_rng(0)
    boxes = np.dstack([rng.integers(1, 6, (4, 2, 2000)), rng.uniform(0.01, 6, (4, 2, 2000))])
    centre, size, *other = (torch.tensor(part, requires_grad=True) for part in boxes)
    ciou = BoxPairs(corners(centre, size), corners(*other), 1e-7).measure("ciou")
    want = [ciou.detach(), *torch.autograd.grad(ciou.sum(), [centre, size])]
    boxes = boxes if in_numpy else torch.from_numpy(boxes)
    got = BoxPairs(corners(*boxes[:2]), corners(*boxes[2:]), 1e-7).ciou_with_gradient()
    for got_part, want_part in zip(got, want, strict=True):
        np.testing.assert_allclose(got_part, want_part, atol=1e-12)


def test_v5_balances_levels_by_stride_not_by_position():
    case = golden("v5_basic")
    head = replace(case.head, strides=case.head.strides[::-1], masks=case.head.masks[::-1])
    numbers, grads = evaluate(YoloLoss(head), leaves(case.raw[::-1]), case["targets"])
    assert_same_result((numbers, grads[::-1]), stock_result(case))


def test_validating_first_does_not_spoil_training():
    case = golden("v4_stock_ciou")
    criterion = YoloLoss(case.head)
    with torch.inference_mode():
        criterion(leaves(case.raw), case["targets"])
    assert_same_result(evaluate(criterion, leaves(case.raw), case["targets"]), stock_result(case))


def test_v5s_default_gains_follow_levels_classes_and_size():
    case = golden("v5_weights_two_levels")  # 160 x 128, 4 classes
    given = YoloLoss(case.head, box=0.075, obj=1.5 / 16, cls=0.0375)
    assert_same_result(stock_result(case), evaluate(given, leaves(case.raw), case["targets"]))


def config(name, input_size=(640, 640), **settings):
    return SimpleNamespace(head=golden(name).head, loss_settings=settings, input_size=input_size)


def test_a_hyp_files_gains_are_scaled_as_yolov5_scales_them():
    hyp = config("v5_weights_two_levels", (320, 320), box=0.1, obj=0.8, cls=0.4, anchor_t=3)
    settings = YoloLoss.from_config(hyp).settings
    assert (settings.box, settings.obj, settings.cls) == pytest.approx((0.15, 0.3, 0.03))
    assert YoloLoss.from_config(hyp, box=1).settings.box == 1


def test_another_class_count_changes_the_head_and_v5s_class_gain(tmp_path):
    hyp = read_config(write_yaml(tmp_path / "m.yaml", classes=80))  # two levels
    criterion = YoloLoss.from_config(hyp, classes=20)
    assert criterion.head == replace(hyp.head, classes=20)
    assert criterion.settings.cls == pytest.approx(0.5 * 20 / 80 * 3 / 2)
    with pytest.raises(AnchorkitError, match="classes is 0"):
        YoloLoss.from_config(hyp, classes=0)
    with pytest.raises(AnchorkitError, match="expected the result of read_config"):
        YoloLoss.from_config("yolov5s.yaml")


def test_a_cfgs_iou_normalizer_is_converted_only_for_an_iou_loss():
    stock = {"iou_loss": "ciou", "iou_thresh": 0.213, "ignore_thresh": 0.7, "max_delta": [5] * 3}
    from_cfg = YoloLoss.from_config(config("v4_iou", iou_normalizer=0.07, **stock))
    assert from_cfg.settings == YoloLoss(from_cfg.head).settings
    assert from_cfg.settings.iou_normalizer == 0.07 * DARKNET_IOU_GAIN
    large = YoloLoss.from_config(config("v4_iou", iou_loss="giou", iou_normalizer=0.75))
    assert large.settings.iou_normalizer == MAX_IOU_WEIGHT
    squared_error = YoloLoss.from_config(config("v4_iou", iou_loss="mse", iou_normalizer=0.5))
    assert squared_error.settings.iou_normalizer == 0.5
    assert YoloLoss(from_cfg.head, iou_loss="mse").settings.iou_normalizer == 0.75


@pytest.mark.parametrize("name", ["yolov2-voc.cfg", "yolov3.cfg", "yolov4.cfg", "yolov5s.yaml"])
def test_a_stock_config_gives_the_default_loss(name, shared):
    stock = read_config(next((shared / "configs").rglob(name)))
    rng = np.random.default_rng(0)
    outputs = leaves(random_outputs(rng, stock.head, 1, stock.input_size))
    targets = random_targets(rng, 10, 1, stock.classes)
    want = evaluate(YoloLoss(stock.head), outputs, targets)
    assert_same_result(evaluate(YoloLoss.from_config(stock), outputs, targets), want)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("v5_basic", {"ignore_thresh": 0.7}, "v5 loss has no setting 'ignore_thresh'; it takes"),
        ("v4_iou", {"max_delta": 5}, "no setting 'max_delta'"),
        ("v4_iou", {"iou_loss": "siou"}, "iou_loss is 'siou'"),
        ("v4_iou", {"obj_normalizer": [1, 2]}, "one per level"),
        ("v3_basic", {"ignore_thresh": -1}, "ignore_thresh is -1"),
    ],
)
def test_bad_settings(name, settings, message):
    with pytest.raises(AnchorkitError, match=message):
        YoloLoss(golden(name).head, **settings)


BAD_ROWS = [
    ([0, 0, 40, 50, 20, 20], "Divide pixels"),
    ([0, 4, 0.5, 0.5, 0.2, 0.2], "class is 4; expected a whole number from 0 to 3"),
    ([2, 0, 0.5, 0.5, 0.2, 0.2], "image is 2; expected its place in the batch, from 0 to 1"),
]


@pytest.mark.parametrize(("row", "message"), BAD_ROWS)
def test_bad_targets(row, message, device):
    with pytest.raises(AnchorkitError, match=message):
        stock_result(golden("v5_basic"), device, torch.tensor([row], device=device))


@pytest.mark.parametrize("row", [row for row, _ in BAD_ROWS])
def test_bad_targets_that_no_host_check_sees_make_the_loss_nan(row, device, monkeypatch):
    monkeypatch.setattr("anchorkit.nn.loss.check_targets", lambda *arguments: None)
    numbers, _ = stock_result(golden("v3_basic"), device, [row])
    assert np.isnan(numbers).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: [raw[:, :21] for raw in x], "classes=2 would fit"),
        (lambda x: x[::-1], "fit no one input size"),
        (lambda x: x[:2], "a tensor for each of the strides"),
        (lambda x: [raw.detach().numpy() for raw in x], "ndarray"),
    ],
)
def test_outputs_that_do_not_fit(change, message):
    case = golden("v5_basic")
    with pytest.raises(AnchorkitError, match=message):
        YoloLoss(case.head)(change(leaves(case.raw)), case["targets"])
