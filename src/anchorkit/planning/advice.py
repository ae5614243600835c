"""A plan in sentences, and what `check` and `tune` say about size and levels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from anchorkit.configs import Config
from anchorkit.datasets import Boxes
from anchorkit.detector import Padding
from anchorkit.detector.anchors import level_names
from anchorkit.errors import argument, listed
from anchorkit.geometry.placement import resize_scale
from anchorkit.geometry.tiles import Tiling
from anchorkit.planning import selection
from anchorkit.planning.accuracy import MAX_ENLARGING, USUAL_STRIDE, Scene
from anchorkit.planning.variants import MAX_SQUARE_PX, Variant, Variants
from anchorkit.trial.limits import MAX_HELD_BACK, Recommendation

THREE_LEVELS = (
    "Stock post-processors on boards, such as Rockchip's RKNN example, expect three levels. With "
    "another number you must change that code."
)

# `check` names a larger input only if it gains this much, and a smaller one at this cost or less.
_MIN_GAIN, _MAX_COST = 1.05, 0.6
# The long side of images whose sizes are not known.
_ASSUMED_IMAGE_PX = 2560
_ENLARGED = 1.5
_MUCH_PADDING = 0.3
_MANY, MOST = 0.05, 0.5
_FAR_LARGER = 3
# A limit or a budget is named if it takes the mAP below this share of what could be had.
_HELD_DOWN = 0.9
_NAMED = 3


def size_advice(config: Config, boxes: Boxes) -> Iterator[Recommendation]:
    """The input that `plan` recommends, if it matters."""
    if config.resize == "none":
        return
    variants = Variants(config, _scene(config, boxes), keeps_levels=True)
    present, chosen = variants.present, selection.recommended(variants)
    assert chosen
    if _changes_only_export(chosen, variants):
        return
    is_larger = chosen.cost > 1
    if chosen.kept >= _MIN_GAIN * present.kept if is_larger else chosen.cost <= _MAX_COST:
        yield Recommendation(
            "larger_input" if is_larger else "smaller_input",
            f"Consider {variant_words(chosen, variants)}. {change_words(chosen, variants)} "
            "`plan` gives the steps, and more options.",
            variants.detector(chosen),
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
        if now and then and then / now > selection.WORTHWHILE_COST:
            return
        saves = f", which saves {1 - then / now:.0%} of the operations" if now and then else ""
        yield Recommendation(
            "drop_levels",
            f"To remove what is idle, run `tune` with {argument('strides', list(strides))}{saves}.",
            planned.detector.with_strides(strides),
        )


def _scene(config: Config, boxes: Boxes) -> Scene:
    """Opens no more images than `check` did. Without their sizes, they are taken to be large."""
    if boxes.needs_image_sizes(config.resize):
        return Scene.of(boxes, config.detector, boxes.image_wh.astype(float), boxes.cxcywh)
    scale = _ASSUMED_IMAGE_PX / max(config.input_size)
    image_wh = np.full((boxes.n_images, 2), config.input_size) * scale
    cxcywh = boxes.cxcywh_at(config.input_size, config.resize) * scale
    return Scene.of(boxes, config.detector, image_wh, cxcywh)


def reason(chosen: Variant, variants: Variants) -> str:
    """The recommendation: what to do, what to expect, and why."""
    words = f"Keep the {_input(chosen, variants.config)}. No change is clearly worth its cost."
    if chosen != variants.present:
        parts = change_words(chosen, variants), *_causes(chosen, variants)
        (w, h), config = chosen.input_wh, variants.config
        flags = config.trainer.size_flags if max(w, h) != max(config.input_size) else None
        how = flags and f": train with `{flags.train.format(width=w, height=h, size=max(w, h))}`"
        words = f"Use {variant_words(chosen, variants)}{how or ''}. {' '.join(parts)}"
    share = variants.scene.hopeless_share
    return f"{_hopeless_words(share)} {words}" if share >= MOST else words


def variant_words(variant: Variant, variants: Variants) -> str:
    present, named = variants.present, _input(variant, variants.config)
    words = f"{'an' if named.startswith('input') else 'a'} {named}"
    if variant.input_wh == present.input_wh:
        words = f"the same {named}"
    elif _changes_only_export(variant, variants):
        words = f"the same training size, and {words} in the export"
    if added := [stride for stride in variant.strides if stride not in present.strides]:
        words += f", with {level_names(added)} added"
    if dropped := [stride for stride in present.strides if stride not in variant.strides]:
        words += f", without {level_names(dropped)}"
    return (
        f"tiles of {size_words(variant.tiling.tile_wh)} px, at {words}" if variant.tiling else words
    )


def _changes_only_export(variant: Variant, variants: Variants) -> bool:
    """A trainer that is told only the long side trains the same on any shape."""
    config, flags = variants.config, variants.config.trainer.size_flags
    is_as_long = max(variant.input_wh) == max(config.input_size)
    return bool(flags and flags.rect and is_as_long and not variant.tiling)


def gain_words(variant: Variant, present: Variant) -> str:
    low, high = selection.change_range(variant, present)
    if abs(variant.kept / present.kept - 1) < 0.005:
        return "about the same mAP as today"
    if low > 2:
        return "more than twice today's mAP"
    digits = 2 if high - low < 0.2 else 1
    return f"about {low:.{digits}f} to {high:.{digits}f} times today's mAP"


def cost_words(cost: float) -> str:
    if abs(cost - 1) < 0.005:
        return "the same cost"
    times = f"{cost:.2f}" if cost < 1.1 else f"{cost:.1f}"
    return f"{cost:.0%} of the cost" if cost < 1 else f"{times} times the cost"


def change_words(variant: Variant, variants: Variants) -> str:
    words = f"Expect {gain_words(variant, variants.present)}, at {cost_words(variant.cost)}"
    if variant.tiling:
        words += f" ({variants.max_passes(variant)} passes on the largest image)"
    if variants.is_extrapolated(variant):
        return f"{words}. That is extrapolated: no published comparison goes as far."
    return f"{words}."


def _causes(chosen: Variant, variants: Variants) -> Iterator[str]:
    present, scene = variants.present, variants.scene
    at = f"At {size_words(present.input_wh)}"
    before, after = variants.held_back(present), variants.held_back(chosen)
    for limit, words in (
        ("out_of_reach", "longer than the head can predict"),
        ("thin", "too thin to train"),
    ):
        if before[limit] > MAX_HELD_BACK >= after[limit]:
            yield f"{at}, {before[limit]:.0%} of the boxes are {words}."
    now, then = (variants.small_share(each) for each in (present, chosen))
    if now - then >= _MANY:
        yield f"The boxes that are smaller than a cell fall from {now:.0%} to {then:.0%}."
    scale_xy = resize_scale(scene.sizes_wh, present.input_wh, variants.config.resize)
    enlarging = scene.image_quantile(np.sqrt(scale_xy.prod(axis=1)), 0.5)
    if enlarging >= _ENLARGED and chosen.long_side_px < present.long_side_px:
        yield f"{at} the images are enlarged {enlarging:.1f} times."
    filled = (scene.sizes_wh * scale_xy / present.input_wh).prod(axis=1) @ scene.size_shares
    is_reshaped = abs(np.log(np.divide(*chosen.input_wh) / np.divide(*present.input_wh))) > 0.1
    pads_little = variants.config.detector.preprocessing.padding
    if 1 - filled >= _MUCH_PADDING and is_reshaped and not pads_little:
        yield f"{at}, padding fills {1 - filled:.0%} of the input."


def dataset_notes(scene: Scene, boxes: Boxes) -> Iterator[str]:
    """What is unusual in the data, and how the plan treats it."""
    if scene.is_tiled:
        yield "These images are tiles, so no larger input is weighed. For that, name the source."
    if _MANY <= scene.hopeless_share < MOST:
        yield _hopeless_words(scene.hopeless_share)
    if len(strays := scene.stray_images):
        named = (f"{boxes.image_names[i]} ({size_words(boxes.image_wh[i])})" for i in strays)
        yield f"Left out as far larger than all other images: {listed(named, _NAMED)}."
    if len(strays := scene.stray_classes):
        classes = listed((repr(boxes.class_names[i][:40]) for i in strays), _NAMED)
        yield f"Classes that are in only one or two images do not decide the plan: {classes}."
    long_px = np.maximum(*scene.sizes_wh.T)
    low_px, high_px = (scene.image_quantile(long_px, q) for q in (0.1, 0.9))
    if high_px >= _FAR_LARGER * low_px:
        share = (long_px > np.sqrt(low_px * high_px)) @ scene.size_shares
        yield (
            f"{share:.0%} of the images are far larger than the others: about {high_px:.0f} px "
            f"long against {low_px:.0f}. A plan for each group may serve you better."
        )


def choice_notes(shown: Sequence[Variant], chosen: Variant, variants: Variants) -> Iterator[str]:
    """What holds the choice back, and what to know before taking it or another option."""
    present, config = variants.present, variants.config
    if config.trainer.fixed_input:
        yield f"This model takes only {size_words(present.input_wh)}, so only tiles are weighed."
    if (free := selection.recommended(variants)) and chosen.kept < _HELD_DOWN * free.kept:
        yield (
            f"The budget leaves the boxes too small. With {variant_words(free, variants)}, expect "
            f"{gain_words(free, present)}, at {cost_words(free.cost)}."
        )
    yield from _limit_notes(chosen, variants)
    unpadded = unpadded_cost(chosen, variants)
    if unpadded and not 0.8 < unpadded / chosen.cost < 1.25:
        yield (
            f"Costs are those of an export with a fixed input. {config.trainer.name} pads a .pt "
            f"model's images little, and there this choice has {cost_words(unpadded)}."
        )
    if (flags := config.trainer.size_flags) and flags.rect and chosen.long_side_px > MAX_SQUARE_PX:
        yield f"With `{flags.rect}` it trains on this shape, but without mosaic."
    if chosen.strides[0] < present.strides[0]:
        yield "The new level's layers start from random weights, and lost mAP in short runs."
    if len(present.strides) == 3 != len(chosen.strides):
        yield THREE_LEVELS
    for variant in shown:
        dropped = [stride for stride in present.strides if stride not in variant.strides]
        if dropped and variant.input_wh == present.input_wh and variant != chosen:
            saves = f" That saves {1 - variant.cost:.0%} of the cost." * (variant.cost < 0.995)
            yield (
                f"At {size_words(present.input_wh)} you can drop {level_names(dropped)}, which few "
                f"boxes need.{saves}"
            )
    if tiled := next((each for each in (chosen, *shown) if each.tiling), None):
        yield _tile_words(tiled, variants)


def _limit_notes(chosen: Variant, variants: Variants) -> Iterator[str]:
    """Which limit of `check` kept the plan from a choice that is otherwise better."""
    sized = variants.of_input(chosen.strides)
    cheaper = max((v for v in sized if v.cost < chosen.cost), key=selection.worth, default=chosen)
    is_forced_up = chosen.cost > 1 and selection.worth(cheaper) > selection.worth(chosen)
    if is_forced_up and (share := variants.held_back(cheaper)["thin"]) > MAX_HELD_BACK:
        yield (
            f"At {size_words(cheaper.input_wh)}, which would do for most boxes, the trainer drops "
            f"{share:.0%} of them as too thin. Check whether those are real."
        )
    reach_px = 2 * variants.config.detector.anchors.reach_cells * chosen.strides[-1]
    tried = variants.present, selection.nearest_in_cost(sized, 2 * chosen.cost)
    if reach_px < np.inf and any(map(variants.is_beyond_reach, tried)):
        yield (
            f"The head predicts no box longer than {reach_px:.0f} px of the input, and less for "
            "thin boxes. A larger input needs a coarser level, such as P6, or a larger reg_max, "
            "which `tune` writes into a YAML."
        )


def _tile_words(variant: Variant, variants: Variants) -> str:
    assert variant.tiling
    settings = ", ".join(f"{key}={value}" for key, value in variant.tiling.sahi.items())
    fate = "a pass on the whole image finds them" if variant.tiling.whole_image else "they are lost"
    cut, side_px = variants.cut_share(variant), tile_side_px(variant.input_wh, variant.tiling)
    held = f"The tiles cut {cut:.2%} of the boxes, and {fate}." if cut else "The tiles cut no box."
    return (
        f"{held} With SAHI, give its model `image_size={side_px}`, and "
        f"get_sliced_prediction `{settings}`."
    )


def tile_side_px(input_wh: tuple[int, int], tiling: Tiling) -> int:
    """A tile's long side in the input. A square tile fills only the input's short side."""
    return min(input_wh) if len(set(tiling.tile_wh)) == 1 else max(input_wh)


def unpadded_cost(variant: Variant, variants: Variants) -> float | None:
    """Its cost where the trainer runs the model itself, if that pads images only to whole cells."""
    config, flags = variants.config, variants.config.trainer.size_flags
    if not (flags and flags.rect and config.resize == "letterbox"):
        return None
    return variants.cost(variant, Padding(max(32, config.strides[-1])))


def _hopeless_words(share: float) -> str:
    return (
        f"{share:.0%} of the boxes are too small at any input size: under "
        f"{USUAL_STRIDE / MAX_ENLARGING:g} px in their own images. They need more pixels."
    )


def _input(variant: Variant, config: Config) -> str:
    long, short = variant.input_wh
    if config.resize == "short_side" and long != short:
        return f"short side of {short} (long side at most {long})"
    return f"input of {size_words(variant.input_wh)}"


def size_words(wh: Sequence[int]) -> str:
    return "{}x{}".format(*wh)
