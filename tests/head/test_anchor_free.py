"""The v8 and YOLOX flavours, against formulas written out slot by slot."""

import numpy as np
import pytest
from layer_support import assert_same_detections, detection_rows

from anchorkit import AnchorkitError, Head

STRIDES, INPUT_WH = (8, 16, 32), (160, 96)
V8, YOLOX = Head("v8", strides=STRIDES, classes=3), Head("yolox", strides=STRIDES, classes=3)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def scene(head, seed=0):
    """For each level, the logits (1, channels, h, w) of the box, any objectness and the classes."""
    rng, levels = np.random.default_rng(seed), []
    for stride in STRIDES:
        grid = INPUT_WH[1] // stride, INPUT_WH[0] // stride
        box = rng.normal(0, 1, (1, 4 * (head.reg_max or 1), *grid))
        scores = [rng.normal(-4, 2, (1, head.classes, *grid))]
        if head.flavour == "yolox":
            scores = [rng.normal(-3, 2, (1, 1, *grid)), scores[0] + 4]
        levels.append(
            [np.float32(x) for x in (abs(box) * 3 if head.reg_max == 1 else box, *scores)]
        )
    return levels


def distances(box):
    bins = np.exp(box.reshape(1, 4, -1, *box.shape[2:]))
    return (bins * np.arange(bins.shape[2])[:, None, None]).sum(2) / bins.sum(2)


def plain_rows(head, levels):
    rows = []
    for stride, (box, *scores) in zip(STRIDES, levels, strict=True):
        box = distances(box) if box.shape[1] > 4 else box
        for y, x in np.ndindex(box.shape[2:]):
            a, b, c, d = box[0, :, y, x].tolist()
            if head.flavour == "yolox":
                cells = [x + a, y + b, np.exp(c), np.exp(d)]
            else:
                left, top, right, bottom = x + 0.5 - a, y + 0.5 - b, x + 0.5 + c, y + 0.5 + d
                cells = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
            own = np.concatenate([part[0, :, y, x] for part in scores])
            rows.append([*np.multiply(cells, stride), *sigmoid(own)])
    return np.array([rows], np.float32)


def joined(levels):
    return [np.concatenate(level, 1) for level in levels]


def apart(levels):
    return [part for level in levels for part in level]


def activated(levels):
    return [[box, *map(sigmoid, scores)] for box, *scores in levels]


def flat(arrays):
    return np.concatenate([each.reshape(*each.shape[:2], -1) for each in arrays], 2)


def nhwc(arrays):
    return [np.ascontiguousarray(each.transpose(0, 2, 3, 1)) for each in arrays]


def rknn(levels):
    return apart([[*level, level[1].sum(1, keepdims=True)] for level in activated(levels)])


def with_masks(levels):
    extra = [np.random.default_rng(0).normal(0, 1, (1, 32, *box.shape[2:])) for box, _ in levels]
    return [*apart(levels), *extra, np.ones((1, 32, 24, 40))]


def masked_rows(rows):
    extra = np.random.default_rng(0).normal(0, 1, (1, 32, rows.shape[1]))
    return [np.concatenate([rows.swapaxes(1, 2), extra], 1), np.ones((1, 32, 24, 40))]


SIZE, SIGMOID = {"input_size": INPUT_WH}, {"activated": True}
BOTH = {
    "joined": (lambda x, rows: joined(x)[::-1], {}),
    "joined, NHWC": (lambda x, rows: nhwc(joined(x)), {}),
    "joined, activated": (lambda x, rows: joined(activated(x)), SIGMOID),
    "split, NHWC": (lambda x, rows: nhwc(apart(x[::-1])), {}),
    "split, no batch axis": (lambda x, rows: [each[0] for each in apart(x)], {}),
    "decoded": (lambda x, rows: rows, SIZE),
    "raw rows": (lambda x, rows: flat(joined(x)).swapaxes(1, 2), SIZE),
    "raw rows, activated": (lambda x, rows: flat(joined(activated(x))).swapaxes(1, 2), SIZE),
}
ONLY_V8 = {
    "Ultralytics": (lambda x, rows: rows.swapaxes(1, 2), SIZE),
    "TFLite": (lambda x, rows: (rows / [*INPUT_WH * 2, 1, 1, 1]).swapaxes(1, 2), SIZE),
    "boxes and scores": (lambda x, rows: np.split(rows.swapaxes(1, 2), [4], 1)[::-1], SIZE),
    "RKNN's nine": (lambda x, rows: rknn(x), SIGMOID),
    "masks, split": (lambda x, rows: with_masks(x), {}),
    "masks, rows": (lambda x, rows: masked_rows(rows), SIZE),
}
HEADS = {"v8": V8, "v26": Head("v8", strides=STRIDES, classes=3, reg_max=1), "yolox": YOLOX}
CASES = [(name, form) for name in HEADS for form in (BOTH if name == "yolox" else BOTH | ONLY_V8)]


@pytest.mark.parametrize(("name", "form"), CASES)
@pytest.mark.parametrize("seed", range(2))
def test_each_layout_decodes_to_the_plain_formulas(name, form, seed):
    head, (make, options) = HEADS[name], (BOTH | ONLY_V8)[form]
    levels = scene(head, seed)
    rows = plain_rows(head, levels)
    outputs = make(levels, rows)
    np.testing.assert_allclose(head.decode(outputs, **options), rows, rtol=1e-5, atol=1e-4)

    (found,) = head.detect(outputs, nms_thresh=1, multi_label=True, **options)
    scores = rows[0, :, -3:] * (rows[0, :, 4:5] if name == "yolox" else 1)
    slot, class_id = np.nonzero(scores > 0.25)
    order = np.argsort(-scores[slot, class_id])
    centre, half = rows[0, slot[order], :2], rows[0, slot[order], 2:4] / 2
    assert len(found) > 10 and found.class_id.tolist() == class_id[order].tolist()
    np.testing.assert_allclose(found.xyxy, np.hstack([centre - half, centre + half]), atol=1e-3)


@pytest.mark.parametrize("make", [joined, apart])
def test_a_graph_may_have_applied_the_dfl(make):
    levels = scene(V8)
    outputs = make([[distances(box), scores] for box, scores in levels])
    np.testing.assert_allclose(V8.decode(outputs), plain_rows(V8, levels), atol=1e-4)


@pytest.mark.parametrize("classes", [1, 4, 64])
def test_classes_that_have_as_many_channels_as_another_output(classes):
    head = Head("v8", strides=STRIDES, classes=classes)
    levels = scene(head)
    rows = head.decode(rknn(levels), activated=True)
    np.testing.assert_allclose(rows, plain_rows(head, levels), atol=1e-4)


@pytest.mark.parametrize("head", [V8, YOLOX])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float16])
def test_narrow_types_give_what_their_floats_do(head, dtype):
    outputs, pairs = nhwc(apart(activated(scene(head)))), None
    stored = floats = [each.astype(np.float16) for each in outputs]
    if dtype is not np.float16:
        middle = np.iinfo(dtype).min + 128
        pairs = [(float(abs(each).max()) / 127, middle) for each in outputs]
        steps = [(each / scale).round() for each, (scale, _) in zip(outputs, pairs, strict=True)]
        stored = [(each + middle).astype(dtype) for each in steps]
        floats = [each * scale for each, (scale, _) in zip(steps, pairs, strict=True)]
    want = head.detect([each.astype(np.float32) for each in floats], activated=True)
    found = head.detect(stored, activated=True, quantization=pairs)
    assert_same_detections(found, detection_rows(want))


@pytest.mark.parametrize("classes", [2, 80])
@pytest.mark.parametrize("extra", [0, 32])
@pytest.mark.parametrize("unit", [(1, 1), INPUT_WH])
def test_final_detections_are_not_suppressed(classes, extra, unit):
    rows = np.zeros((1, 300, 6 + extra), np.float32)
    rows[0, :3, :6] = [16, 8, 48, 40, 0.9, 1], [16, 8, 48, 41, 0.8, 1], [0, 0, 9, 9, 0.2, 0]
    rows[..., :4] /= unit * 2
    head = Head("v8", strides=STRIDES, classes=classes)
    (found,) = head.detect(rows, image_wh=(320, 160), **SIZE)
    np.testing.assert_allclose(found.xyxy, [[32, 0, 96, 64], [32, 0, 96, 66]], atol=1e-4)
    assert found.class_id.tolist() == [1, 1]
    assert len(head.detect(rows, max_det=1, **SIZE)[0]) == 1


def test_a_lone_detection_at_the_left_edge_is_in_pixels():
    rows = np.zeros((1, 300, 6))
    rows[0, 0] = 0.5, 0.5, 60, 40, 0.9, 2
    assert V8.detect(rows, **SIZE)[0].xyxy.tolist() == [[0.5, 0.5, 60, 40]]


def test_rows_whose_first_classes_are_zero_are_not_taken_for_final_detections():
    rows = plain_rows(V8, scene(V8))
    rows[..., 4:6] = 0
    np.testing.assert_array_equal(V8.decode(rows), rows)


def test_rows_of_two_classes_are_not_taken_for_final_detections():
    head = Head("v8", strides=STRIDES, classes=2)
    rows = plain_rows(head, scene(head))
    rows[..., 5] = 0  # as 8 bits leave a class that is absent
    np.testing.assert_array_equal(head.decode(rows), rows)


@pytest.mark.parametrize(
    ("head", "xyxy"), [(V8, [0, 0, 333, 100]), (YOLOX, [0, 62.44, 333, 162.34])]
)
def test_boxes_map_back_as_in_the_trainer(head, xyxy):
    """A 333x100 image takes 160x48.05 pixels: v8 centres 48 rows, and YOLOX starts at the top."""
    top = 24 if head is V8 else 30
    rows = np.zeros((1, 315, 7 + (head is YOLOX)), np.float32)
    rows[0, :, :4], rows[0, 0, 4:6] = [80, top + 24, 160, 48], 1
    (found,) = head.detect(rows, image_wh=(333, 100), **SIZE)
    np.testing.assert_allclose(found.xyxy, [xyxy], atol=0.01)


def corner_rows(rows):
    centre, half = rows[..., :2], rows[..., 2:4] / 2
    return np.concatenate([centre - half, centre + half, rows[..., 4:]], 2)


@pytest.mark.parametrize(
    ("classes", "make", "options", "message"),
    [
        (2, lambda x, rows: joined(x), {}, "classes=3 would fit"),
        (2, lambda x, rows: rows.swapaxes(1, 2), {}, "classes=3 would fit"),
        (80, lambda x, rows: rows, {}, "classes=3 would fit"),
        (63, lambda x, rows: joined(x), {}, "not distances; check the classes"),
        (2, lambda x, rows: apart(x), {}, r"expected \[64, 2\] channels"),
        (3, lambda x, rows: apart(x)[:4], {}, "for each of the strides"),
        (3, lambda x, rows: rknn(x), {}, "pass activated=True"),
        (3, lambda x, rows: apart(x), SIGMOID, "no sigmoid was applied"),
        (3, lambda x, rows: flat(joined(x)), {}, "pass input_size="),
        (3, lambda x, rows: flat(joined(x)), {"input_size": 160}, "315 rows, but"),
        (3, lambda x, rows: corner_rows(rows), {}, "rows hold corners"),
        (3, lambda x, rows: [each * np.nan for each in apart(x)], {}, "NaN"),
        (3, lambda x, rows: np.full((1, 300, 6), 7.0), {}, "classes from 7 to 7"),
    ],
)
def test_outputs_that_do_not_fit(classes, make, options, message):
    levels = scene(V8)
    with pytest.raises(AnchorkitError, match=message):
        Head("v8", strides=STRIDES, classes=classes).detect(
            make(levels, plain_rows(V8, levels)), **options
        )


@pytest.mark.parametrize("head", [V8, YOLOX])
def test_they_have_no_anchors_and_are_not_encoded(head):
    assert [level.shape for level in head.level_anchors] == [(0, 2)] * 3
    with pytest.raises(AnchorkitError, match="only decoded"):
        head.encode([[0, 0, 0.5, 0.5, 0.1, 0.1]], 64)


@pytest.mark.parametrize("head", [V8, YOLOX])
def test_tensors_keep_their_gradients_and_the_loss_refuses(head):
    torch = pytest.importorskip("torch")
    from anchorkit.nn import YoloLoss

    levels = scene(head)
    tensors = [torch.tensor(each, requires_grad=True) for each in apart(levels)]
    rows = head.decode(tensors)
    rows.sum().backward()
    np.testing.assert_allclose(rows.detach(), plain_rows(head, levels), rtol=1e-5, atol=1e-4)
    assert all(tensor.grad.any() for tensor in tensors)
    assert_same_detections(head.detect(tensors), detection_rows(head.detect(apart(levels))))
    with pytest.raises(AnchorkitError, match="only for YOLO models v2 to v5"):
        YoloLoss(head)
