"""What `check` and `tune` return."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from anchorkit.configs import Config, Edit
from anchorkit.configs.edit import edit_to
from anchorkit.datasets import Boxes
from anchorkit.detector import Level
from anchorkit.display import Displayable
from anchorkit.errors import Problem
from anchorkit.fitting.sizes import Sizes, binned, checked_sizes
from anchorkit.geometry.arrays import Floats
from anchorkit.trial.limits import Recommendation
from anchorkit.tuning.choice import Verdict
from anchorkit.tuning.cross_validation import CrossValidation
from anchorkit.tuning.evaluation import Evaluation, ServedBox, worst_boxes
from anchorkit.tuning.wording import Expectation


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
        iou = (self.after or self.before).iou
        return worst_boxes(self.boxes, self.wh_px, iou) if len(iou) else []

    @property
    def size_bins(self) -> Sizes:
        """The sizes of the boxes in input pixels, in few enough bins to draw."""
        return binned(checked_sizes(self.wh_px))

    def plan_edit(self, output: str | Path | None = None) -> Edit:
        """The edit that `anchorkit tune` would write. Pass it to `apply_edit`.

        Args:
            output: Where to write a copy. By default the config itself is changed.

        Raises:
            ConfigError: If the model is anchor-free, or has no text to change, as a trained model
                or a torchvision model.
        """
        return edit_to(self.config, self.planned, output)
