"""Outputs as runtimes give them: other layouts, number types, activations and orders."""

from dataclasses import replace

import numpy as np
import pytest
from layer_support import (
    COCO_ANCHORS,
    assert_same_detections,
    detection_rows,
    every_golden,
    golden,
    random_outputs,
)

from anchorkit import AnchorkitError, Head

LAYOUTS = {
    "nchw": lambda x: x.reshape(len(x), -1, *x.shape[3:]),
    "nhwc": lambda x: x.reshape(len(x), -1, *x.shape[3:]).transpose(0, 2, 3, 1),
    "nahwc": lambda x: x.transpose(0, 1, 3, 4, 2),
    "nhwac": lambda x: x.transpose(0, 3, 4, 1, 2),
    "nasc": lambda x: x.reshape(*x.shape[:3], -1).transpose(0, 1, 3, 2),
}


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def deployed(case, layout="nchw", activated=False):
    outputs = []
    for raw in case.raw:
        logits = raw.reshape(len(raw), -1, 5 + case.head.classes, *raw.shape[2:]).astype(float)
        values = sigmoid(logits) if activated else logits
        if activated == "except_wh":
            values[:, :, 2:4] = logits[:, :, 2:4]
        if activated and case.head.softmax:
            values[:, :, 5:] = (
                np.exp(logits[:, :, 5:]) / np.exp(logits[:, :, 5:]).sum(2)[:, :, None]
            )
        outputs.append(np.ascontiguousarray(LAYOUTS[layout](values), dtype=np.float32))
    return outputs


def quantise(values, dtype):
    low, high = min(values.min(), 0), values.max()
    scale = float(high - low) / 255
    zero_point = round(-low / scale) + np.iinfo(dtype).min
    stored = (values / scale + zero_point).round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return stored.astype(dtype), (scale, zero_point), (stored - zero_point) * scale


@pytest.mark.slow
@every_golden
@pytest.mark.parametrize("activated", [False, True, "except_wh"])
def test_each_layout_in_any_order_gives_the_goldens_detections(name, activated):
    case = golden(name)
    for layout in LAYOUTS:
        outputs = deployed(case, layout, activated)
        options = {"input_size": case.input_wh} if layout == "nasc" else {}
        if name == "v2_scales":  # five anchors and five rows, nine fields and nine columns
            options["layout"] = layout
        found = case.detect(outputs[1:] + outputs[:1], activated=activated, **options)
        assert_same_detections(found, case["dets"])


@every_golden
def test_decoded_rows_give_the_goldens_detections(name):
    case = golden(name)
    rows = case.head.decode(case.raw)
    assert_same_detections(case.detect(rows, input_size=case.input_wh), case["dets"])
    fractions = rows.copy()
    fractions[..., :4] /= np.tile(case.input_wh, 2)
    options = {"layout": "decoded_fractions", "input_size": case.input_wh}
    assert_same_detections(case.detect(fractions, **options), case["dets"])
    np.testing.assert_allclose(case.head.decode(fractions, **options), rows, rtol=1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("activated", [False, True, "except_wh"])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_decode_takes_each_layout(layout, activated, library):
    case, xp = golden("v4_diou_wide"), pytest.importorskip(library)
    outputs = [xp.asarray(each) for each in deployed(case, layout, activated)[::-1]]
    rows = case.head.decode(outputs, layout=layout, activated=activated, input_size=case.input_wh)
    np.testing.assert_allclose(rows, case.head.decode(case.raw), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layout", ["nchw", "nhwc", "nasc"])
def test_one_image_needs_no_batch_axis(layout):
    case = golden("v5_stock")
    outputs = [each[0] for each in deployed(case, layout)]
    assert_same_detections(case.detect(outputs, input_size=case.input_wh), case["dets"])


@every_golden
@pytest.mark.parametrize(("dtype", "layout"), [(np.int8, "nchw"), (np.uint8, "nhwc")])
@pytest.mark.parametrize("activated", [False, True])
def test_quantised_outputs_give_what_their_floats_do(name, dtype, layout, activated):
    case = golden(name)
    levels = [quantise(each, dtype) for each in deployed(case, layout, activated)[::-1]]
    stored, pairs, floats = zip(*levels, strict=True)
    options = {"activated": activated}
    want = detection_rows(case.detect(floats, **options))
    assert_same_detections(case.detect(stored, quantization=pairs, **options), want)
    rows = case.head.decode(stored, quantization=pairs, **options)
    np.testing.assert_allclose(rows, case.head.decode(floats, **options), rtol=1e-6)


@pytest.mark.parametrize("conf_thresh", [0, 0.01, 0.25, 0.5, 0.500006, 0.7, 1])
@pytest.mark.parametrize("activated", [False, True])
def test_float16_gives_what_its_float32_does(conf_thresh, activated):
    case = golden("v3_saturated")
    halves = [each.astype(np.float16) for each in deployed(case, activated=activated)]
    options = {"conf_thresh": conf_thresh, "activated": activated}
    want = case.detect([each.astype(np.float32) for each in halves], **options)
    np.testing.assert_array_equal(
        detection_rows(case.detect(halves, **options)), detection_rows(want)
    )


@pytest.mark.parametrize(
    ("really", "claimed", "message"),
    [
        (True, False, "pass activated=True"),
        ("except_wh", False, "pass activated='except_wh'"),
        (False, True, "no sigmoid was applied; pass activated=False"),
        ("except_wh", True, "pass activated='except_wh'"),
        (True, "except_wh", "pass activated=True"),
    ],
)
@every_golden
def test_a_wrong_claim_about_the_sigmoid_is_noticed(name, really, claimed, message):
    case = golden(name)
    for call in (case.head.detect, case.head.decode):
        with pytest.raises(AnchorkitError, match=message):
            call(deployed(case, activated=really), activated=claimed)


def test_a_sigmoid_applied_twice_is_noticed():
    case = golden("v5_basic")
    with pytest.raises(AnchorkitError, match="applied twice"):
        case.detect([sigmoid(each) for each in deployed(case, activated=True)], activated=True)


def test_a_sigmoid_applied_twice_is_noticed_on_a_flat_quantised_background():
    head = Head("v5", anchors=[[20, 20]], strides=[8], classes=1)
    output = np.full((1, 6, 40, 40), 128, np.uint8)
    output[0, 4:, 3, 7] = 186
    with pytest.raises(AnchorkitError, match="applied twice"):
        head.detect([output], activated=True, quantization=(1 / 255, 0))


def test_a_sigmoid_in_place_of_the_softmax_is_noticed():
    case = golden("v2_stock_voc")
    with pytest.raises(AnchorkitError, match="softmax was not applied"):
        case.detect([sigmoid(case.raw[0])], activated=True)


def test_made_up_and_untrained_outputs_raise_no_false_alarm():
    case, rng = golden("v5_basic"), np.random.default_rng(0)
    untrained = [sigmoid(rng.normal(0, 0.02, raw.shape)) for raw in case.raw]
    assert len(case.head.detect(untrained, activated=True)) == 2
    for make in (np.zeros, np.ones, rng.random):
        assert len(case.head.detect([make(raw.shape) for raw in case.raw])) == 2


def test_rows_that_are_not_what_the_layout_says():
    case = golden("v5_basic")
    rows = case.head.decode(case.raw)
    with pytest.raises(AnchorkitError, match='pass layout="decoded_fractions"'):
        case.head.detect(rows / [96, 96, 96, 96, 1, 1, 1, 1, 1])
    with pytest.raises(AnchorkitError, match='pass layout="decoded"'):
        case.head.detect(rows, layout="decoded_fractions", input_size=96)
    with pytest.raises(AnchorkitError, match="each level's raw output"):
        case.head.detect(np.concatenate([x.reshape(2, -1, 9) for x in deployed(case, "nasc")], 1))


def test_shapes_that_fit_two_layouts_are_refused():
    head = Head("v2", anchors=COCO_ANCHORS[:2], strides=[32], classes=1)
    outputs = random_outputs(np.random.default_rng(0), head, 1, (384, 384))
    with pytest.raises(AnchorkitError, match='pass layout="nchw" or layout="nhwc"'):
        head.detect(outputs)
    assert len(head.detect(outputs, layout="nchw")) == 1


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["v2_stock_voc", "v5_80_classes", "v3_wide"])
def test_a_wrong_class_count_names_the_right_one(name, layout):
    case = golden(name)
    with pytest.raises(AnchorkitError, match=f"classes={case.head.classes} would fit"):
        replace(case.head, classes=7).detect(deployed(case, layout))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda x: [x[0], x[1][..., :5], x[2]], {}, "fit no one input size"),
        (lambda x: [each[:, :26] for each in x], {}, "no class count fits"),
        (lambda x: x[:2], {}, "expected 3 of 4 axes"),
        (lambda x: [x[0][:1], *x[1:]], {}, "one batch size"),
        (lambda x: [], {}, "expected 3"),
        (lambda x: [each.tolist() for each in x], {}, "expected NumPy arrays or torch tensors"),
        (lambda x: np.zeros((1, 84, 8400)), {}, "anchor-free"),
        (lambda x: np.zeros((1, 567, 85)), {}, "classes=80 would fit"),
        (lambda x: [each.astype(np.int8) for each in x], {}, "pass quantization with"),
        (list, {"quantization": [(0.1, 0)] * 2}, "each of the 3 outputs"),
        (list, {"quantization": [(-128, 0.004)] * 3}, "a positive scale, then a whole number"),
        (list, {"input_size": 128}, "grids make 96x96"),
        (list, {"layout": "chw"}, "layout is 'chw'"),
        (list, {"activated": "yes"}, "activated is 'yes'"),
    ],
)
def test_outputs_that_do_not_fit(change, options, message):
    case = golden("v5_basic")
    with pytest.raises(AnchorkitError, match=message):
        case.head.detect(change(case.raw), **options)


def test_flattened_grids_need_the_input_size():
    case = golden("v5_basic")
    with pytest.raises(AnchorkitError, match="pass input_size="):
        case.detect(deployed(case, "nasc"))
    with pytest.raises(AnchorkitError, match="do not fit the input size"):
        case.detect(deployed(case, "nasc"), input_size=128)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_tensors_that_numpy_cannot_view(device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    case = golden("v5_basic")
    tensors = [torch.tensor(raw, device=device).bfloat16() for raw in case.raw]
    want = detection_rows(case.detect([tensor.float().cpu().numpy() for tensor in tensors]))
    assert_same_detections(case.detect(tensors), want)
