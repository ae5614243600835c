"""Keep rare boxes matched under an assigner of limited reach, with the shortest moves of anchors.

A fit serves the majority. A few very large, small or thin boxes cost it almost nothing, and would
be left more than the reach from every anchor, where they are never trained.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anchorkit.detector import AnchorList, Level
from anchorkit.detector.anchors import split_by_level
from anchorkit.fitting.sizes import Sizes
from anchorkit.geometry.arrays import Bools, Floats
from anchorkit.geometry.shapes import by_area, shape_ratio
from anchorkit.tuning.grids import too_coarse
from anchorkit.tuning.proposers.level_fit import LevelFitter

_MAX_MOVES = 40
_BOXES_TRIED = 24
# Rounding must not undo a move.
_MARGIN = 0.93


def repair_recall(
    levels: Sequence[Level], wh_px: Floats, needed: Bools, allowed: int, fitter: LevelFitter
) -> tuple[Level, ...]:
    """`levels`, moved until all `needed` boxes match and at most `allowed` in all do not.

    It stops short if no move of one anchor helps.
    """
    rule = fitter.assigner
    listed = AnchorList.from_levels(levels)
    anchor_wh, strides = listed.wh_px, np.repeat(listed.strides, listed.counts)
    matches = np.array([rule.matches(wh_px, anchor[None])[:, 0] for anchor in anchor_wh])
    n_matches = matches.sum(axis=0, dtype=np.int16)
    # An anchor that matches nothing is disabled, and stays so.
    movable = np.flatnonzero(matches.any(axis=1)).tolist()
    # One needed box outweighs all the others.
    boxes = Sizes(wh_px, np.where(needed, len(wh_px), 1))
    for _ in range(_MAX_MOVES):
        is_missed = n_matches == 0
        if is_missed.sum() <= allowed:
            is_missed &= needed
        if not (is_missed.any() and movable):
            break
        missed, alone = boxes[is_missed], np.flatnonzero(n_matches == 1)
        moves = [
            _best_move(anchor_wh[i], strides[i], missed, boxes[alone[matches[i, alone]]], fitter)
            for i in movable
        ]
        i, (merit, moved_wh) = max(zip(movable, moves, strict=True), key=lambda move: move[1][0])
        if merit <= 0:
            break
        n_matches -= matches[i]
        anchor_wh[i], matches[i] = moved_wh, rule.matches(wh_px, moved_wh[None])[:, 0]
        n_matches += matches[i]
    parts = split_by_level(anchor_wh, listed.counts)
    return tuple(Level(x.stride, by_area(part)) for x, part in zip(levels, parts, strict=True))


def _best_move(
    anchor_wh: Floats, stride: int, missed: Sizes, own: Sizes, fitter: LevelFitter
) -> tuple[float, Floats]:
    """The move that wins most boxes for its length. Only this anchor matches `own`."""
    rule = fitter.assigner
    nearest_first = np.lexsort((-shape_ratio(missed.wh, anchor_wh), -missed.weights))
    ranks = np.unique(np.geomspace(1, len(missed), _BOXES_TRIED).astype(int)) - 1
    target_wh, reach = missed.wh[nearest_first[ranks]], max(rule.reach * _MARGIN, 1)
    moved_wh = fitter.rounded(np.clip(anchor_wh, target_wh / reach, target_wh * reach))
    won = rule.matches(moved_wh, missed.wh) @ missed.weights
    lost = ~rule.matches(moved_wh, own.wh) @ own.weights
    length = np.abs(np.log(moved_wh / anchor_wh)).sum(axis=1)
    merit = (won - lost) / (length + 0.01) * ~too_coarse(moved_wh, stride, fitter.strides[0])
    return float(merit.max()), moved_wh[merit.argmax()]
