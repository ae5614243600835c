import numpy as np
import pytest

from anchorkit.detector import Detector, Points, Preprocessing, SimOTA, TaskAligned
from anchorkit.detector.assigners import GroundTruth

INPUT_WH = (1280, 320)
POINTS = Points((8, 16, 32), reg_max=16)


def boxes(*xyxy):
    corners = np.array(xyxy, float).reshape(-1, 2, 2)
    centre_xy, wh_px = corners.mean(axis=1) / INPUT_WH, corners[:, 1] - corners[:, 0]
    return GroundTruth(np.zeros(len(wh_px), int), centre_xy, wh_px)


# Centres lie at 4, 12, 20, ... on P3, at 8, 24, ... on P4, and at 16, 48, ... on P5.
@pytest.mark.parametrize(
    ("rule", "xyxy", "count"),
    [
        (TaskAligned(), (0, 0, 32, 16), 8 + 2 + 0),
        (TaskAligned(), (33, 33, 35, 35), 0),
        (TaskAligned(), (36, 36, 40, 40), 0),
        (TaskAligned(), (39, 39, 41, 41), 0 + 1 + 0),
        (TaskAligned(widens=True), (33, 33, 35, 35), 4 + 1 + 0),
        (SimOTA(), (65, 65, 67, 67), 9 + 9 + 9),
        (SimOTA(), (0, 0, 2, 2), 4 + 4 + 4),
        (SimOTA(2.5, inside_box=True), (65, 65, 67, 67), 0),
        (SimOTA(2.5, inside_box=True), (2, 2, 66, 66), 25 + 16 + 4),
    ],
)
def test_candidates_by_hand(rule, xyxy, count):
    assert rule.coverage(boxes(xyxy), POINTS, INPUT_WH).n_matches.tolist() == [count]


def test_reach_is_that_of_the_levels_with_a_candidate():
    thin, on_p5 = (0, 33, 500, 39), (0, 45, 500, 51)
    found = boxes(thin, on_p5, (0, 0, 900, 99), (0, 0, 970, 99), (33, 33, 35, 35))
    out_of_reach = TaskAligned().assign(found, POINTS, INPUT_WH).out_of_reach
    assert out_of_reach.tolist() == [True, False, False, True, False]
    for rule in TaskAligned(), SimOTA():
        assert not rule.assign(found, Points(POINTS.strides), INPUT_WH).out_of_reach.any()


def test_detectable_sizes():
    def limits(rule, points):
        detector = Detector(points, rule, Preprocessing((1280, 1280), "letterbox"))
        return detector.detectable_px(points.levels)

    fine = POINTS.with_strides([4, 8])
    np.testing.assert_allclose(limits(TaskAligned(), fine), [[4, 4], [239.84, 239.84]])
    assert limits(SimOTA(), Points(POINTS.strides)).tolist() == [[0, 0], [1280, 1280]]


def test_each_axis_alone_gives_what_testing_every_cell_gives():
    rng = np.random.default_rng(0)
    start = rng.integers(0, INPUT_WH, (300, 2))
    end = np.minimum(start + np.exp(rng.uniform(0, 7, (300, 2))).astype(int), INPUT_WH)
    counts, in_reach = np.zeros(300), np.zeros(300, bool)
    for stride in POINTS.strides:
        centres = np.mgrid[stride / 2 : 1280 : stride, stride / 2 : 320 : stride].reshape(2, -1).T
        to_edges = np.dstack([centres - start[:, None], end[:, None] - centres])
        inside = to_edges.min(axis=2) > 0
        counts += inside.sum(axis=1)
        in_reach |= (inside & (to_edges.max(axis=2) < 14.99 * stride)).any(axis=1)
    found, rule = boxes(*np.hstack([start, end])), TaskAligned()
    np.testing.assert_array_equal(rule.coverage(found, POINTS, INPUT_WH).n_matches, counts)
    out_of_reach = rule.assign(found, POINTS, INPUT_WH).out_of_reach
    np.testing.assert_array_equal(out_of_reach, (counts > 0) & ~in_reach)
    assert out_of_reach.any()
