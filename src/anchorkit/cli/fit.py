"""`anchorkit fit`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import click

from anchorkit.cli import options
from anchorkit.cli.shared import emit, progress, save_files
from anchorkit.errors import AnchorkitError


def _count_or_range(text: str) -> int | range:
    from anchorkit.fitting.sizes import checked_count

    found = re.fullmatch(r"(-?\d{1,9})(?:-(\d{1,9}))?", text.strip())
    if not found or (found[2] and int(found[2]) < int(found[1])):
        raise AnchorkitError(f"k is {text!r}; expected a number (9) or a rising range (3-12)")
    low = checked_count(int(found[1]))
    return range(low, checked_count(int(found[2])) + 1) if found[2] else low


@click.command("fit")
@options.data_paths
@click.option(
    "-k", default="9", show_default=True, metavar="N|A-B", help="Number of anchors, or a range."
)
@click.option("--size", default="640", show_default=True, metavar="N|WxH", help="Input size.")
@click.option(
    "--resize",
    type=options.RESIZES,
    default="letterbox",
    show_default=True,
    help="How images are brought to that size.",
)
@click.option(
    "--strides",
    default="8,16,32",
    show_default=True,
    callback=options.strides,
    metavar="A,B",
    help="The levels, for the lines to paste.",
)
@click.option(
    "--method",
    type=click.Choice(["search", "median", "mean", "euclidean"], case_sensitive=False),
    default="search",
    show_default=True,
    help="Maximise the score itself, or run a classic k-means.",
)
@click.option(
    "--objective",
    type=click.Choice(["iou", "ratio"], case_sensitive=False),
    default="iou",
    show_default=True,
    help="Mean IoU, or YOLOv5's ratio score.",
)
@click.option(
    "--prove", is_flag=True, help="Also prove a ceiling on the mean IoU of any k anchors."
)
@options.seed
@options.reading
@options.thumbnails
@options.outputs
def command(
    data: tuple[Path, ...],
    k: str,
    size: str,
    resize: Any,
    strides: list[int],
    method: Any,
    objective: Any,
    prove: bool,
    seed: int,
    report: Path | None,
    plot: Path | None,
    thumbnails: bool,
    as_json: bool,
    **reading: Any,
) -> None:
    """Find the anchors that cover a dataset's boxes best.

    DATA is a labels file, a folder, an image list, a data.yaml, a Darknet .data file or an archive.
    For anchors to train with, prefer `anchorkit tune`.
    """
    from anchorkit.geometry.placement import size_wh
    from anchorkit.report.fits import fitted_blocks
    from anchorkit.report.json import fitted_payload
    from anchorkit.trial.inputs import read_dataset
    from anchorkit.tuning.dataset_fit import fit_dataset

    # A mistake in these is reported before a long read, not after it.
    count, input_wh = _count_or_range(k), size_wh(size)
    with progress("Reading the dataset") as update:
        boxes = read_dataset(data, progress=update, **reading).sized_for(resize, update)
    fitted = fit_dataset(
        boxes,
        count,
        size=input_wh,
        resize=resize,
        strides=strides,
        method=method,
        objective=objective,
        seed=seed,
        prove=prove,
    )
    save_files(fitted, data, report, plot, thumbnails)
    emit(as_json, fitted_payload(fitted), fitted_blocks(fitted))
