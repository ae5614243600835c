"""`check` and `tune`, and what they return."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from anchorkit.configs import Config, ConfigLike, Edit
from anchorkit.configs.edit import edit_to
from anchorkit.datasets import Boxes
from anchorkit.detector import Level
from anchorkit.display import Displayable
from anchorkit.errors import AnchorkitError, ConfigError, DatasetError, Problem, argument
from anchorkit.fitting.sizes import Sizes, binned, checked_seed, checked_sizes
from anchorkit.geometry.arrays import Floats, numbers, whole_number
from anchorkit.planning.advice import level_advice, size_advice
from anchorkit.trial.inputs import DataLike, InputOptions, read_inputs
from anchorkit.trial.limits import MAX_HELD_BACK, Recommendation, assumed_strides, limit_problems
from anchorkit.trial.sampling import as_labelled, draw_sample
from anchorkit.tuning import advice, wording
from anchorkit.tuning.choice import Job, Verdict, choose, with_other_levels
from anchorkit.tuning.cross_validation import CrossValidation
from anchorkit.tuning.evaluation import Evaluation, ServedBox, evaluate, worst_boxes
from anchorkit.tuning.kinds import kind_of
from anchorkit.tuning.metrics import Trial
from anchorkit.tuning.proposers.options import ProposalOptions
from anchorkit.tuning.wording import Expectation

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True, eq=False)
class TuningResult(Displayable):
    """Whether a config's anchors are worth changing for a dataset, and the anchors to use.

    Attributes:
        verdict: `"keep"` or `"change"`.
        reason: The reason for the verdict, in a sentence.
        expectation: What new anchors would gain in training.
        config: The config as it was read.
        planned: The config as it should be, or None if its file needs no change.
        problems: The config's, then the dataset's.
        levels: What the config should hold. For `"keep"` these are its own, unless forced.
        before: How well the config's own anchors serve the boxes.
        after: The same for `levels`, or None if they are the config's own.
        evidence: Old against new anchors on held-out images, or None if there are too few images.
        recommendations: What else to know or do.
    """

    verdict: Verdict
    reason: str
    expectation: Expectation
    levels: tuple[Level, ...]
    from_scratch: bool
    before: Evaluation = field(repr=False)
    after: Evaluation | None = field(repr=False)
    evidence: CrossValidation | None = field(repr=False)
    recommendations: tuple[Recommendation, ...] = field(repr=False)
    problems: tuple[Problem, ...] = field(repr=False)
    config: Config = field(repr=False)
    planned: Config | None = field(repr=False)
    boxes: Boxes = field(repr=False)
    wh_px: Floats = field(repr=False)

    @property
    def advice(self) -> tuple[str, ...]:
        """The text of each recommendation."""
        return tuple(recommendation.text for recommendation in self.recommendations)

    @property
    def lines(self) -> str | None:
        """For a torchvision model, the Python to paste that gives it `levels`. Else None."""
        config = self.planned or self.config
        return config.origin.lines(config.detector, config.classes, self.from_scratch)

    @property
    def worst_boxes(self) -> list[ServedBox]:
        """The boxes whose shape IoU with the anchors of `levels` is lowest, if it has anchors."""
        return worst_boxes(self.boxes, self.wh_px, (self.after or self.before).iou)

    @property
    def size_bins(self) -> Sizes:
        """The sizes of the boxes in input pixels, in few enough bins to draw."""
        return binned(checked_sizes(self.wh_px))

    def plan_edit(self, output: str | Path | None = None) -> Edit:
        """The edit that `anchorkit tune` would write. Pass it to `apply_edit`.

        Args:
            output: Where to write a copy. By default the config itself is changed.

        Raises:
            ConfigError: If there is no text to change, as for a trained or a torchvision model.
        """
        idle = kind_of(self.config.detector).idle_strides(self.after or self.before)
        # A level that was placed as idle may still catch a few boxes.
        idle += [x.stride for x in self.levels if x.anchors.size > 2 and np.ptp(x.anchors) == 0]
        return edit_to(self.config, self.planned, output, idle)


def check(
    boxes: DataLike,
    config: ConfigLike,
    *,
    from_scratch: bool = False,
    seed: int = 0,
    **options: Unpack[InputOptions],
) -> TuningResult:
    """Says whether a model suits a dataset, and whether its anchors are worth changing.

    It assigns the ground-truth boxes to the anchors as the trainer would, and compares the result
    with that of new anchors on held-out images. For any model, the verdict is also change if over
    2% of the boxes are beyond the head's reach, dropped by the trainer, without a positive, or past
    the limit of detections for an image.

    Args:
        boxes: `Boxes`, or the paths that `read_boxes` takes.
        config: A `Config`, a `Model` or a `Head`, or the path of a config or a trained model.
        from_scratch: You train from random weights. By default you fine-tune pretrained ones.
        seed: The same seed gives the same new anchors. The verdict is the same for any seed.
        options: `size`, `resize` and `hyp` as for `read_config`, and the options of `read_boxes`.
            `classes` is a list of the classes to use, or the model's number of classes.

    Raises:
        AnchorkitError: If the dataset or the config cannot be read, or no box can be trained.

    Examples:
        >>> ak.check("demo/labels", "demo/model.yaml", size=640).verdict
        'change'
    """
    seed = checked_seed(seed)
    boxes, config = read_inputs(boxes, config, options)
    return _judge(boxes, config, _proposal_options(config, seed), from_scratch)


def tune(
    boxes: DataLike,
    config: ConfigLike,
    *,
    force: bool = False,
    strides: Iterable[int] | None = None,
    free_counts: bool = False,
    decimals: bool = False,
    classes_from_data: bool = False,
    from_scratch: bool = False,
    seed: int = 0,
    **options: Unpack[InputOptions],
) -> TuningResult:
    """Does what `check` does, with options for the new anchors. Writes nothing.

    An Ultralytics model has no anchors. It gets the `reg_max` that reaches the boxes.

    Args:
        boxes: As for `check`.
        config: As for `check`.
        force: Give new anchors even if the verdict is keep.
        strides: Also drop or add levels, so that the model has these strides.
        free_counts: Let each level have any number of anchors, with the same total. For a model
            with a generator, let the number of anchors per cell change.
        decimals: Give sides under 10 px a decimal. Some programs cannot read such anchors.
        classes_from_data: Also set the config's number of classes to the dataset's.
        from_scratch: As for `check`.
        seed: As for `check`.
        options: As for `check`.

    Raises:
        AnchorkitError: As for `check`, or if the model is a YOLOX or uses ATSS, or the trainer does
            not allow `free_counts`.

    Examples:
        >>> result = ak.tune("demo/labels", "demo/model.yaml")
        >>> written = ak.apply_edit(result.plan_edit(output="tuned.yaml"))
        >>> ak.check("demo/labels", "tuned.yaml").verdict
        'keep'
    """
    seed = checked_seed(seed)
    boxes, config = read_inputs(boxes, config, options)
    config.require_tunable()
    if config.detector.assigner.adapts_to_boxes:
        why_not = kind_of(config.detector).why_not_fitted(config.detector)
        raise ConfigError(
            f"{config.path}: {why_not}, and they are not tuned. Use `check` or `plan`"
        )
    strides = () if strides is None else _checked_strides(strides)
    proposing = _proposal_options(config, seed, free_counts, decimals)
    return _judge(boxes, config, proposing, from_scratch, force, strides, classes_from_data)


def _judge(
    boxes: Boxes,
    config: Config,
    options: ProposalOptions,
    from_scratch: bool,
    force: bool = False,
    strides: tuple[int, ...] = (),
    classes_from_data: bool = False,
) -> TuningResult:
    too_few = tuple(advice.too_few_classes(config, boxes))
    config = replace(config, problems=(*config.problems, *too_few))
    preprocessing = config.detector.preprocessing
    labelled = as_labelled(boxes, preprocessing)
    sample = draw_sample(labelled, boxes.class_id, preprocessing)
    dropped = tuple(advice.discarded_boxes(config, boxes, labelled.wh_px))
    if not len(sample):
        too_thin = (
            f"every box is thinner than {preprocessing.min_side_px:g} px in the input, so "
            f"{config.trainer.name} would drop them all; use a larger {argument('size')}"
        )
        raise DatasetError(str(dropped[0]) if dropped else too_thin)

    evaluated = cache(partial(evaluate, boxes=boxes, labelled=labelled))
    present = Trial(sample, config.detector)
    job = Job(config, present, labelled.wh_px, evaluated, options, force, from_scratch)
    outcome = choose(job) if strides in ((), config.strides) else with_other_levels(job, strides)
    before = evaluated(present)
    after = evaluated(outcome.trial) if outcome.changes(config) else None
    planned = outcome.config
    if classes_from_data or too_few:
        planned = planned.with_classes(len(boxes.class_names))
    idle = job.kind.idle_strides(after or before)
    exceeded = list(limit_problems(before.limits, labelled, config))
    left = list(limit_problems(after.limits, labelled, planned)) if after else exceeded
    left_codes = {problem.code for problem in left}
    # Lesser notes on dropped boxes would only repeat the verdict.
    drops_few = before.limits["dropped"] <= MAX_HELD_BACK
    # A config that stays is written again only to record what the user gave.
    stays = planned is config and not (config.overrides.size or config.overrides.resize)
    return TuningResult(
        verdict="change" if outcome.is_change or exceeded else "keep",
        reason=wording.reason(job, outcome, left, idle, boxes.class_names),
        expectation=wording.expectation(job, outcome),
        levels=planned.levels,
        from_scratch=from_scratch,
        before=before,
        after=after,
        evidence=outcome.search.evidence,
        recommendations=(
            *assumed_strides(config),
            *advice.badly_served_classes(after or before),
            *size_advice(planned, boxes),
            *level_advice(config, planned, idle),
            *(advice.dropped_boxes(sample, preprocessing) if drops_few else ()),
            *advice.autoanchor(after or before, config.trainer),
            *job.kind.advice(outcome.search.new or outcome.trial, options),
        ),
        problems=(
            *config.problems,
            *(each if each.code in left_codes else _fixable(each) for each in exceeded),
            *(dropped if drops_few else ()),
            *advice.skipped_images(config, boxes),
            *boxes.problems,
        ),
        config=config,
        planned=None if stays else planned,
        boxes=boxes,
        wh_px=labelled.wh_px,
    )


def _fixable(problem: Problem) -> Problem:
    return replace(problem, message=f"{problem.message}. Or take the change that `tune` writes")


def _proposal_options(
    config: Config, seed: int, free_counts: bool = False, decimals: bool = False
) -> ProposalOptions:
    trainer = config.trainer
    if free_counts and not kind_of(config.detector).allows_free_counts(trainer):
        raise ConfigError(
            f"{config.path}: {trainer.name} does not let levels have any number of anchors, "
            f"so {argument('free_counts', True)} cannot be used"
        )
    # All outputs of an int8 export may share one scale, which the longest anchor side sets.
    input_px = max(config.input_size)
    sides_px = config.detector.anchors.all_wh_px
    max_side_px = float(sides_px.max(initial=input_px, where=sides_px < 2 * input_px))
    return ProposalOptions(trainer, max_side_px, free_counts, decimals, seed)


def _checked_strides(strides: Iterable[int]) -> tuple[int, ...]:
    values = numbers("strides", strides).ravel().tolist()
    if not values or len(set(values)) < len(values):
        raise AnchorkitError(f"{argument('strides')} is {strides!r}; expected different strides")
    return tuple(sorted(whole_number("strides", stride) for stride in values))
