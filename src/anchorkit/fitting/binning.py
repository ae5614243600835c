"""Summarises any number of boxes as a bounded number of weighted sizes.

Both steps replace boxes of similar size by their mean. `binned` is one cheap pass over the boxes;
`coarsened` works on its result and is more exact where few sizes represent many boxes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from anchorkit.fitting.sizes import Sizes
from anchorkit.geometry.arrays import Floats, Ints

_CHUNK_ROWS = 1 << 18
_GRID_CELLS = 1 << 16
# The bits of a positive float32 rise almost as its logarithm does. Dropping the last 11 leaves
# 4,096 ticks for each doubling.
_TICK_SHIFT = 11
# A cell with less variance than this holds one size.
_ROUNDING_VARIANCE = 1e-10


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
    # Few boxes, which make one chunk, number their own cells: quicker than clearing the whole grid.
    are_few = len(sizes) < n_cells // 2
    sums = np.zeros((3, len(sizes) if are_few else n_cells))
    for wh, weights in sizes.chunks(_CHUNK_ROWS, np.float32):
        w_ticks, h_ticks = _ticks(wh.T) - first
        cell = column_of.take(w_ticks) * rows + row_of.take(h_ticks)
        if are_few:
            _, cell = np.unique(cell, return_inverse=True)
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
