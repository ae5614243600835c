"""`measure`: the detections and the mAP of several predictors on the same images."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from anchorkit.datasets import Boxes, GroundTruth, read_ground_truth
from anchorkit.errors import AnchorkitError, DatasetError, ModelError, Problem, argument
from anchorkit.evaluation.classes import renumber
from anchorkit.evaluation.predictions import Saved
from anchorkit.evaluation.scoring import Found, Labels, Precision, sampling_errors
from anchorkit.geometry.arrays import Floats
from anchorkit.head import Detections
from anchorkit.inference.predictors import Frame, Predictor, Thresholds, in_parallel

COCO_RULE = Thresholds(conf_thresh=0.001, nms_thresh=0.7, max_det=300, multi_label=True)
NO_LIMIT = 10**9

Progress = Callable[[int, int], None]


@dataclass(eq=False)
class Run:
    """One predictor's detections, in the dataset's classes.

    Attributes:
        retried: The confident candidates after NMS with other settings, by (threshold, limit).
        seconds_per_image: The median, from the decoded image to the detections.
    """

    labels: Labels
    found: Found
    retried: dict[tuple[float, int], Found] = field(default_factory=dict)
    seconds_per_image: float = 0.0
    assumptions: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    @cached_property
    def precision(self) -> Precision:
        return Precision.of(self.labels, self.found)

    @property
    def map(self) -> float:
        return float(np.nanmean(self.precision.ap[..., 0]))

    @property
    def map50(self) -> float:
        return float(np.nanmean(self.precision.ap[0, :, 0]))

    @cached_property
    def errors(self) -> Floats:
        """For `margin`. Those of two runs on the same images can be subtracted."""
        return sampling_errors(self.labels, self.found)

    @property
    def n_images(self) -> int:
        return self.labels.n_images


class Retries(NamedTuple):
    """Which (threshold, limit) NMS is run again with, on the candidates that reach a confidence."""

    conf_thresh: float = 1.0
    settings: Sequence[tuple[float, int]] = ()


def read_truth(data: Any, *, classes: Any = None, **reading: Any) -> GroundTruth:
    """`read_ground_truth` for paths or `Boxes`, without the images whose size is unknown."""
    if not isinstance(data, Boxes):
        data = read_ground_truth(data, **reading)
    elif given := [name for name, value in reading.items() if value and name != "progress"]:
        raise AnchorkitError(f"the boxes are read, so pass {argument(given[0])} to read_boxes")
    truth = data if isinstance(data, GroundTruth) else GroundTruth.of(data, ())
    truth = truth if classes is None else truth.only_classes(classes)
    return truth.sized_for(None, reading.get("progress"))


def measure(
    truth: GroundTruth,
    sources: Sequence[Predictor | Saved],
    *,
    max_images: int | None = None,
    thresholds: Thresholds = COCO_RULE,
    retries: Retries = Retries(),  # noqa: B008
    in_threads: bool = False,
    progress: Progress | None = None,
) -> list[Run]:
    """Decodes each image once. An image that fails for one source is left out for all.

    Args:
        max_images: Score a random sample of this many, the same in every call.
        in_threads: Faster, but `seconds_per_image` then includes waiting for the other thread.
    """
    images = sorted(np.random.default_rng(0).permutation(truth.n_images)[:max_images].tolist())
    predictors = [source for source in sources if isinstance(source, Predictor)]
    problems: list[Problem] = []
    if predictors:
        work = _Work(truth, predictors, thresholds, retries)
        outcomes, problems = work.on(images, in_threads, progress)
        images = sorted(outcomes)
    # pycocotools takes detections of equal confidence in the order of their images' ids.
    if all(image_id and image_id.isdecimal() for image_id in truth.image_ids):
        images.sort(key=lambda image: int(truth.image_ids[image] or 0))
    labels = Labels.of(truth, images)
    if not labels.counts.any():
        raise DatasetError("the images that can be scored hold no box that must be found")

    runs = []
    for source in sources:
        if isinstance(source, Predictor):
            own = [outcomes[image][predictors.index(source)] for image in images]
            run, names = _joined(labels, own, retries), {}
        else:
            run, names = Run(labels, source.found.of_images(images, truth.n_images)), source.names
        names = dict(enumerate(source.class_names)) or names
        sizes = truth.image_wh[images].clip(1).tolist()
        scales = {wh: source.scale(wh) or (1, 1) for wh in set(map(tuple, sizes))}
        run.labels = replace(labels, scale_xy=np.array([scales[w, h] for w, h in sizes], float))
        to_ours, assumed, doubts = renumber(run.found, names, truth, labels)
        run.found = to_ours(run.found)
        run.retried = {setting: to_ours(found) for setting, found in run.retried.items()}
        run.assumptions = [*source.assumptions, *assumed]
        run.problems = [*source.problems, *doubts, *problems]
        runs.append(run)
    return runs


class _Outcome(NamedTuple):
    """Of one predictor on one image."""

    found: Detections
    retried: list[Detections]
    seconds: float


def _joined(labels: Labels, outcomes: Sequence[_Outcome], retries: Retries) -> Run:
    found, retried, seconds = zip(*outcomes, strict=True)
    by_setting = zip(retries.settings, map(Found.joined, zip(*retried, strict=True)), strict=False)
    return Run(labels, Found.joined(found), dict(by_setting), float(np.median(seconds)))


@dataclass
class _Work:
    truth: GroundTruth
    predictors: Sequence[Predictor]
    thresholds: Thresholds
    retries: Retries

    def __post_init__(self) -> None:
        self._needs_pixels = any(predictor.needs_pixels for predictor in self.predictors)

    def on(
        self, images: Sequence[int], in_threads: bool, progress: Progress | None
    ) -> tuple[dict[int, list[_Outcome]], list[Problem]]:
        files: Iterable[tuple[int, bytes | Problem]] = [(image, b"") for image in images]
        files = self.truth.read_images(images) if self._needs_pixels else files
        outcomes, problems = {}, []
        results = in_parallel(self._image, files) if in_threads else map(self._image, files)
        for done, (image, of_each, problem) in enumerate(results, 1):
            if of_each:
                outcomes[image] = of_each
            if problem:
                problems.append(problem)
            if progress:
                progress(done, len(images))
        if not outcomes:
            raise AnchorkitError(f"no image could be scored. The first: {problems[0]}")
        return outcomes, problems

    def _image(
        self, file: tuple[int, bytes | Problem]
    ) -> tuple[int, list[_Outcome], Problem | None]:
        image, content = file
        if isinstance(content, Problem):
            return image, [], content
        name, (w, h) = self.truth.image_names[image], self.truth.image_wh[image].tolist()
        frame = Frame(name, lambda: content, (w, h) if w else None)
        try:
            real_w, real_h = frame.pixels.size if self._needs_pixels else (w, h)
            outcomes = [self._predict(predictor, frame) for predictor in self.predictors]
        except ModelError:
            raise
        except AnchorkitError as error:
            code = "unreadable_image" if self._needs_pixels else "unreadable_outputs"
            return image, [], Problem(code, f"{error}; it is not scored")
        if not w or (real_w, real_h) == (w, h):
            return image, outcomes, None
        message = f"it is {real_w}x{real_h}, but was labelled as {w}x{h}, so its boxes may not fit"
        return image, outcomes, Problem("image_size_differs", message, name)

    def _predict(self, predictor: Predictor, frame: Frame) -> _Outcome:
        start_s = time.perf_counter()
        if not (self.retries.settings and predictor.has_candidates):
            found = predictor.predict(frame, self.thresholds)
            return _Outcome(found, [], time.perf_counter() - start_s)
        candidates = predictor.candidates(frame, self.thresholds)
        found, seconds = candidates.detections(candidates.kept()), time.perf_counter() - start_s
        # Only these are held to the end: all candidates can be 30,000 for each image.
        confident = candidates.above(self.retries.conf_thresh * (1 - 1e-6))
        retried = [confident.detections(confident.kept(*each)) for each in self.retries.settings]
        return _Outcome(found, retried, seconds)
