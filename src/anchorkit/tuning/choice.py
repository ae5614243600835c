"""Chooses among a config's anchors, the same with its problems fixed, and new ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from anchorkit.configs import Config
from anchorkit.detector import Generator
from anchorkit.detector.anchors import level_names
from anchorkit.errors import Problem
from anchorkit.geometry.arrays import Floats
from anchorkit.trial.sampling import Sample
from anchorkit.tuning.config_fixes import out_of_bounds, problems_to_fix, with_problems_fixed
from anchorkit.tuning.cross_validation import CrossValidation, cross_validate, gain
from anchorkit.tuning.decision import Decision, decide, nothing_to_tune
from anchorkit.tuning.expectation import Expectation, expect
from anchorkit.tuning.metrics import Trial
from anchorkit.tuning.proposers import ProposalOptions, propose

# The anchors that are written must themselves gain nearly what held-out images promise.
_REAL_GAIN = 0.75
_MAX_ROUNDS = 3
ADAPTS = "ATSS sets a threshold for each box, so the sizes of its anchors matter little"
_OUT_OF_BOUNDS = (
    "the anchors of {} are far outside the sizes of any box, which can ruin an int8 export or stop "
    "a program that reads whole pixels"
)


@dataclass(frozen=True)
class Choice:
    """`config` holds the anchors of `trial`. `best` has new anchors if any were found."""

    decision: Decision
    expectation: Expectation
    evidence: CrossValidation | None
    config: Config
    trial: Trial
    best: Trial


def choose(
    config: Config,
    present: Trial,
    labelled_wh_px: Floats,
    class_names: Sequence[str],
    options: ProposalOptions,
    *,
    force: bool,
    from_scratch: bool,
) -> Choice:
    """Anchors are judged after the config's problems are fixed, so a fix keeps good anchors."""
    if config.is_anchor_free or config.detector.assigner.adapts_to_boxes:
        why = "This model is anchor-free" if config.is_anchor_free else ADAPTS
        decision = nothing_to_tune(present, why)
        if config.harmful_problems and not config.is_anchor_free:
            decision = _with_problem(config.harmful_problems[0], None)
        expectation = Expectation("Only the input size and the levels can change these shares.")
        return Choice(decision, expectation, None, config, present, present)
    sample, to_fix = present.boxes, problems_to_fix(config, present)
    fixed = with_problems_fixed(config, to_fix)
    if fixed and (strides := out_of_bounds(fixed)):
        to_fix.append(Problem("anchor_bounds", _OUT_OF_BOUNDS.format(level_names(strides))))
        fixed = _with_new_levels(fixed, strides, sample, labelled_wh_px, options)
    is_changed = fixed is not None and fixed.detector is not config.detector
    old = Trial(sample, fixed.detector) if fixed and is_changed else present
    # The verdict rests on the anchors of one fixed seed, so that it is the same for any.
    new = refit(old, labelled_wh_px, replace(options, seed=0))
    pays = new is not None and gain(old, new) >= _REAL_GAIN
    evidence = cross_validate(old, options)
    if new and options.seed:
        new = refit(old, labelled_wh_px, options) or new
    if new and (pays or force or not fixed):
        new = settled(new, labelled_wh_px, options)
    decision = decide(old, new, evidence, class_names, pays=pays, from_scratch=from_scratch)
    expectation = expect(decision, old, new or old, from_scratch=from_scratch)
    if decision.verdict == "keep" and evidence is None:
        expectation = Expectation("What new anchors would gain is not known.")

    takes_new = new is not None and (decision.verdict == "change" or not fixed)
    takes_new |= force and new is not None and (pays or not _is_same_fit(old, new))
    if config.placeholders and new:
        decision = Decision("change", "The config gives only a number of anchors, not their sizes.")
        expectation = Expectation("These anchors take the place of the trainer's own refit.")
    elif to_fix and (fixed or new):
        if not fixed:
            expectation = Expectation("Without this change, the model does not train as it should.")
        elif decision.verdict == "keep":
            expectation = Expectation("Only that problem is fixed.")
        decision = _with_problem(to_fix[0], decision if fixed else None)
    if new and takes_new:
        return Choice(decision, expectation, evidence, config.with_levels(new.levels), new, new)
    return Choice(decision, expectation, evidence, fixed or config, old, new or old)


def refit(old: Trial, labelled_wh_px: Floats, options: ProposalOptions) -> Trial | None:
    proposal = propose(old.detector, old.boxes, labelled_wh_px, options)
    return Trial(old.boxes, proposal) if proposal else None


def settled(trial: Trial, labelled_wh_px: Floats, options: ProposalOptions) -> Trial:
    """Anchors that a second `tune` keeps: what it would change is changed now."""
    options = replace(options, seed=0)
    for _ in range(_MAX_ROUNDS):
        if gain(trial, None) < _REAL_GAIN:
            break
        again = refit(trial, labelled_wh_px, options)
        if again is None or gain(trial, again) < _REAL_GAIN:
            break
        trial = again
    return trial


def _with_new_levels(
    config: Config,
    strides: list[int],
    sample: Sample,
    labelled_wh_px: Floats,
    options: ProposalOptions,
) -> Config | None:
    """`config` with new anchors for `strides` alone. None if all levels need new ones."""
    new = propose(config.detector, sample, labelled_wh_px, replace(options, seed=0))
    if new is None:
        return None
    levels = [
        b if b.stride in strides else a for a, b in zip(config.levels, new.levels, strict=True)
    ]
    return None if config.trainer.would_reverse(levels) else config.with_levels(levels)


def _is_same_fit(old: Trial, new: Trial) -> bool:
    """Whether `old` came from this very fit, and differs only in how rare sizes were kept."""
    if isinstance(old.detector.anchors, Generator):
        return old.levels == new.levels
    old_wh, new_wh = (np.vstack([level.anchors for level in x.levels]) for x in (old, new))
    n_same = (new_wh[:, None] == old_wh).all(axis=2).any(axis=1).sum()
    return [len(x.anchors) for x in old.levels] == [
        len(x.anchors) for x in new.levels
    ] and 3 * n_same >= len(new_wh)


def _with_problem(problem: Problem, once_fixed: Decision | None) -> Decision:
    reason = f"The config has a problem: {problem.message.rstrip('.')}."
    if once_fixed and once_fixed.verdict == "change":
        reason += f" With that fixed, {once_fixed.reason[0].lower()}{once_fixed.reason[1:]}"
    elif once_fixed:
        reason += " With that fixed, the anchors are good."
    return Decision("change", reason)
