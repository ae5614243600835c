import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layer_support import assert_same_detections, detection_rows, golden, random_outputs

from anchorkit import AnchorkitError, Head
from anchorkit.geometry.placement import Placement
from anchorkit.head.nms import Overlap, nms


def plain_nms(xyxy, group, thresh, beta):
    kept = []
    for i, box in enumerate(xyxy):
        others = xyxy[[j for j in kept if group[j] == group[i]]]
        shared = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
        both = shared.clip(0).prod(1)
        areas = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1)
        overlap = both / (areas - both)
        if beta:
            hull = np.maximum(box[2:], others[:, 2:]) - np.minimum(box[:2], others[:, :2])
            shift = (box[:2] + box[2:] - others[:, :2] - others[:, 2:]) / 2
            overlap -= ((shift**2).sum(1) / (hull**2).sum(1)) ** beta
        if not (overlap > thresh).any():
            kept.append(i)
    return kept


@given(
    st.sampled_from([0, 1, 128, 129, 700]),
    st.sampled_from([1, 3, 40]),
    st.sampled_from([0.0, 0.2, 0.45, 0.7]),
    st.sampled_from([None, 0.6]),
    st.sampled_from([None, 1, 30]),
    st.integers(0, 1000),
)
def test_nms_equals_the_plain_loop(count, groups, thresh, beta, limit, seed):
    rng = np.random.default_rng(seed)
    low = rng.uniform(0, rng.choice([10, 100]), (count, 2))
    xyxy = np.hstack([low, low + rng.lognormal(3, 0.5, (count, 2))])
    group = rng.integers(groups, size=count)
    kept = nms(xyxy.T.reshape(2, 2, -1), group, Overlap(thresh, beta), limit)
    assert kept.tolist() == plain_nms(xyxy, group, thresh, beta)[:limit]


@pytest.mark.parametrize("name", ["v2_stock_voc", "v3_stock", "v4_stock_ciou", "v5_stock"])
def test_the_defaults_are_the_flavours_own(name):
    case = golden(name)
    assert_same_detections(case.head.detect(case.raw, image_wh=case["image_wh"]), case["dets"])


def test_thresholds_are_strict():
    head = Head("v3", anchors=[[24, 8]], strides=[8], classes=1)
    outputs = [np.zeros((1, 6, 1, 2))]  # scores of 1 / 4, and an IoU of 1 / 2
    assert len(head.detect(outputs, conf_thresh=0.25)[0]) == 0
    assert len(head.detect(outputs, conf_thresh=0.249, nms_thresh=0.5)[0]) == 2
    assert len(head.detect(outputs, conf_thresh=0, nms_thresh=0.499)[0]) == 1


def test_v5_considers_its_best_30000_candidates_and_darknet_all():
    found = {}
    for flavour in ("v3", "v5"):
        head = Head(flavour, anchors=[[2, 2]], strides=[8], classes=80)
        outputs = random_outputs(np.random.default_rng(0), head, 1, (160, 160))
        options = {"conf_thresh": 0, "nms_thresh": 1, "multi_label": True, "max_det": None}
        found[flavour] = head.detect(outputs, **options)[0].confidence
    assert len(found["v3"]) == 32_000
    np.testing.assert_array_equal(found["v5"], found["v3"][:30_000])


@pytest.mark.parametrize("image_wh", [(640, 480), [640, 480], [(640, 480)] * 2, "640x480"])
def test_ways_to_give_the_image_size(image_wh):
    case = golden("v5_basic")
    want = detection_rows(case.detect(case.raw, image_wh=np.array([[640, 480]] * 2)))
    assert_same_detections(case.detect(case.raw, image_wh=image_wh), want)


def test_without_an_image_size_boxes_stay_in_input_pixels():
    case = golden("v4_diou_wide")
    want = detection_rows(case.detect(case.raw, image_wh=case.input_wh))
    assert_same_detections(case.detect(case.raw, image_wh=None), want)


def test_an_empty_batch():
    case = golden("v5_basic")
    outputs = [raw[:0] for raw in case.raw]
    assert case.head.detect(outputs) == []
    assert case.head.decode(outputs).shape == (0, 567, 9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conf_thresh": 25}, "conf_thresh is 25; expected a number from 0 to 1"),
        ({"nms_thresh": np.nan}, "nms_thresh is nan"),
        ({"nms_kind": "soft"}, "nms_kind is 'soft'"),
        ({"max_det": 0}, "max_det is 0"),
        ({"image_wh": [(640, 480)] * 3}, "3 sizes for 2 images"),
        ({"image_wh": (480, 640, 3)}, r"image_wh is \(480, 640, 3\)"),
    ],
)
def test_bad_settings(options, message):
    case = golden("v5_basic")
    with pytest.raises(AnchorkitError, match=message):
        case.detect(case.raw, **options)


@pytest.mark.parametrize(
    ("convention", "resized_wh", "offset_xy"),
    [("darknet", (416, 277), (0, 69)), ("v5", (416, 278), (0, 69))],
)
def test_placement(convention, resized_wh, offset_xy):
    place = Placement(convention, (640, 427), (416, 416), letterbox=True)  # 277.55 rows
    assert (place.resized_wh, place.offset_xy) == (resized_wh, offset_xy)
    assert place._replace(letterbox=False).resized_wh == (416, 416)
    assert place._replace(image_wh=(5000, 1)).resized_wh == (416, 1)


@given(st.tuples(*[st.integers(1, 5000)] * 2), st.tuples(*[st.integers(1, 2000)] * 2))
def test_darknets_letterbox_is_its_integer_division(image_wh, input_wh):
    (w, h), (input_w, input_h) = image_wh, input_wh
    expected = min(input_w, w * input_h // h), min(input_h, h * input_w // w)
    placement = Placement("darknet", image_wh, input_wh, letterbox=True)
    assert placement.resized_wh == tuple(max(side, 1) for side in expected)


ONE_LEVEL = Head("v5", anchors=[[20, 30]], strides=[8], classes=2)


def two_images(dtype, activated=False):
    """Background, and in each image an object in row 5, column 3."""
    outputs = np.zeros((2, 7, 16, 16))
    outputs[:, 4:], outputs[:, 4:6, 5, 3] = -9, 9
    return (1 / (1 + np.exp(-outputs)) if activated else outputs).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("activated", [False, True])
@pytest.mark.parametrize("image", [0, 1])
@pytest.mark.parametrize(
    ("place", "value"),
    [
        *(((), value) for value in (np.nan, -np.nan, np.inf, -np.inf)),
        *(((field, 5, 3), value) for field in (0, 3, 4, 6) for value in (np.nan, np.inf)),
        ((2, 5, 3), -np.inf),
        ((4, 9, 9), np.nan),
        ((4, 9, 9), -np.nan),
    ],
)
def test_nan_and_infinity_are_named(dtype, activated, image, place, value):
    outputs = two_images(dtype, activated)
    outputs[(image, *place)] = value
    with pytest.raises(AnchorkitError, match=f"image {image} hold NaN or infinity"):
        ONE_LEVEL.detect(outputs, activated=activated)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_decoded_rows_give_no_nan_boxes(value):
    rows = np.array(ONE_LEVEL.decode(two_images(np.float32)))
    rows[1, 5 * 16 + 3, 2] = value
    with pytest.raises(AnchorkitError, match="image 1 hold NaN or infinity"):
        ONE_LEVEL.detect(rows, layout="decoded")


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_minus_infinity_may_mask_a_class_or_a_region(dtype):
    outputs = two_images(dtype)
    outputs[:, 6] = outputs[1, 4] = -np.inf
    kept, masked = ONE_LEVEL.detect(outputs)
    assert (kept.xyxy.tolist(), len(masked)) == ([[18, 29, 38, 59]], 0)
