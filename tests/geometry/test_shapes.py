import numpy as np
import pytest

from anchorkit import AnchorkitError
from anchorkit.geometry.boxes import by_area, shape_iou, shape_ratio
from anchorkit.geometry.placement import resize_scale, size_wh


def test_crossed_boxes_by_hand():
    wide, tall = np.array([4.0, 2.0]), np.array([1.0, 6.0])
    assert shape_iou(wide, tall) == pytest.approx(2 / (8 + 6 - 2))
    assert shape_ratio(wide, tall) == pytest.approx(1 / 4)


def test_equal_areas_sort_by_width():
    assert by_area(np.array([[4, 1], [3, 3], [1, 4]])).tolist() == [[1, 4], [4, 1], [3, 3]]


@pytest.mark.parametrize("size", ["640x384", "640 X 384", (640, 384), np.array([640, 384])])
def test_a_size_is_width_then_height(size):
    assert size_wh(size) == (640, 384)


@pytest.mark.parametrize("size", ["", "0", "-5", "640x", "1x2x3", "big", 2.5, (), 10**9, None])
def test_a_bad_size_is_named(size):
    with pytest.raises(AnchorkitError, match="--size is"):
        size_wh(size, "--size")


@pytest.mark.parametrize(
    ("resize", "scale"), [("letterbox", [0.25, 0.25]), ("stretch", [0.5, 0.25]), ("none", [1, 1])]
)
def test_resizing_by_hand(resize, scale):
    assert resize_scale(np.array([[800, 800]]), (400, 200), resize).tolist() == [scale]
