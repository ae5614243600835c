"""Puts a generator, an input size and a number of classes into a pipeline.config."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from anchorkit.configs.config import Config
from anchorkit.configs.options import ReadOptions, scaled_side
from anchorkit.configs.syntax.proto_message import Message
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.trainers.tensorflow.anchors import even_scales, generator_message
from anchorkit.configs.trainers.tensorflow.extractors import read_extractor
from anchorkit.configs.trainers.tensorflow.preprocessing import (
    SCALE_AND_PAD,
    SIZE_FIELDS,
    augmentations,
)
from anchorkit.configs.trainers.tensorflow.reader import model_message, read
from anchorkit.detector.generators.tensorflow import SsdAnchors

# The reader has repaired these in the generator, so they must be written even if it is unchanged.
_REPAIRS = {
    "level_mismatch": ("min_level", "max_level", "num_layers"),
    "counts_differ": ("reduce_boxes_in_lowest_layer",),
}


def write(source: ConfigText, config: Config) -> ConfigText:
    root, old = Message.parse(source), read(source, ReadOptions())
    model, codes = model_message(root), {problem.code for problem in old.problems}
    splices = [*_generator(model, old, config, codes), *_input_size(root, old, config)]
    if "threshold_order" in codes:
        matcher = model.message("matcher").choice()
        matched = matcher.get("matched_threshold", 0.5).value
        splices += matcher.update({"unmatched_threshold": matched})
    if config.classes is not None:
        splices += model.update({"num_classes": config.classes})
    train = root.message("train_config")
    heads = [(each.classes, each.detector.anchors.counts) for each in (old, config)]
    if heads[0] != heads[1] and train.get("fine_tune_checkpoint_type", "").value == "full":
        # "full" also restores the heads, which now have another shape.
        splices += train.update({"fine_tune_checkpoint_type": "detection"})
    return source.spliced(splices)


def _generator(model: Message, old: Config, new: Config, codes: set[str]) -> Iterator[Splice]:
    assert old.generator and new.generator
    message, before = generator_message(model), old.generator.parameters
    repaired = {name for code in codes for name in _REPAIRS.get(code, ())}
    values = {
        name: _tidy(value)
        for name, value in new.generator.parameters.items()
        if name in repaired or _tidy(value) != _tidy(before.get(name))
    }
    if "wrong_coordinates" in codes:
        values["normalize_coordinates"] = model.name == "ssd"
    if isinstance(new.generator, SsdAnchors) and "scales" in values:
        values |= _ssd_scales(message, values.pop("scales"))
    yield from message.update(values)
    levels = [stride.bit_length() - 1 for stride in new.generator.feature_strides]
    yield from read_extractor(model, ReadOptions()).changes_for(range(levels[0], levels[-1] + 1))


def _ssd_scales(message: Message, scales: tuple[float, ...]) -> dict[str, Any]:
    if listed := message.repeated("scales"):
        return {"scales": (*scales, *(item.value for item in listed[len(scales) :]))}
    if np.allclose(scales, even_scales(scales[0], scales[-1], len(scales)), rtol=1e-13, atol=0):
        return {"min_scale": scales[0], "max_scale": scales[-1]}
    # The API ignores the two ends once it has a list, and they would mislead.
    return {"scales": scales, "min_scale": (), "max_scale": ()}


def _input_size(root: Message, old: Config, new: Config) -> Iterator[Splice]:
    if new.input_size == old.input_size:
        return
    resizer = model_message(root).message("image_resizer").choice()
    yield from resizer.update(dict(zip(SIZE_FIELDS[resizer.name], new.input_size, strict=True)))
    factor = max(new.input_size) / max(old.input_size)
    for option in augmentations(root):
        if option.name == SCALE_AND_PAD:
            side = scaled_side(option.get("output_size", 512).whole(), factor, 1)
            yield from option.update({"output_size": side})


def _tidy(value: Any) -> Any:
    """Without the last digits that arithmetic leaves, as in 0.27999999999999997."""
    if isinstance(value, tuple):
        return tuple(map(_tidy, value))
    return float(f"{value:.14g}") if isinstance(value, float) else value
