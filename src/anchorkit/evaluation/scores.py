"""`evaluate`: how good a trained model is on a dataset, and why it misses."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from anchorkit.datasets import Boxes, GroundTruth
from anchorkit.display import Displayable
from anchorkit.errors import AnchorkitError, Problem, argument
from anchorkit.evaluation.advice import Difference, advice_of, difference_of, doubts_of
from anchorkit.evaluation.causes import Evidence, causes_of, false_detections
from anchorkit.evaluation.predictions import Final, holds_predictions
from anchorkit.evaluation.runs import COCO_RULE, measure, read_truth
from anchorkit.evaluation.scoring import OTHER_CLASS, SIZE_EDGES_PX, SIZE_NAMES
from anchorkit.files import AnyPath, Progress
from anchorkit.geometry.arrays import Floats, Ints, number, whole_number
from anchorkit.geometry.placement import Size
from anchorkit.geometry.tiles import OVERLAP, Tiling
from anchorkit.inference.decoder import DecodeOptions
from anchorkit.inference.images import large_images
from anchorkit.inference.predictors import Predictor, open_predictor
from anchorkit.inference.tiling import Tiled

ModelLike: TypeAlias = AnyPath | Predictor | Callable[[Any], Any] | Sequence[Any]


@dataclass(frozen=True)
class Group:
    """The boxes of one class, or of one range of sizes such as `"16-32"`."""

    name: str
    boxes: int
    recall: float
    ap: float
    ap50: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Scores(Displayable):
    """The result of `evaluate`. Scores are fractions, and a box's size is the root of its area.

    Attributes:
        map: By COCO's rule, over IoUs from 0.5 to 0.95. `map50` is at 0.5.
        recall: Over all boxes, at `conf_thresh` and an IoU of 0.5. So is `precision`.
        by_size: In pixels of `input_size`, or of the image if that is None.
        misses: The number of missed boxes for each cause that the model can show.
        false_detections: Their number for each kind.
        difference: The comparison with `against`, if that was given.
        boxes: How many must be found in the scored `images`: no crowds, and no difficult ones.
        held_out: False if the dataset also trains on these images, and None if it does not say.
        missed: For each cause, the rows of its boxes in `truth`, the dataset as it was read.
    """

    map: float
    map50: float
    precision: float
    recall: float
    conf_thresh: float
    by_size: tuple[Group, ...] = field(repr=False)
    by_class: tuple[Group, ...] = field(repr=False)
    misses: dict[str, int]
    false_detections: dict[str, int]
    advice: tuple[str, ...] = field(repr=False)
    difference: Difference | None
    images: int
    boxes: int
    input_size: tuple[int, int] | None
    strides: tuple[int, ...]
    held_out: bool | None
    assumptions: tuple[str, ...] = field(repr=False)
    problems: tuple[Problem, ...] = field(repr=False)
    truth: GroundTruth = field(repr=False)
    missed: dict[str, Ints] = field(repr=False)


@large_images()
def evaluate(
    data: Boxes | AnyPath | Iterable[AnyPath],
    model: ModelLike,
    *,
    against: ModelLike | None = None,
    conf_thresh: float = 0.25,
    nms_thresh: float | None = None,
    max_det: int | None = None,
    size: Size | None = None,
    tile: Size | None = None,
    overlap: float = OVERLAP,
    whole: bool = True,
    progress: Progress | None = None,
    **options: Any,
) -> Scores:
    """Scores a model or its predictions on a dataset's validation split.

    Args:
        data: As for `read_boxes`, or `Boxes`.
        model: An ONNX file, COCO's results JSON, or a folder of YOLO text files or of saved
            outputs. Or a function from an upright RGB `PIL.Image` to its detections, or a list of
            each image's detections. These are `Detections`, torchvision's dicts, or rows of
            x1, y1, x2, y2, confidence and class, in image pixels.
        against: Another such model, which is run with the same options.
        conf_thresh: For precision, recall and misses. mAP takes every class above 0.001.
        nms_thresh: By default 0.7.
        max_det: The limit for each image. By default 300 for a model, and none for predictions.
        size: The input size. For predictions and functions it only says what theirs was.
        tile: As for `detect_files`, and so are `overlap` and `whole`.
        progress: Called with the number of finished images and their total.
        **options: `split`, `classes`, `format` and `image_size` of `read_boxes`, and `config`,
            `names`, `resize`, `layout`, `activated` and `quantization` of `detect_files`.

    Returns:
        The scores, the causes of the misses, and advice.

    Raises:
        AnchorkitError: If an input cannot be read, or the two do not belong together.

    Examples:
        >>> boxes = ak.Boxes.from_arrays([[50, 50, 40, 20], [90, 90, 8, 8]], image_wh=(200, 100))
        >>> scores = ak.evaluate(boxes, [[[30, 40, 70, 60, 0.9, 0]], []])
        >>> scores.recall, scores.misses["not_seen"]
        (0.5, 1)
    """
    conf_thresh = number("conf_thresh", conf_thresh, high=1)
    given: dict[str, Any] = {}
    if nms_thresh is not None:
        given["nms_thresh"] = number("nms_thresh", nms_thresh, high=1)
    if max_det is not None:
        given["max_det"] = whole_number("max_det", max_det)
    reading = {
        name: options.pop(name, None) for name in ("split", "classes", "format", "image_size")
    }
    truth = read_truth(data, progress=progress, **reading)
    models = [model] if against is None else [model, against]
    predictors = [_opened(each, truth, size, options) for each in models]
    if nms_thresh is not None and all(isinstance(each, Final) for each in predictors):
        raise AnchorkitError(f"NMS is done already, so {argument('nms_thresh')} cannot apply")
    if tile is not None:
        predictors = [Tiled(each, Tiling.checked(tile, overlap, whole)) for each in predictors]
    runs = measure(
        truth,
        predictors,
        thresholds=COCO_RULE._replace(**given),
        retry_from=conf_thresh,
        # A function may rely on its own thread, as `torch.no_grad` does.
        in_threads=not any(map(callable, models)),
        progress=progress,
    )
    for run in runs:
        if max_det and isinstance(run.predictor, Final):
            run.retried["unlimited"], run.found = run.found, run.found.best(max_det)
        for found in () if reading["classes"] is None else (run.found, *run.retried.values()):
            found.class_id[~np.isin(found.class_id, truth.class_id)] = OTHER_CLASS
    return _scores(truth, *(Evidence(run, conf_thresh) for run in runs))


def _opened(
    model: Any, truth: GroundTruth, size: Size | None, options: dict[str, Any]
) -> Predictor:
    if isinstance(model, Predictor):
        return model if size is None else model.at_size(size)
    if isinstance(model, str | os.PathLike) and not holds_predictions(model := Path(model)):
        return open_predictor(model, size=size, **options)
    return Final(model, truth, DecodeOptions(size=size, **options))


def _scores(truth: GroundTruth, *models: Evidence) -> Scores:
    own, run, labels = models[0], models[0].run, models[0].run.labels
    missed, rates = causes_of(own), own.matching.rates(own.conf_thresh)
    size_id = np.searchsorted(SIZE_EDGES_PX, labels.side_px, side="right") - 1
    notes, *of_other = ([*each.run.notes, *doubts_of(each)] for each in models)
    advice = advice_of(own, missed, [each for each in notes if isinstance(each, Problem)])
    notes += [_of_the_other(each) for other in of_other for each in other if each not in notes]
    if truth.held_out is None:
        notes.append("No validation split is named, so any training images were scored too.")
    notes = [*dict.fromkeys([*truth.assumptions, *truth.problems, *notes])]
    return Scores(
        map=run.map,
        map50=run.map50,
        precision=rates.precision,
        recall=rates.recall,
        conf_thresh=own.conf_thresh,
        by_size=tuple(_groups(own, SIZE_NAMES, size_id, run.ap[..., 1:].transpose(2, 0, 1))),
        by_class=tuple(_groups(own, labels.class_names, labels.class_id, run.ap[..., 0].T)),
        misses={cause: len(rows) for cause, rows in missed.items()},
        false_detections=false_detections(own),
        advice=tuple(advice),
        difference=difference_of(*models) if len(models) > 1 else None,
        images=run.n_images,
        boxes=int(labels.counts.sum()),
        input_size=run.predictor.input_wh,
        strides=run.predictor.strides,
        held_out=truth.held_out,
        assumptions=tuple(each for each in notes if isinstance(each, str)),
        problems=tuple(each for each in notes if isinstance(each, Problem)),
        truth=truth,
        missed={cause: labels.row[rows] for cause, rows in missed.items()},
    )


def _of_the_other(note: Problem | str) -> Problem | str:
    if isinstance(note, str):
        return f"For the other model: {note}"
    return replace(note, message=f"for the other model: {note.message}")


def _groups(evidence: Evidence, names: Sequence[str], group: Ints, ap: Floats) -> Iterator[Group]:
    """Those that have boxes. `ap` is (groups, IoU thresholds, ...)."""
    counts = evidence.run.labels.counts
    for i in np.unique(group[counts]).tolist():
        is_found = evidence.is_found[counts & (group == i)]
        means = is_found.mean(), np.nanmean(ap[i]), np.nanmean(ap[i, 0])
        yield Group(names[i], len(is_found), *map(float, means))
