import numpy as np
import pytest

from anchorkit.detector import augmentation as steps


def drawn(*chain):
    return steps.Augmentation(chain).scales(np.random.default_rng(0), 200_000)


@pytest.mark.parametrize(
    ("step", "low", "median", "high", "keeps_aspect"),
    [
        (steps.Scale(0.5, 1.5), 0.5, 1, 1.5, True),
        (steps.Scale(0.25, 2, width_only=True), 0.25, 1.125, 2, False),
        (steps.RandomMultiScale(1.4), 1 / 1.4, 1, 1.4, True),
        (steps.InputSizes(((50, 50), (100, 100), (300, 300)), (100, 100)), 0.5, 1, 3, True),
        (steps.Window(1, 4, 1), 1 / 4, 1 / 2.5, 1, True),
        (steps.Window(0.5, 1, 0.25), 1, 1, 2, True),
        (steps.JitterCrop(0.3), 1 / 1.6, 1, 1 / 0.4, False),
        (steps.JitterCrop(0, 1.5), 1 / 1.5, 12 / 13, 1.5, True),
        (steps.JitterCrop(0, 0.5), 0.5, 1 / 1.5, 1, True),
        (steps.Aspect(0.3), 0.7 / 1.3, 1, 1, False),
    ],
)
def test_each_step_covers_its_range(step, low, median, high, keeps_aspect):
    w, h = drawn(step).T
    assert np.quantile(w, [0, 0.5, 1]) == pytest.approx([low, median, high], rel=0.02)
    assert np.array_equal(w, h) == keeps_aspect


@pytest.mark.parametrize(
    ("sizes_wh", "resize", "expected"),
    [
        ([(1333, 640), (1333, 704), (1333, 800)], "short_side", "scale x0.8 to x1"),
        # The long limit holds a 4:3 image to a short side of 1,000 px.
        ([(1333, 400), (1333, 1200)], "short_side", "scale x0.5 to x1.2"),
        ([(1333, 200)], "stretch", "scale x0.5 to x0.5"),
        ([(2000, 800)], "short_side", "none"),
        ([(100, 100)], "none", "none"),
        ([], "stretch", "none"),
    ],
)
def test_training_sizes_become_one_range(sizes_wh, resize, expected):
    assert str(steps.Augmentation(steps.training_scale(sizes_wh, (1333, 800), resize))) == expected


def test_steps_multiply():
    assert np.all(drawn(steps.Scale(2, 2), steps.Scale(3, 3, width_only=True)) == [6, 2])
    assert np.all(drawn() == 1)
