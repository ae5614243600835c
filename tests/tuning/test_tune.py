from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tuning_support import STOCK, config, dataset, sizes, unmatched_by_ratio

import anchorkit as ak


@pytest.mark.parametrize("flavour", ["v3", "v4", "v5"])
def test_stock_anchors_are_kept_for_ordinary_boxes_though_mean_iou_could_rise(flavour):
    boxes, trainer = dataset(sizes(800, 90)), config(flavour)
    result = ak.check(boxes, trainer)
    assert ak.fit(boxes.wh).mean_iou > result.before.mean_iou + 0.15
    assert (result.verdict, result.levels) == ("keep", trainer.levels)
    assert result.after is None


def test_a_refit_dealt_three_to_a_level_is_found_out():
    boxes = dataset(sizes(800, 20))
    result = ak.check(boxes, config("v3", ak.fit(boxes.wh).anchors))
    assert result.verdict == "change"
    assert "too coarse" in result.reason


def test_thin_boxes_that_match_nothing_are_counted_by_class():
    result = ak.check(dataset(sizes(700, 60), sizes(100, (400, 6), 0.05)), config("v5"))
    assert (result.verdict, result.before.untrained) == ("change", 100)
    assert [g.means["untrained"] for g in result.before.breakdown.by_class] == [0, 1]
    assert result.after.untrained <= 0.015 * 800


def test_levels_without_boxes_are_parked_in_an_order_that_the_trainer_keeps():
    for side_px, parked in (18, [False, True, True]), (300, [True, True, False]):
        boxes, trainer = dataset(sizes(800, side_px, 0.1)), config("v5")
        result = ak.tune(boxes, trainer, force=True)
        assert [level.disabled for level in result.after.levels] == parked
        assert [level.share == 0 for level in result.after.levels] == parked
        assert result.levels[0].areas.mean() < result.levels[-1].areas.mean()
        assert sum("will detect nothing" in sentence for sentence in result.advice) == 2


def test_a_few_large_objects_keep_their_level():
    result = ak.tune(dataset(sizes(970, 15), sizes(30, 300)), config("v5"), force=True)
    assert not result.after.levels[2].disabled
    assert result.after.untrained == 0


def test_a_single_outlier_stays_matched():
    boxes = dataset(sizes(3000, 16), [[500, 400]])
    assert unmatched_by_ratio(boxes.wh, ak.tune(boxes, config("v5"), force=True).levels) == 0


@pytest.mark.parametrize("n_trucks", [2, 25])
def test_boxes_that_are_won_back_do_not_pay_for_losing_others(n_trucks):
    trucks = sizes(n_trucks, (300, 250), 0.1)
    boxes = dataset(sizes(3000, 14), sizes(200, (200, 2.6), 0.05), trucks)
    result = ak.tune(boxes, config("v5"))
    assert result.after.untrained < result.before.untrained
    assert unmatched_by_ratio(trucks, result.levels) == 0


def test_idle_levels_stay_in_order_for_thin_boxes():
    boxes, trainer = dataset(sizes(600, (300, 4))), config("v3")
    assert trainer.with_levels(ak.tune(boxes, trainer, free_counts=True).levels).problems == ()


groups = st.lists(
    st.tuples(st.sampled_from([1, 5, 60, 400]), st.integers(4, 500), st.integers(4, 500)),
    min_size=1,
    max_size=3,
)


@settings(max_examples=25)
@given(groups, st.sampled_from(["v3", "v4", "v5"]))
def test_any_proposal_keeps_its_promises(groups, flavour):
    boxes = dataset(*(sizes(n, (w, h), 0.3, seed=w) for n, w, h in groups))
    trainer = config(flavour)
    result = ak.tune(boxes, trainer, force=True)
    assert result.after.untrained <= result.before.untrained
    assert result.after.troubles["unmatched"] <= result.before.troubles["unmatched"]
    assert [len(level.anchors) for level in result.levels] == [3, 3, 3]
    for level, use in zip(result.levels[1:], result.after.levels[1:], strict=True):
        assert use.disabled or level.areas.min() >= level.stride**2
    assert ak.check(boxes, trainer.with_levels(result.levels)).verdict == "keep"


def test_small_samples_of_well_served_data_are_not_told_to_change():
    verdicts = [
        ak.check(dataset(sizes(24, 80, 0.9, seed), per_image=2), config("v5")).verdict
        for seed in range(12)
    ]
    assert set(verdicts) == {"keep"}


def test_a_handful_of_images_decides_only_the_obvious():
    doubtful = ak.check(dataset(sizes(12, 20)), config("v5"))
    assert (doubtful.verdict, doubtful.evidence) == ("keep", None)
    assert "too few" in doubtful.reason
    assert ak.check(dataset(sizes(12, (400, 6), 0.05)), config("v5")).verdict == "change"


def test_an_unused_anchor_means_change_only_if_boxes_pick_it():
    trainer = config("v3", STOCK[:7], (16, 32), masks=[[1, 2, 3], [4, 5, 6]])
    trainer = replace(trainer, problems=(ak.Problem("unused_anchor", "anchor 0 is in no mask"),))
    assert ak.check(dataset(sizes(400, 100)), trainer).verdict == "keep"
    result = ak.check(dataset(sizes(400, 100), [[10, 12]]), trainer)
    assert (result.verdict, result.after.untrained) == ("change", 0)
    assert "no mask" in result.reason


def test_a_wrong_mask_is_mended_without_refitting_good_anchors():
    tiny = [[10, 14], [23, 27], [37, 58], [81, 82], [135, 169], [344, 319]]
    trainer = config("v3", tiny, (16, 32), masks=[[1, 2, 3], [3, 4, 5]])
    trainer = replace(trainer, problems=(ak.Problem("unused_anchor", "anchor 0 is in no mask"),))
    result = ak.tune(dataset(sizes(400, 100), [[10, 12]]), trainer)
    assert result.verdict == "change"
    assert result.levels == (ak.Level(16, tiny[:3]), ak.Level(32, tiny[3:]))


def test_wrong_filters_are_mended_without_touching_good_anchors():
    trainer = replace(config("v3"), problems=(ak.Problem("filters_mismatch", "filters is 255"),))
    result = ak.tune(dataset(sizes(400, 100)), trainer)
    assert (result.verdict, result.levels) == ("change", trainer.levels)


def test_tiny_boxes_call_for_a_larger_input():
    advice = ak.check(dataset(sizes(400, 6)), config("v3")).advice
    assert "1280x1280" in advice[0]
    assert "stride 4" in advice[0]


def test_free_counts_follow_the_boxes_where_the_trainer_allows():
    boxes = dataset(sizes(800, 16))
    levels = ak.tune(boxes, config("v3"), force=True, free_counts=True).levels
    assert [len(level.anchors) for level in levels] == [7, 1, 1]
    with pytest.raises(ak.ConfigError, match="free_counts=True"):
        ak.tune(boxes, config("v5"), free_counts=True)


def test_the_same_seed_gives_the_same_anchors():
    boxes = dataset(sizes(400, 40, 0.6))
    first, second = (ak.tune(boxes, config("v5"), force=True, seed=4) for _ in range(2))
    assert first.levels == second.levels


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda boxes, trainer: ak.check(boxes, trainer, split="val"), "read_boxes"),
        (lambda boxes, trainer: ak.check(boxes, 7), "a Model or a Head"),
        (lambda boxes, trainer: ak.fit(boxes), "wh_at"),
        (lambda boxes, trainer: ak.sweep(boxes.wh, 9), "range"),
        (lambda boxes, trainer: ak.plan_edit(trainer, boxes.wh), "Level"),
        (lambda boxes, trainer: ak.plan_edit(trainer, [[1, 2]]), "Level"),
        (lambda boxes, trainer: ak.apply_edit(trainer), "plan_edit"),
        (lambda boxes, trainer: ak.read_config(None), "path"),
        (lambda boxes, trainer: ak.read_config("model.yaml", hyp={}), "hyp file"),
    ],
)
def test_the_wrong_kind_of_argument_names_the_right_one(call, words):
    with pytest.raises(ak.AnchorkitError, match=words):
        call(dataset(sizes(9, 50)), config("v5"))


def test_boxes_that_the_trainer_would_all_drop_are_refused():
    with pytest.raises(ak.DatasetError, match="larger size"):
        ak.check(dataset(np.full((20, 2), 0.5)), config("v5"))
