"""`plan`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np

from anchorkit.configs import Config, ConfigLike
from anchorkit.datasets import Boxes
from anchorkit.display import Displayable
from anchorkit.errors import AnchorkitError, Problem, argument
from anchorkit.files import AnyPath
from anchorkit.geometry.arrays import Floats, number
from anchorkit.geometry.placement import Resize
from anchorkit.geometry.tiles import Tiling
from anchorkit.head import Head
from anchorkit.models import read_model
from anchorkit.planning import advice, selection
from anchorkit.planning.accuracy import MEAN_ERROR, Scene, too_large
from anchorkit.planning.commands import Given, commands, settings
from anchorkit.planning.variants import Variant, Variants
from anchorkit.trial.inputs import DataLike, InputOptions, read_inputs
from anchorkit.trial.limits import MAX_HELD_BACK, assumed_strides, limit_problems
from anchorkit.trial.sampling import as_labelled, draw_sample

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class PlanOption:
    """One way to run the model.

    Attributes:
        input_size: (w, h) in pixels, or the long and the short side's limits, as in `Config`.
        tiles: The columns and rows of tiles for an image of the usual size. (1, 1) without tiles.
        cost: The operations for the mean image, where the config as it stands is 1.
        gflops: The same in billions of operations, or None if the layers are not known.
        accuracy_kept: The estimated share of the mAP that the model would have if no box were too
            small or too large for it.
        too_small: The share of the boxes that are smaller than a cell of the finest level.
        too_large: The share that are beyond the head's reach, or span more than 24 cells of the
            coarsest level. It is 0 for a model that matches by IoU.
        cut: The share that are not whole in any tile.
        worst_class: The class that keeps least of its accuracy.
        worst_class_kept: What that class keeps.
        tiling: The size and overlap of the tiles, or None.
        is_present: This is the config as it stands.
        map_ratio: The estimated mAP after training so, where the present one is 1.
        map_ratio_range: Where that ratio probably lies.
        is_extrapolated: No published comparison goes as far.
        max_passes: How often the model runs on the largest image.
        unpadded_cost: `cost` for a .pt model that its trainer runs with little padding, or None.
        out_of_reach: The share of the boxes that are longer than the head can predict.
        dropped: The share that the trainer drops.
        detections_capped: The share that are past the limit of detections for one pass.
        commands: What to run for it, by name and in order.
        map: With `measure`, the mAP of the model as it is. None if it cannot be run so.
        map_margin: Half the width of that figure's 95% interval.
        seconds_per_image: With `measure`, for an export with a dynamic input.
    """

    input_size: tuple[int, int]
    strides: tuple[int, ...]
    tiles: tuple[int, int]
    cost: float
    gflops: float | None
    accuracy_kept: float
    too_small: float
    too_large: float
    cut: float
    worst_class: str
    worst_class_kept: float
    tiling: Tiling | None
    is_present: bool
    map_ratio: float
    map_ratio_range: tuple[float, float]
    is_extrapolated: bool
    max_passes: int
    unpadded_cost: float | None
    out_of_reach: float
    dropped: float
    detections_capped: float
    commands: dict[str, str] = field(hash=False)
    map: float | None = None
    map_margin: float | None = None
    seconds_per_image: float | None = None

    @property
    def sahi(self) -> dict[str, int | float | bool] | None:
        """With tiles, the arguments for SAHI's `get_sliced_prediction`."""
        return self.tiling.sahi if self.tiling else None

    @property
    def sahi_model(self) -> dict[str, int] | None:
        """With tiles, the arguments for SAHI's `AutoDetectionModel.from_pretrained`."""
        tiling = self.tiling
        return {"image_size": advice.tile_side_px(self.input_size, tiling)} if tiling else None


@dataclass(frozen=True, eq=False)
class Plan(Displayable):
    """The input sizes, shapes, levels and tiles that are worth having for a dataset.

    Attributes:
        options: By rising cost.
        recommended: One of `options`.
        reason: The recommendation in plain sentences.
        advice: What else to do, and to know about the options.
        accuracy_error: How far `map_ratio` is off, on average, for published pairs of sizes.
        front: (n, 2) the cost and the accuracy kept of every variant that no cheaper one beats.
        present: The config as it stands. It is among `options` unless it is over the budget.
        problems: Those of the config, of the dataset, and of the limits that hold it back now.
    """

    options: tuple[PlanOption, ...]
    recommended: PlanOption
    reason: str
    advice: tuple[str, ...] = field(repr=False)
    accuracy_error: float = field(repr=False)
    front: Floats = field(repr=False)
    config: Config = field(repr=False)
    boxes: Boxes = field(repr=False)
    present: PlanOption = field(repr=False)
    problems: tuple[Problem, ...] = field(repr=False)

    @property
    def commands(self) -> dict[str, str]:
        """Those of `recommended`."""
        return self.recommended.commands

    @property
    def input_size(self) -> tuple[int, int]:
        """The present one."""
        return self.config.input_size

    @property
    def resize(self) -> Resize:
        return self.config.resize

    @property
    def format(self) -> str:
        return self.boxes.format

    @property
    def images(self) -> int:
        return self.boxes.n_images

    @property
    def assumptions(self) -> tuple[str, ...]:
        return (*self.boxes.assumptions, *self.config.assumptions)


def plan(
    boxes: DataLike,
    config: ConfigLike | None = None,
    *,
    max_cost: float | None = None,
    max_gflops: float | None = None,
    measure: bool = False,
    names: AnyPath | None = None,
    **options: Unpack[InputOptions],
) -> Plan:
    """Weighs input sizes, shapes, levels and tiles for a dataset, and recommends one choice.

    Args:
        boxes: As for `check`. The sizes of the images must be known.
        config: As for `check`. By default, a YOLO with three levels and an input of 640x640.
        max_cost: A budget, where the config as it stands costs 1.
        max_gflops: A budget in billions of operations, for the mean image.
        measure: Run `config`, which must be an ONNX export, on the validation images at the
            options, and recommend by its measured mAP.
        names: With `measure`, a file with the dataset's name for each of the model's classes.
        options: As for `check`.

    Raises:
        AnchorkitError: If the dataset or the config cannot be read, or nothing fits the budget.

    Examples:
        >>> plan = ak.plan("demo/labels", "demo/model.yaml", max_cost=0.5)
        >>> plan.recommended.cost <= 0.5 and plan.recommended in plan.options
        True
    """
    if options.get("resize") == "none":
        raise AnchorkitError(
            f"a plan compares input sizes, so leave out {argument('resize', 'none')}"
        )
    if measure and not str(getattr(config, "path", config)).lower().endswith(".onnx"):
        raise AnchorkitError(
            f"{argument('measure', True)} runs a trained model, so name its ONNX export. With "
            "dynamic axes, larger inputs and times can be measured too"
        )
    if config is None:
        config = _any_head((8, 16, 32))
    elif measure and isinstance(config, str | PathLike):
        model = read_model(config)
        # Quantisation can hide the anchors, and the graph runs without our knowing them.
        config = replace(model, head=model.head or _any_head(model.strides))
    data = list(boxes) if isinstance(boxes, Iterable) and not isinstance(boxes, str) else boxes
    boxes, config = read_inputs(data, config, options, all_sizes=True)
    if config.resize == "none":
        raise AnchorkitError(
            f"{config.path}: a plan compares input sizes, but this model does not resize its images"
        )
    scene = Scene.of(boxes, config.detector, boxes.image_wh.astype(float), boxes.cxcywh)
    variants = Variants(config, scene)
    present, (budget, chosen) = variants.present, _within(variants, max_cost, max_gflops)
    shown = selection.worth_showing(variants, chosen, budget)
    reason = advice.reason(chosen, variants)
    left = [f"With this choice, {x.message}." for x in _limit_problems(chosen, variants, boxes)]
    if variants.held_back(chosen)["dropped"] > advice.MOST:  # no estimate holds until that is fixed
        reason, left = " ".join([*left, "After that:", reason]), []
    notes = [*settings(chosen, config), *left, *advice.choice_notes(shown, chosen, variants)]
    problems, figures = [*config.problems, *_limit_problems(present, variants, boxes)], {}
    if measure:
        from anchorkit.planning.measuring import Measurement

        measured = Measurement(variants, shown, budget, data, {**options, "names": names})
        figures = {each: measured.figures(each) for each in measured.runs}
        notes = list(measured.notes(chosen))
        shown = selection.by_cost(each for each in (chosen, *figures) if each.cost <= budget)
        if best := measured.recommended():
            chosen, reason = best, measured.reason(best)
        problems += measured.runs[present].problems
    described, given = {}, Given(data, options, boxes)
    for each in dict.fromkeys([present, *shown]):
        steps = commands(each, variants, given, trains=each not in figures)
        described[each] = replace(_described(each, variants, boxes, steps), **figures.get(each, {}))
    efficient = selection.front([present, *variants.of_input(present.strides), *shown])
    return Plan(
        options=tuple(described[each] for each in shown),
        recommended=described[chosen],
        reason=reason,
        advice=(
            *(each.text for each in assumed_strides(config)),
            *notes,
            *advice.dataset_notes(scene, boxes),
        ),
        accuracy_error=MEAN_ERROR,
        front=np.array([(each.cost, each.kept) for each in efficient]),
        config=config,
        boxes=boxes,
        present=described[present],
        problems=(*dict.fromkeys(problems), *boxes.problems),
    )


def _any_head(strides: tuple[int, ...]) -> Head:
    """A plan takes the anchors to be tuned, so their sizes do not matter."""
    return Head("v5", anchors=np.outer(strides, [4, 4]), strides=strides, classes=1)


def _within(
    variants: Variants, max_cost: float | None, max_gflops: float | None
) -> tuple[float, Variant]:
    """The budget as a cost, and the recommendation within it."""
    # For each budget that is given: its name, its value, and what a cost of 1 is in its unit.
    budgets = [] if max_cost is None else [("max_cost", number("max_cost", max_cost), 1.0)]
    if max_gflops is not None:
        if not variants.flops:
            raise AnchorkitError(
                f"{variants.config.path}: the cost of this model's layers is not known, so give "
                f"{argument('max_cost')} in place of {argument('max_gflops')}"
            )
        budgets.append(("max_gflops", number("max_gflops", max_gflops), variants.flops / 1e9))
    name, value, unit = min(budgets, key=lambda each: each[1] / each[2], default=("", np.inf, 1))
    if chosen := selection.recommended(variants, value / unit):
        return value / unit, chosen
    cheapest = min(variants.of_input(variants.present.strides), key=lambda each: each.cost)
    (w, h), least = cheapest.input_wh, cheapest.cost * unit + 5e-4
    raise AnchorkitError(
        f"{argument(name)} is {value:g}, but the smallest input, {w}x{h}, costs {least:.3f}"
    )


def _limit_problems(variant: Variant, variants: Variants, boxes: Boxes) -> list[Problem]:
    """As `check` would word them."""
    shares = {name: x for name, x in variants.held_back(variant).items() if name != "thin"}
    detector = variants.detector(variant)
    has_rivals = detector.assigner.adapts_to_boxes and not variant.tiling
    if max(shares.values()) <= MAX_HELD_BACK and not has_rivals:
        return []
    labelled = as_labelled(boxes, detector.preprocessing)
    if has_rivals:
        # Boxes lose anchors to their neighbours, which shows only in whole images.
        sample = draw_sample(labelled, boxes.class_id, detector.preprocessing)
        assigned = detector.assigner.assign(sample, detector.anchors, variant.input_wh)
        shares["no_positive"] = float(~assigned.has_slot @ sample.shares)
    return list(limit_problems(shares, labelled, replace(variants.config, detector=detector)))


def _described(
    variant: Variant, variants: Variants, boxes: Boxes, steps: dict[str, str]
) -> PlanOption:
    scene, tiling, shares = variants.scene, variant.tiling, variants.held_back(variant)
    scores, _ = variants.scores(scene, variant)
    class_shares = np.bincount(scene.class_id, scene.shares)
    classes = np.setdiff1d(np.flatnonzero(class_shares), scene.stray_classes, assume_unique=True)
    kept = np.bincount(scene.class_id, scores * scene.shares)[classes] / class_shares[classes]
    columns, rows = tiling.counts(scene.usual_image_wh).tolist() if tiling else (1, 1)
    wh_px = scene.wh_px * variants.scales(scene, variant)
    is_large = too_large(wh_px, variants.limiting(variant.strides))
    return PlanOption(
        input_size=variant.input_wh,
        # SSD spreads its cells over the input, so its strides change a little with the size.
        strides=variants.detector(variant).strides,
        tiles=(columns, rows),
        cost=variant.cost,
        gflops=variants.flops and variant.cost * variants.flops / 1e9,
        accuracy_kept=min(variant.kept, 1.0),
        too_small=variants.small_share(variant),
        too_large=max(float(np.average(is_large, weights=scene.shares)), shares["out_of_reach"]),
        cut=variants.cut_share(variant),
        worst_class=boxes.class_names[int(classes[kept.argmin()])],
        worst_class_kept=min(float(kept.min()), 1.0),
        tiling=tiling,
        is_present=variant == variants.present,
        map_ratio=variant.kept / variants.present.kept,
        map_ratio_range=selection.change_range(variant, variants.present),
        is_extrapolated=variants.is_extrapolated(variant),
        max_passes=variants.max_passes(variant),
        unpadded_cost=advice.unpadded_cost(variant, variants),
        out_of_reach=shares["out_of_reach"],
        dropped=shares["dropped"],
        detections_capped=shares["detections_capped"],
        commands=steps,
    )
