"""What holds a detector back on a dataset, whatever its anchors are."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from anchorkit.configs import Config
from anchorkit.detector import Detector
from anchorkit.errors import argument


@dataclass(frozen=True)
class Recommendation:
    """One piece of advice.

    Attributes:
        code: A stable snake_case name for its kind.
        text: The advice in plain sentences.
        detector: The variant that it recommends and that its figures were measured on, if any.
    """

    code: str
    text: str
    detector: Detector[Any] | None = field(default=None, repr=False)


def assumed_strides(config: Config) -> Iterator[Recommendation]:
    """Every figure depends on the strides, so a guess about them is shown with the verdict."""
    for sentence in config.assumptions:
        if argument("model_strides") in sentence:
            yield Recommendation("assumed_strides", sentence)
