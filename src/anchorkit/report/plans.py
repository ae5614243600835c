"""A plan, as blocks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from anchorkit.export.wording import input_words, pairs
from anchorkit.report.blocks import Block, Points, Table, Text, name, percent
from anchorkit.report.datasets import dataset_words

if TYPE_CHECKING:
    from anchorkit.tuning.planning.planner import Plan


def plan_blocks(plan: Plan) -> Iterator[Block]:
    yield Text(plan.reason, "lead")
    yield option_table(plan)
    yield Points("Good to know", plan.advice)
    yield setting(plan)


def option_table(plan: Plan) -> Table:
    has_tiles = any(option.tiling for option in plan.options)
    header = ["", "input", *["tiles"] * has_tiles, "strides", "cost", "accuracy", "small", "large"]
    rows = [
        [
            ">" * (option is plan.recommended) + "=" * option.is_present,
            pairs([option.input_size], "x"),
            *[pairs([option.tiles], "x") if option.tiling else "-"] * has_tiles,
            pairs([option.strides]),
            f"{option.cost:.2f}",
            f"{option.accuracy_kept:.0%}",
            percent(option.too_small),
            percent(option.too_large),
            f"{name(option.worst_class, 12)} {option.worst_class_kept:.0%}",
        ]
        for option in plan.options
    ]
    note = (
        "> recommended, = now. Accuracy: the estimated share of the mAP at unlimited cost; its "
        f"mean error is {100 * plan.accuracy_error:.0f} points. Small, large: boxes too small or "
        "too large for the levels."
    )
    return Table("", [*header, "worst class"], rows, names=0, note=note)


def setting(plan: Plan) -> Text:
    config, option = plan.config, plan.recommended
    cost = "from the number of pixels"
    if option.gflops:
        cost = f"{option.gflops / option.cost:.3g} GFLOPs"
    now = f"Cost 1 is {input_words(config.input_size, config.resize)} ({cost})."
    return Text(f"{dataset_words(plan.boxes)} {now}", "aside")
