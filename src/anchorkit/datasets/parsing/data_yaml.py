"""The small files that describe a dataset: data.yaml, a Darknet .data, a list of class names."""

from __future__ import annotations

import re
from typing import Any

from anchorkit.datasets.parsing.text import lines, utf8
from anchorkit.errors import DatasetError
from anchorkit.files import MAX_DEPTH, MAX_VALUES


def parse_yaml(data: bytes) -> dict[str, Any]:
    """Top-level keys in lower case. Every scalar stays text, so a class `no` keeps its name."""
    import yaml

    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    text = utf8(data)
    try:
        _check_limits(yaml.parse(text, loader))
        values = yaml.load(text, loader)  # the base loader builds no Python objects from tags
    except yaml.YAMLError as error:
        raise DatasetError(f"not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise DatasetError("expected YAML with keys such as train and names")
    return {key.strip().lower(): value for key, value in values.items()}


def parse_darknet_data(data: bytes) -> dict[str, Any]:
    pairs = (line.partition("=") for line in lines(data) if not line.startswith(("#", ";")))
    return {
        key.strip().lower(): re.split(r"\s#", value)[0].strip().strip("\"'")
        for key, equals, value in pairs
        if equals
    }


def parse_names(data: bytes) -> list[str]:
    return [line for line in lines(data) if line]


def class_names(names: object) -> list[str]:
    """The `names` of a data.yaml: a list, or a mapping from class numbers."""
    if isinstance(names, list):
        return [str(name) for name in names]
    if not isinstance(names, dict):
        return []
    by_id = {int(key): str(name) for key, name in names.items() if re.fullmatch(r"\d{1,5}", key)}
    return [by_id.get(i, str(i)) for i in range(max(by_id, default=-1) + 1)]


def _check_limits(events: Any) -> None:
    """Refuses deep nesting and alias bombs from the parser's events, before anything is built."""
    import yaml

    total, size_of = 0, dict[str, int]()
    still_open: list[tuple[str, int]] = []
    for event in events:
        total += size_of.get(str(event.anchor), 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            still_open.append((event.anchor or "", total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, total_before = still_open.pop()
            size_of[anchor] = total - total_before
        elif isinstance(event, yaml.ScalarEvent) and event.anchor:
            size_of[event.anchor] = 1 + len(event.value) // 64
        if len(still_open) > MAX_DEPTH:
            raise DatasetError(f"its YAML nests past the limit of {MAX_DEPTH} levels")
        if total > MAX_VALUES:
            raise DatasetError(
                f"with its aliases it expands past the limit of {MAX_VALUES:,} YAML values"
            )
