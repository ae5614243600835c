"""What to tell a user to do about a config."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from anchorkit.report.blocks import Block, Code, Text

if TYPE_CHECKING:
    from anchorkit.configs import Edit, Written
    from anchorkit.tuning.result import TuningResult


def check_steps(result: TuningResult) -> Iterator[str]:
    yield from _first_steps(result)
    if result.verdict == "keep":
        yield "Train with the model that you have."
    else:
        yield f"Run `anchorkit tune` {result.config.origin.how_to_tune}."


def tune_steps(result: TuningResult, edit: Edit | None, writing: bool) -> Iterator[str]:
    """`edit` is None if there is no file to change."""
    yield from _first_steps(result)
    if edit and edit.changed and not writing:
        yield "Nothing was written. Add `--write` to change the config, or `-o FILE` for a copy."
    if edit and (result.after or result.config.overrides.size):
        yield from edit.config.trainer.advice
    elif result.planned and result.lines:
        yield from result.planned.trainer.advice
    if not result.after:
        if result.verdict == "keep":
            yield "Train with the model that you have."
        return
    if result.verdict == "keep":
        yield "The new anchors are there only because of `--force`."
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
    done = _written_words(written) if written else ""
    if not command:
        return [Text(done, "lead")] if done else []
    title = "After you write it, train with:" if pending else f"{done} Train with:".lstrip()
    return [Code(title, command)]


def _written_words(written: Written) -> str:
    if not written.paths:
        return "The config needs no change, so nothing was written."
    backups = "".join(f" The old file is {backup}." for backup in written.backups)
    return f"Wrote {', '.join(map(str, written.paths))}.{backups}"
