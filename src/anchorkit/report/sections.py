"""The sections of a page, for each kind of result. What to do comes first."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from matplotlib.figure import Figure

from anchorkit.detector.anchors import level_name
from anchorkit.evaluation import Scores
from anchorkit.fitting import Fit, Sweep
from anchorkit.geometry.arrays import Floats
from anchorkit.planning.planner import Plan
from anchorkit.report import fits, plans, plots, scores, tuning
from anchorkit.report.blocks import Block, Gallery, Plot, Table, Text, name, percent, problem_blocks
from anchorkit.report.fits import DatasetFit
from anchorkit.report.plots import thumbnail
from anchorkit.report.tuning import paste_blocks
from anchorkit.tuning.evaluation import Evaluation
from anchorkit.tuning.tuner import TuningResult

Result: TypeAlias = Plan | Scores | TuningResult | DatasetFit | Fit | Sweep

_MAX_CLASSES = 200
_PROBLEMS_OF_A_KIND = 20
_MAX_DIFF_CHARS = 100_000
_PX = " (input pixels)"


def of_result(
    result: Result, steps: Sequence[str] = (), thumbnails: bool = False
) -> Iterable[Block]:
    if isinstance(result, TuningResult):
        return _tuning_sections(result, steps, thumbnails)
    if isinstance(result, Scores):
        return _scores_sections(result, thumbnails)
    if isinstance(result, Plan):
        lead, *rest = plans.plan_blocks(result)
        note = "The line is the best estimate at each cost, and the bars are its likely range."
        plot = Plot("Accuracy against cost", plots.encoded(main_plot(result)), note)
        return lead, plot, *rest, *problem_blocks(result.problems, _PROBLEMS_OF_A_KIND)
    if isinstance(result, DatasetFit):
        return _dataset_fit_sections(result, thumbnails)
    if isinstance(result, Sweep):
        return _curve(result), fits.sweep_table(result)
    return fits.headline(result), _density(main_plot(result)), fits.anchor_table(result)


def main_plot(result: Result) -> Figure:
    if isinstance(result, TuningResult):
        old = _groups(result.before) if result.after else ()
        return plots.density(result.size_bins, _groups(result.after or result.before), old, _PX)
    if isinstance(result, DatasetFit):
        return plots.density(result.fit.summary, _fitted_groups(result), unit=_PX)
    if isinstance(result, Plan):
        return plans.trade_off(result)
    if isinstance(result, Scores):
        return scores.recall_by_size(result)
    if isinstance(result, Sweep):
        return plots.curve(result)
    return plots.density(result.summary, [("anchors", result.anchors)])


def _scores_sections(result: Scores, thumbnails: bool) -> Iterator[Block]:
    lead, *rest = scores.scores_blocks(result, all_classes=True)
    note = "A box's size is the root of its area."
    yield from (
        lead,
        Plot("Recall against box size", plots.encoded(main_plot(result)), note),
        *rest,
    )
    yield from scores.missed_galleries(result) if thumbnails else ()
    yield from problem_blocks(result.problems, _PROBLEMS_OF_A_KIND)


def _dataset_fit_sections(fitted: DatasetFit, thumbnails: bool) -> Iterator[Block]:
    lead, *rest = fits.fitted_lead(fitted)
    yield from (lead, *fits.next_steps(fitted), *rest)
    yield from _plots(main_plot(fitted), {"": _fitted_groups(fitted)}, {"": fitted.iou})
    if fitted.sweep:
        yield _curve(fitted.sweep)
    yield from fits.fitted_tables(fitted)
    levels = zip(fitted.levels, fitted.counts, fitted.level_shares, strict=True)
    rows = [[level_name(stride), str(count), percent(share)] for stride, count, share in levels]
    yield Table("By level", ["level", "anchors", "boxes"], rows)
    yield from tuning.breakdown_tables(fitted.breakdown, _MAX_CLASSES)
    yield from _worst_boxes(fitted, thumbnails)
    yield from problem_blocks(fitted.boxes.problems, _PROBLEMS_OF_A_KIND)
    yield from fits.fitted_lines(fitted)


def _tuning_sections(
    result: TuningResult, steps: Sequence[str], thumbnails: bool
) -> Iterator[Block]:
    yield tuning.verdict(result)
    yield Text(result.expectation.text)
    yield from tuning.guidance(result, steps)
    yield from paste_blocks(result)
    sides = {"old": result.before, "new": result.after} if result.after else {"": result.before}
    panels = {title: _groups(side) for title, side in sides.items()}
    series = {title: side.iou for title, side in sides.items()}
    yield from _plots(main_plot(result), panels, series, bool(result.before.breakdown.by_level))
    yield tuning.anchor_table(result)
    yield from tuning.level_tables(result)
    yield from tuning.group_tables(result, _MAX_CLASSES)
    yield tuning.comparison(result)
    yield from _worst_boxes(result, thumbnails)
    yield from problem_blocks(result.problems, _PROBLEMS_OF_A_KIND)
    if result.planned and result.config.origin.file and len(result.before.iou):
        yield from tuning.diff_blocks(result.plan_edit().diff[:_MAX_DIFF_CHARS])
    yield tuning.setting(result)


def _fitted_groups(fitted: DatasetFit) -> plots.Groups:
    return [(level_name(stride), anchors) for stride, anchors in fitted.levels.items()]


def _groups(evaluation: Evaluation) -> plots.Groups:
    return [
        (
            level_name(level.stride) + ", idle" * level.is_idle,
            level.anchors[: 0 if level.is_idle else None],
        )
        for level in evaluation.levels
        if len(level.anchors)
    ]


def _plots(
    main: Figure,
    panels: dict[str, plots.Groups],
    series: dict[str, Floats],
    is_on_grid: bool = False,
) -> Iterator[Plot]:
    if not any(panels.values()):
        yield Plot("Box sizes", plots.encoded(main), "Grey is where the boxes are, on log axes.")
        return
    yield _density(main)
    scale_note = "Coloured by level."
    yield Plot("The anchors, to scale", plots.encoded(plots.to_scale(panels)), scale_note)
    spread_note = "Shape only: each box and its best anchor share a centre."
    spread_note = "Each box with its best anchor on the grid." if is_on_grid else spread_note
    yield Plot("How well boxes fit", plots.encoded(plots.iou_spread(series)), spread_note)


def _density(figure: Figure) -> Plot:
    note = "Grey is where the boxes are, on log axes. Coloured dots are the anchors."
    return Plot("Box sizes and anchors", plots.encoded(figure), note)


def _curve(sweep: Sweep) -> Plot:
    note = "The dotted line marks the k that was chosen."
    return Plot("Choosing k", plots.encoded(plots.curve(sweep)), note)


def _worst_boxes(result: TuningResult | DatasetFit, thumbnails: bool) -> Iterator[Block]:
    if not (worst := result.worst_boxes):
        return
    rows = [
        [name(box.image), name(box.class_name), *(f"{s:.1f}" for s in box.wh_px), f"{box.iou:.3f}"]
        for box in worst
    ]
    note = "Sizes in input pixels. Labelling mistakes often show here."
    yield Table("The worst-served boxes", ["image", "class", "w", "h", "IoU"], rows, 2, note)
    if thumbnails:
        images = [
            (jpeg, f"{name(box.class_name, 30)}, IoU {box.iou:.2f}, {name(box.image, 30)}")
            for box in worst
            if (jpeg := thumbnail(result.boxes, box.row))
        ]
        n_missing = len(worst) - len(images)
        note = f"The images of {n_missing} of these boxes could not be opened." * bool(n_missing)
        yield Gallery("The same boxes in their images", images, note)
