"""`anchorkit check` and `anchorkit tune`."""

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
def check(
    data: tuple[Path, ...],
    config: Path,
    report: Path | None,
    plot: Path | None,
    thumbnails: bool,
    verbose: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Say whether a model's anchors and limits suit a dataset.

    CONFIG is a trainer's config, a trained model, or torchvision:NAME with the name of a builder.
    The exit status is 0 for keep and 1 for change.
    """
    from anchorkit.report.tuning import check_steps, tuning_blocks

    result = run_on(ak.check, data, config, **settings)
    steps = list(check_steps(result))
    save_files(result, [*data, config], report, plot, thumbnails, steps)
    emit(as_json, tuning_payload(result), tuning_blocks(result, steps, verbose=verbose))
    click.get_current_context().exit(1 if result.verdict == "change" else 0)


@click.command("tune")
@options.trainer
@click.option("--write", is_flag=True, help="Change CONFIG itself, and keep a backup.")
@click.option("-o", "--output", type=options.PATH, metavar="FILE", help="Write a changed copy.")
@click.option("--force", is_flag=True, help="Propose new anchors whatever the verdict.")
@click.option(
    "--free-counts",
    is_flag=True,
    help="Let levels have more or fewer anchors. Many boards' post-processors cannot follow.",
)
@click.option(
    "--decimals",
    is_flag=True,
    help="Give sides under 10 px a decimal, which some programs cannot read.",
)
@click.option(
    "--classes-from-data", is_flag=True, help="Also set the number of classes to the dataset's."
)
@click.option(
    "--strides",
    callback=options.strides,
    metavar="A,B",
    help="Also drop or add levels, so that the model has these.",
)
@options.seed
@options.reading
@options.outputs
def tune(
    data: tuple[Path, ...],
    config: Path,
    write: bool,
    output: Path | None,
    report: Path | None,
    plot: Path | None,
    thumbnails: bool,
    verbose: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Find anchors, levels or reg_max, and write them into a config.

    Nothing is written without --write or -o. For torchvision:NAME it prints the lines to paste.
    """
    from anchorkit.configs import names_builder
    from anchorkit.configs.train_command import train_command
    from anchorkit.report.tuning import closing_blocks, paste_blocks, tune_steps, tuning_blocks

    if write and output:
        raise ak.AnchorkitError("--write changes CONFIG itself and -o writes a copy; give one")
    writing = write or output is not None
    if writing and names_builder(config):
        ak.read_config(config).require_file()
    result = run_on(ak.tune, data, config, **settings)
    edit = result.plan_edit(output) if writing or result.config.origin.file else None
    steps, diff = list(tune_steps(result, edit, writing)), edit.diff if edit else ""
    # The config is written last, so that it stays as it was if anything else fails.
    save_files(result, [*data, config], report, plot, thumbnails, steps)
    written = ak.apply_edit(edit) if edit and writing else None

    command = train_command(
        result.planned or result.config,
        path=output or config,
        data=data[0] if len(data) == 1 else None,
        from_scratch=result.from_scratch,
        keep_anchors=bool(result.after)
        and "autoanchor" in {r.code for r in result.recommendations},
    )
    pending = edit is not None and edit.changed and not writing
    ending = closing_blocks(written, command, pending=pending)
    blocks = [*tuning_blocks(result, steps, diff, verbose=verbose), *paste_blocks(result), *ending]
    payload = {**tuning_payload(result), "diff": diff, "steps": steps, "written": written}
    payload["command"] = command
    emit(as_json, payload, blocks)
