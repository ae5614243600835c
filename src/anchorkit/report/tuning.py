"""The outcome of `check` or `tune`, as blocks."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

from anchorkit.detector.anchors import level_name, pairs
from anchorkit.export.wording import input_words
from anchorkit.report.blocks import Block, Code, Points, Table, Text, counted, name, percent
from anchorkit.report.configs import generator_rows, trainer_words
from anchorkit.report.datasets import dataset_words
from anchorkit.tuning.metrics import METRICS

if TYPE_CHECKING:
    from anchorkit.tuning.box_stats import Breakdown, Group
    from anchorkit.tuning.evaluation import Evaluation, LevelUse
    from anchorkit.tuning.result import TuningResult

_MAX_DIFF_LINES = 20


def tuning_blocks(
    result: TuningResult, steps: Sequence[str], diff: str = "", *, verbose: bool
) -> Iterator[Block]:
    """For a terminal. The details come first, so that the last screen holds the answer."""
    if verbose:
        yield setting(result)
        yield from level_tables(result)
        yield from group_tables(result, max_classes=6)
        yield comparison(result)
    yield Text(f"{verdict(result).text}\n{result.expectation.text}", result.verdict)
    config = result.config
    note = (
        f"For {counted(len(result.boxes), 'box', 'boxes')} and {config.trainer.name}, with "
        f"{input_words(config.input_size, config.resize)}.{' -v shows more.' * (not verbose)}"
    )
    yield Text(note, "aside") if config.is_anchor_free else replace(anchor_table(result), note=note)
    yield from diff_blocks(diff if verbose else _changed_lines(diff))
    yield Points("What to do", [*result.advice, *steps])


def _changed_lines(diff: str) -> str:
    """A cfg repeats its anchors in each head, so changes that are alike are shown once."""
    hunks = (re.findall(r"^[-+].*", hunk, re.M) for hunk in re.split("^@@", diff, flags=re.M)[1:])
    counts = Counter("\n".join(hunk) for hunk in hunks)
    text = "\n".join(hunk + f"   ({n} times)" * (n > 1) for hunk, n in counts.items())
    return text if text.count("\n") < _MAX_DIFF_LINES else "Many lines change. -v shows them."


def anchor_table(result: TuningResult) -> Table:
    if result.config.generator:
        return _generator_table(result)
    # Placeholders are never trained with, so their figures would mislead.
    before = None if result.config.placeholders and result.after else result.before
    named = {"anchors now": before, "new anchors": result.after}
    sides = [side for side in named.values() if side]
    strides = sorted({level.stride for side in sides for level in side.levels})
    rows = [
        [level_name(stride), *(_level_words(side, stride) for side in sides)] for stride in strides
    ]
    rows += [
        ["best possible recall (BPR)", *(f"{side.bpr:.4f}" for side in sides)],
        ["anchors per target", *(f"{side.anchors_per_target:.2f}" for side in sides)],
    ]
    limits = [side.detectable_px for side in sides]
    if all(limit is not None for limit in limits):
        rows.append(["can detect sizes (px)", *map(_range_words, limits)])
    return Table("", ["", *(title for title, side in named.items() if side)], rows, names=3)


def _generator_table(result: TuningResult) -> Table:
    configs = [result.config, *[result.planned] * bool(result.after)]
    columns = [generator_rows(each.generator) for each in configs if each and each.generator]
    rows = [[title, *(column[title] for column in columns)] for title in columns[0]]
    header = ["", *["anchors now", "new anchors"][: len(columns)]]
    return Table("", header, [*rows, *_metric_rows(result)], names=3)


def _level_words(side: Evaluation, stride: int) -> str:
    levels = (level for level in side.levels if level.stride == stride)
    words = (pairs(x.anchors.round(3)) + " (idle)" * x.is_idle for x in levels)
    return "; ".join(words) or "-"


def _range_words(limits: Any) -> str:
    (low_w, low_h), (high_w, high_h) = limits
    return f"{low_w:.3g}x{low_h:.3g} to {high_w:.0f}x{high_h:.0f}"


def verdict(result: TuningResult) -> Text:
    return Text(f"Verdict: {result.verdict}. {result.reason}", result.verdict)


def guidance(result: TuningResult, steps: Sequence[str]) -> list[Points]:
    return [Points("What to do", steps), Points("Good to know", result.advice)]


def setting(result: TuningResult) -> Text:
    config, boxes = result.config, result.boxes
    sentences = [dataset_words(boxes), trainer_words(config), *config.assumptions]
    sentences.append(f"You {'train from scratch' if result.from_scratch else 'fine-tune'}.")
    return Text(" ".join(sentences), "aside")


def diff_blocks(diff: str) -> list[Code]:
    return [Code("Changes to the config", diff, is_diff=True)] if diff else []


def comparison(result: TuningResult) -> Table:
    sides = [side for side in (result.before, result.after) if side]
    header = ["", *["now", "new"][: len(sides)]]
    rows = _metric_rows(result)
    rows.append(["as labelled: never trained", *(f"{side.untrained:,}" for side in sides)])
    if result.before.mean_iou is not None:
        rows.append(["as labelled: mean IoU", *(f"{side.mean_iou:.3f}" for side in sides)])
    return Table("As the trainer sees the boxes", header, rows)


def _metric_rows(result: TuningResult) -> list[list[str]]:
    sides = [side for side in (result.before, result.after) if side]
    return [
        [METRICS[metric].label, *(percent(side.troubles[metric]) for side in sides)]
        for metric in result.before.troubles
    ]


def level_tables(result: TuningResult) -> Iterator[Table]:
    if result.config.is_anchor_free:
        rows = [[level_name(level.stride), percent(level.share)] for level in result.before.levels]
        yield Table("Levels", ["level", "boxes with a candidate cell"], rows)
        return
    # A generator's sides are results, not numbers that anyone wrote.
    decimals = 0 if result.config.generator else 3
    yield _level_table("Anchors now", result.before, decimals)
    if result.after:
        yield _level_table("New anchors", result.after, decimals)


def _level_table(title: str, evaluation: Evaluation, decimals: int) -> Table:
    rows = [
        [
            level_name(level.stride),
            _anchor_words(level, decimals),
            percent(level.share),
            percent(level.coarse_share),
        ]
        for level in evaluation.levels
    ]
    any_idle = any(any(level.idle_anchors) for level in evaluation.levels)
    note = "* idle: trains on under 0.1% of the boxes" if any_idle else ""
    return Table(title, ["level", "anchors", "boxes", "under a cell"], rows, 2, note)


def _anchor_words(level: LevelUse, decimals: int) -> str:
    marked = zip(level.anchors.round(decimals), level.idle_anchors, strict=True)
    return "  ".join(pairs([wh]) + "*" * idle for wh, idle in marked)


def group_tables(result: TuningResult, max_classes: int) -> Iterator[Table]:
    """By size and by class, each table followed by the same one for the new anchors."""
    now = "" if result.config.is_anchor_free else ", now"
    sides = {now: result.before, ", with the new anchors": result.after}
    tables = [
        breakdown_tables(side.breakdown, max_classes, suffix)
        for suffix, side in sides.items()
        if side
    ]
    return chain.from_iterable(zip(*tables, strict=True))


def breakdown_tables(breakdown: Breakdown, max_classes: int, suffix: str = "") -> Iterator[Table]:
    if breakdown.by_level:
        yield _group_table(f"By the level of the best anchor{suffix}", "level", breakdown.by_level)
    yield _group_table(f"By size{suffix}", "size", breakdown.by_size)
    classes, note = breakdown.by_class, ""
    if len(classes) > max_classes:
        note = f"The {max_classes} worst served of {len(classes):,} classes."
        classes = tuple(breakdown.worst_classes(max_classes))
    yield _group_table(f"By class{suffix}", "class", classes, note)


def _group_table(title: str, what: str, groups: Sequence[Group], note: str = "") -> Table:
    columns = {"untrained": "never trained"} | {key: m.column for key, m in METRICS.items()}
    kinds = [kind for kind, column in columns.items() if column and kind in groups[0].means]
    has_iou = groups[0].means["mean_iou"] is not None
    rows = [
        [
            name(group.name),
            f"{group.boxes:,}",
            *([f"{group.means['mean_iou']:.3f}"] if has_iou else []),
            *(percent(group.means[kind]) for kind in kinds),
        ]
        for group in groups
    ]
    header = [what, "boxes", *["mean IoU"] * has_iou, *(columns[kind] for kind in kinds)]
    return Table(title, header, rows, note=note)
