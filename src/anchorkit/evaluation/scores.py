"""`evaluate`: how good a trained model is on a dataset, and why it misses."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from anchorkit.datasets import Boxes, GroundTruth
from anchorkit.display import Displayable
from anchorkit.errors import AnchorkitError, Problem, argument, require_type
from anchorkit.evaluation.advice import Difference, Trial, advice_of, difference_of, trials_of
from anchorkit.evaluation.causes import TINY_PX, Evidence, causes_of, false_detections
from anchorkit.evaluation.predictions import (
    Function,
    Saved,
    is_saved,
    listed,
    read_names,
    read_saved,
)
from anchorkit.evaluation.runs import (
    COCO_RULE,
    NO_LIMIT,
    Progress,
    Retries,
    Run,
    measure,
    read_truth,
)
from anchorkit.evaluation.scoring import MATCH_IOU, OTHER_CLASS, SIZE_EDGES_PX, Matching
from anchorkit.geometry.arrays import Bools, Ints
from anchorkit.geometry.placement import Size, size_wh
from anchorkit.inference.predictors import PathLike, Predictor, Thresholds, open_predictor

ModelLike: TypeAlias = PathLike | Predictor | Callable[[Any], Any] | Sequence[Any]

_NMS_TRIED = (0.3, 0.45, 0.6, 0.7, 0.8, 0.9)
_COCO_LIMIT = 100
_USUAL_INPUT_PX = 640


@dataclass(frozen=True)
class SizeScore:
    """The boxes whose side, the root of their area, is `min_px` or more and under `max_px`."""

    min_px: float
    max_px: float | None
    boxes: int
    recall: float
    ap: float


@dataclass(frozen=True)
class ClassScore:
    """The boxes of one class."""

    name: str
    boxes: int
    recall: float
    ap: float
    ap50: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Scores(Displayable):
    """The result of `evaluate`. Scores are fractions, and sizes are in input pixels.

    Attributes:
        map: By COCO's rule, over IoUs from 0.5 to 0.95.
        map50: At an IoU of 0.5.
        precision: Over all detections that reach `conf_thresh`, at an IoU of 0.5.
        recall: Over all boxes, in the same way.
        conf_thresh: The confidence for precision, recall and misses.
        by_size: The sizes that have boxes, smallest first.
        by_class: The classes that have boxes.
        misses: The number of missed boxes for each cause that the model can show.
        false_detections: Their number for each kind.
        advice: Sentences on what to do.
        trials: The measured gains that the advice rests on.
        difference: The comparison with `against`, if that was given.
        images: How many were scored.
        boxes: How many must be found in them: no crowds, and no difficult ones.
        input_size: The network's input, (w, h). If it is None, sizes are in image pixels.
        strides: The model's, where they are known.
        held_out: False if the dataset also trains on these images, and None if it does not say.
        assumptions: A sentence for each thing that neither the files nor the caller said.
        problems: What was repaired, left out or looks wrong.
        truth: The boxes that were read, with their crowds.
        missed: For each cause, the rows of its boxes in `truth`.
    """

    map: float
    map50: float
    precision: float
    recall: float
    conf_thresh: float
    by_size: tuple[SizeScore, ...] = field(repr=False)
    by_class: tuple[ClassScore, ...] = field(repr=False)
    misses: dict[str, int]
    false_detections: dict[str, int]
    advice: tuple[str, ...] = field(repr=False)
    trials: tuple[Trial, ...] = field(repr=False)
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


def evaluate(
    data: Boxes | PathLike | Iterable[PathLike],
    model: ModelLike,
    *,
    against: ModelLike | None = None,
    conf_thresh: float = 0.25,
    nms_thresh: float | None = None,
    max_det: int | None = None,
    size: Size | None = None,
    names: PathLike | None = None,
    split: str | None = None,
    classes: str | int | Iterable[str | int] | None = None,
    format: str | None = None,
    image_size: Size | None = None,
    progress: Progress | None = None,
    **decoding: Any,
) -> Scores:
    """Scores a model or its predictions on a dataset's validation split.

    Args:
        data: As for `read_boxes`, and so are `split`, `classes`, `format` and `image_size`.
        model: An ONNX file, COCO's results JSON, or a folder of YOLO text files or of saved
            outputs. Or a function from an upright RGB `PIL.Image` to its detections, or a list of
            each image's detections. These are `Detections`, torchvision's dicts, or rows of
            x1, y1, x2, y2, confidence and class, in image pixels.
        against: Another such model, which is run with the same options.
        conf_thresh: For precision, recall and misses. mAP takes every class above 0.001.
        nms_thresh: By default 0.7.
        max_det: The limit for each image. By default 300 for a model, and none for predictions.
        size: The input size. For predictions and functions it only says what theirs was.
        names: A text file with one of the model's class names on each line.
        progress: Called with the number of finished images and their total.
        **decoding: `config`, `resize`, `layout`, `activated` and `quantization` of `detect_files`.

    Returns:
        The scores, the causes of the misses, and advice.

    Raises:
        AnchorkitError: If an input cannot be read, or the two do not belong together.

    Example:
        >>> boxes = ak.Boxes.from_arrays([[50, 50, 40, 20], [90, 90, 8, 8]], image_wh=(200, 100))
        >>> scores = ak.evaluate(boxes, [[[30, 40, 70, 60, 0.9, 0]], []])
        >>> scores.recall, scores.misses["not_seen"]
        (0.5, 1)
    """
    thresholds = _thresholds(conf_thresh, nms_thresh, max_det)
    reading = {"split": split, "format": format, "image_size": image_size, "progress": progress}
    truth = read_truth(data, classes=classes, **reading)
    models = [model] if against is None else [model, against]
    sources = [_opened(each, truth, size, names, decoding) for each in models]
    if nms_thresh is not None and not any(source.has_candidates for source in sources):
        raise AnchorkitError(
            f"these detections are final, so {argument('nms_thresh')} cannot apply"
        )
    _, nms, limit, _ = thresholds
    assert nms is not None and limit is not None
    settings = [(1.0, NO_LIMIT), (nms, NO_LIMIT), *((t, limit) for t in _NMS_TRIED if t != nms)]
    runs = measure(
        truth,
        sources,
        thresholds=thresholds,
        retries=Retries(conf_thresh, settings),
        # A function may rely on its own thread, as `torch.no_grad` does.
        in_threads=not any(map(callable, models)),
        progress=progress,
    )
    for run in runs:
        if max_det and not run.retried:
            # All of them stand for the candidates that NMS keeps.
            run.retried, run.found = {(nms, NO_LIMIT): run.found}, run.found.best(max_det)
        for found in (run.found, *run.retried.values()) if classes is not None else ():
            found.class_id[~np.isin(found.class_id, truth.class_id)] = OTHER_CLASS
    evidence = [
        _evidence(run, source, truth, conf_thresh, nms)
        for run, source in zip(runs, sources, strict=True)
    ]
    return _scores(truth, sources[0], runs, evidence)


def _thresholds(conf_thresh: float, nms_thresh: float | None, max_det: int | None) -> Thresholds:
    for name, value in {"conf_thresh": conf_thresh, "nms_thresh": nms_thresh or 0}.items():
        if not (isinstance(value, Real) and 0 <= value <= 1):
            raise AnchorkitError(f"{argument(name)} is {value!r}; expected a number from 0 to 1")
    if max_det is not None and not (isinstance(max_det, Integral) and max_det > 0):
        raise AnchorkitError(f"{argument('max_det')} is {max_det!r}; expected 1 or more")
    given: dict[str, Any] = {"nms_thresh": nms_thresh, "max_det": max_det}
    return COCO_RULE._replace(**{name: value for name, value in given.items() if value is not None})


def _opened(
    model: ModelLike,
    truth: GroundTruth,
    size: Size | None,
    names: PathLike | None,
    decoding: dict[str, Any],
) -> Predictor | Saved:
    if isinstance(model, Predictor):
        return model if size is None else model.at_size(size)
    if isinstance(model, str | os.PathLike) and not is_saved(Path(model)):
        return open_predictor(model, size=size, names=names, **decoding)
    final: Function | Saved
    if isinstance(model, str | os.PathLike):
        final = read_saved(Path(model), truth)
    elif callable(model):
        final = Function(model)
    else:
        require_type("model", model, Sequence, "a path, a function, or each image's detections")
        final = listed(model, truth)
    final.input_wh = None if size is None else size_wh(size)
    final.resize = decoding.get("resize") or final.resize
    final.class_names = () if names is None else read_names(names)
    return final


def _evidence(
    run: Run, source: Predictor | Saved, truth: GroundTruth, conf_thresh: float, nms_thresh: float
) -> Evidence:
    # COCO calls a box small under 32 px. Without the input's size, the usual one is supposed.
    zoom = 1 if source.input_wh else max(np.median(truth.image_wh.max(axis=1)) / _USUAL_INPUT_PX, 1)
    unlimited = run.retried.get((nms_thresh, NO_LIMIT))
    is_beyond_reach = None
    if isinstance(source, Predictor) and source.strides:
        is_beyond_reach = ~source.reaches(run.labels.wh_px)
    return Evidence(
        Matching(run.labels, run.found),
        conf_thresh,
        small_px=2 * TINY_PX * float(zoom),
        candidates=run.retried.get((1.0, NO_LIMIT)),
        unlimited=None if unlimited is None else Matching(run.labels, unlimited),
        is_beyond_reach=is_beyond_reach,
    )


def _scores(
    truth: GroundTruth,
    source: Predictor | Saved,
    runs: Sequence[Run],
    evidence: Sequence[Evidence],
) -> Scores:
    run, own = runs[0], evidence[0]
    labels, ap = run.labels, run.precision.ap
    missed, trials = causes_of(own), trials_of(run, own)
    precision, recall = own.matching.rates(own.conf_thresh)

    def counted(chosen: Bools) -> tuple[int, float]:
        is_found = own.is_found[chosen & labels.counts]
        return len(is_found), float(is_found.mean())

    size_id = np.searchsorted(SIZE_EDGES_PX, labels.side_px, side="right")
    by_size = [
        SizeScore(
            low,
            high if high < SIZE_EDGES_PX[-1] else None,
            *counted(size_id == i),
            float(np.nanmean(ap[..., i])),
        )
        for i, (low, high) in enumerate(pairwise(SIZE_EDGES_PX), 1)
        if i in size_id[labels.counts]
    ]
    by_class = [
        ClassScore(
            labels.class_names[i],
            *counted(labels.class_id == i),
            float(ap[:, i, 0].mean()),
            float(ap[0, i, 0]),
        )
        for i in np.unique(labels.class_id[labels.counts]).tolist()
    ]
    problems = [*truth.problems, *(problem for each in runs for problem in each.problems)]
    problems += [problem for each in evidence for problem in _doubts(each)]
    assumptions = [*truth.assumptions, *(line for each in runs for line in each.assumptions)]
    return Scores(
        map=run.map,
        map50=run.map50,
        precision=precision,
        recall=recall,
        conf_thresh=own.conf_thresh,
        by_size=tuple(by_size),
        by_class=tuple(by_class),
        misses={cause: len(rows) for cause, rows in missed.items()},
        false_detections=false_detections(own),
        advice=tuple(advice_of(own, missed, trials)),
        trials=tuple(trials),
        difference=difference_of(runs, evidence) if len(runs) > 1 else None,
        images=run.n_images,
        boxes=int(labels.counts.sum()),
        input_size=source.input_wh,
        strides=source.strides,
        held_out=truth.held_out,
        assumptions=tuple(dict.fromkeys([*assumptions, *_remarks(own)])),
        problems=tuple(dict.fromkeys(problems)),
        truth=truth,
        missed={cause: labels.row[rows] for cause, rows in missed.items()},
    )


def _doubts(evidence: Evidence) -> Iterator[Problem]:
    """Why a score may be low through no fault of the network."""
    labels, found, pairs = evidence.labels, evidence.matching.found, evidence.matching.pairs
    n_found = np.bincount(found.image, minlength=labels.n_images)
    n_boxes = np.bincount(labels.image, labels.counts, minlength=len(n_found))
    n_full = ((n_found == n_found.max()) & (n_boxes > n_found)).sum()
    if not len(found.image):
        yield Problem("no_predictions", "there is no detection at all")
    elif evidence.boxes_of(pairs, pairs.iou >= MATCH_IOU).mean() < 0.02:
        cause = "they may be of other images, or in pixels of the input and not of the image"
        if found.xywh.max() <= 2:
            cause = "they are fractions of the image, where pixels are expected"
        yield Problem("nothing_overlaps", f"hardly any detection lies on a box: {cause}")
    elif n_full and n_found.max() >= _COCO_LIMIT:
        message = (
            f"detections stop at {n_found.max():,} for an image, but one has {n_boxes.max():,.0f} "
            f"boxes; raise {argument('max_det')}, or the limit where the predictions are made"
        )
        yield Problem("detections_capped", message)


def _remarks(evidence: Evidence) -> Iterator[str]:
    """Why another tool's mAP may differ."""
    found, n_classes = evidence.matching.found, len(evidence.labels.class_names)
    if len(found.image) and (lowest := found.confidence.min()) >= 0.05:
        yield f"No confidence is below {lowest:.2f}. mAP is usually higher with all down to 0.001."
    if evidence.candidates is None:
        groups = (found.image * n_classes + found.class_id)[found.class_id != OTHER_CLASS]
        if np.unique(groups, return_counts=True)[1].max(initial=0) > _COCO_LIMIT:
            yield "All detections count; pycocotools takes only 100 of a class from an image."
