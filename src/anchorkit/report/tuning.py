"""The outcome of `check` or `tune`, as blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING

from anchorkit.detector.anchors import level_name
from anchorkit.export.wording import pairs
from anchorkit.report.blocks import Block, Code, Points, Table, Text, counted, name, percent
from anchorkit.report.configs import trainer_words
from anchorkit.report.datasets import dataset_words
from anchorkit.tuning.metrics import METRICS

if TYPE_CHECKING:
    from anchorkit.tuning.box_stats import Breakdown, Group
    from anchorkit.tuning.evaluation import Evaluation, LevelUse
    from anchorkit.tuning.result import TuningResult


def tuning_blocks(result: TuningResult, steps: Sequence[str], diff: str = "") -> list[Block]:
    """For a terminal, where the last lines are the ones in view."""
    return [
        setting(result),
        *level_tables(result),
        *group_tables(result, max_classes=6),
        comparison(result),
        *diff_blocks(diff),
        verdict(result),
        *guidance(result, steps),
    ]


def verdict(result: TuningResult) -> Text:
    return Text(f"Verdict: {result.verdict}. {result.reason}", result.verdict)


def guidance(result: TuningResult, steps: Sequence[str]) -> list[Points]:
    return [Points("What to do", steps), Points("Good to know", result.advice)]


def setting(result: TuningResult) -> Text:
    config, boxes = result.config, result.boxes
    sentences = [dataset_words(boxes), trainer_words(config), *config.assumptions]
    if config.classes not in (None, len(boxes.class_names)):
        sentences.append(
            f"The config has {counted(config.classes or 0, 'class', 'classes')} and the data "
            f"{len(boxes.class_names):,}, which does not matter to the anchors."
        )
    return Text(" ".join(sentences), "aside")


def diff_blocks(diff: str) -> list[Code]:
    return [Code("Changes to the config", diff, is_diff=True)] if diff else []


def comparison(result: TuningResult) -> Table:
    sides = [side for side in (result.before, result.after) if side]
    header = ["", *["now", "new"][: len(sides)]]
    rows = [
        [METRICS[metric].label, *(percent(side.troubles[metric]) for side in sides)]
        for metric in result.before.troubles
    ]
    note = ""
    if evidence := result.evidence:
        header.append("refit, held out")
        for row, value in zip(rows, evidence.new.values(), strict=True):
            row.append(percent(value))
        note = (
            f"Gain from a refit on {counted(evidence.images, 'held-out image')}: "
            f"{round(evidence.gain, 2) + 0:.2f} +/- {evidence.margin:.2f} (95%), "
            "where 1 is worth a change."
        )
    blank = [""] * bool(evidence)
    rows += [
        ["as labelled: never trained", *(f"{side.untrained:,}" for side in sides), *blank],
        ["as labelled: mean IoU", *(f"{side.mean_iou:.3f}" for side in sides), *blank],
    ]
    return Table("As the trainer sees the boxes", header, rows, note=note)


def level_tables(result: TuningResult) -> Iterator[Table]:
    yield _level_table("Anchors now", result.before)
    if result.after:
        yield _level_table("New anchors", result.after)


def _level_table(title: str, evaluation: Evaluation) -> Table:
    rows = [
        [
            level_name(level.stride),
            _anchor_words(level),
            percent(level.share),
            percent(level.coarse_share),
        ]
        for level in evaluation.levels
    ]
    any_idle = any(any(level.idle) and not level.disabled for level in evaluation.levels)
    note = "* idle: trains on under 0.1% of the boxes" if any_idle else ""
    return Table(title, ["level", "anchors", "boxes", "under a cell"], rows, 2, note)


def _anchor_words(level: LevelUse) -> str:
    if level.disabled:
        return f"disabled with {pairs(level.anchors[:1].round(3))}"
    marked = zip(level.anchors.round(3), level.idle, strict=True)
    return "  ".join(pairs([wh]) + "*" * idle for wh, idle in marked)


def group_tables(result: TuningResult, max_classes: int) -> Iterator[Table]:
    """By size and by class, each table followed by the same one for the new anchors."""
    sides = {", now": result.before, ", with the new anchors": result.after}
    tables = [
        breakdown_tables(side.breakdown, max_classes, suffix)
        for suffix, side in sides.items()
        if side
    ]
    return chain.from_iterable(zip(*tables, strict=True))


def breakdown_tables(breakdown: Breakdown, max_classes: int, suffix: str = "") -> Iterator[Table]:
    yield _group_table(f"By size{suffix}", "size", breakdown.by_size)
    classes, note = breakdown.by_class, ""
    if len(classes) > max_classes:
        note = f"The {max_classes} worst served of {len(classes):,} classes."
        classes = tuple(breakdown.worst_classes(max_classes))
    yield _group_table(f"By class{suffix}", "class", classes, note)


def _group_table(title: str, what: str, groups: Sequence[Group], note: str = "") -> Table:
    columns = {"untrained": "never trained"} | {key: m.column for key, m in METRICS.items()}
    kinds = [kind for kind, column in columns.items() if column and kind in groups[0].means]
    rows = [
        [
            name(group.name),
            f"{group.boxes:,}",
            f"{group.means['mean_iou']:.3f}",
            *(percent(group.means[kind]) for kind in kinds),
        ]
        for group in groups
    ]
    header = [what, "boxes", "mean IoU", *(columns[kind] for kind in kinds)]
    return Table(title, header, rows, note=note)
