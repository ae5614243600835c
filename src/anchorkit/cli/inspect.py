"""`anchorkit inspect`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import anchorkit as ak
from anchorkit.cli import options
from anchorkit.cli.shared import emit, progress
from anchorkit.export.board_formats import BOARD_FORMATS, export_anchors
from anchorkit.report import json
from anchorkit.report.blocks import Text

if TYPE_CHECKING:
    from anchorkit.geometry.placement import Resize


@click.command("inspect")
@click.argument("paths", nargs=-1, required=True, type=options.PATH, metavar="PATH...")
@click.option("--config", type=options.PATH, help="Say where a model differs from this config.")
@click.option(
    "--as",
    "port",
    type=click.Choice(list(BOARD_FORMATS), case_sensitive=False),
    help="Print only the anchors, in the form that a port needs.",
)
@click.option("--size", metavar="N|WxH", help="Input size. A dataset's boxes are shown at it.")
@click.option("--resize", type=options.RESIZES, help="How images are resized to --size.")
@options.hyp
@options.model_strides
@options.reading
@options.as_json
def command(
    paths: tuple[Path, ...],
    config: Path | None,
    port: str | None,
    size: str | None,
    resize: Resize | None,
    hyp: Path | None,
    model_strides: str | None,
    as_json: bool,
    **reading: Any,
) -> None:
    """Show what is in a dataset, a config, a trained model or torchvision:NAME."""
    from anchorkit.configs import looks_like_config
    from anchorkit.models import looks_like_model
    from anchorkit.report.inspection import config_blocks

    path, maybe_head = paths[0], len(paths) == 1 and not reading["format"]
    is_model = maybe_head and looks_like_model(path)
    settings: dict[str, Any] = {"hyp": hyp, "model_strides": model_strides}
    # With these options a missing path was not meant as a dataset.
    is_mistyped = (config or any(settings.values())) and not path.exists()
    if port:
        _only("--as", "port", "size", *settings)
        model = ak.read_model(path) if is_model else None
        found = ak.read_config(model or path, size=size, **settings)
        names = model.class_names if model else ()
        click.echo(export_anchors(found, port, class_names=names), nl=False)
    elif is_model:
        _only("a model", "config", *settings, "as_json")
        _show_model(path, config, settings, as_json)
    elif maybe_head and (is_mistyped or looks_like_config(path)):
        found = ak.read_config(path, size=size, resize=resize, **settings)
        found.require_anchors()
        _only("a config", "size", "resize", *settings, "as_json")
        emit(as_json, json.config_payload(found), config_blocks(found))
    else:
        _only("a dataset", *reading, "size", "resize", "as_json")
        if resize and not size:
            raise ak.AnchorkitError("--resize needs --size, the input that images are resized to")
        _show_dataset(paths, reading, size, resize or "letterbox", as_json)


def _only(what: str, *names: str) -> None:
    """Refuses any option that was given but is not among `names`."""
    context = click.get_current_context()
    for option in context.command.params:
        if option.name not in ("paths", *names) and context.params.get(option.name or ""):
            raise ak.AnchorkitError(f"{option.opts[0]} does not go with {what}")


def _show_dataset(
    paths: Sequence[Path], reading: dict[str, Any], size: str | None, resize: Resize, as_json: bool
) -> None:
    from anchorkit.datasets import summarise
    from anchorkit.report.inspection import summary_blocks
    from anchorkit.trial.inputs import read_dataset

    with progress("Reading the dataset") as update:
        boxes = read_dataset(paths, progress=update, **reading)
        summary = summarise(boxes, update, size=size, resize=resize)
    emit(as_json, json.summary_payload(boxes, summary), summary_blocks(boxes, summary))


def _show_model(path: Path, config: Path | None, settings: dict[str, Any], as_json: bool) -> None:
    from anchorkit.report.inspection import model_blocks

    model = ak.read_model(path)
    payload, blocks = json.model_payload(model), list(model_blocks(model))
    if config:
        from anchorkit.inference import compare

        differences = compare(model, ak.read_config(config, **settings))
        payload["problems"] += differences
        if differences:
            blocks.append(Text(f"The model differs from {config}: see the problems.", "change"))
        elif model.head:
            blocks.append(Text(f"The model agrees with {config}.", "keep"))
    emit(as_json, payload, blocks)
