"""`anchorkit check`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import anchorkit as ak
from anchorkit.cli import options
from anchorkit.cli.shared import emit, run_on, save_files
from anchorkit.report.json import tuning_payload


@click.command("check")
@options.trainer
@options.seed
@options.reading
@options.outputs
def command(
    data: tuple[Path, ...],
    config: Path,
    report: Path | None,
    plot: Path | None,
    thumbnails: bool,
    verbose: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Say whether a model's anchors are right for a dataset.

    CONFIG is a trainer's config, a trained model, or torchvision:NAME with the name of a builder.
    The exit status is 0 for keep and 1 for change.
    """
    from anchorkit.report.steps import check_steps
    from anchorkit.report.tuning import tuning_blocks

    result = run_on(ak.check, data, config, **settings)
    steps = list(check_steps(result))
    save_files(result, [*data, config], report, plot, thumbnails, steps)
    emit(as_json, tuning_payload(result), tuning_blocks(result, steps, verbose=verbose))
    click.get_current_context().exit(1 if result.verdict == "change" else 0)
