"""What a page says of each kind of result, in order: what to do comes first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure

from anchorkit.fitting import Fit, Sweep
from anchorkit.fitting.binning import binned
from anchorkit.fitting.scoring import best_iou
from anchorkit.fitting.sizes import checked_sizes
from anchorkit.geometry.arrays import Floats
from anchorkit.report import figures, fits, judgements
from anchorkit.report.blocks import Block, Picture, Table, name, percent
from anchorkit.report.problems import problem_blocks
from anchorkit.tuning.assessment import Assessment
from anchorkit.tuning.fitted import Fitted
from anchorkit.tuning.judgement import Judgement
from anchorkit.tuning.portrait import Portrait, portray

_MAX_CLASSES = 200
_PROBLEMS_OF_A_KIND = 20
_MAX_DIFF_CHARS = 100_000
_PX = " (input pixels)"


def fitted_story(fitted: Fitted) -> Iterator[Block]:
    portrait = portray(fitted.boxes, fitted.wh_px, fitted.fit.anchors)
    lead, *rest = fits.fitted_lead(fitted)
    yield from (lead, *fits.next_steps(fitted), *rest)
    yield from _pictures(main_figure(fitted), {"": _fitted_groups(fitted)}, {"": portrait.iou})
    if fitted.sweep:
        yield _curve(fitted.sweep)
    yield from fits.fitted_tables(fitted)
    yield _dealt_table(fitted)
    yield from judgements.breakdown_tables(portrait.breakdown, _MAX_CLASSES)
    yield _worst_table(portrait)
    yield from problem_blocks(fitted.boxes.problems, _PROBLEMS_OF_A_KIND)
    yield from fits.fitted_lines(fitted)


def judgement_story(judgement: Judgement, steps: Sequence[str], diff: str) -> Iterator[Block]:
    """`steps` say what was done or is to be done."""
    before, after = judgement.before, judgement.after
    anchor_wh = np.vstack([level.anchors for level in judgement.levels])
    portrait = portray(judgement.boxes, judgement.wh_px, anchor_wh)
    yield judgements.verdict(judgement)
    yield from judgements.guidance(judgement, steps)
    panels, series = {"": _groups(before)}, {"": portrait.iou}
    if after:
        old_wh = np.vstack([level.anchors for level in before.levels])
        panels = {"old": _groups(before), "new": _groups(after)}
        series = {"old": best_iou(judgement.wh_px, old_wh), "new": portrait.iou}
    yield from _pictures(main_figure(judgement), panels, series)
    yield from judgements.level_tables(judgement)
    yield from judgements.twin_tables(judgement, _MAX_CLASSES)
    yield judgements.comparison(judgement)
    yield _worst_table(portrait)
    yield from problem_blocks(judgement.problems, _PROBLEMS_OF_A_KIND)
    yield from judgements.diff_blocks(diff[:_MAX_DIFF_CHARS])
    yield judgements.setting(judgement)


def fit_story(fit: Fit) -> Iterator[Block]:
    yield fits.headline(fit)
    yield _density(figures.density(fit.summary, [("anchors", fit.anchors)]))
    yield fits.anchor_table(fit)


def sweep_story(sweep: Sweep) -> Iterator[Block]:
    yield _curve(sweep)
    yield fits.sweep_table(sweep)


def main_figure(result: Fitted | Judgement) -> Figure:
    if isinstance(result, Fitted):
        return figures.density(result.fit.summary, _fitted_groups(result), unit=_PX)
    old_groups = _groups(result.before) if result.after else ()
    summary = binned(checked_sizes(result.wh_px))
    return figures.density(summary, _groups(result.after or result.before), old_groups, _PX)


def _fitted_groups(fitted: Fitted) -> figures.Groups:
    return [(f"stride {stride}", anchors) for stride, anchors in fitted.levels.items()]


def _groups(assessment: Assessment) -> figures.Groups:
    return [
        (f"stride {level.stride}, parked", level.anchors[:0])
        if level.parked
        else (f"stride {level.stride}", level.anchors)
        for level in assessment.levels
    ]


def _pictures(
    main: Figure, panels: dict[str, figures.Groups], series: dict[str, Floats]
) -> Iterator[Picture]:
    yield _density(main)
    scale_note = "Coloured by level."
    yield Picture("The anchors, to scale", figures.encoded(figures.to_scale(panels)), scale_note)
    spread_note = "Shape only: each box and its best anchor share a centre."
    yield Picture("How well boxes fit", figures.encoded(figures.iou_spread(series)), spread_note)


def _density(figure: Figure) -> Picture:
    note = "Grey is where the boxes are, on log axes. Coloured dots are the anchors."
    return Picture("Box sizes and anchors", figures.encoded(figure), note)


def _curve(sweep: Sweep) -> Picture:
    note = "The dotted line marks the k that was chosen."
    return Picture("Choosing k", figures.encoded(figures.curve(sweep)), note)


def _dealt_table(fitted: Fitted) -> Table:
    ends = np.cumsum([len(anchors) for anchors in fitted.levels.values()])[:-1]
    rows = [
        [str(stride), str(len(shares)), percent(shares.sum())]
        for stride, shares in zip(fitted.levels, np.split(fitted.fit.shares, ends), strict=True)
    ]
    return Table("By level", ["stride", "anchors", "boxes"], rows)


def _worst_table(portrait: Portrait) -> Table:
    rows = [
        [name(box.image), name(box.class_name), *(f"{s:.1f}" for s in box.wh_px), f"{box.iou:.3f}"]
        for box in portrait.worst
    ]
    note = "Sizes in input pixels. Labelling slips often turn up here."
    return Table("The worst-served boxes", ["image", "class", "w", "h", "IoU"], rows, 2, note)
