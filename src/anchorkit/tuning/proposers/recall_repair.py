"""Keeps rare sizes matched, where anchors reach only so far.

A fit serves the majority. A few very large, small or thin boxes cost it almost nothing, and would
be left out of reach, where they are never trained or detected. So would sizes that the dataset
happens to lack. This moves anchors until those are matched, and places the anchors of idle levels.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import starmap

import numpy as np

from anchorkit.detector import AnchorList, Detector, Level
from anchorkit.detector.anchors import split_by_level
from anchorkit.geometry.arrays import Bools, Floats, Ints
from anchorkit.geometry.boxes import by_area, shape_iou
from anchorkit.trial.sampling import Sample
from anchorkit.tuning.proposers.options import MIN_SIDE_PX, ProposalOptions

# The trainer measures BPR after scaling each image at random, so stay well above its limit.
RECALL_MARGIN = 0.005

# A size is worth the share of future boxes that may have it, if the old anchors match it. These
# are the worth of one that a labelled box has, and the factor for one that they do not match.
_KNOWN_BOX, _NEW_MATCH = 1.0, 0.005
# A move must win this much for each unit of its cost.
_MIN_MERIT = 5e-5
_MAX_MOVES = 30
_SIDE_RATIO = 1.06
# A batch is 16 mosaics, and each shows about as many boxes as four of the sample's crops.
_CROPS_PER_BATCH = 64
_IDLE_ASPECT = 8
# An idle anchor may be e times longer, if that spares this share of the batches a stray positive.
_LONG_SIDE_COST = 0.2
_MIN_CELLS = 2

_CELL_RATIO = 1.07
_MAX_CELLS = 160
_HAIR = 1 + 1e-9


class RecallRepair:
    def __init__(
        self,
        detector: Detector[AnchorList],
        reach: float,
        sample: Sample,
        labelled_wh_px: Floats,
        options: ProposalOptions,
        *,
        keeps_old: bool = True,
    ) -> None:
        """Without `keeps_old`, a box that the old anchors matched is worth no more than another."""
        old = options.baseline or detector.anchors
        old_wh = old.wh_px[old.used]
        self._finest = detector.strides[0]
        # Up to here, no decoded side can exceed the input, which the centres span anyway.
        self._harmless_px = max(detector.input_size) / reach
        largest_wh = np.maximum([side.max() for side in labelled_wh_px.T], detector.input_size)
        self._grid = grid = SizeGrid(largest_wh, old_wh, reach)
        count = int(np.log(options.max_side_px) / np.log(_SIDE_RATIO)) + 2
        sides = np.geomspace(MIN_SIDE_PX, options.max_side_px, count)
        self._sides = np.unique(options.rounded(np.append(sides, old_wh[:32])))

        self._seen = grid.histogram(sample.wh_px, sample.shares)
        self._per_batch = (
            _CROPS_PER_BATCH * len(sample) / np.count_nonzero(np.bincount(sample.view))
        )
        counts = grid.histogram(labelled_wh_px)
        self._was_covered = grid.covered(old_wh).any(axis=0)
        self._known = self._was_covered & (counts + self._seen > 0)
        # Unseen boxes lie near seen ones. Few images show less of the range.
        unseen = grid.blurred(counts / len(labelled_wh_px), 0.1 + 1 / sample.n_images**0.5)
        self._worth = np.where(self._was_covered, unseen, _NEW_MATCH * self._seen)
        self._worth += _KNOWN_BOX * self._known
        if not keeps_old:
            self._worth = self._seen
        recall = options.trainer.refit_recall
        self._max_missed = 1 if recall is None else 1 - recall - RECALL_MARGIN
        # Anchors are not spent on boxes that the trainer drops.
        self._trained = grid.histogram(sample.labelled_wh_px, sample.shares)

    def idle_level(self, stride: int, count: int, others: Sequence[Level]) -> Level:
        """Anchors that match almost no box, for a level that is finer or coarser than `others`.

        Few positives are worse than none, because the loss is a mean per level. Of the anchors
        that are out of the way, it takes those that cover sizes which the others miss. It avoids
        long sides, which make the steps of an int8 export larger.
        """
        grid, sides = self._grid, self._sides
        area, aspect = sides[:, None] * sides, np.abs(np.log(sides[:, None] / sides))
        # Trainers reverse the levels if the area of their anchors does not rise with the stride.
        if stride < others[0].stride:
            is_ordered = area <= others[0].areas.min()
        else:
            is_ordered = area >= others[-1].areas.max()
        n_positives = self._per_batch * grid.totals(grid.blurred(self._seen, 0.1), sides, sides)
        excess = np.log(np.maximum(sides[:, None], sides) / self._harmless_px).clip(0)
        cost = 1 - np.exp(-n_positives) + _LONG_SIDE_COST * excess + 1e-4 * aspect
        cost += (
            10 * ~is_ordered
            + 5 * (area < self._min_area(stride, 1))
            + (aspect > np.log(_IDLE_ASPECT))
        )

        # A size that the old anchors matched counts a little, however far it is from the boxes.
        worth = 200 * self._worth.clip(0, 1e-4) + 0.02 * self._was_covered / self._was_covered.size
        worth *= ~grid.covered(np.vstack([level.anchors for level in others])).any(axis=0)
        anchors = []
        for _ in range(count):
            best = np.argmax(grid.totals(worth, sides, sides).clip(0, 0.1) - cost)
            anchors.append(sides[list(np.unravel_index(best, cost.shape))])
            worth *= ~grid.covered(anchors[-1][None])[0]
        return Level(stride, by_area(np.array(anchors)))

    def repaired(self, levels: Sequence[Level], idle: Sequence[int]) -> tuple[Level, ...]:
        """`levels`, with anchors moved for as long as that is worth it.

        The anchors of the strides in `idle` stay where they are.
        """
        listed = AnchorList.from_levels(levels)
        anchor_wh, strides = listed.wh_px, np.repeat(listed.strides, listed.counts)
        movable = np.flatnonzero(~np.isin(strides, idle)).tolist()
        # It costs more to move an anchor that is the best one for many boxes.
        nearest = self._iou(anchor_wh).argmax(axis=0)
        costs = 0.1 + np.bincount(nearest, self._seen[self._seen > 0], len(anchor_wh))
        covered = self._grid.covered(anchor_wh)
        for _ in range(_MAX_MOVES):
            n_covering = covered.sum(axis=0, dtype=np.int16)
            worth, is_missed = self._worth, n_covering == 0
            if self._trained[is_missed].sum() > self._max_missed:
                worth = worth + self._trained
            if worth[is_missed].sum() < _MIN_MERIT * 0.1:
                break
            moves = {
                i: self._best_move(anchor_wh[i], strides[i], worth * (n_covering == covered[i]))
                for i in movable
            }
            i = max(moves, key=lambda i: moves[i][0] / costs[i])
            if moves[i][0] / costs[i] < _MIN_MERIT:
                break
            anchor_wh[i] = moves[i][1]
            covered[i] = self._grid.covered(anchor_wh[i, None])[0]
        parts = split_by_level(anchor_wh, listed.counts)
        return tuple(map(Level, listed.strides, map(by_area, parts)))

    def covers_known_boxes(self, anchors: AnchorList) -> bool:
        covered = self._grid.covered(anchors.wh_px[anchors.used])
        return bool(covered[:, self._known].any(axis=0).all())

    def missed_share(self, anchors: AnchorList) -> float:
        return float(self._seen[~self._grid.covered(anchors.wh_px[anchors.used]).any(axis=0)].sum())

    def stray_batches(self, level: Level) -> float:
        """The share of the batches in which `level` has a positive."""
        share = self._seen[self._grid.covered(level.anchors).any(axis=0)].sum()
        return float(1 - np.exp(-self._per_batch * share))

    def mean_iou(self, levels: Sequence[Level]) -> float:
        anchor_wh = np.vstack([level.anchors for level in levels])
        return float(self._iou(anchor_wh).max(axis=0) @ self._seen[self._seen > 0])

    def _iou(self, anchor_wh: Floats) -> Floats:
        """(K, cells) for the cells that hold boxes after augmentation."""
        return shape_iou(anchor_wh[:, None], self._grid.centres(self._seen > 0))

    def _best_move(self, anchor_wh: Floats, stride: int, worth: Floats) -> tuple[float, Floats]:
        """The move that wins most for its length. `worth` is of cells that no other anchor has."""
        widths, heights = (np.append(self._sides, side) for side in anchor_wh)
        totals = self._grid.totals(worth, widths, heights)
        length_w, length_h = np.abs(np.log([widths, heights] / anchor_wh[:, None]))
        merit = (totals - totals[-1, -1]) / (length_w[:, None] + 0.3 + length_h)
        merit *= widths[:, None] * heights >= self._min_area(stride, _MIN_CELLS)
        x, y = np.unravel_index(merit.argmax(), merit.shape)
        return float(merit[x, y]), np.array([widths[x], heights[y]])

    def _min_area(self, stride: int, cells: float) -> float:
        """Small anchors would bring small boxes to a coarse grid."""
        return (cells * stride) ** 2 if stride > self._finest else 0


class SizeGrid:
    """Box sizes as tables of small cells, (widths, heights).

    An anchor matches a rectangle of sizes: each side within `reach` times its own. So sums over
    rectangles tell what thousands of candidate anchors would match, without a pass over the boxes.

    An anchor *covers* a cell if it matches every size in it.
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
