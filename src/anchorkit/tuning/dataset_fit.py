"""Anchors for a dataset when there is no config to say how they will be trained."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from anchorkit.datasets import Boxes
from anchorkit.detector.anchors import split_by_level
from anchorkit.errors import argument
from anchorkit.fitting import Fit, Sweep, fit, sweep, upper_bound
from anchorkit.fitting.fitter import Method, ObjectiveName
from anchorkit.fitting.scoring import best_iou
from anchorkit.geometry.arrays import Floats
from anchorkit.geometry.placement import Resize, Size, size_wh
from anchorkit.trial.sampling import too_coarse
from anchorkit.tuning.evaluation import Breakdown, ServedBox, break_down, worst_boxes

# Half of an anchor's boxes are smaller than it, and augmentation halves them again.
_MIN_ANCHOR_CELLS = 2


@dataclass(frozen=True, eq=False)
class DatasetFit:
    """A fit in input pixels, with the settings that it assumes and its anchors split by level."""

    fit: Fit
    sweep: Sweep | None
    upper_bound: float | None
    boxes: Boxes
    wh_px: Floats = field(repr=False)
    input_size: tuple[int, int]
    resize: Resize
    strides: tuple[int, ...]

    @property
    def counts(self) -> list[int]:
        """The anchors on each level: equal numbers, by rising area, as in the usual scripts."""
        k = len(self.fit.anchors)
        return [len(part) for part in np.array_split(range(k), min(len(self.strides), k))]

    @property
    def levels(self) -> dict[int, Floats]:
        return dict(zip(self.strides, split_by_level(self.fit.anchors, self.counts), strict=False))

    @property
    def level_shares(self) -> list[float]:
        return [float(part.sum()) for part in split_by_level(self.fit.shares, self.counts)]

    @cached_property
    def iou(self) -> Floats:
        """Each box's best shape IoU."""
        return best_iou(self.wh_px, self.fit.anchors)

    @property
    def breakdown(self) -> Breakdown:
        return break_down(self.boxes, self.wh_px, {"mean_iou": (slice(None), self.iou, None)})

    @property
    def worst_boxes(self) -> list[ServedBox]:
        return worst_boxes(self.boxes, self.wh_px, self.iou)

    @property
    def fractions(self) -> Floats:
        return self.fit.anchors / self.input_size

    @property
    def warnings(self) -> list[str]:
        found = []
        for stride, anchors in self.levels.items():
            small = anchors[too_coarse(anchors, stride, self.strides[0], _MIN_ANCHOR_CELLS)]
            if sizes := ", ".join(f"{w:.12g}x{h:.12g}" for w, h in small):
                found.append(
                    f"stride {stride} is too coarse for {sizes}. Anchors under two cells across "
                    "can train worse than the stock ones."
                )
        for stride in self.strides[len(self.levels) :]:
            found.append(f"there is no anchor left for stride {stride}, and every level needs one.")
        if any(side % self.strides[-1] for side in self.input_size):
            found.append(
                f"trainers need a {argument('size')} that is a multiple of the stride, "
                f"{self.strides[-1]}."
            )
        return found


def fit_dataset(
    boxes: Boxes,
    k: int | range,
    *,
    size: Size,
    resize: Resize,
    strides: Sequence[int],
    method: Method,
    objective: ObjectiveName,
    seed: int,
    prove: bool,
) -> DatasetFit:
    """For a range of k, `fit` is the one past which more anchors stop paying."""
    wh_px, curve = boxes.wh_at(size, resize), None
    if isinstance(k, range):
        curve = sweep(
            wh_px,
            k,
            image_index=boxes.image_index,
            method=method,
            objective=objective,
            seed=seed,
            rounded=True,
        )
        result = curve.enough
    else:
        result = fit(wh_px, k, method=method, objective=objective, seed=seed, rounded=True)
    return DatasetFit(
        fit=result,
        sweep=curve,
        upper_bound=upper_bound(wh_px, len(result.anchors)) if prove else None,
        boxes=boxes,
        wh_px=wh_px,
        input_size=size_wh(size),
        resize=resize,
        strides=tuple(sorted(set(strides))),
    )
