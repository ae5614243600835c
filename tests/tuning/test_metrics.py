"""The fate of a few boxes, worked by hand."""

from types import SimpleNamespace

import numpy as np
import pytest
from tuning_support import config, dataset, sizes, with_preprocessing

from anchorkit.detector import Augmentation
from anchorkit.detector.augmentation import Scale
from anchorkit.trial.sampling import Sample, as_labelled, draw_sample
from anchorkit.tuning.metrics import Trial


def sample(*rows):
    """Each row is the view, then centre and size in pixels of a 640 px input."""
    view, centre, wh = np.split(np.array(rows, float), [1, 3], axis=1)
    view = view[:, 0].astype(int)
    return Sample(
        view, centre / 640, wh, np.arange(len(rows)), view, 0 * view, np.ones(len(rows)), wh
    )


def measured(boxes, trainer):
    return SimpleNamespace(**Trial(boxes, trainer.detector).values)


def test_a_box_whose_best_anchor_is_in_no_mask_is_not_trained():
    darknet = config("v3", [[10, 10], [40, 40], [160, 160]], (16, 32), masks=[[1], [2]])
    boxes = sample([0, 99, 99, 19, 19], [0, 300, 300, 21, 21])
    assert measured(boxes, darknet).unmatched.tolist() == [True, False]
    detector = darknet.detector
    assert detector.assigner.coverage(boxes, detector.anchors, (640, 640)).n_matches.tolist() == [
        0,
        1,
    ]


def test_the_earlier_of_two_boxes_on_a_slot_is_lost():
    boxes = sample(
        [0, 100, 100, 116, 90],
        [0, 120, 120, 110, 95],  # the same 32 px cell and anchor
        [0, 120, 120, 160, 200],  # another anchor
        [0, 130, 120, 116, 90],  # the next cell
        [1, 120, 120, 116, 90],  # another image
    )
    assert measured(boxes, config("v3")).crowded.tolist() == [True, False, False, False, False]


def test_a_neighbour_cell_saves_a_box_under_the_ratio_rule():
    one_anchor = config("v5", [[32, 32]], (32,))
    same_corner = sample([0, 100, 100, 30, 30], [0, 104, 104, 30, 30])
    other_corner = sample([0, 100, 100, 30, 30], [0, 124, 124, 30, 30])
    assert measured(same_corner, one_anchor).crowded.tolist() == [True, False]
    assert not measured(other_corner, one_anchor).crowded.any()


def test_far_is_over_twice_on_a_side_and_unmatched_is_over_four_times():
    boxes = sample(*([i, 320, 320, w, 40] for i, w in enumerate([80, 81, 159, 160])))
    result = measured(boxes, config("v5", [[40, 40]], (8,)))
    assert result.far.tolist() == [False, True, True, False]
    assert result.unmatched.tolist() == [False, False, False, True]


@pytest.mark.parametrize(("flavour", "share"), [("v3", 1 / 4), ("v5", 0.99 / 1.99)])
def test_a_level_with_few_matches_weighs_more_under_the_ratio_rule(flavour, share):
    # One box in four is on the coarse level, which is then in 1 - 0.75 ** 16 of the batches.
    anchors = {"v3": [[5, 5], [30, 30]], "v5": [[5, 5], [100, 100]]}[flavour]
    boxes = sample(*([i, 320, 320, side, side] for i, side in enumerate([6, 6, 6, 30])))
    coarse = measured(boxes, config(flavour, anchors, (8, 32))).coarse
    assert coarse.mean() == pytest.approx(share, abs=1e-3)
    assert not coarse[:3].any()


def drawn(boxes, trainer):
    preprocessing = trainer.detector.preprocessing
    return draw_sample(as_labelled(boxes, preprocessing), boxes.class_id, preprocessing)


def test_the_boxes_of_an_image_are_scaled_together():
    boxes = dataset(sizes(40, 50))
    seen = drawn(
        boxes, with_preprocessing(config("v5"), augmentation=Augmentation((Scale(0.5, 1.5),)))
    )
    scale = seen.wh_px[:, 0] / boxes.wh[seen.box, 0]
    assert (scale.min(), scale.max()) == pytest.approx((0.5, 1.5), abs=0.01)
    assert all(np.ptp(scale[seen.view == view]) < 1e-9 for view in range(50))


def test_the_trainer_drops_thin_boxes_and_those_past_its_limit():
    trainer = with_preprocessing(config("v3", augment=False), min_side_px=2, max_boxes_per_image=4)
    assert drawn(dataset(sizes(50, 50), per_image=5), trainer).dropped_share == pytest.approx(0.2)
    seen = drawn(dataset(sizes(30, 50), [[1.5, 50]] * 10), trainer)
    assert (seen.dropped_share, set(seen.class_id)) == (pytest.approx(0.25), {0})


def test_a_large_dataset_is_sampled_by_whole_images_and_no_class_is_missed():
    seen = drawn(dataset(sizes(300_000, 50), sizes(5, 300), per_image=10), config("v3"))
    assert len(seen) == pytest.approx(60_000, rel=0.05)
    assert set(np.bincount(seen.image)) <= {0, 5, 10}
    assert seen.class_sizes == pytest.approx([300_000, 5], rel=0.05)
