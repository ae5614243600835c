"""Which anchors a config should hold, in three steps: repair, search and decide."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Literal, TypeAlias

from anchorkit.configs import Config
from anchorkit.detector import Anchors
from anchorkit.geometry.arrays import Floats
from anchorkit.trial.limits import MAX_HELD_BACK
from anchorkit.tuning.cross_validation import CrossValidation, cross_validate, gain
from anchorkit.tuning.evaluation import Evaluation
from anchorkit.tuning.kinds import Kind, Repair, kind_of
from anchorkit.tuning.metrics import Trial
from anchorkit.tuning.proposers.options import ProposalOptions

Verdict: TypeAlias = Literal["keep", "change"]

# The anchors that are written must themselves gain nearly what held-out images promise.
_REAL_GAIN = 0.75
_NOTICEABLE_GAIN = 0.25
_MAX_ROUNDS = 3
# A gain of this many boxes is clear without held-out images.
_CLEAR_GAIN = 0.15
_CLEAR_IOU_GAIN = 0.5
# With this much more mean IoU, small objects trained better from scratch under Darknet's rule.
_CLOSER_IOU = 0.05


class Ground(Enum):
    """Why the anchors themselves are kept or changed."""

    BETTER = auto()
    TRAINS_MORE = auto()
    CLOSER = auto()
    LONGER_REACH = auto()
    OTHER_LEVELS = auto()
    NOT_FITTED = auto()
    NONE_FOUND = auto()
    TOO_FEW_IMAGES = auto()
    ALREADY_REACHED = auto()
    MAY_BE_CHANCE = auto()
    HARMS_A_CLASS = auto()
    SMALL_GAIN = auto()
    NO_GAIN = auto()

    @property
    def calls_for_change(self) -> bool:
        new_anchors = Ground.BETTER, Ground.TRAINS_MORE, Ground.CLOSER
        return self in (*new_anchors, Ground.LONGER_REACH, Ground.OTHER_LEVELS)


@dataclass(frozen=True)
class Job:
    """What was asked.

    Attributes:
        present: The config's own detector, on a sample of the boxes.
        wh_px: The labelled sizes of all the boxes.
        evaluated: Measures a trial's detector on all the boxes, once for each trial.
    """

    config: Config
    present: Trial
    wh_px: Floats
    evaluated: Callable[[Trial], Evaluation]
    options: ProposalOptions
    force: bool
    from_scratch: bool

    @property
    def kind(self) -> Kind:
        return kind_of(self.config.detector)

    def refit(self, old: Trial, **options: Any) -> Trial | None:
        return self.kind.refit(old, self.wh_px, replace(self.options, **options))


@dataclass(frozen=True)
class Search:
    """The anchors of the repaired config, and the best others that were found.

    Attributes:
        pays: Whether `new` gains enough on the images that it was fitted to.
        evidence: The same comparison on held-out images, if there are enough.
    """

    old: Trial
    new: Trial | None = None
    pays: bool = False
    evidence: CrossValidation | None = None


@dataclass(frozen=True)
class Outcome:
    """`config` is the one to write, and `trial` has its anchors."""

    repair: Repair
    search: Search
    ground: Ground
    config: Config
    trial: Trial

    @property
    def is_change(self) -> bool:
        return bool(self.repair.problems) or self.ground.calls_for_change

    def changes(self, config: Config) -> bool:
        """Whether a model gets other anchors than from `config`."""
        return not Anchors.is_like(self.config.detector.anchors, config.detector.anchors)


def choose(job: Job) -> Outcome:
    """Anchors are judged after the config's problems are fixed, so a fix keeps good anchors."""
    repair = job.kind.repair(job.config, job.present, job.wh_px, job.options)
    config = repair.config or job.config
    is_as_read = config.detector is job.config.detector
    old = job.present if is_as_read else Trial(job.present.boxes, config.detector)
    if job.kind.why_not_fitted(config.detector):
        if longer := _with_longer_reach(job, old):
            planned = config.with_anchors(longer.detector.anchors)
            return Outcome(repair, Search(old, longer), Ground.LONGER_REACH, planned, longer)
        return Outcome(repair, Search(old), Ground.NOT_FITTED, config, old)

    must_change = repair.config is None
    search = _search(job, old, must_change)
    ground, new = _decide(job, search), search.new
    is_forced = new and job.force and (search.pays or not job.kind.is_same_fit(old, new))
    if new and (ground.calls_for_change or must_change or is_forced):
        return Outcome(repair, search, ground, job.config.with_anchors(new.detector.anchors), new)
    return Outcome(repair, search, ground, config, old)


def with_other_levels(job: Job, strides: tuple[int, ...]) -> Outcome:
    """The levels are the user's choice, so only their anchors are searched for."""
    config, anchors = job.config, job.config.detector.anchors
    start = Trial(job.present.boxes, config.with_anchors(anchors.with_strides(strides)).detector)
    if job.kind.why_not_fitted(start.detector):
        new = _with_longer_reach(job, start) or start
    else:
        # If none on these levels serve the boxes as the present ones do, take the best there are.
        new = _settled(job, job.refit(start, baseline=anchors) or job.refit(start) or start)
    planned = config.with_anchors(new.detector.anchors)
    return Outcome(Repair((), config), Search(job.present, new), Ground.OTHER_LEVELS, planned, new)


def _with_longer_reach(job: Job, trial: Trial) -> Trial | None:
    """Only where it is needed, because it costs the pretrained layers that predict boxes."""
    return job.refit(trial) if job.evaluated(trial).limits["out_of_reach"] > MAX_HELD_BACK else None


def _search(job: Job, old: Trial, must_change: bool) -> Search:
    # The verdict rests on the anchors of one fixed seed, so that it is the same for any.
    new = job.refit(old, seed=0)
    pays = new is not None and gain(old, new) >= _REAL_GAIN
    if new and job.options.seed:
        new = job.refit(old) or new
    if new and (pays or job.force or must_change or _trains_more(job, old, new)):
        new = _settled(job, new)
    return Search(old, new, pays, cross_validate(old, job.options))


def _settled(job: Job, trial: Trial) -> Trial:
    """Anchors that a second `tune` keeps: what it would change is changed now."""
    for _ in range(_MAX_ROUNDS):
        is_untrained = job.evaluated(trial).limits["no_positive"] > MAX_HELD_BACK
        if gain(trial, None) < _REAL_GAIN and not is_untrained:
            break
        again = job.refit(trial, seed=0)
        if not (again and (gain(trial, again) >= _REAL_GAIN or _trains_more(job, trial, again))):
            break
        trial = again
    return trial


def _decide(job: Job, search: Search) -> Ground:
    old, new, evidence = search.old, search.new, search.evidence
    if new is None:
        return Ground.NONE_FOUND
    if (evidence.calls_for_change and search.pays) if evidence else _is_clearly_better(new, old):
        return Ground.BETTER
    if _trains_more(job, old, new):
        return Ground.TRAINS_MORE
    if evidence is None:
        return Ground.TOO_FEW_IMAGES
    assigner = old.detector.assigner
    is_like_darknet = not assigner.averages_per_level and assigner.positive_iou is None
    is_closer = evidence.iou_gain >= _CLOSER_IOU and evidence.gain >= 0
    if job.from_scratch and is_like_darknet and old.has_small_objects and is_closer:
        return Ground.CLOSER
    if old.worth.get("low_iou") == 0:
        return Ground.ALREADY_REACHED
    if evidence.gain >= 1:
        return Ground.MAY_BE_CHANCE if search.pays else Ground.HARMS_A_CLASS
    return Ground.SMALL_GAIN if evidence.gain >= _NOTICEABLE_GAIN else Ground.NO_GAIN


def _trains_more(job: Job, old: Trial, new: Trial) -> bool:
    """Boxes that are not trained at all are a fault, however few the images that show it."""
    if (before := job.evaluated(old).limits["no_positive"]) <= MAX_HELD_BACK:
        return False
    return job.evaluated(new).limits["no_positive"] <= max(before / 2, MAX_HELD_BACK)


def _is_clearly_better(new: Trial, old: Trial) -> bool:
    reaches_more = old.means.get("low_iou", 0) - new.means.get("low_iou", 0) >= _CLEAR_IOU_GAIN
    return reaches_more or old.unmatched_share - new.unmatched_share >= _CLEAR_GAIN
