"""What `check` and `tune` say about size and levels: the smallest change that helps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from anchorkit.configs import Config
from anchorkit.datasets import Boxes
from anchorkit.detector.assigners import GroundTruth
from anchorkit.errors import argument
from anchorkit.geometry.placement import resize_scale
from anchorkit.planning import selection
from anchorkit.planning.scene import Scene, some_rows
from anchorkit.planning.variants import Variants
from anchorkit.planning.wording import OTHER_MODEL, THREE_LEVELS, comparison_words, variant_words
from anchorkit.trial.limits import Recommendation

# A larger input must gain this share of the accuracy that can be had. A smaller one may cost at
# most this much, and lose at most this share.
_MIN_GAIN, _MAX_COST, _MAX_LOSS = 0.1, 0.6, 0.02
# To keep the training size is worth this much more cost.
_SAME_SIDE = 1.1
_LARGE = 4.0


def size_advice(config: Config, boxes: Boxes, labelled: GroundTruth) -> Iterator[Recommendation]:
    if config.resize == "none":
        return
    variants = Variants(config, _scene(config, boxes, labelled))
    present, found = variants.present, variants.of_sizes()
    found += variants.of_tiles() if boxes.needs_image_sizes(config.resize) else []
    best = selection.recommended(found, present).kept
    if best - present.kept >= _MIN_GAIN * best:
        code, needed = (
            "larger_input",
            present.kept + max((best - present.kept) / 2, _MIN_GAIN * best),
        )
    else:
        code, needed = "smaller_input", present.kept * (1 - _MAX_LOSS)
    variant = min(
        (each for each in found if selection.is_trusted(each) and each.kept >= needed),
        key=lambda each: each.cost / _SAME_SIDE ** (max(each.input_wh) == max(present.input_wh)),
        default=present,
    )
    if variant != present and (code == "larger_input" or variant.cost <= _MAX_COST):
        caveat = f" {OTHER_MODEL}" * bool(config.generator)
        yield Recommendation(
            code,
            f"Consider {variant_words(variant, variants)}. "
            f"{comparison_words(variant, variants)}{caveat} `plan` shows more options.",
            config.detector.with_input_size(variant.input_wh),
        )


def level_advice(read: Config, planned: Config, idle: Sequence[int]) -> Iterator[Recommendation]:
    """How to remove idle levels, where the layers allow it; or what follows from other levels."""
    if len(read.strides) == 3 != len(planned.strides):
        yield Recommendation("three_levels", THREE_LEVELS)
    if not idle or (network := planned.network) is None:
        return
    needed, own = set(planned.strides) - set(idle), set(planned.strides)
    if fewer := [each for each in network.variants() if needed <= set(each) < own]:
        strides = min(fewer, key=len)
        now, then = (network.flops(planned.input_size, each) for each in (planned.strides, strides))
        saves = f", which saves {1 - then / now:.0%} of the operations" if now and then else ""
        yield Recommendation(
            "drop_levels",
            f"To remove what is idle, run `tune` with {argument('strides', list(strides))}{saves}.",
            planned.detector.with_strides(strides),
        )


def _scene(config: Config, boxes: Boxes, labelled: GroundTruth) -> Scene:
    """Opens no more images than `check` did. Without their sizes, they are taken to be large."""
    rows, *weights = some_rows(boxes.class_id)
    image_wh = np.tile(np.multiply(config.input_size, _LARGE), (len(rows), 1))
    if boxes.needs_image_sizes(config.resize):
        image_wh = boxes.image_wh[boxes.image_index[rows]].astype(float)
    scale_xy = resize_scale(image_wh, config.input_size, config.resize)
    # What the centres are fractions of: the image, or else the input that has it in the middle.
    frame_wh = config.input_size / scale_xy if labelled.image_wh is None else image_wh
    centre_xy = image_wh / 2 + (labelled.centre_xy[rows] - 0.5) * frame_wh
    return Scene(centre_xy, labelled.wh_px[rows] / scale_xy, image_wh, *weights)
