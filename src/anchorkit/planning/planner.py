"""`plan`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from anchorkit.configs import Config, ConfigLike
from anchorkit.datasets import Boxes
from anchorkit.display import Displayable
from anchorkit.errors import AnchorkitError, Problem, argument
from anchorkit.geometry.arrays import Floats, number
from anchorkit.geometry.tiles import Tiling
from anchorkit.head import Head
from anchorkit.planning.accuracy import MEAN_ERROR, Scene, some_rows, too_large, too_small
from anchorkit.planning.advice import notes, recommendation_words
from anchorkit.planning.variants import Variant, Variants, front, recommended, worth_showing
from anchorkit.trial.inputs import DataLike, InputOptions, read_inputs
from anchorkit.trial.limits import assumed_strides

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class PlanOption:
    """One way to run the model.

    Attributes:
        input_size: (w, h) in pixels, or the long and the short side's limits, as in `Config`.
        tiles: The columns and rows of tiles for an image of the usual size. (1, 1) without tiles.
        cost: The operations for one image, where the config as it stands is 1.
        gflops: The same in billions of operations, or None if the layers are not known.
        accuracy_kept: The estimated share of the mAP that the model could reach at any cost.
        too_small: The share of the boxes that are smaller than a cell of the finest level.
        too_large: The share that span more than 24 cells of the coarsest level. It is 0 for a model
            with a generator, whose anchors can span any number.
        cut: The share that no tile holds whole.
        worst_class: The class that keeps least of its accuracy.
        worst_class_kept: What that class keeps.
        tiling: The size and overlap of the tiles, or None.
        is_present: This is the config as it stands.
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


@dataclass(frozen=True, eq=False)
class Plan(Displayable):
    """The input sizes, shapes, levels and tiles that are worth having for a dataset.

    Attributes:
        options: By rising cost.
        recommended: One of `options`.
        reason: The recommendation in plain sentences, with the trainer's flags.
        advice: What else to know about the options.
        accuracy_error: How far `accuracy_kept` was off for YOLOv5, on average, on unseen datasets.
        front: (n, 2) the cost and the accuracy kept of every variant that no cheaper one beats.
    """

    options: tuple[PlanOption, ...]
    recommended: PlanOption
    reason: str
    advice: tuple[str, ...] = field(repr=False)
    accuracy_error: float = field(repr=False)
    front: Floats = field(repr=False)
    config: Config = field(repr=False)
    boxes: Boxes = field(repr=False)

    @property
    def problems(self) -> tuple[Problem, ...]:
        """The config's problems, then the dataset's."""
        return (*self.config.problems, *self.boxes.problems)


def plan(
    boxes: DataLike,
    config: ConfigLike | None = None,
    *,
    max_cost: float | None = None,
    **options: Unpack[InputOptions],
) -> Plan:
    """Weighs input sizes, shapes, levels and tiles for a dataset, and recommends one choice.

    Args:
        boxes: As for `check`. The sizes of the images must be known.
        config: As for `check`. By default, a YOLO with three levels and an input of 640x640.
        max_cost: A budget, where the config as it stands costs 1.
        options: As for `check`.

    Raises:
        AnchorkitError: If the dataset or the config cannot be read, or nothing fits the budget.

    Example:
        >>> plan = ak.plan("demo/labels", "demo/model.yaml", max_cost=0.5)
        >>> plan.recommended.cost <= 0.5 and plan.recommended in plan.options
        True
    """
    budget = np.inf if max_cost is None else number("max_cost", max_cost)
    if options.get("resize") == "none":
        raise AnchorkitError(
            f"a plan compares input sizes, so leave out {argument('resize', 'none')}"
        )
    if config is None:
        strides = np.array([8, 16, 32])
        config = Head("v5", anchors=np.outer(strides, [4, 4]), strides=strides.tolist(), classes=1)
    boxes, config = read_inputs(boxes, config, options, all_sizes=True)
    if config.resize == "none":
        raise AnchorkitError(
            f"{config.path}: a plan compares input sizes, but this model does not resize its images"
        )
    centre_xy, wh_px = np.hsplit(boxes.cxcywh, 2)
    image_wh = boxes.image_wh.astype(float)[boxes.image_index]
    equal = np.broadcast_to(1 / len(boxes), len(boxes))
    scene = Scene(centre_xy, wh_px, image_wh, equal, equal)
    rows, *weights = some_rows(boxes.class_id)
    variants = Variants(config, Scene(centre_xy[rows], wh_px[rows], image_wh[rows], *weights))
    present, found = variants.present, variants.of_sizes()
    found += [
        *(each for sized in found for each in variants.of_levels(sized)),
        *variants.of_tiles(),
    ]
    affordable = [variant for variant in found if variant.cost <= budget]
    if not affordable:
        cheapest = min(found, key=lambda variant: variant.cost)
        raise AnchorkitError(
            f"{argument('max_cost')} is {max_cost:g}, but the smallest input, "
            "{}x{}, costs {:.3f}".format(*cheapest.input_wh, cheapest.cost + 5e-4)
        )
    chosen = recommended(affordable, present)
    shown = worth_showing(affordable, chosen, present)
    described = tuple(_described(shown, variants, scene, boxes))
    return Plan(
        options=described,
        recommended=described[shown.index(chosen)],
        reason=recommendation_words(chosen, variants),
        advice=(
            *(each.text for each in assumed_strides(config)),
            *notes(shown, chosen, recommended(found, present), variants),
        ),
        accuracy_error=MEAN_ERROR,
        front=np.array([(each.cost, each.kept) for each in front(found)]),
        config=config,
        boxes=boxes,
    )


def _described(
    shown: list[Variant], variants: Variants, scene: Scene, boxes: Boxes
) -> Iterator[PlanOption]:
    """The shares and the classes are counted on every box."""
    best_by_class = np.bincount(boxes.class_id, variants.best_scores(scene))
    classes = np.flatnonzero(best_by_class)
    for variant in shown:
        tiling = variant.tiling
        wh_px = scene.wh_px * variants.scales(scene, variant.input_wh, tiling)
        scores = variants.scores(scene, variant.input_wh, variant.strides, tiling)
        kept = np.bincount(boxes.class_id, scores)[classes] / best_by_class[classes]
        columns, rows = tiling.counts(np.array(variants.scene.usual_image_wh)) if tiling else (1, 1)
        strides = variant.strides
        if strides == variants.config.strides:
            # SSD spreads its cells over the input, so its strides change a little with the size.
            strides = variants.config.detector.with_input_size(variant.input_wh).strides
        yield PlanOption(
            input_size=variant.input_wh,
            strides=strides,
            tiles=(int(columns), int(rows)),
            cost=variant.cost,
            gflops=variants.flops and variant.cost * variants.flops / 1e9,
            accuracy_kept=variant.kept,
            too_small=float(too_small(wh_px, variant.strides).mean()),
            too_large=float(too_large(wh_px, variants.scored(strides)).mean()),
            cut=float(scene.is_cut(tiling).mean()) if tiling else 0.0,
            worst_class=boxes.class_names[int(classes[kept.argmin()])],
            worst_class_kept=min(float(kept.min()), 1.0),
            tiling=tiling,
            is_present=variant == variants.present,
        )
