"""`measure`: the detections and the mAP of several predictors on the same images."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from anchorkit.datasets import Boxes, GroundTruth, read_ground_truth
from anchorkit.errors import AnchorkitError, DatasetError, ModelError, Problem, argument
from anchorkit.evaluation.classes import renumber
from anchorkit.evaluation.scoring import Found, Labels, average_precisions, sampling_errors
from anchorkit.files import Progress
from anchorkit.geometry.arrays import Floats
from anchorkit.head import Detections
from anchorkit.inference.predictors import Frame, Predictor, Thresholds, in_parallel

COCO_RULE = Thresholds(conf_thresh=0.001, nms_thresh=0.7, max_det=300, multi_label=True)
NMS_TRIED = (0.3, 0.45, 0.6, 0.7, 0.8, 0.9)
_NO_LIMIT = 10**9

_Outcome: TypeAlias = tuple[float, dict[str | float, Detections]]


@dataclass(eq=False)
class Run:
    """One predictor's detections, in the dataset's classes.

    Attributes:
        retried: The confident candidates: `"all"` before NMS, `"unlimited"` after it, and the final
            ones under each threshold of `NMS_TRIED`. Empty where they are not known.
        seconds_per_image: The median, from the decoded image to the detections.
        notes: Problems, and assumptions as sentences.
    """

    predictor: Predictor
    labels: Labels
    found: Found
    retried: dict[str | float, Found]
    seconds_per_image: float
    notes: list[Problem | str]

    @cached_property
    def ap(self) -> Floats:
        return average_precisions(self.labels, self.found)

    @property
    def map(self) -> float:
        return float(np.nanmean(self.ap[..., 0]))

    @property
    def map50(self) -> float:
        return float(np.nanmean(self.ap[0, :, 0]))

    @cached_property
    def errors(self) -> Floats:
        """For `margin`. Those of two runs on the same images can be subtracted."""
        return sampling_errors(self.labels, self.found)

    @property
    def n_images(self) -> int:
        return self.labels.n_images

    @property
    def problems(self) -> list[Problem]:
        return [note for note in self.notes if isinstance(note, Problem)]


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
    predictors: Sequence[Predictor],
    *,
    max_images: int | None = None,
    thresholds: Thresholds = COCO_RULE,
    retry_from: float | None = None,
    in_threads: bool = False,
    progress: Progress | None = None,
) -> list[Run]:
    """Decodes each image once. An image that fails for one predictor is left out for all.

    Args:
        max_images: Score a random sample of this many, the same in every call.
        retry_from: The confidence of the candidates for `Run.retried`.
        in_threads: Faster, but `seconds_per_image` then includes waiting for the other thread.
    """
    images = sorted(np.random.default_rng(0).permutation(truth.n_images)[:max_images].tolist())
    saved = {each: getattr(each, "found", None) for each in predictors}
    live = [each for each, found in saved.items() if found is None]
    needs_pixels = any(each.needs_pixels for each in live)
    resized: list[Problem] = []

    def on_image(file: tuple[int, bytes | Problem]) -> tuple[int, list[_Outcome] | Problem]:
        image, content = file
        if isinstance(content, Problem):
            return image, content
        w, h = truth.image_wh[image].tolist()
        frame = Frame(truth.image_names[image], lambda: content, (w, h) if w else None)
        try:
            if needs_pixels and frame.pixels.size != frame.wh:
                sizes = "it is {}x{}, but was labelled as {}x{}".format(*frame.pixels.size, w, h)
                resized.append(Problem("image_size_differs", sizes, frame.name))
            return image, [_predict(each, frame, thresholds, retry_from) for each in live]
        except ModelError:
            raise
        except AnchorkitError as error:
            return image, Problem("unreadable_image", f"{error}; not scored")

    outcomes: dict[int, Any] = dict.fromkeys(images)
    files = truth.read_images(images) if needs_pixels else [(i, b"") for i in images if live]
    results = in_parallel(on_image, files) if in_threads else map(on_image, files)
    for done, (image, outcome) in enumerate(results, 1):
        outcomes[image] = outcome
        if progress:
            progress(done, len(images))
    resized.sort(key=str)  # threads finish in any order
    left_out = [each for each in outcomes.values() if isinstance(each, Problem)]
    images = [image for image in images if not isinstance(outcomes[image], Problem)]
    # pycocotools takes detections of equal confidence in the order of their images' ids.
    images.sort(key=lambda i: (len(key := truth.image_ids[i] or "") * key.isdecimal(), key))
    labels = Labels.of(truth, images)
    if not labels.counts.any():
        cause = f". Of {len(left_out):,} that failed, the first: {left_out[0]}" if left_out else ""
        raise DatasetError(f"no image with a box can be scored{cause}")

    runs, sizes = [], [*map(tuple, truth.image_wh[images].clip(1).tolist())]
    for predictor in predictors:
        seconds, kinds = (0.0,), {}
        if (found := saved[predictor]) is None:
            seconds, own = zip(*(outcomes[i][live.index(predictor)] for i in images), strict=True)
            kinds = {kind: Found.joined([each[kind] for each in own]) for kind in own[0]}
        found = kinds.pop("final") if found is None else found.of_images(images, truth.n_images)
        names = dict(enumerate(predictor.class_names)) or getattr(predictor, "names", {})
        (found, *retried), notes = renumber([found, *kinds.values()], names, truth, labels)
        scales = {wh: predictor.scale(wh) or (1, 1) for wh in set(sizes)}
        run = Run(
            predictor,
            replace(labels, scale_xy=np.array([scales[wh] for wh in sizes], float)),
            found,
            dict(zip(kinds, retried, strict=True)),
            float(np.median(seconds)),
            [*predictor.assumptions, *predictor.problems, *notes, *left_out, *resized],
        )
        runs.append(run)
    return runs


def _predict(
    predictor: Predictor, frame: Frame, thresholds: Thresholds, retry_from: float | None
) -> _Outcome:
    start_s = time.perf_counter()
    if retry_from is None or not predictor.has_candidates:
        found = predictor.predict(frame, thresholds)
        return time.perf_counter() - start_s, {"final": found}
    candidates = predictor.candidates(frame, thresholds)
    kept: dict[str | float, Any] = {"final": candidates.kept()}
    seconds = time.perf_counter() - start_s
    # Only the confident ones are held to the end, since all can be 30,000 for each image.
    confident = candidates.above(retry_from)
    kept |= {nms_thresh: confident.kept(nms_thresh) for nms_thresh in NMS_TRIED}
    kept["all"] = np.arange(len(confident.confidence))
    kept["unlimited"] = confident.kept(None, _NO_LIMIT)
    return seconds, {kind: candidates.detections(rows) for kind, rows in kept.items()}
