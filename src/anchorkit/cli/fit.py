"""`anchorkit fit`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import click

import anchorkit as ak
from anchorkit.cli import options
from anchorkit.cli.shared import emit, progress, save_files


@click.command("fit", context_settings={"show_default": True})
@options.data_paths
@click.option("-k", default="9", metavar="N|A-B", help="Number of anchors, or a range.")
@click.option("--size", default="640", metavar="N|WxH", help="Input size.")
@click.option(
    "--resize",
    type=options.RESIZES,
    default="letterbox",
    help="How images are brought to that size.",
)
@click.option(
    "--strides",
    default="8,16,32",
    callback=options.strides,
    metavar="A,B",
    help="The levels, for the lines to paste.",
)
@click.option(
    "--method",
    type=click.Choice(["search", "median", "mean", "euclidean"], case_sensitive=False),
    default="search",
    help="Maximise the score itself, or run a classic k-means.",
)
@click.option(
    "--objective",
    type=click.Choice(["iou", "ratio"], case_sensitive=False),
    default="iou",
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
    prove: bool,
    report: Path | None,
    plot: Path | None,
    thumbnails: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Find the anchors that cover a dataset's boxes best.

    DATA is a labels file, a folder, an image list, a data.yaml, a Darknet .data file or an archive.
    For anchors to train with, prefer `anchorkit tune`.
    """
    from anchorkit.geometry.placement import size_wh
    from anchorkit.report.fits import DatasetFit, fitted_blocks
    from anchorkit.report.json import fitted_payload
    from anchorkit.trial.inputs import read_dataset

    # A mistake in these is reported before a long read, not after it.
    count, input_wh = _count_or_range(k), size_wh(size)
    search = {name: settings.pop(name) for name in ("method", "objective", "seed")}
    with progress("Reading the dataset") as update:
        boxes = read_dataset(data, progress=update, **settings).sized_for(resize, update)
    wh_px, sweep = boxes.wh_at(input_wh, resize), None
    if isinstance(count, range):
        sweep = ak.sweep(wh_px, count, image_index=boxes.image_index, rounded=True, **search)
        fit = sweep.enough
    else:
        fit = ak.fit(wh_px, count, rounded=True, **search)
    ceiling = ak.upper_bound(wh_px, len(fit.anchors)) if prove else None
    fitted = DatasetFit(fit, sweep, ceiling, boxes, wh_px, input_wh, resize, sorted(set(strides)))
    save_files(fitted, data, report, plot, thumbnails)
    emit(as_json, fitted_payload(fitted), fitted_blocks(fitted))


def _count_or_range(text: str) -> int | range:
    from anchorkit.fitting.sizes import checked_count

    found = re.fullmatch(r"(-?\d{1,9})(?:-(\d{1,9}))?", text.strip())
    if not found or (found[2] and int(found[2]) < int(found[1])):
        raise ak.AnchorkitError(f"k is {text!r}; expected a number (9) or a rising range (3-12)")
    low = checked_count(int(found[1]))
    return range(low, checked_count(int(found[2])) + 1) if found[2] else low
