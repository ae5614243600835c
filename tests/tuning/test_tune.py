import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tuning_support import (
    STOCK,
    config,
    dataset,
    is_accepted,
    sizes,
    unmatched_by_ratio,
    with_preprocessing,
)

import anchorkit as ak


@pytest.mark.parametrize("flavour", ["v3", "v4", "v5"])
def test_stock_anchors_are_kept_for_ordinary_boxes_though_mean_iou_could_rise(flavour):
    boxes, trainer = dataset(sizes(800, 90)), config(flavour)
    result = ak.check(boxes, trainer)
    assert ak.fit(boxes.wh).mean_iou > result.before.mean_iou + 0.15
    assert (result.verdict, result.levels) == ("keep", trainer.levels)
    assert result.after is None


def test_a_refit_split_three_to_a_level_is_found_out():
    boxes = dataset(sizes(800, 20))
    result = ak.check(boxes, config("v3", ak.fit(boxes.wh).anchors))
    assert result.verdict == "change"
    assert "too coarse" in result.reason


def test_thin_boxes_that_match_nothing_are_counted_by_class():
    result = ak.check(dataset(sizes(700, 60), sizes(100, (400, 6), 0.05)), config("v5"))
    assert (result.verdict, result.before.untrained) == ("change", 100)
    assert [g.means["untrained"] for g in result.before.breakdown.by_class] == [0, 1]
    assert result.after.untrained <= 0.015 * 800


@pytest.mark.parametrize(
    ("side_px", "idle"), [(18, [False, True, True]), (400, [True, False, False])]
)
def test_levels_without_boxes_get_sane_idle_anchors_in_order(side_px, idle):
    boxes, trainer = dataset(sizes(800, side_px, 0.1)), config("v5")
    result = ak.tune(boxes, trainer, force=True)
    assert [level.share == 0 for level in result.after.levels][::2] == idle[::2]
    assert result.reason.endswith("can be removed.")
    assert trainer.with_levels(result.levels).problems == ()
    sides = np.vstack([level.anchors for level in result.levels])
    assert 1 <= sides.min() <= sides.max() <= (373 if side_px == 18 else 640)


@pytest.mark.parametrize(("side_px", "disabled", "wh"), [(18, (16, 32), 2560), (400, (8,), 0.1)])
def test_levels_that_an_earlier_release_disabled_get_sane_anchors(side_px, disabled, wh):
    boxes = dataset(sizes(800, side_px, 0.1))
    good = ak.tune(boxes, config("v5"), force=True).levels
    stored = [ak.Level(x.stride, [[wh, wh]] * 3) if x.stride in disabled else x for x in good]
    result = ak.tune(boxes, config("v5").with_levels(stored))
    assert result.verdict == "change"
    assert [x.stride for x, y in zip(stored, result.levels, strict=True) if x != y] == [*disabled]
    assert all(1 <= x.anchors.min() <= x.anchors.max() <= 640 for x in result.levels)


def test_a_short_reach_does_not_tie_new_anchors_to_the_old_ones(tmp_path):
    (tmp_path / "hyp.yaml").write_text("anchor_t: 1.5\n")
    result = ak.tune(dataset(sizes(2000, 19)), config("v5"), hyp=tmp_path / "hyp.yaml")
    assert result.before.bpr < 0.6
    assert result.after.bpr > 0.9


@pytest.mark.parametrize("flavour", ["v3", "v5"])
def test_forcing_twice_changes_nothing_more(flavour):
    boxes = dataset(sizes(400, 120, 0.5))
    first = ak.tune(boxes, config(flavour), force=True, seed=3).levels
    assert ak.tune(boxes, config(flavour).with_levels(first), force=True, seed=3).levels == first


def test_a_rare_class_is_served_as_well_as_before():
    result = ak.tune(dataset(sizes(5000, 14), sizes(8, 300, 0.1)), config("v5"), force=True)
    before, after = (side.breakdown.by_class[1].means for side in (result.before, result.after))
    assert after["mean_iou"] >= before["mean_iou"]


def test_a_gain_for_one_rare_class_names_it():
    result = ak.check(dataset(sizes(3000, 60), sizes(30, (400, 6), 0.05)), config("v5"))
    assert (result.verdict, result.reason[:16]) == ("change", "In the class 1, ")


def test_keep_names_a_class_that_is_badly_served():
    result = ak.check(dataset(sizes(160, 60), sizes(3, (400, 6), 0.05), per_image=25), config("v5"))
    assert result.verdict == "keep"
    assert "1 (100% never trained)" in result.advice[0]


def test_a_small_sample_keeps_reach_beyond_its_extremes():
    result = ak.tune(dataset(sizes(40, 14), per_image=2), config("v5"), force=True)
    assert unmatched_by_ratio(sizes(20_000, 14, 0.6, seed=1).clip(3.5), result.levels) <= 10
    assert result.after.detectable_px[1].min() > 4 * 14


def test_the_figures_are_those_of_the_anchors_that_are_written():
    boxes, trainer = dataset(sizes(800, (150, 12))), config("v5")
    result = ak.tune(boxes, trainer)
    again = ak.check(boxes, trainer.with_levels(result.levels)).before
    assert again.troubles == result.after.troubles
    figures = [f"{side.troubles['unmatched']:.1%}" for side in (result.before, again)]
    assert re.findall(r"[\d.]+%", result.reason) == figures
    ratios = boxes.wh[:, None] / np.vstack([level.anchors for level in result.levels])
    matches = np.maximum(ratios, 1 / ratios).max(axis=2) < 4
    assert again.anchors_per_target == pytest.approx(matches.sum(axis=1).mean())
    assert again.bpr == pytest.approx(matches.any(axis=1).mean())


def test_anchors_are_whole_pixels_unless_decimals_are_asked_for():
    boxes = dataset(sizes(800, 5))
    for decimals in False, True:
        sides = ak.tune(boxes, config("v3"), force=True, decimals=decimals).levels[0].anchors
        assert (sides % 1).any() == decimals


def test_the_way_of_training_decides_for_small_objects_under_darknets_rule():
    boxes = dataset(sizes(800, (17, 15)))
    tuned, scratch = (ak.check(boxes, config("v3"), from_scratch=way) for way in (False, True))
    assert (tuned.verdict, tuned.expectation.map_points) == ("keep", None)
    assert (scratch.verdict, scratch.expectation.map_points) == ("change", (0.5, 3))
    assert "free_counts=True" in scratch.advice[-1]
    again = ak.check(boxes, config("v3").with_levels(scratch.levels), from_scratch=True)
    assert again.verdict == "keep"


def test_no_anchors_are_spent_on_boxes_that_the_trainer_discards():
    trainer = with_preprocessing(config("v5"), max_aspect=20)
    result = ak.tune(dataset(sizes(400, 60), sizes(400, (400, 6), 0.05)), trainer, force=True)
    assert [problem.code for problem in result.problems] == ["trainer_drops_boxes"]
    assert "ar_thr" in result.problems[0].message
    assert result.before.untrained == result.after.untrained == 400
    assert all(np.ptp(np.log(level.anchors), axis=1).max() < np.log(10) for level in result.levels)


def test_squared_decoding_keeps_large_boxes_in_reach_under_darknets_rule():
    head = ak.Head("v4", anchors=STOCK, strides=[8, 16, 32], classes=1, new_coords=True)
    boxes = dataset(sizes(3000, 14), per_image=30)
    result = ak.tune(boxes, head, size=640, force=True)
    assert result.after.detectable_px[1].min() >= boxes.wh.max()


def test_a_few_large_objects_keep_their_level():
    result = ak.tune(dataset(sizes(970, 15), sizes(30, 300)), config("v5"), force=True)
    assert not result.after.levels[2].is_idle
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


@pytest.mark.slow
@settings(max_examples=25)
@given(groups, st.sampled_from(["v3", "v4", "v5"]), st.sampled_from([256, 640, 1536]))
def test_any_proposal_keeps_its_promises(groups, flavour, size):
    boxes = dataset(*(sizes(n, (w, h), 0.3, seed=w) for n, w, h in groups))
    trainer, size_limit = config(flavour, size=size), max(size, STOCK.max())
    result = ak.tune(boxes, trainer, force=True)
    assert result.after.untrained <= result.before.untrained
    assert result.after.troubles["unmatched"] <= result.before.troubles["unmatched"]
    assert [len(level.anchors) for level in result.levels] == [3, 3, 3]
    assert all(level.areas.min() >= level.stride**2 for level in result.levels[1:])
    sides = np.vstack([level.anchors for level in result.levels])
    assert 1 <= sides.min() <= sides.max() <= size_limit
    assert not (sides % 1).any()
    classes = zip(result.before.breakdown.by_class, result.after.breakdown.by_class, strict=True)
    assert all(old.means["mean_iou"] - new.means["mean_iou"] <= 0.2 for old, new in classes)
    again = ak.tune(boxes, trainer.with_levels(result.levels))
    assert is_accepted(again) and again.levels == result.levels
    assert ak.check(boxes, trainer, seed=3).verdict == result.verdict


@pytest.mark.slow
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


def test_a_wrong_mask_is_fixed_without_refitting_good_anchors():
    tiny = [[10, 14], [23, 27], [37, 58], [81, 82], [135, 169], [344, 319]]
    trainer = config("v3", tiny, (16, 32), masks=[[1, 2, 3], [3, 4, 5]])
    trainer = replace(trainer, problems=(ak.Problem("unused_anchor", "anchor 0 is in no mask"),))
    result = ak.tune(dataset(sizes(400, 100), [[10, 12]]), trainer)
    assert result.verdict == "change"
    assert result.levels == (ak.Level(16, tiny[:3]), ak.Level(32, tiny[3:]))


def test_wrong_filters_are_fixed_without_touching_good_anchors():
    trainer = replace(config("v3"), problems=(ak.Problem("filters_mismatch", "filters is 255"),))
    result = ak.tune(dataset(sizes(400, 100)), trainer)
    assert (result.verdict, result.levels) == ("change", trainer.levels)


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
