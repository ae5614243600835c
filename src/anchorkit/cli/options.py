"""Options that several commands share."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import click

from anchorkit.datasets import FORMATS
from anchorkit.errors import AnchorkitError

Decorator: TypeAlias = Callable[[Any], Any]

# Whether a path exists is for the library to say, in its own words.
PATH = click.Path(path_type=Path, readable=False)
RESIZES = click.Choice(["letterbox", "stretch", "none"], case_sensitive=False)


def _together(*decorators: Decorator) -> Decorator:
    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def _split_commas(_ctx: click.Context, _param: click.Parameter, values: tuple[str, ...]) -> Any:
    return [name.strip() for value in values for name in value.split(",")] or None


def strides(_ctx: click.Context, _param: click.Parameter, text: str | None) -> list[int] | None:
    if text is not None and not re.fullmatch(r"[1-9]\d{0,5}(, ?[1-9]\d{0,5})*", text):
        raise AnchorkitError(f"--strides is {text!r}; expected whole numbers, such as 8,16,32")
    return None if text is None else [int(word) for word in text.split(",")]


def _output_file(name: str, suffixes: tuple[str, ...], metavar: str, words: str) -> Decorator:
    """Refuses before any work is done. The suffix keeps a mistake from overwriting labels."""

    def checked(_ctx: click.Context, _param: click.Parameter, path: Path | None) -> Path | None:
        if path and path.suffix.lower() not in suffixes:
            raise click.BadParameter(f"{path} must end in {' or '.join(suffixes)}")
        if path and not path.parent.is_dir():
            raise click.BadParameter(f"there is no folder {path.parent}")
        return path

    return click.option(name, type=PATH, callback=checked, metavar=metavar, help=words)


data_paths = click.argument("data", nargs=-1, required=True, type=PATH)
seed = click.option("--seed", default=0, show_default=True, help="Same seed, same anchors.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead.")
thumbnails = click.option(
    "--thumbnails", is_flag=True, help="Show the worst-served boxes in the --report."
)
hyp = click.option("--hyp", type=PATH, help="YOLOv5's or YOLOv7's hyperparameter file.")
model_strides = click.option(
    "--model-strides",
    metavar="8,16,32|MODEL",
    help="The strides of a modified model whose layers leave doubt, or its checkpoint.",
)

reading = _together(
    click.option("--split", metavar="NAME", help="Split to read, or all.  [default: training]"),
    click.option(
        "--classes",
        multiple=True,
        callback=_split_commas,
        metavar="A,B",
        help="Only these classes, by name or id.",
    ),
    click.option("--skip-difficult", is_flag=True, help="Leave out boxes marked difficult."),
    click.option("--image-size", metavar="WxH", help="Size of images that cannot be found."),
    click.option(
        "--format",
        type=click.Choice(FORMATS, case_sensitive=False),
        metavar="NAME",
        help=f"Usually recognised from the files. One of: {', '.join(FORMATS)}.",
    ),
    click.option("--strict", is_flag=True, help="Stop at any problem in the labels."),
)
"""Keyword arguments of `read_boxes`."""

model = _together(
    click.option("--size", metavar="N|WxH", help="Input size.  [default: the config's]"),
    click.option("--resize", type=RESIZES, help="How images are resized.  [default: the config's]"),
    hyp,
    model_strides,
)
"""Keyword arguments of `read_config`."""

trainer = _together(
    # Not required here, where click would blame DATA for a missing CONFIG.
    click.argument("data", nargs=-1, type=PATH, metavar="DATA..."),
    click.argument("config", type=PATH),
    model,
    click.option(
        "--from-scratch", is_flag=True, help="You train from random weights, and do not fine-tune."
    ),
    click.option("-v", "--verbose", is_flag=True, help="Also show the tables and assumptions."),
    thumbnails,
)

outputs = _together(
    _output_file(
        "--report", (".html", ".htm"), "FILE.html", "Also write a page with plots and tables."
    ),
    _output_file("--plot", (".png", ".svg"), "FILE.png|svg", "Also save the main plot."),
    as_json,
)


def tiling(**tile: Any) -> Decorator:
    """The arguments are those of the option `--tile`."""
    return _together(
        click.option("--tile", metavar="N|WxH", **tile),
        click.option("--overlap", default=0.2, show_default=True, help="Of neighbouring tiles."),
        click.option("--whole/--no-whole", default=True, help="The whole image, beside its tiles."),
    )
