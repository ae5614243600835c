"""New anchors that the trainer will use as written, and that train every box the old ones did."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from anchorkit.configs import Config, Level
from anchorkit.detector.assigners import Ratio
from anchorkit.geometry.arrays import Floats
from anchorkit.geometry.shapes import by_area
from anchorkit.tuning.placement import finished, free_counts, place
from anchorkit.tuning.reach import reaching
from anchorkit.tuning.replay import untrained

# The trainer measures recall after scaling each image at random, so stay well clear of its bar.
RECALL_MARGIN = 0.005
# In a large dataset a few slips of the mouse are not worth giving up the best anchors for.
_FREAKS = 1e-4


def propose(
    seen_wh_px: Floats,
    config: Config,
    *,
    free: bool,
    seed: int,
    labelled_wh_px: Floats | None = None,
) -> Config | None:
    """`config` with new anchors; None if none were found that leave no more boxes untrained.

    They are fitted to `seen_wh_px`, the boxes after augmentation. The promise holds for those and
    for `labelled_wh_px`, the boxes that are only resized. Where it can be had, the promise is
    stronger: boxes that are won back do not pay for losing others.
    """
    counts = free_counts(seen_wh_px, config, seed) if free else list(map(len, config.masks))
    box_sets = [wh_px for wh_px in (seen_wh_px, labelled_wh_px) if wh_px is not None]
    was_untrained = [untrained(wh_px, config) for wh_px in box_sets]
    second_best = None
    for levels in _candidates(seen_wh_px, config, counts, seed):
        if isinstance(config.rule, Ratio):
            for wh_px, before in zip(box_sets, was_untrained, strict=True):
                levels = reaching(levels, wh_px, ~before, _before_refit(wh_px, config), config)
        levels = config.trainer.nearest_levels(levels)
        if config.trainer.would_reverse(levels):
            continue
        new = config.with_levels(levels)
        pairs = list(zip(was_untrained, (untrained(wh, new) for wh in box_sets), strict=True))
        if all(after.sum() <= before.sum() for before, after in pairs):
            if all((after & ~before).mean() <= _FREAKS for before, after in pairs):
                return new
            second_best = second_best or new
    return second_best


def _candidates(
    wh_px: Floats, config: Config, counts: Sequence[int], seed: int
) -> Iterator[tuple[Level, ...]]:
    """The policy's anchors; then anchors on every level; then those ever nearer to the old ones."""
    yield place(wh_px, config, counts, seed)
    levels = place(wh_px, config, counts, seed, park=False)
    yield levels
    if config.placeholders or list(counts) != list(map(len, config.masks)):
        return
    for old_part in (0.5, 0.8):
        yield tuple(
            _between(new, old, old_part, config)
            for new, old in zip(levels, config.levels, strict=True)
        )


def _between(new: Level, old: Level, old_part: float, config: Config) -> Level:
    anchor_wh = new.anchors ** (1 - old_part) * by_area(old.anchors) ** old_part
    return Level(new.stride, finished(anchor_wh, new.stride, config))


def _before_refit(wh_px: Floats, config: Config) -> int:
    """How many of the boxes may go unmatched before the trainer replaces the anchors by itself."""
    recall = config.trainer.refit_recall
    return len(wh_px) if recall is None else int(len(wh_px) * (1 - recall - RECALL_MARGIN))
