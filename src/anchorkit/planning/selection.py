"""Chooses among variants: the one to recommend, and the few that are worth showing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from anchorkit.planning.variants import Variant

# Twice the cost must raise the accuracy by this share of itself.
_WORTH_OF_DOUBLING = 0.05
# The present variant stays unless another is better by this much.
_WORTH_OF_CHANGING = 0.01
# Below this the estimate is least sure, and even large objects lost much. Only a budget goes there.
_MIN_LONG_SIDE_PX = 224
_COST_STEPS = (0.25, 0.5, 2.0)
_CLEARLY_MORE = 1.02


def recommended(variants: Sequence[Variant], present: Variant) -> Variant:
    def worth(variant: Variant) -> float:
        bonus = _WORTH_OF_CHANGING * (variant == present)
        return math.log(variant.kept) - _WORTH_OF_DOUBLING * math.log2(variant.cost) + bonus

    trusted = [each for each in variants if is_trusted(each) or each == present]
    # Of equals, the one with fewer levels, though the layers may not tell how much that saves.
    return max(trusted or variants, key=lambda each: (round(worth(each), 9), -len(each.strides)))


def is_trusted(variant: Variant) -> bool:
    return variant.long_side_px >= _MIN_LONG_SIDE_PX


def front(variants: Iterable[Variant]) -> list[Variant]:
    """By rising cost, each more accurate than all that are cheaper."""
    found: list[Variant] = []
    for variant in sorted(variants, key=lambda each: (each.cost, -each.kept, len(each.strides))):
        if not found or variant.kept > found[-1].kept:
            found.append(variant)
    return found


def worth_showing(variants: Sequence[Variant], chosen: Variant, present: Variant) -> list[Variant]:
    """`chosen`, steps of cost round it, the present input, and tiles where they would help."""
    shown, efficient = [chosen], front(variants)
    for step in _COST_STEPS:
        nearest = min(efficient, key=lambda each: abs(math.log(each.cost / chosen.cost / step)))
        is_apart = all(abs(math.log2(nearest.cost / each.cost)) > 0.4 for each in shown)
        if is_apart and (step < 1 or nearest.kept > chosen.kept * _CLEARLY_MORE):
            shown.append(nearest)
    # The present input as it is, and as cheap as it can be without a loss.
    as_good = [each for each in variants if each.kept >= present.kept * (1 - 1e-3)]
    same_size = [
        each for each in as_good if (each.input_wh, each.tiling) == (present.input_wh, None)
    ]
    shown += [*front(same_size)[:1], *(each for each in same_size if each == present)]
    # Tiles cost more than a large input, but a board may take no large input.
    tiled = [each for each in variants if each.tiling and each.kept > 1.1 * present.kept]
    if tiled and not any(each.tiling for each in shown):
        shown.append(recommended(tiled, present))
    return sorted(dict.fromkeys(shown), key=lambda each: (each.cost, len(each.strides)))
