"""A generator's tunable numbers as one vector of logarithms, whatever the framework."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from anchorkit.detector import Generator
from anchorkit.detector.anchors import consecutive_masks
from anchorkit.geometry.arrays import Floats, Ints

_MIN_ELONGATION, _MAX_RATIO = 1.25, 30
_MIN_SIDE_PX = 2
_MAX_ANCHORS_PER_CELL = 18
_MAX_GROWTH = 1.25


class GeneratorSpace:
    """The anchors' sides are linear in the vector, so any generator can be searched in one way.

    Attributes:
        start: The vector of `generator` itself.
        matrix: (K, 2, P) the change in the logarithm of each side, for each item of the vector.
        overlap_matrix: (levels - 1, P) the same for `overlaps`.
        groups: (G, P) which items belong to each list of sizes or of ratios.
    """

    def __init__(self, generator: Generator, input_px: int) -> None:
        self.generator, self._parts, self._input_px = generator, generator.tunable(), input_px
        self.values = np.concatenate([part.values.ravel() for part in self._parts])
        self._ends = np.cumsum([part.values.size for part in self._parts])
        self.start = np.log(self.values)
        self._log_wh = self._exact_log_wh(self.values)
        changed = self.values * np.exp(np.eye(len(self.values)))
        self.matrix = np.stack([self._exact_log_wh(x) - self._log_wh for x in changed], -1).round(9)
        largest_px = max(input_px, np.exp(self._log_wh.mean(axis=1).max()))
        self._log_max_size = np.log(_MAX_GROWTH * largest_px)
        log_size, masks = self._log_wh.mean(axis=1), consecutive_masks(generator.counts)
        largest = [max(mask, key=log_size.__getitem__) for mask in masks[:-1]]
        smallest = [min(mask, key=log_size.__getitem__) for mask in masks[1:]]
        self._room = (log_size[smallest] - log_size[largest]).clip(0)
        self.overlap_matrix = (self.matrix[largest] - self.matrix[smallest]).mean(axis=1)
        kinds = np.repeat([part.kind for part in self._parts], np.diff(self._ends, prepend=0))
        limit = np.where(kinds == "size", np.inf, np.log(_MAX_RATIO).clip(np.abs(self.start)))
        is_elongation = kinds == "elongation"
        least = np.minimum(np.log(_MIN_ELONGATION), np.abs(self.start))
        self._low = np.where(is_elongation & (self.start >= 0), least, -limit)
        self._high = np.where(is_elongation & (self.start < 0), -least, limit)
        self._orders = list(self._ranked_groups())
        self._ramps = [np.arange(len(x)) * np.diff(self.start[x]).min() / 2 for x in self._orders]
        places = np.arange(len(self.values))
        self.groups = np.reshape([np.isin(places, x) for x in self._orders], (-1, len(places)))

    def generator_of(self, values: Floats) -> Generator:
        """`values` are the numbers themselves, not their logarithms."""
        pieces = zip(np.split(values, self._ends[:-1]), self._parts, strict=True)
        return self.generator.with_values([x.reshape(part.values.shape) for x, part in pieces])

    def exact_wh(self, vector: Floats) -> Floats:
        return np.exp(self._log_wh + np.inner(vector - self.start, self.matrix))

    def nearest(self, anchor_wh: Floats) -> Floats:
        """The vector whose anchors come closest to (K, 2) sizes."""
        change = (np.log(anchor_wh) - self._log_wh).ravel()
        matrix = self.matrix.reshape(len(change), -1)
        return self.allowed(self.start + np.linalg.lstsq(matrix, change, rcond=None)[0])

    def allowed(self, vector: Floats) -> Floats:
        """Within the limits, and in the old order, so that pretrained heads keep their meaning.

        Neighbours stay half as far apart as the nearest two were, so that none become twins.
        """
        vector = np.minimum(np.maximum(vector, self._low), self._high)
        for rising, ramp in zip(self._orders, self._ramps, strict=True):
            spare = np.sort(vector[..., rising]) - ramp
            vector[..., rising] = np.maximum.accumulate(spare, axis=-1) + ramp
        return vector

    def excess(self, anchor_wh: Floats) -> Floats:
        """(K, 2) the logarithm by which an anchor is too large, or, negative, a side too short."""
        log_wh = np.log(anchor_wh)
        too_large = np.maximum(log_wh.mean(axis=-1, keepdims=True) - self._log_max_size, 0)
        return too_large + np.minimum(log_wh - np.log(_MIN_SIDE_PX), 0)

    def overlaps(self, vector: Floats) -> Floats:
        """(levels - 1,) the logarithm by which a level's sizes newly reach into the next one's."""
        return np.maximum(np.inner(vector - self.start, self.overlap_matrix) - self._room, 0)

    def other_counts(self, change: int) -> Iterator[GeneratorSpace]:
        """The spaces with one size or ratio more, or fewer."""
        for i, part in enumerate(self._parts):
            count = part.values.shape[-1]
            if part.has_free_count and count and count + change:
                values = [each.values for each in self._parts]
                values[i] = np.apply_along_axis(_respaced, -1, part.values, count + change)
                generator = self.generator.with_values(values)
                if change < 0 or max(generator.counts) <= _MAX_ANCHORS_PER_CELL:
                    yield GeneratorSpace(generator, self._input_px)

    def _exact_log_wh(self, values: Floats) -> Floats:
        return np.log(np.vstack(self.generator_of(values).exact_wh()))

    def _ranked_groups(self) -> Iterator[Ints]:
        """Sizes keep their order across the levels too, so that each size has one level."""
        for part, end in zip(self._parts, self._ends, strict=True):
            places = np.arange(end - part.values.size, end).reshape(part.values.shape)
            for group in [places.ravel()] if part.kind == "size" else np.atleast_2d(places):
                if len(group) > 1:
                    yield group[self.start[group].argsort(kind="stable")]


def _respaced(values: Floats, count: int) -> Floats:
    """`count` rising values over about the range of `values`."""
    logs = np.log(values)
    middle, half = logs.mean(), max(np.ptp(logs) / 2, 0.15)
    return np.exp(middle + half * np.linspace(-1, 1, count) * (count > 1)).round(3)
