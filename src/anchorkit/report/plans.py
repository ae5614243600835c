"""A plan, as blocks, as a plot and as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import numpy as np

from anchorkit.detector.anchors import pairs
from anchorkit.export.wording import input_words
from anchorkit.report.blocks import Block, Points, Table, Text, name, percent
from anchorkit.report.inspection import dataset_words
from anchorkit.report.json import Payload, dataset_payload

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from anchorkit.planning.planner import Plan, PlanOption


def plan_blocks(plan: Plan) -> Iterator[Block]:
    yield Text(plan.reason, "lead")
    yield option_table(plan)
    yield Points("Good to know", plan.advice)
    yield setting(plan)


def option_table(plan: Plan) -> Table:
    rows = [_cells(plan, option) for option in plan.options]
    error = f"{100 * plan.accuracy_error:.0f} points"
    hidden = [] if any(option.tiling for option in plan.options) else ["tiles"]
    ending = f"{error}. Small, large: boxes too small or too large for the levels."
    if plan.config.detector.preprocessing.padding:
        hidden += ["strides", "large"]
        ending = f"{error} on YOLOv5. Small: boxes smaller than a cell."
        ending += " Input: long limit x short side." * (plan.config.resize == "short_side")
    header = [column for column in rows[0] if column not in hidden]
    note = (
        "> recommended, = now. Accuracy: the estimated share of the mAP at unlimited cost; its "
        f"mean error is {ending}"
    )
    return Table("", header, [[row[key] for key in header] for row in rows], names=0, note=note)


def _cells(plan: Plan, option: PlanOption) -> dict[str, str]:
    return {
        "": ">" * (option is plan.recommended) + "=" * option.is_present,
        "input": pairs([option.input_size], "x"),
        "tiles": pairs([option.tiles], "x") if option.tiling else "-",
        "strides": pairs([option.strides]),
        "cost": f"{option.cost:.2f}",
        "accuracy": f"{option.accuracy_kept:.0%}",
        "small": percent(option.too_small),
        "large": percent(option.too_large),
        "worst class": f"{name(option.worst_class, 12)} {option.worst_class_kept:.0%}",
    }


def setting(plan: Plan) -> Text:
    config, option = plan.config, plan.recommended
    cost = "from the number of pixels"
    if option.gflops:
        cost = f"{option.gflops / option.cost:.3g} GFLOPs"
    now = f"Cost 1 is {input_words(config.input_size, config.resize)} ({cost})."
    return Text(f"{dataset_words(plan.boxes)} {now}", "aside")


def trade_off(plan: Plan) -> Figure:
    from matplotlib.figure import Figure

    from anchorkit.report.plots import COLOURS, GREY, WIDTH_IN, log_ticks, new_axes

    figure = Figure(figsize=(WIDTH_IN, 3.6))
    place = 0.14, 0.14, 0.83, 0.76
    axes = new_axes(figure, place, "cost (1 is the config now)", "estimated accuracy kept, %")
    log_cost, kept = np.log10(plan.front[:, 0]), 100 * plan.front[:, 1]
    error = 100 * plan.accuracy_error
    axes.fill_between(log_cost, kept - error, kept + error, color=GREY, alpha=0.15, lw=0)
    axes.plot(log_cost, kept, color=GREY, lw=1)
    for i, option in enumerate(plan.options):
        x, y = np.log10(option.cost), 100 * option.accuracy_kept
        is_chosen = option is plan.recommended
        label = "recommended" if is_chosen else "now" if option.is_present else None
        colour = COLOURS[2] if is_chosen else COLOURS[1] if option.is_present else COLOURS[0]
        axes.scatter(x, y, s=70 if label else 30, color=colour, label=label, zorder=3)
        text = (
            "{}x{} tiles".format(*option.tiles)
            if option.tiling
            else "{}x{}".format(*option.input_size)
        )
        if len(option.strides) != len(plan.config.strides):
            text += f", strides {','.join(map(str, option.strides))}"
        offset = 0, 8 if i % 2 else -15
        axes.annotate(text, (x, y), offset, textcoords="offset points", ha="center", fontsize=8)
    low, high = np.log10([plan.options[0].cost / 1.6, plan.options[-1].cost * 1.6])
    ticks = log_ticks(low, high)
    axes.set_xticks(np.log10(ticks), [f"{tick:g}" for tick in ticks])
    axes.set(xlim=(low, high), ylim=(0, 110))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, fontsize=9)
    return figure


def plan_payload(plan: Plan) -> Payload:
    config, boxes = plan.config, plan.boxes
    return {
        "options": [_option(option) for option in plan.options],
        "recommended": _option(plan.recommended),
        "reason": plan.reason,
        "advice": plan.advice,
        "accuracy_error": plan.accuracy_error,
        "input_size": config.input_size,
        "resize": config.resize,
        **dataset_payload(boxes),
        "assumptions": (*boxes.assumptions, *config.assumptions),
        "problems": plan.problems,
    }


def _option(option: PlanOption) -> Payload:
    values = {key: value for key, value in asdict(option).items() if key != "tiling"}
    return {**values, "sahi": option.tiling and option.tiling.sahi}
