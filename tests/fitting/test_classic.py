import numpy as np
import pytest
from fitting_support import cloud, iou_table

import anchorkit as ak
from anchorkit.fitting.classic import k_means
from anchorkit.fitting.sizes import checked_sizes


@pytest.mark.parametrize(
    ("method", "anchor"), [("median", [3, 15]), ("mean", [4, 40]), ("euclidean", [4, 40])]
)
def test_one_cluster_by_hand(method, anchor):
    wh = [[1, 10], [2, 120], [4, 10], [9, 20]]
    assert ak.fit(wh, 1, method=method).anchors.tolist() == [anchor]


def plain_iteration(wh, anchors, method):
    distance = 1 - iou_table(wh, anchors)
    if method == "euclidean":
        distance = np.linalg.norm(wh[:, None] - anchors, axis=2)
    centre, cluster = np.median if method == "median" else np.mean, distance.argmin(axis=1)
    return np.array([centre(wh[cluster == i], axis=0) for i in range(len(anchors))])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("method", ["median", "mean", "euclidean"])
def test_one_more_plain_iteration_changes_nothing(method, seed):
    wh = cloud(500, seed)
    anchors = ak.fit(wh, 5, method=method, seed=seed).anchors
    np.testing.assert_allclose(plain_iteration(wh, anchors, method), anchors)


def test_an_empty_cluster_takes_the_worst_served_box():
    sizes = checked_sizes([[10, 10], [11, 11], [12, 12], [90, 3]]).distinct()
    start = np.array([[11.0, 11.0], [1e6, 1e6]])
    centres = k_means(sizes, 2, "median", np.random.default_rng(0), start)
    assert centres.tolist() == [[11, 11], [90, 3]]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("method", ["median", "mean", "euclidean"])
def test_skipping_boxes_gives_the_result_of_the_plain_loop(method, seed):
    rng = np.random.default_rng(seed)
    wh = cloud(300, seed).repeat(rng.integers(1, 4, 300), axis=0)
    start = anchors = rng.choice(np.unique(wh, axis=0), 6, replace=False)
    for _ in range(100):
        anchors = plain_iteration(wh, anchors, method)
    found = k_means(checked_sizes(wh).distinct(), 6, method, rng, start)
    np.testing.assert_allclose(found, anchors)
