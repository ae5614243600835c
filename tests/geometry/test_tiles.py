import numpy as np

from anchorkit.geometry.tiles import Tiling


def test_tiles_by_hand():
    # The last tile is moved back, and the image is lower than a tile.
    tiling, image_wh = Tiling((100, 100), 0.2), (250, 60)
    assert tiling.counts(image_wh).tolist() == [3, 1]
    assert tiling.windows(image_wh).tolist() == [
        [0, 0, 100, 60],
        [80, 0, 180, 60],
        [150, 0, 250, 60],
    ]
    spans = [(70, 100), (70, 101), (80, 180), (140, 190), (150, 250)]
    xyxy = np.array([[left, 9, right, 20] for left, right in spans], float)
    assert tiling.holds(xyxy, image_wh).tolist() == [True, False, True, False, True]


def test_the_windows_cover_the_image_and_hold_what_they_are_said_to():
    rng = np.random.default_rng(0)
    for _ in range(200):
        image_wh = rng.integers(2, 300, 2)
        tiling = Tiling(tuple(rng.integers(20, 200, 2).tolist()), rng.choice([0, 0.1, 0.25, 0.5]))
        windows = tiling.windows(image_wh)
        xyxy = np.sort(rng.integers(0, image_wh + 1, (50, 2, 2)), axis=1).reshape(-1, 4)
        inside = (xyxy[:, None, :2] >= windows[:, :2]) & (xyxy[:, None, 2:] <= windows[:, 2:])
        assert np.array_equal(tiling.holds(xyxy, image_wh), inside.all(axis=2).any(axis=1))
        assert [*windows[0, :2], *windows[-1, 2:]] == [0, 0, *image_wh]
        assert len(np.unique(windows, axis=0)) == len(windows)
