"""How much work a search does. The figures come from measuring score against time on real data."""

from __future__ import annotations

from dataclasses import dataclass

_ALL_BINS = 1 << 20


@dataclass(frozen=True)
class Stage:
    """`sets` sets of anchors climb on a summary of `sizes` sizes; each round adds as many tries.

    After each of the steps in `halved_after`, only the better half of the sets climbs on.
    """

    sizes: int
    sets: int
    rounds: int
    steps: int
    reach: float
    halved_after: tuple[int, ...] = ()


@dataclass(frozen=True)
class SearchBudget:
    """Stages on finer and finer summaries, scaled for nine anchors.

    Sets and sizes grow by up to `max_effort` times where many boxes share a bin.
    """

    stages: tuple[Stage, ...]
    polish: bool = False
    max_effort: float = 1


THOROUGH = SearchBudget(
    (
        Stage(sizes=300, sets=14, rounds=1, steps=8, reach=0.35, halved_after=(4,)),
        Stage(sizes=800, sets=7, rounds=2, steps=10, reach=0.2, halved_after=(4, 7)),
        Stage(sizes=2200, sets=3, rounds=0, steps=12, reach=0.05, halved_after=(4, 8)),
    ),
    polish=True,
    max_effort=2.5,
)
# Enough when the best set of k - 1 anchors is the start.
ONWARD = SearchBudget(
    (
        Stage(sizes=350, sets=14, rounds=1, steps=8, reach=0.35),
        Stage(sizes=1600, sets=3, rounds=0, steps=12, reach=0.15),
        Stage(sizes=_ALL_BINS, sets=1, rounds=0, steps=8, reach=0.02),
    )
)
# Enough for estimates, and for a few anchors on a smooth cloud of boxes.
ROUGH = SearchBudget((Stage(sizes=400, sets=4, rounds=0, steps=12, reach=0.3),))
