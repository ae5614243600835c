"""Configs with harmful problems: which must be fixed, and the smallest fix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from anchorkit.configs import Config
from anchorkit.detector import Level
from anchorkit.detector.anchors import split_by_level
from anchorkit.errors import Problem
from anchorkit.tuning.metrics import Trial

# With these problems the listed sizes are not the ones that were meant.
_GARBLED = {"missing_comma", "zero_anchor"}


def problems_to_fix(config: Config, trial: Trial) -> list[Problem]:
    """The problems for which the config must change, even if its anchors are good."""
    # Pretrained weights depend on the masks, so an anchor that no box picks can stay unused.
    return [
        problem
        for problem in config.harmful_problems
        if problem.code != "unused_anchor" or trial.unmatched_share > 0
    ]


def out_of_bounds(config: Config) -> list[int]:
    """The strides of levels that are disabled by equal anchors, either huge or under a pixel."""
    return [
        level.stride
        for level in (() if config.generator else config.levels)
        if level.is_disabled(config.input_size) and np.ptp(level.anchors) == 0
        if not 1 <= level.anchors[0, 0] <= max(config.input_size)
    ]


def with_problems_fixed(config: Config, problems: Sequence[Problem]) -> Config | None:
    """`config` with the anchors that it lists, written correctly. None if it needs new anchors."""
    codes = {problem.code for problem in problems}
    if codes & _GARBLED or config.placeholders:
        return None
    if not codes:
        return config
    if codes <= {"too_few_classes"}:
        return replace(config, problems=tuple(p for p in config.problems if p not in problems))
    if "unused_anchor" not in codes:
        return config.with_levels(config.levels)
    # As in yolov4-tiny, where a mask of 1,2,3 should be 0,1,2.
    anchors = config.detector.anchors
    if config.trainer.fixed_counts or len(anchors.wh_px) != sum(anchors.counts):
        return None
    parts = split_by_level(anchors.wh_px, anchors.counts)
    return config.with_levels(list(map(Level, anchors.strides, parts)))
