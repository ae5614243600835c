"""What else a user should know or do: advice, and what the trainer does with the labels."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from anchorkit.configs import Config, Trainer
from anchorkit.datasets import Boxes
from anchorkit.detector import Preprocessing
from anchorkit.errors import Problem
from anchorkit.geometry.arrays import Floats
from anchorkit.trial.limits import Recommendation
from anchorkit.trial.sampling import Sample, too_long
from anchorkit.tuning.evaluation import Evaluation
from anchorkit.tuning.proposers.recall_repair import RECALL_MARGIN

_FEW_DROPPED = 0.01
_CLASSES_NAMED = 3
# A class is badly served if this share of its boxes is never trained, or has no near anchor.
_BADLY_SERVED = {
    "untrained": (0.05, "never trained"),
    "no_positive": (0.2, "without a positive"),
    "low_iou": (0.5, "under an IoU of 0.5"),
    "far": (0.5, "far from every anchor"),
}
# In these formats the trainer reads a class's number from the label itself.
_NUMBERED_FORMATS = ("yolo", "keras")
_QUIRKS = {
    "extra_column": "the row has an extra column",
    "above_one": "a coordinate is above 1",
    "negative": "a value is negative",
    "class_name": "the class is a name, not a number",
    "separator": "the values are not separated by spaces",
    "encoding": "the file is not plain UTF-8",
    "bad_row": "the row is not a class and four numbers",
    "boxes_with_polygons": "the file mixes boxes and polygons",
    "not_a_polygon": "it takes the extra columns for a polygon",
    "seven_columns": "the row has seven columns",
    "duplicate": "the row repeats an earlier one",
    "empty_line": "the file has an empty line",
}


def dropped_boxes(sample: Sample, limits: Preprocessing) -> Iterator[Recommendation]:
    if (share := sample.dropped_share) >= _FEW_DROPPED:
        causes = [f"thinner than {limits.min_side_px:g} px"] * bool(limits.min_side_px)
        if limits.max_boxes_per_image:
            causes.append(f"past its limit of {limits.max_boxes_per_image} for an image")
        text = f"The trainer drops {share:.1%} of the boxes as {' or '.join(causes)}."
        yield Recommendation("dropped_boxes", text)


def badly_served_classes(result: Evaluation) -> Iterator[Recommendation]:
    found = []
    for group in result.breakdown.by_class:
        for name, (limit, words) in _BADLY_SERVED.items():
            if (share := group.means.get(name) or 0) >= limit and share * group.boxes >= 2:
                found.append((share / limit, f"{group.name[:40]} ({share:.0%} {words})"))
                break
    if found:
        named = [words for _, words in sorted(found, reverse=True)[:_CLASSES_NAMED]]
        more = f", and {len(found) - len(named)} more" * (len(found) > len(named))
        yield Recommendation("badly_served", f"Badly served classes: {', '.join(named)}{more}.")


def autoanchor(result: Evaluation, trainer: Trainer) -> Iterator[Recommendation]:
    if trainer.refit_recall is not None and result.bpr < trainer.refit_recall + RECALL_MARGIN:
        yield Recommendation(
            "autoanchor",
            f"The best possible recall (BPR) is {result.bpr:.1%}. At {trainer.refit_recall:.0%} or "
            f"less {trainer.name} replaces the anchors, unless you give it --noautoanchor.",
        )


def too_few_classes(config: Config, boxes: Boxes) -> Iterator[Problem]:
    if config.classes is None or config.origin.is_trained or config.trainer.takes_classes_from_data:
        return
    sizes = np.bincount(boxes.class_id)
    needed = len(sizes) if boxes.format in _NUMBERED_FORMATS else np.count_nonzero(sizes)
    if needed > config.classes:
        yield Problem(
            "too_few_classes",
            f"the labels have {needed} classes, but the config has only {config.classes}, so "
            f"{config.trainer.name} cannot train the others",
            str(config.path),
        )


def skipped_images(config: Config, boxes: Boxes) -> Iterator[Problem]:
    """A problem for each label file that the trainer's own loader rejects or misreads."""
    if (loader := config.trainer.label_loader) is None:
        return
    effects = {"skips": "ignores this whole image", "misreads": "trains on a wrong box here"}
    for quirk in boxes.label_quirks:
        if effect := effects.get(getattr(quirk, loader)):
            message = f"{config.trainer.name} {effect}: {_QUIRKS[quirk.kind]}"
            yield Problem("trainer_skips_image", message, quirk.path, quirk.line)


def discarded_boxes(config: Config, boxes: Boxes, wh_px: Floats) -> Iterator[Problem]:
    """One problem for all the boxes that the trainer discards for their aspect ratio."""
    is_too_long = too_long(wh_px, config.detector.preprocessing)
    if count := np.count_nonzero(is_too_long):
        trainer, limit = config.trainer, config.detector.preprocessing.max_aspect
        image = boxes.image_names[boxes.image_index[is_too_long.argmax()]]
        yield Problem(
            "trainer_drops_boxes",
            f"{trainer.name} discards {count:,} of the {len(boxes):,} boxes, "
            f"because one side is at least {limit:g} times the other (the first is in {image}). "
            f"To train them, raise {trainer.aspect_setting}",
        )
