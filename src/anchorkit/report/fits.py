"""A fit, as blocks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from anchorkit.export.wording import darknet_lines, input_words, number, yolov5_lines
from anchorkit.report.blocks import Block, Code, Table, Text, counted, percent
from anchorkit.report.inspection import dataset_words

if TYPE_CHECKING:
    from anchorkit.fitting import Fit, Sweep
    from anchorkit.tuning.dataset_fit import DatasetFit


def fitted_blocks(fitted: DatasetFit) -> list[Block]:
    return [
        *fitted_lead(fitted),
        *fitted_tables(fitted),
        *fitted_lines(fitted),
        *next_steps(fitted),
    ]


def fitted_lead(fitted: DatasetFit) -> Iterator[Block]:
    yield headline(fitted.fit)
    if fitted.upper_bound is not None:
        # Rounded up, so that what is printed is still a ceiling.
        ceiling = -(-fitted.upper_bound // 1e-4) * 1e-4
        yield Text(
            f"Proved: no {counted(len(fitted.fit.anchors), 'anchor')} can reach a mean IoU above "
            f"{min(ceiling, 1):.4f} on these boxes."
        )
    assumed = f"Assumed {input_words(fitted.input_size, fitted.resize)} (--size, --resize)."
    yield Text(" ".join([dataset_words(fitted.boxes), assumed]), "aside")


def fitted_tables(fitted: DatasetFit) -> Iterator[Block]:
    if fitted.sweep:
        yield sweep_table(fitted.sweep)
    table = anchor_table(fitted.fit)
    rows = [
        [*row, f"{w:.4g}", f"{h:.4g}"]
        for row, (w, h) in zip(table.rows, fitted.fractions, strict=True)
    ]
    yield Table("Anchors in input pixels", [*table.header, "w / input", "h / input"], rows, 0)


def fitted_lines(fitted: DatasetFit) -> list[Block]:
    return [
        Code("Darknet cfg, in every [yolo] section", darknet_lines(fitted)),
        Code("YOLOv5 or YOLOv7 model YAML", yolov5_lines(fitted)),
    ]


def next_steps(fitted: DatasetFit) -> Iterator[Block]:
    yield from (Text(f"Warning: {warning}", "warning") for warning in fitted.warnings)
    yield Text(
        "Each level gets an equal number of these anchors, by rising area (--strides). A higher "
        "mean IoU does not mean a better detector. Before training, run `anchorkit tune DATA "
        "CONFIG`: it places anchors by stride, and tells you when the ones you have are as good."
    )


def headline(fit: Fit) -> Text:
    ratio = f" and ratio score {fit.score:.4f}" if fit.objective == "ratio" else ""
    anchors = counted(len(fit.anchors), "anchor")
    return Text(f"Mean IoU {fit.mean_iou:.4f}{ratio} with {anchors} (method {fit.method})", "lead")


def anchor_table(fit: Fit) -> Table:
    rows = [
        [number(w), number(h), percent(share), f"{iou:.3f}"]
        for (w, h), share, iou in zip(fit.anchors, fit.shares, fit.anchor_iou, strict=True)
    ]
    return Table("Anchors", ["width", "height", "boxes", "mean IoU"], rows, 0)


def sweep_table(sweep: Sweep) -> Table:
    held_out = [f"{iou:.4f}" for iou in sweep.held_out_iou or ()] or ["-"] * len(sweep.fits)
    rows = [
        [str(k), f"{fit.mean_iou:.4f}", iou, "<" if fit is sweep.enough else ""]
        for k, fit, iou in zip(sweep.ks, sweep.fits, held_out, strict=True)
    ]
    enough = len(sweep.enough.anchors)
    where = "held-out images" if sweep.held_out_iou else "the fitted images (too few to hold out)"
    note = (
        f"k = {enough} is enough: after it, each anchor adds under 0.01 on {where}."
        if enough < sweep.ks[-1]
        else f"More anchors may help: up to k = {enough}, each adds 0.01 or more on {where}."
    )
    header = ["k", "fitted", "held out", ""]
    return Table("Mean IoU against k", header, rows, 0, note if len(rows) > 1 else "")
