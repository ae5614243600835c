"""New anchors for a detector. Each kind of anchors has its own proposer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anchorkit.configs import Trainer
from anchorkit.detector import AnchorList, Detector
from anchorkit.geometry.arrays import Floats
from anchorkit.tuning.proposers import anchor_list

_PROPOSERS: dict[type, Callable[..., Any]] = {AnchorList: anchor_list.propose}


def propose(
    detector: Detector[Any],
    trainer: Trainer,
    box_sets: list[Floats],
    *,
    free_counts: bool,
    seed: int,
) -> Detector[Any] | None:
    """`detector` with new anchors, or None if none were found that train as many of the boxes.

    The anchors are fitted to the first of `box_sets`, and lose no boxes of any of them.
    """
    proposer = _PROPOSERS[type(detector.anchors)]
    anchors = proposer(detector, trainer, box_sets, free_counts=free_counts, seed=seed)
    return anchors and detector.with_anchors(anchors)
