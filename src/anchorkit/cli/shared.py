"""Steps that several commands share: calling the library, and showing its result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

import anchorkit as ak
from anchorkit.report.blocks import Block
from anchorkit.report.json import Payload, dumps
from anchorkit.report.problems import problem_blocks
from anchorkit.report.progress import progress

if TYPE_CHECKING:
    from anchorkit.report.sections import Result

_T = TypeVar("_T")


def run_on(call: Callable[..., _T], data: Sequence[Path], config: Path, **options: Any) -> _T:
    """`call(data, config, **options)`, with a progress bar."""
    if not data:
        raise ak.AnchorkitError(f"expected DATA and then CONFIG, but there is only {config}")
    with progress("Reading the dataset") as update:
        return call(data, config, progress=update, **options)


def emit(as_json: bool, payload: Payload, blocks: Iterable[Block]) -> None:
    """Print the payload alone, or its problems and then the blocks."""
    if as_json:
        click.echo(dumps(payload))
        return
    from anchorkit.report.terminal import show

    if problems := problem_blocks(payload["problems"]):
        show(problems, stderr=True)
        click.echo(err=True)
    show(blocks)


def save_files(
    result: Result,
    inputs: Sequence[Path],
    report: Path | None,
    plot: Path | None,
    thumbnails: bool = False,
    steps: Sequence[str] = (),
) -> None:
    if thumbnails and not report:
        raise ak.AnchorkitError("--thumbnails are for the page, so it needs --report")
    if plot:
        ak.save_plot(result, plot)
    if report:
        # Names without their folders, because people send the page to others.
        names = " ".join(each.resolve().name for each in inputs)
        title = f"anchorkit {click.get_current_context().info_name} {names}"
        ak.save_report(result, report, title=title, steps=steps, thumbnails=thumbnails)
