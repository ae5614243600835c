import numpy as np
import pytest

from anchorkit.detector.assigners import BestShape, Ratio


@pytest.fixture(params=["numpy", "torch"])
def xp(request):
    return pytest.importorskip(request.param)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_ratio_on_the_threshold_does_not_match(xp, dtype):
    anchor = xp.asarray([[100.0, 100.0]], dtype=getattr(xp, dtype))
    for side in range(110, 900, 10):
        boxes = xp.asarray([[side, 100], [100, side - 0.01]], dtype=anchor.dtype)
        assert Ratio(side / 100).matches(boxes, anchor).tolist() == [[False], [True]]
        assert Ratio(side / 100).matches(anchor, boxes).tolist() == [[False, True]]


def test_best_shape_takes_the_first_of_a_tie_and_those_strictly_above_the_threshold(xp):
    anchors = xp.asarray([[10.0, 5], [10, 10], [10, 10], [10, 6]])  # IoU 0.5, 1, 1, 0.6
    box = xp.asarray([10.0, 10])
    assert BestShape().matches(box, anchors).tolist() == [False, True, False, False]
    assert BestShape(0.5).matches(box, anchors).tolist() == [False, True, True, True]


def test_the_cell_comes_from_a_float32_product(xp):
    centres = xp.asarray([[0.7, 0.0], [1.0, 1.0]], dtype=xp.float64)
    assert BestShape().cells(centres, xp.asarray([10, 4]))[0][0].tolist() == [[7, 0], [9, 3]]


@pytest.mark.parametrize(
    ("position", "want"),
    [
        ((3.25, 2.75), [[3, 2], [2, 2], [3, 3]]),
        ((3.5, 2.5), [[3, 2]]),
        ((3.0, 2.5), [[3, 2], [2, 2], [3, 2]]),
        ((0.25, 7.75), [[0, 7]]),
    ],
)
def test_neighbour_cells(xp, position, want):
    cells, used = Ratio().cells(xp.asarray([position]) / 8, xp.asarray([8, 8]))
    assert np.asarray(cells[used]).tolist() == want
