import numpy as np
import pytest
from fitting_support import brute_force, cloud, few_boxes, iou_table
from hypothesis import given
from hypothesis import strategies as st

import anchorkit as ak
from anchorkit.fitting.bound import highest_surplus, spread
from anchorkit.fitting.sizes import Sizes


@pytest.mark.slow
@given(few_boxes, st.integers(1, 3))
def test_the_bound_is_never_below_brute_force(wh, k):
    assert brute_force(wh, k) <= ak.upper_bound(wh, k) <= 1


@pytest.mark.slow
@given(few_boxes, st.integers(0, 99), st.sampled_from([1e-4, 1e-2, 0.2]))
def test_no_anchor_on_a_fine_grid_has_a_higher_surplus(wh, seed, slack):
    prices = np.random.default_rng(seed).uniform(0, 0.6, len(wh))
    sides = np.union1d(np.geomspace(0.5, 400, 150), wh)
    grid = np.stack(np.meshgrid(sides, sides), axis=2).reshape(-1, 2)
    best = np.maximum(iou_table(wh, grid).T - prices, 0).mean(axis=1).max()
    sizes = Sizes(wh.astype(float), np.full(len(wh), 1 / len(wh)))
    assert best <= highest_surplus(sizes, prices, np.ones(2), slack) <= best + slack + 0.01


def test_the_bound_is_tight_for_one_anchor_by_hand():
    # Nested squares of areas 1 and 4: either one, as the anchor, scores (1 + 1/4) / 2.
    assert ak.upper_bound([[1, 1], [2, 2]], 1) == pytest.approx(0.625, abs=1e-3)


def test_weights_count_as_boxes():
    assert ak.upper_bound([[1, 1], [2, 2]], 1, weights=[3, 1]) == pytest.approx(0.8125, abs=1e-3)


def test_the_bound_lies_just_above_the_fit():
    wh = cloud(600)
    assert 0 <= ak.upper_bound(wh, 6) - ak.fit(wh, 6).mean_iou < 0.003


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("k", [1, 3])
def test_no_anchors_gain_more_than_the_excess_of_spreading(k, seed):
    # Tight clumps put a sharp peak between two lines, which is the worst case.
    rng = np.random.default_rng(seed)
    wh = np.vstack([cloud(300, seed), cloud(k, seed).repeat(300, axis=0)])
    wh *= rng.uniform(1, 1.001, wh.shape)
    nodes, excess = spread(Sizes(wh, np.full(len(wh), 1 / len(wh))), k, 0.05)
    assert len(nodes) < len(wh) / 2
    assert nodes.weights.sum() == pytest.approx(1)
    assert excess < 0.06
    for anchors in [wh[300::300], *(rng.choice(wh, k) for _ in range(30))]:
        on_nodes = iou_table(nodes.wh, anchors).max(axis=1) @ nodes.weights
        assert iou_table(wh, anchors).max(axis=1).mean() <= on_nodes + excess


def test_spreading_by_hand():
    # Half of the boxes lie midway between widths 1 and 4, where an anchor scores 1/2 on the nodes.
    wh = np.array([[1.0, 5], [4, 5], *[[2, 5]] * 8])
    nodes, excess = spread(Sizes(wh, np.array([1 / 4, 1 / 4, *[1 / 16] * 8])), 1, 1.0)
    np.testing.assert_allclose(nodes.wh, [[1, 5], [4, 5]])
    np.testing.assert_allclose(nodes.weights, [0.5, 0.5])
    assert excess == pytest.approx((2 * np.log(4) + np.log(4) ** 2 / 54) / 8)
    assert ak.mean_iou(wh[:3], [[2, 5]], weights=[1, 1, 2]) <= 0.5 + excess


@pytest.mark.slow
def test_the_bound_of_very_many_boxes_lies_just_above_the_fit():
    wh = cloud(60_000, spread=0.3)
    assert 0 <= ak.upper_bound(wh, 2) - ak.fit(wh, 2).mean_iou < 0.002
