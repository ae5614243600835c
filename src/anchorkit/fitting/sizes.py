"""Box sizes with their weights, and the checks of a caller's arguments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.arrays import Floats, has_mask, real_array, whole_number

MAX_ANCHORS = 1024
# The search works in float32, which holds the area of any two sides in this range.
MIN_SIDE, MAX_SIDE = 1e-18, 1e18


@dataclass(frozen=True)
class Sizes:
    """`wh` is (n, 2) in any unit; `weights` (n,) says how many boxes each row represents."""

    wh: NDArray[Any]
    weights: NDArray[Any]

    def __len__(self) -> int:
        return len(self.wh)

    def __getitem__(self, rows: Any) -> Sizes:
        return Sizes(self.wh[rows], self.weights[rows])

    @staticmethod
    def joined(parts: Sequence[Sizes]) -> Sizes:
        return Sizes(np.vstack([p.wh for p in parts]), np.hstack([p.weights for p in parts]))

    def chunks(self, rows: int, dtype: DTypeLike) -> Iterator[tuple[Floats, Floats]]:
        """Copies of (wh, float64 weights), so that no pass needs memory in proportion to n."""
        for start in range(0, len(self), rows):
            part = self[start : start + rows]
            # Column-major, because every formula reads w and h apart.
            yield np.asfortranarray(part.wh, dtype), part.weights.astype(np.float64)

    @cached_property
    def shares(self) -> Floats:
        """The weights as float32 fractions of their sum."""
        return (self.weights / self.weights.sum()).astype(np.float32)

    def distinct(self) -> Sizes:
        """Each size that has any weight, once, in an order that does not depend on the rows'."""
        parts = [_merged(Sizes(*chunk)) for chunk in self.chunks(1 << 20, np.float64)]
        return parts[0] if len(parts) == 1 else _merged(Sizes.joined(parts))


def _merged(sizes: Sizes) -> Sizes:
    # Three sorts of plain numbers are quicker than one of pairs.
    (widths, column), (heights, row) = (np.unique(side, return_inverse=True) for side in sizes.wh.T)
    pairs, pair_of = np.unique(column * len(heights) + row, return_inverse=True)
    totals = np.bincount(pair_of, sizes.weights)
    column, row = np.divmod(pairs[totals > 0], len(heights))
    return Sizes(np.array([widths[column], heights[row]]).T, totals[totals > 0].astype(np.float64))


def checked_sizes(wh: ArrayLike, weights: ArrayLike | None = None, name: str = "boxes") -> Sizes:
    """The rows that are not masked. Plain NumPy arrays of numbers are not copied."""
    if hasattr(wh, "wh_at"):
        raise AnchorkitError("expected an array of sizes; for a dataset pass boxes.wh_at(size)")
    sides = real_array(name, wh, masked=1)
    if sides.size == 0:
        raise AnchorkitError(f"there are no {name}")
    if sides.ndim != 2 or sides.shape[1] != 2:
        raise AnchorkitError(
            f"{name} have shape {sides.shape}; expected (n, 2): one row of width and height each"
        )
    expected = f"a positive, finite width and height ({MIN_SIDE:g} to {MAX_SIDE:g})"
    _require_range(sides, MIN_SIDE, MAX_SIDE, name, expected)
    sizes = Sizes(sides, _checked_weights(weights, len(sides)))[unmasked_rows(wh, weights)]
    if not len(sizes):
        raise AnchorkitError(f"all {name} are masked")
    if weights is not None and not sizes.weights.any():
        raise AnchorkitError("all weights are 0, so there are no boxes")
    return sizes


def unmasked_rows(*arrays: Any) -> Any:
    """An index of the rows that have no masked item in any of the arrays."""
    masks = [np.ma.getmaskarray(each) for each in arrays if has_mask(each)]
    return ~np.column_stack(masks).any(axis=1) if masks else slice(None)


def checked_count(k: object) -> int:
    return whole_number("k", k, 1, MAX_ANCHORS)


def checked_seed(seed: object) -> int:
    return whole_number("seed", seed, 0)


def _checked_weights(weights: ArrayLike | None, n_boxes: int) -> NDArray[Any]:
    if weights is None:
        return np.broadcast_to(1.0, n_boxes)
    counts = real_array("weights", weights, masked=0)
    if counts.shape != (n_boxes,):
        raise AnchorkitError(
            f"weights have shape {counts.shape}; expected one for each box, ({n_boxes},)"
        )
    _require_range(counts, 0, MAX_SIDE, "weights", "a finite weight of 0 or more")
    return counts


def _require_range(values: NDArray[Any], low: float, high: float, name: str, expected: str) -> None:
    # NaN fails both comparisons, and min and max need no array of flags as long as the input.
    if float(values.min()) >= low and float(values.max()) <= high:
        return
    bad = ~((values >= np.array([low])) & (values <= np.array([high])))
    row = int(np.argmax(bad)) // (values.size // len(values))
    raise AnchorkitError(f"row {row} of the {name} is {values[row].tolist()}; expected {expected}")
