"""Numbers as people and programs write them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from anchorkit.geometry.arrays import Bools, Floats

_GROUPED = r"-?[1-9]\d{0,2}(?:([,. \u00a0\u202f'])\d{3})(?:\1\d{3})*(?!\1)(?:[.,]\d+)?"
_TRUE = {"1", "1.0", "true", "yes"}


def numbers(values: Sequence[Any]) -> Floats:
    """One float for each text or number; NaN for what is neither."""
    try:
        return np.fromiter(map(float, values), np.float64, len(values))
    except (TypeError, ValueError, OverflowError):
        return np.fromiter(map(number, values), np.float64, len(values))


def columns(*values: Sequence[Any]) -> Floats:
    """(len(values), n) floats."""
    return np.array([numbers(column) for column in values])


def number(value: Any) -> float:
    """A lone comma is a decimal mark. Marks between thousands are understood if unambiguous."""
    if isinstance(value, str) and ("," in value or not value.isascii() or " " in value):
        value = value.strip().replace("\u2212", "-")
        if not value.replace(",", "", 1).lstrip("-").isdigit():
            grouped = re.fullmatch(_GROUPED, value)
            value = value.replace(grouped[1], "") if grouped else value
        value = value.replace(",", ".")
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def flags(values: Sequence[Any]) -> Bools:
    """True for 1, "1", "true" and the like; False for anything else, or nothing."""
    try:
        truth = {value: str(value).strip().lower() in _TRUE for value in set(values)}
    except TypeError:  # a JSON list or object, where a flag belongs
        return flags([str(value) for value in values])
    if not any(truth.values()):
        return np.zeros(len(values), bool)
    return np.fromiter(map(truth.__getitem__, values), bool, len(values))


def ids(values: Iterable[Any]) -> list[str]:
    """Identifiers as text, so that 7, 7.0 and "7" are the same."""
    return [str(int(v)) if type(v) is float and v.is_integer() else str(v) for v in values]
