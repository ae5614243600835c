"""`anchorkit detect`."""

from __future__ import annotations

from itertools import takewhile
from pathlib import Path
from typing import Any

import click

from anchorkit.cli import options
from anchorkit.cli.shared import emit, progress

_LAYOUTS = "nchw nhwc nahwc nhwac nasc decoded decoded_fractions rows final final_fractions"
_ACTIVATED = {"true": True, "false": False, "except_wh": "except_wh"}


def _pairs(_ctx: click.Context, _param: click.Parameter, values: tuple[str, ...]) -> Any:
    try:
        pairs = [(float(scale), int(zero)) for scale, zero in (each.split(",") for each in values)]
    except ValueError:
        raise click.BadParameter("expected a scale and a zero point, as in 0.0039,-128") from None
    return pairs[0] if len(pairs) == 1 else pairs or None


@click.command("detect")
@click.argument("paths", nargs=-1, required=True, type=options.PATH, metavar="MODEL IMAGE...")
@click.option(
    "--config", type=options.PATH, help="Config or checkpoint for outputs that are not decoded."
)
@click.option("-o", "--output", type=options.PATH, help="Draw the boxes: an image or a folder.")
@click.option("--names", type=options.PATH, help="Class names: one a line, or a data.yaml.")
@click.option(
    "--conf",
    "conf_thresh",
    type=click.FloatRange(0, 1),
    help="Minimum confidence.  [default: 0.25; 0.5 for v2 and v3]",
)
@click.option(
    "--nms",
    "nms_thresh",
    type=click.FloatRange(0, 1),
    help="Overlap above which a box is dropped.  [default: 0.45; 0.7 for YOLOv8 and later]",
)
@click.option("--size", metavar="N|WxH", help="Input size, if the model does not fix it.")
@click.option(
    "--resize",
    type=click.Choice(["letterbox", "stretch"], case_sensitive=False),
    help="How images are resized.  [default: the trainer's]",
)
@click.option(
    "--layout",
    type=click.Choice(_LAYOUTS.split(), case_sensitive=False),
    help="Order of the outputs' axes.  [default: from their shapes]",
)
@click.option(
    "--activated",
    type=click.Choice(list(_ACTIVATED), case_sensitive=False),
    callback=lambda _ctx, _param, word: _ACTIVATED.get(word),
    help="Whether the sigmoid was applied.  [default: from the values]",
)
@click.option(
    "--quantization",
    multiple=True,
    callback=_pairs,
    metavar="SCALE,ZERO_POINT",
    help="For integer outputs: once for all, or once for each in their order.",
)
@options.tiling(help="Run on tiles of this size in image pixels, and merge the boxes.")
@options.as_json
def command(paths: tuple[Path, ...], as_json: bool, **settings: Any) -> None:
    """Run an ONNX model on images, or decode outputs saved on a board.

    MODEL is an ONNX file, or the .npy or .npz files of one batch's outputs, for which the images
    are optional. An IMAGE may be a folder.
    """
    from anchorkit.inference import detect_files
    from anchorkit.models.saved_outputs import is_dump
    from anchorkit.report.detections import run_blocks, run_payload

    sources = list(takewhile(is_dump, paths)) or [paths[0]]
    with progress("Detecting") as update:
        run = detect_files(sources, paths[len(sources) :], progress=update, **settings)
    emit(as_json, run_payload(run), run_blocks(run, shows_layout=is_dump(paths[0])))
