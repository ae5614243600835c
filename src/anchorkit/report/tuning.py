"""The outcome of `check` or `tune`, as blocks."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

from anchorkit.detector.anchors import level_name, pairs
from anchorkit.report.blocks import (
    Block,
    Code,
    Points,
    Table,
    Text,
    counted,
    input_words,
    name,
    percent,
)
from anchorkit.report.inspection import dataset_words, trainer_words
from anchorkit.tuning.metrics import METRICS

if TYPE_CHECKING:
    from anchorkit.configs import Config, Edit, Written
    from anchorkit.tuning.evaluation import Breakdown, Evaluation, Group, LevelUse
    from anchorkit.tuning.tuner import TuningResult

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
    yield replace(anchor_table(result), note=note)
    yield from diff_blocks(diff if verbose else _changed_lines(diff))
    yield Points("What to do", [*result.advice, *steps])


def _changed_lines(diff: str) -> str:
    """A cfg repeats its anchors in each head, so changes that are alike are shown once."""
    hunks = (re.findall(r"^[-+].*", hunk, re.M) for hunk in re.split("^@@", diff, flags=re.M)[1:])
    counts = Counter("\n".join(hunk) for hunk in hunks)
    text = "\n".join(hunk + f"   ({n} times)" * (n > 1) for hunk, n in counts.items())
    return text if text.count("\n") < _MAX_DIFF_LINES else "Many lines change. -v shows them."


def anchor_table(result: TuningResult) -> Table:
    """The anchors now and the new ones, each with the figures that their trainer's users know."""
    now, new = (result.config, result.before), (result.planned, result.after)
    # Placeholders are never trained with, so their figures would mislead.
    sides = {} if result.config.placeholders and result.after else {"now": now}
    columns = {title: _anchor_column(*side) for title, side in (sides | {"new": new}).items()}
    columns = {title: column for title, column in columns.items() if column}
    # A new level has no row in the first column, so the longest one gives the order.
    titles = dict.fromkeys(chain(*sorted(columns.values(), key=len, reverse=True)))
    rows = [[title, *(column.get(title, "-") for column in columns.values())] for title in titles]
    return Table("", ["", *columns], rows, names=3)


def _anchor_column(config: Config | None, side: Evaluation | None) -> dict[str, str]:
    if not (config and side):
        return {}
    idle = {level_name(level.stride) for level in side.levels if level.is_idle}
    summary = config.detector.anchors.summary
    rows = {title: words + " (idle)" * (title in idle) for title, words in summary.items()}
    if "unmatched" not in side.troubles:
        shares = side.troubles.items()
        return rows | {f"in training, {METRICS[key].label}": percent(x) for key, x in shares}
    rows["best possible recall (BPR)"] = f"{side.bpr:.4f}"
    rows["anchors per target"] = f"{side.anchors_per_target:.2f}"
    if side.detectable_px is not None:
        (low_w, low_h), (high_w, high_h) = side.detectable_px
        rows["can detect sizes (px)"] = f"{low_w:.3g}x{low_h:.3g} to {high_w:.0f}x{high_h:.0f}"
    return rows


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
    rows = [
        [METRICS[metric].label, *(percent(side.troubles[metric]) for side in sides)]
        for metric in result.before.troubles
    ]
    rows.append(["as labelled: never trained", *(f"{side.untrained:,}" for side in sides)])
    if result.before.mean_iou is not None:
        rows.append(["as labelled: mean IoU", *(f"{side.mean_iou:.3f}" for side in sides)])
    return Table("As the trainer sees the boxes", header, rows)


def level_tables(result: TuningResult) -> Iterator[Table]:
    decimals = result.config.detector.anchors.decimals
    for suffix, side in _sides(result).items():
        columns = {
            "level": [level_name(level.stride) for level in side.levels],
            "anchors": [_anchor_words(level, decimals) for level in side.levels],
            "boxes": [percent(level.share) for level in side.levels],
            "under a cell": [percent(level.coarse_share) for level in side.levels],
        }
        columns = {heading: cells for heading, cells in columns.items() if any(cells)}
        any_idle = any("*" in words for words in columns.get("anchors", ()))
        note = "* idle: trains on under 0.1% of the boxes" * any_idle
        rows = [*zip(*columns.values(), strict=True)]
        yield Table(f"Levels{suffix}", [*columns], rows, len(columns) - 2, note)


def _sides(result: TuningResult) -> dict[str, Evaluation]:
    """Each under the end of its tables' titles."""
    return {", now": result.before, ", new": result.after} if result.after else {"": result.before}


def _anchor_words(level: LevelUse, decimals: int) -> str:
    marked = zip(level.anchors.round(decimals), level.idle_anchors, strict=False)
    return "  ".join(pairs([wh]) + "*" * idle for wh, idle in marked)


def group_tables(result: TuningResult, max_classes: int) -> Iterator[Table]:
    """By size and by class, each table followed by the same one for the new anchors."""
    sides = _sides(result).items()
    tables = [breakdown_tables(side.breakdown, max_classes, suffix) for suffix, side in sides]
    return chain.from_iterable(zip(*tables, strict=True))


def breakdown_tables(breakdown: Breakdown, max_classes: int, suffix: str = "") -> Iterator[Table]:
    if breakdown.by_level:
        yield _group_table(f"By the level of the best anchor{suffix}", "level", breakdown.by_level)
    yield _group_table(f"By size{suffix}", "size", breakdown.by_size)
    classes, note = breakdown.by_class, ""
    if len(classes) > max_classes:
        note = f"The {max_classes} worst served of {len(classes):,} classes."
        classes = tuple(sorted(classes, key=_how_well_served)[:max_classes])
    yield _group_table(f"By class{suffix}", "class", classes, note)


def _how_well_served(group: Group) -> tuple[float, float]:
    shares = (share or 0 for name, share in group.means.items() if name != "mean_iou")
    return -sum(shares), group.means["mean_iou"] or 0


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


def check_steps(result: TuningResult) -> Iterator[str]:
    yield from _first_steps(result)
    if result.verdict == "keep":
        yield "Train with the model that you have."
    elif result.planned and result.planned is not result.config:
        yield f"Run `anchorkit tune` {result.config.origin.how_to_tune}."


def tune_steps(result: TuningResult, edit: Edit | None, writing: bool) -> Iterator[str]:
    """`edit` is None if there is no file to change."""
    yield from _first_steps(result)
    if edit and edit.changed and not writing:
        in_place = "`--write` to change the config, or " * edit.origin.is_saved
        yield f"Nothing was written. Add {in_place}`-o FILE` for a copy."
    if edit and (result.after or result.config.overrides.size):
        yield from edit.config.trainer.advice
    elif result.planned and result.lines:
        yield from result.planned.trainer.advice
    if result.verdict == "keep" and result.after:
        yield "The new anchors are there only because of `--force`."
    elif result.verdict == "keep":
        yield "Train with the model that you have."
    if result.after:
        yield from result.config.origin.after_tuning


def _first_steps(result: TuningResult) -> Iterator[str]:
    """Until these are done, the trainer ignores whatever anchors the config holds."""
    problems = result.config.problems
    return (f"{problem}." for problem in problems if problem.code == "hyp_overrides_anchors")


def paste_blocks(result: TuningResult) -> list[Block]:
    """The change to a model that has no file."""
    lines = result.planned and result.lines
    return [Code("Paste into your program", lines.rstrip())] if lines else []


def closing_blocks(written: Written | None, command: str | None, *, pending: bool) -> list[Block]:
    """What was written, and the command that trains it. `pending`: a change is not written."""
    done = "The config needs no change, so nothing was written." if written else ""
    if written and written.paths:
        backups = "".join(f" The old file is {backup}." for backup in written.backups)
        done = f"Wrote {', '.join(map(str, written.paths))}.{backups}"
    if not command:
        return [Text(done, "lead")] if done else []
    title = "After you write it, train with:" if pending else f"{done} Train with:".lstrip()
    return [Code(title, command)]
