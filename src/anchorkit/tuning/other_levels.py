"""`tune` with other strides: the model with levels dropped or added, and anchors to match."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from anchorkit.configs import Config
from anchorkit.detector.anchors import level_name
from anchorkit.errors import AnchorkitError, argument
from anchorkit.geometry.arrays import Floats
from anchorkit.geometry.checks import numbers, whole_number
from anchorkit.tuning.choice import Choice, refit, settled
from anchorkit.tuning.decision import Decision
from anchorkit.tuning.expectation import Expectation
from anchorkit.tuning.grids import needed_levels
from anchorkit.tuning.metrics import Trial
from anchorkit.tuning.proposers import ProposalOptions


def checked_strides(strides: Iterable[int]) -> tuple[int, ...]:
    values = numbers("strides", strides).ravel().tolist()
    if not values:
        raise AnchorkitError(f"{argument('strides')} is empty; expected strides such as 8, 16")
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
    changes = [f"{level_name(stride)} is dropped" for stride in dropped]
    changes += [f"{level_name(stride)} is added" for stride in added]
    decision = Decision("change", f"As you asked, {' and '.join(changes)}.")
    expectation = _expectation(present, dropped)
    return Choice(decision, expectation, None, config.with_levels(new.levels), new, new)


def _expectation(present: Trial, dropped: list[int]) -> Expectation:
    sample, strides = present.boxes, present.detector.strides
    needed = np.array(strides)[needed_levels(sample.wh_px, sample.balanced, strides)]
    if missed := [level_name(stride) for stride in dropped if stride in needed]:
        return Expectation(
            f"Some boxes belong on {' and '.join(missed)}, so expect a loss for them. Its size was "
            "not measured."
        )
    if dropped:
        return Expectation("Almost no box needs what is dropped, so expect the same accuracy.")
    return Expectation(
        "Expect no gain: in short training runs, P2 lost to a larger input of the same cost."
    )
