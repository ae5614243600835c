"""Annotations in any format, read into one `Boxes`.

`reading` runs the steps. `discovery` finds the label files as `sources`, in the `trees` of folders
and `archives`. A module of `formats` turns their bytes into raw `rows`, with the help of `parsing`
and `fields`. Only `cleaning` decides what is repaired or dropped.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from anchorkit.datasets.formats import FORMATS

if TYPE_CHECKING:
    from anchorkit.datasets.boxes import Boxes
    from anchorkit.datasets.ground_truth import GroundTruth
    from anchorkit.datasets.quirks import LabelQuirk
    from anchorkit.datasets.reading import read_boxes, read_ground_truth
    from anchorkit.datasets.summary import Summary, summarise

__all__ = [
    "FORMATS",
    "Boxes",
    "GroundTruth",
    "LabelQuirk",
    "Summary",
    "read_boxes",
    "read_ground_truth",
    "summarise",
]

# Imported on first use, so that `--help` can list the formats without loading NumPy.
_HOME = {
    "Boxes": "boxes",
    "LabelQuirk": "quirks",
    "read_boxes": "reading",
    "GroundTruth": "ground_truth",
    "read_ground_truth": "reading",
    "Summary": "summary",
    "summarise": "summary",
}


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOME[name]}"), name)
