"""Configs with a harmful problem: whether it must be fixed, and the smallest fix."""

from __future__ import annotations

from anchorkit.configs import Config
from anchorkit.detector import Level
from anchorkit.detector.anchors import split_by_level
from anchorkit.tuning.evaluation import Evaluation


def reason_to_fix(config: Config, old: Evaluation, new: Evaluation | None) -> str | None:
    """The reason to change the config even if its anchors are good, if there is one."""
    loses_boxes = new is not None and (
        new.untrained < old.untrained or new.troubles["unmatched"] < old.troubles["unmatched"]
    )
    for problem in config.harmful_problems:
        # Pretrained weights depend on the masks, so an anchor that no box picks can stay unused.
        if problem.code != "unused_anchor" or loses_boxes:
            return f"The config has a problem: {problem.message.rstrip('.')}."
    return None


def with_problems_fixed(config: Config) -> Config | None:
    """`config` with the anchors that it lists, written correctly. None if they are garbled."""
    codes = {problem.code for problem in config.harmful_problems}
    if "missing_comma" in codes or config.placeholders:
        return None
    if "unused_anchor" not in codes:
        return config.with_levels(config.levels)
    # As in yolov4-tiny, where a mask of 1,2,3 should be 0,1,2.
    anchors = config.detector.anchors
    if config.trainer.fixed_counts or len(anchors.wh_px) != sum(anchors.counts):
        return None
    parts = split_by_level(anchors.wh_px, anchors.counts)
    return config.with_levels(list(map(Level, anchors.strides, parts)))
