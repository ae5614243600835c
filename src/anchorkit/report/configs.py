"""A config or a trained model, as blocks."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from anchorkit.detector.anchors import level_name, pairs
from anchorkit.export.wording import input_words
from anchorkit.report.blocks import Block, Table, Text, counted
from anchorkit.trial.sampling import size_px

if TYPE_CHECKING:
    from anchorkit.configs import Config
    from anchorkit.detector import Generator
    from anchorkit.geometry.arrays import Floats
    from anchorkit.models import Model

_SHAPES_LISTED = 5


def config_blocks(config: Config) -> Iterator[Block]:
    classes = "" if config.classes is None else f", {counted(config.classes, 'class', 'classes')}"
    flavour = f", {config.head.flavour} head" if config.head else ""
    yield Text(f"{config.trainer.name} config{flavour}{classes}", "lead")
    if generator := config.generator:
        rows = [[key, str(value)] for key, value in _short(generator.parameters).items()]
        yield Table(generator.name, ["parameter", "value"], rows, 2)
    levels = ((level.stride, level.anchors) for level in config.levels)
    yield _level_table(levels, decimals=1 if generator else 3)
    yield Text(trainer_words(config))
    if config.assumptions:
        yield Text(" ".join(config.assumptions), "aside")


def model_blocks(model: Model) -> Iterator[Block]:
    facts = [f"Model ({model.format})"]
    if model.classes is not None:
        facts.append(counted(model.classes, "class", "classes"))
    if model.input_size:
        facts.append(f"input {pairs([model.input_size], 'x')}")
    yield Text(", ".join(facts), "lead")
    if model.head:
        yield _level_table(zip(model.head.strides, model.head.level_anchors, strict=True))
    yield from (Text(p.message) for p in model.problems if p.code == "no_anchors")
    if model.assumptions:
        yield Text(" ".join(model.assumptions), "aside")


def trainer_words(config: Config) -> str:
    detector = config.detector
    return (
        f"{config.trainer.name} trains on {input_words(config.input_size, config.resize)}, with "
        f"augmentation: {detector.preprocessing.augmentation}. A box matches "
        f"{detector.assigner.description}."
    )


def generator_rows(generator: Generator) -> dict[str, str]:
    """Sizes and shapes in the same terms for every framework."""
    every_wh, rows = generator.exact_wh(), {}
    for stride, wh in zip(generator.strides, every_wh, strict=True):
        title = f"sizes on {level_name(stride)} (px)"
        title += ", again" * (title in rows)
        rows[title] = " ".join(dict.fromkeys(f"{size:.0f}" for size in np.sort(size_px(wh))))
    wideness = np.sort(np.divide(*np.vstack(every_wh).T))[::-1]
    shapes = [*dict.fromkeys(f"{x:.2g}:1" if x >= 0.96 else f"1:{1 / x:.2g}" for x in wideness)]
    is_few = len(shapes) <= _SHAPES_LISTED
    rows["shapes (w:h)"] = " ".join(shapes) if is_few else f"{shapes[0]} to {shapes[-1]}"
    return rows


def _short(parameters: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(parameters), parse_float=lambda x: float(f"{float(x):.4g}"))


def _level_table(levels: Iterable[tuple[int, Floats]], decimals: int = 3) -> Table:
    rows = [
        [level_name(stride), pairs(anchors.astype(float).round(decimals), between="  ")]
        for stride, anchors in sorted(levels, key=lambda level: level[0])
    ]
    return Table("Levels", ["level", "anchors in input pixels"], rows, 2)
