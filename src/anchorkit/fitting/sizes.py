"""Box sizes with their weights: the checks of a caller's arguments, and summaries of bounded size.

A summary replaces boxes of similar size by their mean. `binned` is one cheap pass over the boxes;
`coarsened` works on its result and is more exact where few sizes represent many boxes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.arrays import Floats, Ints, has_mask, real_array, whole_number

MAX_ANCHORS = 1024
# The search works in float32, which holds the area of any two sides in this range.
MIN_SIDE, MAX_SIDE = 1e-18, 1e18

_CHUNK_ROWS = 1 << 18
_GRID_CELLS = 1 << 16
# The bits of a positive float32 rise almost as its logarithm does. Dropping the last 11 leaves
# 4,096 ticks for each doubling.
_TICK_SHIFT = 11
# A cell with less variance than this holds one size.
_ROUNDING_VARIANCE = 1e-10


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


def binned(sizes: Sizes) -> Sizes:
    """The occupied cells of a grid on log(w), log(h).

    The grid is denser where the boxes are, so it resolves a tight cluster as well as a wide one.
    The order of the boxes does not matter: a cell adds up float32 values of similar size in
    float64, which is exact.
    """
    first, last = _ticks(np.array([sizes.wh.min(), sizes.wh.max()], np.float32))
    tick_weights = np.zeros((2, last - first + 1))
    for wh, weights in sizes.chunks(_CHUNK_ROWS, np.float32):
        for total, ticks in zip(tick_weights, _ticks(wh.T) - first, strict=True):
            total += np.bincount(ticks, weights, len(total))
    column_of, row_of = _grid_lines(tick_weights)
    rows = row_of.max() + 1

    n_cells = (column_of.max() + 1) * rows
    sums = np.zeros((3, n_cells))
    for wh, weights in sizes.chunks(_CHUNK_ROWS, np.float32):
        w_ticks, h_ticks = _ticks(wh.T) - first
        cell = column_of.take(w_ticks) * rows + row_of.take(h_ticks)
        for total, column in zip(sums, (weights, *(wh.T * weights)), strict=True):
            total += np.bincount(cell, column, len(total))
    return _means(sums.take(np.flatnonzero(sums[0] > 0), axis=1))


def coarsened(sizes: Sizes, counts: Sequence[int]) -> list[Sizes]:
    """One summary for each of the rising `counts`, or `sizes` itself where it is hardly longer."""
    fewer = [count for count in counts if 1.5 * count < len(sizes)]
    summaries = [cell_means(sizes, cell) for cell in partitions(sizes, fewer)]
    return summaries + [sizes] * (len(counts) - len(fewer))


def partitions(sizes: Sizes, counts: Sequence[int]) -> Iterator[Ints]:
    """For each of the rising `counts`, the cell of each size among at most that many cells.

    Starting from one cell, those with the largest error are halved. Unlike a grid's cells, these
    do not line up, so they add no false ridges to the score.
    """
    log_wh = np.log(sizes.wh.T, dtype=np.float64)
    moments = (sizes.weights, *(log_wh * sizes.weights), *(log_wh**2 * sizes.weights))
    cell, n_cells = np.zeros(len(sizes), np.intp), 1
    for count in counts:
        while n_cells < count:
            sums = _cell_sums(cell, moments, n_cells)
            mean = sums[1:3] / sums[0]
            variance = sums[3:] / sums[0] - mean**2
            spread = variance.max(axis=0)
            divisible = spread > _ROUNDING_VARIANCE
            n_halved = min(count - n_cells, 1 + n_cells * 2 // 3, int(divisible.sum()))
            if not n_halved:
                break
            halved = np.argsort(-spread * sums[0] ** 2 * divisible, kind="stable")[:n_halved]
            upper_half = np.arange(n_cells)
            upper_half[halved] = n_cells + np.arange(n_halved)
            is_wide = variance[0] >= variance[1]
            cut = np.where([is_wide, ~is_wide], mean, np.inf)
            above = (log_wh[0] > cut[0].take(cell)) | (log_wh[1] > cut[1].take(cell))
            cell = np.where(above, upper_half.take(cell), cell)
            n_cells += n_halved
        yield cell


def cell_means(sizes: Sizes, cell: Ints) -> Sizes:
    return _means(_cell_sums(cell, (sizes.weights, *(sizes.wh.T * sizes.weights)), 0))


def _ticks(sides: Floats) -> Ints:
    return (sides.view(np.int32) >> _TICK_SHIFT).astype(np.intp)


def _grid_lines(tick_weights: Floats) -> Ints:
    """For each axis, the column or row of each tick.

    Lines are spaced by the square root of the density, which has the least mean absolute error.
    """
    occupied, places = [], []
    for weights in tick_weights:
        ticks = np.flatnonzero(weights > 0)
        share = weights[ticks] / weights.sum()
        gaps = np.sqrt(np.diff(ticks) * np.sqrt(share[:-1] * share[1:]))
        occupied.append(ticks)
        places.append(np.concatenate([[0], np.cumsum(gaps)]))
    width, height = places[0][-1], places[1][-1]
    # Cells are square on the stretched axes, unless one axis is shorter than a cell.
    side = max(np.sqrt(width * height / _GRID_CELLS), max(width, height, 1e-9) / _GRID_CELLS)
    lines = np.zeros(tick_weights.shape, np.intp)
    for line, ticks, place in zip(lines, occupied, places, strict=True):
        line[ticks] = place / side
    return lines


def _cell_sums(cell: Ints, columns: Sequence[Floats], n_cells: int) -> Floats:
    return np.array([np.bincount(cell, column, n_cells) for column in columns])


def _means(sums: Floats) -> Sizes:
    """From rows of total weight, weighted w and weighted h, to column-major float32 sizes."""
    return Sizes((sums[1:] / sums[0]).astype(np.float32).T, sums[0])
