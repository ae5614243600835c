"""Box sizes as a table of small cells, for anchors that reach only so far.

Such an anchor matches a rectangle of sizes: each side within `reach` times its own. So sums over
rectangles tell what thousands of candidate anchors would match, without a pass over the boxes.
"""

from __future__ import annotations

from itertools import starmap

import numpy as np

from anchorkit.geometry.arrays import Bools, Floats, Ints

_CELL_RATIO = 1.07
_MAX_CELLS = 160
_HAIR = 1 + 1e-9


class SizeGrid:
    """Tables are (widths, heights). An anchor *covers* a cell if it matches every size in it.

    The limits of what `old_wh` match are edges of cells, so they cover exactly what they match.
    """

    def __init__(self, largest_wh: Floats, old_wh: Floats, reach: float) -> None:
        self.reach = reach
        self.edges = [
            _edges(largest, sides, reach)
            for largest, sides in zip(largest_wh, old_wh.T, strict=True)
        ]

    def histogram(self, wh: Floats, weights: Floats | None = None) -> Floats:
        x, y = starmap(np.searchsorted, zip(self.edges, wh.T, strict=True))
        n_x, n_y = (len(edges) - 1 for edges in self.edges)
        counts = np.bincount((x - 1) * n_y + y - 1, weights, n_x * n_y)
        return counts.reshape(n_x, n_y).astype(float)

    def covered(self, anchor_wh: Floats) -> Bools:
        """(K, widths, heights) for (K, 2) anchors."""
        inside = []
        for axis, edges in enumerate(self.edges):
            first, end = self._span(axis, anchor_wh[:, axis, None])
            cell = np.arange(len(edges) - 1)
            inside.append((first <= cell) & (cell < end))
        return inside[0][:, :, None] & inside[1][:, None, :]

    def totals(self, table: Floats, widths: Floats, heights: Floats) -> Floats:
        """The sum of `table` over the cells that each anchor (width, height) covers."""
        sums = np.zeros(np.add(table.shape, 1))
        sums[1:, 1:] = table.cumsum(0).cumsum(1)
        (x0, x1), (y0, y1) = self._span(0, widths), self._span(1, heights)
        strips = sums[x1] - sums[x0]
        return strips[:, y1] - strips[:, y0]

    def blurred(self, table: Floats, spread: float) -> Floats:
        """`table` with each cell's value shared out. Shares fall by e for each `spread` in log."""
        kernels = []
        for edges in self.edges:
            log_centres, widths = np.log(_centres(edges)), np.diff(edges) / edges[1:]
            kernel = np.exp(-np.abs(log_centres[:, None] - log_centres) / spread) * widths[:, None]
            kernels.append(kernel / kernel.sum(axis=0))
        return kernels[0] @ table @ kernels[1].T

    def centres(self, cells: Bools) -> Floats:
        """(n, 2) the sizes in the middle of `cells`."""
        indices = zip(self.edges, np.nonzero(cells), strict=True)
        return np.transpose([_centres(edges)[index] for edges, index in indices])

    def _span(self, axis: int, sides: Floats) -> tuple[Ints, Ints]:
        """The first cell that each side covers, and the one after the last."""
        first = np.searchsorted(self.edges[axis], sides / self.reach, "right")
        end = np.searchsorted(self.edges[axis], sides * self.reach) - 1
        first = np.minimum(first, len(self.edges[axis]) - 1)
        return first, np.maximum(end, first)


def _centres(edges: Floats) -> Floats:
    return (edges[1:] + edges[:-1]) / 2


def _edges(largest: float, old_sides: Floats, reach: float) -> Floats:
    low, high = min(_HAIR / reach, largest / 2), largest * _HAIR
    count = min(np.log(high / low) / np.log(_CELL_RATIO), _MAX_CELLS)
    # A side exactly at the limit does not match, so these edges lie just inside it.
    limits = np.unique([old_sides / reach * _HAIR, old_sides * reach / _HAIR])
    limits = limits[(low < limits) & (limits < high)]
    limits = limits[:: 1 + len(limits) // _MAX_CELLS]
    return np.unique([0, *np.geomspace(low, high, int(count) + 2), *limits])
