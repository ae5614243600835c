"""Steps that several commands share: calling the library, and showing its result."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

import anchorkit as ak
from anchorkit.report.blocks import Block, problem_blocks
from anchorkit.report.json import Payload, dumps

if TYPE_CHECKING:
    from anchorkit.report.sections import Result

_T = TypeVar("_T")

_AFTER_S = 0.4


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

    reason = payload.get("reason", "")
    unsaid = [each for each in payload["problems"] if each.path or each.message not in reason]
    if problems := problem_blocks(unsaid):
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


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """Gives the `progress(done, total)` to pass to the library; None off a terminal."""
    start_s = time.monotonic()
    with ExitStack() as stack:

        @cache
        def bar() -> Callable[[int, int], None]:
            from rich.console import Console
            from rich.progress import Progress

            # No refresh thread, which would compete with the reader for the interpreter.
            bars = Progress(console=Console(stderr=True), transient=True, auto_refresh=False)
            task = stack.enter_context(bars).add_task(label)
            return lambda done, total: bars.update(task, completed=done, total=total, refresh=True)

        def update(done: int, total: int) -> None:
            if time.monotonic() - start_s > _AFTER_S:
                bar()(done, total)

        yield update if sys.stderr.isatty() else None
