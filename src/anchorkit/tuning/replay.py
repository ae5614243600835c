"""Run a trainer's matching rule over boxes, and see what becomes of each."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anchorkit.configs import Config
from anchorkit.detector.assigners import Ratio
from anchorkit.geometry.arrays import Bools, Floats, Ints
from anchorkit.geometry.shapes import shape_ratio
from anchorkit.tuning.grids import too_coarse
from anchorkit.tuning.sample import Sample

# A side this many times its anchor's is the furthest that counts as near: halfway, in logarithms,
# to the factor of 4 that YOLOv5's decoding cannot pass.
NEAR_FACTOR = 2
_BATCH_IMAGES = 16
_CHUNK_ROWS = 1 << 13


@dataclass(frozen=True)
class Replay:
    """What became of each row of a `Sample`. A dropped box is in none of these."""

    matches: tuple[Bools, ...]
    """For each level, (n, A)."""
    unmatched: Bools
    crowded: Bools
    """Matched, but a later box of its image takes every one of its slots."""
    far: Bools
    """Matched, but to no anchor that is near its shape."""
    coarse: Floats
    """Its part of the loss that falls on grids too coarse for it. An average box has 1 in all."""


def replay(sample: Sample, config: Config) -> Replay:
    matched = config.rule.matches(sample.wh_px, config.anchors) & ~sample.dropped[:, None]
    matches = tuple(matched[:, mask] for mask in config.masks)
    in_play = np.unique(np.concatenate(config.masks))
    is_near = shape_ratio(sample.wh_px, config.anchors[in_play, None]) >= 1 / NEAR_FACTOR
    trained = matched.T[in_play].any(axis=0)

    has_slot, coarse = np.zeros(len(sample), bool), np.zeros(len(sample))
    weights = _match_weights(sample, matches, config)
    for stride, level_matches, weight in zip(config.strides, matches, weights, strict=True):
        has_slot[_slot_holders(sample, level_matches, stride, config)] = True
        is_coarse = too_coarse(sample.wh_px, stride, config.strides[0])
        coarse[is_coarse] += weight * level_matches[is_coarse].sum(axis=1)
    return Replay(
        matches=matches,
        unmatched=~trained & ~sample.dropped,
        crowded=trained & ~has_slot,
        far=trained & ~(is_near & matched.T[in_play]).any(axis=0),
        coarse=coarse,
    )


def untrained(wh_px: Floats, config: Config) -> Bools:
    """Whether each of any number of boxes matches no anchor that a level predicts with."""
    in_play = np.isin(np.arange(len(config.anchors)), np.concatenate(config.masks))
    chunks = np.array_split(wh_px, 1 + len(wh_px) // _CHUNK_ROWS)
    return ~np.hstack([config.rule.matches(wh, config.anchors) @ in_play for wh in chunks])


def _match_weights(sample: Sample, matches: tuple[Bools, ...], config: Config) -> Floats:
    """What one match on each level weighs in the loss, so that all together weigh len(sample)."""
    counts = np.array([np.count_nonzero(level) for level in matches])
    level_weights = counts.astype(float)
    if isinstance(config.rule, Ratio):
        # YOLOv5's loss is a mean per level. A level weighs the same with one match as with a
        # thousand, in every batch in which it has any.
        n_views = len(np.unique(sample.view))
        views = np.array([len(np.unique(sample.view[level.any(axis=1)])) for level in matches])
        level_weights = 1 - (1 - views / n_views) ** _BATCH_IMAGES
    total = level_weights.sum() or 1
    return len(sample) * level_weights / total / np.maximum(counts, 1)


def _slot_holders(sample: Sample, matches: Bools, stride: int, config: Config) -> Ints:
    """The rows that come last on some slot of one level."""
    grid_wh = np.maximum(np.array(config.input_size) // stride, 1)
    cells, used = config.rule.cells(sample.centre_xy, grid_wh)
    place = (sample.view * grid_wh[1] + cells[..., 1]) * grid_wh[0] + cells[..., 0]
    row, kind, anchor = np.nonzero(used.T[:, :, None] & matches[:, None])
    slot = place[kind, row] * matches.shape[1] + anchor
    _, last = np.unique(slot[::-1], return_index=True)
    return row[::-1][last]
