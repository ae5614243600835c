"""Anchors that were fitted without a config: as blocks, and as lines to paste into one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from anchorkit.datasets import Boxes
from anchorkit.detector.anchors import consecutive_masks, pairs, split_by_level
from anchorkit.errors import argument
from anchorkit.fitting import Fit, Sweep
from anchorkit.fitting.scoring import best_iou
from anchorkit.geometry.arrays import Floats
from anchorkit.geometry.placement import Resize
from anchorkit.report.blocks import Block, Code, Table, Text, counted, input_words, percent
from anchorkit.report.inspection import dataset_words
from anchorkit.trial.sampling import too_coarse
from anchorkit.tuning.evaluation import Breakdown, ServedBox, break_down, worst_boxes

# Half of an anchor's boxes are smaller than it, and augmentation halves them again.
_MIN_ANCHOR_CELLS = 2


@dataclass(frozen=True, eq=False)
class DatasetFit:
    """A fit in input pixels, with the settings that it assumes and its anchors split by level."""

    fit: Fit
    sweep: Sweep | None
    upper_bound: float | None
    boxes: Boxes
    wh_px: Floats
    input_size: tuple[int, int]
    resize: Resize
    strides: list[int]

    @property
    def counts(self) -> list[int]:
        """The anchors on each level: equal numbers, by rising area, as in the usual scripts."""
        k = len(self.fit.anchors)
        return [len(part) for part in np.array_split(range(k), min(len(self.strides), k))]

    @property
    def levels(self) -> dict[int, Floats]:
        return dict(zip(self.strides, split_by_level(self.fit.anchors, self.counts), strict=False))

    @property
    def level_shares(self) -> list[float]:
        return [float(part.sum()) for part in split_by_level(self.fit.shares, self.counts)]

    @cached_property
    def iou(self) -> Floats:
        """Each box's best shape IoU."""
        return best_iou(self.wh_px, self.fit.anchors)

    @property
    def breakdown(self) -> Breakdown:
        return break_down(self.boxes, self.wh_px, {"mean_iou": (slice(None), self.iou, None)})

    @property
    def worst_boxes(self) -> list[ServedBox]:
        return worst_boxes(self.boxes, self.wh_px, self.iou)

    @property
    def fractions(self) -> Floats:
        return self.fit.anchors / self.input_size

    @property
    def warnings(self) -> list[str]:
        found = []
        for stride, anchors in self.levels.items():
            small = anchors[too_coarse(anchors, stride, self.strides[0], _MIN_ANCHOR_CELLS)]
            if sizes := ", ".join(f"{w:.12g}x{h:.12g}" for w, h in small):
                found.append(
                    f"stride {stride} is too coarse for {sizes}. Anchors under two cells across "
                    "can train worse than the stock ones."
                )
        for stride in self.strides[len(self.levels) :]:
            found.append(f"there is no anchor left for stride {stride}, and every level needs one.")
        if any(side % self.strides[-1] for side in self.input_size):
            found.append(
                f"trainers need a {argument('size')} that is a multiple of the stride, "
                f"{self.strides[-1]}."
            )
        return found


def fitted_blocks(fitted: DatasetFit) -> Iterator[Block]:
    for section in (fitted_lead, fitted_tables, fitted_lines, next_steps):
        yield from section(fitted)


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


def fitted_lines(fitted: DatasetFit) -> Iterator[Block]:
    yield Code("Darknet cfg, in every [yolo] section", _darknet_lines(fitted))
    yield Code("YOLOv5 or YOLOv7 model YAML", _yolov5_lines(fitted))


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
        [f"{w:.12g}", f"{h:.12g}", percent(share), f"{iou:.3f}"]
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


def _darknet_lines(fitted: DatasetFit) -> str:
    width, height = fitted.input_size
    anchors = fitted.fit.anchors
    settings = {
        "letterbox": "letter_box=1",
        "stretch": "letter_box=0",
        "none": "and images cut to that size beforehand",
    }
    lines = [
        f"# [net] needs width={width} height={height} {settings[fitted.resize]}",
        f"anchors = {pairs(anchors, between=',  ')}",
        f"num = {len(anchors)}",
    ]
    for stride, mask in zip(fitted.levels, consecutive_masks(fitted.counts), strict=True):
        indices, filters = ",".join(map(str, mask)), f"{len(mask)}*(classes+5)"
        lines.append(f"# stride {stride}: mask={indices}, and filters={filters} before it")
    if len(fitted.levels) == 1:
        cells = pairs((anchors / stride).round(5), between=",  ")
        lines.append(f"# YOLOv2's [region] counts in cells instead: {cells}")
    return "\n".join(lines)


def _yolov5_lines(fitted: DatasetFit) -> str:
    if len(set(fitted.counts)) > 1:
        return f"# needs equal levels: choose a k that is a multiple of {len(fitted.counts)}"
    needs = f"--imgsz {max(fitted.input_size)}"
    if fitted.resize != "letterbox" or len(set(fitted.input_size)) > 1:
        needs += f" and {input_words(fitted.input_size, fitted.resize)} beforehand"
    else:
        needs += " (letterbox)"
    rows = [
        f"  - [{pairs(level, between=', ')}]  # stride {stride}"
        for stride, level in fitted.levels.items()
    ]
    return "\n".join([f"# needs {needs}", "anchors:", *rows])
