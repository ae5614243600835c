"""New anchors for a detector. Each kind of anchors has its own proposer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anchorkit.detector import AnchorList, Detector, Generator
from anchorkit.geometry.arrays import Floats
from anchorkit.trial.sampling import Sample
from anchorkit.tuning.proposers import anchor_list, generator
from anchorkit.tuning.proposers.options import ProposalOptions

__all__ = ["ProposalOptions", "propose"]

_PROPOSERS: dict[type, Callable[..., Any]] = {
    AnchorList: anchor_list.propose,
    Generator: generator.propose,
}


def propose(
    detector: Detector[Any], sample: Sample, labelled_wh_px: Floats, options: ProposalOptions
) -> Detector[Any] | None:
    """`detector` with anchors fitted to `sample`, or None if all that were found would do harm.

    `labelled_wh_px` are the sizes of all the boxes, also those that are not in the sample.
    """
    proposer = next(each for kind, each in _PROPOSERS.items() if isinstance(detector.anchors, kind))
    anchors = proposer(detector, sample, labelled_wh_px, options)
    return anchors and detector.with_anchors(anchors)
