"""`check` and `tune`."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from anchorkit.configs import ConfigLike
from anchorkit.errors import ConfigError, DatasetError, argument
from anchorkit.fitting.sizes import checked_seed
from anchorkit.tuning.config_fixes import reason_to_fix, with_problems_fixed
from anchorkit.tuning.cross_validation import cross_validate
from anchorkit.tuning.decision import decide
from anchorkit.tuning.evaluation import evaluate
from anchorkit.tuning.inputs import DataLike, InputOptions, read_inputs
from anchorkit.tuning.proposers import propose
from anchorkit.tuning.recommendations import recommend
from anchorkit.tuning.result import TuningResult
from anchorkit.tuning.sampling import as_labelled, draw_sample

if TYPE_CHECKING:
    from typing_extensions import Unpack


def check(
    boxes: DataLike, config: ConfigLike, *, seed: int = 0, **options: Unpack[InputOptions]
) -> TuningResult:
    """Says whether a model's anchors are worth changing for a dataset.

    It assigns the ground-truth boxes to the anchors as the trainer would, and compares the result
    with that of new anchors on held-out images.

    Args:
        boxes: `Boxes`, or the paths that `read_boxes` takes.
        config: A `Config`, a `Model` or a `Head`, or the path of a config or a trained model.
        seed: The same seed gives the same result.
        options: `size`, `resize` and `hyp` as for `read_config`, and the options of `read_boxes`.
            `classes` is a list of the classes to use, or the model's number of classes.

    Raises:
        AnchorkitError: If the dataset or the config cannot be read, or no box can be trained.

    Example:
        >>> ak.check("demo/labels", "demo/model.yaml", size=640).verdict
        'change'
    """
    return tune(boxes, config, seed=seed, **options)


def tune(
    boxes: DataLike,
    config: ConfigLike,
    *,
    force: bool = False,
    free_counts: bool = False,
    seed: int = 0,
    **options: Unpack[InputOptions],
) -> TuningResult:
    """Does what `check` does, with options for the new anchors. Writes nothing.

    Args:
        boxes: As for `check`.
        config: As for `check`.
        force: Give new anchors even if the verdict is keep.
        free_counts: Let each level have any number of anchors, with the same total.
        seed: As for `check`.
        options: As for `check`.

    Raises:
        AnchorkitError: As for `check`, or if the trainer does not allow `free_counts`.

    Example:
        >>> result = ak.tune("demo/labels", "demo/model.yaml")
        >>> written = ak.apply_edit(result.plan_edit(output="tuned.yaml"))
        >>> ak.check("demo/labels", "tuned.yaml").verdict
        'keep'
    """
    rng = np.random.default_rng(checked_seed(seed))
    boxes, config = read_inputs(boxes, config, options)
    detector, trainer = config.detector, config.trainer
    if free_counts and (trainer.equal_counts or trainer.fixed_counts):
        raise ConfigError(
            f"{config.path}: {trainer.name} does not let levels have any number of anchors, "
            f"so {argument('free_counts', True)} cannot be used"
        )
    labelled = as_labelled(boxes, detector.preprocessing)
    sample = draw_sample(labelled, detector.preprocessing, rng)
    if sample.dropped.all():
        raise DatasetError(
            f"every box is thinner than {detector.preprocessing.min_side_px:g} px in the input, so "
            f"{trainer.name} would drop them all; use a larger {argument('size')}"
        )

    evaluated = partial(evaluate, boxes, labelled, sample)
    validated = partial(cross_validate, sample, trainer, free_counts=free_counts, seed=seed)
    box_sets = [sample.kept_wh_px, labelled.wh_px]
    new = propose(detector, trainer, box_sets, free_counts=free_counts, seed=seed)
    before, after = evaluated(detector), evaluated(new) if new else None
    evidence = validated(detector)
    verdict, reason = decide(before, after, evidence, placeholders=config.placeholders)
    problem = reason_to_fix(config, before, after)
    if verdict == "keep" and not force:
        if not problem:
            new = after = None
        elif (fixed := with_problems_fixed(config)) and not (
            (again := validated(fixed.detector)) and again.calls_for_change
        ):
            new = None if fixed.levels == config.levels else fixed.detector
            after = evaluated(new) if new else None
    return TuningResult(
        verdict="change" if problem else verdict,
        reason=problem or reason,
        levels=(new or detector).levels,
        before=before,
        after=after,
        evidence=evidence,
        recommendations=recommend(labelled, sample, detector, trainer, before, after),
        config=config,
        boxes=boxes,
        wh_px=labelled.wh_px,
    )
