"""A plan, as blocks and as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from anchorkit.export.wording import input_words, pairs
from anchorkit.report.blocks import Block, Points, Table, Text, name, percent
from anchorkit.report.datasets import dataset_words
from anchorkit.report.json import Payload, dataset_payload

if TYPE_CHECKING:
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
    if plan.config.generator:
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
