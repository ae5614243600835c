"""How much work a search does. The figures come from measuring score against time on real data."""

from __future__ import annotations

from dataclasses import dataclass

_ALL_BINS = 1 << 20


@dataclass(frozen=True)
class Stage:
    """`sets` sets of anchors climb on a summary of `sizes` sizes; each round adds as many tries."""

    sizes: int
    sets: int
    rounds: int
    steps: int
    reach: float


@dataclass(frozen=True)
class SearchBudget:
    """Stages on finer and finer summaries, scaled for nine anchors."""

    stages: tuple[Stage, ...]
    polish: bool = False


THOROUGH = SearchBudget(
    (
        Stage(sizes=350, sets=28, rounds=2, steps=9, reach=0.35),
        Stage(sizes=1200, sets=12, rounds=2, steps=10, reach=0.2),
        Stage(sizes=3000, sets=4, rounds=0, steps=14, reach=0.06),
        Stage(sizes=_ALL_BINS, sets=1, rounds=0, steps=12, reach=0.02),
    ),
    polish=True,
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
