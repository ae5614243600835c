from decimal import Decimal

import numpy as np
import pytest
from fitting_support import brute_force, cloud, few_boxes, iou_table
from hypothesis import example, given
from hypothesis import strategies as st

import anchorkit as ak

METHODS = ["search", "median", "mean", "euclidean"]


def test_scores_by_hand():
    boxes, anchors = [[10, 10], [10, 20], [100, 30]], [[10, 10], [20, 20]]
    assert ak.mean_iou(boxes, anchors) == pytest.approx((1 + 1 / 2 + 400 / 3000) / 3)
    assert ak.ratio_score(boxes, anchors) == pytest.approx((1 + 1 / 2 + 0) / 3)
    assert ak.mean_iou(boxes, anchors, weights=[3, 1, 0]) == pytest.approx(3.5 / 4)


def test_a_ratio_of_exactly_a_quarter_counts_nothing():
    assert ak.ratio_score([[40, 10]], [[10, 10]]) == 0


def test_the_search_takes_the_commoner_size_of_each_clump():
    fit = ak.fit([[10, 10], [10, 10], [12, 10], [90, 50], [100, 50], [100, 50]], k=2)
    assert fit.anchors.tolist() == [[10, 10], [100, 50]]
    assert fit.shares.tolist() == [0.5, 0.5]
    assert fit.anchor_iou == pytest.approx([(2 + 10 / 12) / 3, (2 + 0.9) / 3])


@pytest.mark.parametrize("method", METHODS)
def test_as_many_anchors_as_sizes_are_those_sizes(method):
    sizes = [[0.1234567891, 0.2], [0.1234567892, 0.2], [3, 4]]
    np.testing.assert_allclose(ak.fit(sizes * 3, k=3, method=method).anchors, sizes, rtol=1e-15)


@given(few_boxes, st.integers(1, 3), st.integers(0, 99))
@example(np.array([[4, 8], [5, 7], [9, 12]]), 1, 0)  # the best is 5x8, which no box is
def test_the_search_equals_brute_force(wh, k, seed):
    assert ak.fit(wh, k, seed=seed).mean_iou >= brute_force(wh, k) - 1e-4


@pytest.mark.parametrize("method", METHODS)
def test_the_result_is_sorted_and_scored_exactly(method):
    wh = cloud(3000)
    fit = ak.fit(wh, 6, method=method)
    table = iou_table(wh, fit.anchors)
    assert np.all(np.diff(fit.anchors.prod(axis=1)) > 0)
    assert fit.mean_iou == pytest.approx(table.max(axis=1).mean(), abs=1e-12)
    assert fit.shares == pytest.approx(np.bincount(table.argmax(axis=1)) / len(wh))


@pytest.mark.parametrize("method", METHODS)
def test_the_order_of_the_boxes_does_not_matter(method):
    wh = cloud(20_000)
    shuffled = np.random.default_rng(1).permutation(wh)
    fits = [ak.fit(boxes, 5, method=method, seed=3) for boxes in (wh, shuffled)]
    assert np.array_equal(fits[0].anchors, fits[1].anchors)


@pytest.mark.parametrize("method", METHODS)
def test_counts_stand_for_repeated_boxes(method):
    wh = np.ceil(cloud(5000) / 4)
    sizes, counts = np.unique(wh, axis=0, return_counts=True)
    sizes, counts = np.vstack([sizes, [[9000, 1]]]), np.append(counts, 0)
    weighted = ak.fit(sizes, 4, method=method, weights=counts)
    assert np.array_equal(weighted.anchors, ak.fit(wh, 4, method=method).anchors)


@pytest.mark.parametrize("unit", [1e-9, 1 / 640, 1e9])
def test_any_unit_serves(unit):
    wh = cloud(2000)
    assert ak.fit(wh * unit).mean_iou == pytest.approx(ak.fit(wh).mean_iou, abs=3e-4)


def test_each_objective_wins_at_its_own_score():
    wh = cloud(3000)
    for_iou, for_ratio = ak.fit(wh), ak.fit(wh, objective="ratio")
    assert for_iou.mean_iou > for_ratio.mean_iou
    assert for_ratio.score == ak.ratio_score(wh, for_ratio.anchors)
    assert for_ratio.score > ak.ratio_score(wh, for_iou.anchors)


def test_two_tight_clumps_are_each_resolved():
    small, large = cloud(1500, 1, spread=0.01) / 10, cloud(1500, 2, spread=0.01) * 10
    apart = (ak.fit(small, 3).mean_iou + ak.fit(large, 3).mean_iou) / 2
    assert ak.fit(np.vstack([small, large]), 6).mean_iou >= apart - 2e-5


def test_boxes_of_one_width_are_fitted_along_the_other_side():
    wh = np.column_stack([np.full(4000, 2.0), cloud(4000)[:, 1]])
    fit = ak.fit(wh, 7)
    assert np.all(fit.anchors[:, 0] == 2)
    assert fit.mean_iou > ak.fit(wh, 7, method="median").mean_iou


def test_many_anchors_finish_and_differ():
    assert len(np.unique(ak.fit(cloud(1000), 300).anchors, axis=0)) == 300


def test_rounding_goes_only_as_far_as_is_free():
    large, tiny = cloud(5000) * 20, cloud(5000) / 20
    assert np.all(ak.fit(large, rounded=True).anchors % 1 == 0)
    fit = ak.fit(tiny, rounded=True)
    assert np.array_equal(fit.anchors, fit.anchors.round(3))
    assert fit.mean_iou >= ak.fit(tiny).mean_iou - 1e-4
    assert fit.mean_iou == ak.mean_iou(tiny, fit.anchors)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float16, np.float32, Decimal])
def test_any_kind_of_number_serves_and_is_left_alone(dtype):
    rows = [[200, 250], [220, 250], [200, 250], [3, 4]]
    wh = np.array([[dtype(side) for side in row] for row in rows])
    wh.flags.writeable = False
    fit = ak.fit(wh, 2)
    assert fit.anchors.tolist() == [[3, 4], [200, 250]]
    assert fit.mean_iou == pytest.approx((3 + 200 / 220) / 4)


def all_results(wh, weights, image_index):
    anchors, options = [[10, 10], [40, 50]], {"weights": weights}
    swept = ak.sweep(wh, [2, 3], image_index=image_index, **options)
    return [
        ak.fit(wh, 3, **options).anchors.tolist(),
        [each.anchors.tolist() for each in swept.fits],
        swept.held_out_iou,
        ak.mean_iou(wh, anchors, **options),
        ak.ratio_score(wh, anchors, **options),
        ak.upper_bound(wh, 2, **options),
    ]


def test_masked_rows_are_left_out():
    wh, weights, images = (
        np.ma.array(cloud(60)),
        np.ma.array(np.arange(1.0, 61)),
        np.arange(60) // 4,
    )
    wh[:5, 0], wh[5], weights[6:10] = 1e6, np.nan, -1
    wh[:5, 0] = wh[5] = weights[6:10] = np.ma.masked
    expected = all_results(wh.data[10:], weights.data[10:], images[10:])
    assert all_results(wh, weights, images) == expected
    assert all_results(wh, weights, np.ma.masked_less(images, 2)) == expected
    assert ak.mean_iou([[1, 1]], np.ma.masked_equal([[1, 1], [2, 2]], 1)) == pytest.approx(0.25)
    with pytest.raises(ak.AnchorkitError, match="image_index is masked"):
        ak.sweep(wh, [2], image_index=np.ma.masked_equal(images, 7))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tensor_may_need_gradients(dtype):
    torch = pytest.importorskip("torch")
    wh = torch.tensor(cloud(60), dtype=getattr(torch, dtype), requires_grad=True)
    weights, images = torch.arange(1.0, 61, requires_grad=True), torch.arange(60) // 4
    arrays = wh.detach().float().numpy(), weights.detach().numpy(), images.numpy()
    assert all_results(wh, weights, images) == all_results(*arrays)
    with pytest.raises(ak.AnchorkitError, match="not an array of numbers"):
        ak.fit(list(wh))


GOOD = [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize(
    ("wh", "options", "words"),
    [
        ([], {}, "no boxes"),
        ([1, 2], {}, r"shape \(2,\)"),
        ([[1, 2, 3]], {}, r"shape \(1, 3\)"),
        ([[1, 2], [3]], {}, "not an array of numbers"),
        ([["a", "b"]], {}, "not an array of numbers"),
        ([[1j, 2]], {}, "expected real numbers"),
        (None, {}, r"shape \(\)"),
        (np.ma.masked_all((3, 2)), {}, "all boxes are masked"),
        (np.ma.masked_equal([[0, 0], [1, 2], [1, -2]], 0), {}, "row 2 .*positive"),
        (GOOD, {"k": True}, "k is True"),
        ([[1, 2], [np.nan, 2]], {}, r"row 1 .*nan"),
        ([[1, 2], [1, np.inf]], {}, r"row 1 .*inf"),
        ([[1, 2], [1, 2], [1, 0]], {}, r"row 2 .*positive"),
        (np.float16([[1, 2], [0, 2]]), {}, r"row 1 .*positive"),
        ([[-1, 2]], {}, r"row 0 .*positive"),
        (GOOD, {"k": 0}, "k is 0"),
        (GOOD, {"k": 2.5}, "k is 2.5"),
        (GOOD, {"k": 10**9}, "1,024"),
        (GOOD * 5, {"k": 4}, "only 3 distinct sizes"),
        (GOOD, {"k": 3, "weights": [1, 1, 0]}, "only 2 distinct sizes"),
        (GOOD, {"weights": [1, 1]}, "one for each box"),
        (GOOD, {"weights": [1, -1, 1]}, "row 1 of the weights"),
        (GOOD, {"weights": [0, 0, 0]}, "all weights are 0"),
        (GOOD, {"method": "best"}, "method is 'best'"),
        (GOOD, {"objective": "map"}, "objective is 'map'"),
        (GOOD, {"seed": -1}, "seed is -1"),
    ],
)
def test_bad_input_is_named(wh, options, words):
    with pytest.raises(ak.AnchorkitError, match=words):
        ak.fit(wh, **{"k": 1, **options})
