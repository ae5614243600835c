"""The anchor generator of a live model, read as it was meant, with the usual mistakes in it."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from anchorkit.configs.problems import Reporter
from anchorkit.detector.generators.generator import Numbers, numbers
from anchorkit.detector.generators.pytorch import TorchvisionAnchors, TorchvisionDefaultBoxes
from anchorkit.errors import ConfigError, Problem

_MAX_NUMBER = 100_000
_MAX_IN_A_LIST = 32
# Under autocast the generator keeps its anchors in bfloat16.
_CACHE_TOLERANCE = 0.01


def read_anchors(
    generator: Any, strides: tuple[int, ...], report: Reporter
) -> tuple[TorchvisionAnchors, list[Problem]]:
    sizes, ratios = (_rows(name, getattr(generator, name)) for name in ("sizes", "aspect_ratios"))
    # torchvision pairs them with zip.
    n_given, n_levels = min(len(sizes), len(ratios)), len(strides)
    if n_given == n_levels:
        made = list(map(generator.generate_anchors, sizes, ratios))
        problems = list(_stale(generator.cell_anchors, made, report))
    else:
        mismatch = _mismatch(n_given, n_levels)
        sizes, ratios = _as_meant(sizes, n_levels), ratios[:1] * n_levels * (len(set(ratios)) == 1)
        if not len(sizes) == len(ratios) == n_levels:
            raise ConfigError(f"{mismatch}; give it sizes and aspect ratios for each")
        message = f"{mismatch}, so the model cannot run; the sizes are taken as {sizes}"
        problems = [report("level_mismatch", message)]
    anchors = TorchvisionAnchors(
        feature_strides=strides, sizes=sizes[:n_levels], aspect_ratios=ratios[:n_levels]
    )
    if len(set(anchors.counts)) > 1:
        raise ConfigError(
            f"its levels have {anchors.counts} anchors per cell; they share one head, so give "
            "each the same number"
        )
    return anchors, problems


def read_default_boxes(
    generator: Any, strides: tuple[int, ...], input_wh: tuple[int, int], report: Reporter
) -> tuple[TorchvisionDefaultBoxes, list[Problem]]:
    ratios = tuple(_numbers("aspect_ratios", row, 0) for row in generator.aspect_ratios)
    if len(ratios) != len(strides):
        raise ConfigError(f"{_mismatch(len(ratios), len(strides))}; give it ratios for each")
    steps = generator.steps
    if steps is not None:
        steps = _numbers("steps", steps, len(strides))[: len(strides)]
        if any(step % 1 for step in steps):
            raise ConfigError(f"its generator's steps are {steps}; expected whole pixels")
    boxes = TorchvisionDefaultBoxes(
        feature_strides=strides,
        input_wh=input_wh,
        aspect_ratios=ratios,
        scales=_numbers("scales", generator.scales, len(strides) + 1)[: len(strides) + 1],
        steps=steps,
        clip=bool(generator.clip),
    )
    made = generator._generate_wh_pairs(len(strides))
    return boxes, list(_stale(generator._wh_pairs, made, report))


def _as_meant(sizes: tuple[Numbers, ...], n_levels: int) -> tuple[Numbers, ...]:
    """One tuple for several levels, or several tuples for one level."""
    if n_levels == 1:
        return (tuple(dict.fromkeys(sum(sizes, ()))),)
    if len(set(sizes)) > 1:
        return sizes
    return tuple(zip(sizes[0])) if len(sizes[0]) == n_levels else sizes[:1] * n_levels


def _mismatch(n_given: int, n_levels: int) -> str:
    return f"the number of feature maps is {n_levels}, but the generator has anchors for {n_given}"


def _stale(kept: Sequence[Any], made: Sequence[Any], report: Reporter) -> Iterator[Problem]:
    """A generator makes its anchors once, in its constructor."""
    is_current = len(kept) == len(made) and all(
        old.shape == new.shape and old.to(new).allclose(new, rtol=_CACHE_TOLERANCE)
        for old, new in zip(kept, made, strict=True)
    )
    if not is_current:
        yield report(
            "stale_anchors",
            "the generator's numbers were set after it was built, so the model still uses the "
            "old anchors; assign a new generator",
        )


def _rows(name: str, rows: Any) -> tuple[Numbers, ...]:
    return tuple(_numbers(name, row) for row in rows)


def _numbers(name: str, given: Any, at_least: int = 1) -> Any:
    try:
        # Rounded, so that a computed 0.35000000000000003 is printed as 0.35.
        values = np.array([round(float(value), 12) for value in given])
    except (TypeError, ValueError):
        values = np.array([np.nan])
    is_in_range = ((values > 0) & (values <= _MAX_NUMBER)).all()
    if not (is_in_range and at_least <= len(values) <= _MAX_IN_A_LIST):
        raise ConfigError(
            f"its generator has {reprlib.repr(given)} in {name}; expected a list of {at_least} to "
            f"{_MAX_IN_A_LIST} positive numbers, none over {_MAX_NUMBER:,}"
        )
    return numbers(values)
