"""`tune` with other strides: the model with levels dropped or added, and anchors to match."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from anchorkit.configs import Config
from anchorkit.detector.anchors import level_names
from anchorkit.errors import AnchorkitError, argument
from anchorkit.geometry.arrays import Floats, numbers, whole_number
from anchorkit.planning.accuracy import can_spare
from anchorkit.tuning.choice import Choice, refit, settled
from anchorkit.tuning.decision import Decision
from anchorkit.tuning.expectation import Expectation
from anchorkit.tuning.metrics import Trial
from anchorkit.tuning.proposers import ProposalOptions


def checked_strides(strides: Iterable[int]) -> tuple[int, ...]:
    values = numbers("strides", strides).ravel().tolist()
    if not values or len(set(values)) < len(values):
        raise AnchorkitError(f"{argument('strides')} is {strides!r}; expected different strides")
    return tuple(sorted(whole_number("strides", stride) for stride in values))


def with_other_levels(
    config: Config,
    strides: tuple[int, ...],
    present: Trial,
    labelled_wh_px: Floats,
    options: ProposalOptions,
) -> Choice:
    """The levels are the user's choice, so the verdict is change, and it says what that costs."""
    variant = config.with_levels(config.detector.with_strides(strides).levels)
    start = Trial(present.boxes, variant.detector)
    # If no anchors on these levels serve the boxes as the present ones do, take the best there are.
    new = refit(start, labelled_wh_px, replace(options, baseline=config.detector.anchors))
    new = settled(new or refit(start, labelled_wh_px, options) or start, labelled_wh_px, options)

    dropped = [stride for stride in config.strides if stride not in strides]
    added = [stride for stride in strides if stride not in config.strides]
    changes = [
        f"{level_names(changed)} {'is' if len(changed) == 1 else 'are'} {verb}"
        for verb, changed in (("dropped", dropped), ("added", added))
        if changed
    ]
    decision = Decision("change", f"As you asked, {', and '.join(changes)}.")
    expectation = Expectation(" ".join(_expected(present, dropped, added)))
    return Choice(decision, expectation, None, config.with_levels(new.levels), new, new)


def _expected(present: Trial, dropped: list[int], added: list[int]) -> Iterator[str]:
    sample, own = present.boxes, present.detector.strides
    kept = [stride for stride in own if stride not in dropped]
    if dropped and can_spare(own, kept, sample.wh_px, np.maximum(sample.shares, sample.balanced)):
        yield "Almost no box needs what is dropped, so expect no loss from that."
    elif dropped:
        yield "Some boxes belong on what is dropped. Expect a loss for them; how much is not known."
    if added:
        yield "In short training runs, a P2 level lost to a larger input of the same cost."
