"""`anchorkit eval`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import click

import anchorkit as ak
from anchorkit.cli import detect, options, plan
from anchorkit.cli.shared import emit, progress, save_files

_MOST_IMAGES = 0.9
_OF_PLAN = "classes", "image_size", "format"
_OF_DETECT = "config", "names", "resize", "layout", "activated", "quantization"


@click.command("eval")
@click.argument("data", nargs=-1, type=options.PATH, metavar="DATA...")
@click.argument("model", type=options.PATH)
@click.option("--against", type=options.PATH, metavar="OTHER", help="Compare with this MODEL.")
@click.option(
    "--min-map", type=click.FloatRange(0, 1), help="Exit with status 1 below this mAP, as in 0.4."
)
@click.option(
    "--conf",
    "conf_thresh",
    type=click.FloatRange(0, 1),
    default=0.25,
    show_default=True,
    help="Confidence for precision, recall and misses.",
)
@click.option(
    "--nms",
    "nms_thresh",
    type=click.FloatRange(0, 1),
    help="Overlap above which a box is dropped.  [default: 0.7]",
)
@click.option(
    "--max-det",
    type=click.IntRange(1),
    help="Detections for an image.  [default: 300; all of saved predictions]",
)
@click.option("--size", metavar="N|WxH", help="Input size; a fixed export takes any smaller one.")
@click.option("--split", metavar="NAME", help="Split to score, or all.  [default: validation]")
@click.option("-v", "--verbose", is_flag=True, help="Show every class.")
@click.option("--thumbnails", is_flag=True, help="Show missed boxes in the --report.")
@options.tiling(help="Run on tiles of this size in image pixels, and merge the boxes.")
@options.outputs
def command(
    data: tuple[Path, ...],
    model: Path,
    min_map: float | None,
    verbose: bool,
    thumbnails: bool,
    report: Path | None,
    plot: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Score a trained model on a dataset, and say why it misses.

    MODEL is an ONNX file, COCO's results JSON, a folder of YOLO text files with confidences, or a
    folder of outputs saved on a board, one .npz for each image.
    """
    from anchorkit.models import looks_like_model
    from anchorkit.report.blocks import Text
    from anchorkit.report.scores import scores_blocks, scores_payload

    if min_map is not None and math.isnan(min_map):
        raise click.BadParameter("expected a number from 0 to 1", param_hint="--min-map")
    if not data or looks_like_model(data[0]):
        raise ak.AnchorkitError("expected DATA first, and then MODEL")
    if thumbnails and not report:  # before the wait, and not after it
        raise ak.AnchorkitError("--thumbnails are for the page, so it needs --report")
    with progress("Scoring") as update:
        scores = ak.evaluate(data, model, progress=update, **settings)
    save_files(scores, [*data, model], report, plot, thumbnails)
    blocks = [*scores_blocks(scores, all_classes=verbose)]
    failure = ""
    if min_map is not None and scores.map < min_map:
        failure = f"mAP is {scores.map:.4f}, below --min-map {min_map}."
    elif min_map is not None and scores.images < _MOST_IMAGES * scores.truth.n_images:
        failure = f"--min-map needs scores for {_MOST_IMAGES:.0%} of the images."
    emit(as_json, scores_payload(scores), [Text(failure, "change"), *blocks] if failure else blocks)
    click.get_current_context().exit(int(bool(failure)))


command.params += [p for p in plan.command.params if p.name in _OF_PLAN]
command.params += [p for p in detect.command.params if p.name in _OF_DETECT]
