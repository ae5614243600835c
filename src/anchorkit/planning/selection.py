"""Chooses among variants: the one to recommend, and the few that are worth showing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice

from anchorkit.planning.accuracy import likely_range
from anchorkit.planning.variants import TILE_INPUT_PX, Variant, Variants
from anchorkit.trial.limits import MAX_HELD_BACK

# Twice the effort must raise the accuracy by this share of itself.
_WORTH_OF_DOUBLING = 0.09
# The present size stays unless another is better by this much, and so do the present levels.
_WORTH_OF_CHANGING = 0.01
WORTHWHILE_COST = 2 ** (-_WORTH_OF_CHANGING / _WORTH_OF_DOUBLING)
"""Fewer levels that lose nothing are recommended at this share of the cost, or less."""
# Below this the estimate is least sure, and even large objects lost much. Only a budget goes there.
_MIN_LONG_SIDE_PX = 224
# Other levels are tried at this many of the best sizes.
_SIZES_FOR_LEVELS = 6
_COST_STEPS = (0.25, 0.5, 2.0)
_CLEARLY_MORE = 1.02


def recommended(variants: Variants, budget: float = math.inf) -> Variant | None:
    """The variant from which the rule itself advises no change. None if the budget allows none."""
    present = now = variants.present
    # Each step gains in worth, or gets inside the limits, so this ends.
    while (advised := _step(variants, now, budget)) and advised != now:
        now = advised
    may_stay = present.cost <= budget and variants.is_accepted(present)
    is_wasted = now.cost > present.cost and not _is_clear_gain(now, present)
    return present if may_stay and is_wasted else advised


def _step(variants: Variants, now: Variant, budget: float) -> Variant | None:
    sized = _ranked(each for each in variants.of_input(now.strides) if each.cost <= budget)
    within = [each for each in sized if each.lost <= MAX_HELD_BACK] or sized
    others = (other for each in within[:_SIZES_FOR_LEVELS] for other in variants.of_levels(each))
    found = [*sized, *(each for each in others if each.cost <= budget)]
    return choice(found, now, budget, variants.is_accepted, _is_clear_gain)


def choice(
    found: Sequence[Variant],
    now: Variant,
    budget: float,
    is_accepted: Callable[[Variant], bool],
    is_clear_gain: Callable[[Variant, Variant], bool],
) -> Variant | None:
    """The best of `found`, if it is worth the change from `now`. All must be within the budget."""

    def best_of(variants: Iterable[Variant]) -> Variant | None:
        ranked = _ranked(variants, now)
        no_worse = (each for each in ranked if each.lost <= now.lost + MAX_HELD_BACK)
        return next(chain(filter(is_accepted, ranked), no_worse, ranked), None)

    # To lose some padding is no change: it needs no other training size.
    size = now.long_side_px, now.strides, now.tiling
    alike = (
        each for each in (now, *found) if (each.long_side_px, each.strides, each.tiling) == size
    )
    stay = best_of(each for each in alike if each.cost <= min(now.cost, budget))
    best = best_of(found)
    if not (stay and best):
        return stay or best
    if is_accepted(best) != is_accepted(stay):
        return best if is_accepted(best) else stay
    is_better = worth(best) >= worth(stay) + _WORTH_OF_CHANGING
    return best if is_better and (best.cost <= stay.cost or is_clear_gain(best, stay)) else stay


def worth(variant: Variant) -> float:
    price = _WORTH_OF_DOUBLING * math.log2(variant.effort) + variant.doubt
    return round(math.log(variant.kept) - price, 9)


def _ranked(variants: Iterable[Variant], now: Variant | None = None) -> list[Variant]:
    def rank(each: Variant) -> tuple[bool, float]:
        changes_levels = now is not None and each.strides != now.strides
        is_trusted = each.long_side_px >= _MIN_LONG_SIDE_PX
        return is_trusted, worth(each) - _WORTH_OF_CHANGING * changes_levels

    return sorted(variants, key=rank, reverse=True)


def _is_clear_gain(new: Variant, old: Variant) -> bool:
    return change_range(new, old)[0] > 1


def change_range(new: Variant, old: Variant) -> tuple[float, float]:
    """The estimated mAP of `new`, where that of `old` is 1."""
    if math.isclose(new.kept, old.kept, rel_tol=1e-6) and new.strides == old.strides:
        return 1.0, 1.0
    return likely_range(new.kept / old.kept, adds_tiles=bool(new.tiling and not old.tiling))


def front(variants: Iterable[Variant]) -> list[Variant]:
    """By rising cost, each more accurate than all that are cheaper."""
    found: list[Variant] = []
    for variant in sorted(variants, key=lambda each: (each.cost, -each.kept)):
        if not found or variant.kept > found[-1].kept:
            found.append(variant)
    return found


def worth_showing(variants: Variants, chosen: Variant, budget: float) -> list[Variant]:
    """`chosen`, steps of cost round it, the present input, and tiles where they would help."""
    present, shown = variants.present, [chosen]
    sized = [each for each in variants.of_input(present.strides) if each.cost <= budget]
    efficient = front(each for each in sized if not each.tiling or chosen.tiling)
    for step in _COST_STEPS if efficient else ():
        nearest = nearest_in_cost(efficient, chosen.cost * step)
        is_apart = all(abs(math.log2(nearest.cost / each.cost)) > 0.4 for each in shown)
        if is_apart and (
            step < 1
            or (nearest.kept > chosen.kept * _CLEARLY_MORE and variants.is_accepted(nearest))
        ):
            shown.append(nearest)
    # The present input as it is, and as cheap as it can be without a loss.
    alike = [
        each for each in sized if each.long_side_px == present.long_side_px and not each.tiling
    ]
    cheaper = alike if variants.is_beyond_reach(present) else [*alike, *variants.of_levels(present)]
    as_good = [each for each in cheaper if each.kept >= present.kept * (1 - 1e-3)]
    shown += [present, *front(each for each in as_good if each.cost <= 1)[:1]]
    # P2 at the present size, if it gives clearly more than today and than its cost does without it.
    for each in (x for own in alike[:1] for x in variants.of_levels(own)):
        rivals = (other.kept for other in sized if other.cost <= each.cost)
        if each.kept > max(present.kept * _CLEARLY_MORE, *rivals, 0):
            shown.append(each)
    if not any(each.tiling for each in shown):
        shown += useful_tiles(variants, budget)
    return by_cost(each for each in shown if each.cost <= budget)


def useful_tiles(variants: Variants, budget: float) -> list[Variant]:
    """The best, if any helps. A board may take no larger input than it has."""
    present = variants.present
    tiled = variants.of_tiles(min(present.long_side_px, TILE_INPUT_PX), present.strides)
    useful = _ranked(x for x in tiled if x.cost <= budget and _is_clear_gain(x, present))
    return list(islice(filter(variants.is_accepted, useful), 1))


def nearest_in_cost(variants: Iterable[Variant], cost: float) -> Variant:
    return min(variants, key=lambda each: abs(math.log(each.cost / cost)))


def by_cost(variants: Iterable[Variant]) -> list[Variant]:
    return sorted(dict.fromkeys(variants), key=lambda each: (each.cost, len(each.strides)))
