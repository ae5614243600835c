"""`anchorkit tile`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import anchorkit as ak
from anchorkit.cli import options
from anchorkit.cli.shared import emit, progress
from anchorkit.report.blocks import Block, Code, Table, Text


@click.command("tile")
@options.data_paths
@click.option("-o", "--output", "folder", type=options.PATH, required=True, help="A new folder.")
@options.tiling(default="640", show_default=True, help="A tile's size, in image pixels.")
@click.option("--size", metavar="N|WxH", help="The input size that you will train with.")
@click.option("--cut-val", is_flag=True, help="Also cut the validation images.")
@click.option(
    "--as",
    "form",
    type=click.Choice(["yolo", "coco"], case_sensitive=False),
    default="yolo",
    show_default=True,
    help="YOLO's folders with a data.yaml, or COCO's JSON.",
)
@options.reading
@options.as_json
def command(data: tuple[Path, ...], folder: Path, as_json: bool, **settings: Any) -> None:
    """Cut a dataset into tiles to train on."""
    from anchorkit.configs.train_command import shell_line
    from anchorkit.geometry.placement import size_wh

    with progress("Cutting") as update:
        done = ak.cut_tiles(data, folder, progress=update, **settings)
    tiling, commands, is_cut = done.tiling, {}, bool(done.splits["train"]["tiles"])
    if settings["form"] == "yolo":
        size = settings["size"] or (is_cut and tiling.tile_wh)
        flags = [f"imgsz={max(size_wh(size))}"] if size else []
        commands["train"] = ["yolo", "train", "model=yolo11n.pt", f"data={done.data}", *flags]
    tiles = ["--tile", settings["tile"], "--overlap", str(tiling.overlap)]
    tiles += ["--no-whole"] * (not tiling.whole_image)
    commands["eval"] = ["anchorkit", "eval", str(done.validation), "best.onnx", *tiles * is_cut]
    lines = {step: shell_line(words) for step, words in commands.items()}
    header = ["split", *(key.replace("_", " ") for key in done.splits["train"])]
    rows = [[split, *(f"{n:,}" for n in counts.values())] for split, counts in done.splits.items()]
    cut = f"Training boxes that fit into no tile: {done.not_held:,}."
    cut = cut if is_cut else "No image was cut, as each fits into one tile."
    blocks: list[Block] = [
        Text(f"Wrote {done.data}. Its labels are boxes only.", "lead"),
        Table("", header, rows, note=" ".join([cut, *done.assumptions])),
        Code("Train on it, and score with the same tiles", "\n".join(lines.values())),
    ]
    emit(as_json, {**vars(done), "commands": lines}, blocks)
