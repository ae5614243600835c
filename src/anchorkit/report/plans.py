"""A plan, as blocks, as a plot and as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import numpy as np

from anchorkit.detector.anchors import pairs
from anchorkit.planning.advice import size_words
from anchorkit.report.blocks import Block, Code, Points, Table, Text, input_words, name, percent
from anchorkit.report.inspection import dataset_words
from anchorkit.report.json import Payload, dataset_payload

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from anchorkit.planning.planner import Plan, PlanOption

_MEASURED = "map", "map_margin", "seconds_per_image"
_LEGEND = {
    "estimate": "Estimate: the mAP after training so, where today's is 1.",
    "measured": "Measured: the mAP of the model as it is, with its 95% interval.",
    "passes": "Passes: on the largest image.",
    "small": "Small: boxes under one cell.",
    "large": "Large: boxes too large for the head.",
    "dropped": "Dropped: by the trainer.",
}


def plan_blocks(plan: Plan) -> Iterator[Block]:
    yield Text(plan.reason, "lead")
    if plan.commands:
        yield Code("Steps", "\n".join(plan.commands.values()))
    yield option_table(plan)
    yield Points("Good to know", plan.advice)
    gflops = plan.present.gflops
    cost = f"{gflops:.3g} GFLOPs" if gflops else "from the number of pixels"
    export = ", in an export with that fixed input" * bool(plan.present.unpadded_cost)
    now = f"Cost 1 is {input_words(plan.input_size, plan.resize)}{export} ({cost})."
    yield Text(f"{dataset_words(plan.boxes)} {now}", "aside")


def option_table(plan: Plan) -> Table:
    """Without the columns that are empty in every row."""
    rows = [_cells(plan, option) for option in plan.options]
    header = [column for column in rows[0] if any(row[column] for row in rows)]
    star = ", * extrapolated" * any(option.is_extrapolated for option in plan.options)
    notes = [f"> recommended, = now{star}.", *filter(None, map(_LEGEND.get, header))]
    notes += ["Input: long limit x short side."] * (plan.resize == "short_side")
    cells = [[row[column] or "-" * bool(column) for column in header] for row in rows]
    return Table("", header, cells, names=0, note=" ".join(notes))


def _cells(plan: Plan, option: PlanOption) -> dict[str, str]:
    low, high = option.map_ratio_range
    estimate = "{:.{n}f}-{:.{n}f}".format(low, high, n=1 + (high < 2)) if low < high else "1"
    margin = 100 * (option.map_margin or 0)
    worst = f"{name(option.worst_class, 12)} {option.worst_class_kept:.0%}"
    return {
        "": ">" * (option is plan.recommended) + "=" * option.is_present,
        "input": size_words(option.input_size),
        "tile": size_words(option.tiling.tile_wh) if option.tiling else "",
        "passes": str(option.max_passes) if option.tiling else "",
        "levels": _level_change(plan, option),
        "cost": f"{option.cost:.2f}",
        "ms": f"{1000 * option.seconds_per_image:.0f}" if option.seconds_per_image else "",
        "measured": "" if option.map is None else f"{100 * option.map:.1f} +-{margin:.1f}",
        "estimate": "*" * option.is_extrapolated + estimate,
        "small": _share(option.too_small),
        "large": _share(option.too_large),
        "dropped": _share(option.dropped),
        "worst class": worst if len(plan.boxes.class_names) > 1 and not plan.present.map else "",
    }


def _share(share: float) -> str:
    return percent(share) if share >= 0.001 else ""


def _level_change(plan: Plan, option: PlanOption) -> str:
    return pairs([option.strides]) if len(option.strides) != len(plan.config.strides) else ""


def trade_off(plan: Plan) -> Figure:
    """The options are numbered in a row and named beside the axes, so that no text overlaps."""
    from matplotlib.figure import Figure

    from anchorkit.report.plots import COLOURS, GREY, WIDTH_IN, log_ticks, new_axes

    figure = Figure(figsize=(1.65 * WIDTH_IN, 3.6))
    axes = new_axes(figure, (0.09, 0.14, 0.47, 0.82), "cost (today's is 1)", "mAP (today's is 1)")
    low, high = np.log10([plan.options[0].cost / 1.4, plan.options[-1].cost * 1.4])
    front = np.log10(plan.front[:, 0]), plan.front[:, 1] / plan.present.accuracy_kept
    shown = np.linspace(max(low, front[0][0]), min(high, front[0][-1]), 200)
    axes.plot(shown, np.interp(shown, *front), color=GREY, lw=1, label="estimate, trained again")
    if today := plan.present.map:
        runs = [(np.log10(x.cost), x.map / today) for x in plan.options if x.map is not None]
        axes.plot(*np.transpose(runs), "D--", color=COLOURS[4], lw=1, label="measured, as it is")
    number_x, number_y = low, 1.04 * max(option.map_ratio_range[1] for option in plan.options)
    for i, option in enumerate(plan.options, 1):
        roles = {"recommended": option is plan.recommended, "now": option.is_present}
        colour = COLOURS[2 if roles["recommended"] else 1 if roles["now"] else 0]
        parts = [size_words(option.input_size), _level_change(plan, option)]
        parts += [f"{option.max_passes} passes" * bool(option.tiling), *filter(roles.get, roles)]
        x, label = np.log10(option.cost), f"{i}  {', '.join(filter(None, parts))}"
        axes.vlines(x, *option.map_ratio_range, color=colour, lw=1)
        axes.scatter(x, option.map_ratio, s=40, color=colour, zorder=3, label=label)
        number_x = max(x, number_x + 0.04 * (high - low))
        axes.plot([x, number_x], [option.map_ratio_range[1], number_y], ":", color=colour, lw=0.5)
        axes.text(number_x, number_y, str(i), ha="center", va="bottom", fontsize=8)
    ticks = log_ticks(low, high)
    axes.set_xticks(np.log10(ticks), [f"{tick:g}" for tick in ticks])
    axes.set_xlim(low, high)
    axes.margins(y=0.1)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
    return figure


def plan_payload(plan: Plan) -> Payload:
    names = "reason", "commands", "advice", "accuracy_error", "input_size", "resize"
    return {
        "options": [_option(option) for option in plan.options],
        "recommended": _option(plan.recommended),
        "present": _option(plan.present),
        **dataset_payload(plan.boxes),
        **{key: getattr(plan, key) for key in (*names, "assumptions", "problems")},
    }


def _option(option: PlanOption) -> Payload:
    absent = {"tiling", *(_MEASURED if option.map is None else ())}
    values = {key: value for key, value in asdict(option).items() if key not in absent}
    return {**values, "sahi": option.sahi, "sahi_model": option.sahi_model}
