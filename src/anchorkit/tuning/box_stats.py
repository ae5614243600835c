"""Figures about single boxes: their means by class and by size, and the worst-served boxes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from anchorkit.datasets import Boxes
from anchorkit.detector.anchors import level_name
from anchorkit.geometry.arrays import Floats, Ints
from anchorkit.trial.sampling import size_px

_WORST_BOXES = 15
_EDGES_PX = (8, 16, 32, 64, 128, 256)
_SIZE_NAMES = (
    f"under {_EDGES_PX[0]} px",
    *(f"{low}-{high} px" for low, high in pairwise(_EDGES_PX)),
    f"{_EDGES_PX[-1]}+ px",
)

Measure: TypeAlias = tuple[Ints | slice, NDArray[Any], Floats | None]
"""Which boxes were measured, a value for each, and their weights unless they are all 1."""


@dataclass(frozen=True)
class Group:
    """`means` has the mean of each measure; None where none of the group's boxes was measured."""

    name: str
    boxes: int
    means: dict[str, float | None]


@dataclass(frozen=True)
class Breakdown:
    """Groups that have boxes: classes by falling count, sizes from small to large.

    Under an assigner by IoU, `by_level` groups the boxes by the level of their best anchor.
    """

    by_class: tuple[Group, ...]
    by_size: tuple[Group, ...]
    by_level: tuple[Group, ...] | None = None

    def worst_classes(self, count: int) -> list[Group]:
        return sorted(self.by_class, key=_how_well_served)[:count]


@dataclass(frozen=True)
class ServedBox:
    row: int
    image: str
    class_name: str
    wh_px: Floats
    iou: float


def worst_boxes(boxes: Boxes, wh_px: Floats, iou: Floats) -> list[ServedBox]:
    """The boxes with the lowest `iou`, worst first."""
    count = min(_WORST_BOXES, len(iou))
    rows = np.argpartition(iou, count - 1)[:count]
    return [
        ServedBox(
            int(row),
            boxes.image_names[boxes.image_index[row]],
            boxes.class_names[boxes.class_id[row]],
            wh_px[row],
            float(iou[row]),
        )
        for row in rows[np.argsort(iou[rows], kind="stable")]
    ]


def break_down(
    boxes: Boxes,
    wh_px: Floats,
    measures: Mapping[str, Measure],
    level: Ints | None = None,
    strides: Sequence[int] = (),
) -> Breakdown:
    by_class = _groups(boxes.class_id, boxes.class_names, measures)
    by_size = _groups(np.digitize(size_px(wh_px), _EDGES_PX), _SIZE_NAMES, measures)
    return Breakdown(
        tuple(sorted(by_class, key=lambda group: -group.boxes)),
        tuple(by_size),
        None if level is None else tuple(_groups(level, list(map(level_name, strides)), measures)),
    )


def _how_well_served(group: Group) -> tuple[float, float]:
    shares = (share or 0 for name, share in group.means.items() if name != "mean_iou")
    return -sum(shares), group.means["mean_iou"] or 0


def _groups(group: Ints, names: Sequence[str], measures: Mapping[str, Measure]) -> list[Group]:
    sums = {}
    for key, (rows, values, weights) in measures.items():
        terms = (values, None) if weights is None else (values * weights, weights)
        sums[key] = [np.bincount(group[rows], term, len(names)).tolist() for term in terms]
    return [
        Group(names[i], count, {k: s[i] / n[i] if n[i] else None for k, (s, n) in sums.items()})
        for i, count in enumerate(np.bincount(group).tolist())
        if count
    ]
