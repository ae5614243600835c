"""Gives each distinct text a number, as a dict would, but makes no string for a repeated one."""

from __future__ import annotations

import numpy as np

from anchorkit.datasets.parsing.cells import PADDING, Cells
from anchorkit.datasets.parsing.growing import with_room
from anchorkit.geometry.arrays import Bools, Ints

_LONGEST_KEY = len(PADDING)
_MASKS = np.tri(_LONGEST_KEY + 1, _LONGEST_KEY, -1, np.uint8) * np.uint8(255)
"""Row n keeps the first n bytes."""
_ODD = np.uint64(0x9E3779B97F4A7C15)
_FREE = -1
_FEW_KEYS = 500
_FEWEST_SLOTS = 2**15
"""Enough that few of a dataset's classes share a slot."""


class Vocabulary:
    """A hash table with linear probing, in which each step serves many cells.

    A key is the bytes of a text, filled up with zeros to whole 64-bit words.
    """

    def __init__(self) -> None:
        self.texts: list[str] = []
        """In the order in which they first came."""
        self._keys = np.zeros((0, 1), np.uint64)
        self._slots = np.empty(0, np.int32)
        self._n_in_slots = 0
        self._long_texts: dict[str, int] = {}

    def ids(self, cells: Cells) -> Ints:
        """The index of each cell's text in `texts`, which grows by the new ones."""
        keys = self._keys_of(cells)
        # The rows of an image tend to stand together, and only the first of them is looked up.
        is_head = np.ones(len(keys), bool)
        is_head[1:] = _differ(keys[1:], keys[:-1])
        heads = is_head.nonzero()[0]
        if 2 * len(heads) > len(keys):
            return self._look_up(keys, cells)
        ids = self._look_up(keys.take(heads, axis=0), cells[heads])
        return ids.repeat(np.concatenate([heads[1:], [len(keys)]]) - heads)

    def _look_up(self, keys: np.ndarray, cells: Cells) -> Ints:
        ids = self._find(keys)
        if len(unknown := (ids == _FREE).nonzero()[0]):
            keys = keys.take(unknown, axis=0)
            first = _first_equal(keys)
            is_first = first == np.arange(len(first))
            start, stop = len(self.texts), len(self.texts) + int(np.count_nonzero(is_first))
            ids[unknown] = start - 1 + is_first.cumsum()[first]
            self._keys = with_room(self._keys, stop)
            self._keys[start:stop] = keys.compress(is_first, axis=0)
            self.texts += cells[unknown[is_first]].texts()
        return ids

    def _keys_of(self, cells: Cells) -> np.ndarray:
        longest = int(cells.lengths.max(initial=0))
        extra_words = (min(longest, _LONGEST_KEY) + 7) // 8 - self._keys.shape[1]
        if extra_words > 0:
            zeros = np.zeros((len(self._keys), extra_words), np.uint64)
            self._keys = np.concatenate([self._keys, zeros], axis=1)
        width = 8 * self._keys.shape[1]
        keys = cells.windows(width)
        keys &= _MASKS[: width + 1, :width].take(cells.lengths, axis=0, mode="clip")
        words = keys.view(np.uint64)
        if longest > _LONGEST_KEY:
            # Such a text ends in a serial number, whose high bytes are not UTF-8.
            is_long, known = cells.lengths > _LONGEST_KEY, self._long_texts
            serials = [known.setdefault(text, len(known)) for text in cells[is_long].texts()]
            words[is_long, -1] = ~np.array(serials, np.uint64)
        return words

    def _find(self, keys: np.ndarray) -> Ints:
        """The id of each key, or `_FREE`."""
        if not self.texts:
            return np.full(len(keys), _FREE, np.int32)
        self._fill_slots()
        slots = _home(keys, len(self._slots))
        ids = found = self._slots.take(slots)
        at = np.arange(len(keys))
        while len(at):
            on = ((found != _FREE) & _differ(keys, self._keys.take(found, axis=0))).nonzero()[0]
            at, keys, slots = at[on], keys.take(on, axis=0), slots[on] + 1
            ids[at] = found = self._slots.take(slots, mode="wrap")
        return ids

    def _fill_slots(self) -> None:
        """Enters the new keys. That waits for the next block, which a small file does not have."""
        n = len(self.texts)
        if 4 * n > len(self._slots):
            n_slots = max(8 << n.bit_length(), _FEWEST_SLOTS)
            self._slots, self._n_in_slots = np.full(n_slots, _FREE, np.int32), 0
        ids = np.arange(self._n_in_slots, n)
        slots = _home(self._keys[self._n_in_slots : n], len(self._slots))
        while len(ids):
            is_free = self._slots.take(slots) == _FREE
            self._slots[slots[is_free]] = ids[is_free]
            lost = (self._slots.take(slots) != ids).nonzero()[0]
            ids, slots = ids[lost], (slots[lost] + 1) % len(self._slots)
        self._n_in_slots = n


def _home(keys: np.ndarray, n_slots: int) -> Ints:
    """The slot at which the search for each key starts."""
    return (_hashes(keys) >> np.uint64(65 - n_slots.bit_length())).view(np.int64)


def _hashes(keys: np.ndarray) -> np.ndarray:
    """Words of zeros at the end change nothing, so keys may be widened."""
    hashes = np.zeros(len(keys), np.uint64)
    for word in keys.T[::-1]:
        hashes ^= word
        hashes *= _ODD
        hashes ^= hashes >> np.uint64(32)
    return hashes * _ODD


def _differ(a: np.ndarray, b: np.ndarray) -> Bools:
    # NumPy is slow to reduce a short last axis.
    return np.logical_or.reduce(np.ascontiguousarray((a != b).T))


def _first_equal(keys: np.ndarray) -> Ints:
    """For each key, the index of the first that equals it."""
    if len(keys) > _FEW_KEYS and np.diff(np.sort(_hashes(keys))).all():
        return np.arange(len(keys))
    whole_keys = keys.view(f"V{keys.shape[1] * 8}").ravel().tolist()
    first_of: dict[bytes, int] = {}
    return np.fromiter(map(first_of.setdefault, whole_keys, range(len(keys))), np.intp, len(keys))
