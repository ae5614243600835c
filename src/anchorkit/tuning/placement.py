"""The policy: anchors for each level, fitted to the boxes that belong on its grid."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anchorkit.configs import Config, Level
from anchorkit.detector.assigners import Ratio
from anchorkit.fitting.fitter import Fitter
from anchorkit.fitting.search_budget import ROUGH
from anchorkit.fitting.sizes import Sizes
from anchorkit.geometry.arrays import Bools, Floats
from anchorkit.geometry.shapes import by_area
from anchorkit.tuning.grids import HOME_CELLS, home_level, size_px, too_coarse

# Widths and heights are blurred by this, in logarithms, before fitting. Near-twin anchors split
# alike boxes at random and train worse.
BLUR = 0.35
# Under YOLOv5's rule a level is parked if fewer boxes than this are at home on it,
PARK_BELOW = 0.05
# unless this many are more than twice too large or too small for every level that is left.
STRANDED = 0.002
# Every level also sees all the shapes, brought to its own size, with this much weight in all. So
# one with few boxes or none still gets sensible anchors.
_FAINT = 0.005
_FIT_ROWS = 8000


def place(
    wh_px: Floats, config: Config, counts: Sequence[int], seed: int, *, park: bool = True
) -> tuple[Level, ...]:
    """`counts[i]` anchors for level i, from the (n, 2) boxes that the trainer will see."""
    rng = np.random.default_rng(seed)
    strides = sorted(set(config.strides))
    # Under the best-shape rule an idle level costs nothing, and may yet catch a rare object.
    may_park = park and isinstance(config.rule, Ratio)
    live = _live_levels(wh_px, strides) if may_park else np.ones(len(strides), bool)
    live_strides = [stride for stride, is_live in zip(strides, live, strict=True) if is_live]
    home = home_level(wh_px, live_strides)

    levels = []
    for stride in strides:
        # Levels of one stride share their boxes.
        shares = [count for count, s in zip(counts, config.strides, strict=True) if s == stride]
        if stride in live_strides:
            own_wh = wh_px[home == live_strides.index(stride)]
            anchor_wh = _fit_level(own_wh, wh_px, stride, sum(shares), config, rng)
        else:
            anchor_wh = np.full((sum(shares), 2), _parked_side_px(stride < live_strides[0], config))
        levels += [Level(stride, part) for part in np.split(anchor_wh, np.cumsum(shares)[:-1])]
    return tuple(levels)


def free_counts(wh_px: Floats, config: Config, seed: int) -> list[int]:
    """The config's anchors, shared among its levels as the boxes call for; at least one each."""
    rng = np.random.default_rng(seed)
    total, strides = sum(map(len, config.masks)), sorted(set(config.strides))
    anchor_wh = _fit(_blurred(wh_px, config, rng), np.ones(_FIT_ROWS), total, rng)
    wanted = np.bincount(home_level(anchor_wh, strides), minlength=len(strides))
    wanted = np.array([wanted[strides.index(s)] / config.strides.count(s) for s in config.strides])
    counts = np.ones(len(wanted), int)
    while counts.sum() < total:
        counts[np.argmax(wanted - counts)] += 1
    return counts.tolist()


def finished(anchor_wh: Floats, stride: int, config: Config) -> Floats:
    """One level's anchors: rounded, by rising area, and no smaller than a coarse level's cell."""
    anchor_wh = printable(anchor_wh, config)
    small = too_coarse(anchor_wh, stride, config.strides[0])
    anchor_wh[small] = np.ceil(anchor_wh[small] * stride / size_px(anchor_wh[small])[:, None])
    return by_area(anchor_wh)


def printable(anchor_wh: Floats, config: Config) -> Floats:
    """Whole pixels, or tenths for sides under 10 where the trainer takes them."""
    whole = config.trainer.whole_pixels | (anchor_wh >= 10)
    return np.where(whole, np.maximum(anchor_wh.round(), 1), np.maximum(anchor_wh.round(1), 0.1))


def _live_levels(wh_px: Floats, strides: list[int]) -> Bools:
    home = home_level(wh_px, strides)
    share = np.bincount(home, minlength=len(strides)) / len(home)
    live = share >= min(PARK_BELOW, share.max())
    within_reach = live[home_level(wh_px * 2, strides)] | live[home_level(wh_px / 2, strides)]
    stranded = np.bincount(home[~within_reach], minlength=len(strides)) / len(home)
    live |= stranded >= STRANDED
    # A level between two others has plenty of matches from both sides.
    return np.logical_or.accumulate(live) & np.logical_or.accumulate(live[::-1])[::-1]


def _parked_side_px(is_fine: bool, config: Config) -> float:
    """Tiny on a fine level and huge on a coarse one, or the trainer would reverse the levels."""
    assert isinstance(config.rule, Ratio)
    if is_fine:
        return float(printable(np.array(0.1), config))
    return float(np.ceil(2 * config.rule.anchor_t * max(config.input_size)))


def _fit_level(
    own_wh: Floats, all_wh: Floats, stride: int, k: int, config: Config, rng: np.random.Generator
) -> Floats:
    usual_px = np.sqrt(2) * HOME_CELLS * stride
    # A shape that would outgrow the input at this size gets stouter instead.
    width_px = all_wh[:, 0] * usual_px / size_px(all_wh)
    width_px = np.clip(width_px, usual_px**2 / config.input_size[1], config.input_size[0])
    parts = [(np.column_stack([width_px, usual_px**2 / width_px]), _FAINT)]
    if len(own_wh):
        parts.append((own_wh, len(own_wh) / len(all_wh)))
    blurred_wh = np.vstack([_blurred(wh, config, rng) for wh, _ in parts])
    anchor_wh = _fit(blurred_wh, np.repeat([weight for _, weight in parts], _FIT_ROWS), k, rng)
    return finished(anchor_wh, stride, config)


def _blurred(wh_px: Floats, config: Config, rng: np.random.Generator) -> Floats:
    drawn_wh = wh_px[rng.integers(len(wh_px), size=_FIT_ROWS)]
    blurred_wh = drawn_wh * np.exp(rng.normal(0, BLUR, drawn_wh.shape))
    # Mirrored at the input's sides, which no box passes. Cutting there would pile boxes up.
    return np.minimum(blurred_wh, np.square(config.input_size) / blurred_wh)


def _fit(wh_px: Floats, weights: Floats, k: int, rng: np.random.Generator) -> Floats:
    fitter = Fitter(Sizes(wh_px, weights), k, "search", "iou", ROUGH)
    return fitter.anchors(k, int(rng.integers(1 << 32)))
