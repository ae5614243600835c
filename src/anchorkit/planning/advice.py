"""What `check` and `tune` say about size and levels: the smallest change that helps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from anchorkit.configs import Config
from anchorkit.datasets import Boxes
from anchorkit.detector.anchors import level_names
from anchorkit.detector.assigners import GroundTruth
from anchorkit.errors import argument, listed
from anchorkit.geometry.placement import resize_scale
from anchorkit.geometry.tiles import Tiling
from anchorkit.planning.accuracy import Scene, some_rows, too_small
from anchorkit.planning.variants import Variant, Variants, is_trusted, recommended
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
    best = recommended(found, present).kept
    if best - present.kept >= _MIN_GAIN * best:
        code, needed = (
            "larger_input",
            present.kept + max((best - present.kept) / 2, _MIN_GAIN * best),
        )
    else:
        code, needed = "smaller_input", present.kept * (1 - _MAX_LOSS)
    variant = min(
        (each for each in found if is_trusted(each) and each.kept >= needed),
        key=lambda each: each.cost / _SAME_SIDE ** (max(each.input_wh) == max(present.input_wh)),
        default=present,
    )
    if variant != present and (code == "larger_input" or variant.cost <= _MAX_COST):
        caveat = f" {OTHER_MODEL}" * bool(config.detector.preprocessing.padding)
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


THREE_LEVELS = (
    "Stock post-processors on boards, such as Rockchip's RKNN example, expect three levels. With "
    "another number you must change that code."
)
OTHER_MODEL = (
    "The estimate was measured on YOLOv5, not on this kind of model, and assumes anchors that are "
    "tuned for each size. Cost counts pixels; a second stage costs the same at any size."
)

_ENLARGED = 1.5
_MUCH_PADDING = 0.3
_MANY = 0.05
_WIDE = 1.5
_POOR = 0.5


def recommendation_words(chosen: Variant, variants: Variants) -> str:
    present = variants.present
    if chosen == present:
        return (
            f"Keep the {_input(chosen, variants.config)}. It keeps about {chosen.kept:.0%} of the "
            "accuracy, and no other choice gives more for its cost."
        )
    return (
        f"Use {variant_words(chosen, variants)}: {_flag_words(chosen, variants.config)}. "
        f"{comparison_words(chosen, variants)}"
    )


def variant_words(variant: Variant, variants: Variants) -> str:
    present, flags = variants.present, variants.config.trainer.size_flags
    named = _input(variant, variants.config)
    words = f"{'an' if named.startswith('input') else 'a'} {named}"
    if variant.input_wh == present.input_wh:
        words = f"the same {named}"
    elif flags and flags.rect and max(variant.input_wh) == max(present.input_wh):
        words = f"the same training size, and {words} in the export"
    if dropped := [stride for stride in present.strides if stride not in variant.strides]:
        words += f", without {level_names(dropped)}"
    return f"{_tile_words(variant.tiling, variants)}, with {words}" if variant.tiling else words


def comparison_words(variant: Variant, variants: Variants) -> str:
    """Its cost and accuracy against the present ones, and the cause of the difference."""
    present, scene = variants.present, variants.scene
    cost = f"{variant.cost:.0%} of" if variant.cost < 1 else f"{variant.cost:.1f} times"
    words = (
        f"At {cost} the cost it keeps about {variant.kept:.0%} of the accuracy, "
        f"against {present.kept:.0%} now."
    )
    scale_xy = variants.scales(scene, present.input_wh, None)
    now = too_small(scene.wh_px * scale_xy, present.strides) @ scene.shares
    wh_px = scene.wh_px * variants.scales(scene, variant.input_wh, variant.tiling)
    if now - (then := too_small(wh_px, variant.strides) @ scene.shares) >= _MANY:
        words += f" The boxes that are smaller than a cell fall from {now:.0%} to {then:.0%}."
    enlarging = scene.quantile(np.sqrt(scale_xy.prod(axis=1)), 0.5)
    if enlarging >= _ENLARGED and max(variant.input_wh) < max(present.input_wh):
        words += f" At {_size(present)} the images are enlarged {enlarging:.1f} times."
    filled = (scene.image_wh * scale_xy / present.input_wh).prod(axis=1) @ scene.shares
    is_reshaped = abs(np.log(np.divide(*variant.input_wh) / np.divide(*present.input_wh))) > 0.1
    pads_little = variants.config.detector.preprocessing.padding
    if 1 - filled >= _MUCH_PADDING and is_reshaped and not pads_little:
        words += f" At {_size(present)}, padding fills {1 - filled:.0%} of the input."
    return words


def notes(
    shown: Sequence[Variant], chosen: Variant, unlimited: Variant, variants: Variants
) -> Iterator[str]:
    """`unlimited` is the variant that would be chosen without a budget."""
    present, config = variants.present, variants.config
    if config.detector.preprocessing.padding:
        yield OTHER_MODEL
    if config.trainer.fixed_input:
        yield f"This model takes only inputs of {_size(present)}, so only tiles are weighed."
    if chosen.kept < _POOR * unlimited.kept:
        yield (
            "Within this budget the boxes are too small to detect well. They need "
            f"{variant_words(unlimited, variants)}, at a cost of {unlimited.cost:.1f}."
        )
    for variant in shown:
        dropped = [stride for stride in present.strides if stride not in variant.strides]
        if dropped and variant.input_wh == present.input_wh and variant != chosen:
            saves = f" That saves {1 - variant.cost:.0%} of the cost." * (variant.cost < 0.995)
            yield (
                f"At {_size(present)} you can drop {level_names(dropped)}, which almost no box "
                f"needs.{saves}"
            )
        if tiling := variant.tiling:
            cut = variants.scene.is_cut(tiling) @ variants.scene.shares
            settings = ", ".join(f"{key}={value}" for key, value in tiling.sahi.items())
            yield (
                f"For {_tile_words(tiling, variants)}, give SAHI's get_sliced_prediction "
                f"`{settings}`, and train on such tiles. "
                f"No tile holds {cut:.1%} of the boxes whole."
            )
    flags, is_resized = config.trainer.size_flags, max(chosen.input_wh) != max(present.input_wh)
    if flags and flags.rect and max(chosen.input_wh) >= _WIDE * min(chosen.input_wh):
        yield (
            f"{config.trainer.name} trains on squares, at the same scale. With "
            f"`{flags.rect}` it trains faster on this shape, without mosaic."
        )
    if is_resized and config.trainer.refit_recall and chosen.strides == present.strides:
        yield f"Run `anchorkit check` with `--size {max(chosen.input_wh)}` to check the anchors."
    if len(present.strides) == 3 and len(chosen.strides) != 3:
        yield THREE_LEVELS


def _flag_words(variant: Variant, config: Config) -> str:
    (width, height), flags = variant.input_wh, config.trainer.size_flags
    steps = ["cut the images as the note below says"] * bool(variant.tiling)
    # A trainer with flags for the size keeps the shape out of its config.
    options = f"--size {max(width, height) if flags else _size(variant)}"
    if variant.strides != config.strides:
        options += f" --strides {','.join(map(str, variant.strides))}"
    pads = config.detector.preprocessing.padding
    if pads and variant.tiling:
        steps.append("run `anchorkit tune` on the tiles")
    elif pads and config.origin.file is None:
        steps.append(f"paste the lines of `anchorkit tune DATA CONFIG {options}`")
    elif variant.strides != config.strides or not (flags or variant.input_wh == config.input_size):
        tune = f"run `anchorkit tune DATA CONFIG {options} --write`"
        steps.append(tune if len(config.levels[0].anchors) else "set that size in the config")
    for verb, words in (("train", flags.train), ("export", flags.export)) if flags else ():
        given = words.format(width=width, height=height, size=max(width, height))
        steps.append(f"{verb} with `{given}`")
    return listed(steps)


def _tile_words(tiling: Tiling, variants: Variants) -> str:
    columns, rows = tiling.counts(np.array(variants.scene.usual_image_wh))
    return "{:g}x{:g} tiles of {}x{} px".format(columns, rows, *tiling.tile_wh)


def _input(variant: Variant, config: Config) -> str:
    long, short = variant.input_wh
    if config.resize == "short_side" and long != short:
        return f"short side of {short} (long side at most {long})"
    return f"input of {_size(variant)}"


def _size(variant: Variant) -> str:
    return "{}x{}".format(*variant.input_wh)
