import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layer_support import COCO_ANCHORS, random_outputs, random_targets

from anchorkit import AnchorkitError, Head


def head(flavour="v3", **options):
    return Head(
        flavour, **{"anchors": COCO_ANCHORS, "strides": [8, 16, 32], "classes": 2, **options}
    )


def test_anchors_are_split_from_the_finest_stride_whatever_the_order():
    made = head(strides=[16, 32, 8])
    assert made.masks == ((3, 4, 5), (6, 7, 8), (0, 1, 2))
    assert made.level_anchors[2].tolist() == [[10, 13], [16, 30], [33, 23]]


def test_a_head_is_a_value():
    anchors = np.array(COCO_ANCHORS, dtype=float)
    made = head(anchors=anchors)
    anchors[0] = 1
    assert made == head() == pickle.loads(pickle.dumps(made))
    assert len({made, head(), dataclasses.replace(made, anchors=anchors), head("v4")}) == 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        made.classes = 3
    with pytest.raises(ValueError, match="read-only"):
        made.anchors[0] = 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flavour": "v6"}, "flavour is 'v6'"),
        ({"flavour": "v8"}, "anchors belongs to v2, v3, v4 and v5, not to v8"),
        ({"anchors": None}, r"expected \(K, 2\)"),
        ({"reg_max": 16}, "reg_max belongs to v8"),
        ({"flavour": "v8", "anchors": None, "reg_max": 0}, "reg_max is 0"),
        ({"anchors": [10, 13, 16]}, r"expected \(K, 2\)"),
        ({"anchors": [[10, 13], [16]]}, "not an array of numbers"),
        ({"anchors": [[1, 2], [3, 0], [5, 6]]}, "anchor 1 is"),
        ({"anchors": COCO_ANCHORS[:8]}, "pass masks"),
        ({"strides": [8, 16, 32.5]}, "whole number"),
        ({"classes": 0}, "classes is 0"),
        ({"classes": "80"}, "classes is '80'"),
        ({"masks": [[0], [1], [9]]}, "from 0 to 8"),
        ({"masks": [[0], [], [2]]}, "not empty"),
        ({"masks": [0, 1, 2]}, "a list of anchor indices"),
        ({"scale_x_y": 1.1}, "v3 fixes it at 1"),
        ({"flavour": "v4", "scale_x_y": [1.1, 1.2]}, "one per level"),
        ({"new_coords": True}, "belongs to v4"),
        ({"softmax": True}, "belongs to v2"),
        ({"flavour": "v2"}, "v2 has one level"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(AnchorkitError, match=message):
        head(**options)


def test_numpy_use_imports_no_torch():
    code = (
        "import sys, numpy, anchorkit\n"
        "head = anchorkit.Head('v5', anchors=[[9, 9]], strides=[8], classes=1)\n"
        "head.detect([numpy.ones((1, 6, 2, 2))]), head.encode([[0, 0, .5, .5, .5, .5]], 16)\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(("flavour", "box"), [("v3", [44, 12, 30, 20]), ("v5", [44, 12, 22.5, 20])])
def test_decode_worked_by_hand(flavour, box):
    raw = np.zeros((1, 6, 2, 7))
    raw[0, 2, 1, 5] = np.log(3)  # its sigmoid is 3 / 4
    rows = Head(flavour, anchors=[[10, 20]], strides=[8], classes=1).decode([raw])
    np.testing.assert_allclose(rows[0, 12], [*box, 0.5, 0.5])


@pytest.mark.parametrize("flavour", ["v2", "v3", "v5"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_huge_logits_stay_finite(flavour, dtype):
    made = Head(flavour, anchors=COCO_ANCHORS[:3], strides=[8], classes=2)
    signs = np.sign(random_outputs(np.random.default_rng(0), made, 1, (64, 32))[0])
    outputs = [(signs * 6e4).astype(dtype)]
    assert np.isfinite(made.decode(outputs)).all()
    (found,) = made.detect(outputs, nms_kind="diounms", conf_thresh=0.4)
    assert len(found)
    assert np.isfinite(found.xyxy).all()


@given(
    st.sampled_from(
        [
            head("v2", strides=[32]),
            head("v3", masks=[[0], [1, 2, 3, 4], [4, 5, 6, 7, 8]]),
            head("v4", strides=[32, 16, 8], scale_x_y=[1.05, 1.1, 1.2]),
            head("v4", scale_x_y=2, new_coords=True),
            head("v5", strides=[4, 12, 96], masks=[[0, 1], [2, 3, 4, 5], [6, 7, 8]]),
        ]
    ),
    st.tuples(st.sampled_from([96, 192, 384]), st.sampled_from([96, 288])),
    st.integers(0, 1000),
)
def test_decode_inverts_encode(made, input_wh, seed):
    rng = np.random.default_rng(seed)
    targets = random_targets(rng, 6, 6, made.classes)
    targets[:, 0] = range(6)  # one to an image, so that no two share a slot
    targets[0, 2:4] = 0, 1
    targets[:, 4:] = targets[:, 4:].clip(0.04)
    found = made.encode(targets, input_wh)
    outputs = random_outputs(rng, made, 6, input_wh)
    for i, first in enumerate(found.anchor * 7):
        level = outputs[found.level[i]]
        level[found.image[i], first : first + 4, found.row[i], found.column[i]] = found.raw[i]
    boxes = made.decode(outputs)[found.image, found.slot, :4]
    want = targets[found.target, 2:] * np.tile(input_wh, 2)
    reachable = (found.labels[:, 2:] < 1).all(axis=1) | (not made.squared_sizes)
    assert reachable.any()
    np.testing.assert_allclose(boxes[reachable], want[reachable], rtol=1e-4, atol=1e-3)


def test_encode_worked_by_hand():
    targets = [[-1, 0, 0, 0, 0, 0], [0, 0, 0.5, 0.5, 0.2, 0], [1, 1, 0.3, 0.55, 0.25, 0.5]]
    found = head().encode(targets, (256, 128))  # 64 x 64 pixels: closest to the anchor 62, 45
    place = found.target, found.image, found.level, found.anchor, found.row, found.column
    assert [each.item() for each in place] == [2, 1, 1, 1, 4, 4]
    np.testing.assert_allclose(found.labels[0], [0.8, 0.4, np.log(64 / 62), np.log(64 / 45)], 1e-5)
    assert found.weight.tolist() == [1.875]
    assert head().encode([], 64).raw.shape == (0, 4)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0, 0, 120, 80, 30, 40], r"targets\[0\]: cx, cy, w, h are 120, 80, 30, 40.*Divide pixels"),
        ([0, 0, 0.5, np.nan, 0.1, 0.1], "expected fractions"),
        ([0, 0, 0.5, 0.5, -0.1, 0.1], "expected fractions"),
        ([0, 2, 0.5, 0.5, 0.1, 0.1], "class is 2; expected a whole number from 0 to 1"),
        ([0, 0.5, 0.5, 0.5, 0.1, 0.1], "class is 0.5"),
        ([-2, 0, 0.5, 0.5, 0.1, 0.1], "image is -2"),
        ([0, 0.5, 0.5, 0.1, 0.1], r"expected \(T, 6\)"),
    ],
)
def test_bad_targets(row, message):
    with pytest.raises(AnchorkitError, match=message):
        head().encode([row], 64)


def test_an_input_size_that_the_strides_do_not_divide():
    with pytest.raises(AnchorkitError, match="multiples of the strides"):
        head().encode([], 300)
