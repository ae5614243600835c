"""`anchorkit plan`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import anchorkit as ak
from anchorkit.cli import options
from anchorkit.cli.shared import emit, progress, save_files


@click.command("plan")
@click.argument("paths", nargs=-1, required=True, type=options.PATH, metavar="DATA... [CONFIG]")
@click.option("--max-cost", type=float, help="A budget, where the config as it stands costs 1.")
@click.option("--max-gflops", type=float, help="A budget in GFLOPs for the mean image.")
@click.option(
    "--measure", is_flag=True, help="Run an ONNX export at the options, and go by its measured mAP."
)
@click.option("--names", type=options.PATH, help="The model's class names, for --measure.")
@options.model
@options.reading
@options.outputs
def command(
    paths: tuple[Path, ...], report: Path | None, plot: Path | None, as_json: bool, **settings: Any
) -> None:
    """Find the input size, shape, levels and tiles that a dataset needs.

    CONFIG is a trainer's config or a trained model, with or without anchors, or torchvision:NAME.
    Without it, the plan is for a YOLO with three levels at 640x640.
    """
    from anchorkit.report.plans import plan_blocks, plan_payload
    from anchorkit.trial.inputs import split_paths

    with progress("Reading the dataset" + " and measuring" * settings["measure"]) as update:
        plan = ak.plan(*split_paths(paths), progress=update, **settings)
    save_files(plan, paths, report, plot)
    emit(as_json, plan_payload(plan), plan_blocks(plan))
