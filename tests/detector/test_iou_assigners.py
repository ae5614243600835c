"""Generators and IoU assigners, against the real frameworks' outputs and a dense matcher."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from generator_support import GENERATORS, GOLDEN, P2_P6, assert_matches_golden, config_of, per_level

import anchorkit as ak
from anchorkit.detector.assigners import GroundTruth
from anchorkit.detector.assigners.grid_iou import Border
from anchorkit.detector.assigners.iou import Atss, Fallback, MaxIou
from anchorkit.detector.generators import Detectron2Anchors

INPUT_WH, IMAGE_WH = (224, 160), (190, 141)
FALLBACKS = [
    None,
    Fallback("all", "own_best"),
    Fallback("all", "last_box"),
    Fallback("all", "last_box", 0.3),
    Fallback("first", "last_box"),
    Fallback("first", "first_box"),
]
BORDERS = [Border(rule, 0) for rule in ("none", "drop", "ignore", "prune", "clip")]
BORDERS += [Border("drop", 8), Border("ignore", 8)]
MODELS = ["detectron2_retinanet", "torchvision_rpn_fpn", "tf_ssd", "detectron2_rpn_c4"]
MODELS += ["torchvision_retinanet_untouched_box"]


@pytest.mark.parametrize("name", sorted(path.stem for path in GOLDEN.glob("*.npz")))
def test_matches_the_real_framework(name):
    assert_matches_golden(config_of(name), name)


def random_boxes(rng, n=25):
    wh = np.minimum(np.exp(rng.uniform(0.5, 5, (n, 1)) + rng.normal(0, 0.4, (n, 2))), IMAGE_WH)
    low = rng.random((n, 2)) * (IMAGE_WH - wh)
    # Some crowd together, so that they compete for anchors.
    low[-6:] = np.minimum(low[0] + rng.random((6, 2)) * 6, IMAGE_WH - wh[-6:])
    return np.hstack([low, low + wh])


def dense_iou(boxes, anchors):
    low = np.maximum(boxes[:, None, :2], anchors[:, :2])
    shared = (np.minimum(boxes[:, None, 2:], anchors[:, 2:]) - low).clip(0).prod(-1)
    areas = [(x[:, 2:] - x[:, :2]).prod(-1) for x in (boxes, anchors)]
    return shared / (areas[0][:, None] + areas[1] - shared)


def inside(anchors, border):
    low, high = anchors[:, :2].round(6), anchors[:, 2:].round(6)
    if border.rule == "prune":
        return ((low >= 0) & (high <= INPUT_WH)).all(1)
    if border.rule in ("drop", "ignore"):
        return ((low >= -border.margin_px) & (high < np.add(IMAGE_WH, border.margin_px))).all(1)
    return np.ones(len(anchors), bool)


def dense_labels(boxes, anchors, rule):
    """The frameworks' way: a matrix of all boxes by all anchors."""
    is_inside = inside(anchors, rule.border)
    takes_part = is_inside | (rule.border.rule == "ignore")
    result = np.full(len(anchors), -2)
    if not takes_part.any():
        return result, np.zeros(len(boxes))
    iou = dense_iou(boxes, anchors[takes_part]).round(12)
    own, top, best = iou.argmax(0), iou.max(0), iou.max(1)
    labels = np.where(top >= rule.positive, own, np.where(top < rule.negative, -1, -2))
    if fallback := rule.fallback:
        for i in range(len(boxes))[:: -1 if fallback.owner == "first_box" else 1]:
            tied = np.flatnonzero(np.isclose(iou[i], best[i], rtol=1e-9, atol=0))
            tied = tied[: 1 if fallback.anchors == "first" else None]
            if best[i] >= fallback.min_iou:
                labels[tied] = own[tied] if fallback.owner == "own_best" else i
    result[takes_part] = labels
    return np.where(is_inside, result, -2), best


@pytest.mark.parametrize("fallback", FALLBACKS, ids=str)
@pytest.mark.parametrize("border", BORDERS, ids=lambda b: f"{b.rule}{b.margin_px}")
def test_agrees_with_a_dense_matcher(border, fallback):
    rng = np.random.default_rng([BORDERS.index(border), FALLBACKS.index(fallback)])
    for name in MODELS:
        positive, negative = [(0.5, 0.4), (0.7, 0.3), (0.5, 0.5)][rng.integers(3)]
        rule = MaxIou(positive=positive, negative=negative, fallback=fallback, border=border)
        boxes = random_boxes(rng)
        found = config_of(name, assigner=rule).assign(
            boxes, input_size=INPUT_WH, image_size=IMAGE_WH
        )
        labels, best_iou = dense_labels(boxes, found.anchors_xyxy, rule)
        np.testing.assert_allclose(found.best_iou, best_iou, atol=1e-9)
        np.testing.assert_array_equal(found.box_index, labels, name)


@pytest.mark.parametrize("name", ["mmdetection_atss", "mmdetection_rpn_fpn"])
@pytest.mark.parametrize("border", [Border(), Border("drop", 40)], ids=["none", "drop"])
def test_atss_agrees_with_a_dense_matcher(name, border):
    boxes = random_boxes(np.random.default_rng(3))
    config = config_of(name, assigner=Atss(topk=9, border=border))
    found = config.assign(boxes, input_size=INPUT_WH, image_size=IMAGE_WH)
    anchors, is_inside = found.anchors_xyxy, inside(found.anchors_xyxy, border)
    centres = (anchors[:, :2] + anchors[:, 2:]) / 2
    sizes = [np.ceil(np.divide(INPUT_WH, x.stride)).prod() * len(x.anchors) for x in config.levels]
    levels = np.split(np.arange(len(anchors)), np.cumsum(sizes, dtype=int)[:-1])
    iou, claims = dense_iou(boxes, anchors), np.zeros((len(boxes), len(anchors)))
    for i, box in enumerate(boxes):
        distance = np.hypot(*(centres - (box[:2] + box[2:]) / 2).T).round(8)
        rows = [level[is_inside[level]] for level in levels]
        near = np.hstack([x[distance[x].argsort(kind="stable")[:9]] for x in rows])
        near = near[iou[i, near] >= iou[i, near].mean() + iou[i, near].std(ddof=1)]
        near = near[np.hstack([centres[near] - box[:2], box[2:] - centres[near]]).min(1) > 0.01]
        claims[i, near] = iou[i, near]
    labels = np.where(claims.any(0), claims.argmax(0), np.where(is_inside, -1, -2))
    np.testing.assert_array_equal(found.box_index, labels)


@pytest.mark.parametrize("name", sorted(set(GENERATORS) - {"torchvision_retinanet_untouched_box"}))
def test_many_images_at_once_are_assigned_as_each_alone(name):
    rng, config = np.random.default_rng(1), config_of(name)
    images = [random_boxes(rng, 40) for _ in range(30)]
    xyxy, view = np.vstack(images), np.repeat(rng.permutation(30) * 7, 40)
    truth = GroundTruth(
        view,
        (xyxy[:, :2] + xyxy[:, 2:]) / 2 / IMAGE_WH,
        xyxy[:, 2:] - xyxy[:, :2],
        image_wh=np.tile(IMAGE_WH, (len(view), 1)).astype(float),
        padded_wh=np.tile(INPUT_WH, (len(view), 1)).astype(float),
    )
    detector = config.detector.with_input_size(INPUT_WH)
    batch = detector.assigner.assign(truth, detector.anchors, INPUT_WH)
    alone = [config.assign(x, input_size=INPUT_WH, image_size=IMAGE_WH) for x in images]
    best_iou = np.hstack([x.best_iou for x in alone])
    has_positive = np.hstack([np.isin(np.arange(40), x.box_index) for x in alone])
    np.testing.assert_allclose(batch.best_iou, best_iou)
    whole = np.repeat([x.best_iou.all() for x in alone], 40)
    np.testing.assert_array_equal(batch.has_slot[whole], has_positive[whole])
    coverage = detector.assigner.coverage(truth, detector.anchors, INPUT_WH)
    np.testing.assert_allclose(coverage.best_iou, best_iou, atol=1e-4)


def test_memory_is_bounded_where_boxes_tie_with_very_many_anchors():
    huge = per_level(Detectron2Anchors, P2_P6, [(1000,)] * 5)
    config, rng = config_of("detectron2_rpn_fpn", huge), np.random.default_rng(0)
    truth = GroundTruth(np.arange(40) // 20, rng.random((40, 2)), rng.uniform(4, 9, (40, 2)))
    tracemalloc.start()
    found = config.detector.assigner.assign(truth, huge, (800, 800))
    peak_mb = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    assert peak_mb < 250
    np.testing.assert_allclose(found.best_iou, truth.wh_px.prod(axis=1) / 1e6)
    with pytest.raises(ak.AnchorkitError, match="the limit is"):
        config.assign([[400, 400, 404, 404]] * 500, input_size=800)


@pytest.mark.parametrize("fallback", FALLBACKS[1:], ids=str)
@pytest.mark.parametrize("rule", ["none", "drop", "ignore", "clip"])
def test_anchors_far_too_large_give_the_same_boxes_a_positive_as_all_their_ties(rule, fallback):
    huge, rng = per_level(Detectron2Anchors, P2_P6, [(200,)] * 5), np.random.default_rng(0)
    assigner = MaxIou(positive=0.7, negative=0.3, fallback=fallback, border=Border(rule))
    config = config_of("detectron2_rpn_fpn", huge, assigner=assigner)
    centre_px, wh = rng.uniform(100, 220, (5, 6, 2)), rng.uniform(4, 30, (5, 6, 2))
    truth = GroundTruth(np.arange(30) // 6, centre_px.reshape(-1, 2) / 320, wh.reshape(-1, 2))
    alone = [
        config.assign(x, input_size=320)
        for x in np.dstack([centre_px - wh / 2, centre_px + wh / 2])
    ]
    has_positive = np.hstack([np.isin(np.arange(6), x.box_index) for x in alone])
    assert (assigner.assign(truth, huge, (320, 320)).has_slot != has_positive).sum() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("side_px", [10, 60])
def test_about_as_many_boxes_of_a_huge_crowd_get_a_positive_as_in_the_trainer(side_px):
    rng, config = np.random.default_rng(0), config_of("torchvision_retinanet")
    wh = np.minimum(side_px * np.exp(rng.normal(0, 0.6, (5000, 2))), 500)
    centre_px = rng.uniform(wh / 2, 512 - wh / 2)
    labels = config.assign(np.hstack([centre_px - wh / 2, centre_px + wh / 2]), input_size=512)
    truth, detector = GroundTruth(np.zeros(5000, int), centre_px / 512, wh), config.detector
    found = detector.assigner.assign(truth, detector.anchors, (512, 512))
    exact = np.isin(np.arange(5000), labels.box_index)
    assert found.has_slot.mean() == pytest.approx(exact.mean(), abs=0.025)


def test_cells_beyond_the_images_own_padding_take_no_part():
    config = config_of("mmdetection_retinanet")
    rule = replace(config.detector.assigner, border=Border(pad_multiple=32))
    found = config_of("mmdetection_retinanet", assigner=rule).assign(
        [[10, 10, 20, 20]], input_size=(128, 64), image_size=(50, 64)
    )
    centre_x = found.anchors_xyxy[:, ::2].mean(axis=1).round()
    assert (found.box_index[centre_x >= 64] == -2).all()
    assert (found.box_index[centre_x < 64] != -2).all()


def test_an_image_without_boxes_has_only_negatives():
    found = config_of("torchvision_retinanet").assign([], image_size=(100, 60))
    assert found.box_index.tolist() == [-1] * 9 * (16 * 8 + 8 * 4 + 4 * 2 + 2 + 1)
    assert (len(found.anchors_xyxy), len(found.best_iou)) == (len(found.box_index), 0)


@pytest.mark.parametrize(
    ("boxes", "sizes", "words"),
    [
        ([1, 2, 3, 4], {}, "shape"),
        ([[5, 5, 5, 9]], {}, "x2 > x1"),
        ([[0, 0, np.inf, 9]], {}, "finite"),
        ([[0, 0, 5, 9]], {"input_size": 64, "image_size": 65}, "hold the image"),
        ([[0, 0, 5, 9]], {"input_size": 500_000}, "at most"),
    ],
)
def test_bad_input_is_named(boxes, sizes, words):
    with pytest.raises(ak.AnchorkitError, match=words):
        config_of("torchvision_retinanet").assign(boxes, **sizes)


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_is_made_again_from_its_tunable_values(name):
    generator = GENERATORS[name]
    assert generator.with_values([each.values for each in generator.tunable()]) == generator
