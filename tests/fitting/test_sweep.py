import numpy as np
import pytest
from fitting_support import cloud

import anchorkit as ak


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "options", [{}, {"objective": "ratio"}, {"method": "mean"}, {"rounded": True}], ids=str
)
def test_the_fitted_curve_never_falls(options, seed):
    wh = cloud(25, seed)
    sweep = ak.sweep(wh, range(1, 26, 2), seed=seed, **options)
    assert sweep.ks == tuple(range(1, 26, 2))
    assert np.all(np.diff([ak.mean_iou(wh, fit.anchors) for fit in sweep.fits]) >= -1e-12)


def test_each_fit_is_about_as_good_as_one_on_its_own():
    wh = cloud(5000)
    for fit in ak.sweep(wh, range(3, 10)).fits:
        assert fit.mean_iou >= ak.fit(wh, len(fit.anchors)).mean_iou - 5e-4


def test_anchors_stop_paying_at_the_number_of_clumps():
    centres = [[10, 10], [20, 80], [90, 25], [200, 200]]
    wh = np.vstack([cloud(200, i, spread=0.01) / 50 * centre for i, centre in enumerate(centres)])
    assert len(ak.sweep(wh, range(2, 9)).enough.anchors) == 4


def test_the_boxes_of_an_image_are_held_out_together():
    # Each image repeats one size, so a box held out on its own would find its twins fitted.
    wh, image = np.repeat(cloud(9), 30, axis=0), np.repeat(np.arange(9), 30)
    assert ak.sweep(wh, [9]).held_out_iou[0] == pytest.approx(1)
    assert ak.sweep(wh, [9], image_index=image).held_out_iou[0] < 0.8


def test_two_images_are_too_few_to_hold_out():
    assert ak.sweep(cloud(20), [2, 3], image_index=np.arange(20) % 2).held_out_iou is None


@pytest.mark.parametrize(
    ("options", "words"),
    [({"ks": []}, "no values"), ({"ks": range(1, 10**12)}, "1,024"), ({"image_index": [0]}, "20")],
)
def test_bad_input_is_named(options, words):
    with pytest.raises(ak.AnchorkitError, match=words):
        ak.sweep(cloud(20), **options)
