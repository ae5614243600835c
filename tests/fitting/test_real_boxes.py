"""Against the best scores that a far slower, independent search found, in percent."""

import numpy as np
import pytest
from fitting_support import real_boxes

import anchorkit as ak

BEST_KNOWN = {
    "raccoon": (84.79, 88.80),
    "bccd": (88.41, 91.47),
    "neu": (69.20, 75.89),
    "deeppcb": (86.17, 89.71),
    "voc2007_trainval": (66.93, 74.04),
    "tt100k": (83.41, 87.68),
    "sroie": (74.71, 80.64),
    "fod_a": (67.76, 75.14),
    "kitti": (71.95, 78.58),
    "widerface": (78.83, 84.11),
    "visdrone": (68.55, 75.35),
    "coco2017_train": (60.90, 68.63),
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", BEST_KNOWN)
def test_both_scores_reach_the_best_known(shared, name, seed):
    wh = real_boxes(shared, name)
    for objective, best in zip(["iou", "ratio"], BEST_KNOWN[name], strict=True):
        assert 100 * ak.fit(wh, objective=objective, seed=seed).score >= best - 0.03


@pytest.mark.slow
@pytest.mark.parametrize(
    ("k", "search", "median", "ceiling"), [(5, 0.6022, 0.601, 0.610), (9, 0.6727, 0.671, 0.677)]
)
def test_the_yolo9000_table(shared, k, search, median, ceiling):
    data = np.load(shared / "data" / "boxes" / "voc2007_trainval.npz")
    wh = data["wh"] / data["img_wh"]
    assert search <= ak.fit(wh, k).mean_iou <= ak.upper_bound(wh, k) < ceiling
    assert ak.fit(wh, k, method="median").mean_iou == pytest.approx(median, abs=0.001)
