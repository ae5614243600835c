import numpy as np
import pytest
from fitting_support import brute_force, cloud, few_boxes, iou_table
from hypothesis import given
from hypothesis import strategies as st

import anchorkit as ak
from anchorkit.fitting.branch_and_bound import highest_surplus
from anchorkit.fitting.sizes import Sizes


@given(few_boxes, st.integers(1, 3))
def test_the_bound_is_never_below_brute_force(wh, k):
    assert brute_force(wh, k) <= ak.upper_bound(wh, k) <= 1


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
