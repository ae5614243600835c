"""JSON into typed records. Keys that a record does not name are skipped without being built."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar

import msgspec
import numpy as np

from anchorkit.datasets.parsing import ids, numbers, utf8
from anchorkit.errors import DatasetError
from anchorkit.geometry.arrays import Floats

_T = TypeVar("_T")


class Record(msgspec.Struct, gc=False):
    """Give leaves the type `Any`, so that one wrong value drops its own row and not the file."""


def decode(data: bytes, decoder: msgspec.json.Decoder[_T], what: str) -> _T:
    try:
        for text in _normalised_forms(data):
            try:
                return decoder.decode(text)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                reason = str(error)
    except RecursionError:
        raise DatasetError("its JSON nests past the limit of about 1,000 levels") from None
    raise DatasetError(f"not laid out as {what}: {reason}")


def _normalised_forms(data: bytes) -> Iterator[bytes]:
    """The file as it is, then as UTF-8, then without the NaN that Python writes and JSON lacks."""
    yield data
    yield (data := utf8(data))
    import json

    try:
        yield msgspec.json.encode(json.loads(data, strict=False))
    except ValueError as error:
        raise DatasetError(f"not valid JSON, or cut short: {error}") from None


def attributes_of(records: Sequence[Record], *names: str) -> Floats:
    """(len(names), n) floats."""
    return np.array([numbers([*map(attrgetter(name), records)]) for name in names])


def tuples(values: Sequence[Any], length: int) -> Floats:
    """(length, n) floats from lists of that length; NaN for anything else."""
    if not set(map(type, values)) <= {list} or not set(map(len, values)) <= {length}:
        missing = [np.nan] * length
        values = [v if isinstance(v, list) and len(v) == length else missing for v in values]
    return numbers([*chain.from_iterable(values)]).reshape(-1, length).T


def labels(values: list[Any]) -> list[str]:
    """Names as text; "" where one is missing."""
    return (
        values if set(map(type, values)) <= {str} else ids(["" if v is None else v for v in values])
    )
